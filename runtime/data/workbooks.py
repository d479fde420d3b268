"""A sheet of an Excel workbook, as the text that Excel would save as .csv."""

from __future__ import annotations

import csv
import io
import warnings
import zipfile
from collections.abc import Sequence
from itertools import islice
from typing import Any

from fgc.base import files, limits
from fgc.base.errors import Error, listing, nearest
from fgc.base.extras import optional
from fgc.compiler.schema import spelling
from fgc.runtime.data.cells import Place, shown
from fgc.runtime.data.delimited import dialect

_HEAD_ROWS = 100  # of each sheet, in which the model's names are looked for


def sheet_text(file: str, sheet: str | None, wanted: Sequence[str]) -> str:
    """The text of one sheet of a workbook.

    It is the sheet with this name or number; or else the only one whose header holds some `wanted` names.
    """
    openpyxl, content = optional("openpyxl", "excel"), io.BytesIO(files.read_bytes(file))
    try:
        if sum(member.file_size for member in zipfile.ZipFile(content).infolist()) > limits.EXPANDED_BYTES:
            raise files.too_large(file, "save the sheet as .csv")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no cells
            book = openpyxl.load_workbook(content, read_only=True, data_only=True, keep_links=False)
            return _text(_chosen({each.title: each for each in book.worksheets}, file, sheet, wanted), file)
    except (Error, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged part makes its parsers raise
        raise Place(file).error(f"is not a readable Excel workbook: {error}") from None


def _chosen(sheets: dict[str, Any], file: str, name: str | None, wanted: Sequence[str]) -> Any:
    if name is not None:
        known = {**{str(k): each for k, each in enumerate(sheets.values(), 1)}, **sheets}
        if name not in known:
            hint = nearest(name, list(sheets)) or f"it has {listing(map(shown, sheets))}"
            raise Place(file).error(f"has no sheet {shown(name)}", hint)
        return known[name]
    heads = {title: head for title, each in sheets.items() if (head := _text(each, file, _HEAD_ROWS))}
    fitting = [title for title, head in heads.items() if dialect(head, ",", wanted).found] or list(heads or sheets)
    if len(fitting) > 1 and heads:
        hint = f"choose one with the option `sheet`, as in `--sheet '{fitting[0]}'`"
        raise Place(file).error(f"has several sheets that may hold the table: {listing(map(shown, fitting))}", hint)
    return sheets[fitting[0]]


def _text(sheet: Any, file: str, most: int | None = None) -> str:
    """A line for each row, so that their numbers agree. A formula gives the value that was saved with it."""
    sheet.reset_dimensions()  # some programs state them wrongly
    rows, width, length = [], 0, 0
    for row in islice(sheet.iter_rows(values_only=True), most):
        cells = ["" if cell is None else " ".join(spelling(cell).splitlines()) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        rows.append(cells)
        width, length = max(width, len(cells)), length + sum(map(len, cells))
        if 3 * width * len(rows) + length > limits.EXPANDED_BYTES:
            raise files.too_large(file, "save the sheet as .csv")
    while rows and not rows[-1]:
        rows.pop()
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows(row + [""] * (width - len(row)) for row in rows)
    return text.getvalue()
