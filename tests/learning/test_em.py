"""Learning probabilities: against counts, closed forms, a plain EM, and published fits."""

import itertools

import numpy as np
import pytest
import scipy.special
from agreement import close
from places import ROOT

import fgc
from fgc.cli import main
from fgc.runtime import formats

MIXTURE = """
    const K = 2
    size n
    var x[n]: real
    var z[n]: K
    simplex weight share[K]
    weight mean[K], sd[K] > 0
    factor for i: z[i] ~ categorical(share)
    factor for i: x[i] ~ normal(mean[z[i]], sd[z[i]])
"""


def total(fitted):
    return -fitted.training.objective * fitted.training.examples


def plain_em(x, mean):
    """(log likelihood, means, sds) of a mixture, from those means."""
    share, sd = np.full(len(mean), 1 / len(mean)), np.ones(len(mean))
    for _ in range(500):
        joint = np.log(share / sd) - ((x[:, None] - mean) / sd) ** 2 / 2 - np.log(2 * np.pi) / 2
        r = scipy.special.softmax(joint, axis=1)
        share, mean = r.mean(axis=0), x @ r / r.sum(axis=0)
        sd = np.sqrt((r * (x[:, None] - mean) ** 2).sum(axis=0) / r.sum(axis=0))
    return scipy.special.logsumexp(joint, axis=1).sum(), mean, sd


class TestMixtures:
    X = np.random.default_rng(0).normal(np.repeat([0, 2.5], [200, 100]), np.repeat([1, 0.6], [200, 100]))

    @pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-9, 0), (1e8, 1e12)])
    def test_the_optimum_in_any_units(self, unit, origin):
        fitted = fgc.compile(MIXTURE).fit({"x": self.X * unit + origin}, seed=1)
        expected, order = plain_em(self.X, np.array([0, 2.5])), fitted.weights["mean"].argsort()
        close(total(fitted) + len(self.X) * np.log(unit), expected[0])
        close([(fitted.weights["mean"][order] - origin) / unit, fitted.weights["sd"][order] / unit], expected[1:], 1e-4)
        assert (np.diff(fitted.training.history) < 1e-9).all()

    def test_one_start_finds_many_clusters(self):
        x = np.random.default_rng(1).normal(12.0 * np.arange(8).repeat(60))
        close(
            total(fgc.compile(MIXTURE, {"K": 8}).fit({"x": x}, restarts=1, seed=1)), plain_em(x, 12.0 * np.arange(8))[0]
        )

    def test_a_spike_is_no_solution(self):
        x = np.r_[self.X[::5], [-1.0] * 5]
        start = fgc.compile(MIXTURE).with_weights(mean=[-1, 1], sd=[0.001, 1])
        with pytest.warns(fgc.ConvergenceWarning, match=r"`sd\[0\]` shrinks to 0"):
            start.fit({"x": x})
        assert start.fit({"x": x}, restarts=4, seed=1).weights["sd"].min() > 0.1

    def test_a_bound_holds_a_spike(self):
        model = fgc.compile(MIXTURE.replace("> 0", ">= 0.25"))
        close(model.fit({"x": np.r_[self.X[:200], [9.0] * 5]}, seed=1).weights["sd"].min(), 0.25)


@pytest.mark.usefixtures("interpreted")
class TestClosedForms:
    def test_complete_examples_give_the_sample_statistics(self):
        text = """
            data exposure: real
            var kind: {a, b, never}
            var x: real
            var k, hits: int
            var coin: bool
            simplex weight share[{a, b, never}]
            weight mean[{a, b, never}], sd > 0, rate > 0, p > 0 < 1, q >= 0 <= 1
            factor: kind ~ categorical(share)
            factor: x ~ normal(mean[kind], sd)
            factor: k ~ poisson(rate * exposure)
            factor: hits ~ binomial(5, p)
            factor: coin ~ bernoulli(q)
        """
        columns = {"kind": ["a", "a", "b", "b"], "x": [1, 3, 10, None], "k": [0, 4, 2, 1], "hits": [5, 0, 1, 1]}
        columns |= {"exposure": [1, 2, 3, 4], "coin": [True] * 4}
        found = fgc.compile(text).fit(columns).weights
        close([*found["share"], *found["mean"][:2]], [0.5, 0.5, 0, 2, 10], 1e-14)
        close([found[name] for name in ("sd", "rate", "p", "q")], [(2 / 3) ** 0.5, 0.7, 0.35, 1], 1e-14)

    @pytest.mark.parametrize("added", [0, 1.5])
    def test_counts_take_one_pass(self, added):
        text = """
            var c: 3
            var x[4]: 2
            simplex weight share[3], p[4, 3, 2]
            factor: c ~ categorical(share)
            factor for i: x[i] ~ categorical(p[i, c])
        """
        text += f"factor for i, k: p[i, k] ~ dirichlet({1 + added})" * bool(added)
        c, x = np.arange(30) % 3, np.random.default_rng(0).integers(2, size=(30, 4))
        fitted = fgc.compile(text).fit({"c": c, "x": x})
        close(fitted.weights["p"][:, :, 1], (x.T @ np.eye(3)[c] + added) / (10 + 2 * added), 1e-12)
        assert fitted.training.iterations == 1

    def test_a_regression_is_finished_by_the_other_optimiser(self):
        u = np.linspace(0, 3, 20)
        y = 500 + 40 * u + np.random.default_rng(0).normal(0, 5, 20)
        text = "size n\ndata u[n]: real\nvar y[n]: real\nweight a, b, sd > 0\n"
        text += "factor for i: y[i] ~ normal(a + b * u[i], sd)"
        found, (slope, intercept) = fgc.compile(text).fit({"u": u, "y": y}).weights, np.polyfit(u, y, 1)
        close([found["a"], found["b"], found["sd"]], [intercept, slope, np.std(y - intercept - slope * u)], 1e-5)

    def test_a_declared_zero_is_only_a_start(self):
        text = """
            var y[6]: 2
            simplex weight move[2, 2] = [[0.5, 0.5], [0, 1]]
            factor for t: y[t+1] ~ categorical(move[y[t]])
        """
        close(fgc.compile(text).fit({"y": [0, 0, 0, 1, 1, 0]}).weights["move"], [[2 / 3, 1 / 3], [0.5, 0.5]], 1e-14)

    def test_a_probability_too_small_to_show_still_grows(self):
        text = (
            "var a, b: bool\nsimplex weight p[bool]\nfactor: a ~ categorical(p)\nfactor: b ~ bernoulli(0.4 + 0.2 * a)"
        )
        fitted = fgc.compile(text).with_weights(p=[1, 1e-25]).fit({"b": [True, False]})
        close(fitted.weights["p"], [0.5, 0.5], 1e-4)


