"""What goes on around the optimiser: refusals, warnings, stopping, checkpoints and streaming."""

import itertools
import math

import pytest
from agreement import close
from taggers import TAGGER, sentences, write_conll

import fgc
from fgc.runtime.learning.fitting import training
from fgc.runtime.learning.losses.likelihood import Likelihood

pytestmark = pytest.mark.usefixtures("interpreted")

COIN = "var y: bool\nweight w\nfactor: w * y"
BIO = TAGGER + 'require bio for i: tag[i+1] == "I-NP" implies tag[i] in {"B-NP", "I-NP"}'


@pytest.mark.parametrize("last", ["O", "O|B-VP"])
def test_an_example_that_breaks_a_constraint_is_named(tmp_path, last):
    (path := tmp_path / "train.txt").write_text(f"a B-NP\nb I-NP\n\nc B-VP\n\nd {last}\ne I-NP\n")
    with pytest.raises(fgc.ImpossibleError, match=r"train\.txt, row 6") as caught:
        fgc.compile(BIO).fit(path, sets=True)
    assert isinstance(caught.value, fgc.DataError) and ("require bio" in str(caught.value)) == (last == "O")
    assert ("at i = 0" in str(caught.value)) == (last == "O")


def test_a_constraint_holds_in_training_and_in_decoding():
    rows = sentences(15)
    fitted = fgc.compile(BIO).fit(rows)
    assert fitted.weight("next", "O", "I-NP") == 0  # no allowed state has it, so nothing pulls on it
    eager = fitted.with_weights(next={("O", "I-NP"): 50.0})
    for best in eager.predict(rows):
        assert ("O", "I-NP") not in itertools.pairwise(best["tag"])


def test_separable_data_without_a_penalty_warn():
    model = fgc.compile("data x: bool\nvar y: bool\nweight w\nweight b\nfactor: b * y + w * x * y")
    mixed = [{"x": 0, "y": 0}, {"x": 0, "y": 1}, {"x": 0, "y": 1}, {"x": 1, "y": 1}]
    for rows in (mixed, mixed[::3]):
        with pytest.warns(fgc.ConvergenceWarning, match="`w`.* without bound"):
            fitted = model.fit(rows)
        assert not fitted.training.converged and 10 < fitted.weights["w"] < 1000
        assert model.fit(rows, l2=0.01).training.converged


def test_a_weight_that_no_factor_uses_stays_at_zero():
    with pytest.warns(fgc.ModelWarning, match="no factor uses"):
        model = fgc.compile(COIN + "\nvar h: bool\nweight idle[2]")
    assert not model.fit([{"y": 0}, {"y": 1}], l2=0, seed=1).weights["idle"].any()


def test_no_weights_and_empty_examples():
    close(fgc.compile("var y: 3").fit({"y": 1}).training.objective, math.log(3))
    rows = [*sentences(4), {"word": [], "tag": []}]
    fitted = fgc.compile(TAGGER).fit(rows)
    close(fitted.nll(rows) * 5, fitted.nll(rows[:4]) * 4)
    assert len(fitted.predict(rows)[4]["tag"]) == 0


def test_overflow_is_reported():
    with pytest.warns(fgc.ConvergenceWarning, match="overflows"):
        fgc.compile("data x: real\n" + COIN + " * x").fit([{"x": 1e300, "y": 1}, {"x": 1.0, "y": 0}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l2": -1}, "at least 0"),
        ({"l1": {"W": 1}}, "did you mean `w`"),
        ({"lambda": 1}, "unknown option"),
        ({"example_weights": [1, 2, 3]}, "3 numbers, for 2 examples"),
        ({"example_weights": [1, 2, 3], "batch_size": 1}, "3 numbers, for 2 examples"),
        ({"example_weights": [0, 0]}, "not all 0"),
        ({"example_weights": [1, math.nan]}, "finite"),
        ({"checkpoint": "model.fg"}, r"\.fgm"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(fgc.OptionError, match=message):
        fgc.compile(COIN).fit([{"y": 0}, {"y": 1}], **options)


def test_examples_without_labels_are_refused():
    with pytest.raises(fgc.DataError, match="nothing to learn from"):
        fgc.compile(COIN).fit([{"y": None}])


def test_early_stopping_keeps_the_best_weights_on_held_out_data():
    held_out = sentences(20, seed=1)
    strange = {"word": ["a"], "tag": ["unseen"]}
    fitted = fgc.compile(TAGGER).fit(sentences(8), l2=0, validation=[*held_out, strange], patience=3)
    losses = fitted.training.held_out
    assert fitted.training.converged and len(losses) == len(fitted.training.history)
    assert losses.index(min(losses)) == len(losses) - 4
    close(fitted.nll(held_out), min(losses))


def failing_after(monkeypatch, calls, error):
    count, call = itertools.count(), Likelihood.__call__

    def failing(*arguments):
        if next(count) == calls:
            raise error
        return call(*arguments)

    monkeypatch.setattr(Likelihood, "__call__", failing)


def test_ctrl_c_keeps_the_best_weights(monkeypatch, tmp_path):
    failing_after(monkeypatch, 5, KeyboardInterrupt)
    with pytest.warns(fgc.ConvergenceWarning, match="interrupted"):
        fitted = fgc.compile(TAGGER).fit(sentences(8), l2=0, checkpoint=tmp_path / "c.fgm")
    assert fitted.training.interrupted and fitted.training.objective == min(fitted.training.history)
    close([fitted.nll(sentences(8)), fgc.load(tmp_path / "c.fgm").nll(sentences(8))], fitted.training.objective)


def test_training_resumes_from_a_checkpoint_after_a_crash(monkeypatch, tmp_path):
    rows, model, path = sentences(8), fgc.compile(TAGGER), tmp_path / "c.fgm"
    expected = model.fit(rows).training
    monkeypatch.setattr(training, "_CHECKPOINT_SECONDS", 0.0)
    monkeypatch.setattr(training, "_CHECKPOINT_SPACING", 0.0)
    failing_after(monkeypatch, 5, RuntimeError)
    with pytest.raises(RuntimeError):
        model.fit(rows, checkpoint=path)
    saved, resumed = fgc.load(path).training, model.fit(rows, checkpoint=path).training
    assert not saved.converged and resumed.history[0] == saved.objective < expected.history[0]
    close([resumed.objective, fgc.load(path).training.objective], expected.objective, 1e-8)
    with pytest.raises(fgc.DataError, match="another model"):
        fgc.compile(BIO).fit(rows, checkpoint=path)
    with pytest.raises(fgc.DataError, match="cannot be written"):
        model.fit(rows, checkpoint=tmp_path / "nowhere/c.fgm")


@pytest.mark.parametrize("l1", [0, 0.02])
def test_minibatches_from_a_file_approach_the_optimum(monkeypatch, tmp_path, l1):
    monkeypatch.setattr("fgc.fitting.BLOCK", 2)
    rows, model = sentences(24, longest=4), fgc.compile(TAGGER)
    rows.sort(key=lambda row: "O" in row["tag"])  # the first block lacks a label
    options = {"l2": 0.2, "l1": l1, "example_weights": [1, 2, 0] * 8}
    streamed = model.fit(write_conll(tmp_path / "train.txt", rows), batch_size=6, seed=1, **options)
    whole = model.fit(rows, **options)
    assert streamed.keys("emit") == whole.keys("emit") and streamed.training.converged
    assert 0 <= streamed.training.objective - whole.training.objective < 2e-3 * whole.training.objective
    assert (len(streamed.ranked("emit")) < streamed.training.weights - 16) == bool(l1)
