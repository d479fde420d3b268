"""Calls that a user might well make, and that must work or say what is wrong."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fgc
from fgc.cli import main
from fgc.runtime.learning.fitting import training

pytestmark = pytest.mark.usefixtures("interpreted")

SKY = """
domain Sky = {sun, fog, rain}
var y[4]: Sky
var b: bool
weight w = 0.5
factor link for i: y[i] == y[i+1]
factor: w * b * (y[0] == rain)
"""


@pytest.fixture(scope="module")
def sky():
    return fgc.compile(SKY).given()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sky.fg").write_text(SKY)
    rows = [{"y": ["rain", "sun", "fog", "fog"], "b": b} for b in (True, True, True, False)]
    (tmp_path / "sky.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


def test_a_list_of_targets_stands_for_its_items(sky):
    assert sky.marginals(["y[0]", "b"]) == sky.marginals("y[0]", "b")
    assert sky.joint(("y[0]", "b")).table.shape == (3, 2)


def test_a_row_of_a_frame_is_an_example():
    frame = pd.DataFrame({"x": [0.5, 2.0], "y": [1, 0], "note": ["a", "b"]})
    model = fgc.compile("data x: real\nvar y: bool\nfactor: x * (not y)")
    assert model.given(frame.iloc[1]).log_z().value == model.given(frame[["x", "y"]].iloc[1]).log_z().value == 2


def test_counts_have_the_manual_s_names(sky):
    assert len(sky.top(k=3)) == len(sky.sample(n=3)["b"]) == 3


def test_a_result_is_a_mapping_even_for_keys_that_it_lacks(sky):
    found = sky.marginals()
    assert "y[3]" in found and "y[4]" not in found and ["y"] not in found
    assert found.get("y[4]") is None


@pytest.mark.parametrize(
    ("word", "query"), [("log_z", "logz"), ("maxmarginals", "max_marginals"), ("factor_marginals", "joint")]
)
def test_a_plan_takes_either_spelling_of_a_query(sky, word, query):
    assert sky.plan(word).query == query


@pytest.mark.parametrize(
    "call",
    [
        lambda p: p.expect(len),
        lambda p: p.score([0, 1]),
        lambda p: p.log_prob(None),
        lambda p: p.factor_marginals(0),
        lambda p: p.plan([]),
        lambda p: fgc.compile(SKY, consts=[("K", 2)]),
        lambda p: fgc.compile(SKY, consts={3: 2}),
    ],
)
def test_an_argument_of_the_wrong_kind_is_an_error_of_ours(sky, call):
    with pytest.raises(fgc.Error):
        call(sky)


@pytest.mark.parametrize(
    ("query", "options", "named"),
    [
        ("marginals", {"method": "exact", "sweeps": 5}, "`sweeps`"),
        ("marginals", {"method": "bp", "chains": 5, "blocks": "trees", "tol": 0.1}, "`chains`, `blocks`"),
        ("marginals", {"method": "gibbs", "sweeps": 200, "iterations": 5, "thin": 2}, "`thin`, `iterations`"),
        ("map", {"method": "icm", "burn": 0}, "`burn`"),
        ("marginals", {"method": "gibbs", "sweeps": 200, "burn": 5, "chains": 16}, None),
        ("marginals", {"sweeps": 5}, None),
    ],
)
def test_an_option_that_has_no_effect_is_named(sky, query, options, named):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        getattr(sky, query)(seed=1, **options)
    assert [str(warning.message).partition(" had no effect")[0] for warning in caught] == [named] * bool(named)


def test_the_best_few_are_costed_by_their_number():
    text = "var y[40]: 2\nfactor for i: y[i] == y[i+1]\n"
    free, bound = (fgc.compile(text + more).given() for more in ("", "require for i in 1..38: y[i] == y[i+1]"))
    with pytest.raises(fgc.LimitError, match=r"best 1,000,000,000 assignments.*\n.*`time`"):
        free.top(10**9)
    with pytest.raises(fgc.LimitError, match="`memory`"):
        free.top(10**9, method="exact")
    assert len(bound.top(10**9)) == 4
    with pytest.raises(fgc.LimitError, match="would fit"):
        bound.top(10**9, time=1e-3)


def test_draws_are_charged_for_their_labels_too(sky):
    with pytest.raises(fgc.LimitError, match=r"draws need 1\.\d+ MB"):
        sky.sample(10_000, memory="500KB")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run sky.fg --l2 0", "nothing is fitted"),
        ("predict sky.fg sky.jsonl --objective ssvm", "nothing is fitted"),
        ("explain sky.fg --plot a.png", "--draw"),
        ("explain sky.fg -o sky.fg", "does not end in"),
        ("query sky.fg logz --plot a.png", "no picture"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused_before_the_work(folder, capsys, words, message):
    assert main(words.split()) == 2
    out, err = capsys.readouterr()
    assert not out and message in err


@pytest.mark.parametrize("targets", [["y[0],b"], ["y[0],", "b"], ["y[", "0", "]", "b"]])
def test_commas_may_part_targets_on_the_command_line(folder, capsys, targets):
    assert main(["query", "sky.fg", "joint", *targets, "--json"]) == 0
    assert np.shape(json.loads(capsys.readouterr().out)[0]["value"]) == (3, 2)


@pytest.mark.filterwarnings("default::fgc.ConvergenceWarning")
def test_ctrl_c_in_a_fit_saves_the_weights_and_runs_no_later_command(folder, capsys, monkeypatch):
    def impatient(task):
        learner = choose(task)

        def one_move(start):
            for step in learner.steps(start):
                yield step
                if step.iteration:
                    break
            raise KeyboardInterrupt

        return replace(learner, steps=one_move)

    choose = training.choose
    monkeypatch.setattr(training, "choose", impatient)
    (folder / "sky.fg").write_text(SKY + 'learn "sky.jsonl"\nquery logz\n')
    assert main(["run", "sky.fg", "-o", "sky.fgm"]) == 130
    out = capsys.readouterr().out
    assert "INTERRUPTED" in out and "logz" not in out
    assert fgc.load("sky.fgm").weights["w"] > 0.5
