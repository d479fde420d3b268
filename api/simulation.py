"""`Model.simulate`: the same examples, with their variables drawn anew."""

from __future__ import annotations

import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import ModelError, ModelWarning, caller_level, nearest
from fgc.compiler.batch import Batch
from fgc.prediction import read_examples
from fgc.results import display
from fgc.results.beside import Beside, shaped
from fgc.runtime import data
from fgc.runtime.core import reading
from fgc.runtime.core.options import Options, checked
from fgc.runtime.data.sources import Overlay
from fgc.runtime.predictive.options import SIMULATE_READERS
from fgc.runtime.predictive.simulation import Simulator, unrecorded
from fgc.state import ModelState
from fgc.weights import UnknownName

if TYPE_CHECKING:
    from fgc.plots.canvas import Panel


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Beside, Overlay):
    """Examples that `fit` and every other call take. `simulation["y"]` is a variable's array."""

    _drawn: Mapping[str, Array]

    _suffix = ""

    def _cells(self) -> Mapping[str, Array]:
        whole = (name for name, cells in self._drawn.items() if self._schema.fields[name].type == "int")
        counts = {name: self._drawn[name].astype(np.int64) for name in whole if not np.isnan(self._drawn[name]).any()}
        return {**self._drawn, **counts}

    def __getitem__(self, name: str) -> Array:
        if name not in self._drawn:
            hint = nearest(str(name), self._drawn) or "`complete=True` keeps the hidden variables"
            raise UnknownName(f"the simulation has no variable `{name}`", hint=hint)
        return shaped(self._values[name])

    def keys(self) -> list[str]:
        return list(self._drawn)

    def as_dict(self) -> dict[str, Any]:
        """The draws for JSON, in which a gap is `None`."""
        return {name: display.for_json(self[name]) for name in self._drawn}

    def _lines(self) -> list[str]:
        return self._preview()

    def _panels(self) -> list[Panel]:
        from fgc.results import panels

        given = {name: column.values for name, column in self._batch.columns.items() if name in self._drawn}
        return list(panels.simulated(self._schema, self._batch.domains, given, self._drawn))


def simulate(model: ModelState, examples: Any, given: Mapping[str, Any]) -> Simulation:
    began, (read, own), program = time.perf_counter(), reading.split(given), model._program
    own, sources = checked(own, SIMULATE_READERS), data.rereadable(examples)
    if not program.random_variables:
        raise ModelError("the model gives no variable a distribution, so there is nothing to draw")
    batch = read_examples(model, sources, read)
    complete = own.pop("complete", not any(name in batch.columns for name in program.random_variables))
    options = Options.of(**own)
    if complete and (doubt := unrecorded(program)):
        warnings.warn(doubt, ModelWarning, caller_level())
    simulator = Simulator(model._compiled, model._parameters, batch, options)
    found, report = simulator.complete(model._parameters, options.seed)
    kept: Batch = found if complete else simulator.with_gaps(found)
    fields = (program.schema.fields[name] for name in program.random_variables if name in kept.columns)
    drawn = {field.name: batch.blanked(field, kept.columns[field.name].values) for field in fields}
    report = replace(report, seed=options.seed, seconds=time.perf_counter() - began)
    return Simulation(program.schema, sources, read, batch, report, drawn)
