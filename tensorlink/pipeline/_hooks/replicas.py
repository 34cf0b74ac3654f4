"""`replicas=`: copies of the pipeline, which each take their own micro-batches, and hold the same weights.

A replica's losses are scaled by its part of the whole batch, so the sum of the replicas' gradients is the batch's. What
`.grad` held before the step is the same in all. Only the first replica keeps that, and the sum then counts it once.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from ... import GradientError, MismatchError
from ..._collectives import all_reduce, broadcast
from .._exchange.chain import Chain
from .._exchange.neighbour import CallFailed, Failure
from .._exchange.plan import Plan
from .._tensors.backward import nodes_below
from .._tensors.sharded import local
from . import StepHook
from .randomness import Randomness
from .ties import Ties, identity_of

_BUCKET_BYTES = 1 << 20  # smaller tensors travel together
_FROZEN, _NONE, _DENSE, _SPARSE = range(4)  # a parameter's gradient


class Weights(Protocol):
    def named_parameters(self) -> Mapping[str, nn.Parameter]: ...

    def named_buffers(self) -> Mapping[str, torch.Tensor]: ...

    def state(self) -> Mapping[str, Any]: ...


class Replicas(StepHook):
    """Only a stage that has replicas has this hook."""

    def __init__(self, chain: Chain, weights: Weights, ties: Ties, randomness: Randomness) -> None:
        self.watches_passes = True  # in the first step
        self._chain = chain
        self._group = chain.replicas
        self._weights = weights
        self._ties = ties
        self._randomness = randomness
        self._stored: set[str] | None = None  # the names in the state, which leaves out caches
        self._totals: list[float] = []
        chain.on_meeting = weakref.WeakMethod(self.start_equal)

    def start_equal(self) -> None:
        """New replicas take the weights of the first that is not new, or else those of the first."""
        tensors = {**self._weights.named_parameters(), **self._buffers()}
        kinds = {name: f"{each.dtype} of shape {tuple(each.shape)}" for name, each in tensors.items()}
        identities = [identity_of(each) for each in self._weights.named_parameters().values()]
        is_new = not self._chain.has_started
        reports = self._group.gather("start", (is_new, kinds, identities))
        for replica, (_, its_kinds, its_identities) in enumerate(reports):
            for name in (name for name in kinds | its_kinds if kinds.get(name) != its_kinds.get(name)):
                raise MismatchError(
                    f"{name!r} is {kinds.get(name, 'missing')} here but {its_kinds.get(name, 'missing')} in replica "
                    f"{replica}. All replicas need the same model, cut in the same places"
                )
            if replica != self._group.rank and not set(identities).isdisjoint(its_identities):
                raise ValueError(f"replica {replica} holds the same parameter objects. Give each a copy of the module")
        are_new = [each for each, *_ in reports]
        source = 0 if all(are_new) else are_new.index(False)
        for name in sorted(tensors) if any(are_new) else ():
            tensor = local(tensors[name].detach())
            copy = tensor if is_new or self._group.rank == source else torch.empty_like(tensor)
            with torch.inference_mode(False):
                broadcast(self._group._replace(call="start", device=copy.device), copy, source)

    def begin(self, plan: Plan) -> None:
        plan.is_replicated = True
        self._plan, self._totals = plan, []
        if self._group.rank and torch.is_grad_enabled():
            for parameter in self._parameters():
                if parameter.requires_grad:
                    parameter.grad = None

    def factor_for(self, total: float) -> float:
        """For the losses of a replica whose weights add up to `total`. The last stages ask, once in a step."""
        own = {
            "number of earlier step() calls": self._randomness.calls["step"],
            "grad mode": self._plan.is_training,
            "use of weights": self._plan.weights is not None,
            "scale of the scaler": self._plan.scale,
        }
        reports = self._group.gather("step", (total, own))
        for replica, (_, settings) in enumerate(reports):
            for setting in (each for each in own if settings[each] != reports[0][1][each]):
                found = f"{settings[setting]!r} in replica {replica} but {reports[0][1][setting]!r} in the first"
                raise CallFailed(Failure(f"the {setting} is {found}", is_mismatch=True))
        self._totals = [each for each, _ in reports]
        return total / sum(self._totals) if total else 0.0

    def before_backward(self, roots: list[torch.Tensor], is_final: bool) -> list[torch.Tensor]:
        leaves = (getattr(node, "variable", None) for node in nodes_below(roots))
        strays = {each for each in leaves if isinstance(each, nn.Parameter)}
        strays.difference_update(self._weights.named_parameters().values())
        known = set(map(id, self._weights.state().values())) if strays else ()
        for parameter in (each for each in strays if id(each) not in known):
            raise GradientError(
                f"the step reaches a parameter of shape {tuple(parameter.shape)} that is outside this stage, so its "
                "replicas would drift apart. Put it in the module, or in a loss_fn that is a module, or freeze it"
            )
        return []

    def after_passes(self, plan: Plan) -> None:
        if plan.has_epilogue:  # a later stage's thread may still be writing to a parameter that this one holds too
            self._chain.gather("step", None)
        if torch.is_grad_enabled():
            self.watches_passes = False
            with torch.no_grad():
                self._sum_gradients(self._parameters())
        if buffers := self._buffers():
            self._follow_first(buffers)

    def loss(self, own: torch.Tensor) -> torch.Tensor:
        """Of all replicas' micro-batches. On the last stages."""
        losses, whole = self._group.gather("step", own), sum(self._totals)
        parts = [each.to(own) * (total / whole) for each, total in zip(losses, self._totals, strict=True) if total]
        return torch.stack(parts).sum() if parts else own

    def _parameters(self) -> list[nn.Parameter]:
        """An empty one may stand for a remote module, which keeps its gradients at its owner."""
        parameters = self._weights.named_parameters()
        in_order = (parameters[name] for name in sorted(parameters))
        return [each for each in in_order if each.numel() and not self._ties.is_of_earlier_stage(each)]

    def _buffers(self) -> dict[str, torch.Tensor]:
        if self._stored is None:
            self._stored = self._weights.named_buffers().keys() & self._weights.state().keys()
        buffers = self._weights.named_buffers() if self._stored else {}
        return {name: each for name, each in buffers.items() if name in self._stored}

    def _sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """A parameter that no replica has used keeps None."""
        dense = []
        kinds = zip(*self._group.gather("step", bytes(map(_kind_of, parameters))), strict=True)
        for parameter, its_kinds in zip(parameters, kinds, strict=True):
            if _FROZEN in its_kinds and any(its_kinds):
                raise MismatchError(f"a parameter of shape {tuple(parameter.shape)} is frozen in only some replicas")
            if _DENSE in its_kinds:
                gradient = parameter.grad
                if gradient is None or gradient.is_sparse:
                    parameter.grad = gradient = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                dense.append(local(gradient))
            elif _SPARSE in its_kinds:
                parts = [each for each in self._group.gather("step", parameter.grad) if each is not None]
                parameter.grad = sum(parts[1:], parts[0]).coalesce().to(parameter.device)
        for bucket in _in_buckets(dense):
            peers = self._group._replace(call="step", device=bucket[0].device)
            if len(bucket) == 1:
                all_reduce(peers, bucket[0])
                continue
            all_reduce(peers, flat := torch.cat([each.reshape(-1).to(peers.device) for each in bucket]))
            for gradient, total in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
                gradient.copy_(total.view_as(gradient))

    def _follow_first(self, buffers: dict[str, torch.Tensor]) -> None:
        """As under DDP, running statistics are those of the first replica."""
        group = self._group._replace(call="step")
        if group.rank == 0:
            for other in group.others:
                group.send(other, {name: local(each.detach()) for name, each in buffers.items()})
            return
        for name, value in group.recv(0).items():
            own = local(buffers[name].detach())
            if own.shape != value.shape:
                raise MismatchError(f"the buffer {name!r} has another shape here than in the first replica")
            own.copy_(value)


def _kind_of(parameter: nn.Parameter) -> int:
    if not parameter.requires_grad:
        return _FROZEN
    return _NONE if parameter.grad is None else _SPARSE if parameter.grad.is_sparse else _DENSE


def _in_buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The replicas may be on different devices, so only the dtypes and sizes decide."""
    filling: dict[torch.dtype, tuple[int, list[torch.Tensor]]] = {}
    for tensor in tensors:
        if tensor.nbytes >= _BUCKET_BYTES // 4:
            yield [tensor]
            continue
        size, bucket = filling.pop(tensor.dtype, (0, []))
        bucket.append(tensor)
        if size + tensor.nbytes >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[tensor.dtype] = size + tensor.nbytes, bucket
    yield from (bucket for _, bucket in filling.values())
