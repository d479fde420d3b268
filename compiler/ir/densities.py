"""The families of distributions, for variables and priors alike. Names and the order of arguments are Stan's.

A row of `FAMILIES` is all that there is to one: its log density, mean and tails as expressions, which are compiled
and differentiated like any other, and SciPy's distribution, for draws and the values of its distribution function.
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
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import SufficientStatistic

NEVER = ir.const(-math.inf)
_ZERO, _ONE, _UNDEFINED = ir.const(0.0), ir.const(1.0), ir.const(math.nan)
_exp, _lgamma, _softplus = (partial(ir.apply, op) for op in ("exp", "lgamma", "softplus"))

Tails = tuple[Node, Node]  # log P(X <= x), log P(X > x)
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
        """As the declaration of a weight that stays inside it has them."""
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


# Pieces of formulas


def log(x: Node) -> Node:
    """log(x), without the round trip through a link function, which would underflow."""
    return x.args[0] if x.op == "exp" else -_softplus(-x.args[0]) if x.op == "sigmoid" else ir.apply("log", x)


def _complement(p: Node) -> Node:
    return ir.apply(p.op, -p.args[0]) if p.op in ("sigmoid", "Phi") else 1 - p


def times_log(count: Node, x: Node) -> Node:
    """count * log(x), which is 0 for a count of 0."""
    return ir.choose(ir.apply("==", count, _ZERO), _ZERO, count * log(x))


def _log1m_exp(x: Node) -> Node:
    """log(1 - exp(x))"""
    return log(-ir.apply("expm1", x))


def log_between(low: Tails, high: Tails) -> Node:
    """The log probability between two points. The smaller tails are subtracted, since they keep their digits."""
    upper, lower = low[1] + _log1m_exp(high[1] - low[1]), high[0] + _log1m_exp(low[0] - high[0])
    return ir.choose(ir.apply("<", low[1], low[0]), upper, lower)


def _log_beta(a: Node, b: Node) -> Node:
    return _lgamma(a) + _lgamma(b) - _lgamma(a + b)


def _of_trials(k: Node, n: Node, rest: Node) -> Node:
    """The log of n choose k, plus the rest; k is at most n."""
    return ir.choose(ir.apply(">", k, n), NEVER, _lgamma(n + 1) - (_lgamma(k + 1) + _lgamma(n - k + 1)) + rest)


# Log densities


def normal(x: Node, mean: Node, sd: Node) -> Node:
    z = (x - mean) / sd
    return -0.5 * (z * z) - log(sd) - math.log(math.tau) / 2


def student_t(x: Node, nu: Node, location: Node, scale: Node) -> Node:
    z, power = (x - location) / scale, 0.5 * (nu + 1)
    height = _lgamma(power) - _lgamma(0.5 * nu) - 0.5 * log(math.pi * nu) - log(scale)
    return height - power * ir.apply("log1p", z * z / nu)


def gamma(x: Node, shape: Node, rate: Node) -> Node:
    return (shape * log(rate) - _lgamma(shape)) + _power(x, shape) - rate * x


def beta(x: Node, a: Node, b: Node) -> Node:
    return _power(x, a) + _power(_complement(x), b) - _log_beta(a, b)


def _power(x: Node, shape: Node) -> Node:
    """(shape - 1) log(x). A weight x may lie on its bound 0, where a constant shape of 1 must give 0."""
    return (shape - 1) * log(x) if shape.weighted else times_log(shape - 1, x)


def _weibull(x: Node, shape: Node, scale: Node) -> Node:
    return log(shape) - shape * log(scale) + _power(x, shape) - _hazard(x, shape, scale)


def _hazard(x: Node, shape: Node, scale: Node) -> Node:
    """The cumulative hazard of the Weibull distribution."""
    return _exp(shape * (log(x) - log(scale)))


def _uniform(x: Node, lower: Node, upper: Node) -> Node:
    return ir.choose(ir.both(ir.apply("<=", x, upper), ir.apply("<=", lower, x)), -log(upper - lower), NEVER)


def _von_mises(x: Node, mean: Node, kappa: Node) -> Node:
    return kappa * (ir.apply("cos", x - mean) - 1) - (ir.apply("log_i0e", kappa) + math.log(math.tau))


def _binomial(k: Node, n: Node, p: Node) -> Node:
    return _of_trials(k, n, times_log(k, p) + times_log(n - k, _complement(p)))


def _beta_binomial(k: Node, n: Node, a: Node, b: Node) -> Node:
    return _of_trials(k, n, _lgamma(k + a) + _lgamma(n - k + b) - _lgamma(n + a + b) - _log_beta(a, b))


def _neg_binomial(k: Node, mean: Node, size: Node) -> Node:
    """As the Poisson's, times terms that vanish as the size grows. Stirling's series keeps their digits there."""
    stirling = (k + size - 0.5) * ir.apply("log1p", k / size) - k - k / (12 * size * (k + size))
    rising = ir.choose(ir.apply(">", size, ir.const(1e4)), stirling, _lgamma(k + size) - _lgamma(size) - k * log(size))
    return times_log(k, mean) - _lgamma(k + 1) + rising - (k + size) * ir.apply("log1p", mean / size)


# Tails


def _symmetric(op: str, z: Node, *shapes: Node) -> Tails:
    return ir.apply(op, *shapes, z), ir.apply(op, *shapes, -z)


def _normal_tails(x: Node, mean: Node, sd: Node) -> Tails:
    return _symmetric("log_Phi", (x - mean) / sd)


def _student_tails(x: Node, nu: Node, location: Node, scale: Node) -> Tails:
    return _symmetric("log_student_cdf", (x - location) / scale, nu)


def _gamma_tails(x: Node, shape: Node, rate: Node) -> Tails:
    return ir.apply("log_gamma_cdf", shape, rate * x), ir.apply("log_gamma_sf", shape, rate * x)


def _of_hazard(hazard: Node) -> Tails:
    return _log1m_exp(-hazard), -hazard


def _uniform_tails(x: Node, lower: Node, upper: Node) -> Tails:
    x = ir.apply("min", ir.apply("max", x, lower), upper)
    return log((x - lower) / (upper - lower)), log((upper - x) / (upper - lower))


def _log_sum(density: Callable[..., Node], low: Node, high: Node, *arguments: Node) -> Node:
    """The log probability of the counts from `low` to `high`."""
    count = ir.index("")
    step = ir.loop(count, ir.apply("int", low), ir.apply("int", high) + 1)
    return ir.reduce("logsumexp", (step,), density(ir.real(count), *arguments))


def _summed_tails(density: Callable[..., Node], k: Node, *arguments: Node) -> Tails:
    """For any family of counts. Where the upper tail is lost in rounding, it is summed over the next 1,000."""
    below = _log_sum(density, _ZERO, k, *arguments)
    far = _log_sum(density, k + 1, k + 1000, *arguments)
    return below, ir.choose(ir.apply("<", below, ir.const(-1e-10)), _log1m_exp(below), far)


# Sufficient statistics


def _mean_of(weight: Node, above: Node, below: Node = _ONE) -> Statistics:
    """If the argument is a weight, its best value is the ratio of those sums."""
    return [SufficientStatistic("mean", weight, above, below)] if weight.op == "weight" else []


def _rate_of(rate: Node, events: Node, time: Node) -> Statistics:
    """For a rate that is a weight, or a weight times an exposure."""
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
    """They give no M-step, but a place to start from."""
    return [replace(each, closed=False) for each in statistics]


# The families

_LOCATION, _SCALE = Argument("location"), Argument("scale", "a scale", POSITIVE)
_RATE, _SHAPE = Argument("rate", "a rate", POSITIVE), Argument("shape", "a shape", POSITIVE)
_P, _TRIALS = Argument("p", "a probability", PROBABILITY), Argument("n", "the number of trials", NOT_NEGATIVE, True)

FAMILIES: Mapping[str, Family] = {
    "bernoulli": Family(
        "truth",
        (_P,),
        lambda x, p: ir.choose(x, log(p), log(_complement(p))),
        mean=lambda p: p,
        scipy=lambda stats, p: stats.bernoulli(p),
        statistics=lambda x, p: _mean_of(p, x),
    ),
    "bernoulli_logit": Family(
        "truth",
        (Argument("z"),),
        lambda x, z: -_softplus(ir.choose(x, -_ONE, _ONE) * z),
        mean=lambda z: ir.apply("sigmoid", z),
        scipy=lambda stats, z: stats.bernoulli(ir.FUNCTIONS["sigmoid"](z)),
    ),
    "binomial": Family(
        "int",
        (_TRIALS, _P),
        _binomial,
        mean=lambda n, p: n * p,
        scipy=lambda stats, n, p: stats.binom(n, p),
        log_tails=partial(_summed_tails, _binomial),
        support=NOT_NEGATIVE,
        statistics=lambda k, n, p: _mean_of(p, k, n),
    ),
    "beta_binomial": Family(
        "int",
        (_TRIALS, replace(_SHAPE, name="a"), replace(_SHAPE, name="b")),
        _beta_binomial,
        mean=lambda n, a, b: n * a / (a + b),
        scipy=lambda stats, n, a, b: stats.betabinom(n, a, b),
        log_tails=partial(_summed_tails, _beta_binomial),
        support=NOT_NEGATIVE,
    ),
    "poisson": Family(
        "int",
        (replace(_RATE, range=NOT_NEGATIVE),),
        lambda k, rate: times_log(k, rate) - rate - _lgamma(k + 1),
        mean=lambda rate: rate,
        scipy=lambda stats, rate: stats.poisson(rate),
        log_tails=lambda k, rate: _gamma_tails(rate, k + 1, _ONE)[::-1],
        support=NOT_NEGATIVE,
        statistics=lambda k, rate: _rate_of(rate, k, _ONE),
    ),
    "neg_binomial_2": Family(
        "int",
        (Argument("mean", "a mean", NOT_NEGATIVE), Argument("size", "a size", POSITIVE)),
        _neg_binomial,
        mean=lambda mean, _: mean,
        scipy=lambda stats, mean, size: stats.nbinom(size, size / (size + mean)),
        log_tails=partial(_summed_tails, _neg_binomial),
        support=NOT_NEGATIVE,
        statistics=lambda k, mean, _: _starts(_rate_of(mean, k, _ONE)),
    ),
    "normal": Family(
        "real",
        (Argument("mean"), Argument("sd", "a standard deviation", POSITIVE)),
        normal,
        mean=lambda mean, _: mean,
        scipy=lambda stats, mean, sd: stats.norm(mean, sd),
        log_tails=_normal_tails,
        statistics=_moments,
        centre=0,
    ),
    "student_t": Family(
        "real",
        (Argument("nu", "the degrees of freedom", POSITIVE, shape=True), _LOCATION, _SCALE),
        student_t,
        mean=lambda nu, location, _: ir.choose(ir.apply(">", nu, _ONE), location, _UNDEFINED),
        scipy=lambda stats, nu, location, scale: stats.t(nu, location, scale),
        log_tails=_student_tails,
        statistics=lambda x, _, location, scale: _starts(_moments(x, location, scale)),
        centre=1,
    ),
    "cauchy": Family(
        "real",
        (_LOCATION, _SCALE),
        lambda x, location, scale: student_t(x, _ONE, location, scale),
        mean=lambda *_: _UNDEFINED,
        scipy=lambda stats, location, scale: stats.cauchy(location, scale),
        log_tails=lambda x, location, scale: _student_tails(x, _ONE, location, scale),
        statistics=lambda x, location, scale: _starts(_moments(x, location, scale)),
        centre=0,
    ),
    "lognormal": Family(
        "real",
        (Argument("mu"), replace(_SCALE, name="sigma")),
        lambda x, mu, sigma: normal(log(x), mu, sigma) - log(x),
        mean=lambda mu, sigma: _exp(mu + sigma * sigma / 2),
        scipy=lambda stats, mu, sigma: stats.lognorm(sigma, scale=np.exp(mu)),
        log_tails=lambda x, mu, sigma: _normal_tails(log(x), mu, sigma),
        support=POSITIVE,
        statistics=lambda x, mu, sigma: _moments(log(x), mu, sigma),
    ),
    "exponential": Family(
        "real",
        (_RATE,),
        lambda x, rate: log(rate) - rate * x,
        mean=lambda rate: 1 / rate,
        scipy=lambda stats, rate: stats.expon(scale=1 / rate),
        log_tails=lambda x, rate: _of_hazard(rate * x),
        support=NOT_NEGATIVE,
        statistics=lambda x, rate: _rate_of(rate, _ONE, x),
    ),
    "gamma": Family(
        "real",
        (replace(_SHAPE, shape=True), _RATE),
        gamma,
        mean=lambda shape, rate: shape / rate,
        scipy=lambda stats, shape, rate: stats.gamma(shape, scale=1 / rate),
        log_tails=_gamma_tails,
        support=POSITIVE,
        statistics=lambda x, shape, rate: _rate_of(rate, shape, x),
    ),
    "weibull": Family(
        "real",
        (_SHAPE, _SCALE),
        _weibull,
        mean=lambda shape, scale: scale * _exp(_lgamma(1 + 1 / shape)),
        scipy=lambda stats, shape, scale: stats.weibull_min(shape, scale=scale),
        log_tails=lambda x, shape, scale: _of_hazard(_hazard(x, shape, scale)),
        support=POSITIVE,
        statistics=lambda x, _, scale: _starts(_mean_of(scale, x)),
    ),
    "beta": Family(
        "real",
        (replace(_SHAPE, name="a", shape=True), replace(_SHAPE, name="b", shape=True)),
        beta,
        mean=lambda a, b: a / (a + b),
        scipy=lambda stats, a, b: stats.beta(a, b),
        log_tails=lambda x, a, b: (ir.apply("log_beta_cdf", a, b, x), ir.apply("log_beta_cdf", b, a, 1 - x)),
        support=Range(0.0, 1.0, open=True),
    ),
    "uniform": Family(
        "real",
        (Argument("lower"), Argument("upper", follows=True)),
        _uniform,
        mean=lambda lower, upper: (lower + upper) / 2,
        scipy=lambda stats, lower, upper: stats.uniform(lower, upper - lower),
        log_tails=_uniform_tails,
    ),
    "von_mises": Family(
        "real",
        (Argument("mean"), Argument("kappa", "a concentration", NOT_NEGATIVE)),
        _von_mises,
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


# Ordered labels: a label is the interval between two cuts in which z plus noise falls. Each of these takes
# (z, the cut below, the cut above, whether there is one below, whether there is one above).


def _ordered_logistic(z: Node, below: Node, above: Node, has_below: Node, has_above: Node) -> Node:
    """sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a))"""
    ends = ir.choose(has_below, _softplus(below - z), _ZERO) + ir.choose(has_above, _softplus(z - above), _ZERO)
    return ir.choose(ir.both(has_below, has_above), _log1m_exp(below - above), _ZERO) - ends


def _ordered_probit(z: Node, below: Node, above: Node, has_below: Node, has_above: Node) -> Node:
    low, high = _symmetric("log_Phi", below - z), _symmetric("log_Phi", above - z)
    return ir.choose(has_below, ir.choose(has_above, log_between(low, high), low[1]), high[0])


ORDINAL: Mapping[str, Callable[..., Node]] = {"ordered_logistic": _ordered_logistic, "ordered_probit": _ordered_probit}
