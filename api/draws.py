"""`Model.sample_weights`, and the draws that it gives."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from fgc import fitting
from fgc.base.arrays import Reals
from fgc.base.errors import ConvergenceWarning, ModelError, ModelWarning, caller_level, nearest
from fgc.base.team import Team
from fgc.compiler.batch import Batch
from fgc.compiler.schema import Label, spelling
from fgc.fixing import fixed_names
from fgc.results import apart_from_indices, display, inference_data
from fgc.results.labelled import Displayed
from fgc.runtime.core.options import Options, whole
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

    batch, weights = fitting.read_weighted(model, examples, options.fit, grow=True)
    task = fitting.task_of_batch(model, batch, weights, options.fit, Team(options.fit.threads))
    found = nuts.sample(task, options, began)
    if not found.report.converged:
        warnings.warn(f"nuts did not converge: {found.report.doubt}", ConvergenceWarning, stacklevel=3)
    known = Parameters(domains=task.space.domains, sizes=task.space.sizes)
    return WeightDraws(replace(model, _parameters=known, training=None), found, batch, weights, found.report)


@dataclass(frozen=True, eq=False, repr=False)
class WeightDraws(Displayed, Mapping[str, Reals], Generic[M]):
    """Draws [chains, draws, its axes] of each weight from the posterior. It prints their summary."""

    _model: M
    _found: Draws
    _batch: Batch
    _example_weights: Reals
    report: Report

    def __getitem__(self, name: str) -> Reals:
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
        total = len(self._flat)
        chosen = np.linspace(0, total - 1, whole(1, total)("count", count)).round().astype(int)
        return [replace(self._model, _parameters=self._parameters(w)) for w in self._flat[chosen]]

    def to_arviz(self, *, pointwise: bool = True, memory: float | str | None = None) -> Any:
        """A DataTree or, before ArviZ 1, an InferenceData, with the sampler's statistics and the observed data.

        If `pointwise`, it has each example's log likelihood and a replicate of it for each draw, as `loo` needs.
        """
        from fgc.runtime.predictive import posterior

        compiled, batch, shape = self._model._compiled, self._batch, self._found.values.shape[:2]
        given = posterior.observed(compiled, batch)
        groups = {"sample_stats": self._found.statistics, "observed_data": given}
        options = Options.of(method="exact", seed=self.report.seed, memory=memory)
        needed = 16.0 * len(self._flat) * (batch.count + sum(map(len, given.values())))
        if pointwise and needed > options.memory:
            message = f"log likelihoods and replicates are left out, as `memory` is below their {needed / 1e9:.3g} GB"
            warnings.warn(message, ModelWarning, caller_level())
        elif pointwise:
            draws, name = list(map(self._parameters, self._flat)), "_and_".join(given)
            each = posterior.log_likelihoods(compiled, draws, batch, options)
            groups["log_likelihood"] = {name: (np.where(self._example_weights, each, 0) * self._example_weights)}
            with suppress(ModelError):  # a def cannot be drawn from, nor can what censoring records
                groups["posterior_predictive"] = posterior.replicates(compiled, draws, batch, options)
            for group in groups.keys() - {"sample_stats", "observed_data"}:
                groups[group] = {name: each.reshape(*shape, -1) for name, each in groups[group].items()}
        return inference_data(self, {name: self._axes(name) for name in self}, groups)

    def _parameters(self, w: Reals) -> Parameters:
        return replace(self._model._parameters, values=self._found.layout.arrays(w))

    def as_dict(self) -> dict[str, Reals]:
        return dict(self)

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        """One row for each draw: its chain, its number there, and a column for each entry."""
        places = product(*map(range, self._found.values.shape[:2]))
        return ["chain", "draw", *apart_from_indices([self._entries[k] for k in self._shown])], [
            (*at, *w) for at, w in zip(places, self._flat[:, self._shown].tolist(), strict=True)
        ]

    @property
    def _flat(self) -> Reals:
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
        checks = [
            ["", "", ""] if np.isnan(rhat) else [f"{rhat:.3f}", f"{bulk:,.0f}", f"{tail:,.0f}"]
            for rhat, bulk, tail in zip(*(each[shown] for each in found.diagnostics), strict=True)
        ]
        rows = [
            [entry, *(f"{x:.4g}" for x in numbers), *checked]
            for entry, checked, *numbers in zip(entries, checks, *columns, strict=True)
        ]
        header = ["weight", "mean", "sd", "2.5%", "97.5%", "R-hat", "bulk ESS", "tail ESS"]
        more = [f"and {len(self._shown) - len(rows):,} more"] * (len(self._shown) > len(rows))
        return [*display.aligned([header, *rows]), *more]

    def _panels(self) -> list[Panel]:
        """The traces of the entries, or of those with the least effective sample size if there are many."""
        from fgc.plots.canvas import curves

        found, entries, ess = self._found, self._entries, self._found.diagnostics.bulk
        shown = np.sort(np.argsort(ess)[: min(_MOST_TRACES, np.count_nonzero(~np.isnan(ess)))])
        draws = range(1, found.values.shape[1] + 1)
        return [curves(entries[k], draws, found.values[:8, :, k].T, "draw", "weight") for k in shown.tolist()]
