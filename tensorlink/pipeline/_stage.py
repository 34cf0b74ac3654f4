"""`Stage`: the public front."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

from .. import GradientError, GroupClient, MismatchError, PeerLost, _job_scope
from ._checkpoints.loading import load
from ._checkpoints.party import Party, check_folder, check_stateful
from ._checkpoints.saving import save
from ._checks import (
    MicroBatches,
    check_chunks,
    check_compress,
    check_data,
    check_int,
    check_type,
    check_weights,
    find_place,
)
from ._exchange.chain import Chain
from ._exchange.gpus import Gpus
from ._exchange.plan import Plan, check_steps
from ._exchange.skips import Skips
from ._exchange.trace import Tracer
from ._hooks import StepHook
from ._hooks.process_groups import ProcessGroups
from ._hooks.randomness import Randomness
from ._hooks.reductions import Reductions
from ._hooks.replicas import Replicas
from ._hooks.scaling import Scaling
from ._hooks.ties import Ties
from ._passes.boundary import CallersGraph
from ._passes.runner import CallSetup, Runner, StepRunner
from ._passes.share import Share
from ._schedules import Position, actions_of, forward_only
from ._state import read_state, write_state


class Stage:
    """One stage of a pipeline. Every stage makes the same calls in the same order, each on its own thread or process.

    An exception during a call raises `PeerLost`, with the cause, on the other stages. The next call starts clean.

    Args:
        module: this stage's part of the model. A tuple is spread over its arguments; other values are passed whole.
            Under `"interleaved"` it is a list, whose chunk `c` is part `c * num_stages + index` of the model.
        client: carries the traffic, on keys that start with `name`.
        index: this stage's place, from 0. By default `client.rank % num_stages`.
        num_stages: how many stages there are in each replica. By default the job's ranks are shared among those.
        replicas: how many copies of the pipeline train together, each on micro-batches of its own.
        replica: this stage's copy, from 0. By default `client.rank // num_stages`.
        loss_fn: `loss_fn(output, target)` gives a micro-batch's loss. Only the last stage uses it.
        schedule: `"1f1b"`, `"gpipe"`, `"interleaved"` or `"zero-bubble"`.
        name: separates pipelines in one group. Without it, only the stages of one launched job meet.
        seed: gives each step, stage and micro-batch random numbers of its own, apart from the caller's.
        recompute: drop the activations after the forward pass, and compute them again for the backward pass.
        scaler: this stage's `GradScaler`. All stages then hold one scale and skip the same steps.
        tied: this stage's copies of weights that other stages hold too, under names that those stages use.
        compress: `"bfloat16"` or `"int8"`, for the activations that this stage sends and for their gradients.

    Attributes:
        module, index, num_stages, replica, replicas: the arguments, with their defaults worked out.
        losses: on the last stage, the last step's loss for each micro-batch. None elsewhere.
    """

    __module__ = "tensorlink.pipeline"

    def __init__(
        self,
        module: nn.Module | Sequence[nn.Module],
        client: GroupClient,
        index: int | None = None,
        num_stages: int | None = None,
        *,
        replicas: int = 1,
        replica: int | None = None,
        loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
        schedule: str = "1f1b",
        name: str | None = None,
        seed: int | None = None,
        recompute: bool = False,
        scaler: GradScaler | None = None,
        tied: Mapping[str, torch.Tensor] | None = None,
        compress: str | None = None,
    ) -> None:
        chunks = check_chunks(module, schedule)
        check_type("client", client, GroupClient)
        if name is None:
            name = "pipeline" if (scope := _job_scope(client)) is None else f"pipeline@{scope}"
        check_type("name", name, str)
        index, num_stages, replica, replicas = find_place(client, index, num_stages, replica, replicas)
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of an output and a target, not {type(loss_fn).__name__}")
        if scaler is not None:
            check_type("scaler", scaler, GradScaler)
        self.module = module
        self.index = index
        self.num_stages = num_stages
        self.replica = replica
        self.replicas = replicas
        self.losses: list[torch.Tensor] | None = None
        self._position = Position(index, num_stages, len(chunks))
        self._share = self._make_share(chunks, loss_fn if index == num_stages - 1 else None)
        self._schedule = schedule
        self._name = name
        seed = None if seed is None else check_int("seed", seed)
        self._recompute = bool(recompute)
        self._compress = check_compress(compress)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._groups = ProcessGroups(self._share.modules())
        if replicas > 1 and self._groups.has_collectives:
            raise ValueError("replicas= does the work of DDP and FSDP, so use it on a module that is under neither")
        self._randomness = Randomness(seed, self._position, self._groups.ranks or [replica], self._share.devices)
        self._ties = Ties(self._share.parameters)
        self._ties.declare({} if tied is None else tied)
        self._gpus = Gpus(self._share.parameters, self._groups.has_collectives)
        self._chain = Chain(client, name, self._position, replica, replicas, self._gpus)  # last: it claims keys
        self._reductions = Reductions(self._chain, self._ties, self._scaler)
        self._tracer = Tracer(self._chain)
        self._skips = Skips(self._chain)
        self._round_of_last_step = 0
        self._unfinished_load: tuple[str, int] | None = None  # its folder, and the steps until then
        # Ties must find the parameters resharded, and the scaler must find the tied gradients summed.
        self._hooks: list[StepHook] = [self._groups, self._ties, self._reductions]
        self._replicas: Replicas | None = None
        if replicas > 1:
            self._replicas = Replicas(self._chain, self._share, self._ties, self._randomness)
            self._hooks.append(self._replicas)
        if self._scaler:
            self._hooks.append(Scaling(self._scaler, self._share.parameters, self.device))

    @property
    def device(self) -> torch.device:
        """Where this stage computes, and so where its inputs and targets belong."""
        return self._share.devices()[0]

    def step(
        self, inputs: MicroBatches = None, targets: MicroBatches = None, weights: Sequence[float] | None = None
    ) -> torch.Tensor | None:
        """Add the whole batch's gradient to `.grad`. Returns its loss on the last stage.

        The first stage passes a list of micro-batches as `inputs`, and the first or the last passes their `targets`.
        A micro-batch counts by the number of things that its loss has averaged, or by `weights` if either passes
        those. Under `no_grad` or `inference_mode`, it only computes the loss. The batch is that of all replicas.
        A step that fails clears the gradients.
        """
        self._skips.on_call((inputs, targets))
        try:
            check_data(self.index, self.num_stages, inputs, targets)
            weights = check_weights(self.index, self.num_stages, weights, inputs or targets)
        except Exception as error:
            self._skips.on_refusal((inputs, targets), error)
            raise
        if not self._chain.after and self._share.loss_fn is None:
            raise ValueError("the last stage needs a loss_fn for step(); pass one to Stage(), or use forward()")
        is_training = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        # Inference mode would mark what a scaler, FSDP or the module keeps, and spoil it for training.
        with torch.inference_mode(False), torch.set_grad_enabled(is_training):
            while True:
                try:
                    return self._attempt_step(inputs, targets, weights)
                except PeerLost:
                    if not self._skips.have_others_followed():
                        raise

    def forward(self, inputs: MicroBatches = None) -> list[Any] | None:
        """Run the first stage's list of micro-batches without gradients. Returns their outputs on the last stage."""
        check_data(self.index, self.num_stages, inputs, None)
        # FSDP keeps the memory that it gathers into, and could not train with an inference tensor.
        mode = torch.inference_mode(False) if self._groups.sharded else contextlib.nullcontext()
        with self._chain.call(), mode, torch.no_grad():
            outputs = self._forward(inputs)
        self._randomness.calls["forward"] += 1
        return None if self._chain.after else outputs

    def parameters(self) -> Iterator[nn.Parameter]:
        """What this stage's optimizer takes: the parameters of its chunks, and of a `loss_fn` that is a module."""
        return iter(self._share.parameters())

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """`parameters()` with their names. Under `split`, these are the unsplit model's.

        Among several chunks that were cut by hand, a name begins with the chunk's number on this stage.
        """
        return iter(self._share.named_parameters().items())

    def broadcast(self, value: Any = None, source: int = -1) -> Any:
        """The value of stage `source`, on every stage. By default that is the last. It carries no gradient."""
        if not -self.num_stages <= (source := check_int("source", source)) < self.num_stages:
            raise ValueError(f"source must be the index of one of the {self.num_stages} stages, not {source}")
        with self._chain.call(), self._tracer.span("transfer", "broadcast"):
            return self._chain.broadcast("broadcast", value, source % self.num_stages)

    def all_reduce(self, tensor: torch.Tensor | None) -> torch.Tensor:
        """The sum of the stages' tensors, as a new tensor with the same bits on each. `None` adds nothing."""
        if tensor is not None:
            check_type("all_reduce()'s argument", tensor, torch.Tensor)
        with self._chain.call(), self._tracer.span("transfer", "all_reduce"), torch.no_grad():
            total: torch.Tensor = self._reductions.sum(tensor, self._share.parameters())
        return total

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Scale the gradients so that the whole model's 2-norm is at most `max_norm`. Returns the norm before."""
        if not float(max_norm) >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm}")
        with self._chain.call(), self._tracer.span("transfer", "clip_grad_norm_"), torch.no_grad():
            norm = self._reductions.clip(float(max_norm), self._share.parameters())
        if isinstance(norm, GradientError):  # outside the call, so that all stages raise this one
            raise norm
        return norm

    def save(self, folder: str | os.PathLike[str], **stateful: Any) -> None:
        """Write a checkpoint of the weights, this stage's state, and each object given, as in `optimizer=optimizer`.

        All stages of all replicas call it, with a folder that they share. Each writes its own share, and an earlier
        checkpoint there is replaced whole or not at all. An object needs `state_dict` and `load_state_dict`, or is a
        `torch.Generator`. None is skipped.
        """
        party = self._party("save", folder, stateful)
        with self._chain.call(all_replicas=True, saves="save"), torch.inference_mode(False), torch.no_grad():
            save(party, is_load_unfinished=self._unfinished_load == party.moment())

    def load(self, folder: str | os.PathLike[str], *, missing_ok: bool = False, **stateful: Any) -> int:
        """Go on from what `save` has written, with no gradients. Returns how many steps had trained by then.

        All stages of all replicas call it, and it waits for the replacement of any that has died. A checkpoint that
        is damaged or does not fit raises `MismatchError` on all, and changes nothing. With `missing_ok`, a folder
        without one gives 0, unless a stage has already made a step.
        """
        party = self._party("load", folder, stateful)
        self._unfinished_load = party.moment()
        with self._chain.call(all_replicas=True, rejoin=True), torch.inference_mode(False), torch.no_grad():
            try:
                steps = load(party, missing_ok)
            except (MismatchError, FileNotFoundError):  # the program may go on without it
                self._unfinished_load = None
                raise
            self._unfinished_load = None
            self._skips.forget()
            if self._replicas and steps is None:
                self._replicas.start_equal()
        return steps or 0

    def state_dict(self) -> dict[str, Any]:
        """What a seeded run needs to go on exactly, apart from the weights, the optimizer and the scaler."""
        return write_state(self._position, self._randomness.seed, self._randomness.calls)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from this stage's `state_dict()`, with the seed that is in it."""
        self._randomness.restore(*read_state(self._position, state))

    def trace(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Enter this on every stage. At its end, the first writes to `path` a Chrome trace with a row for each."""
        return self._tracer.recording(Path(path))

    def __repr__(self) -> str:
        replica = f", replica {self.replica} of {self.replicas}" if self.replicas > 1 else ""
        return f"Stage({self.index} of {self.num_stages}{replica}, name={self._name!r}, schedule={self._schedule!r})"

    def _make_share(self, chunks: Sequence[nn.Module], loss_fn: Callable[[Any, Any], torch.Tensor] | None) -> Share:
        return Share(chunks, loss_fn)

    def _party(self, call: str, folder: Any, stateful: dict[str, Any]) -> Party:
        given = check_folder(folder), check_stateful(stateful, [self, self.module])
        return Party(
            call, *given, self._chain, self._position, self._share, self._randomness, self._scaler, self._groups
        )

    def _forward(self, inputs: MicroBatches) -> list[Any]:
        plan = self._receive_plan("forward", inputs)
        self._pass_on("forward", plan)
        runner = Runner(self._setup("forward"), inputs)
        with self._groups.around_passes(self._gpus, "forward"), self._randomness.apart():
            runner.run(forward_only(self._position, plan.count))
        with self._tracer.span("wait", "wait for the end of the call"):
            self._chain.confirm("forward", self._chain.after, self._chain.before)
        return runner.results

    def _attempt_step(
        self, inputs: MicroBatches, targets: MicroBatches, weights: list[float] | None
    ) -> torch.Tensor | None:
        self.losses = None
        try:
            with self._chain.call(all_replicas=True):
                plan, runner = self._step(inputs, targets, weights)
                loss: torch.Tensor | None = runner.weighing.mean(runner.results) if runner.results else None
                if loss is not None and self._replicas:
                    loss = self._replicas.loss(loss)
        except BaseException:
            for hook in self._hooks:
                hook.on_failure()
            if torch.is_grad_enabled():
                self._share.clear_gradients()
            raise
        self._skips.forget()
        self._randomness.count_step(plan.is_training)
        self._round_of_last_step, self.losses = self._chain.round, runner.results or None
        return loss

    def _step(
        self, inputs: MicroBatches, targets: MicroBatches, weights: list[float] | None
    ) -> tuple[Plan, StepRunner]:
        callers_graph = CallersGraph((inputs, targets))
        inputs, targets = callers_graph.value
        has_late_gradients = bool(callers_graph.cuts) or self._schedule == "zero-bubble"
        plan = self._receive_plan("step", inputs)
        plan.steps.append(self._randomness.calls["step"])
        check_steps(plan.steps)
        self._skips.compare(plan, has_data=targets is not None or weights is not None)
        plan.is_training |= torch.is_grad_enabled()
        plan.add_data(targets, weights)
        if inputs is not None:
            plan.add_inputs(inputs, self._share.shifts_labels, self._share.passes_inputs_on)
        if not self._chain.after and not plan.has_targets:
            raise ValueError("neither the first stage nor the last passed targets to step()")
        plan.has_epilogue |= has_late_gradients
        for hook in self._hooks:
            hook.begin(plan)
        self._pass_on("step", plan)
        if plan.skips:  # this step may have to be made again, so its passes wait for the last stage's consent
            self._chain.confirm("step", self._chain.after, self._chain.before)

        actions = actions_of(self._schedule, self._position, plan.count)
        final = None if has_late_gradients or self._chain.is_ring or self._gpus.take_turns else actions[-1]
        watchers = [hook for hook in self._hooks if hook.watches_passes]
        setup = self._setup("step", is_replayed=self._recompute and torch.is_grad_enabled())
        replicas = self._groups if self._groups.has_collectives and torch.is_grad_enabled() else self._replicas
        runner = StepRunner(setup, inputs, targets, plan, replicas.factor_for if replicas else None, watchers, final)
        torch.clear_autocast_cache()  # it may hold casts without a history, or of the weights of an earlier step
        with self._groups.around_passes(self._gpus, "step"), self._randomness.apart():
            runner.run(actions)
            if callers_graph.cuts:
                callers_graph.backward(watchers)

        with self._tracer.span("wait", "wait for the end of the step"):
            for hook in self._hooks:
                hook.after_passes(plan)
            for hook in self._hooks:
                hook.end(plan, self._chain)
            if not (plan.has_epilogue or self._scaler or self._replicas):  # each makes all wait for each other
                self._chain.confirm("step", self._chain.before, self._chain.after)
        return plan, runner

    def _receive_plan(self, call: str, inputs: MicroBatches) -> Plan:
        is_seeded = call == "forward" and self._randomness.seed is not None
        settings = {
            "schedule": self._schedule,
            "use of a scaler": self._scaler is not None,
            # A stage that has not loaded its state would draw the numbers of the first calls again.
            "number of earlier forward() calls": self._randomness.calls[call] if is_seeded else None,
        }
        if not self._chain.before:
            return Plan(settings, len(inputs or ()), is_first_of_round=self._round_of_last_step != self._chain.round)
        with self._tracer.span("wait", "wait for the first stage"):
            plan = Plan.unpack(self._chain.before.recv(call))
        plan.check(settings)
        return plan

    def _pass_on(self, call: str, plan: Plan) -> None:
        asker = self._chain.before if plan.agrees_on_gpus else None
        plan.agrees_on_gpus |= self._gpus.want_to_agree
        plan.seeds += self._randomness.compare(plan.seeds)
        if self._chain.after:
            self._chain.after.send(call, plan.pack())
        if plan.agrees_on_gpus:
            self._gpus.agree(call, asker, self._chain.after)

    def _setup(self, call: str, is_replayed: bool = False) -> CallSetup:
        streams = self._randomness.streams(call, is_replayed)
        return CallSetup(
            call, self._position, self._share, self._chain, self._tracer, streams, is_replayed, self._compress
        )
