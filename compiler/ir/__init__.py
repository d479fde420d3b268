"""Typed expressions, with every subscript turned into an address. Equal expressions are equal nodes.

| op | args | detail | is |
| --- | --- | --- | --- |
| const | | the value | |
| size, count | | a name | a size; the number of labels of an open domain |
| key_count | | a name | the number of rows of that weight: one for each key, and row 0 |
| index | | (serial, name, axis) | a loop's present value |
| start | | a name | where this example's cells of that data begin |
| state | cell, and its subscripts if it has several | the `Field` | the position of a variable's label on its axis |
| weight | address | a name | |
| row | texts | a name | the row of that weight for those keys; 0 if it has none |
| lookup | texts | a `Lookup` | the row of that constant for those keys, likewise; of a constant of texts, its value |
| load, length | array, address | | |
| call | arguments | a function of arrays | its value, which only numpy can work out |
| check | condition, value | a `Fault` | the value; a fault unless the condition holds |
| if | condition, a, b | | also `and`, `or` and `implies`: only the chosen branch is evaluated |
| loop | low, stop | an index | a step: the index runs over low..stop-1. Any other step is a guard |
| sum, logsumexp, least, greatest, all, clashes | steps, body | | a reduction; `clashes` counts repeated terms |
| spanning_tree, projective_tree, bracketing | steps, body | | a global reduction: whether the terms make such a tree |

The rest are the operators in `FUNCTIONS` and `TEXT_FUNCTIONS`, and the arrays: `data`, a bag's `bounds`, `items` and
`amounts`, a constant `table`, the `weights` of a name, a weight's `rows` for arrays of keys, an axis's `labels` or
`spellings`, `positions`, which leads from a text to its place on an axis, and `scored`, which marks the entries of a
name whose `~` counts. A `child` is `data` as the def of its own density reads it. A text is an integer code into the
lexicon of one grounding. `derived.py` adds the functions of matrices.
"""

from __future__ import annotations

import importlib
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from fgc.base import limits
from fgc.base.errors import Span
from fgc.compiler.schema import Arithmetic, Axis, Extent


class Type(Enum):
    BOOL = "a truth value"
    INT = "an integer"
    REAL = "a real number"
    TEXT = "a label or text"

    __hash__ = object.__hash__  # Enum's own is written in Python


BOOL, INT, REAL, TEXT = Type
DTYPES = {BOOL: np.bool_, INT: np.int64, REAL: np.float64, TEXT: np.int64}
TREES = ("spanning_tree", "projective_tree", "bracketing")
REDUCTIONS = ("sum", "logsumexp", "least", "greatest", "all", "clashes", *TREES)
_OF_DATA = ("data", "child", "bounds", "scored", "recorded", "present", "keyed", "derivation")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


def _from_scipy(name: str) -> Callable[..., Any]:
    """Imported on first use, since checking a model needs no SciPy."""
    return lambda *arguments: getattr(importlib.import_module("scipy.special"), name)(*arguments)


def _log_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: np.log(function(*arguments))


FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.true_divide,
    "//": np.floor_divide,
    "%": np.mod,
    "**": np.power,
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "not": np.logical_not,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "cos": np.cos,
    "sin": np.sin,
    "tanh": np.tanh,
    "sigmoid": _from_scipy("expit"),
    "softplus": lambda x: np.logaddexp(0.0, x),
    "lgamma": _from_scipy("gammaln"),
    "digamma": _from_scipy("digamma"),
    "log_i0e": _log_of(_from_scipy("i0e")),  # log I0(x) - x, for the modified Bessel function I0
    "bessel_ratio": lambda x: _from_scipy("i1e")(x) / _from_scipy("i0e")(x),
    "Phi": _from_scipy("ndtr"),
    "log_Phi": _from_scipy("log_ndtr"),
    # These take (an order or shapes, x), and have a derivative in x alone: the others must read no weight.
    "polygamma": _from_scipy("polygamma"),
    "log_student_cdf": _log_of(_from_scipy("stdtr")),
    "log_gamma_cdf": _log_of(_from_scipy("gammainc")),
    "log_gamma_sf": _log_of(_from_scipy("gammaincc")),
    "log_beta_cdf": _log_of(_from_scipy("betainc")),
    "int": np.int64,
    "real": np.float64,
}
SPECIAL = (  # those that kernels take from base/special.py
    *("sigmoid", "softplus", "lgamma", "digamma", "polygamma", "log_i0e", "bessel_ratio", "Phi"),
    *("log_Phi", "log_student_cdf", "log_gamma_cdf", "log_gamma_sf", "log_beta_cdf"),
)


