"""The options `missing`, `sets` and `label_names`, and the warning about labels that probably needed them."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from itertools import product
from typing import Any

import numpy as np

from fgc.base.errors import OptionError, listing, nearest
from fgc.compiler.schema import Axis, Field, composed
from fgc.compiler.tags import is_chunk_tag
from fgc.runtime.core.reading import ALL, ReadOptions
from fgc.runtime.data.cells import CellFault, Cells, Given, loosely, shown
from fgc.runtime.data.labels import Letter, Written, by_value
from fgc.runtime.data.notation import NUMBER
from fgc.runtime.data.scalars import integer, text

_GAPS = {
    *("NA", "N/A", "n/a", "#N/A", "<NA>", "?", "nan", "NaN", "NAN", "None", "null", "NULL"),
    *("-99", "-100", "-999", "-9999"),
}
_UNIT = re.compile(r"\(.*\)|\[.*\]|-|units?|class|category|label|text|string", re.IGNORECASE)
_MANY_TWINS = 10  # from here on the spellings are meant to differ, as those of words and of letters do


def missing_for(field: Field, options: ReadOptions) -> Collection[str]:
    return options.missing.get(field.name, () if field.role == "data" else options.missing.get(ALL, ()))


def check_names(fields: Mapping[str, Field], options: ReadOptions) -> None:
    """An option that is given by name must name something that it applies to."""
    variables = [name for name, field in fields.items() if field.type != "bag"]
    labelled = [name for name, field in fields.items() if isinstance(field.type, Axis)]
    for option, given, kinds, known in (
        ("missing", options.missing, "variable or data", variables),
        ("label_names", options.label_names, "name with labels", labelled),
    ):
        for name in sorted(given.keys() - {ALL, *known}):
            hint = nearest(name, known) or f"it has {listing(known) or 'none'}"
            raise OptionError(f"`{option}` is given for `{name}`, but the model has no such {kinds}", hint=hint)


def relabelled(field: Field, given: Given, options: ReadOptions) -> Given:
    """The given values, with the options for missing values, names of labels and sets applied to their cells."""
    axis = field.type if isinstance(field.type, Axis) else None
    worded = axis is not None and (axis.open is not None or any(isinstance(x, str) for x in axis.labels or ()))
    names = options.label_names.get(
        field.name, options.label_names.get(ALL) if worded and field.role == "var" else None
    )
    missing, sets = missing_for(field, options), options.sets if axis and field.role == "var" else None
    if not (missing or names or sets is not None):
        return given
    absent = {by_value(composed(label)) for label in (*missing, *_as_stored(missing, given.cells))}

    def changed(value: Any) -> Any:
        if isinstance(value, Mapping) and isinstance(value.get("in"), list) and len(value) == 1:
            return {"in": list(map(changed, value["in"]))}
        if isinstance(value, Set):
            return set(map(changed, value))
        word = text(value)
        if word is None:
            return value
        if by_value(composed(word)) in absent or (isinstance(value, Letter) and word.swapcase() in absent):
            return None
        if isinstance(value, Written) and "|" in word and sets is not None:
            pieces = [piece.strip() for piece in word.split("|")]
            is_set = sets and all(pieces) and word not in ((axis and axis.labels) or ())
            return set(map(changed, pieces)) if is_set else word
        if names and (number := integer(value)) is not None:
            if str(number) not in names:
                raise KeyError(value)
            return names[str(number)]
        return value

    cells, values = given.cells.shared(), []
    for index, value in enumerate(cells.values):
        try:
            values.append(changed(value))
        except KeyError as error:
            message = f"`label_names` has no name for {shown(error.args[0])}, as given for `{field.name}`"
            raise given.error(
                CellFault(cells.first_with(index), message, "if it means no label, add it to `missing`")
            ) from None
    return Given(Cells(values, cells.codes), given.shapes, given.where)


def _as_stored(codes: Collection[str], cells: Cells) -> Iterator[str]:
    """The spellings that the codes have after rounding to the cells' type: -999.9 is -999.9000244140625 in float32.

    A float32 may have been widened on the way, so its spelling always counts where no one would mean that number.
    """
    numbers = [float(code) for code in codes if NUMBER.fullmatch(code) and "," not in code and code.isascii()]
    if not numbers:
        return
    kinds = {cells.values.dtype.type} if isinstance(cells.values, np.ndarray) else set(map(type, cells.values))
    for number, kind in product(numbers, (np.float32, np.float16)):
        with np.errstate(over="ignore"):
            stored = float(np.array(number, kind))
        if stored and (kind in kinds or (kind is np.float32 and float(f"{stored:.11g}") != stored)):
            yield str(text(stored))


def suspects(field: Field, given: Given, new: Set[str], known: Set[str], options: ReadOptions) -> Iterator[str]:
    """A line for each way in which the labels that an open domain has just gained look like something else."""
    everything, cells = new | known, given.cells
    stated = field.name in options.missing or ALL in options.missing
    gaps = [] if stated and not missing_for(field, options) else sorted(_gaps(new, everything))
    if gaps:
        fix = f"the option `missing = {json.dumps(gaps)}` or `--missing='{','.join(gaps)}'` says so"
        fix = fix if field.role == "var" else "data must be complete"
        yield f"{_listed(gaps)} may mean that a label is missing; {fix}"
    for twins in _twins(everything):
        if not new.isdisjoint(twins):
            yield f"{_listed(twins)} differ only in letter case, spaces, a full stop or the spelling of a number"
    written = {str(value) for value in cells.values if isinstance(value, Written)}
    if sets := sorted(x for x in written & new if "|" in x and {y.strip() for y in x.split("|")} <= everything):
        yield f"{_listed(sets)} may be sets, as each part is a label too; the option `sets` or `--sets` reads them so"
    if runs := sorted(x for x in new if len(tags := re.split(r"[,; ]+", x)) > 1 and all(map(is_chunk_tag, tags))):
        yield f"{_listed(runs)} may be a sentence's tags in one cell; give each token a row, or write a list"
    yield from _stray_rows(field, given, new - {*gaps}, everything)


def _listed(labels: Sequence[str]) -> str:
    return listing(map(shown, labels))


def _gaps(new: Set[str], everything: Set[str]) -> Iterator[str]:
    punctuation = "." in everything or "," in everything
    yield from (label for label in new if label.removesuffix(".0") in _GAPS and not (label == "?" and punctuation))
    if "255" in new and all((integer(label) or 0) < 200 for label in everything - {"255"}):  # the void of a mask
        yield "255"


def _twins(labels: Set[str]) -> list[list[str]]:
    kinds: dict[str, list[str]] = {}
    for label, plain in zip(sorted(labels), loosely(sorted(labels)), strict=True):
        is_number = NUMBER.fullmatch(plain) and len(plain) < 16
        kinds.setdefault(repr(float(plain.replace(",", "."))) if is_number else plain, []).append(label)
    twins = [kind for kind in kinds.values() if len(kind) > 1]
    return twins if len(twins) < _MANY_TWINS else []


def _stray_rows(field: Field, given: Given, new: Set[str], everything: Set[str]) -> Iterator[str]:
    """Labels that come from a table's header where it is repeated, or from a row of units under it."""
    cells, place = given.cells, given.where(0, 0) if len(given.cells) and given.shapes[0].all() else None
    if place is None or not isinstance(place.column, str) or len(everything) < 2 or not new:
        return
    counts: Counter[str | None] = Counter()
    for value, count in zip(cells.values, np.bincount(cells.spread(np.arange(len(cells.values)))), strict=True):
        counts[text(value)] += int(count)
    if place.column in new and counts.get(place.column, 0) <= max(2, len(cells) // 10):
        yield f"{shown(place.column)} is also the header of its column, which may be repeated in the table"
    first, others = text(cells[0]) or "", everything - {text(cells[0])}
    is_single = first in new and counts[first] == 1 and (place.row or 0) <= 2
    if is_single and first != place.column and not is_chunk_tag(first):
        alone = len(cells) >= 10 and len(others) > 1 and all(counts.get(label, 2) > 1 for label in others)
        if alone or _UNIT.fullmatch(first) or (all(map(NUMBER.fullmatch, others)) and not NUMBER.fullmatch(first)):
            yield f"{shown(first)} occurs only in the first row, which may be a header or a row of units"
