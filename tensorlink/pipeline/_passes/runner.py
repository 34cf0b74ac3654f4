"""Carries out one stage's list of actions, for one call."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._torch import NO_SPAN
from .._checks import MicroBatches
from .._exchange.chain import Chain
from .._exchange.messages import ChunkInput, pack, pack_gradient, unpack
from .._exchange.neighbour import Neighbour
from .._exchange.plan import Plan
from .._exchange.trace import Tracer
from .._hooks import StepHook
from .._hooks.randomness import StreamFor
from .._schedules import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Action, Position
from .._tensors.backward import SplitBackward, run_backward
from .._tensors.sharded import local
from .._tensors.trees import copy_of
from .micro_batch import MicroBatch
from .replay import Replay
from .share import Share
from .weighing import Weighing


class CallSetup(NamedTuple):
    call: str
    position: Position
    share: Share
    chain: Chain
    tracer: Tracer
    stream_for: StreamFor | None
    is_replayed: bool
    compress: str | None


class Runner:
    """The forward passes, which is all that `Stage.forward` needs."""

    def __init__(self, setup: CallSetup, inputs: MicroBatches) -> None:
        self.results: list[Any] = []  # of the model's last part, for each micro-batch
        self._setup = setup
        self._chain = setup.chain
        self._span = setup.tracer.span if setup.tracer.is_on else None
        self._inputs = inputs or ()
        chunks = range(setup.position.chunks)
        self._begins_model = list(map(setup.position.begins_model, chunks))
        self._ends_model = list(map(setup.position.ends_model, chunks))
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._replays: set[weakref.ref[Replay]] = set()

    def run(self, actions: Sequence[Action]) -> None:
        for action in actions:
            self._forward(action, self._fetch(action))

    def _fetch(self, action: Action) -> ChunkInput:
        if self._begins_model[action.chunk]:
            return ChunkInput((self._inputs[action.micro_batch], None))
        with self._span("wait", "wait for activations", action.chunk, action.micro_batch) if self._span else NO_SPAN:
            message = self._chain.upstream.recv(self._setup.call, "activations")
        return unpack(message, self._setup.share.parameters)

    def _forward(self, action: Action, source: ChunkInput) -> MicroBatch:
        setup = self._setup
        with self._span("pass", *action) if self._span else NO_SPAN:
            replay = None
            if setup.is_replayed:
                replay = Replay(source.pair, setup.share.modules(action.chunk), self._replays)
            compute = functools.partial(self._compute, action.chunk)
            batch = MicroBatch(compute, self._anchor, setup.stream_for and setup.stream_for(action), replay)
            result, places, views = batch.forward(source)
        if self._ends_model[action.chunk]:
            self.results.append(result.value)
        else:
            shared = views.among(result.tensors) if len(result.tensors) > 1 else {}
            message = pack(result, places, shared, source, setup.compress)
            self._send(self._chain.downstream, "activations", action, message, setup.compress)
        return batch

    def _compute(self, chunk: int, value: Any, target: Any) -> Any:
        output = self._setup.share.run(chunk, value)
        return output if self._ends_model[chunk] else (output, target)

    def _send(self, destination: Neighbour, lane: str, action: Action, content: Any, compress: str | None) -> None:
        # In a ring, all could be waiting for room at once. The schedule limits what is under way.
        with self._span("transfer", f"send {lane}", action.chunk, action.micro_batch) if self._span else NO_SPAN:
            destination.send(self._setup.call, content, lane, may_block=not self._chain.is_ring, compress=compress)


class StepRunner(Runner):
    """Forward and backward passes. Its results are the losses.

    A gradient goes back as a message of its own, and not through the token of `send`. A stage that waited on a token
    would be deaf to the key on which a failure is announced, and a token keeps the graph that `recompute` must drop.

    Args:
        plan: its `has_epilogue` and `is_training` are at first those of the stages so far. Gradients bring the others'.
        factor_for: if this stage has replicas, gives the factor for its gradients from the total of its weights.
        hooks: those that watch the passes.
        final: the action that is final for them, if any is.
    """

    def __init__(
        self,
        setup: CallSetup,
        inputs: MicroBatches,
        targets: MicroBatches,
        plan: Plan,
        factor_for: Callable[[float], float] | None,
        hooks: Sequence[StepHook],
        final: Action | None,
    ) -> None:
        super().__init__(setup, inputs)
        self._targets = targets
        self._plan = plan
        self.weighing: Any = Weighing(plan) if self._ends_model[-1] else None
        self._factor_for = factor_for
        self._factor: float | None = None  # for this replica's gradients
        self._hooks = hooks
        self._final = final
        self._held: dict[tuple[int, int], MicroBatch] = {}
        self._put_off: dict[int, tuple[MicroBatch, SplitBackward]] = {}

    def run(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if action.kind == FORWARD:
                self._take_forward(action)
            elif action.kind == WEIGHT_GRADIENT:
                self._take_weight_gradient(action)
            else:
                self._take_backward(action)

    def _take_forward(self, action: Action) -> None:
        """What the caller passed is copied, because chunks of one tensor count a change to one as a change to all."""
        _, chunk, number = action
        source = self._fetch(action)
        value, target = source.pair
        if self._begins_model[chunk]:
            value = copy_of(value)
            if self._targets is not None and self._chain.after:
                target = self._targets[number]
        if self._ends_model[chunk] and self._targets is not None:
            target = copy_of(self._targets[number])
        self._held[chunk, number] = self._forward(action, ChunkInput((value, target), *source[1:]))
        if self._ends_model[chunk]:
            if self.weighing.wants_losses:
                self.weighing.note(number, self.results[-1])
            self.results[-1] = local(self.results[-1].detach())

    def _compute(self, chunk: int, value: Any, target: Any) -> Any:
        share = self._setup.share
        if not self._ends_model[chunk]:
            return share.run(chunk, value), target
        with self.weighing.recorder or NO_SPAN:
            return share.loss(share.run(chunk, value), target)

    def _take_backward(self, action: Action) -> None:
        _, chunk, number = action
        batch = self._held.pop((chunk, number))
        if self._ends_model[chunk]:
            gradients = [self._loss_gradient(number)]
            total = self.weighing.total if self._plan.is_replicated else None
        else:
            with self._span("wait", "wait for gradients", chunk, number) if self._span else NO_SPAN:
                has_epilogue, is_training, total, *gradients = self._chain.downstream.recv("step", "gradients")
            self._plan.has_epilogue |= has_epilogue
            self._plan.is_training |= is_training
        with self._span("pass", *action) if self._span else NO_SPAN:
            roots, seeds = batch.roots_and_seeds(gradients)
            if self._factor_for and total is not None:  # it goes back with the gradients until a stage has done this
                self._factor = self._factor_for(total) if self._factor is None else self._factor
                seeds, total = seeds if self._factor == 1 else [seed * self._factor for seed in seeds], None
            more: list[torch.Tensor] = []
            for hook in self._hooks:
                more += hook.before_backward(roots, action is self._final)
            with batch.stream.in_backward() if batch.stream else NO_SPAN:
                if action.kind == INPUT_GRADIENT:
                    split = SplitBackward(roots, seeds, self._anchor)
                    split.input_gradient()
                    self._put_off[number] = batch, split
                else:
                    run_backward(roots + more, [*seeds, *map(torch.ones_like, more)])
        if not self._begins_model[chunk]:
            message = self._plan.has_epilogue, self._plan.is_training, total, *map(pack_gradient, batch.gradients)
            self._send(self._chain.upstream, "gradients", action, message, batch.compress)

    def _take_weight_gradient(self, action: Action) -> None:
        batch, split = self._put_off.pop(action.micro_batch)
        with (
            self._span("pass", *action) if self._span else NO_SPAN,
            batch.stream.in_backward() if batch.stream else NO_SPAN,
        ):
            split.weight_gradient()

    def _loss_gradient(self, number: int) -> torch.Tensor | None:
        """The gradient of the mean with respect to one loss."""
        if (share := self.weighing.share(number)) is None:
            return None
        loss = self.results[number]
        gradient = torch.full_like(loss, share, dtype=torch.promote_types(loss.dtype, torch.float32))
        for hook in self._hooks:
            gradient = hook.scale(gradient)
        return gradient
