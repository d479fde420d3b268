"""No row vanishes, sentences stay sentences, and tables with ids are joined by them."""

import itertools
import json
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from schemas import CHUNKING, SKY, TAG, cells, contents, data, refusal, schema, var, write_predictions

import fgc
from fgc.compiler.schema import BOOL
from fgc.runtime.data import example, join, read, stream, streaming

pytestmark = pytest.mark.filterwarnings("error::fgc.ModelWarning")

SERIES = schema(var("y", "n", BOOL), var("z", "n", BOOL))
PATIENT = schema(var("y", [], BOOL), var("z", [], BOOL))
TOKENS = schema(data("word", "n", "text", 1), var("tag", "n", TAG, 2))
SENTENCES = {"word": [["Mira", "#"], ["Oslo"], ["It", "rains"]], "tag": [["B-PER", "O"], ["B-LOC"], ["O", "O"]]}
BODY = "Mira\tB-PER\n#\tO\n\nOslo\tB-LOC\n\n\nIt\tO\nrains\tO\n\n"


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frame_keeps_all_its_rows(frame):
    rows = frame({"y": [None, True, None, False, None]})
    assert cells(SERIES, read(SERIES, rows), "y") == [[None, True, None, False, None]]
    assert read(PATIENT, rows).count == 5


@pytest.mark.parametrize(
    "text",
    ['y\n""\n1\n""\n""\n0\n', "y\n\n1\n\n\n0\n\n", "y,z\n,\n1,\n,\n,\n0,\n,\n\n", "y;z\n;\n1;\n;\n ; \n0;\n"],
)
def test_an_inner_row_of_empty_cells_is_missing(save, text):
    expected = [None, True, None, None, False]
    assert cells(SERIES, read(SERIES, save("a.csv", text)), "y") == [expected]
    batch = read(PATIENT, "a.csv")
    assert cells(PATIENT, batch, "y") == [[y] for y in expected] and batch.place(3) == "a.csv, row 5"


def test_a_grid_keeps_its_empty_rows(save):
    grid = schema(var("y", "hw", 2))
    assert cells(grid, read(grid, None, {"y": save("a.csv", ",\n1,0\n,\n0,1\n,\n")}), "y") == [
        [None, None, 1, 0, None, None, 0, 1]
    ]
    assert cells(SERIES, read(SERIES, None, {"y": save("a.csv", "\n1\n\n0\n")}), "y") == [[True, None, False]]
    assert cells(SERIES, read(SERIES, None, {"y": save("a.txt", "1\n1\n\n0\n")}), "y") == [[True, True], [False]]


def test_a_file_with_every_other_line_blank_has_no_gaps(save):
    assert cells(SERIES, read(SERIES, save("a.csv", 'y\r\r\n1\r\r\n""\r\r\n0\r\r\n1\r\r\n')), "y") == [
        [True, None, False, True]
    ]


def test_an_empty_row_where_data_is_needed(save):
    save("a.csv", "x,y\n1,0\n,\n2,1\n")
    assert refusal(read, schema(data("x", "n", "real"), var("y", "n", BOOL)), "a.csv").startswith(
        "a.csv, row 3: is empty, so the data `x` is missing"
    )


def test_predictions_stay_in_step_with_the_rows(save):
    model, found = schema(data("x", [], "real"), var("y", [], BOOL)), [{"y": True}, {"y": False}, {"y": True}]
    with pytest.warns(fgc.ModelWarning, match="has empty rows, which are skipped"):
        text = write_predictions(model, save("a.csv", "x,y\n1,0\n,\n\n2,1\n"), found[:2], ["y"])
    assert text == "x,y,y_predicted\n1,0,true\n,,\n\n2,1,false\n"
    assert write_predictions(PATIENT, save("a.csv", "y,z\n,0\n,\n,1\n"), found, ["y"]) == (
        "y,z,y_predicted\n,0,true\n,,false\n,1,true\n"
    )


def test_blank_lines_in_a_series_of_numbers_are_in_doubt(save):
    with pytest.warns(fgc.ModelWarning, match="has blank lines, which are skipped"):
        assert cells(SERIES, read(SERIES, save("a.csv", "y,z\n1,0\n\n0,0\n")), "y") == [[True, False]]


