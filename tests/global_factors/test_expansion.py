import math

import numpy as np
import pytest
from handmade import MEMORY, Builder, Truth, assignment, chain, expanded, random_problem

from fgc.base.errors import LimitError, ModelError
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import analyse
from fgc.compiler.circuit import Gate
from fgc.compiler.problem import Problem
from fgc.runtime.core.scoring import tally
from fgc.runtime.exact.dynamic_program import Exact
from fgc.runtime.global_factors.expansion import Expansion
from fgc.runtime.global_factors.expectation import Expectation


def completions(graph, theta, states):
    """Every allowed way to give the counters states, for rows of the model's states."""
    last = np.maximum.reduceat(graph.var, graph.start[:-1])
    known, states = states.shape[1], np.pad(states, ((0, 0), (0, graph.variables - states.shape[1])))
    for v in range(known, graph.variables):
        states = np.repeat(states, graph.card[v], axis=0)
        states[:, v] = np.arange(len(states)) % graph.card[v]
        states = states[np.isfinite(theta[graph.with_factors(np.flatnonzero(last == v)).addresses(states)]).all(axis=1)]
    return states


def assert_expands(problem):
    truth, expansion = Truth(problem), Expansion(problem, MEMORY)
    graph, theta = expansion.graph, expansion.theta(problem.theta)
    states = completions(graph, theta, truth.states)
    scores = np.array([graph.scores(theta, state).sum() for state in states])
    states, scores, allowed = states[scores > -np.inf], scores[scores > -np.inf], truth.scores > -np.inf
    assert states[:, : problem.graph.variables].tolist() == truth.states[allowed].tolist()
    np.testing.assert_allclose(scores, truth.scores[allowed], atol=1e-12)
    mu = np.zeros(len(theta))
    for state, p in zip(states, truth.p[allowed], strict=True):
        tally(Problem(graph, theta), mu, state, np.full(graph.examples, p))
    np.testing.assert_allclose(expansion.mu(mu), truth.mu, atol=1e-12)


@pytest.mark.parametrize("seed", range(40))
def test_each_state_has_one_completion_with_its_score(seed):
    assert_expands(random_problem(seed))


def test_like_parts_of_several_examples_are_expanded_together():
    b = Builder([2] * 9, example=[0, 0, 0, 0, 0, 1, 1, 1, 1])
    for b.current, check in [(0, [0, 1, 2]), (0, [2, 3, 4]), (1, [5, 6, 8]), (1, [5, 7, 8, 6]), (0, [4, 0, 0])]:
        b.term(b.gate(Gate.MODULO, b.count(check), 2.0))
    assert_expands(b.problem())
    graph = Expansion(b.problem(), MEMORY).graph
    assert (
        graph.example[graph.var] == np.repeat(graph.example[graph.var[graph.start[:-1]]], np.diff(graph.start))
    ).all()


@pytest.mark.parametrize(
    ("reader", "states"),
    [
        (lambda b, count: b.gate(Gate.MODULO, count, 2.0), 2),
        (lambda b, count: b.gate(Gate.LESS_EQUAL, count, 3.0), 5),
        (lambda b, count: b.gate(Gate.LESS_EQUAL, 9_997.0, count), 5),
        (lambda b, count: b.gate(Gate.EQUAL, count, 0.0), 2),
    ],
)
@pytest.mark.kernels
def test_counters_keep_only_what_is_read(reader, states):
    b = Builder([2] * 10_000)
    b.require(reader(b, b.count(range(10_000))))
    assert Expansion(b.problem(), MEMORY).graph.card.max() == states


def test_a_long_count_shares_one_transition_table():
    b = chain(1000)
    b.term(b.gate(Gate.POWER, b.count(range(1000)), 2.0))
    problem = b.problem()
    assert len(Expansion(problem, MEMORY).theta(problem.theta)) < 3 * 1001**2
    with pytest.raises(LimitError, match="memory"):
        Expansion(problem, 2**20)


def test_a_sum_of_reals_is_refused():
    b, rng = Builder([2] * 60), np.random.default_rng(0)
    b.term(b.gate(Gate.ABS, b.gate(Gate.SUM, *b.each(range(60), lambda _: rng.normal()))))
    with pytest.raises(LimitError, match="only samplers and local search"):
        Expansion(b.problem(), MEMORY)


def test_a_sum_of_tenths_does_not_depend_on_their_order():
    b = Builder([3] * 6)
    b.require(b.gate(Gate.LESS_EQUAL, b.gate(Gate.SUM, *b.each(range(6), lambda y: [0, 0.1, 0.7][y])), 1.0))
    assert_expands(b.problem())


def test_alldiff_is_a_used_set_or_else_pairs():
    assert_expands(assignment(np.random.default_rng(0).normal(size=(4, 5))).problem())
    assert Expansion(assignment(np.zeros((8, 8))).problem(), MEMORY).graph.card.max() == 71
    graph = Expansion(assignment(np.zeros((30, 30))).problem(), MEMORY).graph
    assert (graph.variables, graph.factors) == (30, 435)


def beliefs(problem):
    mu = np.zeros(len(problem.theta))
    log_z = Exact(analyse(problem.graph, problem.theta)).gradient(problem.theta, mu, np.ones(1), Team())
    return log_z, mu


@pytest.mark.parametrize("seed", range(10))
def test_the_mean_of_a_global_quantity(seed):
    problem, rng = random_problem(seed), np.random.default_rng(seed)
    truth, b = Truth(problem), Builder(problem.graph.card)
    b.own = [rng.normal(size=k) for k in b.card]
    b.factor([0, 3], rng.normal(size=b.card[0] * b.card[3]))
    b.term(b.gate(Gate.MAX, b.count(range(3)), b.count(range(2, 5), 0)), b.weight([1.5]))
    quantity = b.problem()
    expectation = Expectation(expanded(problem), quantity, MEMORY)
    assert expectation.mean(beliefs(expectation.problem)[1]) == pytest.approx(truth.p @ Truth(quantity).scores)


def test_a_count_of_hundreds_matches_the_binomial():
    n, b = 300, Builder([2] * 300)
    b.term(b.gate(Gate.SQRT, b.count(range(n))))
    log_z = np.logaddexp.reduce([math.log(math.comb(n, k)) + k**0.5 for k in range(n + 1)])
    assert beliefs(expanded(b.problem()))[0] == pytest.approx(log_z)


def test_a_term_without_a_value_is_an_error_only_if_it_can_be_reached():
    b = Builder([2] * 4)
    b.term(b.gate(Gate.DIVIDE, 1.0, b.count(range(4))))
    with pytest.raises(ModelError, match="NaN or \\+inf"):
        expanded(b.problem())
    b.require(b.count([1, 2, 3]))
    assert beliefs(expanded(b.problem()))[0] == pytest.approx(Truth(b.problem()).log_z)


def test_a_few_variables_are_tabulated_if_their_counters_are_larger():
    b, rng = Builder([3] * 4), np.random.default_rng(0)
    sums = [b.gate(Gate.SUM, *b.each([0, 1, 2, 3, 0, 1], lambda _: rng.normal())) for _ in range(3)]
    b.term(b.gate(Gate.MULTIPLY, sums[0], b.gate(Gate.MULTIPLY, *sums[1:])), b.weight([1.0, 2.0], b.count([0])))
    assert Expansion(b.problem(), MEMORY).graph.variables == 4
    b.require(b.even(range(4)))  # each root is weighed by itself, and this one keeps its counter of two states
    assert_expands(b.problem())
    assert Expansion(b.problem(), MEMORY).graph.card[4:].tolist() == [1, 2, 2, 2, 2]
