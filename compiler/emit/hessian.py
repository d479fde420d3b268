"""The whole Hessian of log Z on a plate whose scores are linear in the weights, in one pass.

    H = sum over rows of share * sum over states k of p[k] * outer(f[k] - mean f, f[k] - mean f)

f[k] is the gradient of that state's score: a row of the design matrix. States join a running mean one at a time, and
each but the first adds one outer product (West, 1979). So nothing large is subtracted, and a feature that is the same
in all states gives exactly 0.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from fgc.compiler import ir
from fgc.compiler.emit import stages
from fgc.compiler.emit.arguments import argument
from fgc.compiler.emit.loops import Derived, LoopPrinter, local
from fgc.compiler.emit.recurrences import cell
from fgc.compiler.emit.stages import BEGIN, COUNT, Stage
from fgc.compiler.ir import Node

TILE = 4  # the side of the squares of H that are summed in registers
_DESIGN = Derived("design", "design")  # [columns, states, the rows of a block]


def _first_column(weight: str | None) -> Node:
    """Of the weights end to end. That of None is the side of H, which is a multiple of TILE."""
    return argument(Node("columns", ir.INT, (), weight))


def add_hessian(printer: LoopPrinter, stage: Stage, share: str) -> None:
    """To the squares on and above the diagonal. The stage holds exp(score), and `sums` the total of each row r."""
    assert stage.rows
    side, states = _first_column(None), printer.text(stage.size, 5)
    printer.allocate("design", ir.apply("*", side, stage.room))
    printer.line(f"height = {states} * count")
    with printer.block(f"for k in range({printer.text(side)} * height)"):
        printer.line("design[k] = 0.0")
    place = stages.flattened([*stage.axes, (ir.apply("-", stage.rows.index, BEGIN), COUNT)])

    def in_design(node: Node) -> Node | None:
        if node.op != "weight":
            return None
        column = ir.apply("+", _first_column(node.detail), node.args[0])
        return Node("weight", ir.REAL, (ir.apply("+", ir.apply("*", column, local("height")), place),), _DESIGN)

    scores = [replace(score, value=ir.rewrite(score.value, in_design)) for score in stage.scores]
    stages.pull(printer, stage, scores, ir.const(1.0))
    _centre(printer, stage, share)
    _add_outer_products(printer)


def _centre(printer: LoopPrinter, stage: Stage, share: str) -> None:
    """Leaves the mean at the first state, and at the others the vectors whose outer products add up to H."""
    gains, states = printer.allocate("gains", stage.room), printer.text(stage.size)
    mass, own, gain = (
        cell(printer, stage, state, local("r"), array)
        for state, array in ((ir.ZERO, None), (local("k"), None), (local("k"), gains))
    )
    with printer.block(f"for k in range(1, {states})"), printer.loop("r", COUNT):
        printer.line(f"before, after = {mass}, {mass} + {own}")
        printer.line(f"{gain} = {own} / after if {own} > 0 else 0.0")
        printer.line(f"{mass}, {own} = after, np.sqrt({share} * before * {gain} / sums[r])")
    with printer.loop("j", _first_column(None)), printer.block(f"for k in range(1, {states})"):
        printer.line("mean, features = pointer(design, j * height), pointer(design, j * height + k * count)")
        with printer.loop("r", COUNT):
            printer.line("gap = features[r] - mean[r]")
            printer.line(f"mean[r] += {gain} * gap")
            printer.line(f"features[r] = {own} * gap")


def _add_outer_products(printer: LoopPrinter) -> None:
    """Not by BLAS, whose own threads would fight the team's."""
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
