"""A label is what was written; and lists, letters, vectors and pictures hold what their makers meant."""

import json
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image
from schemas import SKY, TAG, cells, contents, data, refusal, schema, var
from scipy import sparse

import fgc
from fgc.compiler.schema import BOOL, Axis
from fgc.runtime.data import example, read

pytestmark = pytest.mark.filterwarnings("error::fgc.ModelWarning")

KIND = schema(var("kind", [], TAG))
TOKENS = schema(data("word", "n", "text", "tokens"), var("tag", "n", TAG, "ner"))
BASES = Axis("Base", labels=tuple("ACGT"))
DNA, FAMILY = schema(var("s", "n", BASES)), schema(var("s", "n", TAG))


def doubts(*arguments, **options):
    with pytest.warns(fgc.ModelWarning) as caught:
        read(*arguments, grow=True, **options)
    [warning] = caught
    assert warning.filename == __file__
    return str(warning.message)


def test_a_bar_is_part_of_a_label_unless_sets_are_asked_for(save):
    assert read(KIND, save("a.csv", "kind\nN|SG\nN|PL\nN\n"), grow=True).domains == {"Tag": ("N", "N|PL", "N|SG")}
    assert "`a|b` may be sets" in doubts(KIND, save("a.csv", "kind\na\nb\na|b\n"))
    assert cells(KIND, read(KIND, "a.csv", grow=True, sets=True), "kind") == [["a"], ["b"], [{"a", "b"}]]
    assert read(KIND, "a.csv", grow=True, sets=False).domains == {"Tag": ("a", "a|b", "b")}
    assert read(KIND, "a.csv", domains={"Tag": ("a", "b")}).unseen == {"kind": {"a|b": 1}}
    assert "the option `sets`" in refusal(example, KIND, [save("b.csv", "kind\na|b\n")], domains={"Tag": ("a", "b")})
    feats = schema(var("feats", "n", TAG))
    save("a.conllu", "".join(f"1\tx\t_\t_\t_\t{cell}\t0\t_\t_\t_\n" for cell in ["A", "B", "A|B", "_"]))
    assert cells(feats, read(feats, "a.conllu", grow=True, sets=True), "feats") == [["A", "B", "A|B", "_"]]


@pytest.mark.parametrize(
    ("column", "named"),
    [
        ("a b NA ? nan", "`?`, `NA`, `nan` may mean that a label is missing"),
        ("0 1 -100", "`-100` may mean"),
        ("0 1 2 255", "`255` may mean"),
        ("fruit nut FRUIT", "`FRUIT`, `fruit` differ only"),
        ("fruit nut fruit.", "`fruit`, `fruit.` differ only"),
        ("1 2 1.0 01", "`01`, `1`, `1.0` differ only"),
        ("a b kind a b", "`kind` is also the header"),
        ("(class) a b", "`(class)` occurs only in the first row"),
        ("grade 1 2 3", "`grade` occurs only in the first row"),
        ("Sorte" + " a b" * 5, "`Sorte` occurs only in the first row"),
    ],
)
def test_dirty_labels_are_named_in_one_warning(save, column, named):
    assert named in doubts(KIND, save("a.csv", "\n".join(["kind", *column.split()])))


def test_clean_labels_are_not(save):
    letters = [*"abcdefghijklm", *"ABCDEFGHIJKLM"]
    for labels in [letters, ["NN", ".", "?"], ["kind", "other"] * 3, list(map(str, range(256))), ["a", "b", "b"]]:
        assert len(read(KIND, save("a.csv", "\n".join(["kind", *labels])), grow=True).domains["Tag"]) == len({*labels})
    assert read(KIND, {"kind": ["NA", "EU"]}, grow=True, missing=[]).domains == {"Tag": ("EU", "NA")}
    assert "`a`, `a ` differ only" in doubts(KIND, {"kind": ["a", "a "]})


