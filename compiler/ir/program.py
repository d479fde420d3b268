"""A checked model: what the checker gives to the rest of the compiler."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from fgc.base.arrays import Array, Flags, Reals
from fgc.base.errors import ModelError, Source, Span
from fgc.compiler.ir import TREES, TRUE, ZERO, Node, apply, count, folded, rewrite, weights_in
from fgc.compiler.network import Network
from fgc.compiler.schema import Axis, Domains, Field, Schema

ROUNDING = 1e-6  # by which probabilities may miss a sum of 1
_LINKS = ("exp", "log", "sigmoid", "softplus")


@dataclass(frozen=True, eq=False)
class Table:
    """A constant with axes. Texts are Python strings in an array of objects."""

    name: str
    axes: tuple[Axis, ...]
    values: Array


@dataclass(frozen=True, eq=False)
class Lookup:
    """A constant with `text` axes, which are None. It is laid out as a weight is: row 0 is for every other key."""

    name: str
    axes: tuple[Axis | None, ...]
    rows: Mapping[tuple[str, ...], int]  # by key, from 1 and in order
    table: Table
    ignore_case: bool = False  # its keys are in lower case, and so are those that are looked up

    def row(self, *key: str) -> int:
        return self.rows.get(key, 0)

    def text(self, *key: str) -> str:
        return str(self.table.values[self.rows.get(key, 0)])


@dataclass(frozen=True, eq=False)
class Weight:
    """An axis that is None is `text`.

    All text axes together are stored as one, before the others: row 0 is zero, and stands for every unseen key.
    """

    name: str
    axes: tuple[Axis | None, ...]
    span: Span
    sparse: bool = False
    symmetric: bool = False
    start: Reals | None = None  # broadcasts to the stored shape
    lower: float = float("-inf")
    upper: float = float("inf")
    strict: tuple[bool, bool] = (False, False)  # whether the lower and the upper bound are themselves ruled out
    simplex: bool = False  # along the last axis, its entries sum to 1
    ordered: bool = False  # along the last axis, its entries increase
    covariance: bool = False  # it is symmetric, and positive definite in its last two axes
    nonlinear: bool = False  # a prior names it, some score is not linear in it, or it `is_transformed`
    guard: Node = TRUE  # an entry that fails it is no weight, and is 0
    indices: tuple[Node, ...] = ()  # that the guard reads, beside the axes of labels

    @property
    def is_guarded(self) -> bool:
        return self.guard != TRUE

    @property
    def is_transformed(self) -> bool:
        """Whether an optimiser moves it in coordinates other than its own."""
        return self.simplex or self.covariance or self.ordered or any(self.strict)

    def guards_at(self, address: Node) -> tuple[Node, ...]:
        """The steps that keep an instance only if that entry is a weight."""
        positions = {}
        for index, axis in zip(self.indices[::-1], self.label_axes[::-1], strict=False):
            positions[index], address = apply("%", address, count(axis)), apply("//", address, count(axis))
        return (folded(self.guard, positions),) if self.is_guarded else ()

    def allows(self, values: Reals) -> Flags:
        """Whether each value is finite and within the bounds."""
        above = values > self.lower if self.strict[0] else values >= self.lower
        below = values < self.upper if self.strict[1] else values <= self.upper
        allowed: Flags = np.isfinite(values) & above & below
        return allowed

    def interior(self, shape: tuple[int, ...]) -> float:
        """A value on no bound: 0 where that will do."""
        if self.simplex:
            return 1 / max(shape[-1], 1)
        if self.lower < 0 < self.upper:
            return 0.0
        if math.isfinite(self.upper - self.lower):
            return (self.lower + self.upper) / 2
        return self.lower + 1 if self.lower >= 0 else self.upper - 1

    def first_value(self, shape: tuple[int, ...]) -> Reals | float:
        """The declared start. Else 0 or the nearest bound; but a weight that is not linear starts on no bound."""
        if self.start is not None:
            return self.start
        if self.covariance:
            return np.eye(shape[-1])
        if self.ordered:  # evenly spaced
            ranks, width = np.arange(1.0, shape[-1] + 1), self.upper - self.lower
            if math.isfinite(self.lower):
                return self.lower + ranks * (width / (shape[-1] + 1) if math.isfinite(width) else 1.0)
            return self.upper - ranks[::-1] if math.isfinite(self.upper) else ranks - (shape[-1] + 1) / 2
        inside = self.nonlinear and not (self.sparse or self.text_axes)
        return self.interior(shape) if inside else min(max(0.0, self.lower), self.upper)

    @property
    def text_axes(self) -> int:
        return self.axes.count(None)

    @property
    def label_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis is not None)

    def shape(self, sizes: Mapping[str, int], domains: Domains, keys: int = 0) -> tuple[int, ...]:
        """The shape in which the weight is stored."""
        extents = tuple(int(axis.extent(sizes, domains)) for axis in self.label_axes)
        return (keys + 1, *extents) if self.text_axes else extents


def sums_to_one(values: Reals) -> bool:
    """Whether each row, along the last axis, is a distribution."""
    return not values.size or bool((values >= 0).all() and (abs(values.sum(axis=-1) - 1) <= ROUNDING).all())


@dataclass(frozen=True, eq=False)
class Let:
    """An array that is worked out from weights, constants and data. Its `value` is written out wherever it is read."""

    name: str
    axes: tuple[Axis, ...]
    span: Span
    indices: tuple[Node, ...]  # one for each axis
    guard: Node  # where it fails, the value is 0
    value: Node


def is_positive_definite(matrices: Reals) -> bool:
    """Whether each is, along the last two axes. They must be symmetric."""
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return False
    return True


@dataclass(frozen=True)
class SufficientStatistic:
    """Sufficient statistics for one reading of a weight. With A and B the expected sums of `above` and `below`, the
    entry that maximises the expected log probability is A / B for a "mean" or a "covariance", sqrt(A / B) for a
    "scale", and for a "share" A over its row's sum.

    That is exact if `closed`. Otherwise the distribution reads the weight elsewhere too, and it is only a good start.
    """

    kind: Literal["mean", "scale", "share", "covariance"]
    weight: Node
    above: Node
    below: Node
    closed: bool = True
    steps: tuple[Node, ...] = ()  # it is gathered for each pass through these

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.weight, self.above, self.below, *self.steps)

    def having(self, weight: Node, above: Node, below: Node, *steps: Node) -> SufficientStatistic:
        return replace(self, weight=weight, above=above, below=below, steps=steps)

    def rewritten(self, change: Callable[[Node], Node]) -> SufficientStatistic:
        return self.having(*map(change, self.parts))


@dataclass(frozen=True)
class Branch:
    """One family on the right of a `~`, with the condition under which it is the child's distribution."""

    family: str  # a key of `families.FAMILIES`, or "def"
    arguments: tuple[Node, ...]
    condition: Node = TRUE
    censored: str | None = None  # "right_censored" or "left_censored"; draws and means are of the true value


