"""Each family of distributions, and each way to compose them, against SciPy."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.stats as st
from agreement import assert_agrees, close

import fgc
from fgc.compiler.ir.families import FAMILIES

pytestmark = pytest.mark.usefixtures("interpreted")

CASES = {  # the arguments, of which the reals are weights, and SciPy's distribution
    "binomial": ((12, 0.3), st.binom),
    "beta_binomial": ((12, 1.5, 2.5), st.betabinom),
    "poisson": ((3.5,), st.poisson),
    "neg_binomial_2": ((3.5, 1.7), lambda mean, size: st.nbinom(size, size / (size + mean))),
    "normal": ((0.5, 2.0), st.norm),
    "student_t": ((4.5, 0.5, 2.0), st.t),
    "cauchy": ((0.5, 2.0), st.cauchy),
    "lognormal": ((0.5, 0.7), lambda mu, sigma: st.lognorm(sigma, scale=math.exp(mu))),
    "exponential": ((1.5,), lambda rate: st.expon(scale=1 / rate)),
    "gamma": ((2.5, 1.5), lambda shape, rate: st.gamma(shape, scale=1 / rate)),
    "weibull": ((1.5, 2.5), lambda shape, scale: st.weibull_min(shape, scale=scale)),
    "beta": ((1.5, 2.5), st.beta),
    "uniform": ((0.5, 3.0), lambda lower, upper: st.uniform(lower, upper - lower)),
    "von_mises": ((2.5, 1.5), lambda mean, kappa: st.vonmises(kappa, mean)),
}


def model_of(name, form="{}", constant=()):
    """(a model of `x[n]`, the numbers of the arguments that are weights)."""
    values = CASES[name][0]
    free = [k for k, value in enumerate(values) if isinstance(value, float) and k not in constant]
    weights = [f"weight w{k} = {values[k]} > 0" + " < 1" * (name == "binomial") for k in free]
    call = f"{name}({', '.join(f'w{k}' if k in free else str(value) for k, value in enumerate(values))})"
    lines = ["size n", f"var x[n]: {FAMILIES[name].gives}", "data cut[n]: bool", *weights]
    return fgc.compile("\n".join([*lines, f"factor for i: x[i] ~ {form.format(call)}"])), free


def log_density(frozen, x):
    return frozen.logpmf(x) if hasattr(frozen.dist, "logpmf") else frozen.logpdf(x)


def drawn(name, count):
    values, make = CASES[name]
    return make(*values).rvs(count, random_state=1)


def best(name, free, log_likelihood):
    """The greatest log likelihood, by Nelder and Mead."""
    values, make = CASES[name]

    def loss(logs):
        given = dict(zip(free, np.exp(logs), strict=True))
        return np.nan_to_num(-log_likelihood(make(*(given.get(k, v) for k, v in enumerate(values)))), nan=1e9)

    start = np.log([values[k] for k in free])
    return -scipy.optimize.minimize(loss, start, method="Nelder-Mead", options={"fatol": 1e-7}).fun


def test_every_family_has_a_case():
    assert FAMILIES.keys() - CASES.keys() == {"bernoulli", "bernoulli_logit", "point"}


@pytest.mark.parametrize("name", CASES)
def test_the_density_the_distribution_function_and_the_draws(name):
    (values, make), (model, _), x = CASES[name], model_of(name), drawn(name, 7)
    frozen = make(*values)
    close(-model.nll({"x": x, "cut": [False] * 7}), log_density(frozen, x).sum())
    with np.errstate(divide="ignore"):
        sides = [np.exp(FAMILIES[name].log_side(side, x, *map(float, values))) for side in range(3)]
    close(sides[0] + sides[1], (frozen.cdf(x) - frozen.cdf(-np.pi) * FAMILIES[name].circular) % (1 + 1e-15))
    close(sum(sides), np.ones(7))
    gap = model.given(x=[None], cut=[False])
    draws, random = gap.sample(2000, seed=1)["x"][:, 0], np.random.default_rng(0)
    below = frozen.cdf(draws - (FAMILIES[name].gives == "int"))
    assert st.kstest(below + random.random(2000) * (frozen.cdf(draws) - below), "uniform").pvalue > 0.01
    if name == "cauchy":
        with pytest.raises(fgc.ModelError, match="`cauchy` has no mean"):
            gap.expect("x[0]")
    else:
        close(gap.expect("x[0]").value, frozen.mean())


@pytest.mark.parametrize("name", [name for name in CASES if name != "uniform"])
def test_a_fit_finds_the_maximum(name):
    (model, free), x = model_of(name), drawn(name, 80)
    rows = {"x": x, "cut": [False] * 80}
    close(-model.fit(rows, seed=1).nll(rows), best(name, free, lambda frozen: log_density(frozen, x).sum()), 1e-6)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", [name for name in CASES if name != "von_mises"])
def test_censoring(name, side):
    shapes = [k for k, argument in enumerate(FAMILIES[name].arguments) if argument.shape]
    model, free = model_of(name, f"{side}_censored({{0}}) if cut[i] else {{0}}", shapes)
    x = drawn(name, 30)
    cut = (np.arange(30) % 3 == 0) & (x < x.max())

    def expected(frozen):
        return np.where(cut, frozen.logsf(x) if side == "right" else frozen.logcdf(x), log_density(frozen, x)).sum()

    rows, (values, make) = {"x": x, "cut": cut}, CASES[name]
    close(-model.nll(rows), expected(make(*values)))
    if free and side == "right" and name != "uniform":
        close(-model.fit(rows, seed=1).nll(rows), best(name, free, expected), 1e-6)


@pytest.mark.parametrize("name", [name for name in CASES if FAMILIES[name].gives == "real"])
def test_a_prior_has_the_same_density(name):
    from fgc.compiler.grounding.priors import Priors

    values, make = CASES[name]
    frozen = make(*values)
    low, high = (-math.pi, math.pi) if name == "von_mises" else frozen.support()
    program = fgc.compile(f"weight w > {low} < {high}\nfactor: w ~ {name}({', '.join(map(str, values))})")._program
    gradient = {"w": np.zeros(())}
    close(Priors(program, {}, {}).log_density({"w": np.array(0.8)}, gradient), frozen.logpdf(0.8))
    close(gradient["w"], (frozen.logpdf(0.8 + 1e-6) - frozen.logpdf(0.8 - 1e-6)) / 2e-6, 1e-6)


def test_far_tails_and_limits_keep_their_digits():
    def score(call, value, kind="int"):
        return -fgc.compile(f"var x: {kind}\nfactor: x ~ {call}").nll({"x": value})

    close(score("right_censored(neg_binomial_2(2, 3))", 200), st.nbinom.logsf(200, 3, 0.6))
    close(score("neg_binomial_2(4, 1e13)", 7), st.poisson.logpmf(7, 4))
    close(score("neg_binomial_2(4, 2e4)", 7), st.nbinom.logpmf(7, 2e4, 2e4 / (2e4 + 4)))
    close(score("von_mises(0, 5000)", 0.01, "real"), st.vonmises.logpdf(0.01, 5000))
    close(score("right_censored(gamma(2, 1))", -1, "real"), 0)
    for link, noise in (("logistic", st.logistic), ("probit", st.norm)):
        model = fgc.compile(f"var y: 3\nconst cut = [0, 1]\nfactor: y ~ ordered_{link}(-30, cut)")
        close(-model.nll({"y": 1}), math.log(noise.sf(30) - noise.sf(31)))


@pytest.mark.filterwarnings("ignore:no factor uses")
@pytest.mark.parametrize(
    "lines",
    [
        "factor for t: x[t] ~ point(0) if z[t] == 0 else normal(w[z[t]], 1)",
        "factor for t: x[t] ~ gamma(2, w[0]) if z[t] == 0 else point(1.5) if z[t] == 1 else cauchy(0, w[1])",
        "factor for t: x[t] ~ beta(2, w[0]) if z[t] == 0 else uniform(-2, 1 + w[z[t]])",
        "factor for t: x[t] ~ normal(x[t-1] * w[z[t]], 1) if t > 0 else normal(0, 2)",
        "factor for t: k[t] ~ point(0) if z[t] == 0 else poisson(w[z[t]])",
        "factor for t: y[t] ~ point(low) if z[t] == 0 else ordered_probit(z[t], cut[z[t]])",
        "factor for t: y[t] ~ point(y[t-1]) if t > 0 and z[t] == 1 else ordered_logistic(w[z[t]], cut[0])",
    ],
)
def test_a_hidden_state_chooses_the_family(lines):
    text = f"""
        var z[3]: 3
        var y[3]: {{low, middle, high}}
        var x[3]: real
        var k[3]: int
        weight w[3] = [0.5, 1, 2] > 0, cut[3, 2] = [[-1, 0], [0, 2], [1, 1.5]]
        factor for t: 0.3 * (z[t] == z[t+1])
        {lines}
    """
    assert_agrees(text, evidence={"x": [0.0, 1.5, -0.4], "k": [0, 2, 0], "y": ["low", None, "high"]})


def test_a_forecast_of_a_choice():
    text = (
        "var dry: bool\nvar rain: real\nfactor: dry ~ bernoulli(0.3)\nfactor: rain ~ point(0) if dry else gamma(2, 4)"
    )
    posterior = fgc.compile(text).given()
    close(posterior.expect("rain").value, 0.7 * 0.5)
    draws = posterior.sample(500, seed=1)
    assert ((draws["rain"] == 0) == draws["dry"]).all()


def test_em_gives_the_closed_form_within_a_branch():
    text = """
        var dry: bool
        var rain: real
        weight p > 0 < 1, rate > 0
        factor: dry ~ bernoulli(p)
        factor: rain ~ point(0) if dry else exponential(rate)
    """
    fitted = fgc.compile(text).fit([{"rain": value} for value in (0, 0, 1.0, 2.0, 4.5)], seed=1)
    close([fitted.weight("p"), fitted.weight("rate")], [0.4, 3 / 7.5], 1e-6)
