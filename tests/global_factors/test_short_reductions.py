"""Reductions over few variables, which become ordinary tables."""

import itertools

import numpy as np
import pytest
from scipy.special import gammaln, logsumexp, softmax

import fgc
from fgc.runtime.core.circuits import node_values
from fgc.runtime.core.options import Options
from fgc.runtime.global_factors.short import ShortRoots

pytestmark = [
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.kernels,
    pytest.mark.filterwarnings("ignore::fgc.ModelWarning"),
]

HEAD = """
size n, M
data power[M], meter[n]: real
var on[n, M]: 0..2
weight sharp, bonus[0..9]
factor for t, m: 0.0 if on[t, m] == on[t+1, m] else -2.0
"""
LEVEL = "sum(power[m] * on[t, m] for m)"
LINES = [
    f"factor for t: -(meter[t] - {LEVEL}) ** 2",
    f"factor for t: sharp * abs(meter[t] - {LEVEL}) * on[t, 1]",
    f"require for t: {LEVEL} <= meter[t] + 9",
    f"factor for t: bonus[count(on[t, m] > on[t, m+1] for m)] * max({LEVEL}, meter[t])",
    f"factor for t: max(power[m] * on[t, m] for m) * {LEVEL} + alldiff(on[t, m] for m)",
    "factor for t: -sum((-inf if on[t, m] == 2 else power[m]) * (1 + on[t, m]) for m) ** 2",
]


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("seen", [0, 4])
def test_tables_hold_what_the_circuit_computes(line, seen):
    random = np.random.default_rng(0)
    evidence = np.where(np.arange(6) < seen, 1, None).reshape(2, 3).tolist()
    given = {"power": random.normal(size=3) * [1, 1e-9, 1e9], "meter": random.normal(size=2), "on": evidence}
    problem = fgc.compile(HEAD + line).given(given)._grounded().problem(Options())
    circuit, short = problem.circuit, ShortRoots(problem.circuit)
    states = random.integers(problem.graph.card, size=(200, problem.graph.variables))
    nodes = np.c_[node_values(circuit, states), np.full(200, -1.0)]
    values = np.c_[nodes[:, circuit.factor], np.where(nodes[:, circuit.required] == 0, -np.inf, 0)]
    for root, chosen in enumerate(np.eye(values.shape[1], dtype=bool)):
        (((var,), (stride,), table, _),) = short.tables(chosen)
        np.testing.assert_array_equal(table[states[:, var] @ stride, 0], values[:, root])
        address = circuit.address[root] if root < len(circuit.address) else -1
        np.testing.assert_array_equal(table[states[:, var] @ stride, 1], nodes[:, address])


@pytest.mark.parametrize(("power", "sharp"), [([0.7, 2.1, 3.3], 5), ([1, 2, 5], 1e6), ([1, 1, 1], 2)])
def test_a_factorial_hmm_is_exact(power, sharp):
    random, levels = np.random.default_rng(0), np.array(list(itertools.product(range(3), repeat=3)))
    meter = random.integers(3, size=(400, 3)) @ power + 0.3 * random.normal(size=400)
    emit, move = -sharp * (meter[:, None] - levels @ power) ** 2, -2.0 * (levels[:, None] != levels).sum(axis=2)
    ahead, behind, best = emit.copy(), np.zeros_like(emit), emit[0]
    for t in range(1, 400):
        ahead[t] += logsumexp(ahead[t - 1, :, None] + move, axis=0)
        behind[-1 - t] = logsumexp(move + emit[-t] + behind[-t], axis=1)
        best = emit[t] + (best[:, None] + move).max(axis=0)
    model = fgc.compile(HEAD + f"factor for t: -sharp * (meter[t] - {LEVEL}) ** 2").with_weights(sharp=sharp)
    posterior = model.given(power=power, meter=meter)
    found = posterior.marginals()
    assert found.report.exact
    np.testing.assert_allclose(found["on"] @ np.arange(3), softmax(ahead + behind, axis=1) @ levels, atol=1e-6)
    assert posterior.log_z().value == pytest.approx(logsumexp(ahead[-1]), rel=1e-10)
    assert posterior.map().score == pytest.approx(best.max(), rel=1e-10)


def test_counts_that_cross_keep_their_counters():
    text = "var x[8, 8]: bool\nfactor for i: count(x[i, j] for j) ** 2\nfactor for j: count(x[i, j] for i) ** 2"
    assert not ShortRoots(fgc.compile(text).given()._grounded().problem(Options()).circuit).preferred().any()


def test_lgamma_of_a_count_is_one_gate():
    posterior = fgc.compile("size n\nvar x[n]: bool\nfactor: lgamma(count(x[i] for i) - 2.5)").given(n=30)
    k = np.arange(31)
    assert posterior.log_z().value == pytest.approx(
        logsumexp(gammaln(k - 2.5) + gammaln(31) - gammaln(k + 1) - gammaln(31 - k))
    )
    assert len(posterior._grounded().problem(Options()).circuit.gate) < 36
