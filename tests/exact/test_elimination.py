"""The general engine against enumeration."""

import numpy as np
import pytest
from graphs import Enumerated, random_graph
from shapes import pairwise

from fgc.base.arrays import runs
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import analyse, eliminate
from fgc.runtime.exact import queries
from fgc.runtime.exact.dynamic_program import Exact
from fgc.runtime.exact.elimination import VariableElimination

TEAM = Team(1)
KINDS = {
    "plain": {},
    "zeros": {"zeros": 0.3},
    "extreme": {"spread": 700.0, "zeros": 0.1},
    "dense": {"variables": 9, "factors": 25, "states": 4},
    "sparse": {"variables": 7, "factors": 2},
    "many states": {"variables": 3, "states": 23, "factors": 4},
}


def cases(kind, count=25):
    for seed in range(count):
        graph, theta = random_graph(seed, **KINDS[kind])
        yield graph, theta, Enumerated(graph, theta), Exact(eliminate(graph, theta if seed % 2 else None))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.kernels
def test_log_z_and_beliefs(kind):
    for graph, theta, truth, engine in cases(kind):
        np.testing.assert_allclose(engine.log_z(theta, TEAM), truth.log_z, atol=1e-9)
        mu = np.ones(len(theta))
        np.testing.assert_allclose(engine.gradient(theta, mu, np.array([-2.0]), TEAM), truth.log_z, atol=1e-9)
        np.testing.assert_allclose(mu, 1 - 2 * truth.mu, atol=1e-9)
        mu, own = np.zeros(len(theta)), runs(graph.first, graph.card)
        engine.gradient(theta, mu, np.ones(1), TEAM, tables=False)
        np.testing.assert_allclose(mu[own], truth.mu[own], atol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.kernels
def test_covariances(kind):
    for graph, theta, truth, engine in cases(kind):
        directions = np.random.default_rng(0).normal(size=(graph.factors % 9 + 1, len(theta)))
        found = VariableElimination(engine.analysis).covariance(theta, slice(None), directions, np.array([-2.0]), TEAM)
        for direction, mean, product in zip(directions, *found, strict=True) if truth.log_z > -np.inf else ():
            np.testing.assert_allclose(np.r_[mean, product / -2], np.hstack(truth.covariance(direction)), atol=1e-9)


@pytest.mark.parametrize("score", [-200.0, -690.0])
def test_the_covariances_of_a_state_that_is_all_but_certain_keep_their_digits(score):
    graph, theta = pairwise(2, np.array([[0, 1]]), 2)
    theta[:], theta[1] = 0.0, score
    engine = VariableElimination(eliminate(graph))
    product = engine.covariance(theta, slice(0, 2), np.array([[1.0, 0.0]]), np.ones(1), TEAM)[1]
    np.testing.assert_allclose(product, [[np.exp(score), -np.exp(score)]], 1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.kernels
def test_map_max_marginals_and_top(kind):
    for graph, theta, truth, engine in cases(kind):
        states, score = engine.map(theta, TEAM)
        np.testing.assert_allclose([score[0], graph.scores(theta, states)[0]], truth.scores.max(), atol=1e-9)
        best = engine.max_marginals(theta, TEAM)
        for v in range(graph.variables):
            expected = [truth.scores[truth.states[:, v] == k].max() for k in range(graph.card[v])]
            np.testing.assert_allclose(best[graph.first[v] :][: graph.card[v]], expected, atol=1e-9)
        states, scores = queries.top(engine, theta, 7, TEAM)
        expected = np.sort(truth.scores[truth.scores > -np.inf])[::-1][:7]
        np.testing.assert_allclose(scores[scores > -np.inf], expected, atol=1e-9)
        np.testing.assert_allclose([graph.scores(theta, row) for row in states], scores, atol=1e-9)
        assert len(np.unique(states, axis=0)) == len(states)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.kernels
def test_samples(kind):
    for graph, theta, truth, engine in cases(kind, 10):
        draws, log_z = engine.sample(theta, 20000, 1, TEAM)
        np.testing.assert_allclose(log_z, truth.log_z, atol=1e-9)
        if truth.log_z > -np.inf:
            counts = np.bincount(np.ravel_multi_index(draws.T, graph.card), minlength=len(truth.p))
            assert not counts[truth.scores == -np.inf].any()
            assert (np.abs(counts - 20000 * truth.p) <= 5 * np.sqrt(20000 * truth.p) + 4).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.kernels
def test_marginal_map_and_entropy(kind):
    for graph, theta, truth, engine in cases(kind):
        if truth.log_z == -np.inf:
            continue
        p = truth.p[truth.p > 0]
        np.testing.assert_allclose(queries.entropy(engine, theta, TEAM), -p @ np.log(p), atol=1e-8)
        chosen = np.array([2, 0])
        joint = np.zeros(graph.card[chosen])
        np.add.at(joint, tuple(truth.states[:, chosen].T), truth.p)
        last = np.isin(np.arange(graph.variables), chosen)
        states, score = Exact(analyse(graph, theta, last=last)).map(theta, TEAM)
        np.testing.assert_allclose([joint[tuple(states[chosen])], np.exp(score[0] - truth.log_z)], joint.max())
        assert (states[~last] == -1).all()
