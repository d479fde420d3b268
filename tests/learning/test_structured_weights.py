"""Weights that are fixed, guarded or ordered, against closed forms, SciPy and finite differences."""

import json

import numpy as np
import pytest
from scipy import optimize, special, stats

import fgc
from fgc.base.errors import DataError, OptionError
from fgc.cli import main
from fgc.compiler.ir.program import Weight
from fgc.runtime.learning.posterior.transforms import Transform, WeightLayout
from fgc.runtime.learning.transforms import Coordinates, Freedom

NORMAL = "var y: real\nweight mean, sd > 0\nfactor: y ~ normal(mean, sd)\n"
Y = np.random.default_rng(0).normal(3, 2, 50)
CHAIN = """
size n
var s[n]: 3
simplex weight move[a in 3, b in 3 {}]
factor for t: s[t+1] ~ categorical(move[s[t]])
"""
PATH = [0, 0, 1, 1, 1, 2, 0, 1, 2, 2, 2, 0, 0, 0, 1, 2, 2, 0, 1, 1, 2]
COUNTS = np.zeros((3, 3))
np.add.at(COUNTS, (PATH[:-1], PATH[1:]), 1)
ORDINAL = """
data x: real
var y: 4
weight b
ordered weight cut[3] {}
factor: y ~ ordered_logistic(b * x, cut)
"""


def rows(**columns):
    return [dict(zip(columns, each, strict=True)) for each in zip(*columns.values(), strict=True)]


def ordinal_rows():
    random = np.random.default_rng(1)
    x = random.normal(size=120)
    return x, np.searchsorted([-1.0, 0.2, 1.5], x + random.logistic(size=120))


def ordinal_loss(b, cut):
    x, y = ordinal_rows()
    ends = np.r_[-np.inf, cut, np.inf]
    return -np.log(special.expit(ends[y + 1] - b * x) - special.expit(ends[y] - b * x)).sum()


def test_a_fixed_weight_keeps_its_value_and_is_not_counted(tmp_path):
    fitted = fgc.compile(NORMAL).fit(rows(y=Y), fixed={"mean": 2})
    sd = np.sqrt(np.mean((Y - 2) ** 2))
    assert fitted.weight("mean") == 2 and fitted.weight("sd") == pytest.approx(sd)
    fitted.save(tmp_path / "m.fgm")
    summary = fgc.load(tmp_path / "m.fgm").summary(rows(y=Y))
    assert summary.parameters == 1 and summary.stderr["sd"] == pytest.approx(sd / np.sqrt(2 * len(Y)))
    assert summary.log_likelihood == pytest.approx(stats.norm.logpdf(Y, 2, sd).sum())
    assert summary.of("mean + sd")[:2] == pytest.approx((2 + sd, sd / np.sqrt(2 * len(Y))))
    assert [(row[0], row[-1]) for row in summary.rows()[1]] == [("sd", ""), ("mean", "fixed")]
    assert fitted.fit(rows(y=Y)).weight("mean") == pytest.approx(Y.mean())
    assert fitted.fit(rows(y=Y), fixed=["sd"]).weights == pytest.approx({"mean": Y.mean(), "sd": sd})
    everything = fitted.fit(rows(y=Y), fixed=["mean", "sd"]).summary(rows(y=Y))
    assert everything.parameters == 0 and everything.log_likelihood == pytest.approx(summary.log_likelihood)


