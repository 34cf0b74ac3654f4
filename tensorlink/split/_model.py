"""The model as a stage's share: its modules report to the pass that is under way."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._torch import is_compiled, outside_graphs, without_torch_function, wrap_call
from ..pipeline._exchange.chain import Chain
from ..pipeline._passes.share import Share
from ._cuts.partition import ModulePlace, Partition
from ._errors import SplitError, label
from ._holdings import WeightHoldings
from ._placeholders import current
from ._replay.effects import Effects
from ._replay.passes import Pass
from ._replay.references import Configs
from ._transformers import shifts_labels
from ._transformers.caches import Caches, check_whole, filled_in_part
from ._values import checksum

_MARK = "_is_split_by_tensorlink"


def is_split(module: nn.Module) -> bool:
    return hasattr(vars(module).get("forward"), _MARK)


OnCall = Callable[[ModulePlace, Any, Any], Any]


class _ThreadRouting(threading.local):
    this_pass: Pass | None = None
    on_call: OnCall | None = None  # takes the calls outside of a pass


class ModelShare(Share):
    passes_inputs_on = True

    def __init__(
        self, model: nn.Module, partition: Partition, holdings: WeightHoldings, index: int, loss_fn: Any
    ) -> None:
        super().__init__([model] * ((len(partition.cuts) + 1) // partition.num_stages), loss_fn or _own_loss)
        self.model = model
        self.cuts = partition.cuts
        self.shifts_labels = shifts_labels(model)
        self.holdings = holdings
        self.places = partition.places
        self.configs = Configs(model.modules())
        self._partition = partition
        self._index = index
        self._thread = _ThreadRouting()
        self._gates: dict[str, tuple[ModulePlace, Callable[..., Any]]] = {}
        is_last = index == partition.num_stages - 1
        self._loss_module = loss_fn if is_last and isinstance(loss_fn, nn.Module) else None
        self._entry: ModulePlace | None = None
        self._outer = [place for place in partition.places.values() if not place.is_unit]
        self._rerun = [
            Effects(each.name, [each.module], [], holdings.names) for each in self._outer if len(self.chunks) > 1
        ]
        self._uncompiled = [place for place in partition.places.values() if not is_compiled(place.module)]

    def take_over(self) -> None:
        for place in self._partition.places.values():
            wrap_call(place.module, functools.partial(self._gate, place))
            is_elsewhere = place.is_unit and place.part % self._partition.num_stages
            if self._index == 0 and is_elsewhere and not any(map(is_compiled, place.module.modules())):
                for name, module in place.module.named_modules(prefix=place.name):
                    if module not in self.places and type(module).forward is not nn.Module.forward:
                        wrap_call(module, functools.partial(self._inner_gate, name))

    def place_of(self, name: str) -> ModulePlace:
        """A module inside a unit becomes a unit itself where `generate` calls it, as it may an embedding."""
        if name not in self._gates:
            module, outer = self.model.get_submodule(name), name
            while (unit := self.places.get(self.model.get_submodule(outer))) is None:
                outer = outer.rpartition(".")[0]
            self._gate(ModulePlace(name, module, True, unit.part, False), module.forward)
        return self._gates[name][0]

    def gate_of(self, place: ModulePlace) -> Callable[..., Any]:
        """It runs none of the module's own hooks, as its `forward` does not."""
        return self._gates[place.name][1]

    @contextlib.contextmanager
    def calls_going_to(self, on_call: OnCall) -> Iterator[None]:
        outer, self._thread.on_call = self._thread.on_call, on_call
        try:
            yield
        finally:
            self._thread.on_call = outer

    def check(self) -> None:
        for place in self._uncompiled:
            if is_compiled(place.module):
                raise SplitError(f"{label(place.name)} was compiled after split(). Compile the blocks before it")
            # In `train()` and `eval()`, transformers chooses a layer's kernel anew, and sets `forward` to it.
            if inspect.ismethod(place.module.forward) and not is_split(place.module):
                wrap_call(place.module, functools.partial(self._gate, place))

    def run(self, chunk: int, value: Any) -> Any:
        if self._part(chunk):
            return self.run_part(chunk, None, self.model, value, Caches())
        kwargs = dict(value) if isinstance(value, Mapping) else {}
        args = () if isinstance(value, Mapping) else tuple(value) if isinstance(value, tuple) else (value,)
        with filled_in_part((*args, *kwargs.values()) if self.cuts else ()):
            return self.run_part(chunk, None, self.model, (args, kwargs), Caches())

    def run_part(self, chunk: int, entry: ModulePlace | None, call: Any, value: Any, caches: Caches) -> Any:
        """`value` is the arguments in the first part, and a handover in the others.

        Returns the next handover, or in the last part a function that gives the output.
        """
        if not (part := self._part(chunk)):
            check_whole((*value[0], *value[1].values()))
        this = Pass(self.holdings, self.configs, part, self._index, part == len(self._partition.cuts), caches)
        with self.running():
            with without_torch_function():
                args, kwargs = this.resume(value) if part else this.begin(value)
            self._thread.this_pass, self._entry, self.holdings.part = this, entry, part
            buffers = self.holdings.buffers() if self._rerun else {}
            try:
                states = [each.state(checksum) for each in self._rerun]
                result = this.run(call, args, kwargs)
            finally:
                self._thread.this_pass = None
            self.holdings.note_changes()
            for name, old in buffers.items():
                if self.holdings[name] is not old:
                    self.holdings.use(name)
            for effects, state in zip(self._rerun, states, strict=True):
                if effects.state(checksum) != state:
                    raise SplitError(
                        f"{label(effects.name)} changes an attribute or a global variable in its forward, which runs "
                        "once for each chunk of a stage. Use chunks=1"
                    )
            self.holdings.has_run |= part == len(self._partition.cuts)
            # As a function, the output is not searched for tensors to send, which for a cache takes long.
            return (lambda: result) if part == len(self._partition.cuts) else result

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before = current.borrow, current.device, current.module
        device = self.holdings.device()
        current.borrow, current.device, current.module = self.holdings.borrow, device, "the model"
        try:
            yield
        finally:
            current.borrow, current.device, current.module = before

    def parameters(self) -> list[nn.Parameter]:
        return list(self.named_parameters().values())

    def named_parameters(self) -> dict[str, nn.Parameter]:
        own = self.holdings.parameters()
        if self._loss_module is None:
            return own
        known = set(own.values())
        return own | {name: each for name, each in self._loss_module.named_parameters("loss_fn") if each not in known}

    def named_buffers(self) -> dict[str, torch.Tensor]:
        share = set(self.holdings.share)
        own = {name: each for name, each in self.holdings.buffers().items() if each is not None and name in share}
        return own | dict(() if self._loss_module is None else self._loss_module.named_buffers("loss_fn"))

    def state(self) -> dict[str, Any]:
        with self.holdings.listing():
            return super().state()

    def own_state(self) -> dict[str, Any]:
        of_loss = {} if self._loss_module is None else self._loss_module.state_dict(prefix="loss_fn.", keep_vars=True)
        return self.holdings.own_state() | of_loss

    def is_absent(self, tensor: torch.Tensor) -> bool:
        return self.holdings.is_absent(tensor)

    def offer(self, tensor: torch.Tensor, read: Callable[[], torch.Tensor]) -> None:
        self.holdings.offer(tensor, read)

    def catch_up(self, chain: Chain, call: str) -> None:
        self.holdings.catch_up(chain, call)

    def clear_gradients(self) -> None:
        super().clear_gradients()
        for name in self.holdings.held():
            if self.holdings[name] is not None:
                self.holdings[name].grad = None

    def loss(self, output: Any, target: Any) -> Any:
        with self.running():
            current.module = "loss_fn"
            return super().loss(output(), target)

    def _named_modules(self) -> list[tuple[str, nn.Module]]:
        return [("", self.model), *([] if self._loss_module is None else [("loss_fn.", self._loss_module)])]

    def _buffers(self) -> list[torch.Tensor]:
        return []  # the model has those of the other stages too

    def _part(self, chunk: int) -> int:
        return chunk * self._partition.num_stages + self._index

    def _gate(self, place: ModulePlace, forward: Callable[..., Any]) -> Callable[..., Any]:
        outer = [each.module for each in self._outer]
        names, thread = self.holdings.names, self._thread
        effects = Effects(place.name, list(place.module.modules()), outer, names) if place.is_unit else None
        buffers = [names[id(each)] for each in place.module.buffers()] if place.is_unit else []
        weights = [names[id(each)] for each in place.module.parameters()]

        @outside_graphs
        def gate(*args: Any, **kwargs: Any) -> Any:
            this = thread.this_pass
            if this is None:
                if thread.on_call is not None:
                    return thread.on_call(place, args, kwargs)
                if place.module is self.model or not self.holdings.has_all(weights):
                    raise SplitError(
                        f"{label(place.name)} has been split, and this process holds only a share. "
                        "Call stage.step(), stage.forward() or stage.generate() instead"
                    )
            if this is None or this.is_paused:
                return forward(*args, **kwargs)
            is_later = place.part > this.part
            is_stop = is_later and (place.is_landmark or place is self._entry or self._lacks(weights))
            output = this.enter(place, effects, is_stop, forward, args, kwargs)
            for name in buffers if this.is_live else ():
                self.holdings.use(name)
            return output

        functools.update_wrapper(gate, forward, updated=())  # `generate` reads the signature
        setattr(gate, _MARK, True)
        self._gates[place.name] = place, gate
        return gate

    def _inner_gate(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        thread = self._thread

        @functools.wraps(forward, updated=())
        def gate(*args: Any, **kwargs: Any) -> Any:
            if thread.this_pass is None and thread.on_call is not None:
                return thread.on_call(self.place_of(name), args, kwargs)
            return forward(*args, **kwargs)

        return gate

    def _lacks(self, weights: list[str]) -> bool:
        return self.holdings.is_settled and not self.holdings.has_all(weights)


def _own_loss(output: Any, target: Any) -> Any:
    if target is not None:
        raise ValueError("step() was given targets, but split() no loss_fn. Pass one, or put the labels in the inputs")
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(output).__name__
        raise ValueError(
            f"the model's output, {found}, is not a loss and has no `loss` entry. "
            "Put the labels in each micro-batch, or pass loss_fn to split()"
        )
    return loss
