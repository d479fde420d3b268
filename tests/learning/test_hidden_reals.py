"""Hidden reals, against closed forms for normal models and against dense sums for the rest."""

import pickle

import numpy as np
import pytest
from agreement import close, posterior
from programs import gap_program
from scipy import special, stats

import fgc
from fgc.base.errors import ConvergenceWarning, DataError, ModelError

GROUPS = """
var y[4]: real
var effect: real
weight base, between > 0, within > 0
factor: effect ~ normal(base, between)
factor for i: y[i] ~ normal(effect, within)
"""
GAPS = """
size n
var x[n]: real
weight slope, sd > 0
factor: x[0] ~ normal(0, 2)
factor for t: x[t+1] ~ normal(slope * x[t], sd)
"""


def groups(unit=1.0, shift=0.0):
    random = np.random.default_rng(0)
    y = (1 + 1.5 * random.normal(size=(30, 1)) + 0.5 * random.normal(size=(30, 4))) * unit + shift
    return y, [{"y": row} for row in y]


@pytest.mark.parametrize(("unit", "shift"), [(1.0, 0.0), (1e4, 3e6), (1e-5, 0.0)])
def test_a_one_way_layout_has_the_estimates_of_its_analysis_of_variance(unit, shift):
    y, rows = groups(unit, shift)
    fitted = fgc.compile(GROUPS).fit(rows)
    within = y.var(axis=1, ddof=1).mean()
    between = y.mean(axis=1).var() - within / 4
    assert fitted.weights["base"] == pytest.approx(y.mean(), abs=1e-4 * unit)
    assert [fitted.weights["within"] ** 2, fitted.weights["between"] ** 2] == pytest.approx([within, between], rel=1e-3)
    summary, truth = fitted.summary(rows), stats.multivariate_normal(np.full(4, y.mean()), between + within * np.eye(4))
    assert summary.log_likelihood == pytest.approx(truth.logpdf(y).sum(), abs=1e-4)
    assert summary.stderr["base"] == pytest.approx(y.mean(axis=1).std() / np.sqrt(30), rel=1e-3)
    assert -30 * fitted.nll(rows) == pytest.approx(summary.log_likelihood, abs=1e-4)
    assert summary.parameters == 3 and fitted.training.nodes == summary.report.nodes == 9


def test_a_saved_model_gives_the_posterior_of_an_effect(tmp_path):
    fitted = fgc.compile(GROUPS).fit(groups()[1])
    fitted.save(tmp_path / "groups.fgm")
    model = pickle.loads(pickle.dumps(fgc.load(tmp_path / "groups.fgm")))
    assert "9 quadrature nodes" in str(model.training)
    base, between, within = (float(model.weights[name]) for name in ("base", "between", "within"))
    variance = 1 / (1 / between**2 + 2 / within**2)
    truth = stats.norm(variance * (base / between**2 + 5 / within**2), np.sqrt(variance))
    given = model.given(y=[2.0, None, 3.0, None])
    assert given.expect("effect").value == pytest.approx(truth.mean(), abs=1e-7)
    assert given.expect("y[1]").value == pytest.approx(truth.mean(), abs=1e-7)
    tail = given.expect("effect > 2.7")
    assert abs(tail.value - truth.sf(2.7)) < tail.stderr < 2e-3 and not tail.report.exact
    draws = given.sample(4000, seed=1)
    assert set(draws) == {"y", "effect"} and (draws["y"][:, 0] == 2).all()
    assert stats.kstest(draws["effect"], truth.cdf).pvalue > 0.01
    assert stats.kstest(draws["y"][:, 1], stats.norm(truth.mean(), np.sqrt(variance + within**2)).cdf).pvalue > 0.01
    assert given.given(effect=1.0).expect("y[1]").value == 1.0
    with pytest.raises(DataError, match="`effect` is missing"):
        given.top(1)


def test_gaps_in_an_autoregression_are_integrated_out():
    slope, sd, x = 0.7, 0.8, np.random.default_rng(1).normal(size=12)
    mixing = np.tril(slope ** np.subtract.outer(np.arange(12.0), np.arange(12))) * np.r_[2, np.full(11, sd)]
    covariance, x[[0, 3, 4, 5, 8, 11]] = mixing @ mixing.T, np.nan
    seen, model = ~np.isnan(x), fgc.compile(GAPS).with_weights(slope=slope, sd=sd)
    inner = covariance[np.ix_(seen, seen)]
    assert -model.nll([{"x": x}]) == pytest.approx(stats.multivariate_normal(cov=inner).logpdf(x[seen]), abs=1e-5)
    means = covariance[:, seen] @ np.linalg.solve(inner, x[seen])
    for t in (0, 4, 11):
        assert model.given(x=x).expect(f"x[{t}]").value == pytest.approx(means[t], abs=1e-6)


