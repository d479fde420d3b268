"""`Model.predict`, its marginals and best few, and `Model.nll`: answers for each of many examples."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import repeat
from typing import Any

import numpy as np

from fgc import results
from fgc.base.arrays import Array, Flags, Integers, Reals, distinct, offsets, owners
from fgc.base.errors import (
    DataError,
    ImpossibleError,
    LimitError,
    ModelWarning,
    OptionError,
    caller_level,
    listing,
    nearest,
)
from fgc.compiler.batch import MISSING, UNSEEN, Batch
from fgc.compiler.grounding.data_gaps import unanswerable
from fgc.compiler.ir.program import Program
from fgc.compiler.schema import Axis, Schema
from fgc.evaluation import Evaluation, evaluate, mean_loss
from fgc.results.labelled import Example
from fgc.runtime import data
from fgc.runtime.core.options import Options
from fgc.runtime.learning import example_weights, examples
from fgc.runtime.learning.prediction import NO_ANSWER, Answers, Hidden, hiding
from fgc.state import ModelState

_IMPOSSIBLE = "no state fits the constraints and the evidence"
_NAMED = 5  # impossible examples


class Examples:
    """Examples as a model reads them. `given` lacks the labels of the targets, unless they are to be kept."""

    has_others = False  # whether they are one block of several
    _decoded: list[Answers]

    def __init__(
        self,
        model: ModelState,
        sources: Any,
        targets: Sequence[str],
        reading: Mapping[str, Any] = {},
        *,
        keep: bool = False,
        weights: Any = None,
    ) -> None:
        self.model, self.schema = model, model._program.schema
        model._warn_of_unset_weights()
        self._predictor, self._decoded = model._predictor, []
        weights = None if weights is None else example_weights.read("example_weights", weights)
        schema = example_weights.schema(self.schema, weights)
        self._read = partial(model._binder.read, data.rereadable(sources), schema=schema, **reading)
        self.batch = self._read()
        if weights is not None:
            self.batch, self._weights = example_weights.split(self.schema, self.batch, weights)
            example_weights.require_some(bool(self._weights.any()))
        _warn_of_left_out(self.batch)
        self._targets, self._joint = targets or self._predictor.variables, not targets
        self._whole = self._joint or all(map(self._predictor.router.variables.__contains__, map(str, targets)))
        if keep or (self._whole and self.batch.columns.keys().isdisjoint(self._targets)):
            self.given = self.batch
        else:
            self.given = self.batch.without(self._targets) if self._whole else hiding(self.batch, self.hidden)
        self._numeric = {} if self._whole else {name: m for name, m in self._cells.items() if name not in self.hidden}
        for name in self.batch.unseen:
            if name in self.given.columns:
                _warn_of_unseen(self.batch, name)

    @cached_property
    def _weights(self) -> Reals:
        """The examples' weights if none were given: 1 for each that is kept."""
        return self.batch.kept.astype(np.float64)

    @cached_property
    def _cells(self) -> Hidden:
        return _cells(self.model._program, self.batch, self._targets)

    @cached_property
    def hidden(self) -> Hidden:
        """The targets that have labels. Only `nll` takes any others."""
        return {name: mask for name, mask in self._cells.items() if self.schema.fields[name].role == "var"}

    def with_all_labels(self) -> Batch:
        """The batch over domains that have grown to hold the unseen labels."""
        return self._read(grow=True) if self.batch.unseen else self.batch

    @property
    def labelled(self) -> bool:
        columns = self.batch.columns
        return any(
            ((columns[name].values != MISSING) & cells).any() for name, cells in self.hidden.items() if name in columns
        )

    def has_labels(self, *, discrete: bool = False) -> bool:
        """Whether some target has a label or, unless they must be `discrete`, an observed number."""
        numeric = [] if discrete else self.model._program.densities if self._joint else list(self._numeric)
        return self.labelled or any(name in self.batch.columns for name in numeric)

    def require_labels(self, *, discrete: bool = False) -> None:
        if not self.has_labels(discrete=discrete):
            if discrete:
                self._discrete()
            names = [*self.hidden, *(() if discrete else self.model._program.densities)]
            raise DataError(f"the examples give no label to {listing(f'`{name}`' for name in names)}")

    def _discrete(self) -> Batch:
        """What is given, unless a target is a number or the model has only numbers."""
        hint = "`given(...).expect`, or the query `expect`, gives the forecast of a number"
        if not self._targets:
            raise DataError("the model has no variable with labels to predict", hint=hint)
        for name in self._numeric:
            raise DataError(f"`{name}` has no labels to predict", hint=hint)
        return self.given

    def decode(self, options: Options) -> list[Answers]:
        """Once, for both `predict` and `evaluate`."""
        if not self._decoded:
            targets, cells = (self._targets, None) if self._whole else (list(self.hidden), self.hidden)
            self._refuse_unknown()
            self._decoded = self._reported(self._predictor.map(self._discrete(), options, targets, cells))
        return self._decoded

    def _refuse_unknown(self, names: Iterable[str] | None = None) -> None:
        """The best labels of the others would depend on the value that stands in the gap."""
        for name, marks in self.batch.gaps.items():
            if name not in (names or self.hidden):
                continue
            example = owners(marks.start)[marks.values & (names is not None or self.hidden[name])]
            for number in example[self.batch.kept[example]][:1].tolist():
                raise unanswerable(name, self.batch.place(number))

    def _reported(self, answers: list[Answers]) -> list[Answers]:
        """The answers with their gaps, after one warning that names the impossible examples.

        If the only example is impossible, that is an error.
        """
        answers = [_with_gaps(self.schema, each) for each in answers] if self.batch.gaps else answers
        if all(each.all_possible for each in answers):
            return answers
        impossible = np.flatnonzero(np.concatenate([each.scores for each in answers]) == -np.inf)
        program, known = self.model._program, self.model._parameters
        values = known.values
        zeros = [
            f"`{name}`"
            for name, w in program.weights.items()
            if w.simplex and name in values and not values[name][known.passing(w, values[name].shape)].all()
        ]
        hint = (
            f"{listing(zeros)} holds a 0, as after a count of 0 in training: a prior such as `dirichlet(2)` mends that"
        )
        if self.batch.count == 1 and not self.has_others:
            raise ImpossibleError(f"{self.batch.place(0)}: {_IMPOSSIBLE}", hint=hint if zeros else None)
        places = listing(
            [*map(self.batch.place, impossible[:_NAMED].tolist()), *["others"] * (len(impossible) > _NAMED)], _NAMED + 1
        )
        message = f"there is no answer for {len(impossible):,} of the examples, since {_IMPOSSIBLE}: {places}"
        warnings.warn(f"{message}; {hint}" if zeros else message, ModelWarning, caller_level())
        return answers

    def evaluate(self, options: Options) -> Evaluation:
        decoded, losses = self.decode(options), np.zeros(0)
        with contextlib.suppress(LimitError):
            seconds = math.inf if options.method == "exact" else options.time
            losses = self.losses(replace(options, method="exact"), seconds)
        return evaluate(self.schema, self.batch, self.with_all_labels(), self.hidden, decoded, losses, self._weights)

    def predict(self, options: Options) -> list[results.Assignment]:
        found = []
        for answers in self.decode(options):
            found += _Rows(self.model, answers.batch).assignments(answers)
        return found

    def top(self, count: int, options: Options) -> list[list[results.Assignment]]:
        found, bests = list[list[results.Assignment]](), []
        self._refuse_unknown(self._predictor.variables)
        for chunk in self._predictor.chunks(self._discrete(), options):
            ranks, rows = chunk.top(count), _Rows(self.model, chunk.ground.batch)
            found += [
                [y for y in each if y.score > -math.inf] for each in zip(*map(rows.assignments, ranks), strict=True)
            ]
            bests.append(ranks[0])
        self._reported(bests)
        return [each * kept for each, kept in zip(found, self.batch.kept.tolist(), strict=True)]

    def marginals(self, options: Options) -> list[results.Marginals]:
        every = self._reported(self._predictor.marginals(self._discrete(), options))
        return [each for answers in every for each in _Rows(self.model, answers.batch).marginals(answers)]

    def losses(self, options: Options, seconds: float = math.inf) -> Reals:
        """The NLL of the targets given the rest, for each example that has no unseen label."""
        batch, given = self.batch, None if self._joint else hiding(self.given, self._numeric)
        if batch.unseen:
            known = np.flatnonzero(~examples.with_unseen_labels(batch))
            batch, given = batch.take(known), given and given.take(known)
        return self._predictor.losses(batch, given, options, seconds)

    def nll(self, options: Options) -> float:
        self.require_labels()
        losses = self.losses(options)
        if left_out := self.batch.count - len(losses):
            labels = listing(label for counts in self.batch.unseen.values() for label in counts)
            if not len(losses):
                raise DataError(f"every example has a label that training never saw: {labels}")
            message = f"{left_out:,} of the examples are left out, for labels that training never saw: {labels}"
            warnings.warn(message, ModelWarning, stacklevel=3)
        return self._mean(losses)

    def log_likelihoods(self, options: Options) -> Reals:
        """NaN for an example that has an unseen label, or was left out."""
        self.require_labels()
        found, known = np.full(self.batch.count, np.nan), ~examples.with_unseen_labels(self.batch)
        found[known] = -self.losses(options)
        return np.where(self.batch.kept, found, np.nan)

    def _mean(self, losses: Reals) -> float:
        return mean_loss(losses, self._weights[~examples.with_unseen_labels(self.batch)])


