"""The numba module of a model: for each term `fill`, and for one with a weight also `pull`, its transpose.

    fill:  theta[entry] += coefficient * w[address]          pull:  w[address] += coefficient * mu[entry]

A term that is not linear in the weights has its derivative for a `pull`. If it is a `~`, it may also have `tally`,
which adds up the expected statistics for EM.

    fill:  theta[entry] += score(w)                          pull:  g[address] += mu[entry] * d score / d w[address]

Its second derivatives along a direction v of the weights are in a module of their own, which few callers need.

    push:  theta[entry] += d score(w; v)                     curve: g[address] += mu[entry] * d push / d w[address]

Terms of one shape share their kernels.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product

from fgc.compiler import ir
from fgc.compiler.emit.derivatives import backward
from fgc.compiler.emit.printer import Printer
from fgc.compiler.emit.recipe import Recipe
from fgc.compiler.ir import Node
from fgc.compiler.ir.derivatives import tangent

_HEADER = f'''"""Kernels that fgc emitted for one model.

Instance k has its table at `at[k]`. `fill` adds its scores to `theta`; `pull` carries beliefs `mu` back to the gradient
of its weight. `x0, x1, ...` are arrays, or values worked out for each instance beforehand; `s0, s1, ...` are the states
of its variables. Where a score is not linear, `w0, w1, ...` are weights, `g0, g1, ...` their gradients and
`v0, v1, ...` a direction. A kernel returns (the number of a check that failed, the instance), or (-1, -1).
"""

import numpy as np

from fgc.base.jit import kernel
from fgc.base.rows import add_row, entry, fetch_ahead, nothing_pending, settle, sum_row
from fgc.base.special import {", ".join(ir.SPECIAL)}
'''
_NOTHING = ir.const(0.0)
_NESTED_SLOTS = 3  # the states of any earlier slots are decoded from one counter


@dataclass(frozen=True)
class Emitted:
    """One emitted function."""

    name: str
    checks: tuple[Node, ...]  # that it may report
    arrays: tuple[
        tuple[str, str], ...
    ]  # those after the table, as ("w", "log_w", "g", "v", "above" or "below"; a weight)


Kernels = Mapping[str, Emitted]  # of one term: "fill", and perhaps "pull" and "tally"; or "push" and "curve"
_STEMS = {"fill": [], "pull": ["g"], "tally": ["above", "below"], "push": ["v"], "curve": ["v", "g"]}


def emit(recipes: Sequence[Recipe], *, second: bool = False) -> tuple[str, list[Kernels]]:
    """(the module's text, each recipe's kernels). With `second`, they are those of the second derivatives."""
    shapes: dict[tuple[tuple[str, str], ...], tuple[int, dict[str, None]]] = {}  # by the functions' texts
    kernels: list[Kernels] = []
    for recipe in recipes:
        kinds = ["fill", *["pull"] * bool(recipe.address or recipe.weights), *["tally"] * bool(recipe.statistics)]
        kinds = ["push", "curve"] * bool(recipe.weights) if second else kinds
        printed = {kind: (_nonlinear if recipe.weights else _linear)(recipe, kind) for kind in kinds}
        number, comments = shapes.setdefault(
            tuple((kind, text) for kind, (text, _) in printed.items()), (len(shapes), {})
        )
        span = recipe.term.factor.span
        comments["".join(c if c.isprintable() else " " for c in f"# line {span.line}: {span.text[:200]}")] = None
        kernels.append(
            {k: Emitted(f"{k}_{number}", tuple(p.checks), _arrays(recipe, k, p)) for k, (_, p) in printed.items()}
        )
    parts = [_HEADER]
    for texts, (number, comments) in shapes.items():
        parts += ["\n".join([*comments, "@kernel", f"def {kind}_{number}{text}\n"]) for kind, text in texts]
    return "\n\n".join(parts), kernels


def _arrays(recipe: Recipe, kind: str, printer: Printer) -> tuple[tuple[str, str], ...]:
    if weight := recipe.term.weight:
        return (("g" if kind == "pull" else "w", weight.detail),)
    stems = ["w", *_STEMS[kind]]
    counted = {statistic.weight.detail for statistic in recipe.statistics}
    taken = (pair for pair in product(stems, recipe.weights) if kind != "tally" or pair[0] == "w" or pair[1] in counted)
    return (*taken, *product(["log_w"], printer.logged))


def _instances(printer: Printer, recipe: Recipe) -> None:
    """Opens the loop over the instances, and their inner steps."""
    columns = {n: bool(x.indices or x.by_example) for n, x in enumerate(recipe.inputs) if n not in recipe.arrays}
    for number in (number for number, varies in columns.items() if not varies):
        printer.line(f"x{number} = column{number}[0]")
    printer.open("for k in range(max(first, 0), last)")  # LLVM then drops the test for a negative subscript
    for number in (number for number, varies in columns.items() if varies):
        printer.line(f"x{number} = entry(column{number}, k)")
    printer.enter(recipe.inner)


def _function(printer: Printer, recipe: Recipe, arrays: Sequence[str]) -> tuple[str, Printer]:
    """The text from the opening bracket on."""
    inputs = [f"x{n}" if n in recipe.arrays else f"column{n}" for n in range(len(recipe.inputs))]
    parameters = ["first", "last", "at", *arrays, *inputs]
    return "\n".join([f"({', '.join(parameters)}):", *printer.lines, "    return -1, -1"]), printer


def _linear(recipe: Recipe, kind: str) -> tuple[str, Printer]:
    pull = kind == "pull"
    printer, table = Printer(recipe.term.factor.span), "mu" if pull else "theta"
    row = _as_row(recipe)
    summing = row is not None and not pull and _repeats_rows(recipe)
    if summing:
        printer.line("pending = nothing_pending()")
    _instances(printer, recipe)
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
    return _function(printer, recipe, [table, *["w"] * bool(recipe.address)])


def _nonlinear(recipe: Recipe, kind: str) -> tuple[str, Printer]:
    """What is added alike for every state of the last variable, such as a normaliser, is worked out once for them."""
    printer = Printer(recipe.term.factor.span, recipe.weights)
    _instances(printer, recipe)
    last, parts = Node("slot", ir.INT, (), len(recipe.slots) - 1), list(_addends(recipe.coefficient))
    alike = [p for p in parts if recipe.slots and recipe.condition == ir.TRUE and last not in p.walk()]
    common, own = (
        reduce(partial(ir.apply, "+"), some, _NOTHING) for some in (alike, [p for p in parts if p not in alike])
    )
    common, own = (tangent(common), tangent(own)) if kind in ("push", "curve") else (common, own)
    entry, depth = _states(printer, recipe.extents, skip_last=True), len(printer.blocks)
    fills, pulls = kind in ("fill", "push"), kind in ("pull", "curve")
    if fills:
        own = ir.apply("+", own, printer.held(common))
    elif pulls and common.weighted:
        printer.line("total = 0.0")
    if recipe.slots:
        printer.open(f"for {printer.text(last)} in range({printer.text(recipe.extents[-1])})")
        entry += f" + {printer.text(last)}"
    printer.enter([recipe.condition])
    if fills:
        printer.line(f"theta[{entry}] += {printer.text(own)}")
    else:
        printer.line(f"belief = mu[{entry}]")
        printer.open("if belief != 0")  # a state that is ruled out may have an infinite derivative
    if pulls:
        backward(printer, own, Node("local", ir.REAL, (), "belief"))
        if common.weighted:
            printer.line("total += belief")
            printer.close(depth)
            printer.open("if total != 0")
            backward(printer, common, Node("local", ir.REAL, (), "total"))
        printer.close(0)
    for statistic in recipe.statistics if kind == "tally" else ():
        depth = len(printer.blocks)
        printer.enter(statistic.steps)
        address = printer.text(printer.held(statistic.weight.args[0]))
        for stem, value in (("above", statistic.above), ("below", statistic.below)):
            if value != _NOTHING:
                printer.line(f"{printer.array(stem, statistic.weight)}[{address}] += belief * {printer.text(value, 5)}")
        printer.close(depth)
    arrays = [f"{stem}{recipe.weights.index(name)}" for stem, name in _arrays(recipe, kind, printer)]
    return _function(printer, recipe, ["theta" if fills else "mu", *arrays])


def _addends(node: Node) -> Iterator[Node]:
    if node.op in ("+", "-"):
        yield from _addends(node.args[0])
        yield from (part if node.op == "+" else ir.apply("neg", part) for part in _addends(node.args[1]))
    else:
        yield node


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
