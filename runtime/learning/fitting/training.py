"""From a corpus to fitted weights: what happens around any learner's steps."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from fgc.base.errors import DataError, listing
from fgc.base.team import Team, progress
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.tables import UndefinedScore
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.learning.feature_counts import Census
from fgc.runtime.learning.feature_moments import FeatureMoments
from fgc.runtime.learning.fitting.choice import Learner, choose
from fgc.runtime.learning.objective import Corpus, Function, Parts, Penalty, Step, Task, divided
from fgc.runtime.learning.options import SAMPLERS, FitOptions
from fgc.runtime.learning.parameter_vector import Space
from fgc.runtime.learning.record import Training
from fgc.runtime.learning.shard import ForbiddenExample
from fgc.runtime.learning.starts import restarts
from fgc.runtime.learning.starts.from_data import DataStarts

Checkpoint = Callable[[Parameters, Training], object]

_CHECKPOINT_SECONDS = 5.0  # the least between two
_CHECKPOINT_SPACING = 20.0  # and at least that many times as long as the last took
_CRAWL = 0.1  # of what is left to gain: an optimiser that gained less in `patience` iterations has not overfitted
_SAME = 1e-5  # of the objective: starts that end this close have reached one optimum
_COMPILED_SECONDS = 4e-3  # of an iteration; shorter ones are mostly Python, which threads would only slow
_INTERRUPTED = "it was interrupted, and these are the best weights so far"


def task_of(
    compiled: Compiled, corpus: Corpus, census: Census, present: Parameters, options: FitOptions, team: Team
) -> Task:
    program = compiled.program
    if not census.observed:
        names = listing(name for name, field in program.schema.fields.items() if field.role != "data")
        message = "no example gives a label to any variable, so there is nothing to learn from"
        raise DataError(message, hint=f"the variables are {names}" if names else None)
    space = Space.of(program, census, present, options.min_count, options.seed)
    moments = FeatureMoments(compiled, space, corpus.sum, census.total)
    moments = replace(moments, space=(space := moments.calmed()))
    penalty = Penalty.of(program, space, options, census.total)
    return Task(program, corpus, census, space, penalty, moments, options, team)


@dataclass
class _Run:
    """The steps from one start. `best` is the last or, with validation, the one that did best on it."""

    held_out: Function | None
    best: Step | None = None
    rows: dict[int, tuple[float, float, float]] = field(default_factory=dict)  # by iteration
    doubt: str | None = _INTERRUPTED  # until it ends
    collapsed: bool = False  # into a spike, whose likelihood is as high as one likes

    def add(self, step: Step) -> str:
        """Returns a note for the progress bar."""
        loss = self.held_out(step.x)[0] if self.held_out else 0.0
        self.rows[step.iteration] = (step.objective, step.gradient_norm, loss)
        if self.best is None or loss <= self.rows[self.best.iteration][2]:
            self.best = step
        note = f"objective {step.objective:.6f}, gradient {step.gradient_norm:.2g}"
        return note + f", held out {loss:.6f}" * bool(self.held_out)

    def overfits(self, step: Step, patience: int) -> bool:
        """Whether the held-out loss has stopped falling, while the optimiser made headway."""
        assert self.best is not None
        crawling = self.best.objective - step.objective < _CRAWL * step.gain
        return self.held_out is not None and step.iteration - self.best.iteration >= patience and not crawling

    def holds(self, step: Step) -> bool:
        """Whether another run has come to rest just above this one's optimum, so that more digits would add nothing."""
        near = _SAME / 10 * max(abs(self.score), 1e-3)
        above = step.objective - self.score
        return self.doubt is None and not self.held_out and 0 < above <= near and step.gain <= near

    @property
    def score(self) -> float:
        """What runs are compared by."""
        assert self.best is not None
        found = self.rows[self.best.iteration][2] if self.held_out else self.best.objective
        return math.inf if math.isnan(found) or self.collapsed else found


