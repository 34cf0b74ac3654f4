"""All that is particular to Hugging Face's transformers, which is imported only to read or write a checkpoint."""

import sys
from typing import Any

from .._errors import SplitError

OWN_ARGUMENT = "streamer"  # of `generate`: any stage may pass one, or none
# With these, the stages would not make the same calls.
_UNSPLITTABLE_OPTIONS = ("max_time", "assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")


def is_cache(value: Any) -> bool:
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and isinstance(value, getattr(module, "Cache", ()))


def is_read_only(argument: Any) -> bool:
    """Of a library's objects, those that blocks are passed and do not change."""
    return type(argument).__name__.endswith(("Config", "BlockMask"))


def shifts_labels(model: Any) -> bool:
    """Whether it is a causal language model, which predicts each label from the position before it."""
    config = getattr(model, "config", None)
    return hasattr(model, "can_generate") and model.can_generate() and not getattr(config, "is_encoder_decoder", True)


def check_generation(model: Any, kwargs: dict[str, Any]) -> None:
    config = kwargs.get("generation_config") or getattr(model, "generation_config", None)
    for option in _UNSPLITTABLE_OPTIONS:
        if kwargs.get(option, getattr(config, option, None)) is not None:
            raise SplitError(f"the model's generate() cannot be split with {option}=")
