"""A checkpoint's folder. Each save fills a new subfolder, and one rename of the manifest then makes it the checkpoint.

The manifest names the subfolder, in which each stage has its tensors and an index: its state, with references to those.
"""

import contextlib
import json
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from ... import MismatchError

MANIFEST = "tensorlink.json"
_COMMITTED = "committed"  # an empty file, by which a subfolder is told from what a crash has left
_FORMAT, _VERSION = "tensorlink checkpoint", 1
_SUBFOLDER = re.compile(r"step\d+-[0-9a-f]{12}")


class Manifest(NamedTuple):
    subfolder: str
    steps: int
    num_stages: int
    chunks: int
    replicas: int
    cuts: list[str] | None  # those of a split model, whose names mean the same on every stage


def subfolder_name(steps: int, token: int) -> str:
    return f"step{steps}-{token:012x}"


def file_prefix(stage: int, replica: int, copy: str) -> str:
    """How a stage's files begin. `copy` tells apart the pipelines that DDP, FSDP or tensor parallelism join."""
    return f"stage{stage}" + (f"-replica{replica}" if replica else "") + (f"-rank{copy}" if copy else "")


def damaged(path: Path, fault: object) -> MismatchError:
    return MismatchError(f"the checkpoint is damaged: {str(path)!r} {fault}")


def read_manifest(folder: Path) -> Manifest | None:
    """None if there is no checkpoint."""
    path = folder / MANIFEST
    try:
        manifest = Manifest(**_read(path))
    except FileNotFoundError:
        if any(folder.glob(f"step*/{_COMMITTED}")):
            raise damaged(path, "is missing. To start anew, remove its subfolder too") from None
        return None
    except TypeError:
        raise damaged(path, "is not a manifest") from None
    if not _SUBFOLDER.fullmatch(manifest.subfolder):
        raise damaged(path, "names no subfolder")
    return manifest


def commit(folder: Path, manifest: Manifest) -> None:
    """All that it names is on the disk before it is."""
    draft = folder / manifest.subfolder / MANIFEST
    _write(draft, manifest._asdict())
    for each in (draft.parent, folder):
        sync(each)
    draft.replace(folder / MANIFEST)
    sync(folder)
    with contextlib.suppress(OSError):  # the save has succeeded, however full the disk
        (draft.parent / _COMMITTED).touch()


def tidy(folder: Path) -> None:
    """Remove what earlier saves have left, unless there is no telling which of them is the checkpoint."""
    with contextlib.suppress(OSError, MismatchError):
        manifest = read_manifest(folder)
        for path in list(folder.iterdir()):
            if _SUBFOLDER.fullmatch(path.name) and (manifest is None or path.name != manifest.subfolder):
                shutil.rmtree(path, ignore_errors=True)


def remove_earlier_tensors(subfolder: Path, prefix: str) -> None:
    """Once `subfolder` is the checkpoint. Freeing large files takes long, so each stage frees its own."""
    with contextlib.suppress(OSError):
        for path in list(subfolder.parent.glob(f"step*/{prefix}-[0-9]*.safetensors")):
            if path.parent != subfolder and _SUBFOLDER.fullmatch(path.parent.name):
                path.unlink(missing_ok=True)


def write_index(subfolder: Path, prefix: str, index: dict[str, Any]) -> None:
    _write(subfolder / f"{prefix}.json", {"subfolder": subfolder.name, "member": prefix, **index})
    sync(subfolder)


def read_index(subfolder: Path, prefix: str) -> dict[str, Any]:
    path = subfolder / f"{prefix}.json"
    try:
        index = _read(path)
    except FileNotFoundError:
        raise MismatchError(
            f"the checkpoint has no {str(path)!r}. Either that file is lost, or the stages that saved it were "
            "sharded or replicated in another way by DDP, FSDP or tensor parallelism"
        ) from None
    if (index.get("subfolder"), index.get("member")) != (subfolder.name, prefix):
        raise damaged(path, "belongs to another stage or another save")
    return index


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write(path: Path, contents: dict[str, Any]) -> None:
    text = json.dumps({"format": _FORMAT, "version": _VERSION, "crc32": _checksum(contents), "contents": contents})
    path.write_text(text + "\n", encoding="ascii")
    sync(path)


def _read(path: Path) -> dict[str, Any]:
    try:
        file = json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(path, f"is not JSON: {error}") from None
    if not isinstance(file, dict) or file.get("format") != _FORMAT:
        raise MismatchError(f"{str(path)!r} is not a file of a tensorlink checkpoint")
    if file.get("version") != _VERSION:
        raise MismatchError(
            f"{str(path)!r} has format version {file.get('version')!r}, and this tensorlink reads {_VERSION}"
        )
    if not isinstance(contents := file.get("contents"), dict) or file.get("crc32") != _checksum(contents):
        raise damaged(path, "fails its checksum")
    return contents


def _checksum(contents: dict[str, Any]) -> int:
    """It survives a tool that indents the file or sorts its keys."""
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())
