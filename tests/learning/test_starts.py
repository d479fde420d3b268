"""Default fits find the best optimum in any units, and say so only when it is one."""

import collections

import numpy as np
import pytest
import random_fits
from agreement import close
from scipy.special import expit

import fgc

MIXTURE = """var x: real\nvar z: {0}\nsimplex weight share[{0}]\nweight mean[{0}], sd[{0}] > 0
    factor: z ~ categorical(share)\nfactor: x ~ normal(mean[z], sd[z])"""
PEAK = (
    "data x: real\nvar y: real\nweight a, b, c, s > 0, sd > 0\nfactor: y ~ normal(a + b * exp(-((x - c) / s) ** 2), sd)"
)
RATES = """data days: real\ndata was: bool\nvar ill: bool\nweight up > 0, down > 0
    factor: ill ~ bernoulli(up / (up + down) + (was - up / (up + down)) * exp(-(up + down) * days))"""


def noise(count):
    return np.random.default_rng(0).normal(size=count)


def test_random_models_reach_the_likelihood_of_their_true_weights():
    """Compiling a kind costs more than its fits, so this takes a few. `random_fits.py` runs them all."""
    kinds = ["mixture of 4 normal", "mixture of 3 gamma", "chain of 2 lines"]
    kinds += ["peak, normal", "step, score", "hinge, normal", "decay, score"]
    outcomes = (random_fits.outcome(kinds[seed % len(kinds)], seed) for seed in range(100))
    counts = collections.Counter(random_fits.verdict(*each) for each in outcomes)
    assert counts["right"] + counts["false alarm"] >= 97 and counts["false alarm"] <= 2, counts


def test_splits_and_merges_part_clusters_of_unequal_scales():
    mean = 10.0 ** np.arange(5)
    fitted = fgc.compile(MIXTURE.format(5)).fit({"x": np.repeat(mean, 100) * (1 + noise(500) / 10)}, seed=0)
    np.testing.assert_allclose(np.sort(fitted.weights["mean"]), mean, rtol=0.05)


def test_lines_that_lie_far_from_the_origin_are_both_found():
    x, z = noise(200), np.arange(200) % 2
    rows = {"x": x + 1e5, "y": 1e6 + np.where(z, 3 * x, 4 - 2 * x) + noise(400)[200:] / 2}
    model = random_fits.compiled(f"const K = 2\n{random_fits.CHAIN}{random_fits.EMISSIONS['lines']}")
    for seed in range(4):
        close(np.sort(model.fit(rows, seed=seed).weights["b"]), [-2, 3], 0.1)


def illness():
    random, up, down = np.random.default_rng(0), 0.0017, 0.0026
    days, was = random.uniform(200, 500, 300), random.random(300) < 0.4
    ill = random.random(300) < up / (up + down) + (was - up / (up + down)) * np.exp(-(up + down) * days)
    return {"days": days, "was": was, "ill": ill}


