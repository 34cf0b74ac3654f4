"""Closing a member: deliver what was sent, say goodbye, and say what was left undone."""

from collections.abc import Iterable
from time import monotonic

from .._base.errors import LinkTimeout, TensorlinkError, describe_failure, listed, log, warn
from .._core.closing import Flush
from .._core.core import Core
from .member import Member

# After a failure, the two add up to the second that is promised.
HASTY_FLUSH = 0.6
_HASTY_FAREWELL = 0.3

_FAREWELL = 1.0


def flush(member: Member, timeout: float, cause: str | None) -> TensorlinkError | None:
    """Wait until the receivers hold all that was sent. Returns the error that `close` should raise."""
    if not member.is_running:
        return member.failure or member.loss
    delivery = member.step(Core.flush, cause is not None)
    try:
        member.poll()  # so that a message that has come, and that the program has not read, is counted
        began = monotonic()
        while cause is None and not delivery.done:
            member.wait([delivery], timeout, began)
            if delivery.error is None and delivery.undelivered():  # another thread has sent while this one woke
                delivery = member.step(Core.flush, False)
        if not member.wait_briefly(delivery, timeout):
            return _out_of_time(delivery, "") if member.is_running else member.failure or member.loss
    except LinkTimeout as error:
        return _out_of_time(delivery, f": {error}")
    except BaseException as error:
        if isinstance(error, TensorlinkError) and not member.is_running:
            return member.failure or member.loss  # None if it was aborted
        log.error("closing was interrupted; undelivered keys: %s", _named(delivery.undelivered()) or "none")
        raise
    return delivery.error


def leave(member: Member, timeout: float, cause: str | None) -> TensorlinkError | None:
    """Flush and shut down. `cause` is the failure that makes the client leave, if any."""
    try:
        began = monotonic()
        problem = flush(member, timeout, cause) or _unclaimed_failure(member, timeout, began)
    except BaseException as interruption:
        cause = describe_failure(interruption)
        raise
    finally:
        try:
            was_running = member.is_running
            member.refuse_calls()
            if member.failure is None:
                member.wait_briefly(member.step(Core.leave, cause), _FAREWELL if cause is None else _HASTY_FAREWELL)
            unread = [f"{count} on {key!r}" for key, count in member.read(Core.unread)]
        finally:
            member.shut_down()
    if unread and was_running and cause is None:
        warn(f"{member.settings.name!r} closed with unread messages: {listed(unread)}", stacklevel=6)
    return problem


def _unclaimed_failure(member: Member, timeout: float, began: float) -> TensorlinkError | None:
    """Wait for the calls whose handles were dropped, since nobody else is left to hear that one has failed."""
    for unclaimed in list(member.unclaimed) if member.is_running else ():
        try:
            for slot in unclaimed.pending():
                while not slot.done:
                    member.wait([slot], timeout, began)
        except LinkTimeout as error:
            return unclaimed.take_failure() or LinkTimeout(
                f"an icall() whose handle was dropped has not ended: {error}"
            )
        except TensorlinkError:
            return member.failure or member.loss  # None if it was aborted
        failure: TensorlinkError | None = unclaimed.take_failure()
        if failure is not None:
            return failure
    return None


def _out_of_time(delivery: Flush, detail: str) -> TensorlinkError | None:
    if delivery.has_delivered:
        return delivery.final_error()
    counts = delivery.undelivered()
    if not counts.total():
        return LinkTimeout(f"could not deliver the last gradients or replies{detail}")
    error = LinkTimeout(f"could not deliver the messages on {_named(counts)}, {counts.total()} in all{detail}")
    error.undelivered = tuple(counts)
    return error


def _named(keys: Iterable[str]) -> str:
    return listed(map(repr, keys))
