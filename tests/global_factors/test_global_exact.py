import itertools
import math

import numpy as np
import pytest
from handmade import MEMORY, Builder, Truth, assignment, expanded, matching, random_problem, sudoku

from fgc.base.team import Team
from fgc.compiler.analysis.elimination import analyse
from fgc.compiler.circuit import Gate
from fgc.runtime.core.scoring import scores
from fgc.runtime.exact.dynamic_program import Exact
from fgc.runtime.exact.trellis import trellises
from fgc.runtime.search.exact_cover import ExactCover


def awkward(seed):
    """Rectangular, with forbidden entries, evidence, a factor, shifted values and a variable outside."""
    rng = np.random.default_rng(seed)
    b = Builder([4, 4, 3, 4, 3])
    b.own = [np.where(rng.random(k) < 0.2, -np.inf, rng.normal(size=k)) for k in b.card]
    b.factor([1], rng.normal(size=4))
    terms = [*b.each([0, 1, 2]), b.leaf([3], lambda y: y + seed % 3)]
    b.require(b.gate(Gate.EQUAL, b.gate(Gate.CLASHES, *terms), 0.0))
    return b.problem().condition(np.where(rng.random(5) < 0.3, rng.integers(0, b.card), -1))


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.kernels
def test_a_matching_agrees_with_enumeration(seed):
    assert_exact(awkward(seed), matching(awkward(seed)))


@pytest.mark.parametrize("seed", range(20))
def test_a_trellis_agrees_with_enumeration(seed):
    assert_exact(random_problem(seed), trellises(random_problem(seed), MEMORY))


def test_a_trellis_counts_to_a_thousand():
    b = Builder([2] * 1000)
    b.term(b.gate(Gate.SQRT, b.count(np.random.default_rng(0).permutation(1000))))
    log_z = np.logaddexp.reduce([math.log(math.comb(1000, k)) + k**0.5 for k in range(1001)])
    assert trellises(b.problem(), MEMORY).log_z(b.problem().theta, Team()) == pytest.approx(log_z)


def assert_exact(problem, engine):
    truth, team = Truth(problem), Team()
    mu = np.zeros(len(problem.theta))
    np.testing.assert_allclose(engine.gradient(problem.theta, mu, np.array([2.0]), team), truth.log_z)
    np.testing.assert_allclose(mu, 2 * truth.mu, atol=1e-12)
    states, best = engine.map(problem.theta, team)
    np.testing.assert_allclose(best, truth.scores.max())
    most = np.full(len(mu), -np.inf)
    np.maximum.at(most, problem.graph.first + truth.states, truth.scores[:, None])
    np.testing.assert_allclose(engine.max_marginals(problem.theta, team), most)
    if truth.log_z > -np.inf:
        np.testing.assert_allclose(scores(problem, states), best)
        direction = np.random.default_rng(0).normal(size=len(mu))
        mean, product = engine.covariance(problem.theta, direction, np.array([2.0]), team)
        np.testing.assert_allclose(np.r_[mean, product / 2], np.hstack(truth.covariance(direction)), atol=1e-12)
        draws, _ = engine.sample(problem.theta, 20_000, 1, team)
        shares = np.bincount(np.ravel_multi_index(draws.T, problem.graph.card), minlength=len(truth.p)) / len(draws)
        assert not shares[truth.p == 0].any()
        np.testing.assert_allclose(shares, truth.p, atol=0.015)


def test_counts_permutations_under_huge_scores():
    problem = assignment(np.full((16, 16), -1000.0)).problem()
    assert matching(problem).log_z(problem.theta, Team()) == pytest.approx(math.lgamma(17) - 16_000)


def test_more_variables_than_values_is_impossible():
    problem = assignment(np.zeros((4, 3))).problem()
    engine = matching(problem)
    assert engine.log_z(problem.theta, Team()) == engine.map(problem.theta, Team())[1] == -np.inf


def test_terms_may_repeat_values_but_not_share_a_factor():
    coupled, folded = assignment(np.zeros((3, 3))), Builder([4, 4])
    coupled.factor([0, 1], np.eye(3))
    folded.require(folded.gate(Gate.EQUAL, folded.gate(Gate.CLASHES, *folded.each([0, 1], lambda y: y % 2)), 0.0))
    assert matching(coupled.problem()) is None
    assert_exact(folded.problem(), matching(folded.problem()))


@pytest.mark.parametrize(
    "clues",
    [
        "800000000003600000070090200050007000000045700000100030001000068008500010090000400",
        "000000010400000000020000000000050407008000300001090000300400200050100000000806000",
    ],
)
@pytest.mark.kernels
def test_a_hard_sudoku_is_solved_exactly(clues):
    problem = sudoku(clues)
    plain = expanded(problem)
    states, log_z = Exact(analyse(plain.graph, plain.theta)).sample(plain.theta, 1, 0, Team())
    assert log_z == 0 == scores(problem, states[0, :81])


def test_backtracking_lists_what_tables_counters_and_alldiffs_allow():
    b = Builder([4] * 6)
    b.require(b.alldiff([0, 1, 2, 3]))
    b.require(b.alldiff([3, 4, 5]))
    b.require(b.gate(Gate.LESS_EQUAL, b.gate(Gate.SUM, *b.each([0, 4, 5])), 4.0))
    b.factor([1, 5], np.where(np.tri(4), 0.5, -np.inf))
    b.term(b.gate(Gate.LOG, b.count([0, 1, 4])))
    problem = b.problem()
    found, complete = ExactCover(problem, MEMORY).search(1000, 1.0, 0, Team())
    allowed = [
        y
        for y in itertools.product(range(4), repeat=6)
        if len(set(y[:4])) == 4 and len(set(y[3:])) == 3 and y[0] + y[4] + y[5] <= 4 and y[1] >= y[5]
    ]
    assert complete
    assert sorted(map(tuple, found.tolist())) == allowed
    plain, truth = expanded(problem), Truth(problem)
    mu = np.zeros(len(plain.theta))
    assert Exact(analyse(plain.graph)).gradient(plain.theta, mu, np.ones(1), Team()) == pytest.approx(truth.log_z)
    np.testing.assert_allclose(mu[: len(truth.mu)], truth.mu, atol=1e-12)
