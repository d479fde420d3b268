"""The numba module of a model: for each term `fill`, and for one with a weight also `pull`, its transpose.

    fill:  theta[entry] += coefficient * w[address]          pull:  w[address] += coefficient * mu[entry]

Terms of one shape share their kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from fgc.compiler import ir
from fgc.compiler.emit.printer import Printer
from fgc.compiler.emit.recipe import Recipe
from fgc.compiler.ir import Node

_HEADER = '''"""Kernels that fgc emitted for one model.

Instance k has its table at `at[k]`. `fill` adds its scores to `theta`; `pull` carries beliefs `mu` back to the gradient
of its weight. `x0, x1, ...` are arrays, or values worked out for each instance beforehand; `s0, s1, ...` are the states
of its variables. A kernel returns (the number of a check that failed, the instance), or (-1, -1).
"""

import numpy as np

from fgc.base.jit import kernel
from fgc.base.rows import add_row, entry, fetch_ahead, nothing_pending, settle, sum_row
'''
_NESTED_SLOTS = 3  # the states of any earlier slots are decoded from one counter


@dataclass(frozen=True)
class Kernels:
    """The names of one term's functions, and the checks that they may report."""

    fill: str
    pull: str
    checks: tuple[Node, ...]


def emit(recipes: Sequence[Recipe]) -> tuple[str, list[Kernels]]:
    shapes: dict[str, tuple[int, str | None, dict[str, None]]] = {}  # by fill's text: its number, pull's text, comments
    kernels = []
    for recipe in recipes:
        fill, checks = _function(recipe, pull=False)
        pull = _function(recipe, pull=True)[0] if recipe.address else None
        number, _, comments = shapes.setdefault(fill, (len(shapes), pull, {}))
        span = recipe.term.factor.span
        comments["".join(c if c.isprintable() else " " for c in f"# line {span.line}: {span.text[:200]}")] = None
        kernels.append(Kernels(f"fill_{number}", f"pull_{number}", checks))
    parts = [_HEADER]
    for fill, (number, pull, comments) in shapes.items():
        for name, text in (("fill", fill), ("pull", pull)):
            parts += ["\n".join([*comments, "@kernel", f"def {name}_{number}{text}\n"])] if text else []
    return "\n\n".join(parts), kernels


def _function(recipe: Recipe, *, pull: bool) -> tuple[str, tuple[Node, ...]]:
    """From the opening bracket on."""
    printer, table = Printer(recipe.term.factor.span), "mu" if pull else "theta"
    row = _as_row(recipe)
    summing = row is not None and not pull and _repeats_rows(recipe)
    if summing:
        printer.line("pending = nothing_pending()")
    columns = {n: bool(x.indices or x.by_example) for n, x in enumerate(recipe.inputs) if n not in recipe.arrays}
    for number in (number for number, varies in columns.items() if not varies):
        printer.line(f"x{number} = column{number}[0]")
    printer.open("for k in range(max(first, 0), last)")  # LLVM then drops the test for a negative subscript
    for number in (number for number, varies in columns.items() if varies):
        printer.line(f"x{number} = entry(column{number}, k)")
    printer.enter(recipe.inner)
    entry = _states(printer, recipe.extents, skip_last=row is not None)
    printer.enter([recipe.condition])
    if row:
        coefficient, array, address = (printer.text(part) if part else "w" for part in row)
        ends = [f"{table}, {entry}", f"{array}, {address}"]
        if row[2].op == "input" and any(part.op == "row" for part in recipe.inputs[row[2].detail].walk()):
            printer.line(f"fetch_ahead({array}, column{row[2].detail}, k, {printer.text(recipe.extents[-1])})")
        arguments = ", ".join([*(ends[::-1] if pull else ends), coefficient, printer.text(recipe.extents[-1])])
        printer.line(f"pending = sum_row(pending, {arguments})" if summing else f"add_row({arguments})")
    elif recipe.address:
        times = "" if recipe.coefficient == ir.const(1.0) else f"{printer.text(recipe.coefficient, 4)} * "
        ends = [f"{table}[{entry}]", f"w[{printer.text(recipe.address)}]"]
        printer.line(f"{ends[pull]} += {times}{ends[not pull]}")
    else:
        printer.line(f"theta[{entry}] += {printer.text(recipe.coefficient)}")
    if summing:
        printer.close(0)
        printer.line("settle(pending, theta)")
    inputs = [f"x{n}" if n in recipe.arrays else f"column{n}" for n in range(len(recipe.inputs))]
    parameters = ["first", "last", "at", table, *["w"] * bool(recipe.address), *inputs]
    return "\n".join([f"({', '.join(parameters)}):", *printer.lines, "    return -1, -1"]), tuple(printer.checks)


def _states(printer: Printer, extents: tuple[Node, ...], *, skip_last: bool) -> str:
    """Opens the loops over the states, and returns the entry that they reach."""
    decoded, entry = extents[:-_NESTED_SLOTS], ir.ZERO
    if decoded:
        counter = ir.index("")
        printer.enter([ir.loop(counter, ir.ZERO, reduce(partial(ir.apply, "*"), decoded))])
        printer.line(f"rest = {printer.text(entry := counter)}")
        for slot in reversed(range(len(decoded))):
            printer.line(f"rest, s{slot} = divmod(rest, {printer.text(extents[slot])})")
    for slot in range(len(decoded), len(extents)):
        entry = entry if entry == ir.ZERO else ir.apply("*", entry, extents[slot])
        if slot < len(extents) - skip_last:
            printer.open(f"for s{slot} in range({printer.text(extents[slot])})")
            entry = ir.apply("+", entry, Node("slot", ir.INT, (), slot))
    return "at[k]" if entry == ir.ZERO else f"at[k] + {printer.text(entry, 3)}"


def _repeats_rows(recipe: Recipe) -> bool:
    """Whether it adds to one variable's scores several times in turn: over a window, a bag or dense features."""
    loops = [step.detail for step in recipe.term.steps if step.op == "loop"]
    return recipe.own and bool(loops) and loops[-1] not in recipe.slots[0].indices


def _as_row(recipe: Recipe) -> tuple[Node, Node | None, Node] | None:
    """(coefficient, array, address) if the last state only walks along a row of the weight (None) or of real data."""
    last = Node("slot", ir.INT, (), len(recipe.slots) - 1)
    coefficient, array, address = recipe.coefficient, None, recipe.address
    if address is None and coefficient.op == "load":
        coefficient, (array, address) = ir.const(1.0), coefficient.args
    if address is None or not (address == last or (address.op == "+" and address.args[1] == last)):
        return None
    address = ir.ZERO if address == last else address.args[0]
    if any(last in part.walk() for part in (coefficient, address, recipe.condition)):
        return None
    return coefficient, array, address
