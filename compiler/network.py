"""A model that is nothing but tables, as UAI and BIF files hold them."""

from __future__ import annotations

from dataclasses import dataclass

from fgc.base.arrays import Array
from fgc.compiler.schema import Label


@dataclass(frozen=True)
class Network:
    """Factor f is over the variables `scope[start[f]:start[f + 1]]`, which may be none.

    Its table is `log_values[table_start[f]:table_start[f + 1]]`, the last variable changing fastest; zero is -inf.
    If `bayesian`, each table is the distribution of its last variable given the others.
    """

    names: tuple[str, ...]
    labels: tuple[tuple[Label, ...] | range, ...]  # for each variable
    start: Array  # int64
    scope: Array  # int64
    table_start: Array  # int64
    log_values: Array  # float64
    bayesian: bool = False
