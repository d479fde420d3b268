"""Pseudo-likelihood and the structured SVM, against enumeration, finite differences and a general solver."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
from agreement import close, model_of, on_programs
from places import SHARED, needs_shared
from scipy.optimize import minimize
from scipy.special import logsumexp

import fgc
from fgc.base.errors import OptionError
from fgc.base.team import Team
from fgc.fitting import _task
from fgc.runtime.core.options import Options
from fgc.runtime.learning import inference
from fgc.runtime.learning.losses import conditionals
from fgc.runtime.learning.losses.pseudolikelihood import PseudoLikelihood
from fgc.runtime.learning.losses.ssvm import Hinge
from fgc.runtime.learning.options import FitOptions

pytestmark = pytest.mark.usefixtures("interpreted")

RING = """
data x[4]: real
var y[4]: bool
weight gain
weight bias
weight edge >= 0
factor for i: (bias + gain * x[i]) * y[i]
factor for i in 0..3: edge * (y[i] == y[(i + 1) % 4])
"""


def pseudo_loss(oracle, row):
    differs = oracle.states != oracle.states[row]
    others = differs.sum(axis=1)[:, None] - differs
    return sum(logsumexp(oracle.free_scores[column == 0]) - oracle.free_scores[row] for column in others.T)


def hinge_loss(oracle, row):
    return ((oracle.states != oracle.states[row]).sum(axis=1) + oracle.free_scores).max() - oracle.free_scores[row]


LOSSES = {
    "pseudolikelihood": (partial(PseudoLikelihood, memory=2**30), pseudo_loss),
    "ssvm": (partial(Hinge, decoder=partial(inference.exact, options=Options(), goal="map")), hinge_loss),
}


def check_loss(made, name):
    """On weighted examples, some of which share their inputs."""
    (loss, truth), rng, examples, values = LOSSES[name], random.Random(0), [], []
    for data, count in ((made.data, 3), (made.redraw(), 1), (made.redraw(), 2)):
        oracle = made.oracle(data=data, evidence={})
        for row in rng.choices(range(len(oracle.p)), oracle.p > 0, k=count) if oracle.log_z() > -np.inf else ():
            examples.append(data | oracle.assignment(row))
            values.append(truth(oracle, row))
    order = rng.sample(range(len(examples)), len(examples))
    examples, values, weights = [examples[k] for k in order], np.take(values, order), 1.0 + np.arange(len(order))
    model = model_of(made.text, made.data, made.weights, made.consts)
    task = _task(model, examples, FitOptions.of(example_weights=weights), Team(1))
    function, x = task.mean(loss), task.space.start
    close(function(x)[0], np.average(values, weights=weights))
    x, direction = np.random.default_rng(0).normal(size=(2, len(x)))
    slope = (function(x + 1e-6 * direction)[0] - function(x - 1e-6 * direction)[0]) / 2e-6
    close(function(x)[1] @ direction, slope, 1e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("name", LOSSES)
@on_programs(25, weights=True, assignments=100)
def test_the_loss_and_its_gradient_on_random_programs(name, made):
    check_loss(made, name)


@pytest.mark.kernels
def test_pseudo_likelihood_with_many_labels_examples_and_pieces(monkeypatch):
    text = "var x[6]: 11\nweight pair[6, 6, 11, 11]\nfactor for i, j if i < j: pair[i, j, x[i], x[j]]"
    rng, model = np.random.default_rng(0), fgc.compile(text)
    x, pair = rng.integers(11, size=(300, 6)), rng.normal(size=(6, 6, 11, 11)) * np.tri(6, k=-1).T[..., None, None]
    one_hot = np.eye(11)[x]
    fields = np.einsum("ijab,njb->nia", pair + pair.transpose(1, 0, 3, 2), one_hot)
    expected = (logsumexp(fields, axis=2) - (fields * one_hot).sum(axis=2)).sum(axis=1).mean()
    monkeypatch.setattr(conditionals, "_PIECE", 1)
    monkeypatch.setattr(conditionals, "_SECONDS_PER_ENTRY", 1.0)
    with pytest.warns(fgc.ConvergenceWarning):
        alone, together = (
            model.with_weights(pair=pair).fit(
                {"x": x}, objective="pseudolikelihood", l2=0, iterations=2, threads=threads
            )
            for threads in (1, 3)
        )
    close(alone.training.history[0], expected)
    assert alone.training.history == together.training.history


@needs_shared
def test_the_pseudo_likelihood_of_rain():
    fitted = fgc.load(SHARED / "models/rain.fg").fit(SHARED / "data/rain/rain.csv", objective="pseudolikelihood", l2=0)
    close([fitted.weights["dry"], fitted.weights["same"]], [0.181315, 0.774918], 1e-6)
    assert fitted.training.loss == "pseudolikelihood"


def rings(repel=False):
    rng = np.random.default_rng(0)
    y = (rng.random((12, 1)) < 0.5) ^ (rng.random((12, 4)) < 0.1) ^ (repel * np.arange(4) % 2 == 1)
    return {"x": y + rng.normal(0, 0.8, y.shape), "y": y}


def test_minibatches_reach_the_same_pseudo_likelihood():
    whole, streamed = (
        fgc.compile(RING).fit(rings(), objective="pseudolikelihood", batch_size=size, seed=0) for size in (None, 4)
    )
    close(streamed.training.objective, whole.training.objective, 1e-2)


def least_hinge(examples, l2, l1):
    """As a quadratic program in (gain, bias, edge, their sizes, a slack for each example)."""
    states, count = np.array(list(itertools.product([0, 1], repeat=4))), len(examples["y"])
    rows, margins = [], []
    for number, (x, y) in enumerate(zip(examples["x"], examples["y"], strict=True)):
        every = np.vstack([y, states])
        features = np.stack([every @ x, every.sum(axis=1), (every == np.roll(every, 1, axis=1)).sum(axis=1)], axis=1)
        rows.append(np.hstack([features[0] - features[1:], np.zeros((16, 3)), np.tile(np.eye(count)[number], (16, 1))]))
        margins.append((states != y).sum(axis=1))
    rows += [np.hstack([sign * np.eye(3), np.eye(3), np.zeros((3, count))]) for sign in (1, -1)]
    rows, margins = np.vstack([*rows, np.eye(6 + count)[2]]), np.concatenate([*margins, np.zeros(7)])
    return minimize(
        lambda z: l2 / 2 * z[:3] @ z[:3] + l1 * z[3:6].sum() + z[6:].mean(),
        np.r_[np.zeros(6), np.full(count, 4.0)],
        constraints={"type": "ineq", "fun": lambda z: rows @ z - margins, "jac": lambda _: rows},
        tol=1e-10,
    ).fun


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("method", "repel", "l1"),
    [("auto", False, 0), ("exact", False, 0.2), ("graphcut", False, 0), ("graphcut", True, 0)],
)
def test_the_duality_gap_brackets_the_least_objective(method, repel, l1):
    fitted = fgc.compile(RING).fit(rings(repel), objective="ssvm", method=method, l2=0.1, l1=l1, tol=1e-3, seed=0)
    training, least = fitted.training, least_hinge(rings(repel), 0.1, l1)
    assert training.exact and training.gradient_norms[-1] <= 1e-3
    assert all(np.subtract(training.history, training.gradient_norms) <= least + 1e-6)
    assert least - 1e-6 <= training.objective
    assert fitted.weights["edge"] == 0 if repel else fitted.weights["edge"] > 0


@pytest.mark.parametrize("method", ["trws", "anneal", "icm", "bp", "meanfield", "minibucket", "gibbs"])
def test_any_decoder_trains_margins_and_says_that_it_is_approximate(method):
    model, few = fgc.compile(RING), {name: values[:4] for name, values in rings().items()}
    fitted = model.fit(few, objective="ssvm", method=method, l2=1, tol=0.05, seed=0)
    with pytest.warns(fgc.ConvergenceWarning):
        start = model.fit(few, objective="ssvm", l2=1, iterations=0).training.objective
    task = _task(fitted, few, FitOptions.of(l2=1), Team(1))
    reached = task.mean(LOSSES["ssvm"][0])(task.space.start)[0] + task.penalty(task.space.start)
    least = least_hinge(few, 1, 0)
    assert reached - least < (start - least) / 2 and not fitted.training.exact


@pytest.mark.parametrize("objective", LOSSES)
def test_hidden_labels_are_refused(objective):
    with pytest.raises(OptionError, match=r"cannot take hidden variables, and `y` lacks a label in .*example 2"):
        fgc.compile(RING).fit([{"x": [0] * 4, "y": y} for y in ([0, 0, 1, 1], [0, None, 1, 1])], objective=objective)


@pytest.mark.parametrize("objective", LOSSES)
@pytest.mark.parametrize("rule", ["for i: y[i] implies y[i+1]", ": count(y[i] for i) != 3"])
def test_forbidden_labels_are_named(objective, rule):
    examples = [{"x": [0] * 4, "y": y} for y in ([0, 0, 1, 1], [1, 1, 0, 1])]
    with pytest.raises(fgc.DataError, match="example 2"):
        fgc.compile(f"{RING}require {rule}").fit(examples, objective=objective)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "ssvm", "l2": 0}, "needs `l2` above 0"),
        ({"objective": "ssvm", "batch_size": 4}, "in this process"),
        ({"objective": "ssvm", "device": "cuda"}, "no GPU form"),
        ({"objective": "pseudolikelihood", "device": "cuda"}, "no GPU form"),
        ({"objective": "pseudolikelihood", "method": "bp"}, "cannot use the method"),
        ({"method": "graphcut"}, "cannot use the method"),
        ({"method": "gibbs", "batch_size": 4}, "keeps no example"),
    ],
)
def test_what_a_learner_cannot_do_is_said(options, message):
    with pytest.raises(OptionError, match=message):
        fgc.compile(RING).fit(rings(), **options)


def test_an_option_with_no_effect_is_said():
    with pytest.warns(fgc.ModelWarning, match="`sweeps`"):
        fgc.compile(RING).fit(rings(), objective="pseudolikelihood", sweeps=5)


def test_weights_that_would_spoil_graph_cuts_are_said():
    text = "var y[3]: bool\nweight edge\nfactor for i, j in 0..2 if i < j: (edge - 1) * (y[i] == y[j])"
    with pytest.raises(OptionError, match="graph cuts do not apply"):
        fgc.compile(text).fit({"y": [0, 1, 0]}, objective="ssvm", method="graphcut")


def test_pseudo_likelihood_says_that_permutations_leave_it_nothing():
    text = "var y[3]: 3\nweight w[3, 3]\nfactor for i: w[i, y[i]]\nrequire: alldiff(y[i] for i)"
    with pytest.raises(OptionError, match="can learn nothing"):
        fgc.compile(text).fit({"y": [0, 2, 1]}, objective="pseudolikelihood")
    assert fgc.compile(text).fit({"y": [0, 2, 1]}, objective="ssvm", seed=0).given().map()["y"].tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    "options", [{"objective": "pseudolikelihood"}, {"objective": "ssvm"}, {"method": "gibbs"}, {"method": "bp"}]
)
@pytest.mark.parametrize("factors", ["", "factor for i: w * y[i]", "factor: w * (count(y[i] for i) == 1)"])
@pytest.mark.filterwarnings("ignore:no factor uses")
def test_empty_examples_and_weights_that_nothing_uses(options, factors):
    model = fgc.compile(f"size n\nvar y[n]: bool\nweight w\nweight unused[2]\n{factors}")
    fitted = model.fit([{"y": []}, {"y": [True]}, {"y": [True, False]}, {"y": [True] * 2}], seed=0, **options)
    assert not fitted.weights["unused"].any() and (fitted.weights["w"] > 0) == bool(factors)
