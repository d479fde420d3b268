"""`fill` in PyTorch, so that autograd is `pull`: numpy works out the addresses, and tensors give the values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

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


class Filler:
    """`cells` leads from a name's addresses to places in its tensor, where they differ."""

    def __init__(self, tensors: Mapping[str, Tensor], cells: Mapping[str, Array], device: torch.device) -> None:
        self._tensors, self._cells, self._device = tensors, cells, device

    def theta(self, ground: Ground) -> Tensor:
        theta = torch.zeros(ground.size, dtype=torch.float64, device=self._device)
        for tables in ground.tables:
            entries, addresses, value = tables.entries()
            theta.index_add_(
                0, self._index(addresses), self._value(tables.evaluator, value, entries).expand(entries.count)
            )
        for name, place in ground.copies.items():
            theta[place] = self._tensors[name].reshape(-1)
        if len(theta) and not theta.detach().max() < np.inf:
            raise ModelError(
                "a factor gives a score of NaN or +inf", hint="look at the network's outputs and the weights"
            )
        return theta

    def _index(self, values: Array) -> Tensor:
        return torch.as_tensor(values.astype(np.int64, copy=False), device=self._device)

    def _value(self, evaluator: Evaluator, node: Node, frame: Frame) -> Tensor:
        match node:
            case _ if not node.weighted:
                return torch.tensor(evaluator.value(node, frame), dtype=torch.float64, device=self._device)
            case Node("weight", (address,)):
                at = frame.full(evaluator.value(address, frame))
                at = self._cells[node.detail][at] if node.detail in self._cells else at
                return self._tensors[node.detail].reshape(-1).index_select(0, self._index(at)).double()
            case Node("check", (condition, value)):
                evaluator.value(node.having(condition, ir.ZERO), frame)
                return self._value(evaluator, value, frame)
            case Node("if", (test, then, otherwise)):
                holds, result = frame.full(evaluator.value(test, frame)), self._zeros(frame)
                for rows, branch in ((np.flatnonzero(holds), then), (np.flatnonzero(~holds), otherwise)):
                    result[self._index(rows)] = self._value(evaluator, branch, frame.take(rows))
                return result
        if node.op not in _FOLDS:
            return _FUNCTIONS[node.op](*(self._value(evaluator, argument, frame) for argument in node.args))
        terms = evaluator.through(frame.marked(), node.args[:-1])
        values = self._value(evaluator, node.args[-1], terms).expand(terms.count)
        return self._zeros(frame).scatter_reduce(
            0, self._index(terms.columns["origin"]), values, _FOLDS[node.op], include_self=False
        )

    def _zeros(self, frame: Frame) -> Any:
        return torch.zeros(frame.count, dtype=torch.float64, device=self._device)
