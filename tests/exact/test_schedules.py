"""The emitted queries of plates and scans, against variable elimination on the ground graph and against differences."""

import numpy as np
import pytest
from agreement import close
from oracle import Oracle
from programs import directed_program, program
from scans import PAIR_SCORES, made, stranded, structured
from scipy.special import logsumexp
from scipy.stats import binom

import fgc
from fgc.base.team import Team
from fgc.compiler.schedule import costs
from fgc.compiler.schedule.placing import Unscheduled
from fgc.runtime import data
from fgc.runtime.core.options import Options
from fgc.runtime.exact import routes
from fgc.runtime.exact.routes import Router

pytestmark = pytest.mark.filterwarnings("ignore::fgc.ModelWarning")
CHAIN = "size n\ndata U[n, 2], T[2, 2]: real\nvar y[n]: 2\nfactor for t: U[t, y[t]]\nfactor for t: T[y[t], y[t+1]]"


def refuse(*_, **__):
    raise Unscheduled("the test asks for the ground graph")


def answers(model, example):
    posterior = model.given(example)
    try:
        found = {"log_z": posterior.log_z().value, "best": (best := posterior.map()).score, **posterior.marginals()}
    except fgc.ImpossibleError:
        return {}
    found |= {"entropy": posterior.entropy().value, "max-marginals": posterior.max_marginals()["y"]}
    if not any(isinstance(cell, dict) for cell in np.ravel(example["y"])):
        close(posterior.score(best), best.score)
    if np.ndim(found["y"]) > 1 and " for m)" not in model._program.source.text:  # the ground filters no long reduction
        found["filter"] = posterior.filter("y", along="n")["y"]
    return found


def check_queries(seed, monkeypatch, make=made):
    each = make(seed)
    model = fgc.compile(each.text).with_weights(each.weights)
    found = [answers(model, example) for example in each.examples]
    monkeypatch.setattr(Router, "scheduled", refuse)
    for ours, example in zip(found, each.examples, strict=True):
        expected = answers(model, example)
        assert ours.keys() == expected.keys()
        for name in ours:
            np.testing.assert_allclose(ours[name], expected[name], 1e-9, 1e-9, err_msg=f"{name}\n{each.text}")


def check_derivatives(seed, make=made):
    """The gradient against the ground's; the Hessian against differences of the gradient."""
    each, team, random = make(seed), Team(1), np.random.default_rng(seed)
    model = fgc.compile(each.text).with_weights(each.weights)
    batch = data.read(model._program.schema, each.examples)
    engine = model._predictor.router.engine(batch, Options(), hidden=() if seed % 2 else ["y"])
    weights = engine and model._predictor.weights(engine)
    if engine is None or engine.log_z(weights, team).min() == -np.inf:
        return
    shares = random.uniform(0.5, 2, batch.count)
    direction = {name: random.normal(size=value.shape) * abs(value).clip(0, 1) for name, value in weights.items()}
    for name in direction.keys() & {"start", "move", "emit"}:
        direction[name] -= weights[name] * direction[name].sum(axis=-1, keepdims=True)

    def at(step):
        moved = {name: np.asarray(value + step * direction[name]) for name, value in weights.items()}
        gradient = {name: np.zeros(value.shape) for name, value in weights.items()}
        return shares @ engine.gradient(moved, gradient, shares, team), gradient

    (behind, backward), (value, gradient), (ahead, forward) = map(at, (-1e-7, 0, 1e-7))
    slope = sum((gradient[name] * direction[name]).sum() for name in weights)
    assert abs((ahead - behind) / 2e-7 - slope) < 1e-6 * (1 + abs(value)), each.text
    products = {name: np.zeros((1, *value.shape)) for name, value in weights.items()}
    engine.curvature(weights, {name: np.asarray(v)[None] for name, v in direction.items()}, products, shares, team)
    for name, product in products.items():
        differences, size = (forward[name] - backward[name]) / 2e-7, 1 + abs(value) + abs(gradient[name]).max()
        np.testing.assert_allclose(product[0], differences, 1e-4, 1e-5 * size, err_msg=f"{name}\n{each.text}")


