"""Random values for the weights, at which each part of a score bears on the data.

A score is walked from the top, over a sample of its instances. Each node is handed an *aim*, `gain * node ~ target`,
and hands its arguments theirs:

| node | its arguments |
| --- | --- |
| a sum with a column in it | should cancel the column. So a weight that is subtracted from one lies among its values |
| a sum with an intercept | vary moderately about their means, and the intercept cancels them at one instance |
| a product | all but one are of moderate size by themselves, and the last makes up the scale |
| `exp`, `sigmoid` and the like | pass through 0 somewhere in the data, gently or sharply |

Where the column is an observed variable, the weights are fitted to it by least squares, one after another. Several
candidates are drawn at once, as further rows of the frame.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np

from fgc.base.arrays import Array, Flags, Integers, Reals
from fgc.base.errors import Error
from fgc.compiler import ir
from fgc.compiler.grounding.evaluate import Frame
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.grounding.values import Values
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Factor, Program

_INSTANCES = 1000  # of each factor
_COUNTS = ("poisson", "neg_binomial_2")  # families of counts whose first argument is the mean
_KINKS = ("min", "max", *ir.COMPARISONS)
_SATURATING = ("exp", "expm1", "sigmoid", "tanh", "Phi")
_GENTLE = ("softplus", "logsumexp", "lgamma", "least", "greatest", "real", "int", "not")  # not drawn sharp
_SHARPNESS = (-0.5, 1.5)  # powers of 10, by which an argument may outgrow 1 over the data


class _Way(Enum):
    SCORE = "each added term is to be moderate"
    SIZE = "in magnitude"
    ANCHOR = "at one instance"
    FIT = "by least squares"


@dataclass(frozen=True, eq=False)
class _Aim:
    way: _Way = _Way.SIZE
    target: Any = 1.0  # a number, or one for each row
    gain: Any = 1.0
    centred: bool = False  # an intercept takes up the mean
    sharp: int = 0  # 1 if a larger value makes a function steeper, and -1 if a smaller one does
    exact: bool = False  # a size is that of residuals, and needs no noise
    positive: bool = False  # it is divided by, or its root or logarithm is taken
    kinked: bool = False

    def at(self, rows: Integers) -> _Aim:
        target, gain = (each[rows] if np.ndim(each) else each for each in (self.target, self.gain))
        return replace(self, target=target, gain=gain)


class Drawer:
    """Draws starting weights for one sample of the examples.

    `first` are the stored weights, `free` their entries that are drawn, and `hidden` the variables that have no label.
    """

    def __init__(
        self,
        program: Program,
        inputs: Inputs,
        first: Mapping[str, Reals],
        free: Mapping[str, Integers],
        hidden: Collection[str],
    ) -> None:
        self.program, self.inputs, self.first, self.free, self.hidden = program, inputs, first, free, hidden
        self.frames: list[tuple[Factor, Frame]] = []
        for factor in (factor for factor in program.factors if factor.body.weighted and not factor.hard):
            frame = Values(inputs, {}).instances(factor)
            if frame.count > _INSTANCES:
                frame = frame.take(np.random.default_rng(0).choice(frame.count, _INSTANCES, replace=False))
            sketch = factor.conditional and factor.conditional.sketch
            self.frames.append((replace(factor, body=sketch) if sketch else factor, frame))
        self.frames.sort(key=lambda pair: not _reads_columns(pair[0].body))

    def draw(self, names: Collection[str], count: int, random: np.random.Generator | None, *, sharp: bool) -> Draw:
        """That many candidates for those weights. Without `random`, whatever may be 0 is, unless it is fitted."""
        found = Draw(self, names, count, random, sharp=sharp)
        for factor, frame in self.frames:
            rows = Frame(frame.count, frame.columns).repeat(count, frame.count * count)
            rows.columns["candidate"] = np.tile(np.arange(count), frame.count)
            with suppress(Error), np.errstate(all="ignore"):  # the learner says what is wrong with the data
                found.factor(factor, rows)
        return found


class Draw:
    """`weights` are [candidates, stored entries]. `kinks` are, by weight, (entries, where a score bends)."""

    def __init__(
        self, drawer: Drawer, names: Collection[str], count: int, random: np.random.Generator | None, *, sharp: bool
    ) -> None:
        self._program, self._hidden, self._random, self._sharp = drawer.program, drawer.hidden, random, sharp
        self.weights = {
            name: np.tile(each.ravel(), (count if name in names else 1, 1)) for name, each in drawer.first.items()
        }
        for name in (name for name in names if drawer.program.weights[name].covariance):  # variances alone are drawn
            side = drawer.program.weights[name].label_axes[-1].extent(drawer.inputs.sizes, drawer.inputs.batch.domains)
            self.weights[name] *= np.resize(np.eye(int(np.max(side))), self.weights[name].shape)
        self.kinks: dict[str, tuple[Integers, Reals]] = {}
        self._done: dict[str, Flags] = {}
        for name in (name for name in names if len(drawer.free[name])):
            done = np.ones(self.weights[name].shape, bool)
            done[:, drawer.free[name]] = False
            self._done[name] = done.ravel()
        self._values, self._visited = Values(drawer.inputs, self.weights), set[Node]()

    def factor(self, factor: Factor, frame: Frame) -> None:
        """Draws the weights that it reads. A rate that stands in several places is drawn where it meets a column."""
        for part in dict.fromkeys(part for part in factor.body.walk() if part.op in _SATURATING and part.weighted):
            elsewhere = ir.weights_in(ir.substitute(factor.body, {part: ir.const(0.0)}))
            whole = part.indices <= frame.columns.keys() and not part.fallible
            if whole and _reads_columns(part) and set(ir.weights_in(part)) <= set(elsewhere):
                self._aim(part, frame, _Aim())
        if (
            (conditional := factor.conditional)
            and conditional.family in _COUNTS
            and conditional.child.role == "observed"
        ):
            address = ir.apply("+", Node("start", ir.INT, (), conditional.child.name), conditional.cell)
            counts = self._value(ir.load(Node("data", ir.REAL, (), conditional.child.name), address), frame)
            self._aim(conditional.arguments[0], frame, _Aim(_Way.FIT, counts + 0.1))
        self._aim(factor.body, frame, _Aim(_Way.SCORE))

    def _value(self, node: Node, frame: Frame) -> Array:
        return frame.full(self._values.value(node, frame))

    def _is_open(self, node: Node) -> bool:
        """Whether it reads a weight that has yet to be drawn."""
        if node.op == "weight":
            return node.detail in self._done and node not in self._visited
        return node.weighted and any(map(self._is_open, node.args))

    def _aim(self, node: Node, frame: Frame, aim: _Aim) -> None:
        if not (frame.count and self._is_open(node)):
            return
        match node:
            case Node("weight"):
                self._weight(node, frame, aim)
            case Node("check", (_, value)):
                self._aim(value, frame, aim)
            case Node("+" | "-" | "neg"):
                self._sum(list(_addends(node)), frame, aim)
            case Node("*" | "/" | "sqrt") | Node("**", (_, Node("const"))):
                self._product(node, frame, aim)
            case Node("if", (test, then, otherwise)):
                self._aim(test, frame, _Aim())
                holds = self._value(test, frame)
                for rows, branch in ((np.flatnonzero(holds), then), (np.flatnonzero(~holds), otherwise)):
                    self._aim(branch, frame.take(rows), aim.at(rows))
            case _ if node.op in ir.REDUCTIONS:
                terms = self._values.through(frame.marked(), node.args[:-1])
                inner = aim.at(terms.columns["origin"]) if node.op == "sum" else _Aim()
                crowd = math.sqrt(max(terms.count / frame.count, 1)) if inner.way == _Way.SIZE else 1.0
                self._aim(node.args[-1], terms, replace(inner, gain=inner.gain * crowd))
            case _:
                self._function(node, frame, aim)

    def _function(self, node: Node, frame: Frame, aim: _Aim) -> None:
        known = [argument for argument in node.args if not self._is_open(argument)]
        if node.op in _KINKS and (node.op in ir.COMPARISONS or any(map(_varies, known)) or node.args[-1].op == "const"):
            self._sum([*_addends(node.args[0]), *_addends(node.args[1], -1.0)], frame, _Aim(kinked=True))
        elif node.op == "exp" and aim.way != _Way.SCORE:
            way = _Way.FIT if aim.way == _Way.FIT else _Way.ANCHOR
            self._aim(node.args[0], frame, _Aim(way, np.log(abs(aim.target / aim.gain)), sharp=1))
        elif node.op == "**" and known == [node.args[0]]:
            self._aim(node.args[1], frame, _Aim(gain=np.log(abs(self._value(known[0], frame)))))
        inner = _Aim(sharp=node.op not in _GENTLE, kinked=node.op == "abs")
        inner = _Aim(positive=True) if node.op in ("log", "**", "lgamma") else inner
        for argument in node.args:
            self._aim(argument, frame, aim if node.op in ("min", "max") else inner)

    def _sum(self, terms: Sequence[tuple[float, Node]], frame: Frame, aim: _Aim) -> None:
        if aim.way == _Way.SCORE:
            for _, term in sorted(terms, key=lambda pair: not _reads_columns(pair[1])):
                self._aim(term, frame, aim)
            return
        unknown, known = (
            [pair for pair in terms if self._is_open(pair[1])],
            [p for p in terms if not self._is_open(p[1])],
        )
        column = sum(sign * self._value(term, frame) for sign, term in known)
        if aim.way == _Way.SIZE and any(_varies(term) for _, term in known):
            observed = any(_reads(term, self._program.densities) for _, term in known) and not aim.positive
            way, unit = _Way.FIT if observed else _Way.ANCHOR, _root_mean_square(column - np.nanmean(column))
            aim = _Aim(way, (1 if aim.positive else -1) * column / unit, 1 / unit, kinked=aim.kinked)
        elif aim.way != _Way.SIZE:
            aim = replace(aim, target=aim.target - aim.gain * column)
        level = [pair for pair in unknown if not _varies(pair[1])]
        sloped = [pair for pair in unknown if pair not in level]
        left = 0.0 if aim.way == _Way.SIZE else aim.target
        for number, (sign, term) in enumerate(sloped):
            centred = aim.centred or (bool(level) and not aim.positive)
            own = replace(
                aim, gain=aim.gain * sign, centred=centred, target=aim.target if aim.way == _Way.SIZE else left
            )
            if aim.way == _Way.ANCHOR and (level or number + 1 < len(sloped)):
                own = replace(own, way=_Way.SIZE, target=1.0)
            self._aim(term, frame, own)
            left = left - own.gain * self._value(term, frame)
        cancels = aim.way != _Way.SIZE or (sloped and not aim.positive)
        for sign, term in sorted(level, key=lambda pair: not pair[1].states):
            own = replace(aim, gain=aim.gain * sign, centred=False)
            self._aim(
                term,
                frame,
                replace(own, way=_Way.ANCHOR if aim.way == _Way.SIZE else aim.way, target=left) if cancels else own,
            )
            left = left - own.gain * self._value(term, frame)

    def _product(self, node: Node, frame: Frame, aim: _Aim) -> None:
        powers: dict[Node, float] = {}
        for factor, power in _factors(node):
            powers[factor] = powers.get(factor, 0.0) + power
        unknown = sorted((f for f in powers if self._is_open(f)), key=lambda f: (_freedom(f), powers[f] < 0))
        for factor in unknown[:-1]:
            self._aim(factor, frame, _Aim(positive=powers[factor] < 0 or not float(powers[factor]).is_integer()))
        last, others = unknown[-1], [factor for factor in powers if factor != unknown[-1]]
        power, way, target = powers[last], aim.way, aim.target
        gain = math.prod((self._value(factor, frame) ** float(powers[factor]) for factor in others), start=aim.gain)
        exact = aim.exact or (power < 0 and any(_reads(f, self._program.densities) for f in others))
        if way == _Way.SCORE and power == 1 and all(factor.op == "const" for factor in others):
            pass
        elif way == _Way.SCORE or (way == _Way.ANCHOR and (power != 1 or any(map(_varies, others)))):
            way, target = _Way.SIZE, 1.0
        if power == 1:
            self._aim(last, frame, replace(aim, way=way, target=target, gain=gain))
        elif power:
            sizes = [abs(each) ** (1 / abs(power)) for each in (target, gain)]
            target, gain = sizes if power > 0 else sizes[::-1]
            positive, sharp = power < 0 or not float(power).is_integer(), aim.sharp * (1 if power > 0 else -1)
            self._aim(last, frame, _Aim(_Way.SIZE, target, gain, sharp=sharp, exact=exact, positive=positive))

    def _weight(self, node: Node, frame: Frame, aim: _Aim) -> None:
        weight, values, random = self._program.weights[node.detail], self.weights[node.detail], self._random
        address, candidate = self._value(node.args[0], frame), frame.full(frame.columns["candidate"])
        target, gain = frame.full(aim.target) * 1.0, frame.full(aim.gain) * 1.0
        self._visited.add(node)
        key, done = candidate * values.shape[1] + address, self._done[node.detail]
        rows = np.flatnonzero(np.isfinite(target + gain) & ~done[key] & ((gain != 0) | aim.centred))
        if not len(rows):
            return
        (entries, group), target, gain = np.unique(key[rows], return_inverse=True), target[rows], gain[rows]
        count = np.bincount(group)

        def mean(numbers: Reals) -> Reals:
            return np.asarray(np.bincount(group, numbers) / count)

        if aim.centred:
            spread = gain - mean(gain)[group]
            varies = (mean(spread**2) > 1e-28 * mean(gain**2))[group]
            gain = np.where(varies, spread, gain)
            target = target - mean(target)[group] * (varies & (aim.way == _Way.FIT))
        size = np.sqrt(mean(target**2) / mean(gain**2))
        chooses = any(state.detail.name in self._hidden for state in node.states)
        if aim.way in (_Way.SIZE, _Way.SCORE):
            found = size * self._noise(len(entries), aim, signed=weight.lower < 0 and not aim.positive)
        elif random is not None and (aim.way == _Way.ANCHOR or (chooses and not aim.centred)):
            found, order = np.empty(len(entries)), random.permutation(len(rows))
            found[group[order]] = (target / gain)[order]
            if aim.kinked and aim.way == _Way.ANCHOR:
                self.kinks[node.detail] = address[rows], target / gain
        else:
            found = mean(target * gain) / mean(gain**2)
            found += size * self._noise(len(entries), _Aim(), signed=True) * chooses
        # Out of its range, it is mirrored; failing that, it is anywhere between its bounds or one size from its one.
        share = 0.5 if random is None else random.uniform(0.1, 0.9, len(entries))
        step = share * (weight.upper - weight.lower if math.isfinite(weight.upper - weight.lower) else size)
        for other in (-found, weight.lower + step, weight.upper - step, values.flat[entries]):
            found = np.where(weight.allows(found) & (found != weight.lower) & (found != weight.upper), found, other)
        values.flat[entries], done[entries] = found, True

    def _noise(self, count: int, aim: _Aim, *, signed: bool) -> Any:
        """Factors of a size."""
        random = self._random
        if random is None or aim.exact:
            return 0.0 if signed and not aim.exact else 1.0
        if aim.sharp and self._sharp:
            return 10 ** (aim.sharp * random.uniform(*_SHARPNESS, count)) * random.choice([1, -1][: 1 + signed], count)
        return random.normal(0, 0.6, count) if signed else np.exp(random.normal(0, 0.7, count))


def _addends(node: Node, sign: float = 1.0) -> Iterator[tuple[float, Node]]:
    if node.op in ("+", "-", "neg"):
        yield from _addends(node.args[0], -sign if node.op == "neg" else sign)
        for second in node.args[1:]:
            yield from _addends(second, sign if node.op == "+" else -sign)
    else:
        yield sign, node


def _factors(node: Node, power: float = 1.0) -> Iterator[tuple[Node, float]]:
    """Each with its power."""
    if node.op in ("*", "/"):
        yield from _factors(node.args[0], power)
        yield from _factors(node.args[1], power if node.op == "*" else -power)
    elif node.op == "neg":
        yield from ((ir.const(-1.0), power), *_factors(node.args[0], power))
    elif node.op == "check" and node.weighted:
        yield from _factors(node.args[1], power)
    elif node.weighted and (node.op == "sqrt" or (node.op == "**" and node.args[1].op == "const")):
        yield from _factors(node.args[0], power * (0.5 if node.op == "sqrt" else node.args[1].detail))
    else:
        yield node, power


def _freedom(node: Node) -> int:
    """How well a factor can take any scale: a weight; a sum that no column fixes; an exponential; anything else."""
    if node.op in ("+", "-", "sum", "if"):
        return 2 * all(term.weighted for _, term in _addends(node))
    return {"weight": 3, "exp": 1}.get(node.op, 0)


def _varies(node: Node) -> bool:
    """Whether it differs between instances that read the same entries of the weights."""
    if node.op in ("weight", "const", "load", "index", "state", "size"):
        return node.op not in ("weight", "const")
    return any(map(_varies, node.args[node.op in ("check", "if") :]))


def _reads_columns(node: Node) -> bool:
    return any(part.op == "data" and part.type == ir.REAL for part in node.walk())


def _reads(node: Node, names: Collection[str]) -> bool:
    return any(part.op == "data" and part.detail in names for part in node.walk())


def _root_mean_square(values: Reals) -> float:
    found = math.sqrt(np.nanmean(np.square(values)))
    return found if 0 < found < math.inf else 1.0
