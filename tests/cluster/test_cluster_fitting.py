"""A fit on two worker processes, against the fit in one."""

import gc
import gzip
import os
import signal
import time
from contextlib import contextmanager
from itertools import count

import numpy as np
import pandas as pd
import pytest
from corpora import CHAIN, TAGGER, TEST, TRAIN, assert_same_fit, chains, labels, sentences, write
from places import SHARED, needs_shared

import fgc
from fgc.runtime import data
from fgc.runtime.learning.shard import Part

bag, frames = pytest.importorskip("dask.bag"), pytest.importorskip("dask.dataframe")
workers = pytest.importorskip("fgc.runtime.cluster.workers")
pytestmark = pytest.mark.filterwarnings("ignore:the fit did not converge")


def both(model, examples, client, spread=None, **options):
    options = {"l2": 0.1, "seed": 0, **options}
    fitted = model.fit(examples if spread is None else spread, client=client, **options)
    assert_same_fit(fitted, model.fit(examples, **options))
    return fitted


@needs_shared
def test_ocr_reaches_the_one_process_optimum(client):
    model, letters = fgc.load(SHARED / "models/ocr.fg"), dict(np.load(SHARED / "data/ocr/letters.npz"))
    train, test = ({name: rows[letters["fold"] == fold] for name, rows in letters.items()} for fold in (1, 2))
    alone, spread = (model.fit(train, l2=2 / 704, tol=1e-8, client=each) for each in (None, client))
    assert spread.training.objective == pytest.approx(alone.training.objective, abs=1e-6)
    assert spread.training.objective == pytest.approx(3.833485, abs=1e-6)
    assert labels(spread.predict(test, client=client)) == labels(alone.predict(test))


@needs_shared
def test_chunking_reaches_the_one_process_optimum(client, tmp_path):
    text = gzip.decompress((SHARED / "data/conll2000/train.txt.gz").read_bytes()).decode().split("\n\n")
    model, train = fgc.load(SHARED / "models/chunking.fg"), write(tmp_path, text[:100], text[100:200], text[200:300])
    alone, spread = (model.fit(train, l2=2 / 300, tol=1e-7, client=each) for each in (None, client))
    assert spread.training.objective == pytest.approx(alone.training.objective, abs=1e-6)
    test = SHARED / "data/conll2000/test.txt.gz"
    assert labels(spread.predict(test, client=client)) == labels(alone.predict(test))


def test_the_driver_reads_no_file_and_each_worker_grounds_once(client, tmp_path, monkeypatch):
    def watch():
        made = Part.made = []
        Part.unwatched = Part.__init__
        Part.__init__ = lambda self, *given: made.append(given[1].count) or Part.unwatched(self, *given)

    def watched():
        Part.__init__ = Part.unwatched
        return Part.made

    train, alone = sentences(TRAIN), TAGGER.fit(TRAIN, iterations=3)
    write(tmp_path, train[:5], train[5:45], train[45:])
    monkeypatch.chdir(tmp_path)  # which is not the workers' folder
    monkeypatch.setattr(data, "read", None)
    client.run(watch)
    assert_same_fit(TAGGER.fit("part*.conll", iterations=3, client=client), alone)
    first, second = client.run(watched).values()
    assert len(first) == len(second) == 1 and first[0] + second[0] == 60 and abs(first[0] - second[0]) < 10


@contextmanager
def letting_go(client):
    """Checks that the futures made within it are released, with no help from the garbage collector."""
    before = set(client.futures)
    gc.disable()
    try:
        yield
        for _ in range(1000):  # they are released on the client's event loop
            if set(client.futures) <= before:
                break
            time.sleep(0.01)
        assert set(client.futures) <= before
    finally:
        gc.enable()


@pytest.mark.parametrize("poll", [workers._POLL, 0.001], ids=["quick tasks", "tasks that outlast a poll"])
def test_the_workers_let_go_of_a_corpus_when_the_call_ends(client, monkeypatch, poll):
    monkeypatch.setattr(workers, "_POLL", poll)
    with letting_go(client):
        CHAIN.fit(chains([2, 3]), iterations=1, client=client).evaluate(chains([2, 3]), client=client)


def test_the_workers_let_go_of_a_corpus_when_the_call_fails(client, tmp_path):
    files = write(tmp_path, ["to O\nRome B-CITY"] * 2, ["on O\nFriday B-DAY and more"] * 2)
    with letting_go(client):
        try:
            TAGGER.fit(files, client=client)
        except fgc.DataError:  # `pytest.raises` would keep the traceback
            pass
        else:
            pytest.fail("the second file has a row that is too long")


def test_shards_with_labels_and_words_of_their_own(client, tmp_path):
    both(TAGGER, write(tmp_path, ["to O\nRome B-CITY"] * 2, ["on O\nFriday B-DAY"] * 2), client)


