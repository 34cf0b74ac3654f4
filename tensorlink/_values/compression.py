"""Floating-point tensors in fewer bytes. It takes only torch's own operators, so it runs on a tensor's device."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch

DELTA = "delta"  # it has no codec, since it is a matter between two published versions
SMALLEST = 2048  # elements; fewer would save too little to be worth their precision

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BLOCK_LENGTHS = (*range(64, 129), *range(63, 31, -1))  # the best first
_SHORTEST_ROW = 16  # that is worth a scale of its own
_CPU_PIECE, _GPU_PIECE = 1 << 17, 1 << 24  # elements at a time, to stay in the cache and to bound the temporaries

# In an int8 block with a negative scale, the outermost codes stand for these.
_LARGEST, _INFINITY, _NAN = 126, 127, -128


def check_compress(compress: object, may_be_delta: bool = False) -> None:
    if compress is None or (
        isinstance(compress, str) and (compress in _METHODS or (may_be_delta and compress == DELTA))
    ):
        return
    choices = "None, 'bfloat16', 'int8' or 'delta'" if may_be_delta else "None, 'bfloat16' or 'int8'"
    hint = ", which only publish() takes" * (isinstance(compress, str) and compress == DELTA)
    raise ValueError(f"compress must be {choices}, not {compress!r:.80}{hint}")


@functools.lru_cache(maxsize=256)
def codec_for(method: str, dtype: torch.dtype, shape: tuple[int, ...], channels_last: bool) -> "Codec | None":
    """None if such a tensor travels as it is."""
    count = math.prod(shape)
    if dtype not in _FLOATS or count < SMALLEST:
        return None
    # Rows may differ much in size, as the gradients of tokens do, so a block lies within one.
    row = shape[1 if channels_last else -1]
    codec = _METHODS[method](dtype, count, row if row >= _SHORTEST_ROW else count)
    return codec if codec.nbytes < count * dtype.itemsize else None


class Codec(ABC):
    """For `count` elements of one dtype. They become a scale for each block, and then a code for each element."""

    def __init__(self, count: int, row: int, code: torch.dtype, scale: torch.dtype | None) -> None:
        self._code, self._scale = code, scale or code
        self._row = row if scale else count
        self._block = block = _block_length(self._row)
        self._padding = -self._row % block if self._row < count else 0  # of each row; a lone one needs no copy for it
        self._blocks = count // self._row * -(-self._row // block)
        self._scale_bytes = self._blocks * scale.itemsize if scale else 0
        self.nbytes = self._scale_bytes + self._blocks * block * code.itemsize

    def pack(self, elements: torch.Tensor) -> torch.Tensor:
        """Bytes, from a flat tensor."""
        packed = torch.empty(self.nbytes, dtype=torch.uint8, device=elements.device)
        if self._padding:
            elements = torch.nn.functional.pad(elements.view(-1, self._row), (0, self._padding)).view(-1)
        for piece, codes, scales in self._pieces(elements, packed):
            if len(piece) < codes.numel():
                piece = torch.nn.functional.pad(piece, (0, codes.numel() - len(piece)))
            self._encode(piece.reshape(codes.shape), codes, scales)
        return packed

    def unpack(self, packed: torch.Tensor, elements: torch.Tensor) -> None:
        padded = elements.new_empty(self._blocks * self._block) if self._padding else elements
        for piece, codes, scales in self._pieces(padded, packed):
            piece.copy_(self._decode(codes, scales).view(-1)[: len(piece)])
        if self._padding:
            elements.view(-1, self._row).copy_(padded.view(-1, self._row + self._padding)[:, : self._row])

    def _pieces(self, elements: torch.Tensor, packed: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
        scales = packed[: self._scale_bytes].view(self._scale).unsqueeze(1)
        codes = packed[self._scale_bytes :].view(self._code).view(-1, self._block)
        step = (_CPU_PIECE if packed.is_cpu else _GPU_PIECE) // self._block
        for start in range(0, self._blocks, step):
            end = start + step
            yield elements[start * self._block : end * self._block], codes[start:end], scales[start:end]

    @abstractmethod
    def _encode(self, blocks: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None: ...

    @abstractmethod
    def _decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor: ...


class _Bfloat16(Codec):
    """float64 has a wider range than bfloat16, so its blocks are scaled by a power of two, of which 16 bits travel."""

    def __init__(self, dtype: torch.dtype, count: int, row: int) -> None:
        super().__init__(count, row, torch.bfloat16, torch.int16 if dtype is torch.float64 else None)

    def _encode(self, blocks: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
        if self._scale_bytes:
            largest = blocks.abs().nan_to_num_(0, 0).amax(1, keepdim=True)
            scales.copy_((largest.view(torch.int64) >> 52).clamp_(min=1))
            blocks = blocks / _power_of_two(scales)
        codes.copy_(_kept_finite(blocks, blocks, torch.bfloat16))

    def _decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        if not self._scale_bytes:
            return codes
        return _kept_finite(codes.double().mul_(_power_of_two(scales)), codes, torch.float64)


class _Int8(Codec):
    """Each block is scaled by its largest magnitude. That leaves out the dtype's own extremes, which masks use."""

    def __init__(self, dtype: torch.dtype, count: int, row: int) -> None:
        super().__init__(count, row, torch.int8, torch.promote_types(dtype, torch.float32))
        self._largest = torch.finfo(dtype).max

    def _encode(self, blocks: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
        blocks = blocks.to(self._scale)
        sizes = blocks.abs()
        top = sizes.amax(1, keepdim=True)
        is_odd = ~(top < self._largest)
        has_odd = _may_have(is_odd)
        if has_odd:
            is_ordinary = sizes < self._largest
            top = sizes.where(is_ordinary, 0).amax(1, keepdim=True)
        steps = (blocks / top.where(top > 0, 1)).mul_(_levels(is_odd)).round_()  # in this order, nothing overflows
        if has_odd:
            special = blocks.sign() * torch.where(blocks.isinf(), _INFINITY, _LARGEST)
            steps = steps.where(is_ordinary, special.where(~blocks.isnan(), _NAN))
        codes.copy_(steps)
        scales.copy_(top.where(~is_odd, -top))

    def _decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        is_odd = scales.signbit()
        blocks = codes.to(self._scale).div_(_levels(is_odd)).mul_(scales.abs())
        if _may_have(is_odd):
            specials = {_NAN: math.nan, _INFINITY: math.inf, -_INFINITY: -math.inf}
            for code, value in (specials | {_LARGEST: self._largest, -_LARGEST: -self._largest}).items():
                blocks.masked_fill_(is_odd & (codes == code), value)
        return blocks


_METHODS: dict[str, type[_Bfloat16 | _Int8]] = {"bfloat16": _Bfloat16, "int8": _Int8}


def _block_length(row: int) -> int:
    """One that divides the row, or else one that leaves its last block nearly full."""
    blocks: int = -(-row // _BLOCK_LENGTHS[0])
    return next((length for length in _BLOCK_LENGTHS if row % length == 0), -(-row // blocks))


def _levels(is_odd: torch.Tensor) -> torch.Tensor:
    return torch.where(is_odd, _LARGEST - 1, _INFINITY)


def _may_have(flags: torch.Tensor) -> bool:
    """On a GPU, looking would make the host wait for the stream."""
    return not flags.is_cpu or bool(flags.any())


def _power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return (exponents.long() << 52).view(torch.float64)


def _kept_finite(values: torch.Tensor, source: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Within the range of `dtype`, wherever `source` is finite."""
    largest = torch.finfo(dtype).max
    if values.is_cpu and all(abs(extreme.item()) <= largest for extreme in values.aminmax()):
        return values
    return values.where(source.isinf(), values.clamp(-largest, largest))
