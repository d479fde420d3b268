import numba
import numpy as np
import pytest

from fgc.base import scalars, simd
from fgc.base.jit import kernel

pytestmark = pytest.mark.kernels


@kernel
def decays_and_logs(x, decays, y, logs):
    for at in range(0, len(x), simd.LANES):
        simd.store_first(decays, at, len(x) - at, simd.decay(simd.load_first(x, at, len(x) - at, 0)))
    for k in range(len(y)):
        logs[k] = scalars.log1p(y[k])


def test_decay_and_log1p_are_as_exact_as_their_arguments():
    x = np.append(-np.geomspace(1e-20, 700, 2000), [0, -710, -1e308, -np.inf, np.nan])
    y = np.concatenate([np.geomspace(1e-300, 1e308, 2000), -np.geomspace(1e-20, 2, 2000), [0, -1, np.inf, np.nan]])
    decays_and_logs(x, decays := np.empty(len(x)), y, logs := np.empty(len(y)))
    assert (abs(decays[:-5] / np.exp(x[:-5]) - 1) < 3e-16 - 1.2e-16 * x[:-5]).all()
    np.testing.assert_array_equal(decays[-5:], [1, 0, 0, 0, np.nan])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(logs, np.log1p(y), rtol=1e-15)


@kernel
def elementwise(x, exps, logs, mixed):
    for at in range(0, len(x), simd.LANES):
        lanes = simd.load_first(x, at, len(x) - at, 0)
        simd.store_first(exps, at, len(x) - at, simd.exp(lanes))
        simd.store_first(logs, at, len(x) - at, simd.log(simd.maximum(lanes, 0)))
        simd.store_first(mixed, at, len(x) - at, simd.select((lanes > 1) & ~(lanes > 5), -lanes, 2 * lanes + 1))


@pytest.mark.parametrize(("dtype", "reach", "error"), [(np.float32, 80, 4e-7), (np.float64, 700, 1e-15)])
def test_lanes_agree_with_numpy(dtype, reach, error):
    x = np.append(np.random.default_rng(0).uniform(-reach, reach, 1001), [0, 1, 3, -np.inf]).astype(dtype)
    exps, logs, mixed = (np.full(len(x) + 1, 7, dtype) for _ in range(3))
    elementwise(x, exps, logs, mixed)
    np.testing.assert_allclose(exps[:-1], np.exp(x.astype(float)), rtol=error)
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(logs[:-1], np.log(np.maximum(x.astype(float), 0)), rtol=error, atol=error)
    np.testing.assert_allclose(mixed[:-1], np.where((x > 1) & (x <= 5), -x, 2 * x + 1), rtol=error)
    assert exps[-1] == logs[-1] == mixed[-1] == 7


@kernel
def across(table, indices, flag):
    simd.prefetch(table, 0)
    lanes = simd.gather(table, 1, simd.load(indices, 0))
    doubled = simd.convert(simd.convert(simd.load(indices, 0), np.uint32) << 1, np.float64)
    extremes = simd.lane_max(lanes), simd.lane_min(lanes)
    return simd.lane_sum(lanes + doubled), extremes, simd.any_lane(lanes < 0), simd.stopped(flag)


def test_reductions_across_lanes():
    table, indices = np.arange(40.0) ** 2, np.arange(16, dtype=np.int8)[::-1].copy()
    expected = (table[1:17].sum() + 240, (256.0, 1.0), False, True)
    assert across(table, indices, np.ones(1, np.uint8)) == expected


@kernel
def copied(source, at, target, to, count):
    simd.store_first(target, to, count, simd.load(source, at))


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="NUMBA_BOUNDSCHECK is not set")
@pytest.mark.parametrize(("at", "to", "count"), [(5, 0, 1), (-1, 0, 1), (0, 2, 3), (0, -1, 1)])
def test_vectors_are_checked_for_bounds(at, to, count):
    source, target = np.ones(simd.LANES + 4), np.zeros(4)
    copied(source, 4, target, 2, 2)
    with pytest.raises(IndexError):
        copied(source, at, target, to, count)
    assert target.tolist() == [0, 0, 1, 1]
