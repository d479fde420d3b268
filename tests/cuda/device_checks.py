"""The GPU engines against enumeration and their CPU twins. test_cuda.py runs this file, on a GPU or the simulator."""

import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from graphs import Enumerated, random_graph
from grids import beliefs, grid, own, pairwise, random_tree, union
from numba import config

import fgc
from fgc.base.errors import ImpossibleError, LimitError, OptionError
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import analyse
from fgc.compiler.problem import Problem
from fgc.runtime.cuda import chains, device, gibbs, gibbs_sweep, kernels, variational
from fgc.runtime.cuda.wiring import WiredGraph
from fgc.runtime.exact.dynamic_program import Exact
from fgc.runtime.mcmc.driver import MarkovChains
from fgc.runtime.variational.belief_propagation import BeliefPropagation
from fgc.runtime.variational.mean_field import MeanField

TEAM = Team(1)
sys.setswitchinterval(1e-5)  # the simulator polls its threads in a busy loop


def on_host(value):
    if isinstance(value, tuple):
        items = [on_host(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return np.zeros((1,) * len(value.shape), value.dtype) if hasattr(value, "copy_to_host") else value


@pytest.fixture(scope="module", autouse=True)
def launches():
    """Leaves the arguments of each kernel's first launch in a file, where one is named, for compile_kernels.py."""
    seen, launch = {}, kernels.GPUKernel.launch

    def recorded(kernel, blocks, *arguments):
        if kernel.identity[0].startswith("fgc.") and kernel.identity not in seen:
            seen[kernel.identity] = on_host(arguments)
        launch(kernel, blocks, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels.GPUKernel, "launch", recorded)
        yield
    if path := os.environ.get("FGC_TEST_LAUNCHES"):
        Path(path).write_bytes(pickle.dumps(seen))


def sampler(graph, theta, seed, team, chains, **options):
    return MarkovChains(gibbs.GPUGibbs(Problem(graph, theta), seed, chains=chains), team, **options)


def solved(engine, theta, tol):
    assert engine.run(theta, 300, tol, TEAM).converged
    return engine


@pytest.mark.parametrize(("seed", "zeros"), [(1, 0), (2, 0.1)])
def test_mean_field(seed, zeros):
    graph, theta = union(random_graph(seed, zeros=zeros, spread=0.4), random_graph(0, factors=3, spread=0.4))
    cpu, gpu = solved(MeanField(graph), theta, 1e-6), solved(variational.GPUMeanField(WiredGraph(graph)), theta, 1e-6)
    assert np.isfinite(cpu.log_z()).all()
    np.testing.assert_allclose(gpu.log_z(), cpu.log_z(), atol=1e-7)
    np.testing.assert_allclose(gpu.marginals(), cpu.marginals(), atol=1e-5)
    np.testing.assert_allclose(beliefs(gpu, theta, (2.0, -1.0)), beliefs(cpu, theta, (2.0, -1.0)), atol=1e-5)
    np.testing.assert_array_equal(gpu.decode(), cpu.decode())


def test_belief_propagation_on_loops():
    graph, theta = union(random_graph(1, spread=0.4), grid(0, 2, 2, 0.5 * np.eye(2)))
    cpu, gpu = (
        solved(BeliefPropagation(graph), theta, 1e-9),
        variational.GPUBeliefPropagation(WiredGraph(graph), damping=0.1),
    )
    np.testing.assert_allclose(solved(gpu, theta, 1e-8).log_z(), cpu.log_z(), atol=1e-7)
    np.testing.assert_allclose(beliefs(gpu, theta, (2.0, -1.0)), beliefs(cpu, theta, (2.0, -1.0)), atol=1e-6)


def test_belief_propagation_on_a_tree_whose_zeros_change():
    graph, _ = random_tree(2, factors=3)
    sums, maxima = (variational.GPUBeliefPropagation(WiredGraph(graph), maximum, 0.0) for maximum in (False, True))
    for zeros in (0.3, 1, 0):
        theta = random_tree(2, factors=3, zeros=zeros)[1]
        truth = Enumerated(graph, theta)
        assert solved(sums, device.upload(theta), 1e-12).log_z()[0] == pytest.approx(truth.log_z)
        np.testing.assert_allclose(beliefs(sums, theta), truth.mu, atol=1e-10)
        np.testing.assert_allclose(sums.marginals(), own(graph, truth.mu), atol=1e-10)
        assert graph.scores(theta, solved(maxima, theta, 1e-12).decode())[0] == pytest.approx(truth.scores.max())


def test_messages_that_cancel_in_one_belief_still_reach_the_others():
    graph, theta = pairwise(np.array([[1.0, 0], [0, 0], [0, 1]]), [[0, 1], [1, 2]], np.eye(2))
    engine = solved(variational.GPUBeliefPropagation(WiredGraph(graph), damping=0.0), theta, 1e-9)
    np.testing.assert_allclose(engine.marginals(), own(graph, Enumerated(graph, theta).mu), atol=1e-9)


@pytest.mark.parametrize(("least", "digits"), [(2**17, 1e-10), (0, 1e-5)])
def test_more_states_than_a_thread_holds_in_both_precisions(monkeypatch, least, digits):
    monkeypatch.setattr(variational, "_LARGE", least)
    graph, theta = grid(0, 1, 3, np.random.default_rng(0).normal(size=(11, 11)))
    theta[:11] += 1e6
    truth, engine = Enumerated(graph, theta), variational.GPUBeliefPropagation(WiredGraph(graph), damping=0.0)
    engine.run(theta, 3, 0, TEAM)
    assert engine._total.dtype == (np.float64 if least else np.float32)
    np.testing.assert_allclose(beliefs(engine, theta), truth.mu, atol=digits)
    assert engine.log_z()[0] == pytest.approx(truth.log_z, abs=1e-8)


def batch_of_chains():
    """Chains of 3, 1, 2 and 4 (impossible), a one-state variable, two tables on each link, and a unary factor."""
    rng, ends = np.random.default_rng(0), [[0, 1], [1, 2], [4, 5], [7, 8], [8, 9], [9, 10]]
    graph, theta = pairwise(rng.normal(size=(11, 3)), ends, rng.normal(size=(3, 3)))
    theta = np.append(theta, [0, 0.3, -np.inf])
    graph = graph.extended(graph.start, graph.var, np.tile([0, 1], 6), np.full(6, 42))
    graph = graph.extended(np.arange(2), np.array([1]), np.array([1]), np.array([34]), np.array([-2.0]))
    theta[[24, 25]] = -np.inf
    example = np.array([0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2], np.int32)
    return replace(graph, example=example, examples=3).condition(np.where(np.arange(11) == 6, 1, -1)), theta


@pytest.mark.parametrize("tables", [False, True])
def test_chains(tables):
    (graph, theta), weights = batch_of_chains(), np.array([2.0, -0.5, 1.0])
    cpu, gpu = Exact(analyse(graph)), chains.GPUChains(analyse(graph))
    expected, mu = np.ones(len(theta)), device.upload(np.ones(len(theta)))
    log_z = cpu.gradient(theta, expected, weights, TEAM, tables)
    assert log_z[2] == -np.inf
    np.testing.assert_allclose(gpu.gradient(device.upload(theta), mu, weights, TEAM, tables), log_z, rtol=1e-12)
    np.testing.assert_allclose(device.download(mu), expected, atol=1e-12)
    states, scores = gpu.map(theta, TEAM)
    np.testing.assert_allclose(scores, cpu.map(theta, TEAM)[1], rtol=1e-12)
    np.testing.assert_allclose(graph.scores(theta, states), scores, rtol=1e-12)


def test_a_state_that_underflows_on_the_way_still_wins():
    unary, stay = np.array([[0, -900], [0, 0], [-1000, 0.0]]), np.where(np.eye(2), 0, -np.inf)
    graph, theta = pairwise(unary, [[0, 1], [1, 2]], stay)
    mu = np.zeros(len(theta))
    assert chains.GPUChains(analyse(graph)).gradient(theta, mu, np.ones(1), TEAM) == pytest.approx([-900])
    np.testing.assert_allclose(mu, [0, 1] * 3 + [0, 0, 0, 2], atol=1e-12)


@kernels.Each
def known_answer(i, out):
    words = gibbs_sweep.philox((0xA4093822, 0x299F31D0), 0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)
    out[0], out[1], out[2], out[3] = words


def test_the_generator_gives_random123_s_answer_for_philox():
    out = device.zeros(4, np.int64)
    known_answer(1, out)
    assert device.download(out).tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_gibbs():
    graph, theta = random_graph(5, variables=4, factors=4, zeros=0.1, spread=0.5)
    truth, engine = Enumerated(graph, theta), sampler(graph, theta, 1, TEAM, chains=16)
    assert (truth.p == 0).any()
    engine.burn(5, TEAM)
    draws = engine.run(40, TEAM, draws=640, function=lambda states: states[:, 0])
    scores, summary = np.array([graph.scores(theta, row)[0] for row in draws]), engine.summary
    assert summary.diagnosis().converged
    assert summary.score()[0] == pytest.approx(scores.mean(), abs=1e-6)  # as on the CPU, they are float32
    assert summary.values.moments().mean == pytest.approx([draws[:, 0].mean()])
    free = np.flatnonzero(graph.card > 1)
    assert summary.traces.moments().mean[1] == pytest.approx((draws[:, free[0]] == 0).mean())
    np.testing.assert_allclose(summary.marginals(), own(graph, truth.mu), atol=0.04)
    mu = np.zeros(len(theta))
    engine.add_mu(mu, np.array([0.5]), 30, TEAM)
    np.testing.assert_allclose(mu, 0.5 * truth.mu, atol=0.05)


@pytest.mark.parametrize("states", [2, 33])
def test_gibbs_over_potts_edges(states):
    graph, theta = grid(0, 1, 2, 1.5 * np.eye(states))
    engine = sampler(graph, theta, 0, TEAM, chains=16)
    draws = engine.run(16, TEAM, draws=256)
    assert engine.summary.score()[0] == pytest.approx(np.mean([graph.scores(theta, row) for row in draws]), abs=1e-6)
    np.testing.assert_allclose(engine.summary.marginals(), own(graph, Enumerated(graph, theta).mu), atol=0.05)


def test_gibbs_repeats_its_seed_and_follows_new_zeros():
    graph, theta = grid(0, 2, 2, np.eye(2))
    engines = [sampler(graph, device.upload(theta), seed, TEAM, chains=3) for seed in (1, 1, 2)]
    first, again, other = (engine.run(4, TEAM, draws=11) for engine in engines)
    assert first.shape == (11, 4)
    assert (first == again).all()
    assert (first != other).any()
    theta[[0, 9, 10]] = -np.inf
    engines[0].retarget(theta, TEAM)
    assert (engines[0].run(2, TEAM, draws=6) == 1).all()
    theta[3] = -np.inf
    with pytest.raises(ImpossibleError):
        engines[0].retarget(theta, TEAM)


def test_stuck_chains_have_not_converged():
    graph, theta = grid(0, 1, 2, 60 * np.eye(2))
    engine = sampler(graph, theta, 0, TEAM, chains=2, states=np.array([[0, 0], [1, 1]]))
    engine.run(8, TEAM)
    assert not engine.summary.diagnosis().converged


@pytest.mark.skipif(config.ENABLE_CUDASIM, reason="the simulator has no device pointers")
def test_another_library_s_arrays_are_used_in_place():
    graph, theta = grid(0, 1, 3, np.eye(2))
    arrays = device.upload(theta), device.zeros(len(theta))
    foreign = [SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__) for array in arrays]
    chains.GPUChains(analyse(graph)).gradient(*foreign, np.ones(1), TEAM)
    np.testing.assert_allclose(device.download(arrays[1]), Enumerated(graph, theta).mu)


def test_refusals(monkeypatch):
    graph, theta = grid(0, 3, 3, np.eye(2))
    with pytest.raises(OptionError, match="no GPU form"):
        chains.GPUChains(analyse(graph))
    with pytest.raises(OptionError, match="no GPU form"):
        fgc.compile("var y: bool").given().marginals(device="cuda", method="tempering")
    with pytest.raises(OptionError, match="float64"):
        variational.GPUBeliefPropagation(WiredGraph(graph)).run(device.upload(theta.astype(np.float32)), 1, 0, TEAM)
    with pytest.raises(LimitError, match="`memory`"):
        variational.GPUBeliefPropagation(WiredGraph(graph, memory=100))
    full = SimpleNamespace(get_memory_info=lambda: SimpleNamespace(free=100))
    monkeypatch.setattr(device.cuda, "current_context", lambda: full)
    with pytest.raises(LimitError, match="on the GPU"):
        variational.GPUMeanField(WiredGraph(graph))


@pytest.mark.filterwarnings("ignore::fgc.ConvergenceWarning")
def test_a_model_s_queries_run_on_the_device():
    text = """
        data U[3, 2]: real
        var y[3]: 2
        factor for i: U[i, y[i]]
        factor for i: 0.3 * (y[i] == y[i+1])
    """
    posterior = fgc.compile(text).given(U=np.random.default_rng(0).normal(size=(3, 2)))
    exact = posterior.marginals()["y"]
    for options in ({}, {"method": "bp"}, {"method": "meanfield"}, {"method": "gibbs", "sweeps": 8, "chains": 8}):
        found = posterior.marginals(device="cuda", seed=0, **options)
        assert (found.report.method, found.report.device) == (options.get("method", "exact"), "cuda")
        np.testing.assert_allclose(found["y"], exact, atol=0.03)
    assert posterior.log_z(device="cuda").value == pytest.approx(posterior.log_z().value)
    assert posterior.map(device="cuda").score == pytest.approx(posterior.map().score)
    with pytest.raises(OptionError, match="no GPU form"):
        posterior.top(2, device="cuda")


@pytest.mark.filterwarnings("ignore::fgc.ConvergenceWarning")
@pytest.mark.parametrize("method", ["auto", "bp", "meanfield", "gibbs"])
def test_a_fit_takes_the_same_first_step_on_the_device(method):
    model = fgc.compile("var y[3]: 2\nweight same\nfactor for i: same * (y[i] == y[i+1])")
    options = {"method": method, "iterations": 1, "seed": 0} | ({"chains": 4, "sweeps": 2} if method == "gibbs" else {})
    here, there = (model.fit({"y": [1, 1, 1]}, device=device, **options) for device in ("cpu", "cuda"))
    assert there.training.method == here.training.method
    assert there.weights["same"] == pytest.approx(here.weights["same"], abs=1e-4)
