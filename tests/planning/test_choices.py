"""What the planner chooses, and what it then does where exact inference does not fit."""

import itertools

import numpy as np
import pytest
from graphs import Enumerated
from places import SHARED, needs_shared

import fgc
from fgc.base.arrays import offsets, runs
from fgc.compiler.graph import tabular
from fgc.compiler.problem import Problem
from fgc.runtime.core.options import Options
from fgc.runtime.mcmc.summary import ChainSummary
from fgc.runtime.queries import inference


def pairs(edges, tables, own):
    """Over variables with `own[v]` for scores; `tables` is one table for all the edges, or one for each."""
    edges, (count, states) = np.array(edges), own.shape
    values = np.broadcast_to(tables, (len(edges), states, states)).ravel()
    graph, theta = tabular(np.full(count, states), offsets(np.full(len(edges), 2)), edges.ravel(), values)
    theta[: own.size] = own.ravel()
    return Problem(graph, theta)


def clique(count, coupling, field, apart=0):
    """An Ising model on a complete graph, with (log Z, p(1)) by counting; and `apart` more variables in a chain."""
    edges = [*itertools.combinations(range(count), 2), *((v, v + 1) for v in range(count, count + apart - 1))]
    problem = pairs(edges, coupling * np.eye(2), np.tile([0, field], (count + apart, 1)))
    ones = np.arange(count + 1)
    ways = np.append(0, np.cumsum(np.log(ones[:0:-1] / ones[1:])))
    scores = ways + field * ones + coupling * (count * (count - 1) / 2 - ones * (count - ones))
    log_z = np.logaddexp.reduce(scores)
    return problem, log_z, np.exp(scores - log_z) @ ones / count


def grid(height, width, states):
    cell = np.arange(height * width).reshape(height, width)
    edges = [np.stack([a.ravel(), b.ravel()], 1) for a, b in [(cell[1:], cell[:-1]), (cell[:, 1:], cell[:, :-1])]]
    own = np.random.default_rng(0).normal(size=(cell.size, states))
    return pairs(np.concatenate(edges), 0.8 * np.eye(states), own)


@pytest.mark.parametrize(
    ("shape", "time", "method"),
    [
        ((6, 200, 3), 2, "exact"),
        ((48, 48, 3), 2, "gibbs"),
        ((200, 200, 3), 0.3, "bp"),
        ((200, 200, 3), 0.01, "meanfield"),
    ],
)
def test_the_most_accurate_method_that_fits_is_chosen(shape, time, method):
    plan = inference.plan(grid(*shape), "marginals", Options(time=time))
    assert plan.method == method
    assert f"* {method}" in str(plan)
    assert plan.reason in str(plan)
    assert {"exact", "gibbs", "bp", "meanfield"} <= set(plan.costs)


def test_exact_inference_is_refused_where_only_it_will_do():
    problem, _, _ = clique(80, 0.01, 0.1)
    with pytest.raises(fgc.LimitError, match="exact inference needs"):
        inference.top(problem, 2, Options())
    with pytest.raises(fgc.LimitError, match="exact inference needs"):
        inference.marginals(problem, Options(method="exact"))


def test_small_components_stay_exact_beside_a_sampled_one():
    problem, log_z, p = clique(60, 0.01, 0.1, apart=4)
    chain = pairs([(0, 1), (1, 2), (2, 3)], 0.01 * np.eye(2), np.tile([0, 0.1], (4, 1)))
    truth, options = Enumerated(chain.graph, chain.theta), Options(time=0.3, seed=1)
    found = inference.marginals(problem, options)
    assert "4 variables in small components are exact" in found.report.reason
    assert not found.report.exact
    np.testing.assert_allclose(found.mu[1:120:2], p, atol=0.02)
    np.testing.assert_allclose(found.mu[120:128], truth.mu[:8])
    estimate = inference.log_z(problem, options)
    assert estimate.lower < log_z + truth.log_z < estimate.upper
    assert estimate.value == pytest.approx(log_z + truth.log_z, abs=0.05)
    best = inference.map(problem, options)
    assert (best.states.tolist(), best.report.method, best.report.proved) == ([1] * 64, "graphcut", True)
    assert inference.sample(problem, 500, options).states.mean() == pytest.approx(p, abs=0.02)


