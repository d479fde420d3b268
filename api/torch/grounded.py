"""One call of the module on the ground graph of its batch: theta as a tensor, and the queries on it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fgc.base.arrays import AnyIntegers, Integers, Reals
from fgc.base.errors import ConvergenceWarning, LimitError
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.families import integrated
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.ir.program import Program
from fgc.compiler.problem import Problem
from fgc.runtime.core.options import Options
from fgc.runtime.exact.batches import ByName
from fgc.runtime.exact.routes import Router
from fgc.runtime.queries import inference
from fgc.torch import derivatives
from fgc.torch.batches import Padded
from fgc.torch.devices import on_host, selected, shared
from fgc.torch.partition import MeanScore, Partition, values
from fgc.torch.scores import Filler, differentiable

R = TypeVar("R")


class Grounds:
    """A program's forms, by the data that stay tensors. The last ground serves while shapes alone decide it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._compiled: dict[frozenset[str], tuple[Compiled, set[str], Router]] = {}
        self._last: tuple[object, Filler, Partition] | None = None

    def _form(self, names: frozenset[str]) -> tuple[Compiled, set[str], Router]:
        if names not in self._compiled:
            compiled, read_on_host = differentiable(self.program, names)
            self._compiled[names] = compiled, read_on_host, Router(compiled, {})
        return self._compiled[names]

    def router(self, names: frozenset[str]) -> Router:
        return self._form(names)[2]

    def of(self, given: Padded, names: frozenset[str], device: torch.device) -> tuple[Filler, Partition]:
        compiled, read_on_host, _ = self._form(names)
        shapes = [(name, given.tensors[name].shape) for name in given.named("data")]
        key = (names, device, given.count, shapes, [size.tolist() for size in given.sizes.values()])
        if read_on_host or self._last is None or self._last[0] != key:
            ground = Ground(compiled, given.batch("data", names - read_on_host), {})
            with torch.inference_mode(False):  # a later call may need to save the filler's tensors for backward
                filler = Filler(ground, {name: given.cells(name)[0] for name in names}, device)
            self._last = key, filler, Partition(ground)
        return self._last[1:]