@pytest.mark.usefixtures("interpreted")
class TestWhatIsNoMaximum:
    def test_a_plateau_of_one_weight(self):
        x = np.linspace(400, 700, 40)
        rows = {"x": x, "y": 3 * np.exp(-(((x - 600) / 20) ** 2)) + 0.3 * noise(40)}
        with pytest.warns(fgc.ConvergenceWarning, match="`c`.* no effect"):
            fgc.compile(PEAK).with_weights(a=0, b=1, c=0, s=1, sd=1).fit(rows)

    def test_a_plateau_of_a_combination(self):
        with pytest.warns(fgc.ConvergenceWarning, match="`up`, `down` have no effect"):
            fgc.compile(RATES).with_weights(up=1, down=1).fit(illness())
        close(fgc.compile(RATES).fit(illness(), seed=0).weights["up"], 0.0017, 2e-4)

    @pytest.mark.parametrize(
        ("weights", "score"), [("a, b > 0", "a + b * x"), ("a, b < 0", "a - b * x"), ("a, b", "b * (x - a)")]
    )
    def test_separable_labels_in_other_coordinates(self, weights, score):
        model = fgc.compile(f"data x: real\nvar y: bool\nweight {weights}\nfactor: y ~ bernoulli_logit({score})")
        for seed, x in enumerate(noise(60).reshape(4, 15)):
            with pytest.warns(fgc.ConvergenceWarning, match="`b`.* without bound"):
                model.fit({"x": x, "y": x > np.median(x)}, seed=seed, restarts=1)

    def test_a_component_on_two_points(self):
        start = fgc.compile(MIXTURE.format(2)).with_weights(mean=[0, 9], sd=[1, 0.1])
        with pytest.warns(fgc.ConvergenceWarning, match="`z` = 1 accounts for only an observation or two"):
            start.fit({"x": np.r_[noise(50), 9, 9.01]})

    def test_a_density_that_narrows_onto_a_tie(self):
        model = fgc.compile(random_fits.GAMMA + "var x: real\nweight m > 0, k > 0\nfactor: x ~ density(m, k)")
        with pytest.warns(fgc.ConvergenceWarning, match="`k` grows without bound about a single value"):
            model.fit({"x": [3.0] * 5}, seed=0)

    @pytest.mark.parametrize("effect", ["sigma * u[g]", "u[g]"])
    def test_a_scale_with_its_random_effects(self, effect):
        prior = f"factor for j: u[j] ~ normal(0, {'1' if 'sigma' in effect else 'sigma'})"
        text = f"data g: 4\nvar y: real\nweight sigma > 0, u[4]\n{prior}\nfactor: y ~ normal({effect}, 1)"
        with pytest.warns(fgc.ConvergenceWarning, match="`sigma`.*hidden `var`.*`sample_weights`"):
            fgc.compile(text).fit({"g": [0, 1, 2, 3] * 2, "y": noise(8) + [0, 0, 1, -1] * 2}, seed=0, restarts=1)


@pytest.mark.parametrize(
    "text", ["factor: y * (b + sum(w[k] * x[k] for k))", "factor: y ~ bernoulli_logit(b + sum(w[k] * x[k] for k))"]
)
def test_weights_grow_without_bound_just_where_the_labels_are_separable(text, recwarn):
    from scipy.optimize import linprog

    model, said = fgc.compile(f"data x[3]: real\nvar y: bool\nweight b, w[3]\n{text}"), collections.Counter()
    for random in map(np.random.default_rng, range(40)):
        x = np.c_[random.normal(size=(25, 2)), random.random(25) < 0.2]
        y = random.random(25) < expit(x @ random.normal(0, 2.5, 3))
        margins = np.c_[np.ones(25), x] * (2 * y - 1)[:, None]
        separable = linprog(-margins.sum(axis=0), -margins, np.zeros(25), bounds=(-1, 1)).fun < -1e-6
        moved = np.add(x, [1e3, 0, 0]) * 10 ** random.uniform(-6, 6, 3)
        said[separable, "without bound" in (model.fit({"x": moved, "y": y}).training.doubt or "")] += 1
    assert set(said) == {(True, True), (False, False)}, said


@pytest.mark.filterwarnings("ignore::fgc.ConvergenceWarning")
@pytest.mark.parametrize("finite", [False, True])
def test_a_runaway_shows_among_weights_that_cancel(finite):
    """A class that is absent has no finite score. Nor has a chain's start, if it always differs from its end."""
    softmax = fgc.compile("data x[2]: real\nvar y: 4\nweight b[4], w[2, 4]\nfactor: b[y] + sum(w[j, y] * x[j] for j)")
    chain = fgc.compile("size n\nvar y[n]: 3\nweight T[3, 3]\nfactor for i: T[y[i], y[i+1]]")
    for random in map(np.random.default_rng, range(12)):
        rows = {"x": random.normal(5, 1, (60, 2)), "y": random.integers(3 + finite, size=60)}
        y = np.r_[0, random.integers(3, size=58), 1]
        for fitted in softmax.fit(rows), chain.fit([{"y": y}, {"y": y[::-1]}][: 1 + finite]):
            assert ("without bound" in (fitted.training.doubt or "")) != finite


