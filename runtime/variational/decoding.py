"""Belief propagation on a binary linear code, by the tanh rule, and the decoder that it makes.

A message is one log odds. With L[u] that of a check's bit u, apart from the check's own message to it,

    tanh(m[v] / 2) = (-1) ** odd * product over the other bits u of tanh(L[u] / 2)

tanh rounds to 1 past an L of 38, so magnitudes are kept as odds of error, q = exp(-|L|). Two of them combine to
(p + q) / (1 + p q), which subtracts nothing. Checks are updated in place, one after another: the layered schedule.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals, runs
from fgc.base.jit import inline, kernel
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Result
from fgc.runtime.core.refusals import impossible
from fgc.runtime.core.report import Report
from fgc.runtime.core.scoring import scores
from fgc.runtime.global_factors.parity import Code, least_width
from fgc.runtime.variational.belief_propagation import DAMPING
from fgc.runtime.variational.schedule import Progress, iterate, within_budget

_EDGE_SECONDS, _WORD_SECONDS, _ENTRY_SECONDS = 2e-8, 2e-10, 1e-9  # of a message, of a row operation, of elimination
_REACH = 600.0  # how far below 0 exp keeps its precision, with room to spare


def seconds_per_iteration(code: Code) -> float:
    return 1e-5 + _EDGE_SECONDS * len(code.var)


def has_loops(code: Code) -> bool:
    """Whether the Tanner graph has too many edges for a forest, and some check is over more than a pair."""
    nodes = len(code.odd) + np.count_nonzero(np.bincount(code.var))
    return bool(len(code.var) >= nodes and np.diff(code.start).max() > 2)


def is_too_wide(code: Code, seconds: float) -> bool:
    """Whether elimination would evidently take longer, which is much quicker to tell than what it would take.

    Where a bit is forced, the constraints may force many more, and the graph's width says nothing.
    """
    forced = np.diff(code.start).min() == 1 or not np.isfinite(code.llr[code.var]).all()
    return not forced and _ENTRY_SECONDS * len(code.var) * 2.0 ** least_width(code) > seconds


class CheckMessages:
    """The messages from each check to its bits. `total` is each bit's log odds of 0."""

    def __init__(self, code: Code, example: Integers32, examples: int) -> None:
        self.code, self.total, self._message = code, code.llr.copy(), np.zeros(len(code.var))
        self._example, self._scratch = example[code.var[code.start[:-1]]], np.empty((3, np.diff(code.start).max()))
        self._most = np.abs(code.llr[np.isfinite(code.llr)]).sum() + len(code.llr)  # no message on a tree is larger
        self.broken = np.ones(examples, np.int64)  # the examples whose checks are updated

    def step(self, damping: float) -> float:
        """Returns the largest change of a message, relative to its size."""
        arrays = (self.total, self._message, self._example, self.broken, self._scratch)
        if math.isnan(change := _send(self.code, *arrays, damping, self._most)):
            raise impossible()
        return change

    def count_broken(self) -> int:
        """The number of the checks that the bits' likelier states break.

        An example that breaks none is no longer updated.
        """
        return _count_broken(self.code, self.total, self._example, self.broken)

    def states(self) -> Integers32:
        return (self.total < 0).astype(np.int32)


def marginals(problem: Problem, code: Code, budget: Budget) -> tuple[Reals, Report] | None:
    """The marginals at a fixed point, which lies beyond the first codeword.

    None if it is not known that any word is allowed.
    """
    graph = problem.graph
    messages = CheckMessages(code, graph.example, graph.examples)

    def run(iterations: int, tol: float) -> Progress:
        return iterate(lambda: messages.step(DAMPING), iterations, tol, budget.team)

    report = within_budget("bp", run, seconds_per_iteration(code), budget)
    zero_is_allowed = not code.odd.any() and code.llr.min() > -np.inf
    if not zero_is_allowed and messages.count_broken() and _reprocessed(problem, messages, budget) is None:
        return None
    both = np.exp(-np.logaddexp(0, np.outer(messages.total, [-1, 1])))
    return both[np.arange(2) < graph.card[:, None]], report


def decoded(problem: Problem, code: Code, budget: Budget, *, reprocess: bool = True) -> Result:
    """The codeword at which belief propagation stops, which is `settled`; or else one that ordered statistics give.

    It has no states if those are not to `reprocess` it, or do not fit. Its bound is the best score without the checks.
    """
    graph = problem.graph
    messages = CheckMessages(code, graph.example, graph.examples)

    def step() -> float:
        return float(messages.step(0.0) > 0) * messages.count_broken()

    report = Report("bp", False, iterations=0)
    if messages.count_broken():
        with budget.share(0.5):
            seconds = seconds_per_iteration(code)
            report = within_budget("bp", lambda most, _: iterate(step, most, 0.5, budget.team), seconds, budget)
    if broken := int(messages.broken.sum()):
        report = report.doubting(f"its beliefs still broke {broken:,} checks in iteration {report.iterations}")
    if (broken and not reprocess) or (states := _reprocessed(problem, messages, budget)) is None:
        return Result(report)
    found = Result(report, scores(problem, states), states=states, finds=states[None], settled=not broken)
    return replace(found, upper=found.value + float(np.abs(code.llr[states != (code.llr < 0)]).sum()))


