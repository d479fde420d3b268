"""The syntax tree of a .fg file. It records what was written; the compiler's checker gives it meaning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import dataclass_transform

from fgc.base.errors import Span


@dataclass_transform(frozen_default=True)
class _Frozen:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Node(_Frozen):
    span: Span


class Name(Node):
    id: str


class Literal(Node):
    """A number, `inf`, `true`, `false` or a string."""

    value: bool | int | float | str


class Subscript(Node):
    name: Name
    indices: tuple[Node, ...]


class Call(Node):
    """A function or def in an expression; as a statement, a def's group of factors."""

    name: Name
    arguments: tuple[Node, ...]


class Operation(Node):
    """An operator, as it is spelt, on one operand or two. `a < b < c` is parsed as `a < b and b < c`."""

    operator: str
    operands: tuple[Node, ...]


class Conditional(Node):
    then: Node
    condition: Node
    otherwise: Node


class Member(Node):
    """`item in {a, b}`, or in a range or a domain. `not in` is parsed as `not` of this."""

    item: Node
    among: Node


class Range(Node):
    low: Node
    high: Node


class List(Node):
    items: tuple[Node, ...]


class Set(Node):
    items: tuple[Node, ...]


class Mapping(Node):
    pairs: tuple[tuple[Node, Node], ...]


class Loop(Node):
    """`i`, or `i in AXIS`."""

    index: Name
    axis: Node | None


class Reduction(Node):
    name: Name
    body: Node
    loops: tuple[Loop, ...]
    guard: Node | None


class Distributed(Node):
    """`child ~ distribution`, which is only ever the whole body of a factor."""

    child: Node
    distribution: Node


# Statements. One that lists several names is parsed as one statement for each.


class Domain(Node):
    name: Name
    axis: Node | None


class Size(Node):
    name: Name
    column: Literal | None


class Const(Node):
    name: Name
    axes: tuple[Node, ...]
    type: Name | None
    value: Node
    options: tuple[tuple[Name, Node], ...]
    in_file: bool = False  # the value is a path


class Field(Node):
    """`data` or `var`."""

    role: str
    name: Name
    axes: tuple[Node, ...]
    type: Node
    column: Literal | List | None


class Weight(Node):
    name: Name
    axes: tuple[Node, ...]
    sparse: bool
    symmetric: bool
    covariance: bool
    start: Node | None
    lower: Node | None
    upper: Node | None
    strict: tuple[bool, bool]  # whether the lower and the upper bound are themselves ruled out
    simplex: bool
    ordered: bool
    indices: tuple[Name | None, ...]  # beside the axes
    guard: Node | None


class Import(Node):
    """A `Name` is a module of the standard library, a `Literal` a file."""

    module: Name | Literal


class GroupBy(Node):
    column: Literal


class Factor(Node):
    """`factor`, or if `hard`, `require`."""

    hard: bool
    name: Name | None
    loops: tuple[Loop, ...]
    guard: Node | None
    body: Node


class Def(Node):
    """The body is an expression, or a tuple of factors and calls."""

    name: Name
    parameters: tuple[Name, ...]
    body: Node | tuple[Factor | Call, ...]


class Let(Node):
    name: Name
    loops: tuple[Loop, ...]  # one for each axis
    guard: Node | None
    body: Node


class Observe(Node):
    """`target = value`, or if `among`, `target in value`."""

    target: Name | Subscript
    value: Node
    among: bool
    verb: str = "observe"  # or "intervene"


class Read(Node):
    """A command that reads files, such as `load`, `learn` or `summary`."""

    verb: str
    sources: tuple[tuple[Name | None, Literal], ...]
    options: tuple[tuple[Name, Node], ...]


class Query(Node):
    kind: Name
    arguments: tuple[Node, ...]
    options: tuple[tuple[Name, Node], ...]
