"""One local term on the ground: its instances' variables, and the tables that they share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import AnyIntegers, Array, Integers, Integers32, Reals, distinct, offsets
from fgc.base.errors import LimitError, ModelError
from fgc.base.records import changed
from fgc.compiler import ir
from fgc.compiler.emit.recipe import Recipe
from fgc.compiler.graph import Graph
from fgc.compiler.grounding.evaluate import Evaluator, Frame, of
from fgc.compiler.grounding.inputs import Inputs, read_only
from fgc.compiler.grounding.layout import Layout
from fgc.compiler.ir.program import Factor
from fgc.compiler.ir.terms import split

_LONG = 4096


@dataclass(frozen=True)
class Views:
    """Factors, as the arrays of a `Graph`."""

    arity: AnyIntegers
    var: AnyIntegers
    stride: Integers
    base: Integers
    scale: Reals


def graph_of(layout: Layout, views: Sequence[Views], *, trim: bool = True) -> Graph:
    def joined(name: str, dtype: Any) -> Array:
        return np.concatenate([np.zeros(0, dtype), *(getattr(part, name) for part in views)], dtype=dtype)

    factors = (
        joined("var", np.int32),
        joined("stride", np.int64),
        joined("base", np.int64),
        joined("scale", np.float64),
    )
    start = offsets(joined("arity", np.int32))
    graph = Graph(layout.card, layout.first, start, *factors, layout.example, layout.batch.count)
    return graph.trimmed() if trim and layout.card.min(initial=2) == 1 else graph


class UndefinedScore(ModelError):
    """Raised when a score is NaN or +inf at these weights, or an argument of a distribution is out of its range."""


def bad_score(factor: Factor, place: str | None = None) -> ModelError:
    name = f"the factor `{factor.name}`" if factor.name else "this factor"
    message = f"{name} gives a score of NaN or +inf{f' {place}' if place else ''}"
    if all(term.is_linear for term in split(factor)):
        return ModelError(message, factor.span, "to forbid a state, write `require`: -inf times 0 is NaN")
    hint = "keep its weights where it has a value, with a bound such as `> 0` or a start value"
    return UndefinedScore(message, factor.span, hint)


def lay(
    recipe: Recipe, evaluator: Evaluator, frame: Frame, layout: Layout, offset: int, *, share: bool = True
) -> tuple[Tables, Views | None]:
    """New tables start at `offset`. A term that adds to variables' own scores makes no factors."""
    values = {n: evaluator.value(node, frame) for n, node in enumerate(recipe.inputs) if n not in recipe.arrays}
    variables = []
    for slot, cell in zip(recipe.slots, recipe.cells, strict=True):
        cells = evaluator.value(cell, frame)
        found = layout.variables(slot.detail.name, frame.columns["example"], cells)
        variables.append(found if cell == slot.args[0] else np.where(cells < 0, -1, found))
    if recipe.own:
        return Tables(recipe, evaluator, frame, frame.full(layout.first[variables[0]]), values, 0), None
    varying = [value for value in values.values() if np.ndim(value)]
    number: Any = 0
    if not share:
        rows = number = np.arange(frame.count)
    elif varying:
        rows, number = distinct(varying)
    else:
        rows = np.arange(min(frame.count, 1))
    firsts = frame.take(rows)
    strides: list[Any] = []
    entries = np.ones(len(rows))
    for slot in reversed(recipe.slots):
        strides.insert(0, entries)
        entries = entries * evaluator.value(ir.count(slot.detail.type), firsts)
    if offset + entries.sum() > limits.TABLE_ENTRIES:
        message = (
            f"this factor's tables would have {entries.sum():.3g} entries, and the limit is {limits.TABLE_ENTRIES:,}"
        )
        raise LimitError(message, evaluator.span, "a reduction, such as `count(... for i)`, is never tabulated")
    at = offset + offsets(entries.astype(np.int64))
    scale = frame.full(evaluator.value(recipe.scale, frame) if recipe.scale else 1.0)
    if recipe.scale and not np.isfinite(scale).all():
        raise bad_score(recipe.term.factor, evaluator.place(frame, int(np.isfinite(scale).argmin())))
    tables = Tables(
        recipe, evaluator, firsts, at[:-1], {n: of(v, rows) for n, v in values.items()}, int(at[-1]) - offset
    )
    strides = [stride[number].astype(np.int64) if len(rows) else 0 for stride in strides]
    return tables, Views(*_scopes(recipe, frame, variables, strides, layout), frame.full(at[number]), scale)


