"""What optimisers minimise: the mean of a loss over the parts of a corpus, and a penalty."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol, TypeVar

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import OptionError, nearest
from fgc.base.team import Team
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.priors import Priors
from fgc.compiler.grounding.tables import UndefinedScore
from fgc.compiler.ir.program import Program
from fgc.runtime.learning import regression
from fgc.runtime.learning.coordinates import is_mapped
from fgc.runtime.learning.examples import variable_names
from fgc.runtime.learning.feature_counts import Census
from fgc.runtime.learning.feature_moments import FeatureMoments
from fgc.runtime.learning.options import FitOptions, Strength
from fgc.runtime.learning.parameter_vector import Binding, Space, add_slopes
from fgc.runtime.learning.record import NO_PENALTY
from fgc.runtime.learning.shard import Part

T = TypeVar("T")
R = TypeVar("R")

DETERMINED = 1000  # free weights, up to which the default is maximum likelihood
_WAVE = 8  # parts for each thread whose gradients wait to be added

# Of one part: (its weights, zeros that it adds the gradient to, team) -> the sum over its examples, each by its weight.
# Both sets of arrays are lent for the one call.
Loss = Callable[[Weights, Weights, Team], float]
LossOf = Callable[[Part, Team], Loss]  # it should pickle: a class, or a `partial` of one
Function = Callable[[Array], tuple[float, Array]]  # x -> (value, gradient)


class Corpus(Protocol):
    """Parts, wherever they are kept. Nothing but vocabularies, weights and gradients passes through this."""

    def map(self, function: Callable[[Part, Team], R]) -> list[R]:
        """Of each part, in order."""

    def sum(self, function: Callable[[Part, Team], Array]) -> Array:
        """Over the parts, of which there is at least one."""

    def total(self, space: Space, loss: LossOf) -> Function:
        """The sum of the parts' losses, taken in their order."""


@dataclass(frozen=True, eq=False)
class PartLoss:
    """One part's loss as a function of x."""

    binding: Binding
    loss: Loss

    @staticmethod
    def of(part: Part, team: Team, space: Space, loss: LossOf) -> PartLoss:
        return PartLoss(space.bind(part.keys), loss(part, team))

    def __call__(self, x: Array, team: Team) -> tuple[float, Array]:
        """(the value, what it adds to the gradient at `binding.places`)."""
        return self.binding.differentiate(lambda weights, gradient: self.loss(weights, gradient, team), x)


