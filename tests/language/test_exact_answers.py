"""Every query, answered exactly on random programs, against enumeration."""

import numpy as np
import pytest
from agreement import assert_marginals, both, close, on_programs
from programs import program, tree_program

import fgc

EXACT = {"method": "exact"}


def check_every_query(made):
    product, oracle = both(made)
    log_z = product.log_z(**EXACT)
    assert log_z.report.exact
    close([log_z.value, log_z.lower, log_z.upper], oracle.log_z())
    close(product.entropy(**EXACT).value, oracle.entropy())
    close(product.expect(made.expression, **EXACT).value, oracle.expect(made.expression))
    close(product.joint(*made.targets, **EXACT).table, oracle.joint(*made.targets))
    assert_marginals(product.marginals(), oracle)
    found = product.max_marginals(**EXACT)
    for name, expected in oracle.max_marginals().items():
        close(found[name], expected)

    best = product.map(**EXACT)
    close([best.score, product.score(best), oracle.scores[oracle.row(best)]], oracle.map()[1])
    close(product.log_prob(best, **EXACT).value, best.score - oracle.log_z())
    top = product.top(5, **EXACT)
    close([item.score for item in top], [score for _, score in oracle.top(5)])
    close([item.score for item in top], [oracle.scores[oracle.row(item)] for item in top])
    assert len({oracle.row(item) for item in top}) == len(top)
    some = product.map(*made.targets, **EXACT)
    close([some.score, np.log(oracle.probability(some)) + oracle.log_z()], oracle.marginal_map(*made.targets)[1])

    anything = oracle.assignment(len(oracle.states) * 2 // 3)
    close(product.score(anything), oracle.score(anything))
    by_factor = product.scores(anything)
    for name, expected in oracle.factor_scores(anything).items():
        close(by_factor[name], expected)

    draws = product.sample(2000, seed=0, **EXACT)
    check_draws(oracle.rows(draws), oracle.p)


def check_draws(rows, p):
    """Bernstein's bound on each assignment's count, which independent draws break once in 10**10 times."""
    assert p[rows].all()
    expected = len(rows) * p
    assert (abs(np.bincount(rows, minlength=len(p)) - expected) < 7 * np.sqrt(expected) + 16).all()


@pytest.mark.parametrize("seed", range(4))
def test_compiled_kernels(seed):
    check_every_query(program(seed, hard=True, weights=seed > 0, text=seed > 1, global_factors=seed > 2))


@pytest.mark.usefixtures("interpreted")
class TestRandomPrograms:
    @on_programs(60, global_factors=False)
    def test_local_factors(self, made):
        check_every_query(made)

    @on_programs(30, global_factors=True, assignments=300)
    def test_global_factors(self, made):
        check_every_query(made)

    @pytest.mark.parametrize("seed", range(40))
    def test_trees(self, seed):
        check_every_query(tree_program(seed, beside=seed % 8 == 7))

    @on_programs(20, hard=True, assignments=300)
    def test_evidence_of_probability_zero(self, made):
        oracle = made.oracle()
        for row in np.flatnonzero(oracle.free_scores == -np.inf)[:1]:
            made.evidence = oracle.assignment(row)
            product, _ = both(made)
            for query in (product.log_z, product.marginals, product.map, product.sample, product.entropy):
                with pytest.raises(fgc.ImpossibleError):
                    query()