@pytest.mark.parametrize(
    "fixed", [{"move[0, 2]": 0.2, "move[1]": [0.1, 0.5, 0.4]}, {"move": {(0, 2): 0.2, 1: [0.1, 0.5, 0.4]}}]
)
def test_the_free_entries_of_a_row_share_what_is_left(fixed):
    fitted = fgc.compile(CHAIN.format("")).fit({"s": PATH}, fixed=fixed)
    share, count = COUNTS[0, 0] / COUNTS[0].sum(), COUNTS[0].sum()
    expected = [[0.8 * share, 0.8 * (1 - share), 0.2], [0.1, 0.5, 0.4], COUNTS[2] / COUNTS[2].sum()]
    np.testing.assert_allclose(fitted.weights["move"], expected, atol=1e-9)
    summary = fitted.summary({"s": PATH})
    assert summary.parameters == 3
    assert summary.stderr["move"][0, 0] == pytest.approx(0.8 * np.sqrt(share * (1 - share) / count))


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}, {"objective": "pseudolikelihood"}])
def test_a_fixed_weight_of_a_text_axis_is_an_offset(options):
    model = fgc.compile("data word: text\nvar y: bool\nweight base, w[text]\nfactor: y * (base + w[word])")
    examples = rows(word=["a"] * 4 + ["b"] * 4, y=[1, 1, 1, 0, 1, 0, 0, 0])
    fitted = model.fit(examples, fixed={"w[a]": 2, "w[z]": 5}, l2=0, seed=0, **options)
    found = [fitted.weight("base"), *(fitted.weight("w", key) for key in "abz")]
    assert found == pytest.approx([np.log(3) - 2, 2, 2 - 2 * np.log(3), 5], abs=5e-3)
    again = fitted.fit(rows(word=["a", "a", "c", "c"], y=[1, 0, 1, 0]), fixed="w", l2=0, seed=0, **options)
    assert again.weight("base") == pytest.approx(-1, abs=5e-3) and again.ranked("w") == fitted.ranked("w")


def test_fixed_in_a_file_and_on_the_command_line(tmp_path, capsys):
    (tmp_path / "s.json").write_text(json.dumps({"s": PATH}))
    (tmp_path / "m.fg").write_text(CHAIN.format("") + 'learn "s.json" with fixed = {move[0, 2]: 1 / 4}\n')
    main(["run", str(tmp_path / "m.fg")])
    assert "move[0, 2]  0.250000" in capsys.readouterr().out
    main(
        [
            "learn",
            str(tmp_path / "m.fg"),
            "--fixed",
            "move[0,2]=0.5, move[1,0]=1/8",
            "--fixed",
            '{"move[2]": [0.5, 0.2, 0.3]}',
        ]
    )
    printed = capsys.readouterr().out
    assert all(each in printed for each in ("[0, 2]  0.500000", "[1, 0]  0.125000", "[2, 1]  0.200000"))


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"mvoe": 1}, "not a weight"),
        ({"move[0, 7]": 0.5}, "`7` is not a label"),
        ({"move[0, 1, 1]": 0.5}, "too many subscripts"),
        ({"move[0, 1]": -0.5}, "within its bounds"),
        ({"move[1, 1]": 0.6, "move[1, 2]": 0.6}, "cannot sum to 1"),
        ({"move[0]": [0.5, 0.5]}, r"the shape \[3\], not \[2\]"),
        ({"move[0, 2]": 0.1}, "must be 0 where the guard"),
        ({"cut[0]": 1, "cut[2]": 0}, "increasing"),
        ({"S[0, 0]": 1}, "whole matrices"),
        (["cut"], "no value yet"),
        (3, "gives values by name"),
    ],
)
def test_what_cannot_be_fixed(fixed, message):
    source = CHAIN.format("if b != a + 2") + "ordered weight cut[3]\ncovariance weight S[2, 2]"
    with pytest.warns(fgc.ModelWarning, match="no factor uses"):
        model = fgc.compile(source)
    with pytest.raises(OptionError, match=message):
        model.fit({"s": PATH}, fixed=fixed)


def test_a_guard_gives_a_reference_level_of_an_open_domain(tmp_path):
    source = (
        'domain G\ndata g: G\nvar y: bool\nweight base, b[k in G if k != "b"]\nfactor: y ~ bernoulli_logit(base + b[g])'
    )
    examples = rows(g=["a"] * 4 + ["b"] * 6, y=[1, 1, 1, 0, 1, 1, 0, 0, 0, 0])
    fgc.compile(source).fit(examples).save(tmp_path / "m.fgm")
    fitted = fgc.load(tmp_path / "m.fgm")
    summary = fitted.summary(examples)
    assert fitted.weights["b"] == pytest.approx([np.log(6), 0]) and summary.parameters == 2
    assert [row[0] for row in summary.rows()[1]] == ["base", "b[a]"] and "b[b]" not in fitted._repr_html_()
    assert summary.stderr["b"][0] == pytest.approx(np.sqrt(1 / 3 + 1 + 1 / 2 + 1 / 4))
    assert fitted.with_weights(b=3).weights["b"].tolist() == [3, 0]
    with pytest.raises(DataError, match="0 where its guard fails"):
        fitted.with_weights(b={"b": 1})


