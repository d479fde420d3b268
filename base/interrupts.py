"""Ctrl-C while numba compiles.

Python takes a signal in the next Python code that it runs. After a long call into LLVM that is one of llvmlite's
callbacks or finalisers, where an exception is printed and dropped. So there the signal is put off, and sent again.
"""

from __future__ import annotations

import _thread
import signal
import threading
import traceback
from types import FrameType
from typing import Any

from numba.core import event

_DELAY = 0.01  # seconds


class _Relay(event.Listener):  # type: ignore[misc]
    """A handler of Ctrl-C that stands before the main thread's own while that thread holds the compiler's lock."""

    def __init__(self) -> None:
        self._depth, self._handler = 0, signal.default_int_handler

    def on_start(self, _: object) -> None:
        if threading.current_thread() is threading.main_thread():
            handler: Any = signal.getsignal(signal.SIGINT)
            if handler != self._take:
                self._depth = 0
                if callable(handler):
                    self._handler = handler
                    signal.signal(signal.SIGINT, self._take)
            self._depth += 1

    def on_end(self, _: object) -> None:
        if threading.current_thread() is threading.main_thread():
            self._depth -= 1
            if not self._depth and signal.getsignal(signal.SIGINT) == self._take:
                signal.signal(signal.SIGINT, self._handler)

    def _take(self, number: int, frame: FrameType | None) -> None:
        modules = (caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame))
        if any(name.startswith("llvmlite.binding") for name in modules):
            threading.Timer(_DELAY, _thread.interrupt_main).start()
        else:
            self._handler(number, frame)


def relay() -> None:
    """Installs the relay of Ctrl-C for the rest of the process."""
    event.register("numba:compiler_lock", _Relay())
