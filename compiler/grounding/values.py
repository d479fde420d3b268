"""Scores in numpy, for several sets of weights at once: the column "candidate" of a frame says which."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fgc.base.arrays import Reals
from fgc.compiler import ir
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Factor


class Values(Evaluator):
    """Weights and directions are [candidates or 1, stored entries]. A label that is not known is an arbitrary one."""

    def __init__(
        self, inputs: Inputs, weights: Mapping[str, Reals], directions: Mapping[str, Reals] | None = None
    ) -> None:
        super().__init__(inputs)
        self._arrays = {"weight": weights, "direction": directions or {}}

    def instances(self, factor: Factor) -> Frame:
        return self.through(self.examples(), factor.steps)

    def _special(self, node: Node, frame: Frame) -> Any:
        if node.op in self._arrays:
            each = self._arrays[node.op][node.detail]
            return each[frame.columns["candidate"] if len(each) > 1 else 0, self.value(node.args[0], frame)]
        if node.op == "state":
            return self._label(node, frame)
        if node.op == "frozen" or (node.op == "check" and node.args[0].weighted):
            return self.value(node.args[-1], frame)
        weighted = node.op in ir.REDUCTIONS and node.weighted  # which differs between candidates
        return self._reduced(node, frame) if weighted else super()._special(node, frame)

    def _label(self, state: Node, frame: Frame) -> Any:
        cell, example = self.value(state.args[0], frame), frame.columns["example"]
        mixed = (
            np.asarray(cell, np.int64) * 40503 + np.asarray(example, np.int64) * 30011 + len(state.detail.name)
        ) % 65521
        label = mixed * mixed % 65521 % self.value(ir.count(state.detail.type), frame)
        if (column := self.inputs.batch.columns.get(state.detail.name)) is None:
            return label
        known = column.values[column.start[example] + cell]
        return np.where(known >= 0, known, label)
