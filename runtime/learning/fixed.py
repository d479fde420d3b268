"""The entries of the weights that a fit leaves at given values, and those that follow from them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Reals
from fgc.base.errors import OptionError
from fgc.compiler.grounding import guards
from fgc.compiler.ir.program import ROUNDING, Weight, is_positive_definite
from fgc.runtime.learning.feature_counts import Entries


class Fixed(NamedTuple):
    """The fixed entries of one weight. A value that is NaN stands for the present one."""

    entries: Entries
    whole: bool = False  # of a weight with `text` axes: every other entry keeps its present value too


def completed(weight: Weight, values: Reals, passes: Flags) -> Reals:
    """The values of a simplex, covariance or ordered weight, NaN where it is free, with those that the others imply."""
    name, free = weight.name, np.isnan(values) & passes
    if wanted := guards.misfit(weight, values, passes):
        raise OptionError(f"the values in `fixed` must leave `{name}` {wanted}")
    if weight.ordered:
        before, after = (np.logical_or.accumulate(free[..., ::way], axis=-1)[..., ::way] for way in (1, -1))
        if (before & (values == weight.lower)).any() or (after & (values == weight.upper)).any():
            raise OptionError(f"the values in `fixed` leave no room for the other entries of `{name}`")
    if weight.covariance:
        whole = ~free.any(axis=(-1, -2))
        if not (whole | free.all(axis=(-1, -2))).all():
            hint = "to fix a variance or a correlation, work the matrix out from those with `let`"
            raise OptionError(f"`fixed` holds only whole matrices of the covariance `{name}`", hint=hint)
        if not is_positive_definite(values[whole]):
            raise OptionError(f"`{name}` is a covariance, so its value in `fixed` must be positive definite")
    if not weight.simplex:
        return values
    rest, count = 1 - np.nansum(values, axis=-1, keepdims=True), free.sum(axis=-1, keepdims=True)
    if ((rest < -ROUNDING) | ((count == 0) & (rest > ROUNDING))).any():
        raise OptionError(f"`{name}` is a simplex, and with the values in `fixed` a row of it cannot sum to 1")
    implied = free & ((count == 1) | (rest <= 1e-12))
    return np.where(implied, np.maximum(rest, 0) * (count == 1), values)
