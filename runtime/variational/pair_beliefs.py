"""What the messages of `pair_messages` say: marginals, the Bethe estimate, factors' beliefs, and an assignment.

With Z[v] the sum of a variable's belief, and cavity[v, u] its marginal divided by the message from u,

    log Z = sum over v of log Z[v] + sum over pairs of log (cavity[u, v] . table . cavity[v, u])

All of it is float64, whatever the messages are.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, AnyReals, Integers, Integers32, Reals
from fgc.base.jit import inline, kernel
from fgc.base.simd import convert, lane_sum, store_first
from fgc.compiler.analysis.incidence import Incidence
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import Factors, add_unary, breadth_first, by_example, factors_of
from fgc.runtime.core.links import LANES, Links, load_first, splat
from fgc.runtime.variational.bands import Bands, multiply


class Numbers(NamedTuple):
    local: AnyReals  # [states], with 1 as each variable's largest
    floor: AnyReals  # [links]: of a Potts term
    table: Integers  # [links]: a place in `entries`, with a row for each of the sender's states; or -1
    entries: AnyReals  # with 1 as each table's largest
    number: Integers  # [links]: that table's in `bands`, or -1 if it is read row by row
    bands: Bands


class PairBeliefs:
    """`constant` is what each example's scores lost in becoming `numbers`."""

    def __init__(
        self, graph: Graph, around: Incidence, links: Links, numbers: Numbers, message: AnyReals, constant: Reals
    ) -> None:
        self._graph, self._state, self._constant = graph, (around, links, numbers, message), constant
        self._around, self._room = around, int(graph.card.max(initial=1))
        self._marginals, self._mass = np.empty(links.place[-1]), np.empty(graph.variables)
        _believe(links, numbers.local, message, self._marginals, self._mass)

    def marginals(self) -> Reals:
        return self._marginals

    def log_z(self) -> Reals:
        with np.errstate(divide="ignore"):
            log_z: Reals = self._constant + by_example(self._graph, np.log(self._mass))
        self._visit(np.zeros(0), log_z)
        return log_z

    def add_tables(self, mu: Reals, weights: Reals) -> None:
        self._visit(mu, weights)
        add_unary(self._graph, mu, self._marginals, weights)

    def decode(self) -> Integers32:
        states = np.full(self._graph.variables, -1, np.int32)
        for part in self._parts(breadth_first(self._around)):
            _decide(self._graph.card, *self._state, np.empty(self._room), part, states)
        return states

    def _visit(self, mu: Reals, each: Reals) -> None:
        graph, cavities = self._graph, np.zeros(4 * (self._room + LANES))
        for part in self._parts(np.arange(graph.variables)):
            _visit_factors(factors_of(graph), *self._state, graph.example, self._marginals, cavities, mu, each, part)

    def _parts(self, variables: AnyIntegers) -> list[AnyIntegers]:
        """Short enough to let Ctrl-C in."""
        return np.array_split(variables, 1 + len(self._around.other) * self._room**2 // 2**27)


@inline
def belief_lanes(links: Links, local: AnyReals, message: AnyReals, v: int, chunk: int) -> Any:
    """One vector of v's belief, in the precision of `local`."""
    card = links.place[v + 1] - links.place[v]
    belief = load_first(local, links.place[v] + chunk, card - chunk, 0)
    at = links.inbox[v]
    while at < links.inbox[v + 1]:
        belief *= convert(load_first(message, at + chunk, card - chunk, 1), local.dtype.type)
        at += card
    return belief


@kernel
def _believe(links: Links, local: AnyReals, message: AnyReals, marginals: Reals, mass: Reals) -> None:
    for v in range(len(mass)):
        at, card, masses = links.place[v], links.place[v + 1] - links.place[v], splat(0.0)
        for chunk in range(0, card, LANES):
            masses += belief_lanes(links, local, message, v, chunk)
        mass[v] = lane_sum(masses)
        for chunk in range(0, card, LANES):
            belief = belief_lanes(links, local, message, v, chunk)
            store_first(marginals, at + chunk, card - chunk, belief / (mass[v] if mass[v] > 0 else 1.0))


@inline
def _entry(numbers: Numbers, e: int, mine: int, theirs: int, columns: int) -> float:
    """The link's table at one state of each end. A Potts term's is its exponential times its floor."""
    if numbers.table[e] >= 0:
        return float(numbers.entries[numbers.table[e] + mine * columns + theirs])
    return float(numbers.floor[e] + (columns * (1 - numbers.floor[e]) if mine == theirs else 0.0))


@kernel
def _visit_factors(
    factors: Factors,
    around: Incidence,
    links: Links,
    numbers: Numbers,
    message: AnyReals,
    example: Integers32,
    marginals: Reals,
    cavities: Reals,
    mu: Reals,
    each: Reals,
    variables: AnyIntegers,
) -> None:
    """Adds the factors' beliefs to mu, weighted by `each` example's number; with no mu, their log Z to that number."""
    room = len(cavities) // 4
    near, far, sent = cavities[room:], cavities[2 * room :], cavities[3 * room :]
    for v in variables:
        for e in range(around.start[v], around.start[v + 1]):
            f, slot, u = around.factor[e], around.slot[e], around.other[e]
            if slot != factors.start[f]:
                continue
            rows, columns, mass = factors.card[v], factors.card[u], 0.0
            incoming = links.inbox[v] + (e - around.start[v]) * rows
            log_scale = _cavity(marginals[links.place[v] :], message[incoming:], rows, near)
            log_scale += _cavity(marginals[links.place[u] :], message[links.target[e] :], columns, far)
            if log_scale == -math.inf:
                continue
            if numbers.number[e] >= 0:
                multiply(numbers.bands, numbers.number[e], cavities, room, rows, columns, 1.0, False, sent)
                for b in range(columns):
                    mass += sent[b] * far[b]
            for a in range(rows if numbers.number[e] < 0 else 0):
                if numbers.table[e] < 0:
                    mass += near[a] * (numbers.floor[e] + rows * (1 - numbers.floor[e]) * far[a])
                for b in range(0 if numbers.table[e] < 0 else columns):
                    mass += near[a] * far[b] * _entry(numbers, e, a, b, columns)
            if not len(mu):
                each[example[v]] += log_scale + math.log(mass / numbers.floor[e] if numbers.table[e] < 0 else mass)
            for a in range(rows if len(mu) else 0):
                row, weight = factors.base[f] + a * factors.stride[slot], each[example[v]] * factors.scale[f] / mass
                for b in range(columns):
                    mu[row + b * factors.stride[slot + 1]] += (
                        near[a] * far[b] * _entry(numbers, e, a, b, columns) * weight
                    )


@inline
def _cavity(marginal: Reals, message: AnyReals, card: int, out: Reals) -> float:
    """Sets `out` to the normalised quotient, and returns the log of what it was divided by."""
    mass = 0.0
    for k in range(card):
        out[k] = marginal[k] / message[k]
        mass += out[k]
    for k in range(card):
        out[k] /= mass
    return math.log(mass)


@kernel
def _decide(
    cards: Integers32,
    around: Incidence,
    links: Links,
    numbers: Numbers,
    message: AnyReals,
    belief: Reals,
    order: AnyIntegers,
    states: Integers32,
) -> None:
    """Each variable takes its best state given those decided before it, with the messages standing for the others."""
    for v in order:
        card, best = cards[v], 0
        for k in range(card):
            belief[k] = numbers.local[links.place[v] + k]
        for e in range(around.start[v], around.start[v + 1]):
            u, at = around.other[e], links.inbox[v] + (e - around.start[v]) * card
            for k in range(card):
                belief[k] *= message[at + k] if states[u] < 0 else _entry(numbers, e, k, states[u], cards[u])
        for k in range(card):
            best = k if belief[k] > belief[best] else best
        states[v] = best
