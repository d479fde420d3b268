"""Ground graphs of chains, against enumeration and against the general engine."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import Enumerated
from shapes import corpus, grid, pairwise, sequences

from fgc.base.arrays import runs
from fgc.base.errors import ModelError
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import Analysis, analyse, eliminate
from fgc.compiler.analysis.linear_chains import Chains, chains
from fgc.runtime.exact import queries
from fgc.runtime.exact.dynamic_program import Exact
from fgc.runtime.exact.scheduled import Scheduled

TEAM = Team(1)
PAIR, TRIPLE = [(0, 0), (0, 1)], [(0, 0), (0, 1), (0, 2)]
MODELS = {  # cards and templates
    "transitions by input": ([10], [(PAIR, 1), (PAIR, 5)]),
    "several tables and scales on a link": ([3], [(PAIR, 40), (PAIR[::-1], 3), (PAIR, -1), ([(0, 0)], 4)]),
    "second order": ([5], [(PAIR, 1), (TRIPLE, 1)]),
    "switching autoregression": ([2], [(PAIR, 1), ([(0, k) for k in range(5)], 1000)]),
    "two chains with rungs": ([2, 3], [(PAIR, 1), ([(1, 0), (1, 1)], 1), ([(0, 0), (1, 0)], 2)]),
    "hidden observations": ([3, 2], [(PAIR, 1), ([(0, 0), (1, 0)], 1)]),
    "semi-Markov": ([3, 2], [([*PAIR, (1, 0), (1, 1)], 1), ([*PAIR, (1, 1)], 1), ([(0, 0), (1, 0), (1, 1)], 1000)]),
    "a table that ignores the new variable": ([2, 3], [([(0, 0), (1, 0), (0, 1), (1, 1)], 1), ([(0, 0), (1, 1)], 7)]),
    "skips": ([3], [([(0, 0), (0, 1)], 1), ([(0, 0), (0, 3)], 2)]),
}


def as_chains(graph):
    """Whatever it costs."""
    plan = chains(graph)
    return Analysis(graph, plan.chain, plan.costs(), plan.order, 0.0, 0.0, 2**30, plan)


@pytest.fixture
def no_logarithms(monkeypatch):
    function = Scheduled._function

    def checked(self, query, logarithms):
        assert not logarithms
        return function(self, query, logarithms)

    monkeypatch.setattr(Scheduled, "_function", checked)


def assert_like_the_general_engine(graph, theta, seed=0):
    engine, results = Exact(as_chains(graph)), []
    weights, own = np.random.default_rng(seed).normal(size=graph.examples), runs(graph.first, graph.card)
    for each in (engine, Exact(eliminate(graph))):
        mu, marginals = np.ones(len(theta)), np.zeros(len(theta))
        log_z = each.gradient(theta, mu, weights, TEAM)
        each.gradient(theta, marginals, weights, TEAM, tables=False)
        states, best = each.map(theta, TEAM)
        scores = (best, graph.scores(theta, states), each.max_marginals(theta, TEAM)[own])
        results.append((log_z, each.log_z(theta, TEAM), mu, marginals[own], *scores))
        draws = each.sample(theta, 3, seed, TEAM)[0]
        assert all(((graph.scores(theta, draw) > -np.inf) == (log_z > -np.inf)).all() for draw in draws)
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-8, rtol=1e-11, equal_nan=False)


def assert_like_enumeration(graph, theta, seed=0, count=0):
    engine, mu = Exact(as_chains(graph)), np.zeros(len(theta))
    truth = Enumerated(graph, theta)
    np.testing.assert_allclose(engine.gradient(theta, mu, np.ones(1), TEAM), truth.log_z)
    np.testing.assert_allclose(mu, truth.mu, atol=1e-12)
    if truth.log_z > -np.inf:
        best = np.sort(truth.scores[truth.scores > -np.inf])[::-1][:4]
        np.testing.assert_allclose(queries.top(engine, theta, 4, TEAM)[1][:, 0], best)
        entropy = -truth.p[truth.p > 0] @ np.log(truth.p[truth.p > 0])
        np.testing.assert_allclose(queries.entropy(engine, theta, TEAM), entropy, atol=1e-10)
        draws = engine.sample(theta, count, seed, TEAM)[0]
        counts = np.bincount(np.ravel_multi_index(draws.T, graph.card), minlength=len(truth.p))
        assert not counts[truth.p == 0].any()
        assert (np.abs(counts - count * truth.p) <= 5 * np.sqrt(count * truth.p) + 4).all()


def varied(seed, lengths, states, spread, zeros):
    """With a second, transposed and scaled table on each link, evidence, and examples of several chains."""
    rng = np.random.default_rng(seed)
    example = np.repeat(np.arange(len(lengths)) // (1 + seed % 2), lengths)
    graph, theta = corpus(lengths, states, seed=seed, spread=spread, example=example)
    theta[rng.random(len(theta)) < zeros] = -np.inf
    if seed % 3:
        base, scale = np.full(graph.factors, len(theta)), np.full(graph.factors, -0.5)
        graph = graph.extended(graph.start, graph.var.reshape(-1, 2)[:, ::-1].ravel(), graph.stride, base, scale)
        theta = np.append(theta, rng.normal(size=states**2))
    observed = rng.random(graph.variables) < 0.2 * (seed > 1)
    return graph.condition(np.where(observed, rng.integers(states, size=graph.variables), -1)), theta


@pytest.mark.parametrize(("spread", "zeros"), [(1, 0), (1, 0.25), (60, 0.1), (1000, 0.1)])
@pytest.mark.parametrize("states", [2, 5, 22])
def test_a_corpus_agrees_with_the_general_engine(states, spread, zeros):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        assert_like_the_general_engine(*varied(seed, [*rng.integers(1, 40, 35), 300], states, spread, zeros), seed)


@pytest.mark.parametrize("seed", range(6))
def test_small_chains_agree_with_enumeration(seed):
    graph, theta = varied(seed, [4, 1, 2], 3, 1.0, 0.1)
    assert_like_enumeration(replace(graph, example=np.zeros_like(graph.example), examples=1), theta, seed, 50000)


@pytest.mark.parametrize("method", [as_chains, eliminate])
def test_a_state_that_underflows_on_the_way_still_wins(method):
    graph, _ = corpus([3], 2)
    theta = np.array([0, -900, 0, 0, -1000, 0, 0, -np.inf, -np.inf, 0])
    engine, mu = Exact(method(graph)), np.zeros(10)
    np.testing.assert_allclose(engine.gradient(theta, mu, np.ones(1), TEAM), -900)
    np.testing.assert_allclose(mu[:6], [0, 1] * 3, atol=1e-12)
    assert engine.sample(theta, 20, 0, TEAM)[0].all()


@pytest.mark.parametrize("mask", [-650.0, -1e4, -1e9])
def test_finite_masks_are_exact_and_seldom_need_logarithms(mask, monkeypatch, no_logarithms):
    graph, theta = corpus([30] * 20, 4)
    theta[[*range(0, 2400, 7), -2, -7]] = mask
    engines, mu = (Exact(as_chains(graph)), Exact(eliminate(graph))), np.zeros((2, len(theta)))
    np.testing.assert_allclose(*(e.gradient(theta, m, np.ones(20), TEAM) for e, m in zip(engines, mu, strict=True)))
    np.testing.assert_allclose(*mu, atol=1e-9)
    monkeypatch.undo()
    theta[40:48] = [mask] * 3 + [0, mask, mask, 0, mask]  # the only way round the masks is a masked transition
    np.testing.assert_allclose(*(engine.log_z(theta, TEAM) for engine in engines), rtol=1e-12)


@pytest.mark.parametrize("method", [as_chains, eliminate])
def test_a_state_that_fades_slowly_and_returns(method):
    graph, _ = corpus([4001], 2)
    own = np.zeros((4001, 2))
    own[:1000, 1] = own[3001:, 1] = own[1000:3001, 0] = -1
    theta, mu = np.append(own, [0, -np.inf, -np.inf, 0]), np.zeros(8006)
    log_z = Exact(method(graph)).gradient(theta, mu, np.ones(1), TEAM)
    np.testing.assert_allclose(log_z, np.logaddexp(-2000, -2001))
    np.testing.assert_allclose(mu[1:8002:2], 1 / (1 + np.exp(-1)))


@pytest.mark.parametrize("method", [as_chains, eliminate])
def test_each_example_gets_its_own_best_few(method):
    lengths = [3, 1, 4, 2]
    graph, theta = corpus(lengths, 2)
    states, scores = queries.top(Exact(method(graph)), theta, 6, TEAM)
    for example, length in enumerate(lengths):
        mine = graph.example == example
        alone = np.append(theta[:-4].reshape(-1, 2)[mine], theta[-4:])
        expected = np.sort(Enumerated(corpus([length], 2)[0], alone).scores)[::-1][:6]
        np.testing.assert_allclose(scores[:, example], [*expected, *[-np.inf] * (6 - len(expected))])
        np.testing.assert_allclose([graph.scores(theta, row)[example] for row in states[: len(expected)]], expected)


@pytest.mark.parametrize("method", [as_chains, eliminate])
def test_threads_change_nothing(method):
    graph, theta = corpus(np.random.default_rng(0).integers(1, 50, 600), 9)
    engine, results = Exact(method(graph)), []
    for team in (Team(1), Team(3)):
        mu = np.zeros(len(theta))
        log_z = engine.gradient(theta, mu, np.ones(600), team)
        results.append((log_z, mu, engine.map(theta, team)[0], engine.sample(theta, 2, 5, team)[0]))
    for one, three in zip(*results, strict=True):
        np.testing.assert_array_equal(one, three)


def test_a_long_chain_with_ties_zeros_or_no_path():
    graph, theta = corpus([5000], 3)
    tied = np.round(theta) / 10
    assert_like_the_general_engine(graph, tied)
    tied[-9::4] = -np.inf
    assert_like_the_general_engine(graph, tied)
    tied[[7500, 7501, 7503, 7504]] = -np.inf
    assert_like_the_general_engine(graph, tied)
    assert Exact(as_chains(graph)).log_z(tied, TEAM) == -np.inf


def test_scores_that_overflow_in_their_sum_are_refused():
    graph, theta = corpus([3], 2)
    twice = graph.extended(graph.start, graph.var, graph.stride, graph.base)
    with pytest.raises(ModelError, match="add up to"):
        Exact(as_chains(twice)).log_z(np.full_like(theta, 1.5e308), TEAM)


def test_far_apart_gaussians_need_no_logarithms(no_logarithms):
    graph, theta = corpus([2000], 8)
    x = 20 * np.random.default_rng(0).integers(8, size=2000)
    theta[:-64] = -0.5 * np.subtract.outer(x, 20 * np.arange(8)).ravel() ** 2
    assert_like_the_general_engine(graph, theta)


def test_the_planner_takes_long_narrow_models_as_chains_and_no_others():
    narrow = [sequences([30] * 40, *model)[0] for model in MODELS.values()]
    assert all(isinstance(analyse(graph).plan, Chains) for graph in narrow)
    tree = pairwise(255, [(v, (v - 1) // 2) for v in range(1, 255)], 3)[0]
    others = grid(2, 3, 2)[0], grid(9, 9, 3)[0], tree, corpus([5], 3)[0]
    assert not any(isinstance(analyse(graph).plan, Chains) for graph in others)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", MODELS)
class TestNarrowModels:
    def test_against_the_general_engine(self, name, monkeypatch):
        for seed, (spread, zeros, observed) in enumerate([(1, 0, 0), (1, 0.3, 0.1), (80, 0.1, 0)]):
            monkeypatch.setattr("fgc.compiler.analysis.linear_chains._REPEATS", 100 * (seed % 2))
            rng = np.random.default_rng(seed)
            graph, theta = sequences([1, 6, 3], *MODELS[name], seed=seed, spread=spread, zeros=zeros)
            graph = graph.condition(np.where(rng.random(graph.variables) < observed, rng.integers(graph.card), -1))
            assert_like_the_general_engine(graph, theta, seed)

    @pytest.mark.kernels
    def test_against_enumeration(self, name):
        cards, templates = MODELS[name]
        assert_like_enumeration(*sequences([int(8 / np.log(cards).sum())], cards, templates, zeros=0.1), count=100)


@pytest.mark.usefixtures("interpreted")
def test_variables_without_links_and_examples_that_take_turns():
    assert_like_the_general_engine(*corpus([1] * 5, 3, example=[0, 0, 1, 3, 3]))
    assert_like_the_general_engine(*pairwise(6, [(0, 2), (1, 3), (2, 4), (3, 5)], 3, example=[0, 1] * 3))
