"""A payload that is put together from chunks as they arrive."""

from typing import Any

from tensorlink_server.wire.protocol import ProtocolError

from .mapping import MEMORY, Mapping, buffer_at, whole_pages
from .payload import Payload


class Staging(Payload):
    """It has a mapping of its own, so that only its written pages cost memory, and they go when it does."""

    __slots__ = ("address", "_mapping", "_capacity", "_starts")

    def __init__(self, capacity: int) -> None:
        self._mapping = Mapping(whole_pages(max(capacity, 1)))
        self._capacity = capacity
        self._starts = [0]
        self.address = self._mapping.address
        self.size = 0
        self.inline = self.device = None

    def append(self, chunk: Payload) -> None:
        if self.size + chunk.size > self._capacity:
            raise ProtocolError("more chunks than were offered")
        chunk.copy_to(self.address + self.size)
        self.size += chunk.size
        self._starts.append(self.size)

    def chunk(self, index: int) -> Payload:
        return self.part(self._starts[index], self._starts[index + 1])

    def pieces(self) -> list[memoryview]:
        return [memoryview(self.buffer(0, self.size)).cast("B")[: self.size]]

    def read(self, start: int, end: int) -> memoryview:
        return MEMORY[self.address + start : self.address + end]

    def buffer(self, start: int, end: int) -> Any:
        return buffer_at(self.address, self._mapping)
