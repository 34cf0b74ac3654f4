"""Issues the accelerator's permits, on the protocol's terms.

It takes no lock, since that would end the other permits. Instead it notes the era before it reads anything, so a permit
that was overtaken by a step never holds.
"""

from typing import TYPE_CHECKING, Any, TypeVar

from tensorlink_server.wire.protocol import pack

from .. import _accelerator
from .._loop.loop import Loop
from .._protocol.core import Core
from .._protocol.permits import ReceiveTerms, SendTerms

if TYPE_CHECKING:
    from .._accelerator.native import Permit, Ring

Terms = TypeVar("Terms", SendTerms, ReceiveTerms)

_PATIENCE = 150e-6  # a longer wait is the loop's, which also watches the other links
_WORTH_BOOKING = 200  # entries; below the accelerator's limits, at which permits stop holding


class PermitIssuer:
    def __init__(self, loop: Loop, core: Core) -> None:
        self.outgoing: dict[str, Permit[SendTerms]] = {}
        self.incoming: dict[str, Permit[ReceiveTerms]] = {}
        self.patience = 0.0
        self._loop = loop
        self._core = core

    def to_send(self, key: str) -> "Permit[SendTerms] | None":
        era = self._era()
        terms = self._core.permits.to_send(key) if era is not None else None
        if era is None or terms is None:
            return None
        link: Any = terms.peer.link
        return self._issue(self.outgoing, era, link.ring_to_write(), terms, terms.credit)

    def to_receive(self, key: str) -> "Permit[ReceiveTerms] | None":
        era = self._era()
        terms = self._core.permits.to_receive(key) if era is not None else None
        if era is None or terms is None:
            return None
        link: Any = terms.peer.link
        spinner = self._loop.spinner
        self.patience = _PATIENCE if spinner and spinner.is_promising() else 0.0
        return self._issue(self.incoming, era, link.ring_to_read(), terms, 0)

    def forget(self) -> None:
        """Under the lock, when none holds."""
        self.outgoing.clear()
        self.incoming.clear()

    def _era(self) -> int | None:
        loop = self._loop
        if loop.gate is None or not loop.rings or loop.is_inside():
            return None
        if len(loop.journal) >= _WORTH_BOOKING:
            loop.call(bool)  # taking the lock books it
        era = loop.gate.era
        return era if loop.halted is None and not self._core.effects else None

    def _issue(
        self, table: "dict[str, Permit[Terms]]", era: int, ring: "Ring | None", terms: Terms, credit: float
    ) -> "Permit[Terms] | None":
        if ring is None or self._loop.gate is None:
            return None
        packed_key, receipts = pack(terms.key), terms.peer.receipts
        table[terms.key] = permit = _accelerator.native.Permit(
            self._loop.gate, era, ring, packed_key, receipts, terms, credit
        )
        return permit
