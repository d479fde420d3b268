"""The commands of a .fg file, with their targets and values checked as far as they can be without data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fgc.base import limits
from fgc.base.errors import LimitError, ModelError, nearest
from fgc.compiler import ir
from fgc.compiler.checker import axes, values
from fgc.compiler.checker.constants import literal
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.names import Ref
from fgc.compiler.ir.program import Command
from fgc.compiler.schema import Axis, Field, as_subscript
from fgc.grammar import syntax as s

QUERIES = (
    *("marginals", "joint", "map", "top", "sample", "logz", "entropy", "expect", "maxmarginals", "factor"),
    "filter",
)
Resolve = Callable[[s.Node], s.Node]


def command(checker: Expressions, resolve: Resolve, line: s.Read | s.Observe | s.Query) -> Command:
    if isinstance(line, s.Observe):
        return _observe(checker, resolve(line.target), resolve(line.value), line)
    options = options_of(checker, resolve, line)
    if isinstance(line, s.Query):
        return Command(line.kind.id, line.span, _arguments(checker, resolve, line), options=options)
    named = {_field(resolve(name)).name: path.value for name, path in line.sources if name}
    return Command(line.verb, line.span, tuple(path.value for name, path in line.sources if not name), named, options)


def options_of(checker: Expressions, resolve: Resolve, line: s.Read | s.Query | s.Const) -> dict[str, Any]:
    options = {name.id: _option(checker, resolve, name.id, value) for name, value in line.options}
    if len(options) < len(line.options):
        raise ModelError("an option is given twice", line.options[-1][0].span)
    return options


def _option(checker: Expressions, resolve: Resolve, name: str, value: s.Node) -> Any:
    """Where an option takes names, a word is itself whatever is declared under it."""
    named = ("method", "objective", "blocks", "device", "targets", "format", "target", "of", "profile")
    if isinstance(value, s.Name) and name in named:
        return value.id
    if isinstance(value, s.List) and name in ("of", "profile"):
        return [_option(checker, resolve, name, item) for item in value.items]
    if isinstance(value, s.List | s.Set) and name == "targets":
        return [_target(checker, resolve(item), "var")[1] for item in value.items]
    if isinstance(value, s.Name | s.Subscript | s.List | s.Set) and name == "fixed":
        return [item.span.text.strip("\"'") for item in getattr(value, "items", [value])]
    if isinstance(value, s.Mapping):
        words = name in ("missing", "label_names", "fixed")
        return {key.span.text.strip("\"'"): literal(checker, resolve(item), words=words) for key, item in value.pairs}
    return literal(checker, resolve(value), words=True)


def _arguments(checker: Expressions, resolve: Resolve, line: s.Query) -> tuple[Any, ...]:
    kind, given = line.kind.id, line.arguments
    if kind not in QUERIES:
        raise ModelError(
            f"`{kind}` is not a query",
            line.kind.span,
            nearest(kind, QUERIES) or f"the queries are {', '.join(QUERIES)}",
        )
    wanted = {"top": "a count", "sample": "a count", "expect": "an expression", "factor": "the name of a factor"}.get(
        kind
    )
    if wanted and len(given) != 1:
        raise ModelError(f"`query {kind}` takes {wanted}", line.span)
    if kind in ("logz", "entropy") and given:
        raise ModelError(f"`query {kind}` takes no argument", given[0].span)
    if kind == "joint" and not given:
        raise ModelError("`query joint` needs a target", line.span)
    if kind in ("expect", "factor"):
        return (line.span.source.text[line.kind.span.end : _end_of_arguments(line)].strip(),)
    if wanted:
        count = literal(checker, resolve(given[0]))
        if type(count) is not int or count < 1:
            raise ModelError("a count is a whole number from 1", given[0].span)
        return (count,)
    return tuple(_target(checker, resolve(target), "var")[1] for target in given)


def _end_of_arguments(line: s.Query) -> int:
    """An expression's own span leaves out the brackets around it."""
    return line.span.source.text.rfind("with", 0, line.options[0][0].span.start) if line.options else line.span.end


def _field(name: s.Node, role: str | None = None) -> Field:
    if isinstance(name, Ref) and name.declared is None:
        raise name.unknown()
    if not (isinstance(name, Ref) and isinstance(name.meaning, Field) and role in (None, name.meaning.role)):
        raise ModelError(f"`{name.span.text}` is not {'a variable' if role else 'a variable or data'}", name.span)
    return name.meaning


def _target(checker: Expressions, node: s.Node, role: str | None = None) -> tuple[Field, str]:
    """A target's field, and its text with each subscript as a label."""
    if not isinstance(node, s.Subscript):
        return (field := _field(node, role)), field.name
    field = _field(node.name, role)
    if len(node.indices) > len(field.axes):
        checker.value(node)
    labels = [
        _labels(literal(checker, i, words=True, expected=axis), axis, i)
        for i, axis in zip(node.indices, field.axes, strict=False)
    ]
    return field, f"{field.name}[{', '.join(map(as_subscript, labels))}]"


def _labels(given: Any, axis: Axis, node: s.Node) -> Any:
    soft = isinstance(given, dict) and not isinstance(given.get("in"), list | set)
    for item in given if soft or isinstance(given, list | set) else ():
        _labels(item, axis, node)
    if not isinstance(given, list | set | dict) and values.is_fixed(axis) and values.place(axis, given) is None:
        raise values.outside(axis, given, node.span)
    return given


def _observe(checker: Expressions, target: s.Node, value: s.Node, line: s.Observe) -> Command:
    command = Command(line.verb, line.span)
    if isinstance(target, Ref) and isinstance(target.meaning, ir.Node) and target.meaning.op == "size":
        return replace(command, named={target.id: literal(checker, value)})
    field, key = _target(checker, target, "var" if line.among else None)
    axis = field.type if isinstance(field.type, Axis) else None
    if line.among and not isinstance(value, s.Set):
        among = axes.axis(checker.value, value)
        if not values.is_fixed(among):
            raise ModelError("these labels are not known without data", value.span)
        if among.extent({}, {}) > limits.STATES:
            raise LimitError(f"a variable has at most {limits.STATES:,} labels", value.span)
        given = set(among.labels_for({}, {}))
    else:
        given = literal(checker, value, words=True, expected=axis)
    return replace(command, named={key: _labels(given, axis, value) if axis else given})
