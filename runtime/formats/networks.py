"""What every file format needs of a network: its problem, and its tables out of the logarithm."""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import DataError
from fgc.compiler.graph import tabular
from fgc.compiler.network import Network
from fgc.compiler.problem import Problem

_REACH = 708.0  # past it, exp overflows or loses digits


def cardinalities(network: Network) -> Array:
    return np.fromiter(map(len, network.labels), np.int64, len(network.labels))


def problem(network: Network) -> Problem:
    """Variables and factors keep their numbers. One more variable, of one state, holds any factors over none."""
    return Problem(*tabular(cardinalities(network), network.start, network.scope, network.log_values))


def potentials(network: Network) -> Array:
    """exp(log_values), to the 15 digits that give back the 0.1 whose logarithm was taken."""
    finite = np.abs(network.log_values[network.log_values > -np.inf])
    if finite.max(initial=0) > _REACH:
        raise DataError(
            f"a score of size {finite.max():g} cannot be written in a format that holds exp(score)",
            hint="a .fg file holds the scores themselves",
        )
    values, position = np.unique(network.log_values, return_inverse=True)
    return np.array([float(f"{value:.15g}") for value in np.exp(values).tolist()])[position]
