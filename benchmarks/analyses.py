"""Whole default fits with their `summary`, beside R's packages; and EM with full covariances, beside scikit-learn.
And `simulate` and `log_likelihoods`, beside reading the same rows and ten gradients.

python benchmarks/analyses.py [election] [cav] [cbpp] [science] [covariances] [simulation]

R is the `Rscript` on the PATH, or the one that RSCRIPT names. It writes out the data, which come with its packages.
"""

import os
import shutil
import subprocess
import tempfile
import time
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from em import compare, steps
from harness import MODELS, Absent, best, one_core, row, run

import fgc
from fgc.base.team import Team
from fgc.fitting import read_weighted, task_in_memory
from fgc.runtime.core.options import Options
from fgc.runtime.learning.inference import Exactly
from fgc.runtime.learning.losses.likelihood import Likelihood
from fgc.runtime.learning.options import FitOptions

TURNS = 7
INSTALL = "micromamba create -p DIR -c conda-forge r-base r-msm r-lme4 r-mirt r-polca; then set RSCRIPT"
SESSION = """
if (!suppressMessages(require({package}))) quit()
rows <- {rows}
write.csv(rows, commandArgs(TRUE)[1], row.names = FALSE)
requests <- file("stdin", "r")
repeat {{
    began <- proc.time()
    invisible(capture.output(likelihood <- suppressMessages({{ {fit} }})))
    cat(sum((proc.time() - began)[1:2]), format(as.numeric(likelihood), digits = 12), "\\n")
    flush(stdout())
    if (!length(readLines(requests, 1))) break
}}
"""


@contextmanager
def session(package, rows, fit):
    """Yields (the rows, a call that has R fit them again and returns its CPU seconds and its log likelihood)."""
    if not (program := shutil.which(os.environ.get("RSCRIPT", "Rscript"))):
        raise Absent(f"there is no R. To get it: {INSTALL}")
    with tempfile.TemporaryDirectory() as folder:
        script, table = Path(folder, "fit.R"), Path(folder, "rows.csv")
        script.write_text(SESSION.format(package=package, rows=rows, fit=fit))
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
        with subprocess.Popen([program, script, table], **pipes) as r:
            if not r.stdout.readline():
                raise Absent(f"R could not run {package}. To get it: {INSTALL}")

            def again():
                print(file=r.stdin, flush=True)
                return tuple(map(float, r.stdout.readline().split()))

            yield pd.read_csv(table), again


def beside_r(name, package, rows, fit, target, *, less=0.0, **options):
    """`rows` and `fit` are R. The latter ends in the log likelihood, which lacks a constant of ours, `less(rows)`."""
    model, mine, peer = fgc.load(MODELS / f"{name}.fg"), [], []
    with one_core(), session(package, rows, fit) as (table, theirs):
        for _ in range(1 + TURNS):
            began = time.process_time()
            summary = model.fit(table, seed=1, threads=1, **options).summary(table, threads=1, **options)
            str(summary)
            mine.append(time.process_time() - began)
            seconds, likelihood = theirs()
            peer.append(seconds)
    np.testing.assert_allclose(summary.log_likelihood - (less and less(table)), likelihood, rtol=0, atol=0.005)
    note = f"{min(mine) * 1e3:.0f} ms against {min(peer) * 1e3:.0f}"
    row(f"{name}: the whole default fit and summary, over {package}", min(peer) / min(mine), target, note)


def election():
    rows = "{ data(election); data.frame(lapply(election, as.integer)) }"
    fit = """
        items <- as.formula(paste0("cbind(", toString(names(rows)[1:12]), ") ~ PARTY"))
        set.seed(1)
        poLCA(items, rows, nclass = 3, nrep = 10, na.rm = FALSE)$llik"""
    beside_r("election", "poLCA", rows, fit, 3, drop_incomplete=True)


