"""Models that are nothing but tables, as files hold them: any network of factors, and a Bayesian network."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Integers, Reals, offsets
from fgc.compiler.schema import Label

ROUNDING = 0.02  # how far from 1 the sum of a row of rounded probabilities can plausibly be
_LARGEST = 100.0  # of the logarithms that can be taken for rows of counts


@dataclass(frozen=True)
class Network:
    """Factor f is over the variables `scope[start[f]:start[f + 1]]`, which may be none.

    Its table is `log_values[table_start[f]:table_start[f + 1]]`, the last variable changing fastest; zero is -inf.
    If `bayesian`, each table is the distribution of its last variable given the others.
    """

    names: tuple[str, ...]
    labels: tuple[tuple[Label, ...] | range, ...]  # for each variable
    start: Integers
    scope: Integers
    table_start: Integers
    log_values: Reals
    bayesian: bool = False

    @cached_property
    def is_directed(self) -> bool:
        """Whether it is `bayesian`, with one table for each variable and no cycle."""
        if not (self.bayesian and len(self.start) - 1 == len(self.names) and (np.diff(self.start) > 0).all()):
            return False
        families = [family.tolist() for family in np.split(self.scope, self.start[1:-1])][: len(self.names)]
        parents = {family[-1]: family[:-1] for family in families}
        try:
            graphlib.TopologicalSorter(parents).prepare()
        except graphlib.CycleError:
            return False
        fits = max(map(len, families), default=0) <= limits.AXES and self.log_values.max(initial=0) < _LARGEST
        return bool(len(parents) == len(self.names) and fits)

    @cached_property
    def is_normalised(self) -> bool:
        """Whether it is directed, and each row of its tables sums to 1 as nearly as rounded probabilities do."""
        if not (self.is_directed and self.names):
            return False
        card = np.array([len(self.labels[child]) for child in self.children])
        rows = offsets(card.repeat(np.diff(self.table_start) // card))
        return bool(abs(np.add.reduceat(np.exp(self.log_values), rows[:-1]) - 1).max() <= ROUNDING)

    @property
    def children(self) -> list[int]:
        """The last variable of each table."""
        return list(self.scope[self.start[1:] - 1].tolist())

    def with_tables(self, tables: Iterable[Reals]) -> Network:
        """The network with those probabilities, one array for each factor."""
        with np.errstate(divide="ignore"):
            return replace(self, log_values=np.log(np.concatenate([table.ravel() for table in tables])))


@dataclass(frozen=True, eq=False)
class BayesNode:
    """A variable of a Bayesian network, with its conditional probability table as the file has it."""

    name: str
    states: tuple[str, ...]
    parents: tuple[str, ...]
    table: Reals  # [the parents' states, the last changing fastest; its own state]


BayesNet = tuple[BayesNode, ...]  # in the file's order, so a parent may come after its child; there is no cycle
