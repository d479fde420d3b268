"""Sampled and variational gradients, hidden variables, and the default where exact inference does not fit."""

import json

import numpy as np
import pytest
from places import SHARED, needs_shared

import fgc

CHAIN = """
var y[8]: bool
weight field
weight same
factor for i: field * y[i]
factor for i: same * (y[i] == y[i+1])
"""
POTTS = """
size n
var y[n, n]: 3
weight field[3]
weight down
weight right
factor for i, j: field[y[i, j]]
factor for i, j: down * (y[i, j] == y[i+1, j])
factor for i, j: right * (y[i, j] == y[i, j+1])
"""
RBM = """
var v[8]: bool
var h[2]: bool
weight a[8]
weight b[2]
weight W[8, 2]
factor for i: a[i] * v[i]
factor for j: b[j] * h[j]
factor for i, j: W[i, j] * v[i] * h[j]
"""
HMM = """
var state[10]: 2
var seen[10]: 4
weight move[2, 2]
weight emit[2, 4]
factor for t: move[state[t], state[t+1]]
factor for t: emit[state[t], seen[t]]
"""
CITATIONS = """
size n, m
data words[n]: bag
data u[m]: n
data v[m]: n
var label[n]: 3
weight says[text, 3]
symmetric weight cites[3, 3]
factor for i: says[words[i], label[i]]
factor for e: cites[label[u[e]], label[v[e]]]
"""
TREES = {"method": "meanfield", "blocks": "trees"}


def draws(text, count, **weights):
    return {"y": fgc.compile(text).with_weights(weights).given().sample(count, seed=0)["y"]}


def distance(a, b):
    return max(abs(a.weights[name] - b.weights[name]).max() for name in a.weights)


def assert_learns_the_exact_weights(text, examples, within, *, penalty=None, **options):
    model = fgc.compile(text)
    exact, found = (model.fit(examples, **penalty or {}, **more, seed=0) for more in ({"method": "exact"}, options))
    assert distance(found, exact) < within
    assert found.training.converged and not found.training.exact
    return found


@pytest.mark.parametrize("options", [{"method": "bp"}, {"method": "minibucket"}, TREES])
def test_what_is_exact_on_a_chain_learns_its_weights(options):
    assert_learns_the_exact_weights(CHAIN, draws(CHAIN, 500, field=0.3, same=0.9), 0.002, **options)


@pytest.mark.parametrize("options", [{}, {"blocks": "trees", "chains": 16, "sweeps": 50}])
def test_sampled_gradients_learn_them_and_claim_no_objective(options):
    examples = draws(CHAIN, 500, field=0.3, same=0.9)
    fitted = assert_learns_the_exact_weights(CHAIN, examples, 0.02, method="gibbs", **options)
    assert np.isnan(fitted.training.objective) and "objective" not in str(fitted.training)
    json.dumps(fitted.training.as_dict(), allow_nan=False)


def test_a_seed_repeats_on_any_number_of_threads():
    examples = draws(CHAIN, 50, field=0.3, same=0.9)
    assert distance(*(fgc.compile(CHAIN).fit(examples, method="gibbs", seed=5, threads=n) for n in (1, 3))) == 0


@needs_shared
@pytest.mark.parametrize(("method", "within"), [("gibbs", 0.02), ("bp", 0.002)])
def test_rain(method, within):
    fitted = fgc.load(SHARED / "models/rain.fg").fit(SHARED / "data/rain/rain.csv", method=method, l2=0, seed=0)
    np.testing.assert_allclose([fitted.weights["dry"], fitted.weights["same"]], [0.158953, 0.850423], atol=within)


@pytest.mark.parametrize("scale", [1e-2, 1e3])
def test_the_step_needs_no_tuning_to_a_feature_s_size(scale):
    text, examples = CHAIN.replace("field * y", f"{scale} * field * y"), draws(CHAIN, 500, field=0.3, same=0.9)
    exact, found = (fgc.compile(text).fit(examples, method=method, l2=0, seed=0) for method in ("exact", "gibbs"))
    assert found.nll(examples) < exact.nll(examples) + 1e-3


@pytest.mark.parametrize("method", ["gibbs", "bp"])
def test_bounds_and_l1_hold(method):
    text, examples = CHAIN.replace("weight same", "weight same >= 0"), draws(CHAIN, 500, field=0.8, same=-0.5)
    fitted = assert_learns_the_exact_weights(text, examples, 0.02, penalty={"l1": 0.3}, method=method)
    assert 0 <= fitted.weights["same"] < 1e-3


