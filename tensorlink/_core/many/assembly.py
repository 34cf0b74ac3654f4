"""One version on its way to a reader, which asks each holder for what it wants of that holder's part.

The reader's *order* says what that is, and takes what comes. It passes through, as a payload does.
"""

from typing import Any

from tensorlink_server.wire.protocol import ProtocolError

from ..._base.limits import MAX_PAYLOAD_BYTES
from ..frames import WANT
from ..peer import Peer
from ..server import Server
from ..step import Step
from .publications import Holder
from .relay import Download, Relay


class Assembly:
    def __init__(self, step: Step, key: str, name: bytes, layout: Any, holders: list[Holder], order: Any) -> None:
        self.name = name
        self.layout = layout
        self.order = order
        self.missing: dict[int, int] = {step.next_number(): part for part in order.requests}  # by ask
        self._unasked = dict.fromkeys(self.missing)
        self._step = step
        self._key = key
        self._holders = holders

    def holder_of(self, ask: int) -> Holder:
        return self._holders[self.missing[ask]]

    def needed(self, member: bytes) -> Holder | None:
        return next((holder for holder in map(self.holder_of, self.missing) if holder.id == member), None)

    def expects_offers(self, relay: Relay) -> bool:
        return len(self.missing) > len(relay.incoming)

    def ask(self, peer_of: dict[bytes, Peer]) -> None:
        """Ask the holders to which there is a link."""
        for ask in list(self._unasked):
            holder = self.holder_of(ask)
            if peer := peer_of.get(holder.id):
                del self._unasked[ask]
                peer.say(WANT, self._key, ask, holder.ticket, self.order.requests[self.missing[ask]])

    def meet(self, server: Server) -> None:
        """Have links made to the others."""
        for ask in self._unasked:
            server.tell("meet", self._key, self.holder_of(ask).id)

    def download(self, holder: Peer, ask: int, name: bytes, length: int, size: int) -> Download:
        if not 0 < length <= size <= 2 * MAX_PAYLOAD_BYTES:
            raise ProtocolError(f"an offer of {size} bytes")
        return Download(holder, ask, name, length, self.order.staging(size), self._step.now)

    def add(self, ask: int, payload: Any, is_whole: bool) -> None:
        self.order.add(self.missing[ask], payload, is_whole)
        del self.missing[ask]