def check_draws(seed, count=150):
    """No draw is forbidden, and each pair of neighbours is drawn about as often as the ground graph says."""
    each = structured(seed)
    posterior = fgc.compile(each.text).with_weights(each.weights).given(each.examples[1], y=None)
    draws = posterior.sample(count, seed=seed)
    assert all(posterior.score({name: rows[k] for name, rows in draws.items()}) > -np.inf for k in range(5))
    place, y = "0, " * (draws["y"].ndim > 2), draws["y"].reshape(count, -1)
    for t in range(4):
        expected = np.asarray(posterior.joint(f"y[{place}{t}]", f"y[{place}{t + 1}]")).clip(0, 1)
        counts = np.bincount(y[:, t] * len(expected) + y[:, t + 1], minlength=expected.size)
        tails = binom.cdf(counts, count, expected.ravel()), binom.sf(counts - 1, count, expected.ravel())
        assert np.min(tails) > 1e-6, each.text


def check_module(seed, monkeypatch):
    """log Z of a padded batch, and its gradient in the weights and the data, against the ground graph's."""
    import torch

    from fgc.torch import Module

    each = structured(seed)
    example = {
        name: torch.tensor(np.array([value] * 2)) for name, value in each.examples[1].items() if name not in ("y", "K")
    }
    module = Module(fgc.compile(each.text, consts={"K": len(each.weights["E"])}).with_weights(each.weights)).double()
    inputs = [example["U"].requires_grad_(), example["x"].requires_grad_(), *module.parameters()]

    def derivatives():
        log_z = module.log_z(torch.tensor([5, 3]), **example)
        return log_z, *torch.autograd.grad(log_z[0] + 2 * log_z[1], inputs, materialize_grads=True)

    with monkeypatch.context() as patch:
        patch.setattr("fgc.compiler.grounding.ground.Ground.__init__", None)
        found = derivatives()
    monkeypatch.setattr(Router, "scheduled", refuse)
    torch.testing.assert_close(found, derivatives(), rtol=1e-8, atol=1e-8)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", [0, 5, 12])
def test_compiled(seed, monkeypatch):
    check_derivatives(seed)
    check_queries(seed, monkeypatch)


def test_compiled_tiles(monkeypatch):
    check_batch(9, "factor for i: two[y[i], y[i+1], y[i+2]]", monkeypatch)


@pytest.mark.usefixtures("interpreted")
class TestRandomModels:
    @pytest.mark.parametrize("seed", range(100, 130))
    def test_queries(self, seed, monkeypatch):
        check_queries(seed, monkeypatch)

    @pytest.mark.parametrize("seed", range(100, 130))
    def test_derivatives(self, seed):
        check_derivatives(seed)

    def test_how_many_are_scheduled(self):
        """Those of `programs` are compared with the oracle elsewhere, and many are grids or wired by data."""
        scans = [fgc.compile(each.text).given(each.examples[0]).plan("logz") for each in map(made, range(100, 160))]
        assert sum(bool(plan.code) for plan in scans) >= 55
        for make, least in ((lambda seed: program(seed, global_factors=False), 8), (directed_program, 15)):
            posteriors = (
                fgc.compile(each.text, consts=each.consts).with_weights(each.weights).given(each.data, each.evidence)
                for each in map(make, range(60))
            )
            assert sum(bool(each.plan("logz").code) for each in posteriors) >= least


@pytest.fixture
def in_pieces(monkeypatch):
    """A transition is split wherever it can be, however few its labels, and its loops are fused."""
    monkeypatch.setattr("fgc.compiler.emit.stages._DEEP", 1)
    monkeypatch.setattr(costs, "_SMALL", 0)
    monkeypatch.setattr(costs, "_edges", lambda *_: 0)


