"""`filter`, forecasts, `do`, soft evidence and conditional tables, against enumeration and closed forms."""

import json

import numpy as np
import pytest
import scipy.stats
from agreement import both, close, model_of
from oracle import Oracle
from programs import directed_program

import fgc
from fgc.cli import main

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("ignore::fgc.ModelWarning")]

HMM = """
    size n
    var x[n]: real
    var k[n]: int
    var y[n]: 2
    simplex weight move[2, 2] = [[0.9, 0.1], [0.3, 0.7]]
    weight mean[2] = [0, 3]
    factor: y[0] ~ bernoulli(0.2)
    factor for t: y[t+1] ~ categorical(move[y[t]])
    factor for t: x[t] ~ normal(mean[y[t]], 1.5)
    factor for t: k[t] ~ binomial(10, 0.2 + 0.5 * y[t])
"""
SMOKING = """
    var gene, smoke, cancer: bool
    factor: gene ~ bernoulli(0.3)
    factor: smoke ~ bernoulli(0.8 if gene else 0.1)
    factor: cancer ~ bernoulli(0.1 + 0.2 * smoke + 0.4 * gene)
"""


def check_filter(text, evidence, data, weights=None, consts=None, target="y"):
    """`evidence` has lists over time."""
    model = model_of(text, data, weights or {}, consts)
    found = model.given(data, evidence).filter(target)[target]
    for t in range(found.shape[-2]):
        past = {
            name: v[: t + 1] + np.full(np.shape(v[t + 1 :]), None).tolist() if isinstance(v, list) else v
            for name, v in evidence.items()
        }
        expected = Oracle(text, data, weights, past, consts=consts).marginals()[target]
        close(found[..., t, :], np.asarray(expected)[..., t, :])


