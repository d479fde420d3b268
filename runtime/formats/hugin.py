"""Bayesian networks in Hugin's NET language, which SamIam, bnlearn, pgmpy and pyAgrum write too."""

from __future__ import annotations

import itertools
import os
import re
import warnings
from typing import Any, NamedTuple

from lark import Token

from fgc.base.errors import DataError, ModelWarning
from fgc.base.files import PathLike, read_text
from fgc.compiler.network import BayesNet
from fgc.grammar.lalr import parsed
from fgc.runtime.formats.nodes import Builder

_WORDS = {"NAME": "a name", "QUOTED": "a string", "WORD": "a value", "RUN": "a value"}


class _Block(NamedTuple):
    words: list[str]  # such as `discrete node rain`
    row: int
    family: list[Token]  # of a potential
    attributes: dict[str, list[Token]]  # each without its brackets
    inner: list[Any]

    @staticmethod
    def of(tree: Any) -> _Block:
        words, family, *parts = tree.children
        attributes = {str(part.children[0]): part.children[1:] for part in parts if part.data == "attribute"}
        inner = [part for part in parts if part.data == "block"]
        return _Block(list(map(str, words.children)), words.children[0].line, family.children, attributes, inner)


def read(path: PathLike, encoding: str | None = None) -> BayesNet:
    file, text = os.fspath(path), read_text(path, encoding)
    if found := re.search(r"(?m)^[ \t]*instance\s+\w+\s*:", text):
        message = "has instances of classes, which fgc does not read"
        row = text.count("\n", 0, found.start()) + 1
        raise DataError(message, hint="have Hugin make a flat network of it", file=file, row=row)
    net, blocks = Builder(file, len(text), "potential"), list(map(_Block.of, parsed("hugin.lark", text, file, _WORDS)))
    if len(blocks) == 1 and blocks[0].words[0] == "class":
        blocks = list(map(_Block.of, blocks[0].inner))
    for block in (block for block in blocks if block.words[0] not in ("net", "potential")):
        words = block.words[1:] if block.words[0] == "discrete" else block.words
        if words and words[0] in ("continuous", "decision", "utility", "function"):
            raise net.not_chance(block.words[-1], " ".join(block.words[:-1]), block.row)
        if len(words) != 2 or words[0] != "node":
            raise net.error(f"expected `node` and a name of one word, but found `{' '.join(words)[:60]}`", block.row)
        net.declare(words[1], _states(block), block.row)
    for block in (block for block in blocks if block.words[0] == "potential"):
        _potential(net, block)
    return net.finish()


def _items(tokens: list[Token]) -> list[str]:
    each = ([re.sub(r'\\(["\\])', r"\1", token[1:-1])] if token.type == "QUOTED" else token.split() for token in tokens)
    return list(itertools.chain.from_iterable(each))


def _states(node: _Block) -> list[str]:
    """Hugin leaves the labels of a numbered or interval node empty. Its values then name the states."""
    labels, values = (_items(node.attributes.get(name, [])) for name in ("states", "state_values"))
    subtype = _items(node.attributes.get("subtype", []))
    if subtype == ["interval"]:
        values = [f"{low} - {high}" for low, high in itertools.pairwise(values)]
    elif subtype == ["boolean"]:
        values = ["false", "true"]
    labels = labels or [""] * len(values)
    return [label or (values[k] if len(values) == len(labels) else str(k)) for k, label in enumerate(labels)]


def _potential(net: Builder, block: _Block) -> None:
    children = _items(list(itertools.takewhile(lambda token: token.type != "BAR", block.family)))
    if len(children) != 1:
        raise net.error(f"a potential is of one variable, and this one has {len(children)}", block.row)
    child, parents = children[0], _items(block.family[len(children) + 1 :])
    if block.attributes.get("model_data"):
        message = f"the table of `{child}` is given by an expression, which fgc does not work out"
        if "data" not in block.attributes:
            raise net.error(message, block.row, "have Hugin generate its table, and save that")
        warnings.warn(f"{net.file}: {message}; the numbers beside it are taken", ModelWarning, 2)
    net.add_listed(child, parents, " ".join(block.attributes.get("data", [])), block.row)
