"""Cells as positions on an axis.

A cell holds no label (it is missing), one, or a set. Each distinct label becomes an integer key once: its position
on a listed axis, its value on a range, or its code in the vocabulary where positions have names. Keys then become
positions in bulk, by the sizes or the names of their own example.
"""

from __future__ import annotations

import decimal
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import AnyIntegers, Flags, Integers, Integers32, offsets, owners, runs
from fgc.base.errors import listing, nearest
from fgc.compiler.batch import AMONG, MISSING, UNSEEN, Column
from fgc.compiler.schema import Axis, Domains, Field, Label, composed, spelling, value_of
from fgc.runtime.data.cells import CellFault, Cells, Numbering, shown
from fgc.runtime.data.scalars import integer, integers_in_bulk, is_missing, item, refusal, text

_NO_KEY = -limits.INTEGER - 2**32  # is on no axis
_REPEATS = 64  # cells for each distinct value, from which it pays to read those by themselves
_TRUTH = {"false": 0, "true": 1, "no": 0, "yes": 1, "f": 0, "t": 1, "n": 0, "y": 1, "0": 0, "1": 1}
_VOID = {"-1", "-9", "-99", "-100", "-999", "99", "255", "999", "65535", "N", "n", "X", "-", ".", "_", "nan", "N/A"}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")


class Written(str):
    """A table's cell such as `NA` or `A|B`, which is missing or a set where a closed domain lacks that label."""

    __slots__ = ()


class Letter(str):
    """A character of a string. In a closed domain it stands for its other case, where only that is a label."""

    __slots__ = ()


class Residue(Letter):
    """One of a FASTA file, whose case carries no meaning. An open domain takes its capital."""

    __slots__ = ()


@dataclass(slots=True)
class Context:
    """What labels are read against, and what reading them finds."""

    sizes: Mapping[str, Integers]
    domains: Domains
    allow_unseen: bool = False
    vocabulary: Numbering = field(default_factory=Numbering)
    names: dict[str, Column] = field(default_factory=dict)
    unseen: dict[str, dict[str, int]] = field(default_factory=dict)
    gaps: dict[str, Flags] = field(default_factory=dict)  # by data: bool [cells]

    @property
    def is_uniform(self) -> bool:
        """Whether a label means the same in every example."""
        return not self.names and all(size.min() == size.max() for size in self.sizes.values())

    def of_first_example(self) -> Context:
        return replace(self, sizes={name: size[:1] for name, size in self.sizes.items()})

    def names_on(self, axis: Axis) -> Column | None:
        return self.names.get(axis.count) if isinstance(axis.count, str) and axis.low == 0 else None


def sorted_labels(spellings: Iterable[str]) -> tuple[Label, ...]:
    """An open domain's labels: integers or bools if all of them are spelt so, and otherwise strings."""
    found = set(spellings)
    if all(map(_INTEGER.fullmatch, found)):
        return tuple(sorted(map(int, found)))
    return tuple(sorted(word == "true" for word in found) if found <= {"false", "true"} else sorted(found))


def spellings_in(declared: Field, axis: Axis, cells: Cells, domains: Domains) -> Iterable[str]:
    """The labels that the cells name."""
    cells = cells.shared()
    return chain.from_iterable(_members(declared, axis, cells, _positions(*domains.get(str(axis.open), ())).get))


def finder(axis: Axis, domains: Domains) -> Callable[[str], int | None]:
    """A function from a label's spelling to its key."""
    if axis.open is not None:
        return partial(_find_in_open, _positions(*(labels := domains.get(axis.open, ()))), labels)
    if axis.labels is None:
        return integer
    known = _TRUTH if axis.is_bool else _positions(*axis.labels)

    def find(label: str) -> int | None:
        if (position := known.get(label.lower() if axis.is_bool else label)) is not None:
            return position
        if (number := integer(label)) is not None and str(number) in known:
            return known[str(number)]
        return _positions_by_value(*axis.labels or ()).get(by_value(label))

    return find


def _find_in_open(known: Mapping[str, int], labels: tuple[Label, ...], label: str) -> int | None:
    """A frame holds `1` and `True` where its .csv file has `1.0` and `True` as text. But `1.10` is not `1.1`."""
    if label in known or not (_INTEGER.fullmatch(label.removesuffix(".0")) or label.lower() in ("true", "false")):
        return known.get(label)
    return _positions_by_value(*labels).get(by_value(label))


def by_value(word: str) -> str:
    """One spelling for `True` and `TRUE`, and one for `1.0` and `1`."""
    if _DECIMAL.fullmatch(word):
        return str(decimal.Decimal(word).normalize(decimal.Context(prec=len(word))))
    return word.lower() if word.lower() in ("true", "false") else word


@lru_cache(maxsize=256, typed=True)
def _positions_by_value(*labels: Label) -> dict[str, int]:
    """Labels that spell a truth value or a number, as a network's states do, stand for it unless two spell the same."""
    values = [by_value(spelling(label)) for label in labels]
    counts = Counter(values)
    return {value: position for position, value in enumerate(values) if counts[value] == 1}


