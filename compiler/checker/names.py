"""What each name stands for. Defs are expanded here, hygienically: a body sees the names declared before its def."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, fields, replace
from typing import Any

from fgc.base import limits
from fgc.base.errors import LimitError, ModelError, Span, nearest
from fgc.compiler.ir.densities import ORDINAL
from fgc.compiler.ir.families import FAMILIES
from fgc.compiler.schema import Label, spelling
from fgc.grammar import syntax as s

_HYPHENATED = re.compile(r"\w+-[^\W\d]\w*")  # such as B-PER
CENSORED = ("left_censored", "right_censored")  # in the order of a family's tails
ARGUMENTS = {  # of the built-in distributions
    "categorical": ("p[c] for c",),
    "categorical_logit": ("score[c] for c",),
    **{name: tuple(argument.name for argument in family.arguments) for name, family in FAMILIES.items()},
    **dict.fromkeys(ORDINAL, ("z", "cuts")),
    **dict.fromkeys(CENSORED, ("distribution",)),
    "multi_normal": ("mean", "covariance"),
    "ctmc": ("rates", "from", "elapsed"),  # and perhaps `exact`
    "dirichlet": ("alpha",),
    "inv_wishart": ("nu", "scale"),
}


@dataclass(frozen=True, eq=False)
class Declared:
    """`meaning` is an Axis, Field, Table, Weight, Let, Macro, Index or Argument, or a size's or const's node."""

    meaning: Any
    span: Span

    @property
    def note(self) -> str:
        return f"declared on line {self.span.line}: {self.span.whole_line.split('#')[0].strip()[:80]}"


Scope = MutableMapping[str, Declared]


@dataclass(frozen=True)
class Macro:
    definition: s.Def
    scope: Scope


@dataclass(frozen=True)
class Argument:
    """Passed by name, so that it may be an array, a domain or another def as well as an expression."""

    expression: s.Node
    scope: Scope


class Index:
    """One expansion of one loop."""


class Ref(s.Name):
    """A resolved name. If nothing is declared under it, it is a built-in, a label or a mistake."""

    declared: Declared | None
    scope: Scope

    @property
    def meaning(self) -> Any:
        return self.declared and self.declared.meaning

    def unknown(self, others: tuple[Label, ...] = ()) -> ModelError:
        hint = nearest(self.id, [*self.scope, *map(spelling, others)]) or "names are declared before they are used"
        if word := _HYPHENATED.match(self.span.source.text, self.span.start):
            hint = f"if `{word[0]}` is a label, write it in quotes; otherwise, {hint}"
        return ModelError(f"`{self.id}` is not declared", self.span, hint)


class Distribution(s.Node):
    """A resolved `~`. A categorical or a def has one argument, in which the index of `loop` stands for the child.

    In a row of cuts or of a `multi_normal`, that index runs along the row. An "if" has a condition and two
    distributions for its arguments, and a censoring has one distribution.
    """

    child: s.Node
    family: str  # a key of ARGUMENTS, "stationary", "def" or "if"
    arguments: tuple[s.Node, ...]
    loop: s.Loop | None = None
    in_def: bool = False


def _entry_of_row(row: s.Node, loop: s.Loop) -> s.Node | None:
    """The entry at the loop's index, if this is an array with one subscript short."""
    array, indices = (row.name, row.indices) if isinstance(row, s.Subscript) else (row, ())
    if isinstance(array, Ref) and array.declared is None:
        raise array.unknown()
    if not isinstance(array, Ref) or len(getattr(array.meaning, "axes", ())) != len(indices) + 1:
        return None
    return s.Subscript(row.span, array, (*indices, loop.index))


def meaning(node: s.Node) -> Any:
    return node.meaning if isinstance(node, Ref) else None


def children(node: s.Node) -> Iterator[s.Node]:
    for part in fields(node):
        value = getattr(node, part.name)
        yield from (item for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, s.Node))


