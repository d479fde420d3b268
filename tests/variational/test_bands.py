"""Messages through floors, ramps and diagonals, against dense dynamic programming along a chain."""

import numpy as np
import pytest
from grids import grid, pairwise
from scipy.special import logsumexp, softmax

from fgc.base.team import Team
from fgc.runtime.variational.bands import share_read
from fgc.runtime.variational.belief_propagation import BeliefPropagation
from fgc.runtime.variational.trws import DualAscent

pytestmark = pytest.mark.kernels

K = 75
A, B = np.indices((K, K))
D = A - B
SPOTS = np.linspace(-1, 2, K)
SUMMABLE = {
    "linear": -0.3 * abs(D),
    "linear in real labels": -7 * abs(SPOTS[A] - SPOTS[B]),
    "rising": 0.1 * abs(D),
    "shifted": -0.2 * abs(D - 5),
    "hinge": -0.4 * np.maximum(D, 0),
    "step": -2.0 * (A < B),
    "affine gaps": -(1.5 + 0.1 * abs(D)) * (D != 0),
    "huber": -0.05 * np.where(abs(D) < 4, D * D / 2, 4 * abs(D) - 8),
    "own diagonal": -0.3 * abs(D) + np.diag(np.cos(np.arange(K))),
    "narrow": -np.minimum(D * D, 9) / 3,
}
TABLES = SUMMABLE | {
    "a corner": -0.1 * abs(D) + 3.0 * (D == K - 1),
    "wide": -0.2 * np.minimum(abs(D), 40.5),
    "a cliff": np.where(abs(D) < 30, -0.1 * abs(D), -4.0),
    "a drop": np.where(abs(D) < 30, -0.1 * abs(D), -2.0),
    "quadratic": -0.004 * D * D,
    "nearly linear": -0.3 * abs(D) + 1e-7 * np.random.default_rng(0).normal(size=(K, K)),
}
EXTREME = {
    "steep": -1e12 * abs(D) + np.diag(np.cos(np.arange(K))),
    "monotone": np.where(A <= B, 0.1 * D, -np.inf),
    "a wall": np.where(A <= B, 0.1 * D, -1e15),
    "large": -40.0 * abs(D),
}


def chain(table, scale, seed=0):
    """A chain whose links face both ways, with the table of each from left to right."""
    unary = 4 * np.random.default_rng(seed).normal(size=(5, K))
    unary[2, ::3] = -np.inf
    links = [s * (table.T if i % 2 else table) for i, s in enumerate(scale)]
    return *pairwise(unary, [[0, 1], [2, 1], [2, 3], [4, 3]], table, np.array(scale)), unary, links


def forward(unary, links, reduce):
    rows = [unary[0]]
    for scores, table in zip(unary[1:], links, strict=True):
        rows.append(scores + reduce(rows[-1][:, None] + table, axis=0))
    return np.array(rows)


@pytest.mark.parametrize("name", TABLES | EXTREME)
def test_a_chain_is_exact(name):
    scale = [1.0, 0.5, -0.7, 0.0] if name in TABLES else [1.0] * 4
    graph, theta, unary, links = chain((TABLES | EXTREME)[name], scale)
    best = forward(unary, links, np.max)[-1].max()
    dual = DualAscent(graph)
    dual.run(theta, 20, 1e-9, Team(1))
    assert dual.bound()[0] == pytest.approx(best, abs=1e-9)
    assert graph.scores(theta, dual.decode())[0] == pytest.approx(best, abs=1e-9)

    largest, summed = BeliefPropagation(graph, maximum=True), BeliefPropagation(graph)
    for engine in (largest, summed):
        engine.run(theta, 200, 1e-13, Team(1))
    assert graph.scores(theta, largest.decode())[0] == pytest.approx(best, abs=1e-9)
    ahead, behind = forward(unary, links, logsumexp), forward(unary[::-1], [t.T for t in links[::-1]], logsumexp)[::-1]
    truth = softmax(ahead + behind - np.where(unary > -np.inf, unary, 0), axis=1)
    np.testing.assert_allclose(summed.marginals(), truth.ravel(), atol=1e-9)
    assert summed.log_z()[0] == pytest.approx(logsumexp(ahead[-1]), abs=1e-9)


@pytest.mark.parametrize("name", SUMMABLE)
def test_the_work_is_that_of_a_few_diagonals(name):
    problem = grid(0, 3, 3, SUMMABLE[name])
    assert max(share_read(*problem), share_read(*problem, maximise=False)) * K < 30


def test_a_maximum_takes_ramps_that_end_at_the_floor_or_a_constraint():
    assert share_read(*grid(0, 3, 3, TABLES["wide"])) * K == pytest.approx(20)
    assert share_read(*grid(0, 3, 3, EXTREME["monotone"])) * K == pytest.approx(10)


def test_single_precision_agrees():
    graph, theta = grid(0, 24, 24, -0.1 * abs(D))
    single, double = BeliefPropagation(graph), BeliefPropagation(graph)
    single.run(theta, 10, 1e-4, Team(1))
    double.run(theta, 10, 1e-9, Team(1))
    np.testing.assert_allclose(single.marginals(), double.marginals(), atol=1e-3)
