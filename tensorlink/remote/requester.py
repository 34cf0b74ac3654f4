"""One `RemoteModule`'s way to its service: requests out, and replies in."""

import contextlib
from typing import TYPE_CHECKING, Any

from .._base.errors import MismatchError, PeerLost, TensorlinkError
from .._calls.unclaimed import Unclaimed
from .._client import GroupClient
from . import messages
from .messages import Head, ProxyState
from .releases import Releases
from .turns import current_turn

if TYPE_CHECKING:
    from .._calls.requests import Envelope, RequestHandle, Track
    from .._values.plain import Attach


class Requester:
    def __init__(self, key: str, client: GroupClient, timeout: float | None, compress: str | None) -> None:
        self.key = key
        self.releases = Releases(key, client)
        self.unclaimed = Unclaimed()
        self._client = client
        self._timeout = timeout
        self._compress = compress

    def copy(self) -> "Requester":
        return Requester(self.key, self._client, self._timeout, self._compress)

    def head(self, action: str, proxies: tuple[ProxyState, ...], *details: Any, **flags: Any) -> Head:
        return Head(action, proxies, self._compress, current_turn() is not None, *details, **flags)

    def send(self, request: object, track: "Track | None" = None) -> "RequestHandle":
        try:
            return self._client.request(self.key, request, compress=self._compress, track=track, timeout=self._timeout)
        except PeerLost:
            self.unclaimed.losses_told += 1
            raise

    def start(self, head: Head, *args: Any, graph: int = 0) -> "RequestHandle":
        return self.send(messages.write_request(head, graph, args, {}, []))

    def ask(self, head: Head, what: str, *args: Any) -> Any:
        """`what` names the request, for an error."""
        released = list(self.releases.numbers)
        result = self.finish(self.send(messages.write_request(head, 0, args, {}, released)), what)
        self.releases.confirm(released)
        return result

    def finish(self, handle: "RequestHandle", what: str) -> Any:
        try:
            return self.read(self.wait(handle), what)
        except BaseException:
            take_back(handle)
            raise

    def wait(self, handle: "RequestHandle", timeout: float | None = None) -> "Envelope":
        try:
            if (turn := current_turn()) is None:
                return handle.wait(timeout)
            with turn.giving_way():  # the reply may depend on a call back to this thread's own service
                return handle.wait(timeout)
        except PeerLost:
            self.unclaimed.losses_told += 1
            raise

    def read(self, reply: "Envelope", what: str, attach: "Attach | None" = None) -> Any:
        try:
            value = reply.open(attach)
        except MismatchError as error:
            raise MismatchError(f"cannot take the result of {what} from the service {self.key!r}: {error}") from error
        return messages.read_reply(value, self.key, reply.sender.name, what)


def take_back(handle: "RequestHandle") -> None:
    """A request that has found no owner must not run later, when nobody is waiting for it."""
    with contextlib.suppress(TensorlinkError):
        handle.cancel()
