"""Reductions as finite automata, which read their terms in order and keep a counter.

Forward, an automaton finds the `values` that its reduction may take. Backward, it is told which of those the rest of
the circuit can tell apart, and merges the counter's states that no continuation separates (Myhill and Nerode). So
`count(...) % 2` keeps two states and `count(...) <= 3` five.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fgc.base.arrays import Array, Integers, Reals
from fgc.base.errors import LimitError
from fgc.base.jit import kernel
from fgc.compiler.circuit import Gate
from fgc.runtime.core.gates import add_exactly

MOST_VALUES = 2**22  # of one node
_MOST_MOVES = 2**21  # (state, value of a term) pairs that a layered automaton lists before it merges any
_FRACTION = 2**10  # sums of multiples of its inverse are exact, and counted as integers

Letters = Callable[[int], Reals]  # the sorted distinct values of the terms of one kind


def too_large(what: str) -> LimitError:
    advice = "only samplers and local search take it: use method = gibbs, or anneal or icm for map"
    return LimitError(f"a global factor {what}", hint=advice)


def row_classes(rows: Array) -> tuple[Integers, Integers]:
    """(one row of each class, each row's class), where equal rows of a matrix are one class."""
    rows = np.ascontiguousarray(rows)
    keys = rows.view(np.dtype((np.void, rows.itemsize * rows.shape[1])))[:, 0]
    _, first, classes = np.unique(keys, return_index=True, return_inverse=True)
    return first, classes


@dataclass(frozen=True)
class CounterChain:
    """state[k + 1] = moves[move[k]][state[k], the number of the value of term terms[k]], from state[0] = 0.

    Steps that share a move are of one kind; each reads only the rows below its own `card`.
    """

    terms: Integers  # [steps]; terms that never change the state are left out
    card: Integers  # [steps + 1]
    move: Integers  # [steps]
    moves: list[Integers]
    outcome: Integers  # [card[-1]]: for each last state, the number of one of the values that it stands for


class Automaton(ABC):
    values: Reals

    @abstractmethod
    def minimised(self, classes: Integers) -> CounterChain:
        """The chain that tells the class of the reduction's value, given the class of each of `values`."""


def automaton(gate: int, kind: Integers, letters: Letters) -> Automaton:
    """The automaton of a reduction whose term k has the values `letters(kind[k])`, with kinds numbered from 0."""
    kinds = range(kind.max() + 1)
    if gate in (Gate.MIN, Gate.MAX):
        return _Extreme(-1 if gate == Gate.MIN else 1, kind, [letters(k) for k in kinds])
    if gate == Gate.CLASHES:
        return _used_set(kind, [letters(k) for k in kinds])
    if all(np.all(abs(letters(k)) < 2**31) and not np.any(letters(k) * _FRACTION % 1) for k in kinds):
        counter = _Counter(kind, [letters(k) for k in kinds])
        # A lattice with more points than there are sums is mostly holes.
        if counter.top < MOST_VALUES and math.log(counter.top + 1) <= counter.log_sums + 1e-9:
            counter.values = (counter.least + counter.unit * np.arange(counter.top + 1)) / _FRACTION
            return counter
    return _real_sum(kind, letters)


def _stationary(
    kind: Integers, letters: list[Integers], combine: np.ufunc, wrap: Integers, outcome: Integers
) -> CounterChain:
    """The chain of state = wrap[combine(state, letter)], in which the letter 0 changes nothing."""
    states = len(outcome)
    if states * sum(map(len, letters)) > 8 * MOST_VALUES:
        raise too_large(f"needs a counter of {states:,} states")
    moves = [wrap[np.minimum(combine(np.arange(states)[:, None], row), len(wrap) - 1)] for row in letters]
    reach = np.array([row.max() for row in letters])[kind]
    terms = np.flatnonzero(reach)
    card = combine.accumulate(np.append(0, reach[terms])) + 1
    # Long counters grow in a few stages, so that their steps are the same views and an engine keeps one table for each.
    stage = 2 ** np.where(card > 64, np.frexp(card)[1] - 4, 0).astype(np.int64)
    return CounterChain(terms, np.minimum(-(-card // stage) * stage, states), kind[terms], moves, outcome)


@kernel
def _borders(word: Integers, border: Integers) -> None:
    """border[k] = the length of the longest proper prefix of word[:k + 1] that also ends it (Morris and Pratt)."""
    length = 0
    for k in range(1, len(word)):
        while length and word[k] != word[length]:
            length = border[length - 1]
        length += word[k] == word[length]
        border[k] = length


def _lasso(classes: Integers) -> tuple[int, int]:
    """(tail + period, tail), the first as small as can be, such that classes[x] == classes[x + period] from tail on."""
    border = np.zeros(len(classes), np.int64)
    _borders(classes[::-1].astype(np.int64), border)
    end = int(border.argmax())
    return len(classes) - int(border[end]), len(classes) - 1 - end


class _Counter(Automaton):
    """A sum on a lattice: it counts units up from the least total, or down from the greatest, and then cycles."""

    def __init__(self, kind: Integers, letters: list[Reals]) -> None:
        whole = [(row * _FRACTION).astype(np.int64) for row in letters]
        repeats = np.bincount(kind).tolist()
        self.kind = kind
        self.unit = int(np.gcd.reduce(np.concatenate([row - row[0] for row in whole]))) or 1
        self.letters = [(row - row[0]) // self.unit for row in whole]
        self.least = float(sum(int(row[0]) * times for row, times in zip(whole, repeats, strict=True)))
        self.top = sum(int(row[-1]) * times for row, times in zip(self.letters, repeats, strict=True))
        self.log_sums = float(np.log([len(row) for row in letters]) @ repeats)

    def minimised(self, classes: Integers) -> CounterChain:
        up, down = _lasso(classes), _lasso(classes[::-1])
        states, tail = min(up, down)
        count = np.arange(self.top + 1)
        wrap = np.where(count < states, count, tail + (count - tail) % (states - tail))
        if up <= down:
            return _stationary(self.kind, self.letters, np.add, wrap, count[:states])
        return _stationary(self.kind, [row[-1] - row for row in self.letters], np.add, wrap, count[::-1][:states])


class _Extreme(Automaton):
    """A maximum (sign 1) or minimum (sign -1). Neighbouring values of one class are one state; NaN beats them all."""

    def __init__(self, sign: int, kind: Integers, letters: list[Reals]) -> None:
        ordered = np.unique(sign * np.concatenate(letters))
        ranks = [np.searchsorted(ordered, sign * row) for row in letters]
        floor = max(row.min() for row in ranks)
        self.kind, self.ranks = kind, [np.maximum(row - floor, 0) for row in ranks]
        self.values = sign * ordered[floor:] + 0.0

    def minimised(self, classes: Integers) -> CounterChain:
        opens = np.append(True, classes[1:] != classes[:-1])
        run = np.cumsum(opens) - 1
        letters = [run[row] for row in self.ranks]
        return _stationary(self.kind, letters, np.maximum, np.arange(run[-1] + 1), np.flatnonzero(opens))


class _Layered(Automaton):
    """Any reduction, with the states after each term listed: an ordered decision diagram."""

    def __init__(
        self, kind: Integers, states: Array, step: Callable[[Array, int], Array], result: Callable[[Array], Array]
    ) -> None:
        self.moves: list[Integers] = []
        listed = 0
        for k in kind:
            reached = step(states[:, None], k)
            states, move = np.unique(reached, return_inverse=True)
            self.moves.append(move.reshape(reached.shape))
            listed += reached.size
            if listed > _MOST_MOVES or len(states) * reached.shape[1] > _MOST_MOVES // 4:
                raise too_large(f"has a counter with too many values ({len(states):,} after {len(self.moves)} terms)")
        self.values, self.last = np.unique(result(states), return_inverse=True)

    def minimised(self, classes: Integers) -> CounterChain:
        _, first, merged = np.unique(classes[self.last], return_index=True, return_inverse=True)
        outcome = self.last[first]
        moves: list[Integers] = []
        for move in reversed(self.moves):
            rows = merged[move]
            first, merged = row_classes(rows)
            moves.insert(0, rows[first])
        steps = np.arange(len(moves))
        return CounterChain(steps, np.array([*map(len, moves), len(outcome)]), steps, moves, outcome)


def _real_sum(kind: Integers, letters: Letters) -> Automaton:
    """A state is the pair (high, low), as a complex number."""

    def step(states: Array, k: int) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            high, low = add_exactly(states.real, states.imag, letters(k))
            finite = np.isfinite(high)
            return np.where(finite, high, states.real + letters(k)) + 1j * np.where(finite, low, 0)

    return _Layered(kind, np.zeros(1, complex), step, np.real)


def _used_set(kind: Integers, letters: list[Reals]) -> Automaton:
    """A state has a bit for each value used so far, and above those the number of NaNs, which equal nothing."""
    known = np.unique(np.concatenate(letters))
    width = len(known)
    dtype = np.int64 if width + len(kind).bit_length() < 63 else object

    def step(states: Integers, k: int) -> Integers:
        bits = 1 << np.searchsorted(known, letters[k]).astype(dtype)
        return np.where(np.isnan(letters[k]), states + (1 << width), states | bits)

    def clashes(states: Integers) -> Reals:
        return np.array([len(kind) - (s % (1 << width)).bit_count() - (s >> width) for s in states.tolist()], float)

    return _Layered(kind, np.zeros(1, dtype), step, clashes)
