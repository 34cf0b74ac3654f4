"""The calls that concern the whole group. All need the lock."""

import operator
from typing import Any

from tensorlink_server.wire.protocol import MAX_TEXT_LENGTH

from .._base.errors import LinkTimeout, MismatchError
from .._base.keys import check_label
from .._protocol.core import Core
from .._protocol.operation import Blocked
from .._protocol.server import Request
from .._runtime.member import Member

_REPLY_SECONDS = 0.5


def ask(member: Member, question: str, timeout: float) -> Any:
    member.check()
    request = member.step(Core.ask, (question,))
    try:
        member.wait([request], timeout)
    finally:
        member.step(Core.forget, request)
    return request.answer


def barrier(member: Member, name: str, size: int, timeout: float) -> None:
    name, size = check_label("a barrier's name", name), operator.index(size)
    if not 1 <= size < 1 << 32:
        raise ValueError(f"barrier {name!r}: size is how many calls meet there, not {size}")
    member.check()
    request = member.step(Core.ask, ("arrive", name, size), True, Blocked("barrier", name))
    try:
        member.wait([request], timeout)
        error, death = request.error, request.cause
        if error is not None and death is not None and not _passed_anyway(member, request):
            member.step(Core.mark_reported, death)
            raise error
    except LinkTimeout:
        if not _passed_anyway(member, request):
            raise
    finally:
        member.step(Core.withdraw, request)
        member.step(Core.forget, request)
    if request.answer != size:
        raise MismatchError(f"barrier {name!r} was given size {size} here, but size {request.answer} by others")


def abort(member: Member, reason: str) -> None:
    if member.is_running:
        member.wait_briefly(member.step(Core.abort, str(reason)[:MAX_TEXT_LENGTH]), _REPLY_SECONDS)


def _passed_anyway(member: Member, request: Request) -> bool:
    member.step(Core.withdraw, request)
    member.wait_briefly(request, _REPLY_SECONDS)
    return request.answer is not None
