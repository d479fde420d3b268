"""Random mixtures, hidden Markov models and curves, each with the weights that made its data.

Every column is scaled by up to a million either way and, where the model has a weight for its origin, shifted by up to
a million of its spreads. `python random_fits.py 1000` counts the outcomes of that many unseeded fits.
"""

import collections
import functools
import sys
import warnings

import numpy as np
from scipy.special import expit

import fgc

PLATE = "size n\nvar z[n]: K\nsimplex weight share[K]\nfactor for i: z[i] ~ categorical(share)\n"
CHAIN = """size n\nvar z[n]: K\nsimplex weight share[K], move[K, K]
    factor: z[0] ~ categorical(share)\nfactor for i: z[i+1] ~ categorical(move[z[i]])\n"""
GAMMA = "def density(x, m, k) = k * log(k / m) - lgamma(k) + (k - 1) * log(x) - k * x / m\n"
EMISSIONS = {
    "normal": "var y[n]: real\nweight mean[K], sd[K] > 0\nfactor for i: y[i] ~ normal(mean[z[i]], sd[z[i]])",
    "gamma": GAMMA
    + "var y[n]: real\nweight mean[K] > 0, shape[K] > 0\nfactor for i: y[i] ~ density(mean[z[i]], shape[z[i]])",
    "counts": "data t[n]: real\nvar y[n]: int\nweight rate[K] > 0\nfactor for i: y[i] ~ poisson(rate[z[i]] * t[i])",
    "lines": """data x[n]: real\nvar y[n]: real\nweight a[K], b[K], sd > 0
        factor for i: y[i] ~ normal(a[z[i]] + b[z[i]] * x[i], sd)""",
}
# Each is (its term, its further weights, its values at u from 0 to 1 for a place and a width).
SHAPES = {
    "peak": ("exp(-((x - c) / s) ** 2)", ", c, s > 0", lambda u, c, s: np.exp(-(((u - c) / s) ** 2))),
    "sigmoid": ("sigmoid((x - c) / s)", ", c, s > 0", lambda u, c, s: expit((u - c) / s)),
    "step": ("(1 if x > c else 0)", ", c", lambda u, c, s: u > c),
    "hinge": ("max(x - c, 0)", ", c", lambda u, c, s: np.maximum(u - c, 0)),
    "decay": ("exp(-r * x)", ", r", lambda u, c, s: np.exp(-u / (2 * s))),
}
RESPONSES = {
    "normal": "var y: real\nweight sd > 0\nfactor: y ~ normal(a + b * {}, sd)",
    "score": "var y: bool\nfactor: y * (a + b * {})",
}


@functools.cache
def compiled(text):
    return fgc.compile(text)


def units(random):
    """(a scale, a shift in those units)."""
    return 10 ** random.uniform(-6, 6), random.choice([-1, 0, 1]) * 10 ** random.uniform(0, 6)


def hidden_states(random, chain, emission, states):
    count = int(random.integers(300, 600))
    share, (scale, shift) = random.dirichlet(np.full(states, 8.0)), units(random)
    truth, z = {"share": share}, random.choice(states, count, p=share)
    if chain:
        stay = random.uniform(0.5, 0.95)
        truth["move"] = stay * np.eye(states) + (1 - stay) * share
        z = z[np.maximum.accumulate(np.arange(count) * (random.random(count) > stay))]
    sd = 10 ** random.uniform(-0.4, 0.4, states)
    mean = np.cumsum((sd + np.roll(sd, 1)) * random.uniform(1.25, 4, states))
    rising = np.cumprod(random.uniform(3, 8, states))
    if emission == "normal":
        examples = {"y": (random.normal(mean[z], sd[z]) + shift) * scale}
        truth |= {"mean": (mean + shift) * scale, "sd": sd * scale}
    elif emission == "gamma":
        shape = random.uniform(5, 30, states)
        examples = {"y": random.gamma(shape[z], rising[z] / shape[z]) * scale}
        truth |= {"mean": rising * scale, "shape": shape}
    elif emission == "counts":
        t = random.uniform(0.5, 2, count)
        examples = {"t": t * scale, "y": random.poisson(rising[z] * t)}
        truth |= {"rate": rising / scale}
    else:
        u, b, (unit, origin) = random.normal(size=count), random.normal(0, 3, states), units(random)
        a = random.permutation(states) * random.uniform(3, 6)
        examples = {"x": (u + origin) * unit, "y": (random.normal(a[z] + b[z] * u) + shift) * scale}
        truth |= {"a": (a - b * origin + shift) * scale, "b": b * scale / unit, "sd": scale}
    return f"const K = {states}\n{CHAIN if chain else PLATE}{EMISSIONS[emission]}", examples, truth


def curve(random, shape, response):
    (term, more, values), (unit, origin), (scale, shift) = SHAPES[shape], units(random), units(random)
    u = random.random(int(random.integers(100, 400)) * (1 if response == "normal" else 8))
    c, s, origin = random.uniform(0.25, 0.75), 10 ** random.uniform(-1.6, -0.9), origin * (shape != "decay")
    b = random.choice([-1, 1]) * random.uniform(4, 8 if response == "normal" else 5) / values(u, c, s).max()
    a = -b * values(u, c, s).max() / 2
    signal = a + b * values(u, c, s)
    truth = {"c": (c + origin) * unit, "s": s * unit, "r": 1 / (2 * s * unit)}
    truth = {name: value for name, value in truth.items() if f" {name}" in more}
    b /= unit if shape == "hinge" else 1
    if response == "normal":
        y, truth = (
            (random.normal(signal) + shift) * scale,
            truth | {"a": (a + shift) * scale, "b": b * scale, "sd": scale},
        )
    else:
        y, truth = random.random(len(u)) < expit(signal), truth | {"a": a, "b": b}
    return (
        f"data x: real\nweight a, b{more}\n{RESPONSES[response].format(term)}",
        {"x": (u + origin) * unit, "y": y},
        truth,
    )


KINDS = {
    f"{'chain' if chain else 'mixture'} of {states} {emission}": functools.partial(
        hidden_states, chain=chain, emission=emission, states=states
    )
    for states in (2, 3, 4)
    for chain in (False, True)
    for emission in EMISSIONS
} | {f"{shape}, {r}": functools.partial(curve, shape=shape, response=r) for shape in SHAPES for r in RESPONSES}


def outcome(kind, seed):
    """(whether the default fit reaches the likelihood of the true weights, its record)."""
    text, examples, truth = KINDS[kind](np.random.default_rng([seed, list(KINDS).index(kind)]))
    model = compiled(text)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fgc.ConvergenceWarning)
        training = model.fit(examples, seed=seed, threads=1).training
    assert len(training.history) == training.iterations + 1
    return training.objective <= model.with_weights(**truth).nll(examples) + 1e-9, training


def verdict(reached, training):
    if reached:
        return "right" if training.converged else "false alarm"
    return "silent miss" if training.converged else "miss with a warning"


if __name__ == "__main__":
    counts = collections.Counter()
    for number, seed in enumerate(np.random.default_rng().integers(2**31, size=int(sys.argv[1])).tolist()):
        found = outcome(kind := list(KINDS)[number % len(KINDS)], seed)
        counts[verdict(*found)] += 1
        if verdict(*found) != "right":
            print(f"{kind}, seed {seed}: {verdict(*found)}; {found[1].doubt}", flush=True)
    print(dict(counts))
