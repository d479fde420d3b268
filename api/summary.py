"""`Model.summary`: the weights with their standard errors, and the figures by which fits are compared."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import (
    ConvergenceWarning,
    DataError,
    LimitError,
    ModelError,
    OptionError,
    Span,
    caller_level,
    listing,
)
from fgc.base.team import Team
from fgc.compiler import ir
from fgc.compiler.batch import Batch
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.grounding.values import Values
from fgc.compiler.ir import Node
from fgc.compiler.ir.derivatives import tangent
from fgc.fitting import task_in_memory
from fgc.results import markup
from fgc.results.labelled import Displayed
from fgc.runtime.core import reading
from fgc.runtime.core.options import Options, checked
from fgc.runtime.core.parameters import Entry, Parameters, labelled
from fgc.runtime.core.report import Report
from fgc.runtime.learning.objective import Task
from fgc.runtime.learning.options import SUMMARY_READERS, FitOptions
from fgc.runtime.learning.parameter_vector import Binding, Space
from fgc.runtime.learning.quadrature import nodes_at
from fgc.runtime.learning.record import NO_PENALTY
from fgc.runtime.learning.uncertainty.covariance import Uncertainty, uncertainty
from fgc.runtime.learning.uncertainty.observations import observations
from fgc.state import ModelState
from fgc.weights import View

if TYPE_CHECKING:
    from fgc.plots.canvas import Panel

MOST_WEIGHTS = 2000
_Z = 1.959963984540054  # standard errors on each side of a 95% interval
_NEAR, _NEAR_BY_DRAWS = 0.1, 0.5  # standard errors from the optimum, beyond which the summary is in doubt
_PLOTTED = 60
_UNDETERMINED, _BOUND, _FIXED, _DERIVED = "not determined", "on a bound", "fixed", "derived"
_HEADER = ["weight", "estimate", "stderr", "lower", "upper", "note"]


class Interval(NamedTuple):
    """An estimate, its standard error, and the ends of its 95% interval."""

    value: float
    stderr: float
    lower: float
    upper: float


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Displayed):
    """`estimate`, `stderr`, `lower` and `upper` map each weight to an array of its shape."""

    _model: ModelState
    _space: Space
    _found: Uncertainty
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
    def estimate(self) -> Mapping[str, Array]:
        return View(self._model._program, self._model._parameters)

    @cached_property
    def stderr(self) -> Mapping[str, Array]:
        """NaN for an entry that the examples do not determine, or that lies on a bound."""
        binding, stored = self._binding, np.full(self._binding.size, np.nan)
        stored[binding.at] = self._errors[binding.places]
        return View(self._model._program, replace(self._model._parameters, values=binding.arrays(stored)))

    @property
    def lower(self) -> Mapping[str, Array]:
        return self._ends(-_Z)

    @property
    def upper(self) -> Mapping[str, Array]:
        return self._ends(_Z)

    def of(self, expression: str) -> Interval:
        """Of an expression of weights in the model's language, such as `"exp(slope[age])"`, by the delta method."""
        if not isinstance(expression, str):
            raise OptionError(f"an expression is a string in the model's language, not {type(expression).__name__}")
        factor = self._model._program.quantity(expression)
        if self._reads_examples(factor.body):
            raise ModelError("`of` takes an expression of weights and constants, which reads no example", factor.span)
        return self._interval(factor.body, factor.span)

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        """A row for each free entry, then each fixed one. A symmetric pair has one, and an unused diagonal none."""
        program, found, rows = self._model._program, self._found, list[tuple[Any, ...]]()
        entries, values = self._space.entries(program, np.arange(len(found.x))), self._space.coordinates.fitted(found.x)
        each = zip(entries, values.tolist(), self._errors.tolist(), found.bounded.tolist(), strict=True)
        for entry, value, error, bounded in each:
            weight, note = program.weights[entry.name], _BOUND if bounded else _UNDETERMINED * math.isnan(error)
            if not (weight.symmetric and entry.labels[-1] == entry.labels[-2] and note and not value):
                ends = np.clip([value - _Z * error, value + _Z * error], *self._range(entry.name)).tolist()
                rows.append((entry.title, value, error, *ends, note))
        return list(_HEADER), rows + self._fixed_rows + self._derived_rows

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
        """For JSON, in which NaN becomes `None`."""
        from fgc.results.display import plain

        header, rows = self.rows()
        weights = [dict(zip(header, row, strict=True)) for row in rows]
        return dict(plain({"weights": weights, **self._figures, "notes": self._notes}))

    def to_frame(self) -> Any:
        """`rows` as a pandas frame, with the figures and the report in its `attrs`."""
        frame = super().to_frame()
        frame.attrs |= self._figures
        return frame

    @cached_property
    def _binding(self) -> Binding:
        return self._space.bind(self._model._parameters.all_keys(self._model._program))

    @cached_property
    def _errors(self) -> Array:
        """Like x, on the scale on which each weight was declared."""
        return np.where(self._found.bounded, np.nan, self._stderr(np.eye(len(self._space))))

    def _stderr(self, slopes: Array) -> Array:
        """Of functions that have those gradients in the weights as they were declared."""
        coordinates, x = self._space.coordinates, self._found.x
        return self._found.stderr(coordinates.pull(x, coordinates.declared(x), slopes))

    def _range(self, name: str) -> tuple[float, float]:
        weight = self._model._program.weights[name]
        return (0.0, 1.0) if weight.simplex else (weight.lower, weight.upper)

    def _ends(self, errors: float) -> dict[str, Array]:
        ends = {name: values + errors * self.stderr[name] for name, values in self.estimate.items()}
        return {name: np.asarray(np.clip(end, *self._range(name))) for name, end in ends.items()}

    def _reads_examples(self, body: Node) -> bool:
        sizes = self._model._parameters.sizes
        return any(
            n.op in ("state", "data", "start") or (n.op == "size" and n.detail not in sizes) for n in body.walk()
        )

    @cached_property
    def _derived_rows(self) -> list[tuple[Any, ...]]:
        """For the entries that pass the guard of each `let` that reads no data."""
        known, rows = self._model._parameters, list[tuple[Any, ...]]()
        for let in self._model._program.lets.values():
            if any(map(self._reads_examples, (let.value, *map(ir.count, let.axes)))):
                continue
            evaluator, loops = self._evaluators[0], [ir.loop(i, ir.ZERO, ir.count(i.detail[2])) for i in let.indices]
            evaluator.span, labels = let.span, [axis.labels_for(known.sizes, known.domains) for axis in let.axes]
            frame, body = evaluator.through(evaluator.examples(), [*loops, let.guard]), ir.real(let.value)
            for row in range(min(frame.count, MOST_WEIGHTS)):
                at = [int(frame.full(frame.columns[index])[row]) for index in let.indices]
                entry = ir.with_constant_weights(
                    ir.folded(body, dict(zip(let.indices, map(ir.const, at), strict=True)))
                )
                title = Entry(let.name, tuple(each[k] for each, k in zip(labels, at, strict=True)), row).title
                rows.append((title, *self._interval(entry, let.span), _DERIVED))
        return rows

    def _interval(self, body: Node, span: Span) -> Interval:
        """Of an expression that reads weights as it reads constants."""
        (evaluator, values), count = self._evaluators, len(self._space)
        evaluator.span = values.span = span
        frame = Frame(count, {"example": 0, "candidate": np.arange(count)})
        value = float(np.ravel(evaluator.value(body, evaluator.examples()))[0])
        stderr = float(self._stderr(frame.full(values.value(tangent(ir.rewrite(body, _as_weight)), frame)) * 1.0))
        return Interval(value, stderr, value - _Z * stderr, value + _Z * stderr)

    @cached_property
    def _evaluators(self) -> tuple[Evaluator, Values]:
        """(one at the estimate, one whose candidates are the directions of the free weights)."""
        known = self._model._parameters
        keys = known.all_keys(self._model._program)
        batch = Batch(1, {name: np.array([size]) for name, size in known.sizes.items()}, {}, domains=known.domains)

        w = self._space.coordinates.fitted(self._found.x)
        weights = {name: each.reshape(1, -1) for name, each in self._binding.weights(w).items()}
        directions = {
            name: each.reshape(len(w), weights[name].size)
            for name, each in self._binding.stacked(np.eye(len(w))).items()
        }
        return Evaluator(Inputs(batch, keys, weights)), Values(Inputs(batch, keys), weights, directions)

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
        notes = [f"Standard errors are from {found.source}, and intervals hold 95%."]
        notes += ["In Python, `of` gives any combination of weights that is determined."] * self._has_loose_entries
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
            cells = ["" if math.isnan(number) else f"{number:#.6g}" for number in numbers]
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
        title = "estimates and 95% intervals" + f", the first {_PLOTTED} of {len(rows):,}" * (len(rows) > _PLOTTED)
        return [intervals(title, shown, "weight")] if rows else []


