"""The calls of emitted kernels that fill, pull or tally one ground, and the arrays that they take."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Reals
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.emit.module import Emitted
from fgc.compiler.grounding.inputs import read_only

Weights = Mapping[str, Reals]  # each C-contiguous and in its stored shape
_SECOND = ("push", "curve")


class Call(NamedTuple):
    """A kernel on the rows of one term from `first` to before `last`."""

    term: int
    first: int
    last: int
    emitted: Emitted
    function: Callable[..., tuple[int, int]]


class Calls:
    """`cuts` are where each term's rows are divided among the tiles of theta."""

    def __init__(self, compiled: Compiled, cuts: Sequence[Sequence[int]]) -> None:
        self._compiled, self._cuts = compiled, cuts

    @cached_property
    def fill(self) -> list[list[Call]]:
        """The calls that fill theta, for each tile."""
        return self._by_tile(range(len(self._cuts)))

    @cached_property
    def fill_linear(self) -> list[list[Call]]:
        return self._by_tile([term for term, recipe in enumerate(self._compiled.recipes) if not recipe.weights])

    @cached_property
    def pull_linear(self) -> list[list[Call]]:
        """The calls that pull each weight's linear terms, those with the most rows first."""
        groups: dict[str, list[Call]] = {}
        for term, recipe in enumerate(self._compiled.recipes):
            if recipe.term.weight:
                groups.setdefault(recipe.term.weight.detail, []).extend(self.of(term, "pull"))
        return sorted(groups.values(), key=lambda calls: sum(call.first - call.last for call in calls))

    @cached_property
    def nonlinear(self) -> dict[str, list[Call]]:
        """The calls of the terms that are not linear, for "pull" and for "tally"."""
        terms = [term for term, recipe in enumerate(self._compiled.recipes) if recipe.weights]
        return {kind: [call for term in terms for call in self.of(term, kind)] for kind in ("pull", "tally")}

    @cached_property
    def second(self) -> dict[str, list[Call]]:
        """The calls for "push" and "curve", and the "fill" of terms that are a coefficient times a weight."""
        recipes = list(enumerate(self._compiled.recipes))
        linear = [call for term, recipe in recipes if recipe.term.weight for call in self.of(term, "fill")]
        found = {kind: [call for term, _ in recipes for call in self.of(term, kind)] for kind in _SECOND}
        return {"fill": linear, **found}

    def of(self, term: int, kind: str) -> list[Call]:
        """One for each tile, if the term has such a kernel."""
        compiled = self._compiled
        module, kernels = compiled.second_derivatives if kind in _SECOND else (compiled.module, compiled.kernels)
        if (emitted := kernels[term].get(kind)) is None:
            return []
        function = getattr(module, emitted.name)
        return [Call(term, first, last, emitted, function) for first, last in pairwise(self._cuts[term])]

    def _by_tile(self, terms: Sequence[int]) -> list[list[Call]]:
        return list(map(list, zip(*(self.of(term, "fill") for term in terms), strict=True)))


class _Lazy(dict[str, Reals]):
    def __init__(self, weights: Weights, convert: Callable[[Reals], Reals]) -> None:
        self._weights, self._convert = weights, convert

    def __missing__(self, name: str) -> Reals:
        self[name] = found = self._convert(self._weights[name])
        return found


class Prepared(dict[str, Reals]):
    """Weights that keep the forms in which kernels take them. After they change in place, call `forget`."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self._logs = _Lazy(weights, _log)
        self.forms: dict[str, Weights] = {"w": _Lazy(weights, _flat), "log_w": self._logs}

    def forget(self) -> None:
        """The forms that are not views."""
        self._logs.clear()


def prepared(weights: Weights) -> Prepared:
    return weights if isinstance(weights, Prepared) else Prepared(weights)


def unstacked(stacked: Weights) -> list[Weights]:
    """Views of each of several sets of arrays, which lie along a first axis."""
    count = len(next(iter(stacked.values()), ()))
    return [{name: each[number, ...] for name, each in stacked.items()} for number in range(count)]


def writable(sums: Weights) -> Weights:
    """Flat views, for kernels to add to."""
    return {name: array.reshape(-1) for name, array in sums.items()}


def _flat(weight: Reals) -> Reals:
    return read_only(weight, np.float64)


@np.errstate(all="ignore")
def _log(weight: Reals) -> Reals:
    return np.asarray(np.log(weight.reshape(-1)))
