"""Seeded random models of plates and scans, with gaps, sets, soft evidence, constraints and extreme scores."""

import re
from dataclasses import dataclass

import numpy as np


@dataclass
class Made:
    text: str
    weights: dict
    examples: list  # each with its data and its evidence
    is_directed: bool


def made(seed):
    random = np.random.default_rng([seed, 24])
    K, directed = int(random.choice([2, 3, 5, 9], p=[0.4, 0.3, 0.15, 0.15])), random.random() < 0.45
    scale = float(random.choice([1, 1, 300]))
    lines, weights, shapes, observed = (_directed if directed else _undirected)(random, K, scale)
    examples = []
    for n in random.integers(1, 7, size=3).tolist():
        example = {"n": n}
        for name, (kind, shape) in shapes.items():
            shape = [n if each == "n" else each for each in shape]
            example[name] = random.normal(size=shape) if kind == "real" else random.integers(kind, size=shape)
        for name, (count, shape) in observed.items():
            example[name] = _evidence(random, count, [n if each == "n" else each for each in shape], soft=name == "y")
        examples.append(
            {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in example.items()}
        )
    return Made("\n".join(["size n", *lines]), weights, examples, directed)


def _evidence(random, count, shape, soft):
    def cell():
        draw = random.random()
        if count == "real":
            return None if draw < 0.2 else float(random.normal() * 2)
        if soft and draw < 0.1:
            return set(random.choice(count, 2, replace=False).tolist())
        if soft and draw < 0.2:
            return {label: float(random.random()) for label in range(count)}
        return int(random.integers(count)) if draw > (0.85 if soft else 0.25) else None

    return [_evidence(random, count, shape[1:], soft) for _ in range(shape[0])] if shape else cell()


def _some(random, choices, least=1):
    return [choices[at] for at in sorted(random.choice(len(choices), random.integers(least, 4), replace=False))]


def _undirected(random, K, scale):
    plate = random.random() < 0.25
    b, each = ("b, ", "b, t") if plate else ("", "t")
    y = f"y[{b}t{{}}]".format
    lines = [f"var y[{'2, ' * plate}n]: {K}", f"data U[n, {K}], x[n, 2]: real", "data c[n]: 3"]
    lines.append(f"weight T[{K}, {K}], E[3, {K}], w[2, {K}], S[3, {K}, {K}], first[{K}], a, d")
    terms = [
        f"factor for {each}: U[t, {y('')}] * {scale}",
        f"factor for {each}: E[c[t], {y('')}] + sum(w[k, {y('')}] * x[t, k] for k)",
        f"factor for {each}: -(x[t, 0] - a * {y('')}) ** 2 * exp(d)",
        f"factor{' for b' * plate}: first[y[{b}0]] + a * y[{b}n-1]",
        "factor for t: 0.3 * x[t, 1]",
    ]
    links = [
        f"factor for {each}: T[{y('')}, {y('+1')}] * {scale}",
        f"factor for {each}: S[c[t], {y('-1')}, {y('')}]",
        f"factor for {each}: sigmoid(a * x[t, 0]) * ({y('')} == {y('+1')}) if t < n - 1 else d * {y('')}",
        f"require for {each}: {y('+1')} <= {y('')} + 1",
        f"factor for {each} if c[t] > 0: d * abs({y('')} - {y('+1')})",
    ]
    if K <= 5:
        links.append(f"factor for {each}: a * ({y('')} + {y('+1')} == {y('+2')})")
    if K <= 3 and not plate:
        links += ["var g: 2\nfactor for t: d * (y[t] == g) + a * g", "var u[n]: 2\nfactor for t: a * (u[t] == y[t+1])"]
    lines += _some(random, terms) + _some(random, links, least=int(random.random() < 0.9))
    shapes = {"T": (K, K), "E": (3, K), "w": (2, K), "S": (3, K, K), "first": K, "a": (), "d": ()}
    weights = {name: random.normal(size=shape) for name, shape in shapes.items()}
    data = {"U": ("real", ["n", K]), "x": ("real", ["n", 2]), "c": (3, ["n"])}
    return lines, weights, data, {"y": (K, [2, "n"] if plate else ["n"])}


