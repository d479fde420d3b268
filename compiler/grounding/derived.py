"""The stage before the scores, which works out derived arrays D = f(M(w)), and its reverse after `pull`.

Kernels fill the matrices M as they fill tables, and pull a gradient back from them. With G the gradient in D:

    gradient:  g += pull(f'(M)' G)        curvature along v:  g += pull(f'(M)' dG + (f''(M) dM)' G) + curve(f'(M)' G, v)

dM is `push(v)`, dD is f'(M) dM, and dG is the derivative of G along (v, dD). A derivative along dM is a complex step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array, Integers, Reals, distinct
from fgc.base.errors import LimitError, ModelError, Span
from fgc.base.matrix_functions import Reverse
from fgc.compiler import ir
from fgc.compiler.emit.module import Kernels, emit
from fgc.compiler.emit.recipe import Recipe
from fgc.compiler.grounding.calls import Prepared, Weights, prepared, writable
from fgc.compiler.grounding.evaluate import Evaluator, failure, of
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.grounding.tables import Tables
from fgc.compiler.ir import Node
from fgc.compiler.ir.derived import Derivation
from fgc.compiler.ir.program import Factor
from fgc.compiler.ir.terms import Term
from fgc.compiler.schema import Field

_STEP = 1e-40  # relative to the matrices, so that its square vanishes and nothing underflows


@lru_cache(256)
def _recipe(derivation: Derivation) -> Recipe:
    """The recipe of the matrices. They are the tables of a term whose last two states are a row and a column."""
    *loops, entry = derivation.matrix.args
    states = {
        loop.detail: Node("state", ir.INT, (ir.ZERO,), Field(name, "var", (), loop.detail.detail[2]))
        for loop, name in zip(loops, ("the row", "the column"), strict=True)
    }
    entry, bound = ir.substitute(entry, states), [step.detail for step in derivation.steps if step.op == "loop"]
    factor = Factor(None, Span(derivation.span.source, 0, 0), (), entry)  # with no text, models share their kernels
    term = Term(factor, (), entry, None, derivation.condition)
    return Recipe(term, bound, as_is=True, slots=(*derivation.slots, *states.values()))


@lru_cache(256)
def _kernels(derivation: Derivation, second: bool) -> tuple[Any, Kernels]:
    from fgc.base import jit

    source, (kernels,) = emit([_recipe(derivation)], second=second)
    return jit.load(source), kernels


class Derived:
    """One derivation on one batch. `keyed` is the number of each cell's argument."""

    def __init__(self, derivation: Derivation, inputs: Inputs) -> None:
        self.derivation, recipe, evaluator = derivation, _recipe(derivation), Evaluator(inputs, derivation.span)
        frame = evaluator.through(evaluator.examples(), derivation.steps if derivation.varies else ())
        *counts, side, _ = (_shared(ir.count(slot.detail.type), evaluator) for slot in recipe.slots)
        read = {n: evaluator.value(node, frame) for n, node in enumerate(recipe.inputs) if n not in recipe.arrays}
        rows, table = distinct([np.zeros(frame.count, np.int8), *(each for each in read.values() if np.ndim(each))])
        keys, states = evaluator.terms(derivation.key, frame), int(np.prod(counts))
        firsts, number = distinct([table, *(np.packbits(keys, axis=1) if keys.dtype == bool else keys).T])
        if (entries := float(len(firsts)) * states * side * side) > limits.TABLE_ENTRIES:
            message = f"its matrices would have {entries:.3g} entries, and the limit is {limits.TABLE_ENTRIES:,}"
            raise LimitError(message, derivation.span)
        # The ground looks a number up even for an instance whose branch does not read it.
        fields = [part.detail for part in derivation.cell.walk() if part.op == "origin"]
        cells = frame.full(evaluator.value(derivation.cell if derivation.varies else ir.ZERO, frame))
        length = max([cells.max(initial=0) + 1, *(inputs.batch.cells(field.axes).sum() for field in fields)])
        self.keyed: Integers = np.zeros(int(length), np.int64)
        self.keyed[cells] = number
        self._shape, size = (len(rows) * states, side, side), states * side * side
        self._arguments = (
            (table[firsts, None] * states + np.arange(states)).ravel(),
            keys[firsts].repeat(states, axis=0),
        )
        read = {n: of(each, rows) for n, each in read.items()}
        self._tables = Tables(recipe, evaluator, frame.take(rows), np.arange(len(rows)) * size, read, len(rows) * size)
        self._last: tuple[Reals, Reals, Reverse] | None = None

    @staticmethod
    def of(derivation: Derivation, inputs: Inputs) -> Derived:
        if derivation not in inputs.derived:
            inputs.derived[derivation] = Derived(derivation, inputs)
        found: Derived = inputs.derived[derivation]
        return found

    @cached_property
    def constant(self) -> Reals:
        """The values, if they read no weight."""
        self._tables.evaluate(matrices := np.zeros(self._tables.size))
        return self._evaluated(matrices)[0]

    def at(self, weights: Prepared) -> tuple[Reals, Reals, Reverse]:
        """(the matrices, the values, the map from a gradient in these to one in those), all flat."""
        last, matrices = self._last, self.run("fill", np.zeros(self._tables.size), weights.forms)
        if last is None or not np.array_equal(last[0], matrices):
            last = self._last = (matrices, *self._evaluated(matrices))
        return last

    def along(self, weights: Prepared, direction: Prepared) -> tuple[float, Array, Reverse]:
        """(a step h, and what `at` gives for the matrices M + i h dM)."""
        matrices = self.at(weights)[0]
        change = self.run("push", np.zeros(len(matrices)), {**weights.forms, "v": direction.forms["w"]})
        step = _STEP * (abs(matrices).max(initial=0) or 1.0) / (abs(change).max(initial=0) or 1.0)
        return step, *self._evaluated(matrices + 1j * step * change)

    def run(self, kind: str, table: Reals, arrays: Mapping[str, Weights]) -> Reals:
        """One of the kernels of the matrices."""
        if not len(table):
            return table
        (module, kernels), tables = _kernels(self.derivation, kind in ("push", "curve")), self._tables
        taken = [arrays[stem][name] for stem, name in kernels[kind].arrays]
        check, _ = getattr(module, kernels[kind].name)(0, len(tables.at), tables.at, table, *taken, *tables.inputs)
        if check >= 0:
            raise failure(kernels[kind].checks[check], None, ModelError)
        return table

    def _evaluated(self, matrices: Array) -> tuple[Array, Reverse]:
        if not matrices.size:
            return matrices, lambda _: matrices
        with np.errstate(all="ignore"):
            values, reverse = self.derivation.function.call(matrices.reshape(self._shape), *self._arguments)
        return values.ravel(), np.errstate(all="ignore")(lambda slopes: reverse(slopes.reshape(values.shape)).ravel())


