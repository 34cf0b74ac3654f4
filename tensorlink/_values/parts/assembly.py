"""Makes the leaves of a published version from what has come for its order."""

from typing import Any

import torch

from ..._memory.payload import Payload
from ..decode import CPU, Decoder, Pending, copy_elements
from ..device import Gpu
from ..skeleton import DenseSpec, PackedSpec
from ..windows import Window, cut_out
from .orders import Need, Order, all_of, first_entry, wire_dtype


class _Unpacking(Pending):
    """A compressed tensor, which takes its full size only while it is being written."""

    def __init__(self, payload: Payload, cuda: Gpu | None, spec: PackedSpec, window: Window) -> None:
        self._decoder = Decoder(payload, cuda)
        self._spec = spec
        self._window = window

    def write(self, out: torch.Tensor) -> None:
        copy_elements(cut_out(self._decoder.tensor(self._spec, None), self._window), out)


class Assembler(Decoder):
    __slots__ = ("_slices", "_unpackings")

    def __init__(self, order: Order, payload: Payload, *arguments: Any) -> None:
        super().__init__(payload, *arguments)
        self._slices = order.slices
        self._unpackings: dict[tuple[PackedSpec, Window], Pending] = {}

    def pending(self, spec: Any, window: Window, dtype: torch.dtype) -> Pending | None:
        spec = first_entry(spec)
        if isinstance(spec, PackedSpec):
            return self._unpackings.setdefault((spec, window), _Unpacking(self._payload, self._cuda, spec, window))
        narrow = self._slices.get(Need(spec, window, wire_dtype(spec.dtype, dtype)))
        return narrow or self._slices.get(Need(spec, window, spec.dtype))

    def leaf(self, spec: Any) -> Any:
        if type(spec) is DenseSpec and all_of(spec) in self._slices:
            return self.tensor(spec, self._cpu_target)
        return super().leaf(spec)

    def _tensor(self, spec: Any, target: torch.device | None) -> torch.Tensor:
        if (slice := self._slices.get(all_of(spec))) is None:
            return super()._tensor(spec, target)
        return self._moved(slice.made(spec.shape, spec.strides), target or CPU)
