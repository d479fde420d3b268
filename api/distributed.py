"""A model's calls on many examples, given a Dask client: each worker does to its share what one process would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from fgc import results
from fgc.base.arrays import Reals
from fgc.base.errors import DataError, OptionError
from fgc.compiler.batch import Batch
from fgc.evaluation import Evaluation, mean_loss, summed
from fgc.prediction import Examples
from fgc.runtime.cluster.corpus import Shards
from fgc.runtime.cluster.shares import Reading, Share, Shares
from fgc.runtime.cluster.workers import Workers, team
from fgc.runtime.core.options import Options
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.learning import example_weights
from fgc.runtime.learning.examples import with_unseen_labels
from fgc.runtime.learning.objective import Task
from fgc.runtime.learning.options import FitOptions
from fgc.state import ModelState


def corpus(model: ModelState, examples: Any, options: FitOptions) -> Shards:
    if options.batch_size:
        hint = "leave `batch_size` out: the workers hold the corpus between them"
        raise OptionError("minibatches come one after another, so they cannot be spread over a cluster", hint=hint)
    present, schema = model._parameters, example_weights.schema(model._program.schema, options.example_weights)
    reading = Reading(schema, present.domains, present.sizes, options.reading, grow=True)
    return _shards(model, Shares.of(Workers(options.client), reading, examples), options.example_weights, options)


def validation(model: ModelState, task: Task) -> Shards:
    space, options = task.space, task.options
    reading = Reading(task.program.schema, space.domains, space.sizes, options.reading)
    shards = _shards(model, Shares.of(Workers(options.client), reading, options.validation), None, options)
    if not shards.map(lambda part, _: part.batch.count):
        raise DataError("every validation example has a label that the training data lack")
    return shards


def _shards(model: ModelState, shares: Shares, weights: example_weights.Given, options: FitOptions) -> Shards:
    bare = replace(model, _parameters=Parameters(sizes=model._parameters.sizes), training=None)
    return Shards.of(shares, partial(attrgetter("_compiled"), bare), weights, options.threads)


class _Held(Examples):
    """One worker's."""

    def __init__(self, targets: Sequence[str], keep: bool, share: Share, model: ModelState) -> None:
        super().__init__(model, share.batch, targets, keep=keep)
        self._grown = share.grown

    def with_all_labels(self) -> Batch:
        return self._grown

    def answer(self, *, question: str, options: Options, more: Mapping[str, Any]) -> Any:
        return getattr(self, question)(options=replace(options, threads=team(options.threads).threads), **more)


class Spread(Examples):
    """The examples stay on the workers. `batch` and `hidden` have only their count, unseen labels and targets."""

    def __init__(
        self,
        model: ModelState,
        sources: Any,
        targets: Sequence[str],
        reading: Mapping[str, Any],
        keep: bool,
        client: Any,
    ) -> None:
        self.model, self.schema, parameters = model, model._program.schema, model._parameters
        self._workers = workers = Workers(client)
        shares = Shares.of(workers, Reading(self.schema, parameters.domains, parameters.sizes, reading), sources)
        self.batch = Batch(sum(shares.counts), {}, {}, domains=shares.domains, unseen=shares.unseen)
        sent = workers.send(replace(model, training=None))
        self._held = workers.keep(partial(_Held, targets, keep), shares.held, sent)
        names, self._labelled = zip(*workers.ask(lambda own: (list(own.hidden), own.labelled), self._held), strict=True)
        self.batch = replace(self.batch, left_out=~np.concatenate(workers.ask(attrgetter("batch.kept"), self._held)))
        self.hidden = dict.fromkeys(names[0], np.zeros(0, bool))
        self.given, self._targets, self._numeric = self.batch, targets or names[0], {}

    @property
    def labelled(self) -> bool:
        return any(self._labelled)

    def has_labels(self, *, discrete: bool = False) -> bool:
        return any(self._workers.ask(partial(Examples.has_labels, discrete=discrete), self._held))

    def predict(self, options: Options) -> list[results.Assignment]:
        return [*chain(*self._ask("predict", options))]

    def top(self, count: int, options: Options) -> list[list[results.Assignment]]:
        return [*chain(*self._ask("top", options, count=count))]

    def marginals(self, options: Options) -> list[results.Marginals]:
        return [*chain(*self._ask("marginals", options))]

    def losses(self, options: Options, seconds: float = np.inf) -> Reals:
        return np.concatenate(self._ask("losses", options, seconds=seconds))

    def _mean(self, losses: Reals) -> float:
        kept = self._workers.ask(lambda own: own.batch.kept[~with_unseen_labels(own.batch)], self._held)
        return mean_loss(losses, np.concatenate(kept) * 1.0)

    def evaluate(self, options: Options) -> Evaluation:
        return summed(self.schema, self.batch.domains, self._ask("evaluate", options))

    def _ask(self, question: str, options: Options, **more: Any) -> list[Any]:
        asking = partial(_Held.answer, question=question, options=replace(options, client=None), more=more)
        return self._workers.ask(asking, self._held)
