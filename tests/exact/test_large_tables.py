"""Annealed trees, steps shared among threads, checkpoints and conditioning."""

import numpy as np
import pytest
from graphs import Enumerated, random_graph
from scipy.special import logsumexp
from shapes import grid, pairwise

from fgc import LimitError
from fgc.base.team import Team
from fgc.compiler.analysis import elimination, tree_optimizer
from fgc.compiler.analysis.elimination import analyse, eliminate
from fgc.compiler.analysis.schedule import SPLIT_WORK
from fgc.runtime.exact.dynamic_program import Exact
from fgc.runtime.exact.elimination import VariableElimination

TEAM = Team(1)


def by_rows(theta, rows, columns, states, plus=logsumexp):
    """log Z of `shapes.grid`, or with `np.max` its best score: the front holds the last site of each column."""
    own, pair = theta[: -(states**2)].reshape(rows, columns, states), theta[-(states**2) :].reshape(states, states)
    front = np.zeros((states,) * columns)
    for r, c in np.ndindex(rows, columns):  # the column at hand is the first axis, and leaves as the last
        front = (
            plus(front[..., None] + pair.reshape(states, *[1] * (columns - 1), states), axis=0)
            if r
            else np.moveaxis(front, 0, -1)
        )
        front = front + own[r, c] + (pair if c else 0)
    return plus(front)


def direction(theta):
    return np.cos(np.arange(len(theta)))


def answers(analysis, theta, team=TEAM):
    engine, mu = Exact(analysis), np.zeros(len(theta))
    log_z = engine.gradient(theta, mu, np.ones(1), team)
    states, best = engine.map(theta, team)
    moments = VariableElimination(analysis).covariance(theta, slice(None), direction(theta)[None], np.ones(1), team)
    return log_z, mu, best, analysis.graph.scores(theta, states), engine.max_marginals(theta, team), *moments


@pytest.mark.parametrize(("side", "states", "spread"), [(10, 2, 1), (10, 2, 300), (6, 3, 1), (4, 7, 300)])
@pytest.mark.kernels
def test_little_memory_changes_no_answer(side, states, spread):
    graph, theta = grid(side + 2, side, states, spread=spread)
    theta[[0, 5 * states + 1]] = -np.inf
    whole = eliminate(graph, theta)
    expected = answers(whole, theta)
    np.testing.assert_allclose(expected[0], by_rows(theta, side + 2, side, states))
    np.testing.assert_allclose(expected[2], by_rows(theta, side + 2, side, states, np.max))
    ways = set()
    for share in (0.7, 0.45, 0.3, 0.22):
        analysis = eliminate(graph, theta, memory=whole.bytes * share)
        if analysis.fits:
            assert analysis.bytes <= whole.bytes * share
            ways |= {"conditioning" if part.slices > 1 else "checkpoints" for part in analysis.plan.schedule.parts}
            for ours, theirs in zip(answers(analysis, theta), expected, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-9)
            draws = Exact(analysis).sample(theta, 4000, 0, TEAM)[0]
            shares = (draws[:, :, None] == np.arange(states)).mean(0).ravel()
            np.testing.assert_allclose(shares, expected[1][: len(shares)], atol=0.04)
    assert ways == {"conditioning", "checkpoints"}


@pytest.mark.parametrize("spread", [1, 400])
def test_large_steps_are_right_on_any_number_of_threads(spread):
    count, states = 7, 9
    graph, theta = pairwise(count, np.transpose(np.triu_indices(count, 1)), states, spread=spread)
    analysis = analyse(graph)
    assert analysis.plan.schedule.tree.work.max() >= SPLIT_WORK
    axes = np.ogrid[(slice(states),) * count]
    reads = [states * v + axes[v] for v in range(count)]
    reads += [count * states + axes[a] * states + axes[b] for a, b in zip(*np.triu_indices(count, 1), strict=True)]
    scores, along = (sum(values[at] for at in reads) for values in (theta, direction(theta)))
    one, three = answers(analysis, theta), answers(analysis, theta, Team(3))
    for ours, theirs in zip(one, three, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_allclose([one[0][0], one[2][0], one[3][0]], [logsumexp(scores), scores.max(), scores.max()])
    p = np.exp(scores - one[0])
    for found, terms in ((one[1], p), (one[6][0], p * (along - (p * along).sum()))):
        sums = [np.moveaxis(terms, v, 0).reshape(states, -1).sum(1) for v in range(count)]
        np.testing.assert_allclose(found[: count * states], np.ravel(sums), atol=1e-9)


def test_marginal_map_under_conditioning():
    graph, theta = grid(8, 8, 2)
    last = np.arange(64) % 5 == 0
    whole = eliminate(graph, last=last)
    tight = analyse(graph, last=last, memory=whole.bytes / 8)
    assert tight.plan.schedule.parts[0].slices > 1
    for ours, theirs in zip(Exact(tight).map(theta, TEAM), Exact(whole).map(theta, TEAM), strict=True):
        np.testing.assert_allclose(ours, theirs)


@pytest.mark.kernels
def test_annealed_trees_agree_with_enumeration(monkeypatch):
    monkeypatch.setattr(elimination, "_TREE_SHARE", 1e9)
    monkeypatch.setattr(tree_optimizer.Effort, "allowed", lambda *_: 2e-4)
    for seed in range(20):
        graph, theta = random_graph(seed, variables=11, factors=18, zeros=0.05)
        truth, (log_z, mu, best, reached, *_) = Enumerated(graph, theta), answers(eliminate(graph, theta), theta)
        np.testing.assert_allclose([log_z[0], best[0], reached[0]], [truth.log_z, *[truth.scores.max()] * 2])
        np.testing.assert_allclose(mu, truth.mu, atol=1e-9)


def test_a_refusal_says_what_is_needed():
    with pytest.raises(
        LimitError, match=r"needs [\d.]+ KB of memory \(width 6\), and the limit is 1000 bytes\n.*`memory`"
    ):
        Exact(analyse(grid(6, 6, 2)[0], memory=1000))
    with pytest.raises(LimitError, match=r"table entries of work.*\n.*`method`"):
        Exact(analyse(grid(60, 60, 3)[0]))
