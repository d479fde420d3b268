"""Forward-backward along a scan, and its one-step case on a plate, each printed over any semiring.

    ahead[t, j] = sum over i of alpha[t - 1, i] * move[t, i, j]            alpha[t, j] = ahead[t, j] * emit[t, j]
    xi[t, i, j] = alpha[t - 1, i] * move[t, i, j] / ahead[t, j] * gamma[t, j]        gamma[t - 1, i] = sum over j of xi

gamma and xi are the beliefs. This is the smoothing form of the backward pass, which needs neither the emissions again
nor the scale of alpha. The filter is alpha. With max and + it is Viterbi's recursion, and a path or a draw follows the
same shares back. With each state's mean of a second score beside alpha, it gives the beliefs' derivative along that
score (Li and Eisner's expectation semiring).

Nothing may be lost to underflow, since a faint state can dominate later. So an entry of `emit` or `move` that is above
0 is rounded up to FAINT, and each entry of `ahead` must be 0 or so far above FAINT that this did not change it. If one
is not, the example is left unfinished, for the same query over logarithms.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from fgc.compiler import ir
from fgc.compiler.emit.loops import LoopPrinter, local
from fgc.compiler.emit.stages import BEGIN, COUNT, NEGLIGIBLE, Stage, each_entry
from fgc.compiler.ir import Node

FAINT = 1e-115
_FLOOR = 1e-77  # of `ahead`: FAINT**2 times it is a normal number, and 1e16 * FAINT is lost beside it
_FEW, _KEPT = 4, 8  # labels: up to the first a step is scalar, and above the second `ahead` is kept for the way back
_plus, _times = (partial(ir.apply, op) for op in "+*")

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
        """That of sums, or of maxima, which also measure the scale of logarithms."""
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


SUM = Semiring("sum", "0.0", "1.0", "*", "/")
LOG = Semiring("log", "-np.inf", "0.0", "+", "-")
MAX = Semiring("max", "-np.inf", "0.0", "+", "-")


def cell(printer: LoopPrinter, stage: Stage, entry: Node, row: Node, array: str | None = None) -> str:
    return f"{array or stage.arrays.values}[{printer.text(stage.at(entry, row))}]"


def reduce_rows(printer: LoopPrinter, stage: Stage, array: str, start: str, fold: str, *lines: str) -> None:
    """Prints `array[row] = ` the fold over the row's entries, each of which the lines may read as `score`."""

    def add(entry: Node, row: Node, target: str) -> None:
        for line in (f"score = {cell(printer, stage, entry, row)}", *lines, f"{target} = {fold}({target}, score)"):
            printer.line(line)

    with printer.loop("r", COUNT if stage.rows else ir.ONE) as row:
        if stage.layout == "states":
            printer.line(f"folded = {start}")
            with printer.loop("k", stage.size) as entry:
                add(entry, row, "folded")
        printer.line(f"{array}[{printer.text(row)}] = {'folded' if stage.layout == 'states' else start}")
    if stage.layout == "rows":
        each_entry(printer, stage, lambda entry, row: add(entry, row, f"{array}[{printer.text(row)}]"))


def find_peaks(printer: LoopPrinter, stage: Stage) -> None:
    """Prints `peaks[row] = ` each row's highest score, and the refusal of NaN and +inf."""
    reduce_rows(printer, stage, "peaks", "-1e308", "higher", "sound &= score < np.inf")
    with printer.block("if not sound"):
        printer.line("return UNDEFINED")


def below_peaks(printer: LoopPrinter, stage: Stage, value: str) -> None:
    """Prints each entry as a function of `score`, which is its own less its row's peak."""

    def lowered(entry: Node, row: Node) -> None:
        own = cell(printer, stage, entry, row)
        printer.line(f"score = {own} - peaks[{printer.text(row)}]")
        printer.line(f"{own} = {'score' if flat else value}")

    flat = stage.rows is not None and stage.layout == "states" and value != "score"  # one loop then fills its vectors
    each_entry(printer, stage, lowered)
    if flat:
        with printer.loop("k", _times(COUNT, stage.size)):
            printer.line(f"score = {stage.arrays.values}[k]")
            printer.line(f"{stage.arrays.values}[k] = {value}")


