"""What a cell may mean only in a table: sets and missing values, decimal commas, and text kept from being a formula."""

from __future__ import annotations

import re

import numpy as np

from fgc.compiler.schema import Axis, Field
from fgc.runtime.data.cells import Cells, Fault, shown
from fgc.runtime.data.labels import Written
from fgc.runtime.data.scalars import is_missing

NUMBER = re.compile(r"[+-]?(?:(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?|inf)")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_FORMULA = re.compile(r"'*[=+\-@\t\r].", re.DOTALL)  # what a spreadsheet would run, or what that is escaped to


def escaped(cell: str) -> str:
    """With the apostrophe that makes a spreadsheet show it as text, if it needs one."""
    return f"'{cell}" if _FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell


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
    if delimiter and field.type != "text" and not (isinstance(field.type, Axis) and field.type.open):
        cells = _decimal_points(field, cells, delimiter)
    if field.role == "data":
        return cells
    cells = cells.shared()
    values = list(cells.values)
    for index, cell in enumerate(values):
        if isinstance(cell, str) and (cell in (blank, "NA", "?") or ("|" in cell and not verbatim)):
            values[index] = "" if cell == blank else Written(cell)
    return Cells(values, cells.codes)


def _decimal_points(field: Field, cells: Cells, delimiter: str) -> Cells:
    """Reads `1,5` as 1.5, unless something in the column suggests that its commas, or its points, mark thousands."""
    if "," not in "".join(cells.values):
        return cells
    labels, values = field.type.labels or () if isinstance(field.type, Axis) else (), list(cells.values)
    numbers = [index for index, cell in enumerate(values) if NUMBER.fullmatch(cell) and cell not in labels]
    commas = [index for index in numbers if "," in values[index]]
    if not commas:
        return cells
    hint = "write numbers with one kind of decimal mark, and with no mark between thousands"
    for index in numbers:
        if "." in values[index]:
            message = f"{shown(values[index])} has a point, where {shown(values[commas[0]])} has a comma"
            raise Fault(cells.first_with(index), message, hint)
    if delimiter != ";" and all(_THOUSANDS.fullmatch(values[index]) for index in commas):
        message = f"the comma in {shown(values[commas[0]])} may mark either decimals or thousands"
        raise Fault(cells.first_with(commas[0]), message, hint)
    for index in commas:
        values[index] = values[index].replace(",", ".")
    return Cells(values, cells.codes)
