"""Semirings, and a table's scores as their numbers, scaled by the peak of each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from fgc.base.scalars import FAINT
from fgc.compiler import ir
from fgc.compiler.emit.loops import LoopPrinter, local
from fgc.compiler.emit.stages import COUNT, END, Stage
from fgc.compiler.ir import Node

_FEW = 4  # labels, up to which a step is scalar

Term = Callable[[Node], str]  # the text of a reduction's term, given its counter


@dataclass(frozen=True)
class Semiring:
    name: Literal["sum", "log", "max"]
    zero: str
    one: str
    times: str
    over: str

    def reduce(self, printer: LoopPrinter, target: str, count: Node, term: Term) -> None:
        """Prints `target = ` the semiring's sum."""
        if self.name == "log":
            MAX.reduce(printer, "peak", count, term)
            printer.line("peak = higher(peak, -1e308)")
            SUM.reduce(printer, target, count, lambda i: f"decay({term(i)} - peak)")
            printer.line(f"{target} = peak + math.log({target})")
            return
        printer.line(f"{target} = {self.zero}")
        with printer.loop("i", count) as i:
            printer.line(f"{target} = {self.fold}({target}, {term(i)})")

    @property
    def fold(self) -> str:
        """The name of the fold: that of sums, or of maxima, which also measure the scale of logarithms."""
        return "plus" if self.name == "sum" else "higher"

    def share(self, part: str, whole: str) -> str:
        """A part of a sum as a probability; 0 if the sum is empty."""
        quotient = f"{part} * (1.0 / {whole})" if self.name == "sum" else f"decay({part} - {whole})"
        return f"({quotient} if {whole} > {self.zero} else 0.0)"

    def choose(self, printer: LoopPrinter, count: Node, term: Term) -> None:
        """Prints `chosen = ` the first of the greatest terms; or in a sum, a draw by their shares."""
        printer.line("chosen = 0")
        if self.name == "max":
            printer.line("best = -np.inf")
            with printer.loop("i", count) as i, printer.block(f"if {term(i)} > best"):
                printer.line(f"chosen, best = {printer.text(i)}, {term(i)}")
            return
        self.reduce(printer, "whole", count, term)
        printer.line("rest = uniform(streams, example)")
        with printer.loop("i", count) as i:
            printer.line(f"part = {self.share(term(i), 'whole')}")
            with printer.block("if part > 0 and rest > 0"):
                printer.line(f"chosen, rest = {printer.text(i)}, rest - part")
            if not is_few(count, 8):
                with printer.block("if rest <= 0"):
                    printer.line("break")


SUM = Semiring("sum", "0.0", "1.0", "*", "/")
LOG = Semiring("log", "-np.inf", "0.0", "+", "-")
MAX = Semiring("max", "-np.inf", "0.0", "+", "-")


def cell(printer: LoopPrinter, stage: Stage, entry: Node, row: Node, array: str | None = None) -> str:
    return f"{array or stage.arrays.values}[{printer.text(stage.at(entry, row))}]"


Scaled = Literal["scores", "lowered", "odds", "factors"]
_OF_A_SCORE = {  # for one, and for a vector
    "odds": ("decay(score)", "simd.decay(scores)"),
    "factors": (
        f"higher(decay(score), {FAINT}) if score > -np.inf else 0.0",
        f"simd.select(scores > -np.inf, simd.maximum(simd.decay(scores), {FAINT}), 0.0)",
    ),
}


def rescale_rows(
    printer: LoopPrinter, stage: Stage, scaled: Scaled, columns: Sequence[Node] = (), *, refuse: bool = True
) -> None:
    """Prints `peaks[row] = ` each row's highest score. NaN and +inf clear `sound`, which it may `refuse`.

    The entries stay "scores", are "lowered" by the peak, or become the exponentials of that: "factors", which are
    rounded up to FAINT, or "odds", whose `sums` are kept and whose log sums are added to the peaks.
    Memory is idle meanwhile, so the next block of the `columns` is fetched.
    """
    if stage.layout == "rows":
        _rows_in_lanes(printer, stage, scaled, columns)
    else:
        _states_in_lanes(printer, stage, scaled)
    if refuse:
        with printer.block("if not sound"):
            printer.line("return UNDEFINED")