@pytest.mark.usefixtures("interpreted")
class TestWhatIsOne:
    def test_a_strict_bound(self):
        model = fgc.compile("""data g: 2\nvar y: real\nweight rate > 0, zero[2] > 0 < 1
            def inflated(x, b, p) = log(p) if x == 0 else log(1 - p) + log(b) - b * x
            factor: y ~ inflated(rate, zero[g])""")
        fitted = model.fit(rows := {"g": [0, 0, 0, 1, 1, 1], "y": [0.0, 1, 2, 3, 1, 2]}, seed=1)
        close([fitted.weights["rate"], *fitted.weights["zero"]], [5 / 9, 1 / 3, 0], 1e-8)
        assert "zero[1] on a bound" in str(fitted.training)
        assert list(fitted.summary(rows).to_frame().note) == ["", "", "on a bound"]

    @pytest.mark.parametrize("bound", ["> 0", ">= 0", ">= 0 <= 100"])
    @pytest.mark.parametrize("start", [(-50, 40), (-50, 60), (3, 1), (-3, 0.5)])
    def test_a_ridge_that_ends_at_a_bound(self, bound, start):
        model = fgc.compile(f"var y: real\nweight a, b {bound}\nfactor: y ~ normal(a + b, 1)")
        y = noise(10) + sum(start) + 0.1
        fitted = model.with_weights(a=start[0], b=start[1]).fit({"y": y})
        assert fitted.training.converged
        close(fitted.weights["a"] + fitted.weights["b"], y.mean(), 1e-8)

    def test_a_kink(self):
        model = fgc.compile("""data x: real\nvar y: real\nweight a, b, s > 0
            def laplace(y, m, s) = -abs(y - m) / s - log(2 * s)\nfactor: y ~ laplace(a + b * x, s)""")
        x, y = noise(42).reshape(2, 21) * [[1e3], [1e-2]]
        lines = [np.polyfit(x[[i, j]], y[[i, j]], 1) for i in range(21) for j in range(i)]
        least = min(abs(y - np.polyval(line, x)).mean() for line in lines)
        close(model.fit({"x": x, "y": y}, seed=0).weights["s"] / least, 1, 1e-5)

    @pytest.mark.parametrize(
        "score", ["y ~ bernoulli_logit(a[g])", "y ~ bernoulli_logit(a[g] * b * b)", "a[g] * y + b * h * y"]
    )
    def test_a_weight_that_no_example_reads_keeps_its_start(self, score):
        text = f"data g: 3\nvar y: bool\nweight a[3] = 0.25, b\nfactor: b ~ normal(1, 1)\nfactor: {score}"
        model = fgc.compile("var h: bool\n" * ("h" in score) + text)
        assert model.fit({"g": [0] * 3 + [2] * 3, "y": [0, 0, 1, 1, 1, 0]}, seed=0, restarts=4).weights["a"][1] == 0.25


def test_a_series_of_several_blocks_is_labelled_as_a_whole(monkeypatch):
    """Its features, labels and scores are worked out a block at a time, and its workspace is shared among starts."""
    monkeypatch.setattr("fgc.runtime.learning.starts.subsets._BLOCK", 64)
    monkeypatch.setattr("fgc.runtime.exact.scheduled._KEPT_ENTRIES", 64)
    random = np.random.default_rng(0)
    states = random.integers(3, size=50).repeat(10)
    x = np.where(random.random(500) < 0.1, np.nan, random.normal(20.0 * states))
    model = fgc.compile("""
        size n
        var x[n]: real
        var z[n]: 3
        simplex weight start[3], move[3, 3]
        weight mean[3], sd[3] > 0
        factor: z[0] ~ categorical(start)
        factor for t: z[t+1] ~ categorical(move[z[t]])
        factor for t: x[t] ~ normal(mean[z[t]], sd[z[t]])
    """)
    one, two = (model.fit({"x": x}, seed=1, threads=threads).weights["mean"] for threads in (1, 2))
    np.testing.assert_array_equal(one, two)
    np.testing.assert_allclose(np.sort(one), [np.nanmean(x[states == k]) for k in range(3)], atol=1e-6)
