"""Standard errors against closed forms, enumeration, published figures and their own coverage."""

import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest
from agreement import close
from test_optimisers import REGRESSION

import fgc
from fgc.cli import main

LOGISTIC = "size d\ndata x[d]: real\nvar y: bool\nweight b, w[d]\nfactor: y * (b + sum(w[k] * x[k] for k))"
ISING = "size n\nvar y[n]: bool\nweight on, same\nfactor for i: on * y[i]\nfactor for i: same * (y[i] == y[i+1])"
CLASSES = "var c: bool\nvar x[4]: bool\nweight p = 0, W[2] = [-1, 1]\nfactor: p * c\nfactor for i: W[c] * x[i]"
TABLE = "domain Row\ndomain Column\nvar r: Row\nvar c: Column\nweight t[Row, Column]\nfactor: t[r, c]"
COUNTS = {"r": ["a", "a", "<b>", "<b>"], "c": ["u", "v", "u", "v"], "n": [10, 20, 30, 15]}


def logistic_data(count=200):
    random = np.random.default_rng(0)
    x = random.normal(size=(count, 2))
    return x, random.random(count) < 1 / (1 + np.exp(-x @ [1, -0.5]))


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e6, 0), (1e-6, 3), (5, 400), (1e4, 1e5)])
def test_a_logistic_regression_in_any_units(unit, origin):
    x, y = logistic_data()
    rows = {"x": np.add(x, [origin, 0]) * [unit, 1], "y": y}
    s = fgc.compile(LOGISTIC, {"d": 2}).fit(rows).summary(rows)
    p = 1 / (1 + np.exp(-s.estimate["b"] - rows["x"] @ s.estimate["w"]))
    design = np.c_[np.ones(len(x)), x]
    covariance = np.linalg.inv(design.T * (p * (1 - p)) @ design)
    close(s.stderr["w"] * [unit, 1], np.sqrt(covariance.diagonal()[1:]), 1e-4)
    close(s.stderr["b"], np.sqrt([1, -origin, 0] @ covariance @ [1, -origin, 0]), 1e-4)
    close(s.of(f"b + w[0] * {origin * unit}").stderr, math.sqrt(covariance[0, 0]), 1e-3)
    total = np.log(np.where(y, p, 1 - p)).sum()
    close([s.log_likelihood, s.parameters, s.aic, s.bic], [total, 3, 6 - 2 * total, 3 * math.log(200) - 2 * total])
    close(s.upper["w"] - s.lower["w"], 2 * 1.959964 * s.stderr["w"], 1e-6)


def test_only_the_combinations_that_a_table_determines_have_errors():
    s = fgc.compile(TABLE).fit(COUNTS, example_weights="n").summary(COUNTS)
    assert s.parameters == 3 and s.observations == 75 and np.isnan(s.stderr["t"]).all() and "not determined" in str(s)
    odds = s.of('t[a, u] - t[a, v] - t["<b>", u] + t["<b>", v]')
    close(odds[:2], [math.log(10 * 15 / 20 / 30), math.sqrt(1 / 10 + 1 / 20 + 1 / 30 + 1 / 15)], 1e-5)
    close(s.of("exp(t[a, u]) / sum(exp(t[i, j]) for i, j)")[:2], [10 / 75, math.sqrt(10 * 65 / 75**3)], 1e-5)
    assert math.isnan(s.of("t[a, u] + t[a, v]").stderr) and "<b>" not in s._repr_html_()
    with pytest.raises(fgc.ModelError, match="reads no example"):
        s.of("t[r, u]")


def test_a_repeated_column_and_a_reference_level_are_not_parameters():
    x, y = logistic_data()
    rows = {"x": np.c_[x[:, 0] + 2010, x[:, 1], x[:, 0] * 3], "y": y * 1}
    s = fgc.compile(REGRESSION, {"d": 3, "K": 2}).fit(rows).summary(rows)
    plain = fgc.compile(LOGISTIC, {"d": 2}).fit({"x": x, "y": y}).summary({"x": x, "y": y})
    assert s.parameters == 3 and math.isnan(s.of("slope[0, 1] - slope[0, 0]").stderr)
    close(s.of("slope[1, 1] - slope[1, 0]")[:2], plain.of("w[1]")[:2], 1e-4)


def test_a_symmetric_weight_counts_once_and_without_its_unused_diagonal():
    model = fgc.compile("var y[3]: bool\nsymmetric weight J[3, 3]\nfactor for i, j if i < j: J[i, j] * (y[i] == y[j])")
    rows = {"y": np.random.default_rng(0).random((100, 3)) < 0.5}
    s = model.fit(rows).summary(rows)
    assert s.parameters == 3 and list(s.to_frame().weight) == ["J[0, 1]", "J[0, 2]", "J[1, 2]"]
    assert s.stderr["J"][1, 0] == s.stderr["J"][0, 1] > 0 and np.isnan(s.stderr["J"].diagonal()).all()


