"""`Stage`: the public front, and the two schedules."""

import operator
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

from .. import GroupClient, MismatchError
from ._boundary import CallersGraph, Gradients, InputCopier, Watch, copy_of, trainable
from ._chain import Chain
from ._checks import MicroBatches, check_data, check_int, check_one_target_each, check_type
from ._micro_batch import MicroBatch
from ._randomness import Stream, derive_seed
from ._reductions import Reductions
from ._replicas import Replicas
from ._scaling import ReachedLeaves, Scaling, has_overflowed

_SCHEDULES = ("1f1b", "gpipe")


class _Arrival(NamedTuple):
    value: Any
    places: list[int]  # where the value requires grad
    target: Any
    stream: Stream | None


class Stage:
    """One stage of a pipeline. Every stage makes the same calls in the same order, each on its own thread or process.

    An exception during a call raises `PeerLost`, with the cause, on the other stages, and ends the pipeline.

    Args:
        module: this stage's part of the model. A tuple is spread over its arguments; other values are passed whole.
        client: carries the traffic, on keys that start with `name`.
        index: this stage's place, from 0.
        num_stages: how many stages there are.
        loss_fn: `loss_fn(output, target)` gives a micro-batch's loss. Only the last stage uses it.
        schedule: `"1f1b"` holds the activations of `num_stages - index` micro-batches at most, `"gpipe"` of all.
        name: separates pipelines in one group.
        seed: gives each step, stage and micro-batch random numbers of its own, apart from the caller's.
        recompute: drop the activations after the forward pass, and compute them again for the backward pass.
        scaler: this stage's `GradScaler`. All stages then hold one scale and skip the same steps.
    """

    __module__ = "tensorlink.pipeline"

    def __init__(
        self,
        module: nn.Module,
        client: GroupClient,
        index: int,
        num_stages: int,
        *,
        loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
        schedule: str = "1f1b",
        name: str = "pipeline",
        seed: int | None = None,
        recompute: bool = False,
        scaler: GradScaler | None = None,
    ) -> None:
        check_type("module", module, nn.Module)
        check_type("client", client, GroupClient)
        check_type("name", name, str)
        index, num_stages = check_int("index", index), check_int("num_stages", num_stages)
        if not 0 <= index < num_stages:
            raise ValueError(f"index must be at least 0 and less than num_stages, not {index} of {num_stages}")
        if schedule not in _SCHEDULES:
            raise ValueError(f"schedule must be '1f1b' or 'gpipe', not {schedule!r}")
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of an output and a target, not {type(loss_fn).__name__}")
        if scaler is not None:
            check_type("scaler", scaler, GradScaler)
        self.module = module
        self.index = index
        self.num_stages = num_stages
        self._loss_fn = loss_fn if index == num_stages - 1 else None
        self._modules = [module, self._loss_fn] if isinstance(self._loss_fn, nn.Module) else [module]
        self._schedule = schedule
        self._name = name
        self._seed = None if seed is None else check_int("seed", seed)
        self._recompute = bool(recompute)
        self._copier = InputCopier(always=self._recompute)  # a replay changes its input after the inspection
        self._calls: Counter[str] = Counter()
        self._chain = Chain(client, name, index, num_stages)
        self._reductions = Reductions(self._chain)
        self._replicas = Replicas(module)
        self._scaling = Scaling(scaler, self._devices()[0]) if scaler is not None and scaler.is_enabled() else None

    def step(self, inputs: MicroBatches = None, targets: MicroBatches = None) -> torch.Tensor | None:
        """Add the gradient of the mean micro-batch loss to `.grad`. Returns that mean on the last stage.

        The first stage passes a list of micro-batches as `inputs`. The first or the last passes their `targets`.
        """
        check_data(self.index, self.num_stages, inputs, targets)
        if not self._chain.after and self._loss_fn is None:
            raise ValueError("the last stage needs a loss_fn for step(); pass one to Stage(), or use forward()")
        with self._chain.call():
            callers_graph, reached = CallersGraph(), ReachedLeaves(self._parameters() if self._scaling else ())
            watch = reached.add_from if self._scaling else None
            losses = self._run_schedule(*self._begin("step", *callers_graph.cut((inputs, targets))), watch)
            callers_graph.backward(watch)
            self._copier.end_step()
            if self._scaling:
                gradients = reached.gradients()
                self._scaling.record(self._chain.fold("step", has_overflowed(gradients), operator.or_), gradients)
            else:
                self._chain.confirm("step", self._chain.before, self._chain.after)
        return torch.stack(losses).mean() if losses else None

    def forward(self, inputs: MicroBatches = None) -> list[Any] | None:
        """Run the micro-batches without gradients. Returns the list of their outputs on the last stage."""
        check_data(self.index, self.num_stages, inputs, None)
        outputs = []
        with self._chain.call(), torch.no_grad():
            _, arrivals = self._begin("forward", inputs, None)
            for arrival in arrivals:
                output = MicroBatch(self._run_module, arrival.value, (), arrival.stream, ()).forward()
                if self._chain.after:
                    self._chain.after.send("forward", _message(output, None))
                else:
                    outputs.append(output)
            self._chain.confirm("forward", self._chain.after, self._chain.before)
        return None if self._chain.after else outputs

    def all_reduce(self, tensor: torch.Tensor | None) -> torch.Tensor:
        """The sum of the stages' tensors, as a new tensor with the same bits on each. `None` adds nothing.

        Tie a weight with `weight.grad = stage.all_reduce(weight.grad)`. `clip_grad_norm_` then counts it once.
        """
        if tensor is not None:
            check_type("all_reduce()'s argument", tensor, torch.Tensor)
        with self._chain.call():
            total: torch.Tensor = self._reductions.sum(tensor, self._parameters())
        return total

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Scale the gradients so that the whole model's 2-norm is at most `max_norm`. Returns the norm before."""
        if not float(max_norm) >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm}")
        with self._chain.call(), torch.no_grad():
            return self._reductions.clip(float(max_norm), self._parameters())

    def __repr__(self) -> str:
        return f"Stage({self.index} of {self.num_stages}, name={self._name!r}, schedule={self._schedule!r})"

    def _begin(self, call: str, inputs: MicroBatches, targets: MicroBatches) -> tuple[int, Iterator[_Arrival]]:
        """Pass the call's plan down the chain. Returns the number of micro-batches, and them as they come."""
        before, after = self._chain.before, self._chain.after
        settings = {"num_stages": self.num_stages, "schedule": self._schedule, "use of a scaler": bool(self._scaling)}
        if before:
            plan = before.recv(call)
        else:
            plan = {**settings, "count": len(inputs or ()), "has_targets": targets is not None, "scale": None}
        for setting, own in settings.items():
            if plan[setting] != own:
                raise MismatchError(f"the {setting} is {own!r} here but {plan[setting]!r} on the first stage")
        if self._scaling and call == "step":
            plan["scale"] = self._scaling.settle(plan["scale"], any(p.requires_grad for p in self._parameters()))
        if after:
            after.send(call, plan)
        elif call == "step" and targets is None and not plan["has_targets"]:
            raise ValueError("neither the first stage nor the last passed targets to step()")
        elif before and targets is not None:
            if plan["has_targets"]:
                raise ValueError("both the first stage and the last passed targets to step(); only one may")
            check_one_target_each(plan["count"], targets)
        self._calls[call] += 1
        return plan["count"], (self._arrival(call, number, inputs, targets) for number in range(plan["count"]))

    def _arrival(self, call: str, number: int, inputs: MicroBatches, targets: MicroBatches) -> _Arrival:
        if self._chain.before:
            message = self._chain.before.recv(call)
            value, places, target = message["output"], message["places"], message["target"]
        else:
            assert inputs is not None
            value, places, target = self._copier.take(inputs[number]) if call == "step" else inputs[number], [], None
        if targets is not None:
            target = targets[number] if self._chain.after else copy_of(targets[number])
        stream = None
        if self._seed is not None:
            stream = Stream(derive_seed(self._seed, call, self._calls[call], self.index, number), self._devices())
        elif self._recompute and call == "step":
            stream = Stream(None, self._devices())
        return _Arrival(value, places, target, stream)

    def _run_schedule(self, count: int, arrivals: Iterator[_Arrival], watch: Watch) -> list[torch.Tensor]:
        """The schedules differ only in how many micro-batches go forward before the oldest must go backward."""
        most_held = count if self._schedule == "gpipe" else self.num_stages - self.index
        held: deque[MicroBatch] = deque()
        losses: list[torch.Tensor] = []
        with self._replicas.held_back() as wrappers:
            for done in range(count):
                while len(held) < min(most_held, count - done):
                    held.append(self._take_forward(next(arrivals), losses))
                gradients = self._chain.after.recv("step") if self._chain.after else self._share(losses[done], count)
                gradients = held.popleft().backward(gradients, wrappers if done == count - 1 else [], watch)
                if self._chain.before:
                    self._chain.before.send("step", gradients)
        return losses

    def _take_forward(self, arrival: _Arrival, losses: list[torch.Tensor]) -> MicroBatch:
        replayed = self._modules if self._recompute else ()
        if self._chain.after:
            batch = MicroBatch(self._run_module, arrival.value, arrival.places, arrival.stream, replayed)
        else:  # with the value first, so that its places stay the same
            pair = (arrival.value, arrival.target)
            batch = MicroBatch(self._compute_loss, pair, arrival.places, arrival.stream, replayed)
        output = batch.forward()
        if not self._chain.before:
            self._copier.inspect(arrival.value)
        if self._chain.after:
            self._chain.after.send("step", _message(output, arrival.target))
        else:
            losses.append(output.detach())
        return batch

    def _share(self, loss: torch.Tensor, count: int) -> Gradients:
        """The gradient of the scaled mean with respect to one micro-batch's loss."""
        share = torch.full_like(loss, 1 / count, dtype=torch.promote_types(loss.dtype, torch.float32))
        return [self._scaling.scale(share) if self._scaling else share]

    def _run_module(self, value: Any) -> Any:
        return self.module(*value) if isinstance(value, tuple) else self.module(value)

    def _compute_loss(self, pair: tuple[Any, Any]) -> torch.Tensor:
        assert self._loss_fn is not None
        value, target = pair
        loss = self._loss_fn(self._run_module(value), target)
        check_type("the result of loss_fn", loss, torch.Tensor)
        if loss.numel() != 1:
            raise ValueError(f"loss_fn must return one number, not a tensor of shape {tuple(loss.shape)}")
        return loss.reshape(())

    def _parameters(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(parameter for module in self._modules for parameter in module.parameters()))

    def _devices(self) -> list[torch.device]:
        devices = [tensor.device for tensor in (*self._parameters(), *self.module.buffers())]
        if torch.cuda.is_initialized():
            devices.append(torch.device("cuda", torch.cuda.current_device()))
        return list(dict.fromkeys(devices)) or [torch.device("cpu")]


def _message(output: Any, target: Any) -> dict[str, Any]:
    return {"output": output, "places": list(trainable(output)), "target": target}
