"""A transition as one table over a step's clique: the same for all steps, or filled for each."""

from __future__ import annotations

from functools import partial

from fgc.compiler import ir
from fgc.compiler.emit import recurrences, stages
from fgc.compiler.emit.loops import local
from fgc.compiler.emit.passes import Passes
from fgc.compiler.emit.recurrences import LOG, LONGEST, SUM, Frontier, Semiring, cell, is_few
from fgc.compiler.emit.stages import Stage
from fgc.compiler.ir import Node

_KEPT = 8  # labels, above which `ahead` is kept for the way back
_times = partial(ir.apply, "*")


class Dense:
    """A `Transition`. The table is the last stage of `level`; one that has no rows is shared."""

    def __init__(self, passes: Passes, frontier: Frontier, level: list[Stage], semiring: Semiring) -> None:
        self.passes, self.printer, self.frontier, self.semiring = passes, passes.printer, frontier, semiring
        self.stages, self.move, self.tangent, self.row = level, level[-1], passes.tangent, local("r")
        self.is_shared = self.move.rows is None
        self.fixed = [part for score in self.move.scores for part in (*score.steps, score.value) if self.is_shared]
        self.vectors = not is_few(frontier.labels) and semiring is not LOG and not self.tangent
        self.keeps_ahead = self.vectors and not is_few(frontier.labels, _KEPT)

    def open(self) -> None:
        """`moves` is a table that scores nothing, and then the shared one. `pairs` gathers the beliefs of both."""
        if not self.is_shared:
            return
        printer, stage, twice = self.printer, self.move, _times(ir.const(2), self.move.size)
        size = printer.text(stage.size)
        for prefix, each in zip(("", "d_"), self.passes.twins([stage]), strict=False):
            printer.line(f"{prefix}move = pointer({printer.allocate(prefix + 'moves', twice)}, {size})")
            stages.fill(printer, each)
            with printer.loop("k", stage.size) as entry:
                printer.line(f"{prefix}moves[{printer.text(entry)}] = {'0.0' if prefix else self.semiring.one}")
            if self.passes.wants_beliefs(stage):
                printer.line(f"{each.arrays.gradient} = pointer({printer.allocate(prefix + 'pairs', twice)}, {size})")
                with printer.loop("k", twice):
                    printer.line(f"{prefix}pairs[k] = 0.0")
        recurrences.exponentiate(printer, stage, self.semiring)
        printer.line("shift = peaks[0]")

    def close(self) -> None:
        if self.is_shared:
            self.passes.close(self.stages)

    def fill(self, *, keep: bool) -> None:
        printer = self.printer
        if self.is_shared:
            printer.line(f"total += shift * max(end - max(begin, {self.frontier.order}), 0)")
            return
        self._locate(keep=keep)
        self.passes.fill(self.stages, last_has_room=True)
        recurrences.exponentiate(printer, self.move, self.semiring)
        recurrences.add_peaks(printer)

    def restore(self) -> None:
        if not self.is_shared:
            self._locate(keep=True)

    def _locate(self, *, keep: bool) -> None:
        printer, move = self.printer, self.move
        assert move.rows
        room = _times(ir.apply("+", LONGEST, move.rows.block), move.size) if keep else move.room
        for name in (stage.arrays.values for stage in self.passes.twins([move])):
            offset = f"begin * {printer.text(move.size, 5)}" if keep else 0
            printer.line(f"{name} = pointer({printer.allocate(f'{name}s', room)}, {offset})")

    def pull(self) -> None:
        if not self.is_shared:
            self.passes.pull(self.stages)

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
        for name, whole in arrays if self.is_shared else ():
            offset = f"{self.printer.text(self.move.size)} if begin + r >= {self.frontier.order} else 0"
            self.printer.line(f"{name} = pointer({whole}, {offset})")

    def forward(self, before: str, mean: str) -> None:
        self._tables(("move", "moves"), *[("d_move", "d_moves")] * self.tangent)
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

    def backward(self) -> None:
        """The beliefs of a table for each step replace its scores. Those of a shared one are summed in `pairs`."""
        printer, frontier, pairs = self.printer, self.frontier, self.passes.wants_beliefs(self.move)
        self._tables(
            *[("move", "moves")] * self.keeps_ahead,
            *[("pair", "pairs")] * pairs,
            *[("d_pair", "d_pairs")] * self.tangent,
        )
        with printer.loop("group", frontier.groups) as group:
            if self.vectors:
                ends = [f"pointer({name}, {printer.text(frontier.source(group))})" for name in ("gamma", "kept")]
                ratio = f"pointer(ahead, {printer.text(frontier.target(group, ir.ZERO))})"
                shared = self.is_shared and pairs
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

    def _smooth(self, group: Node, pairs: bool) -> None:
        printer, frontier, shared = self.printer, self.frontier, self.is_shared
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

    def choose(self) -> None:
        printer, frontier, state = self.printer, self.frontier, local("state")
        self._tables(("move", "moves"))
        group = ir.apply("//", state, frontier.labels) if frontier.groups != ir.ONE else ir.ZERO
        j = ir.apply("%", state, frontier.labels) if frontier.groups != ir.ONE else state
        self.semiring.choose(printer, frontier.labels, lambda i: self._term("kept", group, i, j))
        printer.line(f"state = {printer.text(frontier.source(group, local('chosen')))}")
