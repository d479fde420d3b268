"""`Model.evaluate`: decoded labels against the true ones."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from fgc.base.arrays import Flags, Integers, Reals, owners
from fgc.base.errors import ModelWarning, caller_level, listing
from fgc.compiler.batch import AMONG, MISSING, Batch, Column
from fgc.compiler.schema import Axis, Domains, Label, Schema, spelling
from fgc.runtime.core.report import Report
from fgc.runtime.learning import chunks
from fgc.runtime.learning.examples import with_unseen_labels
from fgc.runtime.learning.prediction import NO_ANSWER, Answers

_SHOWN_LABELS = 50


@dataclass(frozen=True)
class Scores:
    """A ratio of nothing is 0."""

    correct: float
    predicted: float
    true: float

    @property
    def precision(self) -> float:
        return self.correct / (self.predicted or 1)

    @property
    def recall(self) -> float:
        return self.correct / (self.true or 1)

    @property
    def f1(self) -> float:
        return 2 * self.correct / (self.predicted + self.true or 1)

    def as_dict(self) -> dict[str, float]:
        return {"precision": self.precision, "recall": self.recall, "f1": self.f1, **asdict(self)}


@dataclass(frozen=True, repr=False)
class Evaluation:
    """How well predictions match the labels.

    Only entries that have a true label count. One that is known up to a set is right if it is in the set.
    """

    correct: float  # like all counts of entries and chunks, by the examples' weights
    entries: float
    examples: int
    exact_match: float  # the share of the examples with no wrong entry
    nll: float | None  # None where exact inference is out of reach, or every example is left out
    left_out: int  # of the NLL: the examples with an unseen label
    unseen: Mapping[str, Mapping[str, int]]  # by variable: the labels that training never saw, counted
    by_label: Mapping[str, Mapping[Label, Scores]]  # by variable
    chunks: Mapping[str, Scores]  # by variable with chunk tags: whole chunks, as conlleval counts them
    by_chunk_type: Mapping[str, Mapping[str, Scores]]
    report: Report  # of the decoding

    @property
    def accuracy(self) -> float:
        return self.correct / self.entries

    @property
    def chunk_f1(self) -> float | None:
        """The F1 score of the chunks, from 0 to 1, over all variables with chunk tags."""
        return total(self.chunks.values()).f1 if self.chunks else None

    def as_dict(self) -> dict[str, Any]:
        """The evaluation for JSON, in which an infinite NLL becomes `None`."""
        plain = {name: _for_json(value) for name, value in vars(self).items()}
        return {"accuracy": self.accuracy, "chunk_f1": self.chunk_f1, **plain}

    def __repr__(self) -> str:
        lines = [f"accuracy {self.accuracy:.4f} ({self.correct:,} of {self.entries:,})"]
        lines[0] += f", {self.exact_match:.4f} of {self.examples:,} examples wholly right" * (self.examples > 1)
        lines[0] += f", by {self.report.method} (approximate)" * (not self.report.exact)
        lines.append("mean NLL not computed" if self.nll is None else f"mean NLL {self.nll:.6f}")
        lines[-1] += ", since some example's labels break a constraint" * (self.nll == np.inf)
        lines[-1] += f", without {self.left_out:,} of the examples, for their unseen labels" * bool(self.left_out)
        for name, counts in self.unseen.items():
            lines.append(f"unseen labels of {name}, counted wrong: {listing(f'{k} ({n})' for k, n in counts.items())}")
        for name, scores in self.by_label.items():
            lines += _table(name, scores) if len(scores) <= _SHOWN_LABELS else []
            if name in self.chunks:
                lines += _table("chunks", {**self.by_chunk_type[name], "all chunks": self.chunks[name]})
        return "\n".join(lines)


def total(scores: Collection[Scores]) -> Scores:
    return Scores(*(sum(getattr(each, name) for each in scores) for name in ("correct", "predicted", "true")))


def _for_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {spelling(key): _for_json(item) for key, item in value.items()}
    return value.as_dict() if isinstance(value, Scores | Report) else None if value == math.inf else value


def _table(title: str, rows: Mapping[Any, Scores]) -> list[str]:
    width = max(map(len, [title, *map(spelling, rows)]))
    lines = [
        f"{spelling(k):<{width}} {s.precision:10.4f} {s.recall:7.4f} {s.f1:7.4f} {s.true:9,}" for k, s in rows.items()
    ]
    return ["", f"{title:<{width}}  precision  recall      F1      true", *lines]


def evaluate(
    schema: Schema,
    known: Batch,
    batch: Batch,
    hidden: Mapping[str, Flags],
    decoded: Sequence[Answers],
    losses: Reals,
    weights: Reals,
) -> Evaluation:
    """Measures predictions against the examples' labels.

    `known` has the examples over the model's labels, and `batch` over domains grown to hold the unseen ones.
    """
    names = [name for name in hidden if name in known.columns]
    wrong, entries, by_label, by_type = np.zeros(batch.count, np.int64), 0, {}, {}
    for name in names:
        column, field = batch.columns[name], schema.fields[name]
        assert isinstance(field.type, Axis)
        guess = np.concatenate([chunk.values[name] for chunk in decoded])
        labels = () if field.type.sizes else field.type.labels_for({}, batch.domains)
        if field.type.open:
            place = {spelling(label): at for at, label in enumerate(labels)}
            guess = np.array([place[spelling(label)] for label in known.domains[field.type.open]] + [NO_ANSWER])[guess]
        truth = _resolved(column, np.where(hidden[name], column.values, MISSING), guess)
        owner = owners(column.start)
        entries += weights[owner][truth != MISSING].sum()
        wrong += np.bincount(owner[(truth != guess) & (truth != MISSING)], minlength=batch.count)
        if labels:
            by_label[name] = _by_label(labels, truth, guess, weights[owner])
        if len(field.axes) == 1 and chunks.are_tags(labels):
            counts = chunks.counts(list(map(str, labels)), truth, guess, column.start, weights)
            by_type[name] = {kind: Scores(*map(_count, numbers)) for kind, numbers in counts.items()}
        elif len(field.axes) == 1 and (strays := chunks.strays(labels)):
            message = f"`{name}` gets no chunk scores, as some of its labels are not tags: {listing(strays)}"
            hint = "the option `missing` leaves labels out, and `label_names` gives names to integers"
            warnings.warn(f"{message}; {hint}", ModelWarning, caller_level())
    unseen = known.unseen
    left_out = with_unseen_labels(known)
    return Evaluation(
        _count(entries - float(weights @ wrong)),
        _count(entries),
        int(known.kept.sum()),
        float(np.average(wrong == 0, weights=weights)) if weights.any() else 1.0,
        mean_loss(losses, weights[~left_out]) if len(losses) and weights[~left_out].any() else None,
        int(np.count_nonzero(left_out)),
        {name: unseen[name] for name in names if name in unseen},
        by_label,
        {name: total(scores.values()) for name, scores in by_type.items()},
        by_type,
        combined(chunk.report for chunk in decoded),
    )


def summed(schema: Schema, domains: Domains, parts: Sequence[Evaluation]) -> Evaluation:
    """The evaluation of all the parts' examples, which have no weights. `domains` hold every label of theirs."""
    if len(parts) == 1:
        return parts[0]
    examples, left_out = sum(part.examples for part in parts), sum(part.left_out for part in parts)
    counted = [(part.nll, part.examples - part.left_out) for part in parts if part.examples > part.left_out]
    losses = [nll * count for nll, count in counted if nll is not None]
    by_label, by_type, unseen = {}, {}, {}
    for name in dict.fromkeys(name for part in parts for name in part.by_label):
        axis, labels = schema.fields[name].type, [part.by_label[name] for part in parts if name in part.by_label]
        assert isinstance(axis, Axis)
        by_label[name] = _added(labels, axis.labels_for({}, domains))
        if len(kinds := [part.by_chunk_type[name] for part in parts if name in part.by_chunk_type]) == len(labels):
            by_type[name] = _added(kinds, sorted(set().union(*kinds)))
        if counts := sum((Counter(part.unseen.get(name, {})) for part in parts), Counter[str]()):
            unseen[name] = dict(counts)
    return Evaluation(
        sum(part.correct for part in parts),
        sum(part.entries for part in parts),
        examples,
        sum(round(part.exact_match * part.examples) for part in parts) / max(examples, 1),
        sum(losses) / (examples - left_out) if losses and len(losses) == len(counted) else None,
        left_out,
        unseen,
        by_label,
        {name: total(scores.values()) for name, scores in by_type.items()},
        by_type,
        combined(part.report for part in parts),
    )


