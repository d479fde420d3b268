"""The formats of the UAI inference competitions: models, evidence, queries and results.

A model is a word and then numbers, split by any white space:

    MARKOV or BAYES;  the number of variables, and each one's number of states;
    the number of factors, and for each its number of variables and their numbers;
    for each factor, the length of its table and the table, the last variable changing fastest.

In toulbar2's LG files, the tables hold natural logarithms. pyAgrum's tables have other orders, which its comments tell.
"""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array, Flags, Integers, Reals, distinct, offsets, owners, runs
from fgc.base.errors import DataError, LimitError
from fgc.base.files import PathLike, read_text, write_text
from fgc.base.jit import kernel
from fgc.compiler.network import ROUNDING, Network
from fgc.runtime.formats.networks import potentials
from fgc.runtime.formats.nodes import EXACT, normalised, warn_of_rows

_COMMENT = re.compile(r"#.*")
_AGRUM_FAMILY = re.compile(r"(?m)^[0-9]+(?: [0-9]+)+   # .+$")  # it names each child in a comment
_AGRUM_TABLE = re.compile(r"\n\n[0-9]+\n  \S")  # and indents the rows
_AGRUM_AXES = re.compile(r"(?m)^[0-9]+ # \{([0-9]{1,9}(?:, [0-9]{1,9})*)\}")
_WORD = re.compile(r"\S+")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class _Numbers:
    """A file's numbers from `begin` on, read in order. A fault is told with the row of the number that shows it."""

    def __init__(self, file: str, text: str, begin: int = 0, *, logs: bool = False) -> None:
        self.file, self.text, self.begin, self.at = file, text, begin, 0
        line = text[begin:].replace("\n", " ").strip()
        try:
            self.values: Reals = np.loadtxt([line], ndmin=1, comments=None) if line else np.zeros(0)
        except ValueError:
            self.values = np.array([math.nan])
        if not (np.isfinite(self.values) | (logs & (self.values == -np.inf))).all():
            for word in _WORD.finditer(text, begin):
                if logs and word[0].lower() in ("-inf", "-infinity"):
                    continue
                if not (_NUMBER.fullmatch(word[0]) and math.isfinite(float(word[0]))):
                    raise self._error(f"`{word[0][:40]}` is not a finite number", word.start())

    def _error(self, message: str, character: int) -> DataError:
        return DataError(message, file=self.file, row=self.text.count("\n", 0, character) + 1)

    def error(self, message: str, position: int) -> DataError:
        word = next(itertools.islice(_WORD.finditer(self.text, self.begin), position, None), None)
        return self._error(message, word.start() if word else len(self.text.rstrip()))

    def need(self, count: float, what: str) -> None:
        if self.at + count > len(self.values):
            raise self.error(f"the file ends before the end of {what}", len(self.values))

    def check(self, positions: Integers, good: Flags, what: str) -> None:
        if not good.all():
            position = int(positions[np.argmin(good)])
            raise self.error(f"expected {what}, but found {self.values[position]:g}", position)

    def integers(self, positions: Integers, low: int, high: float, what: str) -> Integers:
        found = self.values[positions]
        self.check(positions, (found >= low) & (found <= high) & (found == np.floor(found)), what)
        return found.astype(np.int64)

    def take(self, count: int, low: int, what: str) -> Integers:
        self.need(count, what)
        self.at += count
        return self.integers(np.arange(self.at - count, self.at), low, limits.INTEGER, what)

    def finish(self, what: str) -> None:
        if self.at < len(self.values):
            raise self.error(f"the file goes on after {what}", self.at)


@kernel
def _walk(values: Reals, at: int, heads: Integers) -> int:
    """Finds the heads of consecutive lists, each led by its length. Returns how many are whole."""
    for k in range(len(heads) - 1):
        heads[k] = at
        if at >= len(values) or not 0 <= values[at] < len(values) - at:
            return k
        at += 1 + int(values[at])
    heads[-1] = at
    return len(heads) - 1


