"""BIF text as blocks. Their words are Lark's tokens, which know their line."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import lark
from lark import Token

from fgc.base.errors import DataError
from fgc.grammar.tables import parser

_WORDS = {
    "NAME": "a name",
    "QUOTED": "a name",
    "STATE": "a name",
    "NUMBERS": "a number",
    "COUNT": "the number of states",
    "$END": "the end of the file",
}


class Variable(NamedTuple):
    name: Token
    declared: int  # the number of states
    states: list[Token]  # with the commas between them


class Row(NamedTuple):
    """`head` is `table`, `default`, or the bracket before the parents' states."""

    head: Token
    states: list[Token]
    numbers: str


class Probability(NamedTuple):
    child: Token
    parents: list[Token]
    rows: list[Row]


@functools.cache
def _parser() -> lark.Lark:
    return parser("bif.lark")


def parse(text: str, file: str) -> tuple[list[Variable], list[Probability]]:
    try:
        blocks: list[Any] = _parser().parse(text).children
    except lark.UnexpectedInput as error:
        raise _unexpected(error, text, file) from None
    variables, probabilities = [], []
    for block in blocks:
        if block.data == "variable":
            name, count, states = block.children
            variables.append(Variable(name, int(count), states.children))
        elif block.data == "probability":
            child, parents, *rows = block.children
            probabilities.append(Probability(child, parents.children, [_row(*row.children) for row in rows]))
    return variables, probabilities


def _row(head: Token, *parts: Any) -> Row:
    return Row(head, parts[0].children if head.type == "OPEN" else [], " ".join(parts[-1].children))


def _unexpected(error: Any, text: str, file: str) -> DataError:
    ended = isinstance(error, lark.UnexpectedToken) and error.token.type == "$END"
    found = _WORDS["$END"] if ended else f"`{text[error.pos_in_stream :][:40].split()[0]}`"
    names = error.expected if isinstance(error, lark.UnexpectedToken) else error.allowed
    expected = sorted({_spelling(name) for name in names if not name.startswith("__")})
    message = f"expected {' or '.join(expected)}, but found {found}"
    return DataError(message, file=file, row=error.line, column=None if ended else error.column)


def _spelling(terminal: str) -> str:
    if terminal in _WORDS:
        return _WORDS[terminal]
    pattern = _parser().get_terminal(terminal).pattern
    return f"`{pattern.value if pattern.type == 'str' else terminal.strip('_').lower()}`"
