"""Carries out one stage's list of actions, for one call."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._checks import MicroBatches
from .._exchange.chain import Chain
from .._exchange.messages import ChunkInput, pack, pack_gradients, unpack
from .._exchange.neighbour import Neighbour
from .._exchange.trace import Tracer
from .._hooks.randomness import SharedStream, Stream, enrol_thread, is_among_stages
from .._schedules import BACKWARD, FORWARD, INPUT_GRADIENT, Action, Position
from .._tensors.backward import SplitBackward, Watch, run_backward
from .._tensors.sharded import local
from .._tensors.trees import copy_of
from .micro_batch import MicroBatch
from .replay import Replay
from .share import Share


class Context(NamedTuple):
    call: str
    position: Position
    share: Share
    chain: Chain
    tracer: Tracer
    stream_for: Callable[[Action], Stream | None]
    is_replayed: bool
    compress: str | None


class Runner:
    """The forward passes, which is all that `Stage.forward` needs."""

    def __init__(self, context: Context, inputs: MicroBatches) -> None:
        self.results: list[Any] = []  # of the model's last part, for each micro-batch
        self._context = context
        self._position = context.position
        self._chain = context.chain
        self._tracer = context.tracer
        self._inputs = inputs
        self._replays: weakref.WeakSet[Replay] = weakref.WeakSet()
        enrol_thread()

    def run(self, actions: Sequence[Action]) -> None:
        for action in actions:
            self._forward(action)

    def _fetch(self, action: Action) -> ChunkInput:
        if self._position.begins_model(action.chunk):
            assert self._inputs is not None
            return ChunkInput((self._inputs[action.micro_batch], None))
        return unpack(self._recv(self._chain.upstream, "activations", action), self._context.share.parameters)

    def _forward(self, action: Action) -> MicroBatch:
        parcel = self._fetch(action)
        batch = MicroBatch(functools.partial(self._compute, action.chunk), self._stream_for(action))
        with self._tracer.span("pass", *action):
            result, views = batch.forward(parcel, self._replay_of(parcel, action))
        if self._position.ends_model(action.chunk):
            self.results.append(result.value)
        else:
            compress = self._context.compress
            message = pack(result, views.among(result.tensors), parcel, compress)
            self._send(self._chain.downstream, "activations", action, message, compress)
        return batch

    def _stream_for(self, action: Action) -> Stream | None:
        stream = self._context.stream_for(action)
        return SharedStream() if stream is None and torch.is_grad_enabled() and is_among_stages() else stream

    def _replay_of(self, parcel: ChunkInput, action: Action) -> Replay | None:
        if not self._context.is_replayed:
            return None
        return Replay(parcel.pair, self._context.share.modules(action.chunk), self._replays)

    def _compute(self, chunk: int, value: Any, target: Any) -> Any:
        output = self._context.share.run(chunk, value)
        return self._finish(output, target) if self._position.ends_model(chunk) else (output, target)

    def _finish(self, output: Any, target: Any) -> Any:
        return output

    def _recv(self, source: Neighbour, lane: str, action: Action) -> Any:
        with self._tracer.span("wait", f"wait for {lane}", action.chunk, action.micro_batch):
            return source.recv(self._context.call, lane)

    def _send(self, destination: Neighbour, lane: str, action: Action, content: Any, compress: str | None) -> None:
        # In a ring, all could be waiting for room at once. The schedule limits what is under way.
        with self._tracer.span("transfer", f"send {lane}", action.chunk, action.micro_batch):
            destination.send(self._context.call, content, lane, may_block=not self._chain.is_ring, compress=compress)


class StepRunner(Runner):
    """Forward and backward passes. Its results are the losses.

    Args:
        loss_gradient: from a micro-batch's number and its loss to where its backward pass starts, if it has one.
        last_roots: from the roots of the last backward pass to more roots for it.
        has_epilogue: whether any stage has work after its last gradient has left. This is known at first of the
            stages so far, and the later ones add their word to their gradients.
    """

    def __init__(
        self,
        context: Context,
        inputs: MicroBatches,
        targets: MicroBatches,
        *,
        loss_gradient: Callable[[int, torch.Tensor], torch.Tensor | None],
        watch: Watch,
        last_roots: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None,
        has_epilogue: bool,
    ) -> None:
        super().__init__(context, inputs)
        self.has_epilogue = has_epilogue
        self._targets = targets
        self._loss_gradient = loss_gradient
        self._watch = watch
        self._last_roots = last_roots
        self._held: dict[tuple[int, int], MicroBatch] = {}
        self._put_off: dict[int, tuple[MicroBatch, SplitBackward]] = {}

    def run(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if action.kind == FORWARD:
                self._take_forward(action)
            elif action.kind in (BACKWARD, INPUT_GRADIENT):
                self._take_backward(action, is_last=action is actions[-1])
            else:
                self._take_weight_gradient(action)

    def _fetch(self, action: Action) -> ChunkInput:
        """What the caller passed is copied, because chunks of one tensor count a change to one as a change to all."""
        parcel = super()._fetch(action)
        value, target = parcel.pair
        if self._position.begins_model(action.chunk):
            value = copy_of(value)
            if self._targets is not None and self._chain.after:
                target = self._targets[action.micro_batch]
        if self._position.ends_model(action.chunk) and self._targets is not None:
            target = copy_of(self._targets[action.micro_batch])
        return parcel._replace(pair=(value, target))

    def _finish(self, output: Any, target: Any) -> Any:
        return self._context.share.loss(output, target)

    def _take_forward(self, action: Action) -> None:
        batch = self._forward(action)
        self._held[action.chunk, action.micro_batch] = batch
        if self._position.ends_model(action.chunk):
            self.results[-1] = local(self.results[-1].detach())

    def _take_backward(self, action: Action, is_last: bool) -> None:
        batch = self._held.pop((action.chunk, action.micro_batch))
        if self._position.ends_model(action.chunk):
            gradients = [self._loss_gradient(action.micro_batch, self.results[action.micro_batch])]
        else:
            gradients, has_epilogue = self._recv(self._chain.downstream, "gradients", action)
            self.has_epilogue |= has_epilogue
        with self._tracer.span("pass", *action):
            roots, seeds = batch.roots_and_seeds(gradients)
            self._watch(roots)
            with batch.in_backward():
                if action.kind == INPUT_GRADIENT:
                    split = SplitBackward(roots, seeds, batch.entry.anchor)
                    split.input_gradient()
                    self._put_off[action.micro_batch] = batch, split
                else:
                    extra = self._last_roots(roots) if is_last and self._last_roots else []
                    run_backward(roots + extra, [*seeds, *map(torch.ones_like, extra)])
        if not self._position.begins_model(action.chunk):
            message = pack_gradients(batch.entry.gradients), self.has_epilogue
            self._send(self._chain.upstream, "gradients", action, message, batch.compress)

    def _take_weight_gradient(self, action: Action) -> None:
        batch, split = self._put_off.pop(action.micro_batch)
        with self._tracer.span("pass", *action), batch.in_backward():
            split.weight_gradient()
