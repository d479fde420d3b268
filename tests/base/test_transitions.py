"""The products of dense transitions, against numpy, for every size of block."""

import numpy as np
import pytest

from fgc.base.jit import kernel
from fgc.base.transitions import add_product, max_sum, smooth, sum_product

pytestmark = pytest.mark.kernels


@kernel
def products(sums, more, best, a, b, pitch, rows, inner, columns):
    sum_product(sums, pitch, a, 1, rows, b, columns, rows, inner, columns)
    add_product(more, pitch, a, 1, rows, b, columns, rows, inner, columns)
    max_sum(best, pitch, a, 1, rows, b, columns, rows, inner, columns)


@kernel
def step_back(back, alpha, table, ratio, count):
    smooth(back, alpha, 2, table, ratio, count)


def spared(array):
    return np.append(array, np.full(8, np.nan))


@pytest.mark.parametrize("columns", [1, 8, 9, 22, 32, 33, 70])
def test_products(columns):
    random, pitch = np.random.default_rng(columns), columns + 8
    for rows, inner in ((1, 5), (3, 1), (4, 22), (11, 7)):
        a, b, found = random.normal(size=(inner, rows)), random.normal(size=(inner, columns)), np.ones((3, rows, pitch))
        products(*found.reshape(3, -1), a.ravel(), spared(b), pitch, rows, inner, columns)
        expected = a.T @ b, a.T @ b + 1, (a[:, :, None] + b[:, None]).max(axis=0)
        np.testing.assert_allclose(found[..., :columns], expected, atol=1e-13)


@pytest.mark.parametrize("count", [1, 8, 9, 22])
def test_a_step_back_leaves_the_beliefs_in_the_table(count):
    random = np.random.default_rng(count)
    alpha, table, ratio = random.random(2 * count), random.random((count, count)), random.random(count)
    back, beliefs = np.zeros(count), spared(table)
    step_back(back, alpha, beliefs, spared(ratio), count)
    np.testing.assert_allclose(back, table @ ratio)
    np.testing.assert_allclose(beliefs, spared(table * np.outer(alpha[::2], ratio)))
