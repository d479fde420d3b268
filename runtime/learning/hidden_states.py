"""The axes of the weights that run over hidden states, and the one order in which those states are reported."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fgc.base.arrays import Integers, Reals
from fgc.compiler import ir
from fgc.compiler.grounding.families import names_read
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Program, Weight
from fgc.runtime.learning.parameter_vector import Space

_TIE = 1e-4  # of the spread of a weight's entries


@dataclass(frozen=True, eq=False)
class States:
    """The states of some hidden variables that share weights."""

    variables: tuple[str, ...]
    count: int
    along: Mapping[
        Weight, tuple[int, ...]
    ]  # the stored axes of each weight. Those that describe what is seen are first
    logits: tuple[str, ...]  # the weights without bounds that describe only what is hidden

    def order(self, values: Mapping[str, Reals]) -> Integers:
        """The order of the states in which the first weight rises.

        Ties go to its later entries, and then to later weights.
        A table of probabilities counts by its mean label. If its labels are the states' own, as in a table of
        misreadings, each state is the label that it mostly gives.
        """
        keys = list[Reals]()
        for weight, axes in self.along.items():
            table, along_rows = values[weight.name], weight.simplex and values[weight.name].ndim - 1 not in axes
            rows = np.moveaxis(table, axes, range(len(axes)))[(np.arange(self.count),) * len(axes)]
            if along_rows:
                shares = rows.reshape(self.count, -1, table.shape[-1]).mean(axis=1)
                own, labels = weight.label_axes[axes[0]], weight.label_axes[-1]
                if not keys and own == labels and own.name == labels.name:
                    from scipy.optimize import linear_sum_assignment

                    return np.asarray(linear_sum_assignment(shares.T, maximize=True)[1])
                keys.append(np.round(shares @ np.arange(table.shape[-1]) / _TIE))
            keys += list(np.round(rows.reshape(self.count, -1).T[:100] / (_TIE * np.ptp(table) or 1.0)))
        return np.asarray(np.lexsort(keys[::-1]))

    def permuted(self, values: Mapping[str, Integers], order: Integers) -> dict[str, Integers]:
        found = dict(values)
        for weight, axes in self.along.items():
            for axis in axes:
                found[weight.name] = found[weight.name].take(order, axis)
        return found


def hidden_states(program: Program, observed: Container[str], shapes: Mapping[str, tuple[int, ...]]) -> list[States]:
    """Groups of hidden variables, with the axes that their states subscript and those of hyperparameters alike."""
    groups: list[tuple[set[str], set[tuple[str, int]]]] = []
    for node in (node for factor in program.factors for node in factor.body.walk() if node.op == "weight"):
        for variable, axis in _states_in(node.args[0], program.weights[node.detail]):
            joined = [group for group in groups if variable in group[0] or (node.detail, axis) in group[1]]
            names = {variable}.union(*(group[0] for group in joined))
            axes = {(node.detail, axis)}.union(*(group[1] for group in joined))
            groups = [*(group for group in groups if group not in joined), (names, axes)]
    bodies, found = [factor.body for factor in program.factors], []
    scored = ir.weights_in(*bodies)
    seen = ir.weights_in(*(b for b in bodies if any(name in observed for name in names_read(program.schema, b))))
    plain = (w for w in program.weights.values() if not w.is_transformed and (w.lower, w.upper) == (-np.inf, np.inf))
    logits = tuple(weight.name for weight in plain if weight.name in scored and weight.name not in seen)
    for names, axes in (group for group in groups if not any(name in observed for name in group[0])):
        kinds = {getattr(program.schema.fields[name].type, "name", None) for name in names}
        for name in program.weights.keys() - scored:
            axes |= {(name, k) for k, axis in enumerate(program.weights[name].label_axes) if axis.name in kinds}
        along, counts = dict[Weight, tuple[int, ...]](), set[int]()
        for weight in sorted(program.weights.values(), key=lambda w: (w.name not in seen, w.simplex)):
            own = sorted(k + bool(weight.text_axes) for name, k in axes if name == weight.name)
            if own and all(shapes[weight.name]):
                along[weight], counts = tuple(own), counts | {shapes[weight.name][k] for k in own}
        if len(counts) == 1 and max(counts) > 1:
            found.append(States(tuple(sorted(names)), max(counts), along, logits))
    return found


def in_order(states: States, space: Space, x: Reals) -> Reals | None:
    """x with those states in their order, or in that of the first weight's given values. None if they are so already.

    A weight whose free entries would change places with others, such as one with a reference state, is left as it is.
    """
    values = space.parameters(x).values
    order = states.order(values)
    if (first := next(iter(states.along)).name) not in space.unset:
        given = space.parameters(space.start).values
        if any(np.ptp(given[first], axis).any() for axis in next(iter(states.along.values()))):
            order = order[np.argsort(states.order(given))]
    if (order == np.arange(states.count)).all():
        return None
    w, free = space.coordinates.fitted(x).copy(), {each.name: space.freedom(each).places for each in states.along}
    for name, moved in states.permuted(free, order).items():
        if ((kept := free[name] >= 0) == (moved >= 0)).all():
            w[free[name][kept]] = w[moved[kept]]
    return space.coordinates.free(space.coordinates.repaired(w))


def _states_in(address: Node, weight: Weight) -> Iterator[tuple[str, int]]:
    """(a variable, the axis that its state subscripts). An address is a sum of positions times strides."""
    strides = [ir.ONE]
    for axis in weight.label_axes[:0:-1]:
        strides.insert(0, ir.apply("*", ir.count(axis), strides[0]))
    match address:
        case Node("+", parts):
            for part in parts:
                yield from _states_in(part, weight)
        case Node("*", (Node("state") as state, stride)) if stride in strides:
            yield state.detail.name, strides.index(stride)
        case Node("state"):
            yield address.detail.name, len(strides) - 1
