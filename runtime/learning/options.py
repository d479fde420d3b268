"""The options of `fit`, checked once, whether they come from Python, a .fg file or a command line."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fgc.base.errors import OptionError
from fgc.compiler.schema import as_subscript
from fgc.runtime.core import options, reading
from fgc.runtime.core.options import Reader, checked, one_of, real, whole
from fgc.runtime.learning import example_weights
from fgc.runtime.learning.example_weights import Given

Strength = float | Mapping[str, float]  # of a penalty: for all weights, or by name


@dataclass(frozen=True)
class FitOptions:
    """`None` leaves the choice to the learner. Values from a user go through `FitOptions.of`."""

    objective: str = "likelihood"
    method: str = "auto"
    blocks: str = "auto"
    chains: int | None = None
    sweeps: int | None = None  # for each gradient
    device: str = "cpu"
    l2: Strength | None = None
    l1: Strength | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)  # by weight or entry: numbers, or None for those that it has
    example_weights: Given = None
    min_count: float = 0.0
    iterations: int | None = None
    restarts: int | None = None
    tol: float | None = None
    batch_size: int | None = None
    validation: Any = None
    patience: int = 10
    checkpoint: str | None = None
    memory: int = options.Options.memory
    seed: int = field(default_factory=lambda: secrets.randbits(32))
    threads: int | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)  # the options that `data.read` takes
    client: Any = None

    @classmethod
    def of(cls, /, **given: Any) -> FitOptions:
        own, others = reading.split(given)
        return cls(**checked(others, READERS), reading=own)


def _strength(name: str, value: Any) -> Strength:
    if isinstance(value, Mapping):
        return {str(key): real(zero=True)(f"{name}[{key}]", number) for key, number in value.items()}
    return float(real(zero=True)(name, value))


def _fixed(name: str, value: Any) -> dict[str, Any]:
    """A list of names keeps their present values. A mapping from labels becomes one item for each entry."""
    if isinstance(value, str | list | tuple | set | frozenset):
        value = dict.fromkeys([value] if isinstance(value, str) else map(str, value))
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise OptionError(f"`{name}` gives values by name, not `{value}`", hint='as in `{"sd": 1, "move[0, 1]": 0.1}`')
    found = {}
    for key, given in value.items():
        if not isinstance(given, Mapping):
            found[key.strip()] = given
            continue
        opened = f"{key.rstrip()[:-1]}, " if key.rstrip().endswith("]") else f"{key}["
        for labels, inner in given.items():
            subscripts = ", ".join(map(as_subscript, labels if isinstance(labels, tuple) else [labels]))
            found |= _fixed(name, {f"{opened}{subscripts}]": inner})
    return found


def level(name: str, value: Any) -> float:
    if not (found := float(real(zero=False)(name, value))) < 1:
        raise OptionError(f"`{name}` must lie between 0 and 1, not `{value}`", hint="0.9 gives intervals that hold 90%")
    return found


def _saved_model(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).lower().endswith(".fgm"):
        raise OptionError(f"`{name}` must be the path of a .fgm file, not `{value}`")
    return str(os.fspath(value))


METHODS = {  # the inference that each objective can have inside
    "likelihood": ("auto", "exact", "pruning", "gibbs", "meanfield", "bp", "minibucket"),
    "pseudolikelihood": ("auto", "exact"),
    "ssvm": ("auto", "exact", "graphcut", "trws", "anneal", "icm", "gibbs", "meanfield", "bp", "minibucket"),
}
SAMPLERS = ("gibbs", "pruning")  # whose gradients are noisy, and come without a value
PATHS = ("example_weights", "validation", "checkpoint")  # the options that may name a file
READERS: Mapping[str, Reader] = {
    "objective": one_of(*METHODS),
    "method": one_of(*dict.fromkeys(method for methods in METHODS.values() for method in methods)),
    **{name: options.READERS[name] for name in ("blocks", "chains", "sweeps", "device")},
    "l2": _strength,
    "l1": _strength,
    "fixed": _fixed,
    "example_weights": example_weights.read,
    "min_count": real(zero=True),
    "iterations": whole(0),
    "restarts": whole(1),
    "batch_size": whole(1),
    "validation": lambda _, value: value,
    "patience": whole(1),
    "checkpoint": _saved_model,
    **reading.READERS,
    "client": options.READERS["client"],
    **{name: options.READERS[name] for name in ("tol", "memory", "seed", "threads")},
}
SUMMARY_READERS: Mapping[str, Reader] = {
    "objective": one_of("likelihood", "pseudolikelihood"),
    "method": one_of("auto", "exact", "gibbs", "tempering"),
    "observations": real(zero=False),
    "level": level,
    "robust": reading.READERS["regroup"],
    "example_weights": example_weights.read,
    **{name: options.READERS[name] for name in ("chains", "sweeps", "time", "memory", "seed", "threads")},
    **reading.READERS,
}