def read_examples(model: ModelState, sources: Any, reading: Mapping[str, Any], schema: Schema | None = None) -> Batch:
    """Reads examples with the model's own labels. Any other counts as missing."""
    model._warn_of_unset_weights()
    batch = model._binder.read(sources, schema=schema, **reading)
    columns = dict(batch.columns)
    _warn_of_left_out(batch)
    for name in batch.unseen:
        _warn_of_unseen(batch, name)
        columns[name] = replace(
            columns[name], values=np.where(columns[name].values == UNSEEN, MISSING, columns[name].values)
        )
    return replace(batch, columns=columns, unseen={})


def _warn_of_left_out(batch: Batch) -> None:
    if batch.left_out is not None and (count := int(batch.left_out.sum())):
        message = f"{count:,} of {batch.count:,} examples lack data that is needed, and are left out"
        warnings.warn(message, ModelWarning, caller_level())


def _with_gaps(schema: Schema, answers: Answers) -> Answers:
    """The answers, with none for the entries that depend on missing data."""
    batch, values = answers.batch, dict(answers.values)
    for name in values.keys() & batch.gaps.keys():
        marks, axis = batch.gaps[name], schema.fields[name].type
        if values[name].dtype.kind == "f" and isinstance(axis, Axis):
            labels = batch.cells([axis]).astype(np.int64)[owners(marks.start)]
            values[name] = np.where(marks.values.repeat(labels), np.nan, values[name])
        else:
            values[name] = np.where(marks.values, NO_ANSWER, values[name])
    return answers._replace(values=values)


