"""Schemas written by hand, and batches turned back into the labels and lists that they stand for."""

import numpy as np
import pytest

from fgc.base.errors import DataError
from fgc.compiler.batch import AMONG, MISSING, UNSEEN
from fgc.compiler.schema import BOOL, Axis, Field, Schema
from fgc.runtime import data as examples

SKY = Axis("Sky", labels=("sun", "fog", "rain"))
TAG = Axis("Tag", open="Tag")
MONTH = Axis("Month", low=1, count=12)


def axis(spec):
    return spec if isinstance(spec, Axis) else Axis(str(spec), count=spec)


def data(name, axes, kind, column=None):
    return Field(
        name, "data", tuple(map(axis, axes)), kind if kind in ("int", "real", "text", "bag") else axis(kind), column
    )


def var(name, axes, kind, column=None):
    return Field(name, "var", tuple(map(axis, axes)), axis(kind), column)


def schema(*fields, group_by=None, **named_sizes):
    axes = [axis for field in fields for axis in (*field.axes, field.type) if isinstance(axis, Axis)]
    sizes = {size: named_sizes.get(size) for axis in axes for size in sorted(axis.sizes)}
    return Schema({field.name: field for field in fields}, sizes, group_by)


RAIN = schema(data("month", [], MONTH), var("rain", [28], BOOL, "day*"))
CHUNKING = schema(data("word", "n", "text", 1), data("pos", "n", "text", 2), var("chunk", "n", TAG, 3))
TAGGER = schema(data("word", "n", "text"), var("tag", "n", TAG), group_by="sentence")
OCR = schema(data("pixels", ["n", 128], "real"), var("letter", "n", 26), group_by="word")
CORA = schema(data("words", "n", "bag"), data("u", "m", "n"), data("v", "m", "n"), var("label", "n", 7), n="node")
WEATHER = schema(data("temp", [], "real"), data("town", [], "text"), var("wet", [], BOOL), var("sky", [], SKY))


def cells(model, batch, name):
    """For each example, a name's flat list of cells: labels, sets of labels, None, "unseen", numbers, text or bags."""
    field, column, result = model.fields[name], batch.columns[name], []
    assert column.values.dtype == (np.float64 if field.type == "real" else np.int64)
    assert column.values.flags.writeable and column.values.flags.c_contiguous
    assert len(column.start) == batch.count + 1 and column.start[-1] == len(column.values)
    for example in range(batch.count):
        sizes = batch.sizes_of(example)
        span = range(column.start[example], column.start[example + 1])
        assert len(span) == np.prod([axis.extent(sizes, batch.domains) for axis in field.axes])
        result.append([_cell(field, batch, column, cell, sizes) for cell in span])
    return result


def _cell(field, batch, column, cell, sizes):
    value = column.values[cell].item()
    items = slice(0) if column.item_start is None else slice(*column.item_start[cell : cell + 2])
    if field.type == "bag":
        return [
            (batch.words[code], x) for code, x in zip(column.items[items], column.amounts[items].tolist(), strict=True)
        ]
    if not isinstance(field.type, Axis):
        return batch.words[value] if field.type == "text" else value
    labels = field.type.labels_for(sizes, batch.domains)
    if value == AMONG:
        return {labels[position] for position in column.items[items]}
    return {MISSING: None, UNSEEN: "unseen"}[value] if value < 0 else labels[value]


def contents(model, batch):
    return {name: cells(model, batch, name) for name in model.fields if name in batch.columns}


def refusal(call, *arguments, kind=DataError, **keywords):
    """The text of the error that a call raises."""
    with pytest.raises(kind) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


def write_predictions(model, sources, assignments, targets, path=None, **options):
    """From a mapping for each example. Without a path, it returns the text."""
    pairs = [(sources, examples.by_target(model, assignments, targets))]
    if path is None:
        return "".join(examples.prediction_text(model, pairs, **options))
    return examples.write_predictions(model, pairs, path, **options)
