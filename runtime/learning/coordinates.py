"""Free coordinates x for the weights that an optimiser cannot keep in range by clipping.

| declared | the weight |
| --- | --- |
| strict bounds on one side | the bound + or - exp(x) |
| bounds on both sides, either of them strict | lower + (upper - lower) * sigmoid(x) |
| simplex | x**2 / sum(x**2), along the last axis |

Squares make the Fisher information of a simplex the same in every direction, and a probability of 0 an ordinary
minimum at x = 0, where a softmax would have to run to infinity.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from fgc.base.arrays import Array
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.ir.program import Weight

_NEGLIGIBLE = 1e-12  # a fitted probability below it is 0
_REVIVED = 1e-4  # the start of a probability that is 0, unless it was declared so
_NOISE = 0.1  # of the start, in x: at 0, a product of two weights has no slope


def is_mapped(weight: Weight) -> bool:
    return weight.simplex or any(weight.strict)


@np.errstate(over="ignore", invalid="ignore")
def declared(weight: Weight, x: Array) -> Array:
    """The weight at x, which has its stored shape."""
    lower, upper = weight.lower, weight.upper
    if weight.simplex:
        return np.asarray((squares := x * x) / np.add.reduce(squares, axis=-1, keepdims=True))
    if math.isfinite(upper - lower):
        values = lower + (upper - lower) / (1 + np.exp(-x))
    else:
        values = lower + np.exp(x) if weight.strict[0] else upper - np.exp(x)
    return np.asarray(np.minimum(np.maximum(values, math.nextafter(lower, upper)), math.nextafter(upper, lower)))


def free(weight: Weight, values: Array) -> Array:
    """The inverse of `declared`."""
    if weight.simplex:
        return np.asarray(np.sqrt(values))
    above, below = (np.log(np.maximum(gap, 1e-300)) for gap in (values - weight.lower, weight.upper - values))
    return np.asarray(
        above - below if np.isfinite(weight.upper - weight.lower) else above if weight.strict[0] else below
    )


@np.errstate(all="ignore")
def chained(weight: Weight, x: Array, values: Array, gradient: Array) -> Array:
    """The gradient in x, from the one in the weight, which has those values."""
    lower, upper = weight.lower, weight.upper
    if weight.simplex:
        centred = gradient - np.add.reduce(gradient * values, axis=-1, keepdims=True)
        return np.asarray(x * centred * (2 / np.add.reduce(x * x, axis=-1, keepdims=True)))
    if math.isfinite(upper - lower):
        return np.asarray(gradient * (values - lower) * (upper - values) / (upper - lower))
    return np.asarray(gradient * (values - (lower if weight.strict[0] else upper)))


def through(
    mapped: Sequence[Weight], loss: Callable[[Weights, Weights], float], x: Weights, gradient: Weights
) -> float:
    """A loss of the weights, which adds to a gradient of zeros, as one of their coordinates."""
    values = {**x, **{weight.name: declared(weight, x[weight.name]) for weight in mapped}}
    value = loss(values, gradient)
    for weight in mapped:
        gradient[weight.name][...] = chained(weight, x[weight.name], values[weight.name], gradient[weight.name])
    return value


def fitted(weight: Weight, x: Array) -> Array:
    """`declared`, with the probabilities that are negligible made 0."""
    values = declared(weight, x)
    return declared(weight, np.where(values < _NEGLIGIBLE, 0.0, x)) if weight.simplex else values


def start(weight: Weight, given: Array | None, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """x for a weight that is not linear, flat. `given` are its present or declared values, if it has any."""
    values = np.full(shape, weight.first_value(shape)) if given is None else given.reshape(shape)
    if weight.simplex:
        values = np.where((values == 0) & ((weight.first_value(shape) != 0) | weight.is_table), _REVIVED, values)
    elif given is not None:  # the entries of labels that are new
        values = np.where(weight.allows(values), values, weight.interior(shape))
    x = free(weight, values) if is_mapped(weight) else values
    noise = random.normal(0, _NOISE, shape) * (given is None)
    if weight.simplex:
        return (x * np.exp(noise)).ravel()
    return (x + noise if is_mapped(weight) else x + noise * min(1.0, weight.upper - weight.lower)).ravel()
