"""A planted state that outweighs all others: marginals and log Z must find it, or both be in doubt."""

import numpy as np
import pytest

import fgc


def planted(spins, checks, arity, strength):
    random = np.random.default_rng(0)
    terms = np.array([random.choice(spins, arity, replace=False) for _ in range(checks)])
    state, product = random.choice([-1, 1], spins), " * ".join(f"s[e[c, {k}]]" for k in range(arity))
    model = fgc.compile(f"""size n, m\ndata e[m, {arity}]: n\ndata J[m]: real\nvar s[n]: {{-1, 1}}
        factor for c: J[c] * {product}""")
    return model.given(n=spins, e=terms, J=strength * state[terms].prod(1)), state


@pytest.mark.parametrize("query", ["log_z", "marginals", "map"])
def test_every_query_doubts_where_a_mode_can_hide(query):
    p, _ = planted(200, 600, 5, 0.3)
    with pytest.warns(fgc.ConvergenceWarning):
        getattr(p, query)(time=0.5, seed=1)


def test_a_mode_that_the_search_finds_is_weighed():
    p, state = planted(60, 360, 3, 0.17)
    assert p.log_z(time=1, seed=1).value > 360 * 0.17
    assert (p.marginals(time=1, seed=1)["s"].argmax(axis=1) == (state > 0)).all()


def test_checks_too_weak_to_hide_a_mode_raise_no_doubt():
    p, _ = planted(200, 600, 5, 0.05)
    expected = 200 * np.log(2) + 600 * np.log(np.cosh(0.05))  # the first term of the high-temperature series
    assert p.log_z(time=0.5, seed=1).value == pytest.approx(expected, abs=0.05)
    assert p.marginals(time=0.5, seed=1).report.converged
