"""The choice of a method for a query: a pure function of the methods' estimated costs and the time allowed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

# What an engine can be asked for. Every query is made of these.
Goal = Literal[
    "marginals", "mean", "log_z", "entropy", "draws", "map", "marginal_map", "max_marginals", "top", "gradient",
    "covariance",
]  # fmt: skip


@dataclass(frozen=True)
class Method:
    """A row of the table of methods. Several rows may have one name, for different goals or places."""

    name: str
    engine: str  # its class, as "package.module:Class" under fgc.runtime; it is imported only if it is needed
    kind: Literal["exact", "counter", "pruning", "sampler", "variational", "search"]  # a counter's cost is not known
    goals: frozenset[Goal]
    unasked: frozenset[Goal] = frozenset()  # the goals for which the planner may choose it
    options: frozenset[str] = frozenset()  # those that it reads, of the options that not every method has a use for
    reason: str = ""  # why the planner chose it
    place: Literal["cpu", "cuda", "dask"] = "cpu"
    crude: bool = False  # whether it is chosen only if nothing else fits
    bound: bool = False  # whether its log Z is a bound, which is worth having beside another method's estimate


class Cost(NamedTuple):
    """What the shortest useful run of a method would take."""

    seconds: float  # of one core; inf where the method does not apply or is out of reach
    width: int | None = None  # of an elimination order; where that was given up, the width that it had reached
    favoured: str = ""  # if the method is to go before all others, whatever it costs, the reason
    least: float = math.inf  # the seconds in which a search that can be cut short still gives a state


@dataclass(frozen=True, repr=False)
class Plan:
    """The methods that will answer a query, and why."""

    query: str
    methods: tuple[str, ...]  # the choice, and then any others that are tried or that add a bound
    reason: str
    variables: int  # those with a choice of states
    factors: int | None  # of the ground graph, if one is built
    time: float
    costs: Mapping[str, float]  # for each method that was considered, in seconds
    width: int | None
    schedule: str = ""  # its plates and its scan, if one emitted function carries it out; or what stands in the way
    code: str = ""  # that function

    @property
    def method(self) -> str:
        return self.methods[0]

    def __repr__(self) -> str:
        lines = [f"{self.variables:,} free variables" + ("" if self.factors is None else f", {self.factors:,} factors")]
        if self.width is not None:
            lines[0] += f", width {self.width}{' or more' * (self.costs['exact'] == math.inf)}"
        lines += [self.schedule] * bool(self.schedule)
        lines.append(f"least cost of the query `{self.query}`, against time = {self.time:g} s:")
        for method, seconds in self.costs.items():
            lines.append(f"  {'*' if method == self.method else ' '} {method:<14}{duration(seconds)}")
        lines.append(f"method: {self.method}, since {self.reason}")
        if self.methods[1:]:
            lines.append(f"also run, where it may do better or add a bound: {', '.join(self.methods[1:])}")
        return "\n".join(lines)


def choose(
    rows: Sequence[Method], costs: Mapping[Method, Cost], asked: str, seconds: float, goal: Goal, otherwise: Goal | None
) -> tuple[tuple[Method, ...], str]:
    """The methods to run, the choice first, and the reason for it. There are none if none applies."""
    if asked == "auto":
        methods, reason = _fitting(costs, seconds, bounds=goal == "log_z")
    else:
        methods, reason = [next(row for row in rows if row.name == asked)], "it was asked for"
    if methods and "log_z" in (goal, otherwise) and methods[0].kind == "sampler":  # mean field adds its lower bound
        methods += [row for row in rows if row.bound and row.name == "meanfield"]
    if methods and asked == "auto" and methods[0].kind != "exact":  # a counter is worth a try beside an approximation
        methods += [row for row in costs if row.kind == "counter" and goal in row.goals and costs[row][0] < math.inf]
    return tuple(dict.fromkeys(methods)), reason


def _fitting(costs: Mapping[Method, Cost], seconds: float, *, bounds: bool) -> tuple[list[Method], str]:
    """The planner's own choice.

    `costs` is in order of preference, with exact inference first. The choice is the first method that fits `seconds`,
    or else the cheapest. Others of its kind that fit are its rivals and, with `bounds`, those with a bound join it.
    Where only a crude method fits, or none, it is the first search that can be cut short to fit. Such a search also
    keeps its place before one that fits but cannot be cut short, as coarse-to-fine TRW-S does before max-product.
    """
    (exact, (needed, *_)), *others = costs.items()
    applying = [method for method, cost in others if cost.seconds < math.inf and method.kind != "counter"]
    if needed <= seconds:
        return [exact], f"it needs about {duration(needed)}"
    if needed <= min((costs[method].seconds for method in applying if not method.crude), default=0.0):
        return [exact], f"it needs about {duration(needed)}, and an approximation would take longer"
    if not applying:
        return [], ""
    fitting = [method for method in applying if costs[method].favoured or costs[method].seconds <= seconds]
    fitting.sort(key=lambda method: not costs[method].favoured)
    first = fitting[0] if fitting else min(applying, key=lambda method: costs[method].seconds)
    rivals = [m for m in fitting[1:] if (m.kind == first.kind and not m.crude) or (bounds and m.bound)]
    why = (costs[first].favoured or first.reason) if fitting else "nothing fits the time, and this costs least"
    allowed = max(seconds, costs[first].seconds)
    is_blunt = costs[first].least == math.inf and not costs[first].favoured
    better = applying if first.crude or not fitting else applying[: applying.index(first)] * is_blunt
    if anytime := [m for m in better if costs[m].least <= allowed]:
        first, why = anytime[0], "the best search does not fit whole, but can be cut short"
    how_far = "is out of reach" if needed == math.inf else f"would take {duration(needed)}"
    return [first, *rivals], f"exact inference {how_far}, and {why}"


@lru_cache(1024)
def duration(seconds: float) -> str:
    if seconds == math.inf:
        return "out of reach"
    if seconds < 0.09:
        return f"{max(seconds * 1e3, 1e-3):.2g} ms"
    return f"{seconds:.2g} s" if seconds < 90 else f"{seconds:,.0f} s"
