"""A stage's tensors in safetensors files, written and read in parts, so that neither takes much memory."""

import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from .._tensors.sharded import describe_shard, from_shard, local
from .folder import damaged, sync

# Its file, key, dtype, shape and crc32; whether it was on a GPU; and for a DTensor, which shard this is.
Reference = dict[str, Any]

_FILE_BYTES = 16 << 20  # at least, but for the last
_FILES = 16  # at most, roughly. Two files' worth may be on its way from a GPU at once
_PIECE_BYTES = 4 << 20


class TensorWriter:
    def __init__(self, subfolder: Path, prefix: str) -> None:
        self._subfolder = subfolder
        self._prefix = prefix
        self._tensors: dict[str, tuple[torch.Tensor, Reference]] = {}
        self._known: dict[torch.Tensor, Reference] = {}

    def add(self, name: str, tensor: torch.Tensor) -> Reference:
        """The reference is complete after `write`. A tensor that is added again is still stored once."""
        if tensor not in self._known:
            values = local(tensor.detach())
            if type(values) is not torch.Tensor or values.is_meta or values.is_quantized or values.is_nested:
                raise TypeError(f"cannot save {name!r}, which is not a plain tensor with values")
            key = name.encode(errors="replace").decode()
            key = f"{key}#{len(self._tensors)}" if key in self._tensors or key == "__metadata__" else key
            self._known[tensor] = reference = {"key": key, **describe(tensor), "on_gpu": not values.is_cpu}
            self._tensors[key] = values, reference
        return self._known[tensor]

    def write(self) -> None:
        """Checksums and the wait for the disk run beside the writing."""
        pending: list[Future[None]] = []
        with ThreadPoolExecutor(1, "checksums") as checker, ThreadPoolExecutor(1, "fsync") as syncer:
            for number, keys in enumerate(self._in_files(), 1):
                path = self._subfolder / f"{self._prefix}-{number}.safetensors"
                tensors = _storable({key: self._tensors[key][0] for key in keys})
                checked = checker.submit(self._complete, path.name, tensors)
                _save(tensors, path)
                pending.append(syncer.submit(sync, path))
                checked.result()
        for each in pending:
            each.result()

    def _in_files(self) -> Iterator[list[str]]:
        limit = max(_FILE_BYTES, sum(each.nbytes for each, _ in self._tensors.values()) // _FILES)
        keys, size = [], 0
        for key, (tensor, _) in self._tensors.items():
            keys.append(key)
            if (size := size + tensor.nbytes) >= limit:
                yield keys
                keys, size = [], 0
        if keys:
            yield keys

    def _complete(self, file: str, tensors: dict[str, torch.Tensor]) -> None:
        for key, tensor in tensors.items():
            self._tensors[key][1].update(file=file, crc32=_crc32(tensor.view(-1)))


class TensorReader:
    """The files are mapped, and mapped anew after a few megabytes, which lets go of the pages that have been read."""

    def __init__(self, subfolder: Path, device: torch.device, nearby: Callable[[], Sequence[torch.Tensor]]) -> None:
        """`device` is for what was on a GPU, and `nearby` gives the tensors whose meshes a DTensor may have."""
        self._subfolder = subfolder
        self._device = device
        self._nearby = nearby
        self._checked: set[tuple[str, str]] = set()
        self._open: tuple[Path, Any] | None = None
        self._touched = 0

    def check(self, reference: Reference) -> None:
        if (place := (reference["file"], reference["key"])) not in self._checked:
            checksum = 0
            for piece in self._pieces(reference):
                checksum = _crc32(piece, checksum)
            if checksum != reference["crc32"]:
                raise damaged(self._subfolder / reference["file"], f"fails the checksum of {reference['key']!r}")
            self._checked.add(place)

    def read(self, reference: Reference) -> torch.Tensor:
        self.check(reference)
        device = self._device if reference["on_gpu"] else torch.device("cpu")
        tensor = torch.empty(reference["shape"], dtype=dtype_of(reference), device=device)
        self.fill(tensor, reference)
        return from_shard(tensor, reference["shard"], self._nearby()) if reference["shard"] else tensor

    def fill(self, tensor: torch.Tensor, reference: Reference) -> None:
        """For one that has been checked."""
        target = local(tensor.detach())
        whole = target if target.is_contiguous() else torch.empty(target.shape, dtype=target.dtype, device="cpu")
        elements, done = _as_real(whole).view(-1), 0
        for piece in self._pieces(reference):
            elements[done : (done := done + len(piece))].copy_(piece)
        if whole is not target:
            target.copy_(whole)

    def _pieces(self, reference: Reference) -> Iterator[torch.Tensor]:
        done, length = 0, 1
        while done < length:
            elements = self._mapped(reference).view(-1)
            piece, length = elements[done : done + _PIECE_BYTES // elements.itemsize], len(elements)
            done, self._touched = done + len(piece), self._touched + piece.nbytes
            yield piece

    def _mapped(self, reference: Reference) -> torch.Tensor:
        path = self._subfolder / os.path.basename(reference["file"])
        try:
            if self._open is None or self._open[0] != path or self._touched >= _PIECE_BYTES:
                self._open, self._touched = (path, safe_open(path, "pt")), 0
            tensor: torch.Tensor = self._open[1].get_tensor(reference["key"])
        except FileNotFoundError:
            raise damaged(path, "is missing") from None
        except (SafetensorError, RuntimeError) as error:
            raise damaged(path, f"cannot be read: {error}") from None
        expected = _as_real(torch.empty(reference["shape"], dtype=dtype_of(reference), device="meta"))
        if (tensor.dtype, tensor.shape) != (expected.dtype, expected.shape):
            raise damaged(path, f"has another kind of tensor under {reference['key']!r}")
        return tensor


def describe(tensor: torch.Tensor) -> Reference:
    shape = list(local(tensor.detach()).shape)
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape, "shard": describe_shard(tensor)}


def dtype_of(reference: Reference) -> torch.dtype:
    dtype: torch.dtype = vars(torch)[reference["dtype"]]
    return dtype


def _storable(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Without a copy, for a contiguous tensor on the CPU that has its storage to itself."""
    storable, storages = {}, set()
    for key, tensor in tensors.items():
        tensor = _as_real(tensor.cpu().resolve_conj().resolve_neg()).contiguous()
        storable[key] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(tensor.untyped_storage().data_ptr())
    return storable


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from None
        raise
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, and lets only the owner read


def _crc32(elements: torch.Tensor, so_far: int = 0) -> int:
    if not len(elements):
        return so_far
    return zlib.crc32(elements.as_strided(elements.shape, (1,)).view(torch.uint8).numpy().data, so_far)
