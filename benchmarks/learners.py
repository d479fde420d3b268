"""The learners on real data, against their targets, and side by side. Arguments choose among the works."""

import csv
import sys
import time
import warnings

import numpy as np
from harness import MODELS, best, one_core, public, row, run
from PIL import Image

import fgc

DENOISE = """
size h, w
data noisy[h, w]: real
var y[h, w]: bool
weight bias
weight gain
weight edge >= 0
factor for i, j: (bias + gain * noisy[i, j]) * y[i, j]
factor for i, j: edge * (y[i, j] == y[i+1, j])
factor for i, j: edge * (y[i, j] == y[i, j+1])
"""
POTTS = """
var y[30, 30]: 3
weight field[3]
weight down
weight right
factor for i, j: field[y[i, j]]
factor for i, j: down * (y[i, j] == y[i+1, j])
factor for i, j: right * (y[i, j] == y[i, j+1])
"""
LEARNERS = {
    "default": {},
    "pseudolikelihood": {"objective": "pseudolikelihood"},
    "bp": {"method": "bp"},
    "meanfield": {"method": "meanfield"},
}
SLOWER = {"meanfield, trees": {"method": "meanfield", "blocks": "trees"}, "minibucket": {"method": "minibucket"}}


def fitted(model, examples, seed=1, **options):
    """With a note on its cost, in seconds of processor time, once the kernels are compiled."""
    model.fit(examples, **{**options, "iterations": 1})
    start = time.process_time()
    result = model.fit(examples, seed=seed, threads=1, **options)
    training = result.training
    note = f"{training.method}, {training.iterations} iterations, {time.process_time() - start:.2f} s"
    return result, note + ", not converged" * (not training.converged)


def show(work, found, met, note=""):
    verdict = "" if met is None else "met" if met else "MISSED"
    print(f"{work:<34} {found:<52} {verdict:<6}  {note}", flush=True)


def rain():
    model, exact = fgc.load(MODELS / "rain.fg"), [0.158953, 0.850423]
    targets = {"pseudolikelihood": ([0.181315, 0.774918], 1e-6), "gibbs": (exact, 0.02), "bp": (exact, 0.002)}
    for name, options in {**LEARNERS, **SLOWER, "gibbs": {"method": "gibbs"}}.items():
        result, note = fitted(model, public("rain/rain.csv"), l2=0, **options)
        found = np.array([result.weights["dry"], result.weights["same"]])
        met = abs(found - targets[name][0]).max() <= targets[name][1] if name in targets else None
        show(f"rain, {name}", f"{found.round(6)}, {abs(found - exact).max():.5f} from exact", met, note)


def ocr():
    model, letters = fgc.load(MODELS / "ocr.fg"), dict(np.load(public("ocr/letters.npz")))
    cuts = np.flatnonzero(np.diff(letters["word"])) + 1
    words = zip(*(np.split(letters[name], cuts) for name in ("pixels", "letter", "fold")), strict=True)
    train, test = [], []
    for pixels, letter, fold in words:
        (train if fold[0] == 1 else test).append({"pixels": pixels, "letter": letter})
    result, note = fitted(model, train, objective="ssvm", l2=10 / 704, tol=0.05)
    accuracy, objective, gap = (
        result.evaluate(test).accuracy,
        result.training.objective,
        result.training.gradient_norms[-1],
    )
    met = accuracy >= 0.8 and objective <= 3.325 and gap < 0.05
    show("ocr, ssvm", f"accuracy {accuracy:.4f}, objective {objective:.4f}, gap {gap:.4f}", met, note)
    for objective in ("likelihood", "pseudolikelihood"):
        result, note = fitted(model, train, objective=objective, l2=2 / 704)
        show(f"ocr, {objective}", f"accuracy {result.evaluate(test).accuracy:.4f}", None, note)


def alignment():
    """(one-hot sequences, their weights: one over the number of sequences that are at least 80% the same)."""
    lines = (public("protein/1atzA.fasta")).read_text().splitlines()
    letters = np.array([list(line) for line in lines if not line.startswith(">")])
    one_hot = (letters[..., None] == np.unique(letters)).reshape(len(letters), -1).astype(float)
    return one_hot, 1 / (one_hot @ one_hot.T >= 0.8 * letters.shape[1]).sum(axis=1)


def protein():
    weights = alignment()[1]
    options = {"objective": "pseudolikelihood", "example_weights": weights}
    l2 = {"field": 20 / weights.sum(), "coupling": 0.4 * 74 / weights.sum()}  # in proportion to the other columns
    result, note = fitted(fgc.load(MODELS / "protein.fg"), {"x": public("protein/1atzA.fasta")}, l2=l2, **options)
    residues = np.array(result.labels("x")) != "-"
    coupling = result.weights["coupling"][:, :, residues][..., residues]
    norm = np.sqrt((coupling**2).sum(axis=(2, 3)))
    norm += norm.T
    score = norm - np.outer(norm.mean(axis=0), norm.mean(axis=0)) / norm.mean()  # the average-product correction
    i, j, distance = np.loadtxt(public("protein/distances.csv"), delimiter=",", skiprows=1, unpack=True)
    far = j - i >= 6
    ranked = np.argsort(-score[i[far].astype(int) - 1, j[far].astype(int) - 1])
    contacts = int((distance[far][ranked[:75]] < 8).sum())
    show("protein, pseudolikelihood", f"{contacts} contacts among the top 75 pairs", contacts >= 39, note)


