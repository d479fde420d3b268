"""The free weights as one vector w, and the linear map from it to the stored arrays. Optimisers move in coordinates x,
which `transforms` maps to w place by place, or a row of a simplex at a time.

A sparse weight's untouched entries, and the rows of keys under the cut-off, have no place and are 0. The two
halves of a symmetric weight share their places. So the gradient in w is the transpose: a sum over each place's entries.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array, distinct, offsets, runs
from fgc.base.errors import LimitError
from fgc.base.jit import kernel
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.keys import Keys
from fgc.compiler.ir.program import Program, Weight
from fgc.compiler.schema import Domains, spelling
from fgc.runtime.core.parameters import Entry, Parameters, labelled
from fgc.runtime.learning.feature_counts import Census, Entries, aligned, summed
from fgc.runtime.learning.transforms import SIMPLEX, Coordinates, is_mapped

_BLOCK = 2**12  # stored entries that stay in cache between being cleared and being written or read


@dataclass(frozen=True, eq=False)
class Binding:
    """The map from w to the arrays of one part, which lie end to end: `stored[at] = w[places]`."""

    shapes: Mapping[str, tuple[int, ...]]
    at: Array  # uint32, in order
    places: Array  # uint32
    spare: list[Array]  # unused [weights, zeros], which all bindings of a space share

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def differentiate(self, function: Callable[[Weights, Weights], float], w: Array) -> tuple[float, Array]:
        """(`function(weights, zeros)`, the free entries of what it adds to the zeros, which belong at `places`)."""
        try:
            buffers = self.spare.pop()  # new ones would fault in each page
        except IndexError:
            buffers = np.zeros((2, 0))
        if buffers.shape[1] < self.size:
            buffers = np.zeros((2, self.size + self.size // 8))
        (stored, gradient), slopes = buffers[:, : self.size], np.empty(len(self.at))
        _spread(stored, self.at, w, self.places)
        value = function(self.arrays(stored), self.arrays(gradient))
        _drain(gradient, self.at, slopes)
        self.spare.append(buffers)
        return value, slopes

    def arrays(self, stored: Array) -> dict[str, Array]:
        """Views of each weight."""
        return {name: stored[span].reshape(shape) for name, span, shape in self._spans}

    def stacked(self, vectors: Array) -> dict[str, Array]:
        """For each weight, [vectors, its stored shape]."""
        stored = np.zeros((len(vectors), self.size))
        stored[:, self.at] = vectors[:, self.places]
        return {name: stored[:, span].reshape(len(vectors), *shape) for name, span, shape in self._spans}

    def add_stacked(self, vectors: Array, stacked: Weights) -> None:
        """Adds the transpose of `stacked` to the vectors."""
        stored = np.empty((len(vectors), self.size))
        for name, span, _ in self._spans:
            stored[:, span] = stacked[name].reshape(len(vectors), span.stop - span.start)
        for vector, slopes in zip(vectors, np.take(stored, self.at, axis=1), strict=True):
            add_slopes(vector, self.places, slopes)

    @cached_property
    def _spans(self) -> list[tuple[str, slice, tuple[int, ...]]]:
        ends = pairwise(accumulate(map(math.prod, self.shapes.values()), initial=0))
        return [(name, slice(*span), shape) for (name, shape), span in zip(self.shapes.items(), ends, strict=True)]


@kernel
def add_slopes(gradient: Array, places: Array, slopes: Array) -> None:
    for k in range(len(places)):
        gradient[places[k]] += slopes[k]


@kernel
def _spread(stored: Array, at: Array, x: Array, places: Array) -> None:
    """stored[:] = 0; stored[at] = x[places]"""
    k = 0
    for first in range(0, len(stored), _BLOCK):
        stored[first : first + _BLOCK] = 0.0
        while k < len(at) and at[k] < first + _BLOCK:
            stored[at[k]] = x[places[k]]
            k += 1


@kernel
def _drain(stored: Array, at: Array, found: Array) -> None:
    """found[:] = stored[at]; stored[:] = 0"""
    k = 0
    for first in range(0, len(stored), _BLOCK):
        while k < len(at) and at[k] < first + _BLOCK:
            found[k] = stored[at[k]]
            k += 1
        stored[first : first + _BLOCK] = 0.0


@dataclass(frozen=True, eq=False)
class Space:
    """It pickles. Its keys are sorted, so it does not depend on how the examples were divided."""

    places: Mapping[str, Entries]  # each weight's free entries, in order, with their places in x
    spans: Mapping[str, slice]  # of x
    counts: Array  # how often the labels touch each free weight
    initial: Array  # w: the present values, or else the declared ones, or else one on no bound
    domains: Domains
    sizes: Mapping[str, int]
    mapped: tuple[Weight, ...] = ()  # those whose places hold free coordinates, with no bounds and no penalty
    unset: frozenset[str] = frozenset()  # the weights that have neither a value nor a declared start
    warm: bool = False  # whether any has a value
    _spare: list[Array] = field(default_factory=list)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_spare": []}

    @staticmethod
    def of(program: Program, census: Census, present: Parameters, min_count: float = 0.0) -> Space:
        """Present entries that are not 0 stay free, and start there, whatever labels and keys are new."""
        places, spans, counts, starts, size = {}, {}, [np.zeros(0)], [np.zeros(0)], 0
        for name, weight in program.weights.items():
            seen, old = census.counts[name], _present(weight, present, census)
            seen, old = aligned([seen, old]) if old else (seen, None)
            at, count = _free(weight, seen, old, min_count)
            if old:
                start = _looked_up(old.at, old.values, at)
            elif weight.start is not None:
                start = np.broadcast_to(weight.start, seen.row).ravel()[at % max(seen.width, 1)].astype(np.float64)
            else:
                start = np.zeros(len(at))
            if weight.covariance:  # a matrix without a value, as of a new label, is the identity
                start[(start == 0) & (at == _mirrored(at, seen.row[-1]))] = 1.0
            elif weight.nonlinear:
                start = _in_range(weight, start, seen.row, given=bool(old) or weight.start is not None)
            places[name] = _stored(weight, replace(seen, at=at, values=size + np.arange(len(at))))
            spans[name], size = slice(size, size + len(at)), size + len(at)
            counts.append(count)
            starts.append(start.clip(weight.lower, weight.upper))
        sizes = {**present.sizes, **census.sizes}
        mapped = tuple(filter(is_mapped, program.weights.values()))
        known = (census.domains, sizes, mapped, frozenset(present.unset(program)), bool(present.values))
        return Space(places, spans, np.concatenate(counts), np.concatenate(starts), *known)

    def __len__(self) -> int:
        return len(self.initial)

    @cached_property
    def coordinates(self) -> Coordinates:
        def rows(weight: Weight) -> Array:
            shape = self.places[weight.name].row or (1,)
            return np.full(math.prod(shape[:-1]), shape[-1])

        def own(weight: Weight) -> Array:
            free, span = self.places[weight.name], self.spans[weight.name]
            return free.values.reshape(free.row) if weight.covariance else np.arange(span.start, span.stop)

        places = map(own, self.mapped)
        return Coordinates(len(self), zip(self.mapped, places, map(rows, self.mapped), strict=True))

    @cached_property
    def start(self) -> Array:
        """x at the initial weights."""
        return self.coordinates.start(self.initial)

    def by_name(self, values: Mapping[str, float]) -> Array:
        """Like x, with one number for all places of each weight."""
        lengths = np.array([span.stop - span.start for span in self.spans.values()], np.int64)
        return np.array([values[name] for name in self.spans], np.float64).repeat(lengths)

    @property
    def on_simplex(self) -> Array:
        """bool, like x."""
        return np.asarray(self.coordinates.kind == SIMPLEX)

    def among(self, names: Collection[str]) -> Array:
        """bool, like x: the places of those weights."""
        return self.by_name({name: name in names for name in self.spans}) > 0

    def name_at(self, place: int) -> str:
        return next(name for name, span in self.spans.items() if place < span.stop)

    def entries(self, program: Program, places: Array) -> list[Entry]:
        """The stored entry that each of those places of x stands for: of a symmetric pair, the upper."""
        found: dict[int, Entry] = {}
        for name, free in self.places.items():
            held = np.flatnonzero(np.isin(free.values, places))[::-1]
            each = labelled(program.weights[name], free.keys, free.at[held], self.sizes, self.domains)
            found |= zip(free.values[held].tolist(), each, strict=True)
        return [found[place] for place in places.tolist()]

    @property
    def keys(self) -> dict[str, Keys]:
        return {name: free.keys for name, free in self.places.items() if free.keys is not None}

    def bind(self, keys: Mapping[str, Keys]) -> Binding:
        """For a ground with those keys. The row of a key that is not in this space is 0."""
        shapes, at, places, size = {}, [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0
        for name, free in self.places.items():
            own = free
            if free.keys is not None:
                rows = free.keys.rows(keys[name].words, keys[name].codes.T).astype(np.int64)
                first, stop = (np.searchsorted(free.at, (rows + side) * free.width) for side in (0, 1))
                chosen = runs(first, stop - first)
                shift = ((np.arange(1, len(rows) + 1) - rows) * free.width).repeat(stop - first)
                own = Entries(keys[name], free.row, free.at[chosen] + shift, free.values[chosen])
            shapes[name] = own.shape
            at.append(size + own.at)
            places.append(own.values)
            size += math.prod(own.shape)
        if max(size, len(self)) >= 2**32:
            raise LimitError(f"the weights have {max(size, len(self)):.3g} entries in all, and the limit is 2**32")
        return Binding(
            shapes,
            np.concatenate(at).astype(np.uint32),
            np.concatenate(places).astype(np.uint32),
            self._spare,
        )

    def parameters(self, x: Array) -> Parameters:
        w, values = self.coordinates.fitted(x), {name: np.zeros(free.shape) for name, free in self.places.items()}
        for name, free in self.places.items():
            values[name].reshape(-1)[free.at] = w[free.values]
        return Parameters(values, self.keys, self.domains, self.sizes)


def _in_range(weight: Weight, values: Array, row: tuple[int, ...], *, given: bool) -> Array:
    """The first values of a weight that is not linear. Those of labels that are new are 0, which may be no value."""
    if weight.simplex:
        empty = (values.reshape(row).sum(axis=-1, keepdims=True) == 0) | (not given)
        return np.where(empty, weight.interior(row), values.reshape(row)).ravel()
    fresh = weight.interior(row) if given else weight.first_value(row)
    return np.where(weight.allows(values) & given, values, fresh)


def _present(weight: Weight, present: Parameters, census: Census) -> Entries | None:
    """Its entries that are not 0, moved to the places that their labels have now."""
    if weight.name not in present.values:
        return None
    stored, row = present.values[weight.name], census.counts[weight.name].row
    old = Entries.of(present.keys.get(weight.name, Keys.empty(weight.text_axes)) if weight.text_axes else None, stored)
    if old.row == row or not len(old.at):
        return replace(old, row=row)
    positions = list(np.unravel_index(old.at, stored.shape))
    for number, axis in enumerate(weight.label_axes, bool(weight.text_axes)):
        if axis.open:
            place = {spelling(label): at for at, label in enumerate(census.domains[axis.open])}
            positions[number] = np.array([place[spelling(x)] for x in present.domains[axis.open]])[positions[number]]
    moved = replace(old, row=row)
    return replace(moved, at=np.ravel_multi_index(positions, moved.shape))


def _mirrored(at: Array, side: int) -> Array:
    """With the last two axes swapped."""
    row, column = np.divmod(at % max(side * side, 1), max(side, 1))
    swapped: Array = at + (column - row) * (side - 1)
    return swapped


def _free(weight: Weight, seen: Entries, old: Entries | None, min_count: float) -> tuple[Array, Array]:
    """(the free entries in order, one of each symmetric pair; their counts)."""

    def upper(at: Array) -> Array:
        return np.minimum(at, _mirrored(at, seen.row[-1])) if weight.symmetric else at

    if math.prod(seen.shape) > limits.WEIGHT_ENTRIES:
        message = f"`{weight.name}` would have {math.prod(seen.shape):.3g} entries"
        raise LimitError(f"{message}, and the limit is {limits.WEIGHT_ENTRIES:,}", weight.span)
    touched, counts = summed(upper(seen.at), seen.values) if weight.symmetric else (seen.at, seen.values)
    counts, kept, width = abs(counts), old.at if old else touched[:0], max(seen.width, 1)
    enough = min_count * (1 - 1e-9)  # counts are sums of rounded numbers
    if weight.sparse:
        free = np.concatenate([touched[counts >= enough], upper(kept)])
        free = free[distinct([free])[0]] if len(kept) else free
    elif seen.keys is not None:
        frequent = np.bincount(touched // width, counts, len(seen.keys) + 1) >= enough
        frequent[kept // width], frequent[0] = True, False
        free = (np.flatnonzero(frequent)[:, None] * width + np.arange(seen.width)).ravel()
    else:
        free = np.arange(seen.width)
    free = free[upper(free) == free]
    return free, _looked_up(touched, counts, free)


def _looked_up(at: Array, values: Array, wanted: Array) -> Array:
    """At each wanted place, which are in order, its value or else 0."""
    found, place = np.zeros(len(wanted) + 1), np.searchsorted(wanted, at)
    held = np.append(wanted, -1)[place] == at
    found[place[held]] = values[held]
    return found[:-1]


def _stored(weight: Weight, free: Entries) -> Entries:
    """With both halves of a symmetric weight, and without the keys that have no free entry."""
    if weight.symmetric:
        at, origin = np.unique(np.concatenate([free.at, _mirrored(free.at, free.row[-1])]), return_index=True)
        free = replace(free, at=at, values=np.tile(free.values, 2)[origin])
    if free.keys is None:
        return free
    row, column = np.divmod(free.at, max(free.width, 1))
    begins = np.diff(row, prepend=0) > 0
    return replace(free, keys=free.keys.take(row[begins]), at=offsets(begins)[1:] * free.width + column)