@dataclass(frozen=True)
class Law:
    """What stands on the right of `~`, or in one branch of it."""

    score: Node
    parents: tuple[Node, ...]
    branches: tuple[Branch, ...]
    statistics: Sequence[SufficientStatistic] = ()
    sketch: Node | None = None  # see `Conditional`


@dataclass(frozen=True, eq=False)
class Conditional:
    """What `child ~ family(arguments)` says beyond its score: that the score is normalised over the child."""

    child: Field
    cell: Node  # the child's entry, counted within its example
    steps: tuple[Node, ...]  # as the factor's, but with the entries that are missing
    family: str  # a built-in distribution, "def", a kind of censoring, or "if"
    arguments: tuple[Node, ...]  # the variables that they read are the parents
    statistics: tuple[SufficientStatistic, ...] = ()
    branches: tuple[Branch, ...] = ()  # exactly one holds
    row: tuple[Node, ...] = ()  # the last step, if one instance of the factor scores all entries along that loop
    sketch: Node | None = None  # a score without derived arrays, in which weights have like sizes: starts follow it


@dataclass(frozen=True, eq=False)
class Factor:
    """One instance for each pass through `steps`. The body is a real score or, if `hard`, a condition."""

    name: str | None
    span: Span
    steps: tuple[Node, ...]
    body: Node
    hard: bool = False
    alike: tuple[tuple[Node, ...], ...] = ()  # what each added term would run over, where only data can tell if equal
    conditional: Conditional | None = None  # of a `~`
    whole: bool = False  # it is one term, with one kernel, whatever it adds up
    on_tags: bool = False  # it is one of the standard library's rules for chunk tags

    @property
    def title(self) -> str:
        return self.name or f"line {self.span.line}"

    def unlike_terms(self) -> ModelError:
        message = "the added terms of this score would keep different instances"
        return ModelError(message, self.span, "split the factor, or write the range")


