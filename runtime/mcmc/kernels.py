"""Which MCMC kernel suits a problem, and what its sweeps cost."""

from __future__ import annotations

import math

from fgc.base.errors import OptionError
from fgc.compiler.problem import Problem
from fgc.runtime.core.factors import constrained
from fgc.runtime.core.options import Options
from fgc.runtime.mcmc import gibbs
from fgc.runtime.mcmc.gibbs import Gibbs
from fgc.runtime.mcmc.kernel import AnnealingKernel
from fgc.runtime.mcmc.metropolis import Metropolis
from fgc.runtime.mcmc.metropolis_wiring import Neighbourhood
from fgc.runtime.mcmc.swendsen_wang import SwendsenWang, cluster_seconds

_BLOCK_WIDTH = 10  # log2 of the entries of a block's tables
_PLANNING_SHARE = 0.15  # of the time, for finding the blocks


def kernel_for(problem: Problem, options: Options, *, clusters: bool = False) -> AnnealingKernel:
    """The MCMC kernel for a problem.

    Unless told otherwise, Gibbs sampling takes blocks under hard constraints, which can bar every single move.
    """
    if clusters and problem.circuit is not None:
        raise OptionError("cluster moves cannot take a global factor", hint='use `method="gibbs"` or `"tempering"`')
    if clusters:
        return SwendsenWang(problem, options.seed, options.memory)
    if problem.circuit is not None:
        return Metropolis(problem, options.seed, options.memory)
    blocked = options.blocks == "trees" or (options.blocks == "auto" and constrained(problem.graph, problem.theta))
    planning = math.inf if options.sweeps else _PLANNING_SHARE * options.time
    return Gibbs(problem, options.seed, options.memory, width=_BLOCK_WIDTH if blocked else 0, planning=planning)


def seconds_per_sweep(problem: Problem, memory: int, chains: int | None = None, *, clusters: bool = False) -> float:
    """The time of one sweep of so many chains, by default the kernel's own number, on one core."""
    if problem.circuit is not None:
        return (chains or Metropolis.chains) * Neighbourhood(problem, memory).seconds
    seconds = gibbs.seconds_per_sweep(problem.graph) + (cluster_seconds(problem.graph) if clusters else 0.0)
    return -(-(chains or Gibbs.chains) // Gibbs.lanes) * seconds
