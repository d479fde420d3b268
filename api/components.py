"""`Model.components`: a number's distribution in each hidden state, and the states that its entries are decoded to."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fgc.base.arrays import Integers, Reals
from fgc.base.errors import DataError, ImpossibleError
from fgc.compiler.batch import Batch
from fgc.compiler.grounding.checks import weight_shape
from fgc.compiler.grounding.hidden_reals import HiddenReals
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.schema import Axis, Field, Label, spelling
from fgc.evaluation import combined
from fgc.prediction import chosen_variable, read_examples
from fgc.results import display
from fgc.results.labelled import Displayed
from fgc.runtime.core import reading
from fgc.runtime.core.options import Options, checked
from fgc.runtime.core.report import Report
from fgc.runtime.exact.quadrature import onto
from fgc.runtime.learning.uncertainty.observations import is_columns
from fgc.runtime.predictive.components import Mixture, state_of
from fgc.runtime.predictive.options import CHECK_READERS
from fgc.state import ModelState

if TYPE_CHECKING:
    from fgc.plots.canvas import Panel

_POINTS, _MOST_COLUMNS, _MOST_ROWS = 300, 4, 2000  # of a density; with a histogram each; of a series


@dataclass(frozen=True, eq=False, repr=False)
class Components(Displayed):
    """For each state: its share of the entries, their mean and sd in it, and how many are decoded to it."""

    variable: str
    state: str
    labels: Sequence[Label]
    _columns: Mapping[str, Integers]  # the variable's cells, by the title of their column
    _values: Reals  # by cell, as are the next two
    _beliefs: Reals
    _decoded: Integers
    _starts: Integers | None  # where each example's rows begin, if they are a series
    _mixture: Mixture
    report: Report

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        rows = []
        for title, cells in self._columns.items():
            x = self._values[cells]
            for number, (label, p) in enumerate(zip(self.labels, self._beliefs[cells].T, strict=True)):
                mean = float(p @ x / p.sum()) if p.any() else math.nan
                sd = math.sqrt(p @ (x - mean) ** 2 / p.sum()) if p.any() else math.nan
                rows.append((title, label, float(p.mean()), mean, sd, int((self._decoded[cells] == number).sum())))
        return ["variable", self.state, "share", "mean", "sd", "decoded"], rows

    def as_dict(self) -> dict[str, Any]:
        """The components for JSON, in which NaN becomes `None`."""
        header, rows = self.rows()
        keys = [header[0], "state", *header[2:]]
        return dict(
            display.for_json({"state": self.state, "components": [dict(zip(keys, r, strict=True)) for r in rows]})
        )

    def _lines(self) -> list[str]:
        header, rows = self.rows()
        return display.in_columns([header, *([display.cell(each) for each in row] for row in rows)])

    def _panels(self) -> list[Panel]:
        from fgc.plots import canvas, statistics

        names, found = [f"{self.state} = {spelling(label)}" for label in self.labels], []
        for title, cells in list(self._columns.items())[:_MOST_COLUMNS]:
            x = self._values[cells]
            edges, is_count = canvas.bin_edges(x), bool((x == x.round()).all()) and np.ptp(x) < _POINTS
            fine = np.arange(edges[0], edges[-1] + 0.5) if is_count else np.linspace(edges[0], edges[-1], _POINTS)
            densities = np.diff(self._mixture.below(cells, fine)) / np.diff(fine)
            curves = dict(zip(names, densities, strict=True))
            found.append(
                statistics.mixture(f"{title} by {self.state}", x, edges, (fine[1:] + fine[:-1]) / 2, curves, title)
            )
            if self._starts is not None:
                shown = cells[:_MOST_ROWS]
                starts = np.unique(np.searchsorted(shown, self._starts))
                heading = f"decoded {self.state}" + f", the first {len(shown):,} rows" * (len(shown) < len(cells))
                starts = starts[(starts > 0) & (starts < len(shown))]
                words = list(map(spelling, self.labels))
                found.append(
                    statistics.decoded(heading, self._values[shown], self._decoded[shown], words, starts, title)
                )
        return found


def components(model: ModelState, examples: Any, target: str | None, given: Mapping[str, Any]) -> Components:
    began, (read, own), program, known = time.perf_counter(), reading.split(given), model._program, model._parameters
    options, batch = Options.of(**checked(own, CHECK_READERS)), read_examples(model, examples, read)
    name = chosen_variable(program, batch, target, program.densities)
    field, state, predictor = program.schema.fields[name], state_of(program, name, batch), model._predictor
    assert isinstance(state.type, Axis)
    if state.type.sizes - known.sizes.keys():
        raise DataError(f"the labels of `{state.name}` differ between examples, so it has no components")
    labels = list(state.type.labels_for(known.sizes, known.domains))
    marginals, best = predictor.marginals(batch, options), predictor.map(batch, options, predictor.variables, None)
    if not all(each.all_possible for each in best):
        raise ImpossibleError("in some example, no state fits the constraints and the evidence")
    beliefs = np.concatenate([each.values[state.name] for each in marginals]).reshape(-1, len(labels))
    decoded = {n: np.concatenate([each.values[n] for each in best]) for n in predictor.variables}
    keys = known.all_keys(program)
    weights = known.arrays(program, {n: weight_shape(program, n, Inputs(batch, keys)) for n in program.weights})
    column = batch.columns[name]
    if reals := HiddenReals.of(program, batch):
        moments = predictor.quadrature(reals, options).grid.moments
        batch = reals.filled({each: onto(centre, *reals.supports[each])[0] for each, (centre, _) in moments.items()})
    mixture = Mixture(program, name, state, (batch, keys, weights), beliefs, decoded)
    at = np.where(np.isnan(column.values), -1, mixture.state_cells)
    columns = {title: cells[at[cells] >= 0] for title, cells in _columns(model, field, batch).items()}
    if not (columns := {title: cells for title, cells in columns.items() if len(cells)}):
        raise DataError(f"no entry of `{name}` has both a value and one state")
    starts = column.start if any(axis in state.axes for axis in field.axes) else None
    report = replace(combined(each.report for each in (*marginals, *best)), seconds=time.perf_counter() - began)
    return Components(
        name, state.name, labels, columns, column.values, beliefs[at], decoded[state.name][at], starts, mixture, report
    )


def _columns(model: ModelState, field: Field, batch: Batch) -> dict[str, Integers]:
    """A field's cells, apart for each label of a last axis that runs across the columns of a table."""
    cells, known = np.arange(len(batch.columns[field.name].values)), model._parameters
    if not (field.axes and is_columns(field.axes[-1], model._program)):
        return {field.name: cells}
    labels = field.axes[-1].labels_for(known.sizes, known.domains)
    titles = field.column if isinstance(field.column, tuple) else [f"{field.name}[{spelling(x)}]" for x in labels]
    return {title: cells[number :: len(labels)] for number, title in enumerate(titles)}
