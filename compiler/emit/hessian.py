"""The whole Hessian of log Z on a plate whose scores are linear in the weights, in one pass.

    H = sum over rows of share * sum over states k of p[k] * outer(f[k] - mean f, f[k] - mean f)

f[k] is the gradient of that state's score: a row of the design matrix. States join a running mean one at a time, and
each but the first adds one outer product (West, 1979). So nothing large is subtracted, and a feature that is the same
in all states gives exactly 0.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import accumulate, product

from fgc.compiler import ir
from fgc.compiler.emit import stages
from fgc.compiler.emit.arguments import argument
from fgc.compiler.emit.loops import Derived, LoopPrinter, local
from fgc.compiler.emit.semirings import cell
from fgc.compiler.emit.stages import BEGIN, COUNT, END, Stage
from fgc.compiler.ir import Node

TILE = 4  # the side of the squares of H that are summed in registers
_DESIGN = Derived("design", "design")  # [columns, states, the rows of a block]
_plus, _times = (partial(ir.apply, op) for op in "+*")


def _first_column(weight: str | None) -> Node:
    """A weight's first column, with the weights end to end.

    That of None is the side of H, which is a multiple of TILE.
    """
    return argument(Node("columns", ir.INT, (), weight))


def add_hessian(printer: LoopPrinter, stage: Stage, share: str) -> None:
    """Adds a block of rows to the Hessian's squares on and above the diagonal.

    The stage holds exp(score), and `sums` the total of each row r.
    """
    assert stage.rows
    side, parts = _first_column(None), _independent(stage)
    *firsts, states = accumulate((part.size for part in parts), _plus, initial=ir.ZERO)
    printer.allocate("design", _times(side, _times(states, stage.rows.block)))
    printer.line(f"height = {printer.text(_times(states, COUNT))}")
    with printer.block(f"for k in range({printer.text(side)} * height)"):
        printer.line("design[k] = 0.0")
    for part, first in zip(parts, firsts, strict=True):
        _marginalise(printer, stage, part)
        _fill_design(printer, part, first)
        _centre(printer, part, first, share)
    _add_outer_products(printer)


def _independent(stage: Stage) -> list[Stage]:
    """One for each group of variables that terms link, with those terms. Groups have no covariance."""
    groups = [{index} for index, _ in stage.axes]
    for read in ({slot.index for slot in score.slots} for score in stage.scores if score.slots):
        groups = [*(group for group in groups if not group & read), read.union(*(g for g in groups if g & read))]
    return [
        Stage(
            Derived(f"odds{number}", f"odds{number}"),
            tuple(axis for axis in stage.axes if axis[0] in group),
            tuple(score for score in stage.scores if any(slot.index in group for slot in score.slots)),
            stage.rows,
            "rows",
        )
        for number, group in enumerate(groups)
    ]


def _marginalise(printer: LoopPrinter, stage: Stage, part: Stage) -> None:
    assert stage.rows
    depth, odds = len(printer.blocks), printer.allocate(part.arrays.values, part.room)
    stages.clear(printer, part, odds)
    printer.enter([*(ir.loop(index, ir.ZERO, n) for index, n in stage.axes), ir.loop(stage.rows.index, BEGIN, END)])
    printer.line(f"{odds}[{printer.text(part.present)}] += {stage.arrays.values}[{printer.text(stage.present)}]")
    printer.close(depth)


def _fill_design(printer: LoopPrinter, part: Stage, first: Node) -> None:
    """Fills a part's rows of the design matrix.

    It is a pull of beliefs of 1, in which each state and each row has a gradient of its own.
    """
    assert part.rows
    state = _plus(first, stages.flattened(part.axes))
    place = _plus(_times(state, COUNT), ir.apply("-", part.rows.index, BEGIN))

    def in_design(node: Node) -> Node | None:
        if node.op != "weight":
            return None
        column = _plus(_first_column(node.detail), node.args[0])
        return Node("weight", ir.REAL, (_plus(_times(column, local("height")), place),), _DESIGN)

    scores = [replace(score, value=ir.rewrite(score.value, in_design)) for score in part.scores]
    stages.pull(printer, part, scores, ir.const(1.0))


def _centre(printer: LoopPrinter, part: Stage, first: Node, share: str) -> None:
    """Turns its states' features into vectors whose outer products add up to H. The first state holds the mean."""
    gains, states = printer.allocate(f"gains_{part.arrays.values}", part.room), printer.text(part.size)
    mass, own, gain = (
        cell(printer, part, state, local("r"), array)
        for state, array in ((ir.ZERO, None), (local("k"), None), (local("k"), gains))
    )
    with printer.block(f"for k in range(1, {states})"), printer.loop("r", COUNT):
        printer.line(f"before, after = {mass}, {mass} + {own}")
        printer.line(f"{gain} = {own} / after if {own} > 0 else 0.0")
        printer.line(f"{mass}, {own} = after, np.sqrt({share} * before * {gain} / sums[r])")
    with printer.loop("j", _first_column(None)):
        printer.line(f"mean = pointer(design, j * height + {printer.text(_times(first, COUNT))})")
        with printer.block(f"for k in range(1, {states})"), printer.loop("r", COUNT):
            printer.line("gap = mean[k * count + r] - mean[r]")
            printer.line(f"mean[r] += {gain} * gap")
            printer.line(f"mean[k * count + r] = {own} * gap")
        with printer.loop("r", COUNT):
            printer.line("mean[r] = 0.0")


def _add_outer_products(printer: LoopPrinter) -> None:
    """Adds the outer products of the design matrix's rows to the Hessian.

    It does not use BLAS, whose own threads would fight the team's.
    """
    side, matrix = printer.text(_first_column(None)), printer.argument(Node("hessian", ir.REAL))
    square = list(product(range(TILE), repeat=2))
    with printer.block(f"for i in range(0, {side}, {TILE})"), printer.block(f"for j in range(i, {side}, {TILE})"):
        for a, b in square:
            printer.line(f"h{a}{b} = 0.0")
        with printer.block("for k in range(count, height)"):
            for a in range(TILE):
                printer.line(f"left{a}, right{a} = design[(i + {a}) * height + k], design[(j + {a}) * height + k]")
            for a, b in square:
                printer.line(f"h{a}{b} = plus(h{a}{b}, left{a} * right{b})")
        for a, b in square:
            printer.line(f"{matrix}[(i + {a}) * {side} + j + {b}] += h{a}{b}")
