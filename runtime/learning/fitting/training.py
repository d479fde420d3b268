"""From a corpus to fitted weights: what happens around any learner's steps."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from fgc.base.arrays import Reals
from fgc.base.errors import DataError, listing
from fgc.base.team import Team, progress
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.tables import UndefinedScore
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.learning.feature_counts import FeatureCounts
from fgc.runtime.learning.fitting import doubts
from fgc.runtime.learning.fitting.choice import Learner, choose
from fgc.runtime.learning.fixed import Fixed
from fgc.runtime.learning.hidden_states import States, hidden_states, in_order
from fgc.runtime.learning.objective import Corpus, Function, Parts, Penalty, Smooth, Step, Task
from fgc.runtime.learning.options import SAMPLERS, FitOptions
from fgc.runtime.learning.parameter_vector import Space
from fgc.runtime.learning.record import Training
from fgc.runtime.learning.shard import ForbiddenExample
from fgc.runtime.learning.starts import restarts
from fgc.runtime.learning.sufficient import Statistics

Checkpoint = Callable[[Parameters, Training], object]

_CHECKPOINT_SECONDS = 5.0  # the least between two
_CHECKPOINT_SPACING = 20.0  # and at least that many times as long as the last took
_CRAWL = 0.1  # of what is left to gain: an optimiser that gained less in `patience` iterations has not overfitted
_SAME, _SAME_TOTAL = 1e-5, 1e-2  # of the objective, and of a small fit's total: starts this close have one optimum
_SYMMETRIC = 1e-12  # of the objective: the rounding that a permutation of the states brings
_COMPILED_SECONDS = 4e-3  # of an iteration; shorter ones are mostly Python, which threads would only slow
_OUTDONE = "another start ended lower"
_PROBATION, _PATIENCE = 30, 20  # iterations that a start is given; and times its length, to catch up at its pace
_ORDERED = -1  # the number of the run that puts hidden states in order, which is no start
_ROUNDS = 10  # of moves from the best fit, each of which must improve on it


def task_of(
    compiled: Compiled,
    corpus: Corpus,
    counted: FeatureCounts,
    present: Parameters,
    options: FitOptions,
    team: Team,
    fixed: Mapping[str, Fixed] = {},
) -> Task:
    program = compiled.program
    if not counted.observed:
        names = listing(name for name, field in program.schema.fields.items() if field.role != "data")
        message = "no example gives a label to any variable, so there is nothing to learn from"
        raise DataError(message, hint=f"the variables are {names}" if names else None)
    space = Space.of(program, counted, present, options.min_count, fixed)
    return Task(compiled, corpus, counted, space, Penalty.of(program, space, options, counted.total), options, team)


def starts_of(task: Task) -> restarts.Starts:
    """Where an exact learner starts. It fits labelled subsets with that same learner."""
    options = replace(task.options, batch_size=None, client=None)
    statistics = cache(lambda: Statistics(task) if task.program.is_directed else None)
    return restarts.Starts(task, lambda own, start: choose(replace(own, options=options), statistics()).steps(start))


@dataclass
class _Run:
    """The steps from one start. `best` is the last or, with validation, the one that did best on it."""

    held_out: Function | None
    best: Step | None = None
    rows: dict[int, tuple[float, float, float]] = field(default_factory=dict)  # by iteration
    doubt: str | None = doubts.INTERRUPTED  # until it ends
    stranded: bool = False  # it ended on a plateau
    confirms: bool = False  # it was cut short at an optimum that an earlier run has reached
    spurious: bool = False  # it ended in a spike, whose likelihood says nothing of its worth

    def add(self, step: Step) -> str:
        """Records a step, and returns a note for the progress bar."""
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

    def trails(self, leader: _Run, step: Step, same: float) -> bool:
        """Whether it has come to rest at the leader's optimum or above it, or is too slow ever to catch up."""
        if self.held_out or not (above := step.objective - leader.score) > -same * 1e-3:
            return False
        if (
            step.iteration >= _PROBATION
            and (self.rows[step.iteration // 2][0] - step.objective) * _PATIENCE < above - same
        ):
            return True
        return leader.doubt is None and step.gain <= (same / 10 if above <= same / 10 else same * 1e-5)

    @property
    def score(self) -> float:
        """What runs are compared by."""
        assert self.best is not None
        found = self.rows[self.best.iteration][2] if self.held_out else self.best.objective
        return math.inf if math.isnan(found) or self.spurious else found


class _Trainer:
    def __init__(self, task: Task, began: float, validation: Corpus | None, checkpoint: Checkpoint | None) -> None:
        self._task, self._began, self._validation, self._checkpoint = task, began, validation, checkpoint
        self._due, self._lock = time.perf_counter() + _CHECKPOINT_SECONDS, threading.Lock()
        self._runs: dict[int, _Run] = {}
        self._learner = learner = choose(task)
        self._spare = [learner]  # that no thread is using
        exact = learner.exact and learner.loss == "likelihood"
        self._starts = starts_of(task) if exact else restarts.Starts(task, None)

    def run_all(self) -> None:
        task, learner = self._task, self._learner
        comparable = learner.method not in SAMPLERS or self._validation is not None
        count, made = restarts.count(task, exact=learner.exact, comparable=comparable), 1
        with progress("fitting") as advance:
            began = time.perf_counter()
            self._run(learner, 0, self._starts.start(0, _lazily(learner)), None, advance)
            pace = (time.perf_counter() - began) / len(self._runs[0].rows)
            # A corpus of several parts already keeps every thread busy.
            apart = isinstance(task.corpus, Parts) and len(task.corpus.parts) == 1 and pace > _COMPILED_SECONDS
            if apart := apart and task.team.threads > 1:
                self._spare = []
            while made < count:  # in waves, so that a run can be judged by earlier ones, whatever the threads
                wave = range(made, min(count, 3 * made + 1))
                restart = partial(self._restart, leader=self._leader(), advance=advance)
                task.team.map(restart, wave, math.inf if apart else 0.0)
                if (made := wave.stop) == count:
                    confirmed = sum(not (run.spurious or run.stranded) for run in self._reached())
                    count += self._starts.more(made, confirmed, sum(len(run.rows) for run in self._runs.values()))
            if learner.function and task.options.iterations is None and not self._validation:
                self._move(made, advance, several=made > 1 and task.options.restarts is None)
            if learner.function and task.hidden and not self._validation and (made > 1 or not task.space.warm):
                shapes = {name: free.shape for name, free in task.space.places.items()}
                for states in hidden_states(task.program, task.counts.observed, shapes):
                    with suppress(UndefinedScore, ForbiddenExample):  # the model tells the states apart
                        self._order_states(states, advance, several=made > 1)

    def _restart(self, number: int, leader: _Run, advance: Callable[..., None]) -> None:
        """The first start has shown that the examples are possible. A later one at which they are not is dropped."""
        with self._lock:
            spare = self._spare.pop() if self._spare else None
        learner = spare or choose(_on_one_thread(self._task))
        with suppress(UndefinedScore, ForbiddenExample):
            self._run(learner, number, self._starts.start(number, _lazily(learner)), leader, advance)
        self._spare.append(learner)

    def _move(self, made: int, advance: Callable[..., None], *, several: bool) -> None:
        """Tries the moves from the best fit, and from any better one that they find."""
        loss, numbers = _lazily(self._learner), itertools.count(made)
        for _ in range(_ROUNDS):
            leader = self._leader()
            assert leader.best is not None and loss is not None
            for start in self._starts.moves(leader.best.x, loss, several=several):
                self._run(self._learner, number := next(numbers), start, leader, advance)
                if self._runs[number].score < leader.score - self._same(leader.score):
                    break
            else:
                return

    def _order_states(self, states: States, advance: Callable[..., None], *, several: bool) -> None:
        """Puts the best fit's states in order. Unless that is a symmetry, it descends again, and must end as low."""
        task, leader, loss = self._task, self._leader(), _lazily(self._learner)
        assert leader.best is not None and loss is not None
        if leader.doubt is not None or (start := in_order(states, task.space, leader.best.x)) is None:
            return
        highest = leader.score + self._same(leader.score) / 10
        with np.errstate(all="ignore"):
            value = loss(start)[0] + task.penalty(start)
            flagged = any(each is not None and each.any() for each in (leader.best.idle, leader.best.bounded))
            if abs(value - leader.score) <= _SYMMETRIC * abs(leader.score) and not flagged:
                leader.best = replace(leader.best, x=start)  # the same optimum, with its states under other names
                return
            if not value <= highest:
                start = np.where(task.space.among(states.logits), 0.0, start)  # they may be against a reference state
                if not (several and math.isfinite(loss(start)[0])):
                    return
        try:
            self._run(self._learner, _ORDERED, start, None, advance)
        finally:
            run = self._runs.pop(_ORDERED, _Run(None))
        if run.best and run.doubt is None and run.score <= highest and in_order(states, task.space, run.best.x) is None:
            leader.best = replace(run.best, iteration=leader.best.iteration)

    def _run(
        self, learner: Learner, number: int, start: Reals, leader: _Run | None, advance: Callable[..., None]
    ) -> None:
        """Follows a learner from that start until there is a reason to stop."""
        task, options, held_out = self._task, self._task.options, None
        if self._validation is not None:
            total = sum(self._validation.map(lambda part, _: float(part.weights.sum())))
            held_out = Smooth([self._validation.total(task.space, learner.held_out)], task.space.coordinates, total)
        run, most = _Run(held_out), learner.iterations if options.iterations is None else options.iterations
        same, done = self._same(leader.score) if leader else 0.0, 0
        for step in learner.steps(start):
            if task.team.stop[0]:  # Ctrl-C, on another thread
                return
            note = run.add(step)
            with self._lock:
                self._runs[number] = run
                advance(step.iteration - done, note)
                self._save()
            done = step.iteration
            if (step.runaway is not None and held_out) or run.overfits(step, options.patience):
                run.doubt = None
                return
            if leader and learner.function and run.trails(leader, step, same):
                run.doubt = None if step.objective <= leader.score + same else _OUTDONE
                run.confirms = True
                return
            if step.is_last or step.iteration >= most:
                break
        run.doubt, run.spurious = None if step.converged else doubts.of(task, step, start), step.collapsed
        if step.converged and step.idle is not None and step.idle.any() and run.best is step:
            self._settle_idle(run, step, learner)
        if learner.function and not step.collapsed and (state := self._starts.thin(step.x)):
            run.doubt, run.spurious = doubts.thin(state), True

    def _settle_idle(self, run: _Run, step: Step, learner: Learner) -> None:
        """A weight that no example reads goes back to its first value. In a curve, any other is on a plateau."""
        assert step.idle is not None and learner.function
        task, loss = self._task, learner.function()
        unread = self._starts.unread(step.idle, loss) if task.is_curve else step.idle
        unread = unread & ~task.thresholds
        x = np.where(unread, task.space.start, step.x)
        if (x != step.x).any() and loss(x)[0] + task.penalty(x) <= step.objective + 1e-12 * abs(step.objective):
            run.best = replace(step, x=x)
        if task.is_small and (stranded := step.idle & ~unread).any():
            run.doubt, run.stranded = doubts.plateau(task, stranded), True

    def _same(self, objective: float) -> float:
        """How close two objectives are that stand for one optimum."""
        task = self._task
        relative = _SAME * max(abs(objective), 1e-3)
        return (
            min(max(relative, _SAME / task.counts.total), _SAME_TOTAL / task.counts.total)
            if task.is_small
            else relative
        )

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
        return [run for run in runs if run.score <= least + self._same(least)]

    def _leader(self) -> _Run:
        """The run that ended lowest. Among equals, one that converged comes first, and one that went on to its end."""
        reached = self._reached()
        sound = [run for run in reached if run.doubt is None] or reached
        least = min(run.score for run in sound)
        return min(sound, key=lambda run: (run.confirms, run.score > least + 1e-9 * abs(least)))

    def result(self, *, interrupted: bool = False) -> tuple[Parameters, Training]:
        task, learner, reached, run = self._task, self._learner, self._reached(), self._leader()
        assert run.best is not None
        history, norms, losses = (tuple(column) for column in np.array(list(run.rows.values())).T.tolist())
        doubt = doubts.INTERRUPTED if interrupted else run.doubt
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
            task.counts.examples,
            len(task.space),
            time.perf_counter() - self._began,
            task.options.seed,
            interrupted,
            doubt,
            task.penalty.description(task.space),
            len(self._runs),
            len(reached),
            "" if isinstance(weights := task.options.example_weights, np.ndarray) else weights,
            _on_bounds(task, run.best) if doubt is None else None,
            tuple(name for name in task.program.random_variables if name not in task.counts.observed),
            fixed=tuple(task.options.fixed),
            left_out=task.counts.left_out,
        )


def _on_one_thread(task: Task) -> Task:
    team = Team(1)
    team.stop = task.team.stop
    return replace(
        task, corpus=replace(task.corpus, team=team) if isinstance(task.corpus, Parts) else task.corpus, team=team
    )


def _lazily(learner: Learner) -> Function | None:
    """The learner's mean loss, which is made when it is first called."""
    make = learner.function
    return None if make is None else lambda x: make()(x)


def _on_bounds(task: Task, step: Step) -> str | None:
    held = (step.x <= task.penalty.lower) | (step.x >= task.penalty.upper)
    places = np.flatnonzero(held if step.bounded is None else held | step.bounded)
    return ", ".join(doubts.titles(task, places)) or None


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