def _directed(random, K, scale):
    shape = random.choice(["chain", "chain", "rows", "single"])
    y = "y" if shape == "single" else "y[t]"
    lines = [f"var y{'[n]' * (shape != 'single')}: {K}", "data x[n]: real"]
    lines += [f"simplex weight start[{K}], move[{K}, {K}], emit[{K}, 3]", f"weight mean[{K}], sd[{K}] > 0, b[{K}, {K}]"]
    if shape == "chain":
        logit = f"categorical_logit(b[y[t], k] * x[t+1] for k in {K})"
        lines += ["factor: y[0] ~ categorical(start)"]
        lines += [f"factor for t: y[t+1] ~ {logit if random.random() < 0.3 else 'categorical(move[y[t]])'}"]
    else:
        lines.append(f"factor{' for t' * (shape == 'rows')}: {y} ~ categorical(start)")
    children = [
        ("level", "real", f"var level[n]: real\nfactor for t: level[t] ~ normal(mean[{y}], sd[{y}])"),
        ("word", 3, f"var word[n]: 3\nfactor for t: word[t] ~ categorical(emit[{y}])"),
        ("hit", 2, f"var hit[n]: 2\nfactor for t: hit[t] ~ bernoulli_logit(mean[{y}] * x[t])"),
        ("tally", 6, f"var tally[n]: int\nfactor for t: tally[t] ~ poisson(sd[{y}])"),
    ]
    observed = {"y": (K, [] if shape == "single" else ["n"])}
    for name, count, line in _some(random, children):
        lines.append(line)
        observed[name] = (count, ["n"])
    weights = {"start": random.dirichlet(np.ones(K)), "move": random.dirichlet(np.ones(K), K)}
    weights |= {"emit": random.dirichlet(np.ones(3), K), "mean": random.normal(size=K) * scale**0.5}
    weights |= {"sd": random.uniform(0.5, 2, K) / scale**0.5, "b": random.normal(size=(K, K)) * scale}
    return lines, weights, {"x": ("real", ["n"])}, observed


# Pair scores of the states a and b of `y`, and c and d of `u`, which has 2 or 3 labels, and the requirements on them.
PAIR_SCORES = [
    "w * (a == b)",
    "v if a != b else E[b]",
    "log(sigmoid(x[t] + w) / K + (1 - sigmoid(x[t] + w)) * (a == b))",
    "log(exp(v) * (a == b) + exp(x[t] + E[b]))",
    "log(exp(F[a]) * (sigmoid(w) if b - a == 0 else 0.1))",
    "-abs(w) * abs(a - b)",
    "v * x[t] * abs(b - a - 1)",
    "w * min(abs(a - b), 2)",
    "-min(abs(v) * abs(a - b), 1.5 + w * w)",
    "-min((a - b) ** 2, 6) * w",
    "w * max(a - b, 0) + v * (b > a + 1)",
    "E[b] - F[a] if b > a else w if b == a else v * (a - b)",
    "B[b - a + 2] * x[t] if -2 <= b - a and b - a <= 2 else F[a]",
    "sigmoid(E[b] * (a - b)) if abs(a - b) <= reach else w",
    "w * (b == a + step[t])",
    "v * abs(b - a - step[t])",
    "w * (b >= a - step[t]) + E[b] * (b < a - 2)",
    "w * (b == (a + 1) % K)",
    "v * (b == min(a + 1, K - 1))",
    "w * (a - b in {0, 2})",
    "F[a] * (b == 0) + w * (a > 0 and b == a - 1)",
    "F[a] if a > 2 else E[b]",
    "w * max(a, b)",
    "sum(B[k] * (b - a == k) * x[t] for k in 0..1) + v * (a == b if x[t] > 0 else a < b)",
    "w * (a - b) ** 2 * (a < b)",
    "T[c, d]",
    "w * (c == d) + v * (a == b and c == d)",
    "T[c, d] * (b == 0)",
    "G[d] * abs(a - b)",
    "F[a] * T[c, d] if a == b else v",
    "-inf if b < a + d else w * (b - a)",
    "B[min(abs(a - b), 4)]",
    "B[max(0, min(b - a + 1, 3))] * x[t]",
    "max(v * (a - b) ** 2, w)",
    "w * (a - b) ** 2 if (a - b) ** 2 < 7 else v",
]
PAIR_RULES = [
    "b >= a",
    "b == a or b == a + 1",
    "abs(a - b) <= reach",
    "b <= a + 1",
    "b == 0 or (b == a + 1 and c == d)",
    "a == 0 or b == a - 1",
    "b >= a + (d == 1)",
    "b != a",
]


