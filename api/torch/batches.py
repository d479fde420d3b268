"""Padded tensors as a batch, and back. Real data that needs a gradient stays in its tensor, wherever that is."""

from __future__ import annotations

import copy
import math
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgc.base.arrays import Array, Flags, Integers, Reals, offsets
from fgc.base.errors import DataError, nearest
from fgc.compiler.batch import MISSING, Batch, Column
from fgc.compiler.schema import Arithmetic, Axis, Field, Schema
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.data.alignment import Aligner
from fgc.runtime.data.cells import UNKNOWN
from fgc.runtime.data.sizes import invert

IGNORED = -100  # a missing label, as in PyTorch's losses


class Padded:
    """A batch of padded tensors. `widest` are the sizes as they are padded, and `sizes` those of each example."""

    def __init__(self, schema: Schema, known: Parameters, given: Mapping[str, Any], lengths: Any) -> None:
        if "mask" in given.keys() - schema.fields.keys():
            if lengths is not None:
                raise DataError("give `lengths` or `mask`, and not both")
            lengths, given = given["mask"], {name: given[name] for name in given if name != "mask"}
        for name in given.keys() - schema.fields.keys():
            raise DataError(f"the model has no data or variable `{name}`", hint=nearest(name, schema.fields))
        for field in schema.fields.values():
            if field.role == "data" and (field.name not in given or field.type in ("text", "bag")):
                raise DataError(f"the data `{field.name}` must be given as a tensor of numbers")
        self._fields, self._known = schema.fields, known
        aligner = Aligner(schema)
        self.tensors = {name: torch.as_tensor(value) for name, value in aligner.mapping(given).items() if name in given}
        aligner.check(known.domains)
        self.count, self.widest = _extents(schema, known, self.tensors)
        self.sizes = {name: np.full(self.count, size) for name, size in self.widest.items()}
        self._orders: dict[str, Integers] = {}  # [examples, padded size], for each mask with gaps
        for size, value in _by_size(schema, self.widest, lengths).items():
            self.sizes[size] = _lengths(size, value, self.count, self.widest[size])
            if value.ndim == 2 and (value[:, 1:] > value[:, :-1]).any():
                self._close_gaps(size, value != 0)

    def _close_gaps(self, size: str, mask: Flags) -> None:
        """Moves the positions that the mask keeps to the front, so that those around a gap are neighbours."""
        for field in self._fields.values():
            points = isinstance(field.type, Axis) and size in field.type.sizes
            if points or any(size in axis.sizes and axis.count != size for axis in field.axes):
                message = f"the mask has gaps, and it is not clear which entries of `{field.name}` they leave out"
                raise DataError(message, hint="put each example's padding at its end")
        self._orders[size] = order = np.argsort(~mask, axis=1, kind="stable")
        for name, tensor in self.tensors.items():
            field = self._fields[name]
            if any(axis.count == size for axis in field.axes):
                each = tensor.expand(self.count, *tensor.shape[-len(field.axes) :])
                self.tensors[name] = _moved(each, field, size, order, 0)

    def part(self, first: int, end: int) -> Padded:
        """Those examples alone, padded as before."""
        part = copy.copy(self)
        part.count, part.sizes = end - first, {name: size[first:end] for name, size in self.sizes.items()}
        part._orders = {size: order[first:end] for size, order in self._orders.items()}
        part.tensors = {
            name: tensor[first:end] if tensor.ndim > len(self._fields[name].axes) else tensor
            for name, tensor in self.tensors.items()
        }
        return part

    def padding(self, *leading: int, probabilities: bool = False) -> dict[str, Tensor]:
        """Each variable's labels [*leading, examples, its axes], or its probabilities, as nothing but padding."""
        found = {}
        for name, field in self._fields.items():
            if field.role == "var" and isinstance(field.type, Axis):
                shape = self._held(replace(field, axes=(*field.axes, *[field.type] * probabilities))).shape
                found[name] = torch.full((*leading, *shape), 0.0 if probabilities else IGNORED)
        return found

    def named(self, role: str) -> list[str]:
        """The `real` and `int` variables count as data."""
        return [name for name in self.tensors if (self._fields[name].role == "var") == (role == "var")]

    def cells(self, name: str) -> tuple[Integers, Integers]:
        """(where the batch's cells lie in the flattened tensor, where each example's cells begin)."""
        tensor, field = self.tensors[name], self._fields[name]
        shared = tensor.ndim == len(field.axes)
        mask = inside(field, (self.count, *tensor.shape[not shared :]), self.sizes, self._known)
        if mask.all():
            step = 0 if shared else math.prod(mask.shape[1:])
            return np.arange(tensor.numel()), step * np.arange(self.count + 1)
        places, start = np.flatnonzero(mask), offsets(mask.reshape(self.count, -1).sum(axis=1))
        return places % max(tensor.numel(), 1) if shared else places, start

    def batch(self, role: str, on_device: Container[str] = ()) -> Batch:
        """The batch of the data or the variables. The values of those `on_device` are left out."""
        columns = {}
        for name in self.named(role):
            cells, start = self.cells(name)
            values = (
                np.zeros(0) if name in on_device else self.tensors[name].detach().cpu().double().numpy().ravel()[cells]
            )
            columns[name] = Column(_checked(self._fields[name], values, start, self.sizes, self._known), start)
        return Batch(self.count, self.sizes, columns, domains=self._known.domains)

    def examples(self, unchecked: Container[str]) -> Batch:
        """The batch of all the tensors, with each example's own copy of any data that they share."""
        columns, known = {}, self._known
        for name, tensor in self.tensors.items():
            field, (held, shape) = self._fields[name], self._unpadded(name)
            whole = np.broadcast_to(tensor.detach().cpu().double().numpy(), shape)
            values = (whole if held.all() else whole[held]).ravel()
            start = offsets(held.reshape(self.count, -1).sum(axis=1) * math.prod(shape[held.ndim :]))
            values = values if name in unchecked else _checked(field, values, start, self.sizes, known)
            columns[name] = Column(values, start)
        return Batch(self.count, self.sizes, columns, domains=known.domains)

    def padded(self, name: str, gradient: Reals) -> Reals:
        """The gradient of a tensor, from that of its column in `examples`."""
        held, shape = self._unpadded(name)
        if gradient.size < math.prod(shape):
            cells, gradient = gradient, np.zeros(shape)
            gradient[held] = cells.reshape(-1, *shape[held.ndim :])
        gradient = gradient.reshape(shape)
        return gradient if self.tensors[name].ndim == len(shape) else gradient.sum(axis=0)

    def _unpadded(self, name: str) -> tuple[Flags, tuple[int, ...]]:
        """(which entries are no padding, on the axes up to the last that may have some; the shape [examples, ...])."""
        field, tensor = self._fields[name], self.tensors[name]
        shape = (self.count, *tensor.shape[tensor.ndim - len(field.axes) :])
        short = {
            size for size, lengths in self.sizes.items() if lengths.min(initial=self.widest[size]) < self.widest[size]
        }
        depth = max((number for number, axis in enumerate(field.axes, 1) if axis.sizes & short), default=0)
        return inside(replace(field, axes=field.axes[:depth]), shape[: depth + 1], self.sizes, self._known), shape

    def labels(self, states: Mapping[str, Integers]) -> dict[str, Tensor]:
        """Each variable's [..., examples, its axes], from its states [..., cells], which are negative for none."""
        found = {}
        for name, own in states.items():
            field = self._fields[name]
            assert isinstance(field.type, Axis)
            listed = field.type.labels_for(self.widest, self._known.domains)
            numbers = np.array(listed if all(type(label) is int for label in listed) else range(len(listed)), np.int64)
            held = self._held(field)
            labels = np.full((*own.shape[:-1], *held.shape), IGNORED)
            labels[..., held] = np.where(own >= 0, numbers[own], IGNORED)
            found[name] = self._reopened(torch.from_numpy(labels), field, own.ndim - 1)
        return found

    def probabilities(self, name: str, mu: Tensor) -> Tensor:
        """[examples, the variable's axes, its labels], from the beliefs of its cells."""
        field = self._fields[name]
        assert isinstance(field.type, Axis)
        held = self._held(replace(field, axes=(*field.axes, field.type)))
        places = torch.as_tensor(np.flatnonzero(held), device=mu.device)
        padded = mu.new_zeros(held.size).index_copy(0, places, mu)
        return self._reopened(padded.reshape(held.shape), field, 0)

    def _held(self, field: Field) -> Flags:
        shape = (self.count, *(int(axis.extent(self.widest, self._known.domains)) for axis in field.axes))
        return inside(field, shape, self.sizes, self._known)

    def _reopened(self, result: Tensor, field: Field, first: int) -> Tensor:
        """The result, with its positions back where the caller's masks have them."""
        for size, order in self._orders.items():
            result = _moved(result, field, size, np.argsort(order, axis=1), first)
        return result


