"""A program's terms and their kernels: all that is worked out once, before any data."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fgc.compiler import ir
from fgc.compiler.emit.module import Kernels, emit
from fgc.compiler.emit.recipe import Recipe
from fgc.compiler.ir.derived import lowered
from fgc.compiler.ir.program import Factor, Program
from fgc.compiler.ir.terms import split

if TYPE_CHECKING:
    from fgc.compiler.schedule.plates import Schedule

_COLUMNS = ("data", "child", "bounds", "items", "amounts", "scored")  # the nodes that stand for a batch's arrays


class Compiled:
    """A program's factors, split into terms, with their recipes and schedules.

    Given `factors`, it stands for their sum in place of the program's, and numpy fills its tables.
    """

    def __init__(self, program: Program, factors: Iterable[Factor] | None = None) -> None:
        self.program, self.is_model = program, factors is None
        self.factors = program.factors if factors is None else tuple(factors)
        scored, self.derivations = lowered(self.factors) if self.is_model else (self.factors, ())
        self.terms = terms = [term for factor in scored for term in split(factor)]
        self.recipes = [Recipe(term) for term in terms if not term.is_global]
        self.schedules: dict[object, Schedule | str] = {}  # by what is observed and written out; or why there is none
        self.global_terms = [term for term in terms if term.is_global]

    @cached_property
    def is_regression(self) -> bool:
        """Whether the variables are independent given the data, each with scores that are linear in dense weights."""
        program = self.program
        if self.global_terms or program.network or program.children or program.densities or not program.is_linear:
            return False
        dense = not any(weight.sparse or weight.text_axes for weight in program.weights.values())
        return self.is_model and dense and all(recipe.own or not recipe.slots for recipe in self.recipes)

    @cached_property
    def only_kernels_read_data(self) -> bool:
        """Whether the data are just arrays of numbers that kernels read, so that the sizes alone give the graph."""
        others = [part for term in self.global_terms for part in (*term.steps, *term.parts)]
        for recipe in self.recipes:
            others += [*recipe.outer, *recipe.cells, *filter(None, [recipe.scale])]
            others += [node for node in recipe.inputs if node.op != "data" or node.type == ir.TEXT]
        if (roles := {field.role for field in self.program.schema.fields.values()}) <= {"var"}:
            return True
        read = any(part.op in _COLUMNS for node in others for part in node.walk())
        return not (read or self.derivations or "observed" in roles)

    @cached_property
    def _emitted(self) -> tuple[str, list[Kernels]]:
        return emit(self.recipes)

    @property
    def source(self) -> str:
        return self._emitted[0]

    @property
    def kernels(self) -> list[Kernels]:
        """One for each recipe."""
        return self._emitted[1]

    @cached_property
    def module(self) -> Any:
        from fgc.base import jit

        return jit.load(self.source)

    @cached_property
    def second_derivatives(self) -> tuple[Any, list[Kernels]]:
        """(the module, each recipe's kernels) of "push" and "curve"."""
        from fgc.base import jit

        source, kernels = emit(self.recipes, second=True)
        return jit.load(source) if any(kernels) else None, kernels
