"""Exact inference through the public calls: `python benchmarks/exact.py [networks] [chains] [uai]`.

It needs pyagrum and jax, and the reference data beside the checkout.
"""

import gzip
import json
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from harness import DATA, MODELS, best, one_core, row

import fgc


def network(name):
    """From evidence to all marginals. Neither side keeps a plan between calls; loading is not timed."""
    import pyagrum

    path = DATA / "bif" / f"{name}.bif.gz"
    reference = json.loads((DATA / "bif" / f"{name}.json").read_text())
    model, evidence = fgc.load(path), reference["evidence"]
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, f"{name}.bif")
        plain.write_bytes(gzip.decompress(path.read_bytes()))
        net = pyagrum.loadBN(str(plain))

    def theirs():
        engine = pyagrum.LazyPropagation(net)
        engine.setNumberOfThreads(1)
        engine.setEvidence(evidence)
        engine.makeInference()
        return [engine.posterior(node) for node in net.nodes()]

    def ours():
        result = model.given(evidence).marginals(method="exact", threads=1)
        return {variable: result[variable] for variable in reference["marginals"]}

    for variable, p in ours().items():
        np.testing.assert_allclose(p, [reference["marginals"][variable][s] for s in model.labels(variable)], atol=2e-6)
    mine, peer = best(ours, theirs)
    row(f"{name}: all marginals, over pyAgrum", peer / mine, 4, f"{mine * 1e3:.1f} ms against {peer * 1e3:.1f}")


def networks():
    with one_core():
        for name in ("andes", "pigs", "water"):
            network(name)


def chains():
    """1000 chains of 100; every call plans anew."""
    import baselines
    import jax

    jax.config.update("jax_enable_x64", True)
    model, rng, viterbi = fgc.load(MODELS / "chains.fg"), np.random.default_rng(0), baselines.jax_viterbi()
    with one_core():
        for states, target in ((2, 2), (32, 1.3), (128, 1)):
            scores = rng.normal(size=(1000, 100, states)), rng.normal(size=(states, states))
            posterior = model.given(U=scores[0], T=scores[1])
            ours, theirs = partial(posterior.marginals, threads=1), partial(baselines.chain_marginals, *scores)
            np.testing.assert_allclose(ours()["y"], theirs(), atol=1e-9)
            mine, peer, giving = best(ours, theirs, partial(model.given, U=scores[0], T=scores[1]))
            note = f"{mine * 1e3:.1f} ms against {peer * 1e3:.1f}; `given` takes {giving * 1e3:.1f} more"
            row(f"chains, K = {states}: marginals, over numpy", peer / mine, target, note)
            if states == 32:
                ours, theirs = partial(posterior.map, threads=1), partial(viterbi, *map(jax.numpy.asarray, scores))
                np.testing.assert_array_equal(ours()["y"], theirs())
                mine, peer = best(ours, lambda theirs=theirs: theirs().block_until_ready())
                row("chains, K = 32: MAP, over JAX", peer / mine, 3, f"{mine * 1e3:.1f} ms against {peer * 1e3:.1f}")


def uai():
    """Planning is timed. The ratio is that of two cores to one."""
    for name in ("Grids_11", "DBN_11", "Pedigree_12", "Grids_15", "linkage_11", "ObjectDetection_13"):
        posterior = fgc.load(DATA / "uai" / f"{name}.uai.gz").given(DATA / "uai" / f"{name}.uai.evid")
        calls = [partial(posterior.marginals, method="exact", threads=threads) for threads in (1, 2)]
        one, two = best(*calls, repeats=3)
        tracemalloc.start()
        calls[0]()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        entries = posterior.plan(method="exact").exact.analysis.entries
        rates = f"{entries / one / 1e6:.0f} and {entries / two / 1e6:.0f} million entries a second"
        row(
            f"{name}: all marginals, two cores over one",
            one / two,
            note=f"{one:.3f} s, {two:.3f} s, {peak / 2**20:.0f} MB, {rates}",
        )


if __name__ == "__main__":
    for group in (networks, chains, uai):
        if group.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            group()
