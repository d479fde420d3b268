"""Default fits of public studies, against the figures of statsmodels, hmmlearn, poLCA and transfer matrices."""

import numpy as np
import pytest
from agreement import close
from places import SHARED, needs_shared

import fgc

pytestmark = needs_shared

ODDS = "bias[Rejected, Male] - bias[Admitted, Male] - bias[Rejected, Female] + bias[Admitted, Female]"
FIGURES = {  # the log likelihood, and estimates with their standard errors
    "studies/birthwt": (-100.642398, {"base": (0.4806, 1.1969), "slope[lwt]": (-0.0154, 0.0069)}),
    "studies/anes96": (-1461.922747, {}),
    "studies/admissions": (None, {ODDS: (0.099870, 0.080846)}),
    "studies/hamilton": (-181.263394, {"max(mean[0], mean[1])": (1.1635, 0.0745)}),
    "models/rain": (-17810.781886, {"dry": (0.15895, 0.00814), "same": (0.85042, 0.01313)}),
}


def fit(name, **consts):
    path = SHARED / "studies" / name
    return fgc.load(path.with_suffix(".fg"), consts).fit(path.with_suffix(".csv"), seed=1)


def total(fitted):
    return -fitted.training.objective * fitted.training.examples


@pytest.mark.parametrize("study", FIGURES)
def test_estimates_and_standard_errors(study):
    model, (log_likelihood, figures) = fgc.load(SHARED / f"{study}.fg"), FIGURES[study]
    learn = model._program.commands[0]
    examples = (SHARED / study).parent / learn.arguments[0]
    s = model.fit(examples, **learn.options).summary(examples)
    assert log_likelihood is None or s.log_likelihood == pytest.approx(log_likelihood, abs=1e-6)
    for expression, expected in figures.items():
        assert s.of(expression)[:2] == pytest.approx(expected, abs=6e-5)


def test_nile():
    fitted = fit("nile")
    p, low = fitted.given(SHARED / "studies/nile.csv"), fitted.weights["mean"].argmin()
    close([total(fitted), *sorted(fitted.weights["mean"])], [-629.804456, 850.757, 1097.153], 1e-6)
    close([p.filter()["regime"][28, low], p.marginals()["regime"][28, low]], [0.42768, 0.94653], 1e-5)


def test_earthquakes():
    fitted = fit("earthquakes")
    counts = np.genfromtxt(SHARED / "studies/earthquakes.csv", delimiter=",", names=True)["quakes"]
    forecast = fitted.given(quakes=[*counts, None]).expect("quakes[n - 1]").value
    close([total(fitted), forecast, total(fit("earthquakes", K=3))], [-341.878701, 16.18507, -328.527483], 2e-6)


@pytest.mark.parametrize(
    ("name", "consts", "expected"), [("carcinoma", {"K": 4}, -289.2858), ("lsat", {}, -2466.653388)]
)
def test_the_likelihood(name, consts, expected):
    assert abs(total(fit(name, **consts)) - expected) < 1e-4


def test_raters():
    assert total(fit("anesthesia")) > -190.7311


@pytest.mark.parametrize(("study", "K", "counts"), [("carcinoma", 4, (31, 118)), ("earthquakes", 3, (11, 107))])
def test_parameters_and_observations(study, K, counts):
    rows = SHARED / f"studies/{study}.csv"
    s = fgc.load(SHARED / f"studies/{study}.fg", {"K": K}).fit(rows, seed=1, restarts=1).summary(rows)
    assert (s.parameters, s.observations) == counts