class _Trainer:
    def __init__(self, task: Task, began: float, validation: Corpus | None, checkpoint: Checkpoint | None) -> None:
        self._task, self._began, self._validation, self._checkpoint = task, began, validation, checkpoint
        self._due, self._lock = time.perf_counter() + _CHECKPOINT_SECONDS, threading.Lock()
        self._runs: dict[int, _Run] = {}
        self._data = DataStarts(task) if task.program.children else None
        self._learner: Learner  # without its steps

    def run_all(self) -> None:
        task = self._task
        with progress("fitting") as advance:
            began = time.perf_counter()
            self._run(0, task.team, advance)
            pace, rest = (time.perf_counter() - began) / len(self._runs[0].rows), range(1, self._count)
            # A corpus of several parts already keeps every thread busy.
            apart = isinstance(task.corpus, Parts) and len(task.corpus.parts) == 1 and pace > _COMPILED_SECONDS
            team = Team(1) if apart else task.team
            team.stop = task.team.stop
            while rest:
                (task.team if apart else Team(1)).map(lambda number: self._run_if_defined(number, team, advance), rest)
                steps = sum(len(run.rows) for run in self._runs.values())
                rest = range(rest.stop, rest.stop + restarts.more(task, rest.stop, len(self._reached()), steps))

    def _run_if_defined(self, number: int, team: Team, advance: Callable[..., None]) -> None:
        """The first start has shown that the examples are possible. A later one at which they are not is dropped."""
        with suppress(UndefinedScore, ForbiddenExample):
            self._run(number, team, advance)

    def _run(self, number: int, team: Team, advance: Callable[..., None]) -> None:
        """Follows a learner from that start until there is a reason to stop."""
        task, options, held_out = self._task, self._task.options, None
        space = replace(task.space, start=restarts.start(task, number, self._data))
        learner = choose(replace(task, space=space, corpus=_on(task.corpus, team), team=team))
        if not number:
            comparable = learner.method not in SAMPLERS or self._validation is not None
            self._learner = replace(learner, steps=iter(()))
            self._count = restarts.count(task, exact=learner.exact, comparable=comparable)
        if self._validation is not None:
            total = sum(self._validation.map(lambda part, _: float(part.weights.sum())))
            held_out = divided(_on(self._validation, team).total(space, learner.held_out), total)
        run, most = _Run(held_out), learner.iterations if options.iterations is None else options.iterations
        for step in learner.steps:
            if team.stop[0]:  # Ctrl-C, on another thread
                return
            done = max(run.rows, default=0)
            note = run.add(step)
            with self._lock:
                self._runs[number] = run
                advance(step.iteration - done, note)
                self._save()
            if collapse := self._data and self._data.collapse(step):
                run.doubt, run.collapsed = collapse, True
                return
            if number and task.hidden and self._runs[0].holds(step):
                run.doubt = None
                return
            if step.converged or (step.runaway is not None and held_out) or run.overfits(step, options.patience):
                run.doubt = None
                return
            if step.doubt or step.runaway is not None or step.iteration >= most:
                break
        limit = f"it stopped after {step.iteration:,} iterations; raise `iterations`"
        run.doubt = step.doubt or (limit if step.runaway is None else _unbounded(task, step))

    def _save(self) -> None:
        if self._checkpoint and (now := time.perf_counter()) > self._due:
            parameters, training = self.result()
            self._checkpoint(parameters, replace(training, converged=False, doubt="this is a checkpoint"))
            spent = time.perf_counter() - now
            self._due = now + spent + max(_CHECKPOINT_SECONDS, _CHECKPOINT_SPACING * spent)

    @property
    def begun(self) -> bool:
        return bool(self._runs)

    def _reached(self) -> list[_Run]:
        """The runs that ended as low as any."""
        runs = [self._runs[number] for number in sorted(self._runs)]
        least = min(run.score for run in runs)
        return [run for run in runs if run.score <= least + _SAME * max(abs(least), 1e-3)]

    def result(self, *, interrupted: bool = False) -> tuple[Parameters, Training]:
        """Of the run that ended lowest. Among equals, one that converged comes first."""
        task, learner, reached = self._task, self._learner, self._reached()
        least = min(run.score for run in reached)
        run = min(reached, key=lambda run: (run.score > least + 1e-9 * abs(least), run.doubt is not None))
        assert run.best is not None
        history, norms, losses = (tuple(column) for column in np.array(list(run.rows.values())).T.tolist())
        doubt = _INTERRUPTED if interrupted else run.doubt
        return task.space.parameters(run.best.x), Training(
            run.best.objective,
            max(run.rows),
            doubt is None,
            history,
            norms,
            losses if run.held_out else (),
            learner.loss,
            learner.method,
            learner.exact,
            learner.reason,
            task.census.examples,
            len(task.space),
            time.perf_counter() - self._began,
            task.options.seed,
            interrupted,
            doubt,
            task.penalty.description(task.space),
            len(self._runs),
            len(reached),
            "" if isinstance(weights := task.options.example_weights, np.ndarray) else weights,
            tuple(name for name in task.program.random_variables if name not in task.census.observed),
        )


def _on(corpus: Corpus, team: Team) -> Corpus:
    return replace(corpus, team=team) if isinstance(corpus, Parts) else corpus


def _unbounded(task: Task, step: Step) -> str:
    assert step.runaway is not None
    speeds = abs(step.runaway)
    places = np.flatnonzero(speeds > 0.1 * speeds.max())
    entries = task.space.entries(task.program, places[np.argsort(-speeds[places], kind="stable")][:100])
    tables = list(dict.fromkeys(map(task.space.name_at, places.tolist())))
    names = tables if len(entries) > 5 else [entry.title for entry in entries]
    return (
        f"{listing(f'`{name}`' for name in names)} {'grows' if len(names) == 1 else 'grow'} without bound, since the "
        "likelihood has no maximum, as when data are separable or a case never occurs. The weights stop where little "
        "more is gained; `l2` above 0 shrinks them"
    )


def train(
    task: Task,
    began: float,
    validation: Corpus | None = None,
    checkpoint: Checkpoint | None = None,
) -> tuple[Parameters, Training]:
    """Once there is a first step, Ctrl-C ends it with the best weights so far."""
    trainer = _Trainer(task, began, validation, checkpoint)
    try:
        trainer.run_all()
    except KeyboardInterrupt:
        if not trainer.begun:
            raise
        return trainer.result(interrupted=True)
    return trainer.result()
