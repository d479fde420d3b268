"""The declaration of a weight: its kind, its bounds, its guard and its start value."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.checker import constants
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.names import meaning
from fgc.compiler.checker.values import is_fixed, label
from fgc.compiler.grounding import guards
from fgc.compiler.ir.program import Weight, is_positive_definite, sums_to_one
from fgc.compiler.schema import Axis, spelling
from fgc.grammar import syntax as s

Numbers = Callable[[s.Node, tuple[Axis, ...]], Any]  # a constant, on those axes unless it is one number


def checked(checker: Expressions, line: s.Weight, shape: tuple[Axis | None, ...]) -> Weight:
    """The weight that is declared by a line whose names are resolved."""

    def numbers(node: s.Node, on: tuple[Axis, ...]) -> Any:
        given = constants.literal(checker, node)
        values = constants.array(line.name.id, given, () if np.isscalar(given) else on, node.span)
        if values.dtype == object:
            raise ModelError(f"`{spelling(values.flat[0])}` is not a number", node.span)
        return values.astype(np.float64)

    weight = _guarded(checker, line, _bounded(line, _of_kind(line, shape), numbers))
    known = all(map(is_fixed, weight.label_axes)) and not any(part.op == "size" for part in weight.guard.walk())
    row = tuple(axis.extent({}, {}) for axis in weight.label_axes) if known else ()
    passes = guards.passing(weight, row, {}, {}) if known and math.prod(row) <= limits.STATES else np.array(True)
    if not line.start:
        return weight
    start = numbers(line.start, weight.label_axes if known and not weight.text_axes else ())
    _check_start(weight, line.start, start, passes)
    return replace(weight, start=start)


def _of_kind(line: s.Weight, shape: tuple[Axis | None, ...]) -> Weight:
    name, span, symmetric = line.name.id, line.name.span, line.symmetric or line.covariance
    if symmetric and (len(shape) < 2 or shape[-1] is None or shape[-1] != shape[-2]):
        kind = "covariance" if line.covariance else "symmetric"
        raise ModelError(f"the last two axes of a {kind} weight are equal, and not `text`", span)
    bounded, open_ended = line.lower or line.upper, line.sparse or None in shape
    if line.covariance and (bounded or open_ended or line.guard):
        hint = "it has no `text` axis, and no bound, guard or other modifier; a `let` can give one a structure"
        raise ModelError(f"`{name}` cannot be a covariance", span, hint)
    if line.simplex and (bounded or open_ended or symmetric or line.ordered or not shape):
        hint = "it has one axis or more, none of them `text`, and no bound or other modifier"
        raise ModelError(f"`{name}` cannot be a simplex", span, hint)
    if line.ordered and (open_ended or symmetric or not shape):
        hint = "it has one axis or more, none of them `text`, and no other modifier"
        raise ModelError(f"`{name}` cannot be ordered", span, hint)
    weight = Weight(name, shape, line.span, line.sparse, symmetric, ordered=line.ordered, covariance=line.covariance)
    return replace(weight, simplex=True, lower=0.0, upper=1.0) if line.simplex else weight


def _bounded(line: s.Weight, weight: Weight, numbers: Numbers) -> Weight:
    lower = float(numbers(line.lower, ())) if line.lower else weight.lower
    upper = float(numbers(line.upper, ())) if line.upper else weight.upper
    strict = line.strict[0] and lower > -np.inf, line.strict[1] and upper < np.inf
    if lower > upper or lower == np.inf or upper == -np.inf or (lower == upper and (any(strict) or weight.ordered)):
        raise ModelError(f"no value of `{weight.name}` is within its bounds", line.span)
    if (weight.sparse or weight.text_axes) and (any(strict) or not lower <= 0 <= upper):
        message = f"the bounds of `{weight.name}` must allow 0, the value of its unseen entries"
        raise ModelError(message, line.span, "write `>=` or `<=`" if any(strict) else None)
    return replace(weight, lower=lower, upper=upper, strict=strict)


def _guarded(checker: Expressions, line: s.Weight, weight: Weight) -> Weight:
    """An entry of a symmetric weight passes if either of its halves does."""
    indices = []
    for index, axis in zip(line.indices, weight.axes, strict=True):
        if axis is not None:
            indices.append(counter := ir.index(index.id if index else "", axis))
            if index:
                checker.bound(meaning(index), label(axis, counter, index.span), index)
        elif index:
            raise ModelError("a guard cannot read a `text` axis", index.span, "write `text` alone")
    if not line.guard:
        return weight
    guard = checker.value(line.guard).static("the guard of a weight", data=False).truth()
    if weight.symmetric:
        guard = ir.either(guard, ir.substitute(guard, {indices[-1]: indices[-2], indices[-2]: indices[-1]}))
    return replace(weight, guard=guard, indices=tuple(indices))


def _check_start(weight: Weight, written: s.Node, start: Any, passes: Any) -> None:
    """One number stands for every entry that passes the guard."""
    subject, span = f"the start value of `{weight.name}`", written.span
    if not (weight.allows(start) | (~passes & bool(start.ndim))).all():
        raise ModelError(f"{subject} must be finite and within its bounds", span)
    if weight.symmetric and start.ndim and not np.array_equal(start, start.swapaxes(-1, -2)):
        raise ModelError(f"{subject} is not symmetric", span)
    if weight.covariance and not (start.ndim and is_positive_definite(start)):
        raise ModelError(
            f"{subject} is not positive definite", span, "without a start value, it starts as the identity"
        )
    if weight.simplex and not (start.ndim and sums_to_one(start)):
        raise ModelError(f"each row of {subject} must sum to 1", span, "without a start value, the entries start equal")
    if weight.ordered and not start.ndim:
        raise ModelError(
            f"{subject} must be a row that increases", span, "without one, the entries start evenly spaced"
        )
    if start.ndim and (wanted := guards.misfit(weight, start, np.broadcast_to(passes, start.shape))):
        raise ModelError(f"{subject} must be {wanted}", span)
