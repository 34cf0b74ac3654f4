"""Closing a client: deliver what was sent, say goodbye, and say what was left undone."""

from collections.abc import Iterable
from time import monotonic

from .._base.errors import LinkTimeout, TensorlinkError, describe_failure, log, warn
from .node import Node
from .waits import Blocked

# After a failure, the two add up to the second that is promised.
HASTY_FLUSH = 0.6
_HASTY_FAREWELL = 0.3

_FAREWELL = 1.0
_KEYS_NAMED = 10


def flush(node: Node, timeout: float, cause: str | None) -> TensorlinkError | None:
    """Wait until the receivers hold all that was sent. Returns the error that `close` should raise."""
    if node.loop.halted is not None:
        return None
    if cause is None:
        node.ledger.decline_dropped()
    node.outboxes.lift_limit()
    delivery = _Delivery(node)
    try:
        if cause is None:
            node.waits.until(delivery.is_over, timeout, delivery.describe)
        elif not node.loop.wait(delivery.is_over, monotonic() + timeout):
            return LinkTimeout(f"could not deliver the messages on {_named(delivery.keys())}")
    except LinkTimeout as error:
        return LinkTimeout(f"could not deliver the messages on {_named(delivery.keys())}: {error}")
    except TensorlinkError:
        return None  # aborted
    return delivery.error()


def leave(node: Node, timeout: float, cause: str | None) -> TensorlinkError | None:
    """Flush and shut down. `cause` is the failure that makes the client leave, if any."""
    try:
        problem = flush(node, timeout, cause)
    except BaseException as interruption:
        cause = describe_failure(interruption)
        log.error("closing was interrupted; undelivered keys: %s", _named(_Delivery(node).keys()) or "none")
        raise
    finally:
        try:
            was_running = node.loop.halted is None
            _say_goodbye(node, cause)
            unread = [f"{count} on {key!r}" for key, count in node.mailboxes.unread()]
        finally:
            node.shut_down()
    if unread and was_running and cause is None:
        warn(f"{node.settings.name!r} closed with unread messages: {_listed(unread)}", stacklevel=4)
    return problem


def _say_goodbye(node: Node, cause: str | None) -> None:
    """Waits for the answers, so that whatever the program does next finds our keys free."""
    membership = node.membership
    node.refuse_calls()
    node.connector.accepting = False
    membership.stay_away()
    request = membership.ask("leave", cause)
    for peer in node.peers:
        peer.say_goodbye(cause)
    node.loop.wait(
        lambda: not node.peers and (request.answered or not membership.online),
        monotonic() + (_FAREWELL if cause is None else _HASTY_FAREWELL),
        despite_halt=True,
    )


class _Delivery:
    def __init__(self, node: Node) -> None:
        self._node = node

    def is_over(self) -> bool:
        node = self._node
        for peer in node.peers:
            peer.sync()
        if any(peer.held < peer.sent for peer in node.peers):
            return False
        return all(node.outboxes.stranded_by(box.unsent[0]) for box in node.outboxes.boxes.values() if box.unsent)

    def keys(self) -> list[str]:
        return list(dict.fromkeys(message.box.key for message in self._node.outboxes.undelivered()))

    def describe(self) -> Blocked:
        message = next(self._node.outboxes.undelivered(), None)
        if message is None:
            return Blocked("close", "gradients", [peer.info for peer in self._node.peers if peer.held < peer.sent])
        if message.box.receiver is None:
            return Blocked("close", message.box.key, notes=["Nobody receives on that key."])
        return Blocked("close", message.box.key, [message.box.receiver])

    def error(self) -> TensorlinkError | None:
        outboxes = self._node.outboxes
        failures = [box.failure for box in outboxes.boxes.values() if box.failure and not box.failure.delivered]
        losses = [failure.loss for failure in failures]
        for message in outboxes.undelivered():
            losses += filter(None, [outboxes.stranded_by(message)])
        if not losses:
            return None
        keys = [failure.key for failure in failures] + self.keys()
        return losses[0].error(f"messages sent on {_named(keys)} may never have been read")


def _named(keys: Iterable[str]) -> str:
    return _listed([repr(key) for key in keys])


def _listed(items: list[str]) -> str:
    more = len(items) - _KEYS_NAMED
    return ", ".join(items[:_KEYS_NAMED]) + (f" and {more} more" if more > 0 else "")