class TestFilter:
    @pytest.mark.parametrize("seed", range(12))
    def test_random_programs(self, seed):
        made = directed_program(seed, assignments=100)
        evidence = {name: value for name, value in made.evidence.items() if "[" not in name}
        check_filter(made.text, evidence, made.data, made.weights, made.consts)

    @pytest.mark.parametrize(
        "lines",
        [
            "factor for t in 1..n-1: x[t] ~ normal(y[t-1], 1)",  # evidence comes later than what it is about
            "factor for t: x[t] ~ normal(y[t] + y[t+1], 1)",
            "factor for t in 2..n-1: x[t] ~ normal(sum(0.3 * (x[t-j] - y[t-j]) for j in 1..2), 1)",
            "factor for t: x[t] ~ normal(y[t], 1)\nrequire for t in 2..n-1: count(y[t-k] for k in 0..2) < 3",
            "data u[n]: real\nfactor for t: u[t+1] * y[t]\nfactor for t: x[t] ~ normal(y[t], 1)",
        ],
    )
    def test_a_factor_counts_from_the_last_position_that_it_reads(self, lines):
        text = f"size n\nvar x[n]: real\nvar y[n]: bool\nfactor for t: y[t] * (0.7 * y[t+1] - 1)\n{lines}"
        x, u = [0.3, 2.0, -1.0, 1.2], [1.5, -2.0, 0.4, 3.0]

        def data(n):
            return {"n": n} | ({"u": u[:n]} if "data u" in text else {})

        found = fgc.compile(text).given(data(4), x=x).filter("y")["y"]
        for n in range(1, 5):
            close(found[n - 1], np.asarray(Oracle(text, data(n), None, {"x": x[:n]}).marginals()["y"])[-1])

    def test_a_reduction_over_all_positions_counts_at_the_last(self):
        posterior = fgc.compile("size n\nvar y[n]: bool\nrequire: count(y[t] for t) == 1").given(n=4)
        close(posterior.filter()["y"][:, 1], [0.5, 0.5, 0.5, 0.25])

    def test_observations_that_are_data_are_not_read_ahead(self):
        text = "import chains\nsize n\ndata x[n]: 2\nvar z[n]: 2\nconst start[2] = 0.5\n"
        text += "const move[2, 2] = [[0.9, 0.1], [0.1, 0.9]]\nconst emit[2, 2] = [[0.8, 0.2], [0.2, 0.8]]\n"
        found = fgc.compile(text + "hmm(z, x, start, move, emit)").given(x=[0, 1, 1, 1]).filter("z")["z"]
        close(found[:2, 1], [0.2, 0.26 * 0.8 / (0.26 * 0.8 + 0.74 * 0.2)])

    def test_time_is_the_axis_that_factors_cross_or_else_is_asked_for(self):
        text = "size n, m\ndata U[n, m]: real\nvar y[n, m]: bool\nfactor for t, j: U[t, j] * y[t, j]\n"
        text += "factor for t, j: 2.0 * (y[t, j] == y[t+1, j])\n"
        U, grid = np.arange(6.0).reshape(3, 2) - 2, fgc.compile(text + "factor for t, j: 1.0 * (y[t, j] == y[t, j+1])")
        close(fgc.compile(text).given(U=U).filter()["y"][0, :, 1], scipy.stats.logistic.cdf(U[0]))
        with pytest.raises(fgc.OptionError, match="`along` to one of n"):
            grid.given(U=U).filter()
        close(grid.given(U=U).filter(along="n")["y"][1], grid.given(U=U[:2]).marginals()["y"][1])
        close(grid.given(U=U).filter(along="m")["y"][:, 0], grid.given(U=U[:, :1]).marginals()["y"][:, 0])

    def test_rows_that_are_independent_cost_no_more_than_each(self):
        text = "var y[60, 3]: bool\nfactor for i, t: 0.1 * i * (y[i, t] == y[i, t+1])"
        found = fgc.compile(text).given(y=[[None, True, None]] * 60).filter()["y"]
        close(found[..., 1], np.c_[np.full(60, 0.5), np.ones(60), 1 / (1 + np.exp(-0.1 * np.arange(60)))])

    def test_time_may_be_the_first_axis_of_the_evidence(self):
        text = "size n\nvar x[n, 2]: real\nvar y[n]: bool\nfactor for t, d: x[t, d] ~ normal(y[t], 1)"
        model = fgc.compile(f"{text}\nfactor for t: 2.0 * (y[t] == y[t+1])")
        close(model.given(x=[[1, 2], [-3, 0]]).filter()["y"][0], model.given(x=[[1, 2]]).marginals()["y"][0])

    def test_refusals(self):
        with pytest.raises(fgc.LimitError, match="linked across one time"):
            fgc.compile("var y[50, 3]: bool\nfactor for i, t: y[i, t] * y[i, t+1] * y[(i+1) % 50, t]").given().filter()
        with pytest.raises(fgc.DataError, match="an axis of its targets"):
            fgc.compile(SMOKING).given().filter()
        with pytest.raises(fgc.ImpossibleError):
            fgc.compile("var y[2]: bool\nrequire: y[0] == y[1]").given(y=[True, False]).filter()