def _added(tables: Sequence[Mapping[Any, Scores]], keys: Iterable[Any]) -> dict[Any, Scores]:
    """The sum of the tables, in the order of `keys`. A label may be a number in one part and a string in another."""
    spelt = [{spelling(key): scores for key, scores in table.items()} for table in tables]
    found = {key: [table[spelling(key)] for table in spelt if spelling(key) in table] for key in keys}
    return {key: total(scores) for key, scores in found.items() if scores}


def mean_loss(losses: Reals, weights: Reals) -> float:
    """An example of weight 0 is left out, even if its loss is infinite."""
    return float(np.average(losses[weights > 0], weights=weights[weights > 0])) if weights.any() else math.nan


def _count(weighted: float) -> float:
    """An int, unless examples' weights make it a fraction."""
    return int(weighted) if float(weighted).is_integer() else round(float(weighted), 9)


def combined(reports: Iterable[Report]) -> Report:
    """The least sure of the reports, with the seconds of all that differ."""
    distinct = dict.fromkeys(reports)
    worst = min(distinct, key=lambda report: (report.converged, report.exact))
    return replace(worst, seconds=sum(report.seconds for report in distinct))


def _resolved(column: Column, truth: Integers, guess: Integers) -> Integers:
    """The true labels, with each set that holds the guess replaced by it."""
    if column.item_start is None:
        return truth
    cell = owners(column.item_start)
    hits = cell[(column.items == guess[cell]) & (truth[cell] == AMONG)]
    truth = truth.copy()
    truth[hits] = guess[hits]
    return truth


def _by_label(labels: Sequence[Label], truth: Integers, guess: Integers, weights: Reals) -> dict[Label, Scores]:
    tallied = (
        (guess, (truth == guess) & (guess >= 0)),
        (guess, (truth != MISSING) & (guess >= 0)),
        (truth, truth >= 0),
    )
    counts = np.stack([np.bincount(each[kept], weights[kept], len(labels)) for each, kept in tallied], axis=1)
    return {labels[at]: Scores(*map(_count, counts[at])) for at in np.flatnonzero(counts.any(axis=1)).tolist()}
