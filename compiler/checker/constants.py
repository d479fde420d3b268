"""The values of constants, start values, observations and options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import TIMES, Array, as_numpy
from fgc.base.errors import DataError, LimitError, ModelError, Span
from fgc.compiler import indexes
from fgc.compiler.checker import values
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.names import Ref, meaning
from fgc.compiler.grounding.evaluate import evaluate_constant
from fgc.compiler.ir.program import Table
from fgc.compiler.schema import Axis, spelling
from fgc.grammar import syntax as s


def literal(checker: Expressions, node: s.Node, *, words: bool = False, expected: Axis | None = None) -> Any:
    """A constant expression as a Python value. With `words`, any bare word is a string."""
    match node:
        case s.Literal():
            return node.value
        case s.List():
            return [literal(checker, item, words=words, expected=expected) for item in node.items]
        case s.Set() if words:
            return {_scalar(checker, item, expected) for item in node.items}
        case s.Mapping():
            return {_scalar(checker, key): literal(checker, value, words=words) for key, value in node.pairs}
        case Ref(declared=None) if words:
            return node.id
    if isinstance(table := meaning(node), Table):
        return table.values.tolist()
    found = checker.value(node, expected).static("a constant", data=False).node
    if found.by_example or any(part.op == "count" for part in found.walk()):
        raise ModelError("a constant cannot depend on a size or an open domain", node.span)
    return evaluate_constant(found)


def _scalar(checker: Expressions, node: s.Node, expected: Axis | None = None) -> Any:
    found = literal(checker, node, words=True, expected=expected)
    if not np.isscalar(found):
        raise ModelError("a label is needed here", node.span)
    return found


def array(name: str, given: Any, axes: tuple[Axis, ...] | None, span: Span) -> Array:
    """Nested lists, values by label or one value for all, on fixed axes; without axes, in the shape that it has."""
    if axes and np.prod([float(axis.extent({}, {})) for axis in axes]) > limits.STATES:
        raise LimitError(f"`{name}` has more than {limits.STATES:,} entries", span, "give it as `data`")
    own = tuple(Axis(str(n), count=n) for n in given.shape) if indexes.is_labelled(type(given)) else ()
    try:
        cells = np.array(by_position(name, given, axes or own, span), dtype=object)
    except ValueError:
        raise ModelError(f"the rows of `{name}` differ in length", span) from None
    items = [x.item() if isinstance(x, np.generic) and not isinstance(x, TIMES) else x for x in cells.ravel().tolist()]
    kinds = set(map(type, items))
    if kinds & {list, tuple, np.ndarray}:
        raise ModelError(f"the rows of `{name}` differ in length", span)
    if not kinds <= {bool, int, float, str} or kinds >= {str, float} or any(item != item for item in items):
        raise ModelError(f"`{name}` must hold numbers, truth values or labels, and no NaN", span)
    if any(isinstance(item, int) and abs(item) > limits.INTEGER for item in items):
        raise LimitError(f"`{name}` holds an integer past 2**62", span, "write a real, such as 1e30")
    found = np.array(list(map(spelling, items)), object) if str in kinds else np.array(items)
    if axes is None:
        return found.reshape(cells.shape)
    shape = tuple(axis.extent({}, {}) for axis in axes)
    if cells.ndim and cells.shape != shape:
        raise ModelError(f"`{name}` is declared as {list(shape)}, but its value is {list(cells.shape)}", span)
    return np.broadcast_to(found.reshape(cells.shape), shape).copy()


def by_position(name: str, given: Any, axes: tuple[Axis, ...], span: Span) -> Any:
    """The value with its mappings, series and frames in the order of the axes' labels."""
    if isinstance(given, TIMES):
        raise ModelError(f"`{name}` is given a date or a duration", span, "divide it by a unit of time")
    if indexes.is_labelled(type(given)):
        try:
            given = indexes.aligned(name, given, [indexes.order_on(name, axis) for axis in axes])
        except DataError as error:
            raise ModelError(error.message, span, error.hint) from None
    if isinstance(given, Mapping):
        if not axes:
            raise ModelError(f"`{name}` has no axis for these labels", span)
        rows = {}
        for label, row in given.items():
            if (at := values.place(axes[0], label)) is None:
                raise values.outside(axes[0], label, span)
            rows[at] = row
        for at, label in enumerate(axes[0].labels_for({}, {})):
            if at not in rows:
                raise ModelError(f"`{name}` has no value for `{spelling(label)}`", span)
        given = [rows[at] for at in range(len(rows))]
    return (
        [by_position(name, row, axes[1:], span) for row in given]
        if isinstance(given, list | tuple)
        else as_numpy(given)
    )
