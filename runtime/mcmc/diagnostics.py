"""Split R-hat, effective sample size and standard errors, from the sums of batches of consecutive draws.

Each chain is cut in half. With W the variance within the halves, B that of their means, and n draws in a half,

    V = (n - 1) / n * W + B,    R-hat = sqrt(V / W),    ESS = V / (variance of the overall mean).

The variance of the overall mean is estimated twice, from the batches' means and from the halves', each about the mean
of all chains, and the larger counts: batches give many degrees of freedom, and halves see slow drift.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Integers32, Reals

RHAT = 1.05
APART = 1.2  # the R-hat past which more sweeps are unlikely to bring chains together
ESS = 100
AMPLE = 1000  # the effective sample size at which a pilot run ends
WATCHED = 1000  # variables whose indicators are followed
BATCHES = 8  # that a run should be cut into, and that are kept
_ROUNDING = 1e-13  # a variance below this share of the mean square is none


class Diagnosis(NamedTuple):
    rhat: float  # the worst
    ess: float  # the least

    @property
    def converged(self) -> bool:
        return self.rhat < RHAT and self.ess >= ESS


class Moments(NamedTuple):
    """[quantities] each. One that never varied has a `stderr` of 0, an `rhat` of 1, and every draw effective."""

    mean: Reals
    stderr: Reals
    rhat: Reals
    ess: Reals
    varied: Flags


@dataclass(eq=False)
class Traces:
    """Some quantities, followed along chains of equal length."""

    sums: list[Reals] = field(default_factory=list)  # [chains, quantities] for each batch
    lengths: list[int] = field(default_factory=list)  # draws of one chain in each batch
    squares: Reals | float = 0.0  # [quantities], over all chains and draws

    def add(self, sums: Reals, squares: Reals, length: int) -> None:
        """One more batch: each chain's sums over `length` draws, and the sums of squares over all of them."""
        self.sums.append(np.asarray(sums, np.float64))
        self.lengths.append(length)
        self.squares = self.squares + np.asarray(squares, np.float64)
        if len(self.lengths) > BATCHES:
            at = int(np.argmin(np.add(self.lengths[:-1], self.lengths[1:])))
            self.sums[at : at + 2] = [self.sums[at] + self.sums[at + 1]]
            self.lengths[at : at + 2] = [self.lengths[at] + self.lengths[at + 1]]

    @staticmethod
    def beside(parts: Sequence[Traces]) -> Traces:
        """The chains of several traces, whose batches have the same lengths."""
        sums = [np.concatenate(batch) for batch in zip(*(part.sums for part in parts), strict=True)]
        return Traces(sums, list(parts[0].lengths), sum(part.squares for part in parts))

    def moments(self) -> Moments:
        """The moments of at least one batch.

        With too few draws to tell, R-hat and the error are infinite and ESS is 0.
        """
        chains, ends = len(self.sums[0]), np.cumsum(self.lengths)
        draws = chains * int(ends[-1])
        mean: Reals = np.sum([batch.sum(axis=0) for batch in self.sums], axis=0) / draws
        scatter = self.squares - draws * mean**2
        varied: Flags = scatter > _ROUNDING * self.squares
        if len(ends) < 2 or ends[-1] < 4:
            unknown = np.full(len(mean), np.inf)
            return Moments(mean, unknown, unknown, np.zeros(len(mean)), np.ones(len(mean), bool))

        def spread(sums: Sequence[Reals], lengths: Sequence[int]) -> Reals:
            """The sum of n * (mean of n draws - overall mean)**2."""
            apart = ((part - n * mean, n) for part, n in zip(sums, lengths, strict=True))
            return np.asarray(sum(np.einsum("cq,cq->q", part, part) / n for part, n in apart))

        cut = int(np.argmin(abs(ends[:-1] - ends[-1] / 2))) + 1
        halves = [sum(self.sums[1:cut], self.sums[0]), sum(self.sums[cut + 1 :], self.sums[cut])]
        between = spread(halves, [ends[cut - 1], ends[-1] - ends[cut - 1]])
        within = np.maximum(scatter - between, 0) / (draws - 2 * chains)
        of_halves = between / (2 * chains - 1)
        pooled = within + (of_halves - within) / (ends[-1] / 2)
        of_mean = np.maximum(of_halves, spread(self.sums, self.lengths) / (chains * len(ends) - 1)) / draws
        with np.errstate(divide="ignore", invalid="ignore"):
            rhat = np.where(varied, np.sqrt(pooled / within), 1.0)
            ess = np.where(varied, np.minimum(pooled / of_mean, draws), draws)
        return Moments(mean, np.where(varied, np.sqrt(of_mean), 0.0), rhat, ess, varied)

    def diagnosis(self, *, dispersed: bool = False) -> Diagnosis:
        """Chains in which nothing varied are frozen, unless they are known to have met from `dispersed` starts."""
        moments = self.moments() if self.sums else None
        if moments is None or not (dispersed or moments.varied.any()):
            return Diagnosis(np.inf, 0.0)
        return Diagnosis(float(moments.rhat.max()), float(moments.ess.min()))


def batch_lengths(draws: int) -> list[int]:
    """A run, cut into batches of nearly equal length."""
    return [int(length) for length in np.diff(np.arange(BATCHES + 1) * draws // BATCHES) if length]


def watched(card: AnyIntegers) -> Integers32:
    """The variables to follow, which are all that have a choice, or the same scattered `WATCHED` of them."""
    free = np.flatnonzero(card > 1)
    if len(free) > WATCHED:
        free = np.sort(np.random.default_rng(0).choice(free, WATCHED, replace=False))
    return free.astype(np.int32)
