"""Reverse-mode differentiation of a score with respect to the weights, as lines of a kernel.

The adjoint of a node is d(result) / d(node). Each node hands its adjoint, times the partial derivative, down to the
arguments that read weights; a weight adds its own to the gradient. A branch or a loop is run again on the way down.
"""

from __future__ import annotations

from functools import partial

from fgc.compiler import ir
from fgc.compiler.emit.printer import Printer
from fgc.compiler.ir import Node, densities

_ZERO, _ONE = ir.const(0.0), ir.const(1.0)
_times, _over, _minus = (partial(ir.apply, op) for op in "*/-")


def backward(printer: Printer, node: Node, adjoint: Node) -> None:
    """Prints `gradient[address] += adjoint * d node / d weight[address]` for each weight that the node reads."""
    if not node.weighted or node.op == "real":  # of a comparison, which is flat
        return
    depth = len(printer.blocks)
    match node:
        case Node("weight", (address,)):
            printer.line(f"{printer.array('g', node)}[{printer.text(address)}] += {printer.text(adjoint)}")
        case Node("check", (_, value)):
            backward(printer, value, adjoint)
        case Node("if", (test, then, otherwise)):
            adjoint, holds = printer.held(adjoint), printer.held(test)
            for condition, branch in ((holds, then), (ir.apply("not", holds), otherwise)):
                if branch.weighted:
                    printer.enter([condition])
                    backward(printer, branch, adjoint)
                    printer.close(depth)
        case Node("sum", (*steps, body)):
            adjoint = printer.held(adjoint)
            printer.enter(steps)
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
                if argument.weighted:
                    backward(printer, argument, _times(adjoint, _partial(node, number)))
    printer.close(depth)


def _partial(node: Node, number: int) -> Node:
    """With respect to that argument."""
    a, b = node.args[0], node.args[-1]
    match node.op, number:
        case ("+", _) | ("-", 0):
            return _ONE
        case ("-", 1) | ("neg", _):
            return ir.const(-1.0)
        case "*", _:
            return a if number else b
        case "/", _:
            return ir.apply("neg", _over(node, b)) if number else _over(_ONE, b)
        case "**", 0:
            return ir.choose(ir.apply("==", b, _ZERO), _ZERO, _times(b, ir.apply("**", a, _minus(b, _ONE))))
        case "**", 1:
            return ir.choose(ir.apply("==", node, _ZERO), _ZERO, _times(node, ir.apply("log", a)))
        case "abs", _:
            return _minus(ir.real(ir.apply(">", a, _ZERO)), ir.real(ir.apply("<", a, _ZERO)))
        case "min" | "max", _:
            first = ir.apply("<=" if node.op == "min" else ">=", a, b)
            return ir.real(ir.apply("not", first) if number else first)
        case "exp", _:
            return node
        case "log", _:
            return _over(_ONE, a)
        case "sqrt", _:  # as for `abs`, 0 where there is no slope: a score may be flat at 0 in some states
            return ir.choose(ir.apply("==", node, _ZERO), _ZERO, _over(ir.const(0.5), node))
        case "sigmoid", _:
            return _times(node, ir.apply("sigmoid", ir.apply("neg", a)))
        case "softplus", _:
            return ir.apply("sigmoid", a)
        case "log1p", _:
            return _over(_ONE, ir.apply("+", _ONE, a))
        case "expm1", _:
            return ir.apply("exp", a)
        case "cos", _:
            return ir.apply("neg", ir.apply("sin", a))
        case "sin", _:
            return ir.apply("cos", a)
        case "tanh", _:
            return _minus(_ONE, _times(node, node))
        case "lgamma", _:
            return ir.apply("digamma", a)
        case "digamma", _:
            return ir.apply("polygamma", _ONE, a)
        case "polygamma", 1:
            return ir.apply("polygamma", ir.apply("+", a, _ONE), b)
        case "Phi", _:
            return ir.apply("exp", densities.normal(a, _ZERO, _ONE))
        case "log_Phi", _:  # the log of a distribution function F has the slope exp(log density - log F)
            return ir.apply("exp", _minus(densities.normal(a, _ZERO, _ONE), node))
        case "log_student_cdf", 1:
            return ir.apply("exp", _minus(densities.student_t(b, a, _ZERO, _ONE), node))
        case "log_gamma_cdf" | "log_gamma_sf", 1:
            slope = ir.apply("exp", _minus(densities.gamma(b, a, _ONE), node))
            return slope if node.op == "log_gamma_cdf" else ir.apply("neg", slope)
    raise AssertionError(f"`{node.op}` has no derivative in argument {number}")
