"""A network as .fg source; and libDAI's files, which have the same ending and nothing else in common."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from fgc.base import limits
from fgc.base.errors import DataError, LimitError

if TYPE_CHECKING:
    from fgc.compiler.network import Network

_RESERVED = "for in if else and or not implies from with true false inf bool int real text bag log categorical"
_LIBDAI = re.compile(r"(?:\s|#[^\n]*+)*+[0-9]+(?:[\s0-9.eE+-]|#[^\n]*+)*+")


def refuse_libdai(text: str, file: str) -> None:
    """A libDAI factor graph is only numbers and comments, which no program is."""
    if _LIBDAI.fullmatch(text):
        raise DataError(
            "this is a factor graph in libDAI's format, which also ends in .fg, and not a program",
            hint="fgc reads tables of numbers from .uai and .bif files",
            file=file,
        )


def text(network: Network) -> str:
    """A Bayesian network's tables are written as simplex weights; any others as probabilities or as scores."""
    from fgc.compiler.ir.program import sums_to_one
    from fgc.runtime.formats import networks  # `refuse_libdai` is on the path of commands that need no numpy

    names = Names(_RESERVED.split())
    variables = [names.new(name) for name in network.names]
    domains = dict.fromkeys(map(_domain, network.labels), "")
    domains = {labels: names.new(f"D{number}") for number, labels in enumerate(domains)}
    types = [domains[_domain(labels)] for labels in network.labels]
    lines = [f"domain {name} = {labels}" for labels, name in domains.items()]
    for name, original, domain in zip(variables, network.names, types, strict=True):
        renamed = (
            f" from {_quoted(original)}" if original.isprintable() and "*" not in original else f"  # {original!r}"
        )
        lines.append(f"var {name}: {domain}" + renamed * (name != original and bool(original)))
    lines.append("")
    values = networks.potentials(network) if network.bayesian else network.log_values
    for number, (scope, table) in enumerate(networks.factors(network, values)):
        if network.is_normalised:
            scope = [v for v in scope[:-1] if len(network.labels[v]) > 1] + scope[-1:]
            table, name = table.reshape([len(network.labels[v]) for v in scope]), names.new(f"p_{variables[scope[-1]]}")
            start = table if sums_to_one(table) else table / table.sum(axis=-1, keepdims=True)
            row = f"{name}[{', '.join(variables[v] for v in scope[:-1])}]".removesuffix("[]")
            lines.append(f"simplex weight {name}[{', '.join(types[v] for v in scope)}] = {start.tolist()}")
            lines.append(f"factor: {variables[scope[-1]]} ~ categorical({row})")
            continue
        scope = [v for v in scope if len(network.labels[v]) > 1]
        entry = str(table.reshape([len(network.labels[v]) for v in scope]).tolist())
        if scope:
            name = names.new(f"t{number}")
            lines.append(f"const {name}[{', '.join(types[v] for v in scope)}] = {entry}")
            entry = f"{name}[{', '.join(variables[v] for v in scope)}]"
        lines.append(f"factor: log({entry})" if network.bayesian else f"factor: {entry}")
    source = "\n".join(lines) + "\n"
    if len(source) > limits.SOURCE_CHARACTERS:
        raise LimitError(
            f"as a program, this network takes {len(source):,} characters, and the limit is "
            f"{limits.SOURCE_CHARACTERS:,}",
            hint="every command takes the network's own file",
        )
    return source


def _domain(labels: tuple[object, ...] | range) -> str:
    if isinstance(labels, range):
        return f"{labels[0]}..{labels[-1]}"
    return f"{{{', '.join(_quoted(x) if isinstance(x, str) else str(x).lower() for x in labels)}}}"


def _quoted(word: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'


class Names:
    """Distinct identifiers, as near as may be to the wanted ones."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = dict.fromkeys(taken, 1)  # with the last suffix tried for each

    def new(self, wanted: str) -> str:
        name = stem = re.sub(r"^(?=\d)|^$", "_", re.sub(r"\W+", "_", wanted))
        while name in self.taken:
            self.taken[stem] += 1
            name = f"{stem}_{self.taken[stem]}"
        self.taken[name] = 1
        return name
