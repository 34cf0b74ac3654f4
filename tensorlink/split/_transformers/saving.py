"""`save_pretrained`: the model's own method writes each share into a draft, and the drafts become one checkpoint.

The earlier checkpoint stays whole until the configs are replaced, and `config.json` names an index of the new shards.
Until then, no new file takes the place of an old one:

    shards, under unused names  ->  a temporary index  ->  the configs, naming it  ->  the usual index and config.json
"""

import collections
import contextlib
import json
import re
import secrets
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._memory.mapping import trim_heap
from ...pipeline._checkpoints.folder import sync
from ...pipeline._checkpoints.party import stored_name
from ...pipeline._exchange.chain import Chain
from .._holdings import WeightHoldings
from .._weights import without_values
from .files import ADAPTER_CONFIG, CONFIG, INDEX, SINGLE
from .internals import as_writer, copies_to_save
from .models import adapters_of, base_of, is_wrapped
from .replacing import move, replace_together

_CALL = "save_pretrained"
_DRAFT = ".draft-of-stage-"
_WEIGHTS = re.compile(r"model(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors|model-[0-9a-f]{8}\.safetensors\.index\.json")
_PIECES = 5
_SMALLEST_PIECE = 16 << 20


class _Shard(NamedTuple):
    stage: int
    path: str  # of its draft, on that stage's host
    keys: list[str]
    size: int


def check_saving(model: nn.Module) -> None:
    if base_of(model) is None and not is_wrapped(model):
        raise TypeError("save_pretrained() needs a model of transformers or peft; use full_state_dict() or save()")


def save_pretrained(model: Any, holdings: WeightHoldings, chain: Chain, folder: Path) -> None:
    own = {stored_name(key): each for key, each in holdings.own_state().items()}
    if adapters_of(model):
        tensors = {key: each for key, each in holdings.state().items() if isinstance(each, torch.Tensor)}
        outline = {stored_name(key): without_values(each) for key, each in tensors.items()}
        with holdings.listing():  # peft asks some modules for their keys
            _save_adapters(model, own, outline, chain, folder)
    else:
        with _draft(folder, chain.index) as draft, torch.no_grad():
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
    for name, shard in zip(names, shards, strict=True):
        if shard.stage == chain.index:
            move(Path(shard.path), folder / name)
    chain.gather(_CALL, None)
    if chain.index == 0:
        index = {
            "metadata": {"total_parameters": model.num_parameters(), "total_size": sum(each.size for each in shards)},
            "weight_map": {key: name for name, shard in zip(names, shards, strict=True) for key in shard.keys},
        }
        _commit(draft, folder, index, f"model-{tokens[0]}.safetensors.index.json")
    chain.gather(_CALL, None)
    # On every stage, since each may have a folder of its own.
    for path in list(folder.iterdir()):
        if path.name not in names and (_WEIGHTS.fullmatch(path.name) or path.name == SINGLE):
            path.unlink(missing_ok=True)
        elif chain.index == 0 and path.name.startswith(_DRAFT):
            shutil.rmtree(path, ignore_errors=True)


def _write_drafts(model: Any, own: dict[str, Any], chain: Chain, draft: Path) -> list[_Shard]:
    """Returns the shards of all stages.

    A checkpoint's original format may fuse weights that a cut inside a block has parted. The model's own names do not.
    """

    def write(is_original: bool) -> list[Any]:
        from transformers.modeling_utils import load_state_dict

        shards = []
        for number, state in enumerate(_in_pieces(own) if is_original and copies_to_save(model) else [own]):
            piece = draft / str(number) if number else draft
            trim_heap()  # or the last piece's copies stay resident, since glibc seldom fits the next into them
            as_writer(model).save_pretrained(piece, state_dict=dict(state), save_original_format=is_original)
            for path in sorted(piece.glob("*.safetensors")):
                if tensors := load_state_dict(path, "meta"):
                    shards.append((chain.index, str(path), list(tensors), _size(tensors)))
        return shards

    written = None
    with contextlib.suppress(RuntimeError, ValueError, LookupError):  # any other cause of these will show again below
        written = write(is_original=True)
    stages = chain.gather(_CALL, written)
    counts = collections.Counter(key for shards in stages for _, _, keys, _ in shards or () for key in keys)
    if None in stages or max(counts.values(), default=0) > 1:
        shutil.rmtree(draft)
        stages = chain.gather(_CALL, write(is_original=False))
    return [_Shard(*shard) for shards in stages for shard in shards]


def _in_pieces(state: dict[str, Any]) -> list[dict[str, Any]]:
    """Of whole blocks, so that only a piece is copied at a time. A tied weight's names stay together."""
    blocks: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    homes: dict[int, str] = {}
    for key, each in state.items():
        blocks[homes.setdefault(id(each), re.sub(r"(\.\d+)\..*", r"\1", key))][key] = each
    pieces: list[dict[str, Any]] = [{}]
    most = max(_size(state) // _PIECES, _SMALLEST_PIECE)
    for block in blocks.values():
        if pieces[-1] and _size(pieces[-1]) + _size(block) > most:
            pieces.append({})
        pieces[-1] |= block
    return pieces


def _size(state: dict[str, Any]) -> int:
    return sum(each.nbytes for each in state.values() if isinstance(each, torch.Tensor))


def _commit(draft: Path, folder: Path, index: dict[str, Any], temporary: str) -> None:
    def written(contents: dict[str, Any]) -> Path:
        (draft / ".json").write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        return draft / ".json"

    # The generation config, and any code of the model's own.
    files = (path for path in draft.iterdir() if path.is_file() and path.suffix != ".safetensors")
    others = [path for path in files if path.name not in (CONFIG, INDEX)]
    move(written(index), folder / temporary)
    sync(folder)
    config = written(json.loads((draft / CONFIG).read_bytes()) | {"transformers_weights": temporary})
    replace_together(folder, {Path(path.name): path for path in others} | {Path(CONFIG): config})
    move(written(index), folder / INDEX)
    (folder / SINGLE).unlink(missing_ok=True)  # it would be loaded in place of the index
    move(draft / CONFIG, folder / CONFIG)
    sync(folder)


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
        files = sorted(filter(Path.is_file, draft.rglob("*")), key=lambda path: path.name == ADAPTER_CONFIG)
        replace_together(folder, {path.relative_to(draft): path for path in files})


def _adapter_keys(model: Any, outline: dict[str, Any]) -> list[str]:
    """The adapters' weights, and whatever else peft saves, such as embeddings that were resized."""
    import peft

    picked: set[int] = set()
    with warnings.catch_warnings(action="ignore"):  # saving gives them again
        for name in adapters_of(model):
            picked |= set(map(id, peft.get_peft_model_state_dict(model, dict(outline), name).values()))
    names = set(adapters_of(model))
    return [key for key, each in outline.items() if id(each) in picked or names.intersection(key.split("."))]


@contextlib.contextmanager
def _draft(folder: Path, stage: int) -> Iterator[Path]:
    draft = folder / f"{_DRAFT}{stage}"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
