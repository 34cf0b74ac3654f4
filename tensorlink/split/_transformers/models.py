"""Tells a model of transformers, and the adapters of peft on it."""

import sys
from typing import Any

from torch import nn

from .internals import reuses_static_cache


def base_of(model: nn.Module) -> Any:
    """The model of transformers that this is, or that peft has wrapped in it. None for any other module."""
    base = model.get_base_model() if is_wrapped(model) else model  # type: ignore[operator]
    module = sys.modules.get("transformers.modeling_utils")
    return base if module and isinstance(base, module.PreTrainedModel) else None


def is_wrapped(model: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def adapters_of(model: nn.Module) -> dict[str, Any]:
    """The config of each, by its name."""
    return dict(getattr(model, "peft_config", {}))


def generate_changes_model(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether this call of `generate` leaves something of its own in the model, which would reach other calls."""
    if reuses_static_cache(base_of(model)):
        config = arguments.get("generation_config") or model.generation_config
        if arguments.get("cache_implementation") not in (None, "dynamic") or "static" in str(
            config.cache_implementation
        ):
            return True
    adapters = adapters_of(model).values()
    if is_wrapped(model):  # peft replaces a method for the time of the call, or adds hooks
        is_hooked = any(getattr(each, "alora_invocation_tokens", None) for each in adapters)
        is_patched = any(each.is_prompt_learning or each.peft_type == "POLY" for each in adapters)
        return is_hooked or is_patched or arguments.get("adapter_names") is not None
    # A family's own `generate` may switch its adapter by the kind of input.
    return bool(adapters) and getattr(model.generate, "__qualname__", None) != "GenerationMixin.generate"
