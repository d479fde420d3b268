"""The printer of a whole query: its arguments, its workspace, and expressions in a form that LLVM vectorises."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

from fgc.base.errors import Span
from fgc.compiler import ir
from fgc.compiler.emit.printer import Printer
from fgc.compiler.ir import Node
from fgc.compiler.ir.derivatives import is_flat

_SPARE = 8  # entries after each array of the workspace: a vector may be read or written from its last
_MOST_REGISTERS = 512
_LEAVES = ("const", "index", "argument", "local")
_STEMS = {"weights": "w", "direction": "v", "gradient": "g", "data": "x", "sizes": "size", "starts": "start"}


class Status(IntEnum):
    """What an emitted query returns. Or else it needs a workspace of so many entries, and returns minus that."""

    DONE = 0
    UNDEFINED = 1  # a score is NaN or +inf, or a value is out of its range
    OUT_OF_RANGE = 2  # a subscript is
    UNDERFLOW = 3  # scaled products may have lost a state that matters, which logarithms would not


@dataclass(frozen=True)
class Derived:
    """The detail of a `weight` node that reads an array of the workspace, and has another for its gradient.

    That is "" for an array of constants, which is read by `load`.
    """

    values: str
    gradient: str


@dataclass(frozen=True)
class Output:
    """The detail of a `weight` node that has only a gradient, which is a result: "above", "below" or "marginals"."""

    kind: str
    name: str


@dataclass(frozen=True)
class _Invariant:
    """The detail of a `weight` node that stands for a variable, with another in which its gradient is summed."""

    value: str
    gradient: str


def local(name: str, kind: ir.Type = ir.INT) -> Node:
    return Node("local", kind, (), name)


class LoopPrinter(Printer):
    """A failed check of a subscript returns at once. One of a value clears `sound`, and so leaves the loop whole."""

    def __init__(self, span: Span) -> None:
        super().__init__(span)
        self.arguments: dict[Node, str] = {}  # in the order of the signature
        self.in_rows = False  # whether the open loop is to be vectorised, so that it can call no library
        self.arrays: set[Node] = set()
        self.workspace: list[str] = []  # the lines that divide it
        self._allocated: set[str] = set()
        self.invariants: dict[Node, Node] = {}  # those that `hoisted` took out and that have a gradient

    def name(self, node: Node, name: str) -> None:
        """Prints an index under that name."""
        self._names[node] = name

    def bind(self, name: str, node: Node) -> Node:
        """Within the open block, the node is printed as a variable of that name."""
        if node.op in _LEAVES:
            return node
        self.line(f"{name} = {self.text(node)}")
        self._known[-1][node] = name
        return node

    def argument(self, node: Node, *, array: bool = True) -> str:
        if array:
            self.arrays.add(node)
        stem = _STEMS.get(node.op, node.op if node.op.isalpha() and array else "a" if array else "c")
        taken = sum(name.rstrip("0123456789") == stem for name in self.arguments.values())
        return self.arguments.setdefault(node, f"{stem}{taken}")

    def allocate(self, name: str, size: Node, *, small: bool = False) -> str:
        """An array of reals that lasts for the call. A `small` one goes on the stack if its size is a constant."""
        if name in self._allocated:
            return name
        self._allocated.add(name)
        if small and size.op == "const" and size.detail <= _MOST_REGISTERS:
            self.workspace.append(f"{name} = registers({size.detail + _SPARE})")
            return name
        mark = len(self.lines)
        length = self._whole(size)
        assert len(self.lines) == mark
        self.workspace.append(f"{name}, used = pointer(work, used), used + ({length} + {2 * _SPARE - 1} & -{_SPARE})")
        return name

    def define(self, name: str, size: Node) -> Node:
        """Stands for a size that is the same throughout the call. A constant stays as it is."""
        if size.op in _LEAVES:
            return size
        self.workspace.append(f"{name} = {self._whole(size)}")
        return local(name)

    def _whole(self, node: Node) -> str:
        """An integer of arguments and constants, on one line and with no variable of the body."""
        if node.op in _LEAVES:
            return self._text(node)
        a, b = map(self._whole, node.args)
        return f"{node.op}({a}, {b})" if node.op in ("min", "max") else f"({a} {node.op} {b})"

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        depth = len(self.blocks)
        self.open(header)
        yield
        self.close(depth)

    @contextmanager
    def loop(self, name: str, count: Node) -> Iterator[Node]:
        """Yields the counter, which is just 0 if that is its only value."""
        if count == ir.ONE:
            yield ir.ZERO
            return
        with self.block(f"for {name} in range({self.text(count)})"):
            yield local(name)

    def comment(self, text: str) -> None:
        self.line("# " + "".join(c if c.isprintable() else " " for c in text))

    def text(self, node: Node, binding: int = 0) -> str:
        for known in self._known:
            if node in known:
                return known[node]
        return super().text(node, binding)

    def accumulate(self, weight: Node, adjoint: Node) -> None:
        target, amount = weight.detail, self.text(adjoint)
        if isinstance(target, _Invariant):
            self.line(f"{target.gradient}_row = plus({target.gradient}_row, {amount})")
        else:
            self.line(f"{self.array('g', weight)}[{self.text(weight.args[0])}] += {amount}")

    def array(self, stem: str, weight: Node) -> str:
        target = weight.detail
        if isinstance(target, Derived):
            return target.values if stem == "w" else target.gradient
        if isinstance(target, Output):
            return self.argument(Node(target.kind, ir.REAL, (), target.name))
        return self.argument(Node("weights" if stem == "w" else "gradient", ir.REAL, (), target))

    def enter_reduction(self, node: Node) -> None:
        for part in (part for each in node.args for part in each.walk()):
            if part.op == "frozen" and part.indices <= node.indices:
                self.held(part)
        self.enter(node.args[:-1])

    def hoisted(self, node: Node, fixed: frozenset[Node], *, guarded: bool, flat: bool) -> Node:
        """The node, with each part that reads only the `fixed` indices worked out now, before the loop that follows.

        A node that is `guarded` may never be reached, so its checks stay. One that is `flat` gets no gradient.
        """
        if node.op in _LEAVES:
            return node
        flat = flat or is_flat(node) or node.type != ir.REAL
        if node.op != "loop" and node.indices <= fixed and not (guarded and node.fallible):
            if flat:
                return self.held(node)
            outputs = any(isinstance(part.detail, Output) for part in node.walk())  # which have no value to read
            value = "0.0" if outputs else self.text(self.held(node))
            if node not in self.invariants:
                self.invariants[node] = Node("weight", ir.REAL, (ir.ZERO,), _Invariant(value, self._stored("0.0")))
            return self.invariants[node]
        if node.op == "/" and (divisor := node.args[1]).weighted and divisor.indices <= fixed and not divisor.fallible:
            node = Node("*", ir.REAL, (node.args[0], Node("/", ir.REAL, (ir.const(1.0), divisor))))
        branches = node.op == "if" or node.op in ir.REDUCTIONS
        parts = enumerate(node.args)
        return node.having(
            *[self.hoisted(a, fixed, guarded=guarded or (branches and at > 0), flat=flat) for at, a in parts]
        )

    def taken_invariants(self) -> list[tuple[Node, Node]]:
        """(each part that was hoisted with a gradient, the variable that holds that), which are then forgotten."""
        found, self.invariants = self.invariants, {}
        return [(node, local(leaf.detail.gradient, ir.REAL)) for node, leaf in found.items()]

    def _text(self, node: Node) -> str:
        match node:
            case Node("argument"):
                return self.argument(node.detail, array=False)
            case Node("load", (array, address)):
                name = self.argument(array.detail) if array.op == "argument" else self.text(array)
                return (
                    f"({name}[{self.text(address)}] != 0)" if node.type == ir.BOOL else f"{name}[{self.text(address)}]"
                )
            case Node("weight") if isinstance(node.detail, _Invariant):
                return node.detail.value
            case Node("check", (condition, value)) if node.type == ir.REAL:
                self.line(f"sound &= {self.text(condition)}")
                return self.text(value, 7)
            case Node("check", (condition, value)):
                self.line(f"if not {self.text(condition, 7)}:")
                self.line("    return OUT_OF_RANGE")
                return self.text(value, 7)
            case Node("exp" | "log" | "log1p", (operand,)):
                return f"{'math.' * (not self.in_rows)}{node.op}({self.text(operand)})"
            case Node("min" | "max", (a, b)) if node.type != ir.REAL:
                return f"{node.op}({self.text(a)}, {self.text(b)})"
            case Node("sum" | "logsumexp") if node.type == ir.REAL:
                return self._summed(node)
        return super()._text(node)

    def _summed(self, node: Node) -> str:
        """A logsumexp takes two passes: for the highest term, and for the sum of the others over it."""
        depth, peak = len(self.blocks), None
        if node.op == "logsumexp":
            peak = self._stored("-1e308")
            self.enter_reduction(node)
            term = self.text(node.args[-1])
            self.line(f"{peak} = {term} if {term} > {peak} else {peak}")
            self.close(depth)
        total = self._stored("0.0")
        self.enter_reduction(node)
        term = self.text(node.args[-1], 4)
        self.line(f"{total} = plus({total}, {f'exp({term} - {peak})' if peak else term})")
        self.close(depth)
        return self._stored(f"{peak} + log({total})") if peak else total
