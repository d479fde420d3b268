"""What a run of chains leaves: sums that can be pickled, and merged with those of chains run elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fgc.base.arrays import Array, Bytes, Integers, Integers32, Reals, binned, offsets, owners, runs
from fgc.base.jit import kernel
from fgc.base.simd import LANES, convert, load, store
from fgc.compiler.graph import Graph
from fgc.runtime.mcmc.diagnostics import Diagnosis, Traces, watched

_CLASSES = 16  # a variable with more states is followed by the indicators of its state modulo this


@dataclass(eq=False)
class ChainSummary:
    """Chains run 16 at a time. Those beyond the number asked for give no draws, but serve as witnesses in R-hat."""

    card: Integers32
    chains: int
    sums: Reals  # [sum of card]: of the conditionals of the variables that have a choice
    dispersed: bool  # whether the chains began in different states
    independent: bool  # whether most of them had a start of their own
    offset: float  # what the traced score lacks
    sweeps: int = 0
    traces: Traces = field(default_factory=Traces)  # of the score, then the indicators
    values: Traces = field(default_factory=Traces)  # of the caller's function

    @staticmethod
    def merge(parts: Sequence[ChainSummary]) -> ChainSummary:
        """The summary of runs of the same lengths on one model, with different seeds."""
        return ChainSummary(
            parts[0].card,
            sum(part.chains for part in parts),
            np.sum([part.sums for part in parts], axis=0),
            any(part.dispersed for part in parts),
            all(part.independent for part in parts),
            parts[0].offset,
            parts[0].sweeps,
            Traces.beside([part._traces_from(parts[0].offset) for part in parts]),
            Traces.beside([part.values for part in parts]),
        )

    def _traces_from(self, offset: float) -> Traces:
        """The traces with the score measured from another offset."""
        traces = self.traces
        if offset == self.offset or not traces.sums:
            return traces
        shift = (self.offset - offset) * (np.arange(traces.sums[0].shape[1]) == 0)
        sums = [batch + length * shift for batch, length in zip(traces.sums, traces.lengths, strict=True)]
        # (s + shift)**2 - s**2 = shift * (s + (s + shift))
        return Traces(sums, traces.lengths, traces.squares + shift * np.concatenate(traces.sums + sums).sum(axis=0))

    def marginals(self) -> Reals:
        """[sum of card]: variable v begins at `offsets(card)[v]`."""
        return normalised(self.card, self.sums)

    def diagnosis(self) -> Diagnosis:
        if not self.independent or not self.sweeps:
            return Diagnosis(np.inf, 0.0)
        rhat, ess = self.traces.diagnosis(dispersed=self.dispersed)
        return Diagnosis(rhat, ess * self.chains / len(self.traces.sums[0]))

    def score(self) -> tuple[float, float]:
        """The mean score and its standard error. The entropy is log Z less this mean."""
        moments = self.traces.moments()
        return self.offset + float(moments.mean[0]), float(moments.stderr[0])


def normalised(card: Integers32, sums: Reals) -> Reals:
    result = np.empty_like(sums)
    _normalise(card, sums, result)
    return result


@kernel
def _normalise(card: Integers32, sums: Reals, out: Reals) -> None:
    at = 0
    for states in card:
        total = 0.0
        for k in range(at, at + states):
            total += sums[k]
        for k in range(at, at + states):
            out[k] = sums[k] / total if total > 0 else 1 / states
        at += states


class Indicators:
    """Counts, for each chain, how often the watched variables are in each state. One of two states is enough."""

    def __init__(self, card: Integers32) -> None:
        self._card, self.variables = card, watched(card)
        states = card[self.variables]
        self.start = offsets(np.where(states == 2, 1, np.minimum(states, _CLASSES)))
        self.count, self.owner = int(self.start[-1]), owners(self.start)
        self.state = np.arange(self.count) - self.start[self.owner]

    def means(self, marginals: Reals) -> Reals:
        """[count]: under marginals [sum of card]."""
        card = self._card[self.variables]
        owner, state = owners(offsets(card)), runs(np.zeros(len(card), np.int64), card) % _CLASSES
        counted, p = state < np.diff(self.start)[owner], marginals[runs(offsets(self._card)[self.variables], card)]
        return binned((self.start[owner] + state)[counted], p[counted], self.count)

    def add(self, trail: Array, counts: Integers32, lanes: int) -> None:
        """`counts` is int32 [count * lanes], for `LANES` chains or one."""
        if lanes == LANES:
            _count_states(self.variables, self.start, trail, counts)
        else:
            counts += (trail[:, self.variables[self.owner]] % _CLASSES == self.state).sum(axis=0, dtype=np.int32)


@kernel
def _count_states(variables: Integers32, start: Integers, trail: Bytes, counts: Integers32) -> None:
    for i in range(len(variables)):
        for q in range(start[i], start[i + 1]):
            seen = load(counts, q * LANES)
            for sweep in range(len(trail)):
                seen += convert(load(trail[sweep], variables[i] * LANES) & (_CLASSES - 1) == q - start[i], np.int32)
            store(counts, q * LANES, seen)


def count_entries(graph: Graph, factors: Integers, weight: Reals, trail: Bytes, live: int, mu: Reals) -> None:
    """Adds `weight[i]` to the entry that factor `factors[i]` reads, for each sweep of the first `live` chains."""
    index = np.empty(LANES, np.int64)
    _count_entries(graph.start, graph.var, graph.stride, graph.base, factors, weight, trail, live, index, mu)


@kernel
def _count_entries(
    start: Integers,
    var: Integers32,
    stride: Integers,
    base: Integers,
    factors: Integers,
    weight: Reals,
    trail: Bytes,
    live: int,
    index: Integers,
    mu: Reals,
) -> None:
    for sweep in range(len(trail)):
        for i in range(len(factors)):
            f = factors[i]
            at = convert(load(trail[sweep], var[start[f]] * LANES), np.int64) * stride[start[f]] + base[f]
            for s in range(start[f] + 1, start[f + 1]):
                at += convert(load(trail[sweep], var[s] * LANES), np.int64) * stride[s]
            store(index, 0, at)
            for lane in range(live):
                mu[index[lane]] += weight[i]
