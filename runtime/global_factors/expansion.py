"""A problem with a circuit as a tabular graph, for exact DP, belief propagation and mini-buckets.

Each reduction becomes a chain of counter variables, numbered after the model's own, and joined by factors that are 0
where `counter[k + 1] = move(counter[k], term k)` and -inf elsewhere. Each term of the circuit becomes a table over the
last counters and the variables that it reads; a short one may be a table over its variables alone. The counters are
functions of the model's variables, so log Z, marginals, the best states and samples of the model are those of the
expanded graph, cut to its first variables.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Flags, Integers, Reals, distinct, offsets, owners, runs
from fgc.base.errors import LimitError, amount
from fgc.compiler.circuit import Circuit, Gate
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem, TabularForm
from fgc.runtime.core.circuits import fault
from fgc.runtime.core.refusals import beside_a_tree
from fgc.runtime.global_factors.automata import CounterChain, row_classes, too_large
from fgc.runtime.global_factors.constraints import REQUIRE, pairwise
from fgc.runtime.global_factors.short import ShortRoots
from fgc.runtime.global_factors.tabulation import CounterTable, Tabulation, alphabet
from fgc.runtime.global_factors.templates import groups, leaf_tables, templates

_BYTES = 32  # for each new entry of theta: it is held here, in a theta, in an engine and in its beliefs
_SMALL_BYTES = 2**29  # of tables that may stand in for all the counters

View = tuple[AnyIntegers, Array]  # variables [..., slots], and a table with an axis for each slot


class _Draft:
    """The new variables, factors and entries of theta. Transition tables are only listed until all fit."""

    def __init__(self, graph: Graph, circuit: Circuit, size: int, memory: int) -> None:
        self.circuit, self.size, self._memory, self._begin = circuit, size, memory, size
        self.card, self.first, self.example = [graph.card], [graph.first], [graph.example]
        self.factors: list[
            tuple[AnyIntegers, Integers, Integers | int]
        ] = []  # variables [factors, slots], strides, bases
        self.outputs = [np.full(graph.factors, -1)]
        self.moves: dict[tuple[tuple[int, ...], bytes], tuple[int, Integers]] = {}  # base, and each row's allowed entry
        self.tables: list[tuple[int, Reals, int]] = []  # base, (coefficient, address) for each entry, origin
        self._variables = graph.variables

    def with_counters(self) -> _Draft:
        circuit = self.circuit
        if circuit.has_trees:
            raise beside_a_tree()
        if not len(circuit.factor) + len(circuit.required):
            return self
        tables, number = leaf_tables(circuit.leaves, circuit.values)
        self._alphabet = functools.cache(lambda k: alphabet(tables[k]))
        for template in templates(circuit, number):
            self._template, self._tabulation = template, Tabulation(template, self._alphabet, circuit.values)
            self._counters: dict[int, View] = {}
            for node, chain in self._tabulation.chains.items():
                self._add_chain(node, chain)
            for root in self._tabulation.roots:
                self._add_root(root)
        return self

    def with_tables(self, short: ShortRoots, chosen: Flags) -> _Draft:
        """The draft with those roots as tables over their variables. They leave the circuit."""
        self._check(int(short.entries[chosen].sum()))
        for var, stride, values, origin in short.tables(chosen):
            base, sizes = self._reserve(len(values)), stride[:, -1] * self.circuit.leaves.card[var[:, -1]]
            self.tables.append((base, values, origin))
            self.factors.append((var, stride, base + offsets(sizes)[:-1]))
            self.outputs.append(np.full(len(var), -1))
        self.circuit = short.without(chosen)
        return self

    def _check(self, entries: int) -> None:
        need = _BYTES * (self.size - self._begin + entries)
        if need > self._memory:
            raise too_large(f"needs at least {amount(need)} for its counters, which is more than `memory`")

    def _reserve(self, entries: int) -> int:
        self._check(entries)
        self.size += entries
        return self.size - entries

    def _new_variables(self, card: Integers) -> Integers:
        """[instances, len(card)]."""
        instances = len(self._template.example)
        base = self._reserve(instances * int(card.sum()))
        self.card.append(np.tile(card, instances))
        self.first.append(base + offsets(self.card[-1])[:-1])
        self.example.append(np.repeat(self._template.example, len(card)))
        self._variables += instances * len(card)
        return np.arange(self._variables - instances * len(card), self._variables).reshape(instances, len(card))

    def _add_factors(self, var: AnyIntegers, shape: tuple[int, ...], base: int) -> None:
        self.factors.append((var.reshape(-1, len(shape)), np.cumprod([1, *shape[:0:-1]])[::-1], base))

    def _add_function(self, inputs: list[AnyIntegers], table: Integers, output: Integers, states: int) -> None:
        """Factors that say `output = table[inputs]`, where the output has at most that many states."""
        shape = (*table.shape, states)
        key = (shape, table.tobytes())
        if key not in self.moves:
            self.moves[key] = self._reserve(math.prod(shape)), np.arange(table.size) * states + table.ravel()
        self._add_factors(np.concatenate([*inputs, output[..., None]], axis=-1), shape, self.moves[key][0])
        self.outputs.append(output.ravel())

    def _leaves(self, nodes: Integers) -> View:
        """The view of leaves with one table.

        It has their variables [instances, nodes, slots], and the number of each entry's value.
        """
        number = self._alphabet(int(self._template.constant[nodes[0]]))[1]
        return self.circuit.leaves.var[self._template.slots[:, nodes, None] + np.arange(number.ndim)], number

    def _spread(self, table: CounterTable) -> View:
        """The table over the variables [instances, 1, slots] that its sources read."""
        views = [self._counters.get(node) or self._leaves(np.array([node])) for node in table.sources]
        if not views:
            return self._new_variables(np.ones(1, np.int64))[:, None], table.values[None]
        self._check(math.prod(number.size for _, number in views))
        values = table.values[np.ix_(*(number.ravel() for _, number in views))]
        shape = [size for _, number in views for size in number.shape]
        return np.concatenate([var for var, _ in views], axis=-1), values.reshape(*shape, *values.shape[len(views) :])

    def _add_chain(self, node: int, chain: CounterChain) -> None:
        counter, terms = self._new_variables(chain.card), self._template.children(node)[chain.terms]
        self._counters[node] = counter[:, None, -1:], chain.outcome
        for steps in groups(chain.move):
            move, term = chain.moves[chain.move[steps[0]]], terms[steps[0]]
            if self._template.gate[term] == Gate.LEAF:
                var, number = self._leaves(terms[steps])
            else:
                table = self._tabulation.table(term)
                var, number = self._spread(replace(table, values=alphabet(table.values)[1]))
                var = np.repeat(var, len(steps), axis=1)
            states, (letters, letter) = int(move.max()) + 1, row_classes(move.T)
            if number.size > 2 * len(letters) and states > 2:
                # A variable for the term's effect, so that no table is as large as the term's times the counter's.
                effect = self._new_variables(np.full(len(steps), len(letters)))
                self._add_function([var], letter[number], effect, len(letters))
                var, number = effect[..., None], letters
            self._check(len(move) * number.size)
            self._add_function([counter[:, steps, None], var], move[:, number], counter[:, steps + 1], states)

    def _add_root(self, root: int) -> None:
        var, values = self._spread(self._tabulation.table(root))
        if self._template.gate[root] == REQUIRE:
            values = np.stack([values, np.full(values.shape, -1.0)], axis=-1)
        self._add_table(var, values, int(self._template.constant[root]))

    def _add_table(self, var: AnyIntegers, values: Reals, origin: int) -> None:
        """`values` is [the slots' states..., (coefficient, address)]."""
        base = self._reserve(values.size // 2)
        self.tables.append((base, values.reshape(-1, 2), origin))
        self._add_factors(var, values.shape[:-1], base)
        self.outputs.append(np.full(len(self.factors[-1][0]), -1))

    def joined(self, graph: Graph) -> Graph:
        """The graph with the new variables and factors. Slots of a factor that are one variable become its diagonal."""
        if not self.factors:
            return graph
        arity = np.concatenate([np.full(len(var), var.shape[1]) for var, _, _ in self.factors])
        var = np.concatenate([var.ravel() for var, _, _ in self.factors])
        stride = np.concatenate([np.broadcast_to(stride, var.shape).ravel() for var, stride, _ in self.factors])
        base = np.concatenate([np.full(len(var), base) for var, _, base in self.factors])
        owner = owners(offsets(arity))
        kept, slot = distinct([owner, var])
        wider = replace(
            graph,
            card=np.concatenate(self.card, dtype=np.int32),
            first=np.concatenate(self.first, dtype=np.int64),
            example=np.concatenate(self.example, dtype=np.int32),
        )
        return wider.extended(offsets(np.bincount(owner[kept])), var[kept], np.bincount(slot, stride).astype(int), base)


def _drafted(graph: Graph, circuit: Circuit, size: int, memory: int) -> _Draft:
    """Counters, but for the roots that tables serve better; else all tables, or inequalities for an `alldiff`."""
    short = ShortRoots(circuit)
    table, chosen = _BYTES * short.entries.sum(), short.preferred()
    small = table <= min(memory, _SMALL_BYTES)
    chosen &= _BYTES * short.entries[chosen].sum() <= memory
    try:
        room = min(memory, int(max(table, _SMALL_BYTES // 32))) if small else memory
        return _Draft(graph, circuit, size, room).with_tables(short, chosen).with_counters()
    except LimitError:
        if small:
            return _Draft(graph, circuit, size, memory).with_tables(short, np.ones_like(chosen))
        if (relaxed := pairwise(circuit, memory)) is None:
            raise
        return _Draft(graph, relaxed, size, memory).with_counters()


class Expansion(TabularForm):
    """`graph` is the expanded graph. It depends on no number in the problem's theta, only on its length.

    The model's variables and factors keep their numbers, and their entries of theta their places.
    """

    def __init__(self, problem: Problem, memory: int) -> None:
        assert problem.circuit is not None
        self._circuit, self._size = problem.circuit, len(problem.theta)
        draft = _drafted(problem.graph, problem.circuit, self._size, memory)
        self.graph = draft.joined(problem.graph)
        self.output = np.concatenate(draft.outputs)  # [factors]: the variable that it defines, at stride 1, or -1
        self.size, self._fixed = draft.size, np.zeros(draft.size)
        for (shape, _), (base, allowed) in draft.moves.items():
            self._fixed[base : base + math.prod(shape)] = -np.inf
            self._fixed[base + allowed] = 0

        # The terms' entries: theta[at] = coefficient, or coefficient * theta[address].
        lengths = np.array([len(entries) for _, entries, _ in draft.tables], np.int64)
        at = runs(np.array([base for base, _, _ in draft.tables], np.int64), lengths)
        coefficient, address = np.concatenate([np.zeros((0, 2)), *(entries for _, entries, _ in draft.tables)]).T
        weighted = (address >= 0) & np.isfinite(coefficient)
        faulty = ~weighted & ~((address == -1) & (coefficient < np.inf))
        self._at, self._coefficient, self._address = at[weighted], coefficient[weighted], address[weighted].astype(int)
        self._fixed[at] = np.where(faulty, -np.inf, coefficient)
        self._terms, self.faults = at, at[faulty]
        self._origin = np.repeat([origin for _, _, origin in draft.tables], lengths)[faulty]
        self._subscript = np.isnan(address[faulty])

    def theta(self, theta: Reals) -> Reals:
        """The expanded theta. It forbids the `faults`: the entries where a term is NaN or +inf."""
        expanded = self._fixed.copy()
        expanded[: self._size] = theta
        expanded[self._at] = self._coefficient * theta[self._address]
        return expanded

    def mu(self, beliefs: Reals) -> Reals:
        mu: Reals = beliefs[: self._size] + np.bincount(
            self._address, self._coefficient * beliefs[self._at], self._size
        )
        return mu

    def probe(self, theta: Reals) -> Reals:
        """An expanded theta that scores a state which nothing else forbids by the number of its faults."""
        probe = np.where(self.theta(theta) > -np.inf, 0, -np.inf)
        probe[self.faults] = 1
        return probe

    def check(self, reached: Integers) -> None:
        """Raises the ModelError of a fault, if any is among the entries of the expanded theta that are `reached`."""
        for k in np.flatnonzero(np.isin(self.faults, reached))[:1]:
            raise fault(self._circuit, self._origin[k], subscript=self._subscript[k])

    def split(self, theta: Reals) -> tuple[Reals, Reals]:
        """The expanded theta in two parts: (the counters' transitions, the terms)."""
        transitions, terms = self.theta(theta), np.zeros(self.size)
        terms[self._terms], transitions[self._terms] = transitions[self._terms], 0
        transitions[: self._size] = 0
        return transitions, terms
