"""Spanning trees, projective trees and bracketings, against lists of all trees, closed forms and networkx."""

import functools
import itertools
import math

import networkx as nx
import numpy as np
import pytest
from agreement import close
from oracle import REDUCTIONS

import fgc
from fgc.base.rng import streams
from fgc.compiler.circuit import Gate
from fgc.compiler.tree_rules import is_tree
from fgc.runtime.exact.structures.bracketings import Bracketings
from fgc.runtime.exact.structures.projective import ProjectiveTrees
from fgc.runtime.exact.structures.spanning import SpanningTrees

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("error::fgc.ConvergenceWarning")]

KINDS = {"spanning_tree": SpanningTrees, "projective_tree": ProjectiveTrees, "bracketing": Bracketings}
DEPENDENCIES = ["spanning_tree", "projective_tree"]
GO = np.zeros(1, np.uint8)
ARCS = """
size n
data arc[1..n, 0..n]: real
var head[1..n]: 0..n
factor for i: arc[i, head[i]]
require: {}(head[i] for i)
"""
SPANS = """
size n
domain Label = {none, NP, VP}
data score[n, n, Label]: real
var span[n, n]: Label
factor for i, j if i <= j: score[i, j, span[i, j]]
require for i, j if i > j: span[i, j] == none
require: bracketing(span[i, j] != none for i, j if i <= j)
"""
PARSER = """
size n
domain Relation = {{subject, other}}
data word[1..n]: {{a, b}}
var head[1..n]: 0..n
var relation[1..n]: Relation
weight side[bool, Relation], root[{{a, b}}], far
factor for i: side[head[i] < i, relation[i]] + far * abs(head[i] - i)
factor for i: root[word[i]] * (head[i] == 0)
require: {}(head[i] for i)
"""