def _rows_in_lanes(printer: LoopPrinter, stage: Stage, scaled: Scaled, columns: Sequence[Node]) -> None:
    """Whole vectors, of which the last may run past the rows. A fault leaves NaN in a row's `summed`."""
    assert stage.rows
    with printer.block(f"for r in range(0, count, {stage.rows.lanes})"):
        with printer.loop("k", ir.const(stage.rows.lanes // 8) if columns else ir.ONE) as line:
            for array, address in (column.args for column in columns):
                later = ir.substitute(address, {stage.rows.index: END + local("r") + line * 8})
                name = printer.argument(array.detail) if array.op == "argument" else printer.text(array)
                printer.line(f"simd.prefetch({name}, {printer.text(later)})")
        printer.line("highest, summed = splat(-1e308), splat(0.0)")
        with printer.loop("k", stage.size) as entry:
            place = f"{stage.arrays.values}, {printer.text(stage.at(entry, local('r')))}"
            printer.line(f"highest = simd.maximum(load({place}), highest)")
        with printer.loop("k", stage.size):
            printer.line(f"scores = load({place}) - highest")
            printer.line(f"scores = {_OF_A_SCORE['odds'][1]}") if scaled == "odds" else None
            printer.line("summed += scores")
            if scaled != "scores":
                printer.line(f"simd.store({place}, {_OF_A_SCORE[scaled][1] if scaled == 'factors' else 'scores'})")
        printer.line("sound &= simd.are_numbers(summed, count - r)")
        printer.line(f"simd.store(peaks, r, highest{' + simd.log(summed)' * (scaled == 'odds')})")
        printer.line("simd.store(sums, r, summed)") if scaled == "odds" else None


def _states_in_lanes(printer: LoopPrinter, stage: Stage, scaled: Scaled) -> None:
    rows, table = COUNT if stage.rows else ir.ONE, stage.arrays.values
    with printer.loop("r", rows) as row:
        printer.line("folded = -1e308")
        with printer.loop("k", stage.size) as entry:
            printer.line(f"score = {(own := cell(printer, stage, entry, row))}")
            printer.line("sound &= score < np.inf")
            printer.line("folded = higher(folded, score)")
        printer.line(f"peaks[{printer.text(row)}] = folded")
        if scaled != "scores":
            with printer.loop("k", stage.size):
                printer.line(f"{own} -= folded")
    if scaled in _OF_A_SCORE:  # one loop over all rows, which fills its vectors
        with printer.block(f"for k in range({printer.text(rows * stage.size)})"):
            printer.line(f"score = {table}[k]")
            printer.line(f"{table}[k] = {_OF_A_SCORE[scaled][0]}")
    if scaled == "odds":
        with printer.loop("r", rows) as row:
            printer.line("folded = 0.0")
            with printer.loop("k", stage.size) as entry:
                printer.line(f"folded = plus(folded, {cell(printer, stage, entry, row)})")
            printer.line("sums[r] = folded")
        with printer.loop("r", rows):
            printer.line("peaks[r] += log(sums[r])")


def find_peaks(printer: LoopPrinter, stage: Stage) -> None:
    rescale_rows(printer, stage, "scores")


def exponentiate(printer: LoopPrinter, stage: Stage, semiring: Semiring, *, refuse: bool = True) -> None:
    """Prints a scan's scores as the semiring's numbers, scaled by each row's `peaks`."""
    rescale_rows(printer, stage, "factors" if semiring is SUM else "lowered", refuse=refuse)


def add_peaks(printer: LoopPrinter) -> None:
    with printer.loop("r", COUNT):
        printer.line("total = plus(total, peaks[r])")


def is_few(count: Node, most: int = _FEW) -> bool:
    return count.op == "const" and count.detail <= most
