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

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from fgc.compiler import ir
from fgc.compiler.emit.loops import Derived, LoopPrinter, local
from fgc.compiler.emit.passes import Passes
from fgc.compiler.emit.semirings import LOG, MAX, SUM, Semiring, cell, rescale_rows
from fgc.compiler.emit.stages import BEGIN, COUNT, NEGLIGIBLE, Stage, each_entry
from fgc.compiler.emit.tiles import Tile
from fgc.compiler.ir import Node

_FLOOR = 1e-77  # of `ahead`: FAINT**2 times it is a normal number, and 1e16 * FAINT is lost beside it
LONGEST = local("longest")  # of the scans
_plus, _times = (partial(ir.apply, op) for op in "+*")


class Plate:
    """Rows that are independent: each has a softmax. `row` is the index that runs over them."""

    def __init__(self, printer: LoopPrinter, stage: Stage, semiring: Semiring) -> None:
        assert stage.rows
        self.printer, self.stage, self.semiring = printer, stage, semiring
        self.offset = ir.apply("-", stage.rows.index, BEGIN)
        printer.allocate("sums", stage.rows.block)

    def forward(self, add: Callable[[str], None], columns: Sequence[Node]) -> None:
        """`add` prints what is done with the total of row r. The `columns` are loads that step along with the rows."""
        printer, stage = self.printer, self.stage
        summed = self.semiring is not MAX and stage.size != ir.ONE
        rescale_rows(printer, stage, "odds" if summed else "scores", columns)
        with printer.loop("r", COUNT):
            add("peaks[r]" if summed else "peaks[r] if peaks[r] > -1e308 else -np.inf")

    def beliefs(self, share: str, tangent: Stage | None) -> Node | None:
        """Leaves them in the stage, each times the `share` of row r; or returns the node that works one out.

        With a `tangent`, they are left there, and the stage gets their derivative along it.
        """
        printer, stage = self.printer, self.stage
        if self.semiring is MAX:
            rescale_rows(printer, stage, "lowered")
            return None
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


class Transition(Protocol):
    """What a step applies to a message. Each method prints code; the last three, that of row `r` of a block."""

    stages: list[Stage]
    fixed: list[Node]  # what `open` works out
    keeps_ahead: bool  # whether `ahead` is kept for the way back, rather than worked out again
    tile: Tile  # `forward` and `backward` are for all its lanes, and the rest for one

    def prepare(self) -> None:
        """Allocates what each lane needs."""

    def open(self) -> None:
        """Fills the tables that all steps share."""

    def close(self) -> None:
        """Pulls their gradient."""

    def fill(self, *, keep: bool) -> None:
        """Fills the tables of a block, which it may `keep` for the way back, and adds their scale to `total`."""

    def restore(self) -> None:
        """Has those tables at hand again, on the way back."""

    def pull(self) -> None:
        """Pulls their gradient."""

    def forward(self, before: str, mean: str) -> None:
        """Gives `ahead` from the message `before`; with a tangent, also `mean_ahead` from that message's `mean`."""

    def backward(self) -> None:
        """Gives `gamma` for the message in `kept`, and with a tangent `d_gamma`, from that after the step.

        Over sums or maxima, with no tangent, that is in `ahead`, divided by what was there. Otherwise it is in
        `alpha` and `d_ahead`.
        """

    def choose(self) -> None:
        """Replaces `state` by the best one before it, or a draw, given the message in `kept`."""


