"""Bayesian networks in BIF. Names and states are always strings, and tables are taken as they are written."""

from __future__ import annotations

import itertools
import math
import os
import re
import unicodedata
import warnings
from collections.abc import Container, Iterator, Sequence
from urllib.parse import quote, unquote

import numpy as np
from lark import Token

from fgc.base.arrays import Reals
from fgc.base.errors import ModelWarning, listing
from fgc.base.files import PathLike, read_text, write_text
from fgc.compiler.network import BayesNet, BayesNode
from fgc.grammar import bif
from fgc.runtime.formats import xml_formats
from fgc.runtime.formats.fg import Names
from fgc.runtime.formats.nodes import Builder

# What both pyAgrum and pgmpy read. Neither takes quotes.
_KEYWORDS = ("network", "variable", "probability", "property", "type", "discrete", "table", "default")
_NAME = re.compile(r"([A-Za-z_]|[0-9]+[A-DF-Za-df-z_])[\w.-]*", re.ASCII)
_STATE = re.compile(rf"{_NAME.pattern}|-?[0-9]+", re.ASCII)
_SIGNS = str.maketrans({"<": " lt ", ">": " gt ", "=": " eq ", "+": " plus ", "ß": "ss"})
_ORIGINALS = re.compile(r'property fgc_(name|states) = "([^"]*)";')  # pairs `respelt=original`, percent-encoded
_PADDING = "impossible"  # pyAgrum wants two states at least


def read(path: PathLike, encoding: str | None = None) -> BayesNet:
    file, text = os.fspath(path), read_text(path, encoding)
    if text.lstrip().startswith("<"):  # Weka and JavaBayes give XMLBIF this ending too
        return xml_formats.parse(text, file)
    (variables, probabilities), net = bif.parse(text, file), Builder(file, len(text), "probability block")
    for variable in variables:
        name, states = _joined(variable.name), _items(variable.states, variable.declared)
        if len(states) != variable.declared:
            raise net.error(f"`{name}` declares {variable.declared} states, and lists {len(states)}", variable.row)
        net.declare(name, states, variable.row)
    for block in probabilities:
        child, *parents = _family(block.family, net.states)
        net.add(child, parents, _table(net, block, child, parents))
    return _restored(net.finish(), variables)


def _joined(words: Sequence[Token]) -> str:
    return " ".join(word.strip('"') for word in words)


def _groups(tokens: list[Token]) -> list[list[Token]]:
    marks = itertools.groupby(tokens, lambda token: token.type in ("COMMA", "BAR"))
    return [list(group) for is_mark, group in marks if not is_mark]


def _items(tokens: list[Token], count: int) -> list[str]:
    """A list split by commas, whose items may hold spaces; or, as the format first was, split by spaces."""
    words = [token.strip('"') for token in tokens if token.type != "COMMA"]
    if len(words) == count or (len(words) == len(tokens) and count != 1):
        return words
    return list(map(_joined, _groups(tokens)))


def _family(tokens: list[Token], declared: Container[str]) -> list[str]:
    """The child and its parents. Words that follow each other are one name if it is declared, or if none of them is."""
    names = []
    for group in _groups(tokens):
        whole, words = _joined(group), [word.strip('"') for word in group]
        names += [whole] if whole in declared or not any(word in declared for word in words) else words
    return names


def _table(net: Builder, block: bif.Probability, child: str, parents: list[str]) -> Reals:
    rows, card = net.shape(child, parents, block.row)
    table, default = np.full((rows, card), np.nan), None
    for head, states, numbers in block.rows:
        if head.type == "DEFAULT":
            if default is not None:
                raise net.error(f"the table of `{child}` has two `default` rows", head.line)
            default = net.numbers(numbers, card, head.line)
            continue
        whole = head.type == "TABLE"  # in which the child changes slowest
        target = table if whole else table[_position(net, parents, _items(states, len(parents)), head.line)]
        if not (np.isnan(table).all() if whole else math.isnan(target[0])):
            raise net.error(f"this row of the table of `{child}` was given before", head.line)
        values = net.numbers(numbers, target.size, head.line)
        target[...] = values.reshape(card, rows).T if whole else values
    absent = np.isnan(table[:, 0])
    if default is not None:
        table[absent] = default
    elif absent.any():
        combinations = itertools.product(*(net.states[parent] for parent in parents))
        first = next(itertools.islice(combinations, int(absent.argmax()), None))
        lack = f"no row for ({', '.join(first)})" if parents else "no numbers"
        raise net.error(f"the table of `{child}` has {lack}", block.row)
    return table


