"""BIF text as blocks. Their words are Lark's tokens, which know their line."""

from __future__ import annotations

from typing import Any, NamedTuple

from lark import Token

from fgc.grammar.lalr import parsed

_WORDS = {
    **dict.fromkeys(("NAME", "QUOTED", "STATE", "INTERVAL"), "a name"),
    "NUMBERS": "a number",
    "COUNT": "the number of states",
}
_QUOTES = 'a name or a state that holds one of , ; { } ( ) goes in quotes, as in "weight (kg)"'


class Variable(NamedTuple):
    name: list[Token]  # its words
    row: int
    declared: int  # the number of states
    states: list[Token]  # with the commas between them
    properties: list[Token]


class Row(NamedTuple):
    """`head` is `table`, `default`, or the bracket before the parents' states."""

    head: Token
    states: list[Token]
    numbers: str


class Probability(NamedTuple):
    family: list[Token]  # the child and its parents, with the bar and the commas between them
    row: int
    rows: list[Row]


def parse(text: str, file: str) -> tuple[list[Variable], list[Probability]]:
    variables, probabilities = [], []
    for block in parsed("bif.lark", text, file, _WORDS, {"a name": _QUOTES}):
        parts = [getattr(part, "children", part) for part in block.children]
        if block.data == "variable":
            name, before, count, states, after = parts
            variables.append(Variable(name, name[0].line, int(count), states, before + after))
        elif block.data == "probability":
            family, *rows = parts
            probabilities.append(Probability(family, family[0].line, [_row(*r) for r in rows if isinstance(r, list)]))
    return variables, probabilities


def _row(head: Token, *parts: Any) -> Row:
    return Row(head, parts[0].children, " ".join(parts[1:])) if head.type == "OPEN" else Row(head, [], " ".join(parts))
