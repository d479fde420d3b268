"""Which entries of a weight pass its guard, and which values suit that guard and the weight's order."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fgc.base.arrays import Flags, Reals
from fgc.base.errors import DataError, ModelError
from fgc.compiler.batch import Batch
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.ir.program import Weight
from fgc.compiler.schema import Domains


def passing(weight: Weight, shape: tuple[int, ...], sizes: Mapping[str, int], domains: Domains) -> Flags:
    """The entries that are weights, in that stored shape and read-only. The others are 0."""
    row = shape[len(shape) - len(weight.label_axes) :]
    if not (weight.is_guarded and all(row)):
        return np.broadcast_to(True, shape)
    lengths = zip(weight.label_axes, row, strict=True)
    known = {axis.count: length for axis, length in lengths if isinstance(axis.count, str)} | dict(sizes)
    for size in {part.detail for part in weight.guard.walk() if part.op == "size"} - known.keys():
        message = f"the guard of `{weight.name}` reads the size `{size}`, which is not known"
        raise DataError(message, weight.span, "give the size in `consts`")
    batch = Batch(1, {name: np.array([size]) for name, size in known.items()}, {}, domains=domains)
    positions = np.indices(row).reshape(len(row), -1)
    frame = Frame(positions.shape[1], {"example": 0, **dict(zip(weight.indices, positions, strict=True))})
    found = frame.full(Evaluator(Inputs(batch, {}), weight.span).value(weight.guard, frame)).reshape(row)
    if weight.simplex and not found.any(axis=-1).all():
        hint = "a state that is never left keeps its own entry, as in `if a == b or ...`"
        raise ModelError(
            f"this guard leaves a row of `{weight.name}` no entry, so it cannot sum to 1", weight.span, hint
        )
    return np.broadcast_to(found, shape)


def misfit(weight: Weight, values: Reals, passes: Flags) -> str | None:
    """What those values must be, and are not, to suit the guard and the order. NaN stands for any value."""
    if weight.is_guarded and (abs(values[~passes]) > 0).any():
        return "0 where its guard fails"
    if weight.ordered:
        held = np.where(passes, values, np.nan)
        if (held[..., 1:] <= np.fmax.accumulate(held, axis=-1)[..., :-1]).any():
            return "increasing along its last axis"
    return None
