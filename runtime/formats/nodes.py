"""The checks that a Bayesian network passes, in whatever format it was written."""

from __future__ import annotations

import graphlib
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Reals
from fgc.base.errors import DataError, LimitError, ModelWarning, listing, nearest
from fgc.compiler.network import ROUNDING, BayesNet, BayesNode

Row = int | None  # of the file, for messages
EXACT = 1e-13  # a row whose sum is this near to 1 keeps its digits


def normalised(table: Reals) -> Reals:
    """A conditional table [rows, states] with each row divided by its sum, if rounding is all that kept it from 1.

    A table with some other row, but for one of zeros, may be a likelihood, and stays as it is.
    """
    sums, states = table.sum(axis=1, keepdims=True), table.shape[1]
    hundredths = np.allclose(table, np.round(table, 2), rtol=0, atol=EXACT)  # each may then be off by 0.005
    slack = max(ROUNDING, min(0.005 * states, 0.1) * hundredths) + EXACT
    if states == 1 or (abs(sums[sums > 0] - 1) > slack).any():
        return table
    return np.asarray(table / np.where((sums > 0) & (abs(sums - 1) > EXACT), sums, 1))


def warn_of_rows(file: str, children: Iterable[str]) -> None:
    warnings.warn(f"{file}: rows of the tables of {listing(children)} do not sum to 1", ModelWarning, 2)


class Builder:
    """A reader declares all the variables, and then gives each one's table. `block` is the format's word for one."""

    def __init__(self, file: str, characters: int, block: str) -> None:
        self.file, self._block = file, block
        self.states: dict[str, dict[str, int]] = {}
        self._room = characters + limits.STATES  # entries that the tables may still take, where a file abridges them
        self._rows: dict[str, Row] = {}
        self._nodes: dict[str, BayesNode] = {}

    def error(self, message: str, row: Row, hint: str | None = None) -> DataError:
        return DataError(message, hint=hint, file=self.file, row=row)

    def not_chance(self, name: str, kind: str, row: Row) -> DataError:
        return self.error(f"`{name}` is of the kind `{kind}`, and fgc reads only discrete chance nodes", row)

    def declare(self, name: str, states: Sequence[str], row: Row) -> None:
        if name in self.states:
            raise self.error(f"`{name}` is declared twice", row)
        if not (name and states):
            raise self.error(f"`{name}` has no states" if name else "this variable has no name", row)
        self.states[name], self._rows[name] = {state: k for k, state in enumerate(states)}, row
        if len(self.states[name]) < len(states):
            raise self.error(f"`{name}` has the state `{Counter(states).most_common(1)[0][0]}` twice", row)

    def shape(self, child: str, parents: Sequence[str], row: Row) -> tuple[int, int]:
        """The shape of a table which is about to be read."""
        for name, count in Counter([*parents, child]).items():
            if name not in self.states:
                raise self.error(f"`{name}` is not a declared variable", row, nearest(name, self.states))
            if count > 1:
                raise self.error(f"`{name}` comes twice in one {self._block}", row)
        if child in self._nodes:
            raise self.error(f"`{child}` has a second {self._block}", row)
        shape = math.prod(len(self.states[parent]) for parent in parents), len(self.states[child])
        self._room -= math.prod(shape)
        if self._room < 0:
            raise LimitError(
                f"{self.file}, row {row}: with the table of `{child}`, the network would have over "
                f"{limits.STATES:,} entries that the file does not list"
            )
        return shape

    def position(self, name: str, state: str, row: Row) -> int:
        if state not in (known := self.states[name]):
            hint = nearest(state, known) or f"its states are {listing(known)}"
            raise self.error(f"`{state}` is not a state of `{name}`", row, hint)
        return known[state]

    def numbers(self, text: str, count: int, row: Row) -> Reals:
        try:
            values = np.array(text.replace(",", " ").split(), np.float64)
        except ValueError as error:
            raise self.error(f"{str(error).rpartition(': ')[2][:40]} is not a number", row) from None
        if len(values) != count:
            hint = "a decimal mark is a point" if len(text.split()) == count else None
            raise self.error(f"expected {count} probabilities, but found {len(values)}", row, hint)
        if not 0 <= values.min() <= values.max() < 1e300:
            raise self.error("a probability must be finite and not negative", row)
        return values

    def add(self, child: str, parents: Sequence[str], table: Reals) -> None:
        self._nodes[child] = BayesNode(child, tuple(self.states[child]), tuple(parents), normalised(table))

    def add_listed(self, child: str, parents: Sequence[str], text: str, row: Row) -> None:
        """A table that is written out, with the child changing fastest and then the last parent."""
        shape = self.shape(child, parents, row)
        self.add(child, parents, self.numbers(text, math.prod(shape), row).reshape(shape))

    def finish(self) -> BayesNet:
        if not self.states:
            raise self.error("declares no variable", None)
        for name in (name for name in self.states if name not in self._nodes):
            raise self.error(f"`{name}` has no {self._block}", self._rows[name])
        nodes = tuple(self._nodes[name] for name in self.states)
        try:
            graphlib.TopologicalSorter({node.name: node.parents for node in nodes}).prepare()
        except graphlib.CycleError as error:
            raise self.error(f"the network has a cycle: {listing(error.args[1])}", None) from None
        if odd := [node.name for node in nodes if np.abs(node.table.sum(axis=1) - 1).max() > ROUNDING]:
            warn_of_rows(self.file, odd)
        return nodes
