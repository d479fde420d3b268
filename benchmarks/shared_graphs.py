"""One small graph under many examples: `python benchmarks/shared_graphs.py [phylogeny] [memory] [summary]`."""

import itertools
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
from harness import MODELS, best, one_core, row, run

import fgc

RANDOM = np.random.default_rng(0)
LABELS = ["low", "middle", "high"]


def phylogeny(taxa=100, sites=20_000, length=0.1):
    """From an array of letters to the mean NLL, beside Felsenstein's pruning of an array of integers."""
    parent, loose = np.zeros(2 * taxa - 2, int), list(range(taxa))
    for node in range(taxa - 1):
        parent[[loose.pop(RANDOM.integers(len(loose))) for _ in range(2)]] = node
        loose.append(taxa + node)
    leaf, stay = RANDOM.integers(4, size=(taxa, sites)), np.exp(-4 * length / 3)

    def pruning():
        below = np.ones((2 * taxa - 1, 4, sites))
        below[:taxa] = leaf[:, None] == np.arange(4)[:, None]
        for node in range(2 * taxa - 2):
            below[taxa + parent[node]] *= stay * below[node] + (1 - stay) * below[node].mean(0)
        return -np.log(below[-1].mean(0)).mean()

    tree = fgc.load(MODELS / "phylogeny.fg", consts={"taxa": taxa, "inner": taxa - 1})
    tree = tree.with_weights(twig=length, branch=length)
    examples = {"leaf_parent": parent[:taxa], "parent": parent[taxa:], "leaf": np.array(list("ACGT"))[leaf.T]}
    np.testing.assert_allclose(tree.nll(examples), pruning())
    with one_core():
        mine, peer = best(lambda: tree.nll(examples), pruning)
    note = f"{mine * 1e3:.0f} ms against {peer * 1e3:.0f}"
    row(f"the NLL of {sites:,} sites on a tree of {taxa} taxa, over numpy", peer / mine, 1, note)


def network(count, nodes=20):
    """(a network in which a node has three states and two parents; a frame of its draws, with a fifth missing)."""
    kind = f"type discrete [ 3 ] {{ {', '.join(LABELS)} }};"
    lines = ["network random {}", *(f"variable v{v} {{ {kind} }}" for v in range(nodes))]
    for v in range(nodes):
        parents = [f"v{u}" for u in RANDOM.choice(v, min(v, 2), replace=False)]
        lines.append(f"probability ( v{v}{' | ' * bool(v)}{', '.join(parents)} ) {{")
        for states in itertools.product(LABELS, repeat=len(parents)):
            numbers = ", ".join(map(str, RANDOM.dirichlet([2, 2, 2])))
            lines.append(f"({', '.join(states)}) {numbers};" if v else f"table {numbers};")
        lines.append("}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "random.bif").write_text("\n".join(lines))
        model = fgc.load(Path(folder, "random.bif"))
    rows = pd.DataFrame(dict(model.given().sample(count, seed=0)))
    return model, rows.mask(RANDOM.random(rows.shape) < 0.2)


def memory():
    model, rows = network(1_000_000)
    model.fit(rows[:100_000])
    tracemalloc.start()
    model.fit(rows)
    peak = tracemalloc.get_traced_memory()[1] / len(rows)
    tracemalloc.stop()
    row("a network of 20 nodes with gaps: a fit's peak bytes a row", peak, 500, at_most=True)


def summary():
    model, rows = network(10_000)
    fitted = model.fit(rows)
    with one_core():
        summarising, fitting = best(lambda: fitted.summary(rows), lambda: model.fit(rows))
    note = f"{summarising * 1e3:.0f} ms against {fitting * 1e3:.0f}"
    row("its summary on 10,000 rows, in times its fit", summarising / fitting, 5, note, at_most=True)


if __name__ == "__main__":
    run(phylogeny, memory, summary)
