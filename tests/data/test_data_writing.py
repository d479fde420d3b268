"""Predictions, arrays and tables as files."""

import csv
import json
import os
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemas import CHUNKING, CORA, TAG, TAGGER, cells, contents, data, refusal, schema, var, write_predictions

from fgc.base import files
from fgc.compiler.schema import BOOL
from fgc.runtime.data import read, write_array, write_rows

TAGS = [{"chunk": np.array(["B", "I"])}, {"chunk": np.array(["O"])}]


def test_conll_keeps_its_lines(save):
    save("a.txt.gz", "-DOCSTART- x O\n\na X O\n# Y O \n\n\nc\tZ\tO")
    expected = "-DOCSTART- x O O\n\na X O B\n# Y O I\n\n\nc\tZ\tO O\n\n"
    assert write_predictions(CHUNKING, "a.txt.gz", TAGS, ["chunk"]) == expected
    write_predictions(CHUNKING, ["a.txt.gz"] * 2, TAGS * 2, ["chunk"], "b.conll.gz")
    assert files.read_text("b.conll.gz") == expected * 2
    write_predictions(CHUNKING, "a.txt.gz", TAGS, ["chunk"], "b.csv")
    assert Path("b.csv").read_text() == "example,word,pos,chunk,chunk_predicted\n1,a,X,O,B\n1,#,Y,O,I\n2,c,Z,O,O\n"


def test_conllu_has_its_own_column_replaced(save):
    model, row = schema(data("form", "n", "text"), var("chunk", "n", TAG, "upos")), "{}\ta b\t_\t{}" + "\t_" * 6 + "\n"
    text = (
        "# c\n" + row.format("1-2", "_") + row.format(1, "{}") + row.format(2, "{}") + "\n" + row.format(1, "{}") + "\n"
    )
    assert write_predictions(model, save("a.conllu", text.format(*"_X_")), TAGS, ["chunk"]) == text.format(*"BIO")


def test_a_table_keeps_its_columns_in_every_format(save):
    save("a.csv", "Title\nsentence;word;x\n1;=1+1;-1,5\n1;a b;\n2;007;y\n")
    tags = [{"tag": assignment["chunk"]} for assignment in TAGS]
    expected = "sentence;word;x;tag_predicted\n1;'=1+1;-1,5;B\n1;a b;;I\n2;007;y;O\n"
    assert write_predictions(TAGGER, "a.csv", tags, ["tag"]) == expected
    again = schema(data("word", "n", "text"), var("tag", "n", TAG, "tag_predicted"), group_by="sentence")
    for name in ["b.csv", "b.tsv.gz", "b.parquet", "b.npz"]:
        write_predictions(TAGGER, "a.csv", tags, ["tag"], name)
        write_predictions(TAGGER, name, tags, ["tag"], name)
        assert contents(again, read(again, name, grow=True)) == {
            "word": [["=1+1", "a b"], ["007"]],
            "tag": [["B", "I"], ["O"]],
        }
    assert write_predictions(TAGGER, "b.npz", tags, ["tag"]).startswith("sentence,word,x,tag_predicted\n1,'=1+1")
    assert "cannot hold the cell" in refusal(write_predictions, TAGGER, "a.csv", tags, ["tag"], "b.conll")
    assert "not in a format" in refusal(write_predictions, TAGGER, "a.csv", tags, ["tag"], "b.xlsx")
    frames = [pd.DataFrame({"sentence": [1, 1], "word": ["a", "b"]}), pd.DataFrame({"word": ["c"], "sentence": [1]})]
    write_predictions(TAGGER, frames, tags, ["tag"], "b.conll")
    assert Path("b.conll").read_text() == "1 a B\n1 b I\n\n1 c O\n\n"


def test_patterns_scalars_and_graphs(save):
    model = schema(data("m", [], "int"), var("r", [2], BOOL, "day*"), var("k", [], 5))
    found = [{"r": np.array([True, False]), "k": np.array(4)}]
    assert write_predictions(model, save("a.csv", "m,day7,day8\n1,,0\n"), found, ["r", "k"]) == (
        "m,day7,day8,day7_predicted,day8_predicted,k_predicted\n1,,0,true,false,4\n"
    )
    assert write_predictions(model, save("a.tsv", "m\n1\n"), found, ["r"]).startswith("m\tday1_predicted\tday2_")
    graph = [save("edges.csv", "u,v\na,b\nb,a\n"), save("nodes.csv", "node,words\na,x\nb,y\n")]
    assert write_predictions(CORA, graph, [{"label": np.array([5, 6])}], ["label"]) == (
        "node,words,label_predicted\na,x,5\nb,y,6\n"
    )


