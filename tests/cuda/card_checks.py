"""What is too much work for the simulator: many shapes, many draws, and graphs large enough to show a race."""

import numpy as np
import pytest
from device_checks import TEAM, sampler, solved
from graphs import Enumerated, random_graph
from grids import beliefs, grid, own, pairwise, random_tree

import fgc
from fgc.compiler.analysis.elimination import analyse
from fgc.compiler.problem import Problem
from fgc.runtime.cuda import chains, variational
from fgc.runtime.cuda.wiring import WiredGraph
from fgc.runtime.exact.dynamic_program import Exact
from fgc.runtime.mcmc.driver import MarkovChains
from fgc.runtime.mcmc.gibbs import Gibbs
from fgc.runtime.variational.belief_propagation import BeliefPropagation
from fgc.runtime.variational.mean_field import MeanField


@pytest.mark.parametrize("states", [2, 4, 7, 13, 30, 70])
def test_gibbs_against_enumeration(states):
    variables = 6 if states < 8 else 3
    cases = [random_graph(seed, variables=variables, states=states, spread=0.5) for seed in range(8)]
    for graph, theta in [*cases, grid(0, 1, 3, 1.5 * np.eye(states))]:
        truth, engine = Enumerated(graph, theta), sampler(graph, theta, 1, TEAM, chains=250)
        engine.burn(50, TEAM)
        engine.run(1000, TEAM)
        np.testing.assert_allclose(engine.summary.marginals(), own(graph, truth.mu), atol=0.005)
        score, error = engine.summary.score()
        assert score == pytest.approx((truth.p * truth.scores).sum(), abs=5 * error + 1e-5)
        mu = np.zeros(len(theta))
        engine.add_mu(mu, np.ones(1), 400, TEAM)
        np.testing.assert_allclose(mu, truth.mu, atol=0.03)


@pytest.mark.parametrize("table", [0.6 * np.eye(2), 0.8 * np.eye(8), np.random.default_rng(0).normal(0, 0.3, (5, 5))])
def test_gibbs_on_a_large_grid(table):
    graph, theta = grid(0, 300, 301, table)
    engines = [sampler(graph, theta, 0, TEAM, chains=32) for _ in range(2)]
    engines.append(MarkovChains(Gibbs(Problem(graph, theta), 0), TEAM, chains=32))
    for engine in engines:
        engine.burn(50, TEAM)
        engine.run(300, TEAM)
    first, again, cpu = (engine.summary for engine in engines)
    np.testing.assert_array_equal(first.marginals(), again.marginals())
    np.testing.assert_allclose(first.marginals(), cpu.marginals(), atol=0.04)
    assert first.score()[0] == pytest.approx(cpu.score()[0], abs=8 * cpu.score()[1])
    assert first.diagnosis().converged


@pytest.mark.parametrize("states", [2, 4, 11])
def test_belief_propagation_on_trees(states):
    for seed in range(20):
        graph, theta = random_tree(seed, factors=2 if states > 4 else 4, states=states, zeros=0.3 * (seed % 2))
        truth, engine = (
            Enumerated(graph, theta),
            solved(variational.GPUBeliefPropagation(WiredGraph(graph)), theta, 1e-11),
        )
        assert engine.log_z()[0] == pytest.approx(truth.log_z)
        if truth.log_z > -np.inf:
            np.testing.assert_allclose(beliefs(engine, theta), truth.mu, atol=1e-8)


