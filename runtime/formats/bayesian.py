"""Any network as a Bayesian network with the same distribution.

Eliminating v from the product of the tables that hold it leaves a message over their other variables, and
p(v | those variables) is that product over the message. A table that already is such a distribution has the message 1.
Those are taken first and as they stand, so a Bayesian network keeps its arcs; any other may gain some.
"""

from __future__ import annotations

import heapq
import math

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Reals
from fgc.base.errors import ImpossibleError, LimitError
from fgc.compiler.network import Network
from fgc.runtime.formats import networks

_TOLERANCE = 1e-6  # published tables have about seven digits


def as_bayesian(network: Network) -> Network:
    """Factor v of the result is the distribution of variable v."""
    return _Elimination(network).run()


class _Elimination:
    def __init__(self, network: Network) -> None:
        self.network, self.card = network, [len(labels) for labels in network.labels]
        self.factors: list[networks.Factor] = []
        self.holding: list[set[int]] = [set() for _ in self.card]  # for each variable, the factors left that have it
        for scope, table in networks.factors(network, network.log_values):
            self.add(scope, table)

    def add(self, scope: list[int], table: Reals) -> None:
        if table.max() == -np.inf:
            raise ImpossibleError("the model forbids every state, so it has no distribution to write")
        for variable in scope:
            self.holding[variable].add(len(self.factors))
        self.factors.append((scope, table))

    def run(self) -> Network:
        conditionals: dict[int, networks.Factor] = {}
        priority = [self.priority(variable) for variable in range(len(self.card))]
        waiting, room = sorted(priority), len(self.network.log_values) + limits.STATES
        while waiting:
            entry = heapq.heappop(waiting)
            inexact, size, variable = entry
            if variable in conditionals or entry != priority[variable]:
                continue
            room -= size
            if room < 0:
                raise LimitError(
                    f"as a Bayesian network, this model needs tables of over {limits.STATES:,} entries",
                    hint="a .uai file holds its tables as they are",
                )
            conditionals[variable] = self.eliminate(variable, normalise=inexact)
            for parent in conditionals[variable][0][:-1]:
                priority[parent] = self.priority(parent)
                heapq.heappush(waiting, priority[parent])
        in_order = [conditionals[variable] for variable in range(len(self.card))]
        return networks.assemble(self.network.names, self.network.labels, in_order, bayesian=True)

    def family(self, variable: int) -> list[int]:
        others = {other: None for f in sorted(self.holding[variable]) for other in self.factors[f][0]}
        return [*(other for other in others if other != variable), variable]

    def priority(self, variable: int) -> tuple[bool, int, int]:
        return not self.is_leaf(variable), math.prod(self.card[v] for v in self.family(variable)), variable

    def is_leaf(self, variable: int) -> bool:
        if len(self.holding[variable]) != 1:
            return False
        scope, _ = self.factors[min(self.holding[variable])]
        if self.network.bayesian and scope[-1] != variable:
            return False
        return bool(np.abs(np.logaddexp.reduce(self.product(variable), axis=1)).max() < _TOLERANCE)

    def product(self, variable: int) -> Reals:
        """[the states of the rest of its family, its own], in logs."""
        family = [v for v in self.family(variable) if self.card[v] > 1]  # numpy allows only so many axes
        total = np.zeros([self.card[v] for v in family])
        for f in self.holding[variable]:
            scope = [v for v in self.factors[f][0] if self.card[v] > 1]
            table = self.factors[f][1].reshape([self.card[v] for v in scope])
            aligned = table.transpose(np.argsort([family.index(v) for v in scope]))
            total += aligned.reshape([self.card[v] if v in scope else 1 for v in family])
        return total.reshape(-1, self.card[variable])

    def eliminate(self, variable: int, *, normalise: bool) -> networks.Factor:
        family, table = self.family(variable), self.product(variable)
        for parent in family[:-1]:
            self.holding[parent] -= self.holding[variable]
        if normalise:
            message = np.logaddexp.reduce(table, axis=1)
            self.add(family[:-1], message)
            table[message == -np.inf] = 0  # parents' states that never occur: any distribution will do
            table -= np.logaddexp.reduce(table, axis=1, keepdims=True)
        return family, table
