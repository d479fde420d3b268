"""Small random ground graphs, and their answers by enumeration."""

import itertools

import numpy as np

from fgc.base.arrays import offsets
from fgc.compiler.graph import Graph


def random_graph(seed, *, variables=6, states=3, factors=8, arity=3, zeros=0.0, spread=1.0):
    """(graph, theta) with shared, transposed and scaled tables, one-state variables and evidence."""
    rng = np.random.default_rng(seed)
    card = rng.integers(1, states + 1, variables).astype(np.int32)
    first = offsets(card)
    theta, tables, rows = [rng.normal(0, spread, first[-1])], {}, []
    for _ in range(factors):
        scope = rng.choice(variables, rng.integers(1, min(arity, variables) + 1), replace=False)
        shape = tuple(card[scope])
        if shape not in tables or rng.random() < 0.5:
            table = np.where(rng.random(shape) < zeros, -np.inf, rng.normal(0, spread, shape))
            tables[shape] = sum(map(len, theta)), np.isfinite(table).all()
            theta.append(table.ravel())
        base, finite = tables[shape]
        stride = np.cumprod([1, *shape[:0:-1]])[::-1]
        order = rng.permutation(len(scope))
        rows.append((scope[order], stride[order], base, rng.normal() if finite and rng.random() < 0.3 else 1.0))
    graph = Graph(
        card,
        first[:-1],
        offsets(np.array([len(row[0]) for row in rows], np.int64)),
        np.array([v for row in rows for v in row[0]], np.int32),
        np.array([s for row in rows for s in row[1]], np.int64),
        np.array([row[2] for row in rows], np.int64),
        np.array([row[3] for row in rows], np.float64),
        np.zeros(variables, np.int32),
    )
    evidence = np.where(rng.random(variables) < 0.15, rng.integers(0, card), -1)
    return graph.trimmed().condition(evidence), np.concatenate(theta)


class Enumerated:
    """All `states` of a one-example graph with their `scores` and probabilities `p`; `log_z`; and `mu`."""

    def __init__(self, graph, theta):
        self.states = np.array(list(itertools.product(*map(range, graph.card))), np.int64)
        reads = [(graph.first[v] + self.states[:, v], 1.0) for v in range(graph.variables)]
        for f in range(graph.factors):
            slots = slice(graph.start[f], graph.start[f + 1])
            reads.append((graph.base[f] + self.states[:, graph.var[slots]] @ graph.stride[slots], graph.scale[f]))
        self._reads = reads
        self.scores = sum((scale * theta[at] for at, scale in reads), np.zeros(len(self.states)))
        self.log_z = np.logaddexp.reduce(self.scores)
        self.p = np.exp(self.scores - self.log_z) if self.log_z > -np.inf else np.zeros(len(self.states))
        self.mu = sum((scale * np.bincount(at, self.p, len(theta)) for at, scale in reads), np.zeros(len(theta)))

    def covariance(self, direction):
        """(the mean of the score that a direction gives; its covariance with each entry of theta)."""
        scores = sum(scale * direction[at] for at, scale in self._reads)
        excess = self.p * (scores - self.p @ scores)
        return self.p @ scores, sum(scale * np.bincount(at, excess, len(direction)) for at, scale in self._reads)
