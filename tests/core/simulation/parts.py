"""Stand-ins for the parts of a published value, and for what a reader orders of them."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorlink._base.limits import CHUNK_BYTES

from .checker import require
from .hosts import Payload


class Extract(NamedTuple):
    content: object
    request: bytes
    size: int

    @property
    def is_delta(self):
        return self.request == b"delta"

    @property
    def length(self):
        return -(-self.size // CHUNK_BYTES)

    def chunk(self, index):
        return Payload((self.content, self.request, index), min(CHUNK_BYTES, self.size - index * CHUNK_BYTES))


class Part(NamedTuple):
    payload: Payload

    def extract(self, request):
        return Extract(self.payload.content, request, self.payload.size)


class Staging:
    def __init__(self, capacity):
        self.capacity = capacity
        self.chunks = []
        self.chunk = self.chunks.__getitem__
        self.size = 0

    def append(self, chunk):
        self.chunks.append(chunk)
        self.size += chunk.size


@dataclass(frozen=True)
class Wish:
    request: bytes  # for each part: nothing for all of it, the name of some slices, or b"delta"
    is_collective: bool = False

    @property
    def is_whole(self):
        return not self.request and not self.is_collective

    def order(self, name, layout, holders, must_last):
        return Order(name, b"" if must_last and self.request == b"delta" else self.request, len(holders))

    def whole(self, name, layout, payload):
        order = Order(name, b"", 1)
        order.add(0, payload, True)
        return order


class Order:
    inline = None

    def __init__(self, name, request, parts):
        self.name = name
        self.request = request
        self.requests = dict.fromkeys(range(parts), request)
        self.is_lasting = request != b"delta"
        self.contents = {}
        self.staging = Staging

    def serves(self, wish):
        return self.request in (b"", wish.request)

    def uncounted(self):
        return 0

    def add(self, part, payload, is_whole):
        if is_whole:
            self.contents[part] = payload.content
            return
        chunks = payload.chunks if isinstance(payload, Staging) else [payload]
        content = self.contents[part] = chunks[0].content[0]
        expected = [(content, self.request, index) for index in range(len(chunks))]
        is_intact = [each.content for each in chunks] == expected and payload.size == content.size
        require(is_intact, "whole versions", f"{chunks} are not {content}")
