"""The GPU engines against JAX on the same card, with the data already there. It needs a build of JAX for CUDA.

A query takes its data from the host, so those rows call the engines. A share of bandwidth is the least traffic that
the work needs, over what a copy within the device's memory reaches. The last rows are whole queries, beside the CPU.
"""

import os

import numpy as np
from harness import MODELS, best, row, run

import fgc
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import analyse
from fgc.compiler.problem import Problem
from fgc.runtime import cuda
from fgc.runtime.core.options import Options
from fgc.runtime.mcmc.driver import MarkovChains

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numba.cuda
from baselines import arrays as baselines

from fgc.runtime.cuda.chains import GPUChains
from fgc.runtime.cuda.gibbs import GPUGibbs
from fgc.runtime.cuda.variational import GPUBeliefPropagation
from fgc.runtime.cuda.wiring import WiredGraph

COUPLING, CHAINS, TEAM, RNG = 0.8, 16, Team(1), np.random.default_rng(0)


def sampler(graph, theta, seed, team, chains, **options):
    return MarkovChains(GPUGibbs(Problem(graph, theta), seed, chains=chains), team, **options)


def grounded(model, **data):
    problem = fgc.load(MODELS / model).given(**data)._grounded().problem(Options())
    return problem.graph, numba.cuda.to_device(problem.theta)


def copy_rate(count=2**27):
    """Bytes read and written in a second."""
    source, target = numba.cuda.device_array(count), numba.cuda.device_array(count)
    [seconds] = best(lambda: (target.copy_to_device(source), numba.cuda.synchronize()))
    return 16 * count / seconds


def compare(work, ours, peer, target, count, unit, traffic, rate):
    mine, theirs = best(ours, lambda: jax.block_until_ready(peer()))
    rates = f"{count / mine / 1e6:,.0f} against {count / theirs / 1e6:,.0f} million {unit} a second"
    row(work, theirs / mine, target, f"{rates}; {count * traffic / mine / rate:.0%} of the bandwidth")


def gibbs(rate, side, states, sweeps=500):
    unary = RNG.normal(size=(side, side, states))
    engine = sampler(*grounded("potts.fg", U=unary), 0, TEAM, chains=CHAINS)
    peer, array = baselines.jax_grid_gibbs(sweeps, CHAINS), jax.device_put(np.float32(unary))
    work, updates = f"Gibbs, {side}x{side}, K={states}, over jax_grid_gibbs", sweeps * CHAINS * side**2
    traffic = (states * (4 + 12) + 32) / CHAINS  # states read and written, own scores and their sums, and four edges
    compare(work, lambda: engine.run(sweeps, TEAM), lambda: peer(array, COUPLING), 3, updates, "updates", traffic, rate)


def propagation(rate, side, states, iterations=100):
    unary = RNG.normal(size=(side, side, states))
    graph, theta = grounded("potts.fg", U=unary)
    engine, peer = GPUBeliefPropagation(WiredGraph(graph)), baselines.jax_grid_bp(iterations)
    arrays = jax.device_put((np.float32(unary), np.float32(COUPLING * np.eye(states))))
    work, messages = f"BP, {side}x{side}, K={states}, over jax_grid_bp", iterations * len(graph.var)
    calls = (lambda: engine.run(theta, iterations, 0, TEAM), lambda: peer(*arrays))
    compare(work, *calls, 1.5, messages, "messages", 12 * states, rate)


def chains(rate, batch, length, states):
    jax.config.update("jax_enable_x64", True)
    unary, transition = RNG.normal(size=(batch, length, states)), RNG.normal(size=(states, states))
    graph, theta = grounded("chains.fg", U=unary, T=transition)
    engine, mu = GPUChains(analyse(graph)), numba.cuda.to_device(np.zeros(theta.size))
    peer, arrays = baselines.jax_chain_marginals(), jax.device_put((unary, transition))
    work = f"{batch:,} chains of {length}, K={states}, over jax_chain_marginals"
    calls = (lambda: engine.gradient(theta, mu, np.ones(1), TEAM, tables=False), lambda: peer(*arrays))
    compare(work, *calls, 2, batch * length, "positions", 16 * states, rate)


def whole(what, model, data, **options):
    """A whole query, from arrays on the host, over the same on all the host's cores."""
    loaded = fgc.load(MODELS / model)
    calls = (
        lambda device=device: loaded.given(**data).marginals(device=device, **options) for device in ("cuda", "cpu")
    )
    mine, theirs = best(*calls, repeats=1)
    row(f"{what}, over {os.cpu_count()} cores", theirs / mine, note=f"{mine:.2f} s against {theirs:.2f} s")


def engines():
    rate = copy_rate()
    print(f"{jax.devices()[0].device_kind}, which copies {rate / 1e9:,.0f} GB a second")
    gibbs(rate, 2048, 2)
    gibbs(rate, 2048, 8)
    propagation(rate, 1024, 8)
    chains(rate, 10_000, 100, 32)


def queries():
    small, large = ({"U": RNG.normal(size=(side, side, 8))} for side in (512, 1024))
    batch = {"U": RNG.normal(size=(10_000, 100, 32)), "T": RNG.normal(size=(32, 32))}
    whole("200 sweeps of 256 chains, 512x512, K=8", "potts.fg", small, method="gibbs", sweeps=200, chains=256, seed=0)
    whole("the default BP, 1024x1024, K=8", "potts.fg", large, method="bp")
    whole("500 iterations of it", "potts.fg", large, method="bp", iterations=500, tol=0)
    whole("10,000 chains of 100, K=32", "chains.fg", batch)


def tensors():
    from pytorch import compare

    compare(
        "PyTorch, 1,024 x 200, K=32, over pytorch-crf on the card", 40, 1, states=32, shape=(1024, 200), where="cuda"
    )
    compare("32 x 50, K=17", 10, 10, where="cuda")
    compare('the same tensors, with device="cpu"', 10, 10, where="cuda", device="cpu")


def main():
    try:
        cuda.require_gpu()
    except fgc.Error as error:
        raise SystemExit(str(error)) from None
    if jax.default_backend() != "gpu":
        raise SystemExit("JAX does not see the GPU")
    run(engines, queries, tensors)


if __name__ == "__main__":
    main()
