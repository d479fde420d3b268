"""Circuits built by hand, and their answers by enumeration in plain Python."""

import itertools
import math
import operator
from dataclasses import replace

import numpy as np

from fgc.base.arrays import offsets
from fgc.compiler.circuit import Circuit, Gate
from fgc.compiler.graph import tabular
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.options import Options
from fgc.runtime.exact.structures.recognition import structured
from fgc.runtime.exact.tabular_forms import tabular_form

MEMORY = 2**32


def tables(card, factors):
    """(graph, theta) for a list of (scope, table)."""
    start = offsets(np.array([len(scope) for scope, _ in factors], np.int64))
    scope = np.array([v for scope, _ in factors for v in scope], np.int64)
    entries = np.concatenate([[], *(np.ravel(table) for _, table in factors)])
    return tabular(np.array(card), start, scope, entries)


class Builder:
    """Nodes are numbers. Wherever a node is expected, a float stands for a constant."""

    def __init__(self, card, example=None):
        self.card, self.example = list(card), np.array(example or [0] * len(card), np.int32)
        self.own = [np.zeros(k) for k in card]
        self.factors, self.leaves, self.nodes, self.terms, self.required, self.weights = [], [], [], [], [], []
        self.looked_up = []
        self.current = 0  # the example of the next nodes

    def factor(self, scope, table):
        self.factors.append((scope, table))

    def _node(self, gate, constant=0.0, children=()):
        self.nodes.append((gate, constant, children, self.current))
        return len(self.nodes) - 1

    def leaf(self, scope, function):
        states = itertools.product(*(range(self.card[v]) for v in scope))
        self.leaves.append((scope, [float(function(*state)) for state in states]))
        return self._node(Gate.LEAF, len(self.leaves) - 1)

    def gate(self, gate, *children):
        children = [self._node(Gate.CONSTANT, c) if isinstance(c, float) else c for c in children]
        return self._node(gate, children=children)

    def each(self, variables, function=float):
        return [self.leaf([v], function) for v in variables]

    def count(self, variables, state=1):
        return self.gate(Gate.SUM, *self.each(variables, lambda y: y == state))

    def alldiff(self, variables):
        return self.gate(Gate.EQUAL, self.gate(Gate.CLASHES, *self.each(variables)), 0.0)

    def even(self, variables):
        return self.gate(Gate.EQUAL, self.gate(Gate.MODULO, self.count(variables), 2.0), 0.0)

    def lookup(self, table, node):
        self.looked_up.extend(table)
        return self.gate(Gate.LOOKUP, self.gate(Gate.SUM, node, float(len(self.looked_up) - len(table))))

    def weight(self, table, node=0.0):
        """The address of `table[node]`; weights lie at the front of theta."""
        self.weights.extend(table)
        return self.gate(Gate.SUM, node, float(len(self.weights) - len(table)))

    def term(self, factor, address=-1):
        self.terms.append((self._node(Gate.CONSTANT, factor) if isinstance(factor, float) else factor, address))

    def require(self, node):
        self.required.append(node)

    def _graph(self, factors, front):
        graph, theta = tables(self.card, factors)
        moved = {"first": graph.first + len(front), "base": graph.base + len(front)}
        graph = replace(graph, example=self.example, examples=int(self.example.max()) + 1, **moved)
        return graph, np.concatenate([front, theta])

    def problem(self):
        graph, theta = self._graph(self.factors, self.weights)
        theta[graph.first[0] : graph.first[0] + sum(self.card)] = np.concatenate(self.own)
        gate, constant, children, example = zip(*self.nodes, strict=True)
        factor, address = np.array(self.terms, np.int32).reshape(-1, 2).T.copy()
        circuit = Circuit(
            *self._graph(self.leaves, self.looked_up),
            np.array(gate, np.int8),
            np.array(constant, np.float64),
            offsets(np.array([len(row) for row in children])),
            np.array([c for row in children for c in row], np.int32),
            np.array(example, np.int32),
            factor,
            address,
            np.array(self.required, np.int32),
            np.zeros(len(factor), np.int32),
        )
        return Problem(graph, theta, circuit)


_MEANING = {
    Gate.SUM: lambda *x: math.fsum(x) if np.isfinite(x).all() else sum(x),
    Gate.MIN: lambda *x: np.min(x),
    Gate.MAX: lambda *x: np.max(x),
    Gate.CLASHES: lambda *x: len(x) - len(set(x)),
    Gate.MULTIPLY: operator.mul,
    Gate.DIVIDE: operator.truediv,
    Gate.FLOOR_DIVIDE: operator.floordiv,
    Gate.MODULO: operator.mod,
    Gate.POWER: operator.pow,
    Gate.EQUAL: operator.eq,
    Gate.LESS: operator.lt,
    Gate.LESS_EQUAL: operator.le,
    Gate.NOT: operator.not_,
    Gate.NEGATE: operator.neg,
    Gate.ABS: abs,
    Gate.EXP: np.exp,
    Gate.LOG: np.log,
    Gate.SQRT: np.sqrt,
    Gate.IF: lambda a, b, c: b if a else c,
}


def reads(problem, state):
    """(the part of the score that is not in theta, [(entry of theta, its coefficient)]) for one assignment."""
    graph, circuit = problem.graph, problem.circuit
    found = [(at, 1.0) for at in graph.first + state] + list(zip(graph.addresses(state), graph.scale, strict=True))
    if circuit is None:
        return 0.0, found
    leaves, value = circuit.values[circuit.leaves.addresses(state)], []
    for node, (gate, constant) in enumerate(zip(circuit.gate, circuit.constant, strict=True)):
        operands = [value[c] for c in circuit.child[circuit.start[node] : circuit.start[node + 1]]]
        if gate <= Gate.CONSTANT:
            value.append(leaves[int(constant)] if gate == Gate.LEAF else constant)
        else:
            with np.errstate(all="ignore"):
                result = circuit.values[int(operands[0])] if gate == Gate.LOOKUP else _MEANING[gate](*operands)
            value.append(np.float64(result))
    if not all(value[node] for node in circuit.required):
        return -np.inf, found
    terms = list(zip(circuit.factor, circuit.address, strict=True))
    return sum(value[f] for f, a in terms if a < 0), found + [(int(value[a]), value[f]) for f, a in terms if a >= 0]


