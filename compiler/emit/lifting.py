"""Parts of a block's scores as stages of their own, so that the loop over rows that is left takes whole vectors.

| part | becomes |
| --- | --- |
| a sum over weights, such as a linear predictor | a column. It is worked out once, and its gradient pulled once |
| a logsumexp | columns of its terms, of their highest, of the sum of their exponentials, and of the result |
| a dear part that several states share, such as a normaliser | a column |
| data that lie a stride apart, and that every state reads | a copy with the rows side by side |
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from fgc.compiler import ir
from fgc.compiler.emit.loops import Derived, local
from fgc.compiler.emit.stages import Stage, is_short, stride
from fgc.compiler.ir import Node
from fgc.compiler.ir.derivatives import is_flat
from fgc.compiler.ir.program import SufficientStatistic
from fgc.compiler.schedule.placing import Score

_DEAR = ("exp", "log", "log1p", "softplus", "sigmoid", "lgamma")
Axes = tuple[tuple[Node, Node], ...]


def lifted(stage: Stage) -> list[Stage]:
    """Stages, each of which reads only those before it. The last takes the place of the given one."""
    lifter = _Lifter(stage)
    last = lifter.rewritten(stage) if stage.layout == "rows" else stage
    return [*lifter.stages, last]


class _Lifter:
    def __init__(self, whole: Stage) -> None:
        assert whole.rows
        self.stages: list[Stage] = []
        self._name, self._rows = whole.arrays.values, whole.rows
        self._made: dict[object, Node] = {}

    def rewritten(self, stage: Stage) -> Stage:
        return replace(stage, scores=tuple(self._score(score, stage.axes) for score in stage.scores))

    def _score(self, score: Score, states: Axes) -> Score:
        loops = [step for step in score.steps if step.op == "loop"]
        guards = [step for step in score.steps if step.op != "loop"]
        if not (score.factor and all(map(_is_an_axis, loops))) or any(g.weighted or g.fallible for g in guards):
            return score
        axes, entries = (*((loop.detail, loop.args[1]) for loop in loops), *states), dict[Node, Node]()
        for number, whole in enumerate((*guards, score.value)):
            passed = replace(score, steps=tuple(ir.substitute(g, entries) for g in guards[:number]), statistics=())
            unread = {index for index, _ in states}.difference(*(guard.indices for guard in passed.steps))
            for part in self._parts(whole, unread):
                entries[part] = self._entry(replace(passed, value=part), axes)
        statistics = tuple(self._statistic(each, passed, axes, unread, entries) for each in score.statistics)
        steps = tuple(ir.substitute(step, entries) for step in score.steps)
        return replace(score, steps=steps, value=ir.substitute(score.value, entries), statistics=statistics)

    def _statistic(
        self, statistic: SufficientStatistic, passed: Score, axes: Axes, unread: set[Node], entries: dict[Node, Node]
    ) -> SufficientStatistic:
        """The statistic, rewritten with the score's `entries`, and with columns of the data that its own loops read."""
        counts, entries = dict[Node, Node](), dict(entries)
        for step in statistic.steps if statistic.steps and is_short(statistic.steps[0]) else ():
            outer = [n for index, n in counts.items() if step.op == "loop" and step.args == (ir.ZERO, index + 1)]
            if not (outer or _is_an_axis(step)):  # the first is over a triangle
                return statistic.rewritten(partial(ir.substitute, by=entries))
            counts[step.detail] = outer[0] if outer else step.args[1]
        for part in (*self._parts(statistic.above, unread), *self._parts(statistic.below, unread)):
            if part.op == "load" and len(part.indices & counts.keys()) == 1:
                entries[part] = self._entry(replace(passed, value=part), (*axes, *counts.items()))
        return statistic.rewritten(partial(ir.substitute, by=entries))

    def _parts(self, whole: Node, states: set[Node]) -> list[Node]:
        """The parts of a value that deserve stages.

        Only those that every pass works out are taken, and so none within a branch.
        """
        found, waiting, row = [], [whole], self._rows.index
        while waiting:
            if row not in (node := waiting.pop()).indices:
                continue
            shared = bool(states - node.indices)
            if node.op == "load":
                numbers = node.args[0].op == "argument" and node.type in (ir.REAL, ir.BOOL)
                found += [node] * (shared and numbers and stride(node, row) not in (0, 1))
            elif node.op == "sum" and node.type == ir.REAL:
                short = bool(states & node.indices) and is_short(node.args[0])
                found += [node] * (node.weighted and (short or node is not whole))
            elif node.op == "logsumexp":
                found += [node] * (len(node.args) == 2 and _is_an_axis(node.args[0]))
            elif shared and node.type == ir.REAL and not is_flat(node) and self._is_dear(node):
                found.append(node)
            elif node.op not in (*ir.REDUCTIONS, "weight"):
                waiting += node.args[:1] if node.op == "if" else node.args
        return found

    def _is_dear(self, node: Node) -> bool:
        return any(part.op in _DEAR and self._rows.index in part.indices for part in node.walk())

    def _entry(self, score: Score, axes: Axes) -> Node:
        """What reads its value, from a stage over those of the axes that it depends on."""
        axes = tuple(axis for axis in axes if axis[0] in score.indices)
        names = {index: Node("index", ir.INT, (), (-5, "", number)) for number, (index, _) in enumerate(axes)}
        key = *(ir.substitute(part, names) for part in score.parts), *(count for _, count in axes)
        if key not in self._made:
            entry = self._stage(self._log_sum(score, axes) if score.value.op == "logsumexp" else score, axes)
            self._made[key] = ir.substitute(entry, names)
        return ir.substitute(self._made[key], {name: index for index, name in names.items()})

    def _log_sum(self, score: Score, axes: Axes) -> Score:
        loop, body = score.value.args
        term = self._stage(replace(score, value=body), (*axes, (loop.detail, loop.args[1])))
        highest = ir.apply("max", ir.reduce("greatest", (loop,), term), ir.const(-1e308))
        peak = self._stage(replace(score, value=Node("frozen", ir.REAL, (highest,))), axes)  # any number would do
        total = self._stage(replace(score, steps=(loop, *score.steps), value=ir.apply("exp", term - peak)), axes)
        return replace(score, value=peak + ir.apply("log", total))

    def _stage(self, score: Score, axes: Axes) -> Node:
        value, flat = score.value, not score.value.weighted or score.value.op == "frozen"
        if value.op == "load":
            score = replace(
                score, value=ir.choose(value, ir.const(1.0), ir.const(0.0)) if value.type == ir.BOOL else value
            )
        elif value.op == "sum" and axes and is_short(value.args[0]):
            score = self._score(replace(score, steps=(*score.steps, *value.args[:-1]), value=value.args[-1]), axes)
        else:
            score = self._score(score, axes)
        name = f"{self._name}_part{len(self.stages)}"
        stage = Stage(Derived(name, "" if flat else f"g_{name}"), axes, (score,), self._rows, "rows", is_part=True)
        self.stages.append(stage)
        entry = ir.load(local(name, ir.REAL), stage.present) if flat else stage.entry()
        return ir.apply("!=", entry, ir.const(0.0)) if value.type == ir.BOOL else entry


def _is_an_axis(step: Node) -> bool:
    """Whether it is a loop from 0 to a count that is the same for the whole call."""
    return step.op == "loop" and step.args[0] == ir.ZERO and step.args[1].op in ("const", "argument")