def test_an_effect_composes_with_a_hidden_chain():
    model = fgc.compile("""
        size n
        var z[n]: bool
        var y[n]: int
        var frailty: real
        weight shape > 0, gain
        factor: frailty ~ gamma(shape, shape)
        factor: z[0] ~ bernoulli(0.4)
        factor for t: z[t+1] ~ bernoulli(0.8 if z[t] else 0.3)
        factor for t: y[t] ~ poisson(frailty * exp(gain * z[t]))
    """).with_weights(shape=2.0, gain=1.2)
    y, paths = np.array([0, 4, 1, 6]), np.indices([2] * 4).reshape(4, -1).T
    prior = np.where(paths[:, 0], 0.4, 0.6) * np.array([[0.7, 0.3], [0.2, 0.8]])[paths[:, :-1], paths[:, 1:]].prod(1)
    rate = 2 + np.exp(1.2 * paths).sum(axis=1)  # the gamma is conjugate
    joint = prior * np.exp(1.2 * paths @ y) * 4 * special.gamma(13) / rate**13 / special.factorial(y).prod()
    given, posterior = model.given(y=y), joint / joint.sum()
    assert given.log_z().value == pytest.approx(np.log(joint.sum()), abs=1e-5)
    assert given.marginals()["z"][:, 1] == pytest.approx(posterior @ paths, abs=1e-5)
    assert model.predict_marginals([{"y": y}] * 2)[1]["z"][:, 1] == pytest.approx(posterior @ paths, abs=1e-5)
    assert given.expect("frailty").value == pytest.approx(posterior @ (13 / rate), abs=1e-6)
    best = paths[joint.argmax()].tolist()
    assert given.map()["z"].tolist() == model.predict([{"y": y}])[0]["z"].tolist() == best


def test_the_filter_has_what_was_known_of_an_effect_at_each_time():
    """At the end that is 300 times narrower than at the start."""
    model = fgc.compile("""
        size n
        data sd[n]: real
        var z[n]: bool
        var y[n]: real
        var effect: real
        factor: effect ~ normal(0, 3)
        factor: z[0] ~ bernoulli(0.4)
        factor for t: z[t+1] ~ bernoulli(0.8 if z[t] else 0.3)
        factor for t: y[t] ~ normal(effect + 2 * z[t] * sd[t], sd[t])
    """)
    y, sd = np.array([4.0, -1.0, 0.5]), np.array([1.0, 2.0, 0.01])
    found = model.given(y=y, sd=sd).filter()
    assert list(found) == ["z"] and found.report.exact
    for n in (1, 2, 3):
        paths = np.indices([2] * n).reshape(n, -1).T
        moves = np.array([[0.7, 0.3], [0.2, 0.8]])[paths[:, :-1], paths[:, 1:]].prod(1)
        density = stats.multivariate_normal(cov=9 + np.diag(sd[:n] ** 2)).pdf(y[:n] - 2 * paths * sd[:n])
        joint = np.where(paths[:, 0], 0.4, 0.6) * moves * density
        assert found["z"][n - 1, 1] == pytest.approx(joint @ paths[:, -1] / joint.sum(), abs=1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore::fgc.ModelWarning")
def test_random_programs(seed):
    made = gap_program(seed)
    found = posterior(made.text, made.data, made.weights, made.evidence, made.consts)
    log_z, marginals = made.integrated(np.linspace(-8, 8, 61))
    close(found.log_z().value, log_z, 1e-5)
    close(found.marginals("y")["y"], marginals, 1e-5)


def test_a_hidden_state_chooses_the_family_of_an_effect():
    text = "var y, h: real\nvar z: bool\nfactor: z ~ bernoulli(0.3)\nfactor: y ~ normal(h, 1)\n"
    given = fgc.compile(text + "factor: h ~ student_t(3, 1, 1) if z else normal(0, 1)").given(y=2.5)
    heavy = 0.3 * stats.t(3, 1).expect(stats.norm(2.5).pdf)
    close(given.marginals()["z"][1], heavy / (heavy + 0.7 * stats.norm(0, np.sqrt(2)).pdf(2.5)), 1e-5)


NESTED = """
var y[I, J]: real
var whole: real
var row[I]: real
var column[J]: real
factor: whole ~ normal(0, 1)
factor for i: row[i] ~ normal(0, 0.7)
factor for j: column[j] ~ normal(0, 0.5)
factor for i, j: y[i, j] ~ normal(whole + row[i] + column[j], 1)
"""


def test_three_may_be_linked_and_no_more():
    model, y = fgc.compile(f"size I, J\n{NESTED}"), np.array([[0.3], [1.9]])
    truth = stats.multivariate_normal(cov=1.25 + 1.49 * np.eye(2)).logpdf(y.ravel())
    assert model.given(y=y).log_z().value == pytest.approx(truth, abs=1e-5)
    with pytest.raises(ModelError, match="linked at once") as refusal:
        model.given(y=np.zeros((3, 3)))
    assert "sample_weights" in refusal.value.hint


def test_an_integral_that_does_not_settle_says_so():
    model = fgc.compile("var y, h: real\nfactor: h ~ normal(0, 1)\nfactor: y ~ normal(3 if h > 0.3 else 0, 1)")
    with pytest.warns(ConvergenceWarning, match="has not settled"):
        report = model.given(y=1.4).log_z().report
    assert not report.exact and not report.converged


def test_only_the_exact_likelihood_integrates():
    with pytest.raises(DataError, match="`effect` is missing"):
        fgc.compile(GROUPS).fit(groups()[1], method="gibbs")


@pytest.mark.filterwarnings("ignore:nuts did not converge")  # too short a run to pass as converged
def test_posterior_draws_of_a_mean_have_their_closed_form():
    model = fgc.compile("""
        var y[4]: real
        var effect: real
        weight base
        factor: base ~ normal(0, 1)
        factor: effect ~ normal(base, 1.5)
        factor for i: y[i] ~ normal(effect, 0.5)
    """)
    y, rows = groups()
    precision = 1 + 30 / (1.5**2 + 0.5**2 / 4)
    draws = model.sample_weights(rows, draws=300, warmup=150, chains=2, seed=1)["base"]
    assert draws.mean() == pytest.approx(y.mean() * (precision - 1) / precision, abs=0.05)
    assert draws.std() == pytest.approx(precision**-0.5, rel=0.15)
