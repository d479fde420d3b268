"""What a model holds: a compiled program and its parameters. `Model` adds the methods, which call down to this."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from fgc.base.errors import DataError, ModelWarning, caller_level, listing, nearest
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.ir.program import Program
from fgc.compiler.network import Network
from fgc.compiler.schema import Axis
from fgc.runtime.core.options import whole
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.learning.example_weights import Given
from fgc.runtime.learning.record import Training

if TYPE_CHECKING:
    from fgc.runtime.data.binder import Binder
    from fgc.runtime.learning.prediction import Predictor
    from fgc.runtime.queries.plan_cache import Shapes

M = TypeVar("M", bound="ModelState")


@dataclass(frozen=True, eq=False, repr=False)
class ModelState:
    _compiled: Compiled
    _parameters: Parameters = field(default_factory=Parameters)
    _consts: Mapping[str, Any] = field(default_factory=dict)  # as the caller overrode them
    training: Training | None = None  # of the fit that gave these weights
    _example_weights: Given = None  # of that fit. Numbers are not saved

    @classmethod
    def of(cls, program: Program, consts: Mapping[str, Any] | None = None) -> Self:
        given = consts or {}
        sizes = {name: whole(0)(name, given[name]) for name in given if name in program.schema.sizes}
        overridden = {
            name: program.constants[name] for name in given if name in program.constants and name not in sizes
        }
        return cls(Compiled(program), Parameters(sizes=sizes), overridden)

    @property
    def _program(self) -> Program:
        return self._compiled.program

    def _warn_of_unset_weights(self) -> None:
        if unset := self._unset:
            meaning = "count as 0" if self._program.is_linear else "keep their start values"
            message = f"these weights were never fitted or set, and {meaning}: {listing(unset)}"
            warnings.warn(message, ModelWarning, caller_level())

    @cached_property
    def _unset(self) -> list[str]:
        return self._parameters.unset(self._program)

    @cached_property
    def _shapes(self) -> Shapes:
        from fgc.runtime.queries.plan_cache import Shapes

        return Shapes(self._compiled, self._parameters)

    @cached_property
    def _predictor(self) -> Predictor:
        from fgc.runtime.learning.prediction import Predictor

        return Predictor(self._compiled, self._parameters)

    @cached_property
    def _binder(self) -> Binder:
        from fgc.runtime.data.binder import Binder

        return Binder(self._program.schema, self._parameters.domains, self._parameters.sizes)

    @cached_property
    def _examples(self) -> dict[Any, Any]:
        """What `Example.shared` keeps."""
        return {}

    @property
    def _network(self) -> Network | None:
        """The program's, with the present tables."""
        program, values = self._program, self._parameters.values
        if not (program.network and values):
            return program.network
        return program.network.with_tables(np.asarray(values.get(n, w.start)) for n, w in program.weights.items())


def axis_named(program: Program, name: str) -> Axis:
    fields = program.schema.fields
    axis = fields[name].type if name in fields else program.axes.get(name)
    if not isinstance(axis, Axis):
        hint = f"it is `{axis}`" if axis else nearest(str(name), [*fields, *program.axes])
        raise DataError(
            f"`{name}` has no labels" if axis else f"the model has no variable, data or domain `{name}`", hint=hint
        )
    return axis
