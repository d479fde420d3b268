"""The parts under the cluster's calls."""

import pickle
from functools import partial

import numpy as np
import pytest
from corpora import CHAIN, chains

import fgc

pytest.importorskip("distributed")

from fgc.runtime.cluster import tasks
from fgc.runtime.cluster.shares import stretches
from fgc.runtime.cluster.workers import Workers


def test_a_worker_with_another_version_is_refused(client):
    def pretend(version):
        import fgc

        fgc.__version__ = version

    earlier = Workers(client)
    odd = earlier.addresses[1]
    client.run(pretend, "0.0.1", workers=[odd])
    try:
        with pytest.raises(fgc.OptionError, match=rf"{odd} has fgc 0.0.1, and this process has fgc {fgc.__version__}"):
            CHAIN.fit(chains([2, 3]), client=client)
        with pytest.raises(fgc.OptionError, match=r"a worker has fgc 0\.0\.1"):  # as if it had joined since
            earlier.ask(str, [earlier.send(0, 1)])
    finally:
        client.run(pretend, fgc.__version__)


@pytest.mark.parametrize("count", [1, 5, 22])
def test_a_reduction_keeps_its_order(client, count):
    workers = Workers(client)
    held = [workers.send(k, k % 2) for k in range(count)]
    found = workers.reduce(lambda k, value: f"{k}{value}", held, ",", lambda *texts: "".join(texts))
    assert found == "".join(f"{k}," for k in range(count))


def test_what_is_kept_moves_as_its_recipe():
    kept = tasks.Resident(fgc.__version__, np.frombuffer(pickle.dumps(partial(memoryview, b"ab")), np.uint8))
    assert kept.value is kept.value and pickle.loads(pickle.dumps(kept)).value == b"ab"


@pytest.mark.parametrize("sizes", [[5], [100, 101], [1, 1000, 1], [3] * 50])
@pytest.mark.parametrize("count", [1, 2, 7])
def test_shares_cover_every_source_once_and_are_even(sizes, count):
    shares = list(stretches(sizes, count))
    points = [k + end for share in shares for k, *ends in share for end in ends]
    assert points[0] == 0 and points[1:-1:2] == points[2::2] and points[-1] == len(sizes)
    loads = [sum(sizes[k] * (end - begin) for k, begin, end in share) for share in shares]
    assert loads == pytest.approx([sum(sizes) / count] * count, rel=0.2)