def test_modes_that_trap_plain_chains_get_their_true_weights():
    problem, log_z, p = clique(60, 0.5, 0.02)
    with pytest.warns(fgc.ConvergenceWarning, match="gibbs did not converge"):
        inference.marginals(problem, Options("gibbs", 0.1, seed=1))
    found = inference.marginals(problem, Options(time=1, seed=1))
    assert "did better in pilot runs" in found.report.reason
    np.testing.assert_allclose(found.mu[1:120:2], p, atol=0.03)
    assert inference.log_z(problem, Options(time=1, seed=1)).value == pytest.approx(log_z, abs=0.05)


def test_samplers_that_converge_far_apart_are_not_trusted(monkeypatch):
    problem, _, _ = clique(60, 0.01, 0.1)
    monkeypatch.setattr(ChainSummary, "marginals", lambda _: np.tile([0.9, 0.1], 60))
    with pytest.warns(fgc.ConvergenceWarning, match="Hellinger"):
        inference.marginals(problem, Options(time=2, seed=1))


def test_belief_propagation_gives_tables_of_factors_only():
    rng = np.random.default_rng(0)
    problem = pairs([(0, 1), (2, 1), (2, 3)], rng.normal(size=(3, 3, 3)), rng.normal(size=(4, 3)))
    truth, options = Enumerated(problem.graph, problem.theta), Options("bp", tol=1e-9, iterations=200)
    expected = truth.p.reshape(3, 3, 3, 3).sum(axis=(0, 3))
    np.testing.assert_allclose(inference.joint(problem, [1, 2], options).values, expected, atol=1e-4)
    assert inference.expect(problem, problem, options).value == pytest.approx(truth.p @ truth.scores, abs=1e-4)
    assert inference.entropy(problem, options).value == pytest.approx(-truth.p @ np.log(truth.p), abs=1e-4)
    with pytest.raises(fgc.OptionError, match="only about single variables"):
        inference.joint(problem, [0, 3], options)


def test_mean_field_answers_every_query_from_one_product():
    problem, options = grid(2, 2, 2), Options("meanfield", seed=1)
    q = inference.marginals(problem, options).mu[runs(problem.graph.first, problem.graph.card)].reshape(4, 2)
    np.testing.assert_allclose(inference.joint(problem, [3, 0], options).values, np.outer(q[3], q[0]), atol=1e-4)
    np.testing.assert_allclose(inference.sample(problem, 4000, options).states.mean(axis=0), q[:, 1], atol=0.03)
    entropy, mean = inference.entropy(problem, options).value, inference.expect(problem, problem, options).value
    assert entropy == pytest.approx(-(q * np.log(q)).sum(), abs=1e-4)
    assert inference.log_z(problem, options).lower == pytest.approx(entropy + mean, abs=1e-4)


def test_the_clock_is_a_backstop(monkeypatch):
    monkeypatch.setattr("fgc.runtime.core.budget.GRACE", -100.0)
    with pytest.warns(fgc.ConvergenceWarning):
        assert inference.marginals(grid(4, 4, 3), Options("bp")).report.timed_out
    assert not inference.marginals(grid(4, 4, 3), Options("bp", iterations=100)).report.timed_out


@needs_shared
def test_importance_sampling_on_a_pedigree():
    path = SHARED / "data" / "uai" / "linkage_16.uai"
    estimate = fgc.load(f"{path}.gz").given(f"{path}.evid").log_z(method="importance", time=0.7, seed=1)
    assert estimate.lower < -38.5556 * np.log(10) < estimate.upper
    assert estimate.value / np.log(10) == pytest.approx(-38.5556, abs=0.05)


def test_marginal_map_of_many_variables_of_a_wide_model_is_part_of_a_map_state():
    found = inference.marginal_map(clique(60, 0.01, 0.1)[0], np.arange(40), Options(time=0.3, seed=1))
    assert found.states.tolist() == [1] * 40
    assert not found.report.exact
    assert not found.report.proved


@pytest.mark.parametrize("method", ["bp", "meanfield", "importance", "gibbs"])
def test_a_contradiction_that_no_factor_sees_is_still_an_error(method):
    triangle = pairs([(0, 1), (1, 2), (2, 0)], np.where(np.eye(2), -np.inf, 0), np.zeros((3, 2)))
    for query in (inference.marginals, inference.log_z, inference.map)[: 2 if method == "importance" else 3]:
        with pytest.raises((fgc.ImpossibleError, fgc.LimitError), match="no state"):
            query(triangle, Options(method, 0.1))
