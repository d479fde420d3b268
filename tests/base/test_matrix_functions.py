"""Functions of matrices against closed forms and SciPy, and their derivatives against differences."""

import numpy as np
import pytest
from scipy import linalg, stats

from fgc.base.matrix_functions import stationary, transitions, whitening


def exponentials(rates, times):
    return transitions(np.array([rates], float), np.zeros(len(times), int), np.array(times, float)[:, None])[0]


def test_the_exponential_is_scipy_s():
    random = np.random.default_rng(0)
    rates, which, times = random.gamma(0.5, size=(3, 5, 5)), random.integers(3, size=20), random.gamma(0.3, 9, (20, 1))
    rates[1, 2], rates[2], times[0] = 0, 0, 0
    q = rates - np.eye(5) * rates.sum(axis=2, keepdims=True)
    expected = linalg.expm(q[which] * times[:, None])
    np.testing.assert_allclose(transitions(rates, which, times)[0], expected, 1e-11, 1e-15)


def test_equal_eigenvalues_give_poisson_counts_to_all_digits():
    times = np.array([1e-9, 0.3, 7.0, 150.0])
    found = exponentials(2 * np.eye(12, k=1), times)[:, 0]
    np.testing.assert_allclose(found[:, :-1], stats.poisson.pmf(np.arange(11), 2 * times[:, None]), 1e-11)
    np.testing.assert_allclose(found[:, -1], stats.poisson.sf(10, 2 * times), 1e-11)


@pytest.mark.parametrize("fast", [1e3, 1e9, 1e15])
def test_stiff_rates(fast):
    slow, times = 1e-3, np.array([1e-2, 1.0, 5e3])
    found = exponentials([[0, fast, 0], [0, 0, slow], [0, 0, 0]], times)
    between = fast / (fast - slow) * (np.exp(-slow * times) - np.exp(-fast * times))
    np.testing.assert_allclose(found[:, 0, 1], between, 1e-11)
    np.testing.assert_allclose(found[:, 1, 2], -np.expm1(-slow * times), 1e-11)


def test_a_time_out_of_range_has_no_value_and_spoils_no_other():
    found = exponentials([[0, 1], [0, 0]], [np.inf, np.nan, -1, 2])[:, 0, 0]
    np.testing.assert_allclose(found, [np.nan, np.nan, np.nan, np.exp(-2)])


def test_the_stationary_row():
    tables = np.array([[[1 - 1e-12, 1e-12], [3e-12, 1 - 3e-12]], [[0, 1], [1, 0]], [[0.5, 0.5], [0, 1]], np.eye(2)])
    found = stationary(tables, np.arange(4), np.zeros((4, 1)))[0]
    np.testing.assert_allclose(found, [[0.75, 0.25], [0.5, 0.5], [0, 1], [np.nan, np.nan]], 1e-13)


def test_only_a_matrix_out_of_the_domain_has_no_values():
    matrices, which, ones = np.array([[[2, -1], [-1, 2]], [[1, 2], [2, 1]], [[2, 1], [0, 2]]], float), [0, 1, 2], (3, 2)
    assert np.isnan(transitions(matrices, np.array(which), np.ones(ones))[0][:, 0, 0]).tolist() == [True, False, False]
    assert np.isnan(whitening(matrices, np.array(which), np.ones(ones))[0][:, 0, 0]).tolist() == [False, True, True]


@pytest.mark.parametrize("function", [transitions, stationary, whitening])
def test_both_derivatives(function):
    random, which = np.random.default_rng(1), np.array([0, 1, 1, 0, 1])
    matrices, change = (each + each.mT * (function is whitening) for each in random.random((2, 2, 4, 4)))
    matrices += 4 * np.eye(4)
    keys = random.random((5, 4)) < 0.6 if function is whitening else random.gamma(1, size=(5, 1))
    (values, reverse), (stepped, curved), (above, ahead), (below, behind) = (
        function(matrices + step * change, which, keys) for step in (0, 1e-30j, 1e-6, -1e-6)
    )
    slopes = random.normal(size=values.shape)
    slopes[..., 5:] = 0
    np.testing.assert_allclose(stepped.imag * 1e30, (above - below) / 2e-6, 1e-6, 1e-9)
    np.testing.assert_allclose((reverse(slopes) * change).sum(), (stepped.imag * 1e30 * slopes).sum(), 1e-10)
    np.testing.assert_allclose(curved(slopes + 0j).imag * 1e30, (ahead(slopes) - behind(slopes)) / 2e-6, 1e-5, 1e-8)
