"""The specialists' recurrences for scans with structured transitions, as plain loops."""

import numpy as np
from numba import njit


@njit
def stay_or_jump(panel, allele, jump):
    """The marginals of Li and Stephens's model."""
    n, K = panel.shape
    a, b = np.empty((n, K)), np.ones(K)
    for t in range(n):
        for k in range(K):
            ahead = 1.0 if t == 0 else (1 - jump[t - 1]) * a[t - 1, k] + jump[t - 1] / K
            a[t, k] = ahead * (0.99 if panel[t, k] == allele[t] else 0.01)
        a[t] /= a[t].sum()
    for t in range(n - 2, -1, -1):
        for k in range(K):
            b[k] *= 0.99 if panel[t + 1, k] == allele[t + 1] else 0.01
        total = b.sum()
        for k in range(K):
            b[k] = (1 - jump[t]) * b[k] / total + jump[t] / K
            a[t, k] *= b[k]
        a[t] /= a[t].sum()
    return a


@njit
def semi_markov(span, move):
    """log Z."""
    n, L, K = span.shape
    span, move, before, end = np.exp(span), np.exp(move), np.zeros((n + 1, K)), np.zeros(K)
    before[0] = 1
    for i in range(n):
        end[:] = 0
        for age in range(min(L, i + 1)):
            for k in range(K):
                end[k] += before[i - age, k] * span[i, age, k]
        for k in range(K):
            for j in range(K):
                before[i + 1, j] += end[k] * move[k, j]
    return np.log(end.sum())


@njit
def needleman_wunsch(a, b, sub, gap):
    """The best score, with linear gaps."""
    best = np.empty((len(a) + 1, len(b) + 1))
    for i in range(len(a) + 1):
        for j in range(len(b) + 1):
            if i == 0 or j == 0:
                best[i, j] = -gap * (i + j)
            else:
                best[i, j] = max(
                    best[i - 1, j - 1] + sub[a[i - 1], b[j - 1]], best[i - 1, j] - gap, best[i, j - 1] - gap
                )
    return best[-1, -1]


@njit
def gotoh(a, b, sub, first, further):
    """The best score, with affine gaps."""
    best = np.empty((len(a) + 1, len(b) + 1))
    down = np.full(len(b) + 1, -np.inf)
    for i in range(len(a) + 1):
        across = -np.inf
        for j in range(len(b) + 1):
            if i:
                down[j] = max(down[j] + further, best[i - 1, j] + first)
            if j:
                across = max(across + further, best[i, j - 1] + first)
            paired = best[i - 1, j - 1] + sub[a[i - 1], b[j - 1]] if i and j else -np.inf if i or j else 0.0
            best[i, j] = max(paired, down[j], across)
    return best[-1, -1]


@njit
def profile_forward(x, emit_match, emit_insert, mm, mi, md, im, ii, dm, dd):
    """log Z of a profile hidden Markov model, from its probabilities."""
    M = len(mm) - 1
    (m, ins, d), total = np.zeros((3, M + 1)), 0.0
    m[0] = 1
    for t in range(len(x) + 1):
        for k in range(1, M + 1):
            d[k] = m[k - 1] * md[k - 1] + d[k - 1] * dd[k - 1]
        if t == len(x):
            break
        for k in range(M, -1, -1):
            ins[k] = (m[k] * mi[k] + ins[k] * ii[k]) * emit_insert[k, x[t]]
            m[k] = (
                (m[k - 1] * mm[k - 1] + ins[k - 1] * im[k - 1] + d[k - 1] * dm[k - 1]) * emit_match[k, x[t]]
                if k
                else 0.0
            )
        size = m.sum() + ins.sum()
        total += np.log(size)
        m /= size
        ins /= size
    return total + np.log(m[M] * mm[M] + ins[M] * im[M] + d[M] * dm[M])
