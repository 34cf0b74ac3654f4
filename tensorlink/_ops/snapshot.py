"""The copy that a send owes its caller."""

from collections.abc import Callable
from typing import TypeVar

from .._memory.copying import BRIEF_BYTES
from .._memory.payload import Payload
from .._memory.pool import WORTH_RECLAIMING_BYTES
from .._runtime.member import Member
from .._transports.base import Link
from .._values.capture import Flattened

R = TypeVar("R")


def snapshot(member: Member, value: Flattened, link: Link | None, leaves_at_once: bool) -> Payload:
    """A payload for `link`, which is None while the key is unmatched. A long copy lets other threads in."""
    if link is None:
        pool = member.default_pool
    elif leaves_at_once and link.streams and (borrowed := value.borrow()):
        return borrowed
    else:
        pool = link.pool
    if value.host_size <= BRIEF_BYTES and value.device is None:
        return value.capture(pool)
    if pool.shared and value.host_size >= WORTH_RECLAIMING_BYTES:
        member.poll()  # for blocks that have come back
    payload = member.unlocked(value.capture, pool)  # if the route changes meanwhile, a link copes with any block
    member.check()
    return payload


def lending(member: Member, link: Link, send: Callable[[], R]) -> R:
    """Run `send`. However that ends, the link has copied any borrowed payload when this returns."""
    try:
        result = send()
        member.finish_sending(link)
    except BaseException:
        member.finish_sending(link)
        raise
    return result
