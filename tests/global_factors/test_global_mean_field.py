from dataclasses import replace

import numpy as np
import pytest
from handmade import MEMORY, Truth, assignment, chain, random_problem

from fgc.base.arrays import offsets
from fgc.base.errors import OptionError
from fgc.base.team import Team
from fgc.compiler.circuit import Gate
from fgc.runtime.core.scoring import tally
from fgc.runtime.variational.global_mean_field import GlobalMeanField


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.kernels
def test_it_climbs_to_a_fixed_point_of_the_true_bound(seed):
    problem = random_problem(seed)
    problem = replace(problem, circuit=replace(problem.circuit, required=problem.circuit.required[:0]))
    truth, engine, bounds = Truth(problem), GlobalMeanField(problem, MEMORY), []
    for iterations in (1, 1, 1, 1000):
        progress = engine.run(problem.theta, iterations, 1e-6, Team())
        bounds.append(engine.log_z()[0])
    assert progress.converged
    assert np.diff([*bounds, truth.log_z]).min() > -1e-6

    q, cells = engine.marginals(), offsets(problem.graph.card)[:-1] + truth.states
    p = q[cells].prod(axis=1)
    assert bounds[-1] == pytest.approx(p @ truth.scores - q @ np.log(q + 1e-300))
    for v, card in enumerate(problem.graph.card):
        field = np.bincount(truth.states[:, v], np.delete(q[cells], v, axis=1).prod(axis=1) * truth.scores)
        np.testing.assert_allclose(q[cells[0, v] :][:card], np.exp(field - np.logaddexp.reduce(field)), atol=1e-4)
    mu, expected = np.zeros((2, len(problem.theta)))
    engine.add_mu(mu, np.ones(1))
    for state, weight in zip(truth.states, p, strict=True):
        tally(problem, expected, state, np.array([weight]))
    np.testing.assert_allclose(mu, expected, atol=1e-9)


def test_a_stiff_penalty_on_a_long_count_settles():
    b = chain(300)
    miss = b.gate(Gate.SUM, b.count(np.random.default_rng(0).permutation(300)), -40.0)
    b.term(b.gate(Gate.MULTIPLY, -0.05, b.gate(Gate.POWER, miss, 2.0)))
    engine = GlobalMeanField(b.problem(), MEMORY)
    assert engine.run(b.problem().theta, 1000, 1e-4, Team()).converged
    assert 40 < engine.marginals()[1::2].sum() < 70


def test_a_requirement_is_refused_plainly():
    with pytest.raises(OptionError, match="cannot take a global factor that forbids"):
        GlobalMeanField(assignment(np.zeros((3, 3))).problem(), MEMORY)
