"""The copy that a send owes its caller."""

from .._base.limits import INLINE_BYTES
from .._links.base import Link
from .._memory.copying import BRIEF_BYTES
from .._memory.payload import Payload
from .._memory.pool import WORTH_RECLAIMING_BYTES
from .._runtime.member import Member
from .._values.capture import Flattened


def snapshot(member: Member, value: Flattened, link: Link | None, leaves_at_once: bool) -> Payload:
    """A payload for `link`, which is None while the key is unmatched. A long copy lets other threads in."""
    if link is None:
        pool, limit = member.default_pool, INLINE_BYTES
    elif leaves_at_once and link.streams and (borrowed := value.borrow()):
        return borrowed
    else:
        pool, limit = link.pool, link.inline_limit
    if value.host_size <= BRIEF_BYTES and value.device is None:
        return value.capture(pool, limit)
    if pool.shared and value.host_size >= WORTH_RECLAIMING_BYTES:
        member.poll()  # for blocks that have come back
    payload = member.unlocked(value.capture, pool, limit)  # if the route changes meanwhile, a link copes with any block
    member.check()
    return payload
