"""LALR parsers, with their tables kept in the cache: building one takes longer than checking a model."""

from __future__ import annotations

import io
import sys
from importlib import resources
from typing import Any

import lark

from fgc.base import cache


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