def structured(seed):
    """A scan whose transition compares its two states."""
    random = np.random.default_rng([seed, 28])
    K, U, scale = int(random.choice([2, 5, 7, 10])), int(random.choice([2, 3])), float(random.choice([1, 1, 300]))
    chosen = [PAIR_SCORES[seed % len(PAIR_SCORES)], *random.choice(PAIR_SCORES, random.integers(2))]
    guards = ["", "", "", " if t > 1", " if step[t] > 0"]
    rules = [f"require for t{random.choice(guards)}: {rule}" for rule in random.choice(PAIR_RULES, random.integers(2))]
    links = "\n".join([*(f"factor for t{random.choice(guards)}: ({each}) * {scale}" for each in chosen), *rules])
    shape = random.choice(["plain", "plain", "plain", "plate", "second", "carried"])
    plate, lag = "p, " * (shape == "plate"), 1 + (shape == "second")
    entries = f"y[{plate}t-{lag}]", f"y[{plate}t]", f"u[{plate}t-{lag}]", f"u[{plate}t]"
    for name, entry in zip("abcd", entries, strict=True):
        links = re.sub(rf"\b{name}\b", entry, links)
    axes = "2, n" if plate else "n"
    lines = [f"size n, K\nvar y[{axes}]: K\ndata U[n, K], x[n]: real\ndata step[n], reach: int"]
    lines += [f"weight w, v, E[K], F[K], B[5], T[{U}, {U}], G[{U}]", f"factor for t: U[t, y[{plate}t]] * {scale}"]
    lines += [f"var u[{axes}]: {U}\nfactor for t: G[u[{plate}t]] * x[t] * (y[{plate}t] > 0)"] * ("u[" in links)
    lines.append(links)
    lines += ["var g: 2\nfactor for t: v * g * (y[t] == y[t+1])"] * (shape == "carried")
    lines += ["factor for t: w * (y[t] < y[t+1])"] * (shape == "second")
    shapes = {"w": (), "v": (), "E": K, "F": K, "B": 5, "T": (U, U), "G": U}
    examples = [
        {"U": random.normal(size=(n, K)).tolist(), "x": random.normal(size=n).tolist(), "K": K}
        | {"step": random.integers(-2, 3, n).tolist(), "reach": int(random.integers(4))}
        | {"y": _evidence(random, K, [2, n] if plate else [n], soft=True)}
        for n in (int(random.integers(1, 4)), 5)
    ]
    weights = {name: random.normal(size=shape) for name, shape in shapes.items()}
    return Made("\n".join(lines).replace("for t", f"for {plate}t"), weights, examples, False)


def stranded(seed):
    """A few chains, with factors across them as well as along them."""
    random = np.random.default_rng([seed, 29])
    M, K, scale = int(random.choice([2, 3])), int(random.choice([2, 3])), float(random.choice([1, 1, 300]))
    low, turned, fixed = (random.random(3) < 0.5).tolist()
    along = [
        "factor for t, m: w * (y[t, m] == y[t+1, m])",
        "factor for t, m: S[y[t, m], y[t+1, m]] * P[m] * x[t]",
        "factor for t, m: v * (y[t, m] < y[t+1, m+1])",
        "require for t, m: y[t+1, m] <= y[t, m] + 1",
    ]
    across = [
        f"factor for t: v * (x[t] - sum({'w * ' * fixed}P[m] * y[t, m] for m)) ** 2",
        "factor for t, m: v * (y[t, m] == y[t, m+1])",
        "factor for t, m, k if m < k: P[m] * y[t, m] * y[t, k]",
        f"require for t: sum(y[t, m] for m) <= {K}",
        "factor for t: w * max(y[t, m] for m)",
        "var u[n]: 2\nfactor for t, m: P[m] * (u[t] == y[t, m])\nfactor for t: v * (u[t] == u[t+1])",
    ]
    chains = "1..M" if low else "M"
    lines = [f"const M = {M}" if fixed else "size M", f"size n\nvar y[n, {chains}]: {K}"]
    lines += [f"data x[n], P[{chains}], U[n, {chains}, {K}]: real"]
    lines += [f"weight w, v, S[{K}, {K}]", f"factor for t, m: U[t, m, y[t, m]] * {scale}"]
    text = "\n".join([*lines, *_some(random, along), *_some(random, across)])
    text = re.sub(r"\by\[([^,]+), ([^]]+)\]", r"y[\2, \1]", text) if turned else text
    examples = [
        {"U": random.normal(size=(n, M, K)).tolist(), "x": random.normal(size=n).tolist()}
        | {"P": random.normal(size=M).tolist()}
        | {"y": _evidence(random, K, [M, n] if turned else [n, M], soft=True)}
        for n in (3, 4)
    ]
    shapes = {"w": (), "v": (), "S": (K, K)}
    return Made(text, {name: random.normal(size=shape) for name, shape in shapes.items()}, examples, False)
