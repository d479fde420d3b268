"""Bayesian networks in XMLBIF 0.3 and in GeNIe's XDSL. The root element tells them apart."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.parsers import expat

import numpy as np

from fgc.base.errors import DataError, ModelWarning
from fgc.base.files import PathLike, read_bytes, read_text
from fgc.compiler.network import BayesNet
from fgc.runtime.formats.nodes import Builder

_LAST_REVERSING_AGRUM = (3, 3, 1)  # up to this version at least, its XDSL has the first parent changing fastest


@dataclass(eq=False)
class _Element:
    """An XML element. Its tag and the names of its attributes are in lower case."""

    tag: str
    attributes: dict[str, str]
    row: int
    children: list[_Element] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)

    def find(self, *path: str) -> Iterator[_Element]:
        for child in (child for child in self.children if child.tag == path[0]):
            yield from child.find(*path[1:]) if path[1:] else [child]

    def texts(self, tag: str) -> list[str]:
        return ["".join(child.pieces).strip() for child in self.find(tag)]

    def text(self, tag: str) -> str:
        return " ".join(self.texts(tag))


def read(path: PathLike, encoding: str | None = None) -> BayesNet:
    """An XML file declares its own encoding, which `encoding` overrides."""
    return parse(read_text(path, encoding) if encoding else read_bytes(path), os.fspath(path))


def parse(content: str | bytes, file: str) -> BayesNet:
    root = _tree(content, file)
    if root.tag == "bif":
        return _xmlbif(root, Builder(file, len(content), "DEFINITION"))
    if root.tag == "smile":
        return _xdsl(root, Builder(file, len(content), "table"))
    message = f"is XML whose root is `{root.tag}`, which fgc does not read"
    raise DataError(message, hint="it reads XMLBIF and GeNIe's XDSL", file=file)


def _tree(content: str | bytes, file: str) -> _Element:
    """No entity may be declared, so none is expanded and no other file is opened."""
    parser, inside = expat.ParserCreate(), [_Element("", {}, 0)]

    def start(tag: str, attributes: dict[str, str]) -> None:
        element = _Element(tag.lower(), {name.lower(): v for name, v in attributes.items()}, parser.CurrentLineNumber)
        inside[-1].children.append(element)
        inside.append(element)

    def refuse(name: str, *_: object) -> None:
        message = f"has the XML entity `{name}`, and fgc expands none"
        raise DataError(message, hint="write its text in its place", file=file, row=parser.CurrentLineNumber)

    parser.buffer_text = parser.specified_attributes = True
    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: inside.pop()
    parser.CharacterDataHandler = lambda text: inside[-1].pieces.append(text)
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse
    hint = "if its encoding is not the one that it declares, name it with the `encoding` option"
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        message = f"is not well-formed XML: {expat.ErrorString(error.code)}"
        of_bytes = "token" in message or "encoding" in message
        raise DataError(message, hint=hint * of_bytes, file=file, row=error.lineno, column=error.offset + 1) from None
    except (LookupError, ValueError):
        raise DataError(
            "declares an encoding that XML's parser lacks", hint="name it as `encoding`", file=file
        ) from None
    return inside[0].children[0]


def _xmlbif(root: _Element, net: Builder) -> BayesNet:
    for second in list(root.find("network"))[1:]:
        raise net.error("holds a second network", second.row)
    for variable in root.find("network", "variable"):
        if (kind := variable.attributes.get("type", "nature")).lower() not in ("nature", "chance", "discrete"):
            raise net.not_chance(variable.text("name"), kind, variable.row)
        if variable.texts("value"):
            raise net.error("this is XMLBIF from before version 0.3, which fgc does not read", variable.row)
        net.declare(variable.text("name"), variable.texts("outcome"), variable.row)
    for table in (*root.find("network", "definition"), *root.find("network", "probability")):
        net.add_listed(table.text("for"), table.texts("given"), table.text("table"), table.row)
    return net.finish()


def _xdsl(root: _Element, net: Builder) -> BayesNet:
    nodes = [(node.attributes.get("id", ""), node) for group in root.find("nodes") for node in group.children]
    for name, node in nodes:
        if node.tag in ("noisymax", "noisyadder"):
            hint = "in GeNIe, change its type to a general chance node"
            raise net.error(f"`{name}` is a {node.tag} node, which fgc does not read", node.row, hint)
        if node.tag not in ("cpt", "deterministic"):
            raise net.not_chance(name, node.tag, node.row)
        net.declare(name, [state.attributes.get("id", "") for state in node.find("state")], node.row)
    for dynamic in root.find("dynamic"):
        raise net.error("this network is dynamic, which fgc does not read", dynamic.row, "unroll it in GeNIe")
    order = _order_of_parents(root, net.file) if any(node.text("parents").split()[1:] for _, node in nodes) else 1
    for name, node in nodes:
        parents = node.text("parents").split()[::order]
        if node.tag == "cpt":
            net.add_listed(name, parents, node.text("probabilities"), node.row)
            continue
        shape, results = net.shape(name, parents, node.row), node.text("resultingstates").split()
        if len(results) != shape[0]:
            raise net.error(f"expected {shape[0]} resulting states, but found {len(results)}", node.row)
        table = np.zeros(shape)
        table[np.arange(len(table)), [net.position(name, state, node.row) for state in results]] = 1
        net.add(name, parents, table)
    return net.finish()


def _order_of_parents(root: _Element, file: str) -> int:
    """1 where the last parent changes fastest, as GeNIe has it; -1 where the file's writer has the first."""
    for genie in root.find("extensions", "genie"):
        if found := re.match(r"aGrUM ([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", genie.attributes.get("app", "")):
            if tuple(map(int, found.groups())) <= _LAST_REVERSING_AGRUM:
                return -1
            message = "is read in GeNIe's order of parents, which earlier versions of pyAgrum reversed; .bif is safe"
            warnings.warn(f"{file} {message}", ModelWarning, 2)
    return 1
