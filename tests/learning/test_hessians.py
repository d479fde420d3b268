"""Exact Hessians against differences of the gradient."""

from functools import partial

import numpy as np
import pytest
from agreement import model_of, on_programs
from programs import directed_program
from scipy import special

import fgc
from fgc.base.team import Team
from fgc.compiler.grounding.ground import Ground
from fgc.fitting import task_in_memory
from fgc.runtime.core.options import Options
from fgc.runtime.exact import elimination
from fgc.runtime.exact.scheduled import Scheduled
from fgc.runtime.learning import inference
from fgc.runtime.learning.losses import hessian
from fgc.runtime.learning.losses.likelihood import Likelihood
from fgc.runtime.learning.losses.pseudolikelihood import PseudoLikelihood
from fgc.runtime.learning.options import FitOptions

pytestmark = pytest.mark.usefixtures("interpreted")

LIKELIHOOD = partial(Likelihood, inference=partial(inference.exact, options=Options()))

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


def assert_exact(model, examples, loss=LIKELIHOOD, spread=0.3, **options):
    task = task_in_memory(model, examples, FitOptions.of(**options), Team(1), grow=True)
    function, coordinates, random = task.mean(loss), task.space.coordinates, np.random.default_rng(0)
    x = task.space.start + random.uniform(-spread, spread, len(task.space))
    directions = random.normal(size=(3, len(x)))
    directions -= coordinates.radial(x, directions)
    differences = np.array([(function(x + step)[1] - function(x - step)[1]) / 2e-5 for step in 1e-5 * directions])
    differences -= coordinates.radial(x, differences)
    np.testing.assert_allclose(function.hessian(x, function(x)[1], directions), differences, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("rows", [3, 128])
@pytest.mark.parametrize("more", ["", "factor for i: shared * (y[i] == y[i+1])", "var hidden: 2"])
def test_a_regression_and_its_neighbours(rows, more, monkeypatch):
    monkeypatch.setattr(elimination, "_MOST_TANGENTS", rows**3)
    monkeypatch.setattr(hessian, "_ENTRIES", rows**3)
    random = np.random.default_rng(0)
    examples = [example(random, n) for n in (1, 5, 40, 3)]
    assert_exact(fgc.compile(MIXED + more), [*examples, examples[1]], example_weights=[1, 2.5, 1, 0.5, 3])


@pytest.mark.parametrize(
    "labels",
    [
        lambda y: y,
        lambda y: [None if label == 1 else label for label in y],
        lambda y: [{0, int(label)} for label in y],
    ],
    ids=["known", "gaps", "sets"],
)
@pytest.mark.parametrize("lengths", [[1] * 90, [150, 2, 7]], ids=["rows", "plates"])
def test_a_linear_plate_has_its_whole_hessian_emitted(labels, lengths, monkeypatch):
    text = """
        size n
        data x[n, 2]: real
        var y[n]: 4
        var u[n]: bool
        var v[n]: 2
        weight slope[2, 4], shared, unread
        symmetric weight pair[2, 2]
        factor for i, c: slope[c, y[i]] * x[i, c] + 0.3 * x[i, 0] * y[i]
        factor for i, c, d: pair[c, d] * x[i, c] * x[i, d] * (y[i] == 1)
        factor for i: shared * x[i, 1] if y[i] > 1 else unread * 0
        factor for i: shared * (u[i] and v[i] == 1) + slope[0, v[i]] * x[i, 1] + slope[1, 1] * x[i, 0]
        require for i: y[i] != 3 or x[i, 0] > 0
    """
    model, random = fgc.compile(text), np.random.default_rng(0)
    examples = [{"x": random.normal(size=(n, 2)), "y": labels(random.integers(3, size=n))} for n in lengths]
    examples = [each | {name: random.integers(2, size=len(each["x"])) for name in "uv"} for each in examples]
    monkeypatch.setattr(Scheduled, "_has_cheap_hessian", lambda *_: True)
    monkeypatch.delattr(Scheduled, "_along")
    monkeypatch.delattr(Ground, "__init__")
    weights = random.uniform(0, 2, len(examples))
    assert_exact(model, examples, partial(Likelihood, inference=inference.Exactly(Options())), example_weights=weights)


def test_choices_among_different_counts_of_alternatives_need_no_ground(monkeypatch):
    model = fgc.compile("size k\ndata x[k, 3]: real\nvar y: k\nweight w[3]\nfactor for j: w[j] * x[y, j]")
    random, w = np.random.default_rng(0), np.array([0.5, -1.0, 0.2])
    examples = [{"x": random.normal(size=(k, 3)), "y": int(random.integers(k))} for k in random.choice([1, 2, 5], 300)]
    shares = [special.softmax(each["x"] @ w) for each in examples]
    information = sum(
        each["x"].T @ (np.diag(p) - np.outer(p, p)) @ each["x"] for each, p in zip(examples, shares, strict=True)
    )
    monkeypatch.delattr(Ground, "__init__")
    model = model.with_weights(w=w)
    with pytest.warns(fgc.ConvergenceWarning, match="from the best"):
        np.testing.assert_allclose(model.summary(examples).covariance.values, np.linalg.inv(information), rtol=1e-9)
    for found, p in zip(model.predict_marginals(examples), shares, strict=True):
        np.testing.assert_allclose(found["y"], p, rtol=1e-9)
    assert [each["y"] for each in model.predict(examples)] == [p.argmax() for p in shares]


def test_independent_regressions_share_their_passes():
    lines = [f"var y{k}: 3\nweight w{k}[3, 2]\nfactor for j: w{k}[y{k}, j] * x[j]" for k in range(3)]
    model = fgc.compile("\n".join(["data x[2]: real\nweight link", *lines, "factor: link * (y0 == y1)"]))
    random = np.random.default_rng(0)
    examples = {"x": random.normal(size=(9, 2)), **{f"y{k}": random.integers(3, size=9) for k in range(3)}}
    assert sorted(map(sorted, hessian.independent_weights(model._program))) == [["link", "w0", "w1"], ["w2"]]
    function = task_in_memory(model, examples, FitOptions.of(), Team(1), grow=True).mean(LIKELIHOOD)
    x, axes = random.normal(size=19), np.eye(19)
    differences = [(function(x + step)[1] - function(x - step)[1]) / 2e-5 for step in 1e-5 * axes]
    np.testing.assert_allclose(function.hessian(x, function(x)[1], axes), differences, atol=1e-8)


@on_programs(20, weights=True)
def test_random_programs(made):
    model = model_of(made.text, made.data, made.weights, made.consts)
    if model.weights:
        assert_exact(model, both(model, made))


@pytest.mark.filterwarnings("ignore::fgc.ModelWarning")
@pytest.mark.parametrize("seed", range(8))
def test_random_directed_programs(seed):
    made = directed_program(seed, assignments=100)
    model = model_of(made.text, made.data, made.weights, made.consts)
    assert_exact(model, model.given(made.data, made.evidence)._batch, spread=0.01)


def both(model, made):
    """One example with all its labels, and one with the program's evidence."""
    best = made.oracle().map()[0]
    labels = ({name: best[name] for name in made.oracle().marginals()}, made.evidence)
    return fgc.runtime.data.join(model._program.schema, [model.given(made.data, each)._batch for each in labels])


@pytest.mark.parametrize(
    "score",
    [
        "exp(a * x) / b + log(b) * sqrt(p + b) - lgamma(b + p * x * x)",
        "b ** (a * x) + log1p(b * b) * sigmoid(p * x) + tanh(a) * cos(b * x) + Phi(a * p)",
        "abs(a - x) * max(b, x) + min(w[k] * x for k) * a + (a * b if x > p else p * p)",
        "log(sum(exp(w[k] * x) for k)) * a * b * p",
    ],
)
def test_functions_and_bounds(score):
    text = f"data x: real\nvar y: bool\nweight a, b > 0, p > 0 < 1, w[3]\nfactor: y * ({score})\nfactor for k: w[k] * y"
    rows = {"x": np.linspace(-1, 2, 7), "y": [0, 1, 1, 0, 1, 0, 0]}
    assert_exact(fgc.compile(text), rows)
    assert_exact(fgc.compile(text), rows, partial(PseudoLikelihood, memory=2**20))


def test_a_hidden_chain_with_gaps_and_priors():
    text = """
        size n
        var z[n]: 3
        var x[n]: real
        simplex weight start[3]
        weight mean[3], sd[3] > 0, lean[3, 3], top < 5
        factor: z[0] ~ categorical(start)
        factor for t: z[t+1] ~ categorical_logit(lean[z[t], c] * top for c in 3)
        factor for t: x[t] ~ normal(mean[z[t]], sd[z[t]])
        factor for k: mean[k] ~ student_t(3, top, sd[k])
        factor: start ~ dirichlet(2)
    """
    rows = [{"x": [0.1, None, 2, -1], "z": [None, {0, 2}, None, 1]}, {"x": [1.5, 0.3]}]
    assert_exact(fgc.compile(text), rows)


@pytest.mark.parametrize(
    ("constraint", "labels"),
    [
        ("alldiff(y[i] for i)", [0, 1, 2, 3]),
        ("spanning_tree(y[i] for i)", [0, 1, 1, 2]),
        ("sum(y[i] for i) > 2", [1, 3, 0, 2]),
    ],
)
def test_constraints_that_have_their_own_algorithm(constraint, labels, monkeypatch):
    monkeypatch.setattr(hessian, "_SCORE", 10.0)  # a difference would now be far off
    model = fgc.compile(f"var y[4]: 4\nweight w[4, 4]\nrequire: {constraint}\nfactor for i: w[i, y[i]]")
    assert_exact(model, [{"y": labels}, {"y": [labels[0], None, labels[2], None]}])


def test_standard_errors_are_the_same_in_little_memory(monkeypatch):
    """With room for tangents only after conditioning, and with none, where exact gradients are differenced."""
    model = fgc.compile("import grids\nvar x[9, 9]: bool\nweight a, b\nfactor for i, j: a * x[i, j]\nising(x, b)")
    field = {"x": np.random.default_rng(0).random((9, 9)) < 0.3}
    fitted = model.fit(field)
    expected = np.asarray(fitted.summary(field).covariance)
    with monkeypatch.context() as patch:
        patch.setattr(hessian, "_SCORE", 10.0)  # a difference would now be far off
        np.testing.assert_allclose(fitted.summary(field, memory=300_000).covariance, expected, 1e-10)
    monkeypatch.setattr(elimination.VariableElimination, "covariance", None)
    found = fitted.summary(field, memory=70_000)
    np.testing.assert_allclose(found.covariance, expected, 1e-7)
    assert "the observed information of the exact likelihood" in str(found)
