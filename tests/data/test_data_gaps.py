"""Gaps in `data`: allowed where the likelihood does not need them, and otherwise an error or `drop_incomplete`."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fgc
from fgc.cli import main

NAN = np.nan
VISITS = """
    data temp[3]: real
    var y[3]: bool
    var here: bool
    weight psi = 0.4, p = -0.2, slope = 0.9
    factor: here ~ bernoulli_logit(psi)
    factor for j: y[j] ~ bernoulli(here * sigmoid(p + slope * temp[j]))
"""
SITES = [{"temp": [0.5, NAN, -1.0], "y": [True, None, False]}, {"temp": [None, 2.0, 0.0], "y": [None, False, False]}]
LINE = "data x: real\nvar y: real\nweight a, b, sd > 0\nfactor: y ~ normal(a + b * x, sd)\n"
ROWS = pd.DataFrame({"x": [0, 1, NAN, 3, NAN, 5, 6], "y": [0.2, 1.4, NAN, 2.9, 7.0, 5.5, 5.8], "n": range(1, 8)})


def test_a_visit_that_was_not_made_needs_no_covariates():
    model, here = fgc.compile(VISITS), special.expit(0.4)
    seen = special.expit(-0.2 + 0.9 * np.array([0.5, -1.0, 2.0, 0.0]))
    missed = here * (1 - seen[2]) * (1 - seen[3])
    assert model.log_likelihoods(SITES) == pytest.approx(np.log([here * seen[0] * (1 - seen[1]), missed + 1 - here]))
    site = model.given(SITES[1])
    assert site.marginals("here", "y[1]")["here"][1] == pytest.approx(missed / (missed + 1 - here))
    assert site.expect("here * temp[1]").value == pytest.approx(2 * missed / (missed + 1 - here))
    assert [each["here"] for each in model.predict(SITES, "here")] == [True, False]


def test_no_answer_rests_on_a_gap():
    model = fgc.compile(VISITS)
    site = model.given(SITES[0])
    asks = [site.marginals, site.map, site.sample, site.entropy, lambda: site.marginals("y[1]")]
    for ask in [*asks, lambda: site.expect("y[1]"), lambda: site.expect("temp[1]"), lambda: model.predict(SITES, "y")]:
        with pytest.raises(fgc.DataError, match="depends on data that is missing"):
            ask()
    assert np.isnan(model.predict_marginals(SITES, "y")[0]["y"]).all(axis=1).tolist() == [False, True, False]
    drawn = model.simulate(SITES, seed=1, complete=True)
    assert pd.isna(drawn["y"]).tolist() == [[False, True, False], [True, False, False]]
    counts = fgc.compile("data x[2]: real\nvar y[2]: int\nfactor for j: y[j] ~ poisson(x[j])").given(x=[3.0, NAN])
    assert counts.expect("y[0]").value == pytest.approx(3)
    with pytest.warns(fgc.ModelWarning, match="some draws of `y` are NaN"):
        assert np.isnan(counts.sample(2, seed=1)["y"]).tolist() == [[False, True]] * 2


@pytest.mark.parametrize(
    ("text", "allowed", "refused"),
    [
        ("factor for t: y[t] ~ bernoulli_logit(x[t])", [1, None], [None, 1]),
        ("factor for t: z[t] ~ bernoulli_logit(x[t])\nfactor for t: y[t] ~ bernoulli(z[t] / 2)", [1, None], [None, 1]),
        ("factor for t: y[t] ~ bernoulli_logit(x[z[t]])", [None, None], [1, None]),
        ("factor for t: y[t] ~ bernoulli_logit(sum(1 for s in 2 if x[s] > t))", [None, None], [1, None]),
        ("factor for t: y[t] ~ bernoulli_logit(x[t] if t == 0 else 0)\nfactor: x[0] * z[0]", [1, 1], None),
        ("factor for t: y[t] ~ bernoulli_logit(x[t])\nfactor: y[1] * z[0]", None, [1, None]),
        ("factor for t: x[t] * y[t]", None, [1, None]),
        ("factor for t if x[t] > 0: y[t]", None, [1, None]),
    ],
)
def test_a_gap_is_needed_by_whatever_depends_on_it(text, allowed, refused):
    model = fgc.compile(f"data x[2]: real\nvar y[2], z[2]: bool\n{text}")
    if allowed:
        each = [model.given(x=[0.3, x], y=allowed).log_z().value for x in (NAN, -4.0)]
        assert each[0] == pytest.approx(each[1])
    if refused:
        with pytest.raises(fgc.DataError, match=r"(?s)the data `x` is NaN, at index \[1\].*`drop_incomplete`"):
            model.given(x=[0.3, NAN], y=refused)


@pytest.mark.parametrize(("kind", "value"), [("int", "3"), ("{a, b}", "b"), ("bool", "yes"), ("real", "2.5")])
@pytest.mark.parametrize("gap", ["", "NA", "-99"])
def test_data_of_any_type_may_have_gaps(save, kind, value, gap):
    model = fgc.compile(f"data x: {kind}\nvar y, z: bool\nfactor: y ~ bernoulli(0.2 if x == x else 1)")
    rows = save("a.csv", f"x,y,z\n{value},1,0\n{gap},,1\n{gap},0,1\n")
    with pytest.raises(fgc.DataError, match="row 4, column x: the data `x` is missing"):
        model.nll(rows, missing={"x": -99})
    with pytest.warns(fgc.ModelWarning, match="1 of 3 examples lack data"):
        found = model.log_likelihoods(rows, missing={"x": -99}, drop_incomplete=True)
    np.testing.assert_allclose(found, np.log([0.1, 0.5, NAN]))


def test_incomplete_examples_are_left_out_and_counted(tmp_path):
    model, whole = fgc.compile(LINE), ROWS.dropna()
    with pytest.raises(fgc.DataError, match="drop_incomplete"):
        model.fit(ROWS)
    fitted, line = model.fit(ROWS, drop_incomplete=True), stats.linregress(whole["x"], whole["y"])
    assert (fitted.weights["a"], fitted.weights["b"]) == pytest.approx((line.intercept, line.slope), abs=1e-5)
    assert "6 examples" in str(fitted.training) and "1 incomplete left out" in str(fitted.training)
    fitted.save(tmp_path / "a.fgm")
    assert fgc.load(tmp_path / "a.fgm").training.left_out == 1
    summary = fitted.summary(ROWS, drop_incomplete=True)
    assert summary.observations == 5 and "left out as incomplete: 1." in str(summary)
    for weights in ("n", ROWS["n"].to_numpy()):
        weighted = model.fit(ROWS, drop_incomplete=True, example_weights=weights)
        slope = np.polyfit(whole["x"], whole["y"], 1, w=np.sqrt(whole["n"]))[0]
        assert weighted.weights["b"] == pytest.approx(slope, abs=1e-5)
    with pytest.raises(fgc.DataError, match="the example weight `n` is not a finite number"):
        model.fit(whole.assign(n=[1, NAN, 1, 1, 1]), example_weights="n")
    with pytest.warns(fgc.ModelWarning, match="1 of 7 examples"):
        table = fitted.simulate(ROWS, seed=1, drop_incomplete=True).to_frame()
    assert table["y"].isna().tolist() == ROWS["x"].isna().tolist()


def test_predictions_stay_beside_their_rows(save, capsys):
    save("m.fg", "data x: real\nvar y: bool\nweight b = 1\nfactor: y ~ bernoulli_logit(b * x)\n")
    save("a.csv", "x,y\n1,1\nNA,0\n-1,0\n")
    assert main(["predict", "m.fg", "a.csv", "--drop-incomplete"]) == 0
    printed = capsys.readouterr()
    assert [line.split(",")[-1] for line in printed.out.splitlines()[1:4]] == ["true", "", "false"]
    assert "1 of 3 examples lack data" in printed.err