@pytest.mark.usefixtures("interpreted", "in_pieces")
class TestStructuredTransitions:
    @pytest.mark.parametrize("seed", range(len(PAIR_SCORES)))
    def test_queries_and_derivatives(self, seed, monkeypatch):
        check_derivatives(seed, structured)
        check_queries(seed, monkeypatch, structured)

    @pytest.mark.parametrize("seed", range(12))
    def test_a_short_axis_is_written_out(self, seed, monkeypatch):
        monkeypatch.setattr(routes, "_LONG", 0)
        each = stranded(seed)
        assert "are written out" in fgc.compile(each.text).given(each.examples[1], y=None).plan().schedule
        check_derivatives(seed, stranded)
        check_queries(seed, monkeypatch, stranded)

    @pytest.mark.parametrize("seed", [2, 8, 12, 20, 29])
    def test_draws_follow_the_pairs_marginals(self, seed):
        check_draws(seed)

    @pytest.mark.parametrize("seed", [3, 11, 27])
    def test_through_pytorch(self, seed, monkeypatch):
        check_module(seed, monkeypatch)


@pytest.mark.kernels
@pytest.mark.usefixtures("in_pieces")
def test_compiled_pieces(monkeypatch):
    check_queries(5, monkeypatch, structured)


@pytest.mark.parametrize(
    ("score", "form"),
    [
        ("w * (a == b)", "3 pieces: a diagonal of `y`; a running sum down `y`; a running sum up `y`"),
        ("-w * min(abs(a - b), 5)", "diagonals of `y`"),
        ("-w * (a - b) ** 2 if abs(b - a) < 4 else -inf", "1 piece: 7 diagonals of `y`"),
        ("-min(w * (a - b) ** 2, 9)", "a band of `y`; a running sum down `y`; a running sum up `y`"),
        ("B[min(abs(a - b), 2)]", "a running sum down `y`; a running sum up `y`"),
        ("w * sin(a * b)", "a dense table, as line 4 reads both states of `y` and does more than compare them"),
    ],
)
def test_the_plan_names_the_form_or_what_stood_in_its_way(score, form):
    text = f"var y[20]: 500\nweight w = 0.5, B[3]\ndef pair(a, b) = {score}\nfactor for t: pair(y[t], y[t+1])"
    assert form in fgc.compile(text).given().plan().schedule


@pytest.mark.kernels
@pytest.mark.parametrize("scale", [1, 40, 2000])
def test_a_chain_of_many_blocks_with_a_faint_state_that_dominates_later(scale):
    random = np.random.default_rng(0)
    U, T = random.normal(size=(1500, 2)) * scale, np.array([[0, -3.0 * scale], [-np.inf, 0]])
    alpha, beta = U.copy(), np.zeros_like(U)
    for t in range(1, len(U)):
        alpha[t] += logsumexp(alpha[t - 1][:, None] + T, axis=0)
        beta[-t - 1] = logsumexp(T + U[-t] + beta[-t], axis=1)
    posterior, log_z = fgc.compile(CHAIN).given(U=U, T=T), logsumexp(alpha[-1])
    close(posterior.log_z().value, log_z)
    close(posterior.marginals()["y"], np.exp(alpha + beta - log_z), 1e-7)
    close(posterior.filter()["y"], np.exp(alpha - logsumexp(alpha, axis=1, keepdims=True)), 1e-7)
    draws = posterior.sample(400, seed=1)["y"]
    assert abs(draws.mean(axis=0) - np.exp(alpha + beta - log_z)[:, 1]).max() < 0.12


@pytest.mark.parametrize("length", [3, 12, 300])
def test_a_chain_whose_only_path_underflows_is_not_impossible(length):
    U = np.tile([0.0, -1000.0], (length, 1))
    posterior = fgc.compile(CHAIN).given({f"y[{length - 1}]": 1}, U=U, T=np.where(np.eye(2), 0.0, -np.inf))
    close(posterior.log_z().value, -1000.0 * length)
    close(posterior.marginals()["y"], np.tile([0.0, 1.0], (length, 1)))


