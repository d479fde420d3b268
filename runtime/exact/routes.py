"""The choice of an engine for a batch that needs no ground graph: the one place that every caller comes through."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from fgc.base.arrays import Array, Integers, Reals, distinct
from fgc.compiler import ir
from fgc.compiler.batch import AMONG, Batch, intervention
from fgc.compiler.emit.arguments import Lowering
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.emit.query import table_sizes
from fgc.compiler.grounding.checks import check_labels, check_terms, weight_shape
from fgc.compiler.grounding.derived import Stage
from fgc.compiler.grounding.evaluate import Evaluator
from fgc.compiler.grounding.families import Families
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.ir import Node
from fgc.compiler.schedule import costs
from fgc.compiler.schedule.placing import Unscheduled
from fgc.compiler.schedule.plates import MOST_SLOTS, Schedule, leaves, schedule, shared_sizes
from fgc.compiler.schedule.proofs import has_sound_families
from fgc.compiler.schedule.strands import ShortAxis
from fgc.compiler.schema import Axis, Field
from fgc.runtime.core.options import Options
from fgc.runtime.exact.batches import BatchEngine
from fgc.runtime.exact.bindings import Functions
from fgc.runtime.exact.groups import Groups
from fgc.runtime.exact.scheduled import Scheduled

if TYPE_CHECKING:
    from fgc.compiler.grounding.keys import Keys

T = TypeVar("T")

_FEW_LABELS = 8  # that a size gives, up to which their count is written into the code
_FEW_SINGLES = 2  # variables without axes; with more, each choice of those observed would compile a function
_MANY_EXAMPLES = 16  # that fill the vector lanes
_GROUP = 100  # examples, whose ground would cost as much as the call of an engine
_LONG = 64  # positions, from which it pays to compile a scan with a short axis written out
_TABLE = 2**12  # entries that are filled even for one row
_KEPT = 1024  # sets of sizes


class _UnlikeLabels(Unscheduled):
    pass


@dataclass(frozen=True, eq=False)
class _Route:
    """A schedule, for one value of the sizes that all examples share."""

    functions: Functions
    tabulated: int  # entries, if terms are
    form: str  # of its transition, in words


class _Choice(NamedTuple):
    """A route that has passed the checks for some examples. It holds none of their data."""

    route: _Route
    cost: costs.Cost
    free_log_z: Reals | float


class Router:
    """Chooses the engine for each batch of one model, with its keys and labels.

    What it works out for some sizes is kept for other batches of them.
    """

    def __init__(self, compiled: Compiled, keys: Mapping[str, Keys]) -> None:
        self._compiled, self._program, self._keys = compiled, compiled.program, keys
        self.variables = {name: field for name, field in self._program.schema.fields.items() if field.role == "var"}
        self._leaves, self._sound = leaves(self._program), has_sound_families(self._program)
        self._rows = [each.child.name for each in self._program.conditionals if each.row]
        self._numbers = any(field.role == "observed" for field in self._program.schema.fields.values())
        self._routes: dict[tuple[Any, ...], _Route | str] = {}
        self._costs: dict[tuple[Any, ...], costs.Cost] = {}
        self._choices: dict[tuple[Any, ...], _Choice] = {}

    def engine(
        self, batch: Batch, options: Options, wanted: Collection[str] = (), *, hidden: Collection[str] = (), **how: bool
    ) -> BatchEngine | None:
        """None if there is none within the options' time and memory. The arguments are those of `scheduled`."""
        try:
            found, filled, gappy = self._schedule(batch, options, wanted, hidden, **how)
            try:
                return self._bound(found, filled, gappy=gappy, options=options, wanted=wanted)
            except _UnlikeLabels:
                bound = partial(self._bound, found, gappy=gappy, options=options, wanted=wanted)
                return _grouped(bound, filled, [filled.sizes[name] for name in _shared(found)])
        except Unscheduled:
            return self.shared(batch, options, wanted, **how) if batch.count >= _MANY_EXAMPLES else None

    def shared(
        self, batch: Batch, options: Options, wanted: Collection[str] = (), *, decoding: bool = False
    ) -> BatchEngine | None:
        """The engine for examples that differ only in their labels, if it is the cheapest."""
        from fgc.runtime.exact.shared_graph import shared_graph

        if options.method not in ("auto", "exact") or options.device != "cpu":
            return None
        summed = (batch.columns.get(name) for name in self.variables if name not in wanted)
        if decoding and not all(column and column.values.min(initial=0) >= 0 for column in summed):
            return None
        found = shared_graph(self._compiled, batch, self._keys, wanted, options.memory)
        return None if found and options.method == "auto" and found.seconds > options.time * batch.count else found

    def scheduled(
        self,
        batch: Batch,
        options: Options,
        wanted: Collection[str] = (),
        *,
        hidden: Collection[str] = (),
        decoding: bool = False,
    ) -> Scheduled:
        """The emitted engine for a batch.

        It answers for the `wanted` variables, and takes the labels of the `hidden` ones as a mask in any case. If it is
        for `decoding`, its best state must be the likeliest of the wanted variables, with the rest summed out.
        """
        found, batch, gappy = self._schedule(batch, options, wanted, hidden, decoding=decoding)
        return self._bound(found, batch, gappy=gappy, options=options, wanted=wanted)

    def _schedule(
        self, batch: Batch, options: Options, wanted: Collection[str], hidden: Collection[str], decoding: bool = False
    ) -> tuple[Schedule, Batch, list[str]]:
        """The schedule, the batch as the schedule reads it, and the observed variables that have gaps."""
        if options.method not in ("auto", "exact") or options.device != "cpu":
            raise Unscheduled("another method or device was asked for")
        if not batch.count or (batch.count == 1 and self._singles > _FEW_SINGLES):
            raise Unscheduled("it is one example of single variables")
        observed, gappy = self._observed(batch, wanted, hidden)
        if decoding and not observed.union(wanted).issuperset(self.variables):
            raise Unscheduled("some variables are to be summed out, and others maximised")
        found = schedule_of(self._compiled, observed)
        if isinstance(found, str) and (short := self._short_axis(batch, observed)):
            found = schedule_of(self._compiled, observed, short)
        if isinstance(found, str):
            raise Unscheduled(found)
        return found, batch.with_gaps(self._program.schema, gappy) if gappy or self._numbers else batch, gappy

    def _bound(
        self,
        found: Schedule,
        batch: Batch,
        like: Scheduled | None = None,
        *,
        gappy: Collection[str],
        options: Options,
        wanted: Collection[str],
    ) -> Scheduled:
        """A schedule bound to a batch.

        It runs the code of `like`, where only counts of labels that are not written into that differ.
        """
        inputs = Inputs(batch, self._keys)
        choose = partial(self._choice, found, inputs, like.functions if like else None, gappy, options, wanted)
        if batch.count > 1 or like or self._checks_read_data:
            route, cost, free = choose()
        else:
            key = (found, tuple(gappy), tuple(wanted), options.method, options.time, options.memory)
            route, cost, free = _kept(self._choices, (*key, *inputs.sizes.items()), choose)
        tabulate = like.tabulate if like else route.tabulated <= max(_TABLE, cost.terms / 8)
        stage = Stage(self._compiled.derivations, inputs)
        return Scheduled(route.functions, inputs, wanted, tabulate, cost.seconds, cost.longest, free, stage, route.form)

    def _choice(
        self,
        found: Schedule,
        inputs: Inputs,
        like: Functions | None,
        gappy: Collection[str],
        options: Options,
        wanted: Collection[str],
    ) -> _Choice:
        route, batch = self._route(found, inputs, like), inputs.batch
        cost, orphans = self._cost(route, inputs), self._orphans(inputs)
        if cost.bytes > options.memory or (options.method == "auto" and cost.seconds > options.time * batch.count):
            raise Unscheduled("its steps would not fit `time` or `memory`")
        if gappy and any(orphans[number].any() for number, name in enumerate(self.variables) if name in gappy):
            raise Unscheduled("a missing entry has no `~`")
        free: Reals | float = 0.0
        if self._program.is_directed and orphans.any():
            labels = [np.log(np.maximum(_extent(field, inputs), 1)) for field in self.variables.values()]
            free = sum(count * each for count, each in zip(orphans, labels, strict=True))
        if any(name not in route.functions.labels for name in wanted):
            raise Unscheduled("the examples give a variable different labels")
        return _Choice(route, cost, free)

    @cached_property
    def _singles(self) -> int:
        return sum(not field.axes for field in self.variables.values())

    def _short_axis(self, batch: Batch, observed: frozenset[str]) -> ShortAxis | None:
        """The shortest axis of a hidden variable that is long and thin, if it is the same in all examples."""
        for field in (field for name, field in self.variables.items() if field.axes[1:] and name not in observed):
            counts = [int(batch.cells([axis]).max()) for axis in field.axes]
            axis, count = min(zip(field.axes, counts, strict=True), key=itemgetter(1))
            sizes = {name: batch.sizes[name] for name in sorted(axis.sizes)}
            if 0 < count <= MOST_SLOTS and max(counts) >= _LONG and not any(map(np.ptp, sizes.values())):
                return ShortAxis(axis, count, tuple((name, int(size[0])) for name, size in sizes.items()))
        return None

    def _observed(
        self, batch: Batch, wanted: Collection[str], hidden: Collection[str]
    ) -> tuple[frozenset[str], list[str]]:
        """(the variables to read as data, those of them that have gaps). A gap in a leaf sums to 1."""
        observed, gappy = [], []
        for name in self.variables:
            column = batch.columns.get(name)
            if intervention(name) in batch.columns:
                raise Unscheduled(f"`{name}` is set from outside")
            if name in hidden or (column and column.item_start is not None and (column.values == AMONG).any()):
                continue
            if column and column.values.min(initial=0) >= 0:
                observed.append(name)
            elif name in self._leaves and name not in wanted:
                gappy.append(name)
        for name in self._rows:
            column = batch.columns.get(name)
            if column and intervention(name) not in batch.columns and not np.isnan(column.values).any():
                observed.append(name)
        return frozenset(observed + gappy), gappy

    def _route(self, found: Schedule, inputs: Inputs, like: Functions | None) -> _Route:
        sizes = tuple(inputs.sizes[name] for name in _shared(found))
        if not all(type(size) is int for size in sizes):
            raise _UnlikeLabels("the examples give a variable different labels")
        route = _kept(self._routes, (found, sizes, like), partial(self._new_route, found, inputs, like))
        if isinstance(route, str):
            raise Unscheduled(route)
        return route

    def _new_route(self, found: Schedule, inputs: Inputs, like: Functions | None) -> _Route | str:
        check_labels(self._compiled, inputs.batch.domains)
        types = {name: field.type for name, field in self.variables.items() if isinstance(field.type, Axis)}
        fixed = {name: axis for name, axis in types.items() if axis.sizes <= set(_shared(found))}
        labels = {name: int(axis.extent(inputs.sizes, inputs.batch.domains)) for name, axis in fixed.items()}
        counts = {field.name: ir.count(types[field.name]) for field in found.hidden}
        few = {
            name: labels[name] for name, node in counts.items() if not node.by_example or labels[name] <= _FEW_LABELS
        }
        literals, largest = {counts[name]: count for name, count in few.items()}, partial(_largest, inputs=inputs)
        try:
            if like and like.literals.items() <= literals.items() and all(labels.values()):
                found, literals, form = like.schedule, dict(like.literals), ""
            else:
                found, form = costs.with_transition(found, labels, few, largest)
        except Unscheduled as obstacle:
            return str(obstacle)
        shapes = {name: weight_shape(self._program, name, inputs) for name in self._program.weights}
        tabulated = sum(map(largest, table_sizes(found, literals)))
        return _Route(Functions(found, literals, labels, shapes), int(tabulated), form)

    def _cost(self, route: _Route, inputs: Inputs) -> costs.Cost:
        """Batches of as many examples and the same largest sizes share one, if their steps agree to an eighth."""
        found, batch = route.functions.schedule, inputs.batch
        steps = int(batch.cells(found.axes).sum()) if found.axes else batch.count
        steps += -steps % 2 ** max(steps.bit_length() - 4, 0)
        longest = 1 if found.rows is None else int(batch.cells([found.axes[found.rows]]).max())
        key = (route, batch.count, steps, longest, *(int(size.max()) for size in batch.sizes.values()))
        largest = partial(_largest, inputs=inputs)
        return _kept(self._costs, key, lambda: costs.cost(found, route.functions.labels, batch.count, steps, largest))

    @cached_property
    def _checks_read_data(self) -> bool:
        nodes = [node for factor in self._program.factors if factor.alike for each in factor.alike for node in each]
        for conditional in () if self._sound else self._program.conditionals:
            nodes += [*conditional.steps, conditional.cell]
            for part in (part for argument in conditional.arguments for part in argument.walk()):
                if part.op == "state" or (part.op == "if" and part.args[0].is_static):
                    nodes.append(part.args[0])
                elif part.op == "load" or part.op in ir.REDUCTIONS:
                    nodes += part.args[1:] if part.op == "load" else part.args[:-1]
        return any(node.reads_data for node in nodes)

    def _orphans(self, inputs: Inputs) -> Array:
        """Counts entries without a `~` [variables, examples or 1], and checks the others: once a size if it can."""
        batch, number = inputs.batch, None
        if self._sound and not any(factor.alike for factor in self._program.factors):
            children = self._program.children
            if not self._program.is_directed or self.variables.keys() <= set(children):
                return np.zeros((len(self.variables), 1))
            bare = [0 if name in children else batch.cells(f.axes) for name, f in self.variables.items()]
            return np.array(np.broadcast_arrays(*bare, [0]))[:-1]
        if batch.count > 1 and not self._checks_read_data:
            firsts, number = distinct([np.zeros(batch.count, np.int8), *batch.sizes.values()])
            inputs = Inputs(batch.take(firsts), self._keys)
        check_terms(self._compiled, inputs)
        families = Families(self._program.schema, self._program.factors, inputs)
        families.check()
        found = families.orphans()
        return found if number is None or not found.any() else found[:, number]


