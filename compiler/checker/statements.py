"""A model's statements, in order, to a `Program`."""

from __future__ import annotations

import os
import posixpath
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.errors import LimitError, ModelError, OptionError, Source, Span, listing, nearest, render
from fgc.compiler import ir
from fgc.compiler.checker import axes, constants, factors, lets, lookups, matrices, weights
from fgc.compiler.checker.commands import command, options_of
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.names import Declared, Macro, Resolver, Scope
from fgc.compiler.checker.values import is_fixed
from fgc.compiler.grounding import families
from fgc.compiler.ir.program import (
    Command,
    Factor,
    Let,
    Lookup,
    Prior,
    Program,
    Table,
    Weight,
)
from fgc.compiler.ir.terms import split
from fgc.compiler.network import Network
from fgc.compiler.schema import Axis, Field, Schema
from fgc.grammar import syntax as s
from fgc.grammar.parse import parse, parse_expression

Finder = Callable[[str], str]  # the text for a path from the model's folder, or for "<module>"; or a ModelError


def check(source: Source, overrides: Mapping[str, Any], find: Finder, read: lookups.Reader) -> Program:
    """`overrides` may also name sizes, which are left to the caller."""
    checker = _Checker(overrides, find, read)
    scope = checker.file(source, ())
    for name in overrides:
        if name not in (known := [*checker.constants, *checker.lookups, *checker.sizes]):
            raise OptionError(f"the model has no const or size `{name}`", hint=nearest(name, known))
    used = checker.resolver.used
    by_lets = ir.weights_in(*(d.meaning.value for d in used if isinstance(d.meaning, Let)))
    weighted = (d for d in scope.maps[0].values() if isinstance(d.meaning, Weight))
    unused = [d for d in weighted if d not in used and d.meaning.name not in by_lets]
    for line in checker.commands:
        if line.verb == "expect":
            quantity(scope, checker.expressions.labels, checker.expectations[line.span])
        if line.verb == "factor" and line.arguments[0] not in (named := [f.name for f in checker.factors if f.name]):
            raise ModelError(f"no factor is named `{line.arguments[0]}`", line.span, nearest(line.arguments[0], named))
    terms = (term for factor in checker.factors if factor.body.weighted for term in split(factor))
    nonlinear = ir.weights_in(*(term.coefficient for term in terms), *(n for p in checker.priors for n in p.parts))
    program = Program(
        source,
        Schema(checker.fields, checker.sizes, checker.group_by, tuple(checker.factors)),
        partial(quantity, scope, checker.expressions.labels),
        {
            name: replace(weight, nonlinear=name in nonlinear or weight.is_transformed)
            for name, weight in checker.weights.items()
        },
        matrices.with_witnesses(checker.factors),
        tuple(checker.commands),
        checker.domains,
        checker.constants,
        checker.imports,
        tuple(checker.expressions.open_labels),
        tuple(render(f"no factor uses the weight `{d.meaning.name}`", d.span, None) for d in unused),
        priors=tuple(checker.priors),
        lookups=checker.lookups,
        lets={name: d.meaning for name, d in scope.items() if isinstance(d.meaning, Let)},
    )
    program = replace(program, warnings=(*program.warnings, *_warnings(program)))
    families.check_without_data(program)
    if program.priors:
        from fgc.compiler.grounding import priors

        priors.check_without_data(program)
    return program


def _warnings(program: Program) -> Iterator[str]:
    """About lines that are valid, but do less than they seem to."""
    for factor in program.factors:
        if factor.conditional or not factor.body.weighted:
            continue
        if families.names_read(program.schema, factor.body).isdisjoint(program.random_variables):
            message = "this factor reads weights but no random variable, so it cancels in Z and has no effect on a fit"
            hint = "write a prior or a density with `~`, as in `factor: w ~ normal(0, 1)`; a def can be its right side"
            yield render(message, factor.span, hint)
    for prior in (prior for prior in program.priors if prior.family == "def" and prior.hyperparameters):
        weight = program.weights[prior.child.detail]
        if weight.lower > -np.inf or weight.upper < np.inf:
            message = f"a def is not normalised anew within the bounds of `{weight.name}`"
            names = listing(f"`{name}`" for name in prior.hyperparameters)
            yield render(message, prior.span, f"it must integrate to 1 there for every value of {names}")


