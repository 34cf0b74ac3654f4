"""What lets a conversation outlive its connection: each end counts what it has got, and keeps what it has sent."""

from collections import deque
from typing import Generic, TypeVar

from .protocol import ProtocolError

T = TypeVar("T")


class Backlog(Generic[T]):
    def __init__(self) -> None:
        self.kept: deque[T] = deque()  # the last that were sent, until the other end says that it has them
        self.sent = self.received = 0
        self.owed = 0  # how much has come that the other end should hear of

    def keep(self, item: T) -> None:
        self.kept.append(item)
        self.sent += 1

    def on_ack(self, count: int) -> list[T]:
        """The other end has got that many in all. Returns those that need keeping no more."""
        if type(count) is not int or count > self.sent:
            raise ProtocolError("an ack for more than was sent")
        return [self.kept.popleft() for _ in range(len(self.kept) - (self.sent - count))]

    def missed(self, count: int) -> list[T]:
        """What a new connection must carry first, if the other end has got that many."""
        self.on_ack(count)
        if count != self.sent - len(self.kept):
            raise ProtocolError("a request for what has been acknowledged")
        return list(self.kept)
