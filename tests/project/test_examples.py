"""Every example runs, and shows what its comments say."""

import json
import runpy

import nbformat
import numpy as np
import pandas as pd
import pytest
from IPython.core.interactiveshell import InteractiveShell
from PIL import Image
from places import ROOT
from sklearn.linear_model import LogisticRegression

from fgc.cli import main

EXAMPLES = ROOT / "examples"


def objective(records):
    return records[0]["report"]["objective"]


def logistic(run):
    days = pd.read_csv(EXAMPLES / "data/seattle_2015.csv")
    peer = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-10, max_iter=1000).fit(
        np.c_[np.ones(365), days[["temp_max", "temp_min", "wind"]]], days.rain
    )
    return list(run()[0]["value"].values()) == pytest.approx(peer.coef_[0], abs=1e-3)


def alignment(run):
    learnt, _, best = (record["value"] for record in run())
    same, _, likely, rare = learnt["pair"][0]
    return same > likely > rare and learnt["open"] < learnt["extend"] and sum(best["matched"]) == 9


def wrong_pixels(found):
    return np.sum(found != np.array(Image.open(EXAMPLES / "data/shapes_clean.png")))


def sudoku(run):
    grid = np.array(run()[0]["value"]["y"])
    boxes = grid.reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(9, 9)
    return (np.sort(np.concatenate([grid, grid.T, boxes])) == np.arange(1, 10)).all()


def rising(values):
    return (np.diff(values) > 0).all()


CLAIMS = {
    "alarm": lambda run: rising([record["value"]["burglary"][0] for record in run()]),
    "alignment": alignment,
    "assignment": lambda run: run()[0]["value"]["site"] == ["school", "mill", "harbour", "station"],
    "coupled_chains": lambda run: rising([record["lower"] for record in run()]),
    "denoise": lambda run: wrong_pixels(run()[0]["value"]["y"]) < 100,
    "dna": lambda run: run()[1]["value"] == pytest.approx(10, abs=0.5),
    "karate": lambda run: run()[0]["value"]["side"].count("instructor") in range(15, 19),
    "logistic": logistic,
    "parser": lambda run: run()[2]["value"]["head"] == [2, 3, 0, 5, 3, 8, 8, 3],
    "rain": lambda run: objective(run()) < objective(run(name="rain_independent")) - 2,
    "rain_independent": lambda run: np.shape(run()[1]["value"]["rain"]) == (4, 28),
    "rain_month": lambda run: rising([np.mean(record["value"]["rain"]) for record in run()[1:]]),
    "rain_tying": lambda run: rising([objective(run("--set", f"tie={tie}")) for tie in ("none", "weekend", "all")]),
    "segment": lambda run: wrong_pixels(np.array(run()[0]["value"]["part"]) != "sky") < 60,
    "spans": lambda run: run()[2]["value"]["age"] == [0, 0, 0, 1, 0, 0],
    "sudoku": sudoku,
    "tagger": lambda run: run()[2]["value"][0]["tag"] == ["O", "O", "B-CITY", "I-CITY", "O", "B-DAY"],
}


@pytest.mark.parametrize("model", sorted(path.stem for path in EXAMPLES.glob("*.fg")))
def test_a_model_shows_what_it_says(model, capsys):
    def run(*flags, name=model):
        assert main(["run", str(EXAMPLES / f"{name}.fg"), "--json", *flags]) == 0
        out, err = capsys.readouterr()
        assert err == ""
        return json.loads(out)

    assert CLAIMS[model](run)


@pytest.mark.parametrize("script", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_a_script_s_figures_go_the_right_way(script, capsys):
    runpy.run_path(str(EXAMPLES / f"{script}.py"))
    first, *rest = (float(line.split()[0]) for line in capsys.readouterr().out.splitlines())
    assert max(rest) < first / 4 if script == "denoise" else rising([first, *rest])


def test_the_notebook_runs(monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    notebook, shell = nbformat.read("tutorial.ipynb", 4), InteractiveShell.instance()
    nbformat.validate(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            shell.run_cell(cell.source).raise_error()
    assert shell.user_ns["fitted"].weights["same"] == pytest.approx(0.7, abs=0.05)
