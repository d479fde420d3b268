import gc
import operator
import types
from collections import Counter
from functools import partial

import numpy as np
import pytest

from fgc.base.scalars import FAINT
from fgc.compiler import ir


def _add_row(target, to, source, at, coefficient, count):
    assert 0 <= to <= len(target) - count and 0 <= at <= len(source) - count
    target[to : to + count] += coefficient * source[at : at + count]


def _product(plus, times, adds, out, out_row, a, a_row, a_step, b, b_row, rows, inner, columns):
    m, i, j = np.ix_(range(rows), range(inner), range(columns))
    terms, places = times(a[m * a_row + i * a_step], b[i * b_row + j]), (m * out_row + j)[:, 0]
    out[places] = plus.reduce(terms, axis=1) + (out[places] if adds else 0)


def _smooth(back, alpha, stride, table, ratio, count):
    square = table[: count * count].reshape(count, count)
    back[:count] = square @ ratio[:count]
    square *= np.outer(alpha[: count * stride : stride], ratio[:count])


def _uniform(streams, stream):
    streams[stream] = (int(streams[stream]) * 6364136223846793005 + 1442695040888963407) % 2**64
    return ((int(streams[stream]) >> 12) + 0.5) / 2**52


def _width(lanes):
    def load(array, at):
        assert 0 <= at <= len(array) - lanes
        return array[at : at + lanes].copy()

    return partial(np.full, lanes), load, None


_SIMD = types.SimpleNamespace(
    width=_width,
    store=lambda array, at, vector: operator.setitem(array, slice(at, at + len(vector)), vector),
    maximum=lambda x, y: np.where(x > y, x, y),
    are_numbers=lambda vector, count: not np.isnan(vector[:count]).any(),
    prefetch=lambda *_: None,
    select=np.where,
    decay=np.exp,
    log=np.log,
)


def interpret(source):
    """An emitted module as plain Python."""
    module = types.ModuleType("interpreted")
    module.kernel, module.add_row = np.errstate(all="ignore"), _add_row
    module.add_constant_row = _add_row
    module.sum_row = lambda _, *arguments: _add_row(*arguments)
    module.fetch_ahead = module.fetch_row = module.nothing_pending = module.settle = lambda *_: None
    vars(module).update({name: ir.FUNCTIONS[name] for name in ir.SPECIAL})
    module.emitted_kernel, module.pointer = np.errstate(all="ignore"), lambda array, at: array[at:]
    module.registers, module.plus, module.higher = lambda count: np.full(count, np.nan), operator.add, np.fmax
    module.exp, module.decay, module.log, module.stopped = np.exp, np.exp, np.log, lambda stop: stop[0]
    module.accrue, module.log1p = operator.add, np.log1p
    module.faint_product = lambda x, y: max(x * y, FAINT) if x > 0 and y > 0 else 0.0
    module.math, module.uniform, module.simd = np, _uniform, _SIMD
    module.sum_product, module.add_product = (partial(_product, np.add, np.multiply, adds) for adds in (False, True))
    module.max_sum, module.smooth = partial(_product, np.maximum, np.add, False), _smooth
    module.entry = lambda column, k: column[min(k, len(column) - 1)]
    exec(
        "\n".join(line for line in source.splitlines() if not line.startswith(("from fgc", "import math"))),
        vars(module),
    )
    return module


@pytest.fixture(scope="session")
def interpreted():
    """Emitted kernels run uncompiled in a test that asks for this, as one that tries many small models should."""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A patch in the fixture itself would outlast its test, or else miss the fixtures of wider scope."""
    with pytest.MonkeyPatch.context() as patch:
        if "interpreted" in item.fixturenames:
            patch.setattr("fgc.base.jit.load", interpret)
        return (yield)


@pytest.fixture(autouse=True, scope="module")
def _settled_heap():
    """What imports and earlier files leave alive is not searched for garbage again."""
    gc.collect()
    gc.freeze()


# Files that take long for their few tests. A worker that began one of them last would finish alone.
_FIRST = [
    "manual",
    "structured_studies",
    "examples",
    "cluster_fitting",
    "schedules",
    "after_a_fit",
    "starts",
    "studies",
]


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would hand out files by their counts of tests


def pytest_collection_modifyitems(items):
    """After those, the files that have the most tests."""
    counts, rank = Counter(item.path for item in items), {f"test_{name}": k for k, name in enumerate(_FIRST)}
    items.sort(key=lambda item: (rank.get(item.path.stem, len(rank)), -counts[item.path], item.path))