def _as_weight(node: Node) -> Node | None:
    """The inverse of `ir.with_constant_weights`, for one node."""
    if node.op != "load" or node.args[0].op != "weights":
        return None
    return Node("weight", ir.REAL, (ir.rewrite(node.args[1], _as_weight),), node.args[0].detail)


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
    rows = own.pop("observations", None)
    options = Options(**own)
    settings = FitOptions(objective, example_weights=weights, seed=options.seed, reading=read)
    settings = replace(settings, fixed=dict.fromkeys(training.fixed if training else ()))
    task = task_in_memory(model, examples, settings, Team(options.threads), grow=False)
    _refuse_many(len(task.space))
    found = uncertainty(task, options)
    report, distance = replace(found.report, seconds=time.perf_counter() - began), found.distance
    nodes, unsettled = nodes_at(task, model._parameters)
    report = replace(report, nodes=nodes, exact=report.exact and not unsettled).doubting(unsettled or report.doubt)
    shrunk = training is not None and training.penalty != NO_PENALTY
    if report.converged and not shrunk and distance > (_NEAR if report.exact else _NEAR_BY_DRAWS):
        report = report.doubting(f"the weights are {distance:.2g} standard errors from the best for these examples")
    if not report.converged:
        warnings.warn(f"the summary is in doubt: {report.doubt}", ConvergenceWarning, caller_level())
    model = replace(model, _parameters=_complete(model, task))
    return Summary(model, task.space, found, rows or observations(task), report, task.counts.left_out)


def _complete(model: ModelState, task: Task) -> Parameters:
    """With the weights that have only their declared values."""
    present, start = model._parameters, task.space.parameters(task.space.start)
    return replace(start, values={**start.values, **present.values}, keys={**start.keys, **present.keys})


def _refuse_many(count: int) -> None:
    if count > MOST_WEIGHTS:
        message = f"a summary takes up to {MOST_WEIGHTS:,} free weights, and this model has {count:,}"
        raise LimitError(message, hint="`ranked` lists the largest, and `nll` gives the likelihood")


def weights_of_fit(model: ModelState) -> Array | str | None:
    column = model.training.weighted_by if model.training else None
    if column == "" and model._example_weights is None:
        raise OptionError("the fit had `example_weights`, which are not saved with a model", hint="give them again")
    return model._example_weights if column == "" else column
