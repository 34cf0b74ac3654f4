"""Everything of transformers' that tensorlink uses and transformers does not call public."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch

from .._errors import SplitError
from .files import deferred_tensors

_OLDEST, _TOO_NEW = (5, 13), (6, 0)
# What `from_pretrained` leaves on a model, apart from its weights.
_RESULTS = ("generation_config", "name_or_path", "all_tied_weights_keys", "_weight_conversions")


def check_version() -> None:
    from transformers import __version__

    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", __version__)[:2])) < _TOO_NEW:
        oldest = ".".join(map(str, _OLDEST))
        raise SplitError(
            f"checkpoint= needs transformers {oldest} or a later 5.x, and this is {__version__}. "
            f"Install 'transformers>={oldest},<6', or load the model with from_pretrained() and leave out checkpoint="
        )


def from_pretrained_deferred(
    kind: Any, source: str, check: Callable[[Any, dict[str, Any]], None], **options: Any
) -> tuple[Any, set[str]]:
    """`from_pretrained`, with `Deferred` tensors in place of the stored ones.

    Before the weights that the checkpoint lacks take any memory, `check` gets the model, and the stored shapes of those
    that did not fit. Returns the model, and the names of the parameters that its constructor had frozen.
    """
    frozen: set[str] = set()

    def load(model: Any, state_dict: Any, files: list[str], *args: Any, **kwargs: Any) -> Any:
        model.__class__ = kind
        frozen.update(name for name, each in model.named_parameters() if not each.requires_grad)
        result = kind._load_pretrained_model(model, deferred_tensors(files), files, *args, **kwargs)
        check(model, {name: tuple(shape) for name, shape, _ in result[0].mismatched_keys})
        return result

    # transformers looks up its conversions by a class's name, and takes one from another module for custom code.
    members = {"__module__": kind.__module__, "_load_pretrained_model": staticmethod(load)}
    deferring: Any = type(kind.__name__, (kind,), members)
    return deferring.from_pretrained(source, ignore_mismatched_sizes=True, **options), frozen


def copy_results(loaded: Any, model: Any) -> None:
    vars(model).update({key: vars(loaded)[key] for key in _RESULTS if key in vars(loaded)})
    model.config.name_or_path = loaded.config.name_or_path
    for config in filter(None, (model.config, *(getattr(model.config, key) for key in model.config.sub_configs))):
        config.dtype = loaded.config.dtype


def is_never_stored(model: Any, name: str) -> bool:
    patterns = model._keys_to_ignore_on_load_missing or ()
    is_listed = name in (model._keys_to_ignore_on_save or ()) or any(re.search(each, name) for each in patterns)
    return is_listed or name.endswith(".num_batches_tracked")


def reuses_static_cache(model: Any) -> bool:
    """Older versions keep one on the model, for all calls of `generate`."""
    prepare = getattr(model, "_prepare_static_cache", None)
    return prepare is not None and "_cache" in prepare.__code__.co_names


def copies_to_save(model: Any) -> bool:
    """Whether `save_pretrained` takes apart weights that `from_pretrained` has fused, such as a layer's experts."""
    return any(hasattr(each, "operations") for each in getattr(model, "_weight_conversions", None) or ())


def as_writer(model: torch.nn.Module) -> Any:
    """Where there is a process group, `save_pretrained` would write on its first rank only."""
    writer = copy.copy(model)
    vars(writer)["should_save_on_this_rank"] = lambda is_main_process: True
    return writer
