"""`Model.predict`, its marginals and best few, and `Model.nll`: answers for each of many examples."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fgc import results
from fgc.base.arrays import Array, distinct, offsets
from fgc.base.errors import DataError, LimitError, ModelWarning, listing, nearest
from fgc.compiler.batch import MISSING, Batch
from fgc.compiler.grounding.layout import Layout
from fgc.compiler.ir.program import Program
from fgc.compiler.schema import Axis, Schema
from fgc.evaluation import Decoded, Evaluation, evaluate, mean_loss
from fgc.results.labelled import Example
from fgc.runtime import data
from fgc.runtime.core.options import Options
from fgc.runtime.learning import example_weights, examples, prediction
from fgc.runtime.learning.prediction import Chunk, Hidden, hiding
from fgc.state import ModelState


class Examples:
    """Examples as a model reads them. `given` lacks the labels of the targets, unless they are to be kept."""

    def __init__(
        self,
        model: ModelState,
        sources: Any,
        targets: Sequence[str],
        reading: Mapping[str, Any] = {},
        *,
        keep: bool = False,
        weights: Any = None,
    ) -> None:
        self.model, self.schema, parameters = model, model._program.schema, model._parameters
        model._warn_of_unset_weights()
        known: dict[str, Any] = {"domains": parameters.domains, "sizes": parameters.sizes, **reading}
        weights = None if weights is None else example_weights.read("example_weights", weights)
        sources = list(sources) if isinstance(sources, Iterator) else sources
        self._read = partial(data.read, example_weights.schema(self.schema, weights), sources, **known)
        self.batch, self._weights = example_weights.split(self.schema, self._read(), weights)
        example_weights.require_some(weights is None or bool(self._weights.any()))
        self._decoded = list[Decoded]()
        cells = _cells(model._program, self.batch, targets or examples.variable_names(self.schema))
        self.hidden = {name: mask for name, mask in cells.items() if self.schema.fields[name].role == "var"}
        self._numeric = {name: mask for name, mask in cells.items() if name not in self.hidden}  # only `nll` has any
        self._joint = not targets
        self.given = self.batch if keep else hiding(self.batch, self.hidden)
        for name in (name for name in self.batch.unseen if name in self.given.columns):
            message = f"`{name}` has labels that training never saw, which count as missing"
            warnings.warn(f"{message}: {listing(self.batch.unseen[name])}", ModelWarning, stacklevel=4)

    def with_all_labels(self) -> Batch:
        """Over domains that have grown to hold the unseen labels."""
        return self._read(grow=True) if self.batch.unseen else self.batch

    @property
    def labelled(self) -> bool:
        columns = self.batch.columns
        return any(
            (columns[name].values[cells] != MISSING).any() for name, cells in self.hidden.items() if name in columns
        )

    def has_labels(self, *, discrete: bool = False) -> bool:
        """Whether some target has a label or, unless they must be `discrete`, an observed number."""
        numeric = [] if discrete else self.model._program.densities if self._joint else list(self._numeric)
        return self.labelled or any(name in self.batch.columns for name in numeric)

    def require_labels(self, *, discrete: bool = False) -> None:
        if not self.has_labels(discrete=discrete):
            names = [*self.hidden, *(() if discrete else self.model._program.densities)]
            raise DataError(f"the examples give no label to {listing(f'`{name}`' for name in names)}")

    def chunks(self, options: Options) -> Iterator[Chunk]:
        for name in self._numeric:
            raise DataError(f"`{name}` has no labels to predict", hint="`given(...).expect` gives its forecast")
        return prediction.chunks(self.model._compiled, self.model._parameters, self.given, options)

    def decode(self, options: Options) -> list[Decoded]:
        """Once, for both `predict` and `evaluate`."""
        self._decoded = self._decoded or [Decoded(chunk.ground.layout, *chunk.map()) for chunk in self.chunks(options)]
        return self._decoded

    def evaluate(self, options: Options) -> Evaluation:
        decoded, losses = self.decode(options), np.zeros(0)
        with contextlib.suppress(LimitError):
            seconds = math.inf if options.method == "exact" else options.time
            losses = self.losses(replace(options, method="exact"), seconds)
        return evaluate(self.schema, self.batch, self.with_all_labels(), self.hidden, decoded, losses, self._weights)

    def predict(self, options: Options) -> list[results.Assignment]:
        found: list[results.Assignment] = []
        for layout, states, scores, report in self.decode(options):
            shapes = _Shapes(self.schema, layout)
            each = zip(shapes.labels(states), shapes.examples, scores.tolist(), strict=True)
            found += [results.Assignment(labels, example, report, score) for labels, example, score in each]
        return found

    def top(self, count: int, options: Options) -> list[list[results.Assignment]]:
        found: list[list[results.Assignment]] = []
        for chunk in self.chunks(options):
            (states, scores, report), shapes = chunk.top(count), _Shapes(self.schema, chunk.ground.layout)
            for example, row, *ranks in zip(
                shapes.examples, scores.T.tolist(), *map(shapes.labels, states), strict=True
            ):
                best = zip(ranks, row, strict=True)
                found.append([results.Assignment(y, example, report, score) for y, score in best if score > -math.inf])
        return found

    def marginals(self, options: Options) -> list[results.Marginals]:
        found: list[results.Marginals] = []
        for chunk in self.chunks(options):
            (mu, report), shapes = chunk.marginals(), _Shapes(self.schema, chunk.ground.layout)
            each = zip(shapes.marginals(mu), shapes.examples, strict=True)
            found += [results.Marginals(values, example, report) for values, example in each]
        return found

    def losses(self, options: Options, seconds: float = math.inf) -> Array:
        """The NLL of the targets given the rest, for each example that has no unseen label."""
        model, known = self.model, np.flatnonzero(~examples.with_unseen_labels(self.batch))
        batch, given = self.batch.take(known), None if self._joint else hiding(self.given, self._numeric).take(known)
        return prediction.losses(model._compiled, model._parameters, batch, given, options, seconds)

    def nll(self, options: Options) -> float:
        self.require_labels()
        losses = self.losses(options)
        if left_out := self.batch.count - len(losses):
            labels = listing(label for counts in self.batch.unseen.values() for label in counts)
            if not len(losses):
                raise DataError(f"every example has a label that training never saw: {labels}")
            message = f"{left_out:,} of the examples are left out, for labels that training never saw: {labels}"
            warnings.warn(message, ModelWarning, stacklevel=3)
        return self._mean(losses)

    def _mean(self, losses: Array) -> float:
        return mean_loss(losses, self._weights[~examples.with_unseen_labels(self.batch)])


def _cells(program: Program, batch: Batch, targets: Sequence[str]) -> Hidden:
    """A target is a variable, or an entry such as `y[3]`."""
    schema, hidden = program.schema, dict[str, Array]()
    for target in targets:
        name = str(target) if str(target) in schema.fields else str(target).partition("[")[0].strip()
        if name not in (variables := [*examples.variable_names(schema), *program.densities]):
            hint = "it is data" if name in schema.fields else nearest(name, variables)
            raise DataError(f"the model has no variable `{name}` to predict", hint=hint)
        start = offsets(examples.cells(schema.fields[name].axes, batch).astype(np.int64))
        mask = hidden.setdefault(name, np.zeros(start[-1], bool))
        if target == name:
            mask.fill(True)
            continue
        firsts, kind = _kinds(batch)
        for number, first in enumerate(firsts.tolist()):
            mask[start[:-1][kind == number, None] + Example.of(schema, batch, first).entry(target)[1]] = True
    return hidden


def _kinds(batch: Batch) -> tuple[Array, Array]:
    """As `distinct`, by the examples' sizes and the names of their positions."""
    if batch.names:
        return examples.equal(replace(batch, columns=batch.names))
    return distinct([np.zeros(batch.count, np.int64), *batch.sizes.values()])


