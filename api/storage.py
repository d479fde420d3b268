"""Saved models. A .fgm file is a zip of .npy arrays, one of which is a JSON header; docs/fgm.md gives the format.

Nothing in a file is believed: the source is checked again, and the rest is checked against the source.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, replace
from typing import Any, TypeVar

import numpy as np

import fgc
from fgc.base import files, limits
from fgc.base.arrays import Array, Flags, Integers32, Reals, Unsigned32, distinct
from fgc.base.errors import DataError, LimitError, ModelError, OptionError, Source
from fgc.compiler.checker.lookups import Declaration, LookupEntries, entries_of
from fgc.compiler.checker.statements import check, of_network
from fgc.compiler.grounding import guards
from fgc.compiler.ir.program import Program, Weight, is_positive_definite, sums_to_one
from fgc.compiler.network import Network
from fgc.compiler.schema import spelling
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.learning.record import Training
from fgc.state import M, ModelState

T = TypeVar("T")

VERSION = 2  # a model that has no constant with `text` axes is saved in format 1
_FORMAT = "fgc model"


class _Damaged(Exception):
    """A saved model is damaged, and the message says how."""


def save(model: ModelState, path: files.PathLike) -> None:
    if not os.fspath(path).lower().endswith(".fgm"):
        raise OptionError(f"a saved model's name must end in .fgm, and `{os.fspath(path)}` does not")
    header, arrays = _packed(replace(model, _parameters=_without_idle_keys(model._parameters)))
    arrays = {"model": np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays}
    # What is packed may not unpack past the limit, so a larger model is stored as it is.
    fits = sum(array.nbytes for array in arrays.values()) < limits.EXPANDED_BYTES // 2
    with files.replacing(path) as file:
        (np.savez_compressed if fits else np.savez)(file, allow_pickle=False, **arrays)


def _without_idle_keys(parameters: Parameters) -> Parameters:
    """A key whose weights are all 0 scores as an unseen one does. It would only give away a training word."""
    values, keys = dict(parameters.values), dict(parameters.keys)
    for name in keys.keys() & values.keys():
        rows = np.flatnonzero(values[name].any(axis=tuple(range(1, values[name].ndim))))
        keys[name] = keys[name].take(rows)
        if len(rows) + 1 < len(values[name]):
            values[name] = values[name][np.append(0, rows)]
    return replace(parameters, values=values, keys=keys)


def load(kind: type[M], path: files.PathLike, consts: Mapping[str, Any] | None = None) -> M:
    from fgc.runtime.data.binary import Archive

    name = os.fspath(path)
    files.note_input(name, renewable=True)  # a model may be refitted onto itself, and a checkpoint is
    try:
        arrays = Archive(name)
        header = json.loads(_array(arrays, "model", np.uint8).tobytes())
        if not isinstance(header, dict) or header.get("format") != _FORMAT:
            raise _Damaged("it has no header")
    except (_Damaged, ValueError, RecursionError, DataError) as error:
        if isinstance(error, DataError) and error.message.startswith("cannot be read"):
            raise
        raise DataError("is not a saved model, or is damaged", file=name) from None
    try:
        if (version := _typed(header, "version", int)) > VERSION:
            message = f"was saved in format {version} by a newer fgc, and this one reads up to {VERSION}"
            raise DataError(message, hint="upgrade fgc", file=name)
        return _unpacked(kind, header, arrays, consts)
    except _Damaged as error:
        raise DataError(f"is damaged: {error}", file=name) from None
    except MemoryError:
        raise LimitError(f"{name} holds weights that do not fit in this machine's memory") from None


def reduced(model: ModelState) -> tuple[Any, tuple[Any, ...]]:
    """A model's `__reduce__`: the function and the arguments that pickle rebuilds it from."""
    program = model._program
    if program.network:
        return of_tables, (type(model), program.network, program.source.name, model._parameters, model.training)
    return unpacked, _packed(model)


def of_tables(kind: type[M], network: Network, name: str, parameters: Parameters, training: Training | None) -> M:
    return replace(kind.of(of_network(network, name)), _parameters=parameters, training=training)


def same_model(one: ModelState, other: ModelState) -> bool:
    """Whether they differ in no more than their weights and commands."""

    def identity(program: Program) -> object:
        text = program.source.text
        for span in (command.span for command in reversed(program.commands) if command.span):
            text = text[: span.start] + text[span.end :]
        return text.split(), dict(program.imports), dict(program.constants)

    return identity(one._program) == identity(other._program) and all(
        own.rows == theirs.rows and np.array_equal(own.table.values, theirs.table.values)
        for own, theirs in zip(one._program.lookups.values(), other._program.lookups.values(), strict=True)
    )


