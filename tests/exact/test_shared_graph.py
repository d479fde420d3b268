"""Examples that differ only in their labels: random programs against the oracle, and a phylogeny against pruning."""

import itertools
import math
import random

import numpy as np
import pytest
from agreement import close, model_of, on_programs
from network_samples import SAMPLES

import fgc
from fgc.base.team import Team
from fgc.runtime import data
from fgc.runtime.exact.shared_graph import shared_graph

pytestmark = pytest.mark.usefixtures("interpreted")

PHYLOGENY = """
domain Base = {A, C, G, T}
size taxa, inner
data leaf_parent[taxa], parent[inner-1]: inner
var leaf[taxa], ancestor[inner]: Base
weight twig[taxa] > 0, branch[inner-1] > 0
def becomes(a, b, t) = 0.25 + 0.75 * exp(-4 * t / 3) if a == b else 0.25 - 0.25 * exp(-4 * t / 3)
factor: ancestor[inner-1] ~ categorical(0.25 for c in Base)
factor for v in 0..inner-2: ancestor[v] ~ categorical(becomes(ancestor[parent[v]], c, branch[v]) for c in Base)
factor for v: leaf[v] ~ categorical(becomes(ancestor[leaf_parent[v]], c, twig[v]) for c in Base)
"""


def engine_for(model, examples):
    """(the engine or None, the stored weights)."""
    program, parameters = model._program, model._parameters
    batch = data.read(program.schema, examples, domains=parameters.domains, sizes=parameters.sizes)
    engine = shared_graph(model._compiled, batch, parameters.all_keys(program), model._predictor.variables, 2**30)
    return engine, engine and parameters.arrays(program, engine.ground.shapes)