class Truth:
    """All `states` with their `scores` (over all examples) and probabilities `p`; `log_z`, `mu` and `marginals`."""

    def __init__(self, problem):
        graph, theta = problem.graph, problem.theta
        self.states = np.array(list(itertools.product(*map(range, graph.card))), np.int64)
        read = [reads(problem, state) for state in self.states]
        self.scores = np.array([rest + sum(c * theta[at] for at, c in found) for rest, found in read])
        self.log_z = np.logaddexp.reduce(self.scores)
        self.p = np.exp(self.scores - self.log_z) if self.log_z > -np.inf else np.zeros(len(self.states))
        self._read, self._size = [found for _, found in read], len(theta)
        self.mu = self._sum(self.p)
        self.marginals = np.concatenate(
            [np.bincount(y, self.p, k) for y, k in zip(self.states.T, graph.card, strict=True)]
        )

    def _sum(self, amounts):
        total = np.zeros(self._size)
        for amount, found in zip(amounts, self._read, strict=True):
            for at, coefficient in found if amount else ():
                total[at] += amount * coefficient
        return total

    def covariance(self, direction):
        """(the mean of the direction as a score, the derivative of `mu` along it)."""
        along = np.array([sum(c * direction[at] for at, c in found) for found in self._read])
        return self.p @ along, self._sum(self.p * (along - self.p @ along))


def chain(n, states=2, seed=0, coupling=0.5):
    """A builder with random own scores, and one random table between neighbours."""
    rng, b = np.random.default_rng(seed), Builder([states] * n)
    b.own = list(rng.normal(0, 0.7, (n, states)))
    table = rng.normal(0, coupling, (states, states))
    for v in range(n - 1):
        b.factor([v, v + 1], table)
    return b


def assignment(gain):
    b = Builder([gain.shape[1]] * len(gain))
    b.own = list(gain)
    b.require(b.alldiff(range(len(gain))))
    return b


def matching(problem):
    return structured(problem.graph, problem.circuit, MEMORY)


def latin(n):
    b, cells = Builder([n] * n**2), np.arange(n**2).reshape(n, n)
    for line in [*cells, *cells.T]:
        b.require(b.alldiff(line))
    return b


def queens(n):
    b = Builder([n] * n)
    for slope in (0, 1, -1):
        lines = [b.leaf([v], lambda y, shift=slope * v: y + shift) for v in range(n)]
        b.require(b.gate(Gate.EQUAL, b.gate(Gate.CLASHES, *lines), 0.0))
    return b


def sudoku(clues):
    b = latin(9)
    for box in np.arange(81).reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(9, 9):
        b.require(b.alldiff(box))
    return b.problem().condition(np.array([int(clue) - 1 for clue in clues]))


def random_problem(seed):
    """Nested reductions inside random expressions, with weights, requirements and evidence."""
    rng = np.random.default_rng(seed)
    card = rng.integers(2, 4, 5).tolist()
    b = Builder(card)
    b.own = [rng.normal(size=k) for k in card]
    for v in rng.choice(4, 2):
        b.factor([v, v + 1], rng.normal(size=card[v : v + 2]))

    def leaf(unit):
        return b.leaf(rng.choice(5, rng.integers(1, 3), replace=False), lambda *_: unit * rng.integers(-1, 2))

    def reduction(depth):
        unit = rng.choice([1, 1, 1, 0.5, 0.1, 3])
        terms = [
            expression(depth - 1) if depth and rng.random() < 0.3 else leaf(unit) for _ in range(rng.integers(1, 6))
        ]
        return b.gate(rng.choice([Gate.SUM, Gate.SUM, Gate.MIN, Gate.MAX, Gate.CLASHES]), *terms)

    def expression(depth):
        x = reduction(depth)
        return [
            lambda: b.gate(Gate.MODULO, x, 2.0),
            lambda: b.gate(Gate.LESS_EQUAL, x, 1.0),
            lambda: b.gate(Gate.NOT, b.gate(Gate.EQUAL, x, reduction(0))),
            lambda: b.gate(Gate.MULTIPLY, x, leaf(1)),
            lambda: b.gate(Gate.DIVIDE, b.gate(Gate.POWER, x, 2.0), b.gate(Gate.EXP, b.gate(Gate.ABS, x))),
            lambda: b.gate(Gate.IF, b.gate(Gate.LESS, 0.0, x), b.gate(Gate.LOG, x), b.gate(Gate.NEGATE, x)),
            lambda: b.gate(Gate.SQRT, b.gate(Gate.ABS, b.gate(Gate.FLOOR_DIVIDE, x, 2.0))),
        ][rng.integers(7)]()

    b.term(expression(1))
    count = b.count(rng.choice(5, 3, replace=False))
    b.term(expression(0) if rng.random() < 0.5 else 1.0, b.weight(rng.normal(size=4), count))
    if rng.random() < 0.5:
        b.term(b.lookup(rng.normal(size=4), count))
    if rng.random() < 0.5:
        b.require(expression(0))
    return b.problem().condition(np.where(rng.random(5) < 0.15, rng.integers(0, card), -1))


def expanded(problem):
    return tabular_form(problem, Budget(Options(memory=MEMORY))).problem(problem.theta)