def test_a_left_to_right_chain_stays_one():
    model = fgc.compile("""
        size n
        var s[n]: 3
        var y[n]: real
        simplex weight move[a in 3, b in 3 if b == a or b == a + 1]
        weight mean[3], sd > 0
        factor: s[0] ~ point(0)
        factor for t: s[t+1] ~ categorical(move[s[t]])
        factor for t: y[t] ~ normal(mean[s[t]], sd)
    """)
    y = np.repeat([20.0, -10, 5], [10, 5, 8]) + np.random.default_rng(0).normal(size=23)
    for seed in range(3):
        fitted = model.fit({"y": y}, seed=seed)
        np.testing.assert_allclose(fitted.weights["move"], [[0.9, 0.1, 0], [0, 0.8, 0.2], [0, 0, 1]], atol=1e-7)
    summary = fitted.summary({"y": y})
    assert summary.parameters == 6 and summary.stderr["move"][0, 1] == pytest.approx(np.sqrt(0.09 / 10), rel=1e-4)


def test_a_prior_passes_over_the_entries_that_fail_the_guard():
    model = fgc.compile(CHAIN.format("if b != (a + 2) % 3") + "factor for a: move[a] ~ dirichlet(2)")
    alpha = (COUNTS + 2) * (COUNTS > 0)
    mode = (COUNTS + 1) * (COUNTS > 0)
    np.testing.assert_allclose(
        model.fit({"s": PATH}).weights["move"], mode / mode.sum(axis=1, keepdims=True), atol=1e-9
    )
    draws = model.sample_weights({"s": PATH}, fixed={"move[2, 2]": 0.3}, draws=400, warmup=150, chains=2, seed=0)
    expected = [*(alpha / alpha.sum(axis=1, keepdims=True))[:2], [0.7, 0, 0.3]]
    np.testing.assert_allclose(draws["move"].mean(axis=(0, 1)), expected, atol=0.025)
    assert "move[0, 2]" not in draws.rows()[0] + str(draws).split("  ")


@pytest.mark.parametrize(
    ("bounds", "fixed"), [("", {}), ("> -5 < 5", {}), ("< 5", {"cut[1]": 0.5}), ("", {"cut[2]": 1.0})]
)
def test_ordered_cuts_are_those_of_scipy(bounds, fixed):
    free = [k for k in range(3) if f"cut[{k}]" not in fixed]

    def loss(w):
        return ordinal_loss(w[0], [fixed[f"cut[{k}]"] if k not in free else w[1 + free.index(k)] for k in range(3)])

    best = optimize.minimize(loss, np.r_[0, np.array([-1.0, 0, 1.5])[free]], method="Nelder-Mead", tol=1e-9)
    steps = np.eye(len(best.x)) * 1e-4
    signs = ((1, 1), (1, -1), (-1, 1), (-1, -1))
    hessian = [[sum(s * t * loss(best.x + s * a + t * b) for s, t in signs) / 4e-8 for a in steps] for b in steps]
    x, y = ordinal_rows()
    summary = fgc.compile(ORDINAL.format(bounds)).fit(rows(x=x, y=y), fixed=fixed).summary(rows(x=x, y=y))
    assert summary.log_likelihood == pytest.approx(-best.fun) and summary.parameters == len(best.x)
    np.testing.assert_allclose(summary.stderr["cut"][free], np.sqrt(np.linalg.inv(hessian).diagonal())[1:], rtol=1e-4)


@pytest.mark.parametrize("unit", [1, 1e5])
def test_ordered_means_name_the_states_of_a_mixture(unit):
    source = "var z: 3\nvar y: real\nsimplex weight p[3]\nordered weight mean[3]\nweight sd[3] > 0\n"
    model = fgc.compile(source + "factor: z ~ categorical(p)\nfactor: y ~ normal(mean[z], sd[z])")
    groups = [np.random.default_rng(k).normal(30 * k, 1 + k, 20 + 10 * k) * unit for k in range(3)]
    for seed in range(2):
        fitted = model.fit(rows(y=np.concatenate(groups)), seed=seed)
        np.testing.assert_allclose(fitted.weights["mean"], list(map(np.mean, groups)), rtol=1e-5)
        assert fitted.training.reached > 3