def _packed(model: ModelState) -> tuple[dict[str, Any], dict[str, Array]]:
    program, parameters, text = model._program, model._parameters, model._program.source.text
    if network := model._network:
        from fgc.runtime.formats import fg

        text, parameters = fg.text(network), Parameters()
    weights, arrays = [], {}
    for number, (name, stored) in enumerate(parameters.values.items()):
        at = np.flatnonzero(stored != 0)
        weights.append({"name": name, "shape": list(stored.shape)})
        arrays[f"{number}.gaps"] = np.diff(at, prepend=0).astype("<u4")
        arrays[f"{number}.values"] = stored.ravel()[at].astype("<f8")
        if program.weights[name].text_axes:
            keys = parameters.all_keys(program)[name]
            weights[-1]["words"], arrays[f"{number}.keys"] = list(keys.words), keys.codes.astype("<i4").ravel()
    lookups: list[dict[str, Any]] = []
    for number, (name, lookup) in enumerate(program.lookups.items()):
        columns, values = entries_of(lookup)
        lookups.append({"name": name, "keys": columns, "shape": list(values.shape)})
        if values.dtype == object:
            lookups[-1]["texts"] = values.tolist()
        else:
            arrays[f"lookup{number}"] = values.ravel().astype(values.dtype.newbyteorder("<"), copy=False)
    header = {
        "format": _FORMAT,
        "version": VERSION if lookups else 1,
        "written_by": fgc.__version__,
        "name": os.path.basename(program.source.name),
        "source": text,
        "imports": dict(program.imports),
        "consts": dict(model._consts),
        "sizes": dict(parameters.sizes),
        "domains": {name: list(labels) for name, labels in parameters.domains.items()},
        "weights": weights,
        "lookups": lookups,
        "training": model.training and model.training.as_dict(),
    }
    return header, arrays


