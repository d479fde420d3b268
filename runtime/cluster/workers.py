"""A cluster as the driver uses it: one future for each worker, and tasks that run where their future lies.

Places are preferences, never demands, so that the work of a worker that dies goes to another.
"""

from __future__ import annotations

import asyncio
import copy
import importlib
import os
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np

from fgc.base.errors import Error, LimitError, OptionError, amount, caller_level
from fgc.base.extras import optional
from fgc.base.team import Team, all_cores
from fgc.runtime.cluster import memory, tasks

cloudpickle, dask, distributed = (optional(name, "dask") for name in ("cloudpickle", "dask", "distributed"))

Client: TypeAlias = Any
Future: TypeAlias = Any
Function = Callable[..., Any]

_PATIENCE = 30  # seconds, for a scheduler to answer and for its first worker to come
FAN = 4  # of the trees that carry weights out and gradients back
_POLL = 1.0  # seconds of waiting for a task, after which the scheduler is asked what holds it up
_PAUSED_POLLS = 10  # for a paused worker to free memory and resume
_MORE_MEMORY = "add workers, or raise their --memory-limit"
_LARGE_GRAPH = "Sending large graph"  # Dask's advice is to scatter, but it cannot rebuild what was scattered


def connect(address: str) -> Client:
    try:
        return distributed.Client(address, set_as_default=False, timeout=_PATIENCE)
    except (OSError, ValueError) as error:
        raise OptionError(f"no Dask scheduler answers at `{address}`", hint=str(error)) from None


@contextmanager
def local(count: int) -> Iterator[Client]:
    """Worker processes that share this machine's cores, and listen on its loopback only."""
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        "threads_per_worker": max(all_cores() // count, 1),
        "memory_limit": 0,
        "silence_logs": 50,  # errors reach the driver
        "preload": ["import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"],  # and Ctrl-C is the driver's
    }
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),  # only a dashboard would read it
        distributed.LocalCluster(n_workers=count, **settings) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def team(threads: int | None) -> Team:
    """A worker's team. Unless told otherwise, it has the threads that the worker was started with."""
    memory.keep_freed()
    return Team(threads or distributed.get_worker().state.nthreads)


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker:
        hint = f"they may have run out of memory: {_MORE_MEMORY}"
        raise LimitError("one share of the work killed each worker that took it up", hint=hint) from None
    except (CancelledError, distributed.client.ClosedClientError, distributed.comm.CommClosedError) as error:
        raise Error("the cluster was lost, or the work was cancelled", hint=str(error) or None) from None


