import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
from places import ROOT, SHARED, needs_shared

import fgc
from fgc.cli import main

WEATHER = """
domain Sky = {sun, fog, "B-NP"}
const n = 3
const stay = 1.0
var y[n]: Sky
factor link for i: stay * (y[i] == y[i+1])
factor: 0.5 * (y[0] == fog)
"""
GRID = "size h, w, K\ndata U[h, w, K]: real\nvar y[h, w]: K\nfactor for i, j: U[i, j, y[i, j]]\n"
LOG_Z = math.log((2 + math.exp(0.5)) * (2 + math.e) ** 2)


@pytest.fixture
def fgc_(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weather.fg").write_text(WEATHER)
    (tmp_path / "grid.fg").write_text(GRID)

    def run(*words, code=0):
        try:
            status = main(list(map(str, words)))
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        assert status == code, err
        return json.loads(out) if "--json" in words else err if code else out

    return run


def test_the_example_runs_as_a_process():
    done = subprocess.run(
        [sys.executable, "-m", "fgc", "run", ROOT / "examples/rain.fg"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "> query marginals" in done.stdout


def test_a_file_without_commands_prints_marginals(fgc_):
    (record,) = fgc_("run", "weather.fg", "--json")
    assert (record["command"], record["labels"], record["report"]["exact"]) == (
        "marginals",
        {"y": ["sun", "fog", "B-NP"]},
        True,
    )
    assert record["value"]["y"][0][1] == pytest.approx(math.exp(0.5) / (2 + math.exp(0.5)))
    assert "0.451863" in fgc_("run", "weather.fg")


def test_commands_run_in_order_and_flags_have_the_last_word(fgc_, tmp_path):
    (tmp_path / "m.fg").write_text(
        WEATHER + "query logz\nobserve y[0] = sun\nquery logz\nobserve y[0] = fog\nquery map"
    )
    before, after, best = fgc_("run", "m.fg", "--json")
    assert (before["value"], after["value"]) == pytest.approx((LOG_Z, 2 * math.log(2 + math.e)))
    assert (best["value"], best["score"]) == ({"y": ["fog"] * 3}, 2.5)
    (best,) = fgc_("query", "m.fg", "--json", "map", "--observe", "y[0]=B-NP", "--set", "n=2", "--set", "stay=1/4")
    assert (best["value"], best["score"]) == ({"y": ["B-NP"] * 2}, 0.25)


@pytest.mark.parametrize(
    ("words", "shape"),
    [
        (["marginals", "y[1]"], None),
        (["joint", "y[0]", "y[2]"], (3, 3)),
        (["factor", "link"], (2, 3, 3)),
        (["top", "4"], (4,)),
        (["sample", "5"], None),
        (["map", "y[0]", "y[1]"], None),
        (["maxmarginals"], None),
        (["entropy"], ()),
        (["expect", "count(y[i] == sun for i)"], ()),
    ],
)
def test_every_query_prints_as_text_and_as_json(fgc_, words, shape):
    words = ["query", "weather.fg", *words, "--observe", "y[2] in {sun, B-NP}"]
    assert "[exact" in fgc_(*words)
    (record,) = fgc_(*words, "--json")
    assert record["command"] == words[2]
    assert isinstance(record["value"], dict) if shape is None else np.shape(record["value"]) == shape


def test_results_are_saved_by_the_ending_and_large_ones_are_shortened(fgc_, tmp_path):
    scores = np.random.default_rng(0).normal(size=(40, 120, 3))
    np.save("U.npy", scores)
    for name in ("y.npy", "y.png", "y.csv", "y.json", "y.npz", "y.MAP"):
        text = fgc_("query", "grid.fg", "map", "--data", "U=U.npy", "-o", name)
    assert len(text.splitlines()) < 20 and "40 rows in all" in text
    from PIL import Image

    saved = [
        np.load("y.npy"),
        np.load("y.npz")["y"],
        Image.open("y.png"),
        json.loads((tmp_path / "y.json").read_text())[0]["value"]["y"],
    ]
    assert all(np.array_equal(found, scores.argmax(axis=2)) for found in saved)
    assert (tmp_path / "y.csv").read_text().splitlines()[1] == f'"y[0, 0]",{scores[0, 0].argmax()}'
    assert len(fgc_("run", "grid.fg", "--data", "U=U.npy").splitlines()) < 20


def test_explain(fgc_):
    assert "method: exact" in fgc_("explain", "weather.fg")
    assert fgc_("explain", "weather.fg", "--json")[0]["value"]["width"] == 1
    assert "--data" in fgc_("explain", "grid.fg")
    compile(fgc_("explain", "weather.fg", "--code"), "emitted", "exec")
    assert fgc_("check", "weather.fg") == ""


@pytest.mark.parametrize("endings", [["uai", "fg"], ["uai.gz", "uai"]])
def test_converting_keeps_the_distribution(fgc_, endings):
    name = "weather.fg"
    for ending in endings:
        fgc_("convert", name, name := f"copy.{ending}")
        assert fgc_("query", name, "logz", "--json")[0]["value"] == pytest.approx(LOG_Z)


def test_converting_to_uai_saves_observations_as_evidence(fgc_, tmp_path):
    (tmp_path / "m.fg").write_text(WEATHER + "observe y[0] = fog")
    fgc_("convert", "m.fg", "m.uai")
    (record,) = fgc_("query", "m.uai", "logz", "--data", "m.uai.evid", "--json")
    assert record["value"] == pytest.approx(0.5 + 2 * math.log(2 + math.e))


def test_converting_takes_observations_as_flags(fgc_, tmp_path):
    fgc_("convert", "weather.fg", "m.uai", "--observe", "y[2]=fog")
    assert (tmp_path / "m.uai.evid").read_text().split()[-2:] == ["2", "1"]


def test_a_model_and_its_data_may_differ_in_encoding(fgc_, tmp_path):
    (tmp_path / "coin.fg").write_text('var heads: bool from "Münze"\nweight w\nfactor: w * heads\n', "utf-8")
    (tmp_path / "tosses.csv").write_text("Münze\n1\n1\n1\n0\n", "utf-16")
    words = ("learn", "coin.fg", "tosses.csv", "--l2", "0", "--encoding", "utf-16")
    assert "--model-encoding" in fgc_(*words, code=1)
    (record,) = fgc_(*words, "--model-encoding", "utf-8", "--json")
    assert record["value"]["w"] == pytest.approx(math.log(3), abs=1e-5)


def test_learn_saves_a_model_whose_commands_are_done(fgc_, tmp_path):
    (tmp_path / "coin.fg").write_text('var heads: bool\nweight w\nfactor: w * heads\nlearn "gone.csv"')
    (tmp_path / "tosses.csv").write_text("heads\n1\n1\n1\n0\n")
    (record,) = fgc_("learn", "coin.fg", "tosses.csv", "--l2", "0", "-o", "coin.fgm", "--json")
    assert record["value"]["w"] == pytest.approx(math.log(3), abs=1e-5)
    assert record["report"]["objective"] == pytest.approx(0.562335, abs=1e-6)
    assert fgc_("run", "coin.fgm", "--json")[0]["value"]["heads"] == pytest.approx([0.25, 0.75], abs=1e-5)
    assert fgc_("evaluate", "coin.fgm", "tosses.csv", "--json")[0]["value"]["accuracy"] == 0.75


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 2, "COMMAND"),
        (["run", "absent.fg"], 1, "absent.fg: cannot be read"),
        (["run", "weather.fg", "--metod", "gibbs"], 2, "unrecognized"),
        (["run", "weather.fg", "--method", "gibs"], 2, "did you mean `gibbs`?"),
        (["run", "weather.fg", "--time", "-1"], 2, "`time` must be"),
        (["run", "weather.fg", "--set", "stya=1"], 2, "did you mean `stay`?"),
        (["run", "weather.fg", "--set", "stay"], 2, "gives no value"),
        (["run", "weather.fg", "--set", "stay=1+"], 2, "unexpected end of line"),
        (["run", "weather.fg", "--observe", "y[0]"], 2, "is not an observation"),
        (["run", "weather.fg", "--observe", "y[0]=1"], 1, "Sky"),
        (["run", "weather.fg", "-o", "out.xyz"], 2, "does not end in a format"),
        (["run", "weather.fg", "-o", "absent/out.json"], 1, "no such folder"),
        (["run", "grid.fg"], 1, "`U`"),
        (["query", "weather.fg", "marginal"], 2, "did you mean `marginals`?"),
        (["query", "weather.fg", "marginals", "z"], 1, "`z`"),
        (["query", "weather.fg", "top"], 2, "takes a count"),
        (["query", "weather.fg", "top", "many"], 2, "whole number"),
        (["query", "weather.fg", "logz", "y"], 2, "no target"),
        (["query", "weather.fg", "logz", "-o", "z.png"], 2, "holds the result of"),
        (["query", "weather.fg", "expect", "y[9]"], 1, "which is 0..2"),
        (["learn", "weather.fg"], 2, "nothing to learn from"),
        (["convert", "weather.fg", "out.txt"], 2, ".fg, .uai or .bif"),
    ],
)
def test_faults_get_a_message_and_their_code(fgc_, words, code, message):
    assert message in fgc_(*words, code=code)


