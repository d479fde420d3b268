"""A problem with global factors as the Metropolis moves read it, and the running of one chain."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, Integers32, Reals, distinct, offsets, runs
from fgc.base.rng import streams
from fgc.base.team import Team
from fgc.compiler.analysis.incidence import incidence
from fgc.compiler.circuit import Circuit, Gate
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.core.circuits import node_values
from fgc.runtime.core.refusals import reserve
from fgc.runtime.core.scoring import scores
from fgc.runtime.global_factors.constraints import REQUIRE, alldiffs, children, with_roots
from fgc.runtime.mcmc.incremental import StateViews, Wiring, workspace
from fgc.runtime.mcmc.metropolis_moves import Chain, Proposals, Temperatures, Walker, advance

# The probabilities of a single move, and of that or a swap: for a variable under no requirement, under one, and under
# an alldiff.
_SHARES = np.array([[0.7, 0.9], [0.3, 0.6], [0.15, 0.95]])
TUNING = 0.2  # the rate at which block moves are tuned in burn-in
_BLOCKS = np.array([8, 32, 128, 512])
_PIECE_SECONDS, _PIECE_ENTRIES = 0.05, 2**19  # of the sweeps between two returns to Python
_LONG_SECONDS = 5e-3  # of a sweep that the clock may end


class _Wired(NamedTuple):
    graph: Graph
    memory: float
    wiring: Wiring
    moves: Proposals
    seconds: float


# Every method that the planner costs or runs asks for the wiring, which takes seconds on a large circuit.
_wirings = WeakKeyDictionary[Circuit, _Wired]()


class Neighbourhood:
    """The Metropolis moves of a problem with global factors.

    It depends on no number in theta. `seconds` is the cost of one sweep of one assignment, block moves included.
    """

    def __init__(self, problem: Problem, memory: float) -> None:
        assert problem.circuit is not None
        self.graph, self.circuit = graph, circuit = problem.graph, problem.circuit
        self.memory = memory
        wired = _wirings.get(circuit)
        if wired is None or wired.graph is not graph or wired.memory != memory:
            wired = _wirings[circuit] = _wired(graph, circuit, memory)
        self.wiring, self.moves, self.seconds = wired.wiring, wired.moves, wired.seconds

    def uniform(self, count: int, seed: int) -> Integers:
        """Random states [count, variables]."""
        return np.random.default_rng(seed).integers(self.graph.card, size=(count, self.graph.variables))

    def chains(self, states: AnyIntegers, seed: int, key: int) -> list[Chain]:
        """One of one rung at each row of states."""
        penalties = np.log(self.moves.blocks * self.graph.card.max(initial=1))[None]
        starts = zip(states.astype(np.int64)[:, None], streams(seed, len(states), key)[:, None], strict=True)
        return [Chain(ladder.copy(), penalties.copy(), np.zeros(1), random) for ladder, random in starts]

    def sweeps(
        self, theta: Reals, chain: Chain, schedule: Temperatures, team: Team
    ) -> Iterator[tuple[Integers32, Reals]]:
        """Moves a chain, and yields (states [sweeps, variables], totals [sweeps, examples, 4]) piece by piece.

        Callers look at the clock between sweeps, and make a few dozen whatever it says. Long sweeps cannot wait for
        that: the clock ends one between two steps, and the chain rests there for those that are left.
        """
        variables, examples = self.graph.variables, self.graph.examples
        work, block, before = workspace(self.wiring, examples), np.empty(variables, np.int64), np.full(variables, -1)
        random, seconds = np.resize(chain.random, 33)[16:17], self.seconds * len(chain.ladder)
        step = max(1, int(min(_PIECE_SECONDS / seconds, _PIECE_ENTRIES / (variables + 4 * examples))))
        with team.bounding() if self.seconds > _LONG_SECONDS else nullcontext(team.stop) as stop:
            walker = Walker(random, block, before, np.empty(examples), np.empty(examples, bool), stop)
            for begin in range(0, len(schedule.penalty), step):
                beta, penalty = (np.array(x[begin : begin + step], np.float64, order="C") for x in schedule[:2])
                if begin == 0 or not stop[0]:
                    piece = Temperatures(beta, penalty, bool(schedule.repair), float(schedule.tuning))
                    states, totals = np.empty((len(beta), variables), np.int32), np.empty((len(beta), examples, 4))
                    advance(self.wiring, self.moves, theta, work, walker, piece, chain, states, totals)
                    chain.random[:] = random
                else:
                    states, totals = states[-1:].repeat(len(beta), 0), totals[-1:].repeat(len(beta), 0)
                if team.stop[0]:
                    return
                if variables and work.witness[0] >= 0:
                    scores(Problem(self.graph, theta, self.circuit), work.witness)
                yield states, totals


def steady(sweeps: int, beta: Reals | float, *, tuning: float = 0.0) -> Temperatures:
    """Sweeps that keep to allowed states, at one beta for each rung."""
    return Temperatures(np.broadcast_to(beta, (sweeps, np.size(beta))), np.broadcast_to(np.inf, sweeps), False, tuning)


def _wired(graph: Graph, circuit: Circuit, memory: float) -> _Wired:
    compared, unit = _distances(graph, circuit)
    gate, constant, start, child, example = with_roots(circuit, compared)
    constant[gate == REQUIRE] = 1 / unit
    leaf = np.flatnonzero(gate == Gate.LEAF)
    leaves = circuit.leaves.with_factors(constant[leaf].astype(np.int64))
    edge, operands = np.argsort(child, kind="stable"), 3 * len(gate)
    reader = np.repeat(np.arange(len(gate)), np.diff(start))[edge]
    readers = (offsets(np.bincount(child, minlength=len(gate))), reader, operands + edge)
    wiring = Wiring(
        graph.first,
        graph.example.astype(np.int64),
        _views(graph),
        graph.scale,
        _views(leaves),
        leaf,
        circuit.values,
        gate.astype(np.int64),
        constant,
        operands + start,
        *readers,
        example.astype(np.int64),
    )

    roots = np.flatnonzero(gate < 0)
    group, node = _below(start, child, roots, memory)
    factor = np.searchsorted(leaf, node[gate[node] == Gate.LEAF])
    arity = np.diff(leaves.start)[factor]
    above = np.repeat(group[gate[node] == Gate.LEAF], arity)
    var = leaves.var[runs(leaves.start[factor], arity)].astype(np.int64)
    pairs = distinct([above, var])[0]
    pairs = pairs[graph.card[var[pairs]] > 1]
    above, var = above[pairs], var[pairs]
    strictness = np.zeros(graph.variables, np.int64)
    np.maximum.at(strictness, var, np.append(np.zeros(len(circuit.factor), int), 1 + (alldiffs(circuit) >= 0))[above])
    free = np.flatnonzero(graph.card > 1)
    tries = np.where(graph.card > 1, graph.card.astype(np.int64) - (strictness == 0), 0)
    members = (offsets(np.bincount(above, minlength=len(roots))), var)
    groups = (offsets(np.bincount(var, minlength=graph.variables)), above[np.argsort(var, kind="stable")])
    blocks = np.unique(np.minimum(_BLOCKS, np.bincount(graph.example[free], minlength=1).max()))
    shares = _SHARES[strictness]
    moves = Proposals(graph.card.astype(np.int64), free, tries, shares, *members, *groups, roots, blocks[blocks > 0])

    # A step reads the tables and leaves of one or two variables, and the inner nodes over them.
    inner = (gate[node] > Gate.CONSTANT) | (gate[node] < 0)
    weight = np.where(gate[node] == Gate.CLASHES, 1 + np.diff(start)[node] / 100, 1)
    climb = np.minimum(np.bincount(group[inner], weight[inner], len(roots)), 20)
    reads = np.diff(wiring.factors.begin) + np.diff(wiring.leaves.begin)
    step = 4e-8 + (2 - shares[:, 0]) * 1.8e-8 * (reads + np.bincount(var, climb[above], graph.variables))
    scans = 2.0 if len(circuit.required) else 1.3  # a block move that meets no constraint is short
    seconds = 2e-7 + scans * float(tries @ step) + 5e-9 * (graph.variables + len(graph.var) + len(child))
    return _Wired(graph, memory, wiring, moves, seconds)


def _views(graph: Graph) -> StateViews:
    return StateViews(graph.start, graph.var, graph.stride, graph.base, *incidence(graph)[:3])


def _below(start: Integers, child: AnyIntegers, roots: Integers, memory: float) -> tuple[Integers, Integers]:
    """The distinct pairs (the number of a root, a node under it or itself)."""
    pairs, total = [(np.arange(len(roots)), roots)], 0
    while len(pairs[-1][0]):
        group, node = pairs[-1]
        arity = start[node + 1] - start[node]
        total += int(arity.sum())
        reserve("sampling the global factors", 64 * total, memory)
        group, node = np.repeat(group, arity), child[runs(start[node], arity)].astype(np.int64, copy=False)
        kept = distinct([group, node])[0]
        pairs.append((group[kept], node[kept]))
    group, node = map(np.concatenate, zip(*pairs, strict=True))
    kept = distinct([group, node])[0]
    return group[kept], node[kept]


def _distances(graph: Graph, circuit: Circuit) -> tuple[Integers, Reals]:
    """([required, 3]: each required node and, if it compares them, its two children; the step of their difference).

    A requirement is violated by the distance between its sides, in units of what changing one variable does to it.
    """
    compared, unit = np.full((len(circuit.required), 3), -1), np.ones(len(circuit.required))
    compared[:, 0] = circuit.required
    graded = np.isin(circuit.gate[circuit.required], [Gate.EQUAL, Gate.LESS, Gate.LESS_EQUAL])
    compared[graded, 1:] = sides = children(circuit, circuit.required[graded]).reshape(-1, 2)
    if graded.any():
        nodes = node_values(circuit, np.random.default_rng(0).integers(graph.card, size=(8, graph.variables)))
        gap = np.subtract(*np.nan_to_num(nodes[:, sides.T], posinf=0, neginf=0).clip(-1e100, 1e100).swapaxes(0, 1))
        terms = np.maximum(np.diff(circuit.start)[sides].max(axis=1), 1)
        step = 2 * gap.std(axis=0) / np.sqrt(terms)
        unit[graded] = np.where((gap % 1 == 0).all(axis=0) | (step == 0), np.maximum(step, 1), step)
    return compared, unit
