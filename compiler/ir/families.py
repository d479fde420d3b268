"""The families of distributions, for variables and priors alike. Names and the order of arguments are Stan's.

A row of `FAMILIES` is all that there is to one: its log density, mean, tails and sufficient statistics as expressions,
and SciPy's distribution, for draws and the values of its distribution function.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from fgc.base.arrays import Array, Reals
from fgc.compiler import ir
from fgc.compiler.ir import Node, densities
from fgc.compiler.ir.densities import NEVER, Tails, log
from fgc.compiler.ir.program import SufficientStatistic

_ZERO, _ONE, _UNDEFINED = ir.const(0.0), ir.const(1.0), ir.const(math.nan)

Statistics = list[SufficientStatistic]


@dataclass(frozen=True)
class Range:
    """An interval of the reals."""

    low: float = -math.inf
    high: float = math.inf
    open: bool = False  # whether its ends are ruled out

    def holds(self, x: Node) -> Node:
        """The condition that x lies in it."""
        less = "<" if self.open else "<="
        above = ir.apply(less, ir.const(self.low), x) if self.low > -math.inf else ir.TRUE
        return ir.both(above, ir.apply(less, x, ir.const(self.high))) if self.high < math.inf else above

    def within(self, other: Range) -> bool:
        touches = self.low == other.low > -math.inf or self.high == other.high < math.inf
        return other.low <= self.low and self.high <= other.high and (self.open or not (other.open and touches))

    @property
    def bounds(self) -> str:
        """The range's bounds, as the declaration of a weight that stays inside it has them."""
        return f"> {self.low:g}" + f" < {self.high:g}" * (self.high < math.inf)

    def __str__(self) -> str:
        if self.high < math.inf:
            return f"between {self.low:g} and {self.high:g}" if self.open else f"from {self.low:g} to {self.high:g}"
        return f"{'above' if self.open else 'at least'} {self.low:g}"


ANY, NOT_NEGATIVE, POSITIVE, PROBABILITY = Range(), Range(0.0), Range(0.0, open=True), Range(0.0, 1.0)


@dataclass(frozen=True)
class Argument:
    name: str
    what: str = ""  # for the message that it is out of its range
    range: Range = ANY
    whole: bool = False  # it is an integer
    follows: bool = False  # it is above the argument before it
    shape: bool = False  # the family's tails have no derivative in it


@dataclass(frozen=True)
class Family:
    """A family of distributions. Its functions take the value, if they need one, and then the arguments."""

    gives: Literal["real", "int", "truth", "any"]
    arguments: tuple[Argument, ...]
    log_density: Callable[..., Node]  # within the support
    mean: Callable[..., Node]  # NaN if there is none
    scipy: Callable[..., Any]  # the frozen distribution, given `scipy.stats` and arrays
    log_tails: Callable[..., Tails] | None = None  # within the support
    support: Range = ANY
    statistics: Callable[..., Statistics] = lambda *_: []
    centre: int | None = None  # the argument about which it is symmetric
    circular: bool = False  # its value is an angle, which is counted within pi of the first argument

    def tails(self, x: Node, *arguments: Node) -> Tails:
        """(log P(X <= x), log P(X > x)) for any x."""
        assert self.log_tails is not None
        below, above = self.log_tails(x, *arguments)
        if self.support.low > -math.inf:
            inside = ir.apply(">=" if self.gives == "int" else ">", x, ir.const(self.support.low))
            below, above = ir.choose(inside, below, NEVER), ir.choose(inside, above, _ZERO)
        if self.support.high < math.inf:
            inside = ir.apply("<", x, ir.const(self.support.high))
            below, above = ir.choose(inside, below, _ZERO), ir.choose(inside, above, NEVER)
        return below, above

    def draw(self, random: np.random.Generator, *arguments: Reals) -> Array:
        """One draw for each entry of the arguments. One that is out of its range raises ValueError."""
        return self._wrapped(self._frozen(arguments).rvs(size=arguments[0].shape, random_state=random), arguments)

    def log_side(self, side: int, x: Array, *arguments: Reals, censored: str | None = None) -> Reals:
        """log P(X < x), log P(X = x) or log P(X > x), as `side` is 0, 1 or 2. An angle is counted from -pi.

        A censored x stands for its whole tail.
        """
        x, *given = np.broadcast_arrays(x, *arguments)
        frozen, atoms = self._frozen(tuple(given)), self.gives != "real"
        if self.circular:
            below = np.clip(frozen.cdf((x + math.pi) % math.tau - math.pi) - frozen.cdf(-math.pi), 0.0, 1.0)
            return np.asarray(np.log([below, np.zeros_like(below), 1 - below][side]))
        if censored:  # the true value is above x, or else at most x
            first, second = frozen.logcdf(x), frozen.logsf(x)
            return np.asarray(
                [first, second, -np.inf][side] if censored == "right_censored" else [-np.inf, first, second][side]
            )
        if side == 1:
            return np.asarray(frozen.logpmf(x) if atoms else -np.inf)
        return np.asarray(frozen.logsf(x) if side else frozen.logcdf(np.nextafter(x, -np.inf) if atoms else x))

    def _frozen(self, arguments: tuple[Reals, ...]) -> Any:
        pairs = zip(arguments, self.arguments, strict=True)
        with np.errstate(all="ignore"):
            return self.scipy(_Stats(), *(x.astype(int) if a.whole else x for x, a in pairs))

    def _wrapped(self, x: Array, arguments: tuple[Reals, ...]) -> Array:
        return np.asarray((x - arguments[0] + math.pi) % math.tau + arguments[0] - math.pi if self.circular else x)


