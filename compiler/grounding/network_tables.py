"""A network's tables on the ground. They need no kernel: theta holds their logarithms, once for all examples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from fgc.base.arrays import Reals
from fgc.compiler.batch import intervention
from fgc.compiler.graph import tabular
from fgc.compiler.grounding.layout import Layout
from fgc.compiler.grounding.tables import Views
from fgc.compiler.ir.program import Program


class NetworkTables:
    def __init__(self, program: Program, offset: int) -> None:
        assert program.network
        self._network, self._names = program.network, list(program.weights)
        self.place = slice(offset, offset + len(program.network.log_values))  # in theta

    def views(self, layout: Layout) -> Views:
        """One copy of the factors for each example, less those whose child is set by an intervention."""
        network, batch, variables = self._network, layout.batch, len(self._network.names)
        one, _ = tabular(layout.cards[:variables, 0], network.start, network.scope, network.log_values[:0])
        void, arity = one.var == variables, np.diff(one.start)
        var = layout.start[np.where(void, 0, one.var)].T.ravel()
        base, stride = self.place.start + network.table_start[:-1], np.where(void, 0, one.stride)
        arity, stride, base = (np.tile(each, batch.count) for each in (arity, stride, base))
        if batch.columns.keys() - layout.fields.keys():
            marks = [batch.columns.get(intervention(network.names[child])) for child in network.children]
            kept = ~np.stack([mark.values if mark else np.zeros(batch.count, bool) for mark in marks], axis=1).ravel()
            var, stride, arity, base = var[kept.repeat(arity)], stride[kept.repeat(arity)], arity[kept], base[kept]
        return Views(arity, var, stride, base, np.ones(len(base)))

    def fill(self, theta: Reals, weights: Mapping[str, Reals] | None) -> None:
        """Writes the network's tables into theta. Without `weights`, tables that are weights are left out."""
        if not self._names:
            theta[self.place] = self._network.log_values
        elif weights is not None:
            theta[self.place] = self._network.with_tables(weights[name] for name in self._names).log_values

    def pull(self, mu: Reals, gradient: Mapping[str, Reals], weights: Mapping[str, Reals]) -> None:
        for name, beliefs in self._by_table(mu):
            slopes = np.divide(beliefs, weights[name].ravel(), out=np.zeros(len(beliefs)), where=beliefs != 0)
            gradient[name].reshape(-1)[:] += slopes

    def push(self, weights: Mapping[str, Reals], direction: Mapping[str, Reals], change: Reals) -> None:
        for name, own in self._by_table(change):
            own += np.divide(direction[name], weights[name], out=0 * direction[name], where=weights[name] > 0).ravel()

    def curve(
        self, mu: Reals, weights: Mapping[str, Reals], direction: Mapping[str, Reals], product: Mapping[str, Reals]
    ) -> None:
        for name, beliefs in self._by_table(mu):
            w = np.where(beliefs != 0, weights[name].ravel(), 1.0)
            product[name].reshape(-1)[:] -= beliefs / w * direction[name].ravel() / w

    def tally(self, mu: Reals, counts: Mapping[str, Reals]) -> None:
        for name, beliefs in self._by_table(mu):
            counts[name].reshape(-1)[:] += beliefs

    def _by_table(self, mu: Reals) -> Iterator[tuple[str, Reals]]:
        ends = pairwise((self.place.start + self._network.table_start).tolist())
        return ((name, mu[first:stop]) for name, (first, stop) in zip(self._names, ends, strict=False))
