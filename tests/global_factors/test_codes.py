"""Parity checks: their recognition, the tanh rule and the decoder."""

import itertools

import numpy as np
import pytest
from scipy.special import softmax

import fgc
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.options import Options
from fgc.runtime.global_factors.parity import Code, code_of, least_width
from fgc.runtime.variational import decoding

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.kernels]

HEAD = """
size n, m, d
data bit[m, d]: n
data s[m]: 0..1
data llr[n]: real
var x[n]: bool
factor for i: -llr[i] if x[i] else 0
"""
COUNT = "count(x[bit[c, k]] for k)"
SPELLINGS = [
    f"require for c: {COUNT} % 2 == s[c]",
    f"require for c: {COUNT} % 2 != 1 - s[c]",
    f"require for c: not ({COUNT} + s[c]) % 2 > 0",
    f"require for c: {COUNT} - 2 * ({COUNT} // 2) == s[c]",
    f"require: all({COUNT} % 2 == s[c] for c)",
    f"factor for c: 1.5 if {COUNT} % 2 == s[c] else -inf",
    "require for c: (d - count(not x[bit[c, k]] for k)) % 2 == s[c]",
    "require for c: (d - sum(1 - 2 * x[bit[c, k]] for k)) % 4 == 2 * s[c]",
    "require for c: sum(3 * x[bit[c, k]] for k) % 2 == s[c]",
    "require for c: sum(count(bit[c, k] == i for k) * x[i] for i) % 2 == s[c]",
    "require for c: (count(x[bit[c, k]] for k if k > 0) + s[c]) % 2 == x[bit[c, 0]]",
    "require for c: (x[bit[c, 0]] + x[bit[c, 1]] + x[bit[c, 2]] + x[bit[c, 3]]) % 2 == s[c]",
    "require for c: ((x[bit[c, 0]] != x[bit[c, 1]]) != (x[bit[c, 2]] != x[bit[c, 3]])) == (s[c] == 1)",
]
MODEL = HEAD + SPELLINGS[0]


def gallager(n, noise, seed=0, degree=6):
    """(the data of a coset of a regular code, the word that was sent)."""
    random = np.random.default_rng(seed)
    bit = np.concatenate([random.permutation(n).reshape(-1, degree) for _ in range(3)])
    sent = random.integers(2, size=n)
    llr = 2 * (1 - 2 * sent + noise * random.normal(size=n)) / noise**2
    return {"bit": bit, "s": sent[bit].sum(axis=1) % 2, "llr": llr}, sent


def problem_of(posterior):
    return posterior._grounded().problem(Options())


def enumerated(bit, s, llr):
    words = np.array(list(itertools.product([0, 1], repeat=len(llr))))
    words = words[(words[:, bit].sum(axis=2) % 2 == s).all(axis=1)]
    return words, -words @ llr


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_check_is_known_however_it_is_spelt(spelling):
    data = gallager(16, 1, degree=4)[0]
    code = code_of(problem_of(fgc.compile(HEAD + spelling).given(data)))
    found = [(sorted(bits), odd) for bits, odd in zip(code.var.reshape(-1, 4).tolist(), code.odd, strict=True)]
    assert sorted(found) == sorted(zip(np.sort(data["bit"]).tolist(), data["s"], strict=True))
    np.testing.assert_allclose(code.llr, data["llr"])


@pytest.mark.parametrize(
    "line",
    [
        f"require for c: {COUNT} % 3 == 0",
        f"require for c: {COUNT} == 2",
        f"require for c: {COUNT} % 2 == 0 or {COUNT} == 3",
        f"factor for c: 2 * ({COUNT} % 2)",
        f"factor for c: {COUNT} if {COUNT} % 2 == 0 else -inf",
        "require for c: sum(k * x[bit[c, k]] for k) % 4 == 0",
        "require for c: count(x[bit[c, k]] and x[bit[c, 0]] for k) % 2 == 0",
        "require for c: (x[bit[c, 0]] + x[bit[c, 1]] * x[bit[c, 2]]) % 2 == 0",
        SPELLINGS[0] + "\nfactor for i: x[i] * x[i+1]",
    ],
)
def test_other_factors_are_not_taken_for_checks(line):
    assert code_of(problem_of(fgc.compile(HEAD + line).given(gallager(16, 1, degree=4)[0]))) is None


