"""What queries return."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

from fgc.base.arrays import Array, Integers, Reals
from fgc.base.errors import ModelWarning, caller_level
from fgc.base.extras import optional
from fgc.compiler.schema import Label
from fgc.results import display
from fgc.results.labelled import ByVariable, Displayed
from fgc.runtime.core.report import Report

if TYPE_CHECKING:
    from fgc.plots.canvas import Panel


class Marginals(ByVariable):
    """The last axis runs over the variable's labels."""

    _column = "p"

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        """One row for each label of each entry."""
        rows = [
            (*key, value)
            for target in self
            for key, value in zip(
                product(self._entries(target), self.labels(target)), self[target].ravel().tolist(), strict=True
            )
        ]
        return ["variable", "label", self._column], rows

    def _lines(self) -> list[str]:
        return display.distributions(self, 6 if self._column == "p" else 4)

    def _panels(self) -> list[Panel]:
        from fgc.results import panels

        return list(panels.marginals(self, self._column))


class MaxMarginals(Marginals):
    """The best score of an assignment with each label."""

    _column = "score"


class Samples(ByVariable):
    """The first axis runs over the draws."""

    _leading = 1

    def by_chain(self, draws: Integers) -> Integers:
        """The draws as [chains, draws of each, ...].

        Chains take turns to give a draw, and an unfinished last round is left out.
        """
        chains = min(self.report.chains or 1, len(draws))
        return draws[: len(draws) // chains * chains].reshape(-1, chains, *draws.shape[1:]).swapaxes(0, 1)

    def to_arviz(self) -> Any:
        """The draws as the posterior group of a DataTree or, before ArviZ 1, of an InferenceData.

        Labels that are not numbers become their places in `labels`.
        """
        numbers = {name: draws if draws.dtype.kind in "if" else self.positions(name) for name, draws in self.items()}
        by_chain = {name: self.by_chain(draws) for name, draws in numbers.items()}
        return inference_data(by_chain, {name: self.example.axes(name) for name in self})

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        """One row for each draw, and a column for each entry."""
        columns = [column for draws in self.values() for column in draws.reshape(len(draws), -1).T.tolist()]
        return [entry for target in self for entry in self._entries(target)], list(zip(*columns, strict=True))

    def _lines(self) -> list[str]:
        return display.draws(self)

    def _panels(self) -> list[Panel]:
        from fgc.results import panels

        return list(panels.samples(self, self.by_chain))


@dataclass(frozen=True, eq=False, repr=False)
class Assignment(ByVariable):
    """A label for each variable, with a score.

    For marginal MAP, `score` is the log of the sum of exp(score) over the other variables.
    """

    score: float

    def _lines(self) -> list[str]:
        return display.assignment(self, self.score)

    def _caption(self) -> str:
        return f"score {self.score:.6f}; {self.report}"

    def _panels(self) -> list[Panel]:
        from fgc.results import panels

        return list(panels.assignments([self], [self.score]))


@dataclass(frozen=True, eq=False, repr=False)
class Table(Displayed):
    """Probabilities, with the labels along each axis."""

    table: Reals
    axes: Mapping[str, Sequence[Label]]
    report: Report

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Reals:
        return self.table.astype(dtype or float)

    def __getitem__(self, positions: Any) -> Any:
        return self.table[positions]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        """One row for each cell."""
        cells = zip(product(*self.axes.values()), self.table.ravel().tolist(), strict=True)
        return [*self.axes, "p"], [(*labels, p) for labels, p in cells]

    def _size(self) -> int:
        return self.table.size

    def _lines(self) -> list[str]:
        return display.table(self.axes, self.table)

    def _panels(self) -> list[Panel]:
        from fgc.results import panels

        return [panels.table(self.table, list(self.axes.items()), "joint table", "p")] if self.table.size else []


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(Displayed):
    """A number, with what is known of its error.

    `lower` and `upper` are bounds that always hold. What is not known is None.
    """

    value: float
    lower: float | None
    upper: float | None
    stderr: float | None
    report: Report

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else str(self)

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        known = {name: value for name, value in vars(self).items() if isinstance(value, float)}
        return list(known), [tuple(known.values())]

    def _lines(self) -> list[str]:
        text = f"{self.value:.6f}" + (f" ± {self.stderr:.2g}" if self.stderr else "")
        bounds = {"at least": self.lower, "at most": self.upper}
        known = [f"{word} {bound:.6f}" for word, bound in bounds.items() if bound is not None and math.isfinite(bound)]
        return [text if self.report.exact or not known else f"{text} ({', '.join(known)})"]


class Ranking(list[Assignment]):
    """The best few assignments, best first."""

    def __str__(self) -> str:
        return "\n".join([*display.ranking(len(self), lambda k: self[k]._lines()), f"[{self[0].report}]"])

    def _panels(self) -> list[Panel]:
        from fgc.results import panels

        return list(panels.assignments(self, [found.score for found in self]))


def apart_from_indices(names: Sequence[str]) -> list[str]:
    """The names, with underscores after `chain` and `draw`, which number the draws."""
    taken = set(names)
    return [_unused(name, taken) if name in ("chain", "draw") else name for name in names]


def _unused(name: str, taken: set[str]) -> str:
    """The name with as many underscores as make it new. It is then taken."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def inference_data(
    draws: Mapping[str, Array],
    axes: Mapping[str, Mapping[str, Sequence[Label]]],
    others: Mapping[str, Mapping[str, Array]] | None = None,
) -> Any:
    """ArviZ's data, from arrays [chains, draws, ...] and the labels along their further axes. `others` are groups."""
    titles = dict(zip(draws, apart_from_indices(list(draws)), strict=True))
    for name in (name for name, title in titles.items() if name != title):
        message = f"ArviZ has an axis named `{name}`, so the draws of `{name}` are under `{titles[name]}`"
        warnings.warn(message, ModelWarning, caller_level())
    taken = set(titles.values())
    named = {
        titles[name]: {_unused(f"{name}_{axis}", taken): list(along) for axis, along in axes[name].items()}
        for name in draws
    }
    labels = {
        "coords": {axis: along for found in named.values() for axis, along in found.items()},
        "dims": {name: list(found) for name, found in named.items()},
    }
    arviz, groups = (
        optional("arviz", "arviz"),
        {"posterior": {titles[name]: draws[name] for name in draws}}
        | {name: dict(group) for name, group in (others or {}).items()},
    )
    return (
        arviz.from_dict(**groups, **labels) if arviz.__version__.startswith("0.") else arviz.from_dict(groups, **labels)
    )
