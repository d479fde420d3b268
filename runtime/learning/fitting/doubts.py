"""Why a fit has not converged, in words that name its weights."""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import Flags, Integers, Reals
from fgc.base.errors import listing
from fgc.runtime.learning.objective import Step, Task
from fgc.runtime.learning.transforms import ABOVE

INTERRUPTED = "it was interrupted, and these are the best weights so far"
AT_THE_LIMIT = "The weights stop where little more is gained; `l2` above 0 shrinks them"  # how that doubt ends
_EFFECTS = (
    "A scale of random effects has no mode jointly with them: integrate them out as a hidden `var` of type `real`, "
    "or draw from the posterior with `sample_weights`"
)


def titles(task: Task, places: Integers) -> list[str]:
    """The titles of those entries; or of their weights, if they are many."""
    if len(places) > 5:
        return [
            name for name, span in task.space.spans.items() if ((span.start <= places) & (places < span.stop)).any()
        ]
    return [entry.title for entry in task.space.entries(task.program, places)]


def _subject(task: Task, places: Integers, one: str, several: str) -> str:
    names = titles(task, places)
    return f"{listing(f'`{name}`' for name in names)} {one if len(names) == 1 else several}"


def of(task: Task, step: Step, start: Reals) -> str:
    """The doubt about the last step of a run from that start, in words."""
    if step.collapsed:
        return _collapse(task, step.x - start)
    if step.runaway is not None:
        speeds = abs(step.runaway)
        places = np.flatnonzero(speeds > 0.1 * speeds.max())
        return (
            f"{_subject(task, places[np.argsort(-speeds[places], kind='stable')], 'grows', 'grow')} without bound, "
            "since the likelihood has no maximum, as when data are separable or a case never occurs. "
            f"{AT_THE_LIMIT}"
        )
    if step.drifting is not None:
        growth = _subject(task, np.flatnonzero(step.drifting), "keeps", "keep")
        remedy = _EFFECTS if _has_effects(task) else "A simpler model, which is its limit, may fit as well"
        return f"{growth} growing while the objective barely falls, so it seems to have no minimum. {remedy}"
    return step.doubt or f"it stopped after {step.iteration:,} iterations; raise `iterations`"


def _collapse(task: Task, travel: Reals) -> str:
    coordinates = task.space.coordinates
    place = coordinates.logarithmic[abs(travel[coordinates.logarithmic]).argmax()]
    weight = task.program.weights[task.space.name_at(place)]
    if weight.ordered and (travel[place] < 0 or coordinates.kind[place] != ABOVE):
        meets = f"`{titles(task, place[None])[0]}` meets the entry or the bound beside it"
        return f"{meets}, where the likelihood has no maximum; use fewer states or labels"
    if weight.covariance:
        remedy = "drop a column that the others determine, use fewer states, or give it an `inv_wishart` prior"
        return f"`{weight.name}` becomes singular, where the likelihood has no maximum; {remedy}"
    bound = weight.lower if coordinates.kind[place] == ABOVE or travel[place] < 0 else weight.upper
    shrinks = travel[place] < 0 or coordinates.kind[place] != ABOVE
    change = f"`{titles(task, place[None])[0]}` {f'shrinks to {bound:g}' if shrinks else 'grows without bound'}"
    if any(weight.name in prior.hyperparameters for prior in task.program.priors):
        return f"{change}, where the posterior has no maximum. {_EFFECTS}"
    remedy = f"give it {'a lower bound with `>=`' if shrinks else 'an upper bound with `<=`'}, or use fewer states"
    return f"{change} about a single value, where the likelihood has no maximum; {remedy}"


def _has_effects(task: Task) -> bool:
    """Whether a weight with axes has a prior."""
    return any(task.program.weights[prior.child.detail].axes for prior in task.program.priors)


def plateau(task: Task, idle: Flags) -> str:
    return (
        f"{_subject(task, np.flatnonzero(idle), 'has', 'have')} no effect on the likelihood here, so this is a plateau "
        "and no maximum that the data hold; give start values or raise `restarts`, or simplify the model"
    )


def thin(state: str) -> str:
    return (
        f"the state {state} accounts for only an observation or two for each dimension, which is no solution; use "
        "fewer states, or give its scale a lower bound with `>=`, or its covariance a prior"
    )
