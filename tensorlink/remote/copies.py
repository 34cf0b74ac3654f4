"""Deep copies of a `RemoteModule`. They share the owner's weights, so each may be used only until those change.

For that a copy has a *pin*, under which the owner notes how the weights were. The one that steps takes them over: it
loses its pin, and all the others get one.
"""

import contextlib
from weakref import WeakSet

from .._base.errors import TensorlinkError
from .messages import PIN
from .releases import RemoteRef
from .requester import Requester, take_back

_PATIENCE = 0.25  # the owner may not have started, and then the pin rides on the next call


class Pin:
    number = 0  # while there is none

    def __init__(self, requester: Requester, original: "Pin | None" = None) -> None:
        self._requester = requester
        self._ref: RemoteRef | None = None
        self._family: WeakSet[Pin] = WeakSet() if original is None else original._family
        self.unsent: dict[int, None] = {} if original is None else original.unsent  # the whole family's
        self._family.add(self)
        if original is not None and original._ref is not None:
            self._ref, self.number = original._ref, original.number
        elif original is not None:
            self._set()
            self._send()

    def before_step(self) -> None:
        for other in self._family:
            if other is not self and not other.number:
                other._set()

    def after_step(self) -> None:
        self._ref, self.number = None, 0

    def confirm(self, numbers: tuple[int, ...]) -> None:
        for number in numbers:
            self.unsent.pop(number, None)

    def _set(self) -> None:
        self._ref = RemoteRef(self._requester.releases)
        self.number = self._ref.number
        self.unsent[self.number] = None

    def _send(self) -> None:
        with contextlib.suppress(TensorlinkError):
            handle = self._requester.start(self._requester.head(PIN, (), 0, (self.number,)))
            try:
                handle.wait(_PATIENCE)
            finally:
                take_back(handle)
            self.confirm((self.number,))
