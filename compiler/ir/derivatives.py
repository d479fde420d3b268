"""Forward-mode differentiation with respect to the weights, as a pass from IR to IR.

| op | args | detail | is |
| --- | --- | --- | --- |
| direction | address | a weight's name | that entry of the direction v along which the derivative is taken |
| frozen | a reduction | | its value, with a derivative of 0. A loop over the same steps reads it as a constant |

The result is an expression like any other, so its gradient in reverse mode is the Hessian times v.
"""

from __future__ import annotations

from functools import partial, reduce

from fgc.compiler import ir
from fgc.compiler.ir import Node, densities

_ZERO, _ONE = ir.const(0.0), ir.const(1.0)
_plus, _times, _over, _minus = (partial(ir.apply, op) for op in "+*/-")


def is_flat(node: Node) -> bool:
    """Whether its derivative is 0 by its form. A `real` that reads weights is a comparison."""
    return not node.weighted or node.op in ("real", "direction", "frozen")


def tangent(node: Node) -> Node:
    """The derivative along the direction: the sum over the entries w of `d node / d w * direction[w]`."""
    if is_flat(node):
        return _ZERO
    match node:
        case Node("weight", (address,)):
            return Node("direction", ir.REAL, (address,), node.detail)
        case Node("check", (_, value)):
            return tangent(value)
        case Node("if", (test, then, otherwise)):
            branches = tangent(then), tangent(otherwise)
            return _ZERO if branches == (_ZERO, _ZERO) else ir.choose(test, *branches)
        case Node("neg", (operand,)):
            return ir.apply("neg", tangent(operand))
        case Node("+" | "-", (a, b)):
            return ir.apply(node.op, tangent(a), tangent(b))
    if node.op in ir.REDUCTIONS:
        return _of_reduction(node)
    inner = enumerate(map(tangent, node.args))
    return reduce(_plus, (_times(slope(node, number), part) for number, part in inner if part != _ZERO), _ZERO)


def _of_reduction(node: Node) -> Node:
    steps, body, value = node.args[:-1], node.args[-1], Node("frozen", ir.REAL, (node,))
    if (inner := tangent(body)) == _ZERO:
        return _ZERO
    if node.op == "sum":
        return ir.reduce("sum", steps, inner)
    # An average of the terms' tangents: weighed by the softmax, or evenly over those that attain the extreme.
    share = ir.apply("exp", _minus(body, value)) if node.op == "logsumexp" else _ONE
    steps += (ir.apply(">", share, _ZERO) if node.op == "logsumexp" else ir.apply("==", body, value),)
    return _over(ir.reduce("sum", steps, _times(share, inner)), ir.reduce("sum", steps, share))


def slope(node: Node, number: int) -> Node:
    """The derivative of an operator with respect to its argument of that number."""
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
        case "log_i0e", _:
            return ir.apply("bessel_ratio", a) - 1
        case "bessel_ratio", _:
            return ir.choose(ir.apply("==", a, _ZERO), ir.const(0.5), 1 - node / a - node * node)
        case "log_beta_cdf", 2:
            return ir.apply("exp", densities.beta(b, *node.args[:2]) - node)
        case "Phi", _:
            return ir.apply("exp", densities.normal(a, _ZERO, _ONE))
        case "log_Phi", _:  # the log of a distribution function F has the slope exp(log density - log F)
            return ir.apply("exp", _minus(densities.normal(a, _ZERO, _ONE), node))
        case "log_student_cdf", 1:
            return ir.apply("exp", _minus(densities.student_t(b, a, _ZERO, _ONE), node))
        case "log_gamma_cdf" | "log_gamma_sf", 1:
            ratio = ir.apply("exp", _minus(densities.gamma(b, a, _ONE), node))
            return ratio if node.op == "log_gamma_cdf" else ir.apply("neg", ratio)
    raise AssertionError(f"`{node.op}` has no derivative in argument {number}")
