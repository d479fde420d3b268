"""Each definition of the standard library against its score written out in Python, on every assignment."""

import itertools
import re
from math import exp, inf, log, prod
from types import SimpleNamespace

import numpy as np
import pytest
from agreement import assert_agrees, close
from oracle import Oracle
from places import ROOT

import fgc

pytestmark = pytest.mark.usefixtures("interpreted")

rng = np.random.default_rng(0)
U, T, T3, FIRST, LAST = (rng.normal(size=shape) for shape in [(4, 3), (3, 3), (3, 3, 3), 3, 3])
CELLS, GREY, COLOUR = (rng.normal(size=shape) for shape in [(2, 3, 3), (2, 3), (2, 3, 3)])
P1, P2, P3, P4 = (rng.dirichlet(np.ones(3), size=(3,) * parents) for parents in range(4))
SEEN, CHANCE = [2, 0, 0, 1], [0.3, 0.9, 0.0, 0.5]
EDGES = [(0, 1), (2, 1), (2, 3), (0, 2), (3, 0)]
J, TABLES = rng.normal(size=5), rng.normal(size=(5, 3, 3))

TABLE_DATA = {"U": U, "T": T, "T3": T3, "first": FIRST, "last": LAST, "P1": P1, "P2": P2, "P3": P3, "P4": P4}
EDGE_DATA = {"u": [u for u, _ in EDGES], "v": [v for _, v in EDGES], "J": J, "tables": TABLES}
DATA = TABLE_DATA | EDGE_DATA | {"seen": SEEN, "chance": CHANCE, "cells": CELLS, "grey": GREY, "colour": COLOUR}
DECLARATIONS = """
size n, m
data U[n, 3], T[3, 3], T3[3, 3, 3], first[3], last[3], P1[3], P2[3, 3], P3[3, 3, 3], P4[3, 3, 3, 3]: real
data J[m], tables[m, 3, 3], chance[n], cells[2, 3, 3], grey[2, 3], colour[2, 3, 3]: real
data seen[n]: 3
data u[m], v[m]: n
weight w = 0.7
factor: 0 * w
"""


def hard(condition):
    return 0.0 if condition else -inf


def neighbours(y, diagonals):
    """(upper or left cell, other cell, their labels) for each pair of neighbours."""
    for p, q in itertools.combinations(np.ndindex(2, 3), 2):
        rows, columns = abs(p[0] - q[0]), abs(p[1] - q[1])
        if rows + columns == 1 or (diagonals and rows == columns == 1):
            yield p, q, y[p[0]][p[1]], y[q[0]][q[1]]


def grid_cases():
    pair_scores = {
        "grid{}(y, T)": lambda p, q, a, b: T[a, b],
        "potts{}(y, w)": lambda p, q, a, b: 0.7 * (a == b),
        "ising{}(y, w)": lambda p, q, a, b: 0.7 * (2 * (a == b) - 1),
        "truncated_linear{}(y, w, 1.5)": lambda p, q, a, b: -0.7 * [0, 1, 1.5][abs(a - b)],
        "contrast{}(y, grey, w, 0.4)": lambda p, q, a, b: -0.7 * (a != b) * exp(-0.4 * (GREY[p] - GREY[q]) ** 2),
        "colour_contrast{}(y, colour, w, 0.4)": lambda p, q, a, b: (
            -0.7 * (a != b) * exp(-0.4 * np.linalg.norm(COLOUR[p] - COLOUR[q]) ** 2)
        ),
    }
    for (call, pair), ending in itertools.product(pair_scores.items(), ["", "8"]):
        yield call.format(ending), lambda s, pair=pair, ending=ending: sum(pair(*e) for e in neighbours(s.y, ending))


def markov(y):
    return log(P1[y[0]] * prod(P2[pair] for pair in itertools.pairwise(y)))


def spelt(pattern):
    return lambda s: hard(re.fullmatch(pattern, "".join(s.y)))


def ends(x):
    return sorted(node for edge, chosen in zip(EDGES, x, strict=True) if chosen for node in edge)


def noisy_or(s):
    silent = 0.9 * prod(1 - p for p, cause in zip(CHANCE, s.x, strict=True) if cause)
    return log(1 - silent if s.a else silent)


