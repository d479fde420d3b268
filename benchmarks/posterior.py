"""Posterior draws of a Gaussian HMM's weights, beside NumPyro with a hand-written forward algorithm.

Each side goes from the model's text to 4 x 1,000 draws on one core, compiling the model on the way, and then does so
again. NumPyro's chains start at the quantiles of the data, so that they agree on the order of the states. The figure
is the least bulk ESS of any weight, for each second of processor time.
"""

import os
import tempfile
import time

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from harness import MODELS, one_core, row
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_value

import fgc

numpyro.enable_x64()
TEXT = (MODELS / "gaussian_hmm.fg").read_text()
K, STEPS, CHAINS, WARMUP, DRAWS = 3, 2000, 4, 500, 1000


def series():
    random, states = np.random.default_rng(0), [0]
    for _ in range(STEPS - 1):
        states.append(random.choice(K, p=0.05 + 0.85 * np.eye(K)[states[-1]]))
    return random.normal(np.array([-2, 0, 3])[states], np.array([0.7, 1, 1.3])[states])


def forward(x):
    """With scaled probabilities, which is faster than logsumexp in the loop."""
    start = numpyro.sample("start", dist.Dirichlet(jnp.ones(K)))
    move = numpyro.sample("move", dist.Dirichlet(jnp.full((K, K), 2.0)).to_event(1))
    mean = numpyro.sample("mean", dist.Normal(jnp.zeros(K), 5).to_event(1))
    sd = numpyro.sample("sd", dist.LogNormal(jnp.zeros(K), 1).to_event(1))
    scores = dist.Normal(mean, sd).log_prob(x[:, None])
    peak = jax.lax.stop_gradient(scores.max(axis=1, keepdims=True))

    def step(ahead, emitted):
        joint = ahead * emitted
        return (joint[:, None] * move).sum(axis=0) / joint.sum(), joint.sum()

    numpyro.factor("x", jnp.log(jax.lax.scan(step, start, jnp.exp(scores - peak))[1]).sum() + peak.sum())


def measured(draw):
    """(effective draws a second, seconds, the posterior means)."""
    began = time.process_time()
    draws = {name: np.asarray(values) for name, values in draw().items()}
    seconds = time.process_time() - began
    columns = np.concatenate([draws[name].reshape(CHAINS, DRAWS, -1) for name in ("move", "mean", "sd", "start")], 2)
    ess = min(float(arviz.ess(column)) for column in np.moveaxis(columns, 2, 0))
    return ess / seconds, seconds, columns.mean(axis=(0, 1))


def main():
    x = series()
    # fgc's own kernels are compiled once for each installation, so another model loads them.
    other = fgc.compile(
        TEXT.replace("normal(mean[z[t]]", "normal(2 * mean[z[t]]").replace(" normal(0,", " student_t(4, 0,")
    )
    other.sample_weights({"x": x[:200]}, chains=1, draws=400, warmup=200, seed=0)
    first = init_to_value(values={"mean": jnp.quantile(x, jnp.arange(0.5, K) / K), "sd": jnp.ones(K)})
    settings = {"num_chains": CHAINS, "chain_method": "sequential", "progress_bar": False}
    peer = MCMC(NUTS(forward, init_strategy=first), num_warmup=WARMUP, num_samples=DRAWS, **settings)

    def theirs():
        peer.run(jax.random.key(1), x)
        return peer.get_samples(group_by_chain=True)

    def ours():
        return fgc.compile(TEXT).sample_weights({"x": x}, draws=DRAWS, warmup=WARMUP, chains=CHAINS, seed=1, threads=1)

    with one_core(), tempfile.TemporaryDirectory() as os.environ["FGC_CACHE_DIR"]:
        for work, target in (("from the model's text", 5), ("a second time", 10)):
            (rate, seconds, means), (peer_rate, peer_seconds, peer_means) = measured(ours), measured(theirs)
            np.testing.assert_allclose(means, peer_means, atol=0.03)
            note = f"{rate:.0f} a second in {seconds:.1f} s; NumPyro {peer_rate:.0f} in {peer_seconds:.1f} s"
            row(f"effective draws of a Gaussian HMM, {work}", rate / peer_rate, target, note)


if __name__ == "__main__":
    main()
