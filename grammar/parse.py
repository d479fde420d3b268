"""Text to syntax tree."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import lark
from lark import Token
from lark.lark import PostLex

from fgc.base import limits
from fgc.base.errors import LimitError, ModelError, Source, Span, nearest
from fgc.grammar import lalr
from fgc.grammar import syntax as s

STATEMENTS = (
    *("domain", "size", "const", "data", "var", "weight", "sparse", "symmetric", "simplex", "import", "group"),
    *("factor", "require", "def", "let", "load", "observe", "intervene", "learn", "evaluate", "summary", "query"),
    *("sample_weights", "simulate", "residuals", "components", "compare"),
    "covariance",
    "ordered",
)
RESERVED = ("for", "in", "if", "else", "and", "or", "not", "implies", "from", "with", "true", "false", "inf")


def parse(source: Source) -> tuple[s.Node, ...]:
    """A file's statements."""
    statements: tuple[s.Node, ...] = _parse(source, "program")
    return statements


def parse_expression(source: Source) -> s.Node:
    expression: s.Node = _parse(source, "lone_expression")
    return expression


def _parse(source: Source, start: str) -> Any:
    if len(source.text) > limits.SOURCE_CHARACTERS:
        raise LimitError(
            f"{source.name} is longer than {limits.SOURCE_CHARACTERS:,} characters",
            hint="give large tables as `data`, or keep a large network as a .uai file",
        )
    try:
        tree = _parser().parse(source.text + "\n", start=start)
    except _BracketError as error:
        message, token = error.args
        raise ModelError(message, _span(source, token)) from None
    except (lark.UnexpectedCharacters, lark.UnexpectedToken) as error:
        raise _syntax_error(source, error) from None
    try:
        return _Builder(source).transform(tree)
    except lark.exceptions.VisitError as error:
        raise error.orig_exc from None


@functools.cache
def _parser() -> lark.Lark:
    return lalr.parser("fg.lark", start=["program", "lone_expression"], postlex=_Lines(), propagate_positions=True)


class _BracketError(Exception):
    pass


class _Lines(PostLex):
    """Drops the line ends inside brackets, but not those inside a def's braces, which alone follow a `)`."""

    always_accept = ("_NL",)

    def __repr__(self) -> str:
        return "_Lines()"

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        opened: list[tuple[Token, bool]] = []  # each open bracket, and whether lines go on inside it
        previous = ""
        for token in stream:
            if token in ("(", "[", "{"):
                opened.append((token, not (token == "{" and previous == ")")))
                if len(opened) > limits.NESTING:
                    raise _BracketError(f"brackets are nested more than {limits.NESTING} deep", token)
            elif token in (")", "]", "}") and opened:
                opened.pop()
            elif token.type == "_NL" and opened and opened[-1][1]:
                continue
            previous = str(token)
            yield token
        if opened:
            raise _BracketError(f"this `{opened[-1][0]}` is never closed", opened[-1][0])


def _span(source: Source, token: Token) -> Span:
    start = min(token.start_pos or 0, len(source.text))
    return Span(source, start, start + len(token))


_HINTS = (  # a pattern for the text from the fault on, and what its writer probably meant
    (r"\.[0-9]|[0-9]+\.(?!\.)|\.(?!\.)", "a decimal point has digits on both sides, as in 0.5 and 1.0"),
    (r"([\"'])(?!.*\1)", "this string does not end on its line"),
    (r"[0-9]+[^\W\d]", "a name does not start with a digit, and a product is written with `*`"),
    (r"[“”‘’]", 'write plain quotes: "'),  # noqa: RUF001
    (r"[−–—]", "write a plain minus: -"),  # noqa: RUF001
    (r"&", "write `and`"),
    (r"\|", "write `or`"),
    (r"!(?!=)", "write `not`"),
    (r"~", "`~` follows the variable in `factor: x ~ bernoulli(p)`; for a negation, write `not`"),
    (r"\^", "a power is written `**`"),
    (r";", "write one statement a line"),
    (r"//", "a comment starts with `#`"),
)
_EXPECTED = {"NAME": "a name", "STRING": "a quoted string", "NUMBER": "a number", "_NL": "the end of the line"}
_PUNCTUATION = {"COLON": ":", "EQUAL": "=", "RPAR": ")", "RSQB": "]", "RBRACE": "}", "COMMA": ",", "LPAR": "("}


