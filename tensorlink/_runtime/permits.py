"""Issues the accelerator's permits, on the protocol's terms.

It reads the terms without the lock, since taking that would end the other permits. Instead it notes the era first, so a
permit that was overtaken by a step never holds.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from tensorlink_server.wire.protocol import pack

from .. import _accelerator
from .._base.limits import LENT_FROM_BYTES
from .._loop.loop import Loop
from .._protocol.core import Core
from .._protocol.permits import ReceiveTerms, SendTerms

if TYPE_CHECKING:
    from .._accelerator.native import Gate, Permit

Terms = TypeVar("Terms", SendTerms, ReceiveTerms)

# A longer wait is the loop's, which also watches the other links.
_PATIENCE, _PATIENCE_OVER_TCP, _PATIENCE_ASLEEP = 150e-6, 600e-6, 3e-3


class PermitIssuer:
    def __init__(self, loop: Loop, core: Core) -> None:
        self.outgoing: dict[str, Permit[SendTerms]] = {}
        self.incoming: dict[str, Permit[ReceiveTerms]] = {}
        self._loop = loop
        self._core = core

    def to_send(self, key: str) -> "Permit[SendTerms] | None":
        return self._renew(self.outgoing, self._core.permits.to_send, key)

    def to_receive(self, key: str) -> "Permit[ReceiveTerms] | None":
        permit = self._renew(self.incoming, self._core.permits.to_receive, key)
        if permit is not None:
            permit.terms.patience = self._patience_for(permit.terms)
        return permit

    def forget(self) -> None:
        """Under the lock, when none holds."""
        self.outgoing.clear()
        self.incoming.clear()

    def _patience_for(self, terms: ReceiveTerms) -> float:
        spinner, crosses_network = self._loop.spinner, terms.peer.link.route.crosses_network
        if crosses_network and terms.hint.size >= LENT_FROM_BYTES:
            return _PATIENCE_ASLEEP
        if spinner is None or not spinner.is_promising():
            return 0.0
        return _PATIENCE_OVER_TCP if crosses_network else _PATIENCE

    def _renew(
        self, table: "dict[str, Permit[Terms]]", find_terms: Callable[[str], Terms | None], key: str
    ) -> "Permit[Terms] | None":
        loop = self._loop
        if loop.gate is None or not loop.links:
            return None
        permit = self._issue(loop.gate, find_terms, key)
        if permit is not None and not permit.holds:
            loop.call(bool)  # waits for the lock, and books a full journal
            permit = self._issue(loop.gate, find_terms, key)
        if permit is not None:
            table[key] = permit
        return permit

    def _issue(self, gate: "Gate", find_terms: Callable[[str], Terms | None], key: str) -> "Permit[Terms] | None":
        era, terms = gate.era, find_terms(key)
        if terms is None or self._loop.halted is not None or self._loop.is_inside() or self._core.effects:
            return None
        link: Any = terms.peer.link
        if isinstance(terms, SendTerms):
            channel, credit = link.channel_to_write(), terms.credit
        else:
            channel, credit = link.channel_to_read(), 0
        if channel is None:
            return None
        return _accelerator.native.Permit(gate, era, channel, pack(key), terms.peer.receipts, terms, credit)
