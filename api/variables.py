"""One example's variables, between the numbers that engines use and the names and labels that users do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, Reals
from fgc.base.errors import DataError, listing
from fgc.compiler.grounding.layout import Layout, Run
from fgc.compiler.schema import Label, Schema, spelling
from fgc.results.labelled import Example
from fgc.runtime import data
from fgc.runtime.queries.plan_cache import rule_out

Targets = Mapping[str, Run]


def require_variable(schema: Schema, name: str) -> None:
    if schema.fields[name].role == "observed":
        raise DataError(f"`{name}` has no labels to query", hint="`expect` and `sample` give its forecast")
    if schema.fields[name].role == "data":
        raise DataError(f"`{name}` is data, and a target is a variable")


class Variables:
    def __init__(self, layout: Layout, example: Example) -> None:
        self.layout, self.example = layout, example
        self.count = int(layout.start[-1, 0])
        self.states, self.ruled_out = layout.observed()

    def read(self, assignment: Mapping[str, Any]) -> tuple[Integers, Integers]:
        """(states, what is ruled out), as for the evidence. Any data in the assignment is passed over."""
        if not isinstance(assignment, Mapping):
            raise DataError(f"an assignment is a mapping from names to labels, not {type(assignment).__name__}")
        schema, fields = self.example.schema, self.layout.fields
        values = {key: value for key, value in assignment.items() if key in fields or key not in schema.fields}
        known: dict[str, Any] = {"domains": self.example.domains, "sizes": self.example.sizes}
        batch = data.example(replace(schema, fields=fields), [self.example.names, values], **known)
        if batch.has_soft_evidence(schema):
            raise DataError("an assignment gives labels or sets of them, not likelihoods", hint="`given` takes those")
        return self.layout.observed(batch)

    def targets(self, targets: Sequence[str] = ()) -> Targets:
        """The targets that the names stand for; by default, every declared variable.

        A list of targets stands for its items.
        """
        layout, chosen = self.layout, {}
        if not targets:
            return layout.runs
        for target in chain.from_iterable(item if isinstance(item, list | tuple) else [item] for item in targets):
            name, cells, shape = self.example.entry(target)
            require_variable(self.example.schema, name)
            chosen[target] = Run(int(layout.variables(name, 0, cells[0] if len(cells) else 0)), shape)
        return chosen

    def numbers(self, targets: Targets) -> Integers:
        numbers = np.concatenate([np.zeros(0, np.int64), *(np.arange(run.first, run.stop) for run in targets.values())])
        if len(np.unique(numbers)) < len(numbers):
            raise DataError(f"the targets {listing(targets)} overlap")
        return numbers

    def names(self, numbers: AnyIntegers | None = None) -> list[str]:
        """Such as "y[3]"; by default, of all."""
        numbers = np.arange(self.count) if numbers is None else numbers
        fields, starts, names = list(self.layout.fields.values()), self.layout.start[:, 0], []
        rows = np.searchsorted(starts, numbers, "right") - 1
        for row, cell in zip(rows.tolist(), (numbers - starts[rows]).tolist(), strict=True):
            labels: list[str] = []
            for along in map(self.example.along, fields[row].axes[::-1]):
                cell, at = divmod(cell, len(along))
                labels.insert(0, spelling(along[at]))
            names.append(fields[row].name + (f"[{', '.join(labels)}]" if labels else ""))
        return names

    def axes(self, numbers: AnyIntegers) -> dict[str, Sequence[Label]]:
        """The labels of each of those variables, by its name."""
        return {name: self.example.labels(name) for name in self.names(numbers)}

    def by_state(self, mu: Reals, targets: Targets, ruled_out: float) -> dict[str, Reals]:
        """Views of mu, in which the other states of an observed variable are first set to `ruled_out`."""
        layout = self.layout
        rule_out(mu, layout.first, layout.card, self.states, ruled_out)
        values = {}
        for target, run in targets.items():
            if cells := run.stop - run.first:
                card, at = int(layout.card[run.first]), layout.first[run.first]
            else:
                card, at = len(self.example.labels(target)), 0
            values[target] = mu[at : at + cells * card].reshape(*run.shape, card)
        return values

    def by_label(self, states: AnyIntegers, targets: Targets) -> dict[str, Any]:
        """`states` are [..., variables], as positions in the graph that the evidence leaves."""
        states, rows = states + np.maximum(self.states, 0), states.shape[:-1]
        return {
            target: self.example.labelled(target, states[..., run.first : run.stop].reshape(rows + run.shape))
            for target, run in targets.items()
        }
