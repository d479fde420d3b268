"""The planner's routes for models with global factors, through the public calls."""

import itertools

import numpy as np
import pytest

import fgc

pytestmark = pytest.mark.usefixtures("interpreted")

COUNTED = """
const n = 5
var y[n]: bool
factor for i in 0..n-1: 0.2 * i * y[i]
factor: -0.3 * (count(y[i] for i) - 2) ** 2
"""
STATES = np.array(list(itertools.product([0, 1], repeat=5)))
SCORES = STATES @ (0.2 * np.arange(5)) - 0.3 * (STATES.sum(axis=1) - 2) ** 2
LOG_Z = np.logaddexp.reduce(SCORES)
P = np.exp(SCORES - LOG_Z)


@pytest.mark.parametrize(
    ("method", "within"),
    [("auto", 1e-9), ("minibucket", 1e-9), ("bp", 1e-3), ("importance", 0.04), ("gibbs", 0.05), ("meanfield", 0.3)],
)
def test_a_count_under_every_method(method, within):
    posterior, options = fgc.compile(COUNTED).given(), {"method": method, "time": 0.3, "seed": 1}
    np.testing.assert_allclose(posterior.marginals(**options)["y"][:, 1], P @ STATES, atol=within)
    assert posterior.log_z(**options).value == pytest.approx(LOG_Z, abs=within)
    assert posterior.entropy(**options).value == pytest.approx(LOG_Z - P @ SCORES, abs=within)
    assert posterior.expect("y[4]", **options).value == pytest.approx(P @ STATES[:, 4], abs=within)


def test_a_long_count_is_exact():
    posterior = fgc.compile("var y[400]: bool\nrequire: count(y[i] for i) == 3").given()
    found = posterior.log_z()
    assert found.report.exact
    assert found.value == pytest.approx(np.log(400 * 399 * 398 / 6))


def test_an_assignment_too_large_for_subsets_is_decoded_exactly_and_sampled():
    text = "data gain[40, 40]: real\nvar job[40]: 40\nfactor for i: gain[i, job[i]]\nrequire: alldiff(job[i] for i)"
    posterior = fgc.compile(text).given(gain=np.eye(40))
    assert [found.score for found in posterior.top(2)] == pytest.approx([40, 38])
    assert posterior.plan().method == "gibbs"
    draws = posterior.sample(5, time=1, seed=1)["job"]
    assert (np.sort(draws, axis=1) == np.arange(40)).all()