class _Shapes:
    """Cuts arrays over a layout's variables into each example's mapping, of views."""

    def __init__(self, schema: Schema, layout: Layout) -> None:
        self.layout, batch = layout, layout.batch
        firsts, kind = _kinds(batch)
        self._kinds = [Example.of(schema, batch, first) for first in firsts.tolist()]
        self._firsts, self._kind = firsts.tolist(), kind.tolist()
        self.examples = [self._kinds[number] for number in self._kind]

    def labels(self, states: Array) -> list[dict[str, Any]]:
        columns = {}
        for row, (name, field) in enumerate(self.layout.fields.items()):
            assert isinstance(field.type, Axis)
            positions, cells = states[self.layout.span(name)], self.layout.cells[row]
            if field.type.sizes:
                lows = np.array([getattr(kind.along(field.type), "start", 0) for kind in self._kinds])
                named = [kind.labelled(name, part) for kind, part in self._named(field.type, positions, cells)]
                labels = np.concatenate(named) if named else positions + lows[self._kind].repeat(cells)
            else:
                labels = self._kinds[0].labelled(name, positions)
            columns[name] = self._cut(name, labels, cells, ()) if field.axes else labels.tolist()
        return self._rows(columns)

    def _named(self, axis: Axis, positions: Array, cells: Array) -> Iterator[tuple[Example, Array]]:
        """Each example with its positions, if those on the axis have names."""
        if axis.count in self.layout.batch.names:
            yield from zip(self.examples, np.split(positions, np.cumsum(cells)[:-1]), strict=True)

    def marginals(self, mu: Array) -> list[dict[str, Any]]:
        layout, columns, begin = self.layout, {}, 0
        for row, name in enumerate(layout.fields):
            entries = layout.cells[row] * layout.cards[row]
            columns[name] = self._cut(name, mu[begin:], entries, layout.cards[row][self._firsts, None].tolist())
            begin += int(entries.sum())
        return self._rows(columns)

    def _cut(self, name: str, flat: Array, lengths: Array, last_axes: Sequence[Sequence[int]]) -> list[Array]:
        shapes = [
            (*self.layout.shape(name, f), *(last_axes[k] if last_axes else ())) for k, f in enumerate(self._firsts)
        ]
        ends = offsets(lengths).tolist()
        return [flat[a:b].reshape(shapes[kind]) for a, b, kind in zip(ends, ends[1:], self._kind, strict=False)]

    def _rows(self, columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
        return [dict(zip(columns, row, strict=True)) for _, *row in zip(self._kind, *columns.values(), strict=True)]
