"""The copy that a send owes its caller."""

from .._memory.copying import BRIEF_BYTES
from .._memory.payload import Payload
from .._memory.pool import WORTH_RECLAIMING_BYTES
from .._runtime.node import Node
from .._transports.base import Link
from .._values.capture import Flattened


def snapshot(node: Node, value: Flattened, link: Link | None, leaves_at_once: bool) -> Payload:
    """A payload for `link`, which is None while the key is unmatched. A long copy lets other threads in."""
    if link is None:
        pool = node.connector.default_pool
    elif leaves_at_once and link.streams and (pieces := value.borrow()):
        return pieces
    else:
        pool = link.pool
    if value.host_size <= BRIEF_BYTES and value.device is None:
        return value.capture(pool)
    if pool.shared and value.host_size >= WORTH_RECLAIMING_BYTES:
        node.loop.poll()  # for blocks that have come back
    with node.loop.unlocked():  # if the route changes meanwhile, the link copes with any pool's block
        payload = value.capture(pool)
    node.loop.check()
    return payload
