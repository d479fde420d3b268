"""Mean field and belief propagation on potts.fg, from the arrays to the marginals, against numpy and JAX."""

import warnings
from functools import partial

import numpy as np
from harness import MODELS, best, one_core, row, run

import fgc

SIDE, STATES, COUPLING, ITERATIONS = 256, 8, 0.8, 100


def potts():
    from baselines import arrays as baselines

    warnings.simplefilter("ignore", fgc.ConvergenceWarning)
    model, unary = fgc.load(MODELS / "potts.fg"), np.random.default_rng(0).normal(size=(SIDE, SIDE, STATES))
    propagate, arrays = baselines.jax_grid_bp(ITERATIONS), (np.float32(unary), np.float32(COUPLING * np.eye(STATES)))
    peers = {
        "meanfield": ("potts_mean_field", lambda: baselines.potts_mean_field(unary, COUPLING, ITERATIONS)),
        "bp": ("jax_grid_bp", lambda: np.asarray(propagate(*arrays))),
    }
    for method, (name, peer) in peers.items():

        def ours(method=method):
            return model.given(U=unary).marginals(method=method, iterations=ITERATIONS, tol=0, threads=1)["y"]

        mine, theirs = best(ours, peer, repeats=9)
        note = f"{1e3 * mine:.0f} ms against {1e3 * theirs:.0f}; marginals differ by {abs(ours() - peer()).mean():.1g}"
        row(f"{ITERATIONS} iterations of {method}, {SIDE}x{SIDE}, K={STATES}, over {name}", theirs / mine, 1.5, note)


def labels():
    """Ten times the labels, under a linear term that is not truncated."""
    warnings.simplefilter("ignore", fgc.ConvergenceWarning)
    model, random = fgc.load(MODELS / "linear_grid.fg"), np.random.default_rng(0)
    for method, query in (("bp", "marginals"), ("trws", "map")):

        def ours(unary, method=method, query=query):
            return getattr(model.given(U=unary), query)(method=method, iterations=20, tol=0, threads=1)

        few, many = best(*(partial(ours, random.normal(size=(32, 32, states))) for states in (50, 500)), repeats=3)
        note = f"{1e3 * many:.0f} ms against {1e3 * few:.0f}"
        row(f"20 iterations of {method}, 32x32, K=500, in times K=50", many / few, 15, note, at_most=True)


if __name__ == "__main__":
    with one_core():
        run(potts, labels)
