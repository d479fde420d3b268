"""LALR parsers, with their tables kept in the cache: building one takes longer than checking a model."""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Mapping
from importlib import resources
from typing import Any

import lark

from fgc.base import cache
from fgc.base.errors import DataError


def parser(grammar_file: str, **options: Any) -> lark.Lark:
    grammar = resources.files("fgc.grammar").joinpath(grammar_file).read_text(encoding="utf-8")
    path = cache.entry("parser", grammar, sorted(options.items()), lark.__version__, sys.version, ending=".bin")
    if content := cache.fetch(path):
        loaded: lark.Lark = lark.Lark.load(io.BytesIO(content))
        return loaded
    built, saved = lark.Lark(grammar, parser="lalr", **options), io.BytesIO()
    built.save(saved)
    cache.store(path, saved.getvalue())
    return built


_kept = functools.cache(parser)


def parsed(grammar: str, text: str, file: str, words: Mapping[str, str], hints: Mapping[str, str] = {}) -> list[Any]:
    """The blocks of a network's file. `words` name terminals in a message, and `hints` go with an expected word."""

    def spelling(terminal: str) -> str:
        if terminal in words or terminal == "$END":
            return words.get(terminal, "the end of the file")
        pattern = _kept(grammar).get_terminal(terminal).pattern
        return f"`{pattern.value if pattern.type == 'str' else terminal.strip('_').lower()}`"

    try:
        return _kept(grammar).parse(text).children
    except lark.UnexpectedToken as error:
        names, ended, row, column, at = error.expected, error.token.type == "$END", *_place(error)
    except lark.UnexpectedCharacters as error:
        names, ended, row, column, at = error.allowed, False, *_place(error)
    found = spelling("$END") if ended else f"`{text[at:][:40].split()[0]}`"
    expected = sorted({spelling(name) for name in names if not name.startswith("__")})
    hint = None if ended else next(filter(None, map(hints.get, expected)), None)
    message = f"expected {' or '.join(expected)}, but found {found}"
    raise DataError(message, hint=hint, file=file, row=row, column=None if ended else column)


def _place(error: lark.UnexpectedInput) -> tuple[int, int, int]:
    return error.line, error.column, error.pos_in_stream or 0
