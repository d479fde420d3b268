"""Bayesian networks in BIF. Names and states are always strings, and tables are taken as they are written."""

from __future__ import annotations

import graphlib
import itertools
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator

import numpy as np
from lark import Token

from fgc.base import limits
from fgc.base.arrays import Array
from fgc.base.errors import DataError, LimitError, ModelWarning, listing, nearest
from fgc.base.files import PathLike, read_text, write_text
from fgc.compiler.network import Network
from fgc.compiler.schema import spelling
from fgc.grammar import bif
from fgc.runtime.formats import networks
from fgc.runtime.formats.bayesian import as_bayesian

_ROUNDING = 0.02  # how far from 1 the sum of a row of rounded probabilities can plausibly be
_BARE = re.compile(r"""([^\s,;{}()|"/]|/(?![/*]))+""")


def read(path: PathLike, encoding: str | None = None) -> Network:
    """Factor v is the table of variable v."""
    return _Reader(os.fspath(path), read_text(path, encoding)).network()


class _Reader:
    def __init__(self, file: str, text: str) -> None:
        self.file = file
        self.variables, self.probabilities = bif.parse(text, file)
        self.room = len(text) + limits.STATES  # entries that the tables may still take, with `default` rows filled in
        self.states: dict[str, dict[str, int]] = {}

    def error(self, message: str, at: Token, hint: str | None = None) -> DataError:
        return DataError(message, hint=hint, file=self.file, row=at.line)

    def network(self) -> Network:
        if not self.variables:
            raise DataError("declares no variable", file=self.file)
        for variable in self.variables:
            self.declare(variable)
        scopes: dict[str, list[str]] = {}
        tables: dict[str, Array] = {}
        for block in self.probabilities:
            scope = self.scope(block)
            if scope[-1] in scopes:
                raise self.error(f"`{scope[-1]}` has a second probability block", block.child)
            scopes[scope[-1]], tables[scope[-1]] = scope, self.table(block, scope)
        for variable, name in zip(self.variables, self.states, strict=True):
            if name not in scopes:
                raise self.error(f"`{name}` has no probability block", variable.name)
        try:
            graphlib.TopologicalSorter({name: scope[:-1] for name, scope in scopes.items()}).prepare()
        except graphlib.CycleError as error:
            raise DataError(f"the network has a cycle: {listing(error.args[1])}", file=self.file) from None
        if odd := [name for name, table in tables.items() if np.abs(table.sum(axis=1) - 1).max() > _ROUNDING]:
            warnings.warn(f"{self.file}: rows of the tables of {listing(odd)} do not sum to 1", ModelWarning, 4)
        number = {name: v for v, name in enumerate(self.states)}
        with np.errstate(divide="ignore"):
            factors = [([number[n] for n in scopes[name]], np.log(tables[name])) for name in self.states]
        labels = tuple(tuple(states) for states in self.states.values())
        return networks.assemble(tuple(self.states), labels, factors, bayesian=True)

    def declare(self, variable: bif.Variable) -> None:
        name, states = variable.name.strip('"'), _items(variable.states, variable.declared)
        if name in self.states:
            raise self.error(f"`{name}` is declared twice", variable.name)
        if len(states) != variable.declared or not states:
            raise self.error(f"`{name}` declares {variable.declared} states, and lists {len(states)}", variable.name)
        self.states[name] = {state: k for k, state in enumerate(states)}
        if len(self.states[name]) < len(states):
            raise self.error(f"`{name}` has the state `{Counter(states).most_common(1)[0][0]}` twice", variable.name)

    def scope(self, block: bif.Probability) -> list[str]:
        scope = [token.strip('"') for token in [*block.parents, block.child]]
        for name, count in Counter(scope).items():
            if name not in self.states:
                raise self.error(f"`{name}` is not a declared variable", block.child, nearest(name, self.states))
            if count > 1:
                raise self.error(f"`{name}` comes twice in one probability block", block.child)
        return scope

    def table(self, block: bif.Probability, scope: list[str]) -> Array:
        """[the parents' states, the last changing fastest; the child's state]."""
        *parents, child = scope
        rows, card = math.prod(len(self.states[parent]) for parent in parents), len(self.states[child])
        self.room -= rows * card
        if self.room < 0:
            raise LimitError(
                f"{self.file}, row {block.child.line}: with the table of `{child}`, the network would have over "
                f"{limits.STATES:,} entries that the file does not list"
            )
        table, default = np.full((rows, card), np.nan), None
        for row in block.rows:
            if row.head.type == "DEFAULT":
                if default is not None:
                    raise self.error(f"the table of `{child}` has two `default` rows", row.head)
                default = self.numbers(row, card)
                continue
            whole = row.head.type == "TABLE"  # in which the child changes slowest
            target = table if whole else table[self.position(row, parents)]
            if not np.isnan(target).all():
                raise self.error(f"this row of the table of `{child}` was given before", row.head)
            target[...] = self.numbers(row, table.size).reshape(card, rows).T if whole else self.numbers(row, card)
        absent = np.isnan(table[:, 0])
        if default is not None:
            table[absent] = default
        elif absent.any():
            combinations = itertools.product(*(self.states[parent] for parent in parents))
            states = next(itertools.islice(combinations, int(absent.argmax()), None))
            lack = f"no row for ({', '.join(states)})" if parents else "no numbers"
            raise self.error(f"the table of `{child}` has {lack}", block.child)
        return table

    def position(self, row: bif.Row, parents: list[str]) -> int:
        states, position = _items(row.states, len(parents)), 0
        if len(states) != len(parents):
            raise self.error(f"this row names {len(states)} states, for {len(parents)} parents", row.head)
        for parent, state in zip(parents, states, strict=True):
            known = self.states[parent]
            if state not in known:
                hint = nearest(state, known) or f"its states are {listing(known)}"
                raise self.error(f"`{state}` is not a state of `{parent}`", row.head, hint)
            position = position * len(known) + known[state]
        return position

    def numbers(self, row: bif.Row, count: int) -> Array:
        try:
            values = np.array(row.numbers.replace(",", " ").split(), np.float64)
        except ValueError as error:
            raise self.error(f"{str(error).rpartition(': ')[2][:40]} is not a number", row.head) from None
        if len(values) != count:
            raise self.error(f"expected {count} probabilities, but found {len(values)}", row.head)
        if not 0 <= values.min() <= values.max() < 1e300:
            raise self.error("a probability must be finite and not negative", row.head)
        return values


