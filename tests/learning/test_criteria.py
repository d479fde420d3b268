"""The counts behind AIC and BIC, against counts by hand and those of poLCA and hmmlearn."""

import json

import numpy as np
import pytest

import fgc
from fgc.cli import main

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("ignore::fgc.ConvergenceWarning")]

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=40), RANDOM.random((40, 4)) < 0.5
CHAIN = "size n\nvar y[n]: bool\nweight on, same\nfactor for i: on * y[i]\nfactor for i: same * (y[i] == y[i+1])\n"
LOGIT = "data x: real\nvar y: bool\nweight a, b, c\nfactor: y ~ bernoulli_logit({})"
COUNTS = {
    "empty cells": ("var y: 5\nsimplex weight p[5]\nfactor: y ~ categorical(p)", {"y": [0, 0, 0]}, 4),
    "a declared zero": ("var y: 3\nsimplex weight p[3] = [0.5, 0.5, 0]\nfactor: y ~ categorical(p)", {"y": [0, 0]}, 2),
    "a row that no example reads": (
        "data g: 3\nvar y: 3\nsimplex weight p[3, 3]\nfactor: y ~ categorical(p[g])",
        {"g": [0, 0, 1], "y": [0, 1, 2]},
        4,
    ),
    "a bound, and a fixed weight": (
        "data x: real\nvar y: bool\nweight a >= 0, b >= 1 <= 1\nfactor: y * (a + b * x)",
        {"x": [0.1, 0.2, 0.3], "y": [0, 0, 1]},
        1,
    ),
    "a product at its bound": (
        "data x: real\nvar y: real\nweight a >= 0, b = 1\nfactor: y ~ normal(a * sigmoid(b * x), 1)",
        {"x": X, "y": -abs(X)},
        2,
    ),
    "separable scores": ("data x: real\nvar y: bool\nweight a, b\nfactor: y * (a + b * x)", {"x": X, "y": X > 0}, 2),
    "separable probabilities": (LOGIT.format("a + b * x + c * x * x"), {"x": X, "y": X > 0}, 3),
    "a ridge": (LOGIT.format("a * b * x + c"), {"x": X, "y": Y[:, 0]}, 2),
    "tiny units": (LOGIT.format("a * b * x + c"), {"x": X * 1e-9, "y": Y[:, 0]}, 2),
    "a far origin": (LOGIT.format("a + b * x + c * (x - 1)"), {"x": X + 1e6, "y": Y[:, 0]}, 2),
    "a constraint": (CHAIN + "require: count(y[i] for i) == 2", {"y": [[0, 1, 1, 0], [1, 1, 0, 0], [1, 0, 1, 0]]}, 1),
    "hidden scores": (
        "var c: 2\nvar y[4]: bool\nweight b[2], w[2, 4]\nfactor: b[c]\nfactor for i: w[c, i] * y[i]",
        {"y": Y},
        9,
    ),
    "scores beside a density": (
        CHAIN + "var x[n]: real\nweight m[bool], shift, sd > 0\nfactor for i: x[i] ~ normal(shift + m[y[i]], sd)",
        {"y": Y[:10], "x": X.reshape(10, 4)},
        5,
    ),
    "keys": (
        "data word: text\nvar y: 3\nweight w[text, 3]\nfactor: w[word, y]",
        {"word": ["a", "b", "a"], "y": [0, 1, 2]},
        4,
    ),
}


@pytest.mark.parametrize("case", COUNTS)
def test_parameters(case):
    text, rows, count = COUNTS[case]
    assert fgc.compile(text).fit(rows, seed=1, restarts=1, iterations=50).summary(rows).parameters == count


def test_a_shift_that_a_softmax_cancels_is_no_parameter():
    model = fgc.compile("data x: real\nvar y: 3\nweight b, w[3]\nfactor: y ~ categorical_logit(b * x + w[c] for c)")
    assert model.with_weights(b=0.3, w=[0, 0.5, 0]).summary({"x": X, "y": Y[:, :2].sum(axis=1)}).parameters == 2


NORMAL = "weight m = 0\nfactor for t: x[t] ~ normal(m, 1)\n"
ITEMS = "var y[{0}]: bool\nweight w[{0}] = 0\nfactor for i: w[i] * y[i]"
ROWS = {
    "a series in pieces": ("size n\nvar x[n]: real\n" + NORMAL, [{"x": X[:15]}, {"x": X[15:]}], 40),
    "pieces of a constant length": ("var x[20]: real\n" + NORMAL, {"x": X.reshape(2, 20)}, 40),
    "two series side by side, with gaps": (
        "size n\nvar x[n]: real\nvar y[n]: bool\nfactor for t: y[t] ~ bernoulli(0.5)\n" + NORMAL,
        [{"x": [1, None, None, 2], "y": [0, 1, None, None]}],
        3,
    ),
    "a series of vectors": (
        "size n\nvar x[2, n]: real\nweight m[2] = 0\nfactor for d, t: x[d, t] ~ normal(m[d], 1)",
        [{"x": X.reshape(2, 20)}],
        20,
    ),
    "items": (ITEMS.format(4), {"y": Y}, 40),
    "named items": (ITEMS.format("{a, b, c, d}"), {"y": Y}, 40),
    "one example of items": (ITEMS.format(4), [{"y": Y[0]}], 4),
}


@pytest.mark.parametrize("case", ROWS)
def test_observations(case):
    text, rows, count = ROWS[case]
    assert fgc.compile(text).fit(rows).summary(rows).observations == count


def test_the_option_overrides_the_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "y.csv").write_text("y\n0\n1\n1\n0\n0\n0\n1\n")
    (tmp_path / "m.fg").write_text(CHAIN + 'learn "y.csv"\nsummary "y.csv" with observations = 5\n')
    s = (fitted := fgc.load("m.fg").fit("y.csv")).summary("y.csv", observations=3)
    assert s.bic == pytest.approx(2 * np.log(3) - 2 * s.log_likelihood)
    for command, count in ((["run"], 5), (["run", "--observations", "4"], 4), (["summary", "--observations", "9"], 9)):
        assert main([*command, "m.fg", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)[-1]["value"]["observations"] == count
    with pytest.raises(fgc.OptionError, match="above 0"):
        fitted.summary("y.csv", observations=0)