class Workers:
    """The workers that a client has now. They must all have this process's version of fgc."""

    def __init__(self, client: Client) -> None:
        def installed() -> str | None:  # pickled by value, since the worker may have no fgc to find it in
            return importlib.import_module("fgc").__version__ if find_spec("fgc") else None

        self.client, self._version = client, tasks.version()
        try:
            if not client.nthreads():  # which, unlike the wait, counts paused workers
                client.wait_for_workers(1, _PATIENCE)
        except TimeoutError:
            raise OptionError("the cluster has no workers", hint="start some with `dask worker ADDRESS`") from None
        versions = client.run(installed, on_error="ignore")
        for address in (address for address in versions if versions[address] != self._version):
            raise tasks.other_version(f"the worker at {address}", versions[address], self._version)
        self.addresses: list[str] = sorted(versions)

    def __len__(self) -> int:
        return max(len(self.addresses), 1)

    def start(self, number: int, function: Function, *inputs: Future) -> Future:
        """`function(*inputs)` on that worker. The result must pickle."""
        return self._submit(tasks.run, self._packed(function), *inputs, on=self.addresses[number : number + 1])

    def send(self, value: Any, number: int = 0) -> Future:
        """The value, on that worker; others fetch it from there."""
        return self._submit(
            tasks.Resident, self._packed(partial(tasks.same, value)), on=self.addresses[number : number + 1]
        )

    def keep(self, functions: Function | Sequence[Function], held: Sequence[Future], *shared: Future) -> list[Future]:
        """`function(each, *shared)` where each lies, once it is needed. It stays there, and may be changed there."""
        return self._each(tasks.Resident, functions, held, shared)

    def ask(self, functions: Function | Sequence[Function], held: Sequence[Future], *shared: Future) -> list[Any]:
        """`function(each, *shared)` where each lies, brought here in order. So are its warnings, each once."""
        answers = [pickle.loads(each) for each in self._gather(self._each(tasks.answer, functions, held, shared))]
        for message, category in dict.fromkeys(warning for _, caught in answers for warning in caught):
            warnings.warn(message, category, caller_level())
        return [result for result, _ in answers]

    def reduce(self, function: Function, held: Sequence[Future], value: Any, add: Function) -> Any:
        """`function(each, value)` where each lies, combined by `add(*results)`.

        The value goes out and the results come back along trees, so the driver sends one and receives one. The trees
        depend only on the number of futures, and so does the order of a sum.
        """
        homes, packed, adding = self._homes(held), self._packed(function), self._packed(add)
        copies = [self._submit(tasks.Resident, self._packed(partial(tasks.same, value)), on=homes[0])]
        for k in range(1, -(-(len(held) - 1) // FAN)):
            copies.append(self.client.submit(tasks.same, copies[(k - 1) // FAN], pure=False, **_at(homes[k])))
        # A worker that passes a copy on reads that one, so that it never does its own long work first.
        level = leaves = [
            self._submit(tasks.run, packed, each, copies[k if k < len(copies) else (k - 1) // FAN], on=homes[k])
            for k, each in enumerate(held)
        ]
        while len(level) > 1:
            firsts = range(0, len(level), FAN)
            level = [self._submit(tasks.run, adding, *level[k : k + FAN], on=homes[k]) for k in firsts]
            homes = homes[::FAN]
        return self._gather(level, leaves)[0]

    def _each(
        self, kind: Function, functions: Function | Sequence[Function], held: Sequence[Future], shared: Sequence[Future]
    ) -> list[Future]:
        packed = [self._packed(functions)] * len(held) if callable(functions) else map(self._packed, functions)
        each = zip(packed, held, self._homes(held), strict=True)
        return [self._submit(kind, function, future, *shared, on=home) for function, future, home in each]

    @_talking()
    def _homes(self, held: Sequence[Future]) -> list[list[str]]:
        for future in (future for future in held if not future.done()):
            self._error(future)
        holders = self.client.who_has(held)
        return [list(holders.get(future.key, ())) for future in held]

    @staticmethod
    def _packed(function: Function) -> Any:
        """Dask neither looks into an array nor copies it."""
        return np.frombuffer(cloudpickle.dumps(function, 5), np.uint8)

    @_talking()
    def _submit(self, kind: Function, *task: Any, on: Sequence[str]) -> Future:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _LARGE_GRAPH)
            key = f"{tasks.PREFIX}{os.urandom(16).hex()}"
            return self.client.submit(kind, self._version, *task, key=key, **_at(on))

    @_talking()
    def _gather(self, futures: Sequence[Future], causes: Sequence[Future] = ()) -> list[Any]:
        """The futures' results. Of several errors, the first in order is raised, as in one process."""
        if any(self._error(future) for future in futures):
            for future in (*causes, *futures):
                # A copy: the client keeps the original while the future lives, and its traceback would keep the future.
                if error := self._error(future):
                    raise copy.copy(error).with_traceback(future.traceback())
        return list(self.client.gather(futures))

    def _error(self, future: Future) -> BaseException | None:
        """Waits for the task, and fetches no result. Unlike `gather`, this takes Ctrl-C quietly."""
        polls = 0
        while True:
            if outcome := self.client.sync(_outcome, future, _POLL):
                error: BaseException | None = outcome[0]
                return error
            paused = self.client.run_on_scheduler(tasks.unblock)
            polls = polls + 1 if paused else 0
            if polls >= _PAUSED_POLLS:
                address, used, limit = paused[0]
                message = f"Dask has paused the worker at {address}, which uses {amount(used)} of its {amount(limit)}"
                raise LimitError(f"{message} of memory", hint=f"restart it with `client.restart()`, or {_MORE_MEMORY}")


async def _outcome(future: Future, seconds: float) -> list[BaseException | None]:
    """A list of the task's error or None, which is empty if the task does not end in so many seconds.

    Dask's own timeout raises an error in a reference cycle. Its traceback would keep our callers' futures, and so the
    workers' memory, until the next garbage collection.
    """
    waiting = asyncio.ensure_future(future.exception())
    done, _ = await asyncio.wait([waiting], timeout=seconds)
    waiting.cancel()
    return [each.result() for each in done]


def _at(addresses: Sequence[str]) -> dict[str, Any]:
    return {"workers": addresses, "allow_other_workers": True} if addresses else {}