class Scan:
    """`emit` is over the frontier after a step, or over its last position alone.

    With `keep`, the messages are kept for the way back.
    """

    def __init__(
        self, passes: Passes, frontier: Frontier, emit: Stage, transition: Transition, semiring: Semiring, *, keep: bool
    ) -> None:
        self.printer, self.frontier, self.emit, self.transition = passes.printer, frontier, emit, transition
        self.semiring, self.tangent, self.keep, self.tile = semiring, passes.tangent, keep, transition.tile
        self.keeps_ahead = transition.keeps_ahead and passes.goes_back
        tangents = ("mean", "mean_ahead", "d_gamma", "d_ahead") if self.tangent else ()
        for name in ("alpha", "ahead", "gamma", *tangents):
            self.tile.allocate(name, frontier.size, small=True)
        self._labels = emit if frontier.groups != ir.ONE and emit.size == frontier.labels else None
        if self._labels:
            self.emit = Stage(Derived("spread", "spread"), ((local("s"), frontier.size),), (), emit.rows)
        self.tile.allocate(self.emit.arrays.values, self.emit.room)
        if keep:
            each = frontier.size * (1 + (self.keeps_ahead or self.tangent))
            self.tile.allocate("history", LONGEST * each)
            self.tile.at_each_step.append(f"kept = pointer(history, (begin + r) * {self.printer.text(each, 5)})")
        transition.prepare()

    def _states(self, *lines: str) -> None:
        """Prints the lines for each state `s` of the frontier."""
        with self.printer.block(f"for s in range({self.printer.text(self.frontier.size)})"):
            for line in lines:
                self.printer.line(line)

    def _sum_alpha(self) -> None:
        self.semiring.reduce(self.printer, "size", self.frontier.size, lambda i: f"alpha[{self.printer.text(i)}]")

    def _by_label(self, labels: Stage, line: str) -> None:
        """Prints the line for each `{state}` of each row, with its `{label}`."""
        printer, frontier = self.printer, self.frontier
        with (
            printer.loop("r", COUNT) as row,
            printer.loop("group", frontier.groups) as group,
            printer.loop("j", frontier.labels) as j,
        ):
            state = cell(printer, self.emit, frontier.target(group, j), row)
            printer.line(line.format(state=state, label=cell(printer, labels, j, row)))

    def spread(self) -> None:
        """Gives each state of a block the factor of its last label, if only labels have one."""
        if self._labels:
            self._by_label(self._labels, "{state} = {label}")

    def gather(self) -> None:
        """The other way, for the beliefs."""
        if labels := self._labels:
            each_entry(
                self.printer,
                labels,
                lambda *at: self.printer.line(f"{cell(self.printer, labels, *at)} = {self.semiring.zero}"),
            )
            self._by_label(labels, f"{{label}} = {self.semiring.fold}({{label}}, {{state}})")

    def start(self) -> None:
        """The positions before the first are in state 0."""
        each, semiring = self.frontier.middle * self.frontier.labels, self.semiring
        with self.tile.tracks():
            self._states(f"alpha[s] = {semiring.zero}", *["mean[s] = 0.0"] * self.tangent)
            with self.printer.loop("k", self.frontier.carried) as state:
                self.printer.line(
                    f"alpha[{self.printer.text(state * each if state != ir.ZERO else state)}] = {semiring.one}"
                )
        self.printer.line(f"raised, safe = {_FLOOR}, True") if semiring is SUM else None

    def forward(self, *, filtered: bool) -> None:
        """Prints the forward pass over one block. It may leave the `filtered` beliefs in `emit`."""
        printer, semiring, size = self.printer, self.semiring, self.printer.text(self.frontier.size)
        emit, lines = cell(printer, self.emit, local("s"), local("r")), []
        if self.keep:
            second = "mean" if self.tangent else "ahead" if self.keeps_ahead else None
            lines += ["kept[s] = alpha[s]", *[f"kept[{size} + s] = {second}[s]"] * bool(second)]
        lines += ["safe &= (ahead[s] >= floor) | (ahead[s] == 0)"] * (semiring is SUM)
        lines += [f"mean[s] = mean_ahead[s] + d_{emit}"] * self.tangent
        lines += [f"alpha[s] = term = ahead[s] {semiring.times} {emit}", f"size = {semiring.fold}(size, term)"]
        printer.comment("the forward pass")
        with printer.block(f"for r in range({self.tile.steps})"):
            self.transition.forward("alpha", "mean")
            printer.line(f"floor, raised = raised, {_FLOOR}") if semiring is SUM else None
            with self.tile.step():
                printer.line(f"size = {semiring.zero}")
                self._states(*lines)
                self._rescale()
                if filtered:
                    self._sum_alpha()
                    belief = f"belief = {semiring.share('alpha[s]', 'size')}"
                    self._states(belief, f"{emit} = belief if belief > {NEGLIGIBLE} else 0.0")

    def leave_if_unsafe(self) -> None:
        """Prints an early end to the loop over blocks."""
        if self.semiring is SUM:
            with self.printer.block("if not safe"):
                self.printer.line("break")

    def _rescale(self) -> None:
        """Rescales alpha, but only when it drifts far, so that no division lies between one step and the next."""
        printer, semiring = self.printer, self.semiring
        with printer.block(
            f"if not {'1e-16 < size < 1e16' if semiring is SUM else '-64 < size < 64'} and size > {semiring.zero}"
        ):
            if semiring is SUM:  # what rounding up has added grows too
                printer.line("safe, raised = safe & (size > 1e-80), higher(raised, 1e-82 / size)")
            printer.line(f"total += {'math.log(size)' if semiring is SUM else 'size'}")
            self._states(f"alpha[s] {semiring.over}= size")

    def finish(self) -> None:
        """Prints the last part of `total`. It leaves the sum of alpha in `size`, and whether a lane is `possible`."""
        printer, semiring = self.printer, self.semiring
        printer.line("possible = False")
        with self.tile.tracks():
            self._sum_alpha()
            printer.line(f"total += {'math.log(size)' if semiring is SUM else 'size'}")
            printer.line(f"possible |= size > {semiring.zero}")
            self.tile.end_track_unless(f"size > {semiring.zero}")
        if semiring is SUM:  # even if nothing seems possible: the only path may be the one that was lost
            with printer.block("if not safe"):
                printer.line("status = UNDERFLOW")
                printer.line("break")

    def last_mean(self) -> None:
        """Prints `moment = ` that of the tangent, over all paths."""
        self.printer.line("moment = 0.0")
        self._states(
            f"belief = {self.semiring.share('alpha[s]', 'size')}", "moment += belief * mean[s] if belief > 0 else 0.0"
        )

    def last_beliefs(self, share: str) -> None:
        """Prints the beliefs of the last position.

        Over maxima, a state's belief is the score of its best path, less that of the best.
        """
        belief = "alpha[s] - size" if self.semiring is MAX else f"{share} * {self.semiring.share('alpha[s]', 'size')}"
        self._states(f"gamma[s] = {belief}")
        if self.tangent:
            self.last_mean()
            self._states("d_gamma[s] = gamma[s] * (mean[s] - moment) if gamma[s] != 0 else 0.0")

    def backward(self) -> None:
        """Prints the backward pass over one block, whose beliefs take the place of its scores.

        With a tangent, they take the place of the tangents, and their derivatives that of the scores.
        """
        printer, semiring = self.printer, self.semiring
        emit, size = cell(printer, self.emit, local("s"), local("r")), printer.text(self.frontier.size)
        reached = f"kept[{size} + s]" if self.keeps_ahead else "ahead[s]"
        lines = [f"belief = gamma[s] if abs(gamma[s]) > {NEGLIGIBLE} else 0.0"]
        lines += (
            [f"d_{emit}, {emit}, d_ahead[s] = belief, d_gamma[s], d_gamma[s]"] if self.tangent else [f"{emit} = belief"]
        )
        if semiring is LOG or self.tangent:
            lines.append("alpha[s] = gamma[s]")
        elif semiring is SUM:
            lines.append(f"ahead[s] = gamma[s] * (1.0 / {reached} if {reached} > 0 else 0.0)")
        else:
            lines.append(f"ahead[s] = gamma[s] - {reached} if {reached} > -np.inf else -np.inf")
        printer.comment("the backward pass")
        with printer.block(f"for r in range({self.tile.steps} - 1, -1, -1)"):
            with self.tile.step():
                if self.tangent:
                    printer.line(f"means = pointer(kept, {size})")
                if not self.keeps_ahead:
                    self.transition.forward("kept", "means")
                self._states(*lines)
            self.transition.backward()

    def last_state(self) -> None:
        self.semiring.choose(self.printer, self.frontier.size, lambda i: f"alpha[{self.printer.text(i)}]")
        self.printer.line("state = chosen")

    def trace(self, write: Callable[[], None]) -> None:
        """Over one block: `write` prints what is done with `state` at row r, and then the state before is chosen."""
        self.printer.comment("the way back")
        with self.printer.block("for r in range(count - 1, -1, -1)"), self.tile.step():
            write()
            self.transition.choose()