class TestForecasts:
    @pytest.mark.parametrize("seed", range(40))
    def test_random_programs(self, seed):
        product, oracle = both(made := directed_program(seed, assignments=100))
        draws = product.sample(2000, seed=1)
        for name in ("level", "tally"):
            if None not in made.evidence[name] or f": {name}[" not in made.text:
                continue
            at = made.evidence[name].index(None)
            if (mean := oracle.forecast(name, at)) is None:
                with pytest.raises(fgc.DataError, match="has no forecast"):
                    product.expect(f"{name}[{at}]")
            else:
                close(product.expect(f"{name}[{at}]").value, mean)
                assert abs(draws[name][:, at].mean() - mean) < 5 * draws[name][:, at].std() / 2000**0.5 + 0.01

    def test_a_threshold_autoregression_branches_on_its_gaps(self):
        p = fgc.compile("var x[3]: real\nfactor for t: x[t+1] ~ normal(2 if x[t] > 0 else -1, 1)")
        found = p.given(x=[-1, None, None]).expect("x[2]", seed=1)
        assert abs(found.value - (3 * scipy.stats.norm.cdf(-1) - 1)) < 4 * found.stderr

    def test_a_def_may_subscript_and_loop_by_its_child(self):
        text = "var k[2]: int\nvar y: bool\nconst p[3] = [0.2, 0.3, 0.5]\nfactor for t: k[t] ~ f()"
        text = text.replace("factor", "def f(x) = log(p[x]) + sum(0.5 * y for j in 1..x)\nfactor")
        p = fgc.compile(text).given(k=[2, None])
        close(p.log_z().value, np.log(0.5 + 0.5 * np.e))
        assert (p.sample(2)["k"][:, 0] == 2).all()

    def test_a_linear_expression_is_exact(self):
        p = fgc.compile(HMM).given(x=[0.5, 2.5, None, None], k=[1, None, 7, None])
        high = p.marginals()["y"][:, 1]
        found = p.expect("sum(x[t] for t) / 2 - k[3] - k[1] + x[3] * y[3]")
        close(found.value, (3 + 3 * high[2:].sum()) / 2 - 4 - 5 * high[[1, 3]].sum() + 3 * high[3])
        assert found.report.exact

    def test_any_other_is_averaged_over_draws(self):
        p = fgc.compile(HMM).given(x=[0.5, 2.5, None])
        found, last = p.expect("x[2] > 2", seed=1), p.marginals()["y"][2]
        assert abs(found.value - last @ scipy.stats.norm.sf(2, [0, 3], 1.5)) < 4 * found.stderr < 0.02
        assert not found.report.exact
        assert p.expect("x[1] ** 2").value == 6.25

    def test_draws_keep_what_was_observed(self):
        draws = fgc.compile(HMM).given(x=[0.5, None], k=[None, 3]).sample(4000, seed=1)
        assert (draws["x[0]"] == 0.5).all() and (draws["k[1]"] == 3).all() and draws["k"].dtype == np.int64
        assert scipy.stats.kstest((draws["x[1]"] - 3 * draws["y[1]"]) / 1.5, "norm").pvalue > 1e-3
        close(draws["k[0]"][draws["y[0]"] == 0].mean(), 2, 0.05)
        assert "x (4000 x 2)" in repr(draws) and len(draws.rows()[0]) == 6

    def test_an_autoregression_runs_on(self):
        p = fgc.compile("var x[4]: real\nfactor for t: x[t+1] ~ normal(x[t] / 2, 1)").given(x=[1, 8, None, None])
        close(p.expect("x[2]").value, 4)
        close([p.expect("x[3]", seed=1).value, p.expect("(x[3] - 2) ** 2", seed=1).value], [2, 1.25], 0.02)

    def test_a_def_has_no_forecast(self):
        p = fgc.compile("var x: real\ndef laplace(v) = -abs(v) - log(2)\nfactor: x ~ laplace()").given()
        with pytest.raises(fgc.DataError, match="`x` is missing, and has no forecast"):
            p.expect("x")
        with pytest.warns(fgc.ModelWarning, match="NaN"):
            p.sample()