class TestNetworks:
    PATH = ROOT / "examples/data/alarm.bif"
    EVERY = tuple(itertools.product([0, 1], repeat=4))  # burglary, storm, alarm, call

    def learned(self, tmp_path, rows):
        cells = ([("false", "true", "")[cell] for cell in row] for row in rows)
        (tmp_path / "rows.csv").write_text("\n".join(map(",".join, [["burglary", "storm", "alarm", "call"], *cells])))
        assert main(["learn", str(self.PATH), str(tmp_path / "rows.csv"), "-o", str(tmp_path / "fitted.bif")]) == 0
        nodes = formats.read(tmp_path / "fitted.bif", "bif")
        assert [node.parents for node in nodes] == [(), (), ("burglary", "storm"), ("alarm",)]
        return [node.table for node in nodes]

    def test_complete_rows_give_the_shares_of_the_counts(self, tmp_path):
        burglary, _, alarm, call = self.learned(tmp_path, [(0, 0, 0, 0), (0, 0, 1, 1), (0, 0, 0, 0), (1, 0, 1, 0)])
        close(
            [burglary[0], alarm[0], alarm[2], *call], [[0.75, 0.25], [2 / 3, 1 / 3], [0, 1], [1, 0], [0.5, 0.5]], 1e-14
        )
        close(alarm[1], [0.7, 0.3])  # which no row reaches

    def test_rows_with_gaps_give_a_fixed_point_of_em(self, tmp_path):
        random = np.random.default_rng(0)
        rows = np.where(random.random((300, 4)) < 0.2, 2, random.integers(2, size=(300, 4)))
        tables = self.learned(tmp_path, rows)
        joint = np.einsum("b,s,bsa,ac->bsac", tables[0][0], tables[1][0], tables[2].reshape(2, 2, 2), tables[3])
        beliefs = ((rows[:, None] == self.EVERY) | (rows[:, None] == 2)).all(axis=2) * joint.ravel()
        counts = (beliefs / beliefs.sum(axis=1, keepdims=True)).sum(axis=0).reshape(4, 2, 2).sum(axis=2)
        close(tables[2], counts / counts.sum(axis=1, keepdims=True), 1e-5)


class TestUnitsInScoresThatAreNotLinear:
    """The likelihood's maximum does not depend on the units or the origin of a column."""

    MODELS = {  # noqa: RUF012
        "logit": (
            "var y: bool\nfactor: y ~ bernoulli_logit(a + b * u)",
            lambda r, u: r.random(len(u)) < scipy.special.expit(u),
        ),
        "counts": ("var y: int\nfactor: y ~ poisson(exp(a + b * u))", lambda r, u: r.poisson(np.exp(2 + u / 2))),
        "normal": (
            "var y: real\nweight sd > 0\nfactor: y ~ normal(a + b * u, sd)",
            lambda r, u: r.normal(5e4 + 3e3 * u, 1e3),
        ),
        "occupancy": (
            "var z, y[3]: bool\nweight p > 0 < 1\nfactor: z ~ bernoulli_logit(a + b * u)\n"
            "factor for k: y[k] ~ bernoulli(p * z)",
            lambda r, u: (r.random((len(u), 3)) < 0.5) & (r.random(len(u)) < scipy.special.expit(u))[:, None],
        ),
    }

    @pytest.mark.parametrize("name", MODELS)
    def test_it_is_reached_in_any(self, name):
        (text, draw), random = self.MODELS[name], np.random.default_rng(0)
        model, u = fgc.compile("data u: real\nweight a, b\n" + text), random.normal(size=300)
        y, changes = draw(random, u), [(1, 0), (300, 1200), (10, 1990), (1e-5, 0), (1e6, 1.7e9)]
        moved = ({"u": u * unit + origin, "y": y} for unit, origin in changes)
        fits = [model.fit(examples, seed=seed, restarts=1) for seed, examples in enumerate(moved)]
        close([fit.training.objective for fit in fits], [fits[0].training.objective] * len(fits), 1e-7)
        slopes = [fit.weights["b"] * unit for fit, (unit, _) in zip(fits, changes, strict=True)]
        np.testing.assert_allclose(slopes, slopes[0], rtol=1e-2)