def unpacked(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> ModelState:
    """What a model's pickle calls. Saved estimators and PyTorch modules hold this name and signature."""
    return _unpacked(fgc.Model, header, arrays)


def _unpacked(
    kind: type[M], header: Mapping[str, Any], arrays: Mapping[str, Array], consts: Mapping[str, Any] | None = None
) -> M:
    imports = _typed(header, "imports", dict)
    source = Source(_typed(header, "name", str), _typed(header, "source", str))
    lookups = dict(_lookups(header, arrays))
    given = {**_typed(header, "consts", dict), **_typed(header, "sizes", dict), **lookups, **(consts or {})}

    def read(path: str, declared: Declaration) -> LookupEntries:
        """Reads a lookup, but only from a file that the caller names."""
        from fgc.runtime.data.lookups import read_entries

        if declared.name not in (consts or {}):
            raise _Damaged(f"the constant `{declared.name}` is missing")
        return read_entries(path, declared)

    try:
        model = kind.of(check(source, given, lambda key: _typed(imports, key, str), read), given)
    except (ModelError, OptionError) as error:
        if consts:
            raise
        raise _Damaged(f"its model does not compile: {error}") from None
    program, values, keys, room = model._program, {}, {}, limits.WEIGHT_ENTRIES
    parameters = replace(model._parameters, domains=_domains(_typed(header, "domains", dict)))
    for number, record in enumerate(_typed(header, "weights", list)):
        name = _typed(record, "name", str)
        if name not in program.weights or name in values:
            raise _Damaged(f"it holds a weight `{name}` too many")
        weight = program.weights[name]
        if weight.text_axes:
            keys[name] = _keys(weight, _typed(record, "words", list), _array(arrays, f"{number}.keys", np.int32))
        if any(axis.sizes - parameters.sizes.keys() for axis in weight.label_axes):
            raise _Damaged(f"a size that shapes `{name}` is missing")
        shape = weight.shape(parameters.sizes, parameters.domains, len(keys.get(name, ())))
        if list(shape) != _typed(record, "shape", list):
            message = f"`{name}` was saved with the shape {record['shape']}, and would now have {list(shape)}"
            raise OptionError(message) if consts else _Damaged(message)
        if (room := room - math.prod(filter(None, shape))) < 0:
            raise LimitError(f"the saved weights have more than {limits.WEIGHT_ENTRIES:,} entries")
        entries = _array(arrays, f"{number}.gaps", np.uint32), _array(arrays, f"{number}.values", np.float64)
        values[name] = _stored(weight, parameters.passing(weight, shape), *entries)
    training = _training(_typed(header, "training", dict)) if header.get("training") is not None else None
    return replace(model, _parameters=Parameters(values, keys, parameters.domains, parameters.sizes), training=training)


def _typed(record: Any, key: str, kind: type[T]) -> T:
    value = record.get(key) if isinstance(record, Mapping) else None
    if type(value) is not kind:
        raise _Damaged(f"`{key}` is missing or of the wrong type")
    return value


def _array(arrays: Mapping[str, Array], name: str, dtype: Any) -> Array:
    array = arrays.get(name)
    if array is None or array.ndim != 1 or array.dtype != np.dtype(dtype).newbyteorder("<"):
        raise _Damaged(f"the array `{name}` is missing or of the wrong type")
    return array


def _lookups(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Iterator[tuple[str, LookupEntries]]:
    """The constants with `text` axes. The checker holds them against their declarations."""
    for number, record in enumerate(_typed(header, "lookups", list) if "lookups" in header else ()):
        name, keys, shape = _typed(record, "name", str), _typed(record, "keys", list), _typed(record, "shape", list)
        texts = [_typed(record, "texts", list)] if "texts" in record else []
        if not all(type(column) is list and set(map(type, column)) <= {str} for column in [*keys, *texts]):
            raise _Damaged(f"the keys or the texts of `{name}` are not lists of strings")
        values = np.array(texts[0], object) if texts else arrays.get(f"lookup{number}")
        try:
            if values is None or not shape or min(shape) < 0 or values.dtype.kind not in "Obif":
                raise ValueError
            yield name, LookupEntries(keys, values.reshape(shape))
        except (ValueError, TypeError):
            raise _Damaged(f"the values of `{name}` are missing or do not have their shape") from None


def _domains(record: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    for name in record:
        labels = _typed(record, name, list)
        if set(map(type, labels)) not in (set(), {bool}, {int}, {str}) or len(set(map(spelling, labels))) < len(labels):
            raise _Damaged(f"the labels of `{name}` are not distinct and of one type")
    return {name: tuple(labels) for name, labels in record.items()}


def _keys(weight: Weight, words: list[Any], codes: Integers32) -> Any:
    from fgc.compiler.grounding.keys import Keys

    proper = set(map(type, words)) <= {str} and len(set(words)) == len(words) and not len(codes) % weight.text_axes
    if proper and codes.min(initial=0) >= 0 and codes.max(initial=-1) < len(words):
        codes = codes.astype(np.int32).reshape(-1, weight.text_axes)
        if len(distinct(list(codes.T))[0]) == len(codes):
            return Keys(tuple(words), codes)
    raise _Damaged(f"the keys of `{weight.name}` are not distinct tuples of its words")


def _stored(weight: Weight, passes: Flags, gaps: Unsigned32, values: Reals) -> Reals:
    shape = passes.shape
    at, first = np.cumsum(gaps, dtype=np.int64), math.prod(shape[1:]) if weight.text_axes else 0
    if len(at) != len(values) or not gaps[1:].all() or (len(at) and not first <= at[0] <= at[-1] < math.prod(shape)):
        raise _Damaged(f"the entries of `{weight.name}` do not lie in order within its shape")
    stored = np.zeros(shape)
    stored.reshape(-1)[at] = values
    if not weight.allows(stored[passes] if any(weight.strict) else values).all():
        raise _Damaged(f"a value of `{weight.name}` is not finite and within its bounds")
    if wanted := guards.misfit(weight, stored, passes):
        raise _Damaged(f"`{weight.name}` is not {wanted}")
    if weight.simplex and not sums_to_one(stored):
        raise _Damaged(f"a row of `{weight.name}` does not sum to 1")
    if weight.symmetric and (stored.swapaxes(-1, -2)[np.unravel_index(at, shape)] != values).any():
        raise _Damaged(f"`{weight.name}` is not symmetric")
    if weight.covariance and not is_positive_definite(stored):
        raise _Damaged(f"`{weight.name}` is not positive definite")
    return stored


def _training(record: Mapping[str, Any]) -> Training:
    """A later version may add fields, which are passed over."""

    def number(value: Any) -> float:
        if value is not None and type(value) is not float:
            raise _Damaged("the record of its training holds something else for a number")
        return math.nan if value is None else value

    found: dict[str, Any] = {}
    for field in (field for field in fields(Training) if field.name in record or field.default is MISSING):
        kind = str(field.type).removesuffix(" | None")
        if kind == "float":
            found[field.name] = number(record.get(field.name))
        elif kind == "tuple[str, ...]":
            found[field.name] = tuple(map(str, _typed(record, field.name, list)))
        elif kind.startswith("tuple"):
            found[field.name] = tuple(map(number, _typed(record, field.name, list)))
        else:
            found[field.name] = _typed(record, field.name, {"int": int, "bool": bool, "str": str}[kind])
    return Training(**found)
