"""The peers that have gone, and whether the program has been told."""

import math
from dataclasses import dataclass, field
from time import monotonic

from tensorlink_server.wire.protocol import printable

from .._base.errors import PeerLost

_REMEMBERED = 1024


@dataclass(eq=False)
class Loss:
    member: bytes
    name: str
    cause: str  # completes a sentence that starts with the name
    clean: bool = False
    final: bool = False  # it said goodbye; any other peer may only be cut off, and come back
    happened_at: float = field(default_factory=monotonic)
    reported_at: float = math.inf

    @classmethod
    def announced(cls, member: bytes, name: str, cause: str | None, final: bool) -> "Loss":
        return cls(member, name, cause or "closed its client", clean=cause is None, final=final)

    def __str__(self) -> str:
        return f"{self.name!r} {printable(self.cause)}"

    def mark_reported(self) -> None:
        self.reported_at = min(self.reported_at, monotonic())

    def error(self, context: str) -> PeerLost:
        self.mark_reported()
        return PeerLost(f"{context}: {self}", self.name, self.clean)


class Losses:
    def __init__(self) -> None:
        self._by_member: dict[bytes, Loss] = {}

    def record(self, loss: Loss) -> Loss:
        """The link and the server both report a departure. The first report stands for both."""
        if len(self._by_member) >= _REMEMBERED:
            del self._by_member[next(iter(self._by_member))]
        return self._by_member.setdefault(loss.member, loss)

    def is_final(self, member: bytes) -> bool:
        loss = self._by_member.get(member)
        return loss is not None and loss.final

    def forget(self, member: bytes) -> None:
        self._by_member.pop(member, None)

    def replaced(self, name: str) -> None:
        """A newcomer has this name, so the old one's death no longer explains an unmatched key."""
        for loss in list(self._by_member.values()):
            if loss.name == name:
                loss.happened_at = loss.reported_at = -math.inf
                if not loss.final:
                    self.forget(loss.member)

    def unheard_death(self, waiting_since: float) -> Loss | None:
        """A death that had not been reported when this wait began."""
        for loss in self._by_member.values():
            if not loss.clean and loss.reported_at >= waiting_since:
                return loss
        return None

    def death_since(self, moment: float) -> Loss | None:
        return next((x for x in self._by_member.values() if not x.clean and x.happened_at >= moment), None)
