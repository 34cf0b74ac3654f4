"""`checkpoint=`: fills a model's share, in place, with the tensors that a source has for it."""

import weakref
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._errors import SplitError
from ._holdings import WeightHoldings
from ._transformers.files import PlainWeights
from ._transformers.loading import Pretrained
from ._transformers.models import base_of
from ._weights import named_tensors, put, refill, values_of

_UNTIED = "untied_by_split"  # on a parameter that the model no longer has: its name


class Checkpoint:
    """Making one gives the model the checkpoint's ties and dtypes, on which the cuts depend. It reads no share yet."""

    def __init__(self, source: str, model: nn.Module, seed: int | None) -> None:
        default = torch.get_default_device()
        self._device = torch.device("cpu") if default.type == "meta" else default
        self._model = model
        with torch.device("cpu"):
            self._source = PlainWeights(source, model) if base_of(model) is None else Pretrained(source, model, seed)
            self._conform(self._source.tensors((), self._device))
        model.eval()
        _optimizers.watch()

    def fill(self, holdings: WeightHoldings) -> None:
        with torch.device("cpu"):
            self._read(holdings, [name for name in holdings.share if holdings[name].is_meta], self._device)
        holdings.load = lambda name: self._read(holdings, [name], holdings.device())

    def finish(self) -> None:
        """Once the model can say which device it is on."""
        self._source.finish()

    def _conform(self, outline: dict[str, torch.Tensor]) -> None:
        """Leaves the model's tensors on the meta device, one for each of the outline's."""
        own = named_tensors(self._model)
        becomes: dict[torch.Tensor, set[torch.Tensor]] = defaultdict(set)
        for name, loaded in outline.items():
            becomes[own[name]].add(loaded)
        new: dict[torch.Tensor, torch.Tensor] = {}
        for name, loaded in outline.items():
            if loaded not in new:
                old = own[name]
                empty = torch.empty(loaded.shape, dtype=self._source.dtype_of(old, loaded), device="meta")
                new[loaded] = old
                if len(becomes[old]) > 1:
                    new[loaded] = nn.Parameter(empty, False) if isinstance(old, nn.Parameter) else empty.detach()
                    vars(old)[_UNTIED] = name
                refill(new[loaded], empty)
                new[loaded].requires_grad = self._source.is_trained(old, loaded)
            put(self._model, name, new[loaded])

    def _read(self, holdings: WeightHoldings, names: Collection[str], device: torch.device) -> None:
        tensors = self._source.tensors(names, device)
        # Converting a tensor takes room for a moment, so the largest come while there is most.
        for name in sorted(names, key=lambda name: -holdings[name].nbytes):
            old, new = holdings[name], values_of(tensors.pop(name))
            if new.is_meta:
                raise SplitError(
                    f"{name!r} is not in the checkpoint, and cannot be initialised from this stage's share"
                )
            refill(old, new.to(device, old.dtype))


class _Optimizers:
    """An optimizer that was made before the weights were loaded is right, unless it has kept something of that time."""

    def __init__(self) -> None:
        self._hook: Any = None
        self._checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def watch(self) -> None:
        self._hook = self._hook or register_optimizer_step_pre_hook(self._check)

    def _check(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer in self._checked:
            return
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            state = optimizer.state.get(parameter, {}).values()
            if name := vars(parameter).get(_UNTIED):
                fault = f"the checkpoint has untied {name!r} since"
            elif not parameter.is_meta and any(isinstance(each, torch.Tensor) and each.is_meta for each in state):
                fault = "its state is on the meta device"
            else:
                continue
            raise SplitError(
                f"this optimizer was made before split(checkpoint=...), and {fault}. "
                "Make it afterwards, from stage.parameters()"
            )
        self._checked.add(optimizer)


_optimizers = _Optimizers()
