"""The conditional probability table of one variable on the ground."""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import AnyIntegers, Reals
from fgc.base.errors import DataError
from fgc.compiler import ir
from fgc.compiler.grounding import instances
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.grounding.tables import graph_of
from fgc.runtime.core import factor_tables


def conditional_table(ground: Ground, weights: Weights, variable: int, title: str) -> tuple[AnyIntegers, Reals]:
    """(its parents in the order in which they are read, and then itself; the table, with an axis for each)."""
    layout, program = ground.layout, ground.compiled.program
    if (network := program.network) and program.weights:
        number = int(np.flatnonzero(network.scope[network.start[1:] - 1] == variable)[0])
        family = network.scope[network.start[number] : network.start[number + 1]]
        return family, weights[list(program.weights)[number]].copy()
    for factor in program.factors:
        if (conditional := factor.conditional) and conditional.child.role == "var":
            cell = ir.const(variable - int(layout.variables(conditional.child.name)))
            views, scores, _ = instances.conditional_tables(
                ground, factor, weights, 0, ir.apply("==", conditional.cell, cell)
            )
            if len(views.base):
                values = factor_tables.values(graph_of(layout, [views]), scores)[1]
                return views.var, np.exp(values).reshape(layout.card[views.var])
    raise DataError(f"`{title}` has no `~`, and so no conditional table", hint="`joint` gives a table of any variables")
