"""Sequences that are written as one string: lists as JSON, Python or numpy print them, and strings of letters."""

from __future__ import annotations

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array, Objects
from fgc.compiler.schema import Axis, Field, spelling
from fgc.runtime.data.cells import Cells
from fgc.runtime.data.labels import Letter
from fgc.runtime.data.scalars import is_missing

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\[\]{}]|[^\s,:\[\]{}][^\s,\[\]{}]*""", re.DOTALL)
_WRAPPED = re.compile(r"np\.\w+\(('[^']*'|[^()]*)\)")  # as numpy prints its scalars in a list
_WORDS = {"None": None, "null": None, "nan": None, "NaN": None, "True": True, "False": False}
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_LONE_WORD = re.compile(r"\[[^\W\d][^\s,'\"]*\]")  # a token such as [CLS]


def as_lists(field: Field, column: Cells | Array) -> Objects | None:
    """A column of strings as the sequences that they spell, if every one of them does and the field takes one."""
    values = column.values if isinstance(column, Cells) else column
    if isinstance(values, np.ndarray) and values.dtype.kind not in "OU":
        return None
    first = next((value for value in values if isinstance(value, str) and value), None)
    if first is None or not (field.axes or field.type == "bag") or _is_label(field, first):
        return None
    bracketed = first[0] == "[" or (first[0] == "{" and field.type == "bag")
    if not (bracketed or are_words(field, [first])):
        return None
    cells = (column if isinstance(column, Cells) else Cells(list(column))).shared()
    texts = [value for value in cells.values if not (is_missing(value) or (isinstance(value, str) and not value))]
    if not bracketed and not are_words(field, texts):
        return None
    if set(map(type, texts)) - {str, np.str_} or all(map(_LONE_WORD.fullmatch, texts)):
        return None
    read = _parsed if bracketed else letters
    try:
        found = [read(value) if isinstance(value, str) and value else None for value in cells.values]
    except ValueError:
        return None
    return cells.spread(np.fromiter(found, object, len(found)))


def _is_label(field: Field, cell: str) -> bool:
    return isinstance(field.type, Axis) and cell in (field.type.labels or ())


def _parsed(text: str) -> Any:
    """Items are parted by commas or spaces. Raises ValueError unless the text is one list or mapping."""
    if text[0] + text[-1] not in ("[]", "{}"):
        raise ValueError
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    stack: list[list[Any]] = [[]]
    for token in _TOKEN.findall(_WRAPPED.sub(r"\1", text) if "np." in text else text):
        if token in ("[", "{"):
            stack.append([])
        elif token not in ("]", "}"):
            stack[-1].append(_item(token))
        elif len(stack) > 1:
            items = stack.pop()
            stack[-1].append(items if token == "]" else dict(zip(map(spelling, items[::2]), items[1::2], strict=True)))
        if len(stack) > limits.NESTING:
            raise ValueError
    [[found]] = stack
    return found


class _Omitted:
    """What numpy prints in place of the middle of a long array. No type takes it."""

    def __str__(self) -> str:
        return "..."


def _item(token: str) -> Any:
    if len(token) > 1 and token[0] == token[-1] and token[0] in "'\"":
        if "\\" not in token:
            return token[1:-1]
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(token)
        except SyntaxError:
            raise ValueError from None
    if _NUMBER.fullmatch(token):
        return int(token) if token.lstrip("+-").isdecimal() else float(token)
    return _Omitted() if token == "..." else _WORDS.get(token, token)


def letters(text: str) -> list[Letter]:
    kinds = {letter: Letter(letter) for letter in set(text)}
    return list(map(kinds.__getitem__, text))


def _has_letters(field: Field) -> bool:
    """Whether it is a sequence whose labels are all single characters, as those of DNA are."""
    labels = field.type.labels if len(field.axes) == 1 and isinstance(field.type, Axis) else None
    return labels is not None and all(isinstance(label, str) and len(label) == 1 for label in labels)


def is_letters(field: Field, value: Any) -> bool:
    """Whether a string that stands where a sequence belongs is that sequence, with a label in each character."""
    if not (isinstance(value, str) and len(field.axes) == 1 and isinstance(field.type, Axis)):
        return False
    if field.type.open is not None:
        return value.split() == [value]
    return _has_letters(field) or (value.isdecimal() and not any(isinstance(x, str) for x in field.type.labels or ()))


def are_words(field: Field, values: Any) -> bool:
    """Whether each of some strings is a sequence of letters, as none of them can be one label."""
    if not (_has_letters(field) and isinstance(values, list | tuple | np.ndarray) and np.iterable(values)):
        return False
    lengths = [len(value) if isinstance(value, str) and value != "NA" and "|" not in value else 0 for value in values]
    return 2 * sum(length > 1 for length in lengths) > len(lengths)
