"""No output replaces an input, and a save leaves nothing behind."""

import json
import math
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fgc
from fgc.base import files
from fgc.cli import main

COIN = "var heads: bool from 1\nweight w\nfactor: w * heads\n"
TEXTS = {
    "coin.fg": COIN,
    "own.fg": COIN + 'learn "tosses.txt" with validation = "held.txt"\nevaluate "test.txt"\n',
    "g.fg": 'import "part.fg"\nvar y[2]: bool\nfactor: J * (y[0] == y[1])\n',
    "part.fg": "const J = 0.5\n",
    "grid.fg": "size h, w\ndata n[h, w]: real\nvar y[h, w]: bool\nfactor for i, j: n[i, j] * y[i, j]\n",
    "m.uai": "MARKOV 2 2 2 1 2 0 1 4 1 3 2 2",
    "m.uai.evid": "1 0 1",
    "other.uai.evid": "1 1 0",
    **dict.fromkeys(("tosses.txt", "held.txt", "test.txt"), "1\n0\n1\n"),
    **dict.fromkeys(("weights.txt", "weights.fgm"), "1 2 3"),
}


@pytest.fixture
def folder(tmp_path, monkeypatch, interpreted):
    monkeypatch.chdir(tmp_path)
    for name, text in TEXTS.items():
        (tmp_path / name).write_text(text)
    Image.fromarray(np.eye(2, dtype=np.uint8)).save("n.png")
    os.symlink("tosses.txt", "link.fgm")
    os.link("tosses.txt", "twin.txt")
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "command",
    [
        "convert g.fg g.fg",
        "convert g.fg ./part.fg",
        "convert m.uai other.uai --data other.uai.evid",
        "convert m.uai m.uai.gz --observe x1=0",
        "query grid.fg map --data n=n.png --plot n.png",
        "query grid.fg map --data n=n.png -o new.json --plot n.png",
        "explain grid.fg --data n=n.png --draw n.png",
        "predict grid.fg n=n.png -o n.png",
        "learn coin.fg tosses.txt -o tosses.txt",
        "learn coin.fg **/to*.txt -o tosses.txt",
        "learn coin.fg tosses.txt --batch-size 2 -o tosses.txt",
        "learn coin.fg tosses.txt -o link.fgm",
        "learn coin.fg tosses.txt -o twin.txt",
        "learn coin.fg tosses.txt --validation held.txt -o held.txt",
        "learn coin.fg tosses.txt --example-weights weights.txt -o weights.txt",
        "learn coin.fg tosses.txt --example-weights weights.fgm -o weights.fgm",
        "learn own.fg -o tosses.txt",
        "learn own.fg -o test.txt",
        "learn own.fg test.txt -o held.txt",
    ],
)
def test_no_output_replaces_an_input(folder, capsys, command):
    before = contents(folder)
    assert main(command.split()) == 2
    assert "one of the inputs" in capsys.readouterr().err
    assert contents(folder) == before


def test_two_outputs_cannot_share_a_file(folder, capsys):
    assert main(["query", "grid.fg", "map", "--data", "n=n.png", "-o", "y.png", "--plot", "./y.png"]) == 2
    assert "two outputs" in capsys.readouterr().err


def test_a_write_that_was_not_announced_is_refused_too_and_only_within_the_command(folder):
    with files.protecting_inputs():
        files.read_text("held.txt")
        with pytest.raises(fgc.OptionError, match="one of the inputs"):
            files.write_text("held.txt", "lost")
    assert files.read_text("held.txt") == TEXTS["held.txt"]
    files.write_text("held.txt", "new")
    assert files.read_text("held.txt") == "new"


def test_a_saved_model_is_refitted_onto_itself(folder):
    assert main(["learn", "coin.fg", "tosses.txt", "--l2", "0", "-o", "m.fgm"]) == 0
    (folder / "more.txt").write_text("1\n1\n1\n0\n")
    assert main(["learn", "m.fgm", "more.txt", "--l2", "0", "--checkpoint", "m.fgm", "-o", "m.fgm"]) == 0
    assert fgc.load("m.fgm").weight("w") == pytest.approx(np.log(3), abs=1e-4)


@pytest.mark.filterwarnings("default::fgc.ModelWarning")
def test_converting_loses_no_evidence_and_names_what_may_be_stale(folder, capsys):
    for label, state in (("false", "0"), ("true", "1")):
        assert main(["convert", "g.fg", "g.uai", "--observe", f"y[1]={label}"]) == 0
        assert (folder / "g.uai.evid").read_text().split() == ["1", "1", state]
    before = contents(folder)
    assert main(["convert", "g.fg", "other.uai", "--observe", "y[0]=true"]) == 2
    assert contents(folder) == before
    for output in ("g.uai", "other.uai", "m.uai.gz"):
        assert main(["convert", "g.fg", output]) == 0
        assert f"{output.removesuffix('.gz')}.evid is left as it was" in capsys.readouterr().err
    assert contents(folder).items() >= before.items()


def test_the_next_save_clears_a_killed_draft_and_spares_one_in_use(tmp_path):
    path = tmp_path / "m[1].txt"
    killed = f"import os; from fgc.base import files\nwith files.replacing({str(path)!r}): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", killed]).returncode == -signal.SIGKILL
    assert len(contents(tmp_path)) == 1
    with files.replacing(path) as slow:
        slow.write(b"slow")
        files.write_text(path, "quick")
    assert contents(tmp_path) == {path.name: b"slow"}


@pytest.mark.parametrize("ending", [".gz", ".xz", ".BZ2"])
def test_packed_files(tmp_path, ending):
    import bz2
    import gzip
    import lzma

    path, library = tmp_path / f"m.uai{ending}", {".gz": gzip, ".xz": lzma, ".BZ2": bz2}[ending]
    files.write_text(path, TEXTS["m.uai"])
    assert library.decompress(path.read_bytes()).decode() == TEXTS["m.uai"]
    assert fgc.load(path).given().log_z().value == pytest.approx(np.log(8))
    for damaged in (path.read_bytes()[:30], b"not packed"):
        path.write_bytes(damaged)
        with pytest.raises(fgc.DataError, match="cannot be read"):
            fgc.load(path)


def test_a_closed_pipe_loses_no_file(tmp_path):
    (tmp_path / "m.fg").write_text("var y: bool\nquery logz\n")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "fgc", "run", "m.fg", "-o", "z.json"], cwd=tmp_path, stdout=writer)
    os.close(writer)
    assert done.returncode == 0
    assert json.loads((tmp_path / "z.json").read_text())[0]["value"] == pytest.approx(math.log(2))
