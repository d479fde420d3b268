"""The values of a circuit's nodes and terms under given assignments."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, Integers8, Integers32, Reals
from fgc.base.errors import ModelError
from fgc.base.jit import kernel
from fgc.compiler.circuit import Circuit, Gate
from fgc.runtime.core.factors import Factors, contiguous, factors_of
from fgc.runtime.core.gates import compute


class Wiring(NamedTuple):
    """The arrays of `Circuit` that have these names."""

    gate: Integers8
    constant: Reals
    start: Integers
    child: Integers32
    values: Reals


def wiring_of(circuit: Circuit) -> Wiring:
    return Wiring(*(getattr(circuit, name) for name in Wiring._fields))


def fault(circuit: Circuit, origin: int, *, subscript: bool) -> ModelError:
    """The error for a term that has no proper value in an allowed state."""
    span = circuit.origins[origin] if circuit.origins else None
    if subscript:
        return ModelError("a subscript of this factor is out of range in a state that nothing forbids", span)
    hint = "guard it with `if`, or rule such states out with `require`, which also replaces `-inf * condition`"
    return ModelError("this factor's score is NaN or +inf in a state that nothing forbids", span, hint)


@kernel
def _forward(wiring: Wiring, leaves: Factors, states: Integers32, operands: Reals, nodes: Reals) -> None:
    """Fills nodes[assignment, node]."""
    gate, constant, start, child, values = wiring
    for row in range(len(nodes)):
        own, state = nodes[row], states[row]
        for node in range(len(gate)):
            if gate[node] == Gate.LEAF:
                f = np.uint64(constant[node])
                address = leaves.base[f]
                for slot in range(leaves.start[f], leaves.start[f + np.uint64(1)]):
                    address += leaves.stride[slot] * state[leaves.var[slot]]
                own[node] = values[np.uint64(address)]
            elif gate[node] == Gate.CONSTANT:
                own[node] = constant[node]
            else:
                for edge in range(start[node], start[node + 1]):
                    operands[np.uint64(edge)] = own[np.uint64(child[np.uint64(edge)])]
                own[node] = compute(np.int64(gate[node]), operands, start[node], start[node + 1], values)  # type: ignore[arg-type]


def node_values(circuit: Circuit, states: AnyIntegers) -> Reals:
    """[assignments, nodes], for states [assignments, variables]."""
    nodes = np.empty((len(states), len(circuit.gate)))
    leaves, operands = factors_of(circuit.leaves), np.empty(len(circuit.child))
    _forward(wiring_of(circuit), leaves, contiguous(states, np.int32), operands, nodes)
    return nodes


def term_values(circuit: Circuit, theta: Reals, nodes: Reals) -> Reals:
    """[assignments, terms]: each term's score, given `node_values`."""
    terms: Reals = nodes[:, circuit.factor]
    weighted = circuit.address >= 0
    address = nodes[:, circuit.address[weighted]]
    known = ~np.isnan(address)
    weight = np.full(address.shape, np.nan)
    weight[known] = theta[address[known].astype(np.int64)]
    with np.errstate(invalid="ignore", over="ignore"):
        terms[:, weighted] *= weight
    return terms
