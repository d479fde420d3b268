"""The options of what follows a fit, checked once, whether they come from Python, a .fg file or a command line."""

from __future__ import annotations

from collections.abc import Mapping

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
