"""The fast path: a message that expects no gradient, on a key that is in steady use.

Both functions need the lock. They decline whatever is not that simple, having changed nothing, and the general path
then takes over. The rules are in `_protocol/shortcuts.py`.
"""

from collections.abc import Callable
from typing import Any

from .._base.limits import MAX_LINE_BYTES
from .._memory.copying import BRIEF_BYTES
from .._protocol.mailboxes import Receive
from .._runtime.member import Member
from .._values.capture import INLINE_BYTES, Flattened
from .._values.decode import Decoder, host_tensor, new_tensor
from .expectations import build_unlocked
from .snapshot import lending, snapshot

DECLINED: Any = object()


def send(member: Member, key: str, value: Flattened) -> bool:
    peer = member.steady_peer(key)
    if peer is None:
        return False
    link: Any = peer.link
    if value.device is not None:
        payload = member.unlocked(value.capture, link.pool)  # an allocation may wait for the GPU
        return member.steady_peer(key) is peer and member.send_at_once(peer, key, value.layout, payload, value.nbytes)
    if value.host_size <= INLINE_BYTES or (value.host_size <= BRIEF_BYTES and not link.streams):
        return member.send_at_once(peer, key, value.layout, value.capture(link.pool), value.nbytes)
    if value.host_size > BRIEF_BYTES:  # other threads would come in during the copy
        return False
    payload = snapshot(member, value, link, leaves_at_once=True)
    return lending(member, link, lambda: member.send_at_once(peer, key, value.layout, payload, value.nbytes))


def receive(member: Member, operation: Receive, deadline: float, build: Callable[..., Any]) -> Any:
    """The value, if it has come by the deadline, or else `DECLINED`."""
    box = member.steady_mailbox(operation)
    if box is None:
        return DECLINED
    # While there is nothing else to do, make the tensor for a message like the last.
    guess = None if box.messages else box.hint
    spare = new_tensor(guess.skeleton) if guess is not None else None
    message = member.take_at_once(operation, box, deadline)
    if message is None:
        box.hint = None
        return DECLINED
    layout, payload = message.layout, message.payload
    suits_a_permit = payload.inline or (payload.size <= MAX_LINE_BYTES and message.peer.link.route.crosses_network)
    box.hint = layout if layout.is_lone and suits_a_permit else None
    if layout.is_lone:
        return host_tensor(layout.skeleton, payload, None, spare if layout is guess else None)
    if layout.has_cuda:
        return build(layout, payload, None)
    if layout.takes_work:
        return build_unlocked(member, operation, Decoder(payload).value, layout)
    return Decoder(payload).value(layout)
