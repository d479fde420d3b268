"""Expressions over whole arrays of instances, in numpy: all that is known before a kernel runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array, Integers, Reals, distinct, offsets, runs
from fgc.base.errors import DataError, Error, LimitError, ModelError, Span
from fgc.compiler import ir
from fgc.compiler.batch import Batch
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.ir import Node
from fgc.compiler.schema import spelling

_FOLDS: dict[str, np.ufunc] = {"sum": np.add, "least": np.minimum, "greatest": np.maximum, "all": np.logical_and}
_FOLDS["logsumexp"] = np.logaddexp


class Frame:
    """Instances, as columns: one for each index, "example", and "origin", the row of an earlier frame.

    A column, like any value over a frame, may be one number for all rows.
    """

    def __init__(self, count: int, columns: dict[object, Any]) -> None:
        self.count, self.columns = count, columns
        self.known: dict[object, Any] = {}

    def full(self, values: Any) -> Array:
        return values if isinstance(values, np.ndarray) and values.ndim else np.full(self.count, values)

    def take(self, rows: Integers) -> Frame:
        return Frame(len(rows), {key: of(column, rows) for key, column in self.columns.items()})

    def repeat(self, times: Any, total: int) -> Frame:
        return Frame(total, {key: c.repeat(times) if np.ndim(c) else c for key, c in self.columns.items()})

    def marked(self) -> Frame:
        """The frame with each row as its own origin."""
        return Frame(self.count, {**self.columns, "origin": np.arange(self.count)})

    def narrowed(self, node: Node) -> tuple[Frame, Integers] | None:
        """(the rows that differ in what the node reads, each row's place among them), if they may be fewer."""
        read = [*node.indices, "example"]
        if self.count < 2 or all(key in read or key == "origin" for key in self.columns):
            return None
        rows, number = distinct([self.full(self.columns[key]) for key in read])
        return Frame(len(rows), {key: of(self.columns[key], rows) for key in read}), number

    def alike(self, *nodes: Node) -> tuple[Frame, Integers]:
        """(the rows that differ in more than indices which the nodes do not read, each row's place among them)."""
        read = frozenset().union(*(node.indices for node in nodes))
        kept = [key for key in self.columns if key in read or not (isinstance(key, Node) or key == "origin")]
        rows, number = distinct([self.full(self.columns[key]) for key in kept])
        return self.take(rows), number


def of(values: Any, rows: Any) -> Any:
    return values[rows] if isinstance(values, np.ndarray) and values.ndim else values


class Evaluator:
    """`span` is the factor at work, for messages."""

    def __init__(self, inputs: Inputs, span: Span | None = None) -> None:
        self.inputs, self.span = inputs, span

    def examples(self) -> Frame:
        count = self.inputs.batch.count
        return Frame(count, {"example": 0 if count == 1 else np.arange(count, dtype=np.int32)})

    def through(self, frame: Frame, steps: Sequence[Node]) -> Frame:
        """A row for each pass through the loops and guards, in order."""
        waiting = list(steps)
        while waiting:
            step = waiting.pop(0)
            if step.op != "loop":
                holds = self.value(step, frame)
                frame = frame if np.all(holds) else frame.take(np.flatnonzero(frame.full(holds)))
            else:
                frame = self._joined(frame, step, waiting) or self._product(frame, step)
        return frame

    def _product(self, frame: Frame, loop: Node) -> Frame:
        low, stop = (self.value(end, frame) for end in loop.args)
        self._bounded(np.max(np.subtract(stop, low, dtype=float), initial=0) * bool(frame.count))
        lengths = np.maximum(stop, low) - low
        if np.ndim(lengths):
            result = frame.repeat(lengths, self._bounded(lengths.sum(dtype=np.float64)))
            result.columns[loop.detail] = runs(frame.full(low), lengths)
        else:
            result = frame.repeat(lengths, self._bounded(float(lengths) * frame.count))
            result.columns[loop.detail] = np.tile(np.arange(low, stop), frame.count)
        return result

    def _joined(self, frame: Frame, loop: Node, waiting: list[Node]) -> Frame | None:
        """The loop as a sort-merge join, if a guard equates something of its index with something of earlier ones."""
        own = {loop.detail}
        guards = waiting[: next((at for at, step in enumerate(waiting) if step.op == "loop"), len(waiting))]
        mixed = [guard for guard in guards if guard.indices != own]
        equality = next(
            (g for g in mixed if g.op == "==" and sorted(a.indices == own for a in g.args) == [False, True]), None
        )
        if equality is None or loop.indices or not frame.count:
            return None
        outer, inner = sorted(equality.args, key=lambda side: side.indices == own)
        before = guards[: guards.index(equality)]
        if loop.detail in outer.indices or (
            any(g in mixed for g in before) and any(g.fallible for g in [*before, equality])
        ):
            return None
        early = [guard for guard in guards if guard not in mixed and (guard in before or not guard.fallible)]
        waiting[: len(guards)] = [guard for guard in guards if guard not in early and guard is not equality]
        present = np.unique(frame.columns["example"])
        right = self.through(Frame(len(present), {"example": present}), [loop, *early])
        if not right.count:
            return self._product(frame.take(np.zeros(0, np.int64)), loop)
        sides = [
            (f.full(f.columns["example"]), f.full(self.value(side, f))) for f, side in ((frame, outer), (right, inner))
        ]
        _, code = distinct([np.concatenate(pair) for pair in zip(*sides, strict=True)])
        wanted, offered = code[: frame.count], code[frame.count :]
        order = np.argsort(offered, kind="stable")
        first, last = (np.searchsorted(offered[order], wanted, side) for side in ("left", "right"))
        result = frame.repeat(last - first, self._bounded((last - first).sum(dtype=np.float64)))
        result.columns[loop.detail] = right.columns[loop.detail][order[runs(first, last - first)]]
        return result

    def _bounded(self, count: float) -> int:
        if count > limits.INSTANCES:
            raise LimitError(
                f"this has {count:.3g} instances or more, and the limit is {limits.INSTANCES:,}", self.span
            )
        if count > self.inputs.most:
            message = f"this has {count:.3g} instances or more, and {self.inputs.most:.3g} can be grounded"
            raise LimitError(message, self.span, "raise the `memory` or the `time` option")
        return int(count)

    def value(self, node: Node, frame: Frame) -> Any:
        if not frame.count:
            return np.zeros(0, ir.DTYPES[node.type])
        if node.op == "const":
            return self.inputs.constant(node)
        if node.op == "index":
            return frame.columns[node]
        if node.op in ir.FUNCTIONS:
            arguments = [self.value(argument, frame) for argument in node.args]
            with np.errstate(all="ignore"):
                return ir.FUNCTIONS[node.op](*arguments)
        if node not in frame.known:
            frame.known[node] = self._special(node, frame)
        return frame.known[node]

    def _special(self, node: Node, frame: Frame) -> Any:
        inputs, example = self.inputs, frame.columns["example"]
        match node:
            case Node("size"):
                return of(inputs.sizes[node.detail], example)
            case Node("count"):
                return len(inputs.batch.domains.get(node.detail, ()))
            case Node("key_count"):
                return len(inputs.keys.get(node.detail, ())) + 1
            case Node("start"):
                return inputs.batch.columns[node.detail].start[example]
            case Node("origin"):
                return offsets(inputs.batch.cells(node.detail.axes).astype(np.int64))[example]
            case Node("derived"):
                return self._derived(node, frame)
            case Node("load", (array, address)):
                return inputs.array(array)[self.value(address, frame)]
            case Node("length", (array,)):
                return len(inputs.array(array))
            case Node("row", texts):
                return inputs.rows(node.detail, [frame.full(self.value(text, frame)) for text in texts]).astype(
                    np.int64
                )
            case Node("call", arguments):
                values = [self.value(argument, frame) for argument in arguments]
                with np.errstate(all="ignore"):
                    return node.detail(*values)
            case Node("check", (condition, value)):
                if not np.all(holds := self.value(condition, frame)):
                    raise self.fault(node, frame, int(np.argmin(frame.full(holds))))
                return self.value(value, frame)
            case Node("if", (test, then, otherwise)):
                return self.branched(
                    test, frame, lambda f: self.value(then, f), lambda f: self.value(otherwise, f), node
                )
        if node.op in ir.ON_TEXT:
            return inputs.lexicon.mapped(node, [self.value(argument, frame) for argument in node.args])
        if narrowed := frame.narrowed(node):
            return of(self._reduced(node, narrowed[0]), narrowed[1])
        return self._reduced(node, frame)

    def _derived(self, node: Node, frame: Frame) -> Reals:
        place, matrix, key, _ = node.args
        if not frame.count:
            return np.zeros(0)
        some, number = frame.alike(matrix, key)
        entries, side = self.terms(matrix, some), int(np.max(self.value(matrix.args[0].args[1], some)))
        entries, which = np.unique(entries, axis=0, return_inverse=True)
        with np.errstate(all="ignore"):
            values, _ = node.detail.call(entries.reshape(-1, side, side), which.ravel(), self.terms(key, some))
        found: Reals = values.reshape(some.count, -1)[number, self.value(place, frame)]
        return found

    def terms(self, node: Node, frame: Frame) -> Array:
        """[rows, terms] of a reduction over loops, which must be as long for every row."""
        *loops, term = node.args
        lengths = [self.value(loop.args[1], frame) for loop in loops]
        if any(np.size(length) and np.ptp(length) for length in lengths):
            raise ModelError("this table must have the same size in all examples", self.span)
        inner = self.through(frame, loops)
        return inner.full(self.value(term, inner)).reshape(frame.count, -1 if frame.count else 1)

    def branched(
        self, test: Node, frame: Frame, then: Callable[[Frame], Any], otherwise: Callable[[Frame], Any], node: Node
    ) -> Any:
        """Each branch over just the rows that choose it."""
        holds = self.value(test, frame)
        if np.all(holds) or not np.any(holds):
            return (then if np.all(holds) else otherwise)(frame)
        result: Array = np.empty(frame.count, ir.DTYPES[node.type])
        for rows, branch in ((np.flatnonzero(holds), then), (np.flatnonzero(~holds), otherwise)):
            result[rows] = branch(frame.take(rows))
        return result

    def _reduced(self, node: Node, frame: Frame) -> Array:
        terms = self.through(frame.marked(), node.args[:-1])
        origin, values = terms.columns["origin"], terms.full(self.value(node.args[-1], terms))
        far = np.inf if node.type == ir.REAL else np.iinfo(np.int64).max
        result: Array = np.full(
            frame.count,
            {"sum": 0, "logsumexp": -far, "least": far, "greatest": -far, "all": True}[node.op],
            ir.DTYPES[node.type],
        )
        with np.errstate(all="ignore"):
            _FOLDS[node.op].at(result, origin, values)
        return result

    def place(self, frame: Frame, row: int) -> str | None:
        """Names an instance."""
        batch, example, parts = self.inputs.batch, int(of(frame.columns["example"], row)), []
        positions = []
        for index, column in frame.columns.items():
            if isinstance(index, Node) and index.detail[1]:
                _, name, axis = index.detail
                positions.append((axis, at := int(of(column, row))))
                parts.append(
                    f"{name} = {spelling(axis.labels_for(batch.sizes_of(example), batch.domains)[at]) if axis else at}"
                )
        places = [f"at {', '.join(parts)}"] * bool(parts)
        places += [f"in {batch.place(example, *positions)}"] * (batch.count > 1)
        return " ".join(places) or None

    def fault(self, check: Node, frame: Frame, row: int) -> Error:
        return failure(check, self.place(frame, row), DataError if check.args[0].reads_data else ModelError)


def failure(check: Node, place: str | None, kind: type[Error]) -> Error:
    """The error of a check that failed there."""
    fault = check.detail
    return kind(fault.message, fault.span, "; ".join(filter(None, [place, fault.hint])) or None)


def evaluate_constant(node: Node) -> Any:
    """A constant node as a Python value."""
    if node.op == "const":
        return node.detail
    evaluator = Evaluator(Inputs(Batch(1, {}, {}), {}))
    value = np.ravel(evaluator.value(node, evaluator.examples()))[0].item()
    return evaluator.inputs.lexicon.words[value] if node.type == ir.TEXT else value
