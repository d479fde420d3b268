"""The options of what follows a fit, checked once, whether they come from Python, a .fg file or a command line."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fgc.base.errors import OptionError
from fgc.runtime.core import options, reading
from fgc.runtime.core.options import Reader, one_of, whole
from fgc.runtime.learning import options as fitting

_SHARED = {name: options.READERS[name] for name in ("time", "memory", "seed", "threads")}
SIMULATE_READERS: Mapping[str, Reader] = {
    "complete": reading.READERS["regroup"],
    **{name: options.READERS[name] for name in ("method", "chains", "sweeps", "burn")},
    **_SHARED,
}
CHECK_READERS: Mapping[str, Reader] = {"method": one_of("auto", "exact"), **_SHARED}  # of residuals and components
COMPARE_READERS: Mapping[str, Reader] = {
    "bootstrap": whole(0, 10**6),
    "observations": fitting.SUMMARY_READERS["observations"],
    **{name: read for name, read in fitting.READERS.items() if name not in ("checkpoint", "client", "validation")},
}


def _texts(name: str, value: Any) -> list[str]:
    found = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in found):
        raise OptionError(f"`{name}` is a string or a list of them, not `{value}`")
    return found


def _lists(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise OptionError(f"`{name}` gives values by name, not `{value}`", hint='as in `{K: [1, 2]}` or `{K: "1..5"}`')
    return dict(value)


# By verb, with the options that stand for arguments and further calls in Python.
COMMAND_READERS: Mapping[str, Mapping[str, Reader]] = {
    "summary": {
        **fitting.SUMMARY_READERS,
        "of": _texts,
        "over": _lists,
        "profile": _texts,
        "covariance": reading.READERS["regroup"],
    },
    "simulate": SIMULATE_READERS,
    **{verb: {**CHECK_READERS, "target": lambda _, value: str(value)} for verb in ("residuals", "components")},
    "compare": {**COMPARE_READERS, "set": _lists},
}
