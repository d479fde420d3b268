"""Alignments at sizes whose transitions are split, against the textbook recurrences."""

import numpy as np
import pytest
from agreement import close
from scipy.special import logsumexp

import fgc
from fgc.compiler.grounding.ground import Ground
from fgc.runtime.exact.routes import Router

pytestmark = pytest.mark.usefixtures("interpreted")

PAIRS = """import alignments
size n, m
data a[n], b[m]: 3
weight pair[3, 3], open, extend
var used[n]: 0..m
var matched[n]: bool
alignment(used, matched, n, m, open, extend)
substitutions(used, matched, a, b, pair)
"""
PROFILE = """import alignments
size n, M
data x[n]: 3
data match[0..M, 3], insert[0..M, 3], move[0..M, 3, 3]: real
var column[n]: 0..M
var inserted[n]: bool
profile(column, inserted, x, n, M, match, insert, move)
"""


def gotoh(a, b, weights, total):
    """Over the alignments that end in a pair, in a letter of a, and in one of b."""
    score, gap = np.full((len(a) + 2, len(b) + 2, 3), -np.inf), np.where(np.eye(3), weights["extend"], weights["open"])
    score[0, 0, 0] = 0
    for i, j in list(np.ndindex(len(a) + 1, len(b) + 1))[1:]:
        paired = total(score[i - 1, j - 1]) + weights["pair"][a[i - 1], b[j - 1]] if i and j else -np.inf
        score[i, j] = paired, total(score[i - 1, j] + gap[1]), total(score[i, j - 1] + gap[2])
    return total(score[-2, -2])


def forward(x, match, insert, move, total):
    """Durbin and others' recurrences, over match, insert and delete."""
    score = np.full((len(x) + 1, len(move), 3), -np.inf)
    score[0, 0, 0] = 0
    for i, k in np.ndindex(score.shape[:2]):
        if i:
            score[i, k, 1] = total(score[i - 1, k] + move[k, :, 1]) + insert[k, x[i - 1]]
        if i and k:
            score[i, k, 0] = total(score[i - 1, k - 1] + move[k - 1, :, 0]) + match[k, x[i - 1]]
        if k:
            score[i, k, 2] = total(score[i, k - 1] + move[k - 1, :, 2])
    return total(score[-1, -1] + move[-1, :, 0])


@pytest.mark.parametrize("scale", [1, 400])
def test_a_pair(scale):
    random = np.random.default_rng(scale)
    weights = {"pair": random.normal(size=(3, 3)) * scale, "open": -2.0 * scale, "extend": -0.3 * scale}
    a, b = random.integers(3, size=6), random.integers(3, size=60)
    posterior = fgc.compile(PAIRS).with_weights(weights).given(a=a, b=b)
    assert "a running sum up `used`" in posterior.plan().schedule
    close(posterior.log_z().value, gotoh(a, b, weights, logsumexp))
    close(posterior.map().score, gotoh(a, b, weights, np.max))


@pytest.mark.parametrize("scale", [1, 400])
def test_a_profile(scale):
    random = np.random.default_rng(scale)
    match, insert, move = (random.normal(size=(61, *shape)) * scale for shape in ([3], [3], [3, 3]))
    move[:30, 1, 2] = move[:30, 2, 1] = move[0, 2] = move[-1, :, 2] = -np.inf
    given = {"x": random.integers(3, size=5), "match": match, "insert": insert, "move": move}
    posterior = fgc.compile(PROFILE).given(given)
    assert "a running sum up `column`" in posterior.plan().schedule
    close(posterior.log_z().value, forward(*given.values(), logsumexp))
    close(posterior.map().score, forward(*given.values(), np.max))


def test_pairs_of_different_lengths_need_no_ground_graph(monkeypatch):
    random = np.random.default_rng(0)
    weights = {"pair": random.normal(size=(3, 3)), "open": -2.0, "extend": -0.3}
    pairs = [
        {"a": random.integers(3, size=n), "b": random.integers(3, size=m)}
        for n, m in [(2, 5), (3, 40), (4, 0), (3, 5), (1, 1)]
    ]

    def answers():
        model = fgc.compile(PAIRS).with_weights(weights)
        best = model.predict(pairs)
        known = [pair | {"matched": each["matched"]} for pair, each in zip(pairs, best, strict=True)]
        beliefs = [each["used"].ravel() for each in model.predict_marginals(pairs)]
        fitted = model.fit(known, l2=1, restarts=1, threads=1).weights
        return [[each.score for each in best], *beliefs, model.nll(known), *map(fitted.get, weights)]

    with monkeypatch.context() as patch:
        patch.setattr(Ground, "problem", None)
        found = answers()
    close(found[0], [gotoh(*pair.values(), weights, np.max) for pair in pairs])
    monkeypatch.setattr(Router, "engine", lambda *_, **__: None)
    for ours, expected in zip(found, answers(), strict=True):
        close(ours, expected, 1e-6)
