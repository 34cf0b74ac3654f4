"""The bytes of a message's tensors and arrays, behind one interface wherever they lie."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .mapping import MEMORY

if TYPE_CHECKING:
    from .blocks import Block


@dataclass(slots=True, eq=False)
class DevicePart:
    """The end of a payload, from `start` on, in a tensor of bytes on a GPU."""

    start: int
    size: int
    buffer: Any = None  # at the receiver, None until the transfer begins
    written: Any = None  # at the sender, the event after which `buffer` holds the value


class Payload(ABC):
    """`size` bytes in host memory, and perhaps more on a GPU. Only links that know about GPUs look at `device`."""

    __slots__ = ("size", "inline", "device")

    size: int
    inline: bytes | None  # the bytes themselves, if they are few enough to travel inside a frame
    device: DevicePart | None
    is_borrowed = False

    @abstractmethod
    def pieces(self) -> list[memoryview]:
        """The host bytes, in order."""

    def read(self, start: int, end: int) -> bytes | memoryview:
        """Some of the host bytes of a payload that is in one piece. They last as long as it does."""
        return self.pieces()[0][start:end] if self.inline is None else self.inline[start:end]

    def keep(self) -> None:  # noqa: B027
        """From now on it may be sent more than once, so no link may use it up."""

    def part(self, start: int, end: int) -> "Payload":
        """Some of the host bytes of a payload that is in one piece, without a copy."""
        [whole] = self.pieces()
        return Pieces([whole[start:end]], self)

    def chunks(self, limit: int) -> Iterator[memoryview]:
        """The host bytes, at most `limit` at a time. This may use the payload up."""
        for piece in self.pieces():
            for start in range(0, len(piece), limit):
                yield piece[start : start + limit]

    def copy_to(self, address: int) -> None:
        for piece in self.pieces():
            MEMORY[address : address + len(piece)] = piece
            address += len(piece)

    def buffer(self, start: int, end: int) -> Any:
        """A writable buffer from the payload's start, on which a tensor of those bytes can be made in place.

        None if they must be copied out.
        """
        return None

    def lendable(self) -> "Block | None":
        """Itself, if it lies in a segment that another process could map."""
        return None


class Inline(Payload):
    __slots__ = ()

    inline: bytes

    def __init__(self, data: bytes) -> None:
        self.size = len(data)
        self.inline = data
        self.device = None

    def pieces(self) -> list[memoryview]:
        return [memoryview(self.inline)]


class Pieces(Payload):
    """Views of memory that `owner` keeps alive."""

    __slots__ = ("_pieces", "_owner")

    def __init__(self, pieces: list[memoryview], owner: object) -> None:
        self.size = sum(map(len, pieces))
        self.inline = self.device = None
        self._pieces = pieces
        self._owner = owner

    def pieces(self) -> list[memoryview]:
        return self._pieces


class Borrowed(Pieces):
    """Pieces of the caller's own memory, which are valid only until its call returns."""

    __slots__ = ()

    is_borrowed = True


EMPTY = Inline(b"")
