"""Functions of square matrices, each with its reverse-mode derivative.

Each takes `matrices` [count, side, side] and, for each of its arguments, `which` matrix it has and a row of `keys`. It
returns values [arguments, ...], with a function from their gradient to that of the matrices. Where a matrix is out of
the function's domain, the values are NaN. All are analytic in complex matrices, so a complex step gives their forward
and their second derivatives exactly.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fgc.base.arrays import Array, Flags, Integers, Reals

Reverse = Callable[[Array], Array]
MatrixFunction = Callable[[Array, Integers, Array], tuple[Array, Reverse]]

_TERMS = 18  # 1 / 18! is the rounding of 1
_SINGULAR = 1e14  # an entry of the inverse of a matrix whose own are about 1
_ASYMMETRY = 1e-9  # of a correlation


def transitions(rates: Array, which: Integers, times: Reals) -> tuple[Array, Reverse]:
    """[arguments, side, side]: exp(t Q), where Q has those rates off its diagonal. By uniformisation and squaring.

    With m the greatest rate of leaving, R = I + Q / m is a table of probabilities. For m t = n + f with f in [0, 1),
    exp(t Q) = (sum over k of Poisson(k; f) R**k) exp(Q / m)**n, and all times share the powers of R and the squares.
    Nothing is subtracted, so even a tiny probability keeps its digits, whatever the eigenvalues are.
    """
    timed = (times[:, 0] >= 0) & (times[:, 0] < np.inf)
    times = np.where(timed, times[:, 0], 0.0)
    (count, side, _), q, longest = rates.shape, _generators(rates), times.max(initial=0) or 1.0
    defined = _has_rates(q * longest)
    q[~defined] = 0.0
    pace = np.maximum(_paces(q), 1 / max(longest, 1e-300))
    part, whole = np.modf(times * pace[which])
    part, terms = np.r_[part, np.ones(count)], _TERMS + side  # the last are exp(Q / m) itself
    poisson = np.cumprod(np.c_[np.exp(-part), part[:, None] / np.arange(1, terms)], axis=1, dtype=np.float64)
    mixing = _sparse(poisson, np.r_[which, :count][:, None] + count * np.arange(terms), terms * count)
    step, powers = np.eye(side) + q / pace[:, None, None], np.empty((terms, *q.shape), q.dtype)
    powers[0] = np.eye(side)
    for k in range(1, terms):
        np.matmul(powers[k - 1], step, out=powers[k])
    found, square = np.split(_mixed(mixing, powers.reshape(-1, side, side)), [len(which)])
    tape = []
    while whole.any():
        whole, bit = np.divmod(whole, 2)
        before = found[rows := np.flatnonzero(bit)]
        found[rows] = before @ square[which[rows]]
        tape.append((rows, before, square))
        square = square @ square
        square /= square.sum(axis=2, keepdims=True)  # which is 1, but for rounding that would double each time
    found[~(defined[which] & timed)] = np.nan

    def reverse(slopes: Array) -> Array:
        slopes, of_square = slopes.astype(q.dtype), np.zeros_like(q)
        for rows, before, square in reversed(tape):
            after = slopes[rows]
            of_square = (
                of_square @ _t(square) + _t(square) @ of_square + _summed(_t(before) @ after, which[rows], count)
            )
            slopes[rows] = after @ _t(square)[which[rows]]
        of_powers = _mixed(mixing.T, np.concatenate([slopes, of_square])).reshape(powers.shape)
        for k in range(terms - 2, 0, -1):
            of_powers[k] += of_powers[k + 1] @ _t(step)
        return _of_rates((_t(powers[:-1]) @ of_powers[1:]).sum(axis=0) / pace[:, None, None])

    return found, reverse


def stationary(tables: Array, which: Integers, _: Reals) -> tuple[Array, Reverse]:
    """[arguments, side]: the row p with p table = p and a sum of 1.

    It solves p (1 - Q / m) = 1, where Q = table - I, m is its greatest rate of leaving and 1 is all ones.
    """
    q = _generators(tables)
    pace = np.maximum(_paces(q), 1e-300)[:, None, None]
    systems, defined = 1 - q / pace, _has_rates(q)
    systems[~defined] = np.eye(q.shape[-1])
    defined &= np.linalg.cond(systems.real) < _SINGULAR
    systems[~defined] = np.eye(q.shape[-1])
    inverses = np.linalg.inv(systems)
    rows = inverses.sum(axis=1)

    def reverse(slopes: Array) -> Array:
        return _of_rates(rows[:, :, None] * _t(inverses @ _summed(slopes, which, len(q))[:, :, None]) / pace)

    return np.where(defined[:, None], np.where(rows.real > 0, rows, 0), np.nan)[which], reverse


def whitening(covariances: Array, which: Integers, present: Array) -> tuple[Array, Reverse]:
    """[arguments, side, 2 side + 1]: the inverse W of the Cholesky factor L, the log of its diagonal, and a table T.

    The entries that are `present` are factored first, so their rows of W whiten their own marginal. T is for EM, and
    has no derivative: a column of a present entry holds the coefficients of the regression on those, and a column of
    a missing one the covariance of the residuals.
    """
    side, present = covariances.shape[-1], present != 0
    order, along = np.argsort(~present, axis=1, kind="stable"), np.arange(side)
    places, given = np.argsort(order, axis=1), _permuted(covariances[which], order)
    rest, spread = (given + _t(given)) / 2, np.sqrt(given.real[:, along, along])
    low, w = np.zeros_like(rest), np.broadcast_to(np.eye(side, dtype=rest.dtype), rest.shape).copy()
    for k in range(side):  # Gaussian elimination, which takes the identity to W
        root = np.sqrt(np.where(rest[:, k, k].real > 0, rest[:, k, k], np.nan))[:, None]
        low[:, k:, k], w[:, k] = rest[:, k:, k] / root, w[:, k] / root
        rest[:, k + 1 :, k + 1 :] -= low[:, k + 1 :, k, None] * low[:, None, k + 1 :, k]
        w[:, k + 1 :] -= low[:, k + 1 :, k, None] * w[:, k, None]
    even = abs(given - _t(given)).real <= _ASYMMETRY * spread[:, :, None] * spread[:, None]
    defined = (np.isfinite(w) & even).all(axis=(1, 2))
    w[~defined] = np.eye(side)

    def reverse(slopes: Array) -> Array:
        """dW = -half(W dS W') W, where `half` keeps the lower triangle and half of the diagonal."""
        inner = _permuted(slopes[..., :side], order) @ _t(w)
        inner[:, along, along] += np.take_along_axis(slopes[..., side], order, 1)
        found = -_permuted(_t(w) @ (inner * (np.tri(side) - np.eye(side) / 2)) @ w, places)
        return _summed((found + _t(found)) / 2, which, len(covariances))

    first = np.take_along_axis(present, order, 1)[:, None]
    own, completing = _permuted(w, places), _permuted((low * first) @ w + (low * ~first) @ _t(low), places)
    values = np.concatenate([own, np.log(own[:, along, along, None]), completing], axis=2)
    values[~defined] = np.nan
    return values, reverse


def _generators(rates: Array) -> Array:
    """The rates with each diagonal entry replaced by minus the sum of the rest of its row."""
    off = np.where(diagonal := np.eye(rates.shape[-1], dtype=bool), 0, rates)
    return np.where(diagonal, -off.sum(axis=2, keepdims=True), off)


def _of_rates(slopes: Array) -> Array:
    """The reverse of `_generators`."""
    return np.asarray(slopes - slopes.diagonal(0, 1, 2)[:, :, None])


def _has_rates(q: Array) -> Flags:
    return np.asarray((np.isfinite(q) & ((q.real >= 0) | np.eye(q.shape[-1], dtype=bool))).all(axis=(1, 2)))


def _paces(q: Array) -> Reals:
    """The greatest rates of leaving."""
    return np.asarray(-q.real.diagonal(0, 1, 2).min(axis=1))


def _t(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


def _permuted(matrices: Array, order: Integers) -> Array:
    return np.asarray(matrices[np.arange(len(order))[:, None, None], order[:, :, None], order[:, None]])


def _sparse(values: Reals, columns: Integers, width: int) -> Any:
    """The matrix with those values in each row, at those columns."""
    from scipy.sparse import csr_array

    starts = np.arange(len(values) + 1) * values.shape[1]
    return csr_array((values.ravel(), columns.ravel(), starts), shape=(len(values), width))


def _mixed(mixing: Any, arrays: Array) -> Array:
    """A real sparse matrix times arrays along their first axis, without making it complex."""
    flat = np.ascontiguousarray(arrays).reshape(len(arrays), np.prod(arrays.shape[1:], dtype=int))
    return np.asarray(mixing @ flat.view(np.float64)).view(arrays.dtype).reshape(-1, *arrays.shape[1:])


def _summed(arrays: Array, which: Integers, count: int) -> Array:
    """For each matrix, the sum of those of its arguments."""
    return _mixed(_sparse(np.ones((len(which), 1)), which, count).T, arrays)
