"""Peak bytes for each of a million rows, beyond the caller's own arrays."""

import tracemalloc

import numpy as np
from em import CHAIN, EMISSIONS
from harness import row

import fgc

ROWS = 1_000_000
LOGIT = "data x[5]: real\nvar y: bool\nweight a, b[5]\nfactor: y ~ bernoulli_logit(a + sum(b[k] * x[k] for k))"


def peak(work, call, target):
    """`call` takes a count of rows. Its first run compiles."""
    call(ROWS // 10)
    tracemalloc.start()
    call(ROWS)
    row(work, tracemalloc.get_traced_memory()[1] / ROWS, target, "bytes a row", at_most=True)
    tracemalloc.stop()


if __name__ == "__main__":
    random = np.random.default_rng(0)
    series = random.normal(3.0 * random.integers(2, size=ROWS // 10).repeat(10))
    chain = fgc.compile(CHAIN + EMISSIONS["Gaussian"])
    fitted = chain.fit({"x": series[:1000]})
    peak("a Gaussian HMM's fit, K = 2", lambda count: chain.fit({"x": series[:count]}), 100)
    peak("its filter", lambda count: fitted.given(x=series[:count]).filter(), 100)
    x = random.normal(size=(ROWS, 5))
    y, logit = random.logistic(size=ROWS) < x.sum(axis=1), fgc.compile(LOGIT)
    peak("the fit of a logit of 6 weights", lambda count: logit.fit({"x": x[:count], "y": y[:count]}), 150)
