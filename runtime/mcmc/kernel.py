"""What an MCMC kernel provides. Burn-in, thinning, tempering, AIS and annealing are written once, over it.

A kernel moves chains under a temperature, which is a pair (beta, penalty):

    log p(y) = beta * score(y) - penalty * violation(y) + a constant

where the score leaves out the hard constraints, and the violation is 0 if y meets them all. The model is (1, inf).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Integers, Reals
from fgc.base.simd import aligned
from fgc.base.team import Team
from fgc.compiler.problem import Problem
from fgc.runtime.mcmc.summary import Indicators

# Is told of some sweeps: (a function that fetches their states [sweeps, chains, variables], how many they are).
Visit = Callable[[Callable[[], AnyIntegers], int], None]


@dataclass(eq=False)
class Group:
    """The chains that one thread moves together, with a copy of each on every rung of a ladder, coldest first.

    The kernel decides the dtypes of the states and of the random streams.
    """

    states: Array  # [rungs, variables * lanes]: variable v of chain c is at v * lanes + c
    random: Array
    lanes: int
    live: int  # the first so many chains count; the others serve only in R-hat
    sweeps: int = 0
    refused: Reals = field(default_factory=lambda: np.zeros(1))  # [rungs]: exchanges with the next rung
    offers: float = 0.0  # of an exchange, to each pair of rungs
    tuning: Reals = field(default_factory=lambda: np.zeros(1))  # [rungs, ...]: whatever the kernel adapts

    def rows(self) -> AnyIntegers:
        """[lanes, variables]: a view of the coldest rung."""
        rows: AnyIntegers = self.states[0].reshape(-1, self.lanes).T
        return rows

    def restack(self, rungs: Integers) -> None:
        """Makes a new ladder from copies of these rungs."""
        self.states, self.tuning = self.states[rungs], self.tuning[rungs]
        self.refused, self.offers = np.zeros(len(rungs)), 0.0


class Stretch(NamedTuple):
    """The coldest rung after each of some consecutive sweeps. The arrays are valid until the group moves again."""

    states: Array  # [sweeps, variables * lanes]
    score: Reals  # [sweeps, lanes], less the kernel's `constant`
    violation: Reals  # [sweeps, lanes]


class Kernel(ABC):
    """The moves of Markov chains on one problem."""

    lanes: int  # chains in a group
    chains: int  # unless the option says otherwise
    rungs: int  # of the ladder with which tempering begins
    seconds: float  # of one sweep of one group on one rung, by the cost model
    group_bytes: int  # of one group on one rung
    constant = 0.0
    dispersed = True  # whether `start` put the chains in different states, or the constraints plainly allow only one
    independent = True  # whether it found most of them a start of their own

    def __init__(self, problem: Problem, seed: int, memory: float) -> None:
        self.problem, self.graph, self.seed, self.memory = problem, problem.graph, seed, memory

    @abstractmethod
    def start(self, chains: int, team: Team, states: AnyIntegers | None = None) -> list[Group]:
        """Groups in allowed states: near the rows of `states`, and past those far apart."""

    @abstractmethod
    def retarget(self, theta: Reals, groups: list[Group], team: Team) -> None:
        """Takes other scores, and moves each chain whose state they forbid to an allowed one nearby."""

    @abstractmethod
    def move(self, group: Group, temperatures: Reals, sweeps: int, team: Team, sums: Reals | None) -> Iterator[Stretch]:
        """Makes sweeps at `temperatures` [sweeps or 1, rungs, 2], and adds to `sums` what estimates the marginals."""

    @abstractmethod
    def add_mu(
        self, groups: list[Group], temperatures: Reals, sweeps: int, team: Team, mu: Reals, weights: Reals
    ) -> None:
        """Makes sweeps, and adds to mu their estimate of weights[example] times the beliefs."""

    def temperatures(self, beta: Reals) -> Reals:
        """[..., 2]: the points of the tempering path at these betas."""
        return np.stack([beta, np.full(beta.shape, np.inf)], axis=-1)

    def burn(self, group: Group, temperatures: Reals, sweeps: int, team: Team) -> None:
        """Makes sweeps, in which the moves may adapt."""
        for _ in self.move(group, temperatures, sweeps, team, None):
            pass

    def new_sums(self) -> Reals:
        return np.zeros(self.graph.card.sum())

    def total(self, sums: list[Reals]) -> Reals:
        """[sum of card]: in proportion to each variable's marginal."""
        total: Reals = np.sum(sums, axis=0)
        return total

    @cached_property
    def indicators(self) -> Indicators:
        return Indicators(self.graph.card)

    def trace(
        self, group: Group, temperatures: Reals, sweeps: int, team: Team, sums: Reals, visit: Visit | None
    ) -> tuple[Reals, Reals]:
        """Makes sweeps, and returns (each chain's sums, the sums of all squares) of the score and the indicators."""
        counts, score = aligned(self.indicators.count * self.lanes, np.int32), np.zeros((2, self.lanes))
        for stretch in self.move(group, temperatures, sweeps, team, sums):
            self.indicators.add(stretch.states, counts, self.lanes)
            score += stretch.score.sum(axis=0), (stretch.score**2).sum(axis=0)
            if visit:
                rows = stretch.states.reshape(len(stretch.states), -1, self.lanes).transpose(0, 2, 1)[:, : group.live]
                visit(partial(np.asarray, rows), len(rows))
        seen = counts.reshape(-1, self.lanes)
        return np.vstack([score[0], seen]).T, np.append(score[1].sum(), seen.sum(axis=1))


class AnnealingKernel(Kernel):
    """A kernel that can also cool chains from the uniform distribution."""

    @abstractmethod
    def scatter(self, number: int) -> Group:
        """Group `number`, uniform over exp(`log_states`) assignments, which hold all that are allowed."""

    @property
    @abstractmethod
    def log_states(self) -> float: ...

    @abstractmethod
    def score(self, group: Group) -> Reals:
        """[lanes]: of the coldest rung, less `constant`; -inf where it is forbidden."""

    @abstractmethod
    def tilted(self, field: Reals) -> Self:
        """The kernel with `field` [sum of card] added to the unary scores. It moves the same groups."""

    @abstractmethod
    def path_to_model(self, sweeps: int, pilot: int, team: Team) -> Reals:
        """[sweeps, 2]: temperatures from the uniform distribution to just short of the model.

        It may run group number `pilot` to space them.
        """

    @abstractmethod
    def path_to_mode(self, sweeps: int, pilot: int, team: Team) -> Reals:
        """[sweeps, 2]: likewise from hot to frozen."""

    def cool(self, group: Group, temperatures: Reals, team: Team) -> Iterator[tuple[Reals, Stretch]]:
        """A sweep at each temperature, yielded with their stretches. Once the clock strikes, most are skipped."""
        parts = np.array_split(temperatures, min(len(temperatures), 16))
        while parts:
            rows, parts = (np.array([part[-1] for part in parts]), []) if team.late() else (parts[0], parts[1:])
            for stretch in self.move(group, rows[:, None], len(rows), team, None):
                now, rows = np.split(rows, [len(stretch.score)])
                yield now, stretch


def log_density(temperatures: Reals, score: Reals, violation: Reals) -> Reals:
    """[sweeps, lanes], unnormalised, for temperatures [sweeps, 2]."""
    penalty = np.multiply(temperatures[:, 1:], violation, out=np.zeros(violation.shape), where=violation != 0)
    density: Reals = temperatures[:, :1] * score - penalty
    return density