@dataclass(frozen=True, eq=False)
class Prior:
    """A `~` whose child is a weight. `score` is its log density, for each pass through `steps`."""

    span: Span
    family: str  # a built-in distribution, or "def"
    steps: tuple[Node, ...]
    score: Node
    child: Node  # an entry of the weight, for each pass through `steps` and then `row`
    row: tuple[Node, ...]
    arguments: tuple[Node, ...]

    @property
    def parts(self) -> tuple[Node, ...]:
        """All its expressions. The score of a flat prior does not read the child."""
        return (*self.steps, *self.row, self.child, self.score)

    @property
    def hyperparameters(self) -> tuple[str, ...]:
        """The weights that its arguments read. A def reads the child too, under a "child" node, which is left out."""
        return weights_in(*(rewrite(a, lambda node: ZERO if node.op == "child" else None) for a in self.arguments))


@dataclass(frozen=True)
class Command:
    """`verb` is its first word, such as `load`, `observe` or `learn`; or the kind of a query."""

    verb: str
    span: Span | None = None
    arguments: tuple[Any, ...] = ()  # paths, targets as text, a count, or an expression's text
    named: Mapping[str, Any] = field(default_factory=dict)  # paths by name, or observations by target
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Program:
    source: Source
    schema: Schema
    quantity: Callable[..., Factor]  # checks an expression among this model's names, and any fields that come with it
    weights: Mapping[str, Weight] = field(default_factory=dict)
    factors: tuple[Factor, ...] = ()
    commands: tuple[Command, ...] = ()
    axes: Mapping[str, Axis] = field(default_factory=dict)  # the domains, by name
    constants: Mapping[str, Any] = field(default_factory=dict)
    imports: Mapping[str, str] = field(default_factory=dict)  # the text of each imported file
    open_labels: tuple[tuple[str, str, Span], ...] = ()  # (domain, label, where): to be checked once it has labels
    warnings: tuple[str, ...] = ()
    network: Network | None = None  # more factors, as tables over the schema's variables in their order
    priors: tuple[Prior, ...] = ()  # they are not among the factors, since they count once and not for each example
    lookups: Mapping[str, Lookup] = field(default_factory=dict)  # the constants that have `text` axes
    lets: Mapping[str, Let] = field(default_factory=dict)

    @cached_property
    def conditionals(self) -> list[Conditional]:
        return [factor.conditional for factor in self.factors if factor.conditional]

    @cached_property
    def is_directed(self) -> bool:
        """Whether every factor is a `~`, so that Z is known without inference."""
        if self.network:
            return self.network.is_normalised
        return bool(self.factors) and all(factor.conditional for factor in self.factors)

    @property
    def children(self) -> Collection[str]:
        """The variables that have a `~`, or a table in a Bayesian network."""
        directed = self.network and self.network.is_directed
        return self.schema.fields if directed else {conditional.child.name for conditional in self.conditionals}

    @cached_property
    def densities(self) -> list[str]:
        """The `real` and `int` variables that have a `~`."""
        return list(dict.fromkeys(c.child.name for c in self.conditionals if c.child.role == "observed"))

    @property
    def random_variables(self) -> list[str]:
        """The variables that the model gives a distribution: those with labels, and the numbers that have a `~`."""
        return [name for name, each in self.schema.fields.items() if each.role == "var"] + self.densities

    @cached_property
    def is_generalised_linear(self) -> bool:
        """Whether each argument of a `~` is affine in the weights, or a link function of that."""
        parts = [part for factor in self.factors if factor.conditional for part in factor.conditional.arguments]
        return all(_is_affine(part.args[0] if part.op in _LINKS else part) for part in parts)

    @property
    def has_trees(self) -> bool:
        """Whether a factor reads a tree, which only exact inference takes."""
        return any(part.op in TREES for factor in self.factors for part in factor.body.walk())

    @cached_property
    def is_linear(self) -> bool:
        """Whether every score is linear in the weights."""
        return not any(weight.nonlinear for weight in self.weights.values())


def _is_affine(node: Node) -> bool:
    """Whether the node is affine in the weights. A check on their range does not count."""
    weighted = [part for part in node.args[node.op == "check" :] if part.weighted]
    if node.op == "weight" or not weighted:
        return True
    scaled = len(weighted) == 1 and (node.op == "*" or (node.op == "/" and node.args[0].weighted))
    added = node.op in ("+", "-", "neg", "real", "sum", "check") or (node.op == "if" and not node.args[0].weighted)
    return (scaled or added) and all(map(_is_affine, weighted))
