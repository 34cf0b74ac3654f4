from collections.abc import Sized
from typing import final

from .twin import Channel as Channel
from .twin import Counts as Counts
from .twin import Inlet as Inlet
from .twin import Ledger as Ledger
from .twin import Message as Message
from .twin import Outlet as Outlet

MAPPING_BYTES: int

def set_up(inline: type, empty: object, protocol_error: type, /) -> None:
    """Name the Python objects that the channel makes, sends and raises."""

def load_zmq(path: bytes, /) -> bool:
    """Find libzmq's functions through a library that is loaded already. False if it hides them."""

@final
class Ring:
    """One end of two streams of bytes. Reading and writing raise `OSError` if the peer's position is impossible."""

    taken: int  # a channel adds one for each message that is taken without the lock

    def __new__(cls, memory: object, address: int, is_first: bool, bell: int, /) -> Ring:
        """`memory` keeps `MAPPING_BYTES` mapped at `address`. A byte written to the pipe `bell` wakes the peer."""

    @property
    def before_writing(self) -> list[Sized]:
        """Queues of what must be sent first. While one has items, a channel does not write here itself."""

    @property
    def before_reading(self) -> list[Sized]:
        """Likewise, for what has been read and not yet handed on."""

    def write(self, data: bytes | memoryview, /) -> int:
        """How much has gone. If that is not all, the peer rings when it has made room."""

    def readinto(self, buffer: memoryview, /) -> int | None:
        """None if nothing has come."""

    def has_data(self) -> bool: ...
    def arm(self) -> bool:
        """Have the peer ring for its next write. True if there is data already."""

    def close(self) -> None: ...

@final
class Lender:
    """Gives ZeroMQ the chunks of one connection's large payloads. Close it before the socket."""

    sent: int  # the bytes given to ZeroMQ, to which whoever sends by another way must add

    def __new__(cls, socket: int, identity: bytes, fd: int, unsent_limit: int, /) -> Lender:
        """The identity is empty for a DEALER socket. `fd` is the TCP socket, and the limit its tcp_notsent_lowat."""

    @property
    def last_loan_end(self) -> int:
        """What `sent` was after the last lent chunk."""

    def send_chunks(self, header: bytes | None, data: memoryview, may_lend: bool, /) -> None:
        """With `may_lend`, the data must stay as it is until `await_loans` returns True or the connection has ended."""

    def await_loans(self, seconds: float, /) -> bool:
        """Whether ZeroMQ has finished with all that it was lent, after a wait of a second at most."""

    def close(self) -> None: ...
