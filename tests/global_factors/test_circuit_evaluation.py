import numpy as np
import pytest
from handmade import Builder, Truth, random_problem

from fgc.base.errors import ModelError
from fgc.compiler.circuit import Gate
from fgc.runtime.core.scoring import scores, tally


@pytest.mark.parametrize("seed", range(20))
def test_scores_and_their_gradient_match_plain_python(seed):
    problem = random_problem(seed)
    truth = Truth(problem)
    np.testing.assert_allclose(scores(problem, truth.states)[:, 0], truth.scores, atol=1e-12)
    mu = np.zeros(len(problem.theta))
    for state, p in zip(truth.states, truth.p, strict=True):
        tally(problem, mu, state, np.array([p]))
    np.testing.assert_allclose(mu, truth.mu, atol=1e-12)


def test_examples_are_scored_and_weighted_apart():
    b = Builder([2] * 4, example=[0, 0, 1, 1])
    b.term(b.count([0, 1]), b.weight([3.0]))
    b.current = 1
    b.term(b.count([2, 3]), b.weight([5.0]))
    b.require(b.alldiff([2, 3]))
    problem, states = b.problem(), np.array([[[1, 1, 0, 1]], [[0, 1, 1, 1]]])
    assert scores(problem, states).tolist() == [[[6, 5]], [[3, -np.inf]]]
    mu = np.zeros(len(problem.theta))
    tally(problem, mu, states, np.array([1.0, 10.0]))
    assert mu[:2].tolist() == [3, 30]


def test_a_term_without_a_value_is_an_error_only_in_an_allowed_state():
    b = Builder([2] * 3)
    b.term(b.gate(Gate.DIVIDE, 1.0, b.count(range(3))))
    with pytest.raises(ModelError, match="NaN or \\+inf"):
        scores(b.problem(), np.zeros(3, int))
    b.require(b.count(range(3)))
    assert scores(b.problem(), np.zeros(3, int)) == -np.inf


def test_a_subscript_out_of_range_is_an_error():
    b = Builder([2] * 3)
    count = b.count(range(3))
    b.term(1.0, b.gate(Gate.IF, b.gate(Gate.LESS, count, 2.0), b.weight([1.0, 2.0], count), np.nan))
    assert scores(b.problem(), np.array([0, 1, 0])) == 2
    with pytest.raises(ModelError, match="subscript"):
        scores(b.problem(), np.ones(3, int))
