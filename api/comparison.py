"""`fgc.compare`: the criteria of several models on the same examples, and bootstrap tests of each against the last."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import numpy as np

from fgc import fitting
from fgc.base.arrays import Reals
from fgc.base.errors import ConvergenceWarning, DataError, Error, ModelError, OptionError, caller_level, listing
from fgc.base.processes import spread
from fgc.compiler.batch import Batch
from fgc.compiler.schema import spelling
from fgc.prediction import read_examples
from fgc.results import display
from fgc.results.labelled import Displayed
from fgc.runtime import data
from fgc.runtime.core import reading
from fgc.runtime.core.options import Options, checked
from fgc.runtime.core.report import Report
from fgc.runtime.learning import example_weights
from fgc.runtime.learning.fitting.doubts import AT_THE_LIMIT
from fgc.runtime.learning.options import SUMMARY_READERS, FitOptions
from fgc.runtime.learning.uncertainty.observations import scored_entries
from fgc.runtime.predictive.options import COMPARE_READERS
from fgc.runtime.predictive.simulation import Simulator, unrecorded
from fgc.state import M, ModelState
from fgc.summary import Summary, summarise, weights_of_fit

if TYPE_CHECKING:
    from fgc.plots.canvas import Panel

_HEADER = ["model", "log_likelihood", "parameters", "aic", "bic"]
_TESTS = ["statistic", "p", "failed"]
_ROUNDING = 1e-3  # of a statistic
_FAILURES = 0.1  # the share of a test's replicates beyond which it is in doubt


class Test(NamedTuple):
    """A parametric bootstrap of twice the log likelihood ratio of one model to the one before it."""

    statistic: float
    replicates: Reals  # NaN where a fit failed

    @property
    def failed(self) -> int:
        return int(np.isnan(self.replicates).sum())

    @property
    def p(self) -> float:
        """The observed statistic counts as one of the replicates, so that p is never 0."""
        count = len(self.replicates) - self.failed
        return (1 + int((self.replicates >= self.statistic - _ROUNDING).sum())) / (1 + count) if count else math.nan


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Displayed, Generic[M]):
    """Fitted models, compared. `models`, `summaries` and `tests` are by name. The first model has no test."""

    models: Mapping[Any, M]  # fitted
    summaries: Mapping[Any, Summary]
    tests: Mapping[Any, Test]
    report: Report
    _across: str  # what the names are: "model", or the constant that they are values of

    @property
    def best(self) -> Any:
        """The name of the model with the lowest BIC."""
        return self._least("bic")

    def _least(self, criterion: str) -> Any:
        return min(self.summaries, key=lambda name: np.nan_to_num(getattr(self.summaries[name], criterion), nan=np.inf))

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        rows = []
        for name, summary in self.summaries.items():
            tested = (getattr(self.tests[name], each) if name in self.tests else None for each in _TESTS)
            rows.append((name, *(getattr(summary, each) for each in _HEADER[1:]), *(tested if self.tests else ())))
        return [self._across, *_HEADER[1:], *_TESTS * bool(self.tests)], rows

    def as_dict(self) -> dict[str, Any]:
        """The comparison for JSON, in which NaN becomes `None`."""
        header, rows = self.rows()
        return dict(
            display.for_json({"models": [dict(zip(header, row, strict=True)) for row in rows], "best": self.best})
        )

    def _lines(self) -> list[str]:
        titles = [
            self._across,
            "log likelihood",
            "parameters",
            "AIC",
            "BIC",
            *["2 log LR", "p", "failed"] * bool(self.tests),
        ]
        forms = "{:.4f}", "{:,}", "{:.2f}", "{:.2f}", "{:.2f}", "{:.3g}", "{:,}"
        rows = [
            [
                display.cell(name),
                *("" if x is None or x != x else form.format(x) for form, x in zip(forms, row, strict=False)),
            ]
            for name, *row in self.rows()[1]
        ]
        return [*display.in_columns([titles, *rows]), *self._notes]

    @property
    def _notes(self) -> list[str]:
        aic, bic = (
            f"{self._across}{' =' * (self._across != 'model')} {display.cell(self._least(each))}"
            for each in ("aic", "bic")
        )
        notes = [f"BIC prefers {bic} (N = {self.summaries[self.best].observations:,.10g}), and AIC {aic}."]
        for test in list(self.tests.values())[:1]:
            notes.append(f"Each p is from {len(test.replicates):,} data sets that the model before it simulated.")
        return notes + [f"In doubt: {self.report.doubt}."] * (not self.report.converged)

    def _caption(self) -> str:
        return f"{' '.join(self._notes)} [{self.report}]"

    def _panels(self) -> list[Panel]:
        from fgc.plots.statistics import criteria

        values = {c.upper(): np.array([getattr(each, c) for each in self.summaries.values()]) for c in ("aic", "bic")}
        return [criteria("information criteria", list(map(spelling, self.summaries)), values, self._across)]


def compare(models: Mapping[Any, M] | Sequence[M], examples: Any, /, **options: Any) -> Comparison[M]:
    """The log likelihood, parameters, AIC and BIC of each model. One that has not been fitted is fitted first.

    With `bootstrap=200`, each also gets the p-value of its likelihood ratio to the one before. The other options are
    those of `fit`.
    """
    began, named = time.perf_counter(), _named(models)
    read, own = reading.split(options)
    own, sources = checked(own, COMPARE_READERS), data.rereadable(examples)
    count, rows = own.pop("bootstrap", 0), own.pop("observations", None)
    settings = FitOptions(**own, reading=read)
    own = {name: value for name, value in own.items() if name in SUMMARY_READERS and name != "method"}
    fitted, summaries, doubts = dict[Any, M](), dict[Any, Summary](), list[str]()
    for name, model in named.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # they are gathered under the models' names
            fitted[name] = model if model._parameters.values else fitting.fit(model, sources, settings)
            summaries[name] = summarise(
                fitted[name], sources, {**own, **read, "observations": rows, "seed": settings.seed}
            )
        if doubt := ((training := fitted[name].training) and training.doubt) or summaries[name].report.doubt:
            doubts.append(f"for {display.cell(name)}, {doubt}")
        if training and training.interrupted and fitted[name] is not model:
            raise KeyboardInterrupt
    batches = {name: _weighted(model, sources, settings) for name, model in fitted.items()}
    _require_alike(fitted, {name: batch for name, (batch, _) in batches.items()})
    tests, exact = dict[Any, Test](), all(summary.report.exact for summary in summaries.values())
    if count and not (exact and all(math.isfinite(each.log_likelihood) for each in summaries.values())):
        raise OptionError("a bootstrap needs the exact likelihood of every model", hint="leave out `bootstrap`")
    for number, (null, other) in enumerate(pairwise(fitted) if count else ()):
        each = [_expanded(*batches[name]) for name in (null, other)]
        replicate = _Replicate((fitted[null], fitted[other]), each, replace(settings, example_weights=None, reading={}))
        seeds = np.random.SeedSequence([settings.seed, number]).generate_state(count).tolist()
        statistic = 2 * (summaries[other].log_likelihood - summaries[null].log_likelihood)
        tests[other] = test = Test(statistic, np.array(spread(replicate, seeds, settings.threads, "bootstrap")))
        if test.failed > _FAILURES * count:
            doubts.append(f"{test.failed:,} of the {count:,} replicates for {display.cell(other)} failed")
    method = "exact" if exact else next(each.report.method for each in summaries.values() if not each.report.exact)
    seed = settings.seed if count or not exact or any(fitted[name] is not named[name] for name in named) else None
    report = Report(method, exact, seconds=time.perf_counter() - began, seed=seed).doubting("; ".join(doubts) or None)
    if doubts:
        warnings.warn(f"the comparison is in doubt: {report.doubt}", ConvergenceWarning, caller_level())
    given = {name: {**model._parameters.sizes, **model._consts} for name, model in named.items()}
    varied = (c for c in next(iter(given.values())) if all(repr(own.get(c)) == repr(n) for n, own in given.items()))
    return Comparison(fitted, summaries, tests, report, next(varied, "model"))


def _named(models: Mapping[Any, M] | Sequence[M]) -> dict[Any, M]:
    named = dict(enumerate(models, 1)) if isinstance(models, list | tuple) else models
    if not (isinstance(named, Mapping) and named and all(isinstance(each, ModelState) for each in named.values())):
        raise OptionError("`compare` takes models by name", hint='as in `fgc.compare({"two": a, "three": b}, rows)`')
    return dict(named)


def _weighted(model: ModelState, sources: Any, settings: FitOptions) -> tuple[Batch, Reals]:
    given = weights_of_fit(model) if settings.example_weights is None else settings.example_weights
    schema = model._program.schema
    batch = read_examples(model, sources, settings.reading, example_weights.schema(schema, given))
    return example_weights.split(schema, batch, given)


def _require_alike(models: Mapping[Any, ModelState], batches: Mapping[Any, Batch]) -> None:
    """Likelihoods of different values cannot be compared. Their names and shapes may differ."""
    seen = {name: scored_entries(model._program, model._parameters, batches[name]) for name, model in models.items()}
    for first, second in pairwise(seen):
        if sum(seen[first].values()) != sum(seen[second].values()):
            a, b = (listing(f"{n:,} of `{v}`" for v, n in seen[each].items()) for each in (first, second))
            message = f"the likelihood of {display.cell(first)} is of {a}, but that of {display.cell(second)} is of {b}"
            raise DataError(message, hint="only models of the same values can be compared")


def _expanded(batch: Batch, weights: Reals) -> Batch:
    """The batch with each example as many times as its weight, since each of them is drawn apart."""
    if (weights != weights.round()).any() or weights.sum() > 2**31:
        raise OptionError("a bootstrap needs `example_weights` that are counts")
    return batch.take(np.arange(batch.count).repeat(weights.astype(np.int64)))


class _Replicate:
    """Maps a seed to the statistic of a data set that the first of two models simulates; NaN if a fit fails."""

    def __init__(self, models: tuple[ModelState, ModelState], batches: list[Batch], settings: FitOptions) -> None:
        self._models, self._batches, self._settings = models, batches, replace(settings, threads=1)
        if doubt := unrecorded(models[0]._program):
            raise ModelError(f"this model has no bootstrap, since {doubt}")
        self._names = [name for name in models[0]._program.random_variables if name in batches[0].columns]
        for name in self._names:
            fields = [model._program.schema.fields.get(name) for model in models]
            if (
                not (fields[0] and fields[1] and name in batches[1].columns)
                or fields[0].type != fields[1].type
                or len(batches[0].columns[name].values) != len(batches[1].columns[name].values)
            ):
                raise DataError(f"a bootstrap needs `{name}` to be declared alike in both models")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_simulator"}

    @cached_property
    def _simulator(self) -> Simulator:
        return Simulator(self._models[0]._compiled, self._models[0]._parameters, self._batches[0], Options(threads=1))

    def __call__(self, seed: int) -> float:
        drawn = self._simulator.with_gaps(self._simulator.complete(self._models[0]._parameters, seed)[0]).columns
        batches = [
            replace(b, columns={**b.columns, **{n: replace(drawn[n], start=b.columns[n].start) for n in self._names}})
            for b in self._batches
        ]
        null, other = (self._best(*each, seed) for each in zip(self._models, batches, strict=True))
        return 2 * (other - null)

    def _best(self, model: ModelState, batch: Batch, seed: int) -> float:
        """The highest log likelihood; NaN if the fit fails. Weights that run away still reach its limit.

        The first start is the present weights. A narrower search than the model had would make p too small.
        """
        fixed, starts = (model.training.fixed, model.training.restarts) if model.training else ((), 1)
        settings = replace(self._settings, seed=seed, fixed=dict.fromkeys(fixed))
        settings = replace(settings, restarts=settings.restarts or starts)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                fitted = fitting.fit(model, batch, settings)
            except Error:
                return math.nan
        assert fitted.training
        if fitted.training.interrupted:
            raise KeyboardInterrupt
        if not (fitted.training.converged or str(fitted.training.doubt).endswith(AT_THE_LIMIT)):
            return math.nan
        return -float(fitted._predictor.losses(batch, None, Options(method="exact", threads=1)).sum())
