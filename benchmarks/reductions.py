"""The default answer for a parity-check code and for a factorial HMM, from the arrays, in times a plain loop's."""

import numpy as np
from baselines.reductions import codewords, factorial_smoother, sum_product
from harness import MODELS, best, one_core, row, run

import fgc


def compare(work, ours, loop, target):
    mine, theirs = best(ours, loop, repeats=3)
    verdict = "right" if np.allclose(np.asarray(ours(), float), loop(), rtol=0, atol=1e-8) else "WRONG"
    row(work, mine / theirs, target, f"{1e3 * mine:.1f} ms against {1e3 * theirs:.1f}; {verdict}", at_most=True)


def decode(n, frames=3, noise=0.78):
    model, random = fgc.load(MODELS / "ldpc.fg"), np.random.default_rng(0)
    bit = np.concatenate([random.permutation(n).reshape(-1, 6) for _ in range(3)])
    code = {"check": np.arange(bit.size) // 6, "bit": bit.ravel(), "checks": len(bit)}
    sent = codewords(bit, n, frames, random) if n < 2000 else np.zeros((frames, n))
    llr = 2 * (1 - 2 * sent + noise * random.normal(size=sent.shape)) / noise**2
    compare(
        f"MAP of {frames} frames of a (3, 6) Gallager code of {n:,} bits",
        lambda: [model.given(code, llr=each).map()["x"] for each in llr],
        lambda: [sum_product(bit, each) for each in llr],
        10,
    )


def ldpc():
    for n in (1200, 12_000):
        decode(n)


def factorial(n=2000, chains=8):
    model, random = fgc.load(MODELS / "factorial.fg"), np.random.default_rng(0)
    power, bits = random.uniform(0.5, 5, chains), (np.arange(2**chains)[:, None] >> np.arange(chains)) & 1
    meter = np.cumsum(random.random((n, chains)) < 0.05, 0) % 2 @ power + 0.3 * random.normal(size=n)
    compare(
        f"marginals of a factorial HMM, {chains} chains of {n:,}",
        lambda: model.given(power=power, meter=meter).marginals()["on"][..., 1],
        lambda: factorial_smoother(meter, bits @ power, chains) @ bits,
        3,
    )


if __name__ == "__main__":
    with one_core():
        run(ldpc, factorial)