@pytest.mark.parametrize("tol", [1e-5, 1e-9])
@pytest.mark.parametrize("states", [2, 8, 19])
def test_messages_on_a_large_grid(states, tol):
    rng = np.random.default_rng(0)
    graph, theta = grid(0, 200, 201, rng.normal(0, 0.2, (states, states)), rng.uniform(-1, 1, 199 * 201 + 200 * 200))
    for cpu, gpu in (BeliefPropagation, variational.GPUBeliefPropagation), (MeanField, variational.GPUMeanField):
        here, there = solved(cpu(graph), theta, 1e-6), solved(gpu(WiredGraph(graph)), theta, tol)
        np.testing.assert_allclose(there.marginals(), here.marginals(), atol=1e-5 + tol)
        np.testing.assert_allclose(there.log_z(), here.log_z(), rtol=1e-6)
        np.testing.assert_allclose(beliefs(there, theta), beliefs(here, theta), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("spread", [1, 400])
@pytest.mark.parametrize("states", [2, 5, 32, 150])
def test_chains_of_many_lengths(states, spread):
    rng = np.random.default_rng(0)
    links = np.flatnonzero(rng.random(20_000) > 0.05)
    table = np.where((rng.random((states, states)) < 0.3) > np.eye(states), -np.inf, rng.normal(size=(states, states)))
    graph, theta = pairwise(rng.normal(0, spread, (20_001, states)), np.transpose([links, links + 1]), spread * table)
    found = []
    for engine in Exact(analyse(graph)), chains.GPUChains(analyse(graph)):
        mu = np.zeros(len(theta))
        found.append((engine.gradient(theta, mu, np.array([-2.0]), TEAM), mu, engine.map(theta, TEAM)[1]))
        np.testing.assert_allclose(graph.scores(theta, engine.map(theta, TEAM)[0]), found[0][2], rtol=1e-12)
    for cpu, gpu in zip(*found, strict=True):
        np.testing.assert_allclose(gpu, cpu, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("method", ["bp", "gibbs"])
def test_a_fit_ends_where_the_cpu_s_does(method):
    model = fgc.compile("""
        var y[30, 30]: 3
        weight same, bias[3]
        factor for i, j: bias[y[i, j]]
        factor for i, j: same * (y[i, j] == y[i+1, j])
        factor for i, j: same * (y[i, j] == y[i, j+1])
    """)
    draws = model.with_weights({"same": 0.5, "bias": [0, 0.2, -0.2]}).given().sample(40, seed=0, method="gibbs")["y"]
    examples = [{"y": y} for y in np.asarray(draws)]
    here, there = (model.fit(examples, method=method, seed=0, device=device) for device in ("cpu", "cuda"))
    assert there.weights["same"] == pytest.approx(here.weights["same"], abs=0.01)


RING = """
    var y[6]: 3
    var alone: bool
    factor for i: 0.4 * (y[i] == y[(i + 1) % 6]) + 0.2 * i * (y[i] == 0)
    factor: 0.5 * (y[0] + y[2] + y[4] == 3)
"""
ALL = {"y": [0, 1, 2, 0, 1, 2], "alone": True}


@pytest.mark.parametrize("hard", ["", "require: y[0] != y[1]"])
@pytest.mark.parametrize("evidence", [{}, {"y": [None, 1, None, None, 2, None]}, {"y": ALL["y"]}, ALL])
def test_queries_as_users_make_them(hard, evidence):
    posterior = fgc.compile(RING + hard).given(**evidence)
    options = {"device": "cuda", "seed": 0}
    truth = posterior.marginals("y", "alone")
    for method, error in ("gibbs", 0.01), ("bp", 0.03), *[("meanfield", 0.1)] * (not hard):
        found = posterior.marginals("y", "alone", method=method, **options)
        np.testing.assert_allclose(found["y"], truth["y"], atol=error)
        np.testing.assert_allclose(found["alone"], truth["alone"], atol=error)
    draws = np.asarray(posterior.sample(4000, method="gibbs", **options)["y"])
    np.testing.assert_allclose(np.eye(3)[draws].mean(axis=0), truth["y"], atol=0.04)
    mean = posterior.expect("y[0] == y[3]", method="gibbs", **options).value
    assert mean == pytest.approx(posterior.expect("y[0] == y[3]").value, abs=0.03)
    assert posterior.log_z(method="bp", **options).value == pytest.approx(posterior.log_z(method="bp").value, abs=1e-4)
    assert posterior.log_z(method="meanfield", **options).value <= posterior.log_z().value + 1e-12
    assert posterior.map(method="bp", **options).score > posterior.map().score - 0.5