class TestInterventions:
    def test_it_cuts_the_back_door(self):
        p = fgc.compile(SMOKING).given()
        close(p.do(smoke=True).marginals()["cancer"][1], 0.3 + 0.4 * 0.3)
        close(p.given(smoke=True).marginals()["cancer"][1], 0.3 + 0.4 * 0.24 / 0.31)
        close(p.do(smoke=True).given(cancer=True).marginals()["gene"][1], 0.3 * 0.7 / 0.42)
        close(p.do(smoke=True).log_z().value, 0)

    def test_a_later_value_replaces_it(self):
        p = fgc.compile(SMOKING).given()
        close(p.do(smoke=True).given(smoke=False).marginals()["gene"], p.given(smoke=False).marginals()["gene"])
        close(p.given(smoke=False).do(smoke=True).given(smoke=True).marginals()["gene"][1], 0.3)

    def test_entries(self):
        p = fgc.compile(HMM).given(x=[1.0, 2.0, None])
        found = p.do({"y[1]": 1, "x[0]": 9.0}).marginals()["y"][:, 1]
        close([found, p.do(y=[None, 1, None], x=[9.0, None, None]).marginals()["y"][:, 1]], [[0.2, 1, 0.7]] * 2)

    @pytest.mark.parametrize("values", [{"a": True}, {"smoke": {True, False}}, {"smoke": {True: 0.5}}])
    def test_refusals(self, values):
        with pytest.raises(fgc.DataError, match="intervention"):
            fgc.compile(f"{SMOKING}\nvar a: bool").given().do(values)


class TestSoftEvidence:
    CHAIN = "domain D = {a, b, c}\nvar y[3]: D\nweight w = 0.8\nfactor for t: w * (y[t] == y[t+1])\n"
    SOFT = ({"a": 0.8, "b": 0.2, "c": 0}, {"b", "c"}, {"c": 3})
    SAME = "const l[D] = [0.8, 0.2, 0]\nfactor: log(l[y[0]])\nrequire: y[1] != a\nrequire: y[2] == c\nfactor: log(3)"

    def test_it_is_one_more_factor(self):
        model, oracle = fgc.compile(self.CHAIN), Oracle(self.CHAIN + self.SAME)
        model.given(y=[{"a": 1, "b": 5}, None, None]).marginals()  # nothing of it may be kept
        for p in (model.given(y=self.SOFT), model.given({f"y[{t}]": v for t, v in enumerate(self.SOFT)})):
            close(p.log_z().value, oracle.log_z())
            close(p.marginals()["y"], oracle.marginals()["y"])
        close(model.given(y=self.SOFT).filter()["y"][0], [0.8, 0.2, 0])

    def test_examples_may_have_it(self):
        model, rows = fgc.compile(self.CHAIN), [{"y": self.SOFT}, {"y": ["a", "a", "b"]}]
        free = Oracle(self.CHAIN).log_z()
        expected = free - (Oracle(self.CHAIN + self.SAME).log_z() + 0.8) / 2
        close([model.nll(rows), model.fit(rows, restarts=1).training.history[0]], expected)

    @pytest.mark.parametrize("wrong", [{"a": -1, "b": 2}, {"a": 0}, {"a": "b"}, {"d": 1}, {"a": np.inf}, {}])
    def test_refusals(self, wrong):
        with pytest.raises(fgc.DataError):
            fgc.compile(self.CHAIN).given({"y[0]": wrong})


def test_conditional_tables():
    table = fgc.compile(SMOKING).table("cancer")
    assert list(table.axes) == ["smoke", "gene", "cancer"]
    close(table[..., 1], [[0.1, 0.5], [0.3, 0.7]])
    close(fgc.compile(HMM, {"n": 3}).table("y[2]"), [[0.9, 0.1], [0.3, 0.7]])
    with pytest.raises(fgc.DataError, match="no `~`"):
        fgc.compile("var a: bool").table("a")


def test_the_commands(tmp_path, capsys):
    commands = "observe n = 2\nintervene y[0] = 1\nobserve y[1] = {0: 7, 1: 3}\nquery filter y\nquery sample 2"
    (tmp_path / "a.fg").write_text(HMM + commands)
    assert main(["run", str(tmp_path / "a.fg"), "--json"]) == 0
    filtered, draws = json.loads(capsys.readouterr().out)
    close(filtered["value"]["y"], [[0, 1], [0.5, 0.5]])
    assert np.shape(draws["value"]["x"]) == (2, 2)
    assert main(["query", str(tmp_path / "a.fg"), "logz", "--intervene", "y[1]=0", "--json"]) == 0
    close(json.loads(capsys.readouterr().out)[0]["value"], 0)
