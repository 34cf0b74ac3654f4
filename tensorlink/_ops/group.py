"""The calls that concern the whole group."""

import operator
from time import monotonic
from typing import Any

from tensorlink_server.wire.protocol import MAX_TEXT_LENGTH

from .._base.errors import LinkTimeout, MismatchError
from .._base.keys import check_label
from .._protocol.departures import Loss
from .._runtime.membership import Request
from .._runtime.node import Node
from .._runtime.waits import Blocked

_REPLY_SECONDS = 0.5


def ask(node: Node, question: str, timeout: float) -> Any:
    membership = node.membership
    request = membership.ask(question)
    try:
        node.waits.until(lambda: request.answered, timeout, lambda: Blocked("server", str(membership.address)))
    finally:
        membership.forget(request)
    return request.answer


def barrier(node: Node, name: str, size: int, timeout: float) -> None:
    name, size = check_label("a barrier's name", name), operator.index(size)
    if not 1 <= size < 1 << 32:
        raise ValueError(f"barrier {name!r}: size is how many calls meet there, not {size}")
    node.loop.check()
    membership, began = node.membership, monotonic()
    request = membership.ask("arrive", name, size)

    def death() -> Loss | None:
        return node.losses.unheard_death(began) if request.parked or not membership.online else None

    try:
        node.waits.until(lambda: request.answered or death(), timeout, lambda: Blocked("barrier", name))
        if not request.answered and (loss := death()) and not _passed_anyway(node, request, name):
            raise loss.error(f"barrier {name!r} may never fill")
    except LinkTimeout:
        if not _passed_anyway(node, request, name):
            raise
    finally:
        if not request.answered:
            membership.tell("withdraw", request.number, name)
            membership.forget(request)
    if request.answer != size:
        raise MismatchError(f"barrier {name!r} was given size {size} here, but size {request.answer} by others")


def abort(node: Node, reason: str) -> None:
    if node.loop.halted is None:
        reason = str(reason)[:MAX_TEXT_LENGTH]
        request = node.membership.ask("abort", reason)
        node.on_abort(node.settings.name, reason)
        _await_reply(node, request)


def _passed_anyway(node: Node, request: Request, name: str) -> bool:
    """Withdraw from a barrier. It may have opened meanwhile, and then the others have counted us."""
    node.membership.tell("withdraw", request.number, name)
    _await_reply(node, request)
    return request.answer is not None


def _await_reply(node: Node, request: Request) -> None:
    node.loop.wait(
        lambda: request.answered or not node.membership.online,
        monotonic() + _REPLY_SECONDS,
        despite_halt=True,
    )
