"""A lone tensor of modest size that expects no gradient, moved by the accelerator without the client's lock.

Nothing here changes anything until one call into C does all of it, so signals need not be held back. Whatever is not
that simple is declined, and takes the ordinary path.
"""

from typing import Any

import torch

from tensorlink_server.wire.protocol import ProtocolError

from .._base.limits import LENT_FROM_BYTES, MAX_LINE_BYTES, MAX_RING_BYTES
from .._memory.mapping import MEMORY
from .._memory.payload import Inline
from .._protocol.core import Core
from .._protocol.permits import SendTerms
from .._protocol.sends import OVERHEAD_BYTES
from .._runtime.member import Member
from .._torch import is_profiling_or_in_backward_pass
from .._values.decode import new_tensor
from .._values.encode import lone_layout
from .._values.layout import Layout, parse_layout

_TRIES = 3

Taken = list[tuple[torch.Tensor, Layout, Any]]  # the value, its layout, and the terms on which it was taken


def send(member: Member, key: str, value: Any, grad: str) -> bool:
    if type(value) is not torch.Tensor or type(key) is not str or not value.is_cpu:
        return False
    if grad != "off" and (grad != "auto" or (value.requires_grad and torch.is_grad_enabled())):
        return False
    permit = member.permits.outgoing.get(key)
    if permit is None or not permit.holds:
        if permit is not None and _is_too_large(value, permit.terms):  # which spares the cost of a new one
            return False
        if (permit := member.permits.to_send(key)) is None:
            return False
    lone = lone_layout(value)
    if lone is None or is_profiling_or_in_backward_pass():
        return False
    if member.cuda is not None:
        member.cuda.refuse_capture(key)
        if member.cuda.holds(value):
            return False
    layout, address, size = lone
    if size >= LENT_FROM_BYTES and member.is_inside():  # a finalizer must not wait for its own loop
        return False
    cost = size + len(layout) + OVERHEAD_BYTES
    return permit.send(member.next_number(), cost, layout, address, size)


def receive(member: Member, key: str, timeout: float, taken: Taken) -> bool:
    """The value goes into `taken`, so that the caller still has it after an exception."""
    if type(key) is not str:
        return False
    permit = member.permits.incoming.get(key)
    if (permit is None or not permit.holds) and (permit := member.permits.to_receive(key)) is None:
        return False
    if is_profiling_or_in_backward_pass():
        return False
    if member.cuda is not None:
        member.cuda.refuse_capture(key)
        member.cuda.note_receive()
    patience = permit.terms.patience if timeout > _TRIES * permit.terms.patience else 0.0
    layout = permit.terms.hint
    tensor, address = new_tensor(layout.skeleton)  # before the message comes, for one like the last
    for _ in range(_TRIES):
        outcome = permit.take(layout.data, address, layout.size, patience, taken, (tensor, layout, permit.terms))
        if outcome is True:
            return True
        if outcome is False:  # if the background thread has ended the permit meanwhile, there may be another
            if permit.holds or (permit := member.permits.to_receive(key)) is None:
                return False
        elif (layout := _if_plain(outcome)) is None:
            return False
        else:
            permit.terms.hint = layout
            tensor, address = new_tensor(layout.skeleton)
    return False


def put_back(member: Member, taken: Taken) -> None:
    """For a value that did not reach the program. Needs the lock."""
    if taken and member.is_running:
        tensor, layout, terms = taken[0]
        payload = Inline(MEMORY[tensor.data_ptr() : tensor.data_ptr() + layout.size].tobytes())
        member.step(Core.abandon, terms.as_receive(layout, payload))
        taken.clear()


def _is_too_large(value: torch.Tensor, terms: SendTerms) -> bool:
    limit = MAX_LINE_BYTES if terms.peer.link.route.crosses_network else MAX_RING_BYTES
    return value.numel() * value.element_size() > limit


def _if_plain(data: bytes) -> Layout | None:
    try:
        layout = parse_layout(data)
    except ProtocolError:
        return None  # the ordinary path breaks the link
    return layout if layout.is_lone and layout.size <= MAX_LINE_BYTES else None
