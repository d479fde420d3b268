import numpy as np

from fgc.base.arrays import binned


def test_sums_by_bin_are_reals_even_of_no_values():
    np.testing.assert_array_equal(binned(np.array([2, 0, 2]), np.array([0.5, 1.0, 0.25]), 4), [1, 0, 0.75, 0])
    sums = binned(np.zeros(0, np.int32), np.zeros(0), 2)
    sums += 0.5  # which integers would refuse
    np.testing.assert_array_equal(sums, [0.5, 0.5])