LAYOUTS = {
    "plain.tsv": BODY,
    "headed.tsv": "word\ttag\n" + BODY,
    "other-header.tsv": "Token\tNER\n\n" + BODY,
    "numbered.tsv": "0\t1\n" + BODY,
    "spreadsheet.tsv": "word\ttag\n" + BODY.replace("\n\n", "\n\t\n"),
    "commas.csv": "word,tag\n" + BODY.replace("\t", ","),
    "comments.tsv": "# newdoc\n# text = Mira #\n" + BODY.replace("Oslo", "# id 7\tdomain=en\nOslo"),
    "documents.tsv": "-DOCSTART-\tO\n\n" + BODY,
    "comments.conll": "#begin document (a); part 0\n"
    + BODY.replace("It", "# newpar\n# a free remark\nIt")
    + "#end document\n",
    "eng.testa": BODY.replace("\t", " "),
    "dev.iob2": BODY,
    "a.BIO.gz": BODY,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_sentences_stay_sentences(save, monkeypatch, name):
    assert contents(TOKENS, read(TOKENS, save(name, LAYOUTS[name]), grow=True)) == SENTENCES
    monkeypatch.setattr(streaming, "BLOCK", 32)
    assert contents(TOKENS, join(TOKENS, list(stream(TOKENS, name, grow=True)))) == SENTENCES


@pytest.mark.parametrize("name", ["a.conll", "a.tsv"])
def test_a_hash_that_begins_a_sentence_is_a_token(save, name):
    batch = read(CHUNKING, save(name, "#\t#\tB-NP\n5\tCD\tO\n\n#tbt\tNN\tO\n\n#\tid\tO\n"), grow=True)
    assert cells(CHUNKING, batch, "word") == [["#", "5"], ["#tbt"], ["#"]]
    assert "row 3: has 1 cell" in refusal(read, CHUNKING, save(name, "a\tX\tO\n\n#tbt\nb\tX\tO\n"))


def test_options_say_what_a_file_is(save):
    assert "the option `format`" in refusal(read, TOKENS, save("corpus", BODY))
    for name, options in [
        ("corpus", {"format": "conll"}),
        (save("a.txt", "word,tag\n" + BODY.replace("\t", ",")), {"format": ".CSV"}),
        (save("a.csv", BODY.replace("\t", ",")), {"header": False}),
        (save("a.tsv", "mot\tO\n" + BODY), {"header": True}),
    ]:
        assert contents(TOKENS, read(TOKENS, name, grow=True, **options)) == SENTENCES
    assert "has no header: column 2 begins with `B-PER`" in refusal(read, TOKENS, "a.csv")
    assert cells(TOKENS, read(TOKENS, save("a.tsv", "Mira\nsails\n\nOslo\n")), "word") == [["Mira", "sails"], ["Oslo"]]
    assert "did you mean `conll`" in refusal(read, TOKENS, "corpus", format="conl", kind=fgc.OptionError)


def test_tokens_and_labels_with_spaces_between_tabs(save):
    found = [{"tag": np.array(["a b", "O"])}, {"tag": np.array(["O"])}]
    save("a.conll", "-DOCSTART-\n\nPort Vale\tB-ORG\nwon\t\n\nIt\tO\n")
    assert contents(TOKENS, read(TOKENS, "a.conll", grow=True)) == {
        "word": [["Port Vale", "won"], ["It"]],
        "tag": [["B-ORG", None], ["O"]],
    }
    assert write_predictions(TOKENS, "a.conll", found, ["tag"]) == (
        "-DOCSTART-\tO\tO\n\nPort Vale\tB-ORG\ta b\nwon\t\tO\n\nIt\tO\tO\n\n"
    )
    lemmas, row = schema(data("form", "n", "text"), var("tag", "n", TAG, "lemma")), "1\tx\t{}" + "\t_" * 7 + "\n"
    text = row * 2 + "\n" + row + "\n"
    assert write_predictions(lemmas, save("a.conllu", text.format(*"___")), found, ["tag"]) == text.format("a b", *"OO")


@pytest.mark.parametrize("header", ["", "word\ttag\n"])
def test_predictions_for_tab_separated_sentences_keep_their_blank_lines(save, header):
    save("a.tsv", header + "a\tO\nb\tO\n\nc\tO\n")
    found = [{"tag": np.array(["X", "Y"])}, {"tag": np.array(["Z"])}]
    head = header.replace("\n", "\ttag_predicted\n")
    assert write_predictions(TOKENS, "a.tsv", found, ["tag"]) == head + "a\tO\tX\nb\tO\tY\n\nc\tO\tZ\n\n"
    write_predictions(TOKENS, "a.tsv", found, ["tag"], "b.jsonl")
    assert pd.read_json("b.jsonl", lines=True)["example"].tolist() == [1, 1, 2]


GROUPED = schema(data("x", "n", "int"), var("y", "n", 9), group_by="id")


def test_an_id_in_only_the_first_row_of_each_example(save):
    save("a.csv", "id,x\ns1,1\n,2\n,3\ns2,4\ns3,5\n,6\n")
    for source in ["a.csv", pd.read_csv("a.csv")]:
        assert cells(GROUPED, read(GROUPED, source), "x") == [[1, 2, 3], [4], [5, 6]]
    for text, row in [("id,x\n,1\na,2\n", 2), ("id,x\na,1\na,2\n,3\nb,4\n", 4)]:
        assert f"row {row}, column id: the cell to group by is empty" in refusal(read, GROUPED, save("a.csv", text))
    series = schema(var("y", "n", 9), group_by="id")
    assert cells(series, read(series, save("a.csv", "id,y\na,1\n,\na,2\n,\nb,3\n")), "y") == [[1, None, 2], [3]]


@pytest.mark.parametrize(
    ("rows", "options", "row"),
    [
        ("a,1\na,2\nb,1\nb,2\nb,-5\nb,1\n", {}, 6),
        ("a,1\n\nb,1\n\n\nb,-5\nb,1\n", {}, 7),
        ("b,1\na,1\nb,2\na,2\nb,-5\na,3\n", {"regroup": True}, 6),
    ],
)
def test_a_value_that_the_model_refuses_is_reported_at_its_own_row(save, rows, options, row):
    model = fgc.compile('size n\ngroup by "id"\nvar y[n]: int\nfactor for i: y[i] ~ poisson(2)')
    sources = [save("good.csv", "id,y\nc,1\nc,2\n"), save("bad.csv", "id,y\n" + rows)]
    with pytest.raises(fgc.DataError, match=rf"in bad.csv, row {row}\b"):
        model.nll(sources, **options)


def test_an_id_that_comes_back(save, monkeypatch):
    save("a.csv", "id,x\n" + "".join(f"p{k},{day}\n" for day in range(2) for k in range(40)))
    assert refusal(read, GROUPED, "a.csv").startswith("a.csv, row 42, column id: `p0` comes back after other values")
    with pytest.warns(fgc.ModelWarning, match="row 6, column id: `1` comes back"):
        assert read(GROUPED, save("b.csv", "id,x\n1,0\n1,0\n2,0\n2,0\n1,0\n1,0\n")).count == 3
    monkeypatch.setattr(streaming, "BLOCK", 64)
    assert "`p0` comes back" in refusal(list, stream(GROUPED, "a.csv"))
    save("c.csv", "id,x\n" + "".join(f"p{k % 40},0\np{k % 40},1\n" for k in range(45)))
    with pytest.warns(fgc.ModelWarning, match="`p0` comes back"):
        list(stream(GROUPED, "c.csv"))


def test_an_id_that_is_typed_in_two_ways(save):
    for twin in ["Ann", "ann.", "\uff41nn"]:
        with pytest.warns(fgc.ModelWarning, match=f"row 4, column id: `{twin}` begins a new example"):
            read(GROUPED, save("a.csv", f"id,x\nann,0\nann,1\n{twin},2\nbob,3\n"))


def test_a_title_above_tokens_without_a_header(save):
    with pytest.warns(fgc.ModelWarning, match="begins with `Our corpus` alone"):
        read(TOKENS, save("a.tsv", "Our corpus\t\n\n" + BODY), grow=True)


NAMED = schema(data("x", "n", "int"), data("z", "nk", "int", "z*"), var("y", "n", 9), n="id")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_positions_are_joined_by_name(save, order):
    save("x.csv", "id,x\n7,0\n8,1\n9,2\n")
    save("z.csv", "id,z1,z2\n" + "".join(f"{7 + k},{k},{-k}\n" for k in order))
    labels = pd.DataFrame({"id": [9.0, 7.0, 8.0], "y": [2, 0, 1]})
    expected = {"x": [[0, 1, 2]], "z": [[0, 0, 1, -1, 2, -2]], "y": [[0, 1, 2]]}
    sources = ["x.csv", "z.csv", labels]
    assert contents(NAMED, read(NAMED, sources)) == contents(NAMED, example(NAMED, sources)) == expected
    assert contents(NAMED, example(NAMED, [*sources, {"id": [8, 9, 7], "x": [1, 2, 0]}])) == expected


def test_every_axis_of_a_size_is_joined(save):
    model = schema(data("x", "n", "int"), data("d", "nn", "int"), n="id")
    other = save("d.json", json.dumps({"id": ["b", "a"], "d": [[11, 10], [1, 0]]}))
    assert cells(model, read(model, [save("x.csv", "id,x\na,0\nb,1\n"), other]), "d") == [[0, 1, 10, 11]]


def test_ids_that_do_not_match(save):
    sources = [save("x.csv", "id,x,z1\na,0,0\nb,1,0\n"), "y.csv"]
    for text, message in [
        ("id,y\nb,0\nc,0\n", "y.csv, row 3, column id: the id `c` is not in x.csv"),
        ("id,y\nb,0\n", "x.csv, row 2, column id: the id `a` is not in y.csv"),
        ("id,y\nb,0\na,99\n", "y.csv, row 3, column y: `99` is outside"),
    ]:
        save("y.csv", text)
        for call, model in [(read, NAMED), (example, NAMED), (read, GROUPED)]:
            assert refusal(call, model, sources).startswith(message)
    assert cells(NAMED, example(NAMED, ["x.csv", save("w.csv", "id,x,z1\nq,5,5\n")]), "x") == [[5]]
    lone = [save("x.csv", "id,x\na,0\n"), save("y.csv", "id,y\nb,0\n")]
    assert "the id `b` is not in x.csv" in refusal(example, GROUPED, lone)


def test_examples_are_joined_by_id_and_written_in_their_table_s_order(save):
    model = schema(data("age", [], "int"), data("x", "n", "int"), var("y", "n", 9), group_by="id", n="day")
    sources = [
        save("people.jsonl", '{"id": "b", "age": 2}\n{"id": "a", "age": 1}\n'),
        save("x.csv", "id,day,x\na,mon,1\na,tue,2\nb,tue,4\nb,mon,3\nb,wed,5\n"),
        save("y.csv", "id,day,y\nb,mon,3\nb,wed,5\nb,tue,4\na,tue,2\na,mon,1\n"),
    ]
    for shuffled in itertools.permutations(sources):
        found = contents(model, read(model, shuffled))
        assert found["x"] == found["y"] and [len(x) - 1 for x in found["x"]] == np.ravel(found["age"]).tolist()
        text = write_predictions(model, shuffled, [{"y": np.array(y)} for y in found["y"]], ["y"])
        assert [row[-3] == row[-1] for row in text.split()[1:]] == [True] * 5


def test_data_of_one_id_holds_for_all_its_examples(save):
    model = schema(data("age", [], "int"), var("y", [], 9), group_by="id")
    sources = [save("a.csv", "id,age\nb,2\na,1\n"), save("y.csv", "id,y\na,1\nb,2\na,1\n")]
    assert contents(model, read(model, sources)) == {"age": [[1], [2], [1]], "y": [[1], [2], [1]]}


@pytest.mark.parametrize(("axes", "line"), [("n", 'size n from "name"'), ([], 'group by "name"')])
def test_ids_that_the_model_does_not_declare(save, axes, line):
    model = schema(data("x", axes, "int"), var("sky", axes, SKY))
    sources = [save("a.csv", "name,x,note\nash,1,p\nelm,2,q\n"), save("b.csv", "name,sky,note\nelm,sun,r\nash,fog,r\n")]
    message = refusal(read, model, sources)
    assert message.startswith("b.csv: has its column `name` in another order than a.csv") and line in message
    if axes:
        assert refusal(example, model, sources) == message
    with warnings.catch_warnings(action="error"):
        assert "sky" in read(model, ["a.csv", save("b.csv", "name,sky,note\nash,sun,r\nelm,fog,r\n")]).columns


def test_a_gap_in_numbered_columns(save):
    model = schema(var("rain", "n", BOOL, "day*"))
    with pytest.warns(fgc.ModelWarning, match="has no column `day3`, so those numbered 2 and 4 are read as neighbours"):
        read(model, save("a.csv", "day1,day2,day4\n1,0,1\n"))
