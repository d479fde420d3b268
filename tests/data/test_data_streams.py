"""Shards, streams and joined batches hold what one `read` does."""

import json
import random

import numpy as np
import pytest
from peaks import peaks
from schemas import CHUNKING, CORA, TAG, contents, data, refusal, schema, var

from fgc.runtime.data import join, read, shards, stream, streaming

MODEL = schema(data("word", "n", "text", 2), data("bag", "n", "bag", 3), var("tag", "n", TAG, 4), group_by="s")


def corpus(suffix, count=60):
    rng = random.Random(0)
    tags = [*"ABCDEFGH", "A|H"]
    sentences = [
        [
            (f"w{rng.randrange(30)}", f"f{rng.randrange(9)}:2", rng.choice(tags[: 2 + s // 5]))
            for _ in range(rng.choice([1, 3, 40]))
        ]
        for s in range(count)
    ]
    if suffix == ".jsonl":
        return "".join(
            json.dumps(dict(zip(MODEL.fields, zip(*rows, strict=True), strict=True))) + "\n" for rows in sentences
        )
    if suffix == ".csv":
        rows = (f'{s};"é\r\n{w}";{b};{t};5"\r\n' for s, rows in enumerate(sentences) for w, b, t in rows)
        return "Title\r\ns;w;b;t;x\r\n" + "".join(rows)
    comment, rest = ("# comment\n", "\t_" * 6) if suffix == ".conllu" else ("", "")
    return "".join(comment + "".join(f"1\t{w}\t{b}\t{t}{rest}\n" for w, b, t in rows) + "\n" for rows in sentences)


def assert_same(model, batches, whole):
    joined = join(model, batches)
    assert contents(model, joined) == contents(model, whole) and joined.domains == whole.domains
    assert len(set(joined.words)) == len(joined.words)
    assert list(map(joined.place, range(joined.count))) == list(map(whole.place, range(whole.count)))


@pytest.mark.parametrize("block", [101, 2000, 2**20])
@pytest.mark.parametrize("name", ["a.conll", "a.conllu.gz", "a.csv", "a.jsonl"])
def test_a_stream_holds_what_read_does(save, monkeypatch, name, block):
    monkeypatch.setattr(streaming, "BLOCK", block)
    save(name, corpus("." + name.split(".")[1]))
    batches = list(stream(MODEL, [name, name], examples=7, grow=True))
    assert [batch.count for batch in batches] == [7] * 17 + [1]
    assert len(batches[0].domains["Tag"]) < len(batches[-1].domains["Tag"])
    assert_same(MODEL, batches, read(MODEL, [name, name], grow=True))


def test_a_stream_of_fasta_records(save, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK", 16)
    model, named = schema(var("x", "L", TAG)), {"x": save("a.fasta", ">a\nAC\nGT\n>b\nT\n" * 9)}
    assert_same(model, list(stream(model, None, named, examples=4, grow=True)), read(model, None, named, grow=True))


def test_a_fault_far_into_a_stream_has_its_row(save, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK", 100)
    batches = stream(CHUNKING, save("a.txt", "a b c\nd e f\n\n" * 300 + "a b c\nd e\n\n" + "a b c\n" * 9), examples=2)
    assert next(batches).count == 2
    assert refusal(list, batches) == "a.txt, row 902: has 2 cells, but the other rows have 3"
    assert refusal(list, stream(CHUNKING, save("a.txt", b"a b c\n\n" * 99 + b"\xe9"))).startswith(
        "a.txt, row 199: is not UTF-8"
    )


def streamed(monkeypatch, copies):
    monkeypatch.setattr(streaming, "BLOCK", 2**13)
    assert sum(batch.count for batch in stream(MODEL, f"{copies}.conll", examples=50)) == 60 * copies


def test_memory_does_not_grow_with_the_stream(save):
    for copies in (3, 30):
        save(f"{copies}.conll", corpus(".conll") * copies)
    _, few, many = peaks(streamed, 3, 3, 30)
    assert many < 1.5 * few


@pytest.mark.parametrize(("most", "count"), [(None, 4), (3, 3), (1, 1)])
def test_shards_of_globs(save, most, count):
    for k in range(4):
        save(f"{k}.conll", corpus(".conll", 5 * k + 1))
        np.save(save(f"x/{k}.npy", b""), np.full(k, k))
        save(f"y/{k}.json", json.dumps({"y": [f"t{k}"] * k}))
    paired = schema(data("x", "n", "int"), var("y", "n", TAG))
    for model, sources, named in [
        (MODEL, "*.conll", {}),
        (paired, "y/*.json", {"x": "x/*.npy"}),
        (paired, ["y/*.json", {"x": "x/*.npy"}], {}),
    ]:
        pieces = shards(model, sources, named, most=most)
        assert len(pieces) == count
        assert_same(model, [read(model, *shard, grow=True) for shard in pieces], read(model, sources, named, grow=True))


def test_sources_that_merge_stay_together(save):
    sources = [save("nodes.csv", "node,words\na,x\nb,y\n"), save("edges.csv", "u,v\nb,a\n")]
    assert shards(CORA, sources) == [(sources, {})]
    joined = read(
        CORA, [*stream(CORA, sources), read(CORA, {"node": ["c"], "words": ["z"], "u": [], "v": [], "label": [2]})]
    )
    assert contents(CORA, joined)["label"] == [[None, None], [2]]
    assert [joined.words[code] for code in joined.names["n"].values] == ["a", "b", "c"]


def test_lists_and_batches_in_memory_split():
    model, records = schema(var("y", [], TAG)), [{"y": k} for k in range(10)]
    whole = read(model, records, grow=True)
    for sources in (records, whole):
        pieces = [read(model, *shard, grow=True) for shard in shards(model, sources, most=3)]
        assert [batch.count for batch in pieces] == [3, 3, 4]
        assert contents(model, join(model, pieces)) == contents(model, whole)
        assert [batch.count for batch in stream(model, sources, examples=4, grow=True)] == [4, 4, 2]
    assert join(model, pieces[:1], {"Tag": (-1,)}).columns["y"].values.tolist() == [1, 2, 3]
