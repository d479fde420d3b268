"""Which loss, which inference inside it, and which optimiser."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from fgc.base.errors import LimitError, ModelWarning, OptionError, listing
from fgc.base.team import Team
from fgc.compiler.grounding.ground import clamped
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.options import Options
from fgc.runtime.core.refusals import no_gpu_form
from fgc.runtime.learning import inference
from fgc.runtime.learning.losses.likelihood import Likelihood
from fgc.runtime.learning.objective import Function, LossOf, Parts, Step, Task
from fgc.runtime.learning.optimisers import em
from fgc.runtime.learning.optimisers.lbfgs import lbfgs
from fgc.runtime.learning.optimisers.minibatch import PASSES, Stream, svrg
from fgc.runtime.learning.optimisers.newton import newton
from fgc.runtime.learning.options import METHODS, SAMPLERS
from fgc.runtime.learning.shard import Part
from fgc.runtime.learning.sufficient import Statistics

_ITERATIONS = 1000
_DECODING_SECONDS = 0.05  # that exact inference may take on a block of the structured SVM, which has hundreds


@dataclass(frozen=True, eq=False)
class Learner:
    """A way to fit a model, with the reason for choosing it.

    It keeps its workspace between starts, so it serves one thread at a time.
    """

    steps: em.Descent
    iterations: int  # the most, unless the option says otherwise
    held_out: LossOf  # what validation examples are measured by
    loss: str  # one of the values of the option `objective`
    method: str  # the inference inside
    exact: bool  # whether a step's objective is that loss's true value
    reason: str
    function: Callable[[], Function] | None = None  # makes the mean loss, where that is exact and quick


def choose(task: Task, statistics: Statistics | None = None) -> Learner:
    """`statistics` are those of a task that differs only in its examples."""
    given = task.options
    if given.method not in METHODS[given.objective]:
        message = f"the objective `{given.objective}` cannot use the method `{given.method}`"
        raise OptionError(message, hint=f"its methods are {listing(METHODS[given.objective], 12)}")
    if given.device == "cuda" and given.objective != "likelihood":
        raise no_gpu_form(f"the objective `{given.objective}`")
    inside = ("method", "memory", "seed", "chains", "sweeps", "blocks", "device")
    options = Options(**{name: getattr(given, name) for name in inside})
    if given.objective == "likelihood":
        learner = _likelihood(task, options, statistics)
    else:
        learner = (_structured_svm if given.objective == "ssvm" else _pseudolikelihood)(task, options)
    sampling = learner.method in ("gibbs", "anneal", "auto")
    used = {"chains": sampling, "sweeps": sampling, "blocks": sampling or learner.method == "meanfield"}
    unused = [f"`{name}`" for name in used if not used[name] and getattr(given, name) not in (None, "auto")]
    if unused and (given.method != "auto" or given.objective == "pseudolikelihood"):
        warnings.warn(f"this learner has no use for {listing(unused)}", ModelWarning, stacklevel=5)
    return learner


def _smooth(task: Task, loss: LossOf, name: str, reason: str) -> Learner:
    """The learner for a loss whose value and gradient are exact."""
    options = task.options
    if isinstance(task.corpus, Stream) and options.batch_size:
        steps = partial(svrg, task, task.corpus, options.batch_size, loss)
        return Learner(steps, PASSES, loss, name, "exact", True, "`batch_size` asks for minibatches")
    function = task.mean(loss)
    steps = partial(optimiser(task), task, function)
    return Learner(steps, _ITERATIONS, loss, name, "exact", True, reason, lambda: function)


def optimiser(task: Task) -> em.Optimiser:
    return newton if task.is_small else lbfgs


def _likelihood(task: Task, options: Options, known: Statistics | None) -> Learner:
    if options.method not in ("auto", "exact"):
        return _approximately(task, options, options.method, "it was asked for")
    exact = inference.for_likelihood(options)
    try:
        reason = "exact inference fits" if options.method == "auto" else "it was asked for"
        loss = partial(Likelihood, inference=exact)
        statistics = (known or Statistics(task)) if task.program.is_directed and not task.options.batch_size else None
        if statistics and statistics.applies and (statistics.closed or not task.counts.complete):
            function = cache(partial(task.mean, loss))
            steps = em.em(task, statistics, exact, function, optimiser(task))
            return Learner(steps, em.ITERATIONS, loss, "likelihood", "exact", True, f"{reason}; steps by EM", function)
        return _smooth(task, loss, "likelihood", reason)
    except LimitError as refusal:
        if options.method == "exact" or task.program.has_trees:
            raise
        obstacle = refusal.message
    if options.device == "cpu" and isinstance(task.corpus, Parts) and _prunes(task.corpus.parts[0], task.team, options):
        return _approximately(task, options, "pruning", f"{obstacle}; a pass over the pair factors prunes the labels")
    if not task.counts.complete and any(task.corpus.map(partial(_tangled, options=replace(options, device="cpu")))):
        why = "summing out the hidden labels is hard too, and chains that stick there would make the seed matter"
        return _approximately(task, options, "bp", f"{obstacle}; {why}")
    return _approximately(task, options, "gibbs", f"{obstacle}; sampled gradients aim at the same weights")


def _prunes(part: Part, team: Team, options: Options) -> bool:
    problem = part.problem(team)
    return inference.Inference(problem, "pruning", options).engine.cost(Budget(options, team)).seconds < math.inf


def _tangled(part: Part, team: Team, *, options: Options) -> bool:
    """Whether it has only pair factors, which suit BP, and the labels that are known leave the rest intractable."""
    if part.ground.circuit is not None or np.diff(part.ground.graph.start).max(initial=0) > 2:
        return False
    hidden = (chunk for chunk in part.labelled() if not chunk.complete.all())
    problems = (clamped(part.problem(team, chunk.ground), chunk.states, chunk.ruled_out) for chunk in hidden)
    return any(inference.easily(problem, team, options) is None for problem in problems)


def _approximately(task: Task, options: Options, method: str, reason: str) -> Learner:
    from fgc.runtime.learning.losses.pseudolikelihood import PseudoLikelihood
    from fgc.runtime.learning.optimisers.adam import STEPS, adam

    def likelihood(method: str) -> LossOf:
        return partial(Likelihood, inference=partial(inference.approximate, method=method, options=options))

    if task.options.batch_size:
        message = f"`batch_size` keeps no example, so it cannot keep the state that `{method}` needs for each"
        raise OptionError(message, hint='leave it out, or set `objective` to "pseudolikelihood"')
    held_out = loss = likelihood(method)
    if method in SAMPLERS:  # which give no value
        held_out = partial(PseudoLikelihood, memory=options.memory) if task.counts.complete else likelihood("bp")
    return Learner(partial(adam, task, loss, method), STEPS, held_out, "likelihood", method, False, reason)


def _pseudolikelihood(task: Task, options: Options) -> Learner:
    from fgc.runtime.learning.losses.pseudolikelihood import PseudoLikelihood

    learner = _smooth(task, partial(PseudoLikelihood, memory=options.memory), "pseudolikelihood", "it was asked for")
    return replace(learner, steps=lambda start: _informative(learner.steps(start), task))


def _informative(steps: Iterator[Step], task: Task) -> Iterator[Step]:
    first = next(steps)
    if not first.x.any() and first.objective == 0 and len(task.space):
        message = (
            "pseudo-likelihood can learn nothing here: given the other labels, the constraints leave each no choice"
        )
        raise OptionError(message, hint='set `objective` to "likelihood" or "ssvm"')
    yield first
    yield from steps


def _structured_svm(task: Task, options: Options) -> Learner:
    from fgc.runtime.learning.losses.ssvm import Hinge, LossAugmentedSearch, is_binary
    from fgc.runtime.learning.optimisers import frank_wolfe

    corpus, method = task.corpus, options.method
    for name in (name for name, weight in task.program.weights.items() if weight.nonlinear):
        message = f"the structured SVM needs scores that are linear in plain weights, and `{name}` is not used so"
        raise OptionError(message, hint='set `objective` to "likelihood"')
    if not isinstance(corpus, Parts):
        message = (
            "the structured SVM takes examples in turn and keeps planes for each, so it needs them in this process"
        )
        raise OptionError(message, hint="leave out `client` and `batch_size`, or use another `objective`")
    for place in np.flatnonzero(task.penalty.l2 == 0)[:1].tolist():
        raise OptionError(
            f"the structured SVM needs `l2` above 0 for every weight, as for `{task.space.name_at(place)}`"
        )

    def learner(loss: LossOf, method: str, exact: bool, reason: str) -> Learner:
        steps = partial(frank_wolfe.frank_wolfe, task, corpus.parts, loss, task.mean(loss))
        return Learner(lambda _: steps(), frank_wolfe.PASSES, loss, "ssvm", method, exact, reason)

    reason = "it was asked for"
    if method in ("auto", "exact"):
        try:
            if method == "auto":
                corpus.map(partial(_decodable, options=options))
                reason = "exact inference fits"
            return learner(
                partial(Hinge, decoder=partial(inference.exact, options=options, goal="map")), "exact", True, reason
            )
        except LimitError as refusal:
            if method == "exact" or task.program.has_trees:
                raise
            reason = f"{refusal.message}; graph cuts decode while the weights suit them, and else TRW-S or annealing"
    exact = method == "graphcut" and all(corpus.map(is_binary))
    return learner(partial(Hinge, decoder=partial(LossAugmentedSearch, options=options)), method, exact, reason)


def _decodable(part: Part, team: Team, *, options: Options) -> None:
    """Raises a LimitError if not."""
    inference.exact(part.problem(team), team, options=options, seconds=_DECODING_SECONDS, sweeps=inference.EXACT_SWEEPS)
