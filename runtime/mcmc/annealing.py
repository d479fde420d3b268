"""Local search for the best state: simulated annealing under any kernel, and iterated conditional modes."""

from __future__ import annotations

import math

import numpy as np

from fgc.base.arrays import AnyIntegers, Reals
from fgc.base.simd import LANES
from fgc.base.team import Team, progress
from fgc.compiler.plan import Cost
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Result, Want
from fgc.runtime.core.refusals import reserve
from fgc.runtime.core.report import Report
from fgc.runtime.core.scoring import scores
from fgc.runtime.mcmc import kernels
from fgc.runtime.mcmc.kernel import AnnealingKernel, Group
from fgc.runtime.mcmc.metropolis_wiring import Neighbourhood, steady
from fgc.runtime.mcmc.starts import allowed_states
from fgc.runtime.search import local

_BRIEF_SWEEPS, _USEFUL_SWEEPS, _MOST_SWEEPS = 20, 500, 2**18
_ITERATIONS = 1000
_IDLE_SWEEPS = 40  # without a gain, after which each simple move has been tried, but for a chance of a few in a million
_KEY = 3  # of the random streams


class SimulatedAnnealing(Algorithm):
    """Cools many chains and merges their last states. It is never worse than its start, and spends all the budget."""

    def cost(self, budget: Budget) -> Cost:
        seconds = _seconds_per_sweep(self.problem, budget)
        return Cost(_USEFUL_SWEEPS * seconds, least=_BRIEF_SWEEPS * seconds)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        problem, options = self.at(theta), budget.options
        ends, sweeps = self.cooled(theta, want.start, budget)
        rounds = 2 if sweeps > len(ends) else 1

        def improved(rows: AnyIntegers) -> AnyIntegers:
            best = _merged(problem, _allowed(problem, rows[0], budget), rows[1:], rounds)
            return climb(problem, best, budget).states if sweeps and not budget.team.late() else best

        # Two halves of the chains are merged apart, so that each can confirm the other. The first may begin at `start`.
        own = _ranked(problem, ends[want.start is not None and len(ends) > 1 :])
        finds = np.array([improved(half) for half in (own[::2], own[1::2]) if len(half)])
        states = improved(np.vstack([finds if want.start is None else want.start, finds, ends[:1]]))
        report, values = Report("anneal", False, sweeps=sweeps, seed=options.seed), scores(problem, states)
        return Result(report, values, states=states, finds=finds, upper=math.inf if sweeps else values.sum())

    def cooled(self, theta: Reals, start: AnyIntegers | None, budget: Budget) -> tuple[AnyIntegers, int]:
        """(the chains' last states [chains, variables], the sweeps of each)."""
        problem, options = self.at(theta), budget.options
        kernel = kernels.kernel_for(problem, options)
        if problem.circuit is not None and not (len(problem.circuit.factor) or theta[theta > -np.inf].any()):
            return kernel.start(1, budget.team)[0].rows(), 0  # a puzzle: every allowed state scores 0
        chains = options.chains or kernel.chains
        groups = -(-chains // kernel.lanes)
        reserve("running the sampler's chains", groups * kernel.group_bytes, options.memory, "lower `chains`")
        sweeps = options.sweeps or int(np.clip(budget.left / kernel.seconds / (groups + 0.25), 8, _MOST_SWEEPS))
        budget.take()
        return cool(kernel, chains, sweeps, budget.team, start), sweeps


def _ranked(problem: Problem, rows: AnyIntegers) -> AnyIntegers:
    """The rows' states of each example, best first."""
    order = np.argsort(-scores(problem, rows), axis=0, kind="stable")
    return np.take_along_axis(rows, order[:, problem.graph.example], axis=0)


def _merged(problem: Problem, best: AnyIntegers, rows: AnyIntegers, rounds: int) -> AnyIntegers:
    """`best`, with the parts that the rows do better; under global factors, with the examples."""
    if problem.circuit is None:
        return local.crossed(problem.graph, problem.theta, best, rows, rounds)
    merged: AnyIntegers = _ranked(problem, np.vstack([best, rows]))[0]
    return merged


def cool(
    kernel: AnnealingKernel, chains: int, sweeps: int, team: Team, start: AnyIntegers | None = None
) -> AnyIntegers:
    """[chains, variables]: where the chains freeze."""
    count = -(-chains // kernel.lanes)
    path = kernel.path_to_mode(sweeps, count, team)
    if path[0, 1] == np.inf:
        groups = kernel.start(chains, team, None if start is None else start[None])
    else:
        groups = [kernel.scatter(number) for number in range(count)]

    def freeze(group: Group) -> AnyIntegers:
        for temperatures, _ in kernel.cool(group, path, team):
            advance(len(temperatures))
        return group.rows()

    with progress("annealing", count * sweeps) as advance:
        return np.concatenate(team.map(freeze, groups, count * sweeps * kernel.seconds), dtype=np.int32)[:chains]


class IteratedConditionalModes(Algorithm):
    def cost(self, budget: Budget) -> Cost:
        return Cost(10 * _seconds_per_sweep(self.problem, budget))

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        return climb(self.at(theta), want.start, budget)


def climb(problem: Problem, states: AnyIntegers | None, budget: Budget) -> Result:
    """An allowed state that no change of one variable improves (Besag's ICM), nor under global factors any swap.

    It starts near `states`, or else from each variable's best state by its unary scores.
    """
    graph, theta, options, team = problem.graph, problem.theta, budget.options, budget.team
    most = options.iterations or _ITERATIONS
    if states is None:
        unary = graph.with_factors(np.flatnonzero(np.diff(graph.start) == 1))
        states = local.icm(unary, theta, np.zeros(graph.variables, np.int32), 1, team)[0]
    if problem.circuit is None:
        states, sweeps, settled = local.icm(graph, theta, _allowed(problem, states, budget), most, team)
    else:
        moves, sweeps, settled = Neighbourhood(problem, options.memory), 0, False
        [chain] = moves.chains(_allowed(problem, states, budget, moves)[None], options.seed, _KEY)

        def idle(count: int) -> bool:
            before = chain.ladder.copy()
            for _ in moves.sweeps(theta, chain, steady(count, np.inf), team):
                pass
            return np.array_equal(before, chain.ladder) and not team.struck  # the clock may have ended the sweeps

        while sweeps < most and not settled and not team.late():
            count = min(_IDLE_SWEEPS, most - sweeps)
            sweeps, settled = sweeps + count, team.map(idle, [count], count * moves.seconds)[0]
        states = chain.ladder[0].astype(np.int32)
    doubt = None if settled else "a change of one variable may still raise the score"
    report = Report("icm", False, sweeps=sweeps, seed=options.seed).doubting(doubt)
    return Result(report, scores(problem, states), states=states)


def _allowed(problem: Problem, states: AnyIntegers, budget: Budget, moves: Neighbourhood | None = None) -> AnyIntegers:
    options = budget.options
    rows: AnyIntegers = allowed_states(problem, states[None], options.seed, budget.team, options.memory, moves)[0][0]
    return rows


def _seconds_per_sweep(problem: Problem, budget: Budget) -> float:
    options = budget.options
    return kernels.seconds_per_sweep(problem, options.memory, LANES if problem.circuit is None else options.chains)
