"""Small random programs, valid by construction, which between them use every construct of the language.

A factor is a *frame* (its `for` clause, and the entries of variables that an instance reads) around a random typed
expression. Tables, weights and defs are declared as that expression comes to need them. Every added term reads every
entry of its frame outside the branches of an `if`, so that all terms keep the same instances.
"""

import itertools
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from oracle import Oracle, spelling

WORDS = ["The", "the", "cat", "Cats", "1.80", "NA", "B-NP", "été", "x2", "#"]
TEXT_FUNCTIONS = {
    "{}": lambda word: word,
    "lower({})": str.lower,
    "prefix({}, 1)": lambda word: word[:1],
    "suffix({}, 2)": lambda word: word[-2:],
    "drop(lower({}), 1)": lambda word: word.lower()[1:],
}


@dataclass(repr=False)
class Program:
    text: str
    data: dict  # with the sizes
    weights: dict  # as the oracle takes them
    evidence: dict
    consts: dict
    targets: list  # a few distinct entries of variables, such as "y[0]"
    expression: str  # something to take the expectation of
    redraw: Callable[[], dict]  # other data for the same text, with other sizes where the model allows them

    def oracle(self, **changes):
        given = {"data": self.data, "weights": self.weights, "evidence": self.evidence, "consts": self.consts}
        return Oracle(self.text, **given | changes)

    def integrated(self, nodes):
        """(log Z, the marginals of `y`), with `level[0]` integrated over evenly spaced nodes."""
        level = self.evidence["level"]
        oracles = [self.oracle(evidence=self.evidence | {"level": [value, *level[1:]]}) for value in nodes]
        masses = np.exp([oracle.log_z() for oracle in oracles]) * (nodes[1] - nodes[0])
        marginals = np.average([oracle.marginals()["y"] for oracle in oracles], axis=0, weights=masses)
        return np.log(masses.sum()), marginals

    def __repr__(self):
        shown = ("data", "weights", "evidence", "consts", "targets", "expression")
        notes = (f"# {name} = {getattr(self, name)!r}".replace("\n", "") for name in shown)
        return "\n".join([self.text, *notes])


def program(seed, *, global_factors=False, hard=False, weights=False, text=False, nonlinear=False, assignments=1000):
    """The same program for the same arguments. At least one assignment fits its constraints and its evidence."""
    rng = random.Random(seed)
    while True:
        made = _Writer(rng, global_factors, hard, weights or nonlinear, text, nonlinear).program(assignments)
        if made and (not hard or made.oracle().log_z() > -math.inf):
            return made


def directed_program(seed, *, mixed=False, assignments=1000):
    """Every factor is a `~`, but for one or two if `mixed`. It has `real` and `int` variables, with gaps."""
    rng = random.Random(seed)
    while True:
        made = _Writer(rng, False, False, True, False, True).directed(assignments, mixed)
        if made and made.oracle().log_z() > -math.inf:
            return made


def gap_program(seed):
    """A `directed_program` whose `level[0]` is a hidden real: it is missing, and the next entry is linear in it."""
    rng = random.Random(seed)
    while True:
        made = _Writer(rng, False, False, True, False, True).directed(30, False)
        laws = re.findall(r"level\[(?:0|i\+1)\] ~ (.*)", made.text) if made else []
        if len(laws) == 2 and "level[i] / 2" in laws[1] and not re.search("censored|von_mises|density", str(laws)):
            level = made.evidence["level"]
            if level[1:] and level[1] is not None and made.oracle().log_z() > -math.inf:
                level[0] = None
                return made


def tree_program(seed, *, beside=False, assignments=1100):
    """A tree is required, with factors on its single arcs or spans; if `beside`, also one that joins two."""
    rng = random.Random(seed)
    while True:
        made = _Writer(rng, False, True, True, False, False).tree(assignments, beside)
        if made and made.oracle().log_z() > -math.inf:
            return made


@dataclass(frozen=True)
class _Axis:
    text: str
    labels: tuple

    @property
    def sizes(self):
        return re.findall(r"\w+", self.text)

    @property
    def numeric(self):
        return all(isinstance(item, int) for item in self.labels)


@dataclass(frozen=True)
class _Value:
    """An expression that takes its values in `axis`."""

    text: str
    axis: _Axis


@dataclass
class _Frame:
    loops: str = ""
    cells: list = field(default_factory=list)  # entries of variables
    known: list = field(default_factory=list)  # indices, and data at them


_BOOL = _Axis("bool", (False, True))
_DOMAINS = {
    "Sky": ('{sun, fog, "B-NP"}', ("sun", "fog", "B-NP")),
    "Side": ("{left, right}", ("left", "right")),
    "Spin": ("{-1, 1}", (-1, 1)),
    "Down": ("{2, 1}", (2, 1)),
    "Gaps": ("{3, 0, 1}", (3, 0, 1)),
    "Level": ("1..3", (1, 2, 3)),
    "Only": ("{one}", ("one",)),
}


def _literal(value):
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return f'"{value}"' if isinstance(value, str) and not value.isidentifier() else spelling(value)


def _joined(items):
    return ", ".join(item.text for item in items)


def _subscripted(name, items):
    return f"{name}[{_joined(items)}]" if items else name