def test_a_bound_and_a_runaway_are_marked_and_the_rest_keep_their_errors():
    model = fgc.compile("data g: 3\nvar y: bool\nweight w[3] <= 1\nfactor: w[g] * y")
    rows = {"g": [0] * 20 + [1] * 20 + [2] * 20, "y": [1] * 5 + [0] * 35 + [1] * 19 + [0]}
    with pytest.warns(fgc.ConvergenceWarning, match="without bound"):
        s = model.fit(rows).summary(rows)
    assert list(s.to_frame().note) == ["", "not determined", "on a bound"] and math.isnan(s.of("2 * w[2]").stderr)
    close(s.stderr["w"], [math.sqrt(1 / 5 + 1 / 15), np.nan, np.nan], 1e-5)


def test_probabilities_and_deviations_are_on_their_declared_scale(interpreted):
    text = "var k: 4\nvar x: real\nsimplex weight p[4]\nweight m, sd > 0\nfactor: k ~ categorical(p)\n"
    x, counts = np.random.default_rng(0).normal(5, 3, 50), np.array([25, 10, 0, 15])
    rows = {"k": np.arange(4).repeat(counts), "x": x}
    s = fgc.compile(text + "factor: x ~ normal(m, sd)").fit(rows).summary(rows)
    close(s.stderr["p"], np.where(counts, np.sqrt(counts * (50 - counts) / 50**3), np.nan), 1e-4)
    close([s.stderr["m"], s.stderr["sd"], s.parameters], [x.std() / math.sqrt(50), x.std() / 10, 5], 1e-4)
    assert "on a bound" in str(s) and s.of("sum(p[j] for j)").stderr < 1e-9


def test_a_curved_ridge_is_not_determined(interpreted):
    x, y = logistic_data()
    rows = {"x": x[:, 0], "y": y}
    s = fgc.compile("data x: real\nvar y: bool\nweight a, b, c\nfactor: y * (a * b * x + c)").fit(rows).summary(rows)
    plain = fgc.compile(LOGISTIC, {"d": 1}).fit(same := {"x": x[:, :1], "y": y}).summary(same)
    assert s.parameters == 2 and np.isnan([s.stderr["a"], s.stderr["b"]]).all()
    close([s.of("a * b").stderr, s.stderr["c"]], [plain.stderr["w"][0], plain.stderr["b"]], 1e-3)


def chains(random, count, length, on=0.3, same=0.8):
    """Exact draws of ISING, by a transfer matrix."""
    step = np.exp(same * np.eye(2) + [0, on])
    ahead = np.ones((length, 2))
    for i in range(length - 2, -1, -1):
        ahead[i] = step @ ahead[i + 1] / (step @ ahead[i + 1]).sum()
    y, uniform = np.zeros((count, length), int), random.random((count, length))
    for i in range(length):
        odds = (step[y[:, i - 1]] if i else np.exp([[0, on]])) * ahead[i]
        y[:, i] = uniform[:, i] * odds.sum(axis=1) < odds[:, 1]
    return y


def test_the_sandwich_over_examples():
    y = chains(np.random.default_rng(0), 60, 6)
    s = fgc.compile(ISING).fit({"y": y}, objective="pseudolikelihood").summary({"y": y})
    around = np.pad(2 * y - 1, ((0, 0), (1, 1)))
    design = np.stack([np.ones(y.shape), around[:, :-2] + around[:, 2:]], axis=-1)
    p = 1 / (1 + np.exp(-design @ [s.estimate["on"], s.estimate["same"]]))
    bread = np.linalg.inv(np.einsum("ni,nij,nik->jk", p * (1 - p), design, design))
    scores = np.einsum("ni,nij->nj", y - p, design)
    close([s.stderr["on"], s.stderr["same"]], np.sqrt((bread @ scores.T @ scores @ bread).diagonal()), 1e-5)
    assert "log pseudo-likelihood" in str(s)
    close(s.log_likelihood, -60 * fgc.compile(ISING).with_weights(s.estimate).nll({"y": y}))


def test_the_sandwich_of_one_lattice_is_over_neighbours():
    rows = [{"y": chains(np.random.default_rng(0), 1, 3000)[0]}]
    exact, quick = (fgc.compile(ISING).fit(rows, objective=o).summary(rows) for o in ("likelihood", "pseudolikelihood"))
    assert "neighbouring" in str(quick) and exact.observations == 3000
    for name in ("on", "same"):  # it is less efficient, though not by much
        assert 0.97 < quick.stderr[name] / exact.stderr[name] < 1.3


