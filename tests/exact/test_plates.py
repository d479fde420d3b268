"""Emitted plates and scans over several blocks of rows, with gaps, against their likelihoods written in numpy."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax, logsumexp

import fgc
from fgc.base.team import Team
from fgc.runtime import data
from fgc.runtime.core.options import Options

ROWS = 333
RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.normal(size=(ROWS, 11)), RANDOM.integers(5, size=(ROWS, 4))
GAPS = np.where(RANDOM.random((ROWS, 3)) < 0.2, np.nan, X[:, :3])
COUNTS = np.where(np.isnan(GAPS[:, 0]), np.nan, LABELS[:, 0])
SHARE = "var z: 3\nsimplex weight share[3]\nfactor: z ~ categorical(share)\n"
DIAGONAL = SHARE + "var y[3]: real\nweight m[3, 3], s[3, 3] > 0\nfactor for j: y[j] ~ normal(m[z, j], s[z, j])"


def mixed(share, scores):
    return logsumexp(np.log(share) + scores, axis=1)


def diagonal(m, s):
    return np.nansum(stats.norm.logpdf(GAPS[:, None], m, s), axis=2)


def switching(b, c):
    """Of a chain whose moves and emissions both read the features."""
    alpha, moves = np.zeros(5), log_softmax(np.einsum("ijk,tk->tij", c, X), axis=2)
    for t, scores in enumerate(np.nan_to_num(stats.norm.logpdf(GAPS[:, :1], X @ b.T))):
        alpha = (logsumexp(alpha[:, None] + moves[t], axis=0) if t else alpha) + scores
    return np.array([logsumexp(alpha)])


MODELS = {  # the text, the examples, the shapes of the weights, and each example's log Z
    "a long predictor": (
        "size d\ndata x[d]: real\nvar y: int\nweight b[d]\nfactor: y ~ poisson(exp(sum(b[k] * x[k] for k)))",
        {"x": X, "y": COUNTS},
        {"b": 11},
        lambda b: np.nan_to_num(stats.poisson.logpmf(COUNTS, np.exp(X @ b))),
    ),
    "a softmax of predictors": (
        "data x[11]: real\nvar y: 5\nweight b[5, 11]\nfactor: y ~ categorical_logit(sum(b[c, k] * x[k] for k) for c)",
        {"x": X, "y": LABELS[:, 0]},
        {"b": (5, 11)},
        lambda b: log_softmax(X @ b.T, axis=1)[np.arange(ROWS), LABELS[:, 0]],
    ),
    "columns with gaps": (
        DIAGONAL,
        {"y": GAPS},
        {"share": 3, "m": (3, 3), "s": (3, 3)},
        lambda share, m, s: mixed(share, diagonal(m, s)),
    ),
    "a predictor for each class": (
        SHARE + "data x[11]: real\nvar y: real\nweight b[3, 11]\n"
        "factor: y ~ student_t(4, sum(b[z, k] * x[k] for k), 1)",
        {"x": X, "y": GAPS[:, 0]},
        {"share": 3, "b": (3, 11)},
        lambda share, b: mixed(share, np.nan_to_num(stats.t.logpdf(GAPS[:, :1], 4, X @ b.T))),
    ),
    "latent classes": (
        SHARE + "var y[4]: 5\nsimplex weight p[3, 4, 5]\nfactor for j: y[j] ~ categorical(p[z, j])",
        {"y": LABELS},
        {"share": 3, "p": (3, 4, 5)},
        lambda share, p: mixed(share, np.log(p[:, np.arange(4), LABELS]).sum(axis=2).T),
    ),
    "classes with covariates": (
        "data x[11]: real\nvar y: real\nvar z: 3\nweight b[3], m[3]\n"
        "factor: z ~ categorical_logit(b[c] * x[1] for c)\nfactor: y ~ normal(m[z], 1)",
        {"x": X, "y": X[:, 0]},
        {"b": 3, "m": 3},
        lambda b, m: logsumexp(log_softmax(b * X[:, 1:2], axis=1) + stats.norm.logpdf(X[:, :1], m), axis=1),
    ),
    "a scan": (
        "size n\ndata x[n, 11]: real\nvar y[n]: real\nvar z[n]: 5\nweight b[5, 11], c[5, 5, 11]\n"
        "factor for t: z[t+1] ~ categorical_logit(sum(c[z[t], j, k] * x[t+1, k] for k) for j)\n"
        "factor for t: y[t] ~ normal(sum(b[z[t], k] * x[t, k] for k), 1)",
        {"x": X, "y": GAPS[:, 0]},
        {"b": (5, 11), "c": (5, 5, 11)},
        switching,
    ),
}


def drawn(shapes, random):
    found = {name: random.uniform(0.1, 0.6, shape) for name, shape in shapes.items()}
    return found | {name: found[name] / found[name].sum(-1, keepdims=True) for name in found.keys() & {"share", "p"}}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.kernels] * (name == "latent classes")) for name in MODELS]
)
def test_value_gradient_and_curvature(name):
    (text, examples, shapes, log_z), random, team = MODELS[name], np.random.default_rng(1), Team(1)
    weights, direction = drawn(shapes, random), drawn(shapes, random)
    model = fgc.compile(text).with_weights(weights)
    batch = data.read(model._program.schema, examples)
    engine, shares = model._predictor.router.engine(batch, Options()), random.uniform(0.5, 2, batch.count)

    def moved(step):
        return {name: value + step * direction[name] for name, value in weights.items()}

    def gradient(step):
        found = {name: np.zeros(shape) for name, shape in shapes.items()}
        totals = engine.gradient(moved(step), found, shares, team)
        np.testing.assert_allclose(totals, log_z(**moved(step)), 1e-12, 1e-12)
        return found

    behind, slopes, ahead = map(gradient, (-1e-6, 0, 1e-6))
    slope = shares @ (log_z(**moved(1e-6)) - log_z(**moved(-1e-6))) / 2e-6
    np.testing.assert_allclose(sum((slopes[name] * direction[name]).sum() for name in shapes), slope, 1e-6)
    products = {name: np.zeros((1, *value.shape)) for name, value in weights.items()}
    engine.curvature(weights, {name: each[None] for name, each in direction.items()}, products, shares, team)
    for name, product in products.items():
        np.testing.assert_allclose(product[0], (ahead[name] - behind[name]) / 2e-6, 1e-6, 1e-6 * abs(product).max())


def test_a_step_of_em_on_columns_with_gaps():
    weights = drawn(MODELS["columns with gaps"][2], np.random.default_rng(1))
    with pytest.warns(fgc.ConvergenceWarning):
        found = fgc.compile(DIAGONAL).with_weights(weights).fit({"y": GAPS}, iterations=1).weights
    beliefs = np.exp(log_softmax(np.log(weights["share"]) + diagonal(weights["m"], weights["s"]), axis=1))
    np.testing.assert_allclose(found["share"], beliefs.mean(axis=0), 1e-10)
    np.testing.assert_allclose(found["m"], beliefs.T @ np.nan_to_num(GAPS) / (beliefs.T @ ~np.isnan(GAPS)), 1e-10)


def test_a_step_of_em_on_covariances():
    text = "var y[11]: real\nweight m[3, 11]\ncovariance weight S[3, 11, 11]\nfactor: y ~ multi_normal(m[z], S[z])"
    weights = drawn({"share": 3, "m": (3, 11)}, np.random.default_rng(1))
    weights["S"] = np.eye(11) + np.multiply.outer([0.1, 0.2, 0.3], np.ones((11, 11)))
    with pytest.warns(fgc.ConvergenceWarning):
        found = fgc.compile(SHARE + text).with_weights(weights).fit({"y": X}, iterations=1).weights
    scores = np.transpose([stats.multivariate_normal.logpdf(X, weights["m"][k], weights["S"][k]) for k in range(3)])
    for k, beliefs in enumerate(np.exp(log_softmax(np.log(weights["share"]) + scores, axis=1)).T):
        np.testing.assert_allclose(found["m"][k], np.average(X, 0, beliefs), 1e-9)
        centred = X - weights["m"][k]  # the statistics are taken about the mean before the step
        np.testing.assert_allclose(found["S"][k], np.einsum("t,ti,tj", beliefs, centred, centred) / beliefs.sum(), 1e-9)
