"""A model embedded in a PyTorch network: a convolution scores each step of a generated signal, and a CRF links them."""

import torch

import fgc
from fgc.torch import Module

CRF = """
size n
data U[n, 3]: real
var y[n]: 3
weight move[3, 3]
factor for i: U[i, y[i]]
factor for i: move[y[i], y[i+1]]
"""


def batch(count=32, steps=30):
    """A level that goes round 0, 1, 2, under noise."""
    levels = (torch.randint(3, (count, 1)) + (torch.rand(count, steps) < 0.1).cumsum(dim=1)) % 3
    return levels + 0.8 * torch.randn(count, steps), levels


torch.manual_seed(0)
network, crf = torch.nn.Conv1d(1, 3, kernel_size=1), Module(fgc.compile(CRF))
optimiser = torch.optim.Adam([*network.parameters(), *crf.parameters()], lr=0.1)
for _ in range(150):
    signal, levels = batch()
    optimiser.zero_grad()
    crf(U=network(signal[:, None]).mT, y=levels).backward()
    optimiser.step()

signal, levels = batch(200)
print(f"{(signal.round().clamp(0, 2) == levels).float().mean():.2f} right by rounding")
print(f"{(crf.decode(U=network(signal[:, None]).mT)['y'] == levels).float().mean():.2f} right with the CRF")