@pytest.mark.parametrize("hidden", [False, True])
def test_draws_give_the_errors_of_exact_inference(hidden):
    y = chains(np.random.default_rng(0), 100, 6).astype(object)
    y[::2, 2:4] = None if hidden else y[::2, 2:4]
    fitted = fgc.compile(ISING).fit({"y": y})
    exact, drawn = (fitted.summary({"y": y}, seed=0, method=method) for method in ("exact", "gibbs"))
    close([drawn.stderr[name] / exact.stderr[name] for name in ("on", "same")], 1, 0.03)
    assert not drawn.report.exact and "draws" in str(drawn)


def classes(random, count):
    states = np.array(list(itertools.product((0, 1), repeat=5)))
    odds = np.exp(-2 * states[:, 0] + np.where(states[:, 0], 1, -1.5) * states[:, 1:].sum(axis=1))
    return {"x": states[:, 1:], "count": random.multinomial(count, odds / odds.sum())}


def tallied(y):
    distinct, counts = np.unique(y, axis=0, return_counts=True)
    return {"y": distinct, "count": counts}


@pytest.mark.parametrize(
    ("text", "draw", "options", "truth"),
    [
        (ISING, lambda random: tallied(chains(random, 100, 4)), {}, {"on": 0.3, "same": 0.8}),
        (CLASSES, lambda random: classes(random, 1000), {"restarts": 1}, {"p": -2, "W": [-1.5, 1]}),
        (ISING, lambda random: tallied(chains(random, 100, 4)), {"objective": "pseudolikelihood"}, {"same": 0.8}),
    ],
    ids=["exact", "hidden", "pseudolikelihood"],
)
def test_intervals_cover_as_often_as_they_say(text, draw, options, truth):
    model, random, covered = fgc.compile(text), np.random.default_rng(0), []
    for rows in (draw(random) for _ in range(200)):
        s = model.fit(rows, example_weights="count", seed=0, **options).summary(rows)
        covered.append(np.hstack([(s.lower[name] < value) & (value < s.upper[name]) for name, value in truth.items()]))
    assert all(0.91 <= share <= 0.99 for share in np.mean(covered, axis=0))


def test_it_states_a_penalty_and_doubts_weights_that_are_not_the_best():
    rows = dict(zip("xy", logistic_data(), strict=True))
    model = fgc.compile(LOGISTIC, {"d": 2})
    assert "l2 = 0.1 shrank" in str(model.fit(rows, l2=0.1).summary(rows))
    with pytest.warns(fgc.ConvergenceWarning, match="standard errors from the best"):
        assert "In doubt" in str(model.with_weights(b=0, w=0).summary(rows))
    with pytest.raises(fgc.DataError, match="never fitted"):
        model.summary(rows)
    with pytest.raises(fgc.OptionError, match="no likelihood"):
        model.fit(rows, objective="ssvm").summary(rows)
    with pytest.raises(fgc.LimitError, match="up to 2,000"):
        fgc.compile(LOGISTIC, {"d": 2000}).with_weights(b=0, w=0).summary({"x": np.ones((2, 2000)), "y": [0, 1]})


def test_example_weights_stand_for_repeated_examples(tmp_path):
    frame, model = pd.DataFrame(COUNTS), fgc.compile(TABLE)
    repeated, fitted = frame.loc[frame.index.repeat(frame.n)], model.fit(frame, example_weights="n")
    close(fitted.training.objective, model.fit(repeated).training.objective)
    close(model.fit(frame, example_weights="n", batch_size=4, seed=0).weights["t"], fitted.weights["t"], 1e-2)
    close(fitted.nll(frame, example_weights="n"), fitted.nll(repeated))
    weighted, plain = fitted.evaluate(frame, "c", example_weights=frame.n), fitted.evaluate(repeated, "c")
    assert (weighted.correct, weighted.entries, weighted.by_label) == (50, 75, plain.by_label)
    with pytest.raises(fgc.DataError, match=r"row 2.*at least 0"):
        model.fit(frame.assign(n=[1, -1, 1, 1]), example_weights="n")
    model.fit(frame, example_weights=frame.n).save(tmp_path / "m.fgm")
    with pytest.raises(fgc.OptionError, match="not saved"):
        fgc.load(tmp_path / "m.fgm").summary(frame)


def test_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(COUNTS).to_csv("t.csv", index=False)
    (tmp_path / "t.fg").write_text(f'{TABLE}\nlearn "t.csv" with example_weights = "n"\nsummary "t.csv"\n')
    assert main(["run", "t.fg", "-o", "t.fgm"]) == 0 and "3 parameters" in capsys.readouterr().out
    assert main(["summary", "t.fgm", "t.csv", "--json", "-o", "out.csv", "--plot", "out.png"]) == 0
    [found] = json.loads(capsys.readouterr().out)
    assert found["value"]["observations"] == 75 and found["value"]["weights"][0]["stderr"] is None
    assert list(pd.read_csv("out.csv").note) == ["not determined"] * 4 and (tmp_path / "out.png").exists()