@pytest.mark.parametrize("feature", ["(y[t-1] == y[t]) / {}", "log({}) * (y[t-1] < y[t])", "log({}) * sqrt(y[t] + 2)"])
@pytest.mark.usefixtures("interpreted")
def test_a_table_for_a_key_that_is_never_read_adds_nothing_to_the_gradient(feature):
    """Those for k = 0 are infinite. The real x has the same values, and no table."""
    random = np.random.default_rng(0)
    example = {"k": (k := random.integers(4, size=300)), "x": k * 1.0, "y": random.integers(2, size=300)}
    text = "size n\ndata k[n]: 4\ndata x[n]: real\nvar y[n]: 2\nweight w\nfactor for t if k[t] > 0: w * "
    keyed, plain = (fgc.compile(text + feature.format(key)).fit([example]) for key in ("k[t]", "x[t]"))
    close(keyed.weights["w"], plain.weights["w"])
    close(keyed.summary([example]).stderr["w"], plain.summary([example]).stderr["w"])


def test_no_ground_graph_is_built(monkeypatch):
    monkeypatch.setattr("fgc.compiler.grounding.ground.Ground.__init__", refuse)
    model, random = fgc.compile(CHAIN), np.random.default_rng(0)
    examples = [{"U": random.normal(size=(n, 2)), "T": np.eye(2), "y": random.integers(2, size=n)} for n in (3, 9)]
    best = model.predict(examples, "y")
    assert best[1] == model.given(U=examples[1]["U"], T=np.eye(2)).map("y")
    assert model.nll(examples) > 0
    assert "# the forward pass" in model.given(examples[0], y=[None] * 3).code()


def test_any_number_of_threads_gives_the_same_answer():
    model, random = fgc.compile(CHAIN), np.random.default_rng(0)
    examples = {"U": random.normal(size=(600, 400, 2)), "T": np.eye(2)}
    one, three = (model.predict_marginals(examples, threads=threads) for threads in (1, 3))
    assert one == three


def test_an_entry_that_a_condition_and_its_branch_both_read_is_one_variable():
    model = fgc.compile(
        "var y[2]: 7\nweight B[5]\nfactor for t: B[y[t+1] - y[t] + 2] if abs(y[t+1] - y[t]) <= 2 else 0"
    )
    best = model.with_weights(B=[0, 1, 2, 5, 3]).given(y=[2, None]).top(2)
    assert [(each["y"][1], each.score) for each in best] == [(3, 5), (4, 3)]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    "line",
    [
        "factor for i, o in 1..2: T[o, y[i], y[i+o]]",
        "factor for i: sum(T[o, y[i], y[i-o]] for o in 1..2)",
        "factor: T[2, 1, 0] * (1 - count(y[i] < y[i+2] for i) / 3)",
        "factor for i: sum(T[o, y[i], y[i+o]] for o in 1..2 if i + o < n)",
    ],
)
def test_a_loop_over_offsets_is_a_scan(line):
    text, weights = f"size n\nvar y[n]: 2\nweight T[1..2, 2, 2]\n{line}", {"T": np.arange(8.0).reshape(2, 2, 2) ** 0.5}
    posterior = fgc.compile(text).with_weights(weights).given(n=5)
    assert "a scan of order 2" in posterior.plan().schedule
    close(posterior.marginals()["y"], Oracle(text, {"n": 5}, weights).marginals()["y"])


TAGGER = """
size n
data word[n]: text
data kind[n]: 3
data up[n]: bool
data U[n, {K}]: real
var y[n]: {K}
weight T[{K}, {K}], by[text, {K}, {K}], S[3, {K}, {K}], two[{K}, {K}, {K}], a
factor for i: U[i, y[i]]
factor for i: T[y[i], y[i+1]]
require for i: y[i] != 0 or y[i+1] != 1
"""


