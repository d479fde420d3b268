"""Independent runs on one problem, one on each worker with a seed of its own, and their answers as one.

Every worker has the budget's whole time, so a cluster buys more chains, not shorter ones.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers32, Reals
from fgc.base.team import Team
from fgc.compiler.plan import Method
from fgc.compiler.problem import Problem
from fgc.runtime.cluster.tasks import same
from fgc.runtime.cluster.workers import Workers, team
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Want
from fgc.runtime.core.options import Options
from fgc.runtime.mcmc.ais import AnnealedImportanceSampling, Weights
from fgc.runtime.mcmc.annealing import SimulatedAnnealing
from fgc.runtime.mcmc.driver import Ensemble, Function
from fgc.runtime.mcmc.estimator import MCMC
from fgc.runtime.mcmc.summary import ChainSummary

T = TypeVar("T")

_teams = WeakValueDictionary[tuple[bytes, int], Team]()  # on a worker: those of its runs, for Ctrl-C


class SpreadMCMC(MCMC):
    def chains(self, problem: Problem, budget: Budget, states: AnyIntegers | None = None) -> Ensemble:
        return _Ensemble(_Runs(partial(_Replica, self.method, states), problem, budget, budget.left))


class SpreadAIS(AnnealedImportanceSampling):
    def weights(self, theta: Reals, budget: Budget, pilot: bool = False) -> Weights:
        return Weights.joined(_Runs(partial(_weights, self.method, pilot), self.at(theta), budget, budget.take()).ask())


class SpreadAnnealing(SimulatedAnnealing):
    def cooled(self, theta: Reals, start: AnyIntegers | None, budget: Budget) -> tuple[AnyIntegers, int]:
        runs = _Runs(partial(_cooled, self.method, start), self.at(theta), budget, budget.take())
        ends, sweeps = zip(*runs.ask(), strict=True)
        return np.concatenate(ends), sweeps[0]


def _weights(method: Method, pilot: bool, problem: Problem, budget: Budget) -> Weights:
    return AnnealedImportanceSampling(method, problem, Want("log_z")).weights(problem.theta, budget, pilot)


def _cooled(method: Method, start: AnyIntegers | None, problem: Problem, budget: Budget) -> tuple[AnyIntegers, int]:
    return SimulatedAnnealing(method, problem, Want("map")).cooled(problem.theta, start, budget)


class _Runs(Generic[T]):
    """`work` on each worker. Chains that are asked for are divided; otherwise each has as many as one process would."""

    def __init__(self, work: Callable[[Problem, Budget], T], problem: Problem, budget: Budget, seconds: float) -> None:
        options, workers = budget.options, Workers(budget.options.client)
        count = min(len(workers), options.chains or len(workers))
        seeds = np.random.SeedSequence(options.seed).generate_state(count, np.uint64).tolist()
        each = [
            replace(options, client=None, seed=seed, chains=options.chains and (options.chains + k) // count)
            for k, seed in enumerate(seeds)
        ]
        held = [workers.send(own, k) for k, own in enumerate(each)]
        self._workers, self._name = workers, os.urandom(16)
        self._held = workers.keep(partial(_begin, work, seconds, self._name), held, workers.send(problem))

    def ask(self, function: Callable[[T], Any] = same) -> list[Any]:
        try:
            return self._workers.ask(function, self._held)
        except KeyboardInterrupt:  # Dask cannot end a task that has begun
            self._workers.client.run(_stop, self._name, on_error="ignore")
            raise


def _begin(work: Callable[[Problem, Budget], T], seconds: float, name: bytes, options: Options, problem: Problem) -> T:
    budget = Budget(options, team(options.threads))  # with no clock: runs must have the same lengths
    budget.left, _teams[name, options.seed] = seconds, budget.team
    return work(problem, budget)


def _stop(name: bytes) -> None:
    for (own, _), working in list(_teams.items()):
        if own == name:
            working.deadline, working.stop[0] = -math.inf, 1


class _Call(NamedTuple):
    """A burn-in, or with `kept` a run that keeps so many draws of each chain."""

    sweeps: int
    kept: int | None = None
    function: Function | None = None


class _State(NamedTuple):
    summary: ChainSummary
    ladder: Reals
    seconds: float  # of a sweep
    draws: Integers32 | None  # [kept, chains, variables], of the last call


class _Ensemble:
    """The chains of all workers. `summary` covers them all.

    A worker is told every call so far, and makes those that it has not. So chains that died with one are made again.
    """

    def __init__(self, runs: _Runs[_Replica]) -> None:
        self._runs = runs
        self._calls: list[_Call] = []
        self._advance()

    def seconds_per_sweep(self) -> float:
        return float(self._seconds)

    def burn(self, sweeps: int, team: Team) -> int:
        self._advance(_Call(sweeps))
        return sweeps

    def run(self, sweeps: int, team: Team, *, draws: int = 0, function: Function | None = None) -> Integers32:
        kept = -(-draws // self.chains)
        states = np.concatenate(self._advance(_Call(max(sweeps, kept), kept, function)), axis=1)
        return states.reshape(kept * self.chains, states.shape[2])[:draws]

    def _advance(self, *calls: _Call) -> Sequence[Integers32]:
        self._calls += calls
        states = self._runs.ask(partial(_Replica.after, calls=self._calls))
        summaries, ladders, seconds, draws = zip(*states, strict=True)
        self.summary, self.ladder, self._seconds = ChainSummary.merge(summaries), max(ladders, key=len), max(seconds)
        self.chains = self.summary.chains
        return draws


class _Replica:
    """One worker's chains."""

    def __init__(self, method: Method, states: AnyIntegers | None, problem: Problem, budget: Budget) -> None:
        self._engine, self._team, self._done = (
            MCMC(method, problem, Want("marginals")).chains(problem, budget, states),
            budget.team,
            0,
        )
        self._draws: Integers32 | None = None

    def after(self, calls: Sequence[_Call]) -> _State:
        engine = self._engine
        for sweeps, kept, function in calls[self._done :]:
            if kept is None:
                engine.burn(sweeps, self._team)
                self._draws = None
            else:
                draws = engine.run(sweeps, self._team, draws=kept * engine.chains, function=function)
                self._draws = draws.reshape(kept, engine.chains, draws.shape[1])
            self._done += 1
        return _State(engine.summary, engine.ladder, engine.seconds_per_sweep(), self._draws)
