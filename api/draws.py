"""`Model.sample_weights`, and the draws that it gives."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from fgc import fitting
from fgc.base.arrays import Array
from fgc.base.errors import ConvergenceWarning, ModelError, nearest
from fgc.base.team import Team
from fgc.compiler.schema import Label, spelling
from fgc.fixing import fixed_names
from fgc.results import apart_from_indices, display, inference_data
from fgc.results.labelled import Displayed
from fgc.runtime.core.options import whole
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.core.report import Report
from fgc.runtime.learning.posterior.density import without_prior
from fgc.runtime.learning.posterior.options import DrawOptions
from fgc.state import M
from fgc.weights import UnknownName

if TYPE_CHECKING:
    from fgc.plots.canvas import Panel
    from fgc.runtime.learning.posterior.nuts import Draws

_MOST_ROWS, _MOST_TRACES = 60, 8


def sample_weights(model: M, examples: Any, options: DrawOptions) -> WeightDraws[M]:
    began, program = time.perf_counter(), model._program
    fixed = fixed_names(program, options.fit.fixed)
    for name, weight in program.weights.items():  # this should not wait for the data
        held = name in fixed and not weight.text_axes
        if weight.lower < weight.upper and not held and all(prior.child.detail != name for prior in program.priors):
            raise without_prior(name, weight)
    if not program.priors:
        raise ModelError("no weight of this model can vary, so there is nothing to draw")
    from fgc.runtime.learning.posterior import nuts

    task = fitting._task(model, examples, options.fit, Team(options.fit.threads))
    found = nuts.sample(task, options, began)
    if not found.report.converged:
        warnings.warn(f"nuts did not converge: {found.report.doubt}", ConvergenceWarning, stacklevel=3)
    known = Parameters(domains=task.space.domains, sizes=task.space.sizes)
    return WeightDraws(replace(model, _parameters=known, training=None), found, found.report)


@dataclass(frozen=True, eq=False, repr=False)
class WeightDraws(Displayed, Mapping[str, Array], Generic[M]):
    """By weight, draws [chains, draws, its axes] from the posterior. It prints their summary."""

    _model: M
    _found: Draws
    report: Report

    def __getitem__(self, name: str) -> Array:
        arrays = self._found.layout.arrays(self._found.values)
        if name not in arrays:
            raise UnknownName(f"the model has no weight `{name}`", hint=nearest(str(name), arrays))
        return arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._found.layout.shapes)

    def __len__(self) -> int:
        return len(self._found.layout.shapes)

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Mapping) and self.keys() == other.keys()
        return same and all(np.array_equal(self[name], other[name]) for name in self)  # type: ignore[index]

    def models(self, count: int) -> list[M]:
        """A model for each of `count` draws, evenly spaced through the chains. Their mean answer is the posterior's."""
        flat, model = self._flat, self._model
        chosen = np.linspace(0, len(flat) - 1, whole(1, len(flat))("count", count)).round().astype(int)
        each = (self._found.layout.arrays(w) for w in flat[chosen])
        return [replace(model, _parameters=replace(model._parameters, values=values)) for values in each]

    def to_arviz(self) -> Any:
        """With the divergences. It is a DataTree or, before ArviZ 1, an InferenceData."""
        return inference_data(self, {name: self._axes(name) for name in self}, {"diverging": self._found.diverging})

    def as_dict(self) -> dict[str, Array]:
        return dict(self)

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        """One row for each draw: its chain, its number there, and a column for each entry."""
        places = product(*map(range, self._found.diverging.shape))
        return ["chain", "draw", *apart_from_indices([self._entries[k] for k in self._shown])], [
            (*at, *w) for at, w in zip(places, self._flat[:, self._shown].tolist(), strict=True)
        ]

    @property
    def _flat(self) -> Array:
        return self._found.values.reshape(-1, self._found.layout.size)

    @property
    def _shown(self) -> list[int]:
        """The entries that pass their guards."""
        return list(np.flatnonzero(self._found.layout.declared).tolist())

    @cached_property
    def _entries(self) -> list[str]:
        return [
            name + f"[{', '.join(map(spelling, labels))}]" * bool(labels)
            for name in self
            for labels in product(*self._axes(name).values())
        ]

    def _axes(self, name: str) -> dict[str, Sequence[Label]]:
        known, found = self._model._parameters, dict[str, Sequence[Label]]()
        for number, axis in enumerate(self._model._program.weights[name].label_axes):
            title = axis.name if axis.name.isidentifier() else "index"
            found[f"{title}_{number}" if title in found else title] = axis.labels_for(known.sizes, known.domains)
        return found

    def _size(self) -> int:
        return self._found.values.size

    def _lines(self) -> list[str]:
        shown, found = self._shown[:_MOST_ROWS], self._found
        flat, entries = self._flat[:, shown], [self._entries[k] for k in shown]
        columns = [flat.mean(axis=0), flat.std(axis=0, ddof=1), *np.quantile(flat, [0.025, 0.975], axis=0)]
        rows = [
            [entry, *(f"{x:.4g}" for x in numbers), *(("", "") if np.isnan(rhat) else (f"{rhat:.3f}", f"{ess:,.0f}"))]
            for entry, *numbers, rhat, ess in zip(entries, *columns, found.rhat[shown], found.ess[shown], strict=True)
        ]
        more = [f"and {len(self._shown) - len(rows):,} more"] * (len(self._shown) > len(rows))
        return [*display.aligned([["weight", "mean", "sd", "2.5%", "97.5%", "R-hat", "ESS"], *rows]), *more]

    def _panels(self) -> list[Panel]:
        """The traces of the entries, or of those with the least effective sample size if there are many."""
        from fgc.plots.canvas import curves

        found, entries = self._found, self._entries
        shown = np.sort(np.argsort(found.ess)[: min(_MOST_TRACES, np.count_nonzero(~np.isnan(found.ess)))])
        draws = range(1, found.values.shape[1] + 1)
        return [curves(entries[k], draws, found.values[:8, :, k].T, "draw", "weight") for k in shown.tolist()]
