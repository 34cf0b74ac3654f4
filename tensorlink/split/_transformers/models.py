"""Tells a model of transformers, and the adapters of peft on it."""

import sys
from typing import Any

from torch import nn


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
