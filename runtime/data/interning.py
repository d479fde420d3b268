"""Numbers the distinct items of a large array in one pass, by their bytes."""

from __future__ import annotations

import math

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Integers, Integers32, Unsigned32
from fgc.base.jit import inline, kernel

_MIXER = 0x1E3779B97F4A7C15


@inline
def _same(words: Unsigned32, a: int, b: int, width: int) -> bool:
    for k in range(1, width):
        if words[np.uint64(a + k)] != words[np.uint64(b + k)]:
            return False
    return bool(words[np.uint64(a)] == words[np.uint64(b)])


@inline
def _scan(words: Unsigned32, width: int, table: Integers32, firsts: Integers, codes: Integers32) -> int:
    """Returns the number of distinct runs of `width` words, or -1 if `firsts` cannot hold them.

    `table` is an open-addressed set of codes, and `firsts` tells where the first run of each begins.
    """
    count, mask = 0, len(table) - 1
    for item in range(len(codes)):
        begin = item * width
        mixed = words[np.uint64(begin)] * _MIXER
        for k in range(1, width):
            mixed = (mixed ^ (mixed >> 29) ^ words[np.uint64(begin + k)]) * _MIXER
        at = mixed >> 32 & mask
        code = table[np.uint64(at)]
        while code >= 0 and not _same(words, firsts[np.uint64(code)], begin, width):
            at = (at + 1) & mask
            code = table[np.uint64(at)]
        if code < 0:
            if count == len(firsts):
                return -1
            table[at], firsts[count], code = count, begin, count
            count += 1
        codes[item] = code
    return count


@kernel
def _intern(words: Unsigned32, width: int, table: Integers32, firsts: Integers, codes: Integers32) -> int:
    """`_scan`, with a copy for single words from which LLVM drops the inner loops."""
    return _scan(words, 1, table, firsts, codes) if width == 1 else _scan(words, width, table, firsts, codes)


@kernel
def look_up(by_code: Integers, codes: AnyIntegers, found: Integers) -> None:
    """`found = by_code[codes]`, which numpy would do by widening the codes and checking each."""
    for item in range(len(codes)):
        found[item] = by_code[np.uint64(codes[item])]


def interned(values: Array, most: float = math.inf) -> tuple[Array, Integers32] | None:
    """(the distinct items of a flat array, in the order of first use; each item's number). None if far over `most`.

    Objects count as the same only if they are one object.
    """
    whole = np.frombuffer(values.tobytes(), np.uintp) if values.dtype == object else values
    whole = whole if whole.itemsize % 4 == 0 else whole.view(f"u{whole.itemsize}").astype(np.uint32)
    words, codes, room = np.ascontiguousarray(whole).view(np.uint32), np.empty(len(values), np.int32), 2**10
    while True:
        firsts, width = np.empty(room, np.int64), whole.itemsize // 4
        if (count := _intern(words, width, np.full(2 * room, -1, np.int32), firsts, codes)) >= 0:
            return values[firsts[:count] // width], codes
        if room > most:
            return None
        room = min(32 * room, 1 << len(values).bit_length())
