"""The meaning of a .fg program, by brute force. It shares the parser with the product, and nothing else.

Names are resolved and defs expanded, which leaves a list of factors. Every instance of every factor is then
interpreted on every assignment, and each query is a sum or a maximum over that one table of scores.
The program is taken to be valid: a fault in it is a plain Python exception.
"""

import dataclasses
import functools
import itertools
import math
import operator
import re
import statistics
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import scipy.linalg
import scipy.special
import scipy.stats
from places import ROOT

from fgc.base.errors import Source
from fgc.grammar import syntax as s
from fgc.grammar.parse import parse, parse_expression

# Labels


def spelling(value):
    return str(value).lower() if isinstance(value, bool) else str(value)


def label(value):
    """Labels match by spelling, so "1" is 1 and "true" is true."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) and re.fullmatch(r"0|-?[1-9][0-9]*", value):
        return int(value)
    return {"true": True, "false": False}.get(value, value)


def bag(value):
    """Names with real values, from a list of names or a mapping."""
    names = Counter()
    for name, amount in value.items() if isinstance(value, Mapping) else ((name, 1) for name in value):
        names.update({f"{name}={amount}": 1} if isinstance(amount, str) else {name: amount})
    return names


def shape(text):
    classes = ("X" if c.isupper() else "x" if c.islower() else "d" if c.isdigit() else c for c in spelling(text))
    return "".join(c for c, _ in itertools.groupby(classes))


FUNCTIONS = {
    "abs": abs,
    "min": min,
    "max": max,
    "exp": math.exp,
    "sqrt": math.sqrt,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    **{name: getattr(math, name) for name in ("lgamma", "log1p", "expm1", "cos", "sin", "tanh")},
    "Phi": statistics.NormalDist().cdf,
    "log": lambda x: math.log(x) if x else -math.inf,
    "lower": lambda text: spelling(text).lower(),
    "prefix": lambda text, k: spelling(text)[:k],
    "suffix": lambda text, k: spelling(text)[-k:] if k else "",
    "drop": lambda text, k: spelling(text)[k:],
    "shape": shape,
}
REDUCTIONS = {
    "sum": sum,
    "count": sum,
    "all": all,
    "any": any,
    "min": min,
    "max": max,
    "alldiff": lambda terms: len(set(map(label, terms))) == len(terms),
    "spanning_tree": lambda terms: is_spanning_tree(list(map(label, terms))),
    "projective_tree": lambda terms: is_projective_tree(list(map(label, terms))),
    "bracketing": lambda terms: is_bracketing(terms),
}
FAMILIES = {  # SciPy's distribution, and its arguments
    "binomial": lambda n, p: (scipy.stats.binom, n, p),
    "beta_binomial": lambda n, a, b: (scipy.stats.betabinom, n, a, b),
    "poisson": lambda rate: (scipy.stats.poisson, rate),
    "neg_binomial_2": lambda mean, size: (scipy.stats.nbinom, size, size / (size + mean)),
    "normal": lambda mean, sd: (scipy.stats.norm, mean, sd),
    "student_t": lambda nu, location, scale: (scipy.stats.t, nu, location, scale),
    "cauchy": lambda location, scale: (scipy.stats.cauchy, location, scale),
    "lognormal": lambda mu, sigma: (scipy.stats.lognorm, sigma, 0, math.exp(mu)),
    "exponential": lambda rate: (scipy.stats.expon, 0, 1 / rate),
    "gamma": lambda shape, rate: (scipy.stats.gamma, shape, 0, 1 / rate),
    "weibull": lambda shape, scale: (scipy.stats.weibull_min, shape, 0, scale),
    "beta": lambda a, b: (scipy.stats.beta, a, b),
    "uniform": lambda lower, upper: (scipy.stats.uniform, lower, upper - lower),
    "von_mises": lambda mean, kappa: (scipy.stats.vonmises, kappa, mean),
}
TAILS = {"left_censored": "logcdf", "right_censored": "logsf"}
ORDINAL = {"ordered_logistic": scipy.special.expit, "ordered_probit": scipy.special.ndtr}


@functools.lru_cache(maxsize=4096)
def from_scipy(family, method, values, *arguments):
    distribution, *parameters = FAMILIES[family](*arguments)
    method = "logpmf" if method == "logpdf" and hasattr(distribution, "logpmf") else method
    return float(getattr(distribution, method)(*values, *parameters))


def of_family(family, method):
    return lambda x, *arguments: from_scipy(family, method, (x,), *arguments)


def between_cuts(cdf, labels, x, z, *cuts):
    ends, k = [-math.inf, *cuts, math.inf], labels.index(label(x))
    return math.log(cdf(ends[k + 1] - z) - cdf(ends[k] - z))


def square(entries):
    return np.reshape(entries, (math.isqrt(len(entries)), -1)).astype(float)


def after_time(labels, x, origin, elapsed, *rates):
    off = square(rates) * (1 - np.eye(len(labels)))
    table = scipy.linalg.expm(elapsed * (off - np.diag(off.sum(axis=1))))
    return FUNCTIONS["log"](max(table[labels.index(label(origin)), labels.index(label(x))], 0))


def in_the_long_run(labels, x, *table):
    (row,) = scipy.linalg.null_space(square(table).T - np.eye(len(labels)), 1e-10).T
    return math.log(row[labels.index(label(x))] / row.sum())


def of_normal_row(side, *entries):
    """Of (the row, its mean, its covariance), end to end."""
    x, mean = np.array(entries[: 2 * side], float).reshape(2, side)
    seen, covariance = ~np.isnan(x), square(entries[2 * side :])
    return scipy.stats.multivariate_normal.logpdf(x[seen], mean[seen], covariance[seen][:, seen]) if seen.any() else 0.0


def entries_of(node, short):
    """Those of an array that is so many subscripts short."""
    array, indices = (node, ()) if isinstance(node, Array) else (node.name, node.indices)
    keys = itertools.product(*array.axes[-short:])
    return [s.Subscript(None, array, (*indices, *(s.Literal(None, at) for at in key))) for key in keys]


DISTRIBUTIONS = {  # the log probability of a value
    "bernoulli": lambda x, p: FUNCTIONS["log"](p if x else 1 - p),
    "bernoulli_logit": lambda x, z: z * x - np.logaddexp(0, z),
    "point": lambda x, value: 0.0 if label(x) == label(value) else -math.inf,
    **{family: of_family(family, "logpdf") for family in FAMILIES},
}
UNARY = {"-": operator.neg, "+": operator.pos, "not": operator.not_}
BINARY = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": lambda a, b: label(a) == label(b),
    "!=": lambda a, b: label(a) != label(b),
}

# Resolving names. An axis is a tuple of labels, or one of these words.

OPEN_AXES = ("int", "real", "text", "bag")
BUILT_IN = {"bool": (False, True)} | {word: word for word in OPEN_AXES} | {"pi": s.Literal(None, math.pi)}


@dataclasses.dataclass(eq=False)
class Array:
    """A const, size, data, var or weight. `entries` maps a tuple of labels to a value, or for a var to its cell.

    A `real` or `int` var has the role "observed", and None for an entry that is missing.
    """

    role: str
    axes: tuple
    entries: dict
    kind: object = None  # the type of a var or of data


@dataclasses.dataclass(eq=False)
class Index:
    """What one `for` binds. Two loops never share one, so a def cannot capture its caller's."""

    bare: bool
    axis: object