def _shared(count: Node, evaluator: Evaluator) -> int:
    if np.ndim(found := evaluator.value(count, evaluator.examples())) and len(found):
        raise ModelError("this table must have the same size in all examples", evaluator.span)
    return int(np.max(found, initial=0))


class Stage:
    """All the derived arrays that some kernels read as weights. With none, it changes nothing."""

    def __init__(self, derivations: Sequence[Derivation], inputs: Inputs) -> None:
        self._each = {each.name: Derived.of(each, inputs) for each in derivations if each.matrix.weighted}

    def weights(self, weights: Weights) -> Prepared:
        """The weights, with the derived arrays among them."""
        own = prepared(weights)
        return Prepared({**own, **{name: each.at(own)[1] for name, each in self._each.items()}}) if self._each else own

    def direction(self, weights: Weights, direction: Weights) -> Prepared:
        """The direction, with the change in the derived arrays added to it."""
        return self._moved(prepared(weights), prepared(direction))[0]

    def _zeros(self, weights: Prepared, sums: Weights) -> Weights:
        return {**sums, **{name: np.zeros(len(weights[name])) for name in self._each}} if self._each else sums

    @contextmanager
    def pulling(self, weights: Weights, gradient: Weights) -> Iterator[tuple[Prepared, Weights]]:
        """Yields both with the derived arrays among them, and then carries the gradient in those back."""
        weights = self.weights(weights)
        yield weights, (slopes := self._zeros(weights, gradient))
        for name, each in self._each.items():
            each.run("pull", each.at(weights)[2](slopes[name]), {**weights.forms, "g": writable(gradient)})

    def slopes(self, weights: Weights, pull: Callable[[Prepared, Weights], object]) -> Weights:
        """G, for `curving`. `pull` adds a gradient to the zeros that it is given."""
        if not self._each:
            return {}
        weights = self.weights(weights)
        pull(weights, found := {name: np.zeros(np.shape(each)) for name, each in weights.items()})
        return found

    @contextmanager
    def curving(
        self, weights: Weights, direction: Weights, product: Weights, slopes: Weights
    ) -> Iterator[tuple[Prepared, Prepared, Weights]]:
        """The arrays for a Hessian times a direction, as `pulling` gives them for a gradient."""
        weights = self.weights(weights)
        direction, steps = self._moved(weights, prepared(direction))
        yield weights, direction, (changes := self._zeros(weights, product))
        for name, (step, reverse) in steps.items():
            found = reverse(slopes[name] + 1j * step * changes[name])
            arrays = {**weights.forms, "v": direction.forms["w"], "g": writable(product)}
            self._each[name].run("pull", found.imag / step, arrays)
            self._each[name].run("curve", found.real.copy(), arrays)

    def _moved(self, weights: Prepared, direction: Prepared) -> tuple[Prepared, dict[str, tuple[float, Reverse]]]:
        found = {name: each.along(weights, direction) for name, each in self._each.items()}
        changes = {name: values.imag / step for name, (step, values, _) in found.items()}
        steps = {name: (step, reverse) for name, (step, _, reverse) in found.items()}
        return Prepared({**direction, **changes}) if found else direction, steps