def test_the_option_missing(save):
    model = schema(data("w", "n", "text"), var("y", "n", TAG), var("z", "n", 3))
    expected = {"w": [["NA", "b", "c"]], "y": [[None, 1, None]], "z": [[0, None, 2]]}
    save("a.csv", "w,y,z\nNA,NA,0\nb,1,255.0\nc,-100,2\n")
    record = {"w": ["NA", "b", "c"], "y": ["NA", 1, -100], "z": np.array([0, 255, 2], np.uint8)}
    for source in ["a.csv", record, pd.DataFrame(record)]:
        for missing in [["NA", -100, "255"], {"y": {"NA", -100.0}, "z": 255}]:
            assert contents(model, read(model, source, grow=True, missing=missing)) == expected
            assert contents(model, example(model, [source], domains={"Tag": (1,)}, missing=missing)) == expected
    assert "name it in the option `missing`" in refusal(read, model, record)
    assert "no such variable" in refusal(read, model, record, missing={"v": "NA"}, kind=fgc.OptionError)


def test_names_for_integer_tags(save):
    save("a.jsonl", json.dumps({"id": 0, "tokens": ["a", "b", "c"], "ner": [1, -100, {"in": [0, 1]}]}))
    for names in [["O", "B"], {0: "O", "1": "B"}, {"tag": ["O", "B"]}]:
        batch = read(TOKENS, "a.jsonl", grow=True, label_names=names, missing=-100)
        assert contents(TOKENS, batch) == {"word": [["a", "b", "c"]], "tag": [["B", None, {"O", "B"}]]}
    assert "has no name for `-100`" in refusal(read, TOKENS, "a.jsonl", label_names=["O", "B"])
    assert "the option `label_names`" in refusal(read, schema(var("sky", [], SKY)), {"sky": 1})
    assert "a list of names" in refusal(read, TOKENS, "a.jsonl", label_names="O", kind=fgc.OptionError)


def test_a_frame_and_its_csv_file_have_the_same_labels():
    for known, value in [(("1.0", "2.0"), 2), (("False", "True"), True), ((1, 2), "2.0")]:
        assert read(KIND, {"kind": value}, domains={"Tag": known}).columns["kind"].values.tolist() == [1]
    assert read(KIND, {"kind": "1.10"}, domains={"Tag": ("1.1",)}).unseen == {"kind": {"1.10": 1}}


def test_text_is_compared_in_one_form(save):
    model = schema(data("é", "n", "text"), data("b", "n", "bag"), var("y", "n", TAG), var("z", "n", Axis("Z", ("é",))))
    row = "é,é:2,é,é\n"
    batch = read(model, save("a.csv", unicodedata.normalize("NFD", "é,b,y,z\n" + row) + row), grow=True)
    assert contents(model, batch) == {"é": [["é"] * 2], "b": [[[("é", 2)]] * 2], "y": [["é"] * 2], "z": [["é"] * 2]}
    assert batch.words == ["é"]


def test_a_model_s_own_text_is_compared_in_that_form(interpreted):
    text = 'data word: text\nvar y: {"é", b}\nweight w[text]\nfactor: (word == "é") * (y == word) + w[word] * (y == b)'
    model = fgc.compile(unicodedata.normalize("NFD", text)).with_weights(w={unicodedata.normalize("NFD", "é"): 0.25})
    assert model.given(word="é").log_z().value == pytest.approx(np.logaddexp(1, 0.25))


def test_from_names_a_key_and_json_lines_may_be_named_json(save):
    records = [{"tokens": ["a"], "ner": ["X"]}, {"tokens": ["b", "c"], "ner": ["Y", "X"]}]
    for source in [save("a.json", "\n".join(map(json.dumps, records))), save("b.json", json.dumps(records)), records]:
        assert contents(TOKENS, read(TOKENS, source, grow=True)) == {
            "word": [["a"], ["b", "c"]],
            "tag": [["X"], ["Y", "X"]],
        }


@pytest.mark.parametrize("kind", [list, np.array, json.dumps, lambda items: list(np.array(items))])
def test_a_list_in_a_cell(save, kind):
    words, tags = [["it's", 'a "b"', "[", "x, y"], ["\\"], []], [[1, 2, 0, 0], [3], []]
    pd.DataFrame({"tokens": map(kind, words), "ner": map(kind, tags)}).to_csv("a.csv")
    for source in ["a.csv", pd.read_csv("a.csv")]:
        assert contents(TOKENS, read(TOKENS, source, grow=True)) == {"word": words, "tag": tags}


