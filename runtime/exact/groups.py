"""Examples that give a variable different counts of labels, as pairs of sequences do: an engine for each count."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fgc.base.arrays import Array, Integers, Reals, offsets, put_runs
from fgc.base.team import Team
from fgc.compiler.grounding.calls import Weights
from fgc.runtime.exact.batches import ByName
from fgc.runtime.exact.scheduled import Scheduled


class Groups:
    """A `BatchEngine`. Each engine comes with the numbers of its examples."""

    def __init__(self, groups: Sequence[tuple[Scheduled, Integers]]) -> None:
        self._groups, self._count, first = groups, sum(len(numbers) for _, numbers in groups), groups[0][0]
        self.width, self.shapes, self._fields = first.width, first.shapes, first.schedule.program.schema.fields
        self.seconds = sum(engine.seconds for engine, _ in groups)

    def _each(self, ask: Callable[[Scheduled, Integers], Array | float], kind: type = float) -> Array:
        """A number for each example."""
        found: Array = np.empty(self._count, kind)
        for engine, numbers in self._groups:
            found[numbers] = ask(engine, numbers)
        return found

    def directed_log_z(self) -> Reals:
        return self._each(lambda engine, _: engine.directed_log_z())

    def log_z(self, weights: Weights, team: Team) -> Reals:
        return self._each(lambda engine, _: engine.log_z(weights, team))

    def gradient(self, weights: Weights, gradient: Weights, shares: Reals, team: Team) -> Reals:
        return self._each(lambda engine, own: engine.gradient(weights, gradient, shares[own], team))

    def counts(self, weights: Weights, above: Weights, below: Weights, shares: Reals, team: Team) -> Reals:
        return self._each(lambda engine, own: engine.counts(weights, above, below, shares[own], team))

    def curvature(self, weights: Weights, directions: Weights, products: Weights, shares: Reals, team: Team) -> Reals:
        return self._each(lambda engine, own: engine.curvature(weights, directions, products, shares[own], team))

    def marginals(self, weights: Weights, team: Team) -> tuple[ByName, Reals]:
        return self._joined({engine: engine.marginals(weights, team) for engine, _ in self._groups}, by_label=True)

    def map(self, weights: Weights, team: Team) -> tuple[ByName, Reals]:
        return self._joined({engine: engine.map(weights, team) for engine, _ in self._groups}, by_label=False)

    def _joined(self, answers: dict[Scheduled, tuple[ByName, Reals]], *, by_label: bool) -> tuple[ByName, Reals]:
        def joined(name: str, kind: np.dtype[np.generic]) -> Array:
            def entries(engine: Scheduled, _: Integers) -> Reals:
                return engine.batch.cells(self._fields[name].axes) * (engine.functions.labels[name] if by_label else 1)

            starts = offsets(lengths := self._each(entries, np.int64))
            found = np.empty(starts[-1], kind)
            for engine, numbers in self._groups:
                put_runs(found, starts[numbers], lengths[numbers], answers[engine][0][name])
            return found

        values = {name: joined(name, some.dtype) for name, some in answers[self._groups[0][0]][0].items()}
        return values, self._each(lambda engine, _: answers[engine][1])
