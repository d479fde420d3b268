"""Peaks of memory, in a process of their own: `tracemalloc` also counts the threads that other tests leave."""

import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import pytest


def peaks(function, *cases):
    """The most bytes that `function(monkeypatch, case)` holds, for each case in turn."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return [pool.submit(_peak, function, case).result() for case in cases]


def _peak(function, case):
    with pytest.MonkeyPatch.context() as patch:
        tracemalloc.start()
        function(patch, case)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return found