@dataclasses.dataclass
class Closure:
    definition: s.Def
    scope: dict


class Density(s.Node):
    """A `~`: the log probability of the child is the score with the child's value for the index, up to a constant."""

    child: s.Node
    index: Index
    score: s.Node
    mean: s.Node | None  # None for a def


def leaves(call):
    return [*leaves(call.then), *leaves(call.otherwise)] if isinstance(call, s.Conditional) else [call]


def density(node, scope):
    child, index = expand(node.child, scope), Index(False, None)
    if leaves(node.distribution)[0].name.id == "multi_normal":
        row = entries_of(child, 1)
        return Density(None, row[0], None, normal_row(node.distribution, scope, row), None)
    kind = getattr(child, "name", child).kind
    points = [call.arguments[0] for call in leaves(node.distribution) if call.name.id == "point" and kind == "real"]
    return Density(None, child, index, *law(node.distribution, scope, index, kind, expand(tuple(points), scope)))


def normal_row(call, scope, row):
    if isinstance(call, s.Conditional):
        then, otherwise = (normal_row(each, scope, row) for each in (call.then, call.otherwise))
        return s.Conditional(None, then, expand(call.condition, scope), otherwise)
    mean, covariance = expand(call.arguments, scope)
    means = [mean] * len(row) if isinstance(mean, s.Literal) else entries_of(mean, 1)
    return s.Call(None, functools.partial(of_normal_row, len(row)), (*row, *means, *entries_of(covariance, 2)))


