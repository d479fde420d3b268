"""The errors with which every engine turns a problem down, so that they read alike."""

from __future__ import annotations

import math

from fgc.base.arrays import Reals
from fgc.base.errors import ImpossibleError, LimitError, OptionError, amount


def reserve(what: str, needed: float, memory: float, remedy: str | None = None) -> None:
    """Checks the bytes that are about to be allocated. `remedy` is what else would help, besides more memory."""
    if needed > memory:
        hint = "raise the `memory` option" + (f", or {remedy}" if remedy else "")
        raise LimitError(f"{what} needs {amount(needed)}, and may use {amount(memory)}", hint=hint)


def impossible(example: int | None = None) -> ImpossibleError:
    where = "" if example is None else f" of example {example + 1}"
    return ImpossibleError(f"no state fits the constraints and the evidence{where}")


def none_found(method: str) -> LimitError:
    return LimitError(
        f"{method} found no state that fits the constraints and the evidence, though there may be one",
        hint="raise the `time` option, or try another `method`",
    )


def possible(values: Reals) -> Reals:
    """Each example's log Z or best score, none of which may be -inf."""
    if len(values) and values.item(values.argmin()) == -math.inf:
        raise impossible(int(values.argmin()) if len(values) > 1 else None)
    return values


def beside_a_tree() -> LimitError:
    return LimitError(
        "a tree has only exact inference, which needs it as a requirement, with factors on its single arcs or spans",
        hint="no factor or query may join two of its terms, as one on siblings does, and there may be no other global "
        "factor but a tree or an `alldiff` over other variables",
    )


def no_gpu_form(what: str, remedy: str = "") -> OptionError:
    return OptionError(f"{what} has no GPU form", hint=f'{remedy}set `device` to "cpu"')
