"""Tracks that take their steps together, so that one load of a transition's entry serves them all.

A large table comes from the second cache, which cannot keep up with one track's products. A tile's tracks are its
*lanes*. Each has its own copy of some arrays, and all other code is printed as for one track, in a loop over the lanes.
A tile of one lane prints no such loop.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from fgc.compiler import ir
from fgc.compiler.emit.loops import LoopPrinter
from fgc.compiler.ir import Node

VECTOR = 8  # reals
_SAVED = ("total", "size")  # the variables that each lane has a value of

Across = Literal["example", "track"]


def padded(count: Node) -> Node:
    """Rounded up to whole vectors."""
    return ir.apply("//", count + (VECTOR - 1), ir.const(VECTOR)) * VECTOR


class Tile:
    """The loops over lanes that step together: up to `most` neighbouring examples, or tracks of one example."""

    def __init__(self, printer: LoopPrinter, across: Across | None = None, most: Node = ir.ONE) -> None:
        self.printer, self.across, self.most = printer, across, printer.define("most_lanes", most)
        self.is_one = across is None  # or else whether one lane's code is being printed
        self.at_each_step: list[str] = []  # lines that give a lane's variables at row r
        self._rooms: dict[str, Node] = {}
        self._bind: Callable[[], None] = lambda: None

    @property
    def steps(self) -> str:
        """How many rows of the block its longest track has."""
        return "count" if self.is_one else "steps"

    def allocate(self, name: str, size: Node, *, small: bool = False) -> None:
        """An array for each lane."""
        if self.across is None:
            self.printer.allocate(name, size, small=small)
            return
        self._rooms[name] = room = self.printer.define(f"{name}_room", padded(size) + VECTOR)
        self.printer.allocate(f"all_{name}", self.most * room)

    def matrix(self, name: str, offset: Node) -> str:
        """The pointer to that entry of the first lane's array, and the distance to the next lane's."""
        text = self.printer.text
        if self.across is None:
            return f"pointer({name}, {text(offset)}), 0"
        return f"pointer(all_{name}, {text(offset)}), {text(self._rooms[name])}"

    @contextmanager
    def loop(self, name: Across, low: str, stop: str, bind: Callable[[], None]) -> Iterator[None]:
        """A loop over examples or tracks. `bind` prints the variables that follow from the counter."""
        printer = self.printer
        if name != self.across:
            with printer.block(f"for {name} in range({low}, {stop})"):
                bind()
                yield
            return
        self._bind, most = bind, printer.text(self.most)
        for each in (*_SAVED, "length"):
            printer.allocate(f"{each}_of", self.most)
        with printer.block(f"for leader in range({low}, {stop}, {most})"):
            printer.line(f"{name}, lanes, span = leader, min({most}, {stop} - leader), 0")
            yield

    def begin_track(self, length: Node) -> None:
        """`span` becomes the length of the longest."""
        self.printer.line("total = 0.0")
        if self.across:
            self.printer.line(f"length_of[lane] = {self.printer.text(length)}")
            self.printer.line(f"span = max(span, {self.printer.text(length)})")

    def end_track_unless(self, condition: str) -> None:
        """Leaves the lane out of all later blocks and steps."""
        if self.across:
            self.printer.line(f"length_of[lane] = length_of[lane] if {condition} else 0.0")

    @contextmanager
    def tracks(self, reaching: str | None = None) -> Iterator[None]:
        """Repeats the enclosed code for each lane, or each that is `reaching` a position."""
        if self.is_one:
            yield
            return
        with self._lanes(reaching):
            self.printer.line(f"{self.across} = leader + lane")
            self._bind()
            yield

    @contextmanager
    def block(self, length: Node, rows: Node) -> Iterator[None]:
        """Repeats the enclosed code for each lane that has some of the block's `rows`.

        Each has its own `end` and `count`.
        """
        several, text = not self.is_one, self.printer.text
        with self.tracks("begin"):
            if several:
                self.printer.line(f"end = min(begin + {text(rows)}, {text(length)})")
                self.printer.line("count = end - begin")
            yield

    @contextmanager
    def step(self) -> Iterator[None]:
        """Repeats the enclosed code for each lane that has row r. Only its arrays are at hand, and not its example."""
        with self.tracks() if self.is_one else self._lanes("begin + r"):
            for line in self.at_each_step:
                self.printer.line(line)
            yield

    @contextmanager
    def _lanes(self, reaching: str | None) -> Iterator[None]:
        printer, depth = self.printer, len(self.printer.blocks)
        printer.open("for lane in range(lanes)")
        if reaching:
            printer.open(f"if {reaching} < length_of[lane]")
        mark, self.is_one = len(printer.lines), True
        yield
        body, self.is_one = printer.lines[mark:], False
        del printer.lines[mark:]
        used = set(re.findall(r"\w+", "\n".join(line for line in body if not line.lstrip().startswith("#"))))
        for name in (name for name in self._rooms if name in used):
            printer.line(f"{name} = pointer(all_{name}, lane * {printer.text(self._rooms[name], 5)})")
        for name in (name for name in _SAVED if name in used):
            printer.line(f"{name} = {name}_of[lane]")
        printer.lines += body
        for name in (name for name in _SAVED if name in used):
            printer.line(f"{name}_of[lane] = {name}")
        printer.close(depth)
