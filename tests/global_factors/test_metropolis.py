import time
from dataclasses import replace

import numpy as np
import pytest
from handmade import (
    MEMORY,
    Builder,
    Truth,
    assignment,
    chain,
    expanded,
    latin,
    matching,
    queens,
    random_problem,
    sudoku,
)
from samplers import metropolis, solve

import fgc
from fgc.base.arrays import runs
from fgc.base.errors import ImpossibleError, LimitError, ModelError
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import analyse
from fgc.compiler.circuit import Gate
from fgc.runtime.core import budget
from fgc.runtime.core.scoring import scores
from fgc.runtime.exact.dynamic_program import Exact
from fgc.runtime.mcmc import metropolis_wiring
from fgc.runtime.mcmc.incremental import BROKEN, SCORE
from fgc.runtime.mcmc.metropolis_moves import Temperatures
from fgc.runtime.mcmc.metropolis_wiring import Neighbourhood

TEAM = Team(1)


def exactly(problem):
    """(log Z, marginals, the best score)."""
    plain = expanded(problem)
    engine, mu = Exact(analyse(plain.graph, plain.theta)), np.zeros(len(plain.theta))
    log_z = engine.gradient(plain.theta, mu, np.ones(1), TEAM)[0]
    return log_z, mu[runs(problem.graph.first, problem.graph.card)], engine.map(plain.theta, TEAM)[1][0]


def scored(b, spread=0.7):
    rng = np.random.default_rng(1)
    b.own = [rng.normal(0, spread, k) for k in b.card]
    return b.problem()


def constrained(b, *conditions):
    for condition in conditions:
        b.require(condition(b))
    return scored(b)