def _position(net: Builder, parents: list[str], states: list[str], row: int | None) -> int:
    if len(states) != len(parents):
        raise net.error(f"this row names {len(states)} states, for {len(parents)} parents", row)
    position = 0
    for parent, state in zip(parents, states, strict=True):
        position = position * len(net.states[parent]) + net.position(parent, state, row)
    return position


def _restored(nodes: BayesNet, variables: list[bif.Variable]) -> BayesNet:
    """The network with the names and states that `write` respelt.

    Whatever an edit of the file has made clash stays as it is.
    """

    def originals(variable: bif.Variable, kind: str) -> dict[str, str]:
        lists = [pairs for own, pairs in _ORIGINALS.findall("".join(variable.properties)) if own == kind]
        return {pair.partition("=")[0]: unquote(pair.partition("=")[2]) for pair in " ".join(lists).split()}

    if not any(variable.properties for variable in variables):
        return nodes
    each = list(zip(nodes, variables, strict=True))
    names = {node.name: originals(variable, "name").get(node.name) or node.name for node, variable in each}
    if len(set(names.values())) < len(names):
        names = {name: name for name in names}
    restored, with_children = [], {parent for node in nodes for parent in node.parents}
    for node, variable in each:
        spelt, table = originals(variable, "states"), node.table
        states = tuple(spelt.get(state, state) for state in node.states)
        if len(states) == 2 and not (states[1] or table[:, 1].any() or node.name in with_children):
            states, table = states[:1], table[:, :1]
        elif len(set(states)) < len(states) or spelt.get(_PADDING) == "":
            states = node.states
        restored.append(BayesNode(names[node.name], states, tuple(map(names.__getitem__, node.parents)), table))
    return tuple(restored)


def write(path: PathLike, nodes: BayesNet) -> None:
    """Writes BIF in the simple form that other programs read. A name or state that they would refuse is respelt."""
    names = _respelt([node.name for node in nodes], _NAME)
    states = {node.name: _respelt(node.states, _STATE) for node in nodes}
    write_text(path, "".join(_lines(nodes, names, states)))
    changed = {f"{old} as {new}": 0 for words in (names, *states.values()) for old, new in words.items() if old != new}
    if changed:
        message = f"{os.fspath(path)} spells {listing(changed, 4)}, for other programs; fgc reads back the originals"
        warnings.warn(message, ModelWarning, 2)


def _respelt(words: Sequence[str], allowed: re.Pattern[str]) -> dict[str, str]:
    kept = {word for word in words if allowed.fullmatch(word) and word not in _KEYWORDS}
    names = Names([*_KEYWORDS, _PADDING, *kept])

    def respelt(word: str) -> str:
        letters = unicodedata.normalize("NFKD", re.sub(r"(?<!\w)-(?=[0-9])", " minus ", word).translate(_SIGNS))
        return "_".join(re.findall(r"\w+", "".join(c for c in letters if not unicodedata.combining(c)), re.ASCII))

    return {word: word if word in kept else names.new(respelt(word)) for word in words}


def _lines(nodes: BayesNet, names: dict[str, str], states: dict[str, dict[str, str]]) -> Iterator[str]:
    yield "network unknown {\n}\n"
    for node in nodes:
        own = {new: old for old, new in states[node.name].items()}
        if len(own) == 1:
            own[_PADDING + "_" * (_PADDING in own)] = ""
        yield f"variable {names[node.name]} {{\n  type discrete [ {len(own)} ] {{ {', '.join(own)} }};\n"
        for kind, words in (("name", {names[node.name]: node.name}), ("states", own)):
            if pairs := [f"{new}={quote(old, safe='')}" for new, old in words.items() if new != old]:
                yield f'  property fgc_{kind} = "{" ".join(pairs)}";\n'
        yield "}\n"
    for node in nodes:
        parents = [parent for parent in node.parents if len(states[parent]) > 1]
        given = f" | {', '.join(names[parent] for parent in parents)}" if parents else ""
        yield f"probability ( {names[node.name]}{given} ) {{\n"
        heads = itertools.product(*(states[parent].values() for parent in parents))
        for head, row in zip(heads, node.table.tolist(), strict=True):
            label = f"({', '.join(head)})" if parents else "table"
            yield f"  {label} {', '.join(map(str, row + [0.0] * (len(row) == 1)))};\n"
        yield "}\n"