def protein_gradient():
    """The whole function that the optimiser calls, against one-hot matrix products."""
    from fgc.base.team import Team
    from fgc.fitting import _task
    from fgc.runtime.learning.losses.pseudolikelihood import PseudoLikelihood
    from fgc.runtime.learning.options import FitOptions

    (one_hot, weights), length, states = alignment(), 75, 21
    options = FitOptions.of(example_weights=weights)
    task = _task(fgc.load(MODELS / "protein.fg"), {"x": public("protein/1atzA.fasta")}, options, Team(1))
    ours = task.mean(lambda part, team: PseudoLikelihood(part, team, memory=options.memory))
    x = np.random.default_rng(0).normal(0, 0.05, len(task.space))
    values, share = task.space.parameters(x).values, weights[:, None, None] / weights.sum()
    upper = np.kron(np.triu(np.ones((length, length)), 1), np.ones((states, states)))
    pairs = values["coupling"].transpose(0, 2, 1, 3).reshape(upper.shape) * upper
    pairs, labels = pairs + pairs.T, one_hot.reshape(-1, length, states)

    def peer():
        fields = (one_hot @ pairs).reshape(labels.shape) + values["field"]
        fields -= fields.max(axis=2, keepdims=True)
        odds = np.exp(fields)
        total = odds.sum(axis=2, keepdims=True)
        slopes = share * (odds / total - labels)
        half = one_hot.T @ slopes.reshape(one_hot.shape)
        value = (share * (np.log(total) - np.einsum("nlk,nlk->nl", fields, labels)[..., None])).sum()
        return value, slopes.sum(axis=0), half + half.T

    (value, gradient), (expected, _, slopes) = ours(x), peer()
    found = task.space.parameters(gradient).values["coupling"].transpose(0, 2, 1, 3).reshape(upper.shape)
    assert np.isclose(value, expected) and np.allclose(found, slopes * upper)
    mine, theirs = best(lambda: ours(x), peer)
    note = f"{1e3 * mine:.0f} ms against {1e3 * theirs:.0f}"
    row("pseudo-likelihood gradient of protein.fg, over numpy", theirs / mine, 3, note)


def cora(method="auto"):
    with open(public("cora/nodes.csv"), newline="") as file:
        nodes = list(csv.DictReader(file))
    u, v = np.loadtxt(public("cora/edges.csv"), int, delimiter=",", skiprows=1, unpack=True)
    truth, split = np.array([int(node["label"]) for node in nodes]), np.array([node["split"] for node in nodes])
    graph = {
        "words": [node["words"] for node in nodes],
        "u": u,
        "v": v,
        "label": np.ma.array(truth, mask=split != "train"),
    }
    model = fgc.load(MODELS / "cora.fg")
    for seed in (1, 2, 3):
        result, note = fitted(model, graph, seed, method=method)
        posterior = result.given(graph)
        marginals, likeliest = posterior.marginals(seed=seed, time=3), posterior.map(seed=seed, time=1)
        guesses = marginals["label"].argmax(axis=-1), likeliest["label"]
        by_marginals, by_map = ((guess == truth)[split == "test"].mean() for guess in guesses)
        met = min(by_marginals, by_map) >= 0.75 if method == "auto" else None
        show(
            f"cora, {method}, seed {seed}", f"accuracy {by_marginals:.3f} by marginals, {by_map:.3f} by MAP", met, note
        )


def cora_sampled():
    cora("gibbs")


def image():
    model, clean = fgc.compile(DENOISE), np.array(Image.open(public("images/x_clean.png"))) > 0
    test, *draws = (clean + np.random.default_rng(seed).standard_normal(clean.shape) / 2 for seed in range(11))
    for name, options in {**LEARNERS, "ssvm": {"objective": "ssvm", "method": "graphcut"}}.items():
        result, note = fitted(model, [{"noisy": noisy, "y": clean} for noisy in draws], **options)
        posterior = result.given(noisy=test)
        guesses = (
            posterior.map(time=1)["y"],
            posterior.marginals(method="gibbs", sweeps=2000, seed=1)["y"][..., 1] > 0.5,
        )
        by_map, by_marginals = (int((guess != clean).sum()) for guess in guesses)
        met = by_map <= 50 and by_marginals <= 40 if name == "default" else None
        show(f"noisy X, {name}", f"{by_map} wrong by MAP, {by_marginals} by marginals", met, note)


def potts():
    model, field = fgc.compile(POTTS), np.array([0.1, 0.0, -0.1])
    truth = model.with_weights(field=field, down=0.7, right=0.5)
    draws = truth.given().sample(200, method="gibbs", chains=200, burn=300, sweeps=100, seed=1)["y"]
    for name, options in (LEARNERS | SLOWER).items():
        result, note = fitted(model, {"y": draws}, **options)
        error = max(abs(result.weights[weight] - truth.weights[weight]).max() for weight in truth.weights)
        met = error <= 0.05 if name in ("default", "pseudolikelihood") else None
        show(f"Potts 30x30, {name}", f"largest error in a weight {error:.4f}", met, note)


if __name__ == "__main__":
    warnings.simplefilter("ignore", fgc.ConvergenceWarning)
    usual = rain, ocr, protein, protein_gradient, cora, image, potts
    with one_core():
        run(*usual, cora_sampled, names=sys.argv[1:] or [work.__name__ for work in usual])
