"""The chain NLL, forward and backward, beside pytorch-crf. A turn is ten steps in a row, or one."""

import torch
import torchcrf
from harness import best, one_core, row

import fgc
from fgc.torch import Module

CHAIN = """
size n, K
data U[n, K]: real
var y[n]: K
weight T[K, K], first[K], last[K]
factor for i: U[i, y[i]]
factor for i: T[y[i], y[i+1]]
factor: first[y[0]] + last[y[n-1]]
"""


def compare(work, shortest, steps, target=None, states=17, shape=(32, 50), where="cpu", **options):
    peer = torchcrf.CRF(states, batch_first=True)
    weights = {"T": peer.transitions, "first": peer.start_transitions, "last": peer.end_transitions}
    model = fgc.compile(CHAIN, {"K": states}).with_weights({name: w.detach().numpy() for name, w in weights.items()})
    module, peer = Module(model, threads=1, **options).to(where), peer.to(where)
    scores, tags = torch.randn(*shape, states, requires_grad=True, device=where), torch.randint(states, shape).to(where)

    def ours(lengths):
        return module(lengths, U=scores, y=tags)

    def theirs(lengths):
        return -peer(scores, tags, torch.arange(shape[1], device=where) < lengths[:, None], reduction="mean")

    def lengths():
        return torch.randint(shortest, shape[1] + 1, shape[:1], device=where)

    def turn(loss):
        for _ in range(steps):
            loss(lengths()).backward()
        scores.grad[0, 0, 0].item()  # which waits for a GPU

    torch.testing.assert_close(ours(same := lengths()), theirs(same))
    turns = (lambda: turn(ours), lambda: turn(theirs))
    own, other = (seconds / steps for seconds in best(*turns))
    row(work, other / own, target, f"{own * 1e3:.2f} ms against {other * 1e3:.2f} ms")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with one_core():
        compare("chain NLL and its gradient, 32 x 50, K = 17", 50, 10, 5)
        compare("  a step at a time, with the caches left cold by the other side", 50, 1)
        compare("  with new lengths from 10 to 50 in each step", 10, 10)
