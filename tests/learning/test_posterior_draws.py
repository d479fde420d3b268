"""Priors and NUTS, against closed forms, quadrature and simulation-based calibration."""

import csv

import numpy as np
import pytest
from places import SHARED, needs_shared
from scipy import stats

import fgc
from fgc.cli import main

pytest.importorskip("nutpie")

DIE = """
size n
var face[n]: 3
simplex weight p[3]
const alpha[3] = [0.5, 2, 3]
factor: p ~ dirichlet(alpha)
factor for i: face[i] ~ categorical(p)
"""
FACES, POSTERIOR = {"face": [0, 0, 0, 1, 2, 2]}, np.array([3.5, 3, 5])
HMM = """
size n
var x[n]: real
var z[n]: 2
simplex weight move[2, 2]
weight mean[2]
const centre[2] = [{}]
factor for k: move[k] ~ dirichlet(2)
factor for k: mean[k] ~ normal(centre[k], {})
factor: z[0] ~ bernoulli(0.5)
factor for t: z[t+1] ~ categorical(move[z[t]])
factor for t: x[t] ~ normal(mean[z[t]], 1)
"""


def series(random, move, mean, length):
    states = [random.integers(2)]
    for _ in range(length - 1):
        states.append(int(random.random() < move[states[-1]][1]))
    return {"x": random.normal(np.asarray(mean)[states])}


def test_a_dirichlet_is_conjugate():
    draws = fgc.compile(DIE).sample_weights(FACES, seed=1)
    assert draws["p"].shape == (4, 1000, 3) and draws.report.converged and not draws.report.exact
    for column, alpha in zip(draws["p"].reshape(-1, 3).T, POSTERIOR, strict=True):
        assert stats.kstest(column, stats.beta(alpha, POSTERIOR.sum() - alpha).cdf).statistic < 0.035
    forecast = np.mean([model.given(n=1).marginals()["face"][0] for model in draws.models(400)], axis=0)
    np.testing.assert_allclose(forecast, POSTERIOR / POSTERIOR.sum(), atol=0.025)
    assert draws.to_arviz().posterior["p"].shape == (4, 1000, 3)


def test_fit_gives_the_mode_and_counts_the_prior_once():
    fitted = fgc.compile(DIE).fit([{"face": [face]} for face in FACES["face"]])
    np.testing.assert_allclose(fitted.weights["p"], (POSTERIOR - 1) / (POSTERIOR - 1).sum(), atol=1e-5)


def test_each_prior_has_its_own_distribution():
    """No factor reads these weights but `a`, so the rest show the densities and the Jacobians of their bounds."""
    model = fgc.compile("""
        var count: int
        weight a > 0, b > 0 < 1, c >= 0, d > 0, e, f < 1
        factor: a ~ gamma(2, 0.5)
        factor: b ~ beta(2, 5)
        factor: c ~ exponential(3)
        factor: d ~ lognormal(1, 0.5)
        factor: e ~ student_t(5, 1, 2)
        factor: f ~ normal(0, 2)
        factor: count ~ poisson(a)
    """)
    truths = {
        "a": stats.gamma(2 + 7, scale=1 / 2.5),
        "b": stats.beta(2, 5),
        "c": stats.expon(scale=1 / 3),
        "d": stats.lognorm(0.5, scale=np.e),
        "e": stats.t(5, 1, 2),
        "f": stats.truncnorm(-np.inf, 0.5, scale=2),
    }
    draws = model.sample_weights({"count": [3, 4]}, seed=2, target_accept=0.9)
    for name, truth in truths.items():
        assert stats.kstest(draws[name].ravel(), truth.cdf).statistic < 0.04, name


@needs_shared
def test_the_posterior_of_rain(tmp_path):
    text = (SHARED / "models/rain.fg").read_text() + "factor: dry ~ normal(0, 1)\nfactor: same ~ normal(0, 1)\n"
    (tmp_path / "three.csv").write_text("".join((SHARED / "data/rain/rain.csv").read_text().splitlines(True)[:4]))
    draws = fgc.compile(text).sample_weights(tmp_path / "three.csv", seed=1)
    found = [f(draws[name]) for name in ("dry", "same") for f in (np.mean, np.std)]
    np.testing.assert_allclose(found, [0.2767, 0.2082, 0.1996, 0.2233], atol=0.02)


