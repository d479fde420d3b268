"""A model as a `torch.nn.Module`: its parameters, and its queries as padded tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from fgc.base.errors import DataError, OptionError
from fgc.compiler.ir.program import Weight
from fgc.model import Model
from fgc.runtime.core.options import Options, whole
from fgc.runtime.learning import coordinates
from fgc.torch import devices
from fgc.torch.batches import Padded
from fgc.torch.call import Call, Grounds

_PREFIX = "weight_"  # of parameters' names, since a weight's own may be one that torch keeps for itself


class Ranked(NamedTuple):
    labels: dict[str, Tensor]  # [count, examples, ...]
    scores: Tensor  # [count, examples]


class Module(torch.nn.Module):
    """A model's weights as parameters, with its data and labels as keyword tensors: `crf.nll(U=scores, y=tags)`.

    A tensor has a first axis over the examples, or none if it is data that they share. `lengths` gives a size for each
    example, and the rest of that axis is padding; it may be a mask. `options` are those of queries; `time` bounds one
    call. Without a `seed`, draws come from PyTorch's generator.
    """

    _given = frozenset({"seed"})  # the options that were set

    def __init__(self, model: Model, *, draws: int = 32, **options: Any) -> None:
        super().__init__()
        known = model._parameters
        for name, weight in model._program.weights.items():
            axes = weight.label_axes
            if weight.text_axes or any(
                a.sizes - known.sizes.keys() or not a.extent(known.sizes, known.domains) for a in axes
            ):
                raise DataError(
                    f"the shape of `{name}` is not known", hint="fix its sizes in `consts`; it can have no `text` axis"
                )
        if model._program.network:
            raise OptionError("a network of tables has no scores to differentiate", hint="convert it to .fg")
        self.model, self.draws, self._options = model, whole(1)("draws", draws), Options.of(**{"time": 1.0, **options})
        self.exact = True  # whether the last call's result was
        self._given = frozenset(name for name, value in options.items() if value is not None)
        self._calls, self._grounds = 0, Grounds(model._program)
        for name, weight in model._program.weights.items():
            value = model.weights[name]
            value = coordinates.free(weight, value) if coordinates.is_mapped(weight) else value
            parameter = torch.nn.Parameter(torch.tensor(value, dtype=torch.get_default_dtype()))
            self.register_parameter(_PREFIX + name, parameter)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The parameters by name. A simplex or strictly bounded weight is a function of its parameter."""
        return {name: _declared(w, getattr(self, _PREFIX + name)) for name, w in self.model._program.weights.items()}

    def fitted(self) -> Model:
        """The model with the present weights."""
        return self.model.with_weights(
            {name: value.detach().cpu().double().numpy() for name, value in self._tied().items()}
        )

    def forward(self, lengths: Any = None, **tensors: Any) -> Tensor:
        """The mean of `nll`."""
        return self.nll(lengths, **tensors).mean()

    def nll(self, lengths: Any = None, **tensors: Any) -> Tensor:
        """[examples]. A label of -100, or a variable that is not given, is summed out.

        Where exact inference does not fit, this is `mean(score(draws)) - score(truth)`: not the NLL, but with an
        estimate of its gradient.
        """
        call, returned = self._call(lengths, tensors)
        return returned(call.nll())

    def log_z(self, lengths: Any = None, **tensors: Any) -> Tensor:
        """[examples], over the states that fit any labels. It is an estimate where exact inference does not fit."""
        call, returned = self._call(lengths, tensors)
        return returned(call.log_z())

    def entropy(self, lengths: Any = None, **tensors: Any) -> Tensor:
        """[examples], in nats, given any labels."""
        call, returned = self._call(lengths, tensors)
        return returned(call.entropy())

    def marginals(self, lengths: Any = None, **tensors: Any) -> dict[str, Tensor]:
        """Each variable's probabilities [examples, ..., labels], given any labels, and padded with 0."""
        call, returned = self._call(lengths, tensors)
        mu, layout = call.marginals(), call.ground.layout
        return {name: returned(call.given.probabilities(layout, name, mu)) for name in layout.fields}

    def decode(self, lengths: Any = None, **tensors: Any) -> dict[str, Tensor]:
        """The best labels of each variable, keeping any that are given, padded with -100."""
        with torch.no_grad():
            call, returned = self._call(lengths, tensors)
        return {name: returned(labels) for name, labels in call.given.labels(call.ground.layout, call.map()).items()}

    def sample(self, count: int, /, lengths: Any = None, **tensors: Any) -> dict[str, Tensor]:
        """Draws of each variable [count, examples, ...], as `decode` gives its labels."""
        with torch.no_grad():
            call, returned = self._call(lengths, tensors)
        states = call.sample(whole(1)("count", count))
        return {name: returned(labels) for name, labels in call.given.labels(call.ground.layout, states).items()}

    def top(self, count: int, /, lengths: Any = None, **tensors: Any) -> Ranked:
        """The best assignments, best first, and their scores. Past an example's last they are -100 and -inf."""
        call, returned = self._call(lengths, tensors)
        states, scores = call.top(whole(1)("count", count))
        labels = call.given.labels(call.ground.layout, states)
        return Ranked({name: returned(each) for name, each in labels.items()}, returned(scores))

    def _call(self, lengths: Any, tensors: dict[str, Any]) -> tuple[Call, Callable[[Tensor], Tensor]]:
        """(the call, what gives a result the type and device of the inputs)."""
        fields = self.model._program.schema.fields
        given = Padded(self.model._program.schema, self.model._parameters, tensors, lengths)
        real = {
            name: given.tensors[name]
            for name in given.tensors
            if isinstance(tensors[name], Tensor) and (fields[name].role, fields[name].type) == ("data", "real")
        }
        for name in given.tensors.keys() - real.keys():
            if _varies(given.tensors[name]) and torch.is_grad_enabled():
                raise DataError(f"only `real` data has a gradient, and `{name}` needs one", hint="call its `.detach()`")
        numbers = [*real.values(), *(getattr(self, _PREFIX + name) for name in self.model._program.weights)]
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in numbers), torch.float32)
        device = next((tensor.device for tensor in (*numbers, *given.tensors.values())), devices.HOST)
        home = devices.HOST if "device" in self._given and self._options.device == "cpu" else devices.home(device)
        stays = home.type == "cuda" and not self.model._compiled.global_terms
        kept = {name: tensor for name, tensor in real.items() if stays or _varies(tensor)}
        filler, partition = self._grounds.of(given, frozenset(kept), home)
        inputs = {name: tensor.to(home) for name, tensor in (kept | self._tied()).items()}
        call = Call(given, filler, partition, inputs, replace(self._options, device="cpu"), self.draws, self._seed)

        def returned(result: Tensor) -> Tensor:
            self.exact = call.exact
            return (result.to(dtype) if result.is_floating_point() else result).to(device)

        return call, returned

    def _seed(self) -> int:
        if "seed" not in self._given:
            return int(torch.randint(2**62, (), device=devices.HOST))
        self._calls += 1
        return (self._options.seed + self._calls) % 2**64

    def _tied(self) -> dict[str, Tensor]:
        """Symmetric, and first put back within their bounds, which an optimiser's step may have left."""
        tied = {}
        for (name, value), weight in zip(self.weights.items(), self.model._program.weights.values(), strict=True):
            if (weight.lower > -np.inf or weight.upper < np.inf) and not coordinates.is_mapped(weight):
                value.data.clamp_(weight.lower, weight.upper)
            tied[name] = (value + value.mT) / 2 if weight.symmetric else value
        return tied

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_grounds": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._grounds = Grounds(self.model._program)
        if (numbered := self._modules.pop("values", None)) is not None:  # saved by version 0.1
            for name, parameter in zip(self.model._program.weights, numbered.parameters(), strict=True):
                self.register_parameter(_PREFIX + name, parameter)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for number, name in enumerate(self.model._program.weights):
            if (numbered := f"{prefix}values.{number}") in state_dict:  # saved by version 0.1
                state_dict[prefix + _PREFIX + name] = state_dict.pop(numbered)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _varies(tensor: Tensor) -> bool:
    """Whether autograd follows it, backward or forward."""
    return tensor.requires_grad or unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _declared(weight: Weight, x: Tensor) -> Tensor:
    """`coordinates.declared`, in tensors."""
    if not coordinates.is_mapped(weight):
        return x
    x, width = x.to(devices.home(x.device)).double(), weight.upper - weight.lower
    if weight.simplex:
        return x * x / (x * x).sum(-1, keepdim=True)
    if width < np.inf:
        return weight.lower + width * x.sigmoid()
    return weight.lower + x.exp() if weight.strict[0] else weight.upper - x.exp()
