"""Mappings, JSON, arrays, images and frames, and how several sources combine."""

import gzip
import io
import json
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from places import SHARED, needs_shared
from schemas import CHUNKING, CORA, OCR, RAIN, SKY, TAG, TAGGER, cells, contents, data, refusal, schema, var

import fgc
from fgc.compiler.schema import BOOL, Arithmetic, Axis
from fgc.runtime.data import read

CHAIN = schema(data("U", "nK", "real"), var("y", "n", "K"))
BAGS = schema(data("x", "n", "bag"), var("y", "n", TAG))
IMAGE = schema(data("img", "hw", "real"), var("y", "hw", BOOL))


def saved(save_to, *arguments, **keywords):
    stream = io.BytesIO()
    save_to(stream, *arguments, **keywords)
    return stream.getvalue()


def png(pixels, mode=None):
    image = Image.fromarray(np.array(pixels, np.uint8))
    return saved(image.convert(mode).save, "PNG")


def test_examples_of_different_sizes_in_every_nested_form(save):
    records = [
        {"U": [[1, 2], [3, 4.5]], "y": [1, None]},
        {"U": [], "y": []},
        {"U": [[5, 6]]},
        {"U": [[7, 8]], "y": [{"in": [0, 1]}]},
    ]
    expected = {"U": [[1, 2, 3, 4.5], [], [5, 6], [7, 8]], "y": [[1, None], [], [None], [{0, 1}]]}
    arrays = [{**record, "U": np.array(record["U"], np.float32).reshape(-1, 2)} for record in records]
    sources = [
        records,
        iter(arrays),
        {"U": [record["U"] for record in arrays], "y": [record.get("y") for record in records]},
        save("a.json", json.dumps(records, indent=1)),
        save("a.jsonl.gz", "\n\n".join(json.dumps({**record, "id": 1}) for record in records)),
        [save("0.json", json.dumps(records[0])), *records[1:3], save("3.json", json.dumps(records[3]))],
    ]
    for source in sources:
        batch = read(CHAIN, source)
        assert contents(CHAIN, batch) == expected and batch.sizes["K"].tolist() == [2] * 4


