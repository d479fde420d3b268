"""What optimisers minimise: the mean of a loss over the parts of a corpus, and a penalty."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar, cast

import numpy as np

from fgc.base.arrays import Flags, Integers, Reals
from fgc.base.errors import OptionError, nearest
from fgc.base.team import Team
from fgc.compiler import ir
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.calls import Weights, prepared, unstacked
from fgc.compiler.grounding.priors import Priors
from fgc.compiler.grounding.tables import UndefinedScore
from fgc.compiler.ir.program import Program
from fgc.runtime.learning.examples import variable_names
from fgc.runtime.learning.feature_counts import FeatureCounts
from fgc.runtime.learning.options import FitOptions, Strength
from fgc.runtime.learning.parameter_vector import Binding, Space, add_slopes
from fgc.runtime.learning.record import NO_PENALTY
from fgc.runtime.learning.shard import Part
from fgc.runtime.learning.transforms import Coordinates, is_mapped

T = TypeVar("T")
R = TypeVar("R")

DETERMINED = 1000  # free weights, up to which the default is maximum likelihood
SMALL = 200  # free weights, up to which Newton's method is used
_KINKS = ("abs", "min", "max", "least", "greatest", "<", "<=", ">", ">=")
_UNTHREADED = 1000  # entries of a product that no BLAS divides among threads
_WAVE = 8  # parts for each thread whose gradients wait to be added

# Of one part: (its weights, zeros that it adds the gradient to, team) -> the sum over its examples, each by its weight.
# Both sets of arrays are lent for the one call.
Loss = Callable[[Weights, Weights, Team], float]
LossOf = Callable[[Part, Team], Loss]  # it should pickle: a class, or a `partial` of one
Function = Callable[[Reals], tuple[float, Reals]]  # x -> (value, gradient)


class TwiceDifferentiable(Protocol):
    """A `Loss` that has a Hessian."""

    def hessian(self, weights: Weights, directions: Weights, team: Team) -> Weights:
        """The Hessian times each direction. Directions and products have a first axis before each weight's shape."""


@dataclass(frozen=True, eq=False)
class Total:
    """A sum of losses, as a function of the weights w on their declared scale."""

    function: Function
    hessian: Callable[[Reals, Reals], Reals]  # (w, [directions, w]) -> the Hessian times each

    def __call__(self, w: Reals) -> tuple[float, Reals]:
        return self.function(w)


class Corpus(Protocol):
    """Parts, wherever they are kept. Nothing but vocabularies, weights and gradients passes through this."""

    def map(self, function: Callable[[Part, Team], R]) -> list[R]:
        """The function's result for each part, in order."""

    def sum(self, function: Callable[[Part, Team], Reals]) -> Reals:
        """The function's sum over the parts, of which there is at least one."""

    def total(self, space: Space, loss: LossOf) -> Total:
        """The sum of the parts' losses, taken in their order."""


@dataclass(frozen=True, eq=False)
class PartLoss:
    """One part's loss as a function of w."""

    binding: Binding
    loss: Loss

    @staticmethod
    def of(part: Part, team: Team, space: Space, loss: LossOf) -> PartLoss:
        return PartLoss(space.bind(part.keys), loss(part, team))

    def __call__(self, w: Reals, team: Team) -> tuple[float, Reals]:
        """(the value, what it adds to the gradient at `binding.places`)."""
        return self.binding.differentiate(lambda weights, gradient: self.loss(weights, gradient, team), w)

    def hessian(self, w: Reals, directions: Reals, team: Team) -> Reals:
        """The Hessian times each direction."""
        loss = cast(TwiceDifferentiable, self.loss)
        weights, products = self.binding.weights(w), np.zeros(directions.shape)
        self.binding.add_stacked(products, loss.hessian(weights, self.binding.stacked(directions), team))
        return products


