"""The distribution of a number in each state of the hidden variable that it depends on, over some examples.

Where its `~` reads data or other variables too, a component is the mean of the entries' own distributions, each by
the probability of that state there. Other hidden parents have their likeliest labels, or their posterior centres.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fgc.base.arrays import Integers, Reals, offsets
from fgc.base.errors import DataError
from fgc.compiler import ir
from fgc.compiler.batch import Batch, Column
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.grounding.keys import Keys
from fgc.compiler.ir import Node
from fgc.compiler.ir.families import FAMILIES
from fgc.compiler.ir.program import Conditional, Program
from fgc.compiler.schema import Field
from fgc.runtime.predictive.readings import as_data, entrywise, require_families

_ENTRIES = 400  # that a component is averaged over, at most


def state_of(program: Program, name: str, batch: Batch) -> Field:
    """The variable with labels that the `~` of that number reads most, of those that the examples hide if any."""
    own = (each for each in program.conditionals if each.child.name == name)
    reads = Counter(p.detail for each in own for part in each.arguments for p in part.walk() if p.op == "state")
    if not reads:
        raise DataError(f"the distribution of `{name}` depends on no state, so it has no components")
    found: Field = max(reads, key=lambda field: (field.name not in batch.columns, reads[field]))
    return found


@dataclass(frozen=True, eq=False)
class _Entries:
    """The instances of one `~` whose child has a value."""

    conditional: Conditional
    frame: Frame
    cells: Integers  # of the child, among those of all examples
    slot: Node  # the reading of the state
    states: Integers  # the state's cells


class Mixture:
    """`beliefs` is [cells of the state, its labels]. `decoded` has the positions of every variable with labels."""

    def __init__(
        self,
        program: Program,
        name: str,
        state: Field,
        inputs: tuple[Batch, Mapping[str, Keys], Weights],
        beliefs: Reals,
        decoded: Mapping[str, Integers],
    ) -> None:
        batch, keys, weights = inputs
        starts = {n: offsets(batch.cells(program.schema.fields[n].axes).astype(np.int64)) for n in decoded}
        batch = replace(batch, columns={**batch.columns, **{n: Column(decoded[n], starts[n]) for n in decoded}})
        self._evaluator, self._known = Evaluator(Inputs(batch, keys, weights)), list(decoded)
        self._beliefs, self._parts, column = beliefs, list[_Entries](), batch.columns[name]
        self.state_cells = np.full(len(column.values), -1)  # for each cell of the number, that of its state
        for factor in entrywise(program).factors:
            if not (own := factor.conditional) or own.child.name != name:
                continue
            require_families(factor, "distribution function")
            slots = [slot for slot in ir.slots(*own.arguments) if slot.detail is state]
            if not (slots := [s for s in slots if s.indices <= {step.detail for step in own.steps}]):
                continue
            frame = self._evaluator.through(self._evaluator.examples(), factor.steps)
            example = frame.columns["example"]
            cells = frame.full(column.start[example] + self._evaluator.value(own.cell, frame))
            states = frame.full(starts[state.name][example] + self._evaluator.value(slots[0].args[0], frame))
            self._parts.append(_Entries(own, frame, cells, slots[0], states))
            self.state_cells[cells] = states

    def below(self, cells: Integers, edges: Reals) -> Reals:
        """[labels, edges]: the probability that one of those entries is in that state, and below that edge."""
        found, random = np.zeros((self._beliefs.shape[1], len(edges))), np.random.default_rng(0)
        for part in self._parts:
            rows = np.flatnonzero(np.isin(part.cells, cells))
            for label, row in enumerate(found):
                shares = self._beliefs[part.states[rows], label] / len(cells)
                if (total := shares.sum()) > 0 and len(rows) > _ENTRIES:
                    chosen, shares = (
                        random.choice(rows, _ENTRIES, p=shares / total),
                        np.full(_ENTRIES, total / _ENTRIES),
                    )
                else:
                    chosen, shares = rows[shares > 0], shares[shares > 0]
                row += shares @ self._distribution(part, label, part.frame.take(chosen), edges)
        return found

    def _distribution(self, part: _Entries, label: int, frame: Frame, edges: Reals) -> Reals:
        """[rows, edges]: P(the child < the edge), in that state."""

        def in_state(node: Node) -> Node:
            return as_data(ir.substitute(node, {part.slot: ir.const(label)}), self._known)

        found, evaluator = np.zeros((frame.count, len(edges))), self._evaluator
        for branch in part.conditional.branches:
            if (rows := evaluator.through(frame.marked(), [in_state(branch.condition)])).count:
                arguments = (rows.full(evaluator.value(in_state(each), rows))[:, None] for each in branch.arguments)
                with np.errstate(all="ignore"):
                    found[rows.columns["origin"]] = np.exp(FAMILIES[branch.family].log_side(0, edges, *arguments))
        return found
