import copy

import numpy as np
import pytest
import torch
from oracle import Oracle

import fgc
from fgc.torch import Module

CHAIN = """
size n
data U[n, 3]: real
var y[n]: 3
weight T[3, 3], first[3]
factor for i: U[i, y[i]]
factor for i: T[y[i], y[i+1]]
factor: first[y[0]]
"""
# Scores that are not linear in the data, data that all examples share, tied weights, and a global factor.
LOOPY = """
size n
domain Spin = {1, -1}
data x[n, 2]: real
data gain: real
var s[n]: Spin
weight w[2], pull >= 0, crowd[0..4]
symmetric weight pair[Spin, Spin]
factor for i: sum(x[i, k] * w[k] for k) * s[i] + max(exp(x[i, k]) for k) * (s[i] == 1)
factor for i, j if i < j: gain * pair[s[i], s[j]]
factor for i, j if i < j: pull * (abs(x[i, 0] - x[j, 0]) if s[i] == s[j] and x[i, 1] > 0 else 0)
factor: crowd[count(s[i] == 1 for i)]
require: any(s[i] == -1 for i)
"""
LENGTHS = torch.tensor([4, 1, 3])


def module(text, **options):
    torch.manual_seed(0)
    made = Module(fgc.compile(text), **options).double()
    for value in made.parameters():
        torch.nn.init.uniform_(value, 0.1, 1)
    return made


def case(text):
    if text == CHAIN:
        return {"U": torch.randn(3, 4, 3).double()}, {"y": torch.tensor([[0, 2, -100, 1], [1, 7, 7, 7], [2, 2, 0, 7]])}
    data = {"x": torch.randn(3, 4, 2).double(), "gain": torch.tensor(0.7).double()}
    return data, {"s": torch.tensor([[1, -1, -1, 1], [-1, 0, 0, 0], [1, 1, -1, 0]])}


@pytest.mark.parametrize("text", [CHAIN, LOOPY], ids=["chain", "loopy"])
def test_values_match_enumeration_and_gradients_finite_differences(text):
    crf = module(text)
    data, labels = case(text)
    (name,) = labels
    for tensor in data.values():
        tensor.requires_grad_()
    nll, log_z, best = crf.nll(LENGTHS, **data, **labels), crf.log_z(LENGTHS, **data), crf.decode(LENGTHS, **data)[name]
    for e, n in enumerate(LENGTHS.tolist()):
        own = {key: (value[e, :n] if value.ndim else value).tolist() for key, value in data.items()}
        seen = {name: [None if label == -100 else label for label in labels[name][e, :n].tolist()]}
        free, clamped = (
            Oracle(text, data={**own, "n": n}, weights=dict(crf.fitted().weights), evidence=x) for x in ({}, seen)
        )
        assert (log_z[e].item(), nll[e].item()) == pytest.approx((free.log_z(), free.log_z() - clamped.log_z()))
        assert free.score({name: best[e, :n].tolist()}) == pytest.approx(
            fgc.compile(text).with_weights(crf.fitted().weights).given(own).map().score
        )
        assert best[e, n:].tolist() == [-100] * (4 - n)
    # gradcheck moves its inputs in place, the parameters among them.
    for loss in (crf.nll, crf):  # examples that weigh unequally, and equally
        inputs = (*data.values(), *crf.parameters())
        assert torch.autograd.gradcheck(lambda *_, loss=loss: loss(LENGTHS, **data, **labels), inputs)
    assert crf.exact


def test_the_sampled_surrogate_has_the_likelihood_s_gradient():
    slopes = []
    for options in ({}, {"method": "gibbs", "draws": 4000, "sweeps": 500, "seed": 0}):
        crf = module(CHAIN, **options)
        data, labels = case(CHAIN)
        crf(LENGTHS, U=data["U"].requires_grad_(), **labels).backward()
        slopes.append(np.concatenate([data["U"].grad.ravel(), crf.weights["T"].grad.ravel()]))
    assert slopes[1] == pytest.approx(slopes[0], abs=0.03)
    assert not crf.exact


def test_a_model_that_is_too_wide_says_that_it_samples():
    text = "size n\ndata U[n]: real\nvar y[n]: bool\nfactor for i: U[i] * y[i]\n"
    text += "factor for i, j if i < j: 0.001 * (y[i] == y[j])"
    scores = torch.zeros(1, 40, requires_grad=True)
    with pytest.warns(fgc.ConvergenceWarning, match="from draws"):
        log_z = Module(fgc.compile(text), seed=0, time=0.3).log_z(U=scores)
    log_z.backward()
    assert log_z.item() == pytest.approx(40 * np.log(2) + 0.39, abs=0.05)
    assert scores.grad.mean().item() == pytest.approx(0.5, abs=0.05)


def test_training_keeps_bounds_and_the_module_copies():
    crf = Module(fgc.compile("var a, b: bool\nweight keys >= 0, w\nfactor: keys * a + w * b"))
    optimiser = torch.optim.SGD(crf.parameters(), lr=2)
    for _ in range(60):
        optimiser.zero_grad()
        crf(a=[0, 0, 0, 1], b=[0, 1, 1, 1]).backward()
        optimiser.step()
    assert dict(copy.deepcopy(crf).fitted().weights) == pytest.approx({"keys": 0, "w": np.log(3)}, abs=1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"y": torch.full((3, 4), 3)}, "holds 3, which is not a label"),
        ({"y": torch.zeros(2, 4)}, "different numbers of examples"),
        ({"y": torch.zeros(3, 5)}, "should end in"),
        ({"Y": 0}, "did you mean `y`"),
        ({"lengths": [5, 1, 1]}, "from 0 to 4"),
        ({"U": torch.full((3, 4, 3), np.nan, requires_grad=True)}, "NaN"),
        ({"U": torch.full((3, 4, 3), -np.inf), "y": torch.zeros(3, 4)}, "example 1 allow no state"),
    ],
)
def test_bad_tensors_are_named(given, message):
    with pytest.raises(fgc.Error, match=message):
        module(CHAIN).nll(**{"U": torch.zeros(3, 4, 3), **given})


def test_states_that_one_batch_forbids_are_free_in_the_next():
    crf, scores = module(CHAIN), torch.zeros(1, 4, 3).double()
    expected = module(CHAIN).log_z(U=scores.requires_grad_()).item()
    crf.log_z(U=scores + torch.tensor([0, 0, -np.inf]))
    assert crf.log_z(U=scores).item() == expected