def _warn_of_unseen(batch: Batch, name: str) -> None:
    message = f"`{name}` has labels that training never saw, which count as missing"
    warnings.warn(f"{message}: {listing(batch.unseen[name])}", ModelWarning, caller_level())


def chosen_variable(program: Program, batch: Batch, target: str | None, among: Sequence[str]) -> str:
    """The target, which must be one of those variables and be in the examples; by default, the only such one."""
    given = [name for name in among if name in batch.columns]
    choices = f"the examples give {listing(f'`{name}`' for name in given)}" if given else None
    if target is None and len(given) != 1:
        kind = "variable" if len(among) == len(program.random_variables) else "`real` or `int` variable"
        raise OptionError("name the variable" if given else f"the examples give no {kind}", hint=choices)
    if target is not None and (not isinstance(target, str) or target not in given):
        field = program.schema.fields.get(str(target))
        why = "is no variable of the model" if field is None else "is data" if field.role == "data" else None
        why = why or (
            "is hidden" if target in among else "has labels" if field and field.role == "var" else "has no `~`"
        )
        raise DataError(f"`{target}` {why}", hint=(field is None and nearest(str(target), given)) or choices)
    return given[0] if target is None else target


def _cells(program: Program, batch: Batch, targets: Sequence[str]) -> Hidden:
    """A target is a variable, or an entry such as `y[3]`."""
    schema, hidden = program.schema, dict[str, Flags]()
    for target in targets:
        name = str(target) if str(target) in schema.fields else str(target).partition("[")[0].strip()
        if name not in (variables := [*examples.variable_names(schema), *program.densities]):
            hint = "it is data" if name in schema.fields else nearest(name, variables)
            raise DataError(f"the model has no variable `{name}` to predict", hint=hint)
        start = offsets(examples.cells(schema.fields[name].axes, batch).astype(np.int64))
        mask = hidden.setdefault(name, np.zeros(start[-1], bool))
        if target == name:
            mask.fill(True)
            continue
        firsts, kinds = map(np.array, _kinds(batch))
        for number, first in enumerate(firsts.tolist()):
            mask[start[:-1][kinds == number, None] + Example.of(schema, batch, first).entry(target)[1]] = True
    return hidden


