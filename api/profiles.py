"""`Summary.profile`: profile likelihoods, and the intervals that they give."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fgc.base.arrays import Reals
from fgc.base.errors import ConvergenceWarning, caller_level, listing
from fgc.base.processes import spread
from fgc.base.team import Team
from fgc.compiler.batch import Batch
from fgc.intervals import Written, cut_off, percent, quantity_of
from fgc.results import display
from fgc.results.labelled import Displayed
from fgc.runtime.core.options import Options
from fgc.runtime.core.report import Report
from fgc.runtime.learning import inference
from fgc.runtime.learning.losses.likelihood import Likelihood
from fgc.runtime.learning.objective import Parts, Task, Total
from fgc.runtime.learning.shard import Part
from fgc.runtime.learning.uncertainty.profile import Side, Walk, least, point_at, unpenalised
from fgc.runtime.learning.uncertainty.quantities import Quantity
from fgc.state import ModelState

if TYPE_CHECKING:
    from fgc.plots.canvas import Panel

_HEADER = ["quantity", "estimate", "lower", "upper", "failed"]
_BETTER = 1e-2  # by which a point's log likelihood may exceed the estimate's


class Curve(NamedTuple):
    """The profile of one expression. An end that it never falls to is a bound, or infinite; NaN if fits failed."""

    value: float
    lower: float
    upper: float
    failed: int  # fits
    values: Reals  # in order
    log_likelihoods: Reals


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Displayed):
    """Profile likelihoods and their intervals.

    `curves` is by expression. `value`, `lower` and `upper` are numbers if there is one, and otherwise arrays.
    """

    curves: Mapping[str, Curve]
    level: float
    log_likelihood: float  # at the maximum
    report: Report

    @property
    def value(self) -> Any:
        return self._each("value")

    @property
    def lower(self) -> Any:
        return self._each("lower")

    @property
    def upper(self) -> Any:
        return self._each("upper")

    @property
    def failed(self) -> int:
        return sum(curve.failed for curve in self.curves.values())

    @property
    def cut(self) -> float:
        """The log likelihood at the ends of an interval."""
        return self.log_likelihood - cut_off(self.level) ** 2 / 2

    def _each(self, name: str) -> Any:
        found = [getattr(curve, name) for curve in self.curves.values()]
        return found[0] if len(found) == 1 else np.array(found)

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        return list(_HEADER), [(title, *curve[:4]) for title, curve in self.curves.items()]

    def as_dict(self) -> dict[str, Any]:
        """The profile for JSON, in which a number that is not finite becomes `None`."""
        curves = [{"quantity": title, **curve._asdict()} for title, curve in self.curves.items()]
        return dict(display.for_json({"profiles": curves, "level": self.level, "log_likelihood": self.log_likelihood}))

    def _lines(self) -> list[str]:
        rows = [
            [display.cell(title), *map(display.figure, ends), str(failed)] for title, *ends, failed in self.rows()[1]
        ]
        return [*display.in_columns([_HEADER, *rows]), *self._notes]

    @property
    def _notes(self) -> list[str]:
        notes = [f"Intervals are from the profile likelihood, and hold {percent(self.level)}."]
        return notes + [f"In doubt: {self.report.doubt}."] * (not self.report.converged)

    def _caption(self) -> str:
        return f"{' '.join(self._notes)} [{self.report}]"

    def _panels(self) -> list[Panel]:
        from fgc.plots.statistics import profile

        title = f"profile likelihood and {percent(self.level)} interval"
        return [
            profile(title, name, np.array([c.values, c.log_likelihoods]), self.cut, (c.lower, c.upper))
            for name, c in self.curves.items()
        ]


class _Job(NamedTuple):
    written: Written
    top: Reals  # x
    way: int
    stderr: float
    cut: float


class Profiler:
    """The likelihood of a summary's examples. It pickles without what it has compiled or grounded."""

    def __init__(self, model: ModelState, task: Task, options: Options) -> None:
        assert isinstance(task.corpus, Parts)
        self._model, self._options = model, options
        self._parts: list[tuple[Batch, Reals]] = [(part.batch, part.weights) for part in task.corpus.parts]
        self._rest = task.counts, task.space, unpenalised(task).penalty, replace(task.options, reading={})
        self._team = Team(options.threads)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_task", "_loss", "_team")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _team=Team(1))  # other processes have the other cores

    @cached_property
    def _task(self) -> Task:
        compiled = self._model._compiled
        parts = Parts([Part(compiled, *each) for each in self._parts], self._team)
        return Task(compiled, parts, *self._rest, self._team)

    @cached_property
    def _loss(self) -> Total:
        exact = inference.for_likelihood(self._options)
        return self._task.corpus.total(self._task.space, partial(Likelihood, inference=exact))

    def _quantity(self, written: Written) -> Quantity:
        return quantity_of(self._model, self._task.space, written)

    def __call__(self, job: _Job) -> Side:
        task, quantity = self._task, self._quantity(job.written)
        bound = float(quantity.bounds(job.top, task.penalty.lower, task.penalty.upper)[job.way > 0][0])
        top = point_at(self._loss, quantity, job.top)
        return Walk(task, self._loss, quantity, top, job.way, bound, job.cut).side(job.stderr)

    def profile(self, wanted: Sequence[tuple[str, Written, float]], x: Reals, level: float) -> Profile:
        """The profile intervals of quantities, about the maximum that is nearest to x.

        Each is wanted as (a title, an expression, its standard error).
        """
        began, doubts = time.perf_counter(), list[str]()
        if (top := least(self._task, [self._loss], [x])) is None:
            top, doubts = x, ["the likelihood has no maximum near these weights"]
        jobs = [_Job(written, top, way, stderr, cut_off(level)) for _, written, stderr in wanted for way in (-1, 1)]
        sides, curves = spread(self, jobs, self._options.threads, "profile"), dict[str, Curve]()
        best = -self._loss(self._task.space.coordinates.declared(top))[0]
        for (title, written, _), down, up in zip(wanted, sides[::2], sides[1::2], strict=True):
            value = point_at(self._loss, self._quantity(written), top).value
            values, losses = np.array([*down.points[::-1], (value, -best), *up.points]).T
            curves[title] = Curve(value, down.end, up.end, int(down.failed + up.failed), values, -losses)
        if better := [title for title, curve in curves.items() if curve.log_likelihoods.max() > best + _BETTER]:
            doubts.append(f"along {listing(f'`{title}`' for title in better)} lies a better fit; raise `restarts`")
        if lost := [title for title, curve in curves.items() if math.isnan(curve.lower) or math.isnan(curve.upper)]:
            doubts.append(f"fits failed before an end of {listing(f'`{title}`' for title in lost)}")
        report = Report("exact", True, seconds=time.perf_counter() - began).doubting("; ".join(doubts) or None)
        if doubts:
            warnings.warn(f"the profile is in doubt: {report.doubt}", ConvergenceWarning, caller_level())
        return Profile(curves, level, best, report)