def exponentiate(printer: LoopPrinter, stage: Stage, semiring: Semiring) -> None:
    """Prints a scan's scores as the semiring's numbers, scaled by each row's `peaks`."""
    find_peaks(printer, stage)
    below_peaks(
        printer, stage, f"higher(decay(score), {FAINT}) if score > -np.inf else 0.0" if semiring is SUM else "score"
    )


class Plate:
    """Rows that are independent: each has a softmax. `row` is the index that runs over them."""

    def __init__(self, printer: LoopPrinter, stage: Stage, semiring: Semiring) -> None:
        assert stage.rows
        self.printer, self.stage, self.semiring = printer, stage, semiring
        self.offset = ir.apply("-", stage.rows.index, BEGIN)
        printer.allocate("sums", stage.rows.block)

    def forward(self, add: Callable[[str], None]) -> None:
        """`add` prints what is done with the total of row r."""
        printer, stage = self.printer, self.stage
        find_peaks(printer, stage)
        if self.semiring is MAX or stage.size == ir.ONE:
            with printer.loop("r", COUNT):
                add("peaks[r] if peaks[r] > -1e308 else -np.inf")
            return
        below_peaks(printer, stage, "decay(score)")
        reduce_rows(printer, stage, "sums", "0.0", "plus")
        with printer.loop("r", COUNT):
            add("peaks[r] + log(sums[r])")

    def beliefs(self, share: str, tangent: Stage | None) -> Node | None:
        """Leaves them in the stage, each times the `share` of row r; or returns the node that works one out.

        With a `tangent`, they are left there, and the stage gets their derivative along it.
        """
        printer, stage = self.printer, self.stage
        if stage.size == ir.ONE:
            with printer.loop("r", COUNT):
                for each, value in ((stage, "0.0"), (tangent, share)) if tangent else ((stage, share),):
                    printer.line(f"{each.arrays.values}[r] = {value} if peaks[r] > -1e308 else 0.0")
            return None
        with printer.loop("r", COUNT):
            printer.line(
                "sums[r] = 1.0 / sums[r] if sums[r] > 0 else 0.0"
                if tangent
                else f"sums[r] = {share} / sums[r] if sums[r] > 0 else 0.0"
            )
            printer.line("peaks[r] = 0.0") if tangent else None
        if tangent is None and stage.layout == "rows":
            return _times(stage.belief(), ir.load(local("sums", ir.REAL), self.offset))

        def scaled(entry: Node, row: Node) -> None:
            own = cell(printer, stage, entry, row)
            printer.line(f"{own} *= sums[r]")
            if tangent:
                printer.line(f"peaks[r] += {own} * {cell(printer, tangent, entry, row)} if {own} > 0 else 0.0")

        def centred(entry: Node, row: Node) -> None:
            assert tangent
            own, slope = cell(printer, stage, entry, row), cell(printer, tangent, entry, row)
            printer.line(f"belief = {share} * {own}")
            printer.line(f"{own}, {slope} = belief * ({slope} - peaks[r]) if belief != 0 else 0.0, belief")

        each_entry(printer, stage, scaled)
        if tangent:
            each_entry(printer, stage, centred)
        return None

    def choose(self) -> None:
        """Prints `state = ` the best, or a draw, for the present row."""
        self.semiring.choose(self.printer, self.stage.size, lambda i: cell(self.printer, self.stage, i, self.offset))
        self.printer.line("state = chosen")


@dataclass(frozen=True)
class Frontier:
    """The counts of states: of what stays for the whole scan, of the positions in between, and of one position."""

    carried: Node
    middle: Node
    labels: Node
    order: int

    @property
    def groups(self) -> Node:
        return _times(self.carried, self.middle)

    @property
    def size(self) -> Node:
        return _times(self.groups, self.labels)

    def source(self, group: Node, i: Node = ir.ZERO) -> Node:
        """The state before a step, from that of the forgotten position and the group of those that stay."""
        if self.middle == ir.ONE:
            base = _times(group, self.labels) if group != ir.ZERO else group
        elif self.carried == ir.ONE:
            base = group
        else:
            whole = _times(ir.apply("//", group, self.middle), _times(self.middle, self.labels))
            base = _plus(whole, ir.apply("%", group, self.middle))
        return _plus(base, _times(i, self.middle)) if i != ir.ZERO else base

    def target(self, group: Node, j: Node) -> Node:
        return _plus(_times(group, self.labels), j) if group != ir.ZERO else j


