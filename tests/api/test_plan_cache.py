"""What a model keeps between queries changes no answer."""

import gc
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from agreement import assert_marginals, close, model_of, on_programs
from oracle import Oracle

import fgc
from fgc.compiler.grounding.ground import Ground
from fgc.runtime import data
from fgc.runtime.queries import plan_cache

pytestmark = pytest.mark.usefixtures("interpreted")

TAGGER = """size n
domain Tag = {noun, verb, other}
data word[n]: text
var tag[n]: Tag
weight seen[-1..1, text, Tag], ending[text, Tag], next[Tag, Tag]
factor for i, o: seen[o, word[i+o], tag[i]]
factor for i: ending[suffix(word[i], 1), tag[i]] + 0.5 * (word[i] == "run") * (tag[i] == verb)
factor for i: next[tag[i], tag[i+1]]
"""
RING = "size n\nvar y[n]: bool\nfactor for i in n: 1.0 * (y[i] == y[(i + 1) % n])"
WORDS = ["dogs", "run", "a", "cats", "sleep", "é", "e\u0301", "", " ", "a|b"]


@pytest.fixture(scope="module")
def tagger():
    rng = np.random.default_rng(0)
    seen = {(o, word, tag): rng.normal() for o in (-1, 0, 1) for word in WORDS[:6] for tag in ("noun", "verb")}
    return fgc.compile(TAGGER).with_weights(seen=seen, ending={("s", "noun"): 1.0}, next=rng.normal(size=(3, 3)))


def sentences(count, words=WORDS):
    draw = random.Random(0)
    return [{"word": draw.choices(words, k=draw.randint(1, 4))} for _ in range(count)]


@on_programs(25, hard=False)
def test_later_examples_of_the_same_sizes_agree_with_enumeration(made):
    model = model_of(made.text, made.data, made.weights, made.consts)
    alike = [each for each in (made.redraw() for _ in range(6)) if sizes(each) == sizes(made.data)]
    for given in [made.data, *alike[:2], made.data]:
        oracle = made.oracle(data=given, evidence={})
        close(model.given(given).log_z().value, oracle.log_z())
    posterior, oracle = model.given(made.data, made.evidence), made.oracle()
    assert_marginals(posterior.marginals(), oracle)
    close(oracle.score(posterior.map()), oracle.map()[1])


def sizes(given):
    return {name: value for name, value in given.items() if not name.startswith("x")}


def test_one_sentence_at_a_time_gives_what_the_batch_does(tagger):
    examples = sentences(60)
    for example, best, beliefs in zip(
        examples, tagger.predict(examples), tagger.predict_marginals(examples), strict=True
    ):
        (alone,) = tagger.predict(example | {"tag": ["verb"] * len(example["word"])})
        close(alone.score, best.score)
        close(tagger.given(example).score(alone), best.score)
        close(tagger.predict_marginals(example)[0]["tag"], beliefs["tag"])


def test_labels_that_are_kept_are_evidence(tagger):
    example = {"word": ["dogs", "run"], "tag": ["other", "noun"]}
    assert tagger.predict(example, keep=True)[0]["tag"].tolist() == example["tag"]


def test_a_tagger_is_never_grounded_and_a_ring_once_for_each_size(tagger, monkeypatch):
    grounds, original = [], Ground.__init__
    monkeypatch.setattr(Ground, "__init__", lambda *a, **k: grounds.append(1) or original(*a, **k))
    for example in sentences(60, WORDS[:5]):
        tagger.predict(example), tagger.predict([example], "tag"), tagger.given(example).marginals()
    assert not grounds
    ring = fgc.compile(RING)
    for n in (3, 4, 3, 4, 4):
        close(ring.given(n=n).log_z().value, np.log((np.e + 1) ** n + (np.e - 1) ** n))
    assert len(grounds) == 2