@dataclass(frozen=True, eq=False)
class Parts:
    """A corpus in this process."""

    parts: Sequence[Part]
    team: Team

    def map(self, function: Callable[[Part, Team], R]) -> list[R]:
        return self._each(function, self.parts)

    def sum(self, function: Callable[[Part, Team], Reals]) -> Reals:
        found, wave = np.zeros(()), self.team.threads
        for first in range(0, len(self.parts), wave):
            found = sum(self._each(function, self.parts[first : first + wave]), found)
        return found

    def total(self, space: Space, loss: LossOf) -> Total:
        return self.summed(self.map(lambda part, team: PartLoss.of(part, team, space, loss)))

    def summed(self, terms: Sequence[PartLoss]) -> Total:
        wave = _WAVE * self.team.threads
        waves = [terms[first : first + wave] for first in range(0, len(terms), wave)]

        seconds = math.inf  # of the last call. A brief one is not worth the start of threads

        def function(w: Reals) -> tuple[float, Reals]:
            nonlocal seconds
            value, gradient, began = 0.0, np.zeros(len(w)), time.perf_counter()
            for some in waves:
                found = self._each(lambda term, team: term(w, team), some, seconds)
                for term, (more, slopes) in zip(some, found, strict=True):
                    value += more
                    add_slopes(gradient, term.binding.places, slopes)
            seconds = time.perf_counter() - began
            return value, gradient

        def hessian(w: Reals, directions: Reals) -> Reals:
            each = (self._each(lambda term, team: term.hessian(w, directions, team), some) for some in waves)
            return sum((product for some in each for product in some), np.zeros(directions.shape))

        return Total(function, hessian)

    def _each(self, function: Callable[[T, Team], R], items: Sequence[T], seconds: float = math.inf) -> list[R]:
        """Threads take whole parts, and any that are left over work inside them."""
        if len(items) == 1:
            return [function(items[0], self.team)]
        inner = Team(max(self.team.threads // max(len(items), 1), 1))
        inner.stop = self.team.stop
        return self.team.map(lambda item: function(item, inner), items, seconds)


@dataclass(frozen=True, eq=False)
class Penalty:
    """`l2/2 * x**2 + l1 * abs(x)` within the bounds, for each place of x."""

    l2: Reals
    l1: Reals
    lower: Reals
    upper: Reals

    @staticmethod
    def of(program: Program, space: Space, options: FitOptions, total: float) -> Penalty:
        """`total` is the sum of the examples' weights. The default is none, unless data cannot determine weights."""
        mapped, weights = [weight.name for weight in space.mapped], program.weights.items()
        open_ended = any(weight.text_axes or weight.sparse for _, weight in weights)
        plain = sum(span.stop - span.start for name, span in space.spans.items() if name not in mapped)
        shrunk = open_ended or plain > DETERMINED or options.objective == "ssvm"
        lower = space.by_name({name: -np.inf if name in mapped else weight.lower for name, weight in weights})
        upper = space.by_name({name: np.inf if name in mapped else weight.upper for name, weight in weights})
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
    def constrained(self) -> Flags:
        """Which entries of x have a bound or an L1 penalty."""
        found: Flags = (self.l1 > 0) | np.isfinite(self.lower) | np.isfinite(self.upper)
        return found

    @property
    def absent(self) -> Flags:
        """Which entries of x nothing shrinks."""
        found: Flags = (self.l2 == 0) & (self.l1 == 0)
        return found

    def description(self, space: Space) -> str:
        """The penalty as the options would give it, or "no penalty"."""
        parts = []
        for option, values in (("l2", self.l2), ("l1", self.l1)):
            named = {name: f"{values[span.start]:.3g}" for name, span in space.spans.items() if span.stop > span.start}
            if len(alike := set(named.values())) > 1:
                parts.append(f"{option} = {{{', '.join(f'{name}: {value}' for name, value in named.items())}}}")
            elif values.any():
                parts.append(f"{option} = {alike.pop()}")
        return " and ".join(parts) or NO_PENALTY

    def __call__(self, x: Reals) -> float:
        return dot(self.l2 * x, x) / 2 + (0.0 if self.smooth else dot(self.l1, abs(x)))

    def slope(self, x: Reals, gradient: Reals) -> Reals:
        """The least subgradient, given the gradient with its L2 part. It is 0 where a weight rests at 0 or a bound."""
        if self.smooth:
            return gradient
        rightward, leftward = (
            gradient + np.where(x < 0, -self.l1, self.l1),
            gradient + np.where(x > 0, self.l1, -self.l1),
        )
        least: Reals = np.minimum(rightward, 0) * (x < self.upper) + np.maximum(leftward, 0) * (x > self.lower)
        return least

    def proximal(self, x: Reals, step: Reals | float, places: Integers | slice = slice(None)) -> Reals:
        """The z that minimises `(z - x)**2 / (2 step) + penalty(z)`, for those places."""
        shrunk = np.sign(x) * np.maximum(abs(x) - step * self.l1[places], 0) / (1 + step * self.l2[places])
        within: Reals = shrunk.clip(self.lower[places], self.upper[places])
        return within


def strengths(program: Program, option: str, given: Strength | None, default: float) -> dict[str, float]:
    exempt = {name: 0.0 for name, weight in program.weights.items() if is_mapped(weight)}
    defaults = dict.fromkeys(program.weights, default) | {prior.child.detail: 0.0 for prior in program.priors}
    if not isinstance(given, Mapping):
        return (defaults if given is None else dict.fromkeys(program.weights, given)) | exempt
    for name in (name for name in exempt if given.get(name)):
        raise OptionError(
            f"`{option}` names `{name}`, but a simplex, ordered or strictly bounded weight takes no penalty"
        )
    for name in (name for name in given if name not in program.weights):
        raise OptionError(f"`{option}` names `{name}`, which is not a weight", hint=nearest(name, program.weights))
    return defaults | dict(given) | exempt


@dataclass(frozen=True, eq=False)
class Smooth:
    """The sum of some totals over a divisor, as a function of the coordinates x."""

    totals: Sequence[Total]
    coordinates: Coordinates
    divisor: float = 1.0

    def __call__(self, x: Reals) -> tuple[float, Reals]:
        w = self.coordinates.declared(x)
        value, gradient = self.totals[0](w)
        for more, slopes in (total(w) for total in self.totals[1:]):
            value, gradient = value + more, gradient + slopes
        return value / self.divisor, np.divide(self.coordinates.pull(x, w, gradient), self.divisor, out=gradient)

    def hessian(self, x: Reals, gradient: Reals, directions: Reals) -> Reals:
        """The Hessian times each of [directions, x], given the gradient at x."""
        coordinates, w = self.coordinates, self.coordinates.declared(x)
        changes = coordinates.push(x, w, directions)
        products = sum((total.hessian(w, changes) for total in self.totals), np.zeros(directions.shape))
        return np.asarray(
            coordinates.pull(x, w, products) / self.divisor + coordinates.curve(x, w, gradient, directions)
        )


class _PriorLoss:
    """A `Loss`: minus the log density of the priors."""

    def __init__(self, priors: Priors) -> None:
        self._priors = priors

    def __call__(self, weights: Weights, gradient: Weights, team: Team) -> float:
        try:
            return -self._priors.log_density(weights, gradient, -1.0)
        except UndefinedScore:
            return math.inf

    def hessian(self, weights: Weights, directions: Weights, team: Team) -> Weights:
        ground, products = self._priors.ground, {name: np.zeros(each.shape) for name, each in directions.items()}
        weights, mu = prepared(weights), np.full(ground.size, -1.0)
        for direction, product in zip(unstacked(directions), unstacked(products), strict=True):
            ground.curve(mu, weights, direction, product)
        return products


@dataclass(frozen=True, eq=False)
class Task:
    """All that a learner is given."""

    compiled: Compiled
    corpus: Corpus
    counts: FeatureCounts
    space: Space
    penalty: Penalty
    options: FitOptions
    team: Team

    @property
    def program(self) -> Program:
        return self.compiled.program

    @cached_property
    def hidden(self) -> bool:
        """Whether some variable has no label in any example."""
        return any(name not in self.counts.observed for name in variable_names(self.program.schema))

    @property
    def convex(self) -> bool:
        """Whether every stationary point of the loss is a minimum."""
        return self.counts.complete and self.program.is_linear

    @property
    def is_small(self) -> bool:
        return len(self.space) <= SMALL

    @cached_property
    def is_curve(self) -> bool:
        """Whether it is no generalised linear model, so that even with all labels known it may have several optima."""
        program, terms = self.program, self.compiled.terms
        scores = any(not term.is_linear for term in terms if not term.factor.conditional)
        hierarchical = any(prior.hyperparameters for prior in program.priors)
        return scores or hierarchical or not program.is_generalised_linear

    @cached_property
    def has_kinks(self) -> bool:
        """Whether the slope of some score, or the score itself, jumps as the weights change."""
        scores = [factor.body for factor in self.program.factors] + [prior.score for prior in self.program.priors]
        return any(part.op in _KINKS for score in scores for part in _unchecked(score))

    @property
    def thresholds(self) -> Flags:
        """Which entries of x are compared with something, and so may matter without having a slope."""
        parts = (part for factor in self.program.factors for part in _unchecked(factor.body))
        return self.space.among(ir.weights_in(*(part for part in parts if part.op in ir.COMPARISONS)))

    def mean(self, loss: LossOf) -> Smooth:
        """The mean loss without the penalty, but less the log density of any priors, which counts once."""
        totals = [self.corpus.total(self.space, loss), *([self.prior] if self.program.priors else [])]
        return Smooth(totals, self.space.coordinates, self.counts.total)

    @cached_property
    def prior(self) -> Total:
        """Minus the log density of the priors, on the scale on which the weights were declared."""
        loss = _PriorLoss(Priors(self.program, self.space.sizes, self.space.domains))
        return Parts((), Team(1)).summed([PartLoss(self.space.bind(self.space.keys), loss)])


def _unchecked(node: ir.Node) -> Iterator[ir.Node]:
    """The parts that read weights, but for the conditions of checks."""
    if node.weighted:
        yield node
        for argument in node.args[node.op == "check" :]:
            yield from _unchecked(argument)


@dataclass(frozen=True, eq=False)
class Step:
    """An optimiser yields one for its start, and one after each iteration. It never writes to an x that it yielded."""

    iteration: int  # a step with the number of the last takes its place
    x: Reals  # the best so far
    objective: float  # with the penalty
    gradient_norm: float
    converged: bool = False
    doubt: str | None = None  # why it stops without having converged
    gain: float = math.nan  # roughly, how much lower the objective could go
    # Other reasons to stop, which `convergence` describes.
    runaway: Reals | None = None  # the direction, in moderate changes of the weights
    drifting: Flags | None = None  # like x
    collapsed: bool = False
    # Where it has converged: bool, like x.
    idle: Flags | None = None  # the weights that have no effect here
    bounded: Flags | None = None  # those that have all but reached a strict bound

    @property
    def is_last(self) -> bool:
        flawed = self.runaway is not None or self.drifting is not None or self.collapsed
        return self.converged or flawed or self.doubt is not None


def dot(a: Reals, b: Reals) -> float:
    """A long one goes to BLAS in pieces, since the sum of the whole would depend on its number of threads."""
    if len(a) <= _UNTHREADED:
        return float(np.vdot(a, b))
    whole = len(a) - len(a) % _UNTHREADED
    with np.errstate(all="ignore"):
        pieces = np.vecdot(a[:whole].reshape(-1, _UNTHREADED), b[:whole].reshape(-1, _UNTHREADED))
        return float(pieces.sum() + np.vdot(a[whole:], b[whole:]))