def _shape(text: str) -> str:
    marks = ("X" if c.isupper() else "x" if c.islower() else "d" if c.isdigit() else c for c in text)
    return re.sub(r"(.)\1+", r"\1", "".join(marks), flags=re.S)


class TextFunction(NamedTuple):
    call: Callable[..., Any]
    result: Type
    second: Type | None = None  # of its argument after the text, if it has one


TEXT_FUNCTIONS: Mapping[str, TextFunction] = {
    "lower": TextFunction(str.lower, TEXT),
    "upper": TextFunction(str.upper, TEXT),
    "shape": TextFunction(_shape, TEXT),
    "prefix": TextFunction(lambda text, k: text[:k], TEXT, INT),
    "suffix": TextFunction(lambda text, k: text[-k:] if k else "", TEXT, INT),
    "drop": TextFunction(lambda text, k: text[k:], TEXT, INT),
    "characters": TextFunction(len, INT),  # `length` in a model
    "isupper": TextFunction(str.isupper, BOOL),
    "istitle": TextFunction(str.istitle, BOOL),
    "isdigit": TextFunction(str.isdigit, BOOL),
    "contains": TextFunction(str.__contains__, BOOL, TEXT),
    "matches": TextFunction(lambda text, pattern: re.fullmatch(pattern, text) is not None, BOOL, TEXT),
}
ON_TEXT = (*TEXT_FUNCTIONS, "lookup")  # the ops that Python works out, once for each distinct text


def text_function(node: Node) -> Callable[..., Any]:
    """What one of `ON_TEXT` does with its arguments, of which the texts are strings."""
    if node.op != "lookup":
        return TEXT_FUNCTIONS[node.op].call
    found: Callable[..., Any] = node.detail.text if node.type == TEXT else node.detail.row
    return found


@dataclass(frozen=True)
class Fault:
    """What to tell the user when a check fails."""

    message: str
    span: Span | None = field(compare=False)
    hint: str | None = field(default=None, compare=False)


def _arithmetic(op: str, *, reflected: bool = False) -> Callable[[Node, Node | float], Node]:
    def method(node: Node, other: Node | float) -> Node:
        other = other if isinstance(other, Node) else const(float(other) if node.type == REAL else other)
        return apply(op, other, node) if reflected else apply(op, node, other)

    return method


_NO_NODES: frozenset[Node] = frozenset()


