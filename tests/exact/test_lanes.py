"""One graph under many examples' evidence, against enumeration."""

import numpy as np
import pytest
from graphs import Enumerated, random_graph

from fgc.base.team import Team
from fgc.compiler.graph import tabular
from fgc.runtime.exact.lanes import Evidence, Lanes

pytestmark = pytest.mark.kernels


def random_evidence(rng, graph, count):
    """(the evidence; [examples, variables, states]: its log likelihoods). Some variables are always observed."""
    codes = rng.integers(0, graph.card, (count, graph.variables)).astype(np.int32)
    kind = np.where(rng.random(graph.variables) < rng.random(), 0, rng.integers(4, size=codes.shape))
    logs, soft = np.where(np.arange(graph.card.max()) == codes[..., None], 0.0, -np.inf), []
    codes[kind == 1], logs[kind == 1] = -1, 0.0
    for example, v in np.argwhere(kind > 1):
        row = np.log(rng.random(graph.card[v])) if kind[example, v] == 2 else rng.choice([0, -np.inf], graph.card[v])
        row[codes[example, v]] = 0.0
        codes[example, v], logs[example, v, : len(row)] = -2 - len(soft), row
        soft += row.tolist()
    return Evidence(np.arange(graph.variables), codes.T.copy(), np.array(soft), 0.0), logs


@pytest.mark.parametrize("spread", [1.0, 60.0, 1000.0])
@pytest.mark.parametrize("seed", range(25))
def test_every_query_agrees_with_enumeration(seed, spread):
    graph, theta = random_graph(seed, factors=seed % 9, zeros=0.2 * (seed % 2), spread=spread)
    rng, team, count = np.random.default_rng(seed), Team(1), 1 + 7 * seed % 37
    evidence, logs = random_evidence(rng, graph, count)
    whole, variables = Enumerated(graph, theta), np.arange(graph.variables)
    features = np.zeros((len(whole.states), len(theta)))
    rows = np.arange(len(features))[:, None]
    np.add.at(features, (rows, graph.first + whole.states), 1.0)
    np.add.at(features, (rows, graph.addresses(whole.states)), graph.scale)
    scores = whole.scores + logs[:, variables, whole.states].sum(axis=2)
    log_z = np.logaddexp.reduce(scores, axis=1)
    p = np.exp(scores - np.maximum(log_z, -1e308)[:, None])
    means, shares, directions = p @ features, rng.normal(size=count), rng.normal(size=(1 + seed, len(theta)))
    hessian = (features.T * (shares @ p)) @ features - (means.T * shares) @ means

    engine, mu = Lanes(graph, evidence), np.ones(len(theta))
    close = lambda found, truth: np.testing.assert_allclose(found, truth, rtol=1e-10, atol=1e-9)  # noqa: E731
    close(engine.log_z(theta, team), log_z)
    close(engine.gradient(theta, mu, shares, team), log_z)
    close(mu, 1 + shares @ means)
    marginals = engine.marginals(theta, team)[0]
    close(marginals, means[:, : marginals.shape[1]])
    close(engine.covariance(theta, directions, shares, team), directions @ hessian)
    states, best = engine.map(theta, team)
    close(best, scores.max(axis=1))
    close(scores[np.arange(count), np.ravel_multi_index(states.T, graph.card)], best)


@pytest.mark.parametrize("seed", range(40))
def test_blank_variables_change_no_factor(seed):
    graph, theta = random_graph(seed, factors=seed % 9)
    rng, team, own = np.random.default_rng(seed), Team(1), (graph.first + graph.card).max()
    theta[:own], evidence, named = 0.0, random_evidence(rng, graph, 20)[0], np.flatnonzero(rng.random(6) < 0.4)
    evidence, found = Evidence(named, evidence.codes[named], evidence.soft, 0.0), []
    for blank in (False, rng.random(6) < 0.8):
        engine, mu = Lanes(graph, evidence, blank), np.zeros(len(theta))
        products = engine.covariance(theta, np.eye(len(theta))[own:], np.ones(20), team)[:, own:]
        found.append(np.r_[engine.gradient(theta, mu, np.ones(20), team), mu[own:], products.ravel()])
    np.testing.assert_allclose(*found, atol=1e-12)


def chain(table, length):
    scope = np.stack([np.arange(length - 1), np.arange(1, length)], axis=1).ravel()
    return tabular(np.full(length, len(table)), 2 * np.arange(length), scope, np.tile(np.ravel(table), length - 1))


def test_tied_best_states_are_decoded_together():
    graph, theta = chain([[-np.inf, 0.0], [0.0, -np.inf]], 7)
    states, _ = Lanes(graph, Evidence(np.arange(0), np.zeros((0, 3), np.int32), np.zeros(0), 0.0)).map(theta, Team(1))
    assert (np.diff(states) != 0).all()


def test_a_state_that_underflows_early_may_win_late():
    """All variables are equal. In odd blocks, the first half favours one state by e^-1500, and the rest the other."""
    graph, theta = chain([[0.0, -np.inf], [-np.inf, 0.0]], 301)
    codes = np.full((80, 301), -1, np.int32)
    strained = np.arange(80) // 16 % 2 == 1
    codes[strained] = np.where(np.arange(301) < 150, -2, -4)
    engine = Lanes(graph, Evidence(np.arange(301), codes.T.copy(), np.array([0.0, -10.0, -10.0, 0.0]), 0.0))
    marginals, log_z = engine.marginals(theta, Team(1))
    np.testing.assert_allclose(log_z, np.where(strained, np.logaddexp(-1500, -1510), np.log(2)))
    np.testing.assert_allclose(marginals[:, 0], np.where(strained, 1 / (1 + np.exp(10)), 0.5))
    product = engine.covariance(theta, np.eye(1, len(theta)), np.ones(80), Team(1))
    np.testing.assert_allclose(product[0, 600], (marginals[:, 0] * marginals[:, 1]).sum())


def test_results_are_the_same_on_any_number_of_threads():
    graph, theta = random_graph(3, variables=30, factors=40)
    rng = np.random.default_rng(0)
    codes = rng.integers(-1, graph.card, (60_000, 30)).astype(np.int32)
    engine, shares, found = (
        Lanes(graph, Evidence(np.arange(30), codes.T.copy(), np.zeros(0), 0.0)),
        rng.random(60_000),
        [],
    )
    for threads in (1, 3):
        mu = np.zeros(len(theta))
        found.append(np.append(engine.gradient(theta, mu, shares, Team(threads)), mu))
    assert np.array_equal(*found)