@pytest.mark.filterwarnings("ignore::fgc.ConvergenceWarning")  # the chains are short
def test_simulation_based_calibration_of_an_hmm():
    """Talts and others: the rank of a draw from the prior, among draws from the posterior that it leads to, is even."""
    model, random, ranks = fgc.compile(HMM.format("-2, 2", 0.7)), np.random.default_rng(0), []
    for seed in range(32):
        move, mean = random.dirichlet([2, 2], 2), random.normal([-2, 2], 0.7)
        draws = model.sample_weights(series(random, move, mean, 20), chains=1, warmup=60, draws=120, seed=seed)
        ranks.append([*(draws["mean"][0] < mean).mean(0), *(draws["move"][0, :, :, 0] < move[:, 0]).mean(0)])
    assert min(stats.kstest(column, "uniform").pvalue for column in np.transpose(ranks)) > 0.01
    assert np.std(ranks) == pytest.approx(12**-0.5, abs=0.03)  # a posterior too narrow or too wide shows here


def test_hidden_states_are_put_in_one_order_or_the_report_says_why_not(monkeypatch):
    data = series(np.random.default_rng(1), [[0.9, 0.1], [0.3, 0.7]], [-2, 2], 100)
    draws = fgc.compile(HMM.format("0, 0", 5)).sample_weights(data, warmup=150, seed=1)
    assert "relabelled" in draws.report.reason
    np.testing.assert_allclose(draws["mean"].mean(1), [[-2, 2]] * 4, atol=0.4)
    monkeypatch.setattr("fgc.runtime.learning.posterior.starts._best_order", lambda _, w, __: w)
    with pytest.warns(fgc.ConvergenceWarning, match="only in the order of the states of `z`"):
        fgc.compile(HMM.format("-0.5, 0.5", 5)).sample_weights(data, draws=300, warmup=150, seed=1)


def test_a_weight_without_a_prior_and_a_likelihood_that_is_not_exact_are_refused():
    grid = "var y[40, 40]: bool\nweight J\nfactor for i, j: J * (y[i, j] == y[i+1, j])\n"
    grid += "factor for i, j: J * (y[i, j] == y[i, j+1])\n"
    with pytest.raises(fgc.ModelError, match="`J` has no prior"):
        fgc.compile(grid).sample_weights({"y": np.zeros((40, 40), bool)})
    with pytest.raises(fgc.LimitError, match="need the exact likelihood"):
        fgc.compile(grid + "factor: J ~ normal(0, 1)").sample_weights({"y": np.zeros((40, 40), bool)})


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "faces.csv").write_text("face\n0\n0\n0\n1\n2\n2\n")
    (tmp_path / "die.fg").write_text(DIE + 'sample_weights "faces.csv" with chains = 2, seed = 1\n')
    assert main(["run", "die.fg", "--json"]) == 0
    assert '"divergences": 0' in capsys.readouterr().out
    assert main(["sample-weights", "die.fg", "--draws", "1500", "-o", "draws.csv", "--plot", "traces.png"]) == 0
    rows = list(csv.DictReader((tmp_path / "draws.csv").read_text().splitlines()))
    assert len(rows) == 3000 and np.mean([float(row["p[2]"]) for row in rows]) == pytest.approx(5 / 11.5, abs=0.03)


def test_a_start_at_which_the_density_is_level():
    model = fgc.compile("var y[10]: bool\nweight p > 0 < 1\nfactor: p ~ beta(2, 2)\nfactor for i: y[i] ~ bernoulli(p)")
    draws = model.sample_weights({"y": [0, 1] * 5}, seed=1, chains=2)["p"]
    assert stats.kstest(draws.ravel(), stats.beta(7, 7).cdf).statistic < 0.05