def _syntax_error(source: Source, error: lark.UnexpectedCharacters | lark.UnexpectedToken) -> ModelError:
    start = min(error.pos_in_stream or 0, len(source.text))
    rest = source.text[start : start + 200]
    if isinstance(error, lark.UnexpectedToken):
        found, expected = str(error.token), set(error.accepts or error.expected)
    else:
        found, expected = re.findall(r"^\w+|^.", rest, re.S)[0], set(error.allowed)
    at_end = not found.strip() or found[0] == "\n"
    span = Span(source, start, start + (0 if at_end else len(found)))
    before = span.whole_line[: span.column - 1].strip()
    if source.text.lstrip()[:1].isdigit() and re.match(r"\s*\d+\s*\n\s*\n\s*\d+\s*\n", source.text):
        return ModelError("this is a libDAI factor graph, which only shares the ending .fg", span, "save it as .uai")
    if expected == {"LPAR"} and before.isidentifier():
        word = Span(source, source.text.rfind(before, 0, start), source.text.rfind(before, 0, start) + len(before))
        if before in STATEMENTS:
            return ModelError(f"`{before}` cannot stand in a def", word, "a def holds factors, requires and calls")
        hint = nearest(before, STATEMENTS) or "a line starts with a word such as `var`, `factor` or `query`"
        return ModelError(f"`{before}` does not start a statement", word, hint)
    if found in RESERVED and "NAME" in expected and "NUMBER" not in expected:
        return ModelError(f"`{found}` is a reserved word", span, "choose another name")
    hints = [hint for pattern, hint in _HINTS if re.match(pattern, rest)]
    if not before and expected & {"RPAR", "RSQB"}:
        hints.append("a bracket on an earlier line is still open")
    if found == "=" and before.startswith(("factor", "require", "def", "query")):
        hints.append("a comparison is written `==`")
    if found == "[" and before.endswith("]"):
        hints.append("subscripts share one pair of brackets, as in `x[i, j]`")
    if at_end and {"NAME", "NUMBER"} <= expected and not before.endswith((":", "=")):
        hints.append("to go on in the next line, put the expression in brackets")
    reads = "load|learn|evaluate|summary|sample_weights|simulate|residuals|components|compare"
    if expected == {"EQUAL"} and re.fullmatch(rf"({reads})\s+\w+", before):
        hints = ["a file's name goes in quotes"]
    if not (at_end or found.isprintable()):
        hints.append("this character is invisible: delete it")
    shown = "end of line" if at_end else f"`{found}`" if found.isprintable() else ascii(found)
    return ModelError(f"unexpected {shown}", span, hints[0] if hints else _expectation(expected))


def _expectation(expected: set[str]) -> str | None:
    if "FACTOR" in expected:
        return "expected a statement"
    if {"NAME", "NUMBER"} <= expected:
        return "expected an expression"
    words = [f"`{mark}`" for name, mark in _PUNCTUATION.items() if name in expected]
    words += [f"`{name[1:].lower()}`" for name in ("_ELSE", "_BY", "_WEIGHT") if name in expected]
    words += [word for name, word in _EXPECTED.items() if name in expected]
    return "expected " + " or ".join(words) if words else None


