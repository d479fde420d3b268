"""`fgc predict` and `fgc evaluate` give block by block what they give for a whole file."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
from peaks import peaks

import fgc
from fgc.base import files
from fgc.cli import main
from fgc.runtime.data import frames, streaming

TAGGER = """
size n
domain Tag
data word[n]: text {}
var tag[n]: Tag {}
{}
weight w[text, Tag], t[Tag, Tag]
factor for i: w[word[i], tag[i]]
factor for i: t[tag[i], tag[i + 1]]
"""
NAMES = ["a.csv", "a.parquet", "a.jsonl", "a.conll", "a.tsv", "a.txt"]


def corpus(name, count):
    """Writes a file, with a label that training never saw, and a model for it."""
    rng = random.Random(0)
    tags = {"a": "B-X", "b": "I-X", "c": "O", "=d,": "O"}
    words = [rng.choices(list(tags), k=rng.randint(1, 4)) for _ in range(count)]
    rows = [(k, word, tags[word] if rng.random() < 0.8 else "O") for k, own in enumerate(words) for word in own]
    frame = pd.DataFrame(rows, columns=["id", "word", "tag"])
    by_number = name.endswith((".conll", ".tsv"))
    model = fgc.compile(TAGGER.format(*(("from 1", "from 2", "") if by_number else ("", "", 'group by "id"'))))
    model.fit([{"word": list(tags), "tag": list(tags.values())}], l2=0.1).save("m.fgm")
    frame.loc[len(frame) // 2, "tag"] = "B-NEW"
    groups = [group for _, group in frame.groupby("id")]
    if by_number:
        Path(name).write_text("\n".join(g[["word", "tag"]].to_csv(sep="\t", header=False, index=False) for g in groups))
    elif name.endswith(".jsonl"):
        Path(name).write_text("".join(json.dumps(group.to_dict("list")) + "\n" for group in groups))
    elif name.endswith(".parquet"):
        frame.to_parquet(name)
    else:
        frame.to_csv(name, index=False, sep="," if name.endswith(".csv") else " ")


def in_small_blocks(patch, size):
    patch.setattr(streaming, "BLOCK", size)
    patch.setattr(frames, "_BATCH_CELLS", size // 4)


@pytest.mark.parametrize("name", NAMES)
def test_blocks_give_what_the_whole_file_does(save, monkeypatch, capsys, name):
    corpus(name, 40)
    outputs, found = ["b.csv.gz", "b.tsv", "b.jsonl", "b.json", "b.parquet"], []
    for size in (2**20, 200):
        in_small_blocks(monkeypatch, size)
        assert main(["predict", "m.fgm", name, name]) == main(["evaluate", "m.fgm", name]) == 0
        assert not any(main(["predict", "m.fgm", name, "-o", output]) for output in outputs)
        parquet = pd.read_parquet("b.parquet").to_json()
        found.append([capsys.readouterr().out, parquet, *map(files.read_text, outputs[:-1])])
    assert found[0] == found[1]
    assert str(fgc.load("m.fgm").evaluate(name)) in found[1][0]


def test_a_fault_far_into_the_file_leaves_the_old_output(save, monkeypatch, capsys):
    corpus("a.csv", 40)
    in_small_blocks(monkeypatch, 200)
    save("a.csv", (text := Path("a.csv").read_text()) + "99,a\n")
    assert main(["predict", "m.fgm", "a.csv", "-o", save("b.csv", "old")]) == 1
    assert f"row {len(text.splitlines()) + 1}: has 2 cells" in capsys.readouterr().err
    assert Path("b.csv").read_text() == "old"


def test_totals_and_an_impossible_example_in_the_last_block(save, monkeypatch, capsys):
    in_small_blocks(monkeypatch, 64)
    save("m.fg", "data x: int\nvar y: bool\nfactor: y * x\nrequire: x < 2 or (y and not y)")
    rows = "name,x\n" + "a,1\n" * 60
    assert main(["predict", "m.fg", save("a.csv", rows + "Total,60\n")]) == 1
    assert "row 62: is a row of totals" in capsys.readouterr().err
    assert main(["predict", "m.fg", save("a.csv", rows + "z,5\n")]) == 0
    assert capsys.readouterr().out.endswith("a,1,true\nz,5,\n")


def predicted(monkeypatch, count):
    in_small_blocks(monkeypatch, 2**14)
    assert main(["predict", "m.fg", f"{count}.csv", "-o", "b.csv"]) == 0


def test_memory_does_not_grow_with_the_file(save):
    save("m.fg", "data x: real\nvar y: bool\nfactor: y * x")
    for count in (counts := (10, 10_000, 100_000)):
        save(f"{count}.csv", "id,x\n" + "".join(f"{k},{k % 7 - 3}.5\n" for k in range(count)))
    _, few, many = peaks(predicted, *counts)
    assert many < 1.5 * few
    assert pd.read_csv("b.csv").eval("y_predicted == (x > 0)").all()
