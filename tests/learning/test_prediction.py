"""Answers for many examples against those for one, and scores against counts made by hand."""

import json
import math

import numpy as np
import pytest
from agreement import close
from taggers import TAGGER, sentences, write_conll

import fgc
from fgc.cli import main
from fgc.runtime.learning import chunks, prediction

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.fixture(scope="module")
def tagger(interpreted):
    return fgc.compile(TAGGER).fit(sentences(30))


@pytest.mark.parametrize("keep", [False, True])
def test_a_corpus_gets_each_examples_own_answers(tagger, monkeypatch, keep):
    monkeypatch.setattr(prediction, "_CHUNK_STATES", 40)
    rows = sentences(7, seed=2)
    rows[0]["word"][0] = "unheard"
    for row in rows:
        row["tag"][1:] = [{"O", "I-NP"}, *[None] * 9][: len(row["tag"]) - 1]
    answers = tagger.predict(rows, keep=keep), tagger.predict_marginals(rows, keep=keep)
    for row, best, marginals, top in zip(rows, *answers, tagger.predict_top(rows, 5, keep=keep), strict=True):
        alone = tagger.given(row if keep else {"word": row["word"]})
        close([best.score, alone.score(best)], alone.map().score)
        close(marginals["tag"], alone.marginals()["tag"])
        close([[each.score, alone.score(each)] for each in top], [[each.score] * 2 for each in alone.top(5)])


def test_other_variables_and_entries_stay_as_evidence():
    model = fgc.compile("domain D = {2, 1}\nvar a: D\nvar y[2]: D\nfactor: 2 * (a == y[0]) + (y[0] == y[1])")
    rows = [{"a": 1, "y": [2, 2]}, {"a": 2, "y": [1, 1]}]
    assert [p["y"].tolist() for p in model.predict(rows, "y")] == [[1, 1], [2, 2]]
    assert [p["y"].tolist() for p in model.predict(rows, "y[0]")] == [[1, 2], [2, 1]]
    scored = model.evaluate(rows, "a")
    assert (scored.accuracy, scored.entries) == (0, 2)
    close([scored.nll, model.nll(rows, "a")], math.log(1 + math.e**2))
    with pytest.raises(fgc.DataError, match="did you mean `y`"):
        model.predict(rows, "Y")


def test_labels_that_depend_on_a_size():
    text = "size n{}\ndata x[n]: int\nvar y[n]: {}\nfactor for i: -abs(y[i] - x[i])"
    rows = [{"x": [5, 0]}, {"x": [9, 2, 0]}]
    model = fgc.compile(text.format("", "1..n"))
    assert [p["y"].tolist() for p in model.predict(rows)] == [[2, 1], [3, 2, 1]]
    assert [p["y"].shape for p in model.predict_marginals(rows)] == [(2, 2), (3, 3)]
    named = fgc.compile(text.format(' from "id"', "n")).predict(
        [rows[0] | {"id": ["p", "q"]}, rows[1] | {"id": list("rst")}]
    )
    assert [p["y"].tolist() for p in named] == [["q", "p"], ["t", "t", "r"]]


@pytest.mark.parametrize("options", [{}, {"method": "exact"}])
@pytest.mark.parametrize("gap", ["factor: x[0] ~ categorical(p[c])", "factor: log(p[c, x[0]])"])
def test_a_target_is_the_likeliest_with_the_gaps_summed_out(gap, options):
    """Class 0 has 0.6 spread over three labels, and class 1 has 0.4 on one, which is the best joint state."""
    model = fgc.compile(f"var c: 2\nvar x[1]: 3\nsimplex weight w[2], p[2, 3]\nfactor: c ~ categorical(w)\n{gap}")
    model = model.with_weights({"w": [0.6, 0.4], "p": [[1 / 3] * 3, [0.98, 0.01, 0.01]]})
    rows = [{"x": [None]}, {"x": [0]}, {"x": [2]}]
    assert [each["c"] for each in model.predict(rows, "c", **options)] == [0, 1, 0]
    assert [model.given(row).map("c")["c"] for row in rows] == [0, 1, 0]
    assert model.given(rows[0]).map()["c"] == 1


def test_an_impossible_example_is_named_and_the_others_are_answered(tmp_path):
    model, rows = fgc.compile(text := "data x: 3\nvar y: 2\nrequire: y == x"), [{"x": 0}, {"x": 2}, {"x": 1}]
    with pytest.warns(fgc.ModelWarning, match="1 of the examples.*example 2"):
        assert [each["y"] for each in model.predict(rows)] == [0, None, 1]
    with pytest.warns(fgc.ModelWarning, match="example 2"):
        np.testing.assert_equal([each["y"] for each in model.predict_marginals(rows)], [[1, 0], [np.nan] * 2, [0, 1]])
    with pytest.warns(fgc.ModelWarning, match="example 2"):
        assert list(map(len, model.predict_top(rows, 2))) == [1, 0, 1]
    with pytest.raises(fgc.ImpossibleError, match="no state"):
        model.predict(rows[1:2])
    assert model.nll([{"x": 0, "y": 1}]) == math.inf
    (tmp_path / "m.fg").write_text(text)
    (tmp_path / "in.csv").write_text("x\n0\n2\n1\n")
    assert not main(["predict", *(str(tmp_path / name) for name in ("m.fg", "in.csv")), "-o", str(tmp_path / "o.csv")])
    assert (tmp_path / "o.csv").read_text().split() == ["x,y_predicted", "0,0", "2,", "1,1"]