@lark.v_args(wrapper=lambda method, _, children, meta: method(meta, *children))
class _Builder(lark.visitors.Transformer_NonRecursive[Token, Any]):
    """One method for each rule of the grammar."""

    def __init__(self, source: Source) -> None:
        super().__init__(visit_tokens=False)
        self._source = source

    def _at(self, meta: Any) -> Span:
        return Span(self._source, meta.start_pos, meta.end_pos)

    def _items(self, _: Any, *items: Any) -> tuple[Any, ...]:
        return items

    declared_list = modifiers = weight_clause = parameters = arguments = _items
    sources = source = options = option = pair = _items

    def _only(self, _: Any, item: Any) -> Any:
        return item

    lone_expression = call_statement = _only

    def program(self, _: Any, *lines: Any) -> tuple[s.Node, ...]:
        return tuple(statement for line in lines for statement in (line if isinstance(line, tuple) else [line]))

    def domain(self, meta: Any, *parts: Any) -> s.Node:
        return s.Domain(self._at(meta), *parts)

    size = observe = _items

    def size_item(self, meta: Any, *parts: Any) -> s.Node:
        return s.Size(self._at(meta), *parts)

    def declared(self, _: Any, name: s.Name, *axes: s.Node) -> tuple[s.Name, tuple[s.Node, ...]]:
        return name, axes

    def const(self, meta: Any, declared: Any, kind: Any, value: s.Node, options: Any, in_file: bool = False) -> s.Node:
        return s.Const(self._at(meta), declared[0], declared[1], kind, value, options, in_file)

    def const_from(self, meta: Any, declared: Any, kind: Any, path: s.Node, options: Any) -> s.Node:
        return self.const(meta, declared, kind, path, options, True)

    def data(self, meta: Any, declared: Any, kind: s.Node, column: Any, role: str = "data") -> tuple[s.Node, ...]:
        if column and len(declared) > 1:
            raise ModelError("`from` names the column of one name", column.span, "declare each on its own line")
        return tuple(s.Field(self._at(meta), role, name, axes, kind, column) for name, axes in declared)

    def var(self, meta: Any, declared: Any, kind: s.Node, column: Any) -> Any:
        return self.data(meta, declared, kind, column, "var")

    weight_item = weight_axes = weight_axis = _items

    def weight(self, meta: Any, modifiers: Any, *items: Any) -> tuple[s.Node, ...]:
        weights = []
        for name, written, *clauses in items:
            *axes, guard = written or (None,)
            given = {str(mark): value for mark, value in clauses}
            if len({mark[0] for mark in given}) < len(clauses):
                raise ModelError("a weight has one start value and one bound on each side", clauses[-1][1].span)
            flags = ("sparse" in modifiers, "symmetric" in modifiers, "covariance" in modifiers)
            values = given.get("="), given.get(">=") or given.get(">"), given.get("<=") or given.get("<")
            strict = ">" in given, "<" in given
            kinds, indices = ("simplex" in modifiers, "ordered" in modifiers), tuple(index for index, _ in axes)
            shape = tuple(axis for _, axis in axes)
            weights.append(s.Weight(self._at(meta), name, shape, *flags, *values, strict, *kinds, indices, guard))
        return tuple(weights)

    def import_(self, meta: Any, module: Any) -> s.Node:
        return s.Import(self._at(meta), module)

    def group(self, meta: Any, column: s.Literal) -> s.Node:
        return s.GroupBy(self._at(meta), column)

    def range(self, meta: Any, *ends: s.Node) -> s.Node:
        return s.Range(self._at(meta), *ends)

    def factor(self, meta: Any, word: Token, name: Any, loops: Any, body: s.Node) -> s.Node:
        indices, guard = loops or ((), None)
        return s.Factor(self._at(meta), word == "require", name, indices, guard, body)

    def distributed(self, meta: Any, *parts: s.Node) -> s.Node:
        return s.Distributed(self._at(meta), *parts)

    def loops(self, _: Any, *parts: Any) -> tuple[Any, Any]:
        return parts[:-1], parts[-1]

    def loop(self, meta: Any, *parts: Any) -> s.Node:
        return s.Loop(self._at(meta), *parts)

    def macro(self, meta: Any, *parts: Any) -> s.Node:
        return s.Def(self._at(meta), *parts)

    def let(self, meta: Any, name: s.Name, axes: Any, body: s.Node) -> s.Node:
        loops, guard = axes or ((), None)
        return s.Let(self._at(meta), name, loops, guard, body)

    def template(self, meta: Any, name: s.Name, parameters: Any, *body: Any) -> s.Node:
        return s.Def(self._at(meta), name, parameters, body)

    def load(self, meta: Any, *parts: Any) -> s.Node:
        return s.Read(self._at(meta), self._at(meta).text.split()[0].split('"')[0].split("'")[0], *parts)

    learn = evaluate = summary = sample_weights = after_fit = load

    def observed_value(self, meta: Any, target: Any, value: s.Node) -> s.Node:
        return s.Observe(self._at(meta), target, value, among=False)

    def intervene(self, _: Any, *observations: s.Observe) -> tuple[s.Node, ...]:
        return tuple(replace(observation, verb="intervene") for observation in observations)

    def observed_set(self, meta: Any, target: Any, value: s.Node) -> s.Node:
        return s.Observe(self._at(meta), target, value, among=True)

    def query(self, meta: Any, *parts: Any) -> s.Node:
        return s.Query(self._at(meta), *parts)

    def conditional(self, meta: Any, *parts: s.Node) -> s.Node:
        return s.Conditional(self._at(meta), *parts)

    def unary(self, meta: Any, operator: Token, operand: s.Node) -> s.Node:
        return s.Operation(self._at(meta), str(operator), (operand,))

    def _join(self, left: s.Node, operator: str, right: s.Node) -> s.Node:
        start, end = left.span.start, right.span.end
        # Operands' spans leave out their own parentheses; take in those that would be left unmatched.
        depth = lowest = 0
        for mark in re.findall(r"[()]", self._source.text[start:end]) if end - start < 400 else ():
            depth += 1 if mark == "(" else -1
            lowest = min(lowest, depth)
        for _ in range(-lowest):
            start = max(self._source.text.rfind("(", 0, start), 0)
        for _ in range(depth - lowest):
            end = self._source.text.find(")", end) + 1 or end
        return s.Operation(Span(self._source, start, end), str(operator), (left, right))

    def binary(self, _: Any, first: s.Node, *rest: Any) -> s.Node:
        """Groups from the left; but a long sum, `and` or `or` in halves, so that length is not nesting."""
        if len(rest) > 32:
            for at in range(len(rest) // 4 * 2, len(rest), 2):
                if rest[at] in ("+", "and", "or"):
                    return self._join(self.binary(_, first, *rest[:at]), rest[at], self.binary(_, *rest[at + 1 :]))
        for operator, operand in zip(rest[::2], rest[1::2], strict=True):
            first = self._join(first, operator, operand)
        return first

    disjunction = conjunction = sum = product = binary

    def comparison(self, meta: Any, *parts: Any) -> Any:
        links: list[Any] = [
            item for at in range(1, len(parts), 2) for item in ("and", self._join(*parts[at - 1 : at + 2]))
        ]
        return self.binary(meta, *links[1:])

    def member(self, meta: Any, item: s.Node, negated: Any, among: s.Node) -> s.Node:
        member = s.Member(self._at(meta), item, among)
        return s.Operation(member.span, "not", (member,)) if negated else member

    def reduction(self, meta: Any, name: s.Name, body: s.Node, loops: Any) -> s.Node:
        return s.Reduction(self._at(meta), name, body, *loops)

    def list_(self, meta: Any, *items: s.Node) -> s.Node:
        return s.List(self._at(meta), items)

    def set_(self, meta: Any, *items: s.Node) -> s.Node:
        return s.Set(self._at(meta), items)

    def mapping(self, meta: Any, *pairs: Any) -> s.Node:
        return s.Mapping(self._at(meta), pairs)

    def subscript(self, meta: Any, name: s.Name, *indices: s.Node) -> s.Node:
        return s.Subscript(self._at(meta), name, indices)

    def call(self, meta: Any, name: s.Name, *arguments: s.Node) -> s.Node:
        return s.Call(self._at(meta), name, arguments)

    def name(self, meta: Any, token: Token) -> s.Node:
        return s.Name(self._at(meta), str(token))

    def truth(self, meta: Any, token: Token) -> s.Node:
        return s.Literal(self._at(meta), token == "true")

    def number(self, meta: Any, token: Token) -> s.Node:
        if token.isdigit() and (len(token) > 100 or int(token) > limits.INTEGER):
            raise LimitError("this integer is past 2**62", self._at(meta), "write a real, such as 1e30")
        return s.Literal(self._at(meta), int(token) if token.isdigit() else float(token))

    def string(self, meta: Any, token: Token) -> s.Node:
        # A backslash escapes only a quote or itself, so that Windows paths read as they are typed.
        return s.Literal(self._at(meta), re.sub(r"""\\(["'\\])""", r"\1", token[1:-1]))