def _items(tokens: list[Token], count: int) -> list[str]:
    """A list split by commas, whose items may hold spaces; or, as the format first was, split by spaces."""
    words = [token.strip('"') for token in tokens if token.type != "COMMA"]
    if len(words) == count or (len(words) == len(tokens) and count != 1):
        return words
    groups = itertools.groupby(tokens, lambda token: token.type == "COMMA")
    return [" ".join(token.strip('"') for token in group) for comma, group in groups if not comma]


def write(path: PathLike, network: Network) -> None:
    """The network's distribution. Tables that are not conditional distributions are turned into such."""
    write_text(path, "".join(_lines(as_bayesian(network))))


def _lines(network: Network) -> Iterator[str]:
    names = [_word(name) for name in network.names]
    states = [[_word(spelling(label)) for label in labels] for labels in network.labels]
    yield "network unknown {\n}\n"
    for name, own in zip(names, states, strict=True):
        yield f"variable {name} {{\n  type discrete [ {len(own)} ] {{ {', '.join(own)} }};\n}}\n"
    for (*parents, child), table in networks.factors(network, networks.potentials(network)):
        given = f" | {', '.join(names[parent] for parent in parents)}" if parents else ""
        yield f"probability ( {names[child]}{given} ) {{\n"
        heads = itertools.product(*(states[parent] for parent in parents))
        for head, row in zip(heads, table.reshape(-1, len(states[child])).tolist(), strict=True):
            label = f"({', '.join(head)})" if parents else "table"
            yield f"  {label} {', '.join(map(str, row))};\n"
        yield "}\n"


def _word(text: str) -> str:
    if re.search(r'["\n\r\0]', text):
        raise DataError(f"BIF cannot hold the name {text!r}, which has a quotation mark or a line break")
    return text if _BARE.fullmatch(text) else f'"{text}"'
