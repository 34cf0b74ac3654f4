"""`save_pretrained`: the model's own method writes each share into a draft, and the drafts become one checkpoint.

The earlier checkpoint stays whole until one rename, that of `config.json`, which then names an index of the new shards.
Until the last step, then, no new file takes the place of an old one:

    shards, under unused names  ->  a temporary index  ->  config.json, naming it  ->  the usual index and config.json
"""

import collections
import contextlib
import json
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...pipeline._exchange.chain import Chain
from .._holdings import Holdings
from .._weights import uncompiled, without_values
from .files import ADAPTER_CONFIG, CONFIG, INDEX, SINGLE
from .internals import as_writer
from .models import adapters_of, base_of, is_wrapped

_CALL = "save_pretrained"
_DRAFT = ".draft-of-stage-"
_WEIGHTS = re.compile(r"model(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors|model-[0-9a-f]{8}\.safetensors\.index\.json")


def check_saving(model: nn.Module) -> None:
    if base_of(model) is None and not is_wrapped(model):
        raise TypeError("save_pretrained() needs a model of transformers or peft; use full_state_dict() or save()")


def save_pretrained(model: Any, holdings: Holdings, chain: Chain, folder: Path) -> None:
    own = {uncompiled(key): each for key, each in holdings.own_state().items()}
    if adapters_of(model):
        tensors = {key: each for key, each in holdings.state().items() if isinstance(each, torch.Tensor)}
        outline = {uncompiled(key): without_values(each) for key, each in tensors.items()}
        with holdings.listing():  # peft asks some modules for their keys
            _save_adapters(model, own, outline, chain, folder)
    else:
        with _draft(folder, chain.index) as draft:
            _save_shares(model, own, chain, folder, draft)
    chain.gather(_CALL, None)


def _save_shares(model: Any, own: dict[str, Any], chain: Chain, folder: Path, draft: Path) -> None:
    shards = _write_drafts(model, own, chain, draft)
    plain = [f"-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    taken, tokens = zip(
        *chain.gather(_CALL, (any((folder / f"model{each}").exists() for each in plain), secrets.token_hex(4))),
        strict=True,
    )
    names = [f"model-{tokens[0]}{each}" if any(taken) else f"model{each}" for each in plain]
    for name, (stage, file, _, _) in zip(names, shards, strict=True):
        if stage == chain.index:
            _move(draft / file, folder / name)
    chain.gather(_CALL, None)
    if chain.index == 0:
        index = {
            "metadata": {"total_parameters": model.num_parameters(), "total_size": sum(each[3] for each in shards)},
            "weight_map": {key: name for name, (_, _, keys, _) in zip(names, shards, strict=True) for key in keys},
        }
        _commit(draft, folder, index, f"model-{tokens[0]}.safetensors.index.json")
    chain.gather(_CALL, None)
    # On every stage, since each may have a folder of its own.
    for path in list(folder.iterdir()):
        if path.name not in names and (_WEIGHTS.fullmatch(path.name) or path.name == SINGLE):
            path.unlink(missing_ok=True)
        elif chain.index == 0 and path.name.startswith(_DRAFT):
            shutil.rmtree(path, ignore_errors=True)


def _write_drafts(model: Any, own: dict[str, Any], chain: Chain, draft: Path) -> list[tuple[int, str, list[str], int]]:
    """Returns the stage, the file, the keys and the size of every shard.

    A checkpoint's original format may fuse weights that a cut inside a block has parted. The model's own names do not.
    """

    def write(is_original: bool) -> list[Any]:
        from transformers.modeling_utils import load_state_dict

        state = {key: each.detach() if isinstance(each, torch.Tensor) else each for key, each in own.items()}
        as_writer(model).save_pretrained(draft, state_dict=state, save_original_format=is_original)
        files = {path.name: load_state_dict(path, "meta") for path in sorted(draft.glob("*.safetensors"))}
        sizes = {file: sum(each.nbytes for each in tensors.values()) for file, tensors in files.items()}
        return [(chain.index, file, list(tensors), sizes[file]) for file, tensors in files.items() if tensors]

    written = None
    with contextlib.suppress(RuntimeError, ValueError, LookupError):  # any other cause of these will show again below
        written = write(is_original=True)
    stages = chain.gather(_CALL, written)
    counts = collections.Counter(key for shards in stages for _, _, keys, _ in shards or () for key in keys)
    if None in stages or max(counts.values(), default=0) > 1:
        shutil.rmtree(draft)
        stages = chain.gather(_CALL, write(is_original=False))
    return [shard for shards in stages for shard in shards]


def _commit(draft: Path, folder: Path, index: dict[str, Any], temporary: str) -> None:
    def write(name: str, contents: dict[str, Any]) -> None:
        (draft / ".json").write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        _move(draft / ".json", folder / name)

    write(temporary, index)
    write(CONFIG, json.loads((draft / CONFIG).read_bytes()) | {"transformers_weights": temporary})
    for path in list(draft.iterdir()):  # the generation config, and any code of the model's own
        if path.is_file() and path.name not in (CONFIG, INDEX) and path.suffix != ".safetensors":
            _move(path, folder / path.name)
    write(INDEX, index)
    (folder / SINGLE).unlink(missing_ok=True)  # it would be loaded in place of the index
    _move(draft / CONFIG, folder / CONFIG)


def _save_adapters(model: Any, own: dict[str, Any], outline: dict[str, Any], chain: Chain, folder: Path) -> None:
    """peft's format has no shards, so the first stage collects what peft picks from the state, and writes it."""
    wanted = set(chain.broadcast(_CALL, _adapter_keys(model, outline) if chain.index == 0 else None, 0))
    state = {key: each.detach().cpu() for key, each in own.items() if key in wanted}
    if chain.after:
        state |= chain.after.recv(_CALL)
    if chain.before:
        chain.before.send(_CALL, state)
        return
    with _draft(folder, chain.index) as draft:
        if (folder / "README.md").is_file():  # peft adds to a model card
            shutil.copyfile(folder / "README.md", draft / "README.md")
        (model if is_wrapped(model) else as_writer(model)).save_pretrained(str(draft), state_dict=outline | state)
        files = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
        for file in sorted(files, key=lambda file: file.name == ADAPTER_CONFIG):
            config = file.with_name(ADAPTER_CONFIG)
            # Two files cannot change at once. If both must, a crash between them leaves one that does not load.
            if file.suffix == ".safetensors" and _settings(folder / config) != _settings(draft / config):
                (folder / config).unlink(missing_ok=True)
            (folder / file).parent.mkdir(exist_ok=True)
            _move(draft / file, folder / file)


def _adapter_keys(model: Any, outline: dict[str, Any]) -> list[str]:
    """The adapters' weights, and whatever else peft saves, such as embeddings that were resized."""
    import peft

    picked: set[int] = set()
    with warnings.catch_warnings(action="ignore"):  # saving gives them again
        for name in adapters_of(model):
            picked |= set(map(id, peft.get_peft_model_state_dict(model, dict(outline), name).values()))
    names = set(adapters_of(model))
    return [key for key, each in outline.items() if id(each) in picked or names.intersection(key.split("."))]


def _settings(path: Path) -> list[bytes]:
    """Its lines, since peft writes the members of a set in any order."""
    return sorted(line.rstrip(b",") for line in path.read_bytes().splitlines()) if path.exists() else []


@contextlib.contextmanager
def _draft(folder: Path, stage: int) -> Iterator[Path]:
    draft = folder / f"{_DRAFT}{stage}"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    """Its contents reach the disk before its name does."""
    with source.open("rb") as file:
        os.fsync(file.fileno())
    source.replace(target)
