"""fgc's front end against Python for values, and against numba's own for types."""

from typing import NamedTuple

import numba
import numpy as np
import pytest

from fgc.base.jit import inline, kernel

pytestmark = pytest.mark.kernels


class Ragged(NamedTuple):
    start: np.ndarray
    items: np.ndarray


RAGGED = Ragged(np.array([0, 2, 2, 7], np.int32), np.array([3.0, -1.0, 4.0, 1.5, -5.0, 9.0, 2.0]))
TABLE = np.arange(12.0).reshape(3, 4)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """The cache knows of edits to fgc, but not to this file."""
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path))


def widened(ragged):
    total, at = 0, ragged.start[0]
    for _ in range(2):
        while at < ragged.start[-1]:
            total += ragged.items[at] / 2
            at += 1
    return total, at


def carried_from_an_earlier_pass(ragged):
    total = 0.0
    for k, item in enumerate(ragged.items):
        if k == 0:
            last = ragged.start[1]
        elif k == 5:
            break
        total += last * item
        last += 0.5
    return total, last, k


def retyped(ragged):
    x = ragged.start[3]
    half = x // 2
    x = ragged.items[x - 1]
    if half:  # noqa: SIM108
        y = ragged.items
    else:
        y = 1
    y = x * half
    return half, y


def jumps(ragged):
    found = 0
    for row in range(len(ragged.start) - 2, -1, -1):
        for item in ragged.items[ragged.start[row] : ragged.start[row + 1]]:
            if item < 0:
                continue
            if item > 8:
                break
            found += 1
        else:
            found += 100
    while True:
        found += 1000
        if found > 2500:
            return found


def expressions(table):
    a, (b, c) = table[-1, -2], (table[1][2], table.shape[1])
    a, b = b, a
    steps, total = range(c - 1, 0, -2), 0.0
    for k in steps:
        for sign, entry in ((1, a), (-1, b)):
            total += sign * entry * table[:, k][1]
    both = max(c, 2.5, np.nan), min(np.int32(c), 9), (c and c - 4) or c + 3
    return total, 0 < a < b < 8, 0 < a < b <= 10, 2**-2, b**2, (a, b, c)[1:], both, ~c << 1 ^ 3, 7 // -c


def stores(table):
    table[0, -1] += 0.5
    table[1] = -1.0
    table[2, 1:3] = table[0, 1] > 0
    table[:, 0][::2] = 7


@pytest.mark.parametrize(
    ("function", "argument"),
    [*((f, RAGGED) for f in (widened, carried_from_an_earlier_pass, jumps)), (expressions, TABLE)],
)
def test_values_are_pythons_and_types_are_numbas(function, argument):
    ours, theirs = kernel(function), numba.njit(function)
    assert ours(argument) == theirs(argument) == function(argument)
    assert ours.nopython_signatures == theirs.nopython_signatures


def test_a_name_may_serve_for_another_type():
    assert kernel(retyped)(RAGGED) == (3, 6.0)


def test_entries_and_slices_are_stored():
    ours, theirs = TABLE.copy(), TABLE.copy()
    assert kernel(stores)(ours) is stores(theirs)
    np.testing.assert_array_equal(ours, theirs)
    ours.flags.writeable = False
    with pytest.raises(numba.TypingError):
        kernel(stores)(ours)


@inline
def _first(items, scales):
    return items[0] if scales is None else items[0] * scales[0]


@kernel
def _every(items, step):
    return len(items[::step]), items[1]


def calls(ragged, scales, step):
    return _first(ragged.start[1:], scales), _first(ragged.items, None), max(*_every(ragged.items, step))


def test_callees_are_lowered_for_their_types_and_their_errors_reach_python():
    ours = kernel(calls)
    assert ours(RAGGED, None, 2) == (2, 3.0, 4.0)
    assert ours(RAGGED, RAGGED.items, 7) == (6.0, 3.0, 1.0)
    with pytest.raises(ValueError, match="step"):
        ours(RAGGED, None, 0)
    with pytest.raises((OverflowError, ValueError, numba.TypingError)):
        ours(RAGGED, None, 2**70)