FLAT = "def flat(w) = 0 * w\ndata x: real\nvar y: bool\nweight a, b\nfactor: a ~ flat()\nfactor: b ~ flat()\n"
SCALE = "def jeffreys(s) = -log(s)\ndata x: real\nvar y: bool\nweight s > 0\nfactor: s ~ jeffreys()\n"


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("text", "x", "y"),
    [
        (FLAT + "factor: y ~ bernoulli_logit(a + b * x)", [1, 2, 3, 4], [0, 0, 1, 1]),
        (FLAT + "factor: y ~ bernoulli_logit(a + b * x)", [0, 0, 1, 1], [0, 1, 1, 1]),
        (FLAT + "factor: y ~ bernoulli_logit(a + b * x)", [0, 0, 1, 1], [1, 1, 0, 1]),
        (FLAT + "factor: y ~ bernoulli_logit(a + b * x)", [2, 2, 2, 2], [0, 1, 1, 1]),
        (FLAT + "factor: y ~ bernoulli_logit(a)", [1, 2, 3, 4], [0, 1, 0, 1]),
        (SCALE + "factor: y ~ bernoulli_logit(s * x)", [1, 2, 3, 4], [0, 1, 0, 1]),
    ],
    ids=["separable", "one group all true", "the reference group all true", "a ridge", "unread", "a scale"],
)
def test_an_improper_posterior_is_refused(text, x, y):
    with pytest.raises(fgc.ModelError, match="the posterior is improper"):
        fgc.compile(text).sample_weights({"x": x, "y": y}, seed=1, chains=1, warmup=10, draws=4)


@pytest.mark.filterwarnings("ignore:ArviZ has an axis")
def test_improper_priors_with_a_proper_posterior_and_names_that_arviz_uses():
    model = fgc.compile("""
        def flat(w) = 0 * w
        def jeffreys(s) = -log(s)
        var x: real
        weight draw, chain > 0
        factor: draw ~ flat()
        factor: chain ~ jeffreys()
        factor: x ~ normal(draw, chain)
    """)
    x = np.random.default_rng(0).normal(3, 2, 12)
    draws = model.sample_weights({"x": x}, seed=1, chains=2)
    found = draws.to_arviz().posterior
    assert stats.kstest(found["draw_"].values.ravel(), stats.t(11, x.mean(), stats.sem(x)).cdf).statistic < 0.05
    assert (found["chain_"] == draws["chain"]).all() and draws.rows()[0] == ["chain", "draw", "draw_", "chain_"]


LINE = """
data x: real
var y: real
weight a, b
factor: a ~ normal(0, 3)
factor: b ~ normal(0, 3)
factor: y ~ normal(a + b * x, 1)
"""


def test_loo_agrees_with_leaving_each_example_out():
    arviz, random = pytest.importorskip("arviz"), np.random.default_rng(0)
    x = random.normal(size=30)
    y, design = random.normal(1 + 2 * x), np.column_stack([np.ones(30), x])
    data = fgc.compile(LINE).sample_weights({"x": x, "y": y}, seed=1, chains=2).to_arviz()
    precision = np.linalg.inv(9 * design @ design.T + np.eye(30))  # of y, with the weights integrated out
    left_out = stats.norm.logpdf(precision @ y / precision.diagonal(), 0, precision.diagonal() ** -0.5)
    found = arviz.loo(data, pointwise=True)
    np.testing.assert_allclose(found.loo_i if hasattr(found, "loo_i") else found.elpd_i, left_out, atol=0.05)
    np.testing.assert_array_equal(data.observed_data["y"], y)
    means = data.posterior["a"].values[..., None] + data.posterior["b"].values[..., None] * x
    assert stats.kstest((data.posterior_predictive["y"].values - means).ravel(), "norm").pvalue > 0.01
    assert data.sample_stats["energy"].shape == (2, 1000) and (data.sample_stats["tree_depth"] >= 1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values, _: None, None),
        (lambda _, sampler: sampler["diverging"].put([7], True), None),
        (lambda _, sampler: sampler["diverging"].put(range(20), True), "20 of the draws diverged"),
        (lambda _, sampler: sampler["reached_max_treedepth"].put(range(900), True), "greatest depth"),
        (lambda values, _: np.add(values[0], 0.5, out=values[0]), "R-hat is 1.0"),
        (lambda values, _: np.put(values, np.arange(4000).reshape(8, -1)[:, :25], 9 + values[0, :200]), "sample size"),
    ],
)
def test_how_draws_are_judged(change, message):
    from fgc.runtime.learning.posterior.judgement import Diagnostics, doubt

    values = np.random.default_rng(0).normal(size=(4, 1000, 1))
    change(values, sampler := {name: np.zeros((4, 1000), bool) for name in ("diverging", "reached_max_treedepth")})
    found = doubt(values, Diagnostics.of(values), sampler, None, [])
    assert found is None if message is None else message in found