class _Writer:
    def __init__(self, rng, global_factors, hard, weights, text, nonlinear):
        self.nonlinear = nonlinear
        self.rng, self.global_factors, self.hard, self.weighted, self.text = rng, global_factors, hard, weights, text
        self.lines, self.data, self.weights, self.consts = [], {}, {}, {}
        self.variables = {}  # name: (axes, type)
        self.shared_weights = {}  # axes: name
        self.draws = {}  # name of data: (axes, a function that draws an entry)
        self.serial = itertools.count()
        self.guards = None  # a generator of its own, in programs whose weights may have guards

    def chance(self, p):
        return self.rng.random() < p

    def pick(self, *options):
        """One of the options that are not false; a function is called."""
        choice = self.rng.choice([option for option in options if option])
        return choice() if callable(choice) else choice

    def fresh(self, stem):
        return f"{stem}{next(self.serial)}"

    def real(self):
        return round(self.rng.gauss(0, 0.7), 2)

    def filled(self, axes, draw):
        return [self.filled(axes[1:], draw) for _ in axes[0].labels] if axes else draw()

    def some_labels(self, axis):
        return self.rng.sample(axis.labels, self.rng.randint(1, max(1, len(axis.labels) - 1)))

    def label_set(self, axis):
        return f"{{{', '.join(map(_literal, self.some_labels(axis)))}}}"

    # Declarations

    def size(self, name, length):
        if self.chance(0.6):
            self.lines.append(f"size {name}")
            self.data[name] = length
        else:
            if self.chance(0.3):
                self.consts[name] = length
            self.lines.append(f"const {name} = {length + (name in self.consts)}")
        return _Axis(name, tuple(range(length)))

    def kind(self):
        name = self.rng.choice([*_DOMAINS, "bool", "bool", "bool", "count", "range"])
        if name == "count":
            return self.size(self.fresh("K"), self.rng.randint(2, 3))
        if name in _DOMAINS and (line := f"domain {name} = {_DOMAINS[name][0]}") not in self.lines:
            self.lines.append(line)
        inline = {"bool": _BOOL, "range": _Axis("-1..1", (-1, 0, 1))}
        return inline[name] if name in inline else _Axis(name, _DOMAINS[name][1])

    def variable(self, name, axes, kind):
        self.lines.append(f"var {_subscripted(name, axes)}: {kind.text}")
        self.variables[name] = axes, kind

    def given(self, axes, kind, draw):
        name = self.fresh("x")
        self.lines.append(f"data {_subscripted(name, axes)}: {kind}")
        self.draws[name], self.data[name] = (axes, draw), self.array(axes, draw)
        return name

    def array(self, axes, draw):
        lengths = [len(axis.labels) for axis in axes]
        return self.filled(axes, draw) if all(lengths) else np.zeros(lengths, int)  # lists lose axes after an empty one

    def redraw(self):
        shaping = {axis.text for axes in self.shared_weights for axis in axes}
        sizes = {name: length for name, length in self.data.items() if name not in self.draws}
        longer = {name: _Axis(name, tuple(range(length + 1))) for name, length in sizes.items() if name[0] in "nm"}
        longer = {name: axis for name, axis in longer.items() if name not in shaping and self.chance(0.5)}
        return {name: length + (name in longer) for name, length in sizes.items()} | {
            name: self.array([longer.get(axis.text, axis) for axis in axes], draw)
            for name, (axes, draw) in self.draws.items()
        }

    def given_labels(self, axes, kind):
        return self.given(axes, kind.text, lambda: self.rng.choice(kind.labels))

    def fixed(self, axes):
        return all(axis.labels and self.data.keys().isdisjoint(axis.sizes) for axis in axes)

    def table(self, keys, kind, draw):
        """An entry of a new const or data."""
        axes = [key.axis for key in keys]
        if not self.fixed(axes) or self.chance(0.4):
            return _subscripted(self.given(axes, kind, draw), keys)
        return _subscripted(self.const(axes, draw), keys)

    def const(self, axes, draw):
        name = self.fresh("c")
        self.lines.append(f"const {_subscripted(name, axes)} = {_literal(self.filled(axes, draw))}")
        return name

    def weight(self, keys):
        axes = tuple(key.axis for key in keys)
        if axes not in self.shared_weights or self.chance(0.5):
            name, values = self.fresh("w"), np.array(self.filled(axes, self.real))
            modifier = clause = ""
            if len(axes) > 1 and axes[-1] == axes[-2] and self.chance(0.5):
                modifier, values = "symmetric ", (values + values.swapaxes(-1, -2)) / 2
            if self.chance(0.15):
                clause, values = " >= 0", abs(values)
            if self.chance(0.15):
                clause += f" = {abs(self.real())}"
            else:
                self.weights[name] = values
            self.lines.append(f"{modifier}weight {_subscripted(name, axes)}{clause}")
            if name in self.weights and not modifier:
                self.guarded(name, axes)
            self.shared_weights[axes] = name
        return _subscripted(self.shared_weights[axes], keys)

    def text_weight(self, cells, known):
        """An entry of a weight that is keyed by words, by a function of them, or by a bag."""
        where = [item for item in known if item.text in ("i", "e")][:1]
        axes, name = [item.axis for item in where], self.fresh("w")
        if self.chance(0.3):
            draws = (
                lambda: self.rng.sample(WORDS, self.rng.randint(0, 3)),
                lambda: {word: self.real() for word in self.rng.sample(WORDS, 2)} | {"pos": "NN"},
            )
            keys = [_subscripted(self.given(axes, "bag", self.rng.choice(draws)), where)]
            vocabulary = [[*WORDS, "pos=NN"]]
        else:
            forms = self.rng.sample(list(TEXT_FUNCTIONS), self.rng.choice([1, 1, 2]))
            keys = [form.format(self.word(where)) for form in forms]
            vocabulary = [sorted(set(map(TEXT_FUNCTIONS[form], WORDS))) for form in forms]
        declared = ", ".join(["text"] * len(keys) + [cell.axis.text for cell in cells])
        self.lines.append(f"weight {name}[{declared}]")
        rows = [row for row in itertools.product(*vocabulary) if self.chance(0.7)]
        states = list(itertools.product(*(cell.axis.labels for cell in cells)))
        self.weights[name] = {(*row, *state): self.real() for row in rows for state in states}
        return f"{name}[{', '.join(keys + [cell.text for cell in cells])}]"

    def word(self, where):
        return _subscripted(self.given([item.axis for item in where], "text", lambda: self.rng.choice(WORDS)), where)

    # Expressions. Each reads all of `cells` and may read `known`; each is an atom or is in parentheses.

    def split(self, cells):
        cells = self.rng.sample(cells, len(cells))
        at = self.rng.randint(1, len(cells) - 1) if len(cells) > 1 else self.rng.randint(0, 1)
        return cells[:at], cells[at:]

    def keys(self, cells, known):
        keys = [item for item in known if self.chance(0.4)][:2] + cells
        return self.rng.sample(keys, len(keys)) if self.chance(0.3) else keys

    def through_def(self, write, cells, depth):
        """`write`'s expression as a def, whose parameters have the names of the caller's indices."""
        parameters = [_Value(name, cell.axis) for name, cell in zip("ijepq", cells, strict=False)]
        body, name = write(parameters, [], depth), self.fresh("f")
        self.lines.append(f"def {name}({_joined(parameters)}) = {body}")
        return f"{name}({_joined(cells)})"

    def test(self, item):
        """A truth value from one label."""
        one = _literal(self.rng.choice(item.axis.labels or [0]))
        integers = item.axis.numeric and item.axis != _BOOL
        return self.pick(
            item.axis == _BOOL and item.text,
            item.axis == _BOOL and f"(not {item.text})",
            f"({item.text} {self.pick('==', '!=')} {one})",
            item.axis.labels and f"({item.text} {self.pick('in', 'not in')} {self.label_set(item.axis)})",
            integers and f"({item.text} {self.pick('<', '<=', '>', '>=')} {one})",
            integers and self.pick(f"(0 <= {item.text} < 2)", f"({item.text} in 1..2)"),
            self.text and item.axis.text == "Sky" and f'(prefix({item.text}, 2) == "B-")',
            self.text and item.axis.text == "Sky" and f'(shape({item.text}) == "x")',
        )

    def truth(self, cells, known, depth):
        if not cells:
            where = self.rng.sample(known, min(len(known), 1))
            return self.pick(
                known and (lambda: self.test(self.rng.choice(known))),
                lambda: _subscripted(self.given_labels([item.axis for item in where], _BOOL), where),
                lambda: f"({self.table(where, 'real', self.real)} > 0.005)",
                self.text and (lambda: f'(shape({self.word(where)}) in {{"x", "Xx", "d.d"}})'),
                self.text and (lambda: f'(lower({self.word(where)}) != "the")'),
            )
        if len(cells) == 1 and (depth <= 0 or self.chance(0.6)):
            return self.test(cells[0])
        if len(cells) == 2 and cells[0].axis == cells[1].axis and self.chance(0.5):
            return f"({cells[0].text} {self.pick('==', '!=')} {cells[1].text})"
        left, right = self.split(cells)

        def joined(write, *operators):
            return f"({write(left, known, depth - 1)} {self.pick(*operators)} {write(right, known, depth - 1)})"

        return self.pick(
            lambda: joined(self.truth, "and", "or", "implies", "==", "!="),
            lambda: f"(not {joined(self.truth, 'and', 'or')})",
            # Not `a == 0` itself, which is an error where 0 is not one of a's labels.
            lambda: joined(self.integer, "<", "<=", "+ 0 == 0 +", "+ 0 != 0 +", ">", ">="),
            depth > 0 and (lambda: self.through_def(self.truth, cells, depth - 1)),
        )

    def integer(self, cells, known, depth):
        if not cells:
            numeric = [item.text for item in known if item.axis.numeric]
            return self.pick(str(self.rng.randint(0, 2)), "n", numeric and self.rng.choice(numeric))
        if len(cells) == 1 and cells[0].axis.numeric and self.chance(0.6):
            return cells[0].text
        left, right = self.split(cells)

        def part(some):
            return self.integer(some, known, depth - 1)

        return self.pick(
            lambda: self.table(self.keys(cells, known), "int", lambda: self.rng.randint(-2, 2)),
            lambda: self.truth(cells, known, depth - 1),
            depth > 0 and (lambda: f"({part(left)} {self.pick('+', '-', '*')} {part(right)})"),
            depth > 0 and (lambda: f"{self.pick('min', 'max')}({part(left)}, {part(right)})"),
            depth > 0 and (lambda: self.pick("({} % 2)", "({} // 2)", "({} % -3)", "abs({})").format(part(cells))),
        )

    def number(self, cells, known, depth):
        def lookup():
            return self.table(self.keys(cells, known), "real", self.real)

        if not cells:
            return self.pick(f"({self.real()})", lookup)
        if depth <= 0:
            return self.pick(lookup, lambda: self.truth(cells, known, 0))
        left, right = self.split(cells)
        forms = ("exp(-abs({}))", "sqrt(abs({}))", "log(1 + abs({}))", "({} / 2)", "(-{} ** 2 / 4)", "(+{})")

        def part(some):
            return self.number(some, known, depth - 1)

        return self.pick(
            lookup,
            lambda: self.truth(cells, known, depth),
            lambda: f"(0.3 * {self.integer(cells, known, depth)})",
            lambda: f"({part(left)} * {part(right)})",
            lambda: f"abs({part(left)} {self.pick('+', '-')} {part(right)})",
            lambda: f"{self.pick('min', 'max')}({part(left)}, {part(right)})",
            lambda: self.pick(*forms).format(part(cells)),
            lambda: f"({part(left)} if {self.truth(cells, known, depth - 1)} else {part(right)})",
            lambda: self.through_def(self.number, cells, depth - 1),
            lambda: self.clamped_lookup(cells, known),
            lambda: self.local_reduction(cells, known),
        )

    def clamped_lookup(self, cells, known):
        """A subscript that is computed from variables."""
        three, value = _Axis("3", (0, 1, 2)), self.integer(cells, known, 1)
        key = _Value(self.pick(f"min(max({value} - 1, 0), 2)", f"{value} % 3"), three)
        return self.table([key], "real", self.real)

    def local_reduction(self, cells, known):
        index = _Value(self.fresh("r"), self.pick(_Axis("2", (0, 1)), _Axis("1..3", (1, 2, 3))))
        body = f"{self.table([index, *cells], 'real', self.real)} * {self.number([], [index, *known], 0)}"
        loop = index.text + self.pick(" ", f" in {index.axis.text}", f" if {index.text} != 1").rstrip()
        return f"{self.pick('sum', 'min', 'max')}({body} for {loop})"

    def term(self, cells, known):
        """An added term of a score."""
        shapes = [item for item in known if item.axis.labels]
        options = [lambda: self.number(cells, known, 2), lambda: f"{self.real()} * {self.truth(cells, known, 1)}"]
        if self.weighted:
            left, right = self.split(cells)
            index = _Value(self.fresh("r"), _Axis("2", (0, 1)))
            options[1:] = [
                lambda: self.weight(self.keys(cells, shapes)),
                lambda: f"{self.weight(self.keys([], shapes))} * {self.number(cells, known, 1)}",
                lambda: f"{self.number(left, known, 1)} * {self.weight(self.keys(right, shapes))} / 2",
                lambda: f"({self.weight(left)} if {self.truth(cells, known, 1)} else {self.number(right, known, 0)})",
                lambda: self.weight([_Value(self.truth(cells, known, 1), _BOOL)]),
                lambda: (
                    f"sum({self.table([*known[:1], index], 'real', self.real)} * {self.weight([index, *cells])}"
                    f" for {index.text})"
                ),
            ]
        if self.weighted and self.text:
            options += [lambda: self.text_weight(cells, known)] * 3
        if self.nonlinear and self.chance(0.7):  # a product, since added terms must keep the same instances
            return f"1 * {self.curved(cells, known, 2)}"
        return self.pick(*options)

    def constrained(self, keys, declaration, draw):
        """An entry of a new weight. `declaration` has a place for its name and axes."""
        name, axes = self.fresh("w"), tuple(key.axis for key in keys)
        self.lines.append(declaration.format(_subscripted(name, axes)))
        self.weights[name] = np.array(self.filled(axes, draw))
        self.shared_weights[(*axes, _Axis(name, ()))] = name  # its axes shape a weight, and no other reads it
        return _subscripted(name, keys)

    def guarded(self, name, axes):
        """Perhaps gives the weight that was just declared a guard, which some entry of each row passes."""
        if not (self.guards and axes and len(axes[-1].labels) > 1 and self.guards.random() < 0.3):
            return
        first, last = (self.guards.choice(axis.labels) for axis in (axes[0], axes[-1]))
        guard, fails = f"g{len(axes)} != {_literal(last)}", [slice(None)] * len(axes)
        if len(axes) > 1:
            guard, fails[0] = f"{guard} or g1 != {_literal(first)}", axes[0].labels.index(first)
        indices = ", ".join(f"g{number} in {axis.text}" for number, axis in enumerate(axes, 1))
        self.lines[-1] = self.lines[-1].replace(_subscripted(name, axes), f"{name}[{indices} if {guard}]")
        self.weights[name][*fails[:-1], axes[-1].labels.index(last)] = 0

    def simplex(self, keys, *, whole=False):
        entry = self.constrained(keys, "simplex weight {}", lambda: self.rng.uniform(0.2, 1))
        values = self.weights[name := entry.partition("[")[0]]
        if not whole and len(keys) > 1:
            self.guarded(name, [key.axis for key in keys])
        values /= values.sum(axis=-1, keepdims=True)
        return entry

    def positive(self, cells, known, depth):
        return self.pick(
            lambda: self.constrained(cells, "weight {} > 0", lambda: self.rng.uniform(0.5, 2)),
            lambda: f"exp({self.curved(cells, known, depth - 1)} / 3)",
            lambda: f"(1.5 + expm1({self.curved(cells, known, depth - 1)} / 3))",
            lambda: f"(0.5 + {self.curved(cells, known, depth - 1)} ** 2)",
        )

    def chance_of(self, cells, known):
        return self.pick(
            lambda: self.constrained(cells, "weight {} > 0 < 1", lambda: self.rng.uniform(0.1, 0.9)),
            lambda: f"sigmoid({self.curved(cells, known, 1)})",
        )

    def curved(self, cells, known, depth):
        """A number that reads weights, in any way that has a derivative."""
        shapes = [item for item in known if item.axis.labels]
        if depth <= 0:
            return self.pick(
                lambda: self.weight(self.keys(cells, shapes)),
                lambda: f"({self.weight(self.keys([], shapes))} * {self.number(cells, known, 0)})",
                cells and all(cell.axis.labels for cell in cells) and (lambda: self.simplex(cells)),
                self.text and (lambda: self.text_weight(cells, known)),
            )
        left, right = self.split(cells)
        index = _Value(self.fresh("r"), _Axis("2", (0, 1)))

        def part(some):
            return self.curved(some, known, depth - 1)

        def away(some):
            """From the kinks of `min`, `abs` and comparisons, on which two rounded weights may lie."""
            return f"({part(some)} + {self.rng.uniform(0.001, 0.009):.6f})"

        return self.pick(
            lambda: f"({part(left)} {self.pick('*', '*', '+', '-')} {part(right)})",
            all(cell.axis.labels for cell in cells) and (lambda: self.let(cells, depth)),
            lambda: f"({part(left)} / {self.positive(right, known, depth)})",
            lambda: f"({self.positive(left, known, depth)} ** sigmoid({part(right)}))",
            lambda: f"{self.pick('log', 'sqrt', 'lgamma', 'log1p')}({self.positive(cells, known, depth)})",
            lambda: f"{self.pick('sigmoid', 'abs', '-', 'cos', 'sin', 'tanh', 'Phi')}({away(cells)})",
            lambda: f"{self.pick('min', 'max')}({away(left)}, {part(right)} / pi)",
            lambda: f"({part(cells)} ** 2 if {self.truth(cells, known, 0)} else {part(right)})",
            lambda: f"({part(left)} if {away(cells)} > 0 else {part(right)})",
            lambda: (
                self.pick("sum", "min", "max")
                + f"(exp({self.weight([index, *cells])} + {index.text} / 7) for {index.text})"
            ),
        )

    def let(self, cells, depth):
        """An entry of a new `let`."""
        name, own = self.fresh("derived"), [_Value(self.fresh("k"), cell.axis) for cell in cells]
        loops = ", ".join(f"{index.text} in {index.axis.text}" for index in own)
        guard = f" if {self.test(own[0])}" if own and self.chance(0.3) else ""
        body = self.curved([], own, depth)
        self.lines.append(f"let {name}{f'[{loops}{guard}]' * bool(own)} = {body}")
        return _subscripted(name, cells)

    def distribution(self, kind, parents, known, past=""):
        """For a child of that type. `past` is added to the mean of a normal."""
        label = _Value(self.fresh("c"), kind)

        def by_def():
            name = self.fresh("density")
            if kind in ("real", "int"):
                body = self.pick("(x - v) ** 2", "(v if x == 0 else abs(x) * v)", "(x * v if x > 1 else (x - v) ** 2)")
            else:
                body = f"v * {self.test(_Value('x', kind))}"
            self.lines.append(f"def {name}(x, v) = -{body}")
            return f"{name}({self.curved(parents, known, 1)})"

        def row():
            entry = self.simplex([*parents, label])
            return entry.replace(f"[{label.text}]", "").replace(f", {label.text}]", "]")

        def positive():
            return self.positive(parents, known, 1)

        def counts():
            return self.pick(
                lambda: f"poisson({positive()})",
                lambda: f"binomial({self.pick('3', '5', 'n + 3')}, {self.chance_of(parents, known)})",
                lambda: f"neg_binomial_2({positive()}, {positive()})",
                lambda: f"beta_binomial(n + 3, {positive()}, {positive()})",
            )

        def bell():
            left, right = self.split(parents)
            mean, scale = self.curved(left, known, self.rng.randint(0, 1)), self.positive(right, known, 1)
            return f"{self.pick('normal(', 'normal(', 'student_t(4, ')}{mean}{past}, {scale})"

        def ordinal():
            name, shape = self.fresh("cuts"), len(kind.labels) - 1
            self.lines.append(f"{self.guards.choice(['', 'ordered '])}weight {name}[{shape}]")
            self.weights[name] = np.cumsum([self.rng.uniform(0.3, 0.8) for _ in range(shape)]) - 1
            return f"ordered_{self.pick('logistic', 'probit')}(tanh({self.curved(parents, known, 1)}), {name})"

        def table(entry):
            return entry.replace(f"[{label.text}, {label.text}]", "").replace(f", {label.text}, {label.text}]", "]")

        def continuous():
            rates = self.constrained([*parents, label, label], "weight {} > 0", lambda: self.rng.uniform(0.1, 2))
            origins = [each.text for each in parents if each.axis == kind] or [self.given_labels([], kind)]
            axes = [each.axis for each in known]
            elapsed = _subscripted(self.given(axes, "real", lambda: self.rng.choice([0.2, 1.0, 3.5])), known)
            return f"ctmc({table(rates)}, {origins[0]}, {self.pick(elapsed, elapsed, '0.7')})"

        def rows():
            pair = _Value("j", _Axis("2", (0, 1)))
            mean = self.constrained([*parents, pair], "weight {}", self.real).replace("[j]", "").replace(", j]", "]")
            entry = self.constrained([*self.split(parents)[0], pair, pair], "covariance weight {}", self.real)
            roots = self.weights[name := entry.partition("[")[0]]
            self.weights[name] = (square := roots @ roots.mT) / 2 + square.mT / 2 + np.eye(2) / 2
            return f"multi_normal({self.pick(mean, mean, '0')}, {entry.replace('[j, j]', '').replace(', j, j]', ']')})"

        def either(first, second, cells):
            return f"{first()} if {self.truth(cells, known, 0)} else {second()}"

        def censored(inner):
            return lambda: f"{self.pick('left', 'right')}_censored({inner()})"

        if kind == "row":
            return self.pick(rows, rows, lambda: either(rows, rows, parents))
        if kind == "real":
            return self.pick(
                *[bell] * 3,
                by_def,
                lambda: f"von_mises({self.curved(parents, known, 0)}{past}, {positive()})",
                lambda: either(censored(bell), bell, parents),
                lambda: either(bell, bell, parents),
            )
        if kind == "int":
            return self.pick(
                counts, counts, counts, by_def, lambda: either(lambda: f"left_censored({counts()})", counts, parents)
            )
        ranged = kind.numeric and kind != _BOOL and kind.labels == tuple(range(kind.labels[0], kind.labels[-1] + 1))
        return self.pick(
            lambda: f"categorical({row()})",
            lambda: f"categorical({row()})",
            lambda: f"categorical(({self.simplex([*parents, label])} + {self.simplex([label])}) / 2 for {label.text})",
            lambda: f"categorical_logit({self.curved([*parents, label], known, 1)} for {label.text} in {kind.text})",
            kind == _BOOL and (lambda: f"bernoulli({self.chance_of(parents, known)})"),
            kind == _BOOL and (lambda: f"bernoulli_logit({self.curved(parents, known, 1)})"),
            ranged and counts,
            continuous,
            lambda: either(continuous, lambda: f"categorical({row()})", parents),
            lambda: f"categorical(stationary({table(self.simplex([*parents, label, label], whole=True))}))",
            len(kind.labels) > 1 and ordinal,
            len(kind.labels) > 1 and (lambda: either(ordinal, lambda: f"categorical({row()})", parents)),
            by_def,
        )

    # Frames

    def frame(self, y="y", nonempty=False):
        n, kind = self.variables["y"][0][0], self.variables["y"][1]
        i, j = _Value("i", n), _Value("j", n)

        def at(*places):
            return [_Value(f"{y}[{place}]", kind) for place in places]

        def with_other():
            other = self.rng.choice(self.entries())
            return _Frame("for i", [*at("i"), _Value(*other)], [i])

        def with_data():
            other = self.kind()
            return _Frame("for i", at("i"), [i, _Value(f"{self.given_labels([n], other)}[i]", other)])

        def edges():
            m = self.size(self.fresh("m"), self.rng.randint(0, 4))
            u, v = self.given_labels([m], n), self.given_labels([m], n)
            if self.chance(0.3):
                return _Frame(f"for i, e if {u}[e] == i", at("i", f"{v}[e]"), [i, _Value("e", m)])
            return _Frame("for e", at(f"{u}[e]", f"{v}[e]"), [_Value("e", m)])

        def over_labels():
            among = self.pick(kind.text, self.label_set(kind))
            return _Frame(f"for i, k in {among}", [_Value(f"({y}[i] == k)", _BOOL)], [i, _Value("k", kind)])

        def other_variable():
            name = self.rng.choice(list(self.variables))
            axes, other = self.variables[name]
            if not axes:
                return _Frame("", [_Value(name, other), *at("n-1")])
            if len(axes) == 2:
                cells = ["i, j", *self.pick(["i+1, j"], ["i, j+1"], ["i+1, j-1"], ["i, j+1", "i+1, j"])]
                known = [_Value("i", axes[0]), _Value("j", axes[1])]
                return _Frame("for i, j", [_Value(f"{name}[{cell}]", other) for cell in cells], known)
            along = at(self.pick("i", "i+1")) if axes[0] == n else []
            return _Frame("for i", [_Value(f"{name}[i]", other), *along], [_Value("i", axes[0])])

        always = [
            _Frame("for i", at("i"), [i]),
            _Frame("for i", at("i", self.pick("(i+1) % n", "n-1-i", "i // 2")), [i]),
            _Frame("for i in n", at("i"), [i]),
            with_other,
            with_data,
        ]
        if nonempty:
            return self.pick(*always)
        return self.pick(
            *always,
            _Frame("for i", at("i", "i+1"), [i]),
            _Frame("for i", at(*self.pick(("i-1", "i"), ("i-1", "i", "i+1"), ("i", "2*i"), ("i+2", "i"))), [i]),
            _Frame("for i in 1..n-1", at("i-1", "i"), [i]),
            _Frame("for i in 0..n-1 if i + 1 < n", at("i", "i+1"), [i]),
            _Frame(f"for i, j if i {self.pick('<', '!=', '+ 1 ==')} j", at("i", "j"), [i, j]),
            _Frame("for i for j in i+1..n-1", at("i", "j"), [i, j]),
            _Frame("for i, o in {-1, 2}", at("i", "i+o"), [i, _Value("o", _Axis("-1..2", (-1, 0, 1, 2)))]),
            _Frame("", at("0", "n-1")),
            lambda: _Frame(f"for i if {self.truth([], [i], 0)}", at("i", "i+1"), [i]),
            edges,
            edges,
            over_labels,
            other_variable,
            other_variable,
            other_variable,
        )

    def entries(self):
        """Every entry of every variable, as (text, type)."""
        return [
            (f"{name}[{', '.join(map(_literal, key))}]" if key else name, kind)
            for name, (axes, kind) in self.variables.items()
            for key in itertools.product(*(axis.labels for axis in axes))
        ]

    # Statements

    def forbidding(self, cells, known):
        if self.chance(0.5):
            return f"({self.number(cells, known, 0)} if {self.loose(cells, known)} else -inf)"
        return f"log({self.table(cells, 'real', lambda: self.rng.choice([0.0, 0.2, 0.5, 1.0, 2.0]))})"

    def loose(self, cells, known):
        return f"({self.truth(cells, known, 1)} or {self.truth(cells, known, 1)})"

    def local_factor(self, y="y"):
        frame = self.frame(y)
        name = self.fresh(" part") if self.chance(0.3) else ""
        head = f"{name} {frame.loops}".rstrip()
        if self.hard and self.chance(0.25):
            return f"require{head}: {self.loose(frame.cells, frame.known)}"
        if self.hard and self.chance(0.15):
            return f"factor{head}: {self.forbidding(frame.cells, frame.known)}"
        score = self.term(frame.cells, frame.known)
        while self.chance(0.25):
            score += f" {self.pick('+', '-')} {self.term(frame.cells, frame.known)}"
        return f"factor{head}: {score}"

    def group(self):
        """Factors in a def, which takes the variable by name."""
        body, name = [self.local_factor("array") for _ in range(self.rng.randint(1, 2))], self.fresh("group")
        self.lines += [f"def {name}(array) {{", *(f"    {line}" for line in body), "}"]
        return f"{name}(y)"

    def reduction(self, name, write):
        frame = self.frame(nonempty=name in ("min", "max"))
        return f"{name}({write(frame.cells, frame.known, 1)} {frame.loops or 'for i in 0..1'})"

    def linear(self):
        """A reduction that splits into local terms."""
        return self.pick(lambda: self.reduction("count", self.truth), lambda: self.reduction("sum", self.number))

    def counter(self):
        return self.pick(
            lambda: self.reduction("count", self.truth),
            lambda: self.reduction("count", self.truth),
            lambda: self.reduction(self.pick("sum", "min", "max"), self.integer),
        )

    def global_truth(self):
        return self.pick(
            lambda: self.reduction(self.pick("all", "any"), self.truth),
            lambda: f"({self.counter()} {self.pick('<=', '==', '!=', '>')} {self.rng.randint(0, 2)})",
            lambda: f"({self.counter()} % 2 == {self.rng.randint(0, 1)})",
            lambda: f"({self.counter()} {self.pick('<=', '!=')} {self.counter()})",
            lambda: f"({self.test(_Value(*self.rng.choice(self.entries())))} == {self.reduction('any', self.truth)})",
            f"alldiff(y[i] for i{self.pick(' ', ' if i < 2', ' if i % 2 == 0').rstrip()})",
            "any(count(y[i] == y[j] for j) == 1 for i)",
        )

    def global_number(self):
        return self.pick(
            self.global_truth,
            lambda: self.pick("(({} - 1) ** 2 / 9)", "abs({} - n / 2)", "min({}, 2)").format(self.counter()),
            lambda: f"({self.counter()} * {self.test(_Value(*self.rng.choice(self.entries())))})",
            lambda: self.table([_Value(f"{self.counter()} % 3", _Axis("3", (0, 1, 2)))], "real", self.real),
            lambda: f"({self.number([], [], 0)} if {self.global_truth()} else {self.number([], [], 0)})",
        )

    def coefficient(self):
        return self.weight([]) if self.weighted and self.chance(0.7) else str(self.real())

    def global_factor(self):
        kind = self.variables["y"][1]
        return self.pick(
            lambda: f"factor: {self.coefficient()} * {self.global_number()}",
            self.nonlinear and (lambda: f"factor: {self.curved([], [], 1)} * {self.linear()}"),
            lambda: f"factor: {self.coefficient()} * {self.global_number()} + {self.linear()}",
            lambda: f"factor for k in {kind.text}: {self.coefficient()} * abs(count(y[i] == k for i) - 1)",
            lambda: f"factor for j: {self.coefficient()} * (count(y[i] == y[j] for i if i != j) == 1)",
            self.hard and (lambda: f"require: {self.global_truth()}"),
            self.hard and (lambda: f"require: {self.global_truth()}"),
        )

    def evidence(self):
        evidence = {}
        for name, (axes, kind) in self.variables.items():

            def observed(kind=kind):
                return set(self.some_labels(kind)) if self.chance(0.4) else self.rng.choice(kind.labels)

            if self.chance(0.2):
                evidence[name] = self.filled(axes, lambda: observed() if self.chance(0.4) else None)
            elif self.chance(0.3):
                key = ", ".join(_literal(self.rng.choice(axis.labels)) for axis in axes)
                evidence[f"{name}[{key}]" if axes else name] = observed()
        return evidence

    def directed(self, assignments, mixed):
        """A chain `y` below `a`, and above the rest. None if it came out too large."""
        n, self.guards = self.size("n", self.rng.randint(1, 4)), random.Random(str(self.rng.getstate()))
        for name, axes in (("a", []), ("y", [n]), *[("z", [n])] * self.chance(0.4)):
            self.variable(name, axes, self.kind())
        if math.prod(len(kind.labels) for _, kind in self.entries()) > assignments:
            return None
        kinds, i = {name: kind for name, (_, kind) in self.variables.items()}, _Value("i", n)
        self.lines += ["var level[n]: real", "var tally[n]: int", "var pair[n, 2]: real"]

        def draw(head, child, *parents, past=""):
            chosen = [_Value(p, kinds[p[0]]) for at, p in enumerate(parents) if not at or self.chance(0.3)]
            kind = kinds.get(child.partition("[")[0]) or {"l": "real", "t": "int", "p": "row"}[child[0]]
            self.lines.append(f"factor{head}: {child} ~ {self.distribution(kind, chosen, [i] * bool(head), past)}")

        if self.chance(0.8):
            draw("", "a")
        draw("", "y[0]", "a")
        draw(" for i", "y[i+1]", "y[i]", "a")
        lagged = self.chance(0.5)  # `level` is then an autoregression, whose gaps must come last
        if lagged:
            past = self.pick(" + level[i] / 2", " + (level[i] if level[i] > 0 else 1)", " + level[0] - sin(level[i])")
            draw("", "level[0]", "a")
            draw(" for i", "level[i+1]", "y[i]", "a", past=past)
        for child in ["z[i]"] * ("z" in kinds) + ["level[i]"] * (not lagged) + ["tally[i]", "pair[i]"]:
            if self.chance(0.8):
                draw(" for i", child, "y[i]", "a")
        self.lines += [self.local_factor() for _ in range(self.rng.randint(1, 2) * mixed)]
        evidence = self.evidence() | {
            "level": self.filled([n], lambda: self.real() if self.chance(0.8) else None),
            "pair": self.filled([n, _Axis("2", (0, 1))], lambda: self.real() if self.chance(0.7) else None),
            "tally": self.filled([n], lambda: self.rng.randint(0, 3) if self.chance(0.8) else None),
        }
        if lagged:
            evidence["level"].sort(key=lambda value: value is None)
        chosen = self.rng.sample(self.entries(), 2)
        expression = self.number([_Value(*entry) for entry in chosen], [], 1)
        text, targets = "\n".join(self.lines) + "\n", [target for target, _ in chosen]
        return Program(text, self.data, self.weights, evidence, self.consts, targets, expression, self.redraw)

    def arcs(self, n):
        """(the requirement, the frame of one arc)."""
        count, first = len(n.labels), self.rng.randint(0, 1)
        words = _Axis("1..n", tuple(range(1, count + 1))) if first else n
        low, extra = self.rng.choice([0, 0, -1]), self.rng.choice([0, 0, 1, -1] if count > 2 else [0])
        kind = _Axis(f"{low}..n + {extra}", tuple(range(low, count + extra + 1)))
        self.variable("y", [words], kind)
        cells = [_Value("y[i]", kind)]
        if self.chance(0.3):
            self.variable("z", [words], _BOOL)
            cells.append(_Value("z[i]", _BOOL))
        term = self.pick(
            *["y[i]"] * 3,
            f"y[i] - {low}",
            "n - y[i]",
            "max(y[i], 0)",
            "y[i] if i != 1 else 0",
            cells[1:] and "y[i] if z[i] else i",
        )
        rule = f"{self.pick('spanning_tree', 'projective_tree')}({term} for i)"
        return rule, _Frame("for i", cells, [_Value("i", words)])

    def spans(self, n):
        """(the requirement, the frame of one span)."""
        kind, count = self.kind(), len(n.labels)
        spans = _Axis("n * (n + 1) // 2", tuple(range(count * (count + 1) // 2)))
        square = self.chance(0.4)
        self.variable("y", [n, n] if square else [spans], kind)
        loops, last = self.pick(("for i in n, j in n if i <= j", "j"), ("for i in n, j in i + 1..n", "j - 1"))
        cell = f"y[i, {last}]" if square else f"y[i + ({last}) * ({last} + 1) // 2]"
        frame = _Frame(loops, [_Value(cell, kind)], [_Value("i", n), _Value(last, n)])
        return f"bracketing({cell} in {self.label_set(kind)} {loops})", frame

    def tree(self, assignments, beside):
        """None if it came out too large."""
        rule, frame = self.rng.choice([self.arcs, self.arcs, self.spans])(
            self.size("n", self.rng.choice([1, 2, 3, 3, 4, 4]))
        )
        if self.chance(0.3):
            self.variable("a", [], self.kind())
            self.lines.append(f"factor: {self.term([_Value('a', self.variables['a'][1])], [])}")
        if math.prod(len(kind.labels) for _, kind in self.entries()) > assignments:
            return None
        self.lines.append(f"require: {rule}")
        for _ in range(self.rng.randint(1, 3)):
            score = self.forbidding if self.chance(0.2) else self.term
            self.lines.append(f"factor {frame.loops}: {score(frame.cells, frame.known)}")
        chosen = self.rng.sample(self.entries(), min(len(self.entries()), 1 + beside))
        if beside:
            self.lines.append(f"factor: {self.term([_Value(*entry) for entry in chosen], [])}")
        expression = f"sum({self.number(frame.cells, frame.known, 1)} {frame.loops})"
        text, targets = "\n".join(self.lines) + "\n", [target for target, _ in chosen]
        return Program(text, self.data, self.weights, self.evidence(), self.consts, targets, expression, self.redraw)

    def program(self, assignments):
        """None if it came out too large."""
        n = self.size("n", self.rng.choice([1, 2, 3, 3, 4, 4, 5, 6]))
        self.variable("y", [n], self.kind())
        if self.chance(0.3):
            self.variable("z", [self.pick(n, self.kind)], self.kind())
        if self.chance(0.2):
            self.variable("grid", [self.size("h", 2), self.size("wide", self.rng.randint(1, 3))], self.kind())
        for name in ("a", "b"):
            if self.chance(0.35):
                self.variable(name, [], self.kind())
        if math.prod(len(kind.labels) for _, kind in self.entries()) > assignments:
            return None
        statements = [self.local_factor] * 6 + [self.group, lambda: f"factor: {self.coefficient()} * {self.linear()}"]
        for write in [self.rng.choice(statements) for _ in range(self.rng.randint(2, 4))]:
            self.lines.append(write())
        for _ in range(self.rng.randint(1, 2) if self.global_factors else 0):
            self.lines.append(self.global_factor())
        chosen = self.rng.sample(self.entries(), min(len(self.entries()), self.rng.randint(1, 3)))
        expression = self.pick(
            self.linear,
            lambda: self.number([_Value(*entry) for entry in chosen], [], 1),
            self.global_factors and self.global_number,
        )
        text = "\n".join(self.lines) + "\n"
        targets = [target for target, _ in chosen]
        return Program(text, self.data, self.weights, self.evidence(), self.consts, targets, expression, self.redraw)
