"""EM and whole fits of hidden-state models, beside hmmlearn, statsmodels, pyAgrum and scikit-learn.

python benchmarks/em.py [hmms] [nile] [hamilton] [alarm] [mixture]
"""

import gzip
import logging
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import MODELS, best, one_core, public, row, run

import fgc

FEW, MANY = 1, 5  # iterations: the difference of two fits leaves out reading and set-up
OURS = 21  # in the place of MANY, since a few of fgc's iterations are lost in the noise of its set-up
TARGETS = {("Gaussian", 2): 7, ("Gaussian", 8): 4}
RANDOM = np.random.default_rng(0)
CHAIN = """
const K = 2
size n
var z[n]: K
simplex weight start[K], move[K, K]
factor: z[0] ~ categorical(start)
factor for t: z[t+1] ~ categorical(move[z[t]])
"""
EMISSIONS = {
    "categorical": "var x[n]: 20\nsimplex weight emit[K, 20]\nfactor for t: x[t] ~ categorical(emit[z[t]])",
    "Gaussian": "var x[n]: real\nweight mean[K], sd[K] > 0\nfactor for t: x[t] ~ normal(mean[z[t]], sd[z[t]])",
}


def compare(work, ours, theirs, target, repeats=2):
    """Each is a fit, as a function of its number of iterations."""
    with one_core():
        seconds = best(*(map(partial, (ours, ours, theirs, theirs), (FEW, OURS, FEW, MANY))), repeats=repeats)
    mine, peer = np.diff(np.reshape(seconds, (2, 2)))[:, 0] / (OURS - FEW, MANY - FEW)
    row(work, peer / mine, target, f"{mine * 1e3:.1f} ms against {peer * 1e3:.1f}")


def steps(model, examples):
    """A warm start, so that only EM is timed."""
    started = model.fit(examples, iterations=0, restarts=1, seed=0)

    def fit(count):
        assert started.fit(examples, iterations=count, tol=0, threads=1).training.iterations == count

    return fit


def hmms():
    """hmmlearn has the faster of its two implementations, which scales its messages."""
    from hmmlearn import hmm

    for kind, peer in (("categorical", hmm.CategoricalHMM), ("Gaussian", hmm.GaussianHMM)):
        for states in (2, 8, 32):
            z = RANDOM.integers(states, size=30_000).repeat(10)
            x = RANDOM.normal(z, 1.0) if kind == "Gaussian" else (z + RANDOM.binomial(6, 0.5, len(z))) % 20
            model = fgc.compile(CHAIN + EMISSIONS[kind], consts={"K": states})
            for length, target in ((300_000, TARGETS.get((kind, states), 3)), (100, 8)):
                lengths, more = [length] * (len(x) // length), {"tol": -np.inf, "implementation": "scaling"}
                started = peer(states, n_iter=1, random_state=0, **more).fit(x[::10, None])
                started.init_params = ""

                def theirs(count, started=started, x=x, lengths=lengths):
                    started.n_iter = started.monitor_.n_iter = count
                    assert started.fit(x[:, None], lengths).monitor_.iter == count

                work = f"{kind} HMM, K = {states}, {len(lengths):,} x {length:,}: an iteration"
                compare(work, steps(model, {"x": x.reshape(-1, length)}), theirs, target, 1 if states > 8 else 2)


def nile():
    from hmmlearn.hmm import GaussianHMM
    from statsmodels.datasets import nile

    volume, model = nile.load().data["volume"].to_numpy(), fgc.load(MODELS / "nile.fg")
    fitted = model.fit({"volume": volume}, seed=1)

    def theirs():
        fits = (GaussianHMM(2, n_iter=1000, tol=1e-4, random_state=seed) for seed in range(fitted.training.restarts))
        return max(fit.fit(volume[:, None]).score(volume[:, None]) for fit in fits)

    np.testing.assert_allclose(-fitted.training.objective, theirs(), atol=1e-2)
    with one_core():
        mine, peer = best(lambda: model.fit({"volume": volume}, seed=1), theirs)
    note = f"{mine * 1e3:.0f} ms against {peer * 1e3:.0f}"
    row("the Nile: the whole default fit, over hmmlearn", peer / mine, 5, note)


def hamilton():
    from statsmodels.tsa.regime_switching.markov_autoregression import MarkovAutoregression
    from statsmodels.tsa.regime_switching.tests.test_markov_autoregression import rgnp

    model, growth = fgc.load(MODELS / "hamilton.fg"), np.array(rgnp)

    def theirs():
        return MarkovAutoregression(growth, k_regimes=2, order=4, switching_ar=False).fit().llf

    def ours(**options):
        return -model.fit({"growth": growth}, seed=1, **options).training.objective

    np.testing.assert_allclose(ours(), theirs(), atol=1e-3)
    with one_core():
        mine, once, peer = best(ours, partial(ours, restarts=1), theirs)
    note = f"{mine * 1e3:.0f} ms for ten starts, {once * 1e3:.0f} for one; statsmodels {peer * 1e3:.0f} for one"
    row("Hamilton's GNP: the whole default fit, over statsmodels", peer / mine, 6, note)


def alarm():
    """10,000 rows, with a fifth of the cells missing."""
    import pyagrum

    path = public("bif/alarm.bif.gz")
    model = fgc.load(path)
    rows = pd.DataFrame(dict(model.given().sample(10_000, seed=0)))
    rows = rows.mask(RANDOM.random(rows.shape) < 0.2)
    with tempfile.TemporaryDirectory() as folder:
        plain, table, learned = (str(Path(folder, name)) for name in ("alarm.bif", "rows.csv", "learned.bif"))
        Path(plain).write_bytes(gzip.decompress(path.read_bytes()))
        rows.fillna("?").to_csv(table, index=False)
        net = pyagrum.loadBN(plain)

        learner = pyagrum.BNLearner(table, net, ["?"])
        learner.setNumberOfThreads(1)
        learner.useEMWithRateCriterion(1e-4)
        learner.useSmoothingPrior(1e-6)
        with one_core():
            few, many = best(*(partial(steps(model, rows), count) for count in (FEW, MANY)), repeats=1)
            began = time.perf_counter()
            pyagrum.saveBN(learner.learnParameters(net.dag()), learned)
            mine, peer = (many - few) / (MANY - FEW), (time.perf_counter() - began) / learner.EMnbrIterations()
        note = f"{mine:.2f} s against {peer:.1f}"
        row("alarm, 10,000 rows with gaps: an iteration, over pyAgrum", peer / mine, 5, note)
        print(f"  mean NLL at the end: {model.fit(rows).nll(rows):.6f}; pyAgrum {fgc.load(learned).nll(rows):.6f}")


def mixture():
    from sklearn.mixture import GaussianMixture

    x = RANDOM.normal(2.0 * RANDOM.integers(8, size=1_000_000), 1.0)
    text = "var x: real\nvar z: 8\nsimplex weight share[8]\nweight mean[8], sd[8] > 0\n"
    model = fgc.compile(text + "factor: z ~ categorical(share)\nfactor: x ~ normal(mean[z], sd[z])")

    def theirs(count):
        GaussianMixture(8, covariance_type="diag", max_iter=count, tol=0, init_params="random_from_data").fit(
            x[:, None]
        )

    compare("a Gaussian mixture, a million points, K = 8: an iteration", steps(model, {"x": x}), theirs, 25, 1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # fits that are cut short on purpose
    logging.disable(logging.WARNING)
    run(hmms, nile, hamilton, alarm, mixture)
