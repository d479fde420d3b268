"""Label switching. The likelihood cannot tell hidden states apart, so each order of them is a mode of the posterior.

Draws are put in one order by pivotal reordering (Marin, Mengersen and Robert): each takes the order that brings it
nearest to a reference.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import listing
from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Program, Weight
from fgc.runtime.learning.posterior.density import Density
from fgc.runtime.learning.posterior.transforms import WeightLayout

_ROUNDS = 3  # of finding the reference again

Along = frozenset[tuple[str, int]]  # axes, each as (a weight, its number there)


@dataclass(frozen=True, eq=False)
class Symmetry:
    """The states of some hidden variables, which the likelihood lets change places."""

    variables: tuple[str, ...]
    along: Along
    states: int
    of_prior: bool  # whether the prior does too

    @property
    def title(self) -> str:
        return listing(f"`{name}`" for name in self.variables)

    def permuted(self, layout: WeightLayout, order: Array) -> Array:
        """The entries of w, with the states in that order."""
        entries = dict(layout.entries)
        for name, axis in self.along:
            entries[name] = entries[name].take(order, axis)
        return layout.vector(entries)

    def swaps(self, layout: WeightLayout) -> list[Array]:
        """`permuted`, for each exchange of two states."""
        orders = np.tile(np.arange(self.states), (math.comb(self.states, 2), 1))
        for order, (i, j) in zip(orders, combinations(range(self.states), 2), strict=True):
            order[i], order[j] = j, i
        return [self.permuted(layout, order) for order in orders]


def symmetries(program: Program, observed: Container[str], density: Density, w: Array) -> list[Symmetry]:
    """Subscripts suggest them, and the density at w, a point with no two states alike, decides."""
    layout, found, (prior, likelihood) = density.layout, [], density.terms(w)
    for variables, along in _subscripted(program, observed):
        states = next(layout.shapes[name][axis] for name, axis in along)
        if states < 2 or any(layout.shapes[name][axis] != states for name, axis in along):
            continue
        if any(layout.weights[name].ordered and axis == len(layout.shapes[name]) - 1 for name, axis in along):
            continue
        trial, every = Symmetry(variables, along, states, False), np.arange(states)
        # An exchange and a rotation generate every order.
        moves = [trial.permuted(layout, order) for order in (np.r_[1, 0, every[2:]], np.roll(every, 1))]
        if all(np.array_equal(layout.constants[move], layout.constants, equal_nan=True) for move in moves):
            priors, likelihoods = np.array([density.terms(w[move]) for move in moves]).T
            if np.allclose(likelihoods, likelihood, rtol=1e-11, atol=1e-9):
                found.append(Symmetry(variables, along, states, np.allclose(priors, prior, rtol=1e-11, atol=1e-9)))
    return found


def _subscripted(program: Program, observed: Container[str]) -> list[tuple[tuple[str, ...], Along]]:
    """Groups of hidden variables, with the axes that their states subscript and those of hyperparameters alike."""
    groups: list[tuple[set[str], set[tuple[str, int]]]] = []
    for node in (node for factor in program.factors for node in factor.body.walk() if node.op == "weight"):
        for variable, axis in _states_in(node.args[0], program.weights[node.detail]):
            joined = [group for group in groups if variable in group[0] or (node.detail, axis) in group[1]]
            names = {variable}.union(*(group[0] for group in joined))
            axes = {(node.detail, axis)}.union(*(group[1] for group in joined))
            groups = [*(group for group in groups if group not in joined), (names, axes)]
    scored = ir.weights_in(*(factor.body for factor in program.factors))
    for names, axes in groups:
        kinds = {getattr(program.schema.fields[name].type, "name", None) for name in names}
        for name in program.weights.keys() - scored:
            axes |= {(name, k) for k, axis in enumerate(program.weights[name].label_axes) if axis.name in kinds}
    return [(tuple(sorted(names)), frozenset(axes)) for names, axes in groups if not any(n in observed for n in names)]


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


def aligned(draws: Array, layout: WeightLayout, symmetry: Symmetry) -> Array:
    """The draws [chains, draws, w] with the states in one order: that in which their first plain weight rises."""
    swaps, flat = symmetry.swaps(layout), draws.reshape(-1, layout.size).copy()
    reference = flat[0].copy()
    for _ in range(_ROUNDS):
        # One scale for each weight, so that the distance does not depend on the order.
        spread = layout.arrays(flat.reshape(draws.shape).var(axis=1).mean(axis=0))
        precision = layout.vector({name: each.size / max(each.sum(), 1e-300) for name, each in spread.items()})
        distance, moved = (flat - reference) ** 2 @ precision, True
        while moved:
            moved = False
            for swap in swaps:
                other = (flat[:, swap] - reference) ** 2 @ precision
                nearer = other < distance * (1 - 1e-12)
                flat[nearer], distance[nearer], moved = flat[nearer][:, swap], other[nearer], moved or nearer.any()
        reference = flat.mean(axis=0)
    names = list(layout.weights)
    name, axis = min(symmetry.along, key=lambda a: (layout.weights[a[0]].simplex, names.index(a[0]), a[1]))
    first = np.moveaxis(layout.arrays(reference)[name], axis, 0).reshape(symmetry.states, -1)[:, 0]
    return flat[:, symmetry.permuted(layout, np.argsort(first))].reshape(draws.shape)
