"""What expressions read: a batch's sizes and columns, the weights' keys, and the arrays that nodes name."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array, Integers, Integers32, Reals, distinct
from fgc.base.errors import LimitError
from fgc.compiler import ir
from fgc.compiler.batch import AMONG, Batch, intervention
from fgc.compiler.ir import Node
from fgc.compiler.schema import composed, spelling

if TYPE_CHECKING:
    from fgc.compiler.grounding.keys import Keys

_FEW = 128  # texts; up to here, looking for repeats costs more than it saves


class Lexicon:
    """Numbers texts. It starts as a batch's words, and takes in labels and the results of text functions."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = words  # shared, until one is added
        self._own: list[str] | None = None

    @cached_property
    def _codes(self) -> dict[str, int]:
        return dict(zip(self.words, range(len(self.words)), strict=True))

    def code(self, word: str) -> int:
        word = composed(word)
        code = self._codes.setdefault(word, len(self.words))
        if code == len(self.words):
            self.words = self._own = self._own or list(self.words)
            self._own.append(word)
        return code

    def codes(self, words: Sequence[str]) -> Integers:
        return np.array([self.code(word) for word in words], np.int64)

    def mapped(self, node: Node, arguments: Sequence[Any]) -> Array:
        """A function of text, on its arguments' values. It is called once for each distinct set of them."""
        given = [np.asarray(arguments[0])] if len(arguments) == 1 else np.broadcast_arrays(*arguments)
        shape, number, columns = given[0].shape, None, [column.ravel() for column in given]
        if len(columns[0]) > _FEW:
            rows, number = distinct(columns)
            columns = [column[rows] for column in columns]
        decoded = [
            map(self.words.__getitem__, column.tolist()) if argument.type == ir.TEXT else column.tolist()
            for argument, column in zip(node.args, columns, strict=True)
        ]
        found = list(map(ir.text_function(node), *decoded))
        results = self.codes(found) if node.type == ir.TEXT else np.array(found, ir.DTYPES[node.type])
        return (results if number is None else results[number]).reshape(shape)


class Inputs:
    """The arrays and sizes that expressions read, for one batch.

    With `grow`, a key that a weight lacks is added to it.
    """

    most = math.inf  # instances of one factor line

    def __init__(
        self, batch: Batch, keys: Mapping[str, Keys], weights: Mapping[str, Reals] | None = None, *, grow: bool = False
    ) -> None:
        self.batch, self.keys, self.weights, self.grow = batch, dict(keys), weights or {}, grow
        self.lexicon = Lexicon(batch.words)
        # A size that all examples share is one number, and stays one through arithmetic.
        self.sizes: dict[str, Any] = {}
        for name, size in batch.sizes.items():
            most = size.item() if len(size) == 1 else int(size.max(initial=0))
            self.sizes[name] = most if len(size) == 1 or (len(size) and size.min() == most) else size
            if most > limits.SIZE:
                hint = "a larger number is `data` of type `int`"
                raise LimitError(f"the size `{name}` is past {limits.SIZE:,}", hint=hint)
        self._arrays: dict[Node, Array] = {}
        self.derived: dict[object, Any] = {}  # what `Derived.of` keeps

    def rows(self, weight: str, texts: Iterable[Integers]) -> Integers32:
        if self.grow:
            self.keys[weight], rows = self.keys[weight].grown(self.lexicon.words, texts)
            return rows
        return self.keys[weight].rows(self.lexicon.words, texts)

    def constant(self, node: Node) -> Any:
        return self.lexicon.code(node.detail) if node.type == ir.TEXT else node.detail

    def array(self, node: Node) -> Array:
        """Flat and read-only."""
        if (found := self._arrays.get(node)) is None:
            found = self._arrays[node] = read_only(self._made(node), ir.DTYPES[node.type])
        return found

    def _made(self, node: Node) -> Any:
        match node.op:
            case "data" | "child":
                return self.batch.columns[node.detail].values
            case "bounds" | "items" | "amounts":
                column = self.batch.columns[node.detail]
                if column.item_start is None:
                    return np.zeros(len(column.values) + 1)
                return {"bounds": column.item_start, "items": column.items, "amounts": column.amounts}[node.op]
            case "scored":
                given, fixed = self.batch.columns[node.detail], self.batch.columns.get(intervention(node.detail))
                return ~np.isnan(given.values) & (fixed is None or ~fixed.values)
            case "present":
                side = max(int(np.max(node.detail.axes[-1].extent(self.sizes, self.batch.domains))), 1)
                scored = self.array(Node("scored", ir.BOOL, (), node.detail.name))
                return np.add.reduceat(scored, np.arange(0, len(scored), side), dtype=int).repeat(side)
            case "recorded":
                found = np.zeros(int(self.batch.cells(node.detail[0].axes).sum()), bool)
                for values in (
                    self.batch.columns[name].values for name in node.detail[1] if name in self.batch.columns
                ):
                    found |= ~np.isnan(values) if values.dtype.kind == "f" else (values >= 0) | (values == AMONG)
                return found
            case "keyed" | "derivation":
                from fgc.compiler.grounding.derived import Derived

                return getattr(Derived.of(node.detail, self), "keyed" if node.op == "keyed" else "constant")
            case "rows":
                keys = [self._whole(each) for each in node.args]
                return self.rows(node.detail, keys if all(map(np.ndim, keys)) else np.broadcast_arrays(*keys))
            case "window":
                (first, dropped), whole = node.detail, self.array(node.args[0])
                return whole[first : first + max(len(whole) - dropped, 0)]
            case "weights":
                return self.weights[node.detail]
            case "table":
                values = node.detail.values
                return self.lexicon.codes(values.ravel()) if node.type == ir.TEXT else values
            case "labels":
                return node.detail.labels
            case "spellings":
                return self.lexicon.codes(list(map(spelling, node.detail.labels_for({}, self.batch.domains))))
            case "positions":
                codes = self.array(Node("spellings", ir.TEXT, (), node.detail))
                positions = np.full(codes.max(initial=0) + 2, -1)
                positions[codes] = np.arange(len(codes))
                return positions
        arguments = [self._whole(each) for each in node.args]
        with np.errstate(all="ignore"):
            return self.lexicon.mapped(node, arguments) if node.op in ir.ON_TEXT else ir.FUNCTIONS[node.op](*arguments)

    def _whole(self, node: Node) -> Any:
        return self.constant(node) if node.op == "const" else self.array(node)


def read_only(values: Any, dtype: Any) -> Array:
    """Flat and contiguous. numba compiles again for an array that differs from the last in being writable."""
    view = np.asarray(values, dtype).ravel()
    view.setflags(write=False)
    return view
