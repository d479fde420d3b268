"""`multi_normal`, `ctmc`, `stationary` and covariance weights, on the schedule and on the ground."""

import pickle

import numpy as np
import pytest
from agreement import close
from scipy import linalg, stats
from test_hessians import assert_exact

import fgc
from fgc.base.errors import ConvergenceWarning, DataError, ModelError
from fgc.compiler.schedule.placing import Unscheduled
from fgc.runtime.exact.routes import Router
from fgc.runtime.learning import sufficient

pytestmark = pytest.mark.usefixtures("interpreted")

NORMAL = "var x[3]: real\nweight mean[3]\ncovariance weight S[3, 3]\nfactor: x ~ multi_normal(mean, S)\n"
MIXTURE = """
var x[2]: real
var z: 2
simplex weight share[2]
weight mean[2, 2]
covariance weight S[2, 2, 2]
factor: z ~ categorical(share)
factor: x ~ multi_normal(mean[z], S[z])
"""
VISITS = """
size n
data at[n]: real
var state[n]: 3
weight rate[3, 3] >= 0
factor: state[0] ~ point(0)
factor for t: state[t+1] ~ ctmc(rate, state[t], at[t+1] - at[t], {2})
"""
MEAN, S = np.array([1.0, -2, 0.5]), np.array([[2, 0.9, -0.5], [0.9, 1, 0.1], [-0.5, 0.1, 0.7]])
RATES = np.array([[0, 0.7, 0.1], [0.3, 0, 0.5], [0, 0, 0]])


def moved(time):
    return linalg.expm(time * (RATES - np.diag(RATES.sum(axis=1))))


def drawn(count, missing=0.0):
    random = np.random.default_rng(0)
    x = random.multivariate_normal(MEAN, S, count)
    return np.where(random.random(x.shape) < missing, np.nan, x)


@pytest.fixture(params=["scheduled", "ground"])
def route(request, monkeypatch):
    def refuse(*_, **__):
        raise Unscheduled("a test of the ground")

    if request.param == "ground":
        monkeypatch.setattr(Router, "scheduled", refuse)


def test_missing_entries_are_marginalised(route):
    x, model = drawn(20, 0.4), fgc.compile(NORMAL).with_weights(mean=MEAN, S=S)
    seen = [(row, ~np.isnan(row)) for row in x if not np.isnan(row).all()]
    truth = sum(stats.multivariate_normal(MEAN[at], S[np.ix_(at, at)]).logpdf(row[at]) for row, at in seen)
    close(-20 * model.nll({"x": x}), truth)
    assert_exact(model, {"x": x})


@pytest.mark.parametrize("units", [np.ones(3), np.array([1e6, 1, 1e-5])])
def test_a_fit_has_the_sample_s_moments_and_their_errors(units, route):
    rows = {"x": drawn(40) * units}
    summary, truth = fgc.compile(NORMAL).fit(rows).summary(rows), np.cov(rows["x"].T, bias=True)
    np.testing.assert_allclose(summary.estimate["S"], truth, 1e-7)
    variances = (truth**2 + np.outer(truth.diagonal(), truth.diagonal())) / 40
    np.testing.assert_allclose(summary.stderr["S"], np.sqrt(variances), 1e-6)
    assert summary.parameters == 9


def test_em_with_gaps_has_the_closed_form_of_a_monotone_pattern(route):
    x = drawn(40)
    x[25:, 1] = np.nan
    fitted, design = fgc.compile(NORMAL).fit({"x": x}), np.c_[np.ones(40), x[:, [0, 2]]]
    slopes, (squares,), *_ = np.linalg.lstsq(design[:25], x[:25, 1])
    assert "EM" in fitted.training.reason and fitted.training.converged
    close(fitted.weights["mean"][1], (design @ slopes).mean(), 1e-5)
    close(fitted.weights["S"][1, 1], (design @ slopes).var() + squares / 25, 1e-5)


@pytest.mark.parametrize(
    ("mean", "options"),
    [("mean[3]", {"fixed": {"mean[1]": 0}}), ("mean[i in 3 if i != 1]", {}), ("mean[3] >= 0", {})],
)
def test_a_mean_that_is_held_moves_the_others(mean, options):
    x = drawn(40) + np.array([0, 0, 3])
    spread, fitted = np.cov(x.T), fgc.compile(NORMAL.replace("mean[3]", mean)).fit({"x": x}, **options)
    close(fitted.weights["mean"], x.mean(axis=0) - spread[1] / spread[1, 1] * x[:, 1].mean(), 1e-6)


@pytest.mark.parametrize(
    "lines",
    [
        "factor: x[0] ~ multi_normal(mean[0], V[0])\nfactor: x[1] ~ multi_normal(mean[0], V[1])",
        "factor for g in 2: x[g] ~ multi_normal(mean[g // 2], V[g])",
    ],
)
def test_a_mean_under_two_covariances_is_weighted_by_both(lines):
    known, x = np.array([S, np.eye(3)]), drawn(2)
    model = fgc.compile(f"const V[2, 3, 3] = {known.tolist()}\nvar x[2, 3]: real\nweight mean[1, 3]\n{lines}")
    precisions = np.linalg.inv(known)
    truth = np.linalg.solve(precisions.sum(axis=0), np.einsum("nij,nj->i", precisions, x))
    close(model.fit([{"x": x}]).weights["mean"][0], truth, 1e-6)


