"""HTML for Jupyter, in which users' text stays text."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import Any

from fgc.compiler.schema import spelling


def table(header: Sequence[str], rows: Sequence[Sequence[Any]], caption: str) -> str:
    body = f"<thead>{_row('th', header)}</thead><tbody>{''.join(_row('td', row) for row in rows)}</tbody>"
    return f'<div class="tex2jax_ignore mathjax_ignore"><table>{body}</table><small>{escape(caption)}</small></div>'


def preformatted(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def _row(tag: str, cells: Sequence[Any]) -> str:
    texts = (f"{cell:.6g}" if isinstance(cell, float) else spelling(cell) for cell in cells)
    return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in texts)}</tr>"
