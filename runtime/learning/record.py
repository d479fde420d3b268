"""How a fit went."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

from fgc.base.errors import listing

NO_PENALTY = "no penalty"


@dataclass(frozen=True)
class Training:
    objective: float  # at the weights that were kept, with the penalty
    iterations: int
    converged: bool
    history: tuple[float, ...]  # the objective at the start and after each iteration
    gradient_norms: tuple[float, ...]  # beside each entry of `history`
    held_out: tuple[float, ...]  # likewise, the mean loss on the validation examples, if there were any
    loss: str
    method: str
    exact: bool  # whether `objective` is the loss's true value, and not an estimate or a bound
    reason: str  # why this learner
    examples: int
    weights: int  # the number that were free
    seconds: float
    seed: int
    interrupted: bool = False  # by Ctrl-C
    doubt: str | None = None  # why it has not converged
    penalty: str | None = None  # such as "l2 = 0.01"; None in a saved model that does not say
    restarts: int = 1  # the starts that were tried
    reached: int = 1  # those that ended at this objective
    weighted_by: str | None = None  # the column of the examples' weights; "" if they were given as numbers
    on_bounds: str | None = None  # the weights whose best value is a bound of theirs, such as "sd[0], zero[1]"
    hidden: tuple[str, ...] = ()  # the variables to which no example gave a value
    nodes: int | None = None  # of the quadrature over each hidden real
    fixed: tuple[str, ...] = ()  # the weights and entries that the option `fixed` named
    left_out: int = 0  # the examples that `drop_incomplete` left out, which `examples` does not count

    def __str__(self) -> str:
        counts = {"weight": self.weights, "example": self.examples, "iteration": self.iterations}
        parts = [f"{self.loss} by {self.method}{' (approximate)' * (not self.exact)}"]
        parts += [self.penalty] if self.penalty else []
        parts += [f"objective {self.objective:.6f}"] * math.isfinite(self.objective)
        parts += [f"held-out loss {min(self.held_out):.6f}"] if self.held_out else []
        parts += [f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items()]
        parts += [f"{self.left_out:,} incomplete left out"] * bool(self.left_out)
        parts += [f"{self.on_bounds} on a bound"] if self.on_bounds else []
        parts += [f"fixed: {listing(self.fixed)}"] if self.fixed else []
        parts += [f"hidden: {listing(self.hidden)}"] if self.hidden else []
        parts += [f"{self.nodes} quadrature nodes"] if self.nodes else []
        parts += [f"reached from {self.reached} of {self.restarts} starts"] * (self.restarts > 1)
        parts.append(f"{self.seconds:.2f} s")
        return ", ".join(parts + ["INTERRUPTED" if self.interrupted else "NOT CONVERGED"] * (not self.converged))

    def __repr__(self) -> str:
        return f"<Training: {self}>"

    def as_dict(self) -> dict[str, Any]:
        """The record for JSON, in which a number that is not finite becomes `None`."""
        return {name: _for_json(value) for name, value in asdict(self).items() if value is not None}


def _for_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_for_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
