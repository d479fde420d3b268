"""Plain assignment problems: `alldiff`s over different variables, whose other factors read one variable each.

Each `alldiff` is a matrix w of n variables by m >= n values, and its Z is the permanent of exp(w). The values are dealt
out in order. With f[k, S] the log weight of giving the variables in S the first |S| + k values but for k of them,

    f[k, S] = logsumexp(f[k - 1, S], f[k, S - {i}] + w[i, |S| + k - 1] for i in S),    log Z = f[m - n, all].

Marginals are the reverse pass, and a sample is a walk back. The best assignment takes polynomial time at any size.
"""

from __future__ import annotations

import contextlib
import math

import numpy as np

from fgc.base.arrays import Array, distinct, offsets, owners, runs
from fgc.base.jit import inline, kernel
from fgc.base.rng import streams, uniform
from fgc.base.simd import stopped
from fgc.base.team import Team
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.circuits.constraints import Terms, alldiffs, each_state, overlap, plain_terms

_SECONDS = 1.5e-8  # for one variable of one entry of f, forward and back


@inline
def _column(n: int, entry: int) -> int:
    """The last value dealt out at entry = k * 2**n + S."""
    column, members = (entry >> n) - 1, entry & ((1 << n) - 1)
    while members:
        column, members = column + 1, members & (members - 1)
    return column


@inline
def _before(n: int, entry: int, i: int) -> int:
    """The entry from which variable i, or for i = n nobody, takes the last value; negative if there is none."""
    return entry - (1 << i) if i == n or entry >> i & 1 else -1


@inline
def _arrival(w: Array, f: Array, entry: int, column: int, i: int) -> float:
    before = _before(len(w), entry, i)
    return -math.inf if before < 0 else float(f[before] + (w[i, column] if i < len(w) else 0.0))


@kernel
def _forward(w: Array, f: Array, stop: Array) -> None:
    n, f[0] = len(w), 0.0
    for entry in range(1, len(f)):
        if entry % 4096 == 0 and stopped(stop):
            return
        column, top, total = _column(n, entry), -math.inf, 0.0
        for i in range(n + 1):
            top = max(top, _arrival(w, f, entry, column, i))
        for i in range(n + 1):
            arrival = _arrival(w, f, entry, column, i)
            if arrival > -math.inf:
                total += math.exp(arrival - top)
        f[entry] = top + math.log(total)


@kernel
def _backward(w: Array, f: Array, flow: Array, marginals: Array, stop: Array) -> None:
    """flow[entry] becomes the probability of passing through it."""
    n, flow[-1] = len(w), 1.0
    for entry in range(len(f) - 1, 0, -1):
        if entry % 4096 == 0 and stopped(stop):
            return
        column = _column(n, entry)
        for i in range(n + 1 if flow[entry] else 0):
            arrival = _arrival(w, f, entry, column, i)
            if arrival > -math.inf:
                share = flow[entry] * math.exp(arrival - f[entry])
                flow[_before(n, entry, i)] += share
                if i < n:
                    marginals[i, column] += share


@kernel
def _walk(w: Array, f: Array, random: Array, columns: Array) -> None:
    """columns[draw, variable]."""
    n = len(w)
    for draw in range(len(columns)):
        entry = len(f) - 1
        while entry:
            column, left, chosen = _column(n, entry), uniform(random, 0), 0
            for i in range(n + 1):
                share = math.exp(_arrival(w, f, entry, column, i) - f[entry])
                if share > 0 and left > 0:
                    chosen, left = i, left - share
            if chosen < n:
                columns[draw, chosen] = column
            entry = _before(n, entry, chosen)


def matching(problem: Problem) -> Matching | None:
    """The engine for the problem, if it has this shape."""
    graph, circuit = problem.graph, problem.circuit
    if circuit is None or len(circuit.factor) or len(graph.var) > graph.factors:
        return None
    plain, terms = plain_terms(circuit, alldiffs(circuit))
    if not len(plain) or not plain.all() or overlap(terms):
        return None
    return Matching(graph, circuit.example[circuit.required], terms)