HARD = {
    "permutation": lambda: scored(assignment(np.zeros((8, 8))), 1.0),
    "parity": lambda: constrained(chain(12), lambda b: b.even(range(12))),
    "fixed count": lambda: constrained(chain(12), lambda b: b.gate(Gate.EQUAL, b.count(range(12)), 4.0)),
    "Hamming code": lambda: constrained(
        Builder([2] * 7), lambda b: b.even([0, 2, 4, 6]), lambda b: b.even([1, 2, 5, 6]), lambda b: b.even([3, 4, 5, 6])
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_chains_mix_where_no_single_variable_can_move(name):
    problem = HARD[name]()
    sampler = metropolis(problem, 1, TEAM, memory=MEMORY)
    sampler.burn(500, TEAM)
    draws = sampler.run(int(0.5 / sampler.seconds_per_sweep()), TEAM, draws=1000)
    assert np.isfinite(scores(problem, draws)).all()
    assert sampler.summary.diagnosis().converged
    np.testing.assert_allclose(sampler.summary.marginals(), exactly(problem)[1], atol=0.015)


def test_block_moves_reach_every_latin_square():
    sampler = metropolis(latin(3).problem(), 1, TEAM, chains=1, memory=MEMORY)
    sampler.burn(500, TEAM)
    assert len(np.unique(sampler.run(10_000, TEAM, draws=10_000), axis=0)) == 12


@pytest.mark.parametrize("name", HARD)
def test_annealing_finds_the_best_state_and_log_z(name):
    problem = HARD[name]()
    log_z, _, best = exactly(problem)
    assert solve(problem, "anneal", "map", seed=1, time=0.05).value == pytest.approx(best)
    estimate = solve(problem, "ais", "log_z", seed=1, time=0.6)
    assert estimate.report.converged
    assert abs(estimate.value - log_z) < 4 * estimate.stderr < 0.5


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.kernels
def test_running_totals_equal_fresh_ones(seed):
    problem = random_problem(seed)
    landscape = Neighbourhood(problem, MEMORY)
    [walk] = landscape.chains(landscape.uniform(1, seed), seed, 0)
    schedule = Temperatures(np.full((200, 1), 0.3), np.full(200, 0.5), False, 0)
    for states, totals in landscape.sweeps(problem.theta, walk, schedule, TEAM):
        running = np.where(totals[..., BROKEN] > 0, -np.inf, totals[..., SCORE])
        np.testing.assert_allclose(running, scores(problem, states), atol=1e-9)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.kernels
def test_persistent_chains_estimate_the_beliefs(seed):
    problem = random_problem(seed)
    truth, mu = Truth(problem), np.zeros(len(problem.theta))
    if truth.log_z == -np.inf:
        with pytest.raises(ImpossibleError):
            metropolis(problem, seed, TEAM, memory=MEMORY)
        return
    sampler = metropolis(replace(problem, theta=0 * problem.theta), seed, TEAM, memory=MEMORY)
    sampler.retarget(problem.theta, TEAM)
    sampler.burn(100, TEAM)
    sampler.add_mu(mu, np.ones(1), 3000, TEAM)
    np.testing.assert_allclose(mu, truth.mu, atol=0.03, rtol=0.03)


def test_tempering_crosses_between_modes():
    b = Builder([2] * 20)
    b.own = [np.array([0, 0.03])] * 20
    b.term(b.gate(Gate.MULTIPLY, 0.4, b.gate(Gate.POWER, b.gate(Gate.SUM, b.count(range(20)), -10.0), 2.0)))
    plain, tempered = (metropolis(b.problem(), 1, TEAM, tempered=t, memory=MEMORY) for t in (False, True))
    for sampler in (plain, tempered):
        sampler.burn(200, TEAM)
        sampler.run(2000, TEAM)
    assert not plain.summary.diagnosis().converged
    assert tempered.summary.diagnosis().converged
    np.testing.assert_allclose(tempered.summary.marginals(), exactly(b.problem())[1], atol=0.03)


def test_a_seed_gives_one_answer_on_any_number_of_threads():
    problem = HARD["parity"]()
    one, two = (metropolis(problem, 5, t, memory=MEMORY).run(2000, t, draws=50) for t in (Team(1), Team(2)))
    assert np.array_equal(one, two)


@pytest.mark.parametrize(
    "problem",
    [
        lambda: sudoku("800000000003600000070090200050007000000045700000100030001000068008500010090000400"),
        lambda: queens(60).problem(),
        lambda: constrained(chain(2000), lambda b: b.gate(Gate.EQUAL, b.count(range(2000)), 7.0)),
    ],
)
def test_an_allowed_start_is_found(problem):
    assert scores(problem(), metropolis(problem(), 1, TEAM, chains=2, memory=MEMORY).states()).min() > -np.inf


def test_no_start_is_proved_or_else_reported():
    with pytest.raises(ImpossibleError):
        metropolis(queens(3).problem(), 1, TEAM, memory=MEMORY)
    b, rng = Builder([2] * 40), np.random.default_rng(0)
    b.require(b.gate(Gate.LESS, b.gate(Gate.SUM, *b.each(range(40), lambda _: rng.random())), 0.0))
    with pytest.raises(LimitError, match="found no state"):
        metropolis(b.problem(), 1, Team(1, seconds=0), memory=MEMORY)


@pytest.mark.kernels
def test_icm_ends_where_no_swap_gains():
    gain = np.random.default_rng(0).normal(size=(12, 12))
    found = solve(assignment(gain).problem(), "icm", "map", seed=1)
    taken = gain[:, found.states]
    assert found.report.converged
    assert (taken + taken.T <= np.add.outer(taken.diagonal(), taken.diagonal()) + 1e-9).all()


def test_a_term_without_a_value_is_an_error_when_a_chain_meets_it():
    b = chain(4)
    b.term(b.gate(Gate.DIVIDE, 1.0, b.count(range(4))))
    with pytest.raises(ModelError, match="NaN or \\+inf"):
        metropolis(b.problem(), 1, TEAM, states=np.ones((8, 4), int), memory=MEMORY).run(100, TEAM)


@pytest.mark.kernels
def test_examples_are_sampled_decoded_and_matched_apart():
    b = Builder([3] * 6, example=[0, 0, 0, 1, 1, 1])
    for b.current in (0, 1):
        b.require(b.alldiff(range(3 * b.current, 3 * b.current + 3)))
    problem, weights = scored(b), np.array([1.0, 0.5])
    truth, (exact, sampled) = Truth(problem), np.zeros((2, len(problem.theta)))
    assert matching(problem).gradient(problem.theta, exact, weights, TEAM).sum() == pytest.approx(truth.log_z)
    np.testing.assert_allclose(exact, truth.mu * np.repeat(weights, 9))
    sampler = metropolis(problem, 1, TEAM, tempered=True, memory=MEMORY)
    sampler.burn(100, TEAM)
    sampler.add_mu(sampled, weights, 1000, TEAM)
    np.testing.assert_allclose(sampled, exact, atol=0.03)
    found = solve(problem, "anneal", "map", seed=1, sweeps=50)
    assert scores(problem, found.states).sum() == pytest.approx(truth.scores.max())
    estimate = solve(problem, "ais", "log_z", seed=1, sweeps=50)
    assert estimate.value == pytest.approx(truth.log_z, abs=4 * estimate.stderr)


def large_count():
    """A sweep takes tens of milliseconds."""
    text = "var y[6000]: 8\nfactor for k in 8: lgamma(0.1 + count(y[i] == k for i))"
    return fgc.compile(text).given()


def test_the_clock_ends_long_sweeps_and_the_chain_rests_in_a_state_with_its_own_score():
    problem, team = random_problem(0), Team(1, -1)
    moves = Neighbourhood(problem, MEMORY)
    moves.seconds, sweeps = 1.0, 20_000
    [walk] = moves.chains(moves.uniform(1, 0), 0, 0)
    pieces = []
    for piece in moves.sweeps(
        problem.theta, walk, Temperatures(np.zeros((sweeps, 1)), np.zeros(sweeps), False, 0), team
    ):
        pieces.append(piece)
        while not team.struck:
            time.sleep(0.01)
    states, totals = map(np.concatenate, zip(*pieces, strict=True))
    assert len(states) == sweeps and (states[sweeps // 2 :] == walk.ladder[0]).all()
    running = np.where(totals[..., BROKEN] > 0, -np.inf, totals[..., SCORE])
    np.testing.assert_allclose(running, scores(problem, states), atol=1e-9)


@pytest.mark.parametrize(
    ("query", "method"),
    [("sample", "auto"), ("marginals", "tempering"), ("log_z", "ais"), ("map", "icm")],
)
def test_an_answer_that_the_clock_cut_short_wires_the_circuit_once_and_warns(monkeypatch, query, method):
    wirings, wired = [], metropolis_wiring._wired
    monkeypatch.setattr(metropolis_wiring, "_wired", lambda *given: wirings.append(given) or wired(*given))
    monkeypatch.setattr(budget._Team, "late", lambda team: setattr(team, "struck", True) or True)
    with pytest.warns(fgc.ConvergenceWarning):
        found = getattr(large_count(), query)(*[40] * (query == "sample"), method=method, time=0.05, seed=0)
    assert found.report.timed_out and len(wirings) == 1
