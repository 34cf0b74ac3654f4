from collections.abc import Callable, Sized
from typing import Any, Generic, TypeVar, final

_Terms = TypeVar("_Terms")

MAPPING_BYTES: int

def load_zmq(path: bytes, /) -> bool:
    """Find libzmq's functions through a library that is loaded already. False if it hides them."""

@final
class Ring:
    """One end of two streams of bytes. Reading and writing raise `OSError` if the peer's position is impossible."""

    taken: int  # a permit adds one for each message that it takes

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
class Tap:
    """Lets permits use a ZeroMQ socket. Close it before the socket."""

    def __new__(cls, address: int, fd: int, on_input: Callable[[], object], /) -> Tap:
        """`on_input` is called when a permit has left something to read, once until the next call of `held`."""

    def held(self) -> bytes | None:
        """The identity, which may be empty, of a message that a permit has begun to read. It comes before the rest."""

    def pop(self) -> bytes | None:
        """Let go of that message. Returns its first part, unless that is still in the socket."""

    def close(self) -> None: ...

@final
class Line:
    """One connection of a tapped socket."""

    taken: int
    sent: int  # the bytes given to ZeroMQ, to which whoever sends by another way must add
    sent_by_permits: int

    def __new__(cls, tap: Tap, identity: bytes, fd: int, unsent_limit: int, /) -> Line:
        """The identity is empty for a DEALER socket. `fd` is the TCP socket, and the limit its tcp_notsent_lowat."""

    @property
    def last_loan_end(self) -> int:
        """What `sent` was after the last lent chunk."""

    def send_chunks(self, header: bytes | None, data: memoryview, may_lend: bool, /) -> None:
        """With `may_lend`, the data must stay as it is until `await_loans` returns True or the connection has ended."""

    def await_loans(self, seconds: float, /) -> bool:
        """Whether ZeroMQ has finished with all that it was lent, after a wait of a second at most."""

    def close(self) -> None: ...

@final
class Gate:
    """A lock that ends all permits whenever it is taken or released."""

    def __new__(
        cls, acquire: Callable[..., bool], release: Callable[[], None], urgent: Sized, journal: list[Any], /
    ) -> Gate:
        """No permit holds while `urgent` has items. Whoever takes the lock must empty the journal."""

    @property
    def era(self) -> int: ...
    @property
    def takes(self) -> int:
        """The messages that permits have taken so far."""

    @property
    def sleeps(self) -> int:
        """How often one has begun to wait for a message for over a millisecond."""

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool: ...
    def release(self) -> None: ...

@final
class Permit(Generic[_Terms]):
    """Leave to move messages on one key. A call that returns anything but True has moved none."""

    def __new__(
        cls,
        gate: Gate,
        era: int,
        channel: Ring | Line,
        packed_key: bytes,
        receipts: list[int],
        terms: _Terms,
        credit: float,
        /,
    ) -> Permit[_Terms]:
        """`era` is from before the other arguments were read. Sends stop once the era's have cost over `credit`."""

    @property
    def terms(self) -> _Terms: ...
    @property
    def holds(self) -> bool:
        """False also when the journal or the receipts are full."""

    def send(self, id: int, cost: int, layout: bytes, address: int, size: int, /) -> bool:
        """Send a message with the receipts, and note `(terms, size, id, cost)` in the journal."""

    def take(
        self, layout: bytes, address: int, size: int, patience: float, taken: list[Any], proof: object, /
    ) -> bool | bytes:
        """Copy the next message to `address`, after spinning up to `patience` seconds for it.

        It adds the message's id to the receipts and `proof` to `taken`, and notes `(terms, size, its receipts)` in the
        journal. If the message has another layout, it returns that instead.
        """
