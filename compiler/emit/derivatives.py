"""Reverse-mode differentiation of a score with respect to the weights, as lines of a kernel.

The adjoint of a node is d(result) / d(node). Each node hands its adjoint, times the partial derivative, down to the
arguments that read weights; a weight adds its own to the gradient. A branch or a loop is run again on the way down.
"""

from __future__ import annotations

from functools import partial

from fgc.compiler import ir
from fgc.compiler.emit.printer import Printer
from fgc.compiler.ir import Node
from fgc.compiler.ir.derivatives import is_flat, slope

_ZERO = ir.const(0.0)
_times, _minus = (partial(ir.apply, op) for op in "*-")


def backward(printer: Printer, node: Node, adjoint: Node) -> None:
    """Prints `gradient[address] += adjoint * d node / d weight[address]` for each weight that the node reads."""
    if is_flat(node):
        return
    depth = len(printer.blocks)
    match node:
        case Node("weight"):
            printer.accumulate(node, adjoint)
        case Node("check", (_, value)):
            backward(printer, value, adjoint)
        case Node("if", (test, then, otherwise)):
            adjoint, holds = printer.held(adjoint), printer.held(test)
            for condition, branch in ((holds, then), (ir.apply("not", holds), otherwise)):
                if not is_flat(branch):
                    printer.enter([condition])
                    backward(printer, branch, adjoint)
                    printer.close(depth)
        case Node("sum", (*_, body)):
            adjoint = printer.held(adjoint)
            printer.enter_reduction(node)
            backward(printer, body, adjoint)
        case Node("logsumexp", (*steps, body)):
            adjoint, total = printer.held(adjoint), printer.held(node)
            printer.enter(steps)
            share = printer.held(ir.apply("exp", _minus(body, total)))
            printer.enter([ir.apply(">", share, _ZERO)])
            backward(printer, body, _times(adjoint, share))
        case Node("least" | "greatest", (*steps, body)):  # the first term that attains it takes all
            left, extreme = printer.held(adjoint, fresh=True), printer.held(node)
            printer.enter([*steps, ir.apply("==", body, extreme)])
            backward(printer, body, left)
            printer.line(f"{printer.text(left)} = 0.0")
        case _:
            adjoint = printer.held(adjoint)
            for number, argument in enumerate(node.args):
                if not is_flat(argument):
                    backward(printer, argument, _times(adjoint, slope(node, number)))
    printer.close(depth)
