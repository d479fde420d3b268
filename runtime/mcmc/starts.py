"""The search for allowed states, which every method that needs one shares.

A graph's hard constraints go to a backtracking search. With global factors, min-conflicts repair under an annealed
penalty takes turns with an exact-cover search, and each turn is twice as long as the last. What those do not
find soon goes to a SAT solver.
"""

from __future__ import annotations

import functools
from contextlib import suppress

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Integers32, Reals
from fgc.base.errors import LimitError
from fgc.base.team import Team
from fgc.compiler.analysis.arc_consistency import possible_states
from fgc.compiler.problem import Problem, TabularForm
from fgc.runtime.core.refusals import impossible, none_found
from fgc.runtime.core.scoring import scores
from fgc.runtime.global_factors.expansion import Expansion
from fgc.runtime.mcmc.incremental import BROKEN
from fgc.runtime.mcmc.metropolis_moves import Chain, Temperatures
from fgc.runtime.mcmc.metropolis_wiring import Neighbourhood
from fgc.runtime.search import backtracking, sat
from fgc.runtime.search.exact_cover import ExactCover

_KEY = 1  # of the random streams
_TURN_SECONDS = 1e-4 * 2.0 ** np.arange(15)
_SAT_BYTES = 2**29  # of global factors' tables
_PROVING_SECONDS = 0.2
_COMPLETE_FROM = 0.02  # seconds: shorter turns are for repair alone


def allowed_states(
    problem: Problem, preferred: AnyIntegers, seed: int, team: Team, memory: float, moves: Neighbourhood | None = None
) -> tuple[Integers32, Flags]:
    """([rows, variables]: for each row of `preferred`, an allowed state like it; [rows]: which were found).

    A row that is allowed is left as it is, and one for which the search gave up repeats another's state. Raises an
    ImpossibleError if it is proved that no state is allowed, and a LimitError if none is found.
    """
    states = np.array(preferred, np.int32, order="C")
    if problem.circuit is None and problem.theta.min(initial=0) > -np.inf:
        return states, np.ones(len(states), bool)
    found = scores(problem, states).min(axis=1, initial=0) > -np.inf
    if not found.all() and problem.circuit is None:
        states[~found], found[~found] = backtracking.search(problem.graph, problem.theta, states[~found], team)
    elif not found.all():
        moves = moves or Neighbourhood(problem, memory)
        states[~found], found[~found] = _repaired(problem, moves, states[~found], seed, team)
    if not (found.all() or team.late()):
        with suppress(LimitError):
            form = Expansion(problem, int(min(memory, _SAT_BYTES))) if problem.circuit else TabularForm(problem.graph)
            states[~found], found[~found] = sat.search(form.graph, form.theta(problem.theta), states[~found], team)
    if not found.any():
        raise none_found("the search for a start")
    states[~found] = np.resize(states[found], (np.count_nonzero(~found), states.shape[1]))
    return states, found


def dispersed(problem: Problem, states: AnyIntegers, team: Team, memory: float) -> bool:
    """Whether the rows of `states` differ, or it is plain that no other state is allowed."""
    graph = problem.graph
    if (states[0] != states[-1]).any() or (states != states[0]).any() or graph.card.max(initial=1) == 1:
        return True
    if problem.circuit is None:
        return int(possible_states(graph, problem.theta).sum()) == graph.variables
    complete = _exact_cover(problem, memory)
    return complete is not None and complete.search(2, _PROVING_SECONDS, 0, team)[1]


def _repaired(
    problem: Problem, moves: Neighbourhood, states: Integers32, seed: int, team: Team
) -> tuple[Integers32, Flags]:
    """(allowed states like those, which were found), under global factors."""
    exact_cover = functools.cache(lambda: _exact_cover(problem, moves.memory))

    def search(chain: Chain, first: int) -> int | None:
        """The turn in which the chain reached an allowed state."""
        for turn, seconds in list(enumerate(_TURN_SECONDS))[first:]:
            if seconds > _COMPLETE_FROM and (complete := exact_cover()):
                solutions, exhausted = complete.search(1, seconds, int(chain.random[0]), team)
                if len(solutions):
                    chain.ladder[:] = solutions
                elif exhausted:
                    raise impossible()
            if _min_conflicts(moves, problem.theta, chain, seconds, team):
                return turn
            if seconds > _COMPLETE_FROM and team.late():
                break
        return None

    found, turn, spent = np.zeros(len(states), bool), 0, 0.0
    for row, chain in enumerate(moves.chains(states, seed, _KEY)):
        if spent > _TURN_SECONDS[-1] or (reached := search(chain, turn)) is None:
            break
        turn, spent = min(reached, int(np.searchsorted(_TURN_SECONDS, _COMPLETE_FROM))), spent + _TURN_SECONDS[reached]
        states[row], found[row] = chain.ladder[0], True
    return states, found


def _exact_cover(problem: Problem, memory: float) -> ExactCover | None:
    try:
        return ExactCover(problem, memory)
    except LimitError:
        return None


def _min_conflicts(moves: Neighbourhood, theta: Reals, chain: Chain, seconds: float, team: Team) -> bool:
    sweeps = max(8, int(seconds / moves.seconds))
    schedule = Temperatures(np.zeros((sweeps, 1)), np.geomspace(2, 16, sweeps), True, 0)

    def run(_: None) -> bool:
        return any(not totals[-1, :, BROKEN].any() for _, totals in moves.sweeps(theta, chain, schedule, team))

    return team.map(run, [None], sweeps * moves.seconds)[0]
