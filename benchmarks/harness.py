"""What the benchmarks share: timing a call beside its peer, and printing each row against its target."""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from threadpoolctl import threadpool_limits

SHARED = Path(__file__).resolve().parents[2] / "shared"
MODELS, DATA = SHARED / "models", SHARED / "data"
sys.path.append(str(SHARED / "limits"))  # `import baselines`, `import gibbs`
SECONDS_A_TURN = 1.0


@contextmanager
def one_core():
    """Pins every thread of this process, the peers' too, and any that they start."""

    def pin(cores):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cores)

    cores = os.sched_getaffinity(0)
    pin({min(cores)})
    try:
        with threadpool_limits(1):  # or BLAS's idle threads would spin on the one core
            yield
    finally:
        pin(cores)


def best(*calls, repeats=5):
    """The least seconds that each call takes, once it is warm. The calls take turns, so that they share any noise.

    Quick calls get more turns than `repeats`, since a spell of noise can outlast a few of them.
    """
    least = [float("inf")] * len(calls)
    for call in calls:
        call()
    turns, until = 0, time.perf_counter() + SECONDS_A_TURN * repeats
    while turns < repeats or time.perf_counter() < until:
        turns += 1
        for number, call in enumerate(calls):
            start = time.perf_counter()
            call()
            least[number] = min(least[number], time.perf_counter() - start)
    return least


def row(work, ratio, target=None, note="", *, at_most=False):
    verdict = "" if target is None else "met" if (ratio <= target if at_most else ratio >= target) else "MISSED"
    goal = "" if target is None else f"{'<=' if at_most else '>='} {target:g}x"
    print(f"{work:<62} {ratio:7.2f}x  {goal:<8} {verdict:<6}  {note}", flush=True)
