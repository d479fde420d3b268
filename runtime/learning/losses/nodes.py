"""How the integrals over a corpus's hidden reals stand at some weights, for a report."""

from __future__ import annotations

from functools import partial

from fgc.base.team import Team
from fgc.compiler.ir.hidden_reals import integrable
from fgc.runtime.core.options import Options
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.learning.inference import Exactly
from fgc.runtime.learning.losses.integrated import IntegratedLikelihood
from fgc.runtime.learning.losses.likelihood import Likelihood
from fgc.runtime.learning.objective import Task
from fgc.runtime.learning.shard import Part


def nodes_at(task: Task, parameters: Parameters) -> tuple[int | None, str | None]:
    """(the most nodes that a part needs, or None without hidden reals; why an integral is in doubt)."""
    if not integrable(task.program):
        return None, None
    found = task.corpus.map(partial(_of_part, parameters=parameters, options=Options(memory=task.options.memory)))
    return max(count for count, _ in found) or None, next((doubt for _, doubt in found if doubt), None)


def _of_part(part: Part, team: Team, *, parameters: Parameters, options: Options) -> tuple[int, str | None]:
    if not part.reals:
        return 0, None
    loss = IntegratedLikelihood(part, partial(Likelihood, team=team, inference=Exactly(options)))
    loss(parameters.arrays(part.compiled.program, part.shapes), part.zeros(), team)
    return loss.quadrature.grid.count, loss.quadrature.doubt
