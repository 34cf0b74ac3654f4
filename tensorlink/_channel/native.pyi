from collections.abc import Callable, Sized
from typing import Any, final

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

def know_values(tensor: type, parameter: type, dense_spec: type, number_spec: type, flattened: type, /) -> None:
    """Name the types that the next two work with."""

def recognise(layouts: list[Any], value: object, tracks_gradients: bool, /) -> Any:
    """The value as `flatten` gives it, if it plainly has one of these layouts, and else None. Bytes are passed over."""

def assemble(message: Message, blanks: list[Any], /) -> Any:
    """The value of an inline message with a plain layout. Each blank is a tensor for it to fill, and its address."""

class _Wire:
    """The part of a link that a channel writes and reads by itself."""

    taken: int  # a channel adds one for each message that is taken without the lock

    @property
    def before_writing(self) -> list[Sized]:
        """Queues of what must be sent first. While one has items, a channel does not write here."""

    @property
    def before_reading(self) -> list[Sized]:
        """Likewise, for what has been read and not yet handed on."""

@final
class Ring(_Wire):
    """One end of two streams of bytes. Reading and writing raise `OSError` if the peer's position is impossible."""

    def __new__(cls, memory: object, address: int, is_first: bool, bell: int, /) -> Ring:
        """`memory` keeps `MAPPING_BYTES` mapped at `address`. A byte written to the pipe `bell` wakes the peer."""

    def write(self, data: bytes | memoryview, /) -> int:
        """How much has gone. If that is not all, the peer rings when it has made room."""

    def readinto(self, buffer: memoryview, /) -> int | None:
        """None if nothing has come."""

    def has_data(self) -> bool: ...
    def arm(self) -> bool:
        """Have the peer ring for its next write. True if there is data already."""

    def close(self) -> None: ...

@final
class Socket:
    """A way into one of pyzmq's sockets. Whoever reads that must first ask what this holds. Close this one first."""

    def __new__(cls, address: int, fd: int, on_input: Callable[[], object], /) -> Socket:
        """`on_input` is called when a channel has left something to read, once until the next call of `held`."""

    def held(self) -> bytes | None:
        """The identity, which may be empty, of a message that a channel has begun to read."""

    def pop(self) -> bytes | None:
        """Let go of that message. Returns its first part, unless that is still in ZeroMQ."""

    def readable(self) -> bool:
        """Whether ZeroMQ has more."""

    def close(self) -> None: ...

@final
class Line(_Wire):
    """One connection of a socket."""

    sent: int  # the bytes given to ZeroMQ, to which whoever sends by another way must add
    sent_directly: int  # the bytes of the payloads that a channel has written

    def __new__(cls, socket: Socket, identity: bytes, fd: int, unsent_limit: int, /) -> Line:
        """The identity is empty for a DEALER socket. `fd` is the TCP socket, and the limit its tcp_notsent_lowat."""

    @property
    def last_loan_end(self) -> int:
        """What `sent` was after the last lent chunk."""

    def send_chunks(self, header: bytes | None, data: memoryview, may_lend: bool, /) -> None:
        """With `may_lend`, the data must stay as it is until `await_loans` returns True or the connection has ended."""

    def await_loans(self, seconds: float, /) -> bool:
        """Whether ZeroMQ has finished with all that it was lent, after a wait of a second at most."""

    def close(self) -> None: ...
