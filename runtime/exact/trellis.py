"""Exact inference along one decision diagram of the whole problem, for long counters.

A table says where a counter of S states goes with S * S entries, and a trellis with S moves. With w the scores of a
layer's moves, from the factors that they complete,

    beta[s] = logsumexp(w[s, y] + beta[following[s, y]] for y),    log Z = beta[the first state],

and the model is the Markov chain that takes each move with probability exp(w + beta[following] - beta[s]). It suits
models that are narrow in the order of their variables, as chains are. Each layer is one step over whole arrays.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals, binned
from fgc.base.errors import LimitError
from fgc.base.team import Team
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.global_factors.diagrams import LAYER_NUMBERS, Layer, Unroller, in_variable_order
from fgc.runtime.global_factors.expansion import Expansion

_MOST_LAYERS = 2**14
_MOST_VARIABLES = 2**18  # of all examples, since each layer is made and run by numpy
_SECONDS = 4e-8  # for one number of a layer, forward and back


def trellises(problem: Problem, memory: int) -> Trellises | None:
    """The program with a trellis for each example, if they are all small enough."""
    found, examples = [], problem.graph.examples
    for example in range(examples if problem.graph.variables <= _MOST_VARIABLES else 0):
        if (one := trellis(problem.of_example(example), memory // examples)) is None:
            return None
        found.append(one)
    return Trellises(problem.graph, found) if found else None


def trellis(problem: Problem, memory: int) -> Trellis | None:
    """The trellis of a problem of one example, if it is small enough. A faulty term forbids its states."""
    model = problem.graph
    if problem.circuit is None or model.examples > 1 or model.variables + model.factors > 4 * _MOST_LAYERS:
        return None
    try:
        expansion = Expansion(replace(problem, circuit=in_variable_order(problem.circuit)), memory)
        unroller, card = Unroller(expansion, expansion.theta(problem.theta), memory), expansion.graph.card.tolist()
        steps = unroller.steps(np.flatnonzero(expansion.output < 0).tolist(), np.flatnonzero(model.card > 1).tolist())
        # Most hopeless cases show at once: all states of the remembered variables of the model are reached.
        least = sum(math.prod(card[u] for u in step.kept if u < model.variables) for step in steps)
        if len(steps) > _MOST_LAYERS or least > unroller.room:
            return None
        return Trellis(problem, expansion, list(unroller.layers(steps)))
    except LimitError:
        return None


def _log_sum(scores: Reals) -> Reals:
    top = scores.max(axis=0)
    top[top == -np.inf] = 0
    with np.errstate(divide="ignore"):
        total: Reals = top + np.log(np.exp(scores - top).sum(axis=0))
    return total


def _most(scores: Reals) -> Reals:
    top: Reals = scores.max(axis=0)
    return top


class Trellis:
    """A `DynamicProgram` for one example. A layer's arrays are [card, states], so that rows are long."""

    def __init__(self, problem: Problem, expansion: Expansion, layers: list[Layer]) -> None:
        self.graph, self._expansion = problem.graph, expansion
        self._layers = [
            layer._replace(
                addresses=[at.reshape(layer.following.shape).T.copy() for at in layer.addresses],
                following=layer.following.T.copy(),
            )
            for layer in layers
        ]
        self._observed: Integers = self.graph.first[self.graph.card == 1]
        numbers = sum(layer.following.size * (1 + len(layer.factors)) + LAYER_NUMBERS for layer in layers)
        self.seconds = _SECONDS * numbers

    def _own(self, layer: Layer) -> Integers:
        """The entries of theta of the layer's variable, [card, 1]; for the first layer, those of the observed ones."""
        if layer.variable < 0:
            return np.atleast_2d(self._observed)
        own: Integers = self.graph.first[layer.variable] + np.arange(len(layer.following))[:, None]
        return own

    def _ahead(self, layer: Layer, theta: Reals, beta: Reals) -> Reals:
        """w + beta[following], for an expanded theta."""
        scores: Reals = beta[layer.following] + theta[self._own(layer)].sum(axis=1, keepdims=True)
        for f, at in zip(layer.factors, layer.addresses, strict=True):
            scores += self._expansion.graph.scale[f] * theta[at]
        return scores

    def _spread(self, layer: Layer, flow: Reals, beliefs: Reals, *, tables: bool = True) -> Reals:
        """Adds the flow through each move to the expanded beliefs, and returns that into each following state."""
        beliefs[self._own(layer)] += flow.sum(axis=1, keepdims=True)
        for f, at in zip(layer.factors, layer.addresses, strict=True) if tables else ():
            np.add.at(beliefs, at.ravel(), self._expansion.graph.scale[f] * flow.ravel())
        return binned(layer.following.ravel(), flow.ravel())

    def _backward(self, theta: Reals, combine: Callable[[Reals], Reals]) -> tuple[list[Reals], Reals]:
        """(for each layer, w + beta[following] - beta[s]; beta of the first state)."""
        theta, beta, shortfalls = self._expansion.theta(theta), np.zeros(1), []
        for layer in reversed(self._layers):
            beta = combine(scores := self._ahead(layer, theta, beta))
            shortfalls.append(scores - np.where(beta > -np.inf, beta, 0))
        return shortfalls[::-1], beta

    def _follow(self, shortfalls: list[Reals], count: int, noise: Callable[[tuple[int, ...]], Reals]) -> Integers32:
        """States [count, variables] that take the best move, after noise is added to each."""
        states, at = np.zeros((count, self.graph.variables), np.int32), np.zeros(count, np.int64)
        for layer, shortfall in zip(self._layers[1:], shortfalls[1:], strict=True):
            states[:, layer.variable] = chosen = (shortfall[:, at] + noise((len(shortfall), count))).argmax(axis=0)
            at = layer.following[chosen, at]
        return states

    def log_z(self, theta: Reals, team: Team) -> Reals:
        return self._backward(theta, _log_sum)[1]

    def gradient(self, theta: Reals, mu: Reals, weights: Reals, team: Team, tables: bool = True) -> Reals:
        """log Z [1]; adds the weighted beliefs to mu, without `tables` only at the variables' own entries."""
        shortfalls, log_z = self._backward(theta, _log_sum)
        beliefs, mass = np.zeros(self._expansion.size), weights
        for layer, shortfall in zip(self._layers, shortfalls, strict=True):
            mass = self._spread(layer, mass * np.exp(shortfall), beliefs, tables=tables)
        mu += self._expansion.mu(beliefs)
        return log_z

    def covariance(self, theta: Reals, direction: Reals, weights: Reals, team: Team) -> tuple[Reals, Reals]:
        """(the mean of the direction [1], the weighted Hessian of log Z times it)."""
        along, mean, steps = self._expansion.tangent(np.where(theta > -np.inf, direction, 0.0)), np.zeros(1), []
        for layer, shortfall in zip(self._layers[::-1], self._backward(theta, _log_sum)[0][::-1], strict=True):
            share, each = np.exp(shortfall), self._ahead(layer, along, mean)
            mean = (share * each).sum(axis=0)  # of what is still to come, from each state
            steps.append((layer, share, each - mean))
        changes, mass, moved = np.zeros(self._expansion.size), weights, np.zeros(1)
        for layer, share, gap in steps[::-1] if len(weights) else ():
            moved = self._spread(layer, share * (moved + mass * gap), changes)
            mass = binned(layer.following.ravel(), (mass * share).ravel())
        return mean, self._expansion.mu(changes)

    def map(self, theta: Reals, team: Team) -> tuple[Integers32, Reals]:
        """(states [variables], score [1])."""
        shortfalls, best = self._backward(theta, _most)
        return self._follow(shortfalls, 1, np.zeros)[0], best

    def sample(self, theta: Reals, count: int, seed: int, team: Team) -> tuple[Integers32, Reals]:
        """(states [count, variables], log Z [1])."""
        (shortfalls, log_z), random = self._backward(theta, _log_sum), np.random.default_rng(seed)
        return self._follow(shortfalls, count, lambda shape: random.gumbel(size=shape)), log_z

    def max_marginals(self, theta: Reals, team: Team) -> Reals:
        """The best score with each variable in each state, at its own entries of an array like theta."""
        shortfalls, best = self._backward(theta, _most)
        result = np.full(len(theta), -np.inf)
        for layer, shortfall in zip(self._layers, shortfalls, strict=True):
            through = best + shortfall
            result[self._own(layer)] = through.max(axis=1, keepdims=True)
            best = np.full(layer.following.max() + 1, -np.inf)
            np.maximum.at(best, layer.following.ravel(), through.ravel())
        return result


