"""The closed-form Hessian of a regression, against differences of the gradient and against statsmodels."""

import numpy as np
import pytest

import fgc
from fgc.base.team import Team
from fgc.compiler.grounding import design
from fgc.fitting import task_in_memory
from fgc.runtime.core.options import Options
from fgc.runtime.learning.options import FitOptions
from fgc.runtime.learning.uncertainty import covariance

pytestmark = pytest.mark.kernels

# Two declarations of different sizes, a forbidden state, an offset, a symmetric weight and instances out of order.
MIXED = """
size n, m
data x[n, 2]: real
data to[m]: n
data z[m]: real
var y[n]: 4
var flag: bool
weight slope[2, 4], shared, lean[4]
symmetric weight pair[2, 2]
factor for i, c: slope[c, y[i]] * x[i, c] + 0.3 * x[i, 0] * y[i]
factor for i, c, d: pair[c, d] * x[i, c] * x[i, d] * (y[i] == 1)
factor for e: lean[y[to[e]]] * z[e]
factor for i: shared * x[i, 1] * (y[i] > 1)
factor: shared * flag + lean[0]
require: y[0] != 0
"""


def example(random, n):
    given = {"x": random.normal(size=(n, 2)), "to": random.integers(n, size=2 * n), "z": random.normal(size=2 * n)}
    return given | {"y": random.integers(1, 4, n), "flag": bool(random.integers(2))}


@pytest.mark.parametrize("rows", [3, 128])
def test_it_is_the_derivative_of_the_gradient(rows, monkeypatch):
    monkeypatch.setattr(design, "_BLOCK", 1)
    monkeypatch.setattr(design, "_LEAST_ROWS", rows)
    random = np.random.default_rng(0)
    examples = [example(random, n) for n in (1, 5, 40, 3)]
    options = FitOptions.of(example_weights=[1, 2.5, 1, 0.5, 3])
    task = task_in_memory(fgc.compile(MIXED), [*examples, examples[1]], options, Team(1), grow=True)
    loss, x = covariance._exact(task, Options()), random.normal(size=len(task.space))
    differences = [(loss(x + step)[1] - loss(x - step)[1]) / 2e-5 for step in 1e-5 * np.eye(len(x))]
    np.testing.assert_allclose(task.hessian(x), differences, atol=1e-6)


@pytest.mark.parametrize("more", ["factor for i: shared * (y[i] == y[i+1])", "var hidden: 2"])
def test_other_models_have_none(more):
    given = example(np.random.default_rng(0), 4)
    task = task_in_memory(fgc.compile(MIXED + more), given, FitOptions.of(), Team(1), grow=True)
    assert task.hessian(task.space.start) is None


@pytest.mark.parametrize("origin", [0, 1e3, 1e7])
def test_standard_errors_hold_where_the_closed_form_runs_out_of_digits(origin):
    logit, random = pytest.importorskip("statsmodels.api").Logit, np.random.default_rng(1)
    x = random.normal(size=500)
    y = random.random(500) < 1 / (1 + np.exp(-x))
    model, rows = (
        fgc.compile("data x: real\nvar y: bool\nweight a, b\nfactor: y * (a + b * x)"),
        {"x": x + origin, "y": y},
    )
    summary, peer = model.fit(rows).summary(rows), logit(y, np.c_[np.ones(500), x]).fit(disp=0)
    np.testing.assert_allclose([summary.estimate["b"], summary.stderr["b"]], [peer.params[1], peer.bse[1]], rtol=1e-4)


def test_a_softmax_without_a_reference_level_determines_only_differences():
    logit, random = pytest.importorskip("statsmodels.api").MNLogit, np.random.default_rng(2)
    rows = {
        "x": (x := random.normal(3, 2, 300)),
        "y": (np.outer(x, [0, 0.3, -0.2]) + random.gumbel(size=(300, 3))).argmax(1),
    }
    model = fgc.compile("data x: real\nvar y: 3\nweight a[3], b[3], unused\nfactor: a[y] + b[y] * x + 0 * unused")
    summary, peer = model.fit(rows).summary(rows), logit(rows["y"], np.c_[np.ones(300), x]).fit(disp=0)
    assert summary.parameters == 4 and np.isnan([*summary.stderr["b"], summary.stderr["unused"]]).all()
    np.testing.assert_allclose(summary.of("b[2] - b[0]")[:2], [peer.params[1, 1], peer.bse[1, 1]], rtol=1e-5)
