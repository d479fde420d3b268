"""Searches that are cut short, or go from coarse to fine, and the doubt of a state that nothing confirms."""

import itertools

import numpy as np
import pytest
from grids import grid, grid_ends, pairwise

import fgc
from fgc.base.team import Team
from fgc.compiler.problem import Problem
from fgc.runtime.core.options import Options
from fgc.runtime.queries import inference
from fgc.runtime.search import coarse
from fgc.runtime.search.graph_cuts import Cuts
from fgc.runtime.variational.bands import share_read
from fgc.runtime.variational.trws import DualAscent

TERMS = {
    "potts": lambda d: -1.0 * (d != 0),
    "truncated linear": lambda d: -0.5 * np.minimum(abs(d), 3),
    "truncated quadratic": lambda d: -0.2 * np.minimum(d**2, 9),
    "linear": lambda d: -0.3 * abs(d),
}
BANDS = TERMS | {
    "lopsided": lambda d: 2.0 * (d == 3) + (d == -7),
    "hard": lambda d: np.where((d >= 0) & (d < 3), -0.3 * d, -np.inf),
    "flat": lambda d: 0.0 * d,
}


def table(term, labels):
    return BANDS[term](np.c_[:labels] - np.r_[:labels])


@pytest.mark.parametrize("term", BANDS)
@pytest.mark.kernels
def test_banded_messages_solve_a_chain_as_viterbi_does(term):
    for seed, labels in enumerate([8, 13, 24, 37]):
        random, scores = np.random.default_rng(seed), table(term, labels)
        scale = np.ones(11) if term == "hard" else random.choice([-1.5, 0, 0.7, 2], 11)
        unary, ends = 2 * random.normal(size=(12, labels)), random.permuted(grid_ends(1, 12), axis=1)
        unary[random.random(unary.shape) < 0.1] = -np.inf
        graph, theta = pairwise(unary, ends, scores, scale)
        for window in (labels, 11):  # ends with unequal numbers of states, and bands off the middle
            low = random.integers(0, 3, 12) * (window < labels)
            card = np.minimum(labels - low, window + np.arange(12) % 3).astype(np.int32)
            kept = np.where((np.r_[:labels] >= low[:, None]) & (np.r_[:labels] < (low + card)[:, None]), unary, -np.inf)
            best = kept[0]
            for i, (u, v) in enumerate(ends):
                best = (best[:, None] + scale[i] * (scores if u < v else scores.T)).max(axis=0) + kept[i + 1]
            part = type(graph)(
                card,
                graph.first + low,
                graph.start,
                graph.var,
                graph.stride,
                graph.addresses(low),
                scale,
                graph.example,
            )
            dual = DualAscent(part)
            dual.run(theta, 20, 1e-9, Team(1))
            assert dual.bound()[0] == pytest.approx(best.max()) == part.scores(theta, dual.decode())[0]


def test_a_truncated_term_costs_its_diagonals():
    assert share_read(*grid(0, 3, 3, table("truncated linear", 64))) == 5 / 64
    assert share_read(*grid(0, 3, 3, table("linear", 64))) == 20 / 64  # two ramps


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.kernels
def test_smaller_graphs_keep_the_scores(term):
    random = np.random.default_rng(0)
    graph, theta = grid(0, 7, 9, -table(term, 12), -random.random(110))
    graph = graph.condition(np.where(random.random(63) < 0.1, 5, -1))
    level, number = graph, np.arange(63)
    for _ in range(3):
        level, step = coarse.merged(level, theta)
        number, states = step[number], random.integers(level.card)
        assert level.scores(theta, states) == pytest.approx(graph.scores(theta, states[number]))
    narrow, low = coarse.windows(graph, random.integers(graph.card), 4)
    states = random.integers(narrow.card)
    assert narrow.scores(theta, states) == pytest.approx(graph.scores(theta, low + states))
    assert coarse.merged(*grid(0, 7, 9, -table(term, 12))) is None  # neighbours that want to differ


def scene(term, side=96, labels=32):
    """Blocks of one label each, under noise that misleads most pixels: (the problem, the true labels)."""
    random = np.random.default_rng(0)
    truth = random.integers(labels, size=(4, 4)).repeat(side // 4, 0).repeat(side // 4, 1).ravel()
    unary = 0.5 * random.normal(size=(side**2, labels)) + 0.7 * (np.r_[:labels] == truth[:, None])
    return Problem(*pairwise(unary, grid_ends(side, side), table(term, labels))), truth


@pytest.mark.parametrize("term", TERMS)
def test_a_search_that_does_not_fit_is_cut_short_and_says_so(term):
    problem, truth = scene(term)
    greedy = inference.map(problem, Options("icm"))
    for options in (Options(time=0.02, seed=1), Options("trws", time=1, memory=2**22, seed=1)):
        with pytest.warns(fgc.ConvergenceWarning, match="a better state may exist"):
            found, again = inference.map(problem, options), inference.map(problem, options)
        assert "coarse to fine" in found.report.reason and found.value > greedy.value
        assert (found.states != truth).mean() < 0.1 and (found.states == again.states).all()


def test_a_state_near_its_bound_has_converged_at_any_scale_and_offset():
    problem, truth = scene("truncated linear")
    for theta in (problem.theta, 1e-3 * problem.theta, 100 * problem.theta - 1e4):
        found = inference.map(Problem(problem.graph, theta), Options("trws"))
        assert found.report.converged and (found.states != truth).mean() < 0.02
        with pytest.warns(fgc.ConvergenceWarning, match="below the bound"):
            inference.map(Problem(problem.graph, theta), Options("trws", iterations=1))


def test_expansion_stops_by_a_count_of_moves():
    problem, _ = scene("potts", 16, 6)
    assert Cuts(problem.graph).run(problem.theta, Team(1), most=4).moves == 4
    with pytest.warns(fgc.ConvergenceWarning, match="a move to some label"):
        assert inference.map(problem, Options("graphcut", time=1e-4)).report.iterations == 6


def glass(spins):
    ends = np.array(list(itertools.combinations(range(spins), 2)))
    return Problem(*pairwise(np.zeros((spins, 2)), ends, np.eye(2), np.random.default_rng(0).normal(size=len(ends))))


def test_a_glass_is_trusted_only_if_its_state_is_found_twice():
    report = inference.map(glass(60), Options(time=0.3, seed=1)).report
    assert report.converged and not report.proved
    with pytest.warns(fgc.ConvergenceWarning, match="no second search"):
        inference.map(glass(600), Options(time=0.1, seed=1))


def test_max_product_never_goes_before_a_search_that_can_be_cut_short():
    """With linear messages it is the first to fit whole, and its state is far worse."""
    model = fgc.compile(
        "import grids\ndata U[40, 40, 64]: real\nvar y[40, 40]: 64\ngrid_scores(y, U)\ntruncated_linear(y, 1, 3)"
    )
    posterior = model.given(U=np.random.default_rng(0).normal(size=(40, 40, 64)))
    costs = posterior.plan("map").costs
    assert costs["bp"] < costs["trws"]
    assert posterior.plan("map", time=(costs["bp"] + costs["trws"]) / 2).method == "trws"
