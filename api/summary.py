"""`Model.summary`: the weights with their standard errors, and the figures by which fits are compared."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from fgc.base.arrays import Reals
from fgc.base.errors import (
    ConvergenceWarning,
    DataError,
    LimitError,
    OptionError,
    caller_level,
    listing,
)
from fgc.base.team import Team
from fgc.fitting import task_in_memory
from fgc.intervals import Covariance, Interval, Intervals, Written, columns_of, cut_off, derived, percent, quantity_of
from fgc.profiles import Profile, Profiler
from fgc.results import display, markup
from fgc.results.labelled import Displayed
from fgc.runtime.core import reading
from fgc.runtime.core.options import Options, checked
from fgc.runtime.core.parameters import Parameters, labelled
from fgc.runtime.core.report import Report
from fgc.runtime.learning.losses.nodes import nodes_at
from fgc.runtime.learning.objective import Penalty, Task
from fgc.runtime.learning.options import SUMMARY_READERS, FitOptions
from fgc.runtime.learning.parameter_vector import Binding, Space
from fgc.runtime.learning.record import NO_PENALTY
from fgc.runtime.learning.uncertainty.covariance import Uncertainty, uncertainty
from fgc.runtime.learning.uncertainty.observations import observations
from fgc.runtime.learning.uncertainty.quantities import Quantity, ends
from fgc.state import ModelState
from fgc.weights import View

if TYPE_CHECKING:
    from fgc.plots.canvas import Panel

MOST_WEIGHTS = 2000
_NEAR, _NEAR_BY_DRAWS = 0.1, 0.5  # standard errors from the optimum, beyond which the summary is in doubt
_PLOTTED = 60
_UNDETERMINED, _BOUND, _FIXED, _DERIVED = "not determined", "on a bound", "fixed", "derived"
_HEADER = ["weight", "estimate", "stderr", "lower", "upper", "note"]


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Displayed):
    """Fitted weights with their standard errors and intervals.

    `estimate`, `stderr`, `lower` and `upper` map each weight to an array of its shape.
    """

    _model: ModelState
    _space: Space
    _found: Uncertainty
    _penalty: Penalty
    _profiler: Profiler | None  # of a fit by the exact likelihood
    level: float  # of the intervals
    observations: float  # the N of BIC: the rows of a long table of the examples, unless the option gave it
    report: Report
    left_out: int = 0  # examples, by `drop_incomplete`

    @property
    def log_likelihood(self) -> float:
        """The total over the examples. It is NaN for a fit by pseudo-likelihood where exact inference is too slow."""
        return self._found.log_likelihood

    @property
    def parameters(self) -> int:
        """The number of free weights, those on a bound too, less the directions that the model's form leaves flat."""
        return self._found.parameters

    @property
    def aic(self) -> float:
        return 2 * self.parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return math.log(self.observations) * self.parameters - 2 * self.log_likelihood

    @property
    def estimate(self) -> Mapping[str, Reals]:
        return View(self._model._program, self._model._parameters)

    @cached_property
    def stderr(self) -> Mapping[str, Reals]:
        """NaN for an entry that the examples do not determine, or that lies on a bound."""
        return self._by_weight(self._errors)

    @cached_property
    def lower(self) -> Mapping[str, Reals]:
        return self._by_weight(self._ends[0])

    @cached_property
    def upper(self) -> Mapping[str, Reals]:
        return self._by_weight(self._ends[1])

    @cached_property
    def covariance(self) -> Covariance:
        """The covariance of the free entries, on the scale on which they were declared."""
        places, titles = list(self._titles), list(self._titles.values())
        spread = self._pulled(np.eye(len(self._space))[places]) @ self._found.spread
        values, loose = spread @ spread.T, np.isnan(self._errors[places])
        values[loose], values[:, loose] = np.nan, np.nan
        return Covariance(titles, values, self.report)

    @overload
    def of(self, expression: str) -> Interval: ...
    @overload
    def of(self, expression: str, table: Any) -> Intervals: ...
    def of(self, expression: str, table: Any = None) -> Interval | Intervals:
        """The estimate and interval of an expression of weights, by the delta method.

        The expression is in the model's language, such as `"exp(slope[age])"`. With a table, such as `{"dose": grid}`,
        it may read the columns too, and there is an interval for each row.
        """
        columns = None if table is None else columns_of(table)
        quantity = quantity_of(self._model, self._space, _text(expression), columns)
        found = self._intervals(quantity)
        if columns is None:
            return Interval(*found[:, 0].tolist())
        read = [name for name in columns if name in quantity.table.columns] or list(columns)
        return Intervals(expression, columns, found[0], found[1], found[2], found[3], self.level, self.report, read)

    def profile(self, *expressions: str) -> Profile:
        """The profile likelihood of each expression, and its interval. A weight's name stands for its free entries."""
        if self._profiler is None:
            hint = "`of` gives an interval by the delta method"
            raise OptionError("a profile needs a fit by the likelihood, with exact inference", hint=hint)
        wanted = list[tuple[str, Written, float]]()
        for text in map(_text, expressions or self._space.spans):
            if (free := self._space.places.get(name := text.strip())) is None:
                wanted.append((text, text, self.of(text).stderr))
                continue
            addresses = dict(zip(free.values.tolist(), free.at.tolist(), strict=True))
            own = (place for place in self._titles if place in addresses)
            wanted += [(self._titles[k], (name, addresses[k]), float(self._errors[k])) for k in own]
        if not wanted:
            raise OptionError("there is no free weight to profile")
        return self._profiler.profile(wanted, self._found.x, self.level)

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        """A row for each free entry, then each fixed one, then each entry of a `let` that reads no data."""
        numbers, rows = np.array([self._values, self._errors, *self._ends]).T.tolist(), list[tuple[Any, ...]]()
        for k, title in self._titles.items():
            note = _BOUND if self._found.bounded[k] else _UNDETERMINED * math.isnan(self._errors[k])
            rows.append((title, *numbers[k], note))
        return list(_HEADER), rows + self._fixed_rows + self._derived_rows

    @cached_property
    def _titles(self) -> dict[int, str]:
        """The title of each weight, by place in x. A symmetric pair has one, and an unused diagonal none."""
        program = self._model._program
        entries, unused = self._space.entries(program, np.arange(len(self._space))), np.isnan(self._errors)
        return {
            k: entry.title
            for k, (entry, is_idle) in enumerate(zip(entries, unused & (self._values == 0), strict=True))
            if not (is_idle and program.weights[entry.name].symmetric and entry.labels[-1] == entry.labels[-2])
        }

    @property
    def _fixed_rows(self) -> list[tuple[Any, ...]]:
        space, rows = self._space, list[tuple[Any, ...]]()
        for name, held in space.fixed.items():
            weight = self._model._program.weights[name]
            shown = (held.values != 0) | (not (weight.text_axes or weight.sparse))
            if weight.symmetric:
                shown &= np.less_equal(*np.unravel_index(held.at, held.shape)[-2:])
            at, values = held.at[shown][:MOST_WEIGHTS], held.values[shown].tolist()
            entries = labelled(weight, held.keys, at, space.sizes, space.domains)
            rows += [
                (entry.title, value, *[math.nan] * 3, _FIXED) for entry, value in zip(entries, values, strict=False)
            ]
        return rows

    def as_dict(self) -> dict[str, Any]:
        """The summary as a dict for JSON, in which NaN becomes `None`."""
        header, rows = self.rows()
        weights = [dict(zip(header, row, strict=True)) for row in rows]
        return dict(display.for_json({"weights": weights, "level": self.level, **self._figures, "notes": self._notes}))

    def to_frame(self) -> Any:
        """`rows` as a pandas frame, with the figures and the report in its `attrs`."""
        frame = super().to_frame()
        frame.attrs |= self._figures
        return frame

    @cached_property
    def _binding(self) -> Binding:
        return self._space.bind(self._model._parameters.all_keys(self._model._program))

    @cached_property
    def _errors(self) -> Reals:
        """The standard error of each entry of x, on the scale on which its weight was declared."""
        return np.where(self._found.bounded, np.nan, self._stderr(np.eye(len(self._space))))

    def _stderr(self, slopes: Reals) -> Reals:
        """The standard errors of functions that have those gradients in the weights as they were declared."""
        return self._found.stderr(self._pulled(slopes))

    def _pulled(self, slopes: Reals) -> Reals:
        coordinates, x = self._space.coordinates, self._found.x
        return coordinates.pull(x, coordinates.declared(x), slopes)

    @cached_property
    def _values(self) -> Reals:
        return self._space.coordinates.fitted(self._found.x)

    @cached_property
    def _ends(self) -> tuple[Reals, Reals]:
        """Each is like x."""
        space, weights = self._space, self._model._program.weights
        lower, upper = (space.by_name({n: getattr(w, end) for n, w in weights.items()}) for end in ("lower", "upper"))
        rows, variances = space.coordinates.simplex, space.coordinates.variances
        lower[rows], upper[rows], lower[variances] = 0.0, space.coordinates.totals, 0.0
        return ends(self._values, cut_off(self.level) * self._errors, lower, upper)

    def _by_weight(self, numbers: Reals) -> Mapping[str, Reals]:
        """Numbers that are laid out like x, as an array for each weight. An entry that is not free has NaN."""
        binding, stored = self._binding, np.full(self._binding.size, np.nan)
        stored[binding.at] = numbers[binding.places]
        return View(self._model._program, replace(self._model._parameters, values=binding.arrays(stored)))

    def _intervals(self, quantity: Quantity) -> Reals:
        bounds = self._penalty.lower, self._penalty.upper
        return quantity.intervals(self._found.x, self._stderr, cut_off(self.level), *bounds)

    @cached_property
    def _derived_rows(self) -> list[tuple[Any, ...]]:
        return [
            (title, *numbers, _DERIVED)
            for titles, quantity in derived(self._model, self._space, MOST_WEIGHTS)
            for title, numbers in zip(titles, self._intervals(quantity).T.tolist(), strict=True)
        ]

    @property
    def _figures(self) -> dict[str, Any]:
        found, names = self._found, ("log_likelihood", "parameters", "observations", "aic", "bic")
        more = {
            "log_likelihood_stderr": found.log_likelihood_stderr,
            "log_pseudolikelihood": found.log_pseudolikelihood,
        }
        return {name: getattr(self, name) for name in names} | {name: value for name, value in more.items() if value}

    @property
    def _has_loose_entries(self) -> bool:
        return any(row[-1] == _UNDETERMINED for row in self.rows()[1])

    @property
    def _notes(self) -> list[str]:
        found, training = self._found, self._model.training
        notes = [f"Standard errors are from {found.source}, and intervals hold {percent(self.level)}."]
        notes += ["`of` gives any combination of weights that is determined."] * self._has_loose_entries
        notes += [f"Examples left out as incomplete: {self.left_out:,}."] * bool(self.left_out)
        if training and training.penalty != NO_PENALTY:
            penalty = f"The penalty {training.penalty}" if training.penalty else "Any penalty in the fit"
            notes.append(f"{penalty} shrank the estimates, and the intervals do not allow for that.")
        return notes + [f"In doubt: {self.report.doubt}."] * (not self.report.converged)

    def _caption(self) -> str:
        found, figures = self._found, []
        if math.isfinite(self.log_likelihood):
            error = found.log_likelihood_stderr
            estimate = "" if error == 0 else " (an estimate)" if math.isnan(error) else f" (an estimate, ± {error:.2g})"
            figures.append(f"log likelihood {self.log_likelihood:.{2 if estimate else 6}f}{estimate}")
        if found.log_pseudolikelihood is not None:
            figures.append(f"log pseudo-likelihood {found.log_pseudolikelihood:.6f}")
        figures.append(f"{self.parameters:,} parameter{'s' * (self.parameters != 1)}")
        if math.isfinite(self.log_likelihood):
            figures += [f"AIC {self.aic:.4f}", f"BIC {self.bic:.4f} (N = {self.observations:,.10g})"]
        return "\n".join([", ".join(figures), *self._notes])

    def _lines(self) -> list[str]:
        rows = [[*_HEADER[:-1], ""]]
        for title, *numbers, note in self.rows()[1]:
            cells = map(display.figure, numbers)
            rows.append([title if title.isprintable() else ascii(title), *cells, note])
        first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths), row[-1]]).rstrip() for row in rows]
        return [*lines, *self._caption().splitlines()]

    def _repr_html_(self) -> str:
        return markup.table(*self.rows(), f"{self._caption()} [{self.report}]".replace("\n", ". ", 1))

    def _panels(self) -> list[Panel]:
        from fgc.plots.canvas import intervals

        rows = self.rows()[1]
        shown = {title: (value, lower, upper) for title, value, _, lower, upper, _ in rows[:_PLOTTED]}
        title = f"estimates and {percent(self.level)} intervals"
        title += f", the first {_PLOTTED} of {len(rows):,}" * (len(rows) > _PLOTTED)
        return [intervals(title, shown, "weight")] if rows else []