class Node:
    """An expression, which is immutable. What analyses ask about a whole subtree is gathered as it is built.

    Python's `+`, `-`, `*` and `/` build larger ones, from nodes of one type and numbers.
    """

    __match_args__ = ("op", "args")
    magnitude: int | None = None  # a bound on an integer, once checker/overflow.py has found one

    def __init__(self, op: str, type: Type, args: tuple[Node, ...] = (), detail: Any = None, *, named: bool = False):
        self.op, self.type, self.args, self.detail = op, type, args, detail
        self.named = named  # a const that a caller may override, so that it is no literal in emitted code
        self._key = (op, type, args, detail)
        self._hash = hash(self._key)
        self.indices: frozenset[Node] = frozenset([self]) if op == "index" else _NO_NODES
        self.states: frozenset[Node] = frozenset([self]) if op == "state" else _NO_NODES
        self.size: int = 1  # as a tree: an argument that is shared counts each time
        self.weighted: bool = op in ("weight", "direction")
        self.fallible: bool = op == "check"
        self.by_example: bool = op in ("size", "start", "origin", "state")
        self.reads_data: bool = op in _OF_DATA
        self.derives: bool = op == "derived"
        self.is_global: bool = False  # it holds a reduction over different variables
        for a in args:
            self.indices = self.indices | a.indices if self.indices and a.indices else self.indices or a.indices
            self.states = self.states | a.states if self.states and a.states else self.states or a.states
            self.size += a.size
            self.weighted |= a.weighted
            self.fallible |= a.fallible
            self.by_example |= a.by_example
            self.reads_data |= a.reads_data
            self.derives |= a.derives
            self.is_global |= a.is_global
        if op in REDUCTIONS:
            bound = {step.detail for step in args if step.op == "loop"}
            self.indices -= bound
            self.is_global = self.is_global or any(state.indices & bound for state in self.states)

    __add__, __sub__, __mul__, __truediv__ = (_arithmetic(op) for op in "+-*/")
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_arithmetic(op, reflected=True) for op in "+-*/")

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles without its hash, which differs between processes."""
        return Node, self._key, {"named": self.named}

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Node) and self._hash == other._hash and self._key == other._key)

    def __repr__(self) -> str:
        parts = [getattr(self.detail, "name", self.detail)] if self.detail is not None else []
        return f"{self.op}({', '.join(map(repr, [*parts, *self.args]))})"

    @property
    def is_static(self) -> bool:
        return not (self.states or self.weighted)

    def having(self, *args: Node) -> Node:
        if len(args) == len(self.args) and all(map(operator.is_, args, self.args)):
            return self
        return Node(self.op, self.type, args, self.detail, named=self.named)

    def walk(self) -> Iterator[Node]:
        """Each node before its arguments, from left to right."""
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += reversed(node.args)


def const(value: bool | int | float | str, *, named: bool = False) -> Node:
    kind = (
        BOOL if isinstance(value, bool) else INT if isinstance(value, int) else TEXT if isinstance(value, str) else REAL
    )
    return Node("const", kind, (), value, named=named)


TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0), const(1)
OVERFLOW = "this integer is past 2**62"
_serials = itertools.count()


def index(name: str, axis: Axis | None = None) -> Node:
    """A new index. With an axis, its value is a position there."""
    return Node("index", INT, (), (next(_serials), name, axis))


def loop(counter: Node, low: Node, stop: Node) -> Node:
    return Node("loop", INT, (low, stop), counter)


def apply(op: str, *args: Node) -> Node:
    """An operator on arguments of one type, folded where it can be. Integers past the limit raise OverflowError."""
    kind = BOOL if op in COMPARISONS else INT if op == "int" else REAL if op == "real" else args[0].type
    if all(a.op == "const" for a in args):
        return const(_fold(op, kind, [a.detail for a in args]), named=any(a.named for a in args))
    plain = [a.detail if a.op == "const" and not a.named else None for a in args]
    if (
        (op in ("+", "-") and plain[1] == 0)
        or (op == "*" and plain[1] == 1)
        or (op in ("int", "real") and args[0].type == kind)
    ):
        return args[0]
    if (op == "+" and plain[0] == 0) or (op == "*" and plain[0] == 1):
        return args[1]
    if op == args[0].op and op in ("not", "neg"):
        return args[0].args[0]
    return Node(op, kind, args)


def _fold(op: str, kind: Type, values: list[Any]) -> Any:
    if isinstance(values[0], str):
        return (values[0] == values[1]) == (op == "==")
    with np.errstate(all="ignore"):
        if kind == INT and op in ("+", "-", "*", "**") and abs(FUNCTIONS[op](*map(float, values))) > limits.INTEGER:
            raise OverflowError
        return FUNCTIONS[op](*values).item()


def choose(condition: Node, then: Node, otherwise: Node) -> Node:
    if condition.op == "const":
        return then if condition.detail else otherwise
    if (then, otherwise) == (TRUE, FALSE):
        return condition
    return Node("if", then.type, (condition, then, otherwise))


def both(first: Node, second: Node) -> Node:
    return choose(first, second, FALSE)


def either(first: Node, second: Node) -> Node:
    return choose(first, TRUE, second)


def conjuncts(condition: Node) -> list[Node]:
    if condition.op == "if" and condition.args[2] == FALSE:
        return conjuncts(condition.args[0]) + conjuncts(condition.args[1])
    return [] if condition == TRUE else [condition]


def within(position: Node, count: Node) -> Node:
    return both(apply("<=", ZERO, position), apply("<", position, count))


def check(condition: Node, value: Node, fault: Fault) -> Node:
    return value if condition == TRUE else Node("check", value.type, (condition, value), fault)


def load(array: Node, address: Node) -> Node:
    return Node("load", array.type, (array, address))


def reduce(op: str, steps: tuple[Node, ...], body: Node) -> Node:
    return Node(op, INT if op == "clashes" else BOOL if op in TREES else body.type, (*steps, body))


def number(node: Node) -> Node:
    """The node as a number, with a truth value as 0 or 1."""
    return apply("int", node) if node.type == BOOL else node


def real(node: Node) -> Node:
    """The node as a real, converted before any arithmetic that could overflow an integer."""
    if node.type == INT and node.op in ("+", "-", "*", "**", "neg", "abs"):
        return apply(node.op, *map(real, node.args))
    if node.op == "check" and node.detail.message == OVERFLOW:
        return real(node.args[1])
    if node.type == INT and node.op == "if":
        return choose(node.args[0], real(node.args[1]), real(node.args[2]))
    if node.type == INT and node.op == "sum":
        return reduce("sum", node.args[:-1], real(node.args[-1]))
    return apply("real", node.args[0] if node.op == "int" else node)


def of_extent(extent: Extent) -> Node:
    if isinstance(extent, Arithmetic):
        return apply(extent.operator, of_extent(extent.left), of_extent(extent.right))
    return Node("size", INT, (), extent) if isinstance(extent, str) else const(extent, named=extent != 0)


def count(axis: Axis) -> Node:
    """The number of labels."""
    if axis.open is not None:
        return Node("count", INT, (), axis.open)
    if axis.labels is not None:
        return const(len(axis.labels))
    total = of_extent(axis.count)
    return total if total.op == "size" else apply("max", total, ZERO)


def rewrite(node: Node, change: Callable[[Node], Node | None]) -> Node:
    """The node with each outermost subtree replaced for which `change` gives a node."""
    if (changed := change(node)) is not None:
        return changed
    return node.having(*[rewrite(a, change) for a in node.args]) if node.args else node


def substitute(node: Node, by: Mapping[Node, Node]) -> Node:
    return rewrite(node, by.get)


def with_indices(node: Node, new: Mapping[Node, Node]) -> Node:
    """The node with those indices in place of the old ones, in their loops too."""
    args = [with_indices(each, new) for each in node.args]
    return loop(new.get(node.detail, node.detail), *args) if node.op == "loop" else new.get(node, node.having(*args))


def unchecked(node: Node) -> Node:
    """The node without its checks."""
    return rewrite(node, lambda part: unchecked(part.args[1]) if part.op == "check" else None)


def folded(node: Node, by: Mapping[Node, Node]) -> Node:
    """`substitute`, with the operators, branches and checks that become constant worked out."""
    if node in by or not node.args:
        return by.get(node, node)
    args = [folded(argument, by) for argument in node.args]
    if node.op == "if":
        return choose(*args)
    if node.op == "check":
        return check(args[0], args[1], node.detail)
    return apply(node.op, *args) if node.op in FUNCTIONS else node.having(*args)


def with_constant_weights(node: Node) -> Node:
    """Reading its weights as it reads constants, so that numpy can evaluate it."""

    def constant(part: Node) -> Node | None:
        if part.op != "weight":
            return None
        return load(Node("weights", REAL, (), part.detail), rewrite(part.args[0], constant))

    return rewrite(node, constant)


def weights_in(*nodes: Node) -> tuple[str, ...]:
    """The names of the weights that are read, in the order of their first reading."""
    return tuple(dict.fromkeys(p.detail for node in nodes if node.weighted for p in node.walk() if p.op == "weight"))


def slots(*nodes: Node) -> tuple[Node, ...]:
    """The distinct states that are read, in the order of their first reading."""
    return tuple(dict.fromkeys(part for node in nodes for part in node.walk() if part.op == "state"))