def test_cells_that_only_look_like_lists(save):
    assert cells(TOKENS, read(TOKENS, save("a.csv", "tokens\n[CLS]\n[SEP]\n")), "word") == [["[CLS]", "[SEP]"]]
    assert cells(TOKENS, read(TOKENS, save("a.csv", "tokens\n[1]\n[\nb\n")), "word") == [["[1]", "[", "b"]]
    pd.DataFrame({"tokens": [np.array(["a"] * 2000)]}).to_csv("a.csv")
    assert "`...` is not text" in refusal(read, TOKENS, "a.csv")
    assert "may be a sentence's tags" in doubts(TOKENS, save("a.csv", "tokens,ner\nMira sails,B-PER O\n"))


def test_vectors_and_bags_in_cells(save):
    model = schema(data("x", "nd", "real"), data("f", "n", "bag"))
    pd.DataFrame({"x": [np.array([1e-9, 2]), np.array([3.0, 4])], "f": [{"w": "a:b", "k": 2}, {"u": True}]}).to_csv(
        "a.csv"
    )
    assert contents(model, read(model, "a.csv")) == {
        "x": [[1e-9, 2, 3, 4]],
        "f": [[[("w=a:b", 1), ("k", 2)], [("u", 1)]]],
    }


def test_a_column_vector_is_in_doubt():
    assert "read as that many examples of length 1" in doubts(schema(var("x", "n", 3)), [{"x": np.zeros((6, 1))}])
    assert read(schema(data("x", "d", "real"), var("y", [], 2)), {"x": np.zeros((6, 1))}).count == 6


def test_polars_arrays():
    model = schema(data("x", ["n", 2, 1], "real"), data("w", ["n", 2], "text"), var("y", ["n", 2], BOOL))
    frame = pl.DataFrame(
        {
            "x": np.arange(4.0).reshape(2, 2, 1),
            "w": pl.Series([["a", "b"]] * 2, dtype=pl.Array(pl.String, 2)),
            "y": pl.Series([[True, None], None], dtype=pl.Array(pl.Boolean, 2)),
        }
    )
    assert contents(model, read(model, frame)) == {
        "x": [[0, 1, 2, 3]],
        "w": [[*"abab"]],
        "y": [[True, None, None, None]],
    }


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array, sparse.lil_matrix, sparse.dok_array])
def test_sparse_matrices(kind):
    matrix, rows = kind(np.array([[0, 2.5], [0, 0], [1, 3]])), [[("1", 2.5)], [], [("0", 1), ("1", 3)]]
    bags, bag, dense = (schema(data("x", *rest)) for rest in [("n", "bag"), ([], "bag"), ("nd", "real")])
    for source in [{"x": [matrix] * 2}, [{"x": matrix}] * 2]:
        assert cells(bags, read(bags, source), "x") == [rows] * 2
        assert cells(dense, read(dense, source), "x") == [[0, 2.5, 0, 0, 1, 3]] * 2
    assert cells(bags, example(bags, [{"x": matrix}]), "x") == [rows]
    assert cells(bag, read(bag, {"x": matrix}), "x") == [[row] for row in rows]


def test_a_vector_in_a_feature_dict():
    model = schema(data("x", "n", "bag"))
    assert cells(model, read(model, {"x": [{"v": np.array([0.5, -1])}, {"v": [1, 0, 1], "s": {7}}]}), "x") == [
        [[("v[0]", 0.5), ("v[1]", -1)], [("v[0]", 1), ("v[2]", 1), ("s=7", 1)]]
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.fa", "; remark\n>one\n;another\nac-\nD\n>two\nACED\n"),
        ("a.a3m", "#A3M#\n>one\nAC-D\n>two\nACkkED\n"),
        ("a.a2m", ">one\nAC..-D\n>two\nACkkED\n"),
        ("a.fasta", ">one\nAC-D\n>two\nACkkED\n"),
        ("a.aln", "AC-D\nACED\n"),
        ("a.txt", "AC-D \nACED\n"),
    ],
)
def test_alignments(save, name, text):
    assert cells(FAMILY, read(FAMILY, save(name, text), grow=True), "s") == [[*"AC-D"], [*"ACED"]]


