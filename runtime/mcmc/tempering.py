"""Ladders of inverse temperatures, from the model (beta = 1) to the uniform distribution (beta = 0)."""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import Reals

MOST_RUNGS = 48
_REFUSED = 0.55  # the share of exchanges that a ladder is spaced to refuse


def first_ladder(rungs: int) -> Reals:
    """Falling from 1 to 0."""
    return np.linspace(1, 0, rungs) ** 2


def respaced(beta: Reals, lengths: Reals, count: int) -> Reals:
    """`count` points from the first beta to the last, at equal distances, given the length of each step between."""
    distance = np.concatenate([[0], np.cumsum(lengths + 1e-3 * lengths.mean() + 1e-12)])
    points: Reals = np.interp(np.linspace(0, distance[-1], count), distance, beta)
    return points


def adapted(beta: Reals, refused: Reals, most: int) -> Reals:
    """A ladder whose exchanges are all refused about equally often, given the share that each of `beta`'s refused."""
    from statistics import NormalDist

    def length(share: float) -> float:
        """The length of one rung of the ladder.

        For normal scores, the gap in beta times their deviation; unlike the share, it adds up along a ladder.
        """
        return NormalDist().inv_cdf((1 + min(max(share, 0), 0.9999)) / 2)

    lengths = np.array([length(share) for share in refused])
    return respaced(beta, lengths, int(np.clip(np.ceil(lengths.sum() / length(_REFUSED)) + 1, 2, most)))
