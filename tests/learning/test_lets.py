"""`let`: an array that stands wherever a weight's entry, row or table may."""

import numpy as np
import pytest
from agreement import close
from scipy import linalg, stats
from test_hessians import assert_exact

import fgc
from fgc.base.errors import LimitError, ModelError

pytestmark = pytest.mark.usefixtures("interpreted")


def test_a_summary_has_each_let_that_reads_no_data(tmp_path):
    model = fgc.compile("""
        domain Side = {left, right}
        data shift: real
        var y[Side]: real
        weight mean[Side], precision > 0
        let sd = precision ** -0.5
        let gap[a in Side, b in Side if a != b] = mean[a] - mean[b]
        let centre[a] = mean[a] + shift
        factor for a: y[a] ~ normal(centre[a], sd)
    """)
    rows = {"y": (y := np.random.default_rng(0).normal([1, 4], 2, (30, 2))), "shift": np.ones(30)}
    model.fit(rows).save(tmp_path / "sides.fgm")
    summary, sd = fgc.load(tmp_path / "sides.fgm").summary(rows), np.sqrt(y.var(axis=0).mean())
    derived = {title: numbers[:2] for title, *numbers, note in summary.rows()[1] if note == "derived"}
    assert list(derived) == ["sd", "gap[left, right]", "gap[right, left]"] and summary.parameters == 3
    close(derived["sd"], [sd, sd / np.sqrt(120)], 1e-5)
    close(derived["gap[right, left]"], [np.diff(y).mean(), sd / np.sqrt(15)], 1e-5)
    close(summary.of("2 * sd").value, 2 * sd, 1e-5)


def test_a_covariance_with_a_structure():
    model = fgc.compile("""
        var x[3]: real
        weight loading[3, 2], noise > 0
        let S[i in 3, j in 3] = sum(loading[i, k] * loading[j, k] for k) + noise * (i == j)
        factor: x ~ multi_normal(0, S)
    """)
    loading, x = np.random.default_rng(0).normal(size=(2, 3, 3))
    model = model.with_weights(loading=loading[:, :2], noise=0.5)
    truth = stats.multivariate_normal(cov=loading[:, :2] @ loading[:, :2].T + np.eye(3) / 2)
    close(-3 * model.nll({"x": x}), truth.logpdf(x).sum())
    assert_exact(model, {"x": x})


def test_rates_that_depend_on_data():
    model = fgc.compile("""
        data dose, gap: real
        data before: 3
        var after: 3
        weight base[3], effect
        let rate[a in 3, b in 3 if b == a + 1] = exp(base[a] + effect * dose)
        factor: after ~ ctmc(rate, before, gap)
    """).with_weights(base=[0.1, -0.5, 0], effect=0.7)
    rows, total = {"dose": [0, 1, 1, 2.5], "gap": [1, 1, 3, 0.2], "before": [0, 1, 0, 0], "after": [1, 1, 2, 2]}, 0
    for dose, gap, before, after in zip(*rows.values(), strict=True):
        q = np.diag(np.exp(np.array([0.1, -0.5]) + 0.7 * dose), 1)
        total += np.log(linalg.expm(gap * (q - np.diag(q.sum(axis=1))))[before, after])
    close(-4 * model.nll(rows), total)
    assert_exact(model, rows)


def test_a_variable_chooses_a_row_whose_sums_have_ranges_of_their_own():
    model = fgc.compile("""
        var z, y: 3
        weight step[3] > 0
        let level[k in 3] = sum(step[j] for j in 0..k)
        let p[k in 3, c in 3] = level[c] ** k / sum(level[d] ** k for d)
        factor: z ~ categorical_logit(level)
        factor: y ~ categorical(p[z])
    """)
    level = np.cumsum(step := [0.5, 0.2, 1.0])
    table = level ** np.arange(3)[:, None]
    truth = np.exp(level)[:, None] * table / table.sum(axis=1, keepdims=True) / np.exp(level).sum()
    close(np.asarray(model.with_weights(step=step).given().joint("z", "y")), truth)


def test_a_vector_autoregression_has_the_estimates_of_least_squares():
    model = fgc.compile("""
        size n
        var x[n, 2]: real
        weight A[2, 2]
        covariance weight S[2, 2]
        let ahead[t in n, i in 2] = sum(A[i, j] * x[t, j] for j)
        factor for t: x[t+1] ~ multi_normal(ahead[t], S)
    """)
    x = np.random.default_rng(0).normal(size=(20, 2))
    fitted, slopes = model.fit([{"x": x}]), np.linalg.lstsq(x[:-1], x[1:])[0]
    errors = x[1:] - x[:-1] @ slopes
    close(fitted.weights["A"], slopes.T, 1e-6)
    close(fitted.weights["S"], errors.T @ errors / 19, 1e-6)
    x = fitted.with_weights(A=[[0.5, 0.3], [-0.2, 0.4]]).simulate([{"x": np.zeros((600, 2))}], seed=1)["x"]
    assert abs(np.linalg.lstsq(x[:-1], x[1:])[0].T - [[0.5, 0.3], [-0.2, 0.4]]).max() < 0.12


def test_let_is_a_name_elsewhere():
    model = fgc.compile("var let: bool\ndef f(x) { factor: x }\nf(let)")
    close(model.given().log_z().value, np.log1p(np.e))


@pytest.mark.parametrize(
    ("line", "message", "place"),
    [
        ("let a[k] = w[k] * y", "`y` is a variable with labels", "y"),
        ("let a[k in 2 if w[k] > 0] = 1", "a weight cannot stand in", "w[k]"),
        ("let a[k] = 2 * k", "has no range", "k"),
        ("let a[k] = a[k]", "has no range|not declared", None),
        ("let a[i in 2, j in 0..i] = 1", "an axis is made of", "0..i"),
        ('let a = "word"', "a number is needed", '"word"'),
        ("let w = 1", "declared twice", "w"),
        ("let a[k] = w[k]\nfactor: a[2] * y", "is not in", "2"),
        ("let a[k] = w[k]\nfactor: a * y", "one axis", "a"),
        ("let a = w[0]\nfactor: a ~ normal(0, 1)", "the left of `~`", "a"),
    ],
)
def test_a_mistake_is_named_at_its_place(line, message, place):
    with pytest.raises(ModelError, match=message) as error:
        fgc.compile(f"var y: bool\nweight w[2]\n{line}")
    assert place in (None, error.value.span.text)


def test_lets_that_double_each_other_meet_the_limit():
    lines = "".join(f"let a{k + 1} = a{k} * a{k}\n" for k in range(40))
    with pytest.raises(LimitError):
        fgc.compile(f"weight a0\n{lines}")
