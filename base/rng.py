"""Random numbers for kernels, from state that the caller holds, so that an answer does not depend on threads.

A scalar stream is SplitMix64 (Steele, Lea and Flood): one uint64. A lane stream is xoshiro128+ (Blackman and Vigna)
in every lane: four vectors of uint32. A stream is named by a seed and a key of small integers, such as a chain's
number, and streams of different names are independent.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fgc.base.arrays import Unsigned32, Unsigned64
from fgc.base.jit import inline
from fgc.base.simd import LANES, aligned, convert, load, store


def streams(seed: int, count: int, *key: int) -> Unsigned64:
    """[count]: scalar streams. The first ones are the same whatever the count."""
    return np.random.SeedSequence(seed, spawn_key=key).generate_state(count, np.uint64).view(np.uint64)


def lane_stream(seed: int, *key: int) -> Unsigned32:
    """[4 * LANES]: the state of a random stream for each lane."""
    state = aligned(4 * LANES, np.uint32)
    state[:] = np.random.SeedSequence(seed, spawn_key=key).generate_state(4 * LANES, np.uint32)
    return state


@inline
def uniform(state: Unsigned64, stream: int) -> float:
    """A float64 strictly between 0 and 1. Threads should not advance neighbouring streams of one array."""
    bits = state[stream] + np.uint64(0x9E3779B97F4A7C15)
    state[stream] = bits
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (float(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(12))) + 0.5) * 2.0**-52


@inline
def below(state: Unsigned64, stream: int, count: int) -> int:
    """One of 0..count - 1."""
    return int(uniform(state, stream) * count)


@inline
def lane_uniform(state: Unsigned32) -> Any:
    """A float32 strictly between 0 and 1 in every lane, so `u * total < total`."""
    a, b, c, d = load(state, 0), load(state, LANES), load(state, 2 * LANES), load(state, 3 * LANES)
    odd = convert(((a + d) >> 8) | 1, np.int32)
    c, d = c ^ a, d ^ b
    store(state, 0, a ^ d)
    store(state, LANES, b ^ c)
    store(state, 2 * LANES, c ^ (b << 9))
    store(state, 3 * LANES, (d << 11) | (d >> 21))
    return convert(odd, np.float32) * 2.0**-24