class Trellises:
    """The `DynamicProgram` of several examples, each with a trellis of its own."""

    def __init__(self, graph: Graph, each: list[Trellis]) -> None:
        self.graph, self._each, self.seconds = graph, each, sum(one.seconds for one in each)
        self._order = np.argsort(np.argsort(graph.example, kind="stable"))

    def log_z(self, theta: Reals, team: Team) -> Reals:
        return np.concatenate([one.log_z(theta, team) for one in self._each])

    def gradient(self, theta: Reals, mu: Reals, weights: Reals, team: Team, tables: bool = True) -> Reals:
        return np.concatenate([one.gradient(theta, mu, weights[[k]], team, tables) for k, one in enumerate(self._each)])

    def covariance(self, theta: Reals, direction: Reals, weights: Reals, team: Team) -> tuple[Reals, Reals]:
        means, product = np.zeros(len(self._each)), np.zeros(len(theta))
        for k, one in enumerate(self._each):
            means[k : k + 1], more = one.covariance(theta, direction, weights[k : k + 1], team)
            product += more
        return means, product

    def map(self, theta: Reals, team: Team) -> tuple[Integers32, Reals]:
        return self._joined([one.map(theta, team) for one in self._each])

    def sample(self, theta: Reals, count: int, seed: int, team: Team) -> tuple[Integers32, Reals]:
        return self._joined([one.sample(theta, count, seed + k, team) for k, one in enumerate(self._each)])

    def max_marginals(self, theta: Reals, team: Team) -> Reals:
        return reduce(np.maximum, (one.max_marginals(theta, team) for one in self._each))

    def _joined(self, parts: list[tuple[Integers32, Reals]]) -> tuple[Integers32, Reals]:
        states, values = zip(*parts, strict=True)
        return np.concatenate(states, axis=-1)[..., self._order], np.concatenate(values)