def _before(names: Scope, scope: Scope) -> Scope:
    """One flat chain, so that a look-up does not recurse."""
    return scope.new_child(names) if isinstance(scope, ChainMap) else ChainMap(names, scope)


class Resolver:
    """Copies syntax with a `Ref` for each name and with no call of a def left."""

    def __init__(self) -> None:
        self._nodes = 0
        self.used: set[Declared] = set()

    def factors(self, statement: s.Factor | s.Call, scope: Scope, calls: int = 0) -> Iterator[s.Factor]:
        if isinstance(statement, s.Factor):
            self._nodes += 20 * bool(calls)  # a line costs the compiler as much as that many parts
            loops, inner = self._loops(statement.loops, scope, 0, calls)
            guard = statement.guard and self.resolve(statement.guard, inner, 0, calls)
            yield replace(statement, loops=loops, guard=guard, body=self.resolve(statement.body, inner, 0, calls))
            return
        name = self._name(statement.name, scope, 0, calls)
        if name.declared is None:
            raise name.unknown()
        if not (isinstance(name.meaning, Macro) and isinstance(name.meaning.definition.body, tuple)):
            raise ModelError(f"`{name.id}` is not a group of factors", name.span, "a score goes after `factor:`")
        inner = self._bind(name, statement, scope, calls)
        for line in name.meaning.definition.body:
            yield from self.factors(line, inner, calls + 1)

    def weight(self, line: s.Weight, scope: Scope) -> s.Weight:
        """The weight's line, with its start value, its bounds and its guard resolved.

        Only the guard sees the indices.
        """
        loops, inner = self._loops(tuple(s.Loop(name.span, name, None) for name in line.indices if name), scope, 0, 0)
        refs = iter(loop.index for loop in loops)
        start, lower, upper = (part and self.resolve(part, scope) for part in (line.start, line.lower, line.upper))
        indices, guard = (
            tuple(name and next(refs) for name in line.indices),
            line.guard and self.resolve(line.guard, inner),
        )
        return replace(line, start=start, lower=lower, upper=upper, indices=indices, guard=guard)

    def let(self, line: s.Let, scope: Scope) -> s.Let:
        loops, inner = self._loops(line.loops, scope, 0, 0)
        guard = line.guard and self.resolve(line.guard, inner)
        return replace(line, loops=loops, guard=guard, body=self.resolve(line.body, inner))

    def resolve(self, node: s.Node, scope: Scope, depth: int = 0, calls: int = 0) -> s.Node:
        if all(isinstance(part, s.Literal) for part in getattr(node, "operands", [node])):
            return node  # so that a table of numbers, with their signs, counts as one part
        self._nodes += 1
        if depth > limits.NESTING:
            raise LimitError(f"this is nested more than {limits.NESTING} deep", node.span)
        if self._nodes > limits.EXPANDED_NODES:
            raise LimitError(f"with its defs expanded, the model has over {limits.EXPANDED_NODES:,} parts", node.span)
        depth += 1
        match node:
            case s.Name():
                declared = scope.get(node.id)
                if declared and isinstance(declared.meaning, Argument):
                    return self.resolve(declared.meaning.expression, declared.meaning.scope, depth - 1, calls)
                if declared:
                    self.used.add(declared)
                return Ref(node.span, node.id, declared, scope)
            case s.Subscript():
                array = self.resolve(node.name, scope, depth, calls)
                indices = tuple([self.resolve(index, scope, depth, calls) for index in node.indices])
                if isinstance(array, s.Subscript):  # a row that was passed to a def
                    return s.Subscript(node.span, array.name, array.indices + indices)
                if not isinstance(array, Ref):
                    raise ModelError(f"`{array.span.text}` takes no subscript", node.span)
                return s.Subscript(node.span, array, indices)
            case s.Call():
                name = self._name(node.name, scope, depth, calls)
                if not isinstance(name.meaning, Macro):
                    return s.Call(
                        node.span, name, tuple([self.resolve(a, scope, depth, calls) for a in node.arguments])
                    )
                body = name.meaning.definition.body
                if isinstance(body, tuple):
                    raise ModelError(f"`{name.id}` is a group of factors", node.span, "call it on a line of its own")
                return self.resolve(body, self._bind(name, node, scope, calls), depth - 1, calls + 1)
            case s.Reduction():
                loops, inner = self._loops(node.loops, scope, depth, calls)
                guard = node.guard and self.resolve(node.guard, inner, depth, calls)
                return s.Reduction(node.span, node.name, self.resolve(node.body, inner, depth, calls), loops, guard)
            case s.Distributed():
                return replace(self._distribution(node, scope, depth, calls), in_def=calls > 0)
            case s.Mapping():
                pairs = [
                    (self.resolve(k, scope, depth, calls), self.resolve(v, scope, depth, calls)) for k, v in node.pairs
                ]
                return s.Mapping(node.span, tuple(pairs))
            case s.Operation():
                operands = tuple([self.resolve(operand, scope, depth, calls) for operand in node.operands])
                return s.Operation(node.span, node.operator, operands)
        parts = [self.resolve(child, scope, depth, calls) for child in children(node)]
        return type(node)(node.span, *([tuple(parts)] if isinstance(node, s.List | s.Set) else parts))

    def _distribution(self, node: s.Distributed, scope: Scope, depth: int, calls: int) -> Distribution:
        child, call = self.resolve(node.child, scope, depth, calls), node.distribution
        if depth > limits.NESTING:
            raise LimitError(f"this is nested more than {limits.NESTING} deep", call.span)

        def part(written: s.Node) -> Distribution:
            return self._distribution(s.Distributed(written.span, node.child, written), scope, depth + 1, calls)

        if isinstance(call, s.Conditional):
            condition = self.resolve(call.condition, scope, depth, calls)
            return Distribution(node.span, child, "if", (condition, part(call.then), part(call.otherwise)))
        if not isinstance(call, s.Call | s.Reduction):
            raise ModelError("a distribution is needed after `~`", call.span, "such as `normal(mean, sd)`")
        name, label = self._name(call.name, scope, depth, calls), "the child"  # no name of the user's has a space
        inner = _before({label: Declared(Index(), node.child.span)}, scope)
        index = s.Name(node.child.span, label)
        loop = s.Loop(index.span, Ref(index.span, label, inner[label], inner), None)
        definition = name.meaning.definition if isinstance(name.meaning, Macro) else None
        if isinstance(call, s.Call) and definition and not isinstance(definition.body, tuple):
            fits = len(definition.parameters) == len(call.arguments) + 1
            if fits or name.id not in ARGUMENTS:
                if not fits:
                    hint = (
                        f"its first parameter is the child, so it takes {max(len(definition.parameters) - 1, 0)} here"
                    )
                    raise ModelError(f"`{name.id}` has the wrong number of arguments", call.span, hint)
                density = self.resolve(replace(call, arguments=(index, *call.arguments)), inner, depth, calls)
                return Distribution(node.span, child, "def", (density,), loop)
        if name.id not in ARGUMENTS:
            hint = nearest(name.id, ARGUMENTS) or f"there are {', '.join(ARGUMENTS)}, and any def of a log density"
            raise ModelError(f"`{name.id}` is not a distribution", name.span, hint)
        usage, by_label = f"it is `{name.id}({', '.join(ARGUMENTS[name.id])})`", name.id.startswith("categorical")
        if isinstance(call, s.Reduction):
            if not by_label or len(call.loops) > 1 or call.guard:
                raise ModelError(f"`{name.id}` cannot take this `for`", call.span, usage)
            loops, inner = self._loops(call.loops, scope, depth, calls)
            return Distribution(node.span, child, name.id, (self.resolve(call.body, inner, depth, calls),), loops[0])
        if len(call.arguments) - len(ARGUMENTS[name.id]) not in (0, name.id == "ctmc"):
            raise ModelError(f"`{name.id}` has the wrong number of arguments", call.span, usage)
        if name.id in CENSORED:
            return Distribution(node.span, child, name.id, (part(call.arguments[0]),))
        arguments = tuple(self.resolve(argument, scope, depth, calls) for argument in call.arguments)
        if name.id == "dirichlet":
            if (entry := _entry_of_row(child, loop)) is None:
                raise ModelError("the left of `~ dirichlet` is a row: a simplex with one subscript short", child.span)
            return Distribution(node.span, entry, name.id, (_entry_of_row(arguments[0], loop) or arguments[0],), loop)
        if name.id == "multi_normal":
            if (entry := _entry_of_row(child, loop)) is None:
                raise ModelError("the left of `~ multi_normal` is a row: an array with one subscript short", child.span)
            mean = _entry_of_row(arguments[0], loop) or arguments[0]
            if isinstance(mean, s.Operation) and any(_entry_of_row(part, loop) for part in mean.operands):
                raise ModelError("there is no arithmetic on whole rows", mean.span, "a `let` can work the mean out")
            return Distribution(node.span, entry, name.id, (mean, arguments[1]), loop)
        if name.id == "categorical" and isinstance(row := arguments[0], s.Call) and row.name.id == "stationary":
            if len(row.arguments) != 1:
                raise ModelError("`stationary` takes one table", row.span)
            return Distribution(node.span, child, "stationary", row.arguments)
        if not by_label and name.id not in ORDINAL:
            return Distribution(node.span, child, name.id, arguments)
        if (entry := _entry_of_row(arguments[-1], loop)) is None:
            hint = f"or write `{name.id}({ARGUMENTS[name.id][0]})`" if by_label else "such as `ordered weight cut[2]`"
            raise ModelError(f"`{name.id}` takes a row: an array with one subscript short", arguments[-1].span, hint)
        return Distribution(node.span, child, name.id, (*arguments[:-1], entry), loop)

    def _name(self, name: s.Name, scope: Scope, depth: int, calls: int) -> Ref:
        found = self.resolve(name, scope, depth, calls)
        if not isinstance(found, Ref):
            raise ModelError(f"`{found.span.text}` cannot be called", name.span)
        return found

    def _bind(self, name: Ref, call: s.Call, scope: Scope, calls: int) -> Scope:
        macro: Macro = name.meaning
        parameters = macro.definition.parameters
        if calls >= limits.DEF_DEPTH:
            raise LimitError(f"defs call each other more than {limits.DEF_DEPTH} deep", call.span)
        if len(parameters) != len(call.arguments):
            header = f"{name.id}({', '.join(parameter.id for parameter in parameters)})"
            wanted = f"{len(parameters)} argument{'s' * (len(parameters) != 1)}"
            raise ModelError(f"`{name.id}` takes {wanted}, not {len(call.arguments)}", call.span, f"it is `{header}`")
        given = zip(parameters, call.arguments, strict=True)
        return ChainMap({p.id: Declared(Argument(a, scope), p.span) for p, a in given}, macro.scope)

    def _loops(
        self, loops: tuple[s.Loop, ...], scope: Scope, depth: int, calls: int
    ) -> tuple[tuple[s.Loop, ...], Scope]:
        if depth + len(loops) > limits.NESTING:
            raise LimitError(f"this is nested more than {limits.NESTING} deep", loops[-1].span)
        resolved = []
        for loop in loops:
            name = loop.index
            if (taken := scope.get(name.id)) and not isinstance(taken.meaning, Macro):
                raise ModelError(f"the index `{name.id}` would hide another `{name.id}`", name.span, taken.note)
            axis = loop.axis and self.resolve(loop.axis, scope, depth, calls)
            scope = _before({name.id: Declared(Index(), name.span)}, scope)
            resolved.append(s.Loop(loop.span, Ref(name.span, name.id, scope[name.id], scope), axis))
        return tuple(resolved), scope
