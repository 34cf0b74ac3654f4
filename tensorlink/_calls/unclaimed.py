"""The failures of requests whose handles have been dropped. A later call raises them, or else `close`."""

import copy
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from .._base.errors import PeerLost, TensorlinkError
from .._base.finalizers import Task, together
from .._core.core import Core
from .._core.sends import Slot
from .._runtime.member import Member
from .building import build
from .expectations import Expectations

Judge = Callable[[Any, str], object]  # gets a reply's value and its sender's name, and raises if it is a failure

_PLAIN = Expectations(None, None, None, None, None, plain=True)  # which runs none of the program's code


class Unclaimed:
    """Those of one maker of requests. A reply that holds a tensor is no failure."""

    def __init__(self) -> None:
        self.losses_told = 0  # each `PeerLost` that the program gets also speaks for the requests made before it
        self.members: dict[Member, None] = {}  # empty while there is nothing to ask
        self._slots: dict[Slot, object] = {}  # those without a reply yet, each of which keeps the client open
        self._failures: deque[tuple[TensorlinkError, int]] = deque()

    def finalizer(self, member: Member, slot: Slot, judge: Judge) -> Task:
        """A built-in for the moment at which the handle is dropped."""
        adopt = partial(self._adopt, member, slot, judge, self.losses_told, member.hold())
        return together(partial(self.members.setdefault, member), member.soon(adopt))

    def raise_failure(self) -> None:
        for member in list(self.members):
            if (failure := member.call(self._poll, member)) is not None:
                raise failure

    def pending(self) -> list[Slot]:
        """Needs the lock."""
        return list(self._slots)

    def take_failure(self) -> TensorlinkError | None:
        """Needs the lock."""
        while self._failures:
            failure, losses_told = self._failures.popleft()
            if not isinstance(failure, PeerLost) or losses_told == self.losses_told:
                self.losses_told += isinstance(failure, PeerLost)
                failure.add_note("That was an earlier icall(), whose handle was dropped without a wait().")
                return failure
        return None

    def _poll(self, member: Member) -> TensorlinkError | None:
        if self._slots and member.is_running:
            member.poll()
        self.members.clear()  # first, since another thread may drop a handle at any moment
        failure = self.take_failure()
        if self._slots or self._failures:
            self.members[member] = None
        else:
            member.unclaimed.pop(self, None)
        return failure

    def _adopt(self, member: Member, slot: Slot, judge: Judge, losses_told: int, hold: object) -> None:
        self._slots[slot], self.members[member], member.unclaimed[self] = hold, None, None
        settle = partial(self._settle, member, judge, losses_told)
        if slot.done:
            settle(slot)
        else:
            slot.callbacks.append(settle)

    def _settle(self, member: Member, judge: Judge, losses_told: int, slot: Slot) -> None:
        if slot not in self._slots:
            return
        try:
            _check(member, slot, judge)
        except TensorlinkError as failure:
            self._failures.append((copy.copy(failure), losses_told))  # without its traceback, which holds the reply
        del self._slots[slot]
        slot.callbacks, slot.message = [], None
        if not self._slots and not self._failures:
            member.unclaimed.pop(self, None)


def _check(member: Member, slot: Slot, judge: Judge) -> None:
    if slot.send is not None and slot.send.cancelled:
        return
    if slot.error is not None:
        if slot.send is not None:
            member.step_if_running(Core.cancel_send, slot.send)  # or it would run at the key's next listener
        raise slot.error
    if (reply := slot.message) is None:
        return
    if reply.layout is None:
        raise not_serving(reply.peer.info.name, slot.box.key)
    if not reply.layout.has_tensors:
        try:
            value = build(member, reply, _PLAIN)
        except (TensorlinkError, MemoryError):  # so it is a result, which nobody wants
            return
        judge(value, reply.peer.info.name)


def not_serving(name: str, key: str) -> PeerLost:
    return PeerLost(f"{name!r} receives on {key!r}, but is not serving it now", name, clean=True)
