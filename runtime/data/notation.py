"""What a cell may mean only in a table: sets and missing values, decimal commas, and text kept from being a formula."""

from __future__ import annotations

import re
from contextlib import suppress

import numpy as np

from fgc.compiler.schema import Axis, Field
from fgc.runtime.data.cells import CellFault, Cells, shown
from fgc.runtime.data.columns import TableColumn, begins_with, pa, pc
from fgc.runtime.data.labels import Written
from fgc.runtime.data.scalars import is_missing

NUMBER = re.compile(r"[+-]?(?:(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?|inf)")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[,.][0-9]{3}")
_MINUS = "\N{MINUS SIGN}"
_FORMULA = re.compile(r"'*[=+\-@\t\r].", re.DOTALL)  # what a spreadsheet would run, or what that is escaped to


def escaped(texts: TableColumn) -> TableColumn:
    """The texts, with the apostrophe that makes a spreadsheet show a cell as text, wherever it needs one."""
    with suppress(pa.ArrowInvalid):  # nearly always, the only cells that begin so are negative numbers
        if pc.all(pc.is_finite(texts.filter(begins_with(texts, "'=+-@\t\r")).cast(pa.float64())), min_count=0).as_py():
            return texts
    is_number = pc.match_substring_regex(texts, f"^(?:{NUMBER.pattern})$")
    risky = pc.and_not(pc.match_substring_regex(texts, f"(?s)^{_FORMULA.pattern}"), is_number)
    return pc.if_else(risky, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def unescaped(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell


def interpreted(field: Field, cells: Cells, delimiter: str | None, blank: str, verbatim: bool) -> Cells:
    """A column's cells for that field. `blank` is how the format spells an empty cell; `verbatim` rules out sets."""
    if field.type == "bag":
        cells = cells.shared() if isinstance(cells.values, np.ndarray) else cells
        empty = (cell == blank if isinstance(cell, str) else is_missing(cell) for cell in cells.values)
        return Cells(["" if gap else cell for gap, cell in zip(empty, cells.values, strict=True)], cells.codes)
    if isinstance(cells.values, np.ndarray):
        return cells
    if delimiter and _takes_numbers(field) and set(map(type, cells.values)) == {str}:
        cells = _plain_numbers(cells, delimiter)
    if field.role == "data":
        labelled = isinstance(field.type, Axis) and isinstance(cells.values, list)
        if labelled and set(map(type, cells.values)) == {str} and ("NA" in cells.values or "?" in cells.values):
            return Cells([Written(cell) if cell in ("NA", "?") else cell for cell in cells.values], cells.codes)
        return cells
    cells = cells.shared()
    values = list(cells.values)
    for index, cell in enumerate(values):
        if isinstance(cell, str) and (cell in (blank, "NA", "?") or ("|" in cell and not verbatim)):
            values[index] = "" if cell == blank else Written(cell)
    return Cells(values, cells.codes)


def _takes_numbers(field: Field) -> bool:
    if isinstance(field.type, Axis):
        # The positions of a size may have names, such as `1.100`.
        axis = field.type
        return axis.open is None and not axis.sizes and not any(isinstance(label, str) for label in axis.labels or ())
    return field.type != "text"


def _plain_numbers(cells: Cells, delimiter: str) -> Cells:
    """Reads `1,5` as 1.5, unless something in the column suggests that its commas, or its points, mark thousands."""
    joined = "".join(cells.values)
    if _MINUS in joined:
        cells = Cells([cell.replace(_MINUS, "-") for cell in cells.values], cells.codes)
    if "," not in joined and not (delimiter == ";" and "." in joined):
        return cells
    values = list(cells.values)
    commas, points = ([k for k, cell in enumerate(values) if mark in cell and NUMBER.fullmatch(cell)] for mark in ",.")
    hint = "write numbers with one kind of decimal mark, and with no mark between thousands"
    if commas and points:
        message = f"{shown(values[points[0]])} has a point, where {shown(values[commas[0]])} has a comma"
        raise CellFault(cells.first_with(points[0]), message, hint)
    # Semicolons divide the cells where the decimal mark is a comma.
    unusual, mark = (points, "point") if delimiter == ";" else (commas, "comma")
    if unusual and all(_THOUSANDS.fullmatch(values[index]) for index in unusual):
        message = f"the {mark} in {shown(values[unusual[0]])} may mark either decimals or thousands"
        raise CellFault(cells.first_with(unusual[0]), message, hint)
    for index in commas:
        values[index] = values[index].replace(",", ".")
    return Cells(values, cells.codes)
