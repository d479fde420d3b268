"""Asks the product and the oracle the same thing."""

import re

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings, strategies
from oracle import Oracle
from programs import program

import fgc


def close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def model_of(text, data=None, weights=None, consts=None):
    """The sizes in `data` that shape a weight are fixed."""
    shaping = re.findall(r"\w+", " ".join(re.findall(r"weight \w+\[(.*)\]", text)))
    sizes = {name: value for name, value in (data or {}).items() if name in shaping}
    return fgc.compile(text, consts=(consts or {}) | sizes).with_weights(weights)


def posterior(text, data=None, weights=None, evidence=None, consts=None):
    return model_of(text, data, weights, consts).given(data or {}, evidence or {})


def both(made):
    """A random program's posterior and its oracle."""
    return posterior(made.text, made.data, made.weights, made.evidence, made.consts), made.oracle()


def assert_marginals(found, oracle, tolerance=1e-9):
    for name, expected in oracle.marginals().items():
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=tolerance, err_msg=name)


def assert_agrees(text, **example):
    """On log Z, the marginals and the best assignment."""
    product, oracle = posterior(text, **example), Oracle(text, **example)
    close(product.log_z(method="exact").value, oracle.log_z())
    assert_marginals(product.marginals(method="exact"), oracle)
    best = product.map(method="exact")
    close([best.score, oracle.score(best)], oracle.map()[1])


def on_programs(count, **fixed):
    """Runs a test on that many random programs, the same ones each time, with the switches that are not fixed drawn."""
    switches = dict.fromkeys(("global_factors", "hard", "weights", "text"), strategies.booleans())
    switches |= {name: strategies.just(value) for name, value in fixed.items()}
    each_time = settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # a smaller seed is not a smaller program
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: each_time(
        given(made=strategies.builds(program, strategies.integers(0, 2**32), **switches))(test)
    )
