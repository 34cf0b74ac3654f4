"""The calls that concern the whole group. All need the lock."""

import operator
from typing import Any

from tensorlink_server.wire.protocol import MAX_TEXT_LENGTH

from .._base.errors import LinkTimeout, MismatchError
from .._base.keys import check_label
from .._core.core import Core
from .._core.operation import Blocked
from .._core.server import Question
from .._runtime.member import Member

_REPLY_SECONDS = 0.5


def ask(member: Member, topic: str, timeout: float) -> Any:
    member.check()
    question = member.step(Core.ask, (topic,))
    try:
        member.wait([question], timeout)
    finally:
        member.step(Core.forget, question)
    return question.answer


def catch_up(member: Member) -> None:
    """Exchange all news with the server, which answers in order. It gives up soon if there is no server."""
    question = member.step(Core.ask, ("members",), False)
    member.wait_briefly(question, _REPLY_SECONDS)
    member.step(Core.forget, question)


def barrier(member: Member, name: str, size: int, timeout: float) -> None:
    name, size = check_label("a barrier's name", name), operator.index(size)
    if not 1 <= size < 1 << 32:
        raise ValueError(f"barrier {name!r}: size is how many calls meet there, not {size}")
    member.check()
    question = member.step(Core.ask, ("arrive", name, size), True, Blocked("barrier", name))
    try:
        member.wait([question], timeout)
        error, death = question.error, question.cause
        if error is not None and death is not None and not _passed_anyway(member, question):
            member.step(Core.mark_reported, death)
            raise error
    except LinkTimeout:
        if not _passed_anyway(member, question):
            raise
    finally:
        member.step(Core.withdraw, question)
        member.step(Core.forget, question)
    if question.answer != size:
        raise MismatchError(f"barrier {name!r} was given size {size} here, but size {question.answer} by others")


def abort(member: Member, reason: str) -> None:
    if member.is_running:
        member.wait_briefly(member.step(Core.abort, str(reason)[:MAX_TEXT_LENGTH]), _REPLY_SECONDS)


def _passed_anyway(member: Member, question: Question) -> bool:
    member.step(Core.withdraw, question)
    member.wait_briefly(question, _REPLY_SECONDS)
    return question.answer is not None
