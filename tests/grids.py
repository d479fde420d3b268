"""Grids and trees for the tests of the variational methods and the cuts."""

from dataclasses import replace

import numpy as np

from fgc.base.arrays import offsets, runs
from fgc.compiler.graph import Graph, tabular


def pairwise(unary, ends, table, scale=None):
    """(graph, theta) for unary[variables, K] and one table[K, K] on all the pairs ends[edges, 2]."""
    (variables, states), edges = unary.shape, len(ends)
    graph = Graph(
        np.full(variables, states, np.int32),
        np.arange(variables) * states,
        np.arange(edges + 1) * 2,
        np.asarray(ends, np.int32).ravel(),
        np.tile(np.array([states, 1]), edges),
        np.full(edges, unary.size),
        np.ones(edges) if scale is None else scale,
        np.zeros(variables, np.int32),
    )
    return graph, np.concatenate([unary.ravel(), table.ravel()])


def grid_ends(height, width):
    site = np.arange(height * width).reshape(height, width)
    down, right = np.stack([site[:-1], site[1:]], -1), np.stack([site[:, :-1], site[:, 1:]], -1)
    return np.concatenate([down.reshape(-1, 2), right.reshape(-1, 2)])


def grid(seed, height, width, table, scale=None):
    unary = np.random.default_rng(seed).normal(size=(height * width, len(table)))
    return pairwise(unary, grid_ends(height, width), table, scale)


def random_tree(seed, *, arity=3, zeros=0.0, factors=4, states=3):
    """Each factor shares one variable with those before it. The variables are then shuffled."""
    rng, scopes, variables = np.random.default_rng(seed), [], 1
    for _ in range(factors):
        more = rng.integers(0, arity)
        scopes.append(rng.permutation([rng.integers(variables), *range(variables, variables + more)]))
        variables += more
    card, scope = rng.integers(2, states + 1, variables), rng.permutation(variables)[np.concatenate(scopes)]
    start = offsets(np.array([len(s) for s in scopes]))
    size = np.multiply.reduceat(card[scope], start[:-1]).sum()
    graph, theta = tabular(card, start, scope, np.where(rng.random(size) < zeros, -np.inf, rng.normal(size=size)))
    theta[: card.sum()] = rng.normal(size=card.sum())
    return graph, theta


def union(first, second):
    """Two (graph, theta) as the two examples of one."""
    (a, theta), (b, more) = first, second
    both = replace(
        a,
        card=np.append(a.card, b.card),
        first=np.append(a.first, b.first + len(theta)),
        example=np.append(a.example, b.example + 1),
        examples=2,
    )
    return both.extended(b.start, b.var + a.variables, b.stride, b.base + len(theta), b.scale), np.append(theta, more)


def own(graph, mu):
    """The variables' entries of mu, in the layout of marginals."""
    return mu[runs(graph.first, graph.card)]


def beliefs(engine, theta, weights=(1.0,)):
    mu = np.zeros(len(theta))
    engine.add_mu(mu, np.array(weights))
    return mu