def test_json_npz_and_arrays(save):
    model, found = schema(data("x", "n", "real"), var("y", "n", 3)), [{"y": np.array([2, 0])}]
    record = {"id": "é", "x": [1, 2.5], "y": [None, {"in": [0, 1]}]}
    expected = {**record, "y_predicted": [2, 0]}
    assert json.loads(write_predictions(model, save("a.json", json.dumps(record)), found, ["y"])) == expected
    lines = write_predictions(model, save("a.jsonl", f"{json.dumps(record)}\n" * 2), found * 2, ["y"])
    assert list(map(json.loads, lines.splitlines())) == [expected] * 2
    np.savez("a.npz", x=[1.0, 2.0])
    write_predictions(model, "a.npz", found, ["y"], "b.npz")
    with np.load("b.npz") as archive:
        assert {key: value.tolist() for key, value in archive.items()} == {"x": [1, 2], "y_predicted": [2, 0]}
    write_predictions(model, [{"x": np.ones((3, 2))}], found * 3, ["y"], "b.npy")
    assert np.load("b.npy").tolist() == [[2, 0]] * 3
    assert "different lengths" in refusal(write_predictions, model, [], [*found, {"y": np.ones(1)}], ["y"], "b.npy")


@pytest.mark.parametrize("name", ["a.npy", "a.npy.gz", "a.png", "a.json", "a.csv", "a.tsv"])
@pytest.mark.parametrize(("kind", "values"), [(16, [[0, 15], [3, 4]]), (999, [[0], [998]]), (BOOL, [[True, False]])])
def test_arrays_round_trip(save, name, kind, values):
    model = schema(var("d", "hw", kind))
    write_array(name, np.array(values))
    batch = read(model, None, {"d": name})
    assert cells(model, batch, "d") == [np.ravel(values).tolist()] and batch.sizes_of(0)["h"] == len(values)


def test_arrays_that_a_format_cannot_hold(save):
    for values in [[[-1]], [[0.5]], [[2**16]], [["a"]]]:
        assert "whole numbers from 0 to 65535" in refusal(write_array, "a.png", np.array(values))
    assert "shape (3,)" in refusal(write_array, "a.png", np.zeros(3))
    assert "shape (1, 1, 1)" in refusal(write_array, "a.csv", np.zeros((1, 1, 1)))
    assert not os.listdir()


def test_text_stays_text_in_a_spreadsheet(save):
    words = ["=cmd|x", "+a", "-LRB-", "@b", "\t=1", "'=1", "-1.5", "-", "a=b"]
    write_rows("a.csv", ["=head", "x"], [(word, -2) for word in words])
    with open("a.csv", newline="") as file:
        rows = list(csv.reader(file))
    assert [row[0] for row in rows] == ["'=head", *(f"'{word}" for word in words[:6]), *words[6:]]
    assert rows[1][1] == "-2"


WORD = st.text("ab=-+'\",;|\n\té1. ", max_size=5).map(str.strip)


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(WORD, st.floats(allow_nan=False), st.sampled_from([None, True, False])), min_size=1))
def test_rows_round_trip(save, rows):
    model = schema(data("w", [], "text"), data("x", [], "real"), var("y", [], BOOL))
    plain = not any(mark in word for word, _, _ in rows for mark in "\t\n")
    for name in ["a.csv", "a.json", "a.jsonl.gz", "a.parquet", *["a.tsv"] * plain]:
        write_rows(name, "wxy", rows)
        assert contents(model, read(model, name)) == {key: [[row[k]] for row in rows] for k, key in enumerate("wxy")}


def test_a_failed_write_leaves_the_old_file_whole(save, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    os.chmod(save("a.csv", "old"), 0o600)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert refusal(write_rows, "a.csv", ["x"], [[1]]) == "a.csv: cannot be written: No space left on device"
    assert os.listdir() == ["a.csv"] and Path("a.csv").read_text() == "old"
    write_rows("a.csv", ["x"], [[1]])
    assert Path("a.csv").read_text() == "x\n1\n" and stat.S_IMODE(os.stat("a.csv").st_mode) == 0o600


def test_a_pipe_is_written_to_and_not_replaced(save):
    os.mkfifo("a.csv")
    reader = os.open("a.csv", os.O_RDONLY | os.O_NONBLOCK)
    write_rows("a.csv", ["x"], [[1]])
    assert os.read(reader, 99) == b"x\n1\n"
    os.close(reader)