@pytest.mark.parametrize("repeats", [1, 50])
def test_missing_entries_and_sets_in_python(repeats):
    model = schema(var("y", "n", Axis("D", low=1, count=3)))
    forms = [
        [1, None, 3],
        ("1", float("nan"), {3}),
        [np.int8(1), np.ma.masked, np.array(3.0)],
        np.array([1, np.nan, 3]),
        np.array([1, None, 3]),
        np.ma.array([1, 99, 3], mask=[0, 1, 0]),
        np.ma.array(["1", "x", "3"], mask=[0, 1, 0]),
        pd.Series([1, pd.NA, 3], dtype="Int64"),
        pd.Series(["1", None, "3"]),
        pl.Series([1, None, 3]),
    ]
    for form in forms:
        assert cells(model, read(model, [{"y": form}] * repeats), "y") == [[1, None, 3]] * repeats
    assert "`true` is outside `D`" in refusal(read, model, {"y": [1] * repeats + [True]})
    assert "`1.5` is outside `D`" in refusal(read, model, {"y": np.array([1] * repeats + [1.5])})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"U": [[1, 2], [3]]}, "`U` has rows of different lengths"),
        ({"U": [1, 2]}, "`U` has too few axes: `1` stands where a list is expected"),
        ({"U": np.zeros(3)}, "`U` is given an array of shape (3,)\n   = it is declared as `U[n, K]`"),
        ({"U": [[1, [2]]]}, "`U` has too many axes: a list stands where a number is expected, at index [0, 1]"),
        (
            {"U": [[1, 2]], "y": [0, 1]},
            "`y` has length 2, where 1 is expected\n   = it is declared as `y[n]`, and `n` is 1",
        ),
        ({"U": [[1, 2]], "K": 3}, "`U` has length 2 along axis 2, where 3 is expected"),
        ({"U": [[1, 2]], "n": -1}, "the size `n` must be a whole number, 0 or more, not `-1`"),
        ({"U": np.array([[1, np.nan]])}, "the data `U` is NaN, at index [0, 1]"),
        ({"U": [[None, 1]]}, "the data `U` is missing, at index [0, 0]"),
        ({"U": [[1, 1j]]}, "`1j` is not a number"),
        ({"U": [[1, 10**5000]]}, "`<a huge value>` is not a number"),
        ([{"U": [[1]]}, {"U": [[1, 2]], "y": [2]}], "example 2: `2` is outside `K`, as given for `y`, at index [0]"),
        ({"U": np.ones((40, 2)), "y": np.full(40, 2**63, np.uint64)}, "`9223372036854775808` is outside `K`"),
        ({"U": [[1, 2]], "y": [-1]}, "`-1` is outside `K`"),
        ({"U": [[1, 2]], "y": [set()]}, "the set of labels for `y` is empty"),
        ({"U": []}, "the size `K` cannot be read off the data"),
        ({"y": [0]}, "the data `U` is not given"),
        ({"u": [[1]]}, "the model has no data, variable or size named `u`\n   = did you mean `U`?"),
        ({"U": np.zeros((2, 1, 1)), "y": np.zeros((3, 1))}, "the sources hold different numbers of examples: 3 of `y`"),
        ([], "no examples are given"),
        ({"U": np.zeros((0, 2, 2))}, "holds no examples"),
        (np.zeros((2, 2)), "a source of examples cannot be of type `ndarray`"),
    ],
)
def test_faults_in_mappings(source, message):
    assert refusal(read, CHAIN, source).startswith(message)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"U":\n [[1,]]}', "a.json, row 2, column 6: is not JSON"),
        ("a.json", '{"U": [[1]]} {"U": [[1]]}', "one JSON value, or one on each line"),
        ("a.json", '{"U": [[1]], "U": [[2]]}', "has the key `U` twice"),
        ("a.json", "[[1]]", "an example must be a JSON object"),
        ("a.json", "[" * 100_000, "is nested too deeply"),
        ("a.json", '{"U": [[1]], "y[0]": 0}', "names an entry"),
        ("a.json", "[]", "a.json: holds no examples"),
        ("a.jsonl", '{"U": [[1]]}\n\n{"U": [[NaN]]}', "a.jsonl, row 3: the data `U` is NaN"),
        ("a.jsonl", '{"U": [[1]], "y": [0]}\n{"U": [[1]], "Y": [0]}', "a.jsonl, row 2: has the key `Y`, where other"),
    ],
)
def test_faults_in_json(save, name, text, message):
    assert message in refusal(read, CHAIN, save(name, text))


def test_sizes_are_solved_through_arithmetic():
    pairs = Axis("2 * n - 2", count=Arithmetic("-", Arithmetic("*", 2, "n"), 2))
    model = schema(data("x", [pairs], "int"), var("y", "n", Axis("n..", low="n", count=2)))
    assert read(model, [{"x": [1, 2]}, {"x": [1, 2, 3, 4], "y": [3, 4, 3]}]).sizes["n"].tolist() == [2, 3]
    assert "has length 3, where 2 is expected" in refusal(read, model, {"x": [1, 2, 3]})
    assert "fixed at 3" in refusal(read, model, {"x": [1, 2], "n": 2}, sizes={"n": 3})
    square = schema(data("x", [Axis("n * n", count=Arithmetic("*", "n", "n"))], "int"))
    assert "`n` cannot be read off" in refusal(read, square, {"x": [0] * 4})
    assert read(square, {"x": [0] * 4}, sizes={"n": 2}).count == 1