def test_an_option_in_a_file_is_the_file_s_fault(fgc_, tmp_path):
    (tmp_path / "m.fg").write_text(WEATHER + "query logz with metod = gibbs")
    assert "m.fg:8:1" in fgc_("check", "m.fg", code=1)
    (tmp_path / "m.fg").write_text(WEATHER + "query logz with method = icm")
    assert "m.fg:8:1" in fgc_("run", "m.fg", code=1)


def test_the_cache_can_be_cleared(fgc_, tmp_path, monkeypatch):
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path / "cache"))
    fgc.base.cache.write(fgc.base.cache.entry("kernel", ending=".bin"), bytes(2**20))
    assert "1.0 MB of" in fgc_("cache")
    assert "0.0 MB of" in fgc_("cache", "--clear")
    assert not os.listdir("cache")


@needs_shared
def test_the_shared_models_give_the_figures_in_their_comments(fgc_):
    marginals, log_z = fgc_("run", SHARED / "models/sprinkler.fg", "--json")
    assert (marginals["value"]["rain"][1], log_z["value"]) == pytest.approx((0.707928, -0.435254), abs=1e-6)
    learned, *_ = fgc_("run", SHARED / "models/rain.fg", "--json")
    assert learned["value"] == pytest.approx({"dry": 0.158953, "same": 0.850423}, abs=2e-6)
    assert learned["report"]["objective"] == pytest.approx(16.818491, abs=1e-6)
    learned, december, july = fgc_("run", SHARED / "models/rain_month.fg", "--json")
    assert learned["report"]["objective"] == pytest.approx(16.209480, abs=1e-6)
    assert december["value"] > july["value"]


@pytest.mark.parametrize("words", [["predict"], ["predict", "-o", "out.csv"], ["evaluate"]])
@pytest.mark.parametrize(
    ("target", "message"), [([], "no variable with labels to predict"), (["--target", "y"], "`y` has no labels")]
)
def test_a_number_is_not_predicted(fgc_, tmp_path, words, target, message):
    (tmp_path / "line.fg").write_text("data x: real\nvar y: real\nfactor: y ~ normal(x, 1)\n")
    (tmp_path / "line.csv").write_text("x,y\n1,2\n3,4\n")
    assert message in fgc_(words[0], "line.fg", "line.csv", *words[1:], *target, code=1)
    assert not (tmp_path / "out.csv").exists()
