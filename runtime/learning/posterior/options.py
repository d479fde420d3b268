"""The options of `sample_weights`, checked once, whether they come from Python, a .fg file or a command line."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fgc.base.errors import OptionError
from fgc.runtime.core import reading
from fgc.runtime.core.options import Reader, checked, one_of, real, whole
from fgc.runtime.learning import options as fitting


@dataclass(frozen=True)
class DrawOptions:
    fit: fitting.FitOptions  # how the examples are read and weighed, and their likelihood found
    draws: int = 1000  # of each chain
    warmup: int = 500
    chains: int = 4
    target_accept: float = 0.8

    @classmethod
    def of(cls, /, **given: Any) -> DrawOptions:
        read, others = reading.split(given)
        values = checked(others, READERS)
        own = {name: values.pop(name) for name in OWN if name in values}
        return cls(fitting.FitOptions(**values, reading=read), **own)


def _share(name: str, value: Any) -> float:
    if (number := float(real(zero=False)(name, value))) >= 1:
        raise OptionError(f"`{name}` must be between 0 and 1, not `{value}`")
    return number


OWN: Mapping[str, Reader] = {"draws": whole(4), "warmup": whole(10), "chains": whole(1, 1024), "target_accept": _share}
READERS: Mapping[str, Reader] = {
    **OWN,
    "method": one_of("auto", "exact"),
    **{name: fitting.READERS[name] for name in ("fixed", "example_weights", "memory", "seed", "threads")},
    **reading.READERS,
}
