"""Nodes to lines of Python that numba compiles. No name or text of the user's gets into them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from fgc.base.errors import LimitError, ModelError, Span
from fgc.compiler import ir
from fgc.compiler.ir import Node

_CALLS = {"int": "int", "real": "np.float64", "abs": "abs", "min": "np.minimum", "max": "np.maximum"}
_CALLS |= {name: f"np.{name}" for name in ("exp", "log", "sqrt", "log1p", "expm1", "cos", "sin", "tanh")}
_CALLS |= {name: name for name in ir.SPECIAL}
_BINDING = {
    "if": 0,
    "not": 1,
    **dict.fromkeys(ir.COMPARISONS, 2),
    "+": 3,
    "-": 3,
    "*": 4,
    "/": 4,
    "//": 4,
    "%": 4,
    "neg": 5,
    "**": 6,
}
_FOLDS = {"sum": "{} + {}", "least": "np.minimum({}, {})", "greatest": "np.maximum({}, {})", "all": "{} & {}"}
_FOLDS["logsumexp"] = "np.logaddexp({}, {})"
_ATOM = 7
_LOOPS = 18  # Python allows 20 nested blocks


class Printer:
    """Expressions come back as text; the statements that they need first are added to `lines`.

    What reads `weights` is worked out once in a block and kept under a name, since its derivatives read it again.
    """

    def __init__(self, span: Span, weights: Sequence[str] = ()) -> None:
        self.logged: dict[str, None] = {}  # the weights whose logarithms it reads from arrays of their own
        self._weights = weights
        self._known: list[dict[Node, str]] = [{}]  # for the function and for each open block
        self.lines: list[str] = []
        self.checks: list[Node] = []  # a kernel returns the number of the one that failed
        self.blocks: list[bool] = []  # those open, and whether each is a loop
        self._span = span
        self._names: dict[object, str] = {}

    def line(self, text: str) -> None:
        self.lines.append("    " * (len(self.blocks) + 1) + text)

    def open(self, header: str) -> None:
        self.line(header + ":")
        self.blocks.append(header.startswith("for "))
        self._known.append({})
        if sum(self.blocks) > _LOOPS or len(self.blocks) > 90:
            raise LimitError(f"this nests more than {_LOOPS} loops, or 90 loops and branches", self._span)

    def close(self, depth: int) -> None:
        if len(self.blocks) > depth and self.lines[-1].endswith(":"):
            self.line("pass")
        del self.blocks[depth:], self._known[depth + 1 :]

    def enter(self, steps: Iterable[Node]) -> None:
        for step in steps:
            if step.op == "loop":
                low, stop = (self.text(end) for end in step.args)
                self.open(f"for {self.text(step.detail)} in range({stop if low == '0' else f'{low}, {stop}'})")
            elif step != ir.TRUE:
                self.open(f"if {self.text(step)}")

    def enter_reduction(self, node: Node) -> None:
        """Opens its steps, after working out any `frozen` reduction over the same steps that it reads."""
        steps = node.args[:-1]
        for part in steps[-1].walk() if steps else ():
            if part.op == "frozen" and part.args[0].args[:-1] == steps[:-1]:
                self.held(part)
        self.enter(steps)

    def text(self, node: Node, binding: int = 0) -> str:
        """The node's source text, in brackets if it binds less tightly than that."""
        if node.weighted:
            return self._kept(node)
        text, own = self._text(node), _BINDING.get(node.op, _ATOM)
        if len(text) > 80:
            return self._stored(text)
        return f"({text})" if own < binding and not text.isidentifier() else text

    def held(self, node: Node, *, fresh: bool = False) -> Node:
        """A node that stands for its present value. Only a `fresh` one may be assigned to."""
        if node.op in ("const", "local") and not fresh:
            return node
        return Node("local", node.type, (), self._stored(self.text(node)) if fresh else self._kept(node))

    def array(self, stem: str, weight: Node) -> str:
        """The name of one of the arrays that have that weight's shape."""
        return f"{stem}{self._weights.index(weight.detail)}"

    def accumulate(self, weight: Node, adjoint: Node) -> None:
        """Prints the addition of the adjoint to that entry of the gradient."""
        self.line(f"{self.array('g', weight)}[{self.text(weight.args[0])}] += {self.text(adjoint)}")

    def _kept(self, node: Node) -> str:
        for known in self._known:
            if node in known:
                return known[node]
        text = self._text(node)
        self._known[-1][node] = name = text if text.isidentifier() else self._stored(text)
        return name

    def _name(self, key: object, letter: str) -> str:
        return self._names.setdefault(key, f"{letter}{sum(name[0] == letter for name in self._names.values())}")

    def _stored(self, text: str) -> str:
        self.line(f"{(name := self._name(object(), 't'))} = {text}")
        return name

    def _text(self, node: Node) -> str:
        match node:
            case Node("const"):
                return _literal(node.detail)
            case Node("input" | "slot"):
                return f"{'x' if node.op == 'input' else 's'}{node.detail}"
            case Node("local"):
                return str(node.detail)
            case Node("weight", (address,)):
                return f"{self.array('w', node)}[{self.text(address)}]"
            case Node("direction", (address,)):
                return f"{self.array('v', node)}[{self.text(address)}]"
            case Node("frozen", (value,)):
                return self.text(value)
            case Node("log", (Node("weight", (address,)) as weight,)):
                self.logged[weight.detail] = None
                return f"{self.array('log_w', weight)}[{self.text(address)}]"
            case Node("index"):
                return self._name(node, "i")
            case Node("load", (array, address)):
                return f"{self.text(array)}[{self.text(address)}]"
            case Node("check", (condition, value)):
                failed = self.text(condition, _ATOM)
                self.line(f"if not {failed}:")
                self.line(f"    return {len(self.checks)}, k")
                self.checks.append(node)
                return self.text(value, _ATOM)
            case Node("if", (test, then, otherwise)):
                return self._conditional(test, then, otherwise)
            case Node("not" | "neg", (operand,)):
                return f"{'not ' if node.op == 'not' else '-'}{self.text(operand, _ATOM)}"
        if node.op in _CALLS:
            return f"{_CALLS[node.op]}({', '.join([self.text(argument) for argument in node.args])})"
        if node.op in _BINDING:
            own = _BINDING[node.op]
            left = self.text(node.args[0], own + (own not in (3, 4)))
            return f"{left} {node.op} {self.text(node.args[1], own + 1)}"
        if node.op in _FOLDS:
            return self._reduction(node)
        raise ModelError(
            "the length in a text function cannot be an index of a reduction over a variable's labels", self._span
        )

    def _conditional(self, test: Node, then: Node, otherwise: Node) -> str:
        condition, name, depth, mark = self.text(test, 1), self._name(object(), "t"), len(self.blocks), len(self.lines)
        texts = []
        for header, branch in ((f"if {condition}", then), ("else", otherwise)):
            self.open(header)
            texts.append(self.text(branch, 1))
            self.line(f"{name} = {texts[-1]}")
            self.close(depth)
        if len(self.lines) > mark + 4:
            return name
        del self.lines[mark:]
        if otherwise == ir.FALSE or then == ir.TRUE:
            return f"{condition} and {texts[0]}" if otherwise == ir.FALSE else f"{condition} or {texts[1]}"
        return f"{texts[0]} if {condition} else {texts[1]}"

    def _reduction(self, node: Node) -> str:
        zero, far = (0.0, math.inf) if node.type == ir.REAL else (0, 2**63 - 1)
        name = self._stored(
            _literal({"sum": zero, "logsumexp": -far, "least": far, "greatest": -far, "all": True}[node.op])
        )
        depth = len(self.blocks)
        self.enter_reduction(node)
        self.line(f"{name} = {_FOLDS[node.op].format(name, self.text(node.args[-1], _ATOM))}")
        self.close(depth)
        return name


def _literal(value: float) -> str:
    text = repr(value).replace("inf", "np.inf").replace("nan", "np.nan")
    return f"({text})" if text.startswith("-") else text
