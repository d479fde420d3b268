"""Presolve and the SAT solver, against enumeration and closed forms."""

import itertools
import math

import numpy as np
import pytest
from graphs import Enumerated, random_graph
from oracle import Oracle
from places import SHARED, needs_shared
from scipy import stats

import fgc
from fgc.base.team import Team
from fgc.compiler.graph import tabular
from fgc.runtime.search import sat

pytestmark = pytest.mark.usefixtures("interpreted")
DIFFER = np.where(np.eye(3), -np.inf, 0).ravel()
TIED = """
var y[7]: {K}
data U[7, {K}], T[7, 7, {K}, {K}]: real
factor for i: U[i, y[i]]
factor for i, j if i < j: T[i, j, y[i], y[j]]
require: y[0] == y[3]
require: y[3] == {K} - 1 - y[5]
require: y[1] == {K} - 1 - y[6]
"""
NETWORK = """
size n
data parent[n, 4]: n
data p[n, 2, 2, 2, 2, 2]: real
var x[n]: 2
factor for i if i < 4: x[i] ~ categorical(p[i, 0, 0, 0, 0])
factor for i if i >= 4: x[i] ~ categorical(p[i, x[parent[i, 0]], x[parent[i, 1]], x[parent[i, 2]], x[parent[i, 3]]])
"""


def network(count):
    random = np.random.default_rng(count)
    parents = [random.choice(max(i, 4), 4, replace=False) for i in range(count)]
    return fgc.compile(NETWORK).given(parent=parents, p=random.dirichlet([0.5, 0.5], (count, 2, 2, 2, 2)))


@pytest.mark.parametrize("labels", [2, 3])
def test_variables_that_are_equal_or_opposite_are_merged(labels):
    random, text = np.random.default_rng(labels), TIED.format(K=labels)
    data = {"U": random.normal(size=(7, labels)), "T": random.normal(0, 0.3, size=(7, 7, labels, labels))}
    p, states = fgc.compile(text).given(data), np.array(list(itertools.product(range(labels), repeat=7)))
    scores = np.array([p.score({"y": y}) for y in states[:: 1 if labels == 2 else len(states)]])
    oracle, found = Oracle(text, data), p.marginals(time=9, chains=1)  # as the kept plans would pass presolve by
    assert "presolve has taken out 3" in p.plan().reason
    np.testing.assert_allclose(found["y"], oracle.marginals()["y"], atol=1e-12)
    assert p.entropy().value == pytest.approx(oracle.entropy())
    assert p.expect("y[5] * y[6] + y[2]").value == pytest.approx(oracle.expect("y[5] * y[6] + y[2]"))
    assert all(p.score({"y": y}) > -math.inf for y in p.sample(20, seed=0)["y"])
    if labels == 2:
        assert [best.score for best in p.top(5)] == pytest.approx(np.sort(scores)[::-1][:5])


def test_a_wide_network_without_evidence_is_exact():
    p = network(3000)
    found = p.log_z()
    assert found.report.exact and found.value == pytest.approx(0, abs=1e-9)
    assert p.given({"x[6]": 1}).marginals("x[5]").report.exact and p.sample(3).report.exact


def test_ancestral_draws_have_the_joint_distribution():
    p = network(7).given({"x[4]": 1})
    table, draws = p.joint("x").table.ravel(), p.sample(20_000, seed=1)
    assert "presolve" in draws.report.reason
    counts, likely = np.bincount(draws["x"] @ 2 ** np.arange(7)[::-1], minlength=128), table > 5e-4
    assert counts[table == 0].sum() == 0
    assert stats.chisquare(counts[likely], table[likely] / table[likely].sum() * counts[likely].sum()).pvalue > 0.01


@pytest.mark.parametrize("seed", range(30))
def test_the_sat_solver_finds_an_allowed_state_or_proves_that_there_is_none(seed):
    graph, theta = random_graph(seed, zeros=0.35)
    truth, preferred = Enumerated(graph, theta), np.zeros((2, graph.variables), np.int32)
    if truth.log_z == -math.inf:
        with pytest.raises(fgc.ImpossibleError):
            sat.search(graph, theta, preferred, Team(1))
    else:
        states, found = sat.search(graph, theta, preferred, Team(1))
        assert found.all() and all(truth.p[(truth.states == row).all(axis=1)] > 0 for row in states)


def test_the_sat_solver_keeps_close_to_each_preferred_state():
    graph, theta = tabular(np.full(12, 3), np.arange(0, 25, 2), (np.arange(1, 25) // 2) % 12, np.tile(DIFFER, 12))
    preferred = np.random.default_rng(0).integers(3, size=(200, 12))
    allowed = np.array([[0, 1] * 6, [2, 1, 0] * 4, [1, 2] * 6])
    states, found = sat.search(graph, theta, np.vstack([allowed, preferred]), Team(1))
    assert found.all() and (states != np.roll(states, 1, axis=1)).all() and np.array_equal(states[:3], allowed)
    assert len(np.unique(states, axis=0)) > 150  # of the 4,098 colourings of the ring


def test_the_clock_ends_the_sat_solver(monkeypatch):
    monkeypatch.setattr(sat, "_CONFLICTS", 2**31)
    pairs = np.array([*itertools.combinations(range(21), 2)])  # pigeons: no proof by resolution is short
    tables = np.tile(np.where(np.eye(20), -np.inf, 0).ravel(), len(pairs))
    graph, theta = tabular(np.full(21, 20), np.arange(0, pairs.size + 1, 2), pairs.ravel(), tables)
    assert not sat.search(graph, theta, np.zeros((2, 21), int), Team(1, 0.3))[1].any()


@needs_shared
@pytest.mark.parametrize("name", ["BN_71", "BN_74"])
def test_networks_whose_files_do_not_say_so(name):
    found = fgc.load(SHARED / f"data/counting/{name}.uai.gz").given().log_z()
    assert found.report.exact and found.value == pytest.approx(0, abs=2e-3)
