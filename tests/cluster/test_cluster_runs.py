"""Chains and annealing runs on two worker processes, against exact answers."""

import os
import signal
from itertools import count

import numpy as np
import pytest

import fgc
from fgc.base.team import Team
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Want
from fgc.runtime.core.options import Options
from fgc.runtime.queries import planner

GRID = """
    data U[4, 4]: real
    var s[4, 4]: bool
    factor for i, j: U[i, j] * s[i, j]
    factor for i, j: {0} * (s[i, j] == s[i+1, j])
    factor for i, j: {0} * (s[i, j] == s[i, j+1])
"""
FIELD = np.random.default_rng(0).normal(size=(4, 4))
LOOSE = fgc.compile(GRID.format(0.5)).given(U=FIELD)
COUNTED = fgc.compile(GRID.format(0.5) + "require: sum(s[i, j] for i, j) == 6").given(U=FIELD)


@pytest.mark.parametrize(("posterior", "method"), [(LOOSE, "gibbs"), (LOOSE, "tempering"), (COUNTED, "gibbs")])
def test_marginals_pool_all_chains(client, posterior, method):
    found = posterior.marginals(method=method, sweeps=1000, chains=33, seed=0, client=client)
    np.testing.assert_allclose(found["s"], posterior.marginals()["s"], atol=0.02)
    assert (found.report.chains, found.report.sweeps, found.report.converged) == (33, 1000, True)
    alone = posterior.marginals(method=method, sweeps=1000, chains=33, seed=0)
    assert found.report.ess == pytest.approx(alone.report.ess, rel=0.5)


def test_each_worker_adds_chains_that_find_their_own_length(client):
    spread, alone = (LOOSE.marginals(method="gibbs", time=0.2, seed=0, client=each) for each in (client, None))
    assert spread.report.chains == 2 * alone.report.chains and spread.report.converged


def test_expectations_tables_and_draws(client):
    options = {"method": "gibbs", "sweeps": 500, "seed": 0, "client": client}
    mean = LOOSE.expect("s[0, 0] + s[3, 3]", **options)
    assert abs(mean.value - LOOSE.expect("s[0, 0] + s[3, 3]").value) < 4 * mean.stderr < 0.03
    pair = ("s[0, 0]", "s[0, 1]")
    np.testing.assert_allclose(LOOSE.joint(*pair, **options).table, LOOSE.joint(*pair).table, atol=0.02)
    draws = LOOSE.sample(1000, **options)["s"]
    np.testing.assert_allclose(draws.mean(axis=0), LOOSE.marginals()["s"][..., 1], atol=0.06)
    assert not np.array_equal(draws[:32], draws[32:64])
    assert np.array_equal(draws, LOOSE.sample(1000, **options)["s"])


def test_chains_that_are_stuck_apart_say_so(client):
    frozen = fgc.compile(GRID.format(30)).given(U=FIELD / 100)
    with pytest.warns(fgc.ConvergenceWarning):
        assert not frozen.marginals(method="gibbs", sweeps=200, seed=0, client=client).report.converged


def test_annealing_and_annealed_importance_sampling(client):
    best = LOOSE.map(method="anneal", sweeps=100, seed=0, client=client)
    assert best.score == pytest.approx(LOOSE.map().score)
    found = LOOSE.log_z(method="ais", sweeps=100, chains=200, seed=0, client=client)
    assert abs(found.value - LOOSE.log_z().value) < 4 * found.stderr < 0.1
    assert found.report.chains == 200 and 100 < found.report.ess <= 200


def test_an_answer_that_did_not_use_the_cluster_says_so(client):
    with pytest.warns(fgc.ModelWarning, match="did not use the cluster: its method, exact"):
        LOOSE.log_z(client=client)


@pytest.mark.parametrize("method", ["gibbs", "anneal"])
def test_ctrl_c_frees_the_workers(client, monkeypatch, method):
    def running():
        return len(runs._teams)

    def interrupted(self, futures):
        if method == "gibbs" and next(calls) == 0:  # which only makes the chains
            return gather(self, futures)
        while not all(client.run(running).values()):
            pass
        raise KeyboardInterrupt

    from fgc.runtime.cluster import runs, workers

    calls, gather = count(), workers.Workers._gather
    client.run(lambda: runs._teams.clear())
    monkeypatch.setattr(workers.Workers, "_gather", interrupted)
    with pytest.raises(KeyboardInterrupt):
        LOOSE.map(method=method, sweeps=10**6, burn=10**10, chains=8000, client=client)
    for address in client.nthreads():
        assert client.submit(int, 1, workers=[address], pure=False).result(timeout=30) == 1


def test_the_chains_of_a_killed_worker_are_made_again(client):
    def draws(kill):
        problem, options = LOOSE._grounded().problem(Options()), Options.of(seed=0, client=client)
        engine = planner.engine(problem, Want("marginals"), options, "gibbs").chains(problem, Budget(options))
        engine.burn(10, Team())
        engine.run(20, Team())
        if kill:
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
        return engine.run(20, Team(), draws=100), engine.summary.sums

    np.testing.assert_equal(draws(kill=False), draws(kill=True))
    client.wait_for_workers(2)
