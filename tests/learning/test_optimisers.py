"""Fits reach the optimum whatever the units and origins of the columns, and say when there is none."""

import numpy as np
import pytest
from agreement import close

import fgc
from fgc.runtime.learning import feature_moments, objective
from fgc.runtime.learning.fitting import training
from fgc.runtime.learning.optimisers import newton

REGRESSION = """
size d, K
data x[d]: real
var y: K
weight base[K], slope[d, K]
factor: base[y] + sum(slope[c, y] * x[c] for c)
"""
# Its only intercept is spread over the table of pairs, and one column scales that table's diagonal.
CHAIN = """
size d, K
data x[d]: real
var y[2]: K
weight pair[K, K], slope[d, K], same
factor: pair[y[0], y[1]] + sum(slope[c, y[1]] * x[c] for c) + same * x[0] * (y[0] == y[1])
"""
MIXTURE = "var c: 2\nvar x[6]: bool\nweight W[2, 6] = 0, p[2] = 0\nfactor for i: W[c, i] * x[i]\nfactor: p[c]"


@pytest.fixture(params=["newton", "lbfgs"])
def optimiser(request, monkeypatch):
    if request.param == "lbfgs":
        monkeypatch.setattr(objective, "SMALL", 0)
        monkeypatch.setattr(feature_moments, "_FEW", 0)
    return request.param


def simulated(seed, text=REGRESSION, count=300):
    """(a model, standard columns, labels, the same columns in other units and from other origins)."""
    random = np.random.default_rng(seed)
    columns, labels = random.integers(1, 5), random.integers(2, 5)
    x = random.normal(size=(count, columns)) @ (np.eye(columns) + 0.3 * random.normal(size=(columns, columns)))
    y = (x @ random.normal(0, 0.6, (columns, labels)) + random.gumbel(size=(count, labels))).argmax(axis=1)
    if text == CHAIN:
        y = np.stack([np.where(random.random(count) < 0.3, y, random.integers(labels, size=count)), y], axis=1)
    origins = random.choice([-1, 0, 1], columns) * 10 ** random.uniform(0, 5, columns)
    moved = (x + origins) * 10 ** random.uniform(-6, 6, columns)
    return fgc.compile(text, {"d": int(columns), "K": int(labels)}), x, y, moved


def least_nll(x, y):
    """Of a multinomial regression, by Newton's method on standard columns."""
    x, seen = np.c_[np.ones(len(x)), x], np.eye(y.max() + 1)[y]
    w = np.zeros((x.shape[1], seen.shape[1]))
    for _ in range(12):
        p = np.exp(x @ w) / np.exp(x @ w).sum(axis=1, keepdims=True)
        covariance = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None])
        hessian = np.einsum("ni,nkl,nj->ikjl", x, covariance, x).reshape(w.size, w.size)
        w -= np.linalg.lstsq(hessian, (x.T @ (p - seen)).ravel(), 1e-10)[0].reshape(w.shape)
    return -np.log((p * seen).sum(axis=1)).mean()


@pytest.mark.parametrize("seed", range(12))
def test_units_and_origins_do_not_move_the_likelihood(seed, optimiser):
    model, x, y, moved = simulated(seed)
    close(model.fit({"x": moved, "y": y}).nll({"x": moved, "y": y}), least_nll(x, y), 1e-8)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loss", ["likelihood", "pseudolikelihood"])
def test_nor_where_the_intercept_is_a_sum_of_weights(seed, loss):
    model, x, y, moved = simulated(seed, CHAIN)
    plain, other = (model.fit({"x": each, "y": y}, objective=loss).training for each in (x, moved))
    close(other.objective, plain.objective, 1e-8)


@pytest.mark.parametrize("options", [{"batch_size": 100}, {"method": "gibbs", "sweeps": 2}, {"method": "bp"}])
def test_nor_for_the_other_learners(options):
    model, x, y, moved = simulated(0)
    assert model.fit({"x": moved, "y": y}, seed=0, **options).nll({"x": moved, "y": y}) < least_nll(x, y) + 1e-3


def test_nor_with_early_stopping(optimiser):
    model, x, y, moved = simulated(3, count=2000)
    train, held = {"x": moved[:1500], "y": y[:1500]}, {"x": moved[1500:], "y": y[1500:]}
    assert model.fit(train, validation=held).nll(train) < least_nll(x[:1500], y[:1500]) + 0.01


