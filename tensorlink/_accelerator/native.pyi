from collections.abc import Callable, Sized
from typing import Any, Generic, TypeVar, final

_Terms = TypeVar("_Terms")

MAPPING_BYTES: int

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

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool: ...
    def release(self) -> None: ...

@final
class Permit(Generic[_Terms]):
    """Leave to move messages on one key. A call that returns anything but True has changed nothing."""

    def __new__(
        cls, gate: Gate, era: int, ring: Ring, packed_key: bytes, receipts: list[int], terms: _Terms, credit: float, /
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