def aligned(s):
    """From its columns: M for a pair, A for a letter of a alone, and B for one of b."""
    skipped = np.diff([0, *s.used]) - s.matched
    columns = "".join("B" * k + "AM"[int(pair)] for k, pair in zip(skipped, s.matched, strict=True))
    gaps = re.findall("A+|B+", columns + "B" * (2 - s.used[-1]))
    return hard(min(skipped) >= 0) + sum(-2 + 0.7 * (len(gap) - 1) for gap in gaps)


def profiled(s):
    """From its path of (column, kind of state)."""
    path, inserted = [(0, 0)], list(map(int, s.inserted))
    for column, kind in [*zip(s.column, inserted, strict=True), (3, 0)]:
        if column + kind <= path[-1][0]:
            return -inf
        path += [*((k, 2) for k in range(path[-1][0] + 1, column + kind)), (column, kind)]
    shown = sum((P2 if kind else T)[k, x] for k, kind, x in zip(s.column, inserted, SEEN, strict=True))
    return shown + sum(T3[k, was, now] for (k, was), (_, now) in itertools.pairwise(path))


CASES = {
    ("alignments", "var used[n]: 0..2\nvar matched[n]: bool\nconst b[2] = [1, 2]"): {
        "alignment(used, matched, n, 2, -2, w)": aligned,
        "substitutions(used, matched, seen, b, T)": lambda s: sum(
            T[a, j] for a, j, pair in zip(SEEN, s.used, s.matched, strict=True) if pair and j
        ),
    },
    ("alignments", "var column[n]: 3\nvar inserted[n]: bool"): {
        "profile(column, inserted, seen, n, 2, T, P2, T3)": profiled
    },
    ("alignments", "var k: 3\nvar was: bool"): {
        "factor: affine_gap(k, -2, w)": lambda s: [0, -2, -1.3][s.k],
        "factor: deletions(T3, k)": lambda s: T3[1, 2, 2] * (s.k == 2),
        "factor: profile_path(T3, 1, was, k, 0)": lambda s: [
            -inf,
            T3[1, int(s.was), 0],
            T3[1, int(s.was), 2] + T3[2, 2, 0],
        ][s.k],
        "factor: profile_step(T3, 1, false, k, was)": lambda s: (
            [-inf, T3[1, 0, 1], T3[1, 0, 2] + T3[2, 2, 1]] if s.was else [-inf, -inf, T3[1, 0, 0]]
        )[s.k],
    },
    ("chains", "var y[n]: 3"): {
        "chain_scores(y, U)": lambda s: U[range(4), s.y].sum(),
        "emissions(y, seen, T)": lambda s: T[SEEN, s.y].sum(),
        "chain(y, T)": lambda s: T[s.y[:-1], s.y[1:]].sum(),
        "second_order(y, T3)": lambda s: T3[*s.y[:3]] + T3[*s.y[1:]],
        "ring(y, n, T)": lambda s: T[s.y, np.roll(s.y, -1)].sum(),
        "sticky(y, w)": lambda s: 0.7 * (np.diff(s.y) == 0).sum(),
        "boundaries(y, n, first, last)": lambda s: FIRST[s.y[0]] + LAST[s.y[-1]],
        "markov(y, P1, P2)": lambda s: markov(s.y),
        "hmm(y, seen, P1, P2, P2)": lambda s: markov(s.y) + log(P2[s.y, SEEN].prod()),
    },
    ("chains", "var y[2], x[2]: 3"): {"hmm(y, x, P1, P2, P2)": lambda s: markov(s.y) + log(P2[s.y, s.x].prod())},
    ("chains", "var y[3], age[3]: 2"): {
        "segments(y, age)": lambda s: hard(
            all(a == 0 or (i > 0 and s.age[i - 1] == 0 and s.y[i - 1] == s.y[i]) for i, a in enumerate(s.age))
        ),
        "factor for i in 3: i * segment_ends(age, 3, i)": lambda s: 2 + (s.age[2] == 0),
    },
    ("chains", "var y[3]: {O, B, I}\nvar age[3]: 3"): {
        "bio_segments(y, age)": lambda s: (
            spelt(r"(O|BI*)*")(s)
            + hard(list(s.age) == [len(re.search("I*$", "".join(s.y[: i + 1]))[0]) for i in range(3)])
        )
    },
    ("chains", "var y[0]: 3"): {"boundaries(y, 0, first, last)": lambda s: 0.0},
    ("chains", 'var y[n]: {O, "B-a", "I-a", "B-b", "I-b"}'): {
        "bio(y)": spelt(r"(O|B-(.)(I-\2)*)*"),
        "iob1(y)": spelt(r"(O|I-(.)([BI]-\2)*)*"),
        'factor: marked(y[0], {"B"})': lambda s: s.y[0][0] == "B",
    },
    ("chains", "var y[n]: {O, B, I}"): {"bio(y)": spelt(r"(O|BI*)*"), "iob1(y)": spelt(r"(O|I[BI]*)*")},
    ("chains", "var y[n]: {O, B_a, I_a, I_b}"): {"bio(y)": spelt(r"(O|B_a(I_a)*)*")},
    ("chains", "var y[4]: {B, M, E, S}"): {"bioes(y, 4)": spelt(r"(S|BM*E)*")},
    ("chains", 'var y[3]: {O, "B-a", "I-a", "L-a", "U-a", "L-b"}'): {"bioes(y, 3)": spelt(r"(O|U-a|B-a(I-a)*L-a)*")},
    ("chains", 'var y[3]: {O, "B-a", "I-a", "E-a", "S-a", "B-b", "I-b", "E-b"}'): {
        "bioes(y, 3)": spelt(r"(O|S-.|B-(.)(I-\2)*E-\2)*")
    },
    ("grids", "var y[2, 3]: 3"): {
        "grid_scores(y, cells)": lambda s: sum(CELLS[i, j, s.y[i][j]] for i, j in np.ndindex(2, 3)),
        "factor: truncated(y[0, 0], y[1, 1], 1)": lambda s: s.y[0][0] != s.y[1][1],
        "factor: likeness(grey, 2, 0, 1, 1, 2)": lambda s: exp(-2 * (GREY[0, 1] - GREY[1, 2]) ** 2),
        "factor: colour_likeness(colour, 1, 0, 1, 1, 2)": lambda s: exp(-sum((COLOUR[0, 1] - COLOUR[1, 2]) ** 2)),
        **dict(grid_cases()),
    },
    ("graphs", "var y[n]: 3"): {
        "node_scores(y, U)": lambda s: U[range(4), s.y].sum(),
        "edges(y, u, v, T)": lambda s: sum(T[s.y[u], s.y[v]] for u, v in EDGES),
        "edge_tables(y, u, v, tables)": lambda s: sum(TABLES[e, s.y[u], s.y[v]] for e, (u, v) in enumerate(EDGES)),
        "agreement(y, u, v, w)": lambda s: 0.7 * sum(s.y[u] == s.y[v] for u, v in EDGES),
        "colouring(y, u, v)": lambda s: hard(all(s.y[u] != s.y[v] for u, v in EDGES)),
    },
    ("graphs", "var y[n]: {-1, 1}"): {"couplings(y, u, v, J)": lambda s: J @ [s.y[u] * s.y[v] for u, v in EDGES]},
    ("graphs", "var y[n]: bool"): {
        "independent_set(y, u, v)": lambda s: hard(max(s.y[u] + s.y[v] for u, v in EDGES) < 2),
        "vertex_cover(y, u, v)": lambda s: hard(min(s.y[u] + s.y[v] for u, v in EDGES) > 0),
    },
    ("graphs", "var x[m]: bool"): {
        "factor: degree(x, u, v, 2) ** 2": lambda s: ends(s.x).count(2) ** 2,
        "matching(x, u, v, n)": lambda s: hard(len(set(ends(s.x))) == len(ends(s.x))),
        "perfect_matching(x, u, v, n)": lambda s: hard(ends(s.x) == [0, 1, 2, 3]),
    },
    ("graphs", "var y[3]: 3"): {"assignment(y, T)": lambda s: T[range(3), s.y].sum() + hard(len(set(s.y)) == 3)},
    ("logic", "var a, b: bool"): {
        "require: xor(a, b)": lambda s: hard(s.a != s.b),
        "factor: w * iff(a, not b)": lambda s: 0.7 * (s.a != s.b),
        "implication(a, b, w)": lambda s: -0.7 * (s.a > s.b),
    },
    ("logic", "var x[3], y[3]: bool"): {"require: subset(x, y)": lambda s: hard(np.less_equal(s.x, s.y).all())},
    ("logic", "var a, x[n]: bool"): {
        "require: exactly(x, 2)": lambda s: hard(sum(s.x) == 2),
        "require: at_most(x, 1)": lambda s: hard(sum(s.x) in (0, 1)),
        "factor: w * at_least(x, 3)": lambda s: 0.7 * (sum(s.x) in (3, 4)),
        "require: odd(x) == a": lambda s: hard((sum(s.x) in (1, 3)) == s.a),
        "require: even(x)": lambda s: hard(sum(s.x) in (0, 2, 4)),
        "parity_checks(x, u, v, n)": lambda s: hard(s.x[1] == s.x[2] == s.x[3] and not s.x[0]),
        "factor: silence(x, chance, 0.1)": lambda s: 0.9 * np.prod(1 - np.multiply(CHANCE, s.x)),
        "noisy_or(a, x, chance, 0.1)": noisy_or,
    },
    ("bayes", "var a: bool\nvar b: 3"): {
        "bernoulli(a, P1[b])": lambda s: log(P1[s.b] if s.a else 1 - P1[s.b]),
        "logistic(a, 2 * b - 1)": lambda s: -log(1 + exp((2 * s.b - 1) * (-1 if s.a else 1))),
        "logistic(a, 900 * b - 900)": lambda s: [[0, -log(2), -900], [-900, -log(2), 0]][s.a][s.b],
    },
    ("bayes", "var a, b, c, x: 3"): {
        "prior(x, P1)": lambda s: log(P1[s.x]),
        "given1(x, a, P2)": lambda s: log(P2[s.a, s.x]),
        "given2(x, a, b, P3)": lambda s: log(P3[s.a, s.b, s.x]),
        "given3(x, a, b, c, P4)": lambda s: log(P4[s.a, s.b, s.c, s.x]),
    },
    ("bayes", "var c, x[3]: 3"): {"naive_bayes(x, c, P3)": lambda s: log(P3[range(3), s.c, s.x].prod())},
}
EVERY_CASE = [
    pytest.param(f"import {module}\n{DECLARATIONS}{variables}\n{call}\n", score, id=call)
    for (module, variables), cases in CASES.items()
    for call, score in cases.items()
]
MODULES = sorted((ROOT / "stdlib").glob("*.fg"))


