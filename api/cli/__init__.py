"""The `fgc` command. Exit codes: 0; 1 for a fault in the model or the data; 2 for wrong usage."""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

from fgc.base import files
from fgc.base.errors import Error, OptionError
from fgc.cli.arguments import parse
from fgc.runtime.core.options import whole

_MOST_WORKERS = 256


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours. A third of a short one would go on collecting what imports leave alive
        gc.set_threshold(500_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe or a file gets UTF-8, as every file that fgc writes does. A terminal shows what it can.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        with warnings.catch_warnings(), files.protecting_inputs():
            warnings.showwarning = _show_warning
            arguments = parse(sys.argv[1:] if argv is None else argv)
            from fgc.cli import actions

            for output in filter(None, map(vars(arguments).get, ("output", "plot", "draw"))):
                files.note_output(output)
            with _cluster(arguments) as arguments.client:
                getattr(actions, arguments.action)(arguments)
            sys.stdout.flush()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    except MemoryError:
        print("error: the machine ran out of memory\n  = a lower `memory` trades it for time", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except OSError as error:  # of standard output: a closed pipe, or a full disk
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print(f"error: {error.strerror or error}", file=sys.stderr)
        return 1
    return 0


def _cluster(arguments: Namespace) -> AbstractContextManager[Any]:
    """A Dask client, if the flags ask for one."""
    if arguments.scheduler is None and arguments.workers is None:
        return nullcontext()
    from fgc.runtime.cluster import workers

    if arguments.scheduler is not None:
        return closing(workers.connect(arguments.scheduler))
    return workers.local(whole(1, _MOST_WORKERS)("--workers", arguments.workers))


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