class Matching:
    """Exact answers, with the methods of the engine for plain graphs. `seconds` and `bytes` are those of the DP."""

    def __init__(self, graph: Graph, example: Array, terms: Terms) -> None:
        group, var, state, value = terms
        self._graph, self._example, self._begin = graph, example, offsets(graph.card)
        # A state's score adds its own entry of theta and those of its variable's factors.
        factor, k = each_state(graph.card[graph.var])
        self._reader = np.append(np.arange(self._begin[-1]), self._begin[graph.var[factor]] + k)
        self._address = np.append(runs(graph.first, graph.card), graph.base[factor] + graph.stride[factor] * k)
        self._scale = np.append(np.ones(self._begin[-1]), graph.scale[factor])

        # An observed variable leaves the matrix, and takes its value along.
        observed, (first, column) = graph.card[var] == 1, distinct([group, value])
        takers = np.bincount(column[observed], minlength=len(first))
        self._clash = example[group[first[takers > 1]]]
        first_row, row = distinct([group[~observed], var[~observed]])
        self._rows = var[~observed][first_row]
        self._row_start = offsets(np.bincount(group[~observed][first_row], minlength=len(example)))
        column_start = offsets(np.bincount(group[first[takers == 0]], minlength=len(example)))
        n, m = np.diff(self._row_start), np.diff(column_start)
        self._cell_start = offsets(n * m)
        free = takers[column] == 0
        group, row, column = group[free], row[free[~observed]], (np.cumsum(takers == 0) - 1)[column[free]]
        cell = self._cell_start[group] + (row - self._row_start[group]) * m[group] + column - column_start[group]
        self._state = np.full(self._cell_start[-1], -1)  # of each cell, among those of all variables
        self._state[cell] = self._begin[var[free]] + state[free]
        self._clash = np.append(self._clash, example[n > m])
        self._lone = np.setdiff1d(np.arange(graph.variables), self._rows)

        entries = np.where(n > m, 0, m - n + 1) * 2.0 ** np.minimum(n, 512)
        self.seconds, self.bytes = _SECONDS * float(entries @ n), 16 * int(entries.max())

    def _scores(self, theta: Array) -> Array:
        """Of each state of each variable, and a last -inf for the cells that have none."""
        return np.append(np.bincount(self._reader, self._scale * theta[self._address]), -np.inf)

    def _matrices(self) -> list[tuple[int, Array, Array]]:
        """(example, the rows' variables, the cells' states) of each alldiff that has a choice to make."""
        rows, cells = np.split(self._rows, self._row_start[1:-1]), np.split(self._state, self._cell_start[1:-1])
        matrices = zip(self._example, rows, cells, strict=True)
        return [(e, var, state.reshape(len(var), -1)) for e, var, state in matrices if len(state) >= len(var) ** 2 > 0]

    def _total(self, of_variables: Array) -> Array:
        """[examples]: the part of the variables that are in no matrix, or -inf where the structure leaves no room."""
        graph = self._graph
        total = np.bincount(graph.example[self._lone], of_variables[self._lone], graph.examples).astype(np.float64)
        total[self._clash] = -np.inf
        return total

    def _best(self, scores: Array) -> Array:
        """The best state of each variable taken alone."""
        order = np.lexsort([-scores[:-1], owners(self._begin)])
        return (order[self._begin[:-1]] - self._begin[:-1]).astype(np.int32)

    def map(self, theta: Array, team: Team) -> tuple[Array, Array]:
        """(states [variables], scores [examples]); an impossible example scores -inf."""
        from scipy.optimize import linear_sum_assignment

        scores = self._scores(theta)
        states = self._best(scores)
        total = self._total(scores[self._begin[:-1] + states])

        def solve(matrix: tuple[int, Array, Array]) -> float:
            _, var, cells = matrix
            with contextlib.suppress(ValueError):  # how SciPy says that there is no assignment
                chosen = cells[linear_sum_assignment(-scores[cells])]
                states[var] = chosen - self._begin[var]
                return float(scores[chosen].sum())
            return -math.inf

        matrices = self._matrices()
        best = team.map(solve, matrices, 1e-7 * len(self._state))
        np.add.at(total, [example for example, _, _ in matrices], best)
        return states, total

    def _solve(self, theta: Array, team: Team, *, marginals: bool, draws: int = 0, seed: int = 0) -> tuple[Array, ...]:
        """(log Z [examples], the probability of each state if asked for, states [draws, variables])."""
        scores = self._scores(theta)
        log_z = np.logaddexp.reduceat(scores[:-1], self._begin[:-1])
        p = np.exp(scores - np.append(np.repeat(np.where(log_z > -np.inf, log_z, 0), self._graph.card), 0))
        noise = np.random.default_rng(seed)
        states = np.zeros((draws, self._graph.variables), np.int32)
        for card in np.unique(self._graph.card[self._lone]):
            var = self._lone[self._graph.card[self._lone] == card]
            gumbel = noise.gumbel(size=(draws, len(var), card))
            states[:, var] = (scores[self._begin[var, None] + np.arange(card)] + gumbel).argmax(axis=-1)
        p[runs(self._begin[self._rows], self._graph.card[self._rows])] = 0
        total = self._total(log_z)

        def solve(_: None) -> None:
            matrices = self._matrices()
            for (example, var, cells), random in zip(matrices, streams(seed, len(matrices))[:, None], strict=True):
                (n, m), w = cells.shape, scores[cells]
                f = np.zeros((m - n + 1) << n)
                _forward(w, f, team.stop)
                total[example] += f[-1]
                if team.stop[0]:
                    return
                if marginals and f[-1] > -np.inf:
                    beliefs = np.zeros((n, m))
                    _backward(w, f, np.zeros(len(f)), beliefs, team.stop)
                    p[cells] = beliefs
                if draws and f[-1] > -np.inf:
                    columns = np.empty((draws, n), np.int64)
                    _walk(w, f, random, columns)
                    states[:, var] = cells[np.arange(n), columns] - self._begin[var]

        team.map(solve, [None], self.seconds)
        return total, p, states

    def log_z(self, theta: Array, team: Team) -> Array:
        return self._solve(theta, team, marginals=False)[0]

    def gradient(self, theta: Array, mu: Array, weights: Array, team: Team, tables: bool = True) -> Array:
        """log Z [examples]; adds the weighted beliefs to mu, without `tables` only at the variables' own entries."""
        log_z, p, _ = self._solve(theta, team, marginals=True)
        weight = np.repeat(np.where(log_z > -np.inf, weights, 0)[self._graph.example], self._graph.card)
        reads = slice(None if tables else self._begin[-1])
        np.add.at(mu, self._address[reads], (self._scale * (weight * p[:-1])[self._reader])[reads])
        return log_z

    def sample(self, theta: Array, n: int, seed: int, team: Team) -> tuple[Array, Array]:
        """(states [n, variables], log Z [examples])."""
        log_z, _, states = self._solve(theta, team, marginals=False, draws=n, seed=seed)
        return states, log_z