def router_for(compiled: Compiled, keys: Mapping[str, Keys]) -> Router:
    """Fits of a model that has no keys and no open labels share one, with all that it has worked out."""
    is_open = keys or any(axis.open for axis in compiled.program.axes.values())
    return Router(compiled, keys) if is_open else _shared_router(compiled)


@lru_cache(16)
def _shared_router(compiled: Compiled) -> Router:
    return Router(compiled, {})


def schedule_of(compiled: Compiled, observed: frozenset[str], short: ShortAxis | None = None) -> Schedule | str:
    """The schedule with those variables observed, or what stands in its way."""
    if (key := (observed, short)) not in compiled.schedules:
        try:
            compiled.schedules[key] = found = schedule(compiled.program, compiled.terms, observed, short)
            for score in found.scores:
                Lowering(found, {}).score(score)
        except Unscheduled as obstacle:
            compiled.schedules[key] = str(obstacle)
    return compiled.schedules[key]


def _grouped(bound: Callable[..., Scheduled], batch: Batch, sizes: list[Integers]) -> Groups:
    """An engine for each value of the sizes, for a transition in pieces or large groups of plates. They share code."""
    group = distinct(sizes)[1]
    members = np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group))[:-1])
    members.sort(key=lambda numbers: -sum(size[numbers[0]] for size in sizes))
    first = bound(batch.take(members[0]))
    if not first.schedule.split:
        if first.schedule.order or batch.count < _GROUP * len(members):
            raise Unscheduled("the examples give a variable different labels")
        fixed = {node: count for node, count in first.functions.literals.items() if not node.by_example}
        first = bound(first.batch, replace(first, functions=Functions(first.schedule, fixed, {}, first.shapes)))
    engines = [first, *(bound(batch.take(numbers), first) for numbers in members[1:])]
    if any(engine.shapes != first.shapes for engine in engines):
        raise Unscheduled("the examples give a weight different shapes")
    return Groups(list(zip(engines, members, strict=True)))


def _kept(cache: dict[tuple[Any, ...], T], key: tuple[Any, ...], make: Callable[[], T]) -> T:
    if (found := cache.get(key)) is None:
        if len(cache) >= _KEPT:
            cache.clear()
        found = cache[key] = make()
    return found


@lru_cache(256)
def _shared(found: Schedule) -> list[str]:
    return sorted(shared_sizes(found))


def _extent(field: Field, inputs: Inputs) -> Any:
    assert isinstance(field.type, Axis)
    return field.type.extent(inputs.sizes, inputs.batch.domains)


def _largest(node: Node, inputs: Inputs) -> float:
    """The largest value of an expression over the examples."""
    evaluator = Evaluator(inputs)
    plain = ir.rewrite(node, lambda part: part.detail if part.op == "argument" else None)
    return float(np.max(evaluator.value(plain, evaluator.examples())))
