"""Running nutpie's NUTS on the posterior of the weights."""

from __future__ import annotations

import ctypes
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fgc.base.arrays import Array, Reals
from fgc.base.errors import ModelError
from fgc.base.extras import optional
from fgc.base.team import Team, progress
from fgc.runtime.core.refusals import reserve
from fgc.runtime.core.report import Report
from fgc.runtime.learning.fitting.training import starts_of
from fgc.runtime.learning.objective import Task
from fgc.runtime.learning.posterior import relabelling
from fgc.runtime.learning.posterior.density import Density
from fgc.runtime.learning.posterior.judgement import Diagnostics, doubt
from fgc.runtime.learning.posterior.options import DrawOptions
from fgc.runtime.learning.posterior.propriety import refuse_improper
from fgc.runtime.learning.posterior.starts import scattered, starts
from fgc.runtime.learning.posterior.transforms import Transform, WeightLayout

nutpie = optional("nutpie", "nuts")

_COMPILED_SECONDS = 1e-3  # of a gradient; shorter ones are mostly Python, which threads would only slow
_LEVEL = 1e-12  # a slope below it is 0, but for rounding
_COPIES = 8  # of the draws, that are held at once
_STATISTICS = {  # ArviZ's names, and nutpie's
    "diverging": "diverging",
    "energy": "energy",
    "lp": "logp",
    "step_size": "step_size",
    "n_steps": "n_steps",
    "tree_depth": "depth",
    "reached_max_treedepth": "maxdepth_reached",
    "acceptance_rate": "mean_tree_accept",
}


@dataclass(frozen=True, eq=False)
class Draws:
    layout: WeightLayout
    values: Reals  # [chains, draws, w]
    statistics: Mapping[str, Array]  # the sampler's, each [chains, draws]
    diagnostics: Diagnostics
    report: Report


def sample(task: Task, options: DrawOptions, began: float) -> Draws:
    density = Density(task, task.team)
    data = starts_of(task)
    layout, first = density.layout, scattered(task, data, density, 0)
    if not len(Transform(layout, first).entries):
        raise ModelError("no weight of this model can vary, so there is nothing to draw")
    entries = options.chains * (options.draws + options.warmup) * layout.size
    reserve("keeping the draws", 8.0 * _COPIES * entries, task.options.memory, "take fewer `draws`")
    density.terms(first)  # which raises the reason, if the model is undefined there or rules an example out
    timed = time.perf_counter()
    density.terms(first)
    side_by_side = time.perf_counter() - timed > _COMPILED_SECONDS
    refuse_improper(task, density, generic := _generic(density, first))
    hidden = relabelling.symmetries(task.program, task.counts.observed, density, generic)
    points, seeds = starts(task, data, density, hidden, options.chains), np.random.SeedSequence(task.options.seed)
    with progress("sampling", options.chains * (options.draws + options.warmup)) as advance:

        def chain(job: tuple[Reals, int]) -> tuple[Reals, Mapping[str, Array]]:
            own = Density(task, Team(1)) if side_by_side else density
            own.terms(first)
            return _chain(own, *job, options, task.team, advance)

        jobs = list(zip(points, seeds.generate_state(options.chains).tolist(), strict=True))
        chains = task.team.map(chain, jobs) if side_by_side else list(map(chain, jobs))
    values = np.stack([each for each, _ in chains])
    statistics = {name: np.stack([each[name] for _, each in chains]) for name in _STATISTICS}
    notes = ["the discrete variables are summed out exactly"]
    for symmetry in hidden:
        values = relabelling.aligned(values, layout, symmetry) if symmetry.of_prior else values
        how = "are relabelled to one order" if symmetry.of_prior else "start in the order that the priors prefer"
        notes.append(f"the states of {symmetry.title} {how}")
    found = Diagnostics.of(values)
    report = Report(
        "nuts",
        False,
        seconds=time.perf_counter() - began,
        reason="; ".join(notes),
        chains=options.chains,
        draws=options.draws,
        rhat=found.worst_rhat,
        ess=found.least_ess,
        divergences=int(statistics["diverging"].sum()),
        seed=task.options.seed,
    )
    return Draws(layout, values, statistics, found, report.doubting(doubt(values, found, statistics, layout, hidden)))


def _generic(density: Density, w: Reals) -> Reals:
    """A point near w that no symmetry leaves in place, if the density has a value there."""
    transform, moved = Transform(density.layout, w), np.empty_like(w)
    u = transform.free(w) + np.random.default_rng(0).normal(0, 0.1, len(transform.entries))
    transform.declared(u, moved)
    return moved if density(transform, u)[0] > -np.inf else w


def _chain(
    density: Density, start: Reals, seed: int, options: DrawOptions, team: Team, advance: Callable[..., None]
) -> tuple[Reals, Mapping[str, Array]]:
    """([draws, w], its statistics). nutpie does not say which chain a start is for, so each is a run of its own."""
    transform, size = Transform(density.layout, start), density.layout.size
    failures, attachment = list[Exception](), _attached(options.warmup + options.draws)
    offers = _offers(density, transform, transform.free(start), np.random.default_rng(seed))

    def log_density(u: Reals) -> tuple[float, Reals]:
        try:
            return density(transform, u)
        except Exception as error:  # nutpie would keep only its text
            failures.append(error)
            raise

    def expand(u: Reals) -> dict[str, Reals]:
        w = np.empty(size)
        transform.declared(u, w)
        advance(1)
        next(attachment, None)
        return {"w": w}

    model = nutpie.compiled_pyfunc.from_pyfunc(
        len(transform.entries),
        lambda: log_density,
        lambda *_: expand,
        [np.dtype(np.float64)],
        [(size,)],
        ["w"],
        make_initial_point_fn=lambda _: next(offers),
    )
    settings = {"draws": options.draws, "tune": options.warmup, "target_accept": options.target_accept}
    run = nutpie.sample(model, chains=1, seed=seed, progress_bar=False, save_warmup=False, blocking=False, **settings)
    try:
        while True:
            try:
                trace = run.wait(timeout=0.1)
                statistics = {name: trace.sample_stats[own].values[0] for name, own in _STATISTICS.items()}
                return trace.posterior["w"].values[0], statistics
            except TimeoutError:
                if team.stop[0]:  # Ctrl-C, on another thread
                    raise KeyboardInterrupt from None
    except KeyboardInterrupt:
        run.cancel()
        raise
    except RuntimeError as error:
        raise (failures[0] if failures else ModelError(f"NUTS failed: {str(error).splitlines()[0]}")) from None


def _attached(calls: int) -> Iterator[None]:
    """Keeps Python's state for the thread that advances it, from the first of that many calls to the last.

    nutpie's thread has none of its own, so each gradient would make one, and map and unmap a stack for its frames.
    """
    thread, state = threading.get_ident(), ctypes.pythonapi.PyGILState_Ensure()
    yield from itertools.repeat(None, calls - 1)
    if threading.get_ident() == thread:
        ctypes.pythonapi.PyGILState_Release(state)


def _offers(density: Density, transform: Transform, u: Reals, random: np.random.Generator) -> Iterator[Reals]:
    """Starts near u, as many as nutpie asks for. It takes its first scales from the gradient, so none may be 0."""
    level = abs(density(transform, u)[1]) < _LEVEL
    yield u + random.uniform(-1, 1, len(u)) * level
    for spread in itertools.cycle(0.1 ** np.arange(8)):
        yield u + random.uniform(-spread, spread, len(u))
