import types

import numpy as np
import pytest

from fgc.compiler import ir


def _add_row(target, to, source, at, coefficient, count):
    assert 0 <= to <= len(target) - count and 0 <= at <= len(source) - count
    target[to : to + count] += coefficient * source[at : at + count]


def interpret(source):
    """An emitted module as plain Python."""
    module = types.ModuleType("interpreted")
    module.kernel, module.add_row = np.errstate(all="ignore"), _add_row
    module.sum_row = lambda _, *arguments: _add_row(*arguments)
    module.fetch_ahead = module.nothing_pending = module.settle = lambda *_: None
    vars(module).update({name: ir.FUNCTIONS[name] for name in ir.SPECIAL})
    module.entry = lambda column, k: column[min(k, len(column) - 1)]
    exec("\n".join(line for line in source.splitlines() if not line.startswith("from fgc")), vars(module))
    return module


@pytest.fixture(scope="module")
def interpreted():
    """Emitted kernels run uncompiled, for a module of tests that tries many small models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fgc.base.jit.load", interpret)
        yield