def test_open_domains_grow_sorted_or_count_what_they_lack():
    model = schema(var("y", "n", TAG))
    assert read(model, {"y": ["10", 9, 9.0]}, grow=True).domains == {"Tag": (9, 10)}
    assert read(model, {"y": [True, False]}, grow=True).domains["Tag"][0] is False
    batch = read(model, {"y": ["b", {"a", 9}]}, domains={"Tag": (9, 10)}, grow=True)
    assert batch.domains == {"Tag": ("10", "9", "a", "b")} and cells(model, batch, "y") == [["b", {"a", "9"}]]
    batch = read(model, {"y": ["x", "a", None, "x", {"b", "z"}, {"a", "b", "z"}]}, domains={"Tag": ("a", "b")})
    assert cells(model, batch, "y") == [["unseen", "a", None, "unseen", "b", {"a", "b"}]]
    assert batch.unseen == {"y": {"x": 2}}
    assert "training saw" in refusal(read, schema(data("x", [], TAG)), {"x": "c"}, domains={"Tag": ("a",)})


def test_bags_as_crfsuite_users_write_them():
    first = [{"w": "a:1", "upper": False, "bias": 1.0, "len": 3}, {}]
    expected = [[("w=a:1", 1), ("upper", 0), ("bias", 1), ("len", 3)], []]
    assert cells(BAGS, read(BAGS, {"x": [first, first], "y": [["A", "B"]] * 2}), "x") == [expected] * 2
    assert cells(BAGS, read(BAGS, {"x": [["a:2", "b"], []]}), "x") == [[[("a:2", 1), ("b", 1)], []]]
    assert read(BAGS, {"x": [[], [["a"], ["b"]]]}).sizes["n"].tolist() == [0, 2]
    mixed = [{"k": {"a": np.float32(2), "b": ["c"]}}, "a:2", {"z", "y"}, np.array([7, 8])]
    assert cells(BAGS, read(BAGS, {"x": mixed}), "x") == [
        [[("k=a", 2), ("k=b=c", 1)], [("a", 2)], [("y", 1), ("z", 1)], [("7", 1), ("8", 1)]]
    ]
    for value in [float("nan"), float("inf"), None]:
        assert "`k` in the bag `x` is not a finite number, at index [1]" in refusal(
            read, BAGS, {"x": [{}, {"k": value}]}
        )
    assert "holds `0.5`, which is not a name" in refusal(read, BAGS, {"x": np.full((2, 2), 0.5)})


def test_every_frame_and_parquet(save):
    model = schema(
        data("x", "nd", "real"),
        data("z", "nk", "int", "z*"),
        data("w", "n", "text"),
        var("y", "n", 3),
        var("sky", "n", SKY),
        group_by="g",
    )
    columns = {
        "g": ["a", "a", "b"],
        "x": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]],
        "z2": [2, 4, 6],
        "z1": [1, 3, 5],
        "W": ["NA", "1.80", "c"],
        "y": [2, None, 0],
        "sky": ["sun|fog", "NA", None],
    }
    pq.write_table(pa.table(columns), "a.parquet")
    typed = pd.DataFrame(columns).astype({"y": "Int8", "sky": "category"})
    for source in [
        pd.DataFrame(columns, index=[9, 3, 3]),
        typed,
        pl.DataFrame(columns),
        pa.table(columns),
        "a.parquet",
    ]:
        assert contents(model, read(model, source)) == {
            "x": [[1, 2, 3, 4], [5, 6]],
            "z": [[1, 2, 3, 4], [5, 6]],
            "w": [["NA", "1.80"], ["c"]],
            "y": [[2, None], [0]],
            "sky": [[{"sun", "fog"}, None], [None]],
        }
    faulty = pd.DataFrame({**columns, "y": [0, 0, 3]})
    assert refusal(read, model, faulty).startswith("the data frame, row 3, column y: `3` is outside")


def test_a_huge_integer_to_group_by():
    assert read(TAGGER, {"sentence": [1, 10**5000], "word": ["a", "b"]}).count == 2


