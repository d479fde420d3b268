"""Truncated priors against SciPy, and what a fit says of the lines and options that have no effect."""

import warnings

import numpy as np
import pytest
from agreement import close
from scipy import stats

import fgc
from fgc.compiler.grounding.priors import Priors

pytestmark = pytest.mark.usefixtures("interpreted")

FAMILIES = {
    "normal(a, b)": lambda a, b: stats.norm(a, b),
    "normal(20 * a, b)": lambda a, b: stats.norm(20 * a, b),  # the bounds lie far out in a tail
    "normal(-20 * a, b)": lambda a, b: stats.norm(-20 * a, b),
    "student_t(3, a, b)": lambda a, b: stats.t(3, a, b),
    "lognormal(a, b)": lambda a, b: stats.lognorm(b, scale=np.exp(a)),
    "exponential(a * b)": lambda a, b: stats.expon(scale=1 / (a * b)),
    "gamma(2.5, a * b)": lambda a, b: stats.gamma(2.5, scale=1 / (a * b)),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("lower", "upper"), [(0.5, np.inf), (0, 2), (0.5, 2)])
def test_bounds_truncate_a_prior_whose_arguments_are_weights(family, lower, upper):
    model = fgc.compile(f"weight a > 0, b > 0, w > {lower} < {upper}\nfactor: w ~ {family}")

    def truth(a, b, w):
        whole = FAMILIES[family](a, b)
        mass = whole.sf(lower) - whole.sf(upper) if whole.median() < lower else whole.cdf(upper) - whole.cdf(lower)
        return whole.logpdf(w) - np.log(mass)

    at, gradient = np.array([0.8, 1.3, 1.1]), {name: np.zeros(()) for name in "abw"}
    weights = {name: np.array(value) for name, value in zip("abw", at, strict=True)}
    close(Priors(model._program, {}, {}).log_density(weights, gradient), truth(*at))
    close(list(gradient.values()), [(truth(*at + step) - truth(*at - step)) / 2e-6 for step in 1e-6 * np.eye(3)], 1e-6)


@pytest.mark.parametrize("family", ["gamma(a, 1)", "student_t(a, 0, 1)", "beta(2, a)"])
def test_a_truncation_without_a_derivative_is_refused_by_name(family):
    with pytest.raises(fgc.ModelError, match=f"truncate `{family.partition('(')[0]}`"):
        fgc.compile(f"weight a > 0, w > 0.1 < 0.9\nfactor: w ~ {family}")


def test_a_half_t_needs_no_distribution_function():
    fgc.compile("weight nu > 0, s > 0, w > 0\nfactor: w ~ student_t(nu, 0, s)")


def test_a_def_may_branch_on_its_weight_and_is_not_normalised_anew():
    text = "def f(x, r) = log(r / 2) - (r * x if x > 0 else -r * x)\nweight r > 0, w{}\nfactor: w ~ f(r)"
    assert fgc.compile(text.format(""))._program.priors[0].hyperparameters == ("r",)
    with pytest.warns(fgc.ModelWarning, match="within the bounds of `w`"):
        fgc.compile(text.format(" > 0"))


@pytest.mark.parametrize("line", ["factor: -w ** 2", "factor: w * limit", "factor: -(x - w) ** 2"])
def test_a_factor_without_a_random_variable_is_named(line):
    with pytest.warns(fgc.ModelWarning, match="cancels in Z") as said:
        fgc.compile(f"data limit: real\nvar x: real\nvar y: bool\nweight w\nfactor: w * y\n{line}")
    assert len(said) == 1 and line in str(said[0].message)


@pytest.mark.parametrize("option", ["l2", "l1"])
def test_a_penalty_names_the_weights_that_it_leaves_out(option):
    model = fgc.compile("var x: real\nweight m, sd > 0\nfactor: x ~ normal(m, sd)")
    with pytest.warns(fgc.ModelWarning, match=f"`{option}` has no effect on `sd`"):
        model.fit({"x": [1, 2, 4]}, **{option: 0.1})
    with warnings.catch_warnings():
        warnings.simplefilter("error", fgc.ModelWarning)
        for strength in (0, {"m": 0.1}):
            model.fit({"x": [1, 2, 4]}, **{option: strength})


def test_a_fit_names_its_hidden_variables(tmp_path):
    model = fgc.compile("var y, z: bool\nvar x: real\nweight w\nfactor: w * y\nfactor: x ~ normal(z, 1)")
    model.fit({"y": [0, 1, 1]}).save(tmp_path / "m.fgm")
    assert "hidden: z, x" in str(fgc.load(tmp_path / "m.fgm").training)
    assert "hidden" not in str(model.fit({"y": [0, 1], "z": [0, None], "x": [1.0, None]}).training)