def of_network(network: Network, name: str) -> Program:
    """The program of a network. If it is directed, its tables are simplex weights, in the order of its factors."""
    source, fields = Source(name, ""), {}
    for variable, labels in zip(network.names, network.labels, strict=True):
        if isinstance(labels, range):
            fields[variable] = Field(variable, "var", (), Axis(str(len(labels)), count=len(labels)))
        else:
            fields[variable] = Field(variable, "var", (), Axis(f"the states of {variable}", labels=labels))

    nowhere, weights = Span(source, 0, 0), {}
    types: list[Any] = [field.type for field in fields.values()]
    for number, child in enumerate(network.children if network.is_directed else ()):
        family = network.scope[network.start[number] : network.start[number + 1]].tolist()
        table = np.exp(network.log_values[network.table_start[number] : network.table_start[number + 1]])
        start, shape = table.reshape([len(network.labels[v]) for v in family]), tuple(types[v] for v in family)
        title = f"p_{network.names[child]}"
        weights[title] = Weight(title, shape, nowhere, start=start, lower=0.0, upper=1.0, simplex=True, nonlinear=True)

    def over_network(expression: str, more: Mapping[str, Field] = {}) -> Factor:
        scope = {name: Declared(found, nowhere) for name, found in {**weights, **fields}.items()}
        return quantity(scope, set(), expression, more)

    return Program(source, Schema(fields), over_network, weights, network=network)


def quantity(scope: Scope, labels: set[str], expression: str | s.Node, fields: Mapping[str, Field] = {}) -> Factor:
    """An expression whose mean is wanted, as a factor with one instance. It reads weights as it reads constants.

    `fields` take the place of any fields of their names, but of nothing else that is declared.
    """
    node = parse_expression(Source("<expression>", expression)) if isinstance(expression, str) else expression
    free = (name for name in fields if name not in scope or isinstance(scope[name].meaning, Field))
    scope = {**scope, **{name: Declared(fields[name], node.span) for name in free}}
    checker = Expressions()
    checker.smooth, checker.labels = False, labels
    body = ir.real(checker.value(Resolver().resolve(node, scope)).number())
    return Factor(None, node.span, (), ir.with_constant_weights(body))