def test_npz_is_one_example_or_a_table(save):
    pixels, letter = np.arange(3 * 128).reshape(3, 128), np.array([4, 5, 6], ">u2")
    rows = {"pixels": pixels, "letter": letter, "word": np.array([7, 7, 2]), "fold": np.array([None] * 3)}
    for source in [save("a.npz", saved(np.savez_compressed, **rows)), rows]:
        assert contents(OCR, read(OCR, source)) == {
            "pixels": [[*range(256)], [*range(256, 384)]],
            "letter": [[4, 5], [6]],
        }
    batch = read(OCR, save("b.npz", saved(np.savez, pixels=np.asfortranarray(pixels), letter=letter)))
    assert contents(OCR, batch) == {"pixels": [[*range(384)]], "letter": [[4, 5, 6]]}
    assert "`letter` has 2 rows, but `word` has 3" in refusal(read, OCR, {**rows, "letter": letter[:2]})


def test_named_arrays_with_an_extra_axis_are_many_examples(save):
    save("y.npy.gz", saved(np.save, np.arange(8).reshape(2, 2, 2) % 3 == 0))
    for img in [
        save("x.npy", saved(np.save, np.eye(2))),
        np.eye(2),
        save("x.csv", "1,0\n0,1\n"),
        save("x.json", "[[1, 0], [0, 1]]"),
    ]:
        assert contents(IMAGE, read(IMAGE, None, {"img": img, "y": "y.npy.gz"})) == {
            "img": [[1, 0, 0, 1]] * 2,
            "y": [[True, False, False, True], [False, False, True, False]],
        }
    assert "give it as img=x.npy" in refusal(read, IMAGE, "x.npy")


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "LA", "P", "1"])
def test_images_in_any_mode(save, mode):
    save("a.png", png([[0, 255, 0], [255, 255, 0]], mode))
    assert contents(IMAGE, read(IMAGE, {"img": "a.png", "y": "a.png"})) == {
        "img": [[0, 255, 0, 255, 255, 0]],
        "y": [[False, True, False, True, True, False]],
    }
    colour = schema(data("img", ["h", "w", 3], "real"))
    assert cells(colour, read(colour, "a.png"), "img")[0][:6] == [0, 0, 0, 255, 255, 255]


def test_a_colour_image_is_not_made_grey(save):
    assert "is in colour" in refusal(read, IMAGE, {"img": save("a.png", png([[[1, 2, 3]]]))})


def test_globs_pair_by_stem(save):
    for stem, value in [("a", 1), ("a-1", 2), ("a.m", 3)]:
        save(f"x/{stem}.npy", saved(np.save, np.full((1, value), value)))
        save(f"y/{stem}.bmp", saved(Image.fromarray(np.full((1, value), value == 3)).save, "BMP"))
    named = {"img": "x/*.npy", "y": "y/*"}
    assert contents(IMAGE, read(IMAGE, [], named)) == {
        "img": [[2, 2], [3, 3, 3], [1]],
        "y": [[False] * 2, [True] * 3, [False]],
    }
    save("y/b.png", png([[0]]))
    assert refusal(read, IMAGE, [], named).startswith("y/b.png: has no partner with the stem `b`")


def test_the_same_names_add_examples_and_different_ones_merge(save):
    model = schema(data("x", [], "int"), var("y", [], 9), var("z", [], 9))
    sources = [save("a.csv", "x,y\n1,2\n"), save("z.csv", "z\n7\n8\n"), save("b.csv", "x\n3\n")]
    batch = read(model, sources)
    assert contents(model, batch) == {"x": [[1], [3]], "y": [[2], [None]], "z": [[7], [8]]}
    assert pickle.loads(pickle.dumps(batch.take(np.array([1])))).place(0) == "b.csv, row 2"
    assert read(model, batch) is batch
    assert contents(model, read(model, [{"x": 1}, {"y": 2}])) == {"x": [[1]], "y": [[2]]}
    hidden = schema(var("y", [], 9), var("z", [], 9))
    assert contents(hidden, read(hidden, [{"y": 1}, {"z": 2}, {}])) == {
        "y": [[1], [None], [None]],
        "z": [[None], [2], [None]],
    }


