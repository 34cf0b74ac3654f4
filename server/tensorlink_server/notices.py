"""What the matcher has to say after one message: its notices to members, and the lines of its log."""

from collections.abc import Callable

from .state import Group, MemberRecord
from .wire.protocol import ControlMessage, printable

Addressed = list[tuple[bytes, ControlMessage]]  # each with its connection


class Notices:
    def __init__(self, log: Callable[[str], object]) -> None:
        self._log = log
        self._pending: Addressed = []

    def send(self, connection: bytes, *notice: object) -> None:
        self._pending.append((connection, notice))

    def tell(self, member: MemberRecord, *notice: object) -> None:
        self._pending.append((member.connection, notice))

    def tell_all(self, group: Group, *notice: object) -> None:
        for member in group.members.values():
            self.tell(member, *notice)

    def log(self, group_name: str, name: str, event: str) -> None:
        self._log(printable(f"{name!r} in group {group_name!r} {event}"))

    def take(self) -> Addressed:
        pending, self._pending = self._pending, []
        return pending