def definitions(path):
    return re.findall(r"^def (\w+)\(", path.read_text(), re.M)


def enumerated(oracle, score):
    return np.array([score(SimpleNamespace(**oracle.assignment(row))) for row in range(len(oracle.states))], float)


@pytest.mark.parametrize(("text", "score"), EVERY_CASE)
def test_a_definition_means_what_it_says(text, score):
    oracle = Oracle(text, DATA)
    close(oracle.scores, enumerated(oracle, score))
    assert_agrees(text, data=DATA)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.stem)
def test_every_definition_is_tested_and_documented(path):
    calls = " ".join(call for (module, _), cases in CASES.items() if module == path.stem for call in cases)
    manual = (ROOT / "docs" / "stdlib.md").read_text()
    for name in definitions(path):
        signature = re.search(rf"^# .*\ndef ({name}\(.*?\))", path.read_text(), re.M)
        assert signature, f"{name} has no comment"
        assert f"`{signature[1]}`" in manual
        assert re.search(rf"\b{name}\(", calls)


def test_with_weights_the_defs_are_distributions_and_with_fixed_tables_just_scores():
    text = "import chains\nvar y[30], x[30]: 2\nsimplex weight a[2], b[2, 2], c[2, 2]\n"
    lines = "factor: y[0] ~ categorical(a)\nfactor for i: y[i+1] ~ categorical(b[y[i]])\n"
    lines += "factor for i: x[i] ~ categorical(c[y[i]])"
    seen = {"x": [0] * 9 + [1] * 12 + [0, 1] + [0] * 7}
    short, long = (fgc.compile(text + more).fit(seen, seed=1) for more in ("hmm(y, x, a, b, c)", lines))
    assert "EM" in short.training.reason and short.training.objective == pytest.approx(long.training.objective)
    twice = fgc.compile("import bayes\nvar x: 2\nconst p[2] = [1, 3]\nprior(x, p)\nprior(x, p)")
    assert twice.given().log_z().value == pytest.approx(log(10))


def test_no_two_modules_define_one_name():
    names = [name for path in MODULES for name in definitions(path)]
    assert len(set(names)) == len(names)