def test_forecasts_of_a_saved_model_are_conditional_normals(tmp_path):
    fgc.compile(NORMAL).with_weights(mean=MEAN, S=S).save(tmp_path / "normal.fgm")
    model = pickle.loads(pickle.dumps(fgc.load(tmp_path / "normal.fgm")))
    mean = MEAN[0] + S[0, 1:] @ np.linalg.solve(S[1:, 1:], [0, 1] - MEAN[1:])
    close(model.given(x=[None, 0, 1]).expect("x[0]").value, mean)
    draws, rest = model.given(x=[None, 0, None]).sample(5000, seed=1)["x"], [0, 2]
    truth = S[np.ix_(rest, rest)] - np.outer(S[rest, 1], S[rest, 1])
    white = np.linalg.solve(np.linalg.cholesky(truth), (draws[:, rest] - MEAN[rest] - 2 * S[rest, 1]).T)
    assert stats.kstest(white.ravel(), "norm").pvalue > 0.01 and abs(np.corrcoef(white)[0, 1]) < 0.05
    with pytest.raises(DataError, match="positive definite"):
        model.with_weights(S=np.ones((3, 3)))


def test_simulated_rows_have_their_covariance_and_keep_their_gaps():
    x = drawn(4000)
    x[0, 0] = np.nan
    found = fgc.compile(NORMAL).with_weights(mean=MEAN, S=S).simulate({"x": x}, seed=1)["x"]
    assert (np.isnan(found) == np.isnan(x)).all()
    white = np.linalg.solve(np.linalg.cholesky(S), (found[1:] - MEAN).T)
    assert stats.kstest(white.ravel(), "norm").pvalue > 0.01 and abs(np.cov(white) - np.eye(3)).max() < 0.08


def test_a_mixture_finds_clusters_that_differ_in_their_correlation():
    random = np.random.default_rng(2)
    halves = [random.multivariate_normal([3 * r, 0], [[1, r], [r, 1]], 25) for r in (-0.95, 0.95)]
    fitted = fgc.compile(MIXTURE).fit({"x": np.vstack(halves)}, seed=1, restarts=2)
    assert sufficient.kinds(fitted._program)[1], "the M-step is closed"
    order = np.argsort(fitted.weights["mean"][:, 0])
    np.testing.assert_allclose(fitted.weights["S"][order], [np.cov(x.T, bias=True) for x in halves], atol=0.02)
    assert_exact(fitted, {"x": np.vstack(halves)[::5]})


def test_columns_that_determine_each_other_are_named():
    x = drawn(10)
    with pytest.warns(ConvergenceWarning, match="`S` becomes singular"):
        fgc.compile(NORMAL).fit({"x": np.c_[x[:, :2], x[:, 0] - x[:, 1]]})


@pytest.mark.filterwarnings("ignore:nuts did not converge")  # too short a run to pass as converged
def test_the_mode_and_the_draws_under_a_conjugate_prior():
    text = "var x[2]: real\nconst scale[2, 2] = [[2, 0.5], [0.5, 1]]\ncovariance weight S[2, 2]\n"
    model, x = fgc.compile(text + "factor: S ~ inv_wishart(4, scale)\nfactor: x ~ multi_normal(0, S)"), drawn(8)[:, ::2]
    truth = stats.invwishart(12, [[2, 0.5], [0.5, 1]] + x.T @ x)
    fitted = model.fit({"x": x})
    close(fitted.weights["S"], truth.mode(), 1e-6)
    prior = stats.invwishart(4, [[2, 0.5], [0.5, 1]]).logpdf(truth.mode())
    close(-8 * fitted.training.objective, prior + stats.multivariate_normal(cov=truth.mode()).logpdf(x).sum())
    assert_exact(model, {"x": x})
    draws = model.sample_weights({"x": x}, draws=250, warmup=100, chains=2, seed=1)["S"].reshape(-1, 2, 2)
    assert (abs(draws.mean(axis=0) - truth.mean()) < 0.2 * np.sqrt(truth.var())).all()


def test_rows_of_a_weight_have_a_normal_prior():
    model = fgc.compile("""
        const S[2, 2] = [[2, 0.5], [0.5, 1]]
        var y[3, 2]: real
        weight b[3, 2]
        factor for g: b[g] ~ multi_normal(0, S)
        factor for g, i: y[g, i] ~ normal(b[g, i], 1)
    """)
    y, prior = drawn(3)[:, :2], np.array([[2, 0.5], [0.5, 1]])
    close(model.fit([{"y": y}]).weights["b"], y @ np.linalg.solve(prior + np.eye(2), prior), 1e-6)


