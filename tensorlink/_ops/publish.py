"""`publish`, and the `latest` that reads it."""

import copy
from dataclasses import replace
from typing import Any

from tensorlink_server.wire.protocol import PUBLISHED

from .._base.errors import LinkTimeout
from .._base.keys import check_data_key
from .._memory.payload import Inline, Payload, Pieces
from .._protocol.core import Core
from .._protocol.gradients import OwedGradient
from .._runtime.member import Member
from .._values.capture import Flattened
from .._values.layout import Layout
from .expectations import Expectations
from .receive import Receiving
from .send import flatten_for
from .snapshot import snapshot

_CLAIM_SECONDS = 5.0  # if the server is slower than this, a conflict is raised by a later call


def publish(member: Member, key: str, value: object, compress: str | None) -> None:
    key = check_data_key(key, "publish()")
    if member.cuda is not None:
        member.cuda.refuse_capture(key)
    member.call(_publish, member, key, flatten_for(member, "publish", key, value, False, compress))


def _publish(member: Member, key: str, flat: Flattened) -> None:
    member.check()
    claim = member.step(Core.publish, key, flat.layout, snapshot(member, flat, None, False), flat.nbytes)
    if claim is not None and member.read(Core.is_online):
        member.wait_briefly(claim, min(member.settings.round_trip_timeout, _CLAIM_SECONDS))
        if claim.error is not None:
            raise copy.copy(claim.error)


class Reading(Receiving):
    """A receive of a published value. Other readers may have the same memory, so the value is always copied out."""

    __slots__ = ()

    def __init__(self, member: Member, key: str, expected: Expectations) -> None:
        super().__init__(member, check_data_key(key, "latest()"), expected, "off", shared=False)
        self.operation.kind = PUBLISHED

    @property
    def shares_payload(self) -> bool:
        return False

    def _sleep(self, timeout: float, began: float) -> None:
        try:
            super()._sleep(timeout, began)
        except LinkTimeout:
            self.member.step(Core.settle, self.operation)
            if not self.operation.done:
                raise

    def _build(self, layout: Layout, payload: Payload, owed: OwedGradient | None) -> Any:
        if self._expected.out is None or isinstance(payload, Pieces):
            payload = self.member.unlocked(self._copy, payload)
        return super()._build(layout, payload, owed)

    def _copy(self, payload: Payload) -> Payload:
        own: Payload
        if payload.inline is None:
            own = block = self.member.private_pool.allocate(payload.size)
            payload.copy_to(block.address)
        else:
            own = Inline(payload.inline)
        if (part := payload.device) is not None and (cuda := self.member.cuda) is not None:
            own.device = replace(part, buffer=cuda.deliver(part.buffer, part.buffer.device, copy=True))
        return own
