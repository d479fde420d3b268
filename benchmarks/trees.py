"""Trees through the public calls: `python benchmarks/trees.py [arcs] [projective]`.

`projective` needs torch and torch-struct.
"""

import warnings
from functools import partial

import numpy as np
from harness import MODELS, best, one_core, row, run

import fgc

ARCS = (MODELS / "arcs.fg").read_text()


def matrix_tree(arc):
    """log Z as a determinant, which fails on scores past a few hundred."""
    weight = np.exp(arc[:, 1:]) * (1 - np.eye(len(arc)))  # [child, parent]
    laplacian = np.diag(weight.sum(1)) - weight
    laplacian[:, 0] = np.exp(arc[:, 0])
    return np.linalg.slogdet(laplacian)[1]


def arcs():
    """log Z of one sentence's spanning trees, from its array of scores, in times numpy's."""
    model, random = fgc.compile(ARCS), np.random.default_rng(0)
    for n, target in ((40, 5), (100, None), (200, None)):
        arc = random.normal(size=(n, n + 1))

        def ours(arc=arc):
            return model.given(arc=arc).log_z().value

        np.testing.assert_allclose(ours(), matrix_tree(arc))
        own, other = best(ours, partial(matrix_tree, arc), repeats=2)
        note = f"{own * 1e3:.3f} ms against {other * 1e3:.3f} ms"
        row(f"log Z of spanning trees, n = {n}", own / other, target, note, at_most=True)


def projective():
    """The NLL of 32 sentences and its gradient, beside torch-struct."""
    import torch
    import torch_struct

    from fgc.torch import Module

    warnings.filterwarnings("ignore", ".*arg_constraints")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    module, count, n = Module(fgc.compile(ARCS.replace("spanning_tree", "projective_tree")), threads=1), 32, 40
    arc = torch.randn(count, n, n + 1, requires_grad=True)

    def batch(shortest):
        lengths = torch.randint(shortest, n + 1, (count,))
        return lengths, module.sample(1, lengths, arc=arc.detach())["head"][0]

    def ours(lengths, head):
        return module(lengths, arc=arc, head=head)

    def theirs(lengths, head):
        """Its scores are [parent, child], with the root's on the diagonal."""
        scores = torch.diagonal_scatter(arc[..., 1:].mT, arc[..., 0], dim1=1, dim2=2)
        truth = (arc.gather(2, head.clamp(min=0)[..., None])[..., 0] * (head >= 0)).sum(1)
        return (torch_struct.DependencyCRF(scores, lengths, multiroot=False).partition - truth).mean()

    for work, shortest, target in (
        ("NLL of projective trees and its gradient, 32 x 40", n, 2),
        ("  with new lengths from 10 to 40 in each step", 10, None),
    ):
        batches = [batch(shortest) for _ in range(4)]
        torch.testing.assert_close(*(torch.autograd.grad(loss(*batches[0]), arc) for loss in (ours, theirs)))
        turns = (
            lambda loss=loss, batches=batches: [loss(*each).backward() for each in batches] for loss in (ours, theirs)
        )
        own, other = (seconds / len(batches) for seconds in best(*turns, repeats=3))
        row(work, other / own, target, f"{own * 1e3:.1f} ms against {other * 1e3:.1f} ms")


if __name__ == "__main__":
    with one_core():
        run(arcs, projective)
