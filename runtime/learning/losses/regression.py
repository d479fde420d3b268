"""The Hessian of a regression's negative log likelihood, in closed form.

    H = sum over variables of weight * sum over states k of p[k] * outer(f[k] - mean f, f[k] - mean f)

where f[k] is a row of the design matrix. With dense features it costs a few gradients. Forming H squares the condition
number, so a direction in which features nearly cancel is multiplied by the rows themselves, in a second pass.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from fgc.base import simd
from fgc.base.arrays import Array
from fgc.base.jit import kernel
from fgc.base.team import Team
from fgc.compiler.grounding import design
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.ground import Ground
from fgc.runtime.exact import blocks
from fgc.runtime.exact.shuffle import WIDTH, load_first
from fgc.runtime.learning import examples
from fgc.runtime.learning.shard import Part

_CANCELLED = 1e-8  # of the curvatures of a direction's entries: what is left has too few digits
_CACHED_ROWS = 64


def times_hessian(part: Part, weights: Weights, directions: Weights, team: Team) -> Weights | None:
    """Of a part's exact likelihood, times each direction; or None, if it is no dense regression with known labels."""
    if not (part.compiled.is_regression and examples.complete(part.compiled.program.schema, part.batch).all()):
        return None
    if not _is_dense(ground := part.ground):
        return None
    count, sizes = len(next(iter(directions.values()), ())), list(map(math.prod, ground.shapes.values()))
    flat = np.hstack([directions[name].reshape(count, size) for name, size in zip(ground.shapes, sizes, strict=True)])
    pieces = np.split(_products(ground, ground.fill(weights, team), part.totals, flat), np.cumsum(sizes)[:-1], axis=1)
    return {name: piece.reshape(count, *ground.shapes[name]) for name, piece in zip(ground.shapes, pieces, strict=True)}


def _products(ground: Ground, theta: Array, totals: Array, directions: Array) -> Array:
    """[directions, the weights end to end]. `totals` are the examples' weights."""
    width, side = directions.shape[1], -(-directions.shape[1] // WIDTH)
    squares = np.zeros((side, side, WIDTH, WIDTH))
    for rows in _roots(ground, theta, totals, width):
        _add_outer_products(rows.reshape(-1), len(rows), width, squares.reshape(-1))
    upper = np.triu(squares.swapaxes(1, 2).reshape(side * WIDTH, side * WIDTH))[:width, :width]
    products: Array = directions @ (upper + np.triu(upper, 1).T)
    weak = (products * directions).sum(axis=1) < _CANCELLED * (directions**2 @ upper.diagonal())
    if weak.any():
        products[weak] = sum((rows @ directions[weak].T).T @ rows for rows in _roots(ground, theta, totals, width))
    return products


def _is_dense(ground: Ground) -> bool:
    """Whether outer products of whole rows cost less than a pass over the features that are not 0 for each weight."""
    for _, block in design.blocks(ground):
        return bool(1e-10 * block.shape[1] < 1.5e-8 + 5e-9 * np.count_nonzero(block) / len(block))
    return False


def _roots(ground: Ground, theta: Array, totals: Array, width: int) -> Iterator[Array]:
    """Blocks of rows whose outer products add up to H."""
    graph = ground.graph
    weights, room = totals[graph.example], (np.empty(graph.card.max(initial=0)), np.empty(width))
    for some, block in design.blocks(ground):
        yield block[: _centre(block, theta[graph.first[some.start] :], graph.card[some], weights[some], *room)]


@kernel
def _centre(block: Array, theta: Array, card: Array, weights: Array, p: Array, mean: Array) -> int:
    """Turns the first rows into ones whose outer products add up to H, and returns their number.

    States join a running mean one at a time, and each but the first adds one term to the covariance (West, 1979). So a
    binary variable takes one row, and a feature that is the same in all states gives exactly 0.
    """
    at = done = 0
    for v in range(len(card)):
        high, total = -np.inf, 0.0
        for k in range(card[v]):
            high = max(high, theta[at + k])
        for k in range(card[v]):
            p[k] = np.exp(theta[at + k] - high)
            total += p[k]
        mass, features = p[0], block[at]
        for j in range(len(mean)):
            mean[j] = features[j]
        for k in range(1, card[v]):
            share = p[k] / (mass + p[k]) if p[k] > 0 else 0.0
            scale, features, row = np.sqrt(weights[v] * mass * share / total), block[at + k], block[done]
            for j in range(len(mean)):
                gap = features[j] - mean[j]
                mean[j] += share * gap
                row[j] = scale * gap
            mass, done = mass + p[k], done + 1
        at += card[v]
    return done


@kernel
def _add_outer_products(matrix: Array, rows: int, width: int, squares: Array) -> None:
    """To the squares of 8 x 8 on and above the diagonal. Not by BLAS, whose own threads would fight the team's."""
    side = -(-width // WIDTH)
    for first in range(0, rows, _CACHED_ROWS):
        for i in range(side):
            for j in range(i, side):
                total = blocks.load(squares, (i * side + j) * WIDTH**2)
                for at in range(first * width, min(first + _CACHED_ROWS, rows) * width, width):
                    right = blocks.repeat(load_first(matrix, at + j * WIDTH, width - j * WIDTH, 0.0))
                    total = total + blocks.spread(matrix, at + i * WIDTH) * right
                simd.store(squares, (i * side + j) * WIDTH**2, total)