@dataclass(frozen=True, eq=False)
class Parts:
    """A corpus in this process."""

    parts: Sequence[Part]
    team: Team

    def map(self, function: Callable[[Part, Team], R]) -> list[R]:
        return self._each(function, self.parts)

    def sum(self, function: Callable[[Part, Team], Array]) -> Array:
        found, wave = np.zeros(()), self.team.threads
        for first in range(0, len(self.parts), wave):
            found = sum(self._each(function, self.parts[first : first + wave]), found)
        return found

    def total(self, space: Space, loss: LossOf) -> Function:
        terms = self.map(lambda part, team: PartLoss.of(part, team, space, loss))

        def summed(x: Array) -> tuple[float, Array]:
            value, gradient, wave = 0.0, np.zeros(len(x)), _WAVE * self.team.threads
            for some in (terms[first : first + wave] for first in range(0, len(terms), wave)):
                for term, (more, slopes) in zip(some, self._each(lambda term, team: term(x, team), some), strict=True):
                    value += more
                    add_slopes(gradient, term.binding.places, slopes)
            return value, gradient

        return summed

    def _each(self, function: Callable[[T, Team], R], items: Sequence[T]) -> list[R]:
        """Threads take whole parts, and any that are left over work inside them."""
        if len(items) == 1:
            return [function(items[0], self.team)]
        inner = Team(max(self.team.threads // max(len(items), 1), 1))
        inner.stop = self.team.stop
        return self.team.map(lambda item: function(item, inner), items)


@dataclass(frozen=True, eq=False)
class Penalty:
    """`l2/2 * x**2 + l1 * abs(x)` within the bounds, for each place of x."""

    l2: Array
    l1: Array
    lower: Array
    upper: Array

    @staticmethod
    def of(program: Program, space: Space, options: FitOptions, total: float) -> Penalty:
        """`total` is the sum of the examples' weights. The default is none, unless data cannot determine weights."""
        mapped, weights = [weight.name for weight in space.mapped], program.weights.items()
        open_ended = any(weight.text_axes or weight.sparse for _, weight in weights)
        plain = sum(span.stop - span.start for name, span in space.spans.items() if name not in mapped)
        shrunk = open_ended or plain > DETERMINED or options.objective == "ssvm"
        lower = space.by_name({name: -np.inf if name in mapped else weight.lower for name, weight in weights})
        upper = space.by_name({name: np.inf if name in mapped else weight.upper for name, weight in weights})
        if mapped:  # a probability that was declared to be 0 stays so
            zeros = space.on_simplex & (space.start == 0)
            lower[zeros] = upper[zeros] = 0.0
        return Penalty(
            space.by_name(strengths(program, "l2", options.l2, shrunk / total)),
            space.by_name(strengths(program, "l1", options.l1, 0.0)),
            lower,
            upper,
        )

    @cached_property
    def smooth(self) -> bool:
        return not self.constrained.any()

    @property
    def constrained(self) -> Array:
        """bool, like x: whether the weight has a bound or an L1 penalty."""
        found: Array = (self.l1 > 0) | np.isfinite(self.lower) | np.isfinite(self.upper)
        return found

    @property
    def absent(self) -> Array:
        """bool, like x: whether nothing shrinks the weight."""
        found: Array = (self.l2 == 0) & (self.l1 == 0)
        return found

    def description(self, space: Space) -> str:
        """As the options would give it, or "no penalty"."""
        parts = []
        for option, values in (("l2", self.l2), ("l1", self.l1)):
            named = {name: f"{values[span.start]:.3g}" for name, span in space.spans.items() if span.stop > span.start}
            if len(alike := set(named.values())) > 1:
                parts.append(f"{option} = {{{', '.join(f'{name}: {value}' for name, value in named.items())}}}")
            elif values.any():
                parts.append(f"{option} = {alike.pop()}")
        return " and ".join(parts) or NO_PENALTY

    def __call__(self, x: Array) -> float:
        return dot(self.l2 * x, x) / 2 + (0.0 if self.smooth else dot(self.l1, abs(x)))

    def slope(self, x: Array, gradient: Array) -> Array:
        """The least subgradient, given the gradient with its L2 part. It is 0 where a weight rests at 0 or a bound."""
        if self.smooth:
            return gradient
        rightward, leftward = (
            gradient + np.where(x < 0, -self.l1, self.l1),
            gradient + np.where(x > 0, self.l1, -self.l1),
        )
        least: Array = np.minimum(rightward, 0) * (x < self.upper) + np.maximum(leftward, 0) * (x > self.lower)
        return least

    def proximal(self, x: Array, step: Array | float, places: Array | slice = slice(None)) -> Array:
        """The z that minimises `(z - x)**2 / (2 step) + penalty(z)`, for those places."""
        shrunk = np.sign(x) * np.maximum(abs(x) - step * self.l1[places], 0) / (1 + step * self.l2[places])
        within: Array = shrunk.clip(self.lower[places], self.upper[places])
        return within


def strengths(program: Program, option: str, given: Strength | None, default: float) -> dict[str, float]:
    exempt = {name: 0.0 for name, weight in program.weights.items() if is_mapped(weight)}
    defaults = dict.fromkeys(program.weights, default) | {prior.child.detail: 0.0 for prior in program.priors}
    if not isinstance(given, Mapping):
        return (defaults if given is None else dict.fromkeys(program.weights, given)) | exempt
    for name in (name for name in exempt if given.get(name)):
        raise OptionError(f"`{option}` names `{name}`, but a simplex or strictly bounded weight takes no penalty")
    for name in (name for name in given if name not in program.weights):
        raise OptionError(f"`{option}` names `{name}`, which is not a weight", hint=nearest(name, program.weights))
    return defaults | dict(given) | exempt


@dataclass(frozen=True, eq=False)
class Task:
    """All that a learner is given."""

    program: Program
    corpus: Corpus
    census: Census
    space: Space
    penalty: Penalty
    moments: FeatureMoments
    options: FitOptions
    team: Team

    @property
    def hidden(self) -> bool:
        """Whether some variable has no label in any example."""
        return any(name not in self.census.observed for name in variable_names(self.program.schema))

    @property
    def of_a_curve(self) -> Array:
        """bool, like x: the weights without a start value, in a small regression that is not generalised linear."""
        program, space = self.program, self.space
        curve = program.is_directed and not (program.is_generalised_linear or self.hidden or self.options.batch_size)
        unset = space.by_name({name: name in space.unset for name in space.spans}) > 0
        return unset & self.moments.curved & (curve and self.moments.whole)

    @property
    def convex(self) -> bool:
        """Whether every stationary point of the loss is a minimum."""
        return self.census.complete and self.program.is_linear

    def hessian(self, x: Array) -> Array | None:
        """Of the total negative log likelihood, if it has a closed form that pays."""
        if not self.census.complete or self.moments.hessian_cost is None:
            return None
        return self.corpus.sum(partial(regression.hessian, space=self.space, x=x))

    def mean(self, loss: LossOf) -> Function:
        """Without the penalty, but with minus the log density of any priors, which counts once."""
        total = self.corpus.total(self.space, loss)
        if not self.program.priors:
            return divided(total, self.census.total)

        def with_prior(x: Array) -> tuple[float, Array]:
            (value, gradient), (more, slopes) = total(x), self.prior(x)
            return value + more, gradient + slopes

        return divided(with_prior, self.census.total)

    @cached_property
    def prior(self) -> Function:
        """Minus the log density of the priors, on the scale on which the weights were declared."""
        priors = Priors(self.program, self.space.sizes, self.space.domains)
        binding = self.space.bind(
            {name: free.keys for name, free in self.space.places.items() if free.keys is not None}
        )

        def loss(weights: Weights, gradient: Weights) -> float:
            try:
                return -priors.log_density(weights, gradient, -1.0)
            except UndefinedScore:
                return math.inf

        def at(x: Array) -> tuple[float, Array]:
            value, slopes = binding.differentiate(loss, x)
            return value, np.bincount(binding.places, slopes, len(x))

        return at


def divided(function: Function, total: float) -> Function:
    def mean(x: Array) -> tuple[float, Array]:
        value, gradient = function(x)
        return value / total, np.divide(gradient, total, out=gradient)

    return mean


@dataclass(frozen=True, eq=False)
class Step:
    """An optimiser yields one for its start, and one after each iteration. It never writes to an x that it yielded."""

    iteration: int  # a step with the number of the last takes its place
    x: Array  # the best so far
    objective: float  # with the penalty
    gradient_norm: float
    converged: bool = False
    doubt: str | None = None  # why it stops without having converged
    gain: float = math.nan  # roughly, how much lower the objective could go
    runaway: Array | None = (
        None  # it stops, since the objective falls for ever this way; in moderate changes of weights
    )


def dot(a: Array, b: Array) -> float:
    """Not by BLAS, whose sum depends on its number of threads."""
    return float(np.einsum("i,i", a, b))
