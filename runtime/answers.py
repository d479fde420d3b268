"""What the queries of `inference` return. States are positions among those that the problem's graph leaves."""

from __future__ import annotations

from dataclasses import dataclass

from fgc.base.arrays import Array
from fgc.runtime.report import Report


@dataclass(frozen=True, eq=False)
class Marginals:
    mu: Array  # laid out as theta, and valid at the variables' own entries
    report: Report


@dataclass(frozen=True, eq=False)
class Tables:
    values: Array
    report: Report


@dataclass(frozen=True, eq=False)
class Estimate:
    """`lower` and `upper` always hold; they are not a confidence interval."""

    value: float
    lower: float | None
    upper: float | None
    stderr: float | None
    report: Report


@dataclass(frozen=True, eq=False)
class Values:
    values: Array  # [examples]
    report: Report


@dataclass(frozen=True, eq=False)
class Decoded:
    states: Array
    score: float
    report: Report


@dataclass(frozen=True, eq=False)
class Draws:
    states: Array  # [draws, variables]
    report: Report
