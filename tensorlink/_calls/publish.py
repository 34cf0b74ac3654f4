"""`publish`."""

import copy

from .._base.keys import check_data_key
from .._core.core import Core
from .._runtime.lifetime import await_handover, dropped
from .._runtime.member import Member
from .._values.capture import Flattened
from .._values.encode import flatten
from .send import refusal
from .snapshot import snapshot

_CLAIM_SECONDS = 5.0  # if the server is slower than this, a conflict is raised by a later call


def publish(member: Member, key: str, value: object, compress: str | None) -> None:
    key = check_data_key(key, "publish()")
    if dropped:
        await_handover(member, key)
    if member.cuda is not None:
        member.cuda.refuse_capture(key)
    try:
        flat = flatten(value, False, member.cuda, compress)
    except (TypeError, ValueError) as error:
        raise refusal(key, error, "publish") from error.__cause__
    member.call(_publish, member, key, flat)


def _publish(member: Member, key: str, flat: Flattened) -> None:
    member.check()
    claim = member.step(Core.publish, key, flat.layout, snapshot(member, flat, None, False), flat.nbytes)
    if claim is not None and member.read(Core.is_online):
        member.wait_briefly(claim, min(member.settings.round_trip_timeout, _CLAIM_SECONDS))
        if claim.error is not None:
            raise copy.copy(claim.error)
