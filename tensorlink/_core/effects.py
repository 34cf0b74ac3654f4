"""What a step asks of the world. Whoever drives the core carries these out, in order, after the step.

Frames are not among them. A link takes one without calling anybody back, so a channel hands it over at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorlink_server.wire.protocol import ControlMessage, MemberInfo


@dataclass(slots=True)
class Tell:
    """Send a message to the server."""

    message: ControlMessage


@dataclass(slots=True)
class Notify:
    """Call the callbacks of an operation that has completed."""

    operation: Any
    callbacks: list[Callable[[Any], object]]


@dataclass(slots=True)
class Later:
    """Run `action` as a step after `delay` seconds. With 0, run it soon, but let the caller's next send go first."""

    delay: float
    action: Callable[[], None]


@dataclass(slots=True)
class Connect:
    """Make a link to a member, unless there is one. Both ends of a matched key ask for it."""

    other: MemberInfo
    as_sender: bool


@dataclass(slots=True)
class StopConnecting:
    member: bytes


@dataclass(slots=True)
class CloseLink:
    link: Any


@dataclass(slots=True)
class ReportDeath:
    """Tell a link that its other end has left the group, so that it waits for no further connection."""

    link: Any


@dataclass(slots=True)
class Abort:
    """End every current and later call, because a member has aborted the group or replaced us."""

    text: str
    loss: str | None = None  # for `close` to raise


@dataclass(slots=True)
class Log:
    """Log a warning."""

    text: str


Effect = Tell | Notify | Later | Connect | StopConnecting | CloseLink | ReportDeath | Abort | Log
