"""Reading a corpus and a table, and writing predictions, beside the loop that a user would write and beside pandas."""

import gzip
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import best, one_core, public, row, run

import fgc
from fgc.compiler.schema import Axis, Field, Schema
from fgc.runtime.data import read

TRAIN = "conll2000/train.txt.gz"
ROWS = 1_000_000
REGRESSION = """
domain Town
data x, z: real
data town: Town
var y: bool
weight a, b, c[Town]
factor: y * (a * x + b * z + c[town])
"""
# A child's `ru_maxrss` starts at its parent's, so it reports its own peak.
PREDICT = """
import sys
from fgc.cli import main
assert main() == 0
print(*(line for line in open("/proc/self/status") if line.startswith("VmHWM")), file=sys.stderr)
"""
LABELS = Axis("Chunk", open="Chunk")
TOKENS = (Axis("n", count="n"),)
FIELDS = [
    Field("word", "data", TOKENS, "text", 1),
    Field("pos", "data", TOKENS, "text", 2),
    Field("chunk", "var", TOKENS, LABELS, 3),
]
SCHEMA = Schema({field.name: field for field in FIELDS}, {"n": None})


def by_hand():
    codes = {}
    with gzip.open(public(TRAIN), "rt") as file:
        return [[codes.setdefault(cell, len(codes)) for cell in line.split()] for line in file]


def by_pandas():
    return pd.read_csv(public(TRAIN), sep=" ", header=None, quoting=3, na_filter=False, dtype="category")


def corpus():
    with one_core(), tempfile.TemporaryDirectory() as folder:
        tenfold = Path(folder, "tenfold.txt")
        tenfold.write_bytes(gzip.decompress(public(TRAIN).read_bytes()) * 10)
        once, ten, loop, frame = best(
            lambda: read(SCHEMA, public(TRAIN), grow=True), lambda: read(SCHEMA, tenfold, grow=True), by_hand, by_pandas
        )
    row("read CoNLL-2000, over a Python loop that numbers its cells", loop / once, note=f"{once:.3f} s")
    row("read CoNLL-2000, over pandas.read_csv into categories", frame / once)
    row("time for ten copies, over one", ten / once, 12, at_most=True)


def write_table(path, count):
    """Five columns. The rows come a million at a time, to keep this process small."""
    random = np.random.default_rng(0)
    for done in range(0, count, ROWS):
        x, z = random.normal(size=(2, min(ROWS, count - done))).round(4)
        town, y = random.choice(["north", "south", "east", "west"], len(x)), x + z + random.logistic(size=len(x)) > 0
        rows = pd.DataFrame(
            {"id": np.arange(len(x)) + done, "x": x, "z": z, "town": town, "y": np.where(y, "yes", "no")}
        )
        rows.to_csv(path, index=False, mode="a", header=not done)
    return path


def fitted(folder):
    return fgc.compile(REGRESSION).fit(write_table(Path(folder, "train.csv"), 1000))


def table():
    with one_core(), tempfile.TemporaryDirectory() as folder:
        model, small, large = fitted(folder), Path(folder, "small.csv"), Path(folder, "large.csv")
        write_table(small, ROWS // 10)
        write_table(large, ROWS)
        tenths, whole, frame = best(
            lambda: [model.nll(small) for _ in range(10)],
            lambda: model.nll(large),
            lambda: pd.read_csv(large),
            repeats=3,
        )
    note = f"{whole:.2f} s against {frame:.2f} s"
    row(f"nll of a CSV of {ROWS:,} rows, over pandas.read_csv", whole / frame, 2, note, at_most=True)
    row("  its time, over that of a tenth of it", 10 * whole / tenths, 12, at_most=True)


def predict():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def process(source):
        """Its peak memory, in MB."""
        command = [sys.executable, "-c", PREDICT, "predict", model, source, "-o", Path(folder, "out.csv")]
        return int(subprocess.run(command, env=environment, check=True, capture_output=True).stderr.split()[-2]) / 1024

    with one_core(), tempfile.TemporaryDirectory() as folder:
        model, one, ten = (Path(folder, name) for name in ("model.fgm", "one.csv", "ten.csv"))
        fitted(folder).save(model)
        write_table(one, ROWS)
        ours, theirs = best(
            lambda: process(one), lambda: pd.read_csv(one).to_csv(Path(folder, "pandas.csv"), index=False), repeats=2
        )
        small, large = process(one), process(write_table(ten, 10 * ROWS))
    note = f"{ours:.2f} s against {theirs:.2f} s"
    row("fgc predict -o, the process, over read_csv and to_csv", ours / theirs, 1, note, at_most=True)
    note = f"{large:.0f} MB against {small:.0f} MB"
    row("  its peak memory at ten times the rows, over that", large / small, 1.5, note, at_most=True)


def mappings():
    model = fgc.compile(REGRESSION)
    rows = [{"x": k / 7, "z": k / 9, "town": "north", "y": k % 3 == 0} for k in range(50_000)]
    with one_core():
        ours, theirs = best(lambda: read(model._program.schema, rows, grow=True), lambda: pd.DataFrame(rows), repeats=2)
    row(f"read {len(rows):,} dicts, over pandas.DataFrame", theirs / ours, note=f"{ours:.3f} s")


if __name__ == "__main__":
    run(corpus, table, predict, mappings)
