"""Keeps a split model answering as a model: what would cover one share only is right, or refused."""

from typing import Any

import torch
from torch import nn

from .._torch import buffer_slots, parameter_slots
from .._torch.weights import before_clipping
from ._errors import SplitError
from ._holdings import WeightHoldings


class WholeModel:
    def __init__(self, model: nn.Module, holdings: WeightHoldings) -> None:
        self._model = model
        self._holdings = holdings
        holdings.mark_absent()
        before_clipping(self._check_clipping)
        for module in model.modules():
            if parameter_slots(module) or buffer_slots(module):
                # Functions, which a copy of the module shares, where it would copy a method's object.
                module.register_state_dict_post_hook(lambda *arguments: self._check_state(*arguments))
                module.register_load_state_dict_pre_hook(lambda *arguments: self._skip_absent(*arguments))

    def _check_state(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for key in () if self._holdings.is_listing else self._absent(module):
            if prefix + key in state:
                raise SplitError(
                    f"the model has been split, and {prefix + key!r} is on another stage, so its state_dict() would "
                    "lack values. Call stage.full_state_dict(), stage.save_pretrained() or stage.save() on every stage"
                )

    def _skip_absent(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """torch would warn of each. `state` is its own copy of the caller's dict."""
        for key, tensor in self._absent(module).items():
            if isinstance(given := state.get(prefix + key), torch.Tensor):
                self._holdings.offer(tensor, given.detach)
                state[prefix + key] = given.detach().to(tensor.device)

    def _check_clipping(self, parameters: list[torch.Tensor]) -> None:
        given, own = set(parameters), set(self._holdings.parameters().values())
        if given.isdisjoint(model := set(self._model.parameters())):
            return
        others = {each for each in model - own if each.requires_grad}
        trained = {each for each in own if each.grad is not None}
        if others and (others & given or (trained and trained <= given)):
            raise SplitError(
                "torch's clip_grad_norm_ would take the norm of this stage's gradients for the whole model's. "
                "Call stage.clip_grad_norm_(max_norm) on every stage"
            )

    def _absent(self, module: nn.Module) -> dict[str, torch.Tensor]:
        own = parameter_slots(module) | buffer_slots(module)
        return {key: each for key, each in own.items() if each is not None and self._holdings.lacks(each)}
