"""Issues the accelerator's permits, on the protocol's terms.

It reads the terms without the lock, since taking that would end the other permits. Instead it notes the era first, so a
permit that was overtaken by a step never holds.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from tensorlink_server.wire.protocol import pack

from .. import _accelerator
from .._loop.loop import Loop
from .._protocol.core import Core
from .._protocol.permits import ReceiveTerms, SendTerms

if TYPE_CHECKING:
    from .._accelerator.native import Gate, Permit

Terms = TypeVar("Terms", SendTerms, ReceiveTerms)

_PATIENCE = 150e-6  # a longer wait is the loop's, which also watches the other links


class PermitIssuer:
    def __init__(self, loop: Loop, core: Core) -> None:
        self.outgoing: dict[str, Permit[SendTerms]] = {}
        self.incoming: dict[str, Permit[ReceiveTerms]] = {}
        self.patience = 0.0  # how long a receive may spin
        self._loop = loop
        self._core = core

    def to_send(self, key: str) -> "Permit[SendTerms] | None":
        return self._renew(self.outgoing, self._core.permits.to_send, key)

    def to_receive(self, key: str) -> "Permit[ReceiveTerms] | None":
        permit = self._renew(self.incoming, self._core.permits.to_receive, key)
        if permit is not None:
            spinner = self._loop.spinner
            self.patience = _PATIENCE if spinner and spinner.is_promising() else 0.0
        return permit

    def forget(self) -> None:
        """Under the lock, when none holds."""
        self.outgoing.clear()
        self.incoming.clear()

    def _renew(
        self, table: "dict[str, Permit[Terms]]", find_terms: Callable[[str], Terms | None], key: str
    ) -> "Permit[Terms] | None":
        loop = self._loop
        if loop.gate is None or not loop.rings:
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
            ring, credit = link.ring_to_write(), terms.credit
        else:
            ring, credit = link.ring_to_read(), 0
        if ring is None:
            return None
        return _accelerator.native.Permit(gate, era, ring, pack(key), terms.peer.receipts, terms, credit)
