"""The PyTorch module with tensors on other devices, against the CPU. Without a GPU the devices are mocked."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from numba import config, cuda

import fgc

torch = pytest.importorskip("torch")

from fgc.runtime.cuda import kernels  # noqa: E402
from fgc.torch import Module  # noqa: E402

CHAIN = "size n\ndata U[n, 2]: real\nvar y[n]: 2\nweight T[2, 2]\n"
CHAIN += "factor for i: U[i, y[i]]\nfactor for i: T[y[i], y[i+1]]\n"
MODELS = {
    "chain": CHAIN,
    "second order": CHAIN + "factor for i: 0.7 * (y[i] == y[i+2])",
    "global": CHAIN + "require: count(y[i] == 1 for i) <= 2",
}


class Away(torch.Tensor):
    """Host memory that behaves as if it lay on the device `where`."""

    where, busy = None, False  # `busy`: whether its stream has work that nobody has waited for
    device = property(lambda self: Away.where)
    is_cuda = property(lambda self: Away.where.type == "cuda")

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        name = getattr(function, "__name__", "")
        assert name not in ("numpy", "__array__"), "numpy cannot read a tensor on a device"
        near = [x for x in arguments if type(x) is torch.Tensor and x.ndim]
        assert not near or name in ("__get__", "__set__", "backward"), f"{name} mixes two devices"
        result = super().__torch_function__(function, types, arguments, keywords)
        if isinstance(result, Away) and name != "detach":
            Away.busy = True
            assert Away.where.type == "cuda" or result.as_subclass(torch.Tensor).dtype != torch.float64
        return result


@pytest.fixture
def seen(monkeypatch):
    """Mocks the devices, and lists the GPU that each kernel was launched on."""
    if not config.ENABLE_CUDASIM:
        return None
    launched, current, launch, to = [], [0], kernels.GPUKernel.launch, torch.Tensor.to

    def moved(tensor, where):
        if not isinstance(where, torch.device):
            return to(tensor, where)
        assert where.type != "mps" or tensor.dtype != torch.float64
        return tensor.as_subclass(torch.Tensor if where.type == "cpu" else Away)

    def placing(make):
        return lambda *a, device=None, **k: moved(make(*a, **k), device) if device else make(*a, **k)

    def viewed(tensor):
        assert not Away.busy, "a kernel would race with the tensor's stream"
        return type(cuda.to_device(np.zeros(1)))(tensor.cpu().numpy())

    class Gpus:
        @contextmanager
        def __getitem__(self, index):
            current.append(index)
            yield
            current.pop()

    for name in ("tensor", "as_tensor", "zeros"):
        monkeypatch.setattr(torch, name, placing(getattr(torch, name)))
    monkeypatch.setattr(torch.Tensor, "to", moved)
    stream = SimpleNamespace(synchronize=lambda: setattr(Away, "busy", False))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda where: stream)
    monkeypatch.setattr(cuda, "as_cuda_array", viewed, raising=False)
    monkeypatch.setattr(cuda, "gpus", Gpus())
    monkeypatch.setattr(kernels.GPUKernel, "launch", lambda *a: (launched.append(current[-1]), launch(*a)))
    return launched


def answers(text, where, **options):
    torch.manual_seed(0)
    crf = Module(fgc.compile(text).with_weights({"T": [[0.3, -1], [0, 0.5]]}), **options)
    leaves = torch.randn(2, 4, 2, requires_grad=True), crf.weight_T
    given = {"lengths": torch.tensor([4, 3]).to(where), "U": leaves[0].to(where)}
    crf._parameters["weight_T"] = leaves[1].to(where)
    losses = [crf.nll(**given, y=torch.tensor([[0, 1, 0, 0], [1, 0, 0, 0]]).to(where))]
    found = [crf.decode(**given)["y"]] if "method" not in options else []
    if found:
        losses += [crf.marginals(**given)["y"], crf.entropy(**given), crf.top(2, **given).scores]
        draws = crf.sample(2000, **given)["y"]  # a seed gives other draws than on the CPU
        assert draws.device == where
        torch.testing.assert_close(draws.cpu().eq(1).float().mean(0), losses[1].cpu()[..., 1], atol=0.05, rtol=0)
    assert {tensor.device for tensor in losses + found} == {where}
    slopes = [torch.autograd.grad(loss.cpu().square().sum(), leaves, retain_graph=True) for loss in losses]
    return [tensor.cpu() for tensor in losses + found], [[slope.cpu() for slope in pair] for pair in slopes]


def place(kind):
    if not config.ENABLE_CUDASIM and not (kind == "cuda" and torch.cuda.is_available()):
        pytest.skip(f"there is no {kind} device")
    Away.where = torch.device(kind, 1 if config.ENABLE_CUDASIM else torch.cuda.device_count() - 1)
    return Away.where


@pytest.mark.parametrize(("kind", "model"), [*(("cuda", name) for name in MODELS), ("mps", "chain")])
def test_answers_are_those_of_the_cpu(seen, kind, model):
    torch.testing.assert_close(answers(MODELS[model], place(kind)), answers(MODELS[model], torch.device("cpu")))
    assert seen is None or set(seen) == ({1} if (kind, model) == ("cuda", "chain") else set())


def test_draws_are_made_on_the_tensors_gpu(seen):
    [loss], [slopes] = answers(CHAIN, place("cuda"), method="gibbs", draws=2, chains=2, sweeps=2, burn=1)
    assert loss.isfinite().all() and slopes[0].sum(-1).abs().max() < 1e-5
    assert seen is None or set(seen) == {1}


def test_the_cpu_can_be_asked_for(seen):
    torch.testing.assert_close(answers(CHAIN, place("cuda"), device="cpu"), answers(CHAIN, torch.device("cpu")))
    assert not seen
