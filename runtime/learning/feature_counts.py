"""What some examples tell of the weights: their keys and shapes, and which entries the labels touch how often."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from fgc.base.arrays import Array, Flags, Integers, Reals, binned, distinct, runs
from fgc.base.errors import DataError
from fgc.compiler.graph import Graph
from fgc.compiler.grounding.keys import Keys
from fgc.compiler.schema import Domains


@dataclass(frozen=True, eq=False)
class Entries:
    """Numbers at some entries of one weight. Without `keys`, it is one row."""

    keys: Keys | None
    row: tuple[int, ...]  # the shape of a row
    at: Integers  # flat places in the stored array
    values: Array

    @property
    def width(self) -> int:
        return math.prod(self.row)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.row if self.keys is None else (len(self.keys) + 1, *self.row)

    @staticmethod
    def of(keys: Keys | None, stored: Reals, chosen: Reals | Flags | None = None) -> Entries:
        """Where `chosen`, or else the array itself, is not 0."""
        at = np.flatnonzero((stored if chosen is None else chosen) != 0)
        return Entries(keys, stored.shape[keys is not None :], at, stored.ravel()[at])


def aligned(parts: Sequence[Entries]) -> list[Entries]:
    """The parts, under the sorted union of their keys."""
    keyed = [part.keys for part in parts if part.keys is not None]
    if not keyed:
        return list(parts)
    words = sorted(set(chain.from_iterable(keys.words for keys in keyed)))
    code = dict(zip(words, range(len(words)), strict=True))
    codes = np.concatenate([np.fromiter(map(code.__getitem__, keys.words), np.int32)[keys.codes] for keys in keyed])
    firsts, numbers = distinct(list(codes.T))
    union, width, moved = Keys(tuple(words), codes[firsts]), max(parts[0].width, 1), []
    for part, number in zip(parts, np.split(numbers, np.cumsum([len(keys) for keys in keyed])), strict=False):
        row, column = np.divmod(part.at, width)
        moved.append(Entries(union, part.row, (number[row - 1] + 1) * width + column, part.values))
    return moved


def summed(at: Integers, values: Reals) -> tuple[Integers, Reals]:
    """(the distinct places, in order; the sum at each)."""
    firsts, number = distinct([at])
    return at[firsts], binned(number, values, len(firsts))


@dataclass(frozen=True, eq=False)
class FeatureCounts:
    """How often each feature occurs in some examples, with their domains and sizes. It is small enough to send."""

    counts: Mapping[str, Entries]  # a hidden label is shared evenly among those that it could be
    domains: Domains
    sizes: Mapping[str, int]  # those that shape a weight
    examples: int
    total: float  # of the examples' weights
    observed: frozenset[str]  # the variables that have a label somewhere
    complete: bool  # whether every label is known
    left_out: int = 0  # examples, by `drop_incomplete`

    @staticmethod
    def merged(parts: Sequence[FeatureCounts]) -> FeatureCounts:
        """The parts must have been read with the same domains."""
        first, counts = parts[0], {}
        for size in (size for part in parts for size in first.sizes if part.sizes[size] != first.sizes[size]):
            raise DataError(f"`{size}` shapes a weight, so it cannot differ between examples")
        for name in first.counts:
            each = aligned([part.counts[name] for part in parts])
            together = summed(np.concatenate([e.at for e in each]), np.concatenate([e.values for e in each]))
            counts[name] = Entries(each[0].keys, each[0].row, *together)
        return FeatureCounts(
            counts,
            first.domains,
            first.sizes,
            sum(part.examples for part in parts),
            sum(part.total for part in parts),
            frozenset().union(*(part.observed for part in parts)),
            all(part.complete for part in parts),
            sum(part.left_out for part in parts),
        )


def reach(graph: Graph, size: int, ruled_out: Integers, weights: Reals) -> Reals:
    """The beliefs under even odds for the states that evidence leaves, with each factor's scale taken as positive."""
    allowed = np.ones(size, bool)
    allowed[ruled_out] = False
    own, variable = runs(graph.first, graph.card), np.arange(graph.variables).repeat(graph.card)
    choices = np.maximum(np.bincount(variable, allowed[own], graph.variables), 1)
    mu = np.zeros(size)
    mu[own] = allowed[own] * (weights[graph.example] / choices)[variable]

    # Factors that view one table alike, over variables that are free alike, are enumerated once.
    kind = np.where(choices == graph.card, graph.card, -1 - np.arange(graph.variables))
    arities = np.diff(graph.start)
    for arity in np.flatnonzero(np.bincount(arities)):
        factors = np.flatnonzero(arities == arity)
        slots = graph.start[factors] + np.arange(arity)[:, None]
        firsts, number = distinct([graph.base[factors], *graph.stride[slots], *kind[graph.var[slots]]])
        amount = np.bincount(number, abs(graph.scale[factors]) * weights[graph.example[graph.var[slots[0]]]])
        at, owner = graph.base[factors[firsts]], firsts
        for slot in slots:
            var = graph.var[slot[owner]]
            state, source = runs(np.zeros_like(at), graph.card[var]), np.arange(len(at)).repeat(graph.card[var])
            kept = allowed[graph.first[var[source]] + state]
            state, source = state[kept], source[kept]
            owner, amount = owner[source], (amount / choices[var])[source]
            at = at[source] + graph.stride[slot[owner]] * state
        np.add.at(mu, at, amount)
    return mu