def _extents(schema: Schema, known: Parameters, tensors: Mapping[str, Tensor]) -> tuple[int, dict[str, int]]:
    """(the number of examples, the sizes that the tensors' shapes give)."""
    sizes, counts, indirect = dict(known.sizes), set[int](), []
    for name, tensor in tensors.items():
        axes = schema.fields[name].axes
        if tensor.ndim - len(axes) not in (0, 1) or (schema.fields[name].role != "data" and tensor.ndim == len(axes)):
            raise DataError(f"`{name}` has {tensor.ndim} axes, and needs {len(axes)} after the one over the examples")
        counts.update(tensor.shape[: tensor.ndim - len(axes)])
        for axis, length in zip(axes[::-1], tensor.shape[::-1], strict=False):
            if isinstance(axis.count, str):
                sizes.setdefault(axis.count, length)
            elif isinstance(axis.count, Arithmetic):
                indirect.append((axis.count, length))
    solved = {size: np.array([sizes.get(size, UNKNOWN)]) for size in schema.sizes}
    for extent, length in indirect * len(solved.keys() - sizes.keys()):  # each round settles a size, or none will
        invert(extent, np.array([length]), solved)
    sizes |= {size: int(value[0]) for size, value in solved.items() if value[0] >= 0}
    for size in schema.sizes.keys() - sizes.keys():
        raise DataError(f"no tensor gives the size `{size}`", hint="fix it in `consts`")
    for name, tensor in tensors.items():
        wanted = [int(axis.extent(sizes, known.domains)) for axis in schema.fields[name].axes]
        if list(tensor.shape[tensor.ndim - len(wanted) :]) != wanted:
            raise DataError(f"`{name}` has the shape {list(tensor.shape)}, which should end in {wanted}")
    if len(counts) > 1:
        raise DataError(f"the tensors hold different numbers of examples: {sorted(counts)}")
    return counts.pop() if counts else 1, sizes


