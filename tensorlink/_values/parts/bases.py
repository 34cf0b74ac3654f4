"""What a reader remembers of a version that it has had, so that the next can come as a delta.

It keeps no elements, since those are in the program's `out`. A digest shows whether they still are, however they may
have been written to.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from ..._torch import has_own_memory, plainly
from ..._torch.meshes import local_tensor
from ..windows import Shape, Window, window_of
from .paths import Path

_BASES_KEPT = 4  # for a program that fills several values in turn
_PIECE_BYTES = 8 << 20

# GMAC runs at the speed of memory. No digest leaves the process, so one key and one nonce will do.
_GMAC = Cipher(algorithms.AES(os.urandom(16)), modes.GCM(bytes(12)))

TensorsByPath = Mapping[Path, torch.Tensor]


class TargetForm(NamedTuple):
    """What one tensor of `out` can take."""

    shape: Shape
    dtype: torch.dtype
    window: Window


class Base(NamedTuple):
    holders: list[Any]  # of the version's parts
    entries: dict[Path, tuple[TargetForm, bytes]]  # each with its digest
    addresses: frozenset[int]

    def without(self, paths: set[Path]) -> "Base":
        return self._replace(entries={path: each for path, each in self.entries.items() if path not in paths})

    def changed(self, paths: Iterable[Path], tensors: TensorsByPath) -> set[Path]:
        """Those of the entries that no longer hold what they did."""
        digests = _digests({path: tensors[path] for path in paths})
        return {path for path, digest in digests.items() if path not in self.entries or digest != self.entries[path][1]}


def targets_of(tensors: TensorsByPath) -> dict[Path, TargetForm]:
    """It leaves out those that nothing fits, for the check of `out` to say why."""
    targets = {}
    for path, tensor in tensors.items():
        try:
            targets[path] = TargetForm(tuple(tensor.shape), tensor.dtype, window_of(tensor))
        except (ValueError, RuntimeError):
            continue
    return targets


def remember(bases: tuple[Base, ...], holders: list[Any], tensors: TensorsByPath) -> tuple[Base, ...]:
    targets, digests = targets_of(tensors), _digests(tensors)
    entries = {path: (target, digest) for path, target in targets.items() if (digest := digests[path])}
    new = Base(holders, entries, _addresses(tensors))
    return (new, *(each for each in bases if each.addresses != new.addresses))[:_BASES_KEPT]


def likeliest(bases: tuple[Base, ...], tensors: TensorsByPath) -> Base | None:
    addresses = _addresses(tensors) if len(bases) > 1 else None
    return next((each for each in bases if each.addresses == addresses), bases[0] if bases else None)


def may_be_tied(tensors: TensorsByPath) -> bool:
    return len(_addresses(tensors)) < len(tensors)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = has_own_memory(tensor) and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_dense and not (torch.nn.parameter.is_lazy(tensor) or tensor.is_conj() or tensor.is_neg())


def _addresses(tensors: TensorsByPath) -> frozenset[int]:
    return frozenset(each.data_ptr() for each in map(local_tensor, tensors.values()) if _is_plain(each))


def _digests(tensors: TensorsByPath) -> dict[Path, bytes | None]:
    return {
        path: plainly(_digest, shard) if _is_plain(shard := local_tensor(tensor)) else None
        for path, tensor in tensors.items()
    }


def _digest(tensor: torch.Tensor) -> bytes:
    tensor, gmac = torch.atleast_1d(torch.Tensor.as_subclass(tensor.detach(), torch.Tensor)), _GMAC.encryptor()
    if tensor.numel():
        for piece in tensor.split(max(_PIECE_BYTES * len(tensor) // tensor.nbytes, 1)):
            flat = piece.contiguous().cpu().as_strided((piece.numel(),), (1,))
            gmac.authenticate_additional_data(flat.view(torch.uint8).numpy().data)
    gmac.finalize()
    return gmac.tag