def test_fasta(save):
    model = schema(var("x", "L", Axis("Base", labels=tuple("ACGT-"))))
    save("a.fasta", ">one two\nAC\r\nG-\n\n>empty\n>three\nT? T")
    assert cells(model, read(model, None, {"x": "a.fasta"}), "x") == [[*"ACG-"], [], ["T", None, "T"]]
    assert refusal(read, model, save("b.fa", ">a\nA\nA\n>b\nAN\n")).startswith(
        "b.fa, row 4: `N` is not a label of `Base`"
    )
    assert "is not FASTA" in refusal(read, model, save("b.fa", "ACGT\n"))


def test_a_csv_file_imports_nothing_heavy(save):
    code = (
        "import sys; from fgc.runtime.data import read; from fgc.compiler.schema import *\n"
        "read(Schema({'y': Field('y', 'var', (), BOOL)}), 'a.csv')\n"
        "print({'pandas', 'polars', 'numba', 'pyarrow.compute', 'PIL', 'scipy'} & set(sys.modules))"
    )
    save("a.csv", "y\n1\n0\n1\n")
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@needs_shared
def test_the_reference_data():
    folder = SHARED / "data"
    rain = read(RAIN, folder / "rain/rain.csv")
    assert (rain.count, rain.columns["rain"].values.sum()) == (1059, 12202)
    train = read(CHUNKING, folder / "conll2000/train.txt.gz", grow=True)
    assert (train.count, train.sizes["n"].sum(), len(train.domains["Tag"])) == (8936, 211727, 22)
    tokens = gzip.decompress((folder / "conll2000/train.txt.gz").read_bytes()).decode().split()
    assert [train.words[code] for code in train.columns["word"].values] == tokens[::3]
    assert read(CHUNKING, folder / "conll2000/test.txt.gz", domains=train.domains).unseen == {"chunk": {"I-LST": 2}}
    assert read(OCR, folder / "ocr/letters.npz").count == 6877
    cora = read(CORA, [folder / "cora/nodes.csv", folder / "cora/edges.csv"])
    u, v, label = (cora.columns[name].values for name in ("u", "v", "label"))
    assert cora.sizes_of(0) == {"n": 2708, "m": 5278} and round(np.mean(label[u] == label[v]), 3) == 0.81
    family = read(schema(var("x", "L", TAG)), folder / "protein/1atzA.fasta", grow=True)
    assert (family.count, set(family.sizes["L"]), len(family.domains["Tag"])) == (3068, {75}, 21)


def test_a_misspelt_column_of_a_variable_warns(save):
    wanted = schema(var("rain", [], BOOL), var("wet", [], BOOL))
    with pytest.warns(fgc.ModelWarning, match=r"`wett` of .*d\.csv is ignored; did you mean `wet`"):
        read(wanted, save("d.csv", "rain,wett\n1,0\n"))
    with warnings.catch_warnings(action="error"):
        read(wanted, save("d.csv", "rain,station\n1,0\n"))
        read(wanted, save("d.csv", "rain,wet,wett\n1,0,0\n"))


def test_a_header_that_has_the_names_elsewhere_outranks_column_numbers(save):
    wanted = schema(data("word", ["n"], "text", 1), var("wet", ["n"], BOOL, 2))
    for text in ("token,rain\nBob,1\n", "id,word,wet\n0,Bob,1\n", "Wet,Word\n1,Bob\n"):
        assert contents(wanted, read(wanted, save("d.csv", text))) == {"word": [["Bob"]], "wet": [[True]]}
    assert contents(wanted, read(wanted, pd.DataFrame({"id": [7], "word": ["Bob"]}))) == {"word": [["Bob"]]}
