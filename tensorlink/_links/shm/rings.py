"""With the accelerator at both ends, packets travel on rings in shared memory, and the pipes only wake a sleeper."""

import os
import socket

from ... import _channel
from ..._base.descriptor import Descriptor
from ..._memory.mapping import MEMORY, Mapping, can_shrink, sealed_memfd
from ..reactor import Reactor
from .pipes import Pipes

_BELLS_READ = 4096


def ring_file() -> Descriptor:
    return sealed_memfd(_channel.native.MAPPING_BYTES, b"tensorlink-rings")


class RingPipes(Pipes):
    def __init__(
        self,
        sock: socket.socket,
        incoming: Descriptor,
        outgoing: Descriptor,
        outgoing_reader: Descriptor,
        file: Descriptor,
        is_first: bool,
    ) -> None:
        """Raises `OSError` if `file` will not do. It needs the file only now."""
        super().__init__(sock, incoming, outgoing, outgoing_reader)
        size = _channel.native.MAPPING_BYTES
        if can_shrink(file.fileno()) or os.fstat(file.fileno()).st_size != size:
            raise OSError("the peer's rings are of another kind")
        try:
            memory = Mapping(size, Descriptor(os.dup(file.fileno()), "r+"))
        except MemoryError as error:
            raise OSError(str(error)) from None
        memory.close_descriptor()
        MEMORY[memory.address : memory.address + size : 4096].tobytes()  # so that no message waits for a page
        self.ring = ring = _channel.native.Ring(memory, memory.address, is_first, outgoing.fileno())
        ring.before_writing.append(self._backlog)
        ring.before_reading.append(self._partial)
        self._read_into, self._write = self._read_ring, ring.write
        self._has_ended = False

    def send(self, frame: bytes, payload: bytes, note: bytes) -> None:
        if self._backlog:  # there may be room again, and looking costs nothing
            self._flush()
        super().send(frame, payload, note)

    def close(self) -> None:
        if self._loop is not None:
            self._loop.unwatch_ring(self.ring)
        super().close()

    def close_descriptors(self) -> None:
        self.ring.close()  # first, since it writes to one of them
        super().close_descriptors()

    def _watch(self, loop: Reactor) -> None:
        loop.watch(self._incoming.fileno(), self._on_bell)
        loop.watch_ring(self.ring, self._on_readable)

    def _read_ring(self, buffer: memoryview) -> int | None:
        size: int | None = self.ring.readinto(buffer)
        return size or (0 if self._has_ended else None)

    def _on_bell(self) -> None:
        """The poller looks at the ring itself, so only room and the end are left to notice."""
        if self._incoming.read(_BELLS_READ) == b"":
            self._has_ended = True
            self._on_readable()  # the end is signalled again and again, until the ring is empty
        elif self._backlog:
            self._flush()

    def _on_full(self) -> int | None:
        """The peer will ring."""
        return None
