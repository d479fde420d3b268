"""Label switching. The likelihood cannot tell hidden states apart, so each order of them is a mode of the posterior.

Draws are put in one order by pivotal reordering (Marin, Mengersen and Robert): each takes the order that brings it
nearest to a reference.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from fgc.base.arrays import Integers, Reals
from fgc.base.errors import listing
from fgc.compiler.ir.program import Program
from fgc.runtime.learning.hidden_states import States, hidden_states
from fgc.runtime.learning.posterior.density import Density
from fgc.runtime.learning.posterior.transforms import WeightLayout

_ROUNDS = 3  # of finding the reference again


@dataclass(frozen=True, eq=False)
class Symmetry:
    """The states of some hidden variables, which the likelihood lets change places."""

    states: States
    of_prior: bool  # whether the prior does too

    @property
    def title(self) -> str:
        return listing(f"`{name}`" for name in self.states.variables)

    def permuted(self, layout: WeightLayout, order: Integers) -> Integers:
        """The entries of w, with the states in that order."""
        return layout.vector(self.states.permuted(layout.entries, order))

    def swaps(self, layout: WeightLayout) -> list[Integers]:
        """`permuted`, for each exchange of two states."""
        count = self.states.count
        orders = np.tile(np.arange(count), (math.comb(count, 2), 1))
        for order, (i, j) in zip(orders, combinations(range(count), 2), strict=True):
            order[i], order[j] = j, i
        return [self.permuted(layout, order) for order in orders]


def symmetries(program: Program, observed: Container[str], density: Density, w: Reals) -> list[Symmetry]:
    """Subscripts suggest them, and the density at w, a point with no two states alike, decides."""
    layout, found, (prior, likelihood) = density.layout, [], density.terms(w)
    for states in hidden_states(program, observed, layout.shapes):
        trial, every = Symmetry(states, False), np.arange(states.count)
        # An exchange and a rotation generate every order.
        moves = [trial.permuted(layout, order) for order in (np.r_[1, 0, every[2:]], np.roll(every, 1))]
        if all(np.array_equal(layout.constants[move], layout.constants, equal_nan=True) for move in moves):
            priors, likelihoods = np.array([density.terms(w[move]) for move in moves]).T
            if np.allclose(likelihoods, likelihood, rtol=1e-11, atol=1e-9):
                found.append(Symmetry(states, np.allclose(priors, prior, rtol=1e-11, atol=1e-9)))
    return found


def aligned(draws: Reals, layout: WeightLayout, symmetry: Symmetry) -> Reals:
    """The draws [chains, draws, w] with the states in one order, which is that of a fit."""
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
    return flat[:, symmetry.permuted(layout, symmetry.states.order(layout.arrays(reference)))].reshape(draws.shape)