def random_freedom(seed):
    """A weight of two rows, some of whose entries are fixed or fail a guard, and values that it may take."""
    random = np.random.default_rng(seed)
    lower, upper = [(-np.inf, np.inf), (-4.0, np.inf), (-np.inf, 4.0), (-4.0, 4.0), (0.0, 1.0)][seed % 5]
    weight = Weight("w", (), None, lower=lower, upper=upper, simplex=seed % 5 == 4, ordered=seed % 5 < 4)
    role = random.choice(3, (2, 6), p=[0.6, 0.2, 0.2])
    role[:, [1, 4]] = 0
    values = random.uniform(0.1, 1, role.shape) * (role < 2)
    values = values / values.sum(axis=1, keepdims=True) if weight.simplex else (values.cumsum(axis=1) - 3) * (role < 2)
    places = np.where(role == 0, np.cumsum(role == 0).reshape(role.shape) - 1, -1)
    return Freedom(weight, places, np.where(role == 1, values, np.nan)), values, random


def jacobian(function, x):
    return np.array([(function(x + step) - function(x - step)) / 2e-6 for step in np.eye(len(x)) * 1e-6])


@pytest.mark.parametrize("seed", range(15))
def test_the_coordinates_of_a_fit_have_two_derivatives(seed):
    freedom, values, random = random_freedom(seed)
    w = values[freedom.places >= 0]
    coordinates, eye, slopes = Coordinates(len(w), [freedom]), np.eye(len(w)), random.normal(size=len(w))
    np.testing.assert_allclose(coordinates.declared(x := coordinates.free(w)), w)
    np.testing.assert_allclose(coordinates.push(x, w, eye), jacobian(coordinates.declared, x), atol=1e-7)
    gradient = coordinates.pull(x, w, slopes.copy())
    np.testing.assert_allclose(gradient, coordinates.push(x, w, eye) @ slopes, atol=1e-12)
    along = eye - coordinates.radial(x, eye)
    hessian = jacobian(lambda x: coordinates.pull(x, coordinates.declared(x), slopes.copy()), x)
    np.testing.assert_allclose(coordinates.curve(x, w, gradient, eye), along @ hessian @ along, atol=1e-6)


@pytest.mark.parametrize("seed", range(15))
def test_the_coordinates_of_a_sampler_have_their_jacobian(seed):
    freedom, values, random = random_freedom(seed)
    transform, slopes = Transform(WeightLayout([freedom]), w := values.ravel()), random.normal(size=values.size)

    def declared(u):
        log_jacobian = transform.declared(u, found := np.empty(len(w)))
        return found, log_jacobian

    def excess(u):
        return declared(u)[1] - np.linalg.slogdet(jacobian(lambda u: declared(u)[0][transform.entries], u))[1]

    np.testing.assert_allclose(declared(u := transform.free(w))[0], w, atol=1e-12)
    assert excess(u) == pytest.approx(excess(u + random.normal(size=len(u))), abs=1e-5)
    expected = jacobian(lambda u: declared(u)[0] @ slopes + declared(u)[1], u)
    np.testing.assert_allclose(transform.chained(w, slopes.copy()), expected, atol=1e-6)


def test_the_pytorch_module_keeps_guards_and_orders():
    torch = pytest.importorskip("torch")
    from fgc.torch import Module

    def trained(model, **tensors):
        module = Module(model).double()
        optimiser = torch.optim.LBFGS(module.parameters(), max_iter=40, line_search_fn="strong_wolfe")
        optimiser.step(lambda: (optimiser.zero_grad(), (loss := module(**tensors)).backward(), loss)[-1])
        return module.fitted().weights

    move = trained(fgc.compile(CHAIN.format("if b != (a + 2) % 3")), s=torch.tensor([PATH]))["move"]
    np.testing.assert_allclose(move, COUNTS / COUNTS.sum(axis=1, keepdims=True), atol=1e-3)
    (x, y), model = ordinal_rows(), fgc.compile(ORDINAL.format("< 5"))
    found = trained(model, x=torch.tensor(x), y=torch.tensor(y))
    np.testing.assert_allclose(found["cut"], model.fit(rows(x=x, y=y)).weights["cut"], atol=1e-3)
