import copy
import itertools
import warnings

import numpy as np
import pytest
import torch
from oracle import Oracle
from scipy.special import entr, softmax
from torch.autograd import forward_ad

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
    with pytest.warns(fgc.ConvergenceWarning, match="is approximate"):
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
        ({"mask": torch.ones(4, 3).bool()}, "batch_first"),
        ({"mask": torch.ones(3, 4), "lengths": [1, 1, 1]}, "not both"),
        ({"y": torch.zeros(3, 4, requires_grad=True)}, "only `real` data has a gradient"),
        ({"lengths": [5, 1, 1]}, "from 0 to 4"),
        ({"U": torch.full((3, 4, 3), np.nan, requires_grad=True)}, "NaN"),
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


def test_an_axis_of_links_gives_the_length():
    crf = module("size n\ndata E[n-1, 2, 2]: real\nvar y[n]: 2\nfactor for i in n-1: E[i, y[i], y[i+1]]")
    links = torch.randn(2, 3, 2, 2).double()
    whole = torch.linalg.multi_dot(list(links[0].exp())).sum().log()
    assert crf.log_z([4, 2], E=links).tolist() == pytest.approx([whole.item(), links[1, 0].logsumexp((0, 1)).item()])


def test_training_goes_on_after_inference_mode():
    crf, scores = module(CHAIN), torch.nn.Parameter(torch.zeros(2, 4, 3).double())
    with torch.inference_mode():
        crf.decode(U=scores), crf.marginals(U=scores), crf.entropy(U=scores)
    crf(U=scores, y=torch.zeros(2, 4)).backward()
    expected = crf.marginals(U=scores)["y"] - torch.tensor([1, 0, 0])
    torch.testing.assert_close(scores.grad, expected / 2)


@pytest.mark.parametrize("kind", [torch.bool, torch.uint8, torch.long, torch.bfloat16])
def test_a_mask_serves_as_lengths(kind):
    crf, (data, labels) = module(CHAIN), case(CHAIN)
    mask = (torch.arange(4) < LENGTHS[:, None]).to(kind)
    assert crf(mask, **data, **labels) == crf(mask=mask, **data, **labels) == crf(LENGTHS, **data, **labels)


def test_the_gaps_of_a_mask_are_skipped():
    crf, scores, tags = module(CHAIN), torch.randn(2, 4, 3).double().requires_grad_(), torch.randint(3, (2, 4))
    mask = torch.tensor([[1, 0, 1, 1], [0, 0, 1, 1]]).bool()
    nll, marginals = crf.nll(mask, U=scores, y=tags), crf.marginals(mask, U=scores)["y"]
    best = crf.top(2, mask, U=scores).labels["y"]
    for e, kept in enumerate(mask):
        alone = scores[e, kept][None]
        torch.testing.assert_close(nll[e], crf(U=alone, y=tags[e, kept][None]))
        torch.testing.assert_close(marginals[e, kept], crf.marginals(U=alone)["y"][0])
        assert best[:, e, kept].equal(crf.top(2, U=alone).labels["y"][:, 0])
    nll.sum().backward()
    assert scores.grad.any(-1).equal(mask) and marginals.any(-1).equal(mask) and (best[0] != -100).equal(mask)


def test_parameters_are_saved_by_name():
    def network(names):
        return torch.nn.Sequential(module(f"var y: bool\nweight {names}\nfactor: (training + 2 * b) * y"))

    saved, other = network("training, b"), network("b, training")
    assert list(saved.state_dict()) == ["0.weight_training", "0.weight_b"]
    other.load_state_dict(saved.state_dict())
    assert other[0].weights == saved[0].weights


@pytest.mark.parametrize("options", [{}, {"method": "gibbs", "sweeps": 20}])
def test_an_impossible_example_costs_the_others_nothing(options):
    crf, scores = module(CHAIN, **options), torch.randn(5, 4, 3).double()
    scores[1, 2], scores[4, 0, 1] = -np.inf, -np.inf  # no state at all; none with these labels
    tags, lengths, good = torch.ones(5, 4).long(), torch.tensor([4, 4, 2, 3, 4]), [0, 2, 3]
    inputs = (scores.requires_grad_(), *crf.parameters())
    with warnings.catch_warnings(action="ignore", category=fgc.ConvergenceWarning):
        nll, log_z = crf.nll(lengths, U=scores, y=tags), crf.log_z(lengths, U=scores)
    assert nll.isposinf().tolist() == [0, 1, 0, 0, 1] and log_z.isneginf().tolist() == [0, 1, 0, 0, 0]
    slopes = torch.autograd.grad(nll.sum(), inputs)
    assert all(slope.isfinite().all() for slope in slopes) and not slopes[0][[1, 4]].any()
    if not options:
        alone = crf.nll(lengths[good], U=scores[good], y=tags[good])
        torch.testing.assert_close((nll[good], slopes), (alone, torch.autograd.grad(alone.sum(), inputs)))
        assert not any(slope.any() for slope in torch.autograd.grad(crf(U=scores[1:2], y=tags[1:2]), inputs))


