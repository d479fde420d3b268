"""`fill` in PyTorch, so that autograd is `pull`: numpy works out the addresses, and tensors give the values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgc.base.arrays import AnyIntegers, Flags, Integers, Reals
from fgc.base.errors import ModelError, OptionError
from fgc.base.matrix_functions import MatrixFunction
from fgc.compiler import ir
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.evaluate import Evaluator, Frame, failure
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Factor, Program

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
    # Flat at 0, as in `pull`: a state of probability 0 would send back 0 times infinity.
    "log": lambda x: torch.where(x == 0, -np.inf, torch.where(x == 0, 1.0, x).log()),
    "sqrt": lambda x: torch.where(x == 0, 0.0, torch.where(x == 0, 1.0, x).sqrt()),
    "softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "real": Tensor.double,
    "int": Tensor.double,
    "not": lambda x: x == 0,
    **{name: getattr(torch, name) for name in ("abs", "exp", "sigmoid", "lgamma")},
    **{name: getattr(torch, name) for name in ("log1p", "expm1", "cos", "sin", "tanh")},
    "Phi": lambda x: torch.erfc(-x / 2**0.5) / 2,
    "log_Phi": torch.special.log_ndtr,
    "log_i0e": lambda x: torch.special.i0e(x).log(),
    "log_gamma_cdf": lambda shape, x: torch.special.gammainc(shape, x).log(),
    "log_gamma_sf": lambda shape, x: torch.special.gammaincc(shape, x).log(),
    **dict(zip(ir.COMPARISONS, (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge), strict=True)),
}
_FOLDS = {"sum": "sum", "least": "amin", "greatest": "amax", "all": "amin"}


def differentiable(program: Program, names: frozenset[str]) -> tuple[Compiled, set[str]]:
    """(the program with that real data read as weights are, the data that it still reads on the host)."""

    def as_weight(node: Node) -> Node | None:
        if node.type != ir.REAL:  # no gradient passes through a truth value or an integer
            return node
        if node.op == "load" and node.args[0].op == "data" and node.args[0].detail in names:
            return Node("weight", ir.REAL, node.args[1:], node.args[0].detail)
        return None

    def rewritten(factor: Factor) -> Factor:
        conditional = factor.conditional and replace(factor.conditional, statistics=())
        return replace(factor, body=ir.rewrite(factor.body, as_weight), conditional=conditional)

    refusal = "data that needs a gradient cannot be part of a global factor"
    try:
        compiled = Compiled(program, map(rewritten, program.factors))
    except ModelError as error:
        raise OptionError(refusal, error.span) from None
    for term in compiled.global_terms:
        if term.weight and term.weight.detail in names:
            raise OptionError(refusal, term.factor.span)
    parts = [part for factor in compiled.factors for part in (*factor.steps, factor.body)]
    return compiled, {node.detail for part in parts for node in part.walk() if node.op == "data"}


def _refuse(check: Node) -> Tensor:
    raise failure(check, None, ModelError)


class _Derived(torch.autograd.Function):
    """A function of matrices, on the host. It has one derivative, in reverse mode."""

    @staticmethod
    def forward(context: Any, call: MatrixFunction, matrices: Tensor, keys: Reals) -> Tensor:
        with np.errstate(all="ignore"):
            values, context.reverse = call(matrices.detach().cpu().numpy(), np.arange(len(matrices)), keys)
        return torch.as_tensor(values, device=matrices.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slopes: Tensor) -> tuple[None, Tensor, None]:
        return None, torch.as_tensor(context.reverse(slopes.cpu().numpy()), device=slopes.device), None


def _derived(call: MatrixFunction, matrices: Tensor, keys: Reals) -> Tensor:
    """[matrices, places]"""
    found: Tensor = _Derived.apply(call, matrices, keys)  # type: ignore[no-untyped-call]
    return found.flatten(1)


Formula = Callable[[Mapping[str, Tensor]], Tensor]  # of the flattened tensors, by name


class Filler:
    """theta as a formula, with all its addresses worked out. `cells` leads from data's addresses to its tensor's."""

    def __init__(self, ground: Ground, cells: Mapping[str, Integers], device: torch.device) -> None:
        self.ground, self._cells, self._device = ground, cells, device
        self._terms = []
        for tables in ground.tables:
            entries, addresses, value = tables.entries()
            conditional = tables.recipe.term.factor.conditional
            density = conditional is not None and conditional.child.role == "observed"
            self._terms.append((self._index(addresses), self._formula(tables.evaluator, value, entries), density))

    def theta(self, tensors: Mapping[str, Tensor], *, densities: bool = True) -> Tensor:
        """The scores, filled from the tensors.

        Without `densities`, the `~` of `real` and `int` variables is left out, as it is from Z.
        """
        flat = {name: tensor.double().reshape(-1) for name, tensor in tensors.items()}
        theta = self._zeros(self.ground.size)
        for addresses, formula, density in self._terms:
            if densities or not density:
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
            case Node("derived", (place, matrix, key, _)):
                some, number = frame.alike(matrix, key)
                side, loops = int(np.max(evaluator.value(matrix.args[0].args[1], some), initial=1)), matrix.args[:2]
                entries, keys = (
                    self._formula(evaluator, matrix.args[2], evaluator.through(some, loops)),
                    evaluator.terms(key, some),
                )
                read = self._index(number), self._index(frame.full(evaluator.value(place, frame)))
                shape = some.count * side * side
                return lambda flat: _derived(
                    node.detail.call, entries(flat).expand(shape).reshape(-1, side, side), keys
                )[read]
            case Node("check", (condition, value)) if condition.weighted:
                valid, inner = (self._formula(evaluator, part, frame) for part in (condition, value))
                return lambda flat: inner(flat) if valid(flat).all() else _refuse(node)
            case Node("if", (test, *branches)) if test.weighted:
                decide = self._formula(evaluator, test, frame)
                return lambda flat: self._branched(
                    evaluator, frame.full(decide(flat).detach().cpu().numpy() != 0), branches, frame
                )(flat)
            case Node("check", (condition, value)):
                evaluator.value(node.having(condition, ir.ZERO), frame)
                return self._formula(evaluator, value, frame)
            case Node("if", (test, *branches)):
                return self._branched(evaluator, frame.full(evaluator.value(test, frame)), branches, frame)
        if node.op not in ir.REDUCTIONS:
            if node.op not in _FUNCTIONS:
                raise OptionError("PyTorch lacks the distribution function that this censoring needs", evaluator.span)
            arguments = [self._formula(evaluator, argument, frame) for argument in node.args]
            return lambda flat: _FUNCTIONS[node.op](*(argument(flat) for argument in arguments))
        terms = evaluator.through(frame.marked(), node.args[:-1])
        body, origin, count = (
            self._formula(evaluator, node.args[-1], terms),
            self._index(terms.columns["origin"]),
            frame.count,
        )

        def fold(values: Tensor, how: str) -> Tensor:
            empty = self._zeros(count) + (node.op == "all")
            return empty.scatter_reduce(0, origin, values.double().expand(len(origin)), how, include_self=False)

        def log_sum_exp(values: Tensor) -> Tensor:
            peak = fold(values.detach(), "amax")
            return peak + fold((values - peak[origin]).exp(), "sum").log()

        return lambda flat: log_sum_exp(body(flat)) if node.op == "logsumexp" else fold(body(flat), _FOLDS[node.op])

    def _branched(self, evaluator: Evaluator, holds: Flags, branches: list[Node], frame: Frame) -> Formula:
        """Each branch over just its rows, so that no NaN comes back from the other."""
        rows = [np.flatnonzero(holds), np.flatnonzero(~holds)]
        parts = [(self._formula(evaluator, b, frame.take(r)), len(r)) for b, r in zip(branches, rows, strict=True)]
        order = self._index(np.argsort(np.concatenate(rows)))
        return lambda flat: torch.cat([part(flat).double().expand(count) for part, count in parts])[order]

    def _places(self, addresses: Integers) -> Tensor | slice:
        """A run of addresses is a view, whose gradient is a copy and not a scatter."""
        run = len(addresses) and (np.diff(addresses) == 1).all()
        return slice(int(addresses[0]), int(addresses[-1]) + 1) if run else self._index(addresses)

    def _index(self, values: AnyIntegers) -> Tensor:
        return torch.as_tensor(values.astype(np.int64, copy=False), device=self._device)

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.float64, device=self._device)
