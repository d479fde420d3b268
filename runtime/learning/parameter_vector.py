"""The free weights as one vector w, and the affine map from it to the stored arrays. Optimisers move in coordinates x,
which `transforms` maps to w place by place, or a row of a simplex at a time.

A sparse weight's untouched entries, the rows of keys under the cut-off, and the entries that fail a guard have no place
and are 0. Fixed entries have none either. The two halves of a symmetric weight share their places. So the gradient in w
is the transpose: a sum over each place's entries.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from fgc.base import limits
from fgc.base.arrays import AnyReals, Flags, Integers, Reals, Unsigned32, distinct, offsets, runs
from fgc.base.errors import LimitError, OptionError
from fgc.base.jit import kernel
from fgc.compiler.grounding.calls import Prepared, Weights
from fgc.compiler.grounding.keys import Keys
from fgc.compiler.ir.program import Program, Weight
from fgc.compiler.schema import Domains, spelling
from fgc.runtime.core.parameters import Entry, Parameters, labelled
from fgc.runtime.learning.feature_counts import Entries, FeatureCounts, aligned, summed
from fgc.runtime.learning.fixed import Fixed, completed
from fgc.runtime.learning.transforms import SIMPLEX, Coordinates, Freedom, is_mapped

_NO_SPANS: list[tuple[str, slice, tuple[int, ...]]] = []
_BLOCK = 2**12  # stored entries that stay in cache between being cleared and being written or read


class _Workspace:
    """Room for a part's weights and its gradient, with the views of them that the last part took."""

    def __init__(self) -> None:
        self._room, self._spans = np.zeros((2, 0)), _NO_SPANS

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Workspace, ()  # copies of views would share no memory

    def lend(self, binding: Binding) -> None:
        if self._spans is binding._spans:
            self.weights.forget()
            return
        if self._room.shape[1] < binding.size:
            self._room = np.zeros((2, binding.size + binding.size // 8))
        self.stored, self.zeros = self._room[:, : binding.size]
        self.weights: Prepared = Prepared(binding.arrays(self.stored))
        self.gradient, self._spans = binding.arrays(self.zeros), binding._spans


@dataclass(frozen=True, eq=False)
class Binding:
    """The map from w to the arrays of one part, which lie end to end: `stored[at] = w[places]`."""

    shapes: Mapping[str, tuple[int, ...]]
    at: Unsigned32  # in order
    places: Unsigned32
    spare: list[_Workspace]  # unused ones, which all bindings of a space share
    fixed_at: Integers  # `stored[fixed_at] = fixed`
    fixed: Reals

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def differentiate(self, function: Callable[[Weights, Weights], float], w: Reals) -> tuple[float, Reals]:
        """(`function(weights, zeros)`, the free entries of what it adds to the zeros, which belong at `places`)."""
        try:
            work = self.spare.pop()  # a new one would fault in each page
        except IndexError:
            work = _Workspace()
        work.lend(self)
        _spread(work.stored, self.at, w, self.places)
        if len(self.fixed):
            work.stored[self.fixed_at] = self.fixed
        value = function(work.weights, work.gradient)
        _drain(work.zeros, self.at, slopes := np.empty(len(self.at)))
        self.spare.append(work)
        return value, slopes

    def arrays(self, stored: Reals) -> dict[str, Reals]:
        """Views of each weight."""
        return {name: stored[span].reshape(shape) for name, span, shape in self._spans}

    def weights(self, w: Reals) -> dict[str, Reals]:
        """Each weight at w, in its stored shape."""
        stored = np.zeros(self.size)
        stored[self.at], stored[self.fixed_at] = w[self.places], self.fixed
        return self.arrays(stored)

    def stacked(self, vectors: Reals) -> dict[str, Reals]:
        """For each weight, [vectors, its stored shape] of those directions, which leave the fixed entries be."""
        stored = np.zeros((len(vectors), self.size))
        stored[:, self.at] = vectors[:, self.places]
        return {name: stored[:, span].reshape(len(vectors), *shape) for name, span, shape in self._spans}

    def add_stacked(self, vectors: Reals, stacked: Weights) -> None:
        """Adds the transpose of `stacked` to the vectors."""
        stored = np.empty((len(vectors), self.size))
        for name, span, _ in self._spans:
            stored[:, span] = stacked[name].reshape(len(vectors), span.stop - span.start)
        places = (np.arange(len(vectors))[:, None] * vectors.shape[1] + self.places).ravel()
        vectors += np.bincount(places, stored[:, self.at].ravel(), vectors.size).reshape(vectors.shape)

    @cached_property
    def _spans(self) -> list[tuple[str, slice, tuple[int, ...]]]:
        ends = pairwise(accumulate(map(math.prod, self.shapes.values()), initial=0))
        return [(name, slice(*span), shape) for (name, shape), span in zip(self.shapes.items(), ends, strict=True)]


@kernel
def add_slopes(gradient: Reals, places: Unsigned32, slopes: Reals) -> None:
    for k in range(len(places)):
        gradient[places[k]] += slopes[k]


@kernel
def _spread(stored: Reals, at: Unsigned32, x: Reals, places: Unsigned32) -> None:
    """stored[:] = 0; stored[at] = x[places]"""
    k = 0
    for first in range(0, len(stored), _BLOCK):
        stored[first : first + _BLOCK] = 0.0
        while k < len(at) and at[k] < first + _BLOCK:
            stored[at[k]] = x[places[k]]
            k += 1


@kernel
def _drain(stored: Reals, at: Unsigned32, found: Reals) -> None:
    """found[:] = stored[at]; stored[:] = 0"""
    k = 0
    for first in range(0, len(stored), _BLOCK):
        while k < len(at) and at[k] < first + _BLOCK:
            found[k] = stored[at[k]]
            k += 1
        stored[first : first + _BLOCK] = 0.0


@dataclass(frozen=True, eq=False)
class Space:
    """The layout of the free weights in a vector. It pickles, and does not depend on how examples were divided."""

    places: Mapping[str, Entries]  # each weight's free entries, in order, with their places in x
    spans: Mapping[str, slice]  # of x
    counts: Reals  # how often the labels touch each free weight
    initial: Reals  # w: the present values, or else the declared ones, or else one on no bound
    domains: Domains
    sizes: Mapping[str, int]
    mapped: tuple[Weight, ...] = ()  # those whose places hold free coordinates, with no bounds and no penalty
    unset: frozenset[str] = frozenset()  # the weights that have neither a value nor a declared start
    warm: bool = False  # whether any has a value
    fixed: Mapping[str, Entries] = field(default_factory=dict)  # with their values, under the keys of `places`
    _spare: list[_Workspace] = field(default_factory=list)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_spare": []}

    @staticmethod
    def of(
        program: Program,
        counted: FeatureCounts,
        present: Parameters,
        min_count: float = 0.0,
        fixed: Mapping[str, Fixed] = {},
    ) -> Space:
        """Present entries that are not 0 stay free, and start there, whatever labels and keys are new."""
        places, held, spans, counts, starts, size = {}, {}, {}, [np.zeros(0)], [np.zeros(0)], 0
        known = Parameters(domains=counted.domains, sizes={**present.sizes, **counted.sizes})
        for name, weight in program.weights.items():
            seen, old, given = counted.counts[name], _present(weight, present, counted), fixed.get(name)
            if old or given:
                seen, *others = aligned([seen, *filter(None, [old, given and given.entries])])
                old, given = old and others[0], given and given._replace(entries=others[-1])
            at, count = _free(weight, seen, old, min_count, given.entries.at if given else seen.at[:0])
            start, numbers, stays = _start(weight, seen, old, at), size + np.arange(len(at)), None
            if given or weight.is_guarded:
                passes = known.passing(weight, seen.row).ravel()[at % max(seen.width, 1)]
                start = np.where(passes, start, 0.0)
                stays = _fixed(weight, seen.row, at, passes, start if old or weight.start is not None else None, given)
                free, kept = passes & np.isnan(stays), passes & ~np.isnan(stays)
                numbers = np.where(free, size + np.cumsum(free) - 1, -np.cumsum(kept, dtype=np.int64))[passes]
                at, count, start, stays = at[passes], count[free], start[free], stays[kept]
            places[name] = every = _stored(weight, replace(seen, at=at, values=numbers))
            if stays is not None and len(stays):
                free = every.values >= 0
                places[name] = replace(every, at=every.at[free], values=every.values[free])
                held[name] = replace(every, at=every.at[~free], values=stays[-1 - every.values[~free]])
            spans[name], size = slice(size, size + len(start)), size + len(start)
            counts.append(count)
            starts.append(start.clip(weight.lower, weight.upper))
        mapped = tuple(filter(is_mapped, program.weights.values()))
        unset = frozenset(name for name in present.unset(program) if name not in held or len(places[name].at))
        rest = (known.domains, known.sizes, mapped, unset, bool(present.values), held)
        space = Space(places, spans, np.concatenate(counts), np.concatenate(starts), *rest)
        space.coordinates.repaired(space.initial)
        return space

    def __len__(self) -> int:
        return len(self.initial)

    @cached_property
    def coordinates(self) -> Coordinates:
        return Coordinates(len(self), map(self.freedom, self.mapped))

    def freedom(self, weight: Weight) -> Freedom:
        free = self.places[weight.name]
        places, values = np.full(free.shape, -1), np.full(free.shape, np.nan)
        places.reshape(-1)[free.at] = free.values
        if held := self.fixed.get(weight.name):
            values.reshape(-1)[held.at] = held.values
        return Freedom(weight, places, values)

    @cached_property
    def start(self) -> Reals:
        """x at the initial weights."""
        return self.coordinates.start(self.initial)

    def by_name(self, values: Mapping[str, float]) -> Reals:
        """A vector like x, with one number for all places of each weight."""
        lengths = np.array([span.stop - span.start for span in self.spans.values()], np.int64)
        return np.array([values[name] for name in self.spans], np.float64).repeat(lengths)

    @property
    def on_simplex(self) -> Flags:
        """Which entries of x lie on a simplex."""
        return np.asarray(self.coordinates.kind == SIMPLEX)

    def among(self, names: Collection[str]) -> Flags:
        """Which entries of x belong to those weights."""
        return self.by_name({name: name in names for name in self.spans}) > 0

    def name_at(self, place: int) -> str:
        return next(name for name, span in self.spans.items() if place < span.stop)

    def entries(self, program: Program, places: Integers) -> list[Entry]:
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
        """The binding of a ground with those keys. The row of a key that is not in this space is 0."""
        none = np.zeros(0, np.int64)
        shapes, at, places, fixed_at, values, size = {}, [none], [none], [none], [np.zeros(0)], 0
        for name, free in self.places.items():
            own = _under(free, keys.get(name))
            shapes[name] = own.shape
            at.append(size + own.at)
            places.append(own.values)
            if name in self.fixed:
                fixed_at.append(size + (held := _under(self.fixed[name], keys.get(name))).at)
                values.append(held.values)
            size += math.prod(own.shape)
        if max(size, len(self)) >= 2**32:
            raise LimitError(f"the weights have {max(size, len(self)):.3g} entries in all, and the limit is 2**32")
        moving = np.concatenate(at).astype(np.uint32), np.concatenate(places).astype(np.uint32)
        return Binding(shapes, *moving, self._spare, np.concatenate(fixed_at), np.concatenate(values))

    def parameters(self, x: Reals) -> Parameters:
        w, values = self.coordinates.fitted(x), {name: np.zeros(free.shape) for name, free in self.places.items()}
        for name, free in self.places.items():
            values[name].reshape(-1)[free.at] = w[free.values]
        for name, held in self.fixed.items():
            values[name].reshape(-1)[held.at] = held.values
        return Parameters(values, self.keys, self.domains, self.sizes)


def _under(entries: Entries, keys: Keys | None) -> Entries:
    """The entries that have one of these keys, at the places that they have under them."""
    if entries.keys is None or keys is None:
        return entries
    rows = entries.keys.rows(keys.words, keys.codes.T).astype(np.int64)
    first, stop = (np.searchsorted(entries.at, (rows + side) * entries.width) for side in (0, 1))
    chosen = runs(first, stop - first)
    shift = ((np.arange(1, len(rows) + 1) - rows) * entries.width).repeat(stop - first)
    return Entries(keys, entries.row, entries.at[chosen] + shift, entries.values[chosen])


def _start(weight: Weight, seen: Entries, old: Entries | None, at: Integers) -> Reals:
    """The first values of those entries. Those of labels that are new are 0, which may be no value."""
    if old:
        values = _looked_up(old.at, old.values, at)
    elif weight.start is not None:
        values = np.broadcast_to(weight.start, seen.row).ravel()[at % max(seen.width, 1)].astype(np.float64)
    else:
        values = np.zeros(len(at))
    row, given = seen.row, bool(old) or weight.start is not None
    if weight.covariance:  # a matrix without a value is the identity
        return np.where((values == 0) & (at == _mirrored(at, row[-1])), 1.0, values)
    if weight.simplex:
        empty = (values.reshape(row).sum(axis=-1, keepdims=True) == 0) | (not given)
        return np.where(empty, weight.interior(row), values.reshape(row)).ravel()
    if weight.ordered and not given:
        return np.broadcast_to(weight.first_value(row), row).flatten()
    if not weight.nonlinear:
        return values
    return np.where(weight.allows(values) & given, values, weight.interior(row) if given else weight.first_value(row))


def _fixed(
    weight: Weight, row: tuple[int, ...], at: Integers, passes: Flags, present: Reals | None, given: Fixed | None
) -> Reals:
    """Beside those entries, the values of the ones that are fixed, and NaN for the others."""
    values = np.full(len(at), np.nan)
    if given:
        named = np.isin(at, given.entries.at)
        values[named] = _looked_up(given.entries.at, given.entries.values, at)[named]
        if (waiting := (named | given.whole) & np.isnan(values)).any():
            if present is None:
                hint = f'give it one, as in `{{"{weight.name}": 1}}`, or fit it first'
                raise OptionError(f"`fixed` names `{weight.name}`, which has no value yet", hint=hint)
            values[waiting] = present[waiting]
    if not (weight.simplex or weight.ordered or weight.covariance):
        return values
    table = np.full(row, np.nan)
    table.reshape(-1)[at[passes]] = values[passes]
    if weight.covariance:
        table = np.fmax(table, table.swapaxes(-1, -2))
    return np.asarray(
        completed(weight, table, passes.reshape(row) if weight.is_guarded else np.array(True)).ravel()[at]
    )


def _present(weight: Weight, present: Parameters, counted: FeatureCounts) -> Entries | None:
    """A weight's entries that are not 0, moved to the places that their labels have now."""
    if weight.name not in present.values:
        return None
    stored, row = present.values[weight.name], counted.counts[weight.name].row
    old = Entries.of(present.keys.get(weight.name, Keys.empty(weight.text_axes)) if weight.text_axes else None, stored)
    if old.row == row or not len(old.at):
        return replace(old, row=row)
    positions = list(np.unravel_index(old.at, stored.shape))
    for number, axis in enumerate(weight.label_axes, bool(weight.text_axes)):
        if axis.open:
            place = {spelling(label): at for at, label in enumerate(counted.domains[axis.open])}
            positions[number] = np.array([place[spelling(x)] for x in present.domains[axis.open]])[positions[number]]
    moved = replace(old, row=row)
    return replace(moved, at=np.ravel_multi_index(positions, moved.shape))


def _mirrored(at: Integers, side: int) -> Integers:
    """The places with the last two axes swapped."""
    row, column = np.divmod(at % max(side * side, 1), max(side, 1))
    swapped: Integers = at + (column - row) * (side - 1)
    return swapped


def _free(
    weight: Weight, seen: Entries, old: Entries | None, min_count: float, fixed: Integers
) -> tuple[Integers, Reals]:
    """(the entries that may be free or are fixed, in order and one of each symmetric pair; their counts)."""

    def upper(at: Integers) -> Integers:
        return np.minimum(at, _mirrored(at, seen.row[-1])) if weight.symmetric else at

    if math.prod(seen.shape) > limits.WEIGHT_ENTRIES:
        message = f"`{weight.name}` would have {math.prod(seen.shape):.3g} entries"
        raise LimitError(f"{message}, and the limit is {limits.WEIGHT_ENTRIES:,}", weight.span)
    touched, counts = summed(upper(seen.at), seen.values) if weight.symmetric else (seen.at, seen.values)
    counts, kept, width = abs(counts), np.append(old.at, fixed) if old else fixed, max(seen.width, 1)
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


def _looked_up(at: Integers, values: AnyReals, wanted: Integers) -> Reals:
    """The value at each wanted place, or else 0. The places are in order."""
    found, place = np.zeros(len(wanted) + 1), np.searchsorted(wanted, at)
    held = np.append(wanted, -1)[place] == at
    found[place[held]] = values[held]
    return found[:-1]


def _stored(weight: Weight, free: Entries) -> Entries:
    """The entries as stored: both halves of a symmetric weight, and no key without a free entry."""
    if weight.symmetric:
        at, origin = np.unique(np.concatenate([free.at, _mirrored(free.at, free.row[-1])]), return_index=True)
        free = replace(free, at=at, values=np.tile(free.values, 2)[origin])
    if free.keys is None:
        return free
    row, column = np.divmod(free.at, max(free.width, 1))
    begins = np.diff(row, prepend=0) > 0
    return replace(free, keys=free.keys.take(row[begins]), at=offsets(begins)[1:] * free.width + column)