@lru_cache(maxsize=256, typed=True)
def _positions(*labels: Label) -> dict[str, int]:
    return {composed(spelling(label)): position for position, label in enumerate(labels)}


def positions(declared: Field, axis: Axis, cells: Cells, start: Integers, context: Context) -> Column:
    names = context.names_on(axis)
    counts = member = None  # each cell's number of labels, unless all have one; each label's index in `labels`
    labels: Any = cells
    soft = False
    keys = integers_in_bulk(cells) if axis.is_range and names is None else None
    if keys is None:
        cells = cells.shared()
        if (column := _by_distinct_values(declared, axis, cells, start, context)) is not None:
            return column
        find = context.vocabulary.get if names else finder(axis, context.domains)
        groups = _members(declared, axis, cells, find)
        labels, soft = list(chain.from_iterable(groups)), any(map(_is_soft, cells.values))
        keys = np.array([_NO_KEY if key is None else key for key in map(find, labels)], np.int64)
        member = cells.codes
        if len(labels) != len(groups) or not all(groups):
            lengths = np.fromiter(map(len, groups), np.int64, len(groups))
            counts = cells.spread(lengths)
            member = runs(cells.spread(offsets(lengths)[:-1]), counts)
        keys = keys if member is None else keys[member]
    cell = None if counts is None else owners(offsets(counts))
    found = _on_range(axis, keys, start, cell, context) if axis.is_range else keys
    if len(found) and found.min() < 0:
        if not (axis.open and declared.role == "var" and context.allow_unseen) or soft:
            wrong = int(np.argmax(found < 0))
            at = wrong if cell is None else int(cell[wrong])
            example = int(np.searchsorted(start, at, "right")) - 1
            label = labels[wrong if member is None else member[wrong]]
            message, hint = outside(label, declared.name, axis, example, context)
            if declared.role == "var" and text(label) in _VOID:
                hint = f"{hint}; if {shown(label)} means no label, name it in the option `missing`"
            raise CellFault(at, message, hint)
        member = np.arange(len(found)) if member is None else member
        cell = np.arange(len(found), dtype=np.int32) if cell is None else cell
        lost = np.bincount(cell[found >= 0], minlength=len(cells))[cell] == 0
        if lost.any():
            context.unseen[declared.name] = dict(Counter(map(labels.__getitem__, member[lost].tolist())))
        column = _gathered(found[found >= 0], cell[found >= 0], start)
        column.values[cell[lost]] = UNSEEN
        return column
    if soft:
        return _softened(declared, cells, groups, found, member, start)
    return Column(found, start) if cell is None else _gathered(found, cell, start)


def _by_distinct_values(declared: Field, axis: Axis, cells: Cells, start: Integers, context: Context) -> Column | None:
    """`positions`, where few values repeat and each means the same in every example. None if one is not a label."""
    count = len(cells.values)
    if cells.codes is None or not 0 < _REPEATS * count <= len(cells) or (axis.is_range and not context.is_uniform):
        return None
    try:
        strict = replace(context.of_first_example(), allow_unseen=False)
        found = positions(declared, axis, Cells(cells.values, np.arange(count)), np.array([0, count]), strict)
    except CellFault:
        return None
    return Column(cells.spread(found.values), start) if found.items is None else found.of_cells(cells.codes, start)


def _is_soft(value: Any) -> bool:
    """Whether it is soft evidence: a likelihood for each of some labels."""
    return type(value) is not str and isinstance(value, Mapping) and not isinstance(value.get("in"), list | tuple | Set)


def _softened(
    declared: Field, cells: Cells, groups: list[list[str]], found: Integers, member: AnyIntegers | None, start: Integers
) -> Column:
    """The column whose sets have a likelihood for each label. Those of a plain set are 1."""
    likelihoods: list[float] = []
    for index, (value, group) in enumerate(zip(cells.values, groups, strict=True)):
        given = list(value.values()) if _is_soft(value) else [1.0] * len(group)
        proper = all(isinstance(x, Real | np.bool_) and 0 <= float(x) < np.inf for x in given)
        if _is_soft(value) and not (proper and any(given) and declared.role == "var"):
            hint = "soft evidence on a variable gives labels finite likelihoods of 0 or more, not all 0"
            raise refusal(cells.first_with(index), value, declared.name, "a label", hint)
        likelihoods += given
    counts = cells.spread(np.fromiter(map(len, groups), np.int64, len(groups)))
    among = (counts > 1) | cells.spread(np.array(list(map(_is_soft, cells.values))))
    cell, amounts = (
        owners(offsets(counts)),
        np.array(likelihoods, np.float64)[slice(None) if member is None else member],
    )
    values = np.full(start[-1], MISSING)
    values[cell] = np.where(among[cell], AMONG, found)
    return Column(values, start, offsets(counts * among), found[among[cell]], amounts[among[cell]])


