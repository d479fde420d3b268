"""`fill` in PyTorch, so that autograd is `pull`: numpy works out the addresses, and tensors give the values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fgc.base.arrays import Array
from fgc.base.errors import ModelError, OptionError
from fgc.compiler import ir
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.ir import Node
from fgc.compiler.program import Program

_FUNCTIONS: Mapping[str, Callable[..., Tensor]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "neg": operator.neg,
    "min": torch.minimum,
    "max": torch.maximum,
    **{name: getattr(torch, name) for name in ("abs", "exp", "log", "sqrt")},
}
_FOLDS = {"sum": "sum", "least": "amin", "greatest": "amax"}


def differentiable(program: Program, names: frozenset[str]) -> tuple[Compiled, set[str]]:
    """(the program with that real data read as weights are, the data that it still reads on the host)."""

    def as_weight(node: Node) -> Node | None:
        if node.type != ir.REAL:  # no gradient passes through a truth value or an integer
            return node
        if node.op == "load" and node.args[0].op == "data" and node.args[0].detail in names:
            return Node("weight", ir.REAL, node.args[1:], node.args[0].detail)
        return None

    compiled = Compiled(
        program, [replace(factor, body=ir.rewrite(factor.body, as_weight)) for factor in program.factors]
    )
    for term in compiled.global_terms:
        if term.coefficient.weighted or (term.weight and term.weight.detail in names):
            raise OptionError("data that needs a gradient cannot be part of a global factor", term.factor.span)
    parts = [part for factor in compiled.factors for part in (*factor.steps, factor.body)]
    return compiled, {node.detail for part in parts for node in part.walk() if node.op == "data"}


Formula = Callable[[Mapping[str, Tensor]], Tensor]  # of the flattened tensors, by name


class Filler:
    """theta as a formula, with all its addresses worked out. `cells` leads from data's addresses to its tensor's."""

    def __init__(self, ground: Ground, cells: Mapping[str, Array], device: torch.device) -> None:
        self.ground, self._cells, self._device = ground, cells, device
        self._terms = []
        for tables in ground.tables:
            entries, addresses, value = tables.entries()
            self._terms.append((self._index(addresses), self._formula(tables.evaluator, value, entries)))

    def theta(self, tensors: Mapping[str, Tensor]) -> Tensor:
        flat = {name: tensor.double().reshape(-1) for name, tensor in tensors.items()}
        theta = self._zeros(self.ground.size)
        for addresses, formula in self._terms:
            theta.scatter_add_(0, addresses, formula(flat).expand(len(addresses)))
        for name, place in self.ground.copies.items():
            theta[place] = flat[name]
        if len(theta) and not theta.detach().max() < np.inf:
            raise ModelError(
                "a factor gives a score of NaN or +inf", hint="look at the network's outputs and the weights"
            )
        return theta

    def _formula(self, evaluator: Evaluator, node: Node, frame: Frame) -> Formula:
        match node:
            case _ if not node.weighted:
                constant = torch.tensor(evaluator.value(node, frame), dtype=torch.float64, device=self._device)
                return lambda _: constant
            case Node("weight", (address,)):
                addresses = frame.full(evaluator.value(address, frame))
                at = self._places(self._cells[node.detail][addresses] if node.detail in self._cells else addresses)
                return lambda flat: flat[node.detail][at] if isinstance(at, slice) else flat[node.detail].gather(0, at)
            case Node("check", (condition, value)):
                evaluator.value(node.having(condition, ir.ZERO), frame)
                return self._formula(evaluator, value, frame)
            case Node("if", (test, *branches)):  # each over just its rows, so that no NaN comes back from the other
                holds = frame.full(evaluator.value(test, frame))
                rows = [np.flatnonzero(holds), np.flatnonzero(~holds)]
                parts = [
                    (self._formula(evaluator, b, frame.take(r)), len(r)) for b, r in zip(branches, rows, strict=True)
                ]
                order = self._index(np.argsort(np.concatenate(rows)))
                return lambda flat: torch.cat([part(flat).expand(count) for part, count in parts])[order]
        if node.op not in _FOLDS:
            arguments = [self._formula(evaluator, argument, frame) for argument in node.args]
            return lambda flat: _FUNCTIONS[node.op](*(argument(flat) for argument in arguments))
        terms = evaluator.through(frame.marked(), node.args[:-1])
        body, origin, count = (
            self._formula(evaluator, node.args[-1], terms),
            self._index(terms.columns["origin"]),
            frame.count,
        )
        return lambda flat: self._zeros(count).scatter_reduce(
            0, origin, body(flat).expand(len(origin)), _FOLDS[node.op], include_self=False
        )

    def _places(self, addresses: Array) -> Tensor | slice:
        """A run of addresses is a view, whose gradient is a copy and not a scatter."""
        run = len(addresses) and (np.diff(addresses) == 1).all()
        return slice(int(addresses[0]), int(addresses[-1]) + 1) if run else self._index(addresses)

    def _index(self, values: Array) -> Tensor:
        return torch.as_tensor(values.astype(np.int64, copy=False), device=self._device)

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.float64, device=self._device)