@dataclass
class _Checker:
    overrides: Mapping[str, Any]
    find: Finder
    read: lookups.Reader
    resolver: Resolver = field(default_factory=Resolver)
    expressions: Expressions = field(default_factory=Expressions)
    fields: dict[str, Field] = field(default_factory=dict)
    sizes: dict[str, str | int | None] = field(default_factory=dict)
    group_by: str | int | None = None
    domains: dict[str, Axis] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    lookups: dict[str, Lookup] = field(default_factory=dict)
    factors: list[Factor] = field(default_factory=list)
    priors: list[Prior] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    expectations: dict[Any, s.Node] = field(default_factory=dict)
    imports: dict[str, str] = field(default_factory=dict)
    modules: dict[str, Scope] = field(default_factory=dict)

    @property
    def weights(self) -> dict[str, Weight]:
        return self.expressions.weights

    def file(self, source: Source, importers: tuple[str, ...]) -> ChainMap[str, Declared]:
        """Returns the file's own names, before those that it imports. `importers` ends in the file itself."""
        scope: ChainMap[str, Declared] = ChainMap({}, {})
        for line in parse(source):
            try:
                if isinstance(line, s.Import):
                    scope.maps[1].update(self._import(line, importers))
                elif not isinstance(line, s.Read | s.Observe | s.Query):
                    self._statement(line, scope)
                elif not importers:  # the commands of an imported file are its own
                    self.commands.append(command(self.expressions, partial(self.resolver.resolve, scope=scope), line))
                    if isinstance(line, s.Query) and line.kind.id == "expect":
                        self.expectations[line.span] = line.arguments[0]
            except ModelError as error:
                if error.span is None or (error.span.source is not source and not isinstance(line, s.Import)):
                    inside = (
                        error.span
                        and f"in {error.span.source.name}, line {error.span.line}: {error.span.whole_line.strip()}"
                    )
                    raise ModelError(error.message, line.span, inside or error.hint) from None
                raise
        return scope

    def _import(self, line: s.Import, importers: tuple[str, ...]) -> Scope:
        if isinstance(line.module, s.Name):
            key = f"<{line.module.id}>"
        else:
            folder = posixpath.dirname(importers[-1]) if importers else ""
            key = posixpath.normpath(posixpath.join(folder, str(line.module.value)))
        if key in importers:
            raise ModelError(
                f"`{key}` imports itself", line.span, " imports ".join([*importers[importers.index(key) :], key])
            )
        if len(importers) >= limits.IMPORT_DEPTH:
            raise LimitError(f"imports are nested more than {limits.IMPORT_DEPTH} deep", line.span)
        if key not in self.modules:
            self.imports[key] = self.find(key)
            self.modules[key] = self.file(Source(key, self.imports[key]), (*importers, key))
        return self.modules[key]

    def _statement(self, line: s.Node, scope: ChainMap[str, Declared]) -> None:
        resolve = partial(self.resolver.resolve, scope=scope)
        declared: object
        if isinstance(line, s.Const | s.Field | s.Weight) and len(line.axes) > limits.AXES:
            raise LimitError(f"`{line.name.id}` has more than {limits.AXES} axes", line.name.span)
        match line:
            case s.Factor() | s.Call():
                for factor in map(partial(factors.checked, self.expressions), self.resolver.factors(line, scope)):
                    if isinstance(factor, Prior):
                        self.priors.append(factor)
                        continue
                    if factor.span.source is not line.span.source:
                        on_tags = factor.span.source.name == "<chains>" and "marked(" in factor.span.text
                        factor = replace(factor, span=line.span, on_tags=on_tags)
                    self.factors.append(factor)
                return
            case s.GroupBy():
                if self.group_by is not None:
                    raise ModelError("a model has one `group by`", line.span)
                self.group_by = _column(line.column)
                return
            case s.Domain():
                self._claim(line.name, scope)
                name = line.name.id
                declared = self.domains[name] = (
                    self._axis(resolve(line.axis), name) if line.axis else Axis(name, open=name)
                )
            case s.Size():
                self._claim(line.name, scope)
                self.sizes[line.name.id] = _column(line.column)
                declared = ir.of_extent(line.name.id)
            case s.Let():
                self._claim(line.name, scope)
                declared = lets.checked(self.expressions, Resolver().let(line, scope), self._axis)
            case s.Const():
                self._claim(line.name, scope)
                declared = self._const(line, resolve)
            case s.Field():
                self._claim(line.name, scope)
                declared = self.fields[line.name.id] = self._field(line, resolve)
            case s.Weight():
                self._claim(line.name, scope)
                shape, resolved = self._axes_or_text(line, resolve), self.resolver.weight(line, scope)
                declared = self.weights[line.name.id] = weights.checked(self.expressions, resolved, shape)
            case _:
                assert isinstance(line, s.Def)
                self._claim(line.name, scope)
                if len({parameter.id for parameter in line.parameters}) < len(line.parameters):
                    raise ModelError(f"two parameters of `{line.name.id}` have one name", line.name.span)
                declared = Macro(line, {**scope.maps[1], **scope.maps[0]})
        scope[line.name.id] = Declared(declared, line.name.span)

    def _claim(self, name: s.Name, scope: ChainMap[str, Declared]) -> None:
        if name.id in scope.maps[0]:
            raise ModelError(f"`{name.id}` is declared twice", name.span, f"first {scope[name.id].note}")
        if name.id in self.fields or name.id in self.weights or name.id in self.sizes or name.id in self.lookups:
            raise ModelError(f"another file of this model declares `{name.id}`", name.span, "rename one of them")

    def _axis(self, node: s.Node, name: str | None = None) -> Axis:
        axis = axes.axis(self.expressions.value, node, name)
        self.expressions.labels.update(x for x in axis.labels or () if isinstance(x, str))
        return axis

    def _const(self, line: s.Const, resolve: Callable[[s.Node], s.Node]) -> ir.Node | Table | Lookup:
        name, declared = line.name.id, self._axes_or_text(line, resolve)
        for axis, written in zip(declared, line.axes, strict=True):
            if axis and not is_fixed(axis):
                raise ModelError(
                    f"the labels of `{axis.name}` are not known without data",
                    written.span,
                    f"declare `{name}` as `data`",
                )
        if None in declared:
            return self._lookup(line, declared, resolve)
        if line.type or line.options or line.in_file:
            hint = f"write `const {name} = VALUE`, or declare `{name}` as `data`"
            raise ModelError("only a constant with a `text` axis has a type, a file or options", line.span, hint)
        shape = tuple(filter(None, declared))
        given = (
            self.overrides[name] if name in self.overrides else constants.literal(self.expressions, resolve(line.value))
        )
        values = constants.array(name, given, shape or None, line.span)
        self.constants[name] = values.tolist()
        if not values.ndim:
            return ir.const(values.item(), named=True)
        return Table(name, shape or tuple(Axis(str(n), count=n) for n in values.shape), values)

    def _lookup(self, line: s.Const, shape: tuple[Axis | None, ...], resolve: Callable[[s.Node], s.Node]) -> Lookup:
        name = line.name.id
        if name in self.constants:
            raise ModelError(f"another file of this model declares `{name}`", line.name.span, "rename one of them")
        declaration = lookups.declaration(line, shape, options_of(self.expressions, resolve, line))
        given = self.overrides.get(name)
        if isinstance(given, str | os.PathLike):
            given = self.read(os.path.abspath(given), declaration)
        elif name not in self.overrides:
            given = constants.literal(self.expressions, resolve(line.value), words=True)
            if line.in_file:
                folder = posixpath.dirname(line.span.source.name) if line.span.source.name in self.imports else ""
                given = self.read(posixpath.join(folder, given), declaration)
        self.lookups[name] = lookups.lookup(declaration, given)
        return self.lookups[name]

    def _axes_or_text(self, line: s.Const | s.Weight, resolve: Callable[[s.Node], s.Node]) -> tuple[Axis | None, ...]:
        return tuple(None if axes.built_in(axis) == "text" else self._axis(axis) for axis in map(resolve, line.axes))

    def _field(self, line: s.Field, resolve: Callable[[s.Node], s.Node]) -> Field:
        written = resolve(line.type)
        kind: Any = axes.built_in(written)
        if kind not in axes.TYPES:
            kind = self._axis(written)
        elif line.role == "var" and kind not in ("real", "int"):
            hint = "give it a domain, `bool` or a range; or `real` or `int`, if it is observed"
            raise ModelError(f"a variable cannot be `{kind}`", written.span, hint)
        role: Any = "observed" if line.role == "var" and isinstance(kind, str) else line.role
        if role == "var" and is_fixed(kind):
            if not kind.extent({}, {}):
                raise ModelError("a variable needs a label", written.span)
            if kind.extent({}, {}) > limits.STATES:
                raise LimitError(f"a variable has at most {limits.STATES:,} labels", written.span)
        shape = tuple(self._axis(resolve(axis)) for axis in line.axes)
        column = _columns(line.column, shape) if isinstance(line.column, s.List) else _column(line.column)
        return Field(line.name.id, role, shape, kind, column)


def _columns(listed: s.List, shape: tuple[Axis, ...]) -> tuple[str, ...]:
    """The headers of `from "a", "b"`, which fill the last axis."""
    headers = tuple(item.value for item in listed.items if isinstance(item, s.Literal) and isinstance(item.value, str))
    if len(headers) < len(listed.items) or not all(headers):
        raise ModelError("a list of columns holds headers in quotes", listed.span)
    if not shape or (is_fixed(shape[-1]) and shape[-1].extent({}, {}) != len(headers)):
        length = f"has {shape[-1].extent({}, {})} entries" if shape else "is missing"
        raise ModelError(f"these {len(headers)} columns fill the last axis, which {length}", listed.span)
    return headers


def _column(column: s.Literal | None) -> str | int | None:
    if column is None:
        return None
    if isinstance(column.value, float) or not column.value:
        raise ModelError("a column is a header in quotes, or a number from 1", column.span)
    return column.value
