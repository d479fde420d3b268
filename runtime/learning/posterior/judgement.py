"""Whether draws of the weights can be trusted, by the checks of Vehtari, Gelman, Simpson, Carpenter and Bürkner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array, Reals
from fgc.base.extras import optional
from fgc.runtime.learning.posterior import relabelling
from fgc.runtime.learning.posterior.transforms import WeightLayout

arviz = optional("arviz", "nuts")

_RHAT, _ESS = 1.01, 400
_STRAY = 1e-3  # the share of draws that may diverge; a funnel that is cut short shows in far more
_SATURATED = 0.05  # the share of trees that may end at the greatest depth, and not by a U-turn


class Diagnostics(NamedTuple):
    """Rank-normalised split R-hat and effective sample sizes, each like w. They are NaN for an entry that is fixed."""

    rhat: Reals
    bulk: Reals
    tail: Reals

    @staticmethod
    def of(values: Reals) -> Diagnostics:
        """`values` is [chains, draws, w]."""
        found = np.full((3, values.shape[-1]), np.nan)
        if len(values) == 1:  # its halves stand for two chains
            values = values[0, : values.shape[1] // 2 * 2].reshape(2, -1, values.shape[-1])
        with np.errstate(all="ignore"):
            for entry in np.flatnonzero(np.ptp(values, axis=(0, 1)) > 0):
                each = values[..., entry]
                found[:, entry] = arviz.rhat(each), arviz.ess(each), arviz.ess(each, method="tail", prob=(0.05, 0.95))
        return Diagnostics(*found)

    @property
    def worst_rhat(self) -> float:
        return float(np.nan_to_num(np.fmax.reduce(self.rhat), nan=np.inf, posinf=np.inf))

    @property
    def least_ess(self) -> float:
        return float(np.nan_to_num(np.fmin.reduce(np.fmin(self.bulk, self.tail))))


def doubt(
    values: Reals,
    found: Diagnostics,
    statistics: Mapping[str, Array],
    layout: WeightLayout,
    hidden: Sequence[relabelling.Symmetry],
) -> str | None:
    """The gravest, with what to change. `statistics` are the sampler's, under ArviZ's names."""
    diverged = int(statistics["diverging"].sum())
    if found.worst_rhat >= _RHAT:
        for symmetry in (each for each in hidden if not each.of_prior):
            if (
                Diagnostics.of(relabelling.aligned(values, layout, symmetry)).worst_rhat - 1
                < (found.worst_rhat - 1) / 10
            ):
                return (
                    f"the chains disagree only in the order of the states of {symmetry.title}. They are not "
                    "relabelled, since the priors tell the states apart: make the priors all alike, or further apart"
                )
    if diverged > max(1, _STRAY * statistics["diverging"].size):
        return (
            f"{diverged:,} of the draws diverged, so part of the posterior may be missed: raise `target_accept`, or "
            "write a hierarchical weight as a scale times one with a `normal(0, 1)` prior"
        )
    if found.worst_rhat >= _RHAT:
        return (
            f"R-hat is {found.worst_rhat:.3f}, not below {_RHAT}, so the chains disagree: raise `warmup` and `draws`, "
            "or look for several modes"
        )
    if (saturated := statistics["reached_max_treedepth"].mean()) > _SATURATED:
        return (
            f"{saturated:.0%} of the trees reached the greatest depth, so the posterior is a narrow ridge: centre the "
            "covariates, or give firmer priors"
        )
    if found.least_ess < _ESS:
        return f"the least effective sample size is {found.least_ess:.0f}, below {_ESS}: raise `draws`"
    return None
