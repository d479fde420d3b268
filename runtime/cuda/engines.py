"""The CPU's engines with the GPU's kernels inside. The most accurate one that applies is taken, whatever it costs."""

from __future__ import annotations

import functools

from fgc.base.errors import LimitError
from fgc.compiler.analysis.elimination import analyse
from fgc.compiler.analysis.linear_chains import shared_table
from fgc.compiler.plan import Cost, Method
from fgc.compiler.problem import Problem, TabularForm
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Want
from fgc.runtime.cuda import chains, gibbs, variational
from fgc.runtime.cuda.wiring import WiredGraph
from fgc.runtime.exact.select import ExactInference, Selection, refused
from fgc.runtime.mcmc.estimator import MCMC
from fgc.runtime.mcmc.kernel import Kernel
from fgc.runtime.variational.engines import LoopyBP, M, MeanFieldInference, Messages, Product, Restarted

_REASON = "on a GPU this is the most accurate of the others"
_ORDERING_SECONDS = 0.01  # no order is of use here


class ExactOnGPU(ExactInference):
    def select(self, budget: Budget) -> Selection:
        form = TabularForm(self.problem.graph)
        analysis = analyse(form.graph, seconds=_ORDERING_SECONDS, memory=budget.options.memory)
        if self.want.goal not in self.method.goals or not shared_table(form.graph):
            message = "on a GPU exact inference takes only chains, and gives only marginals, log Z and MAP states"
            return refused(form, LimitError(message, hint='set `device` to "cpu"'), analysis)
        return Selection(form, 0.0, lambda: chains.GPUChains(analysis), analysis)  # type: ignore[arg-type, return-value]


class MCMCOnGPU(MCMC):
    def cost(self, budget: Budget) -> Cost:
        return super().cost(budget)._replace(favoured=_REASON)

    def kernel(self, problem: Problem, budget: Budget) -> Kernel:
        return gibbs.GPUGibbs(problem, budget.options.seed, budget.options.memory, budget.options.chains)


class _MessagesOnGPU(Restarted[M]):
    """A message-passing engine on a GPU, whose iterations share one layout of the graph."""

    gain = 20  # of a modest card

    def __init__(self, method: Method, problem: Problem, want: Want) -> None:
        super().__init__(method, problem, want)
        self.wired = functools.lru_cache(1)(WiredGraph)


class LoopyBPOnGPU(_MessagesOnGPU[Messages], LoopyBP):
    def cost(self, budget: Budget) -> Cost:
        return super().cost(budget)._replace(favoured=_REASON)

    def build(self, problem: Problem, budget: Budget, maximum: bool = False) -> Messages:
        return variational.GPUBeliefPropagation(self.wired(problem.graph, budget.options.memory), maximum)


class MeanFieldOnGPU(_MessagesOnGPU[Product], MeanFieldInference):
    def build(self, problem: Problem, budget: Budget) -> Product:
        return variational.GPUMeanField(self.wired(problem.graph, budget.options.memory), budget.options.memory)
