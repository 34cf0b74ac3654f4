"""`Stage`: the public front, and the two schedules."""

import functools
import operator
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

from .. import GroupClient, MismatchError
from ._boundary import Gradients, trainable
from ._chain import Chain
from ._micro_batch import MicroBatch
from ._randomness import Stream, derive_seed
from ._reductions import Reductions
from ._replicas import Replicas, arm
from ._scaling import Scaling, has_overflowed

_SCHEDULES = ("1f1b", "gpipe")

# What a stage tells the next one before the micro-batches of a call: the settings that they must share,
# "count", "has_targets" and "scale".
_Plan = dict[str, Any]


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
        _check_type("module", module, nn.Module)
        _check_type("client", client, GroupClient)
        _check_type("name", name, str)
        index, num_stages = _check_int("index", index), _check_int("num_stages", num_stages)
        if not 0 <= index < num_stages:
            raise ValueError(f"index must be at least 0 and less than num_stages, not {index} of {num_stages}")
        if schedule not in _SCHEDULES:
            raise ValueError(f"schedule must be '1f1b' or 'gpipe', not {schedule!r}")
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of an output and a target, not {type(loss_fn).__name__}")
        if scaler is not None:
            _check_type("scaler", scaler, GradScaler)
        self.module = module
        self.index = index
        self.num_stages = num_stages
        self._loss_fn = loss_fn if index == num_stages - 1 else None
        self._modules = [module, self._loss_fn] if isinstance(self._loss_fn, nn.Module) else [module]
        self._schedule = schedule
        self._name = name
        self._seed = None if seed is None else _check_int("seed", seed)
        self._recompute = bool(recompute)
        self._calls: Counter[str] = Counter()
        self._chain = Chain(client, name, index, num_stages)
        self._reductions = Reductions(self._chain)
        self._replicas = Replicas(module)
        self._scaling = Scaling(scaler, self._devices()[0]) if scaler is not None and scaler.is_enabled() else None

    def step(self, inputs: Sequence[Any] | None = None, targets: Sequence[Any] | None = None) -> torch.Tensor | None:
        """Add the gradient of the mean micro-batch loss to `.grad`. Returns that mean on the last stage.

        The first stage passes a list of micro-batches as `inputs`. The first or the last passes their `targets`.
        """
        self._check_arguments(inputs, targets)
        if not self._chain.after and self._loss_fn is None:
            raise ValueError("the last stage needs a loss_fn for step(); pass one to Stage(), or use forward()")
        with self._chain.call():
            plan = self._agree_on_plan("step", inputs, targets)
            losses = self._run_schedule(plan, inputs, targets)
            if self._scaling:
                gradients = [each.grad for each in self._parameters() if each.grad is not None]
                self._scaling.record(self._chain.fold("step", has_overflowed(gradients), operator.or_), gradients)
        return torch.stack(losses).mean() if losses else None

    def forward(self, inputs: Sequence[Any] | None = None) -> list[Any] | None:
        """Run the micro-batches without gradients. Returns the list of their outputs on the last stage."""
        self._check_arguments(inputs, None)
        outputs = []
        with self._chain.call(), torch.no_grad():
            plan = self._agree_on_plan("forward", inputs, None)
            for value, _, _, stream in self._arrivals("forward", plan, inputs, None):
                output = MicroBatch(self._run_module, value, (), stream, ()).forward()
                if self._chain.after:
                    self._pass_on("forward", output, None)
                else:
                    outputs.append(output)
        return None if self._chain.after else outputs

    def all_reduce(self, tensor: torch.Tensor | None) -> torch.Tensor:
        """The sum of the stages' tensors, as a new tensor with the same bits on each. `None` adds nothing.

        Tie a weight with `weight.grad = stage.all_reduce(weight.grad)`. `clip_grad_norm_` then counts it once.
        """
        if tensor is not None:
            _check_type("all_reduce()'s argument", tensor, torch.Tensor)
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

    def _run_schedule(
        self, plan: _Plan, inputs: Sequence[Any] | None, targets: Sequence[Any] | None
    ) -> list[torch.Tensor]:
        count = plan["count"]
        most_held = count if self._schedule == "gpipe" else self.num_stages - self.index
        arrivals = self._arrivals("step", plan, inputs, targets)
        held: deque[tuple[MicroBatch, Gradients | None]] = deque()
        losses: list[torch.Tensor] = []
        with self._replicas.held_back() as wrappers:
            for done in range(count):
                while len(held) < min(most_held, count - done):
                    held.append(self._take_forward(*next(arrivals), count, losses))
                self._take_backward(*held.popleft(), wrappers if done == count - 1 else [])
        return losses

    def _take_forward(
        self, value: Any, places: list[int], target: Any, stream: Stream | None, count: int, losses: list[torch.Tensor]
    ) -> tuple[MicroBatch, Gradients | None]:
        """Returns the gradient that starts its backward pass too, unless the next stage will send it."""
        compute = self._run_module if self._chain.after else functools.partial(self._compute_loss, target)
        batch = MicroBatch(compute, value, places, stream, self._modules if self._recompute else ())
        output = batch.forward()
        if self._chain.after:
            self._pass_on("step", output, target)
            return batch, None
        losses.append(output.detach())
        share = torch.ones_like(output) / count
        return batch, [self._scaling.scale(share) if self._scaling else share] * output.requires_grad

    def _take_backward(self, batch: MicroBatch, gradients: Gradients | None, wrappers: list[Any]) -> None:
        if self._chain.after:
            gradients = self._chain.after.recv("step")
        assert gradients is not None
        gradients = batch.backward(gradients, lambda: arm(wrappers))
        if self._chain.before:
            self._chain.before.send("step", gradients)

    def _run_module(self, value: Any) -> Any:
        return self.module(*value) if isinstance(value, tuple) else self.module(value)

    def _compute_loss(self, target: Any, value: Any) -> torch.Tensor:
        assert self._loss_fn is not None
        loss = self._loss_fn(self._run_module(value), target)
        _check_type("the result of loss_fn", loss, torch.Tensor)
        if loss.numel() != 1:
            raise ValueError(f"loss_fn must return one number, not a tensor of shape {tuple(loss.shape)}")
        return loss.reshape(())

    def _pass_on(self, call: str, output: Any, target: Any) -> None:
        assert self._chain.after
        try:
            self._chain.after.send(call, {"output": output, "places": list(trainable(output)), "target": target})
        except TypeError as error:
            raise TypeError(
                str(error).replace('value[1]["output"]', "output").replace('value[1]["target"]', "target")
            ) from None

    def _arrivals(
        self, call: str, plan: _Plan, inputs: Sequence[Any] | None, targets: Sequence[Any] | None
    ) -> Iterator[tuple[Any, list[int], Any, Stream | None]]:
        """Each micro-batch's input, the places in it that require grad, its target and its random numbers."""
        self._calls[call] += 1
        for number in range(plan["count"]):
            yield self._arrival(call, number, inputs, targets)

    def _arrival(
        self, call: str, number: int, inputs: Sequence[Any] | None, targets: Sequence[Any] | None
    ) -> tuple[Any, list[int], Any, Stream | None]:
        if self._chain.before:
            message = self._chain.before.recv(call)
            value, places, target = message["output"], message["places"], message["target"]
        else:
            assert inputs is not None
            value, places, target = inputs[number], [], None
        stream = None
        if self._seed is not None:
            stream = Stream(derive_seed(self._seed, call, self._calls[call], self.index, number), self._devices())
        elif self._recompute and call == "step":
            stream = Stream(None, self._devices())
        return value, places, target if targets is None else targets[number], stream

    def _agree_on_plan(self, call: str, inputs: Sequence[Any] | None, targets: Sequence[Any] | None) -> _Plan:
        settings = {"num_stages": self.num_stages, "schedule": self._schedule, "use of a scaler": bool(self._scaling)}
        if self._chain.before:
            plan: _Plan = self._chain.before.recv(call)
        else:
            plan = {**settings, "count": len(inputs or ()), "has_targets": targets is not None, "scale": None}
        for setting, own in settings.items():
            if plan[setting] != own:
                raise MismatchError(f"the {setting} is {own!r} here but {plan[setting]!r} on the first stage")
        if self._scaling and call == "step":
            plan["scale"] = self._scaling.settle(plan["scale"], any(p.requires_grad for p in self._parameters()))
        if self._chain.after:
            self._chain.after.send(call, plan)
        elif call == "step":
            if targets is None and not plan["has_targets"]:
                raise ValueError("neither the first stage nor the last passed targets to step()")
            if targets is not None and self._chain.before:
                if plan["has_targets"]:
                    raise ValueError("both the first stage and the last passed targets to step(); only one may")
                _check_one_target_each(plan["count"], targets)
        return plan

    def _check_arguments(self, inputs: Sequence[Any] | None, targets: Sequence[Any] | None) -> None:
        """These errors have no effect, so the call can be made again."""
        if self._chain.before and inputs is not None:
            raise ValueError(
                f"only the first stage passes inputs, and this is stage {self.index}; targets go by keyword"
            )
        if self._chain.before and self._chain.after and targets is not None:
            raise ValueError(f"only the first or the last stage passes targets, and this is stage {self.index}")
        if targets is not None:
            _check_micro_batches("targets", targets)
        if not self._chain.before:
            if inputs is None:
                raise ValueError("the first stage needs inputs: a list of micro-batches")
            _check_micro_batches("inputs", inputs)
            if targets is not None:
                _check_one_target_each(len(inputs), targets)

    def _parameters(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(parameter for module in self._modules for parameter in module.parameters()))

    def _devices(self) -> list[torch.device]:
        devices = [tensor.device for tensor in (*self._parameters(), *self.module.buffers())]
        if torch.cuda.is_initialized():
            devices.append(torch.device("cuda", torch.cuda.current_device()))
        return list(dict.fromkeys(devices)) or [torch.device("cpu")]


def _check_type(what: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, not {type(value).__name__}")


def _check_int(what: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an int, not {type(value).__name__}") from None


def _check_micro_batches(what: str, value: object) -> None:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{what} must be a list of micro-batches, such as batch.chunk(4), not {type(value).__name__}")
    if not value:
        raise ValueError(f"{what} must hold at least one micro-batch")


def _check_one_target_each(count: int, targets: Sequence[Any]) -> None:
    if len(targets) != count:
        raise ValueError(f"there are {count} micro-batches of inputs but {len(targets)} of targets")