def _text(expression: Any) -> str:
    if not isinstance(expression, str):
        raise OptionError(f"an expression is a string in the model's language, not {type(expression).__name__}")
    return expression


def summarise(model: ModelState, examples: Any, given: Mapping[str, Any]) -> Summary:
    began, (read, given) = time.perf_counter(), reading.split(given)
    own, training = checked(given, SUMMARY_READERS), model.training
    objective = own.pop("objective", training.loss if training else "likelihood")
    if objective == "ssvm":
        raise OptionError("the structured SVM has no likelihood, and so no standard errors", hint="use `evaluate`")
    if unset := model._parameters.unset(model._program):
        raise DataError(f"these weights were never fitted or set: {listing(unset)}", hint="`fit` comes first")
    _refuse_many(training.weights if training else 0)
    weights = own.pop("example_weights") if "example_weights" in own else weights_of_fit(model)
    rows, level, robust = own.pop("observations", None), own.pop("level", 0.95), own.pop("robust", False)
    options = Options(**own)
    settings = FitOptions(objective, example_weights=weights, seed=options.seed, reading=read)
    settings = replace(settings, fixed=dict.fromkeys(training.fixed if training else ()))
    task = task_in_memory(model, examples, settings, Team(options.threads), grow=False)
    _refuse_many(len(task.space))
    found = uncertainty(task, options, robust=robust)
    report, distance = replace(found.report, seconds=time.perf_counter() - began), found.distance
    nodes, unsettled = nodes_at(task, model._parameters)
    report = replace(report, nodes=nodes, exact=report.exact and not unsettled).doubting(unsettled or report.doubt)
    shrunk = training is not None and training.penalty != NO_PENALTY
    if report.converged and not shrunk and distance > (_NEAR if report.exact else _NEAR_BY_DRAWS):
        report = report.doubting(f"the weights are {distance:.2g} standard errors from the best for these examples")
    if not report.converged:
        warnings.warn(f"the summary is in doubt: {report.doubt}", ConvergenceWarning, caller_level())
    model = replace(model, _parameters=_complete(model, task))
    profiler = Profiler(model, task, options) if objective == "likelihood" and found.report.exact else None
    rows, left_out = rows or observations(task), task.counts.left_out
    return Summary(model, task.space, found, task.penalty, profiler, level, rows, report, left_out)


def _complete(model: ModelState, task: Task) -> Parameters:
    """The model's parameters, completed with the weights that have only their declared values."""
    present, start = model._parameters, task.space.parameters(task.space.start)
    return replace(start, values={**start.values, **present.values}, keys={**start.keys, **present.keys})


def _refuse_many(count: int) -> None:
    if count > MOST_WEIGHTS:
        message = f"a summary takes up to {MOST_WEIGHTS:,} free weights, and this model has {count:,}"
        raise LimitError(message, hint="`ranked` lists the largest, and `nll` gives the likelihood")


def weights_of_fit(model: ModelState) -> Reals | str | None:
    column = model.training.weighted_by if model.training else None
    if column == "" and model._example_weights is None:
        raise OptionError("the fit had `example_weights`, which are not saved with a model", hint="give them again")
    return model._example_weights if column == "" else column