def random_labels(rng, oracle, count):
    """(examples; [examples, assignments]: their log likelihoods). Each name is always given, never, or in any way."""
    ways = {cell[0]: rng.choice([[0], [1], [0, 1, 2, 3]]) for cell in oracle.cells}
    shapes = {name: np.shape(value) for name, value in oracle.assignment(0).items()}
    examples, logs = [], np.zeros((count, len(oracle.states)))
    for row in logs:
        cells = {name: [] for name in shapes}
        for cell, states in zip(oracle.cells, oracle.states.T, strict=True):
            labels, way = oracle.domain[cell], rng.choice(ways[cell[0]])
            some = {label: rng.random() if way == 3 else 1.0 for label in rng.choices(labels, k=1 + way // 2)}
            cells[cell[0]].append([next(iter(some)), None, set(some), some][way])
            row += 0.0 if way == 1 else np.array([math.log(some[x]) if x in some else -np.inf for x in labels])[states]
        nested = {name: np.fromiter(cells[name], object).reshape(shape).tolist() for name, shape in shapes.items()}
        examples.append({name: value for name, value in nested.items() if ways[name] != [1] and np.size(value)})
    return examples, logs


@on_programs(40, global_factors=False, assignments=200)
def test_random_programs_agree_with_the_oracle(made):
    oracle, team = made.oracle(evidence={}), Team(1)
    labels, logs = random_labels(random.Random(0), oracle, 20)
    model = model_of(made.text, made.data, made.weights, made.consts)
    engine, weights = engine_for(model, [made.data | each for each in labels])
    assert engine or model._compiled.global_terms
    if engine:
        scores = oracle.free_scores + logs
        log_z = np.logaddexp.reduce(scores, axis=1)
        p = np.exp(scores - np.maximum(log_z, -1e308)[:, None])
        close(engine.log_z(weights, team), log_z)
        (best, top), (marginals, _) = engine.map(weights, team), engine.marginals(weights, team)
        close(top, scores.max(axis=1))
        chosen = np.ones(scores.shape, bool)
        for name, cells in itertools.groupby(range(len(oracle.cells)), lambda k: oracle.cells[k][0]):
            cells = list(cells)
            states, count = oracle.states[:, cells], len(oracle.domain[oracle.cells[cells[0]]])
            close(marginals[name], np.tensordot(p, states[..., None] == np.arange(count), 1).ravel())
            chosen &= (states == best[name].reshape(20, 1, -1)).all(axis=2)
        close(scores[chosen], top)


def random_tree(rng, taxa):
    """The parent of each leaf, and then of each inner node but the root."""
    parent, loose = np.zeros(2 * taxa - 2, int), list(range(taxa))
    for node in range(taxa - 1):
        parent[[loose.pop(rng.integers(len(loose))) for _ in range(2)]] = node
        loose.append(taxa + node)
    return parent


def pruning(parent, leaf, lengths):
    """Each site's log likelihood by Felsenstein's algorithm, in logarithms. A leaf of 4 is a gap."""
    sites, taxa = leaf.shape
    below = np.zeros((2 * taxa - 1, sites, 4))
    below[:taxa] = np.where((leaf.T[..., None] == np.arange(4)) | (leaf.T[..., None] == 4), 0.0, -np.inf)
    for node, stay in enumerate(np.exp(-4 * lengths / 3)):
        move = np.log(stay * np.eye(4) + (1 - stay) / 4)
        below[taxa + parent[node]] += np.logaddexp.reduce(move + below[node][:, None], axis=2)
    return np.logaddexp.reduce(below[-1], axis=1) - np.log(4)


def phylogeny(taxa, sites, letters):
    """(the model, its examples, the log likelihoods as a function of the lengths, those lengths)."""
    rng = np.random.default_rng(taxa)
    parent, leaf = random_tree(rng, taxa), rng.integers(letters, size=(sites, taxa))
    lengths = rng.uniform(0.01, 0.3, len(parent))
    model = fgc.compile(PHYLOGENY, consts={"taxa": taxa, "inner": taxa - 1})
    examples = {"leaf_parent": parent[:taxa], "parent": parent[taxa:], "leaf": np.array([*"ACGT", ""])[leaf]}
    weighted = model.with_weights(twig=lengths[:taxa], branch=lengths[taxa:])
    return weighted, examples, lambda lengths: pruning(parent, leaf, lengths), lengths


@pytest.mark.parametrize("letters", [4, 5])
def test_a_thousand_taxa_do_not_underflow(letters):
    model, examples, truth, lengths = phylogeny(1000, 70, letters)
    engine, weights = engine_for(model, examples)
    gradient, rng = {name: np.zeros_like(each) for name, each in weights.items()}, np.random.default_rng(0)
    shares, step = rng.normal(size=70), 1e-6 * rng.normal(size=len(lengths))
    close(engine.gradient(weights, gradient, shares, Team(1)), truth(lengths))
    assert truth(lengths).max() < -1000
    slope = np.append(gradient["twig"], gradient["branch"]) @ step
    np.testing.assert_allclose(slope, shares @ (truth(lengths + step) - truth(lengths - step)) / 2, 1e-6)


def test_examples_with_other_data_share_no_graph():
    model, examples, _, _ = phylogeny(4, 20, 4)
    parents = np.tile(examples["leaf_parent"], (20, 1))
    assert engine_for(model, examples | {"leaf_parent": parents})[0]
    parents[13] = parents[13][::-1] ^ (parents[13][::-1] < 2)
    assert not engine_for(model, examples | {"leaf_parent": parents})[0]


def test_a_wide_graph_with_few_gaps_is_conditioned_instead():
    model = fgc.compile("var y[18]: 2\nfactor for i in 0..17, j in 0..17 if i < j: 0.1 * (y[i] == y[j])")
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(200, 18)).astype(float)
    assert not engine_for(model, {"y": np.where(rng.random(labels.shape) < 0.1, np.nan, labels)})[0]
    assert engine_for(model, {"y": np.where(np.arange(18) < 3, np.nan, labels)})[0]


@pytest.fixture
def engines(monkeypatch):
    """Those that were chosen."""
    chosen = []

    def spy(*arguments):
        chosen.append(shared_graph(*arguments))
        return chosen[-1]

    monkeypatch.setattr("fgc.runtime.exact.shared_graph.shared_graph", spy)
    return chosen


def test_a_phylogeny_is_scored_and_decoded(engines):
    model, examples, truth, lengths = phylogeny(6, 40, 5)
    close(model.nll(examples), -truth(lengths).mean())
    marginals, best = model.predict_marginals(examples, keep=True), model.predict(examples, keep=True)
    assert len(engines) == 3 and all(engines)
    for site in (0, 39):
        alone = model.given(examples | {"leaf": examples["leaf"][site]})
        close(marginals[site]["ancestor"], alone.marginals()["ancestor"])
        close(best[site].score, alone.map().score)


def test_a_target_is_decoded_with_the_gaps_summed_out():
    """The likeliest pair has x = 0, and the likeliest x is 1."""
    model = fgc.compile("var x, y, z, w: 2\nconst p[2, 2] = [[0.4, 0.01], [0.3, 0.29]]\nfactor: log(p[x, y])")
    assert {each["x"] for each in model.predict({"y": [None] * 19 + [1], "z": [0] * 20, "w": [0] * 20}, "x")} == {1}


LOOP = """
var y[5]: 2
data u[6], v[6]: 5
weight own[5], pair[6]
factor for i: own[i] * y[i]
factor for e: pair[e] * (y[u[e]] == y[v[e]])
"""


def test_an_undirected_fit_with_gaps_is_a_stationary_point_of_the_enumerated_likelihood(engines):
    rng, edges = np.random.default_rng(0), {"u": [0, 1, 2, 3, 4, 0], "v": [1, 2, 3, 4, 0, 2]}
    y = np.where(rng.random((300, 5)) < 0.2, np.nan, rng.integers(2, size=(300, 5)))
    fitted = fgc.compile(LOOP).fit(edges | {"y": y}, tol=1e-12)
    assert engines and all(engines)
    states = np.array(list(itertools.product((0, 1), repeat=5)))
    features = np.c_[states, states[:, edges["u"]] == states[:, edges["v"]]]
    p = np.exp(features @ np.r_[fitted.weights["own"], fitted.weights["pair"]])
    given = p * (np.isnan(y[:, None]) | (y[:, None] == states)).all(axis=2)
    close(fitted.training.objective, np.log(p.sum() / given.sum(axis=1)).mean())
    close((given / given.sum(axis=1, keepdims=True)).mean(axis=0) @ features, p @ features / p.sum(), 1e-6)


def test_em_on_a_network_with_gaps_ends_at_the_enumerated_counts(engines, tmp_path):
    (tmp_path / "lawn.net").write_text(
        SAMPLES["net"].replace("((0 1 0) (1. 0. 0.))", "((.2 .5 .3) (.4 .3 .3))"), "utf8"
    )
    model, rng = fgc.load(tmp_path / "lawn.net"), np.random.default_rng(0)
    drawn = model.given().sample(400, seed=0)
    rows = {name: np.where(rng.random(400) < 0.25, "", drawn[name]) for name in ("rain", "hose", "wet")}
    fitted = model.fit(rows, tol=1e-15)
    assert engines and all(engines)
    joint = np.asarray(fitted.given().joint("rain", "hose", "wet"))
    labels = (["no", "yes"], ["0", "<5%", "größer"], ["no", "yes"])
    masks = [(each[:, None] == own) | (each[:, None] == "") for each, own in zip(rows.values(), labels, strict=True)]
    given = np.einsum("na,nb,nc,abc->nabc", *masks, joint).reshape(400, -1)
    close(fitted.training.objective, -np.log(given.sum(axis=1)).mean())
    close((given / given.sum(axis=1, keepdims=True)).mean(axis=0), joint.ravel(), 1e-5)  # the network is saturated


def test_curvature_is_the_second_difference_of_pruning():
    model, examples, truth, lengths = phylogeny(5, 30, 5)
    (engine, weights), rng = engine_for(model, examples), np.random.default_rng(0)
    shares, along = rng.normal(size=30), rng.normal(size=(3, len(lengths)))
    directions = {"twig": along[:, :5].copy(), "branch": along[:, 5:].copy()}
    products = {name: np.zeros_like(each) for name, each in directions.items()}
    close(engine.curvature(weights, directions, products, shares, Team(1)), truth(lengths))
    corners = list(itertools.product((1, -1), repeat=2))
    differences = [
        [sum(i * j * shares @ truth(lengths + 1e-5 * (i * u + j * v)) for i, j in corners) / 4e-10 for u in along]
        for v in along
    ]
    np.testing.assert_allclose(np.c_[products["twig"], products["branch"]] @ along.T, differences, 1e-4)
