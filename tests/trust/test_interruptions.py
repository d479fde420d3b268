"""Ctrl-C and a shortage of threads, at the places where they were lost or ended in a traceback."""

import signal
import threading
import time

import pytest
from numba.core.compiler_lock import global_compiler_lock

import fgc
from fgc.base.team import Team

CALLBACK = "import signal\nsignal.raise_signal(signal.SIGINT)\nreturned.append(True)"


def test_ctrl_c_in_a_callback_of_llvm_s_arrives_after_it():
    Team()
    before, returned = signal.signal(signal.SIGINT, signal.default_int_handler), []
    try:
        with pytest.raises(KeyboardInterrupt), global_compiler_lock:
            exec(CALLBACK, {"__name__": "llvmlite.binding.ffi", "returned": returned})
            for _ in range(3000):
                time.sleep(0.01)
        assert returned and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_threads_that_cannot_start_are_a_limit(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(fgc.LimitError, match="lower `threads`"):
        Team(2).map(abs, [1, 2])