def _scopes(
    recipe: Recipe, frame: Frame, variables: list[Any], strides: list[Any], layout: Layout
) -> tuple[AnyIntegers, Integers32, Integers]:
    """(arity, var, stride), with two slots that are one variable made one, and with a slot in every factor."""
    shape = (frame.count, max(len(variables), 1))
    var, stride = np.full(shape, -1, np.int32), np.zeros(shape, np.int64)
    for slot, (variable, step) in enumerate(zip(variables, strides, strict=True)):
        var[:, slot], stride[:, slot] = variable, step
    for a, b in combinations(range(len(variables)), 2):
        if recipe.slots[a].detail is recipe.slots[b].detail and (same := var[:, a] == var[:, b]).any():
            stride[same, a] += stride[same, b]
            var[same, b] = -1
    if var.min(initial=0) >= 0:
        return np.full(frame.count, shape[1], np.int32), var.ravel(), stride.ravel()
    constant = (var < 0).all(axis=1)
    var[constant, 0], stride[constant, 0] = layout.anchor[of(frame.columns["example"], constant)], 0
    return (var >= 0).sum(axis=1), var[var >= 0], stride[var >= 0]


class Tables:
    """The arguments of a term's kernels. Row k is a table at `at[k]`; rows are in the order of their examples."""

    def __init__(
        self, recipe: Recipe, evaluator: Evaluator, frame: Frame, at: Integers, values: dict[int, Any], size: int
    ):
        self.recipe, self.size = recipe, size  # size: the entries that it adds to theta
        self.at = read_only(at, np.int32)
        self.inputs = tuple(
            evaluator.inputs.array(node) if n in recipe.arrays else read_only(_once(values[n]), _dtype(node))
            for n, node in enumerate(recipe.inputs)
        )
        self.frame: Frame | None = frame  # a kernel needs none of it, and the ground lets it go
        self.evaluator = evaluator

    def reading(self, inputs: Inputs) -> Tables:
        """The tables with another batch's arrays of data."""
        pairs = zip(self.recipe.inputs, self.inputs, strict=True)
        return changed(self, inputs=tuple(inputs.array(node) if node.op == "data" else kept for node, kept in pairs))

    def entries(self) -> tuple[Frame, AnyIntegers, ir.Node]:
        """What `fill` runs over: (a row for each addition to theta, its address, the expression that it adds)."""
        recipe, evaluator = self.recipe, self.evaluator
        assert self.frame is not None
        loops, entry, condition, value = recipe.spelt_out
        entries = evaluator.through(self.frame.marked(), [*recipe.inner_steps, *loops, condition])
        return entries, self.at[entries.columns["origin"]] + evaluator.value(entry, entries), value

    def evaluate(self, theta: Reals) -> None:
        """`fill` in numpy, for a term with no weight: it compiles nothing."""
        entries, addresses, value = self.entries()
        with np.errstate(all="ignore"):
            np.add.at(theta, addresses, self.evaluator.value(value, entries))


def _once(values: Any) -> Any:
    """A long column of equal numbers, such as a bag's amounts, as one. A kernel reads that for every instance."""
    long = isinstance(values, np.ndarray) and values.size > _LONG and values.dtype == np.float64
    return values[0] if long and (values.view(np.int64) == values[:1].view(np.int64)).all() else values


def _dtype(node: ir.Node) -> Any:
    """Addresses in weights, of which a corpus has millions, take half the room."""
    return np.int32 if node.type == ir.INT and any(part.op == "row" for part in node.walk()) else ir.DTYPES[node.type]
