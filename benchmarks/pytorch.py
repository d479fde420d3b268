"""The chain NLL, forward and backward, beside pytorch-crf."""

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


def compare(work, lengths, target, states=17):
    peer = torchcrf.CRF(states, batch_first=True)
    weights = {"T": peer.transitions, "first": peer.start_transitions, "last": peer.end_transitions}
    model = fgc.compile(CHAIN, {"K": states}).with_weights({name: w.detach().numpy() for name, w in weights.items()})
    ours, mask = Module(model, threads=1), torch.arange(max(lengths)) < lengths[:, None]
    scores, tags = torch.randn(*mask.shape, states, requires_grad=True), torch.randint(states, mask.shape)
    losses = (lambda: ours(lengths, U=scores, y=tags), lambda: -peer(scores, tags, mask, reduction="mean"))
    torch.testing.assert_close(losses[0](), losses[1]())
    own, theirs = best(lambda: losses[0]().backward(), lambda: losses[1]().backward(), repeats=50)
    row(work, theirs / own, target, f"{own * 1e3:.2f} ms against {theirs * 1e3:.2f} ms")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with one_core():
        compare("chain NLL and its gradient, 32 x 50, K = 17", torch.full((32,), 50), 5)
        compare("  the same with lengths from 10 to 50", torch.randint(10, 51, (32,)), None)
