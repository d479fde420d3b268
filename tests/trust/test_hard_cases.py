"""Cases that have hurt users of other tools, through the public calls and with every method."""

import math
import warnings
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import pytest

import fgc
from fgc.runtime.core.options import METHODS

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("ignore::fgc.ConvergenceWarning")]

UNCHANGING = "size n\ndata U[n, 2]: real\nvar y[n]: 2\nfactor for i: U[i, y[i]]\nrequire for i: y[i] == y[i+1]"
GRID = """
const J = 6.0
data U[2]: real
var y[5, 5]: 2
factor for i, j: U[y[i, j]]
factor for i, j: J * (y[i, j] == y[i+1, j])
factor for i, j: J * (y[i, j] == y[i, j+1])
"""
WIDE = "var y: 2\nvar z[39]: 1\nfactor: 50 * y * (1 + " + " + ".join(f"z[{i}]" for i in range(39)) + ") ** 2"
QUICK = {"time": 0.02, "seed": 1}

CERTAIN = {  # (model, example, the labels of y that have all the probability, log Z)
    "underflow": (UNCHANGING, {"U": [[0, -900], [0, 0], [-1000, 0]]}, [1, 1, 1], -900),
    "size 0": (UNCHANGING, {"U": np.zeros((0, 2))}, [], 0),
    "size 1": (UNCHANGING, {"U": [[-1000, 1000]]}, [1], 1000),
    "all observed": (UNCHANGING, {"U": [[1, 2], [3, 4]], "y": [0, 0]}, [0, 0], 4),
    "labels out of order, and no factor": ("var y[2]: {2, 1}\nweight unused = 1", {"y": [1, {2}]}, [1, 2], 0),
    "a factor over 40 variables": (WIDE, {}, 1, 50),
}


def answers(query, *arguments):
    """Of each method that has one."""
    for method in METHODS:
        if method == "ganak" and not find_spec("pyganak"):
            continue
        with suppress(fgc.OptionError):
            yield query(*arguments, method=method, **QUICK)


@pytest.mark.filterwarnings("ignore::fgc.ModelWarning")
@pytest.mark.parametrize("case", CERTAIN)
def test_every_method_finds_a_certain_state(case):
    text, example, labels, log_z = CERTAIN[case]
    p = fgc.compile(text).given(example)
    for found in answers(p.log_z):
        assert (found.lower or -math.inf) <= log_z + 1e-9 and (found.upper or math.inf) >= log_z - 1e-9
        assert found.value == pytest.approx(log_z, abs=1e-6 if found.report.exact else math.inf)
    for found in answers(p.map):
        assert p.score(found) == found.score > -math.inf
        assert np.array_equal(found["y"], labels) or not found.report.proved
    for found in answers(p.marginals):
        believed = np.array(p.labels("y"))[found["y"].argmax(-1)]
        assert np.array_equal(believed, labels) or not found.report.converged or found.report.method == "meanfield"


@pytest.mark.parametrize("blocks", ["auto", "single"])
@pytest.mark.parametrize("method", ["gibbs", "tempering", "importance"])
@pytest.mark.parametrize(("text", "scores"), [(UNCHANGING, [[0, 0.3]] + [[0, 0]] * 29), (GRID, [0, 0.02])])
def test_a_sampler_that_stays_in_one_of_two_modes_says_so(text, scores, method, blocks):
    p = fgc.compile(text).given(U=scores)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = p.marginals(method=method, blocks=blocks, **QUICK)
    assert bool(caught) != found.report.converged
    assert not found.report.converged or np.abs(found["y"] - p.marginals()["y"]).max() < 0.1


def test_log_z_from_too_few_effective_draws_is_in_doubt():
    p = fgc.compile(GRID, consts={"J": 0.8}).given(U=[0, 0])
    report = p.log_z(method="rejection", blocks="single", time=0.02, seed=1).report
    assert report.converged == (report.ess >= 100)


def test_a_rough_annealed_log_z_is_in_doubt():
    p = fgc.compile(GRID, consts={"J": 0.8}).given(U=[0, 0])
    *short, fine = (p.log_z(method="ais", chains=64, sweeps=sweeps, seed=1) for sweeps in (*range(8, 32, 2), 1000))
    rough = [found.report for found in short if found.report.ess >= 16 and found.stderr > 0.1]
    assert rough and not any(report.converged for report in rough)
    assert fine.report.converged and abs(fine.value - p.log_z().value) < 0.1


@pytest.mark.filterwarnings("ignore::fgc.ModelWarning")
def test_draws_from_mean_field_are_allowed_even_if_trees_are_asked_for():
    p = fgc.compile(UNCHANGING).given(U=np.zeros((30, 2)))
    draws = p.sample(20, method="meanfield", blocks="trees", seed=1)["y"]
    assert (draws == draws[:, :1]).all()
