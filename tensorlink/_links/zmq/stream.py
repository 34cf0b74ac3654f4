"""The records of one link, sealed or plain, each kept until it is acknowledged. No sockets and no clock.

A record is a kind, the number of records that its sender has received, and a body. The number of a record is not sent.
It is the nonce, so a record that is dropped, repeated or moved does not open. The copy that is kept is the very one
that ZeroMQ sends, and a replay sends it again as it is. line.c writes and reads packets by the same rules.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from cryptography.exceptions import InvalidTag

from tensorlink_server.wire.backlog import Backlog
from tensorlink_server.wire.protocol import ProtocolError

from ... import _channel
from .sealing import NONCE_BYTES, TAG_BYTES, cipher

# These are also in line.c.
PACKET, CHUNK, ACK, END = range(4)
HEAD = struct.Struct("<BQ")
CHUNK_BYTES = 1 << 20  # small enough to stay in cache between the copies
RECORDS_FOR_A_KEY = 1 << 16  # which keeps each key far within what AES-GCM can bear

_MOST_SPARE = 16

Bytes = bytes | memoryview


class Garbled(Exception):
    """The connection has not delivered what was sent. Another one may."""


class Stream(Backlog[Any]):
    seal: Any = None  # the present keys' `encrypt_into` and `decrypt_into`
    open: Any = None

    def __init__(self, secret: bytes | None, is_first: bool) -> None:
        """Without a secret it is plain. One of the two ends is the first."""
        super().__init__()
        self.secret = secret
        self.spare: list[Any] = []  # records for whole chunks, since fresh pages cost more than the copy
        self._directions = (b"first", b"second") if is_first else (b"second", b"first")
        self._new_record: Callable[[int], Any] = _channel.native.Record if _channel.REACHES_ZMQ else bytearray
        self._overhead = HEAD.size + (TAG_BYTES if secret else 0)

    @property
    def awaits_ack(self) -> bool:
        return any(memoryview(record)[0] != ACK for record in self.kept)

    def write(self, kind: int, pieces: Sequence[Bytes] = ()) -> Any:
        """The next record, whose body is the pieces."""
        size = sum(map(len, pieces))
        record = self.spare.pop() if size == CHUNK_BYTES and self.spare else self._new_record(size + self._overhead)
        view, start = memoryview(record), HEAD.size
        view[:start] = head = HEAD.pack(kind, self.received)
        if self.secret is None:
            for piece in pieces:
                view[start : (start := start + len(piece))] = piece
        else:
            if not self.sent % RECORDS_FOR_A_KEY:
                self.seal = cipher(self.secret, self.sent.to_bytes(8), self._directions[0]).encrypt_into
            body = pieces[0] if len(pieces) == 1 else b"".join(pieces)
            self.seal(self.sent.to_bytes(NONCE_BYTES, "little"), body, head, view[start:])
        self.keep(record)
        self.owed = 0
        return record

    def read(self, record: Bytes, unfilled: memoryview) -> tuple[int, Bytes]:
        """The next record's kind and body. That of a chunk goes to the start of `unfilled`.

        Raises `Garbled` if it does not open, and `ProtocolError` if it breaks the rules, which no replay would mend.
        """
        size, head = len(record) - self._overhead, record[: HEAD.size]
        if size < 0:
            raise Garbled if self.secret else ProtocolError("not a record")
        (kind, count), body = HEAD.unpack(head), memoryview(record)[HEAD.size :]
        is_chunk = kind == CHUNK and 0 < size <= len(unfilled)
        if self.secret is not None:
            if not self.received % RECORDS_FOR_A_KEY:
                self.open = cipher(self.secret, self.received.to_bytes(8), self._directions[1]).decrypt_into
            sealed, body = body, unfilled[:size] if is_chunk else memoryview(bytearray(size))
            try:
                self.open(self.received.to_bytes(NONCE_BYTES, "little"), sealed, head, body)
            except InvalidTag:
                raise Garbled from None
        elif is_chunk:
            unfilled[:size] = body
        if not (is_chunk or kind in (PACKET, ACK, END)):
            raise ProtocolError("an unknown record, or a chunk that does not fit")
        for done in self.on_ack(count) if count != self.sent - len(self.kept) else ():
            is_whole_chunk = len(done) == CHUNK_BYTES + self._overhead and memoryview(done)[0] == CHUNK
            if is_whole_chunk and len(self.spare) < _MOST_SPARE:
                self.spare.append(done)
        self.received += 1
        self.owed += size
        return kind, body