def law(call, scope, index, kind, atoms):
    """(the score, the mean). A density leaves out the `atoms`, which are the values of the same line's points."""
    if isinstance(call, s.Conditional):
        condition = expand(call.condition, scope)
        scores, means = zip(
            *(law(each, scope, index, kind, atoms) for each in (call.then, call.otherwise)), strict=True
        )
        mean = s.Conditional(None, means[0], condition, means[1]) if all(means) else None
        return s.Conditional(None, scores[0], condition, scores[1]), mean
    name, closure, mean = call.name.id, scope.get(call.name.id), None
    if name in TAILS:
        (inner,) = call.arguments
        tail = s.Call(None, of_family(inner.name.id, TAILS[name]), (index, *expand(inner.arguments, scope)))
        return tail, law(inner, scope, index, kind, ())[1]
    if isinstance(call, s.Reduction):
        score = expand(call.body, scope | {call.loops[0].index.id: index})
    elif isinstance(closure, Closure) and not isinstance(closure.definition.body, tuple):
        with_child = dataclasses.replace(call, arguments=(s.Name(None, " "), *call.arguments))
        score = expand(with_child, scope | {" ": index})
    elif name in DISTRIBUTIONS:
        arguments = expand(call.arguments, scope)
        score = s.Call(None, DISTRIBUTIONS[name], (index, *arguments))
        mean = s.Call(None, float if name == "point" else functools.partial(from_scipy, name, "mean", ()), arguments)
    elif name == "ctmc":
        rates, *rest = expand(call.arguments, scope)
        score = s.Call(None, functools.partial(after_time, kind), (index, *rest, *entries_of(rates, 2)))
    elif isinstance(call.arguments[0], s.Call) and call.arguments[0].name.id == "stationary":
        (table,) = expand(call.arguments[0].arguments, scope)
        return s.Call(None, functools.partial(in_the_long_run, kind), (index, *entries_of(table, 2))), None
    else:
        *first, row = expand(call.arguments, scope)
        array, indices = (row, ()) if isinstance(row, Array) else (row.name, row.indices)
        score = s.Subscript(None, array, (*indices, index))
        if name in ORDINAL:
            cuts = [s.Subscript(None, array, (*indices, s.Literal(None, at))) for at in array.axes[-1]]
            score = s.Call(None, functools.partial(between_cuts, ORDINAL[name], kind), (index, *first, *cuts))
    for atom in atoms if name != "point" else ():
        score = s.Conditional(None, s.Literal(None, -math.inf), s.Operation(None, "==", (index, atom)), score)
    return s.Call(None, "log", (score,)) if name == "categorical" else score, mean


def expand(node, scope):
    """`node` with each name replaced by what it stands for, and each call of a def by the def's body."""
    match node:
        case tuple():
            return tuple(expand(item, scope) for item in node)
        case s.Name():
            return scope.get(node.id, node.id)  # an undeclared word is a label or a built-in function
        case s.Literal():
            return node
        case s.Call() if isinstance(closure := scope.get(node.name.id), Closure):
            names = [parameter.id for parameter in closure.definition.parameters]
            bound = dict(zip(names, expand(node.arguments, scope), strict=True))
            return expand(closure.definition.body, closure.scope | bound)
        case s.Distributed():
            return density(node, scope)
        case s.Subscript() if isinstance(
            row := expand(node.name, scope), s.Subscript
        ):  # a row that was passed to a def
            return s.Subscript(node.span, row.name, row.indices + expand(node.indices, scope))
        case s.Factor() | s.Reduction() | s.Let():
            scope, indices = dict(scope), []
            for loop in node.loops:
                indices.append(Index(loop.axis is None, expand(loop.axis, scope)))
                scope[loop.index.id] = indices[-1]
            guard, body = expand(node.guard, scope), expand(node.body, scope)
            for index in indices:
                if index.bare:
                    (index.axis,) = {axis for item, axis in subscripts((guard, body)) if item is index}
            return dataclasses.replace(node, loops=tuple(indices), guard=guard, body=body)
        case s.Node():
            return type(node)(**{name: expand(part, scope) for name, part in vars(node).items()})
    return node