@pytest.mark.parametrize("options", [{"l2": 0.01}, {"l1": {"slope": 0.02}}, {"l1": 1e-4, "l2": 1e-6}])
def test_a_penalty_stays_that_of_the_weights_as_declared(options, optimiser):
    if optimiser == "lbfgs" and "l2" in options and "l1" in options:
        options = {"l2": options["l2"], "l1": {"slope": 1e-4}}
    model, x, y, _ = simulated(1)
    x = x * 5 + 2010
    fitted = model.fit({"x": x, "y": y}, **options)
    base, slope = fitted.weights["base"], fitted.weights["slope"]
    odds = np.exp(x @ slope + base - (x @ slope + base).max(axis=1, keepdims=True))
    error = (odds / odds.sum(axis=1, keepdims=True) - np.eye(len(base))[y]) / len(y)
    for name, w, gradient, size in (("base", base, error.sum(axis=0), 1), ("slope", slope, x.T @ error, 2010)):
        l1 = options.get("l1", 0)
        l1, gradient = l1.get(name, 0) if isinstance(l1, dict) else l1, gradient + options.get("l2", 0) * w
        close(np.where(w == 0, np.maximum(abs(gradient) - l1, 0), gradient + l1 * np.sign(w)) / size, 0, 1e-5)


def test_of_the_weights_that_fit_alike_the_least_are_found():
    model, x, y, _ = simulated(2)
    fitted = model.fit({"x": x * 1000, "y": y})
    close([fitted.weights["base"].sum(), *fitted.weights["slope"].sum(axis=1) * 1000], 0, 1e-4)


@pytest.mark.parametrize("options", [{}, {"batch_size": 20}, {"method": "gibbs"}])
def test_a_case_that_never_occurs_is_named_and_the_rest_are_still_estimated(options, optimiser):
    model = fgc.compile("domain G = {a, b}\ndata g: G\nvar y: bool\nweight w[G]\nfactor: w[g] * y")
    rows = {"g": ["a"] * 20 + ["b"] * 20, "y": [1] * 15 + [0] * 25}
    with pytest.warns(fgc.ConvergenceWarning, match=r"`w\[b\]` grows without bound"):
        fitted = model.fit(rows, seed=0, **options)
    assert (
        abs(fitted.weight("w", "a") - np.log(3)) < (0.05 if options else 1e-5) and -100 < fitted.weight("w", "b") < -4
    )


def test_a_failed_line_search_is_not_convergence(optimiser, monkeypatch):
    model, x, y, _ = simulated(0)
    monkeypatch.setattr(newton.line_search, "search", lambda *_: None)
    monkeypatch.setattr(newton._Newton, "_advance", lambda _: False)
    with pytest.warns(fgc.ConvergenceWarning, match="no step lowers the objective"):
        assert not model.fit({"x": x, "y": y}).training.converged


def two_classes():
    random = np.random.default_rng(0)
    return {"x": random.random((500, 6)) < np.where(random.random(500) < 0.5, 0.8, 0.2)[:, None]}


def test_a_saddle_is_left(optimiser):
    rows = two_classes()
    alone, best = (fgc.compile(MIXTURE).fit(rows, seed=1, restarts=count).training for count in (1, 3))
    assert alone.objective < alone.history[0] - 0.1 and alone.converged
    close(alone.objective, best.objective, 1e-7)


def test_restarts_are_counted_and_do_not_depend_on_the_threads(monkeypatch):
    model, rows = fgc.compile(MIXTURE), two_classes()
    monkeypatch.setattr(training, "_COMPILED_SECONDS", 0.0)
    one, two = (model.fit(rows, seed=1, threads=threads) for threads in (1, 2))
    assert one.training.history == two.training.history and "from 10 of 10 starts" in str(one.training)
    assert one.fit(rows).training.restarts == 1  # a warm start
    with pytest.raises(fgc.OptionError, match="no objective to compare"):
        model.fit(rows, method="gibbs", restarts=2, iterations=1)


def test_the_lowest_restart_is_kept(monkeypatch):
    """The likelihood has a maximum on each side of w = 0, and the one above is lower."""
    model = fgc.compile("var h: 3\nvar y: bool\nweight w\nconst a[3] = [-2, 0, 1]\nfactor: w * a[h] * y")
    rows = {"y": [1, 1, 1, 0]}
    monkeypatch.setattr(training.restarts.Starts, "start", lambda _, number, __: np.array([[3.0, -1.5, 3.0][number]]))
    first, kept = (model.fit(rows, l2=0.001, restarts=count) for count in (1, 3))
    assert first.weights["w"] > 0 > kept.weights["w"] and kept.training.objective < first.training.objective
    assert (kept.training.reached, kept.training.restarts) == (1, 3)
