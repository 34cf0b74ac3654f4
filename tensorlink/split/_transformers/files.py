"""The tensors in a checkpoint's files, and a source of them for a model that is not of transformers."""

import functools
import json
from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from torch import nn

from ..._torch.weights import Deferred
from ...pipeline._checkpoints.party import stored_name
from .._errors import SplitError
from .._weights import named_tensors

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"


def find(source: str, name: str) -> Path | None:
    """A file of a folder, or of a repository on the Hub."""
    from transformers.utils import cached_file  # type: ignore[attr-defined]

    path = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def check_not_quantized(source: str, config: Path | None) -> None:
    if config and json.loads(config.read_bytes()).get("quantization_config"):
        raise SplitError(f"the checkpoint {source!r} is quantized, and split() reads only plain weights")


def deferred_tensors(files: Iterable[str]) -> dict[str, torch.Tensor]:
    from transformers.modeling_utils import load_state_dict

    return {
        key: Deferred.of(like, functools.partial(_read, file, key))
        for file in files
        for key, like in load_state_dict(file, map_location="meta").items()
    }


def _read(file: str, key: str) -> torch.Tensor:
    """The file is opened for each tensor, and no part of it stays mapped."""
    from safetensors import safe_open
    from transformers.modeling_utils import load_state_dict

    if not file.endswith(".safetensors"):
        return load_state_dict(file)[key].clone()
    with safe_open(file, "pt", backend="pread") as opened:
        tensor: torch.Tensor = opened.get_tensor(key)
    return tensor


class PlainWeights:
    """Without a `from_pretrained`, a weight is the stored tensor of the same name."""

    def __init__(self, source: str, model: nn.Module) -> None:
        check_not_quantized(source, find(source, CONFIG))
        if single := find(source, SINGLE):
            files = [single]
        elif index := find(source, INDEX):
            names = set(json.loads(index.read_bytes())["weight_map"].values())
            files = [find(source, name) or index.with_name(name) for name in names]
        else:
            raise FileNotFoundError(f"the checkpoint {source!r} has neither {SINGLE} nor {INDEX}")
        stored = {stored_name(key): each for key, each in deferred_tensors(map(str, files)).items()}
        own, saved = named_tensors(model), model.state_dict()
        found = {each: stored[stored_name(name)] for name, each in reversed(own.items()) if stored_name(name) in stored}
        for name, tensor in own.items():
            if tensor not in found and (name in saved or tensor.is_meta):
                raise SplitError(f"the checkpoint {source!r} has no {name!r}")
            if (shape := found.get(tensor, tensor).shape) != tensor.shape:
                raise SplitError(f"{name!r} has shape {tuple(tensor.shape)}, but {tuple(shape)} in the checkpoint")
        self._tensors = {name: found[each] for name, each in own.items() if each in found}

    def tensors(self, wanted: Collection[str], device: torch.device) -> dict[str, torch.Tensor]:
        return dict(self._tensors)

    def dtype_of(self, own: torch.Tensor, loaded: torch.Tensor) -> torch.dtype:
        return own.dtype

    def is_trained(self, own: torch.Tensor, loaded: torch.Tensor) -> bool:
        return own.requires_grad

    def finish(self) -> None:
        pass