def children(node):
    return node if isinstance(node, tuple) else tuple(vars(node).values()) if isinstance(node, s.Node) else ()


def walk(node):
    yield node
    for child in children(node):
        yield from walk(child)


def subscripts(node):
    """Each subscript below `node`, with the axis that it is on."""
    for part in walk(node):
        if isinstance(part, s.Subscript):
            yield from zip(part.indices, part.name.axes, strict=True)


@functools.lru_cache(maxsize=4096)
def reads(node):
    """The arrays and the free indices of an expression."""
    parts = list(walk(node))
    bound = {index for part in parts if isinstance(part, s.Reduction) for index in part.loops}
    bound |= {part.index for part in parts if isinstance(part, Density)}
    return {part for part in parts if isinstance(part, Array)}, {p for p in parts if isinstance(p, Index)} - bound


def flatten(factors):
    for item in factors:
        yield from flatten(item) if isinstance(item, tuple) else [item]


# Interpreting. An environment maps each index, and each cell of a variable, to its label.


class Unassigned(Exception):
    """The expression reads this cell, and the environment has no label for it."""


def descendants(parents, word):
    """With the word itself."""
    return {word}.union(*(descendants(parents, child) for child, parent in enumerate(parents, 1) if parent == word))


def is_spanning_tree(parents):
    return not parents or (parents.count(0) == 1 and len(descendants(parents, 0)) == len(parents) + 1)


def is_projective_tree(parents):
    """Each word's descendants are adjacent."""
    yields = (descendants(parents, word) for word in range(1, len(parents) + 1))
    return is_spanning_tree(parents) and all(max(words) - min(words) + 1 == len(words) for words in yields)


def is_bracketing(terms):
    """As many spans as can be had without two that cross."""
    n = math.isqrt(2 * len(terms))
    spans = list(itertools.compress(itertools.combinations_with_replacement(range(n), 2), terms))
    return len(spans) == max(2 * n - 1, 0) and not any(a < c <= b < d for a, b in spans for c, d in spans)


def evaluate(node, env):
    match node:
        case str():
            return node
        case Index():
            return env[node]
        case Array():
            return entry(node, (), env)
        case s.Literal():
            return node.value
        case s.Subscript():
            return entry(node.name, [evaluate(index, env) for index in node.indices], env)
        case s.Operation(operator="and"):
            return all(evaluate(operand, env) for operand in node.operands)
        case s.Operation(operator="or"):
            return any(evaluate(operand, env) for operand in node.operands)
        case s.Operation(operator="implies"):
            return not evaluate(node.operands[0], env) or bool(evaluate(node.operands[1], env))
        case s.Operation():
            function = (UNARY if len(node.operands) == 1 else BINARY)[node.operator]
            return function(*[evaluate(operand, env) for operand in node.operands])
        case s.Conditional():
            return evaluate(node.then if evaluate(node.condition, env) else node.otherwise, env)
        case s.Member():
            return label(evaluate(node.item, env)) in labels(node.among, env)
        case s.Call():
            return FUNCTIONS.get(node.name, node.name)(*[evaluate(argument, env) for argument in node.arguments])
        case Density(index=None):  # of a row
            return evaluate(node.score, env)
        case Density():
            value, kind = evaluate(node.child, env), getattr(node.child, "name", node.child).kind
            if value is None:
                return 0.0
            every = [0.0] if kind in OPEN_AXES else [evaluate(node.score, env | {node.index: item}) for item in kind]
            return evaluate(node.score, env | {node.index: value}) - np.logaddexp.reduce(every)
        case s.Reduction():
            terms = instances(node, frozenset((index, env[index]) for index in reads(node)[1]))
            return REDUCTIONS[node.name.id]([evaluate(node.body, env | indices) for indices in terms])
        case s.List():
            return [evaluate(item, env) for item in node.items]
    raise TypeError(f"not an expression: {node}")


