"""A stage's share of the model. Nothing else in the pipeline calls a module or the loss function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..._torch import is_compiled
from ..._torch.checkpoints import CLOSING_CHECKPOINTS
from ..._torch.meshes import is_dtensor
from .._checks import check_type
from .._exchange.chain import Chain
from .._exchange.gpus import near


class Share:
    shifts_labels = False  # whether the model leaves out the first of each row of `labels`, where it does not show
    passes_inputs_on = False  # whether the later stages get the inputs
    cuts: list[str] | None = None  # if all stages have the whole model, and so the same names for its weights

    def __init__(self, chunks: Sequence[nn.Module], loss_fn: Callable[[Any, Any], torch.Tensor] | None) -> None:
        self.chunks = chunks
        self.loss_fn = loss_fn

    def run(self, chunk: int, value: Any) -> Any:
        module = self.chunks[chunk]
        value = near(module, value) if len(self.chunks) > 1 else value
        with CLOSING_CHECKPOINTS:
            return module(*arguments_for(module, value)) if isinstance(value, tuple) else module(value)

    def loss(self, output: Any, target: Any) -> Any:
        assert self.loss_fn is not None
        with CLOSING_CHECKPOINTS:
            loss: Any = self.loss_fn(output, near(self.chunks[-1], target) if len(self.chunks) > 1 else target)
        if type(loss) is torch.Tensor and not loss.ndim:
            return loss
        check_type("the result of loss_fn", loss, torch.Tensor)
        if loss.numel() != 1:
            raise ValueError(f"loss_fn must return one number, not a tensor of shape {tuple(loss.shape)}")
        loss = loss.full_tensor() if is_dtensor(loss) else loss
        return loss.reshape(()) if loss.ndim else loss

    def modules(self, chunk: int | None = None) -> list[nn.Module]:
        """Those that one chunk's pass runs, or all. A `loss_fn` that is a module belongs to the last chunk."""
        chunks = list(self.chunks) if chunk is None else [self.chunks[chunk]]
        if isinstance(self.loss_fn, nn.Module) and chunk in (None, len(self.chunks) - 1):
            return [*chunks, self.loss_fn]
        return chunks

    def parameters(self) -> list[nn.Parameter]:
        return list(dict.fromkeys(parameter for module in self.modules() for parameter in module.parameters()))

    def named_parameters(self) -> dict[str, nn.Parameter]:
        names: dict[nn.Parameter, str] = {}
        for prefix, module in self._named_modules():
            for name, parameter in module.named_parameters():
                names.setdefault(parameter, prefix + name)
        return {name: parameter for parameter, name in names.items()}

    def named_buffers(self) -> dict[str, torch.Tensor]:
        return {
            prefix + name: each for prefix, module in self._named_modules() for name, each in module.named_buffers()
        }

    def state(self) -> dict[str, Any]:
        """The modules' `state_dict()`, with the tensors themselves."""
        states = ((prefix, module.state_dict(keep_vars=True)) for prefix, module in self._named_modules())
        return {prefix + key: value for prefix, state in states for key, value in state.items()}

    def own_state(self) -> dict[str, Any]:
        """The entries of that which this stage saves."""
        return self.state()

    def load_entries(self, entries: Mapping[str, Any]) -> None:
        """Some of that, by way of the modules' own `load_state_dict`."""
        for prefix, module in self._named_modules() if entries else ():
            own = {key.removeprefix(prefix): each for key, each in entries.items() if key.startswith(prefix)}
            module.load_state_dict(own, strict=False)

    def is_absent(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor of the state is another stage's."""
        return False

    def offer(self, tensor: torch.Tensor, read: Callable[[], torch.Tensor]) -> None:
        """How to get the values of an absent tensor, in case this stage turns out to need them."""

    def catch_up(self, chain: Chain, call: str) -> None:
        """Learn what the other stages have found out about the model."""

    def clear_gradients(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def devices(self) -> list[torch.device]:
        devices = [tensor.device for tensor in (*self.parameters(), *self._buffers())]
        if torch.cuda.is_initialized():
            devices.append(torch.device("cuda", torch.cuda.current_device()))
        return list(dict.fromkeys(devices)) or [torch.device("cpu")]

    def _named_modules(self) -> list[tuple[str, nn.Module]]:
        """Each with the prefix of its names."""
        named = [(f"{number}." if len(self.chunks) > 1 else "", each) for number, each in enumerate(self.chunks)]
        return [*named, ("loss_fn.", self.loss_fn)] if isinstance(self.loss_fn, nn.Module) else named

    def _buffers(self) -> list[torch.Tensor]:
        return [buffer for chunk in self.chunks for buffer in chunk.buffers()]


def arguments_for(module: nn.Module, value: Any) -> tuple[Any, ...]:
    """A tuple is spread. A namedtuple is too, unless the module takes too few arguments for that."""
    return value if type(value) is tuple or (isinstance(value, tuple) and _takes(module, value)) else (value,)


def _takes(module: nn.Module, value: tuple[Any, ...]) -> bool:
    while _is_wrapper(module):
        module = next(module.children())
    try:
        inspect.signature(module.forward).bind(*value)
    except TypeError:
        return False
    except ValueError:  # TorchScript shows no signature
        pass
    return True


def _is_wrapper(module: nn.Module) -> bool:
    """Whether it takes any arguments, and hands them to its one child."""
    if is_compiled(module) and inspect.getattr_static(type(module), "forward") is nn.Module.forward:
        return len(list(module.children())) == 1
    return isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