def test_soft_masked_dna_keeps_its_length(save):
    assert cells(DNA, read(DNA, save("a.fa", ">a\nACgtn\n>b\nTT\n"), missing="N"), "s") == [[*"ACGT", None], [*"TT"]]
    lower = schema(var("s", "n", Axis("Base", labels=tuple("acgt"))))
    assert cells(lower, read(lower, save("a.fa", ">a\nAc\n")), "s") == [["a", "c"]]
    assert "save a Clustal alignment as FASTA" in refusal(read, DNA, save("a.aln", "CLUSTAL W\n\none  ACGT\n"))


def test_a_string_of_letters_is_a_sequence(save):
    records, expected = [{"s": "ACg?"}, {"s": "TT"}], [[*"ACG", None], [*"TT"]]
    for source in [records, {"s": ["ACg?", "TT"]}, save("a.json", json.dumps(records)), pd.DataFrame(records)]:
        assert cells(DNA, read(DNA, source), "s") == expected
    assert cells(DNA, read(DNA, save("a.csv", "s\nACg?\nTT\n")), "s") == expected
    assert cells(DNA, read(DNA, None, {"s": save("a.txt", "ACg?\nTT\n")}), "s") == expected
    assert cells(DNA, example(DNA, [{"s": "GATT"}]), "s") == [[*"GATT"]]
    assert cells(FAMILY, read(FAMILY, [{"s": "MKV"}], grow=True), "s") == [[*"MKV"]]
    bits = schema(var("s", "n", BOOL))
    assert cells(bits, example(bits, [{"s": "010"}]), "s") == [[False, True, False]]
    assert "cannot be read" in refusal(example, DNA, [{"s": "ACGT.fa"}])
    assert "`X` is not a label of `Base`, as given for `s`, at index [1]" in refusal(example, DNA, [{"s": "AX"}])
    assert "`AC` is not a label" in refusal(example, DNA, [{"s": ["A", "AC", "T"]}])


def pixels(kind, file, role=var, **options):
    model = schema(role("y", "hw", kind))
    return cells(model, read(model, file, grow=True, **options), "y")[0]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
def test_a_palette_gives_its_indices_to_labels_and_its_shades_to_reals(save, name):
    image = Image.fromarray(np.array([[0, 1], [2, 255]], np.uint8))
    image.putpalette([shade for index in range(256) for shade in [(100 * index) % 256] * 3])
    image.save(name)
    assert pixels(3, name, missing=255) == pixels(TAG, name, missing=255) == [0, 1, 2, None]
    assert pixels("int", name, data) == [0, 1, 2, 255] and pixels("real", name, data) == [0, 100, 200, 156]
    assert pixels(BOOL, name, missing=255) == [False, True, True, None]


@pytest.mark.parametrize("name", ["a.jpg", "a.webp"])
def test_a_mask_that_was_compressed_with_loss(save, name):
    mask = np.zeros((16, 16), bool)
    mask[3:11, 5:12] = True
    Image.fromarray(mask).convert("L").save(name)
    assert pixels(BOOL, name) == mask.ravel().tolist()
    model = schema(var("y", ["h", "w", 3], 256))
    assert "is compressed with loss" in doubts(model, name)


def test_netpbm_holds_its_own_numbers(save):
    for content in [b"P2\n# 7 7\n3 1\n3\n0 1 3\n", b"P5 3 1 3\n\0\1\3", b"P2 3 1 1000\n0 1 3\n"]:
        assert pixels(4, save("a.pgm", content)) == [0, 1, 3]
    assert pixels("real", save("a.pgm", b"P2 3 1 3\n0 1 3\n"), data) == [0, 85, 255]
    assert pixels(2, save("a.pbm", b"P1\n3 1\n1 0 0\n")) == [1, 0, 0]
    with pytest.warns(fgc.ModelWarning, match="in which 1 is black"):
        assert pixels(BOOL, "a.pbm") == [True, False, False]


@pytest.mark.parametrize("name", ["a.tif", "a.gif"])
def test_several_pages_are_refused(save, name):
    first, second = (Image.new("L", (2, 2), shade) for shade in (0, 9))
    first.save(name, save_all=True, append_images=[second])
    assert "has several pages" in refusal(pixels, 256, name)