def test_a_zero_count_is_named_as_the_cause():
    model = fgc.compile("var c: 2\nvar x: 3\nsimplex weight p[2, 3]\nfactor: x ~ categorical(p[c])")
    fitted = model.fit([{"c": 0, "x": 0}, {"c": 1, "x": 1}])
    with pytest.warns(fgc.ModelWarning, match="`p` holds a 0.*dirichlet"):
        assert [each["c"] for each in fitted.predict([{"x": 1}, {"x": 2}], "c")] == [1, None]


COPY = "size n\ndomain Tag\ndata word[n]: text\nvar tag[n]: Tag\nweight E[text, Tag]\nfactor for i: E[word[i], tag[i]]"


def test_scores_with_unseen_missing_and_uncertain_labels():
    tags = ["B-X", "I-X", "O"]
    copier = fgc.compile(COPY).fit({"word": tags, "tag": tags})
    rows = [
        {"word": ["B-X", "I-X", "O", "B-X"], "tag": ["B-X", "I-X", "O", "B-A"]},
        {"word": ["I-X", "O", "O"], "tag": ["I-X", {"O", "B-X"}, None]},
    ]
    scored = copier.evaluate(rows)
    assert (scored.correct, scored.entries, scored.exact_match, scored.left_out) == (5, 6, 0.5, 1)
    assert scored.unseen == {"tag": {"B-A": 1}} and "B-A (1)" in str(scored)
    assert (scored.by_label["tag"]["B-X"].precision, scored.by_label["tag"]["B-X"].recall) == (0.5, 1)
    assert scored.chunk_f1 == pytest.approx(2 / 3) and scored.by_chunk_type["tag"]["A"].true == 1
    assert json.loads(json.dumps(scored.as_dict()))["accuracy"] == 5 / 6
    with pytest.warns(fgc.ModelWarning, match="left out"):
        close([copier.nll(rows), scored.nll], copier.nll(rows[1:]))
    with pytest.raises(fgc.DataError, match="no label"):
        copier.evaluate({"word": ["O"]})


def test_an_nll_is_exact_or_says_that_it_is_not():
    model = fgc.compile("var y[60]: bool\nfactor for i, j if i < j: 0.01 * (y[i] == y[j])")
    row = {"y": [True] * 60}
    with pytest.raises(fgc.LimitError):
        model.nll(row)
    with pytest.warns(fgc.ConvergenceWarning, match="estimate by meanfield"):
        model.nll(row, method="meanfield")
    assert model.evaluate(row).nll is None


def conlleval_chunks(tags):
    """By the script's own rules for where a chunk ends and starts."""
    found, before, first = set(), ("O", ""), None
    for at, (prefix, _, kind) in enumerate(tag.partition("-") for tag in [*tags, "O"]):
        starts = prefix != "O" and (prefix in "BS" or before[0] in "OES" or kind != before[1])
        if before[0] != "O" and (starts or prefix == "O"):
            found.add((before[1], first, at))
        first, before = at if starts else first, (prefix, kind)
    return found


def test_chunks_are_counted_as_conlleval_counts_them():
    tags, random = ["B-A", "I-A", "E-A", "S-A", "B-C", "I-C", "O"], np.random.default_rng(0)
    truth = random.integers(len(tags), size=400)
    guess, start = np.where(random.random(400) < 0.8, truth, truth[::-1]), np.r_[0, 0:400:8, 400]
    true, predicted = (
        {(a, *chunk) for a in range(0, 400, 8) for chunk in conlleval_chunks([tags[k] for k in column[a : a + 8]])}
        for column in (truth, guess)
    )
    for kind, counts in chunks.counts(tags, truth, guess, start, np.ones(len(start) - 1)).items():
        assert counts == tuple(sum(c[1] == kind for c in chunks) for chunks in (true & predicted, predicted, true))


def test_the_predict_command_keeps_the_columns(tagger, tmp_path, capsys):
    rows, saved = sentences(4, seed=3), str(tmp_path / "tagger.fgm")
    test = str(write_conll(tmp_path / "test.txt", rows))
    tagger.save(saved)
    expected = [
        [*cells]
        for row, p in zip(rows, tagger.predict(rows), strict=True)
        for cells in zip(*row.values(), p["tag"], strict=True)
    ]
    assert main(["predict", saved, test]) == 0
    printed = capsys.readouterr()
    assert [line.split() for line in printed.out.splitlines() if line] == expected and "accuracy" in printed.err
    assert main(["predict", saved, test, "--json", "-o", str(tmp_path / "out.txt")]) == 0
    assert [record["command"] for record in json.loads(capsys.readouterr().out)] == ["predict", "evaluate"]
    assert (tmp_path / "out.txt").read_text() == printed.out
