"""The errors and warnings that users see, and the one place that draws them."""

from __future__ import annotations

import difflib
import math
import sys
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Source:
    """A model's text, under the name that messages call it by."""

    name: str
    text: str = field(repr=False)


@dataclass(frozen=True)
class Span:
    """The characters `source.text[start:end]`."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def whole_line(self) -> str:
        end = self.source.text.find("\n", self.start)
        return self.source.text[self.start - self.column + 1 : None if end < 0 else end]

    def draw(self) -> list[str]:
        """The place, its line and carets under the span; a long line is cut to the part around it."""
        line, left = self.whole_line.replace("\t", " "), self.column - 1
        skip = max(0, left - 60) if len(line) > 120 else 0
        line, left = line[skip : skip + 120], left - skip
        carets = "^" * max(1, _width(line[left : left + self.end - self.start]))
        gutter = " " * len(str(self.line))
        return [
            f" {gutter}--> {self.source.name}:{self.line}:{self.column}",
            f" {gutter} |",
            f" {self.line} | {line}".rstrip(),
            f" {gutter} | {' ' * _width(line[:left])}{carets}",
        ]


def _width(text: str) -> int:
    """The width of a text, in a terminal's cells."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def render(message: str, span: Span | None, hint: str | None) -> str:
    lines = [message, *(span.draw() if span else [])]
    if hint:
        lines.append(f" {' ' * len(str(span.line if span else 1))} = {hint}")
    return "\n".join(lines)


def nearest(word: object, known: Iterable[object]) -> str | None:
    """The hint for a misspelt word, if something known is close to it."""
    by_lower = {str(name).lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower, n=1)
    return f"did you mean `{by_lower[close[0]]}`?" if close else None


def listing(items: Iterable[object], most: int = 8) -> str:
    """`a, b, c`, cut short if there are many."""
    words = [str(item) for item in items]
    return ", ".join(words if len(words) <= most else [*words[: most - 2], "...", words[-1]])


def amount(count: float) -> str:
    """A number of bytes, as the `memory` option would be written."""
    power = min(int(math.log(max(count, 1), 1024)), 4)
    return f"{count / 1024**power:.4g} {('bytes', 'KB', 'MB', 'GB', 'TB')[power]}"


class Error(Exception):
    """The base of every error that fgc raises about a model, its data or an option."""

    def __init__(self, message: str, span: Span | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message, self.span, self.hint = message, span, hint

    def __str__(self) -> str:
        return render(self.message, self.span, self.hint)


class ModelError(Error):
    """A fault in the text of a model."""

    @property
    def line(self) -> int | None:
        return self.span.line if self.span else None

    @property
    def column(self) -> int | None:
        return self.span.column if self.span else None


class DataError(Error):
    """A fault in data or evidence. `row` counts a file's lines from 1; `column` is a header or a number from 1."""

    def __init__(
        self,
        message: str,
        span: Span | None = None,
        hint: str | None = None,
        *,
        file: str | None = None,
        row: int | None = None,
        column: str | int | None = None,
    ) -> None:
        super().__init__(message, span, hint)
        self.file, self.row, self.column = file, row, column

    def __str__(self) -> str:
        place = [self.file, self.row and f"row {self.row}", self.column and f"column {self.column}"]
        prefix = ", ".join(str(part) for part in place if part)
        return f"{prefix}: {super().__str__()}" if prefix else super().__str__()


class ImpossibleError(Error):
    """Raised when it is proved that no state fits the constraints and the evidence."""


class LimitError(Error):
    """The job needs more than a limit allows, or a search found no allowed state."""


class OptionError(Error, ValueError):
    """An unknown option, a bad value for one, or a method that cannot do what is asked."""


class ModelWarning(UserWarning):
    """The model runs, but probably not as its author meant."""


class ConvergenceWarning(UserWarning):
    """An approximate answer or a fit did not converge."""


def caller_level() -> int:
    """The `stacklevel` of the first frame that is not fgc's."""
    frame: Any = sys._getframe(1)
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("fgc", "contextlib"):
        frame, level = frame.f_back, level + 1
    return level
