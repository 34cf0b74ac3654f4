"""Builds a value from a layout and a payload."""

import ctypes
from typing import Any

import numpy as np
import torch

from .._memory import Block, Payload
from .layout import ArraySpec, BlobSpec, DenseSpec, Layout, SparseSpec, TensorSpec, rebuild

CPU = torch.device("cpu")


class Decoder:
    """Makes the leaves of one message. On a block they are made in place, and keep it alive."""

    __slots__ = ("_payload", "_buffer", "_cpu_target", "_cuda_target")

    def __init__(self, payload: Payload, cpu_target: torch.device = CPU, cuda_target: torch.device = CPU) -> None:
        self._payload = payload
        self._buffer = payload.buffer() if type(payload) is Block else None
        self._cpu_target = cpu_target
        self._cuda_target = cuda_target

    def value(self, layout: Layout, made: dict[TensorSpec, Any] | None = None) -> Any:
        """The whole value, with the leaves in `made` taken from there."""
        if made:
            return rebuild(layout.skeleton, lambda spec: made[spec] if spec in made else self.leaf(spec))
        return rebuild(layout.skeleton, self.leaf)

    def leaf(self, spec: Any) -> Any:
        kind = type(spec)
        if kind is DenseSpec:
            tensor = self._dense(spec)
        elif kind is SparseSpec:
            tensor = self._sparse(spec)
        else:
            return self._array(spec) if kind is ArraySpec else self._blob(spec)
        target = self._cuda_target if spec.on_cuda else self._cpu_target
        return tensor if target is CPU else tensor.to(target)

    def _dense(self, spec: DenseSpec) -> torch.Tensor:
        if self._buffer is not None and spec.nbytes:
            # A storage of its own exact size, so that torch.save of one tensor does not write the others.
            flat = torch.frombuffer(self._buffer, dtype=spec.dtype, count=spec.count, offset=spec.offset)
            return flat if len(spec.shape) == 1 else flat.as_strided_(spec.shape, spec.strides)
        tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=CPU)
        if spec.nbytes:
            ctypes.memmove(tensor.data_ptr(), self._bytes(spec), spec.nbytes)
        return tensor

    def _sparse(self, spec: SparseSpec) -> torch.Tensor:
        return torch.sparse_coo_tensor(
            self._dense(spec.indices),
            self._dense(spec.values),
            spec.shape,
            device=CPU,
            is_coalesced=spec.coalesced,
            check_invariants=True,  # an index out of range would write out of bounds
        )

    def _array(self, spec: ArraySpec) -> Any:
        array: np.ndarray[Any, Any]
        if spec.nbytes:
            raw = DenseSpec(torch.uint8, (spec.nbytes,), False, False, (1,), spec.nbytes, spec.offset, spec.nbytes)
            array = self._dense(raw).numpy().view(spec.dtype).reshape(spec.shape)
        else:
            array = np.zeros(spec.shape, spec.dtype)
        return array[()] if spec.is_scalar else array

    def _blob(self, spec: BlobSpec) -> str | bytes:
        data = self._bytes(spec)
        return data.decode(errors="surrogatepass") if spec.is_text else data

    def _bytes(self, spec: DenseSpec | BlobSpec) -> bytes:
        payload = self._payload
        whole = payload if isinstance(payload, bytes) else payload.view()
        return bytes(whole[spec.offset : spec.offset + spec.nbytes])