def _members(declared: Field, axis: Axis, cells: Cells, find: Callable[[str], int | None]) -> list[list[str]]:
    """The spellings of the labels that each value allows; none where it is missing."""
    groups = []
    for index, value in enumerate(cells.values):
        if type(value) is str and value:
            groups.append([composed(value)])
            continue
        allowed = _allowed(item(value), axis, find)
        group: list[Any] = [] if allowed is None else list(map(text, allowed))
        if allowed is not None and not group:
            raise CellFault(cells.first_with(index), f"the set of labels for `{declared.name}` is empty")
        if None in group or (declared.role == "data" and len(group) > 1):
            hint = 'a set of labels is {"a", "b"} in Python, and {"in": ["a", "b"]} in JSON'
            raise refusal(cells.first_with(index), value, declared.name, "a label", hint * (declared.role == "var"))
        groups.append(list(map(composed, group)))
    return groups


def _allowed(value: Any, axis: Axis, find: Callable[[str], int | None]) -> Iterable[Any] | None:
    if not isinstance(value, str):
        if isinstance(value, Mapping) and (_is_soft(value) or len(value) == 1):
            return list(value if _is_soft(value) else value["in"])
        return value if isinstance(value, Set) else None if is_missing(value) else [value]
    if find(composed(value)) is None:
        if not value or (isinstance(value, Written | Letter) and value in ("NA", "?") and axis.open is None):
            return None
        if isinstance(value, Residue if axis.open else Letter):
            return [value.swapcase() if find(value.swapcase()) is not None else value.upper() if axis.open else value]
        if (
            isinstance(value, Written)
            and axis.open is None
            and all(pieces := [piece.strip() for piece in value.split("|")])
        ):
            return pieces
    return [value]


def _on_range(axis: Axis, keys: Integers, start: Integers, cell: Integers32 | None, context: Context) -> Integers:
    """Positions from the keys of a range; negative where a key is not on it."""
    names, low, count = context.names_on(axis), value_of(axis.low, context.sizes), axis.extent(context.sizes, {})
    example: Any = 0
    if len(start) > 2 and axis.sizes:
        example = owners(start) if cell is None else owners(start)[cell]
    if names is None:
        found = keys - (low[example] if np.ndim(low) else low)
        return np.where(found < (count[example] if np.ndim(count) else count), found, -1)
    known = named_positions(names, len(context.vocabulary))
    if not len(known):
        return np.full(len(keys), -1)
    order = np.argsort(known)
    wanted = np.where(keys < 0, -1, np.multiply(example, len(context.vocabulary), dtype=np.int64) + keys)
    nearby = order[np.minimum(np.searchsorted(known[order], wanted), len(known) - 1)]
    return np.where(known[nearby] == wanted, nearby - names.start[example], -1)


def named_positions(names: Column, words: int) -> Integers:
    """One integer for each pair of an example and a name."""
    pairs: Integers = owners(names.start).astype(np.int64) * words + names.values
    return pairs


def _gathered(found: Integers, cell: AnyIntegers, start: Integers) -> Column:
    """The column in which each cell allows the positions that were found for it."""
    values = np.full(start[-1], MISSING)
    values[cell] = found
    if (cell[1:] != cell[:-1]).all():
        return Column(values, start)
    order = np.lexsort((found, cell))
    found, cell = found[order], cell[order]
    new = np.append(True, (cell[1:] != cell[:-1]) | (found[1:] != found[:-1]))
    counts = np.bincount(cell[new], minlength=len(values))
    among = counts > 1
    values[among] = AMONG
    return Column(values, start, offsets(counts * among), found[new & among[cell]])


def outside(label: Any, name: str, axis: Axis, example: int, context: Context) -> tuple[str, str | None]:
    """The message and the hint for a label that is not on an axis."""
    sizes = {size: int(values[example]) for size, values in context.sizes.items()}
    labels, word = axis.labels_for(sizes, context.domains), text(label) or ""
    if (names := context.names_on(axis)) is not None:
        vocabulary = list(context.vocabulary)
        known = [vocabulary[code] for code in names.values[names.start[example] :][: min(len(labels), 1000)]]
        return f"`{name}` refers to {shown(word)}, but no position of `{axis.name}` has that name", (
            f"the names are {listing(known[: len(labels)])}" if len(labels) <= 1000 else None
        )
    if isinstance(labels, range):
        extent = f"runs from {labels[0]} to {labels[-1]}" if labels else "is empty"
        return f"{shown(word)} is outside `{axis.name}`, as given for `{name}`", f"`{axis.name}` {extent}"
    hint = nearest(word[:100], labels[:1000]) or f"its labels are {listing(map(spelling, labels))}"
    if word.isdecimal() and labels and all(isinstance(x, str) and not x.isdecimal() for x in labels):
        hint = f"its labels are {listing(labels)}; the option `label_names` gives names to integers"
    if axis.open is not None:
        if "|" in word and set(word.split("|")) <= set(map(spelling, labels)):
            hint = "in a table, the option `sets` reads it as a set of labels"
        hint = hint if labels else "an open domain gets its labels from the training data: fit the model first"
        return f"{shown(word)} is not a label that training saw in `{axis.name}`, as given for `{name}`", hint
    return f"{shown(word)} is not a label of `{axis.name}`, as given for `{name}`", hint
