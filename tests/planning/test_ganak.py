"""The model counter of the `ganak` extra, and the process that it runs in."""

import math
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest

import fgc
from fgc.runtime.exact import ganak

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.skipif(not find_spec("pyganak"), reason="no pyganak")]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("var q[8]: 8\nrequire for i, j if i < j: q[i] != q[j] and abs(q[i] - q[j]) != j - i", 92),
        ("var y[12]: bool\nrequire: count(y[i] for i) == 5", math.comb(12, 5)),
    ],
)
def test_ganak_counts(text, count):
    found = fgc.compile(text).given().log_z(method="ganak")
    assert found.report.exact and math.exp(found.value) == pytest.approx(count)


def test_a_formula_larger_than_a_pipe_reaches_a_counter_that_starts_late(monkeypatch):
    monkeypatch.setattr(ganak, "_COUNTER", "import time; time.sleep(0.3)\n" + ganak._COUNTER)
    text = "var y[200]: bool\nrequire for i, j if i < j: not (y[i] and y[j])"  # 19,900 clauses
    assert math.exp(fgc.compile(text).given().log_z(method="ganak", time=60).value) == pytest.approx(201)


def test_the_counter_does_not_outlive_a_parent_that_is_killed():
    psutil = pytest.importorskip("psutil")
    text = "var q[24]: 24\nrequire for i, j if i < j: q[i] != q[j] and abs(q[i] - q[j]) != j - i"
    code = f"import fgc; fgc.compile({text!r}).given().log_z(method='ganak', time=1000)"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            counters = []
            while not counters:
                assert process.poll() is None
                time.sleep(0.05)
                children = psutil.Process(process.pid).children()
                counters = [child for child in children if child.cpu_times().user > 0.5]  # it is counting by then
        finally:
            process.kill()
    [counter] = counters
    try:
        for _ in range(600):
            if counter.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        return
    counter.kill()
    pytest.fail("the counter is still running")
