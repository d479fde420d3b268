"""Every query by every method that gives it, against enumeration."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from graphs import Enumerated, random_graph

import fgc
from fgc.base.arrays import runs
from fgc.compiler.problem import Problem
from fgc.runtime.core.options import Options
from fgc.runtime.queries import inference

SAMPLERS = [
    {"method": "gibbs", "sweeps": 2000},
    {"method": "tempering", "sweeps": 1000},
    {"method": "importance", "time": 1},
    {"method": "rejection", "time": 1},
    {"method": "importance", "blocks": "single", "time": 0.3},
    {"method": "rejection", "blocks": "single", "time": 0.3},
]
EXACT = [{}, {"method": "exact"}, {"method": "minibucket"}]


def case(seed, **shape):
    graph, theta = random_graph(seed, **{"variables": 7, "factors": 9, "spread": 0.6} | shape)
    return Problem(graph, theta), Enumerated(graph, theta)


def table(truth, card, variables):
    result = np.zeros(card[variables])
    np.add.at(result, tuple(truth.states[:, variables].T), truth.p)
    return result


def name(options):
    return "-".join(str(options[key]) for key in ("method", "blocks") if key in options) or "auto"


@pytest.mark.parametrize("given", EXACT + SAMPLERS, ids=name)
def test_averages_match_enumeration(given):
    problem, truth = case(3)
    graph, options = problem.graph, Options.of(seed=1, **given)
    near = {"atol": 1e-9 if given in EXACT else 0.02}
    own, some = runs(graph.first, graph.card), np.array([4, 0, 2])
    found = inference.marginals(problem, options)
    np.testing.assert_allclose(found.mu[own], truth.mu[own], **near)
    assert found.report.exact == (given in EXACT)
    np.testing.assert_allclose(inference.joint(problem, some, options).values, table(truth, graph.card, some), **near)
    scopes = [graph.var[graph.start[f] : graph.start[f + 1]] for f in (5, 1)]
    expected = np.concatenate([table(truth, graph.card, scope).ravel() for scope in scopes])
    np.testing.assert_allclose(inference.factor_marginals(problem, [5, 1], options).values, expected, **near)
    quantity = Problem(graph, np.cos(np.arange(len(problem.theta))))
    mean = inference.expect(problem, quantity, options)
    assert mean.value == pytest.approx(
        truth.p @ Enumerated(graph, quantity.theta).scores, abs=5 * (mean.stderr or 1e-9)
    )
    assert (mean.stderr is None) == (given in EXACT)


@pytest.mark.parametrize("given", [*EXACT, *SAMPLERS[2:], {"method": "ais", "time": 0.2}], ids=name)
def test_log_z_and_entropy_match_enumeration(given):
    problem, truth = case(3)
    options = Options.of(seed=1, **given)
    found = inference.log_z(problem, options)
    assert found.value == pytest.approx(truth.log_z, abs=5 * (found.stderr or 1e-9))
    assert -np.inf < found.lower - 1e-9 <= truth.log_z <= found.upper + 1e-9
    assert inference.log_z_each(problem, options).values == pytest.approx([truth.log_z], abs=5 * (found.stderr or 1e-9))
    entropy = inference.entropy(problem, options)
    assert entropy.value == pytest.approx(truth.log_z - truth.p @ truth.scores, abs=5 * (entropy.stderr or 1e-9))


@pytest.mark.parametrize("given", [{}, *SAMPLERS], ids=name)
def test_draws_follow_the_model_and_are_allowed(given):
    problem, truth = case(4, zeros=0.08)
    states = inference.sample(problem, 3000, Options.of(seed=2, **given)).states
    drawn = np.ravel_multi_index(states.T, problem.graph.card)
    assert states.shape == (3000, 7)
    assert (truth.p[drawn] > 0).all()
    np.testing.assert_allclose(states.mean(axis=0), truth.p @ truth.states, atol=0.07)


@pytest.mark.parametrize("method", ["auto", "exact", "minibucket", "anneal", "icm", "gibbs", "bp", "meanfield"])
@pytest.mark.filterwarnings("ignore::fgc.ConvergenceWarning")
def test_a_map_state_is_allowed_and_is_proved_only_if_best(method):
    for seed in range(8):
        problem, truth = case(seed, zeros=0.1, spread=1.5)
        options = Options.of(method=method, seed=seed, time=0.05)
        if truth.log_z == -np.inf:
            with pytest.raises((fgc.ImpossibleError, fgc.LimitError)):
                inference.map(problem, options)
            continue
        found = inference.map(problem, options)
        assert found.value == pytest.approx(truth.scores[np.ravel_multi_index(found.states, problem.graph.card)])
        assert found.value == pytest.approx(problem.graph.scores(problem.theta, found.states)[0])
        assert found.value > -np.inf
        assert found.report.proved == (method in ("auto", "exact", "minibucket"))
        if found.report.proved or method == "anneal":
            assert found.value == pytest.approx(truth.scores.max())


@pytest.mark.parametrize("given", [{}, SAMPLERS[2]], ids=name)
def test_marginal_map(given):
    problem, truth = case(3, spread=1.5)
    some = np.array([4, 0])
    found, joint = (
        inference.marginal_map(problem, some, Options.of(seed=1, **given)),
        table(truth, problem.graph.card, some),
    )
    assert joint[tuple(found.states)] == joint.max()
    assert found.value == pytest.approx(truth.log_z + np.log(joint.max()))


def test_top_and_max_marginals():
    problem, truth = case(4, zeros=0.08)
    best = inference.top(problem, 5, Options())
    assert [found.value for found in best] == pytest.approx(np.sort(truth.scores)[:-6:-1])
    assert len(inference.top(problem, 10**6, Options())) == np.count_nonzero(truth.p)
    graph = problem.graph
    expected = [truth.scores[truth.states[:, v] == k].max() for v in range(7) for k in range(graph.card[v])]
    for method in ("exact", "minibucket"):
        found = inference.max_marginals(problem, Options(method=method))
        np.testing.assert_allclose(found.mu[runs(graph.first, graph.card)], expected)


@pytest.mark.parametrize("method", ["exact", "minibucket", "importance", "rejection", "gibbs", "bp", "meanfield"])
def test_an_impossible_problem_is_an_error(method):
    problem, _ = case(3)
    graph, theta = problem.graph, problem.theta.copy()
    theta[graph.base[0] :] = -np.inf
    problem = Problem(replace(graph, scale=np.ones(graph.factors)), theta)
    for query in (inference.marginals, inference.log_z, inference.entropy):
        with pytest.raises(fgc.LimitError if method == "meanfield" else fgc.ImpossibleError):
            query(problem, Options(method=method, time=0.1))


def test_a_method_says_what_it_cannot_give():
    problem, _ = case(3)
    with pytest.raises(fgc.OptionError, match="`graphcut` cannot give marginals"):
        inference.marginals(problem, Options(method="graphcut"))
    with pytest.raises(fgc.OptionError, match="`gibbs` cannot give the best few"):
        inference.top(problem, 2, Options(method="gibbs"))
    with pytest.raises(fgc.OptionError, match="none twice"):
        inference.joint(problem, [1, 1], Options())
    with pytest.raises(fgc.LimitError, match="draws need"):
        inference.sample(problem, 10**12, Options())


@pytest.mark.parametrize("given", [{"method": "gibbs", "sweeps": 2}, {"method": "bp", "iterations": 1}], ids=name)
def test_an_answer_that_did_not_converge_warns_at_the_caller(given):
    with pytest.warns(fgc.ConvergenceWarning, match="did not converge") as caught:
        report = inference.marginals(case(3)[0], Options.of(**given)).report
    assert caught[0].filename == __file__
    assert not report.converged
    assert "NOT CONVERGED" in str(report)


@pytest.mark.parametrize("method", ["gibbs", "importance"])
def test_a_seed_repeats_on_any_number_of_threads(method):
    problem, _ = case(3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        one, two = (inference.marginals(problem, Options(method, 0.2, seed=5, threads=n)) for n in (1, 2))
    assert np.array_equal(one.mu, two.mu)
    assert one.report.seed == 5
