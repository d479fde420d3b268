"""How an answer was reached, and how far it can be trusted."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

_DOUBTFUL = 0.1  # nats of standard error: about what 100 effective draws of uneven weight leave


@dataclass(frozen=True)
class Report:
    """A field that does not apply to the method is `None`."""

    method: str
    exact: bool
    converged: bool = True
    seconds: float = 0.0
    reason: str = ""  # why this method
    width: int | None = None  # of the elimination order
    nodes: int | None = None  # of the quadrature over each hidden real
    iterations: int | None = None
    sweeps: int | None = None  # of each chain, after burn-in
    chains: int | None = None
    draws: int | None = None  # of the weights, in each chain
    modes: int | None = None  # that were weighed, and hold a hundredth of the mass or more
    rhat: float | None = None  # the worst split R-hat
    ess: float | None = None  # the least effective sample size
    divergences: int | None = None  # of NUTS, after warm-up
    acceptance: float | None = None  # the share of proposals that accept-reject kept
    proved: bool | None = None  # whether a MAP assignment is known to be the best
    gap: float | None = None  # how far its score is below an upper bound
    seed: int | None = None
    device: str | None = None  # unless it is the CPU
    timed_out: bool = False  # whether the clock cut the planned work short, so that the seed may not repeat it
    doubt: str | None = None  # why it has not converged

    def doubting(self, doubt: str | None) -> Report:
        """Converged, unless there is a doubt."""
        return replace(self, converged=doubt is None, doubt=doubt)

    def __str__(self) -> str:
        parts = [self.method if self.exact and self.method == "exact" else f"{self.method} ({self._kind})"]
        if self.device:
            parts.append(f"on {self.device}")
        if self.width is not None:
            parts.append(f"width {self.width}")
        counts = {
            "node": self.nodes,
            "iteration": self.iterations,
            "mode": self.modes,
            "chain": self.chains,
            "sweep": self.sweeps,
        }
        counts |= {"draw": self.draws, "divergence": self.divergences}
        parts += [f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items() if count is not None]
        figures = {"R-hat {:.3f}": self.rhat, "ESS {:,.0f}": self.ess, "{:.2%} accepted": self.acceptance}
        parts += [form.format(figure) for form, figure in figures.items() if figure is not None]
        if self.proved is not None and not self.exact:
            within = "not proved best" if self.gap is None else f"within {self.gap:.4g} of the best"
            parts.append("proved best" if self.proved else within)
        if self.seed is not None:
            parts.append(f"seed {self.seed}")
        parts.append(f"{self.seconds:.2f} s")
        if self.timed_out:
            parts.append("cut short by the clock")
        if not self.converged:
            parts.append("NOT CONVERGED")
        return ", ".join(parts)

    @property
    def _kind(self) -> str:
        return "exact" if self.exact else "approximate"

    def as_dict(self) -> dict[str, Any]:
        """The fields that apply, for JSON, which has no infinity: that of a stuck chain's R-hat becomes `None`."""
        present = {name: value for name, value in asdict(self).items() if value is not None}
        return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in present.items()}


def too_rough(stderr: float) -> str | None:
    """The doubt that an estimate of log Z with this standard error deserves."""
    return None if stderr < _DOUBTFUL else f"the standard error of log Z is {stderr:.2g}"
