"""What the server knows. All of it is soft: clients restore it after a restart."""

from dataclasses import dataclass, field

from .wire.protocol import SOLE, MemberInfo, Origin, Wait


@dataclass(eq=False)
class MemberRecord:
    connection: bytes
    info: MemberInfo
    group: "Group"
    peer_timeout: float
    origin: Origin
    stamp: int
    claims: dict[str, None] = field(default_factory=dict)  # ordered sets, so that a run can be repeated exactly
    wants: dict[str, None] = field(default_factory=dict)
    teams: dict[str, None] = field(default_factory=dict)
    waits: list[tuple[Wait, float]] = field(default_factory=list)  # each with the time that it began
    backlogs: dict[str, tuple[int, int]] = field(default_factory=dict)  # unread messages and bytes
    redialling: tuple[str, ...] = ()  # the names of the peers whose links have lost their connections
    rates: dict[str, tuple[float, float]] = field(default_factory=dict)  # messages and bytes sent a second
    rated_at: float = 0.0


@dataclass(eq=False)
class Key:
    """The receivers of a published key are its readers, and its one sender is its publisher."""

    kind: str = SOLE
    receivers: dict[MemberRecord, None] = field(default_factory=dict)  # ordered sets
    senders: dict[MemberRecord, None] = field(default_factory=dict)
    released: bool = False  # its sole receiver forgot the key, but keeps it while a sender may still use it
    matched: bool = False


@dataclass(eq=False)
class Barrier:
    size: int
    arrivals: list[tuple[MemberRecord, int]] = field(default_factory=list)


@dataclass(eq=False)
class Group:
    name: str
    members: dict[bytes, MemberRecord] = field(default_factory=dict)
    keys: dict[str, Key] = field(default_factory=dict)
    published: dict[str, None] = field(default_factory=dict)  # which every member is told of
    served: dict[str, MemberRecord] = field(default_factory=dict)  # likewise
    orphaned: dict[str, tuple[bytes, str, str]] = field(default_factory=dict)  # a dead sender of each unmatched key
    teams: dict[str, list[dict[int, bytes]]] = field(default_factory=dict)  # by label: each one's members, by place
    barriers: dict[str, Barrier] = field(default_factory=dict)
    deaths: dict[str, str] = field(default_factory=dict)  # recent ones not yet replaced: name to cause

    def key(self, name: str) -> Key:
        return self.keys.get(name) or self.keys.setdefault(name, Key())
