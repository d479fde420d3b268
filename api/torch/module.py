"""A model as a `torch.nn.Module`: its parameters, and its queries as padded tensors."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.utils.data import get_worker_info

from fgc.base.errors import DataError, ImpossibleError, ModelWarning, OptionError, listing
from fgc.model import Model
from fgc.runtime.core.options import Options, whole
from fgc.runtime.learning import covariances
from fgc.torch import devices
from fgc.torch.batches import Padded
from fgc.torch.call import Call
from fgc.torch.derivatives import uncompiled
from fgc.torch.grounded import Grounds
from fgc.torch.transforms import Transform

_PREFIX = "weight_"  # of parameters' names, since a weight's own may be one that torch keeps for itself
_STRIDE = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: keeps the seeds of consecutive workers far apart
_VALUE = ""  # the key of the result that is no variable's

Results = dict[str, Tensor]


class Ranked(NamedTuple):
    labels: dict[str, Tensor]  # [count, examples, ...]
    scores: Tensor  # [count, examples]


class Module(torch.nn.Module):
    """A model's weights as parameters, with its data and labels as keyword tensors: `crf.nll(U=scores, y=tags)`.

    A tensor has a first axis over the examples, or none if it is data that they share. `lengths` gives a size for each
    example, and the rest of that axis is padding; it may be a mask. `options` are those of queries; `time` bounds one
    call. Without a `seed`, draws come from PyTorch's generator.
    """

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
        self._given = frozenset(name for name, value in options.items() if value is not None)  # the options set
        self._calls, self._grounds, self._transforms = 0, Grounds(model._program), _transforms(model)
        for name, weight in model._program.weights.items():
            value = model.weights[name]
            if weight.covariance:
                u, d = covariances.factors(value)
                value = np.tril(u, -1) + np.eye(u.shape[-1]) * np.log(d)[..., None]
            else:
                value = self._transforms[name].coordinates.free(value.ravel()).reshape(value.shape)
            parameter = torch.nn.Parameter(torch.tensor(value, dtype=torch.get_default_dtype()))
            self.register_parameter(_PREFIX + name, parameter)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The parameters by name. A weight that is transformed or has a guard is a function of its parameter."""
        return {name: each.declared(getattr(self, _PREFIX + name)) for name, each in self._transforms.items()}

    def fitted(self) -> Model:
        """The model with the present weights."""
        return self.model.with_weights(
            {name: value.detach().cpu().double().numpy() for name, value in self._tied().items()}
        )

    def forward(self, lengths: Any = None, **tensors: Any) -> Tensor:
        """The mean of `nll`."""
        return self.nll(lengths, **tensors).mean()

    def nll(self, lengths: Any = None, **tensors: Any) -> Tensor:
        """Each example's negative log likelihood. A label of -100, or a variable that is not given, is summed out.

        Where exact inference does not fit, this is `mean(score(draws)) - score(truth)`: not the NLL, but with an
        estimate of its gradient.
        """
        return self._ask(lengths, tensors, lambda call: {_VALUE: call.nll()}, _only(np.inf))[_VALUE]

    def log_z(self, lengths: Any = None, **tensors: Any) -> Tensor:
        """Each example's log Z, over the states that fit any labels.

        It is an estimate where exact inference does not fit.
        """
        return self._ask(lengths, tensors, lambda call: {_VALUE: call.log_z()}, _only(-np.inf))[_VALUE]

    def entropy(self, lengths: Any = None, **tensors: Any) -> Tensor:
        """Each example's entropy in nats, given any labels."""
        return self._ask(lengths, tensors, lambda call: {_VALUE: call.entropy()}, _only(0.0), warn=True)[_VALUE]

    def marginals(self, lengths: Any = None, **tensors: Any) -> dict[str, Tensor]:
        """Each variable's probabilities [examples, ..., labels], given any labels, and padded with 0."""

        def query(call: Call) -> Results:
            return {name: call.given.probabilities(name, mu) for name, mu in call.marginals().items()}

        return self._ask(lengths, tensors, query, lambda given: given.padding(probabilities=True), warn=True)

    @torch.no_grad()
    def decode(self, lengths: Any = None, **tensors: Any) -> dict[str, Tensor]:
        """The best labels of each variable, keeping any that are given, padded with -100."""

        def query(call: Call) -> Results:
            return call.given.labels(call.map())

        return self._ask(lengths, tensors, query, Padded.padding, warn=True)

    @torch.no_grad()
    def sample(self, count: int, /, lengths: Any = None, **tensors: Any) -> dict[str, Tensor]:
        """Draws of each variable [count, examples, ...], as `decode` gives its labels."""

        def query(call: Call) -> Results:
            return call.given.labels(call.sample(count))

        count = whole(1)("count", count)
        return self._ask(lengths, tensors, query, lambda given: given.padding(count), axis=1, warn=True)

    def top(self, count: int, /, lengths: Any = None, **tensors: Any) -> Ranked:
        """The best assignments, best first, and their scores. Past an example's last they are -100 and -inf."""

        def query(call: Call) -> Results:
            states, scores = call.top(count)
            return {**call.given.labels(states), _VALUE: scores}

        def blank(given: Padded) -> Results:
            return {**given.padding(count), _VALUE: torch.full((count, 1), -np.inf)}

        count = whole(1)("count", count)
        found = self._ask(lengths, tensors, query, blank, axis=1)
        return Ranked({name: found[name] for name in found if name != _VALUE}, found[_VALUE])

    @uncompiled
    def _ask(
        self,
        lengths: Any,
        tensors: dict[str, Any],
        query: Callable[[Call], Results],
        blank: Callable[[Padded], Results],
        *,
        axis: int = 0,
        warn: bool = False,
    ) -> Results:
        """A query's results, with the examples along `axis`, in the type and on the device of the inputs.

        An impossible example gets `blank`, whose gradient is 0. The batch is halved until each such example is alone,
        since examples share tables, and one's 0/0 would reach the gradients of all.
        """
        fields = self.model._program.schema.fields
        given = Padded(self.model._program.schema, self.model._parameters, tensors, lengths)
        real = [
            name
            for name in given.tensors
            if isinstance(tensors[name], Tensor) and (fields[name].role, fields[name].type) == ("data", "real")
        ]
        for name in given.tensors.keys() - real:
            if _varies(given.tensors[name]) and torch.is_grad_enabled():
                raise DataError(f"only `real` data has a gradient, and `{name}` needs one", hint="call its `.detach()`")
        numbers = [*map(given.tensors.__getitem__, real), *(getattr(self, _PREFIX + w) for w in self.model.weights)]
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in numbers), torch.float32)
        device = next((tensor.device for tensor in (*numbers, *given.tensors.values())), devices.HOST)
        impossible: list[int] = []

        def answer(first: int, end: int) -> Results:
            part = given if end - first == given.count else given.part(first, end)
            try:
                found = query(call := self._call(part, real, device))
                self.exact &= call.exact
            except ImpossibleError:
                if end - first > 1:
                    left, right = answer(first, (first + end) // 2), answer((first + end) // 2, end)
                    return {name: torch.cat([left[name], right[name]], axis) for name in left}
                impossible.append(first)
                zero = sum(tensor.flatten()[:0].sum().cpu() for tensor in numbers)  # keeps `backward` possible
                found = {name: x + zero if x.is_floating_point() else x for name, x in blank(part).items()}
            return {name: (x.to(dtype) if x.is_floating_point() else x).to(device) for name, x in found.items()}

        self.exact = True
        results = answer(0, given.count)
        if impossible and warn:
            message = f"the scores and labels allow no state at the indices {listing(impossible)} of the batch"
            warnings.warn(f"{message}, so the results there are padding", ModelWarning, stacklevel=4)
        return results

    def _call(self, given: Padded, real: list[str], device: torch.device) -> Call:
        """`real` names the real data that came as tensors, and `device` is that of the inputs."""
        home = devices.HOST if "device" in self._given and self._options.device == "cpu" else devices.home(device)
        stays = home.type == "cuda" and not self.model._compiled.global_terms
        kept = {name: given.tensors[name] for name in real if stays or _varies(given.tensors[name])}
        inputs = {name: tensor.to(home) for name, tensor in (kept | self._tied()).items()}
        return Call(self._grounds, given, inputs, home, replace(self._options, device="cpu"), self.draws, self._seed)

    def _seed(self) -> int:
        if "seed" not in self._given:
            return int(torch.randint(2**62, (), device=devices.HOST))
        self._calls += 1
        worker = get_worker_info()  # each has a copy of the count, and a seed of its own in each epoch
        return (self._options.seed + self._calls + (worker.seed * _STRIDE if worker else 0)) % 2**64

    def _tied(self) -> dict[str, Tensor]:
        """Symmetric, and first put back within their bounds, which an optimiser's step may have left."""
        declared = self.model._program.weights
        for name, weight in declared.items():
            if (weight.lower > -np.inf or weight.upper < np.inf) and not weight.is_transformed:
                getattr(self, _PREFIX + name).data.clamp_(weight.lower, weight.upper)
        return {name: (w + w.mT) / 2 if declared[name].symmetric else w for name, w in self.weights.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_grounds": None, "_transforms": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._grounds, self._transforms = Grounds(self.model._program), _transforms(self.model)


def _only(value: float) -> Callable[[Padded], Results]:
    """The result of one example that is just that number."""
    return lambda _: {_VALUE: torch.tensor([value])}


def _varies(tensor: Tensor) -> bool:
    """Whether autograd follows it, backward or forward."""
    return tensor.requires_grad or unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _transforms(model: Model) -> dict[str, Transform]:
    known, weights = model._parameters, model._program.weights
    return {name: Transform(w, known.passing(w, model.weights[name].shape)) for name, w in weights.items()}