class Scan:
    """`emit` is over the frontier after a step, and `move` over its clique: one table for all steps, or for each."""

    def __init__(
        self, printer: LoopPrinter, frontier: Frontier, emit: Stage, move: Stage, semiring: Semiring, tangent: bool
    ) -> None:
        self.printer, self.frontier, self.emit, self.move = printer, frontier, emit, move
        self.semiring, self.tangent, self.row = semiring, tangent, local("r")
        self.vectors = not is_few(frontier.labels) and semiring is not LOG and not tangent
        self.keeps_ahead = self.vectors and not is_few(frontier.labels, _KEPT)
        self.history = _times(ir.const(1 + (self.keeps_ahead or tangent)), frontier.size)  # entries for each position
        for name in ("alpha", "ahead", "gamma", *(("mean", "mean_ahead", "d_gamma", "d_ahead") if tangent else ())):
            printer.allocate(name, frontier.size, small=True)

    def _states(self, *lines: str) -> None:
        """Prints the lines for each state `s` of the frontier."""
        with self.printer.block(f"for s in range({self.printer.text(self.frontier.size)})"):
            for line in lines:
                self.printer.line(line)

    def _pair(self, group: Node, i: Node, j: Node, array: str = "move") -> str:
        entry = self.frontier.target(self.frontier.target(group, i), j)
        return cell(self.printer, self.move, entry, self.row, array)

    def _term(self, before: str, group: Node, i: Node, j: Node) -> str:
        source = self.printer.text(self.frontier.source(group, i))
        return f"{before}[{source}] {self.semiring.times} {self._pair(group, i, j)}"

    def _square(self, group: Node, array: str) -> str:
        """The table of one group, for a routine of `base/transitions.py`."""
        entry = _times(group, _times(self.frontier.labels, self.frontier.labels)) if group != ir.ZERO else group
        return f"pointer({array}, {self.printer.text(self.move.at(entry, self.row))})"

    def _tables(self, *arrays: tuple[str, str]) -> None:
        """A shared table comes after one that scores nothing, which serves the positions that have too few before."""
        for name, whole in arrays if self.move.rows is None else ():
            offset = f"{self.printer.text(self.move.size)} if begin + r >= {self.frontier.order} else 0"
            self.printer.line(f"{name} = pointer({whole}, {offset})")

    def start(self) -> None:
        """The positions before the first are in state 0."""
        each, semiring = self.printer.text(_times(self.frontier.middle, self.frontier.labels), 5), self.semiring
        self._states(
            f"alpha[s] = {semiring.one} if s % {each} == 0 else {semiring.zero}", *["mean[s] = 0.0"] * self.tangent
        )
        self.printer.line(f"floor, safe = {_FLOOR}, True") if semiring is SUM else None

    def _ahead(self, before: str, mean: str) -> None:
        printer, frontier = self.printer, self.frontier
        with printer.loop("group", frontier.groups) as group:
            if self.vectors:
                target, source = map(printer.text, (frontier.target(group, ir.ZERO), frontier.source(group)))
                ends = f"pointer(ahead, {target}), pointer({before}, {source})"
                sizes = printer.text(frontier.middle), self._square(group, "move"), printer.text(frontier.labels)
                printer.line(f"{'sum_product' if self.semiring is SUM else 'max_sum'}({ends}, {', '.join(sizes)})")
                return
            with printer.loop("j", frontier.labels) as j:
                target = printer.text(frontier.target(group, j))
                self.semiring.reduce(printer, "reached", frontier.labels, lambda i: self._term(before, group, i, j))
                printer.line(f"ahead[{target}] = reached")
                if self.tangent:
                    printer.line("moment = 0.0")
                    with printer.loop("i", frontier.labels) as i:
                        printer.line(f"part = {self.semiring.share(self._term(before, group, i, j), 'reached')}")
                        printer.line(f"moment += part * ({self._slope(mean, group, i, j)}) if part > 0 else 0.0")
                    printer.line(f"mean_ahead[{target}] = moment")

    def _slope(self, mean: str, group: Node, i: Node, j: Node) -> str:
        return f"{mean}[{self.printer.text(self.frontier.source(group, i))}] + {self._pair(group, i, j, 'd_move')}"

    def forward(self, *, keep: bool, filtered: bool) -> None:
        """Over one block. It may `keep` the history for the way back, or leave the `filtered` beliefs in `emit`."""
        printer, semiring, size = self.printer, self.semiring, self.printer.text(self.frontier.size)
        emit = cell(printer, self.emit, local("s"), self.row)
        printer.comment("the forward pass")
        with printer.block("for r in range(count)"):
            self._tables(("move", "moves"), *[("d_move", "d_moves")] * self.tangent)
            self._ahead("alpha", "mean")
            lines = []
            if keep:
                printer.line(f"kept = pointer(history, (begin + r) * {printer.text(self.history, 5)})")
                second = "mean" if self.tangent else "ahead" if self.keeps_ahead else None
                lines += ["kept[s] = alpha[s]", *[f"kept[{size} + s] = {second}[s]"] * bool(second)]
            lines += ["safe &= (ahead[s] >= floor) | (ahead[s] == 0)"] * (semiring is SUM)
            lines += [f"mean[s] = mean_ahead[s] + d_{emit}"] * self.tangent
            printer.line(f"size = {semiring.zero}")
            self._states(
                *lines, f"alpha[s] = term = ahead[s] {semiring.times} {emit}", f"size = {semiring.fold}(size, term)"
            )
            self._rescale()
            if filtered:
                semiring.reduce(printer, "size", self.frontier.size, lambda i: f"alpha[{printer.text(i)}]")
                self._states(
                    f"belief = {semiring.share('alpha[s]', 'size')}",
                    f"{emit} = belief if belief > {NEGLIGIBLE} else 0.0",
                )

    def _rescale(self) -> None:
        """Only when alpha drifts far, so that no division lies between one step and the next."""
        printer, semiring = self.printer, self.semiring
        if semiring is SUM:
            printer.line(f"floor = {_FLOOR}")
        with printer.block(
            f"if not {'1e-16 < size < 1e16' if semiring is SUM else '-64 < size < 64'} and size > {semiring.zero}"
        ):
            if semiring is SUM:  # what rounding up has added grows too
                printer.line(f"safe, floor = safe & (size > 1e-80), higher({_FLOOR}, 1e-82 / size)")
            printer.line(f"total += {'math.log(size)' if semiring is SUM else 'size'}")
            self._states(f"alpha[s] {semiring.over}= size")

    def finish(self) -> None:
        """Prints the last part of `total`, and leaves the sum of alpha in `size`."""
        printer, semiring = self.printer, self.semiring
        semiring.reduce(printer, "size", self.frontier.size, lambda i: f"alpha[{printer.text(i)}]")
        if semiring is SUM:
            with printer.block("if not safe and size > 0"):
                printer.line("status = UNDERFLOW")
                printer.line("break")
        printer.line(f"total += {'math.log(size)' if semiring is SUM else 'size'}")

    def last_beliefs(self, share: str) -> None:
        self._states(f"gamma[s] = {share} * {self.semiring.share('alpha[s]', 'size')}")
        if self.tangent:
            self.printer.line("moment = 0.0")
            belief = self.semiring.share("alpha[s]", "size")
            self._states(f"moment += {belief} * mean[s] if alpha[s] > {self.semiring.zero} else 0.0")
            self._states("d_gamma[s] = gamma[s] * (mean[s] - moment) if gamma[s] != 0 else 0.0")

    def _step_back(self) -> None:
        self.printer.open("for r in range(count - 1, -1, -1)")
        self._tables(("move", "moves"))
        self.printer.line(f"kept = pointer(history, (begin + r) * {self.printer.text(self.history, 5)})")

    def backward(self, *, pairs: bool) -> None:
        """Over one block, whose beliefs take the place of its scores. Those of a shared table are summed in `pairs`.

        With a tangent, they take the place of the tangents, and their derivatives that of the scores.
        """
        printer, frontier, depth = self.printer, self.frontier, len(self.printer.blocks)
        emit, size = cell(printer, self.emit, local("s"), self.row), printer.text(frontier.size)
        printer.comment("the backward pass")
        self._step_back()
        self._tables(*[("pair", "pairs")] * pairs, *[("d_move", "d_moves"), ("d_pair", "d_pairs")] * self.tangent)
        if self.tangent:
            printer.line(f"means = pointer(kept, {size})")
        if not self.keeps_ahead:
            self._ahead("kept", "means")
        lines = [f"belief = gamma[s] if abs(gamma[s]) > {NEGLIGIBLE} else 0.0"]
        lines += (
            [f"d_{emit}, {emit}, d_ahead[s] = belief, d_gamma[s], d_gamma[s]"] if self.tangent else [f"{emit} = belief"]
        )
        if self.semiring is SUM and not self.tangent:
            reached = f"kept[{size} + s]" if self.keeps_ahead else "ahead[s]"
            lines.append(f"ahead[s] = gamma[s] * (1.0 / {reached} if {reached} > 0 else 0.0)")
        else:
            lines.append("alpha[s] = gamma[s]")
        self._states(*lines)
        with printer.loop("group", frontier.groups) as group:
            if self.vectors:
                ends = [f"pointer({name}, {printer.text(frontier.source(group))})" for name in ("gamma", "kept")]
                ratio = f"pointer(ahead, {printer.text(frontier.target(group, ir.ZERO))})"
                shared = self.move.rows is None and pairs
                out = self._square(group, "pair" if shared else "move"), "1.0" if shared else "0.0" if pairs else "-1.0"
                parts = [
                    *ends,
                    printer.text(frontier.middle),
                    self._square(group, "move"),
                    ratio,
                    printer.text(frontier.labels),
                ]
                printer.line(f"smooth({', '.join([*parts, *out])})")
            else:
                self._smooth(group, pairs)
        printer.close(depth)

    def _smooth(self, group: Node, pairs: bool) -> None:
        printer, frontier, shared = self.printer, self.frontier, self.move.rows is None
        with printer.loop("i", frontier.labels) as i:
            printer.line("belief = d_belief = 0.0" if self.tangent else "belief = 0.0")
            with printer.loop("j", frontier.labels) as j:
                target, term = printer.text(frontier.target(group, j)), self._term("kept", group, i, j)
                if self.semiring is SUM and not self.tangent:
                    printer.line(f"xi = {term} * ahead[{target}]")
                else:
                    printer.line(f"part = {self.semiring.share(term, f'ahead[{target}]')}")
                    printer.line(f"xi = part * alpha[{target}]")
                printer.line("belief = plus(belief, xi)")
                results = [("", "xi")] * pairs
                if self.tangent:
                    gap = f"{self._slope('means', group, i, j)} - mean_ahead[{target}]"
                    printer.line(f"d_xi = part * d_ahead[{target}] + xi * ({gap}) if xi != 0 else 0.0")
                    printer.line("d_belief += d_xi")
                    results = [("d_", "xi"), ("", "d_xi")]
                for prefix, value in results:
                    place = self._pair(group, i, j, prefix + ("pair" if shared else "move"))
                    printer.line(f"{place} {'+=' if shared else '='} {value}")
            for prefix in ("", "d_")[: 1 + self.tangent]:
                printer.line(f"{prefix}gamma[{printer.text(frontier.source(group, i))}] = {prefix}belief")

    def last_state(self) -> None:
        self.semiring.choose(self.printer, self.frontier.size, lambda i: f"alpha[{self.printer.text(i)}]")
        self.printer.line("state = chosen")

    def trace(self, write: Callable[[], None]) -> None:
        """Over one block: `write` prints what is done with `state` at row r, and then the state before is chosen."""
        printer, frontier, depth = self.printer, self.frontier, len(self.printer.blocks)
        printer.comment("the way back")
        self._step_back()
        write()
        state = local("state")
        group = ir.apply("//", state, frontier.labels) if frontier.groups != ir.ONE else ir.ZERO
        j = ir.apply("%", state, frontier.labels) if frontier.groups != ir.ONE else state
        self.semiring.choose(printer, frontier.labels, lambda i: self._term("kept", group, i, j))
        printer.line(f"state = {printer.text(frontier.source(group, local('chosen')))}")
        printer.close(depth)


def is_few(count: Node, most: int = _FEW) -> bool:
    return count.op == "const" and count.detail <= most