def test_data_that_choose_the_graph_are_grounded_anew():
    model = fgc.compile("data u[2]: 3\nvar y[3]: bool\nfactor: y[0]\nfactor: 5 * (y[u[0]] == y[u[1]])")
    linked = [model.given(u=[0, k]).marginals()["y"][:, 1] > 0.7 for k in (1, 2, 1)]
    assert [row.tolist() for row in linked] == [[True, True, False], [True, False, True], [True, True, False]]


def test_an_error_in_one_example_leaves_the_next_right():
    model = fgc.compile("data k: int\nconst c[2] = [1.0, 2.0]\nvar a, b: bool\nfactor: c[k] * a\nrequire: a implies b")
    for k in (0, 1, 0):
        close(model.given(k=k).log_z().value, np.log(2 + np.exp(k + 1)))
        with pytest.raises(fgc.DataError):
            model.given(k=2).log_z()
        with pytest.raises(fgc.ImpossibleError):
            model.given(k=k, a=True, b=False).marginals()


def test_threads_share_a_model(tagger):
    examples, model = sentences(200), tagger.with_weights()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda example: model.predict(example)[0].score, examples))
    close(found, [best.score for best in tagger.predict(examples)])


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(plan_cache, "_SHAPES", 3)
    model = fgc.compile(RING)
    for n in (*range(2, 9), 2**15):
        close(model.given(n=n).log_z().value, n * np.log1p(np.e) + np.log1p(np.tanh(0.5) ** n))
    gc.collect()
    held = [each.ground for each in gc.get_objects() if type(each) is plan_cache.Shape]
    assert sorted(g.graph.variables for g in held if g.compiled is model._compiled) == [7, 8]


def test_the_binder_reads_as_the_general_readers_do():
    model = fgc.compile(
        "size n\ndata w[n]: text\nvar y[n]: {a, b}\nvar flag: bool\nvar k: 1..3\nvar c: {x, z}\nfactor: 1.0 * flag"
    )
    draw, taken = random.Random(0), 0
    pools = {"flag": [True, False, 1, None, "true"], "k": [1, 3, True, 0, 2.0, "2"], "c": ["x", "z", "X", ["x"]]}
    for _ in range(600):
        n = draw.randint(0, 3)
        given = {name: draw.choice(pool) for name, pool in pools.items() if draw.random() < 0.4}
        given["w"] = draw.choices([*WORDS, 1], k=n)
        given |= {"y": draw.choices(["a", "b"] * 4 + [None, "a|b"], k=n + (draw.random() < 0.1))} if n % 2 else {}
        if (quick := model._binder._exactly(given)) is None:
            continue
        taken += 1
        with warnings.catch_warnings(action="error"):
            general = data.example(model._program.schema, [given])
        assert (quick.sizes_of(0), quick.words) == (general.sizes_of(0), general.words)
        assert quick.columns.keys() == general.columns.keys()
        for name, column in general.columns.items():
            assert repr(quick.columns[name]) == repr(column)
    assert taken > 80


def test_data_that_only_fill_tables_share_a_ground(monkeypatch):
    text = "size n\ndata arc[1..n, 0..n]: real\nvar head[1..n]: 0..n\nfactor for i: arc[i, head[i]]\n"
    text += "require: spanning_tree(head[i] for i)"
    model, arcs = fgc.compile(text), np.random.default_rng(0).normal(size=(3, 3, 4))
    posteriors = [model.given(arc=arc) for arc in arcs]
    posteriors[0].log_z()
    monkeypatch.setattr(Ground, "__init__", None)
    for posterior, arc in zip(posteriors[::-1], arcs[::-1], strict=True):
        oracle = Oracle(text, {"n": 3, "arc": arc.tolist()}, {})
        close(posterior.marginals()["head"], oracle.marginals()["head"])
        close(posterior.score({"head": [0, 1, 1]}), arc[0, 0] + arc[1, 1] + arc[2, 1])
    with pytest.raises(fgc.Error, match=r"\+inf"):
        model.given(arc=np.full((3, 4), np.inf)).log_z()
