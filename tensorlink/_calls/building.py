"""Makes the value of a message that has been taken, as a receive, a request or a reply."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from .._channel import Message
from .._memory.payload import Inline, Payload
from .._runtime.member import Member
from .._values.decode import Blank, Decoder
from .._values.fill import fill, rehearse
from .._values.layout import Layout
from .._values.parts.assembly import Assembler
from .._values.parts.orders import Order
from .._values.plain import Attach, plain_value
from .expectations import Expectations


def build(
    member: Member,
    message: Message,
    expected: Expectations,
    attach: Attach | None = None,
    blanks: list[Blank] | None = None,
    is_shared: bool = False,
) -> Any:
    """`attach` gets the tensors that require grad, and returns what stands for them in the value. Needs no lock.

    If the payload `is_shared`, others may get that very memory, so nothing may be made on it.
    """
    layout: Layout = message.layout
    if expected.out is not None or expected.device is not None or layout.has_cuda or is_shared:
        # With signals held back, since `out` must be filled whole, and each guard of a GPU must be left again.
        arguments = member, layout, message.payload, expected, attach, is_shared, Decoder
        return member.call(member.unlocked, _build_apart, *arguments)
    if layout.is_plain and message.is_inline:
        return plain_value(message, blanks, attach)
    decoder = Decoder(message.payload, None, None, None, expected.plain)
    return decoder.value(layout) if attach is None else _attached(decoder, layout, attach)


def build_version(member: Member, message: Message, expected: Expectations) -> Any:
    """The same for a published value."""
    order: Order = message.payload
    arguments = member, message.layout, order.rest, expected, None, True, partial(Assembler, order)
    return member.call(member.unlocked, _build_apart, *arguments)


def rehearse_version(member: Member, message: Message, expected: Expectations) -> None:
    """Needs the lock."""
    decoder = Assembler(message.payload, message.payload.rest, member.cuda, None, None, expected.plain)
    member.unlocked(rehearse, message.layout.skeleton, expected.out, decoder)
    member.check()


def _build_apart(
    member: Member,
    layout: Layout,
    payload: Payload,
    expected: Expectations,
    attach: Attach | None,
    is_shared: bool,
    new_decoder: Callable[..., Decoder],
) -> Any:
    if is_shared and expected.out is None:
        payload = _copy(member, payload)
    if expected.out is not None:
        return fill(layout.skeleton, expected.out, new_decoder(payload, member.cuda, None, None, expected.plain))
    target = expected.device
    if target is None and layout.has_cuda:
        target = member.cuda.default_target() if member.cuda else member.settings.device
    decoder = new_decoder(payload, member.cuda, expected.device, target, expected.plain)
    return decoder.value(layout) if attach is None else _attached(decoder, layout, attach)


def _attached(decoder: Decoder, layout: Layout, attach: Attach) -> Any:
    tensors = attach([*map(decoder.leaf, layout.trainable)]) if layout.trainable else ()
    return decoder.value(layout, dict(zip(layout.trainable, tensors, strict=True)))


def _copy(member: Member, payload: Payload) -> Payload:
    own: Payload
    if payload.inline is None:
        own = block = member.private_pool.allocate(payload.size)
        payload.copy_to(block.address)
    else:
        own = Inline(payload.inline)
    if (part := payload.device) is not None and (cuda := member.cuda) is not None:
        own.device = replace(part, buffer=cuda.deliver(part.buffer, part.buffer.device, copy=True))
    return own
