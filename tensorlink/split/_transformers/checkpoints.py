"""A stage's share of a Hugging Face checkpoint."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...pipeline._exchange.chain import Chain
from .._errors import SplitError
from .._holdings import Holdings

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_UNSET = -123


class Checkpoint:
    def __init__(self, source: str, model: Any, holdings: Holdings) -> None:
        from safetensors import safe_open

        self._source = source
        self._model = model
        self._holdings = holdings
        if (config := self._file("config.json")) and json.loads(Path(config).read_bytes()).get("quantization_config"):
            raise SplitError(f"the checkpoint {source!r} is quantized, and split() reads only plain weights")
        if single := self._file(_SINGLE):
            with safe_open(single, "pt") as file:
                self._files = dict.fromkeys(file.keys(), _SINGLE)
        elif index := self._file(_INDEX):
            self._files = json.loads(Path(index).read_text())["weight_map"]
        else:
            raise FileNotFoundError(f"the checkpoint {source!r} has neither {_SINGLE} nor {_INDEX}")
        aliases: dict[int, list[str]] = {}
        for key, tensor in model.state_dict(keep_vars=True).items():
            aliases.setdefault(id(tensor), []).append(key)
        named = (*model.named_parameters(), *model.named_buffers())
        self._keys = {name: self._key_for(aliases[id(each)]) for name, each in named if id(each) in aliases}

    def load_share(self) -> None:
        from transformers import GenerationConfig

        self._compute_buffers()
        for name in self._holdings.share:
            if name in self._keys:
                self._holdings[name] = self._read(name)
        if hasattr(self._model, "generation_config") and (path := self._file("generation_config.json")):
            self._model.generation_config = GenerationConfig.from_pretrained(Path(path).parent)

    def load_in_place(self, name: str) -> None:
        """For a weight that an operator is about to use."""
        old = self._holdings[name]
        new = self._read(name)
        torch.utils.swap_tensors(old, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)

    def _file(self, name: str) -> str | None:
        from transformers.utils import cached_file  # type: ignore[attr-defined]

        return cached_file(self._source, name, _raise_exceptions_for_missing_entries=False)

    def _key_for(self, aliases: list[str]) -> str:
        prefix = f"{getattr(self._model, 'base_model_prefix', '')}."
        for key in (each for name in aliases for each in (name, name.removeprefix(prefix), prefix + name)):
            if key in self._files:
                return key
        raise SplitError(
            f"the checkpoint {self._source!r} has no {aliases[0]!r}. If from_pretrained() renames, merges or makes "
            "that weight, load the model with it and leave out checkpoint="
        )

    def _read(self, name: str) -> torch.Tensor:
        from safetensors import safe_open

        key, old = self._keys[name], self._holdings[name]
        # Opened for each tensor, so that the pages that were read do not stay mapped.
        with safe_open(self._file(self._files[key]) or self._files[key], "pt") as file:
            stored = file.get_tensor(key)
            if stored.shape != old.shape:
                raise SplitError(f"{name!r} has shape {tuple(old.shape)}, but {tuple(stored.shape)} in the checkpoint")
            tensor: torch.Tensor = stored.to(torch.get_default_device(), old.dtype, copy=True)
        return tensor

    def _compute_buffers(self) -> None:
        """No checkpoint has those that are not persistent. The model fills them in, as in `from_pretrained`."""
        names = [name for name, each in self._model.named_buffers() if each.is_meta and name not in self._keys]
        for name in names:
            old = self._holdings[name]
            self._holdings[name] = torch.full(old.shape, _UNSET, dtype=torch.int8).to(old.dtype)
        fillers = [self._holdings[name].clone() for name in names]
        if names and hasattr(self._model, "initialize_weights"):
            self._model.initialize_weights()
        for name, filler in zip(names, fillers, strict=True):
            if filler.numel() and torch.equal(self._holdings[name], filler):
                raise SplitError(f"the buffer {name!r} is on the meta device, and not in the checkpoint")
            self._holdings[name] = self._holdings[name]  # in case the model has replaced it


def save_share(model: Any, holdings: Holdings, chain: Chain, num_stages: int, folder: Path) -> None:
    from safetensors.torch import save_file

    call = "save_pretrained"
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    state = holdings.own_state()
    state = {key: each for key, each in state.items() if not (key in tied and state.get(tied[key]) is each)}
    tensors, seen = {}, set()
    for key, each in state.items():
        tensors[key] = each.detach().clone() if id(each) in seen else each.detach().contiguous()
        seen.add(id(each))
    name = f"model-{chain.index + 1:05}-of-{num_stages:05}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    # Renamed only when all have written, so that a failure leaves an earlier checkpoint whole.
    draft = folder / f"{name}.partial"
    save_file(tensors, draft, metadata={"format": "pt"})
    shares = chain.gather(call, (dict.fromkeys(tensors, name), sum(each.nbytes for each in tensors.values())))
    draft.replace(folder / name)
    if chain.index == 0:
        files = {key: file for keys, _ in shares for key, file in keys.items()}
        index = {"metadata": {"total_size": sum(size for _, size in shares)}, "weight_map": files}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))
        (folder / _SINGLE).unlink(missing_ok=True)  # it would be loaded in place of the index
        model.config.architectures = [type(model).__name__]
        model.config.dtype = model.dtype
        model.config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    chain.gather(call, None)
