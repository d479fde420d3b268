"""Plain loops for a factorial HMM and for a parity-check code."""

import numpy as np
from numba import njit


@njit
def factorial_smoother(meter, level, M):
    def mix(a):
        for m in range(M):
            for first in range(0, len(a), 2 << m):
                for s in range(first, first + (1 << m)):
                    u, v = a[s], a[s + (1 << m)]
                    a[s], a[s + (1 << m)] = 0.95 * u + 0.05 * v, 0.05 * u + 0.95 * v

    emit = np.exp(-0.5 * ((meter.reshape(-1, 1) - level) / 0.3) ** 2)
    belief, a, b = np.empty_like(emit), np.ones(len(level)), np.ones(len(level))
    for t in range(len(meter)):
        mix(a)
        a *= emit[t]
        a /= a.sum()
        belief[t] = a
    for t in range(len(meter) - 2, -1, -1):
        b *= emit[t + 1]
        mix(b)
        b /= b.sum()
        belief[t] *= b
        belief[t] /= belief[t].sum()
    return belief


@njit
def sum_product(bit, llr):
    """Layered belief propagation, over checks of equal degree. It stops at a codeword."""
    message, belief, t = np.zeros(bit.shape), llr.copy(), np.empty(bit.shape[1])
    for _ in range(50):
        for c in range(len(bit)):
            for e in range(len(t)):
                belief[bit[c, e]] -= message[c, e]
                t[e] = np.tanh(belief[bit[c, e]] / 2) + 1e-300
            product = t.prod()
            for e in range(len(t)):
                message[c, e] = 2 * np.arctanh(max(-1 + 1e-15, min(1 - 1e-15, product / t[e])))
                belief[bit[c, e]] += message[c, e]
        broken = 0
        for c in range(len(bit)):
            odd = False
            for e in range(len(t)):
                odd ^= belief[bit[c, e]] < 0
            broken += odd
        if not broken:
            break
    return belief < 0


def codewords(bit, n, count, random):
    rows, pivots = np.zeros((len(bit), n), np.int64), []
    np.put_along_axis(rows, bit, 1, 1)
    for column in range(n):
        if len(below := len(pivots) + np.flatnonzero(rows[len(pivots) :, column])):
            rows[[len(pivots), below[0]]] = rows[[below[0], len(pivots)]]
            rows[(rows[:, column] == 1) & (np.arange(len(rows)) != len(pivots))] ^= rows[len(pivots)]
            pivots.append(column)
    words = random.integers(2, size=(count, n))
    words[:, pivots] = 0
    words[:, pivots] = words @ rows[: len(pivots)].T % 2
    return words
