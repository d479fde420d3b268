"""The MCMC drivers on a graph or a problem, for tests below the level of queries."""

import numpy as np

from fgc.base.team import Team
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Want
from fgc.runtime.core.options import Options
from fgc.runtime.mcmc.driver import MarkovChains
from fgc.runtime.mcmc.gibbs import Gibbs
from fgc.runtime.mcmc.metropolis import Metropolis
from fgc.runtime.queries import planner


def gibbs(graph, theta, seed, team, *, width=0, memory=np.inf, **options):
    return MarkovChains(Gibbs(Problem(graph, theta), seed, memory, width=width), team, **options)


def metropolis(problem, seed, team, *, memory, **options):
    return MarkovChains(Metropolis(problem, seed, memory), team, **options)


def solve(problem, method, goal, team=None, start=None, **options):
    """One method's own answer, without the bounds and repairs that a query adds."""
    problem, want = problem if isinstance(problem, Problem) else Problem(*problem), Want(goal, start=start)
    options = Options(**options)
    return planner.engine(problem, want, options, method).solve(problem.theta, want, Budget(options, team or Team(1)))
