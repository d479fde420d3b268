"""Which loss, which inference inside it, and which optimiser."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from fgc.runtime.learning.exact import ExactInference
from fgc.runtime.learning.lbfgs import lbfgs
from fgc.runtime.learning.likelihood import Likelihood
from fgc.runtime.learning.objective import LossOf, Step, Task


@dataclass(frozen=True, eq=False)
class Learner:
    steps: Iterator[Step]
    iterations: int  # the most, unless the option says otherwise
    held_out: LossOf  # what validation examples are measured by
    loss: str  # one of the values of the option `objective`
    method: str  # the inference inside
    exact: bool  # whether a step's objective is that loss's true value
    reason: str


def choose(task: Task) -> Learner:
    options = task.options
    loss = partial(Likelihood, inference=partial(ExactInference, memory=options.memory))
    steps = lbfgs(task.mean(loss), task.penalty, task.space, options.tol)
    return Learner(steps, 1000, loss, "likelihood", "exact", True, "exact inference fits")