def read(path: PathLike, encoding: str | None = None, *, logs: bool = False) -> Network:
    """A MARKOV or BAYES model. Its variables are x0, x1, ..., with the labels 0, 1, ..."""
    file, written = os.fspath(path), read_text(path, encoding)
    text = _COMMENT.sub("", written)
    kind = _WORD.search(text)
    if kind is None:
        raise DataError("is empty", file=file)
    if kind[0].upper() not in ("MARKOV", "BAYES"):
        row = text.count("\n", 0, kind.start()) + 1
        raise DataError(f"a UAI model starts with MARKOV or BAYES, not `{kind[0][:40]}`", file=file, row=row)
    numbers = _Numbers(file, text, kind.end(), logs=logs)
    card = numbers.take(int(numbers.take(1, 0, "the number of variables")[0]), 1, "the variables' numbers of states")
    if card.max(initial=0) > limits.STATES or card.sum() > max(limits.STATES, len(numbers.values)):
        raise LimitError(f"{file} declares more than {limits.STATES:,} states, and no tables for them")
    start, scope = _scopes(numbers, len(card))
    bayesian = kind[0].upper() == "BAYES"
    scope = _agrum_families(written, start, scope) if bayesian else _agrum_factors(written, start, scope, file)
    table_start, values = _tables(numbers, card[scope], start, logs=logs)
    numbers.finish("the last table")
    with np.errstate(divide="ignore"):
        log_values = values if logs else np.log(values)
    names = tuple(map("x{}".format, range(len(card))))
    labels = tuple(map(range, card.tolist()))
    network = Network(names, labels, start, scope, table_start, log_values, bayesian)
    return _normalised(network, card, file) if bayesian else network


def _agrum_families(text: str, start: Integers, scope: Integers) -> Integers:
    """The scopes of a BAYES file, slowest variable first. In pyAgrum's tables the first parent is the fastest one."""
    if not len(_AGRUM_FAMILY.findall(text)) == len(_AGRUM_TABLE.findall(text)) == len(start) - 1:
        return scope
    slot, first, last = np.arange(len(scope)), start[:-1][owners(start)], start[1:][owners(start)] - 1
    return np.asarray(scope[np.where(slot == last, slot, first + last - 1 - slot)])


def _agrum_factors(text: str, start: Integers, scope: Integers, file: str) -> Integers:
    """The scopes of a MARKOV file, slowest variable first.

    pyAgrum writes a scope in no order, and a table's variables in a comment after its length, the fastest first.
    """
    if "# nbr Factors" not in text:
        return scope
    axes = [[int(word) for word in listed.split(",")][::-1] for listed in _AGRUM_AXES.findall(text)]
    if list(map(sorted, axes)) != [sorted(scope[begin:end].tolist()) for begin, end in itertools.pairwise(start)]:
        message = "was written by pyAgrum, and lacks the comments such as `# {0, 1}` that give its tables' order"
        raise DataError(message, hint="save it again, and leave the comments as they are", file=file)
    return np.fromiter(itertools.chain.from_iterable(axes), np.int64)


def _normalised(network: Network, card: Integers, file: str) -> Network:
    """A BAYES model whose rounded rows sum to 1. It warns of other rows, and refuses tables that are transposed."""
    factors = np.flatnonzero(np.diff(network.start))
    children = network.scope[network.start[factors + 1] - 1].tolist()
    log_values, odd, transposed = network.log_values.copy(), [], True
    for factor, child in zip(factors.tolist(), children, strict=True):
        logs = log_values[network.table_start[factor] : network.table_start[factor + 1]]
        with np.errstate(over="ignore", divide="ignore"):
            table = np.exp(logs).reshape(-1, card[child])
            transposed = transposed and abs(table.reshape(card[child], -1).sum(axis=0) - 1).max() <= ROUNDING
            if abs(table.sum(axis=1) - 1).max() > EXACT:
                table = normalised(table)
                np.log(table.ravel(), out=logs, where=(table.ravel() > 0) & (table.ravel() < np.inf))
                odd += [network.names[child]] * bool(abs(table.sum(axis=1) - 1).max() > ROUNDING)
    if odd and transposed:
        message = "has tables in which the child changes slowest, as pgmpy writes them, and the format has it fastest"
        raise DataError(message, hint="save the network as .bif instead", file=file)
    if odd:
        warn_of_rows(file, dict.fromkeys(odd))
    return replace(network, log_values=log_values)


def _scopes(numbers: _Numbers, variables: int) -> tuple[Integers, Integers]:
    factors = int(numbers.take(1, 0, "the number of factors")[0])
    numbers.need(factors, "the factors' variables")
    heads = np.empty(factors + 1, np.int64)
    whole = _walk(numbers.values, numbers.at, heads)
    reached = heads[: min(whole + 1, factors)]
    arity = numbers.integers(reached[reached < len(numbers.values)], 0, variables, "a factor's number of variables")
    numbers.need(0 if whole == factors else math.inf, "the factors' variables")
    numbers.at = int(heads[-1])
    positions, start = runs(heads[:-1] + 1, arity), offsets(arity)
    scope = numbers.integers(positions, 0, variables - 1, f"a variable's number, from 0 to {variables - 1}")
    first, pair = distinct([owners(start), scope])
    numbers.check(positions, first[pair] == np.arange(len(scope)), "a variable that the factor does not have yet")
    return start, scope