def test_every_query_pads_an_impossible_example():
    crf, (data, _) = module(LOOPY), case(LOOPY)
    known = torch.tensor([[-100] * 4, [1] * 4, [-100] * 4])
    rest = {"lengths": LENGTHS[::2], "x": data["x"][::2], "gain": data["gain"]}
    for query, padding in ((crf.marginals, 0), (crf.decode, -100), (lambda **x: {"s": crf.entropy(**x)}, 0)):
        with pytest.warns(fgc.ModelWarning, match="indices 1 of"):
            found = query(lengths=LENGTHS, **data, s=known)["s"]
        torch.testing.assert_close(found[::2], query(**rest)["s"])
        assert (found[1] == padding).all()
    with pytest.warns(fgc.ModelWarning, match="indices 1 of"):
        assert (crf.sample(2, LENGTHS, **data, s=known)["s"][..., 0] == -100).tolist() == [[0, 1, 0]] * 2
    assert crf.top(2, LENGTHS, **data, s=known).scores.isneginf().tolist() == [[0, 1, 0]] * 2


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.crf = torch.nn.Linear(3, 3).double(), module(CHAIN)

    def forward(self, U, y):
        scores = self.linear(U).tanh()
        loss = self.crf(LENGTHS, U=scores, y=y) + self.crf.weights["T"].square().sum()
        return loss + self.crf.marginals(LENGTHS, U=scores)["y"].square().sum(), self.crf.decode(LENGTHS, U=scores)


@pytest.mark.filterwarnings("ignore:::torch")
def test_a_compiled_network_trains_and_its_copy_has_its_own_weights():
    def step(network):
        loss, best = network(**data, **labels)
        return loss, best, torch.autograd.grad(loss, list(network.parameters()))

    network, (data, labels) = Tagger(), case(CHAIN)
    expected = step(network)
    torch.testing.assert_close(step(torch.compile(network, backend="aot_eager")), expected)
    torch.testing.assert_close(torch.compile(step, backend="eager")(network), expected)
    network.crf.compile(backend="eager")
    twin = copy.deepcopy(network)
    network.crf.weight_T.data.zero_()
    torch.testing.assert_close(step(twin), expected)


class Draws(torch.utils.data.Dataset):
    def __init__(self):
        self.crf = module(CHAIN, seed=1, threads=1)

    def __len__(self):
        return 4

    def __getitem__(self, _):
        return str(self.crf.sample(1, U=torch.zeros(60, 3))["y"].tolist())


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_workers_and_epochs_draw_anew_and_a_run_repeats():
    def epochs(count):
        torch.manual_seed(0)
        return [draw for _ in range(count) for draw in torch.utils.data.DataLoader(draws, None, num_workers=2)]

    (draws := Draws())[0]  # the workers inherit the compiled kernels
    found = epochs(2)
    assert len(set(found)) == 8 and epochs(1) == found[:4]


@pytest.mark.parametrize("options", [{}, {"method": "gibbs", "sweeps": 20}])
def test_manual_seed_seeds_the_draws(options):
    def run(seed):
        crf = module(CHAIN, **options)
        torch.manual_seed(seed)
        with warnings.catch_warnings(action="ignore"):
            return [crf.sample(8, U=torch.zeros(9, 3))["y"].tolist() for _ in range(2)], crf(U=torch.zeros(9, 3)).item()

    assert run(1) == run(1) != run(2)
    assert run(1)[0][0] != run(1)[0][1]