def cav():
    rows = "with(cav, data.frame(patient = PTNUM, years, state))"
    fit = """
        q <- rbind(c(0, 0.25, 0, 0.25), c(0.166, 0, 0.166, 0.166), c(0, 0.25, 0, 0.25), 0)
        print(m <- msm(state ~ years, subject = patient, data = rows, qmatrix = q, deathexact = 4))
        logLik(m)"""
    beside_r("cav", "msm", rows, fit, 3)


def cbpp():
    """With more than one node, lme4 gives the log likelihood less that of the saturated model."""
    from scipy.stats import binom

    def saturated(rows):
        return binom.logpmf(rows["incidence"], rows["size"], rows["incidence"] / rows["size"]).sum()

    fit = """
        m <- glmer(cbind(incidence, size - incidence) ~ period + (1 | herd), rows, binomial, nAGQ = 25)
        print(summary(m))
        logLik(m)"""
    beside_r("cbpp", "lme4", "cbpp", fit, 1, less=saturated)


def science():
    fit = "m <- mirt(rows, 1, SE = TRUE, verbose = FALSE); print(coef(m, printSE = TRUE)); logLik(m)"
    beside_r("science", "mirt", "Science", fit, 1)


def covariances():
    from sklearn.mixture import GaussianMixture

    random = np.random.default_rng(0)
    z, roots, means = random.integers(8, size=200_000), random.normal(size=(8, 8, 8)), random.normal(0, 2, (8, 8))
    x = means[z] + np.einsum("nij,nj->ni", roots[z], random.normal(size=(len(z), 8)))
    model = fgc.compile("""
        var x[8]: real
        var z: 8
        simplex weight share[8]
        weight mean[8, 8]
        covariance weight S[8, 8, 8]
        factor: z ~ categorical(share)
        factor: x ~ multi_normal(mean[z], S[z])
    """)

    def theirs(count):
        GaussianMixture(8, covariance_type="full", max_iter=count, tol=0, init_params="random_from_data").fit(x)

    with warnings.catch_warnings(action="ignore"):  # fits that are cut short on purpose
        compare("full covariances, 200,000 points, d = K = 8: an iteration", steps(model, {"x": x}), theirs, 3, 1)


def simulation():
    random, count = np.random.default_rng(0), 10**6
    x = random.normal(size=(count, 8))
    regression = fgc.compile(
        "data x[8]: real\nvar y: bool\nweight b, w[8]\nfactor: y ~ bernoulli_logit(b + sum(w[k] * x[k] for k))"
    ).with_weights(b=0, w=np.linspace(-1, 1, 8))
    hmm = fgc.load(MODELS / "gaussian_hmm.fg").with_weights(
        start=1 / 3, move=0.05 + 0.85 * np.eye(3), mean=[-2, 0, 3], sd=[0.7, 1, 1.3]
    )
    cases = {
        "a regression": (regression, {"x": x, "y": random.random(count) < 0.5}),
        "a Gaussian HMM": (hmm, {"x": x[:, 0].reshape(1000, -1) * 2}),
    }
    for name, (model, rows) in cases.items():
        task = task_in_memory(model, rows, FitOptions(), Team(1), grow=False)
        loss = task.mean(partial(Likelihood, inference=Exactly(Options())))
        with one_core():
            reading, gradient, drawing, scoring = best(
                partial(read_weighted, model, rows, FitOptions(), grow=False),
                partial(loss, task.space.start),
                partial(model.simulate, rows, seed=1, threads=1),
                partial(model.log_likelihoods, rows, threads=1),
            )
        for call, seconds in (("simulate", drawing), ("log_likelihoods", scoring)):
            note = f"{seconds:.3f} s; the reading {reading:.3f} s, a gradient {gradient:.3f} s"
            row(f"{call}, a million rows of {name}", seconds / (reading + 10 * gradient), 1, note, at_most=True)


if __name__ == "__main__":
    run(election, cav, cbpp, science, covariances, simulation)
