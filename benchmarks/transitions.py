"""Scans with structured transitions: the default answer, from the arrays, in times a plain loop's.

Each case gives (the loop, fgc's call), which return the same numbers.
"""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from baselines.transitions import gotoh, needleman_wunsch, profile_forward, semi_markov, stay_or_jump
from harness import MODELS, best, one_core, row, run

import fgc


def relatives(n, m):
    """Two proteins of those lengths, and the scores of their pairs of letters."""
    random = np.random.default_rng(0)
    ancestor = random.integers(20, size=max(n, m))
    mutant = np.where(random.random(len(ancestor)) < 0.3, random.integers(20, size=len(ancestor)), ancestor)
    a, b = (each[np.sort(random.permutation(len(each))[:count])] for each, count in ((ancestor, n), (mutant, m)))
    return {"a": a, "b": b, "sub": 3 * np.eye(20) - 1}


def haplotypes(n=2000, K=1000):
    model, random = fgc.load(MODELS / "haplotypes.fg"), np.random.default_rng(0)
    panel, jump = random.random((n, K)) < random.beta(0.5, 2, (n, 1)), random.gamma(1, 0.01, n)
    copied = random.integers(K, size=n)[np.maximum.accumulate(np.where(random.random(n) < jump, np.arange(n), 0))]
    given = {"panel": panel, "allele": panel[np.arange(n), copied] ^ (random.random(n) < 0.01), "jump": jump}
    return lambda: stay_or_jump(*given.values()), lambda: model.given(given).marginals()["copied"]


def long_segments(n=1000, L=300, K=5):
    model, random = fgc.load(MODELS / "long_segments.fg"), np.random.default_rng(0)
    span, move = (
        random.normal(size=(n, L, K)) - np.log(K) - 0.1 * np.arange(L)[:, None] - 1.5,
        random.normal(size=(K, K)),
    )
    return lambda: semi_markov(span, move), lambda: model.given(span=span, next=move).log_z().value


def alignment(n=1000, m=950):
    model, given = fgc.load(MODELS / "alignment.fg"), relatives(n, m)
    return lambda: needleman_wunsch(*given.values(), 2.0), lambda: model.given(given).map().score


def affine(n=1000, m=950):
    model, given = fgc.load(MODELS / "affine.fg"), relatives(n, m)
    return lambda: gotoh(*given.values(), -3.0, -1.0), lambda: model.given(given).map().score


def profile(M=150, n=135, count=20):
    model, random = fgc.load(MODELS / "profile.fg"), np.random.default_rng(0)
    emit_match, emit_insert = random.dirichlet(np.full(20, 0.5), (2, M + 1))
    (mm, mi, md), (im, ii), (dm, dd) = (random.dirichlet(alpha, M + 1).T for alpha in ([40, 2, 2], [6, 4], [6, 4]))
    tables = {
        "emit_match": emit_match,
        "emit_insert": emit_insert,
        "mm": mm,
        "mi": mi,
        "md": md,
        "im": im,
        "ii": ii,
        "dm": dm,
    }
    given = {name: np.log(table) for name, table in tables.items()} | {"dd": np.r_[0, 0, np.cumsum(np.log(dd[1:M]))]}
    sequences = [emit_match[1:].argmax(1)[np.sort(random.permutation(M)[:n])] for _ in range(count)]
    return (
        lambda: [profile_forward(x, *tables.values(), dd) for x in sequences],
        lambda: [model.given(given, x=x).log_z().value for x in sequences],
    )


def compare(work, case, target=None, **sizes):
    loop, ours = case(**sizes)
    mine, theirs = best(ours, loop, repeats=2)
    verdict = "right" if np.allclose(np.asarray(ours()), loop(), rtol=1e-8, atol=1e-8) else "WRONG"
    row(work, mine / theirs, target, f"{1e3 * mine:.1f} ms against {1e3 * theirs:.1f}; {verdict}", at_most=True)


def loops():
    compare("marginals of Li and Stephens, 2,000 sites of 1,000 haplotypes", haplotypes, 3)
    compare("  20,000 sites of 100", haplotypes, n=20_000, K=100)
    compare("log Z of segments of up to 300, 1,000 positions, 5 labels", long_segments, 4)
    compare("  of up to 30, 20 labels", long_segments, L=30, K=20)
    compare("best alignment of 1,000 letters with 950", alignment, 8)
    compare("  of 200 with 5,000", alignment, n=200, m=5000)
    compare("  of 1,000 with 950, with the library's affine gaps", affine)
    compare("log Z of 20 sequences under a profile of 150 columns", profile, 8)
    compare("  of 1,000 columns", profile, M=1000, n=900, count=2)


def peak_bytes(call):
    """On a new thread, which has no workspace yet."""
    tracemalloc.start()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def labels():
    """What ten times the labels cost."""
    for case, size, count, others in (
        (haplotypes, "K", 500, {"n": 500}),
        (long_segments, "L", 100, {}),
        (alignment, "m", 500, {"n": 500}),
        (affine, "m", 500, {"n": 500}),
        (profile, "M", 150, {"count": 5}),
    ):
        calls = [case(**others, **{size: times * count})[1] for times in (1, 10)]
        for measure, (few, many) in (("time", best(*calls, repeats=2)), ("memory", map(peak_bytes, calls))):
            row(f"{measure} of {case.__name__}, {size} from {count} to {10 * count:,}", many / few, 15, at_most=True)


if __name__ == "__main__":
    with one_core():
        run(loops, labels)