class _Stats:
    """Stands for `scipy.stats`, whose own freezing of a distribution takes longer than a thousand draws from it."""

    def __getattr__(self, name: str) -> Callable[..., _Frozen]:
        return lambda *arguments, **named: _Frozen(
            getattr(importlib.import_module("scipy.stats"), name), arguments, named
        )


@dataclass(frozen=True)
class _Frozen:
    distribution: Any
    arguments: tuple[Any, ...]
    named: Mapping[str, Any]

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *x, **more: getattr(self.distribution, method)(*x, *self.arguments, **self.named, **more)


# Sufficient statistics


def _mean_of(weight: Node, above: Node, below: Node = _ONE) -> Statistics:
    """The statistic of a mean. If the argument is a weight, its best value is the ratio of those sums."""
    return [SufficientStatistic("mean", weight, above, below)] if weight.op == "weight" else []


def _rate_of(rate: Node, events: Node, time: Node) -> Statistics:
    """The statistics of a rate that is a weight, or a weight times an exposure."""
    for weight, exposure in (rate.args, rate.args[::-1]) if rate.op == "*" else ():
        if weight.op == "weight" and not exposure.weighted:
            return _mean_of(weight, events, exposure * time)
    return _mean_of(rate, events, time)


def _moments(x: Node, mean: Node, sd: Node) -> Statistics:
    """One added weight at a time can take the residual's mean: that of a hidden state, if there is one."""
    residual, precision = x - mean, 1 / (sd * sd)
    added = sorted(_added_weights(mean), key=lambda weight: not weight.states)[:1]
    found = [SufficientStatistic("mean", weight, (residual + weight) * precision, precision) for weight in added]
    return found + [SufficientStatistic("scale", sd, residual * residual, _ONE)] * (sd.op == "weight")


def _added_weights(node: Node) -> Iterator[Node]:
    if node.op == "weight":
        yield node
    for part in node.args if node.op == "+" else node.args[:1] if node.op == "-" else ():
        yield from _added_weights(part)


def _starts(statistics: Statistics) -> Statistics:
    """The statistics, marked as giving no M-step, but a place to start from."""
    return [replace(each, closed=False) for each in statistics]


# The families

_LOCATION, _SCALE = Argument("location"), Argument("scale", "a scale", POSITIVE)
_RATE, _SHAPE = Argument("rate", "a rate", POSITIVE), Argument("shape", "a shape", POSITIVE)
_P, _TRIALS = Argument("p", "a probability", PROBABILITY), Argument("n", "the number of trials", NOT_NEGATIVE, True)

