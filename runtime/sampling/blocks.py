"""Blocked Gibbs: all the variables of a block are drawn together given the rest, by bucket elimination in the lanes.

Each variable v of a block has a bucket, whose table is over v and its separator S. Going up,

    score(S, v) = own(v) + its factors + its children's messages
    message(S)  = log of the sum over v of exp(beta * score(S, v)), over beta

and the table is left holding p(v | S). Going down, v is drawn given its separator's draws, and
p(S, v) = p(S) p(v | S) gives v's marginal given all that is outside the block, and its children's p(S).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import Array
from fgc.base.jit import inline
from fgc.runtime.sampling.scores import Scores


class Blocks(NamedTuple):
    start: Array


@inline
def sweep_blocks(scores, blocks, sweep, states, beta, floor, random, work, live, marginals) -> None:
    pass
