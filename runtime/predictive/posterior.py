"""What each draw of the weights says of the examples: their log likelihoods, and replicates of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fgc.base.arrays import Array, Reals
from fgc.base.team import progress
from fgc.compiler.batch import Batch
from fgc.compiler.emit.compiled import Compiled
from fgc.runtime.core.options import Options
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.learning.prediction import Predictor
from fgc.runtime.predictive.simulation import Simulator


def observed(compiled: Compiled, batch: Batch) -> dict[str, Array]:
    """The cells of each variable that the examples give, end to end: numbers or positions of labels, NaN in a gap."""
    given = {name: batch.columns[name].values for name in compiled.program.random_variables if name in batch.columns}
    return {
        name: np.where(cells < 0, np.nan, cells) if cells.dtype.kind == "i" and cells.min(initial=0) < 0 else cells
        for name, cells in given.items()
    }


def log_likelihoods(compiled: Compiled, draws: Sequence[Parameters], batch: Batch, options: Options) -> Reals:
    """[draws, examples]: the log likelihood of each example under each draw of the weights."""
    predictor, found = Predictor(compiled, draws[0]), np.empty((len(draws), batch.count))
    with progress("log likelihoods", len(draws)) as advance:
        for row, each in zip(found, draws, strict=True):
            row[:] = -predictor.at(each).losses(batch, None, options)
            advance(1)
    return found


def replicates(compiled: Compiled, draws: Sequence[Parameters], batch: Batch, options: Options) -> dict[str, Array]:
    """What `observed` gives, with an axis of draws before it. Each simulates the examples anew, gaps kept."""
    simulator, found = Simulator(compiled, draws[0], batch, options), []
    with progress("replicates", len(draws)) as advance:
        for each, seed in zip(draws, np.random.SeedSequence(options.seed).generate_state(len(draws)), strict=True):
            found.append(observed(compiled, simulator.with_gaps(simulator.complete(each, int(seed))[0])))
            advance(1)
    return {name: np.stack([each[name] for each in found]) for name in found[0]}