FAMILIES: Mapping[str, Family] = {
    "bernoulli": Family(
        "truth",
        (_P,),
        lambda x, p: ir.choose(x, log(p), log(densities.complement(p))),
        mean=lambda p: p,
        scipy=lambda stats, p: stats.bernoulli(p),
        statistics=lambda x, p: _mean_of(p, x),
    ),
    "bernoulli_logit": Family(
        "truth",
        (Argument("z"),),
        lambda x, z: -ir.apply("softplus", ir.choose(x, -_ONE, _ONE) * z),
        mean=lambda z: ir.apply("sigmoid", z),
        scipy=lambda stats, z: stats.bernoulli(ir.FUNCTIONS["sigmoid"](z)),
    ),
    "binomial": Family(
        "int",
        (_TRIALS, _P),
        densities.binomial,
        mean=lambda n, p: n * p,
        scipy=lambda stats, n, p: stats.binom(n, p),
        log_tails=partial(densities.summed_tails, densities.binomial),
        support=NOT_NEGATIVE,
        statistics=lambda k, n, p: _mean_of(p, k, n),
    ),
    "beta_binomial": Family(
        "int",
        (_TRIALS, replace(_SHAPE, name="a"), replace(_SHAPE, name="b")),
        densities.beta_binomial,
        mean=lambda n, a, b: n * a / (a + b),
        scipy=lambda stats, n, a, b: stats.betabinom(n, a, b),
        log_tails=partial(densities.summed_tails, densities.beta_binomial),
        support=NOT_NEGATIVE,
    ),
    "poisson": Family(
        "int",
        (replace(_RATE, range=NOT_NEGATIVE),),
        lambda k, rate: densities.times_log(k, rate) - rate - ir.apply("lgamma", k + 1),
        mean=lambda rate: rate,
        scipy=lambda stats, rate: stats.poisson(rate),
        log_tails=lambda k, rate: densities.gamma_tails(rate, k + 1, _ONE)[::-1],
        support=NOT_NEGATIVE,
        statistics=lambda k, rate: _rate_of(rate, k, _ONE),
    ),
    "neg_binomial_2": Family(
        "int",
        (Argument("mean", "a mean", NOT_NEGATIVE), Argument("size", "a size", POSITIVE)),
        densities.neg_binomial,
        mean=lambda mean, _: mean,
        scipy=lambda stats, mean, size: stats.nbinom(size, size / (size + mean)),
        log_tails=partial(densities.summed_tails, densities.neg_binomial),
        support=NOT_NEGATIVE,
        statistics=lambda k, mean, _: _starts(_rate_of(mean, k, _ONE)),
    ),
    "normal": Family(
        "real",
        (Argument("mean"), Argument("sd", "a standard deviation", POSITIVE)),
        densities.normal,
        mean=lambda mean, _: mean,
        scipy=lambda stats, mean, sd: stats.norm(mean, sd),
        log_tails=densities.normal_tails,
        statistics=_moments,
        centre=0,
    ),
    "student_t": Family(
        "real",
        (Argument("nu", "the degrees of freedom", POSITIVE, shape=True), _LOCATION, _SCALE),
        densities.student_t,
        mean=lambda nu, location, _: ir.choose(ir.apply(">", nu, _ONE), location, _UNDEFINED),
        scipy=lambda stats, nu, location, scale: stats.t(nu, location, scale),
        log_tails=densities.student_tails,
        statistics=lambda x, _, location, scale: _starts(_moments(x, location, scale)),
        centre=1,
    ),
    "cauchy": Family(
        "real",
        (_LOCATION, _SCALE),
        lambda x, location, scale: densities.student_t(x, _ONE, location, scale),
        mean=lambda *_: _UNDEFINED,
        scipy=lambda stats, location, scale: stats.cauchy(location, scale),
        log_tails=lambda x, location, scale: densities.student_tails(x, _ONE, location, scale),
        statistics=lambda x, location, scale: _starts(_moments(x, location, scale)),
        centre=0,
    ),
    "lognormal": Family(
        "real",
        (Argument("mu"), replace(_SCALE, name="sigma")),
        lambda x, mu, sigma: densities.normal(log(x), mu, sigma) - log(x),
        mean=lambda mu, sigma: ir.apply("exp", mu + sigma * sigma / 2),
        scipy=lambda stats, mu, sigma: stats.lognorm(sigma, scale=np.exp(mu)),
        log_tails=lambda x, mu, sigma: densities.normal_tails(log(x), mu, sigma),
        support=POSITIVE,
        statistics=lambda x, mu, sigma: _moments(log(x), mu, sigma),
    ),
    "exponential": Family(
        "real",
        (_RATE,),
        lambda x, rate: log(rate) - rate * x,
        mean=lambda rate: 1 / rate,
        scipy=lambda stats, rate: stats.expon(scale=1 / rate),
        log_tails=lambda x, rate: densities.hazard_tails(rate * x),
        support=NOT_NEGATIVE,
        statistics=lambda x, rate: _rate_of(rate, _ONE, x),
    ),
    "gamma": Family(
        "real",
        (replace(_SHAPE, shape=True), _RATE),
        densities.gamma,
        mean=lambda shape, rate: shape / rate,
        scipy=lambda stats, shape, rate: stats.gamma(shape, scale=1 / rate),
        log_tails=densities.gamma_tails,
        support=POSITIVE,
        statistics=lambda x, shape, rate: _rate_of(rate, shape, x),
    ),
    "weibull": Family(
        "real",
        (_SHAPE, _SCALE),
        densities.weibull,
        mean=lambda shape, scale: scale * ir.apply("exp", ir.apply("lgamma", 1 + 1 / shape)),
        scipy=lambda stats, shape, scale: stats.weibull_min(shape, scale=scale),
        log_tails=lambda x, shape, scale: densities.hazard_tails(densities.weibull_hazard(x, shape, scale)),
        support=POSITIVE,
        statistics=lambda x, _, scale: _starts(_mean_of(scale, x)),
    ),
    "beta": Family(
        "real",
        (replace(_SHAPE, name="a", shape=True), replace(_SHAPE, name="b", shape=True)),
        densities.beta,
        mean=lambda a, b: a / (a + b),
        scipy=lambda stats, a, b: stats.beta(a, b),
        log_tails=lambda x, a, b: (ir.apply("log_beta_cdf", a, b, x), ir.apply("log_beta_cdf", b, a, 1 - x)),
        support=Range(0.0, 1.0, open=True),
    ),
    "uniform": Family(
        "real",
        (Argument("lower"), Argument("upper", follows=True)),
        densities.uniform,
        mean=lambda lower, upper: (lower + upper) / 2,
        scipy=lambda stats, lower, upper: stats.uniform(lower, upper - lower),
        log_tails=densities.uniform_tails,
    ),
    "von_mises": Family(
        "real",
        (Argument("mean"), Argument("kappa", "a concentration", NOT_NEGATIVE)),
        densities.von_mises,
        mean=lambda mean, _: mean,
        scipy=lambda stats, mean, kappa: stats.vonmises(np.where(kappa == 0, 1e-300, kappa), mean),
        circular=True,
    ),
    "point": Family(
        "any",
        (Argument("value"),),
        lambda x, value: ir.choose(ir.apply("==", x, value), _ZERO, NEVER),
        mean=lambda value: value,
        scipy=lambda _, value: _Point(value),
    ),
}


@dataclass(frozen=True)
class _Point:
    """The distribution that SciPy lacks: all of it is at one value."""

    value: Reals

    def rvs(self, **_: Any) -> Reals:
        return self.value

    def logcdf(self, x: Reals) -> Reals:
        return np.where(x >= self.value, 0.0, -np.inf)

    def logsf(self, x: Reals) -> Reals:
        return np.where(x < self.value, 0.0, -np.inf)

    def logpmf(self, x: Reals) -> Reals:
        return np.where(x == self.value, 0.0, -np.inf)
