"""The ground factor graph, where models and algorithms meet: arrays that say how to read one vector of log tables.

    score(y) = sum over v of theta[first[v] + y[v]]
             + sum over f of scale[f] * theta[base[f] + sum over the slots s of f of stride[s] * y[var[s]]]

A factor is a strided view of `theta`, so many factors may share a table, and evidence moves no number. Beliefs `mu`
have the layout of `theta`: mu = d log Z / d theta. So `mu[first[v] + k]` is p(y[v] = k), and a shared table's entry is
the sum of its factors' marginals, each times its scale.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Integers, Integers32, Reals, binned, offsets, runs


@dataclass(frozen=True, eq=False)
class Graph:
    """A disjoint union of examples. `theta` is float64, and holds no NaN or +inf; -inf forbids a state.

    Variables' own scores do not overlap each other or any factor's table. A factor has at least one slot and no
    variable twice; if it has several slots, each has at least two states. Its scale is 1 if its table holds -inf.
    Strides may be negative, and a table need not be contiguous.
    """

    card: Integers32  # [variables], at least 1
    first: Integers  # [variables]
    start: Integers  # [factors + 1]: the slots of f are start[f]..start[f + 1] - 1
    var: Integers32  # [slots]
    stride: Integers  # [slots]
    base: Integers  # [factors]
    scale: Reals  # [factors]
    example: Integers32  # [variables]; no factor joins two examples
    examples: int = 1

    @property
    def variables(self) -> int:
        return len(self.card)

    @property
    def factors(self) -> int:
        return len(self.base)

    @cached_property
    def degree(self) -> Integers:
        """[variables]: the number of factors that each is in."""
        return np.bincount(self.var, minlength=self.variables)

    @property
    def factor_example(self) -> Integers32:
        """[factors]: the example of each."""
        example: Integers32 = self.example[self.var[self.start[:-1]]]
        return example

    def addresses(self, states: AnyIntegers) -> Integers:
        """[..., factors]: the entry of theta that each factor reads, for states [..., variables]."""
        if not self.factors:
            return np.zeros((*states.shape[:-1], 0), np.int64)
        reached: Integers = np.add.reduceat(states[..., self.var] * self.stride, self.start[:-1], axis=-1)
        return np.add(reached, self.base, out=reached)

    def scores(self, theta: Reals, states: AnyIntegers) -> Reals:
        """[examples]: the score of one assignment of all the variables."""
        own = binned(self.example, theta[self.first + states], self.examples)
        values = self.scale * theta[self.addresses(states)]
        return own + binned(self.factor_example, values, self.examples)

    def condition(self, states: AnyIntegers) -> Graph:
        """The graph in which each variable whose state is not negative has only that state.

        Variables keep their numbers.
        A state y of the result is the state `y + result.first - self.first` here.
        """
        fixed = states >= 0
        if not fixed.any():
            return self
        chosen = np.where(fixed, states, 0)
        card = np.where(fixed, 1, self.card).astype(np.int32)
        return replace(self, card=card, first=self.first + chosen, base=self.addresses(chosen)).trimmed()

    def trimmed(self) -> Graph:
        """The graph without the slots of one-state variables, but for one in each factor that has no other."""
        keep = self.card[self.var] > 1
        if keep.all():
            return self
        kept = np.add.reduceat(keep, self.start[:-1], dtype=np.int64)
        keep[self.start[:-1][kept == 0]] = True
        return replace(self, start=offsets(np.maximum(kept, 1)), var=self.var[keep], stride=self.stride[keep])

    def with_factors(self, chosen: AnyIntegers) -> Graph:
        """The graph with only the factors of those numbers, in that order."""
        arity = self.start[1:][chosen] - self.start[:-1][chosen]
        slots = runs(self.start[chosen], arity)
        var, stride, base, scale = self.var[slots], self.stride[slots], self.base[chosen], self.scale[chosen]
        return replace(self, start=offsets(arity), var=var, stride=stride, base=base, scale=scale)

    def restricted(self, keep: Flags) -> Graph:
        """The whole components that the mask `keep` holds, with their variables renumbered in order."""
        part = self.with_factors(np.flatnonzero(keep[self.var[self.start[:-1]]]))
        var = (np.cumsum(keep, dtype=np.int32) - 1)[part.var]
        return replace(part, card=self.card[keep], first=self.first[keep], example=self.example[keep], var=var)

    def of_example(self, example: int) -> Graph:
        part = self.restricted(self.example == example)
        return replace(part, example=np.zeros_like(part.example), examples=1)

    def extended(
        self, start: Integers, var: AnyIntegers, stride: Integers, base: Integers, scale: Reals | None = None
    ) -> Graph:
        """The graph with more factors after the present ones."""
        return replace(
            self,
            start=np.concatenate([self.start, start[1:] + self.start[-1]], dtype=np.int64),
            var=np.concatenate([self.var, var], dtype=np.int32),
            stride=np.concatenate([self.stride, stride], dtype=np.int64),
            base=np.concatenate([self.base, base], dtype=np.int64),
            scale=np.concatenate([self.scale, np.ones(len(base)) if scale is None else scale]),
        ).trimmed()


def layout(card: AnyIntegers, start: Integers, var: AnyIntegers) -> tuple[Integers, Integers]:
    """(each slot's stride, each table's size) for dense tables over those scopes, which may be empty."""
    arity = np.diff(start)
    stride, size, chosen = np.empty(len(var), np.int64), np.ones(len(arity), np.int64), np.arange(len(arity))
    for behind in range(int(arity.max(initial=0))):
        chosen = chosen[arity[chosen] > behind]
        slots = start[chosen + 1] - 1 - behind
        stride[slots] = size[chosen]
        size[chosen] *= card[var[slots]]
    return stride, size


def tabular(card: AnyIntegers, start: Integers, scope: Integers, log_values: Reals) -> tuple[Graph, Reals]:
    """(graph, theta) for factors whose tables follow each other in `log_values`, the last variable changing fastest.

    Factor f is over `scope[start[f]:start[f + 1]]`; one over no variable is given a one-state variable, after the rest.
    """
    arity = np.diff(start)
    if (arity == 0).any():
        scope = np.insert(scope, start[:-1][arity == 0], len(card))
        card, arity = np.append(card, 1), np.maximum(arity, 1)
        start = offsets(arity)
    stride, size = layout(card, start, scope)
    first = offsets(card)
    views = (stride, offsets(size)[:-1] + first[-1], np.ones(len(arity)))
    graph = Graph(
        card.astype(np.int32), first[:-1], start, scope.astype(np.int32), *views, np.zeros(len(card), np.int32)
    )
    return graph.trimmed(), np.concatenate([np.zeros(first[-1]), log_values])