def _reprocessed(problem: Problem, messages: CheckMessages, budget: Budget) -> Integers32 | None:
    """The codeword that keeps the surest bits and solves for the rest: Fossorier and Lin's ordered statistics, order 0.

    None if the elimination does not fit the budget.
    """
    code, example, states = messages.code, problem.graph.example, messages.states()
    for own in np.flatnonzero(messages.broken):
        checks = np.flatnonzero(example[code.var[code.start[:-1]]] == own)
        bits = np.flatnonzero((example == own) & np.isfinite(code.llr))
        bits, words = bits[np.argsort(np.abs(messages.total[bits]), kind="stable")], len(bits) // 64 + 1
        seconds = len(checks) * (_WORD_SECONDS * len(checks) * words + _ENTRY_SECONDS * len(bits))
        if seconds > budget.left or 8 * len(checks) * words > budget.options.memory:
            return None
        budget.spend(seconds)
        degree = np.diff(code.start)[checks]
        row, var = np.repeat(np.arange(len(checks)), degree), code.var[runs(code.start[checks], degree)]
        syndrome = (np.bincount(row, states[var]).astype(np.int64) + code.odd[checks]) & 1
        column, matrix = np.full(len(states), -1), np.zeros((len(checks), words), np.int64)
        column[bits] = np.arange(len(bits))
        row, place = row[column[var] >= 0], column[var][column[var] >= 0]
        np.bitwise_or.at(matrix, (row, place >> 6), 1 << (place & 63))
        pivot = np.full(len(checks), -1)
        for word in range(words):  # in parts, which lets Ctrl-C in
            _eliminate(matrix, syndrome, pivot, word)
        if syndrome[pivot < 0].any():
            raise impossible()
        states[bits[pivot[syndrome == 1]]] ^= 1
    return states


@kernel
def _eliminate(matrix: Integers, right: Integers, pivot: Integers, word: int) -> None:
    """Gauss-Jordan elimination over GF(2), of the 64 columns in one word. `pivot` is each row's column, or -1."""
    rows, words = matrix.shape
    for bit in range(64):
        chosen = 0
        while chosen < rows and not (pivot[chosen] < 0 and matrix[chosen, word] >> bit & 1):
            chosen += 1
        if chosen < rows:
            pivot[chosen] = 64 * word + bit
            for row in range(rows):
                if row != chosen and matrix[row, word] >> bit & 1:
                    right[row] ^= right[chosen]
                    for w in range(np.uint64(word), np.uint64(words)):
                        matrix[row, w] ^= matrix[chosen, w]


@inline
def _magnitudes(cavity: Reals, degree: int, odds: Reals, fresh: Reals) -> None:
    """Sets fresh[k] to the magnitude of the message to bit k."""
    least, second, weakest = math.inf, math.inf, 0
    for k in range(degree):
        size = abs(cavity[k])
        weakest = k if size < least else weakest
        least, second = min(least, size), min(second, max(least, size))
    if second < _REACH:
        before = after = 0.0
        for k in range(degree):
            odds[k], fresh[k] = math.exp(-abs(cavity[k])), before
            before = (before + odds[k]) / (1 + before * odds[k])
        for k in range(degree - 1, -1, -1):
            fresh[k] = math.log((1 + fresh[k] * after) / (fresh[k] + after))
            after = (after + odds[k]) / (1 + after * odds[k])
        return
    total = 0.0  # the odds would underflow, but are so small that they just add up: here, in units of the second's
    for k in range(degree):
        odds[k] = math.exp(second - abs(cavity[k])) if k != weakest and second < math.inf else 0.0
        total += odds[k]
    unit = math.exp(least - second) if second < math.inf else 0.0
    for k in range(degree):
        fresh[k] = second - math.log(total) if k == weakest else least - math.log1p(unit * (total - odds[k]))


@kernel
def _send(
    code: Code,
    total: Reals,
    message: Reals,
    example: Integers32,
    live: Integers,
    scratch: Reals,
    damping: float,
    most: float,
) -> float:
    """Returns the largest relative change, or NaN if a bit is forced both ways. A forced bit's cavity is infinite."""
    cavity, odds, fresh, change = scratch[0], scratch[1], scratch[2], 0.0
    for c in range(len(code.odd)):
        if not live[example[c]]:
            continue
        low, degree, odd = code.start[c], code.start[c + 1] - code.start[c], code.odd[c]
        for k in range(degree):
            belief = total[code.var[low + k]]
            cavity[k] = belief - message[low + k] if math.isfinite(belief) else belief
            odd ^= cavity[k] < 0
        _magnitudes(cavity, degree, odds, fresh)
        for k in range(degree):
            old, sign = message[low + k], 1 - 2 * (odd ^ (cavity[k] < 0))
            if fresh[k] < math.inf:
                new = sign * min(fresh[k], most)
                change = max(change, abs(new - old) / (1 + abs(new)))
                new += damping * (old - new)
            else:
                new = sign * math.inf
                change = max(change, 1.0 * (new != old))
                if cavity[k] == -new:
                    return math.nan
            message[low + k], total[code.var[low + k]] = new, cavity[k] + new
    return change


@kernel
def _count_broken(code: Code, total: Reals, example: Integers32, broken: Integers) -> int:
    broken[:], count = 0, 0
    for c in range(len(code.odd)):
        odd = code.odd[c]
        for e in range(code.start[c], code.start[c + 1]):
            odd ^= total[code.var[e]] < 0
        broken[example[c]] += odd
        count += odd
    return count
