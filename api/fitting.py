"""`Model.fit`: reading the examples, resuming from a checkpoint, and saying how it went."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fgc import storage
from fgc.base.arrays import Reals
from fgc.base.errors import ConvergenceWarning, DataError, ModelWarning, caller_level, listing, render
from fgc.base.team import Team
from fgc.compiler.batch import Batch
from fgc.fixing import fixed_entries, fixed_names
from fgc.runtime import data
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.learning import example_weights, shard
from fgc.runtime.learning.examples import with_unseen_labels
from fgc.runtime.learning.feature_counts import FeatureCounts
from fgc.runtime.learning.fitting.training import task_of, train
from fgc.runtime.learning.losses.nodes import nodes_at
from fgc.runtime.learning.objective import Corpus, Parts, Task, strengths
from fgc.runtime.learning.optimisers.minibatch import BLOCK, Stream
from fgc.runtime.learning.options import FitOptions, Strength
from fgc.runtime.learning.record import Training
from fgc.runtime.learning.transforms import is_mapped
from fgc.state import M, ModelState


def fit(model: M, examples: Any, options: FitOptions) -> M:
    began, team = time.perf_counter(), Team(options.threads)
    for option in ("l2", "l1"):
        strengths(model._program, option, getattr(options, option), 0.0)  # a misspelt name should not wait for the data
        _warn_of_exemptions(model, option, getattr(options, option))
    fixed_names(model._program, options.fixed)
    if not model._program.weights:
        warnings.warn("the model declares no `weight`, so fitting changes nothing", ModelWarning, stacklevel=3)
    model = _resumed(model, options.checkpoint) if options.checkpoint else model

    def finished(parameters: Parameters, training: Training) -> M:
        fitted = replace(model, _parameters=parameters, training=training, _example_weights=options.example_weights)
        if options.checkpoint:
            storage.save(fitted, options.checkpoint)
        return fitted

    task = _task(model, examples, options, team)
    validation = None if options.validation is None else _validation(model, task)
    parameters, training = train(task, began, validation, finished if options.checkpoint else None)
    nodes, doubt = (None, None) if training.interrupted else nodes_at(task, parameters)
    if nodes:
        training = replace(training, nodes=nodes, converged=training.converged and not doubt)
        training = replace(training, exact=not doubt, doubt=doubt or training.doubt)
    fitted = finished(parameters, training)
    if not training.converged:
        warnings.warn(f"the fit did not converge: {training.doubt}", ConvergenceWarning, stacklevel=3)
    return fitted


def _warn_of_exemptions(model: ModelState, option: str, strength: Strength | None) -> None:
    """One number stands for all weights, but some kinds take no penalty."""
    exempt = [f"`{name}`" for name, weight in model._program.weights.items() if is_mapped(weight)]
    if exempt and strength and not isinstance(strength, Mapping):
        kinds = "a simplex, ordered or strictly bounded weight"
        message = f"`{option}` has no effect on {listing(exempt)}: {kinds} takes no penalty"
        hint = f"give such a weight a prior with `~`, such as `dirichlet(2)`, and give `{option}` by name for the rest"
        warnings.warn(render(message, None, hint), ModelWarning, caller_level())


def _task(model: ModelState, examples: Any, options: FitOptions, team: Team) -> Task:
    if options.client is not None:
        from fgc import distributed

        shards = distributed.corpus(model, examples, options)
        return _task_on(model, shards, shards.feature_counts(), options, team)
    if options.batch_size:
        stream = _stream(model, examples, options, options.batch_size, team)
        return _task_on(model, stream, stream.feature_counts(), options, team)
    return task_in_memory(model, examples, options, team, grow=True)


def task_in_memory(model: ModelState, examples: Any, options: FitOptions, team: Team, *, grow: bool) -> Task:
    return task_of_batch(model, *read_weighted(model, examples, options, grow=grow), options, team)


def read_weighted(model: ModelState, examples: Any, options: FitOptions, *, grow: bool) -> tuple[Batch, Reals]:
    """Reads the examples and their weights.

    Open domains take in new labels if they may `grow`; otherwise one is an error.
    """
    program, given = model._program, options.example_weights
    batch = model._binder.read(
        examples, grow=grow, schema=example_weights.schema(program.schema, given), **options.reading
    )
    for name, labels in batch.unseen.items():
        raise DataError(f"`{name}` has labels that training never saw: {listing(labels)}")
    batch, weights = example_weights.split(program.schema, batch, given)
    example_weights.require_some(bool(weights.any()))
    return batch, weights


def task_of_batch(model: ModelState, batch: Batch, weights: Reals, options: FitOptions, team: Team) -> Task:
    corpus = Parts(shard.cut(model._compiled, batch, weights, team), team)
    return _task_on(model, corpus, FeatureCounts.merged(corpus.map(shard.Part.feature_counts)), options, team)


def _task_on(model: ModelState, corpus: Corpus, counted: FeatureCounts, options: FitOptions, team: Team) -> Task:
    known = Parameters(domains=counted.domains, sizes={**model._parameters.sizes, **counted.sizes})
    fixed = fixed_entries(model._program, known, options.fixed)
    return task_of(model._compiled, corpus, counted, model._parameters, options, team, fixed)


def _stream(model: ModelState, examples: Any, options: FitOptions, size: int, team: Team) -> Stream:
    """Open domains take a pass of their own."""
    schema, present = example_weights.schema(model._program.schema, options.example_weights), model._parameters
    sources, domains = data.rereadable(examples), present.domains
    read = partial(data.stream, schema, sources, examples=BLOCK * size, sizes=present.sizes, **options.reading)
    if any(axis.open for axis in model._program.axes.values()):
        for batch in read(domains=domains, grow=True):
            domains = batch.domains
    return Stream(model._compiled, partial(read, domains=domains), options.example_weights, team)


def _validation(model: ModelState, task: Task) -> Corpus:
    """The validation corpus, without the examples that have a label which the training data lack."""
    space, options = task.space, task.options
    if options.client is not None:
        from fgc import distributed

        return distributed.validation(model, task)
    batch = data.read(
        task.program.schema, options.validation, domains=space.domains, sizes=space.sizes, **options.reading
    )
    if (unseen := with_unseen_labels(batch)).all():
        raise DataError("every validation example has a label that the training data lack")
    return Parts(shard.cut(model._compiled, batch, (~unseen).astype(float), task.team), task.team)


def _resumed(model: M, path: str) -> M:
    """The model with the checkpoint's weights, if there is a checkpoint.

    That of another model is refused, so that it is not written over.
    """
    if not os.path.exists(path):
        if not os.access(os.path.dirname(path) or ".", os.W_OK):
            raise DataError("cannot be written: its folder is missing or read-only", file=path)
        return model
    saved = storage.load(ModelState, path)
    if not storage.same_model(saved, model):
        raise DataError("is the checkpoint of another model", file=path, hint="delete it, or name another file")
    return replace(model, _parameters=saved._parameters)