@pytest.mark.parametrize("method", ["gibbs", "bp", "minibucket"])
def test_global_factors_and_constraints(method):
    text = """
        var y[6]: bool
        weight field
        weight half
        factor for i: field * y[i]
        factor: half * (count(y[i] for i) == 3)
        require: y[0] implies y[1]
    """
    assert_learns_the_exact_weights(text, draws(text, 300, field=0.4, half=1.0), 0.15, method=method)


@pytest.mark.parametrize("method", ["gibbs", "bp"])
def test_labels_that_are_missing_or_sets_in_some_rows(method):
    text = "var y[5]: 3\nweight field[3]\nweight same\nfactor for i: field[y[i]]\nfactor for i: same * (y[i] == y[i+1])"
    rng, rows = np.random.default_rng(0), draws(text, 200, field=[0.5, 0, -0.5], same=1.0)["y"].tolist()
    examples = [{"y": [[y, y, None, {y, int(rng.integers(3))}][rng.integers(4)] for y in row]} for row in rows]
    assert_learns_the_exact_weights(text, examples, 0.03, method=method)


def hidden_models():
    halves = np.array([[3.0, 0]] * 4 + [[0, 3.0]] * 4)
    yield RBM, "v", {"a": -1.5, "b": -6.0, "W": halves}
    yield HMM, "seen", {"move": np.log([[0.9, 0.1], [0.2, 0.8]]), "emit": np.log([[6, 3, 0.5, 0.5], [0.5, 0.5, 3, 6]])}


@pytest.mark.parametrize("method", ["auto", "gibbs"])
@pytest.mark.parametrize(("text", "name", "weights"), list(hidden_models()), ids=["rbm", "hmm"])
def test_units_that_are_never_observed(text, name, weights, method):
    truth = fgc.compile(text).with_weights(weights)
    train, test = ({name: truth.given().sample(400, seed=seed)[name]} for seed in (0, 1))
    assert fgc.compile(text).fit(train, method=method, seed=0).nll(test) < 1.02 * truth.nll(test)


@pytest.mark.filterwarnings("ignore:gibbs did not converge")  # a chain makes one draw
def test_a_wide_grid_is_learned_by_default_and_by_pseudo_likelihood_and_has_no_nll():
    model = fgc.compile(POTTS, consts={"n": 30})
    truth = model.with_weights(field=[0.1, 0, -0.1], down=0.7, right=0.5)
    examples = {"y": truth.given().sample(200, method="gibbs", chains=200, burn=60, sweeps=20, seed=0)["y"]}
    sampled, pseudo = model.fit(examples, seed=0), model.fit(examples, objective="pseudolikelihood")
    assert distance(sampled, truth) < 0.05 and distance(pseudo, truth) < 0.05
    assert (sampled.training.method, sampled.training.exact) == ("gibbs", False)
    assert "exact inference needs" in sampled.training.reason
    one = {"y": examples["y"][0]}
    with pytest.raises(fgc.LimitError):
        sampled.nll(one)
    with pytest.warns(fgc.ConvergenceWarning, match="estimate"):
        sampled.nll(one, method="bp")
    assert sampled.evaluate(one, time=0.05).nll is None


def test_mean_field_says_when_it_fails():
    """The data have two modes, and a product of distributions can cover only one."""
    with pytest.warns(fgc.ConvergenceWarning, match="meanfield"):
        fitted = fgc.compile(CHAIN).fit(draws(CHAIN, 500, field=0.1, same=2.0), method="meanfield", l2=0, seed=0)
    assert not fitted.training.converged and fitted.training.objective >= 0


@pytest.mark.parametrize("method", ["gibbs", "bp"])
def test_validation_needs_no_exact_inference(method):
    examples = draws(CHAIN, 100, field=0.3, same=0.9)
    held_out = fgc.compile(CHAIN).fit(examples, method=method, validation=examples, seed=0).training.held_out
    assert min(held_out) < held_out[0] - 0.3


@pytest.mark.filterwarnings("ignore:the fit did not converge.*stop short")
def test_one_partly_labelled_graph():
    rng, count = np.random.default_rng(0), 300
    truth, (u, v) = np.arange(count) % 3, rng.integers(count, size=(2, 1800))
    linked = (u != v) & ((truth[u] == truth[v]) | (rng.random(len(u)) < 0.05))
    words = [[f"w{word}" for word in np.where(rng.random(3) < 0.35, y, rng.integers(3, size=3))] for y in truth]
    graph = {"words": words, "u": u[linked], "v": v[linked], "label": np.ma.array(truth, mask=np.arange(count) >= 45)}
    model, accuracy = fgc.compile(CITATIONS), []
    for example in (graph, graph | {"u": [], "v": []}):
        guess = model.fit(example, seed=0).given(example).map(time=0.2, seed=0)["label"]
        accuracy.append((guess == truth)[45:].mean())
    assert accuracy[0] > accuracy[1] + 0.1
