"""The compiled kernels of training against numpy, and real corpora against CRFsuite's figures."""

import numpy as np
import pytest
from agreement import close
from places import SHARED, needs_shared

import fgc
from fgc.base.team import Team
from fgc.runtime.learning.optimisers import curvature

WINDOW = """
size n, K
data word[n]: text
var y[n]: K
weight E[-1..1, text, K]
factor for i, o: E[o, word[i+o], y[i]]
"""


@pytest.mark.kernels
@pytest.mark.parametrize("labels", [2, 8, 9, 16, 17, 24, 25, 32, 33, 41, 45])
def test_rows_of_any_length_are_summed_and_pulled(labels):
    random = np.random.default_rng(labels)
    word, y = random.integers(5, size=40), random.integers(labels, size=40)
    fitted = fgc.compile(WINDOW, {"K": labels}).fit({"word": [f"w{k}" for k in word], "y": y}, l2=1)
    table, scores, gradient = fitted.weights["E"], np.zeros((40, labels)), fitted.weights["E"].copy()
    window = [(i, (word[i + o], o + 1)) for i in range(40) for o in (-1, 0, 1) if 0 <= i + o < 40]
    for i, row in window:
        scores[i] += table[row]
    p = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    for i, row in window:
        gradient[row] += p[i] - np.eye(labels)[y[i]]
    close(fitted.training.objective, (table**2).sum() / 2 - np.log(p[np.arange(40), y]).sum())
    close(gradient, 0, 1e-4)


@pytest.mark.kernels
def test_the_direction_is_that_of_the_two_loop_recursion(monkeypatch):
    monkeypatch.setattr(curvature, "_SPAN", 2048)
    random = np.random.default_rng(0)
    scale, hessian, slope = 0.5 + random.random((3, 5003))
    history, pairs = curvature.Curvature(scale, Team(2)), []
    for s in random.normal(size=(13, 5003)):
        pairs = [*pairs[-9:], (s, hessian * s)]
        history.add(*pairs[-1])
        q, alphas = slope, []
        for s, y in pairs[::-1]:
            alphas.insert(0, s @ q / (s @ y))
            q = q - alphas[0] * y
        s, y = pairs[-1]
        q = q * scale**2 * (s @ y) / ((y * scale) @ (y * scale))
        for (s, y), alpha in zip(pairs, alphas, strict=True):
            q = q + s * (alpha - y @ q / (s @ y))
        close(history.direction(slope), -q, 1e-6)


@needs_shared
def test_handwritten_letters():
    letters = dict(np.load(SHARED / "data/ocr/letters.npz"))
    first = letters.pop("fold") == 1
    train, test = ({name: array[rows] for name, array in letters.items()} for rows in (first, ~first))
    fitted = fgc.load(SHARED / "models/ocr.fg").fit(train, l2=2 / 704)
    assert fitted.training.weights == 4030 and fitted.training.objective == pytest.approx(3.833485, abs=1e-6)
    assert fitted.evaluate(test).accuracy == pytest.approx(0.8076, abs=1e-3)


@needs_shared
def test_the_chunker_has_crfsuites_weights():
    with pytest.warns(fgc.ConvergenceWarning):
        fitted = fgc.load(SHARED / "models/chunking.fg").fit(SHARED / "data/conll2000/train.txt.gz", iterations=0)
    assert fitted.training.weights == 452_755