def _tables(numbers: _Numbers, slot_card: Integers, start: Integers, *, logs: bool) -> tuple[Integers, Reals]:
    # Lengths are floats until the file is known to hold them: a product of many cardinalities overflows an integer.
    lengths = np.ones(len(start) - 1)
    with np.errstate(over="ignore"):
        np.multiply.at(lengths, owners(start), slot_card.astype(np.float64))
    heads = numbers.at + offsets(np.minimum(lengths, len(numbers.values)).astype(np.int64) + 1)
    present = heads[:-1][heads[:-1] < len(numbers.values)]
    agree = numbers.values[present] == lengths[: len(present)]
    if not agree.all():
        factor = int(np.argmin(agree))
        numbers.check(present, agree, f"{lengths[factor]:g}, the length of the table of factor {factor}")
    numbers.need(int(heads[-1]) - numbers.at, "the tables")
    numbers.at = int(heads[-1])
    positions = runs(heads[:-1] + 1, lengths.astype(np.int64))
    values = numbers.values[positions]
    numbers.check(positions, logs | (values >= 0), "a table's entry, which cannot be negative")
    return offsets(lengths.astype(np.int64)), values


def read_evidence(path: PathLike, encoding: str | None = None) -> dict[int, int]:
    """{variable: state} from `count variable state ...`, or from the same after a 1, the number of examples."""
    numbers = _Numbers(os.fspath(path), _COMMENT.sub("", read_text(path, encoding)))
    if not len(numbers.values):
        return {}
    if len(numbers.values) % 2 == 0 and numbers.values[0] == 1:
        numbers.at = 1
    count = int(numbers.take(1, 0, "the number of observed variables")[0])
    pairs = numbers.take(2 * count, 0, "the observed variables and their states").reshape(-1, 2)
    numbers.finish(f"its {count} observations; it may hold only one example")
    first, variable = distinct([pairs[:, 0]])
    positions = numbers.at - 2 * count + 2 * np.arange(count)
    numbers.check(positions, pairs[first[variable], 1] == pairs[:, 1], "a variable not yet observed in another state")
    return dict(zip(*pairs.T.tolist(), strict=True))


def read_query(path: PathLike, variables: int, encoding: str | None = None) -> Integers:
    """The variables of a marginal MAP query, from `count variable ...`, for a model with that many."""
    numbers = _Numbers(os.fspath(path), _COMMENT.sub("", read_text(path, encoding)))
    count = int(numbers.take(1, 1, "the number of query variables")[0])
    chosen, positions = numbers.take(count, 0, "the query variables"), 1 + np.arange(count)
    numbers.finish(f"its {count} variables")
    numbers.check(positions, chosen < variables, f"a variable's number, from 0 to {variables - 1}")
    first, which = distinct([chosen])
    numbers.check(positions, first[which] == np.arange(count), "a variable that the query does not have yet")
    return chosen


def write(path: PathLike, network: Network) -> None:
    """The network as a UAI model, which keeps neither names nor labels."""
    values = potentials(network)
    lines = [
        "BAYES" if network.bayesian else "MARKOV",
        str(len(network.names)),
        _spaced(map(len, network.labels)),
        str(len(network.start) - 1),
        *_counted(network.scope, network.start),
        "",
        *_counted(values, network.table_start),
    ]
    write_text(path, "\n".join(lines) + "\n")


def write_evidence(path: PathLike, evidence: Mapping[int, int]) -> None:
    write_text(path, _spaced([len(evidence), *itertools.chain(*sorted(evidence.items()))]) + "\n")


def write_log_z(path: PathLike, log_z: float) -> None:
    """A PR file, which holds the logarithm to base 10."""
    write_text(path, f"PR\n{log_z / math.log(10)}\n")


def write_marginals(path: PathLike, marginals: list[Reals]) -> None:
    """A MAR file, from every variable's distribution."""
    write_text(path, f"MAR\n{_spaced([len(marginals), *(_spaced([len(p), *p.tolist()]) for p in marginals)])}\n")


def write_map(path: PathLike, states: Integers, task: str = "MAP") -> None:
    """Every variable's state. The competitions have called this task both MAP and MPE."""
    write_text(path, f"{task}\n{_spaced([len(states), *states.tolist()])}\n")


def write_marginal_map(path: PathLike, variables: Integers, states: Integers) -> None:
    """An MMAP file, with each query variable's number and state."""
    write_text(path, f"MMAP\n{_spaced([len(states), *np.column_stack([variables, states]).ravel().tolist()])}\n")


def _spaced(items: Iterable[object]) -> str:
    return " ".join(map(str, items))


def _counted(values: Array, start: Integers) -> list[str]:
    items = values.tolist()
    return [_spaced([end - begin, *items[begin:end]]) for begin, end in itertools.pairwise(start.tolist())]