def _by_size(schema: Schema, widest: Mapping[str, int], lengths: Any) -> dict[str, Array]:
    """Each size's lengths [examples] or mask [examples, padded size]."""
    if lengths is not None and not isinstance(lengths, Mapping):
        variables = [field for field in schema.fields.values() if field.role != "data"]
        along = {size for field in variables for axis in field.axes for size in axis.sizes}
        if len(along) != 1:
            raise DataError("`lengths` must say which size it gives", hint='as in `lengths={"n": lengths}`')
        lengths = {along.pop(): lengths}
    for size in (lengths or {}).keys() - widest.keys():
        raise DataError(f"the model has no size `{size}`", hint=nearest(size, widest))
    tensors = {size: torch.as_tensor(value).detach().cpu() for size, value in (lengths or {}).items()}
    return {size: (value.float() if value.is_floating_point() else value).numpy() for size, value in tensors.items()}


def _lengths(size: str, value: Array, count: int, widest: int) -> Integers:
    if value.ndim == 2 or value.dtype == bool:
        if value.shape != (count, widest) or not np.isin(value, (0, 1)).all():
            message = f"the mask for `{size}` must have the shape {[count, widest]}, and hold only 0 and 1"
            raise DataError(message, hint="the examples come first, as with `batch_first=True`")
        return np.asarray(np.count_nonzero(value, axis=1), np.int64)
    if value.shape != (count,) or value.dtype.kind not in "iu" or ((value < 0) | (value > widest)).any():
        raise DataError(f"the lengths for `{size}` must be {count} whole numbers from 0 to {widest}")
    return value.astype(np.int64)


def _moved(tensor: Tensor, field: Field, size: str, order: Integers, first: int) -> Tensor:
    """The tensor with each example's positions along that size taken in its `order`.

    The examples lie along the axis `first`.
    """
    for number, axis in enumerate(field.axes, first + 1):
        if axis.count == size:
            shape = [tensor.shape[at] if at in (first, number) else 1 for at in range(tensor.ndim)]
            index = torch.as_tensor(order, device=tensor.device).reshape(shape)
            tensor = tensor.gather(number, index.expand(tensor.shape))
    return tensor


def inside(field: Field, shape: tuple[int, ...], sizes: Mapping[str, Integers], known: Parameters) -> Flags:
    """[examples, ...]: the entries of a padded array that are no padding."""
    mask = np.ones(shape, bool)
    for number, axis in enumerate(field.axes, 1):
        if np.min(extent := axis.extent(sizes, known.domains), initial=shape[number]) < shape[number]:
            held = np.arange(shape[number]) < extent[:, None]
            mask &= held.reshape([length if at in (0, number) else 1 for at, length in enumerate(shape)])
    return mask


def _checked(field: Field, values: Reals, start: Integers, sizes: Mapping[str, Integers], known: Parameters) -> Array:
    """The values, checked and as a batch holds them.

    Labels that are not numbers are given by their places in the domain.
    """
    if field.role == "observed" and (field.type == "real" or not (values % 1 > 0).any()):
        return values  # NaN is a gap
    if np.isnan(values).any() or (field.type != "real" and (values != np.round(values)).any()):
        raise DataError(f"`{field.name}` must hold {'numbers' if field.type == 'real' else 'integers'}, and no NaN")
    if not isinstance(axis := field.type, Axis):
        return values if field.type == "real" else values.astype(np.int64)
    listed = axis.labels_for({size: int(length.max(initial=0)) for size, length in sizes.items()}, known.domains)
    if isinstance(listed, range) or not all(type(label) is int for label in listed):
        positions = values.astype(np.int64) - getattr(listed, "start", 0)
    else:
        matches = values[:, None] == np.array(listed)
        positions = np.where(matches.any(axis=1), matches.argmax(axis=1), -1)
    extent = axis.extent(sizes, known.domains)
    extent = (
        extent
        if not np.ndim(extent)
        else extent.repeat(np.diff(start))
        if start[-1]
        else extent.min(initial=len(listed))
    )
    missing = (values == IGNORED) & (field.role == "var") & ((positions < 0) | (positions >= extent))
    for value in values[((positions < 0) | (positions >= extent)) & ~missing][:1]:
        raise DataError(f"`{field.name}` holds {value:g}, which is not a label of `{axis.name}`")
    return np.where(missing, MISSING, positions)
