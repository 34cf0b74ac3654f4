"""What tensorlink raises, warns and logs."""

import logging
import warnings
from collections.abc import Iterable, Sequence

from tensorlink_server.wire.protocol import MAX_TEXT_LENGTH

from .ranges import Ranges

log = logging.getLogger("tensorlink")

_ITEMS_LISTED = 10


class TensorlinkError(Exception):
    """The base of every error that tensorlink defines. From `close()`, `undelivered` has the keys that it concerns."""

    __module__ = "tensorlink"
    undelivered: Sequence[str] = ()


class LinkTimeout(TensorlinkError, TimeoutError):
    """A wait ran out."""

    __module__ = "tensorlink"


class PeerLost(TensorlinkError, ConnectionError):
    """A peer that the call depends on has gone.

    `peer` is its name. `clean` is true if it left by `close()`, and no other sender of the key died unreported.
    `messages` has the numbers of the messages that may be lost, counting this client's sends on the key from 1.
    """

    __module__ = "tensorlink"
    messages: Sequence[int] = Ranges()

    def __init__(self, message: str = "", peer: str = "", clean: bool = False) -> None:
        super().__init__(message)
        self.peer = peer
        self.clean = clean


class MismatchError(TensorlinkError, ValueError):
    """A shape, dtype or structure is not the expected one."""

    __module__ = "tensorlink"


class KeyConflict(TensorlinkError):
    """The key is already in a use that rules this one out."""

    __module__ = "tensorlink"


class GradientError(TensorlinkError, RuntimeError):
    """The call would lose a gradient, or compute a wrong one."""

    __module__ = "tensorlink"


class AuthError(TensorlinkError, PermissionError):
    """The secret is wrong or missing."""

    __module__ = "tensorlink"


class Aborted(TensorlinkError):
    """A member of the group called `abort`, or a newer client has replaced this one."""

    __module__ = "tensorlink"


class TensorlinkWarning(UserWarning):
    """A message or a gradient went unused."""

    __module__ = "tensorlink"


def describe_failure(error: BaseException) -> str:
    """An exception, as the end of a sentence about the client that it ended."""
    text = str(error)
    return f"failed with {type(error).__name__}{': ' if text else ''}{text}"[:MAX_TEXT_LENGTH]


def listed(items: Iterable[str]) -> str:
    """The first few items, for a message."""
    items = list(items)
    more = len(items) - _ITEMS_LISTED
    return ", ".join(items[:_ITEMS_LISTED]) + (f" and {more} more" if more > 0 else "")


def warn(message: str, stacklevel: int = 1) -> None:
    """Warn from a finalizer or from another call's thread, where a filter's exception has nowhere to go."""
    try:
        warnings.warn(message, TensorlinkWarning, stacklevel=stacklevel + 1)
    except TensorlinkWarning:
        log.error("%s", message)
