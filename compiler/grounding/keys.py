"""The keys of a weight with `text` axes, and the hash table that finds their rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, Integers32, offsets
from fgc.base.jit import kernel
from fgc.base.simd import prefetch

_MIXER = 0x2545F4914F6CDD1D
_BLOCK = 64  # cells
_FEW_WORDS = 256  # to look them all up costs less than to find those that are used


@dataclass(frozen=True, eq=False)
class Keys:
    """Row r + 1 of the weight belongs to the key `words[codes[r, 0]], words[codes[r, 1]], ...`."""

    words: tuple[str, ...]
    codes: Integers32  # [keys, text axes]

    @staticmethod
    def empty(axes: int) -> Keys:
        return Keys((), np.zeros((0, axes), np.int32))

    def __len__(self) -> int:
        return len(self.codes)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Keys, (self.words, self.codes)

    def texts(self) -> list[tuple[str, ...]]:
        return list(zip(*([self.words[code] for code in column] for column in self.codes.T.tolist()), strict=True))

    def rows(self, words: Sequence[str], columns: Iterable[AnyIntegers]) -> Integers32:
        """The rows of the keys whose parts are `words[column]`; 0 for one that is not here."""
        if len(words) < _FEW_WORDS:
            asked = np.fromiter(map(self._code.get, words, repeat(-1)), np.int32, len(words)).take(np.asarray(columns))
        else:
            asked = _recoded(words, columns, lambda used: map(self._code.get, used, repeat(-1)))
        rows = np.empty(asked.shape[1], np.int32)
        _probe(*self._table, len(self), asked, 0, rows, False)
        return rows

    def grown(self, words: Sequence[str], columns: Iterable[Integers]) -> tuple[Keys, Integers32]:
        """(these keys and then the new ones among those, their rows)."""
        code = dict(self._code)
        asked = _recoded(words, columns, lambda used: (code.setdefault(word, len(code)) for word in used))
        rows, codes, done = np.empty(asked.shape[1], np.int32), self.codes, 0
        while done < len(rows):
            slots, room = _hashed(codes, 4 * len(codes) + 4096)
            done, count = _probe(slots, room, len(codes), asked, done, rows, True)
            codes = room[:count].copy()
        return Keys(tuple(code), codes), rows

    def take(self, rows: Integers) -> Keys:
        """The keys of those rows alone."""
        used, codes = np.unique(self.codes[rows - 1], return_inverse=True)
        return Keys(
            tuple(self.words[word] for word in used.tolist()), codes.astype(np.int32).reshape(-1, self.codes.shape[1])
        )

    @cached_property
    def _code(self) -> dict[str, int]:
        return dict(zip(self.words, range(len(self.words)), strict=True))

    @cached_property
    def _table(self) -> tuple[Integers32, Integers32]:
        return _hashed(self.codes, len(self))


class KeyColumns:
    """The rows of several weights' keys at every cell of some arrays of texts, by one lookup of each word and one call.

    A wanted column is (a weight's keys, and for each part of a key: the number of an array, its offset).
    """

    def __init__(self, wanted: Sequence[tuple[Keys, Sequence[tuple[int, int]]]], spare: int) -> None:
        self._code, self._spare = dict[str, int](), spare
        tables = []
        for keys, _ in wanted:
            code = np.array([self._code.setdefault(word, len(self._code)) for word in keys.words], np.int32)
            tables.append(_hashed(code[keys.codes], len(keys)))
        self._slots = np.concatenate([slots for slots, _ in tables])
        self._codes = np.concatenate([codes.ravel() for _, codes in tables])
        self._starts = np.array([offsets(np.array([each[k].size for each in tables])) for k in (0, 1)])
        self._parts = np.array([part for _, parts in wanted for part in parts], np.int64)
        self._first = offsets(np.array([len(parts) for _, parts in wanted]))

    def rows(self, words: Sequence[str], arrays: Sequence[Integers]) -> Integers:
        """[columns, cells + spare], for equally long arrays of the texts `words[array]`. Unknown is 0."""
        known = np.fromiter(map(self._code.get, words, repeat(-1)), np.int32, len(words))
        found = np.zeros((len(self._first) - 1, len(arrays[0]) + self._spare), np.int64)
        _probe_all(self._slots, self._codes, self._starts, self._parts, self._first, known, np.array(arrays), found)
        return found


def _recoded(
    words: Sequence[str], columns: Iterable[AnyIntegers], codes: Callable[[Iterable[str]], Iterable[int]]
) -> Integers32:
    """[columns, rows]. `codes` is asked once for each word that the columns use, and for no other."""
    columns, used, own = list(columns), np.zeros(len(words), bool), np.empty(len(words), np.int32)
    for column in columns:
        used[column] = True
    own[used] = np.fromiter(codes(map(words.__getitem__, np.flatnonzero(used).tolist())), np.int32)
    return np.stack([own[column] for column in columns])


def _hashed(codes: Integers32, capacity: int) -> tuple[Integers32, Integers32]:
    """(slots, the codes with room for `capacity`). At most half of the slots are ever taken."""
    slots, room = np.zeros(2 << capacity.bit_length(), np.int32), np.empty((capacity, codes.shape[1]), np.int32)
    _probe(slots, room, 0, np.array(codes.T, order="C"), 0, np.empty(len(codes), np.int32), True)
    return slots, room


@kernel
def _probe(
    slots: Integers32, codes: Integers32, count: int, asked: Integers32, first: int, rows: Integers32, add: bool
) -> tuple[int, int]:
    """Linear probing; a slot holds a row. Returns (the first key not done, for want of room; the number of keys)."""
    axes, mask = len(asked), len(slots) - 1
    for k in range(first, len(rows)):
        mixed = 0
        for axis in range(axes):
            mixed = (mixed + asked[axis, k]) * _MIXER
        slot = (mixed >> 32) & mask
        while slots[slot]:
            same = True
            for axis in range(axes):
                same &= codes[slots[slot] - 1, axis] == asked[axis, k]
            if same:
                break
            slot = (slot + 1) & mask
        if add and not slots[slot]:
            if count == len(codes):
                return k, count
            for axis in range(axes):
                codes[count, axis] = asked[axis, k]
            count += 1
            slots[slot] = count
        rows[k] = slots[slot]
    return len(rows), count


@kernel
def _probe_all(
    slots: Integers32,
    codes: Integers32,
    starts: Integers,
    parts: Integers,
    first: Integers,
    known: Integers32,
    texts: Integers,
    rows: Integers,
) -> None:
    """Looks keys up, as `_probe` does, in tables that lie end to end.

    Few keys are in the cache, so a block's are all asked for first.
    """
    for column in range(len(rows)):
        low, axes = first[column], first[column + 1] - first[column]
        base, mask, cells = starts[0, column], starts[0, column + 1] - starts[0, column] - 1, texts.shape[1]
        for axis in range(axes):
            cells = min(cells, texts.shape[1] - parts[low + axis, 1])
        for begin in range(0, cells, _BLOCK):
            end = min(begin + _BLOCK, cells)
            for k in range(begin, end):
                mixed = 0
                for axis in range(axes):
                    mixed = (mixed + known[texts[parts[low + axis, 0], k + parts[low + axis, 1]]]) * _MIXER
                rows[column, k] = (mixed >> 32) & mask
                prefetch(slots, base + rows[column, k])
            for k in range(begin, end):
                prefetch(codes, starts[1, column] + (slots[base + rows[column, k]] - 1) * axes)
            for k in range(begin, end):
                slot = rows[column, k]
                while slots[base + slot]:
                    row, same = slots[base + slot], True
                    for axis in range(axes):
                        asked = known[texts[parts[low + axis, 0], k + parts[low + axis, 1]]]
                        same &= codes[starts[1, column] + (row - 1) * axes + axis] == asked
                    if same:
                        break
                    slot = (slot + 1) & mask
                rows[column, k] = slots[base + slot]