def test_correlated_effects_are_integrated_out():
    model = fgc.compile("""
        var y[3]: real
        var u[2]: real
        covariance weight S[2, 2]
        factor: u ~ multi_normal(0, S)
        factor for i: y[i] ~ normal(u[0] + u[1] * (i - 1), 1)
    """).with_weights(S=S[:2, :2])
    y, design = drawn(2), np.array([[1, -1], [1, 0], [1, 1]])
    truth = stats.multivariate_normal(cov=design @ S[:2, :2] @ design.T + np.eye(3))
    close(-2 * model.nll({"y": y}), truth.logpdf(y).sum(), 1e-6)


def test_an_exact_time_of_entry_has_a_density_and_a_missed_visit_changes_nothing(route):
    model, truth = fgc.compile(VISITS).with_weights(rate=RATES), moved(1.5)[0, 1] * (moved(2) @ RATES)[1, 2]
    close(-model.nll([{"at": [0, 1.5, 3.5], "state": [0, 1, 2]}]), np.log(truth))
    close(-model.nll([{"at": [0, 1.5, 2, 3.5, 9], "state": [0, 1, None, 2, None]}]), np.log(truth))
    close(model.given(at=[0, 1.5, 3.5], state=[0, 1, None]).marginals()["state"][2], moved(2)[1])
    rows = [{"at": [0, 1, 4, 4.5], "state": [0, None, 1, 2]}, {"at": [2, 3], "state": [0, 0]}]
    assert_exact(fgc.compile(VISITS.replace(">= 0", "> 0")), rows)


def test_a_hidden_state_is_entered_exactly_where_it_is_read(route):
    text = VISITS + "var seen[n]: bool\nfactor for t: seen[t] ~ point(state[t] == 2)"
    model, alive = fgc.compile(text).with_weights(rate=RATES), moved(1)[0] * [1, 1, 0]
    close(-model.nll([{"at": [0, 1, 3], "seen": [0, 0, 1]}]), np.log(alive @ moved(2) @ RATES[:, 2]))
    given = model.given(at=[0, 1, 3], seen=[0, 0, None])
    close(given.marginals()["state"][2], alive @ moved(2) / alive.sum())
    close(given.filter("state")["state"][1], alive / alive.sum())


@pytest.mark.parametrize("unit", [1.0, 365.25e3])
def test_rates_at_even_visits_are_the_logarithm_of_the_counts(unit, route):
    text = (
        "data gap: real\ndata before: 2\nvar after: 2\nweight rate[2, 2] > 0\nfactor: after ~ ctmc(rate, before, gap)"
    )
    rows = {"gap": np.full(20, unit), "before": np.repeat([0, 1], 10), "after": np.repeat([0, 1, 0, 1], [8, 2, 3, 7])}
    summary, truth = fgc.compile(text).fit(rows).summary(rows), linalg.logm([[0.8, 0.2], [0.3, 0.7]])
    close(summary.estimate["rate"][[0, 1], [1, 0]] * unit, truth[[0, 1], [1, 0]], 1e-6)
    assert summary.parameters == 2


def test_a_chain_that_starts_from_its_stationary_row(route):
    model = fgc.compile("""
        size n
        var z[n]: 3
        simplex weight move[3, 3]
        factor: z[0] ~ categorical(stationary(move))
        factor for t: z[t+1] ~ categorical(move[z[t]])
    """)
    row = np.linalg.matrix_power(move := np.random.default_rng(0).dirichlet(np.ones(3), 3), 200)[0]
    close(model.with_weights(move=move).given(n=3).marginals()["z"], [row] * 3)
    assert_exact(model, [{"z": [0, 1, None, 2]}, {"z": [2, 2]}])
    with pytest.raises(ModelError, match="no single stationary row"):
        model.with_weights(move=np.eye(3)).given(n=2).marginals()


def test_a_known_covariance_for_each_example(route):
    model = fgc.compile("data V[3, 3]: real\nvar x[3]: real\nweight mean[3]\nfactor: x ~ multi_normal(mean, V)")
    x, known = drawn(4), np.array([S, np.eye(3), S, S + 2 * np.eye(3)])
    precisions = np.linalg.inv(known)
    truth = np.linalg.solve(precisions.sum(axis=0), np.einsum("nij,nj->i", precisions, x))
    close(model.fit({"x": x, "V": known}).weights["mean"], truth, 1e-6)


def test_pytorch_has_the_same_gradient():
    torch = pytest.importorskip("torch")
    from fgc.torch import Module

    model, x = fgc.compile(NORMAL).with_weights(mean=MEAN, S=S), drawn(5)
    module = Module(model).double()
    (loss := module(x=torch.tensor(x))).backward()
    close(loss.item(), model.nll({"x": x}), 1e-6)
    close(module.weights["mean"].grad.numpy(), np.linalg.solve(S, MEAN - x.mean(axis=0)), 1e-5)
    torch.optim.SGD(module.parameters(), 0.01).step()
    assert module.fitted().nll({"x": x}) < loss.item()