@pytest.mark.parametrize("text", [CHAIN, LOOPY], ids=["chain", "loopy"])
def test_queries_match_enumeration(text):
    crf, (data, labels) = module(text), case(text)
    (name,) = labels
    domain = [0, 1, 2] if text == CHAIN else [1, -1]
    known = {name: torch.full((3, 4), -100)}
    known[name][0, 1] = 1
    marginals, entropy = crf.marginals(LENGTHS, **data, **known)[name], crf.entropy(LENGTHS, **data, **known)
    best, scores = crf.top(5, LENGTHS, **data, **known)
    draws = crf.sample(4000, LENGTHS, **data, **known)[name]
    for e, n in enumerate(LENGTHS.tolist()):
        own = {key: (value[e, :n] if value.ndim else value).tolist() for key, value in data.items()}
        oracle = Oracle(text, data={**own, "n": n}, weights=dict(crf.fitted().weights))
        states = np.array([state for state in itertools.product(domain, repeat=n) if e or state[1] == 1])
        listed = np.array([oracle.score({name: state.tolist()}) for state in states])
        p = softmax(listed)
        truth = np.einsum("s,sik->ik", p, states[..., None] == domain)
        assert marginals[e, :n].detach() == pytest.approx(truth) and not marginals[e, n:].any()
        assert entropy[e].item() == pytest.approx(entr(p).sum(), abs=1e-12)
        assert (draws[:, e, :n, None].numpy() == domain).mean(0) == pytest.approx(truth, abs=0.04)
        order = np.argsort(-listed)[: min(5, np.count_nonzero(p))]
        assert scores[:, e].tolist() == pytest.approx([*listed[order], *[-np.inf] * (5 - len(order))])
        assert best[name][:, e, :n].tolist() == states[order].tolist() + [[-100] * n] * (5 - len(order))


@pytest.mark.parametrize("text", [CHAIN, LOOPY], ids=["chain", "loopy"])
def test_derivatives_of_queries_match_finite_differences(text):
    crf, (data, labels) = module(text), case(text)
    (name,) = labels
    inputs = (*(tensor.requires_grad_() for tensor in data.values()), *crf.parameters())
    some = {name: labels[name].masked_fill(torch.arange(4) != 1, -100)}
    for query in (
        lambda *_: crf.marginals(LENGTHS, **data)[name],
        lambda *_: crf.marginals(LENGTHS, **data, **some)[name],
        lambda *_: crf.entropy(LENGTHS, **data),
        lambda *_: crf.top(2, LENGTHS, **data).scores.clamp(min=-99),
    ):
        assert torch.autograd.gradcheck(query, inputs, fast_mode=True, atol=1e-7, rtol=1e-6)
    assert torch.autograd.gradgradcheck(lambda *_: crf.nll(LENGTHS, **data, **labels), inputs, fast_mode=True)


def test_the_log_of_a_tiny_marginal_has_its_gradient():
    crf, scores = module(CHAIN), torch.randn(1, 4, 3).double()
    scores[0, 1:3, 0] = -200
    scores[0, 0, 2] = -np.inf
    inputs = (scores.requires_grad_(), crf.weights["T"])
    slopes = torch.autograd.grad(-crf.marginals(U=scores)["y"][0, 1, 0].log(), inputs)
    torch.testing.assert_close(slopes, torch.autograd.grad(crf(U=scores, y=[[-100, 0, -100, -100]]), inputs))


def test_a_derivative_that_is_not_given_raises():
    def slope(value):
        return torch.autograd.grad(value.square().sum(), scores, create_graph=True)[0]

    crf, sampled = module(CHAIN), module(CHAIN, method="gibbs", seed=0)
    scores = torch.randn(1, 4, 3).double().requires_grad_()
    for last in (
        slope(crf.marginals(U=scores)["y"]),
        slope(crf.entropy(U=scores)),
        slope(slope(crf.log_z(U=scores))),
        slope(sampled.nll(U=scores, y=[[0, 1, 2, 0]])),
        module(CHAIN, method="bp").marginals(U=scores)["y"],
        module(CHAIN, method="bp").entropy(U=scores),
    ):
        with pytest.raises(fgc.LimitError, match="derivative"):
            last.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        crf.log_z(U=forward_ad.make_dual(scores.detach(), torch.ones_like(scores)))


def test_a_chain_builds_no_ground_graph_and_its_examples_may_weigh_differently():
    text = CHAIN.replace("weight T[3, 3], ", "data T[3, 3]: real\nweight ")
    crf, (data, labels), shares = module(text), case(CHAIN), torch.tensor([1.0, -2.0, 0.5]).double()
    data = {"U": data["U"].requires_grad_(), "T": torch.randn(3, 3).double().requires_grad_()}
    assert torch.autograd.gradcheck(lambda U, T: crf.nll(LENGTHS, U=U, T=T, **labels) @ shares, [*data.values()])
    with torch.no_grad():
        draws, marginals = crf.sample(4000, LENGTHS, **data)["y"], crf.marginals(LENGTHS, **data)["y"]
    assert ((draws == 0).double().mean(0) - marginals[..., 0]).abs().max() < 0.04
    assert crf._grounds._last is None
