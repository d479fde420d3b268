"""Graphs of the shapes that exact inference treats apart."""

import numpy as np

from fgc.base.arrays import offsets
from fgc.compiler.graph import Graph


def pairwise(variables, edges, states, *, seed=0, spread=1.0, shared=True, example=None):
    """(graph, theta) with random own scores, and one random table for all edges or for each."""
    edges, own = np.asarray(edges, np.int32).reshape(-1, 2), variables * states
    base = own + (0 if shared else states**2) * np.arange(len(edges))
    example = np.zeros(variables, np.int32) if example is None else np.asarray(example, np.int32)
    graph = Graph(
        np.full(variables, states, np.int32),
        np.arange(variables) * states,
        2 * np.arange(len(edges) + 1),
        edges.ravel(),
        np.tile([states, 1], len(edges)),
        base,
        np.ones(len(edges)),
        example,
        int(example.max(initial=0)) + 1,
    )
    return graph, np.random.default_rng(seed).normal(0, spread, base.max(initial=own) + states**2)


def corpus(lengths, states, **options):
    """One chain in each example."""
    bounds = offsets(np.asarray(lengths))
    linked = np.setdiff1d(np.arange(bounds[-1]), bounds)
    options.setdefault("example", np.repeat(np.arange(len(lengths)), lengths))
    return pairwise(bounds[-1], np.stack([linked - 1, linked], 1), states, **options)


def grid(rows, columns, states, **options):
    at = np.arange(rows * columns).reshape(rows, columns)
    edges = [np.stack([a.ravel(), b.ravel()], 1) for a, b in ((at[:, :-1], at[:, 1:]), (at[:-1], at[1:]))]
    return pairwise(rows * columns, np.concatenate(edges), states, **options)
