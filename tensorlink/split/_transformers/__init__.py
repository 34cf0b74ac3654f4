"""All that is particular to Hugging Face's transformers, which is imported only to read or write a checkpoint."""

import sys
from typing import Any


def is_cache(value: Any) -> bool:
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and isinstance(value, getattr(module, "Cache", ()))


def is_cache_class(kind: Any) -> bool:
    """Whether it is that of a cache or of one's layer, also where a family does not derive them from `Cache`."""
    own = (base for base in kind.__mro__ if str(base.__module__).startswith("transformers."))
    return any("Cache" in base.__name__ or base.__module__.endswith(".cache_utils") for base in own)


def is_read_only(argument: Any) -> bool:
    """Of a library's objects, those that blocks are passed and do not change."""
    return type(argument).__name__.endswith(("Config", "BlockMask"))


def active_part(module: Any) -> float:
    """How much of a module's own weights one token meets, which among experts is not all."""
    chosen = getattr(getattr(module, "config", None), "num_experts_per_tok", None)
    count = getattr(module, "num_experts", None)
    return chosen / count if chosen and count and type(module).__name__.endswith("Experts") else 1.0


def shifts_labels(model: Any) -> bool:
    """Whether it is a causal language model, which predicts each label from the position before it."""
    config = getattr(model, "config", None)
    return hasattr(model, "can_generate") and model.can_generate() and not getattr(config, "is_encoder_decoder", True)