def test_one_file_with_weights_a_cut_off_and_held_out_examples(client, tmp_path):
    weights = np.random.default_rng(0).integers(3, size=60)
    held_out = write(tmp_path, sentences(TEST), ["at O\nnoon B-TIME"])
    options = {"example_weights": weights, "min_count": 2, "l1": 1e-3, "validation": held_out}
    spread = both(TAGGER, TRAIN, client, iterations=3, l2=None, **options)
    assert spread.training.held_out == pytest.approx(TAGGER.fit(TRAIN, iterations=3, **options).training.held_out)


def test_a_worker_may_have_nothing_to_do(client):
    both(CHAIN, chains([4]), client)
    both(CHAIN, chains([4, 5, 3, 2]), client, example_weights=[0, 0, 1, 2])


def test_hidden_labels_and_a_warm_start(client):
    examples = chains([3, 4, 5, 6])
    examples[1]["y"][2] = None
    both(CHAIN.with_weights(a=[0.1, 0.2, -0.3]), examples, client, iter(examples))


def test_pseudo_likelihood_is_a_sum_too(client):
    both(CHAIN, chains([3, 4, 5, 6]), client, objective="pseudolikelihood")


@pytest.mark.parametrize("method", ["bp", "gibbs"])
def test_approximate_gradients_keep_their_state_on_the_workers(client, method):
    examples = chains([6] * 10)
    spread = CHAIN.fit(examples, method=method, iterations=20, seed=0, client=client)
    alone = CHAIN.fit(examples, method=method, iterations=20, seed=0)
    assert spread.training.method == method
    assert spread.nll(examples) == pytest.approx(alone.nll(examples), rel=0.02)


def test_bags_and_futures(client):
    examples = chains([3, 4, 5, 6, 2])
    with_empty = bag.from_sequence([*examples, None], npartitions=6).filter(bool)
    both(CHAIN, examples, client, with_empty)
    both(CHAIN, examples, client, [client.submit(chains, [3, 4, 5, 6, 2])])


def test_a_frame_whose_partitions_cut_its_examples(client):
    rows = [(k, x, y) for k, own in enumerate(chains([3, 11, 2, 1, 3, 4])) for x, y in zip(*own.values(), strict=True)]
    frame = pd.DataFrame(rows, columns=["id", "x", "y"])
    both(CHAIN, frame, client, frames.from_pandas(frame, npartitions=6))
    frame.loc[20, "y"] = 7
    with pytest.raises(fgc.DataError, match=r"^the data frame, row 21, column y"):
        CHAIN.fit(frames.from_pandas(frame, npartitions=6), client=client)


def test_a_worker_is_killed_in_the_middle_of_training(client, monkeypatch):
    from fgc.runtime.cluster.workers import Workers

    undisturbed = TAGGER.fit(TRAIN, iterations=6, client=client)
    victim, calls, gather = min(client.run(os.getpid).values()), count(), Workers._gather

    def killing(self, futures, causes=()):
        if causes and next(calls) == 3:  # the fourth gradient is under way
            os.kill(victim, signal.SIGKILL)
        return gather(self, futures, causes)

    monkeypatch.setattr(Workers, "_gather", killing)
    disturbed = TAGGER.fit(TRAIN, iterations=6, client=client)
    client.wait_for_workers(2)
    assert victim not in client.run(os.getpid).values()
    assert disturbed.training.history == undisturbed.training.history
    assert all(np.array_equal(disturbed.weights[name], undisturbed.weights[name]) for name in disturbed.weights)


def test_a_data_error_arrives_with_its_file_and_row(client, tmp_path):
    for name, last in (("a", "0.5"), ("b", "half"), ("c", "third")):
        (tmp_path / f"{name}.csv").write_text(f"id,x,y\n1,0.1,0\n1,0.2,1\n2,{last},2\n")
    with pytest.raises(fgc.DataError, match="half") as caught:
        CHAIN.fit(tmp_path / "*.csv", client=client)
    assert (caught.value.file, caught.value.row, caught.value.column) == (str(tmp_path / "b.csv"), 4, "x")


def test_errors_say_which_example(client, tmp_path):
    with pytest.raises(fgc.ImpossibleError, match=r"part1.conll, row 4: the labels of this example break"):
        TAGGER.fit(write(tmp_path, ["a B-X\nb I-X"] * 2, ["a O\nb O", "a O\nb I-X"]), client=client)
    examples = [*chains([2, 2, 2]), {"x": [0.0], "y": [7]}]
    with pytest.raises(fgc.DataError, match=r"^example 4"):
        CHAIN.fit(examples, client=client)
    with pytest.raises(fgc.DataError, match=r"^partition 1: example 2"):
        CHAIN.fit(bag.from_sequence(examples, npartitions=2), client=client)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 2}, "cannot be spread"),
        ({"objective": "ssvm"}, "needs them in this process"),
        ({"example_weights": [1, 2]}, "2 numbers, for 3 examples"),
        ({"client": "tcp://127.0.0.1:8786"}, "must be an open, blocking Dask client"),
    ],
)
def test_what_cannot_be_done_is_refused(client, options, message):
    with pytest.raises(fgc.OptionError, match=message):
        CHAIN.fit(chains([2, 3, 4]), **{"client": client, **options})
