"""Queries that are made of the engine's own: the best few assignments, and entropy."""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import Flags, Integers, Integers32, Reals, offsets, owners, runs
from fgc.base.team import Team
from fgc.runtime.exact.dynamic_program import DynamicProgram


def top(engine: DynamicProgram, theta: Reals, count: int, team: Team) -> tuple[Integers32, Reals]:
    """(states [found, variables], scores [found, examples]): each example's best assignments, best first.

    An example with fewer than the others has -inf for the rest. The assignments are kept apart in cells, one for each
    that was found. A cell's runner-up is the best max-marginal of a state that its winner does not have; the best
    runner-up splits its cell in two, by whether the variable has that state (Yanover and Weiss's BMMF).
    """
    graph = engine.graph
    own, variable = runs(graph.first, graph.card), owners(offsets(graph.card))
    example, state = graph.example[variable], own - graph.first[variable]
    entry, every = np.arange(len(own)), np.arange(graph.examples)

    def within(allowed: Flags) -> Reals:
        narrowed = theta.copy()
        narrowed[own[~allowed]] = -np.inf
        return narrowed

    def runner_up(allowed: Flags, winner: Integers32) -> tuple[Reals, Integers]:
        """For each example, its score and the entry of `own` that sets it apart."""
        rivals = np.where(state == winner[variable], -np.inf, engine.max_marginals(within(allowed), team)[own])
        score, where = np.full(graph.examples, -np.inf), np.zeros(graph.examples, np.int64)
        np.maximum.at(score, example, rivals)
        reached = np.flatnonzero(rivals == score[example])
        where[example[reached]] = reached
        return score, where

    first, score = engine.map(theta, team)
    # Room doubles as it is needed, since `count` may be far more than there are assignments.
    winners, scores, cells = first[None], score[None], np.ones((1, len(own)), np.bool_)
    rivals, splits = (column[None] for column in runner_up(cells[0], first)) if count > 1 else (scores, scores)
    found = 1
    while found < count and rivals[:found].max(initial=-np.inf) > -np.inf:
        if found == len(scores):
            winners, scores, cells, rivals, splits = (np.r_[x, x] for x in (winners, scores, cells, rivals, splits))
        cell = rivals[:found].argmax(0)
        split, alive = splits[cell, every][example], rivals[cell, every] > -np.inf
        old = cells[cell[example], entry]
        cells[found] = old & ((variable != variable[split]) | (entry == split)) & alive[example]
        cells[cell[example], entry] = old = old & ((entry != split) | ~alive[example])
        winners[found], scores[found] = engine.map(within(cells[found]), team)
        scores[found, ~alive] = -np.inf
        if found + 1 < count:
            rivals[found], splits[found] = runner_up(cells[found], winners[found])
            rivals[cell, every], splits[cell, every] = runner_up(
                old, winners[cell[graph.example], np.arange(graph.variables)]
            )
        found += 1
    return winners[:found], scores[:found]


def entropy(engine: DynamicProgram, theta: Reals, team: Team) -> Reals:
    """[examples]: log Z less the expected score; -inf for an impossible example."""
    graph = engine.graph
    result = np.empty(graph.examples)
    # A shared table's beliefs mix its examples, so each has a pass of its own.
    for example in range(graph.examples):
        mu = np.zeros(len(theta))
        log_z = engine.gradient(theta, mu, np.where(np.arange(graph.examples) == example, 1.0, 0.0), team)[example]
        result[example] = max(log_z - mu[mu != 0] @ theta[mu != 0], 0.0) if log_z > -np.inf else -np.inf
    return result