def entry(array, key, env):
    for at, item in enumerate(key):
        if isinstance(item, Counter):
            rows = ((amount, [*key[:at], name, *key[at + 1 :]]) for name, amount in item.items())
            return sum(amount * entry(array, row, env) for amount, row in rows)
    key = tuple(map(label, key))
    if any(axis != "text" and item not in axis for item, axis in zip(key, array.axes, strict=True)):
        raise IndexError(f"{key} is outside {array.axes}")
    value = array.entries.get(key, 0.0)  # only a weight lacks entries
    if array.role == "var" and value not in env:
        raise Unassigned(value)
    return env[value] if array.role == "var" else value


def labels(axis, env):
    match axis:
        case tuple() | str():
            return axis
        case s.Set():
            return tuple(label(evaluate(item, env)) for item in axis.items)
        case s.Range():
            return tuple(range(evaluate(axis.low, env), evaluate(axis.high, env) + 1))
    return tuple(range(evaluate(axis, env)))


def bindings(indices, env):
    if not indices:
        yield env
        return
    for item in labels(indices[0].axis, env):
        yield from bindings(indices[1:], env | {indices[0]: item})


@functools.lru_cache(maxsize=4096)
def instances(node, outer=frozenset()):
    """The labels of the indices in each instance of a factor, or in each term of a reduction."""
    bare = {index for index in node.loops if index.bare}
    every = bindings(node.loops, dict(outer))
    return [
        env for env in every if fits(node.guard, env, bare) and holds(node.guard, env) and fits(node.body, env, bare)
    ]


def holds(guard, env):
    return guard is None or evaluate(guard, env)


def fits(node, env, bare):
    """Whether no subscript that moves with one of the `bare` indices is out of range."""
    if not bare:
        return True
    if isinstance(node, s.Conditional):
        return fits(node.condition, env, bare)
    if not all(fits(child, env, bare) for child in children(node)):
        return False
    if isinstance(node, s.Reduction) and not any(index.bare for index in node.loops):
        terms = instances(node, frozenset(env.items())) if reads(node)[1] <= env.keys() else []
        return all(fits(node.body, inner, bare) for inner in terms)
    if isinstance(node, s.Subscript):
        for item, axis in zip(node.indices, node.name.axes, strict=True):
            arrays, indices = reads(item)
            known = indices <= env.keys() and all(array.role in ("size", "const") for array in arrays)
            if known and indices & bare and axis != "text" and label(evaluate(item, env)) not in axis:
                return False
    return True


def tabulate(axes, values, convert):
    """Nested lists, as a mapping from tuples of labels."""
    if not axes:
        return {(): convert(values)}
    rows = zip(axes[0], values, strict=True)
    return {(head, *key): value for head, row in rows for key, value in tabulate(axes[1:], row, convert).items()}


def plain(value):
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


@functools.lru_cache(16)
def statements_of(text):
    return parse(Source("<oracle>", text.removeprefix("\ufeff")))


