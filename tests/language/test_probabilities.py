"""Scores that are not linear in the weights, and `~`: values against enumeration, gradients against differences."""

import math
import re

import numba
import numpy as np
import pytest
import scipy.stats
from agreement import assert_agrees, assert_marginals, both, close, model_of
from oracle import Oracle
from programs import directed_program, program

import fgc
from fgc.base import special
from fgc.base.team import Team
from fgc.compiler import ir
from fgc.compiler.ir.derivatives import slope


def check_answers(made):
    product, oracle = both(made)
    close(product.log_z(method="exact").value, oracle.log_z())
    assert_marginals(product.marginals(method="exact"), oracle)
    close(product.expect(made.expression, method="exact").value, oracle.expect(made.expression))
    anything = oracle.assignment(len(oracle.states) * 2 // 3)
    close(product.score(anything), oracle.score(anything))


def check_gradient(made):
    """`pull` of the beliefs is the derivative of log Z, here along one random direction for each weight."""
    product, _ = both(made)
    ground, weights, team = product._grounded().ground, product._grounded().weights, Team(1)
    mu = np.random.default_rng(0).random(ground.size) * np.isfinite(ground.fill(weights, team))
    gradient = {name: np.zeros(value.shape) for name, value in weights.items()}
    ground.pull(mu, gradient, team, weights)
    for name, value in weights.items():
        step = np.random.default_rng(1).normal(0, 1e-6, value.shape)
        if product._program.weights[name].simplex:
            step = (step - np.average(step, -1, value > 0, keepdims=True)) * (value > 0)
        if product._program.weights[name].covariance:
            step = (step + step.mT) / 2
        ends = [ground.fill(weights | {name: value + side * step}, team)[mu > 0] for side in (1, -1)]
        expected = mu[mu > 0] @ (ends[0] - ends[1]) / 2
        np.testing.assert_allclose((gradient[name] * step).sum() * 1e6, expected * 1e6, 1e-5, 1e-6, err_msg=name)


def curved(seed):
    return program(
        seed, nonlinear=True, text=seed % 3 == 1, hard=seed % 4 == 2, global_factors=seed % 5 == 3, assignments=100
    )


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore::fgc.ModelWarning")
class TestRandomPrograms:
    @pytest.mark.parametrize("seed", range(40))
    def test_scores_that_are_not_linear(self, seed):
        check_answers(made := curved(seed))
        check_gradient(made)

    @pytest.mark.parametrize("seed", range(40))
    def test_distributions(self, seed):
        check_answers(made := directed_program(seed, mixed=seed % 3 == 0, assignments=100))
        check_gradient(made)

    @pytest.mark.filterwarnings("ignore::fgc.ConvergenceWarning")  # one iteration shows the objective
    @pytest.mark.parametrize("seed", range(20))
    def test_the_likelihood(self, seed):
        made = directed_program(seed, mixed=seed % 2 == 0, assignments=100)
        made.evidence["y[0]"] = made.oracle().map()[0]["y"][0]
        made.evidence["y"] = [made.evidence.pop("y[0]")] + [None] * (len(made.evidence["level"]) - 1)
        made.evidence = {name: value for name, value in made.evidence.items() if "[" not in name}
        model, example = model_of(made.text, made.data, made.weights, made.consts), made.data | made.evidence
        close(model.nll([example]), made.oracle().nll())
        held = list(model.weights)[::2] * (seed % 2)
        fitted = model.fit([example, example], iterations=1, l2=0, fixed=held)
        close(fitted.training.history[0], made.oracle().nll(), 1e-7)
        for name in held:
            close(fitted.weights[name], model.weights[name])

    def test_gaps_in_data(self):
        """Where one is allowed, the oracle has the same likelihood whatever fills it."""
        allowed = refused = 0
        for made in (directed_program(seed, assignments=30) for seed in range(60)):
            for name in re.findall(r"data (\w+)\[n\b.*: real", made.text):
                model = model_of(made.text, made.data, made.weights, made.consts)
                (last := np.zeros(np.shape(made.data[name]), bool)).flat[-1] = True
                gap, *filled = (made.data | {name: np.where(last, x, made.data[name])} for x in (np.nan, 0.3, 1.7))
                try:
                    found = model.given(gap, made.evidence).log_z(method="exact").value
                except fgc.DataError as error:
                    assert "drop_incomplete" in error.hint
                    refused += 1
                    continue
                close([made.oracle(data=data).log_z() for data in filled], found)
                allowed += 1
        assert min(allowed, refused) >= 5


def test_compiled_kernels_have_the_same_values_and_gradients():
    text = """
        var y[2]: 3
        var x: real
        weight a[3], b > 0
        simplex weight p[3]
        factor: y[0] ~ categorical(p)
        factor: y[1] ~ categorical_logit(sigmoid(a[c]) * y[0] + lgamma(b + c) for c)
        factor: x ~ normal(max(a[k] * y[1] for k), b)
    """
    made = program(0)
    made.text, made.data, made.consts, made.evidence, made.expression = text, {}, {}, {"x": 0.4}, "y[0]"
    made.weights = {"a": [0.3, -1.0, 0.7], "b": 1.3, "p": [0.2, 0.0, 0.8]}
    product, oracle = both(made)
    assert_marginals(product.marginals(), oracle)
    made.weights["p"] = [0.2, 0.1, 0.7]
    check_gradient(made)


def special_arguments(name):
    x = [-800.5, -36.5, -3.3, -0.2, 1e-9, 0.5, 1.4616, 9.99, 10.0, 19.9, 20.0, 80.0, 800.0]
    if name == "polygamma":
        return [(n, each) for n in (1.0, 2.0, 3.0) for each in x if each > 0 or each == -0.2]
    if name == "log_student_cdf":
        return [(nu, each) for nu in (0.3, 1.5, 4.0, 60.0) for each in [*x, 0.0]]
    if name == "log_beta_cdf":
        return [(a, b, each) for a in (0.3, 2.0, 40.0) for b in (0.5, 7.0) for each in (1e-6, 0.2, 0.5, 0.97)]
    if name.startswith("log_gamma"):
        return [(shape, each) for shape in (0.05, 1.0, 2.5, 20.0) for each in x if 0 < each < 100]
    return [(each,) for each in x]


@pytest.mark.parametrize("name", ir.SPECIAL)
def test_special_functions_are_scipy_s(name):
    function = getattr(special, name)
    compiled = numba.njit(error_model="numpy")(lambda *arguments: function(*arguments))
    if name == "log_student_cdf":  # Cauchy's, where SciPy loses digits near 0
        close([compiled(1.0, z) for z in (-3.0, 1e-9)], np.log(0.5 + np.arctan([-3, 1e-9]) / np.pi), 1e-14)
    for arguments in special_arguments(name):
        close(compiled(*arguments), ir.FUNCTIONS[name](*arguments), 1e-12)


@pytest.mark.parametrize("name", [*ir.SPECIAL, "log1p", "expm1", "cos", "sin", "tanh"])
def test_a_derivative_is_an_expression_of_functions_that_have_derivatives(name):
    x, order = ir.Node("weight", ir.REAL, (ir.ZERO,), "x"), [ir.const(2.0)] * (len(special_arguments(name)[0]) - 1)
    derivative = slope(node := ir.apply(name, *order, x), len(order))
    below, above, found = (
        ir.folded(f, {x: ir.const(at)}).detail for f, at in ((node, 0.7 - 1e-6), (node, 0.7 + 1e-6), (derivative, 0.7))
    )
    close(found, (above - below) / 2e-6, 1e-7)
    for part in (part for part in derivative.walk() if part.op in ir.FUNCTIONS and part.op not in ir.COMPARISONS):
        assert all(slope(part, k).type == ir.REAL for k, argument in enumerate(part.args) if argument.weighted)


@pytest.mark.usefixtures("interpreted")
class TestMeaning:
    @pytest.mark.parametrize(
        "score",
        [
            "factor for t: y[t] ~ bernoulli_logit(sum(w[k] * y[t - k] for k))",  # the first have fewer terms
            "factor for t in 2..4: y[t] ~ bernoulli_logit(sum(w[k] * y[t - k] for k in 1..2))",
            "factor: z ~ categorical_logit(w[1] * y[c] for c in 3)",
            "factor: log(1 + exp(w[1] * count(y[i] for i) + w[2] * all(y[i] for i if i > 2)))",
            "factor: max(w[1] * y[i] + i * w[2] for i)",
            "factor: exp(w[1]) * sum(w[2] * y[i] * y[i+1] for i) + count(y[i] for i) / w[2]",
        ],
    )
    def test_a_reduction_over_few_variables(self, score):
        assert_agrees(f"var y[5]: bool\nvar z: 3\nweight w[1..2] = [0.7, -0.4]\n{score}")

    @pytest.mark.parametrize(
        "score",
        [
            "factor: lgamma(count(y[i] for i) + 0.5) + sigmoid(count(y[i] for i) - 2)",
            "factor: "
            + " + ".join(f"{f}(count(y[i] for i) / 3)" for f in ("log1p", "expm1", "cos", "sin", "tanh", "Phi")),
            "factor: z ~ categorical_logit(c * count(y[i] for i) / 3 for c in 3)",
            "factor: a ~ bernoulli_logit(count(y[i] for i) - 2)",
            "factor: exp(w) * count(y[i] for i) + (count(y[i] for i) - 2) ** 2 * w",
        ],
    )
    def test_global_factors(self, score):
        assert_agrees(
            f"size n\nvar y[n]: bool\nvar z: 3\nvar a: bool\nweight w = -1.5\nfactor: w * a\n{score}", data={"n": 4}
        )

    def test_a_bag_inside_a_distribution(self):
        text = "data words: bag\nvar y: 3\nweight w[text, 3]\nfactor: y ~ categorical_logit(w[words, c] for c)"
        weights = {"w": {("a", 0): 0.5, ("b", 2): -1.0, ("c", 1): 2.0}}
        assert_agrees(text, data={"words": {"a": 2.0, "b": 1.0, "new": 1.0}}, weights=weights)

    def test_new_words_are_still_names(self):
        text = """
            domain Kind = {pi, normal}
            var simplex: Kind
            var poisson: bool
            const sigmoid = 2
            def intervene(x) {
                factor: sigmoid * x
            }
            intervene(poisson)
            factor: 1.0 * (simplex == pi)
            factor: poisson ~ bernoulli(0.25)
        """
        found = fgc.compile(text).given().marginals()
        close([found["simplex"][0], found["poisson"][1]], [1 / (1 + math.exp(-1)), 1 / (1 + 3 * math.exp(-2))])

    def test_gaps_in_a_table(self, tmp_path):
        text = (
            "size n\nvar x[n]: real\nvar k[n]: int\nfactor for t: x[t] ~ normal(1, 2)\nfactor for t: k[t] ~ poisson(3)"
        )
        (tmp_path / "a.csv").write_text("x,k\n1.5,\nNA,2\n,?\nNaN,4.0\n")
        evidence = {"x": [1.5, None, None, None], "k": [None, 2, None, 4]}
        close(fgc.compile(text).given(tmp_path / "a.csv").log_z().value, Oracle(text, evidence=evidence).log_z())

    def test_a_variable_without_a_distribution_is_conditioned_on(self):
        model = fgc.compile("var x: real\nvar y: bool\nweight w = 0.5\nfactor: w * x * y")
        close(model.nll([{"x": 2.0, "y": True}]), math.log1p(math.exp(-1)))

    def test_the_targets_of_the_nll(self):
        model = fgc.compile("var y: bool\nvar x: real\nfactor: y ~ bernoulli(0.3)\nfactor: x ~ normal(y, 1)")
        rows, density = [{"y": True, "x": 0.2}], scipy.stats.norm.pdf(0.2, [0, 1]) * [0.7, 0.3]
        found = [model.nll(rows), model.nll(rows, "y"), model.nll(rows, "x"), model.nll([{"x": 0.2}])]
        close(np.exp(-np.array(found)), [density[1], density[1] / density.sum(), density[1] / 0.3, density.sum()])

    def test_a_z_that_is_an_integral_is_refused(self):
        model = fgc.compile("var y: bool\nvar x: real\nweight w\nfactor: x ~ normal(0, 1)\nfactor: w * x * y")
        with pytest.raises(fgc.ModelError, match="would be an integral"):
            model.fit([{"y": True, "x": 0.2}])

    def test_a_directed_likelihood_needs_no_second_inference(self):
        text = """
            var y[40, 40]: bool
            weight w
            factor for i, j: y[i+1, j+1] ~ bernoulli_logit(w * (y[i, j+1] + y[i+1, j] - 1))
        """
        grid = np.random.default_rng(0).random((40, 40)) < 0.5
        fitted = fgc.compile(text).fit([{"y": grid}], method="exact")
        z = fitted.weight("w") * (grid[:-1, 1:] * 1.0 + grid[1:, :-1] - 1)
        expected = (np.logaddexp(0, z) - z * grid[1:, 1:]).sum() + 79 * math.log(2)
        close([fitted.training.objective, fitted.nll([{"y": grid}])], expected)


class TestWeights:
    MODEL = fgc.compile(
        """
        var y: 3
        var x: real
        simplex weight p[3]
        weight sd > 0, share > 0 < 1, low < -2
        factor: y ~ categorical(p)
        factor: x ~ normal(low * share, sd)
        """
    )

    def test_they_start_inside_their_bounds(self):
        close(np.concatenate([np.ravel(value) for value in self.MODEL.weights.values()]), [1 / 3] * 3 + [1, 0.5, -3])

    @pytest.mark.parametrize("wrong", [{"p": [0.5, 0.6, 0]}, {"p": {0: 0.5}}, {"sd": 0}, {"share": 1}, {"low": -2}])
    def test_they_are_set_only_within_them(self, wrong):
        with pytest.raises(fgc.DataError, match=f"`{next(iter(wrong))}`"):
            self.MODEL.with_weights(wrong)

    def test_they_are_saved_on_the_declared_scale(self, tmp_path):
        self.MODEL.with_weights(p=[0.25, 0, 0.75], sd=3, share=0.1, low=-5).save(tmp_path / "a.fgm")
        loaded = fgc.load(tmp_path / "a.fgm")
        assert {name: value.tolist() for name, value in loaded.weights.items()} == {
            "p": [0.25, 0, 0.75],
            "sd": 3,
            "share": 0.1,
            "low": -5,
        }


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore::fgc.ModelWarning")
@pytest.mark.parametrize("mixed", ["", "factor for t: 0.3 * (y[t] == y[t+1])"])
def test_the_pytorch_module(mixed):
    torch = pytest.importorskip("torch")
    from fgc.torch import Module

    text = f"""
        size n
        var y[n]: 2
        var x[n]: real
        simplex weight move[2, 2]
        weight mean[2], sd > 0, tilt
        factor: y[0] ~ categorical_logit(c * (tilt if tilt > 0 else lgamma(2 - tilt)) for c in 2)
        factor for t: y[t+1] ~ categorical(move[y[t]])
        factor for t: x[t] ~ normal(mean[y[t]], sd * sigmoid(tilt) + Phi(tanh(tilt)) + log1p(cos(expm1(sin(tilt)))))
        {mixed}
    """
    weights = {"move": [[0.7, 0.3], [0.0, 1.0]], "mean": [-1.0, 1.0], "sd": 2.0, "tilt": -0.4}
    module = Module(fgc.compile(text).with_weights(weights)).double()
    x = torch.tensor([[0.3, math.nan, 1.2]], dtype=torch.float64)

    def expected(**changes):
        return Oracle(text, weights=weights | changes, evidence={"x": [0.3, None, 1.2]}).nll()

    (loss := module.nll(x=x)[0]).backward()
    close(loss.item(), expected(), 1e-6)
    close(module.weights["tilt"].grad.item(), (expected(tilt=-0.4 + 1e-6) - expected(tilt=-0.4 - 1e-6)) / 2e-6, 1e-6)
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
    close(module.fitted().weights["move"], weights["move"], 1e-6)
