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

    def send(self, identity: bytes, record: Record, /) -> None:
        """Without a copy. The identity is empty on a DEALER socket."""

    def readable(self) -> bool:
        """Whether ZeroMQ has more."""

    def close(self) -> None: ...

@final
class Record:
    """Writable memory that ZeroMQ can send as it is, any number of times."""

    def __new__(cls, size: int, /) -> Record: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Line(_Wire):
    """The packets of a stream, on one connection after another."""

    def __new__(cls, stream: object, ledger: Ledger, acquire: object, release: object, /) -> Line:
        """The last two are the built-in methods of the client's lock."""

    @property
    def has_failed(self) -> bool:
        """Whether it has lost a frame for lack of memory."""

    def attach(self, socket: object, identity: bytes, /) -> None: ...
    def close(self) -> None:
        """Until the next `attach`."""