class Oracle:
    """One example of a model. `data` also takes sizes, and `domains` gives the labels of open domains.

    A weight is an array or, if it has a `text` axis, a mapping from tuples with a label for every axis.
    `evidence` maps `"y"` or `"y[0]"` to labels, sets of labels or None. An assignment maps names to arrays of labels.
    """

    def __init__(self, text, data=None, weights=None, evidence=None, domains=None, consts=None, folder=Path()):
        self._given = {**(data or {}), **(weights or {}), **(domains or {}), **(consts or {})}
        self._evidence = dict(evidence or {})
        self._position_names = {}  # for `size n from "id"`
        self.variables = {}  # name: Array
        self.domain = {}  # cell: labels, where a cell is (name, *subscripts)
        self.factors = []
        self._scope = self._run(text, folder)
        self.cells = list(self.domain)
        states = list(itertools.product(*(range(len(domain)) for domain in self.domain.values())))
        self.states = np.array(states, int).reshape(len(states), len(self.cells))  # positions, [assignment, cell]

    # Declarations

    def _run(self, text, folder):
        statements = statements_of(text)
        scope = dict(BUILT_IN)
        for node in statements:
            match node:
                case s.Import(module=s.Name(id=name)):
                    scope = self._import(ROOT / "stdlib" / f"{name}.fg", scope)
                case s.Import():
                    scope = self._import(folder / node.module.value, scope)
                case s.Def():
                    scope[node.name.id] = Closure(node, dict(scope))
                case s.Let():
                    scope[node.name.id] = self._let(expand(node, scope))
                case s.Domain():
                    axis = self._axis(node.axis, scope) if node.axis else self._given[node.name.id]
                    scope[node.name.id] = tuple(map(label, axis))
                case s.Size():
                    scope[node.name.id] = self._size(node, statements)
                case s.Const() | s.Field() | s.Weight():
                    axes = tuple(self._axis(axis, scope) for axis in node.axes)
                    declare = {s.Const: self._const, s.Field: self._field, s.Weight: self._weight}[type(node)]
                    scope[node.name.id] = declare(node, axes, scope)
                case s.Factor() | s.Call():
                    self.factors += flatten([expand(node, scope)])
        return scope

    def _import(self, path, scope):
        imported = self._run(path.read_text(encoding="utf-8"), path.parent)
        return scope | {name: item for name, item in imported.items() if item is not BUILT_IN.get(name)}

    def _axis(self, node, scope):
        return labels(expand(node, scope), {})

    def _size(self, node, statements):
        name, given = node.name.id, self._given | self._evidence
        size = Array("size", (), {})
        if node.column and node.column.value in given:
            self._position_names[size] = [label(item) for item in given[node.column.value]]
            size.entries[()] = len(self._position_names[size])
        elif name in given:
            size.entries[()] = given[name]
        for field in statements:
            if isinstance(field, s.Field) and field.name.id in given:
                for depth, axis in enumerate(field.axes):
                    if isinstance(axis, s.Name) and axis.id == name and not size.entries:
                        size.entries[()] = len(functools.reduce(operator.getitem, [0] * depth, given[field.name.id]))
        return size

    def _let(self, node):
        axes = tuple(index.axis if index.bare else labels(index.axis, {}) for index in node.loops)
        envs = {key: dict(zip(node.loops, key, strict=True)) for key in itertools.product(*axes)}
        kept = {key: node.guard is None or evaluate(node.guard, env) for key, env in envs.items()}
        return Array("weight", axes, {key: evaluate(node.body, env) if kept[key] else 0 for key, env in envs.items()})

    def _const(self, node, axes, scope):
        values = self._given.get(node.name.id, evaluate(expand(node.value, scope), {}))
        if not isinstance(values, list | np.ndarray):
            return Array("const", axes, dict.fromkeys(itertools.product(*axes), values))
        return Array("const", axes, tabulate(axes, values, plain))

    def _field(self, node, axes, scope):
        name, kind = node.name.id, self._axis(node.type, scope)
        if node.role == "var" and kind in OPEN_AXES:
            given = self._evidence.pop(name, np.full([len(axis) for axis in axes], None).tolist())
            return Array("observed", axes, tabulate(axes, given, plain), kind)
        if node.role == "var":
            self.variables[name] = Array("var", axes, {key: (name, *key) for key in itertools.product(*axes)}, kind)
            self.domain |= dict.fromkeys(self.variables[name].entries.values(), kind)
            return self.variables[name]
        if kind in OPEN_AXES:
            convert = {"int": int, "real": float, "text": str, "bag": bag}[kind]
            return Array("data", axes, tabulate(axes, self._given[name], convert), kind)
        written = self._position_names.get(expand(node.type, scope), kind)
        return Array(
            "data", axes, tabulate(axes, self._given[name], lambda item: kind[written.index(label(item))]), kind
        )

    def _passing(self, node, axes, scope):
        """For each entry of a weight, whether it passes the guard."""
        indices = [Index(False, axis) for axis in axes]
        named = {name.id: index for name, index in zip(node.indices, indices, strict=True) if name}
        guard, keys = expand(node.guard, scope | named), list(itertools.product(*axes))
        passes = {key: bool(holds(guard, dict(zip(indices, key, strict=True)))) for key in keys}
        return [passes[key] or (node.symmetric and passes[*key[:-2], key[-1], key[-2]]) for key in keys]

    def _weight(self, node, axes, scope):
        if "text" in axes:
            entries = {tuple(map(label, key)): value for key, value in self._given.get(node.name.id, {}).items()}
        else:
            values = self._given.get(node.name.id, evaluate(expand(node.start, scope), {}) if node.start else 0.0)
            values = np.eye(len(axes[-1])) if node.covariance and not np.any(values) else values
            passes = np.reshape(self._passing(node, axes, scope), [len(axis) for axis in axes])
            values = 1 / passes.sum(axis=-1, keepdims=True) if node.simplex and not np.any(values) else values
            entries = tabulate(axes, np.where(passes, values, 0.0), float)
        if node.symmetric:
            for key, value in list(entries.items()):
                assert entries.setdefault((*key[:-2], key[-1], key[-2]), value) == value, "not symmetric"
        return Array("weight", axes, entries)

    # The table of all assignments

    def _values(self, node, env, rows=None):
        """An expression on each of the `rows` of `states`. Those that agree on all it reads share one evaluation."""
        rows = np.arange(len(self.states)) if rows is None else rows
        if not len(rows):
            return np.zeros(0)
        try:
            return np.full(len(rows), evaluate(node, env), float)
        except Unassigned as unassigned:
            (cell,) = unassigned.args
        values, column = np.empty(len(rows)), self.states[rows, self.cells.index(cell)]
        for position, item in enumerate(self.domain[cell]):
            values[column == position] = self._values(node, env | {cell: item}, rows[column == position])
        return values

    def _factor_scores(self, factor):
        scores = np.zeros(len(self.states))
        for env in instances(factor):
            values = self._values(factor.body, env)
            scores += np.where(values, 0, -np.inf) if factor.hard else values
        assert (scores < np.inf).all(), f"a NaN or +inf score in {factor.span.text}"
        return scores

    @functools.cached_property
    def free_scores(self):
        """The score of each assignment, whether or not it fits the evidence."""
        return sum(map(self._factor_scores, self.factors), np.zeros(len(self.states)))

    def _target(self, text):
        """The axes and cells of `y` or `y[3]`."""
        node = expand(parse_expression(Source("<target>", text)), self._scope)
        if isinstance(node, Array):
            return node.axes, list(node.entries.values())
        return (), [node.name.entries[tuple(label(evaluate(index, {})) for index in node.indices)]]

    def _agreeing(self, evidence):
        """Which assignments fit."""
        agree = np.ones(len(self.states), bool)
        for target, values in evidence.items():
            axes, cells = self._target(target)
            for cell, allowed in zip(cells, tabulate(axes, values, plain).values(), strict=True):
                if allowed is not None:
                    items = allowed if isinstance(allowed, set) else [allowed]
                    positions = [self.domain[cell].index(label(item)) for item in items]
                    agree &= np.isin(self.states[:, self.cells.index(cell)], positions)
        return agree

    @functools.cached_property
    def scores(self):
        return np.where(self._agreeing(self._evidence), self.free_scores, -np.inf)

    @functools.cached_property
    def p(self):
        return np.exp(self.scores - self.log_z())

    def assignment(self, row):
        """One row of `states`, as nested lists of labels."""
        chosen = {cell: self.domain[cell][at] for cell, at in zip(self.cells, self.states[row], strict=True)}
        return {
            name: np.array([chosen[cell] for cell in array.entries.values()], object)
            .reshape([len(axis) for axis in array.axes])
            .tolist()
            for name, array in self.variables.items()
        }

    def rows(self, draws):
        """The rows of `states` for assignments that are stacked along a first axis."""
        rows = 0
        for name, array in self.variables.items():
            entries = np.array(draws[name], object).reshape(len(draws[name]), len(array.entries))
            for cell, column in zip(array.entries.values(), entries.T, strict=True):
                position = {item: self.domain[cell].index(label(item)) for item in set(column)}
                rows = rows * len(self.domain[cell]) + np.array([position[item] for item in column])
        return rows

    def row(self, assignment):
        (row,) = np.flatnonzero(self._agreeing({name: assignment[name] for name in self.variables}))
        return row

    # Queries

    def score(self, assignment):
        return self.free_scores[self.row(assignment)]

    def factor_scores(self, assignment):
        """The score of each named factor."""
        scores = Counter()
        for factor in self.factors:
            if factor.name:
                scores[factor.name.id] += self._factor_scores(factor)[self.row(assignment)]
        return dict(scores)

    def log_z(self):
        return float(np.logaddexp.reduce(self.scores))

    def nll(self):
        """log Z(data) - log Z(data, evidence). The densities of `real` and `int` variables are no part of the first."""
        children = [getattr(factor.body, "child", None) for factor in self.factors]
        numeric = [getattr(getattr(child, "name", child), "role", None) == "observed" for child in children]
        densities = sum(self._factor_scores(factor) for factor in itertools.compress(self.factors, numeric))
        return float(np.logaddexp.reduce(self.free_scores - densities)) - self.log_z()

    def entropy(self):
        p = self.p[self.p > 0]
        return float(-p @ np.log(p))

    def values(self, text):
        """An expression on each assignment."""
        return self._values(expand(parse_expression(Source("<expect>", text)), self._scope), {})

    def expect(self, text):
        return float(self.p[self.p > 0] @ self.values(text)[self.p > 0])

    def forecast(self, name, *key):
        """The mean of a missing number whose parents are not missing. None if it has no built-in distribution."""
        for factor in self.factors:
            child = getattr(factor.body, "child", None)
            if getattr(child, "name", None) is self._scope[name] and factor.body.mean:
                for env in instances(factor):
                    if tuple(evaluate(index, env) for index in child.indices) == key:
                        return float(self.p @ self._values(factor.body.mean, env))
        return None

    def _reduced(self, cells, ufunc, values, start):
        table = np.full([len(self.domain[cell]) for cell in cells], start)
        ufunc.at(table, tuple(self.states[:, self.cells.index(cell)] for cell in cells), values)
        return table

    def _by_variable(self, ufunc, values, start):
        return {
            name: np.reshape(
                [self._reduced([cell], ufunc, values, start) for cell in array.entries.values()],
                [*map(len, array.axes), -1],
            )
            for name, array in self.variables.items()
            if array.entries
        }

    def marginals(self):
        """For each variable that has entries, [*its axes, its labels]."""
        return self._by_variable(np.add, self.p, 0.0)

    def max_marginals(self):
        """Likewise, the best score with each entry at each label."""
        return self._by_variable(np.maximum, self.scores, -np.inf)

    def joint(self, *targets):
        """A table with an axis for each entry of the targets."""
        return self._reduced([cell for target in targets for cell in self._target(target)[1]], np.add, self.p, 0.0)

    def probability(self, partial):
        """Of the assignments that agree with `partial`, which is written as evidence is."""
        return float(self.p[self._agreeing(partial)].sum())

    def top(self, k):
        """The k best as (assignment, score), and fewer where fewer are allowed."""
        rows = np.argsort(-self.scores, kind="stable")[:k]
        return [(self.assignment(row), float(self.scores[row])) for row in rows if self.scores[row] > -np.inf]

    def map(self):
        return self.top(1)[0]

    def marginal_map(self, *targets):
        """The likeliest labels of the targets' entries, in order, with the log of their summed exp(score)."""
        cells = [cell for target in targets for cell in self._target(target)[1]]
        table = self._reduced(cells, np.logaddexp, self.scores, -np.inf)
        best = np.unravel_index(table.argmax(), table.shape)
        return [self.domain[cell][at] for cell, at in zip(cells, best, strict=True)], float(table.max())
