"""IPython and Jupyter: the `%%fg` cell, and results as HTML."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from fgc.base.errors import Error, OptionError, Source
from fgc.compiler.schema import spelling
from fgc.loading import from_source
from fgc.results import Assignment, Result

_MOST_CELLS = 40


def register(shell: Any) -> None:
    def fg(line: str, cell: str) -> None:
        """`%%fg NAME` compiles the cell, and binds the model to NAME, by default `model`."""
        from IPython.core.error import UsageError

        name = line.strip() or "model"
        try:
            if not name.isidentifier():
                raise OptionError(f"`{name}` cannot name a model", hint="as in `%%fg tagger`")
            # The blank line stands for the magic's own, so that messages count lines as the editor does.
            shell.user_ns[name] = from_source(Source("<cell>", f"\n{cell}"), None, Path())
        except Error as error:
            raise UsageError(str(error)) from None

    shell.register_magic_function(fg, "cell")


def result_html(result: Result) -> str:
    """A table, or the shortened text where a table would be long."""
    values = list(result.values()) if isinstance(result, Mapping) else [getattr(result, "table", 0)]
    if sum(map(np.size, values)) > _MOST_CELLS:
        return preformatted(repr(result))
    score = f"score {result.score:.6f}; " if isinstance(result, Assignment) else ""
    header, rows = result.rows()
    table = (
        f"<table><thead>{_row('th', header)}</thead><tbody>{''.join(_row('td', row) for row in rows)}</tbody></table>"
    )
    return f'<div class="tex2jax_ignore mathjax_ignore">{table}<small>{escape(f"{score}{result.report}")}</small></div>'


def preformatted(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def _row(tag: str, cells: Sequence[Any]) -> str:
    texts = (f"{cell:.6g}" if isinstance(cell, float) else spelling(cell) for cell in cells)
    return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in texts)}</tr>"
