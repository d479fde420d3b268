"""A training corpus whose parts stay on the workers. An iteration sends x out, and brings one gradient back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import call
from typing import TypeVar

import numpy as np

from fgc.base.arrays import Reals
from fgc.base.team import Team
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.schema import Domains
from fgc.runtime import data
from fgc.runtime.cluster.shares import Share, Shares
from fgc.runtime.cluster.workers import Future, Workers, team
from fgc.runtime.learning import example_weights
from fgc.runtime.learning.example_weights import Given
from fgc.runtime.learning.examples import with_unseen_labels
from fgc.runtime.learning.feature_counts import FeatureCounts
from fgc.runtime.learning.objective import LossOf, Parts, Total
from fgc.runtime.learning.parameter_vector import Space
from fgc.runtime.learning.shard import Part, cut

R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Shards:
    """A `Corpus`. Each worker has its share as `Parts`, grounded once."""

    workers: Workers
    held: list[Future]

    @staticmethod
    def of(shares: Shares, compiled: Callable[[], Compiled], weights: Given, threads: int | None) -> Shards:
        """Examples with unseen labels are left out. `compiled` must pickle, which its result does not."""
        each: list[Given] = [weights] * len(shares.held)
        if isinstance(weights, np.ndarray):
            each = [*np.split(example_weights.matching(weights, sum(shares.counts)), np.cumsum(shares.counts)[:-1])]
        domains = {} if shares.unseen else shares.domains
        ground = [partial(_grounded, compiled, domains, own, threads) for own in each]
        return Shards(shares.workers, shares.workers.keep(ground, shares.held))

    def feature_counts(self) -> FeatureCounts:
        """Merged on the workers first, since there are more parts the more examples there are."""
        each = [*chain.from_iterable(self.workers.ask(_feature_counts, self.held))]
        example_weights.require_some(bool(each))
        return FeatureCounts.merged(each)

    def map(self, function: Callable[[Part, Team], R]) -> list[R]:
        return [*chain.from_iterable(self.workers.ask(partial(Parts.map, function=function), self.held))]

    def sum(self, function: Callable[[Part, Team], Reals]) -> Reals:
        return sum(self.workers.ask(partial(Parts.sum, function=function), self.held), np.zeros(()))

    def total(self, space: Space, loss: LossOf) -> Total:
        workers = self.workers
        totals = workers.keep(partial(Parts.total, loss=loss), self.held, workers.send(space))
        workers.ask(callable, totals)  # makes them, so that a loss that cannot be made says so now

        def summed(x: Reals) -> tuple[float, Reals]:
            value, gradient = workers.reduce(call, totals, x, _added)
            return value, np.array(gradient)  # what arrives may be read-only, or not aligned

        def hessian(w: Reals, directions: Reals) -> Reals:
            return np.array(workers.reduce(_times_hessian, totals, (w, directions), _added)[1])

        return Total(summed, hessian)


def _grounded(
    compiled: Callable[[], Compiled], domains: Domains, weights: Given, threads: int | None, share: Share
) -> Parts:
    model, batch, own = compiled(), share.batch, team(threads)
    if domains and batch.domains != domains:
        batch = data.join(example_weights.schema(model.program.schema, weights), [batch], domains)
    batch, weights = example_weights.split(model.program.schema, batch, weights)
    weights = weights * ~with_unseen_labels(batch)
    return Parts(cut(model, batch, weights, own) if weights.any() else [], own)


def _feature_counts(parts: Parts) -> list[FeatureCounts]:
    return [FeatureCounts.merged(parts.map(Part.feature_counts))] if parts.parts else []


def _times_hessian(total: Total, given: tuple[Reals, Reals]) -> tuple[float, Reals]:
    return 0.0, total.hessian(*given)


def _added(*terms: tuple[float, Reals]) -> tuple[float, Reals]:
    values, gradients = zip(*terms, strict=True)
    return sum(values), sum(gradients[1:], gradients[0])