def _kinds(batch: Batch) -> tuple[list[int], list[int]]:
    """The first example of each kind, and each example's kind, by their sizes and the names of their positions."""
    if batch.count == 1:
        return [0], [0]
    sizes = [np.zeros(batch.count, np.int64), *batch.sizes.values()]
    firsts, kind = examples.equal(replace(batch, columns=batch.names)) if batch.names else distinct(sizes)
    return firsts.tolist(), kind.tolist()


class _Rows:
    """Cuts flat arrays by variable into each example's result, of views."""

    def __init__(self, model: ModelState, batch: Batch) -> None:
        self._schema, (firsts, self._kind) = model._program.schema, _kinds(batch)
        self._kinds = [Example.shared(model._examples, self._schema, batch, first) for first in firsts]

    def assignments(self, answers: Answers) -> list[results.Assignment]:
        found: list[dict[str, Any]] = [{} for _ in self._kind]
        for name, states in answers.values.items():
            for number, labels in enumerate(self._labels(name, states)):
                found[number][name] = labels
        examples = map(self._kinds.__getitem__, self._kind)
        return list(map(results.Assignment, found, examples, repeat(answers.report), answers.scores.tolist()))

    def marginals(self, answers: Answers) -> list[results.Marginals]:
        columns = {name: self._cut(name, values, labelled=True) for name, values in answers.values.items()}
        rows = ({name: column[number] for name, column in columns.items()} for number in range(len(self._kind)))
        return [
            results.Marginals(row, self._kinds[kind], answers.report)
            for row, kind in zip(rows, self._kind, strict=True)
        ]

    def _labels(self, name: str, states: Integers) -> list[Any]:
        """Each example's. An entry that has no answer is `None`."""
        field = self._schema.fields[name]
        if len(self._kinds) > 1 and isinstance(field.type, Axis) and field.type.sizes:
            pieces = zip(self._kind, self._cut(name, states), strict=True)
            labels = np.concatenate([self._kinds[kind].labelled(name, own.ravel()) for kind, own in pieces])
        else:
            labels = self._kinds[0].labelled(name, states)
        each: list[Any] = self._cut(name, labels) if field.axes else labels.tolist()
        lacking = states.size and states.item(states.argmin()) == NO_ANSWER
        for number, own in enumerate(self._cut(name, states) if lacking else ()):
            if (own == NO_ANSWER).any():
                each[number] = np.where(own == NO_ANSWER, np.array(None), each[number]) if field.axes else None
        return each

    def _cut(self, name: str, flat: Array, *, labelled: bool = False) -> list[Array]:
        if len(self._kind) == 1:
            return [flat.reshape(self._kinds[0].shape(name, labelled=labelled))]
        shapes = [kind.shape(name, labelled=labelled) for kind in self._kinds]
        if len(shapes) == 1:
            whole = flat.reshape(len(self._kind), *shapes[0])
            return [whole[number, ...] for number in range(len(whole))]
        ends = offsets(np.array(list(map(math.prod, shapes)))[self._kind]).tolist()
        return [flat[a:b].reshape(shapes[kind]) for a, b, kind in zip(ends, ends[1:], self._kind, strict=False)]
