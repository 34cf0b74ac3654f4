"""Carries out one stage's list of actions, for one call."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ._backward import SplitBackward, Watch, run_backward
from ._chain import Chain
from ._checks import MicroBatches
from ._micro_batch import MicroBatch
from ._neighbour import Neighbour
from ._parcels import Parcel, pack, pack_gradients, unpack
from ._randomness import Stream
from ._schedules import BACKWARD, FORWARD, INPUT_GRADIENT, Action, Position
from ._sharded import local
from ._trace import Tracer
from ._trees import copy_of


@dataclass
class Runner:
    """The forward passes, which is all that `Stage.forward` needs."""

    call: str
    position: Position
    chain: Chain
    tracer: Tracer
    compute: Callable[[int, Any, Any], Any]  # from a chunk, a value and a target to the next such pair, or the result
    stream_for: Callable[[Action], Stream | None]
    parameters: Sequence[torch.Tensor]
    inputs: MicroBatches
    results: list[Any] = field(default_factory=list, init=False)  # of the model's last part, for each micro-batch

    def run(self, actions: Sequence[Action]) -> None:
        for action in actions:
            self._forward(action, self._fetch(action))

    def _fetch(self, action: Action) -> Parcel:
        if self.position.begins_model(action.chunk):
            assert self.inputs is not None
            return Parcel((self.inputs[action.micro_batch], None))
        return unpack(self._recv(self.chain.upstream, "activations", action), self.parameters)

    def _forward(self, action: Action, parcel: Parcel, replayed: Sequence[nn.Module] = ()) -> MicroBatch:
        batch = MicroBatch(functools.partial(self.compute, action.chunk), self.stream_for(action))
        with self.tracer.span("pass", *action):
            result, views = batch.forward(parcel, replayed)
        if self.position.ends_model(action.chunk):
            self.results.append(result.value)
        else:
            self._send(self.chain.downstream, "activations", action, pack(result, views.among(result.tensors)))
        return batch

    def _recv(self, source: Neighbour, lane: str, action: Action) -> Any:
        with self.tracer.span("wait", f"wait for {lane}", action.chunk, action.micro_batch):
            return source.recv(self.call, lane)

    def _send(self, destination: Neighbour, lane: str, action: Action, content: Any) -> None:
        # In a ring, all could be waiting for room at once. The schedule limits what is under way.
        with self.tracer.span("transfer", f"send {lane}", action.chunk, action.micro_batch):
            destination.send(self.call, content, lane, may_block=not self.chain.is_ring)


@dataclass
class StepRunner(Runner):
    """Forward and backward passes. Its results are the losses."""

    targets: MicroBatches
    replayed: Callable[[int], Sequence[nn.Module]]  # the modules to run twice for a chunk
    loss_gradient: Callable[[int, torch.Tensor], torch.Tensor | None]
    watch: Watch
    last_roots: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None  # to add to the last backward pass
    # Whether any stage has work after its last gradient has left. The later stages say so with their gradients.
    has_epilogue: bool
    _held: dict[tuple[int, int], MicroBatch] = field(default_factory=dict, init=False)
    _put_off: dict[int, tuple[MicroBatch, SplitBackward]] = field(default_factory=dict, init=False)

    def run(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if action.kind == FORWARD:
                self._take_forward(action)
            elif action.kind in (BACKWARD, INPUT_GRADIENT):
                self._take_backward(action, is_last=action is actions[-1])
            else:
                self._take_weight_gradient(action)

    def _fetch(self, action: Action) -> Parcel:
        """What the caller passed is copied, because chunks of one tensor count a change to one as a change to all."""
        parcel = super()._fetch(action)
        value, target = parcel.pair
        if self.position.begins_model(action.chunk):
            value = copy_of(value)
            if self.targets is not None and self.chain.after:
                target = self.targets[action.micro_batch]
        if self.position.ends_model(action.chunk) and self.targets is not None:
            target = copy_of(self.targets[action.micro_batch])
        return parcel._replace(pair=(value, target))

    def _take_forward(self, action: Action) -> None:
        batch = self._forward(action, self._fetch(action), self.replayed(action.chunk))
        self._held[action.chunk, action.micro_batch] = batch
        if self.position.ends_model(action.chunk):
            self.results[-1] = local(self.results[-1].detach())

    def _take_backward(self, action: Action, is_last: bool) -> None:
        batch = self._held.pop((action.chunk, action.micro_batch))
        if self.position.ends_model(action.chunk):
            gradients = [self.loss_gradient(action.micro_batch, self.results[action.micro_batch])]
        else:
            gradients, has_epilogue = self._recv(self.chain.downstream, "gradients", action)
            self.has_epilogue |= has_epilogue
        with self.tracer.span("pass", *action):
            roots, seeds = batch.roots_and_seeds(gradients)
            self.watch(roots)
            with batch.in_backward():
                if action.kind == INPUT_GRADIENT:
                    split = SplitBackward(roots, seeds, batch.entry.anchor)
                    split.input_gradient()
                    self._put_off[action.micro_batch] = batch, split
                else:
                    extra = self.last_roots(roots) if is_last and self.last_roots else []
                    run_backward(roots + extra, [*seeds, *map(torch.ones_like, extra)])
        if not self.position.begins_model(action.chunk):
            message = pack_gradients(batch.entry.gradients), self.has_epilogue
            self._send(self.chain.upstream, "gradients", action, message)

    def _take_weight_gradient(self, action: Action) -> None:
        batch, split = self._put_off.pop(action.micro_batch)
        with self.tracer.span("pass", *action), batch.in_backward():
            split.weight_gradient()
