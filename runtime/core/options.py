"""The options of a query, checked once, whether they come from Python, a .fg file or a command line."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fgc.base.errors import OptionError, listing, nearest
from fgc.base.extras import optional
from fgc.base.records import changed
from fgc.runtime.core.methods import NAMES

METHODS = ("auto", *NAMES)
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}

Reader = Callable[[str, Any], Any]  # (the option's name, its value as given) -> its value


def _fresh_seed() -> int:
    return int.from_bytes(os.urandom(4))


@dataclass(frozen=True)
class Options:
    """`None` leaves the choice to the planner. Values from a user go through `Options.of`."""

    method: str = "auto"
    time: float = 10.0  # seconds
    memory: int = 4 * 2**30  # bytes
    seed: int = field(default_factory=_fresh_seed)
    threads: int | None = None
    chains: int | None = None
    sweeps: int | None = None
    burn: int | None = None
    thin: int | None = None
    iterations: int | None = None
    tol: float | None = None
    blocks: str = "auto"
    device: str = "cpu"
    client: Any = None

    @classmethod
    def of(cls, /, **given: Any) -> Options:
        options = changed(_DEFAULTS, seed=_fresh_seed())
        return changed(options, **checked(given, READERS)) if given else options


_DEFAULTS = Options()


def checked(given: Mapping[str, Any], readers: Mapping[str, Reader]) -> dict[str, Any]:
    """Each given option through its reader. `None` stands for the default, and is left out."""
    for name in given:
        if name not in readers:
            hint = nearest(name, readers) or f"the options are {listing(readers, len(readers))}"
            raise OptionError(f"unknown option `{name}`", hint=hint)
    return {name: readers[name](name, value) for name, value in given.items() if value is not None}


def one_of(*words: str) -> Reader:
    def read(name: str, value: Any) -> str:
        if isinstance(value, str) and value.strip().lower() in words:
            return value.strip().lower()
        hint = nearest(str(value), words) or f"it is one of {listing(words, len(words))}"
        raise OptionError(f"`{value}` is not a value of the option `{name}`", hint=hint)

    return read


def whole(least: int, most: int = 2**40) -> Reader:
    def read(name: str, value: Any) -> int:
        number = _number(value)
        if not (least <= number <= most and number == int(number)):
            extent = f"from {least} to {most:,}" if number > most else f"of at least {least}"
            raise OptionError(f"`{name}` must be a whole number {extent}, not `{value}`")
        return int(number)

    return read


def real(*, zero: bool) -> Reader:
    def read(name: str, value: Any) -> float:
        number = _number(value)
        if not (0 <= number < 1e300 and (zero or number > 0)):
            raise OptionError(f"`{name}` must be a finite number {'of at least' if zero else 'above'} 0, not `{value}`")
        return float(number)

    return read


def _bytes(name: str, value: Any) -> int:
    number = _number(value)
    if isinstance(value, str) and (match := re.fullmatch(r"(.*?)(?:([kmgt])i?)?b?", value.strip().lower())):
        number = _number(match[1]) * _UNITS[match[2] or ""]
    if not 1 <= number < 2**62:
        raise OptionError(f'`{name}` must be a size such as "500MB" or "8GB", or a number of bytes, not `{value}`')
    return int(number)


def _client(name: str, value: Any) -> Any:
    if not isinstance(value, optional("distributed", "dask").Client) or value.asynchronous or value.status == "closed":
        hint = "give it `dask.distributed.Client(ADDRESS)`; on the command line, use `--scheduler ADDRESS`"
        raise OptionError(f"`{name}` must be an open, blocking Dask client, not `{value}`", hint=hint)
    return value


def _number(value: Any) -> float:
    """Whole numbers stay exact. NaN, which fails every comparison, stands for anything that is not a number."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return math.nan
    whole_number = isinstance(value, numbers.Integral) or (isinstance(value, str) and value.strip().isdecimal())
    try:
        return int(value) if whole_number else float(value)  # type: ignore[arg-type]
    except ValueError:
        return math.nan


READERS: Mapping[str, Reader] = {
    "method": one_of(*METHODS),
    "time": real(zero=False),
    "memory": _bytes,
    "seed": whole(0, 2**64 - 1),
    "threads": whole(1, 4096),
    "chains": whole(1, 2**20),
    "sweeps": whole(1),
    "burn": whole(0),
    "thin": whole(1),
    "iterations": whole(1),
    "tol": real(zero=True),
    "blocks": one_of("auto", "single", "trees"),
    "device": one_of("cpu", "cuda"),
    "client": _client,
}
