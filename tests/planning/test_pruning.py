"""Second-order chains over many labels, against exact inference."""

import numpy as np
import pytest

import fgc

TEXT = """
const K = 48
size n
data U[n, K]: real
var y[n]: K
weight own = 1, next[K, K], two[3, 3, 3]
factor for i: own * U[i, y[i]]
factor for i: next[y[i], y[i+1]]
factor for i: two[y[i] % 3, y[i+1] % 3, y[i+2] % 3]
"""
RANDOM = np.random.default_rng(0)
TRUE = {"next": RANDOM.normal(0, 0.5, (48, 48)), "two": RANDOM.normal(0, 0.5, (3, 3, 3))}


@pytest.fixture(scope="module")
def model():
    return fgc.compile(TEXT).with_weights(TRUE, own=1)


def test_the_planner_prunes_where_exact_inference_is_too_dear():
    model = fgc.compile(TEXT, {"K": 176}).with_weights(TRUE, own=1, next=RANDOM.normal(0, 0.5, (176, 176)))
    p = model.given(U=RANDOM.normal(0, 6, (200, 176)))
    whole, half = (
        0.9 * min(p.plan(query, time=t).costs["exact"] for t in (1e-9, 10)) for query in ("marginals", "map")
    )
    short = model.given(U=RANDOM.normal(0, 6, (50, 176)))
    found, best, log_z = p.marginals(time=whole), p.map(time=half), short.log_z(method="pruning")
    assert {each.report.method for each in (found, best, log_z)} == {"pruning"} and not found.report.exact
    np.testing.assert_allclose(found["y"], p.marginals()["y"], atol=0.01)
    assert best.score == pytest.approx(p.map().score)
    assert log_z.lower <= short.log_z().value == pytest.approx(log_z.value, abs=0.1)


def test_it_warns_where_the_wide_factor_decides(model):
    wide = model.with_weights(two=8 * TRUE["two"], next=0)
    with pytest.warns(fgc.ConvergenceWarning, match="dropped may matter"):
        wide.given(U=RANDOM.normal(0, 0.1, (20, 48))).marginals(method="pruning")


def test_a_fit_reaches_the_exact_optimum(model):
    inputs = [RANDOM.normal(0, 2, (12, 48)) for _ in range(30)]
    examples = [{"U": u, "y": model.given(U=u).sample(seed=k)["y"][0]} for k, u in enumerate(inputs)]
    options = {"l2": {"next": 1.0, "two": 0.03, "own": 0}, "seed": 1}
    exact, pruned = (model.with_weights(next=0, two=0).fit(examples, method=m, **options) for m in ("exact", "pruning"))
    assert pruned.training.method == "pruning" and not pruned.training.exact
    assert pruned.nll(examples) == pytest.approx(exact.nll(examples), abs=0.05)
    np.testing.assert_allclose(pruned.weights["two"], exact.weights["two"], atol=0.05)