def tagger(K, line):
    """(a model with random weights, examples of uneven lengths). The third is extreme, and the sixth has no path."""
    random, examples = np.random.default_rng(K), []
    for n in (4, 1, 3, 5, 2, 3, 4):
        words, kinds = random.choice(list("abc"), n).tolist(), random.integers(3, size=n)
        data = {"word": words, "kind": kinds, "up": random.random(n) < 0.5, "U": random.normal(size=(n, K))}
        examples.append(data | {"y": [None] * n})
    shapes = {"T": (K, K), "S": (3, K, K), "two": (K, K, K), "a": ()}
    weights = {name: random.normal(size=shape) for name, shape in shapes.items()}
    by = {(word, *pair): random.normal() for word in "ab" for pair in np.ndindex(K, K)}
    model = fgc.compile(TAGGER.format(K=K) + line).with_weights(weights, by=by)
    examples[2]["U"][:2] = -900
    examples[2]["U"][0, 0] = examples[2]["U"][1, 1] = 0
    examples[5]["y"] = [0, 1, None]
    return model, examples


def check_batch(K, line, monkeypatch):
    """A whole batch, against variable elimination on each example."""
    (model, examples), team = tagger(K, line), Team(1)
    batch = data.read(model._program.schema, examples)
    engine = model._predictor.router.scheduled(batch, Options(), ["y"])
    weights = model._predictor.weights(engine)
    (marginals, log_z), (states, best) = engine.marginals(weights, team), engine.map(weights, team)
    assert log_z[5] == best[5] == -np.inf

    shares, random = np.arange(1.0, 8), np.random.default_rng(0)
    gradient = {name: np.zeros(value.shape) for name, value in weights.items()}
    engine.gradient(weights, gradient, shares, team)
    for name, value in weights.items():
        step = 1e-5 * random.normal(size=value.shape)
        ahead, behind = (np.delete(engine.log_z({**weights, name: value + s}, team), 5) for s in (step, -step))
        close((gradient[name] * step).sum() * 1e5, np.delete(shares, 5) @ (ahead - behind) / 2e-5, 1e-6)

    monkeypatch.setattr(Router, "scheduled", refuse)
    monkeypatch.setattr("fgc.compiler.analysis.elimination.chains", lambda _: None)
    for number, cells in enumerate(map(slice, batch.columns["y"].start, batch.columns["y"].start[1:])):
        if number != 5:
            posterior = model.given(examples[number])
            close(marginals["y"].reshape(-1, K)[cells], posterior.marginals()["y"])
            close([log_z[number], best[number]], [posterior.log_z().value, posterior.map().score])
            close(posterior.score({"y": states["y"][cells]}), best[number])
    return engine.functions.emitted("gradient", engine.tabulate).source


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("K", "line", "marks"),
    [
        (9, "", ["for lane in"]),
        (9, "factor for i: by[word[i+1], y[i], y[i+1]]", ["shifts"]),
        (3, 'factor for i if up[i]: a * S[kind[i+1], y[i], y[i+1]] * (word[i] == "a")', ["shifts"]),
        (9, "factor for i: U[i, 0] * S[kind[i], y[i], y[i+1]]", ["smooth("]),
        (9, "factor for i: two[y[i], y[i+1], y[i+2]]", ["for lane in", "spread"]),
        (5, "factor for i: two[y[i], y[i+1], y[i+2]] * kind[i]", ["shifts", "spread"]),
    ],
)
def test_a_batch_under_each_form_of_dense_transition(K, line, marks, monkeypatch):
    monkeypatch.setattr(routes, "_TABLE", 10**6)
    source = check_batch(K, line, monkeypatch)
    assert all(mark in source for mark in marks)


@pytest.mark.usefixtures("interpreted")
def test_a_table_without_a_value_is_a_fault_only_where_its_key_occurs(monkeypatch):
    text = "data kind[3]: 2\nvar y[3]: 2\nweight w[2]\nfactor for t: log(w[kind[t]]) * y[t] * y[t+1]"
    model = fgc.compile(text).with_weights(w=[2, -1])
    with monkeypatch.context() as patch:
        patch.setattr("fgc.compiler.grounding.ground.Ground.__init__", refuse)
        close(model.given(kind=[0, 0, 1]).log_z().value, np.log(5 + 2 * 2 + 4))
    with pytest.raises(fgc.Error):
        model.given(kind=[0, 1, 0]).log_z()