def shape_of(kind, n):
    return (n * (n + 1) // 2, 2) if kind == "bracketing" else (n, n + 1)


@functools.cache
def choices(kind, n):
    """(every choice of columns, which of them the oracle calls a tree)."""
    rows, columns = shape_of(kind, n)
    every = list(itertools.product(range(columns), repeat=rows))
    return np.array(every), np.array([REDUCTIONS[kind](choice) for choice in every])


def trees(kind, n):
    every, allowed = choices(kind, n)
    return every[allowed]


@pytest.mark.kernels
@pytest.mark.parametrize("kind", KINDS)
def test_the_rule_is_the_oracles(kind):
    for n in range(1, 6):
        every, allowed = choices(kind, n)
        assert [is_tree(int(Gate[kind.upper()]), terms) for terms in every.astype(float)] == allowed.tolist()


def scores_of(style, shape, random):
    w = random.normal(size=shape)
    if style == "huge":
        return w + 1000.0 * random.integers(-1, 2, shape)
    if style == "tied":
        return random.integers(2, size=shape).astype(float)
    masked = random.random(shape) < (0.15 if shape[1] == 2 else 0.45)
    return {"plain": w, "forbidding": np.where(masked, -np.inf, w), "masked": np.where(masked, -1e30, w)}[style]


@pytest.mark.kernels
@pytest.mark.parametrize("style", ["plain", "huge", "tied", "forbidding", "masked"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_pass_agrees_with_the_list_of_trees(kind, style):
    random = np.random.default_rng(0)
    for seed, n in enumerate([1, 2, 2, 3, 3, 3, *[4] * 8, *[5] * 16]):
        w, listed = scores_of(style, shape_of(kind, n), random), trees(kind, n)
        structure, cells = KINDS[kind](len(w)), (np.arange(len(w)), listed)
        score = w[cells].sum(axis=1)
        if score.max() == -np.inf:
            assert structure.log_z(w, GO) == -np.inf
            assert structure.best(w, GO) is structure.marginals(w, GO) is structure.max_marginals(w, GO) is None
        if score.max() < -1e20:
            continue
        log_z = np.logaddexp.reduce(score)
        p, direction = np.exp(score - log_z), random.normal(size=w.shape)
        along = direction[cells].sum(axis=1)
        marginals, covariances, most = np.zeros(w.shape), np.zeros(w.shape), np.full(w.shape, -np.inf)
        np.add.at(marginals, cells, p[:, None])
        np.add.at(covariances, cells, (p * (along - p @ along))[:, None])
        np.maximum.at(most, cells, score[:, None])

        close([structure.log_z(w, GO), structure.marginals(w, GO)[0]], log_z, 1e-12)
        close(structure.marginals(w, GO)[1], marginals, 1e-11)
        for found, expected in zip(
            structure.covariances(w, direction, GO), (p @ along, marginals, covariances), strict=True
        ):
            close(found, expected, 1e-10)
        close(structure.max_marginals(w, GO), most, 1e-11)
        number = {tuple(tree): k for k, tree in enumerate(listed.tolist())}
        close(score[number[tuple(structure.best(w, GO))]], score.max())
        draws = structure.draws(w, 5000, streams(seed, 1), GO)[1]
        counts = np.bincount([number[tuple(draw)] for draw in draws.tolist()], minlength=len(p))
        assert not counts[p == 0].any()
        assert (abs(counts - 5000 * p) < 5 * np.sqrt(5000 * p) + 5).all()


@pytest.mark.parametrize("level", [0.0, 1000.0, -1000.0])
def test_counts_the_trees_of_a_long_sentence(level):
    n = 60
    counts = {"spanning_tree": n ** (n - 1), "projective_tree": math.comb(3 * n - 2, n - 1) // n}  # Cayley; A006013
    for kind, count in counts.items():
        posterior = fgc.compile(ARCS.format(kind)).given(arc=np.full((n, n + 1), level))
        close([posterior.log_z().value - n * level, posterior.entropy().value], math.log(count), 1e-8)
        close(posterior.marginals()["head"][:, 0].sum(), 1)
    posterior = fgc.compile(SPANS).given(score=np.full((n, n, 3), level))
    catalan = math.comb(2 * n - 2, n - 1) // n
    close(posterior.log_z().value - n * (n + 1) / 2 * level, math.log(catalan * 2 ** (2 * n - 1)), 1e-8)


def test_spanning_trees_agree_with_the_determinant_and_with_networkx():
    model, random = fgc.compile(ARCS.format("spanning_tree")), np.random.default_rng(0)
    for n in (9, 17, 40):
        arc = 2 * random.normal(size=(n, n + 1))
        weight = np.exp(arc[:, 1:]) * (1 - np.eye(n))
        laplacian = np.diag(weight.sum(1)) - weight
        laplacian[:, 0] = np.exp(arc[:, 0])
        posterior = model.given(arc=arc)
        close(posterior.log_z().value, np.linalg.slogdet(laplacian)[1])
        marginals = np.asarray(posterior.marginals()["head"])
        close(marginals[:, 0], np.exp(arc[:, 0]) * np.linalg.inv(laplacian)[0])
        draws = np.asarray(posterior.sample(4000, seed=1)["head"])
        close((draws[..., None] == np.arange(n + 1)).mean(axis=0), marginals, 0.04)
        graph = nx.DiGraph()
        arcs = ((p, i + 1, arc[i, p] + 100 * (p > 0) + 50) for i in range(n) for p in range(n + 1) if p != i + 1)
        graph.add_weighted_edges_from(arcs)
        best = {child: parent for parent, child in nx.maximum_spanning_arborescence(graph).edges}
        assert list(posterior.map()["head"]) == [best[i + 1] for i in range(n)]


@pytest.mark.parametrize("kind", DEPENDENCIES)
def test_evidence_with_gaps_and_evidence_that_is_no_tree(kind):
    model, arc, listed = fgc.compile(ARCS.format(kind)), np.random.default_rng(1).normal(size=(5, 6)), trees(kind, 5)
    score = arc[np.arange(5), listed].sum(axis=1)
    fits = (listed[:, 0] == 2) & np.isin(listed[:, 3], [0, 5])
    posterior = model.given(arc=arc, head=[2, None, None, {0, 5}, None])
    close(posterior.log_z().value, np.logaddexp.reduce(score[fits]))
    close([each.score for each in posterior.top(6)], np.sort(score[fits])[:-7:-1])
    for head in ([2, 1, None, None, None], [0, None, 0, None, None], [1, None, None, None, None]):
        for query in ("log_z", "marginals", "map", "sample", "entropy", "max_marginals"):
            with pytest.raises(fgc.ImpossibleError):
                getattr(model.given(arc=arc, head=head), query)()


@pytest.mark.parametrize(
    "line",
    [
        "factor for i: 0.5 * (head[i] == head[i+1])",
        "require: count(head[i] == 1 for i) <= 2",
        "factor: 1.0 * projective_tree(head[i] for i)",
    ],
)
def test_other_factors_beside_a_tree_are_refused(line):
    model, arc = (
        fgc.compile(ARCS.format("spanning_tree") + "weight w = 0.1\nfactor for i: w * head[i]\n" + line),
        np.zeros((12, 13)),
    )
    for query in ("log_z", "marginals", "map", "sample", "entropy"):
        with pytest.raises(fgc.LimitError, match="single arcs or spans"):
            getattr(model.given(arc=arc), query)()
    with pytest.raises(fgc.LimitError, match="single arcs or spans"):
        model.fit([{"arc": arc, "head": list(range(12))}])


def test_no_approximate_method_takes_a_tree():
    posterior = fgc.compile(ARCS.format("spanning_tree")).given(arc=np.zeros((12, 13)))
    for method in ("gibbs", "bp", "meanfield"):
        with pytest.raises(fgc.OptionError, match="cannot take a tree"):
            posterior.marginals(method=method)
    with pytest.raises(fgc.LimitError, match="memory"):
        fgc.compile(ARCS.format("projective_tree")).given(arc=np.zeros((300, 301))).log_z(memory=2**22)


@pytest.mark.parametrize("loops", ["for i, j", "for j, i if i <= j", "for i, j if i <= j and j - i < 2"])
def test_spans_out_of_order_are_refused(loops):
    with pytest.raises(fgc.ModelError, match="a term for every span"):
        fgc.compile(f"var on[6, 6]: bool\nrequire: bracketing(on[i, j] {loops})").given().log_z()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("bracketing(y[i] == 1 for i)", "two indices"),
        ("spanning_tree(y[0] for i in 3)", "different variables"),
        ("spanning_tree(y[i] / 2 for i)", "integer"),
        ("projective_tree(y)", "needs a `for`"),
    ],
)
def test_a_malformed_tree_is_a_model_error(rule, message):
    with pytest.raises(fgc.ModelError, match=message):
        fgc.compile(f"var y[3]: 4\nrequire: {rule}")


def test_the_new_words_remain_free_as_names():
    text = """
    def spanning_tree(y) {
        factor for i: 1.0 * y[i]
    }
    def bracketing(x) = 2 * x
    var projective_tree[2]: bool
    spanning_tree(projective_tree)
    factor: bracketing(projective_tree[0])
    """
    close(fgc.compile(text).given().log_z().value, math.log((1 + math.e**3) * (1 + math.e)))


def sentences(kind):
    random, found = np.random.default_rng(0), []
    for n in random.integers(1, 5, 30):
        head = trees(kind, n)[random.integers(len(trees(kind, n)))].tolist()
        relation = random.choice(["subject", "other"], n).tolist()
        for gap in np.flatnonzero(random.random(n) < 0.2):
            (head if gap % 2 else relation)[gap] = None
        found.append({"word": random.choice(["a", "b"], n).tolist(), "head": head, "relation": relation})
    return found


def listed_nll(kind, weights, sentence):
    n, root = len(sentence["word"]), dict(zip("ab", weights["root"], strict=True))
    head, place, side = trees(kind, n), np.arange(1, n + 1), np.asarray(weights["side"])
    arcs = float(weights["far"]) * abs(head - place) + (head == 0) * [root[word] for word in sentence["word"]]
    labelled = arcs[..., None] + side[(head < place).astype(int)]
    fits = np.array([[given in (None, name) for name in ("subject", "other")] for given in sentence["relation"]])
    agrees = [all(given in (None, h) for given, h in zip(sentence["head"], tree, strict=True)) for tree in head]
    free, clamped = (
        np.logaddexp.reduce(x, axis=-1).sum(axis=-1) for x in (labelled, np.where(fits, labelled, -np.inf))
    )
    return np.logaddexp.reduce(free) - np.logaddexp.reduce(clamped[agrees])


@pytest.mark.parametrize("kind", DEPENDENCIES)
def test_a_labelled_parser_is_fitted_to_an_optimum_and_predicts_trees(kind):
    data = sentences(kind)
    fitted = fgc.compile(PARSER.format(kind)).fit(data, l2=0)

    def nll(model):
        return np.mean([listed_nll(kind, model.weights, sentence) for sentence in data])

    assert fitted.training.exact and fitted.training.converged
    close([fitted.training.objective, fitted.nll(data)], nll(fitted))
    for name, step in itertools.product(("far", "side"), (-0.01, 0.01)):
        values = np.array(fitted.weights[name])
        values.flat[0] += step
        assert nll(fitted.with_weights({name: values})) > nll(fitted)
    words = [{"word": sentence["word"]} for sentence in data]
    for sentence, found in zip(words, fitted.predict(words), strict=True):
        close(fitted.given(sentence).score(found), fitted.given(sentence).map().score)
    measured = fitted.evaluate(data)
    close(measured.nll, nll(fitted))
    with pytest.raises(fgc.DataError, match="break a constraint"):
        fitted.fit([*data, {"word": ["a", "b"], "head": [2, 1], "relation": ["other"] * 2}])


def test_a_sentence_of_no_words_has_one_tree():
    model = fgc.compile(ARCS.format("spanning_tree"))
    close(model.given(arc=np.zeros((0, 1))).log_z().value, 0)
    examples = [{"arc": np.zeros((n, n + 1)), "head": list(range(n))} for n in (0, 12)]
    close(model.nll(examples), 11 * math.log(12) / 2)


@pytest.mark.parametrize("kind", KINDS)
def test_pytorch_has_the_loss_and_two_derivatives(kind):
    torch = pytest.importorskip("torch")
    from fgc.torch import Module

    torch.manual_seed(0)
    lengths, spans = torch.tensor([4, 2, 3]), kind == "bracketing"
    module, name, data = (
        Module(fgc.compile(SPANS if spans else ARCS.format(kind))),
        *(("span", "score") if spans else ("head", "arc")),
    )
    scores = torch.randn((3, 4, 4, 3) if spans else (3, 4, 5), dtype=torch.float64, requires_grad=True)

    def listed(x, n):
        if spans:
            cells = x[tuple(np.triu_indices(n))]
            x = torch.stack([cells[:, 0], cells[:, 1:].logsumexp(dim=1)], dim=1)
        return x[np.arange(shape_of(kind, n)[0]), trees(kind, n)].sum(dim=1).logsumexp(dim=0)

    expected = torch.stack([listed(x, int(n)) for x, n in zip(scores, lengths, strict=True)])
    found = module.log_z(lengths, **{data: scores})
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), scores) for each in (found, expected)))
    assert torch.autograd.gradcheck(lambda x: module.marginals(lengths, **{data: x})[name], scores, fast_mode=True)
    assert torch.autograd.gradcheck(lambda x: module.entropy(lengths, **{data: x}), scores, fast_mode=True)
    best = module.decode(lengths, **{data: scores})[name]
    assert 0 < module(lengths, **{data: scores, name: best}) < math.inf


@pytest.mark.parametrize(("kind", "key"), [("text", "lower(word[head[i]])"), ("bag", "word[head[i]]")])
def test_a_key_may_be_read_at_the_parent_where_a_test_keeps_the_root_out(kind, key):
    text = f"size n\ndata word[1..n]: {kind}\nvar head[1..n]: 0..n\nweight w[text]\n"
    text += f"require: spanning_tree(head[i] for i)\nfactor for i: w[{key}]"
    example = {"word": ["a", "b", "a"] if kind == "text" else [["a"], ["b"], ["a"]], "head": [2, 0, 2]}
    fitted = fgc.compile(text + " if head[i] > 0 else 0").fit([example, example | {"head": [0, 1, 2]}], l2=1)
    b_over_a = fitted.given(example).score(example) / 2
    assert b_over_a > 0
    score = np.array([0, -b_over_a, b_over_a, -b_over_a])[trees("spanning_tree", 3)].sum(axis=1)
    close(fitted.given(word=example["word"]).log_z().value, np.logaddexp.reduce(score), 1e-5)
    with pytest.raises(fgc.ModelError, match="subscript of `word` leaves"):
        fgc.compile(text).fit([example])
