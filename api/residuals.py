"""`Model.residuals`: quantile residuals, with the tests and pictures by which a model is checked."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fgc.base.arrays import Array, Integers, Reals, owners
from fgc.base.errors import DataError
from fgc.compiler.schema import Axis
from fgc.prediction import chosen_variable, read_examples
from fgc.results import display, markup
from fgc.results.beside import Beside, shaped
from fgc.runtime import data
from fgc.runtime.core import reading
from fgc.runtime.core.options import Options, checked
from fgc.runtime.core.report import Report
from fgc.runtime.predictive.options import CHECK_READERS
from fgc.runtime.predictive.residuals import normal_scores, sequence_axis, sides
from fgc.state import ModelState

if TYPE_CHECKING:
    from fgc.plots.canvas import Panel

_LAGS, _TESTED_LAGS = 30, 10
_STREAM = 2  # of random numbers: not that of a simulation with the same seed
_FEWEST_PAIRS = 8  # of a lag


@dataclass(frozen=True, eq=False, repr=False)
class Residuals(Beside, np.lib.mixins.NDArrayOperatorsMixin):
    """Independent and standard normal if the model is right. It acts as its array, `values`, which is NaN at a gap."""

    variable: str
    _flat: Reals
    _axis: Axis | None  # along which they were taken

    _suffix = "_residual"
    __hash__ = object.__hash__

    def _cells(self) -> Mapping[str, Array]:
        return {self.variable: self._flat}

    @cached_property
    def values(self) -> Reals:
        return shaped(self._values[self.variable])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Reals:
        return self.values.astype(dtype or float)

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, **more: Any) -> Any:
        return getattr(function, method)(*(x.values if isinstance(x, Residuals) else x for x in inputs), **more)

    def __getitem__(self, positions: Any) -> Any:
        return self.values[positions]

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def _known(self) -> Reals:
        return self._flat[~np.isnan(self._flat)]

    @property
    def autocorrelation(self) -> Reals:
        """The residuals' autocorrelation at the lags from 1, within each sequence.

        Examples that have one entry each are taken in their order.
        """
        return self._lagged[0]

    @cached_property
    def _lagged(self) -> tuple[Reals, Integers]:
        """(the autocorrelations, the count of pairs of each)."""
        axes, batch = self._schema.fields[self.variable].axes, self._batch
        cells = np.arange(len(self._flat))
        sequence: Integers = np.zeros_like(cells)
        if self._axis is not None:
            start, at = batch.columns[self.variable].start, axes.index(self._axis)
            example = owners(start)
            inner, whole = (batch.cells(axes[k:]).astype(np.int64)[example] for k in (at + 1, at))
            within = cells - start[example]
            sequence = cells - within % whole // inner * inner  # its first cell
        order = np.argsort(sequence, kind="stable")
        z, sequence, found = self._flat[order] - self._known.mean(), sequence[order], []
        for lag in range(1, min(_LAGS, len(self._known) // 4) + 1):
            products = (z[lag:] * z[:-lag])[sequence[lag:] == sequence[:-lag]]
            if (pairs := np.count_nonzero(~np.isnan(products))) < _FEWEST_PAIRS:
                break
            found.append((np.nansum(products) / pairs / self._known.var(), pairs))
        table = np.reshape(found, (-1, 2))
        return table[:, 0], table[:, 1].astype(np.int64)

    @cached_property
    def statistics(self) -> dict[str, float]:
        """Their moments, and the p-values of the tests of Jarque and Bera, and of Box and Pierce over ten lags."""
        from scipy.special import chdtrc

        z, (correlations, pairs) = self._known, (each[:_TESTED_LAGS] for each in self._lagged)
        with np.errstate(all="ignore"):
            standard = (z - z.mean()) / z.std()
            skewness, kurtosis = float(np.mean(standard**3)), float(np.mean(standard**4)) - 3
        return {
            "count": len(z),
            "mean": float(z.mean()),
            "sd": float(z.std()),
            "skewness": skewness,
            "excess_kurtosis": kurtosis,
            "autocorrelation": float(correlations[0]) if len(pairs) else math.nan,
            "p_normal": float(chdtrc(2, len(z) * (skewness**2 / 6 + kurtosis**2 / 24))),
            "p_independent": float(chdtrc(len(pairs), pairs @ correlations**2)) if len(pairs) else math.nan,
        }

    def as_dict(self) -> dict[str, Any]:
        """The residuals for JSON, in which NaN becomes `None`."""
        return dict(display.for_json({"variable": self.variable, **self.statistics, "values": self.values}))

    def _lines(self) -> list[str]:
        found = self.statistics
        rows = [
            ("mean", found["mean"], "0"),
            ("sd", found["sd"], "1"),
            ("skewness", found["skewness"], "0"),
            ("excess kurtosis", found["excess_kurtosis"], "0"),
            ("autocorrelation at lag 1", found["autocorrelation"], "0"),
            ("p of normality (Jarque-Bera)", found["p_normal"], ""),
            ("p of independence (Box-Pierce)", found["p_independent"], ""),
        ]
        cells = [[name, f"{x: .3f}" if ideal else f"{x: .2g}", ideal] for name, x, ideal in rows if not math.isnan(x)]
        return display.aligned([[f"{found['count']:,} residuals of {self.variable}", " found", "ideal"], *cells])

    def _repr_html_(self) -> str:
        return markup.preformatted(repr(self))

    def _panels(self) -> list[Panel]:
        from fgc.plots import statistics

        title = f"autocorrelation {'across the examples' if self._axis is None else f'along {self._axis.name}'}"
        lagged = [statistics.autocorrelation(title, *self._lagged)] if len(self.autocorrelation) else []
        return [statistics.quantiles(f"quantile residuals of {self.variable}", self._known), *lagged]


def residuals(model: ModelState, examples: Any, target: str | None, given: Mapping[str, Any]) -> Residuals:
    began, (read, own), schema = time.perf_counter(), reading.split(given), model._program.schema
    options, sources = Options.of(**checked(own, CHECK_READERS)), data.rereadable(examples)
    batch = read_examples(model, sources, read)
    name = chosen_variable(model._program, batch, target, model._program.random_variables)
    found = sides(model._compiled, model._parameters, batch, name, options)
    if np.isnan(found).all():
        raise DataError(f"no entry of `{name}` has both a value and a distribution, so it has no residuals")
    scores, axis = (
        normal_scores(found, np.random.default_rng([options.seed, _STREAM])),
        sequence_axis(model._compiled, schema.fields[name]),
    )
    seed = options.seed if (found[:, 1] > 0).any() else None
    report = Report("exact", True, seconds=time.perf_counter() - began, seed=seed)
    return Residuals(schema, sources, read, batch, report, name, scores, axis)