@dataclass
class GroundCall:
    """Results are float64, on theta's device. States and beliefs are by variable, over its cells in all examples."""

    given: Padded
    filler: Filler
    partition: Partition
    tensors: Mapping[str, Tensor]  # the weights, and the data that stay tensors
    options: Options
    draws: int
    seed: Callable[[], int]
    exact: bool = True  # whether all results so far are

    def __post_init__(self) -> None:
        self.ground, self.theta = self.filler.ground, self.filler.theta(self.tensors)
        self.states = self.ground.layout.observed(self.given.batch("var"))[0]

    def nll(self) -> Tensor:
        program = self.ground.compiled.program
        if not (program.densities or program.is_directed):
            both = self._log_z(self.theta, [None, self.states])
            return both[0] - both[1]
        given = self._log_z(self.theta, [self.states])[0]
        if program.is_directed:
            return given.new_tensor(self.ground.directed_log_z()) - given
        integrated(program, self.ground.batch)  # refuses a Z that is an integral
        return self._log_z(self.filler.theta(self.tensors, densities=False), [None])[0] - given

    def log_z(self) -> Tensor:
        value = self._log_z(self.theta, [self.states])[0]
        if self.exact:
            return value
        return value - value.detach() + value.new_tensor(inference.log_z_each(self._problem, self._seeded).values)

    def marginals(self) -> dict[str, Tensor]:
        mu, layout = self._beliefs(), self.ground.layout
        return {name: mu[layout.own_scores(name)] for name in layout.fields}

    def _beliefs(self) -> Tensor:
        if engine := self.partition.exact(self.theta, self.states, self.options):
            mu, log_z = derivatives.beliefs(self.theta.to(engine.device), engine)
            derivatives.possible(log_z)
            return mu.to(self.theta.device)
        found = self._approximately(inference.marginals)
        self.exact = found.report.exact
        return self._constant(found.mu, "marginals have a derivative only where inference is exact")

    def entropy(self) -> Tensor:
        if engine := self.partition.exact(self.theta, self.states, self.options):
            log_z = derivatives.possible(engine.log_z(self.theta.detach().to(engine.device)))
            with suppress(LimitError):
                return derivatives.entropy(self.theta, engine, log_z)
        found = [inference.entropy(self._problem.of_example(e), self._seeded) for e in range(self.given.count)]
        self.exact = all(each.report.exact for each in found)
        message = "the entropy has a derivative only where variable elimination fits"
        return self._constant(np.array([each.value for each in found]), message)

    def map(self) -> ByName:
        found = None
        if self.theta.is_cuda and self.options.method in ("auto", "exact") and self.ground.circuit is None:
            with suppress(LimitError), selected(self.theta.device):
                problem = Problem(self.ground.graph.condition(self.states), shared(self.theta))
                found = inference.map(problem, replace(self.options, method="exact", device="cuda"))
        found = found or inference.map(self._problem, self._seeded)
        self.exact = bool(found.report.exact or found.report.proved)
        return self._by_variable(self._absolute(found.states))

    def sample(self, count: int) -> ByName:
        found = inference.sample(self._problem, count, self._seeded)
        self.exact = found.report.exact
        return self._by_variable(self._absolute(found.states))

    def top(self, count: int) -> tuple[ByName, Tensor]:
        """(states [count, cells], scores [count, examples]). Past an example's last they are -1 and -inf."""
        found, graph = inference.top_each(self._problem, count, self.options), self.ground.graph
        derivatives.possible(found.values[0])
        exists = np.zeros((count, graph.examples), bool)
        exists[: len(found.values)] = found.values > -np.inf
        states = self._absolute(np.resize(found.states, (count, graph.variables)))
        states = np.where(exists[:, graph.example], states, states[0])
        free = Problem(graph, np.zeros(0), self.ground.circuit)
        scores = values(self.theta, [MeanScore(free, row[None]) for row in states])
        scores = scores.masked_fill(torch.as_tensor(~exists, device=scores.device), -np.inf)
        return self._by_variable(np.where(exists[:, graph.example], states, -1)), scores

    def _log_z(self, theta: Tensor, evidence: list[Integers | None]) -> Tensor:
        found, exact = self.partition.log_z(theta, evidence, self.options, self._draw)
        self.exact &= exact
        derivatives.possible(on_host(found)[-1])
        return found

    def _draw(self, problem: Problem) -> AnyIntegers:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # a rough gradient will do
            return self._approximately(lambda p, options: inference.sample(p, self.draws, options), problem).states

    def _approximately(self, query: Callable[[Problem, Options], R], problem: Problem | None = None) -> R:
        """Runs an approximate query: on theta's GPU, unless the model has a global factor."""
        if not self.theta.is_cuda or self.ground.circuit is not None:
            return query(problem or self._problem, self._seeded)
        with selected(self.theta.device):
            return query(problem or self._problem, replace(self._seeded, device="cuda"))

    def _constant(self, value: Reals, message: str) -> Tensor:
        return derivatives.final(torch.as_tensor(value, device=self.theta.device), message, self.theta)

    def _by_variable(self, states: Integers) -> ByName:
        return {name: states[..., self.ground.layout.span(name)] for name in self.ground.layout.fields}

    def _absolute(self, states: AnyIntegers) -> Integers:
        """Positions among all of a variable's states, from positions among those that the labels leave."""
        absolute: Integers = states + self.ground.graph.condition(self.states).first - self.ground.layout.first
        return absolute

    @cached_property
    def _problem(self) -> Problem:
        return self.partition.problem(self.theta, self.states)

    @cached_property
    def _seeded(self) -> Options:
        return replace(self.options, seed=self.seed())