@pytest.mark.parametrize("size", [1, 30, 700, 1e5])
def test_the_tanh_rule_is_exact_on_a_tree(size):
    bit, model = np.array([[0, 1, 2, 3], [3, 4, 5, 6], [7, 3, 8, 9], [9, 10, 11, 11]]), fgc.compile(MODEL)
    for seed in range(12):
        random = np.random.default_rng(seed)
        llr, s = (
            size * random.choice([-1, 1, 0], 12, p=[0.45, 0.45, 0.1]) + random.normal(size=12),
            random.integers(2, size=4),
        )
        words, scores = enumerated(bit, s, llr)
        if seed % 2:
            llr[[0, 1, 2]], scores[words[:, :3].any(axis=1)] = np.inf, -np.inf
        problem = problem_of(model.given(bit=bit, s=s, llr=llr))
        found, _ = decoding.marginals(problem, code_of(problem), Budget(Options(tol=1e-14, iterations=200)))
        np.testing.assert_allclose(found[1::2], softmax(scores) @ words, atol=1e-9)


def test_a_small_code_is_still_exact():
    data = gallager(12, 1.2, degree=4)[0]
    found = fgc.compile(MODEL).given(data).map()
    assert found.report.proved
    assert found.score == pytest.approx(enumerated(**data)[1].max())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("spelling", [SPELLINGS[0], SPELLINGS[5], SPELLINGS[-2]])
def test_the_default_map_is_the_codeword_at_which_bp_settles(spelling):
    data, sent = gallager(600, 0.6, degree=4)
    posterior = fgc.compile(HEAD + spelling).given(data)
    found = posterior.map()
    assert ((data["llr"] < 0) != sent).sum() > 20
    assert (found["x"] == sent).all()
    assert found.score == pytest.approx(posterior.score({"x": sent == 1}))
    assert (found.report.method, found.report.proved, found.report.exact) == ("bp", False, False)
    assert found.report.iterations < 10
    assert posterior.plan("map").method == "bp"
    assert (posterior.marginals(method="bp")["x"].argmax(axis=1) == sent).all()


@pytest.mark.filterwarnings("ignore::fgc.ConvergenceWarning")
def test_the_default_marginals_of_a_wide_code_are_those_of_bp():
    data, sent = gallager(600, 0.7)
    found = fgc.compile(MODEL).given(data).marginals(time=0.05, seed=0)
    assert found.report.method == "bp"
    np.testing.assert_allclose(found["x"][:, 1], sent, atol=1e-6)


def test_a_word_without_errors_is_proved_best():
    data, sent = gallager(600, 0.2)
    found = fgc.compile(MODEL).given(data).map()
    assert (found["x"] == sent).all()
    assert (found.report.proved, found.report.iterations) == (True, 0)


def test_past_the_threshold_the_answer_is_a_codeword_in_doubt():
    data = gallager(300, 1.3)[0]
    with pytest.warns(fgc.ConvergenceWarning):
        found = fgc.compile(MODEL).given(data).map(time=0.1, seed=0)
    assert (found["x"][data["bit"]].sum(axis=1) % 2 == data["s"]).all()


def test_checks_that_contradict_each_other_are_impossible():
    data = gallager(300, 0.7)[0]
    data["s"][0] ^= 1  # the checks of each third add up to the same sum
    for query in ("map", "marginals"):
        with pytest.raises(fgc.ImpossibleError):
            getattr(fgc.compile(MODEL).given(data), query)(method="bp")


def test_evidence_and_erasures():
    data, sent = gallager(600, 0.7)
    erased = np.random.default_rng(1).random(600) < 0.35
    seen = [None if lost else bool(value) for lost, value in zip(erased, sent, strict=True)]
    assert (fgc.compile(MODEL).given(data, llr=np.zeros(600), x=seen).map()["x"] == sent).all()


def test_each_frame_of_a_batch_is_decoded():
    frames = [gallager(300, 0.65, seed) for seed in range(3)]
    found = fgc.compile(MODEL).predict([data for data, _ in frames])
    assert all((each["x"] == sent).all() for each, (_, sent) in zip(found, frames, strict=True))


@pytest.mark.parametrize(("checks", "bits"), [(3, 8), (6, 6), (10, 200)])
def test_the_width_is_a_lower_bound(checks, bits):
    """That of a complete bipartite graph is its smaller side."""
    start, var = bits * np.arange(checks + 1), np.tile(np.arange(bits), checks)
    assert 0 < least_width(Code(start, var, np.zeros(checks, int), np.zeros(bits))) <= min(checks, bits)
