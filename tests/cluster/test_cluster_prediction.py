"""Predictions on two worker processes, and the command line, against one process."""

import json

import numpy as np
import pytest
from corpora import TAGGER, TEST, TRAIN, labels, sentences, write

import fgc
from fgc.cli import main


@pytest.fixture(scope="module")
def tagger():
    return TAGGER.fit(TRAIN, l2=0.5)  # so weak that it makes mistakes


def figures(evaluation):
    found = evaluation.as_dict()
    return json.dumps({**found, "report": None, "nll": found["nll"] and round(found["nll"], 10)})


def test_predictions_come_in_order(tagger, client):
    assert labels(tagger.predict(TEST, client=client)) == labels(tagger.predict(TEST))
    spread, alone = (tagger.predict_marginals(TEST, client=each) for each in (client, None))
    np.testing.assert_allclose(*(np.concatenate([found["tag"] for found in each]) for each in (spread, alone)))
    spread, alone = (tagger.predict_top(TEST, 2, client=each) for each in (client, None))
    assert list(map(labels, spread)) == list(map(labels, alone))
    assert tagger.nll(TEST, client=client) == pytest.approx(tagger.nll(TEST))


@pytest.mark.parametrize(("cuts", "odd"), [((), "O"), ((2, 12), "O"), ((), "other")])
def test_an_evaluation_adds_up_with_unseen_labels(tagger, client, tmp_path, cuts, odd):
    test = ["at O\nnoon B-TIME", *sentences(TEST), f"by O\nair B-MODE\nat {odd}\nsix B-TIME"]
    files = write(tmp_path, *np.split(np.array(test), cuts))
    spread, alone = tagger.evaluate(files, client=client), tagger.evaluate(files)
    assert figures(spread) == figures(alone)
    assert spread.accuracy < 0.95 and spread.left_out == 2 and (spread.chunk_f1 is None) == (odd == "other")


def test_a_share_without_labels(tagger, client):
    examples = [{"word": ["to", "Rome"]}, {"word": ["on", "Friday"], "tag": ["O", "B-DAY"]}]
    assert figures(tagger.evaluate(examples, client=client)) == figures(tagger.evaluate(examples))
    with pytest.raises(fgc.DataError, match="give no label"):
        tagger.evaluate(examples[:1], client=client)


def test_a_workers_warning_reaches_the_caller_once(tagger, client):
    with pytest.warns(fgc.ModelWarning, match="never saw") as caught:
        tagger.predict([{"word": ["noon"], "tag": ["B-TIME"]}] * 2, keep=True, client=client)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("flag", ["--scheduler", "--workers"])
def test_the_command_line_predicts_as_one_process_does(tagger, client, tmp_path, capsys, flag):
    tagger.save(tmp_path / "tagger.fgm")
    command = ["predict", str(tmp_path / "tagger.fgm"), str(TEST)]
    assert main(command) == 0
    alone = capsys.readouterr()
    assert main([*command, flag, client.scheduler.address if flag == "--scheduler" else "1"]) == 0
    assert capsys.readouterr() == alone


def test_the_command_line_hands_the_client_to_a_fit(client, capsys):
    command = ["learn", str(TRAIN.parent.parent / "tagger.fg"), str(TRAIN), "--batch-size", "2"]
    assert main([*command, "--scheduler", client.scheduler.address]) == 2
    assert "cannot be spread" in capsys.readouterr().err
    assert main([*command, "--workers", "0"]) == main([*command, "--scheduler", "no://such"]) == 2


@pytest.mark.filterwarnings("ignore:.*are left out")
def test_incomplete_examples_do_not_count(client):
    model = fgc.compile("data x: real\nvar y: bool\nfactor: y ~ bernoulli(x)")
    rows = [{"x": x, "y": True} for x in (0.2, None, None, 0.9, 0.8, 0.4)]
    expected, found = -np.log([0.2, 0.9, 0.8, 0.4]).mean(), model.evaluate(rows, client=client, drop_incomplete=True)
    assert (found.examples, found.exact_match, found.nll) == pytest.approx((4, 0.5, expected))
    assert model.nll(rows, client=client, drop_incomplete=True) == pytest.approx(expected)
