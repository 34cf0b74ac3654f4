"""One running member of a group. It feeds the core with calls and news, and carries out the effects."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, TypeVar, TypeVarTuple

from tensorlink_server.wire.addresses import Address
from tensorlink_server.wire.auth import Secret
from tensorlink_server.wire.protocol import ControlMessage, MemberInfo, ProtocolError

from .._base.errors import Aborted, KeyConflict, TensorlinkError, describe_failure, log
from .._base.finalizers import Task, together
from .._base.settings import Settings
from .._channel import Ledger
from .._core import effects
from .._core.core import Core
from .._gpu.transport import DeviceTransport
from .._links.base import Link
from .._links.connector import Connector
from .._links.table import usable
from .._values.layout import check_payload, parse_layout
from .agenda import TICK
from .loop import Loop
from .membership import Membership
from .status_relay import status_relay
from .waits import Waits

A = TypeVarTuple("A")
R = TypeVar("R")

_HANDSHAKE_SECONDS = 2.0
_ROOM_SECONDS = 0.01  # for acks, after which the next chunks can go into memory that has been used before
_ACK_INTERVAL = 0.004  # each frame of acks wakes its sender's background thread
_ACK_INTERVAL_FOR_EACH_PEER = 0.001  # so that a member with many senders writes no more of them


class Member:
    """Unless it says otherwise, a method here must be run through `call`, which takes the lock."""

    failure: TensorlinkError | None = None  # what has ended it, if it has crashed
    loss: TensorlinkError | None = None  # what it had not delivered when it was replaced
    hold: Callable[[], object] = object  # gives what keeps it open for as long as anything refers to that

    def __init__(self, settings: Settings, server: Address, secret: Secret) -> None:
        self._devices = DeviceTransport(settings)
        self.cuda = self._devices.cuda
        self.settings = settings = replace(settings, transports=usable(settings.transports, self._devices.obstacle))
        self.server_address, self._secret = server, secret
        self.ledger = ledger = Ledger()
        ledger.parse_layout, ledger.check_payload = parse_layout, check_payload
        self._core = core = Core(settings, str(server), ledger)
        self.outboxes, self.mailboxes = core.outboxes, core.mailboxes  # whose channel methods need no lock
        self.unclaimed: dict[Any, None] = {}  # those of `_calls/unclaimed.py` that `close` must ask
        self.served = core.served
        self._effects = core.effects
        self._is_carrying_out = False
        self._acks_due_at = 0.0
        self._loop = loop = Loop(settings.name, ledger, self._on_crash)
        ledger.on_owing = partial(loop.post, self._send_acks)
        try:
            self._connector = Connector(loop, settings, self)
            self._server = Membership(loop, settings, server, secret, self)
        except BaseException:
            loop.call(loop.stop)
            loop.close()
            raise
        self._waits = Waits(self, loop, self._connector.explain_missing_link)
        self.default_pool, self.private_pool = self._connector.default_pool, self._connector.private_pool
        # Bound directly, to save a call each.
        self.call, self.unlocked, self.check, self.poll = loop.call, loop.unlocked, loop.check, loop.poll
        self.call_later, self.is_inside, self.way_out = loop.call_later, loop.is_inside, self._core.way_out
        self.before_next_call, self.run_urgent_soon = loop.before_next_call, loop.run_urgent_soon
        self._nudge = loop.nudge
        self.wait, self.wait_briefly, self.wait_async = self._waits.wait, self._waits.briefly, self._waits.wait_async
        self.shown = self._waits.shown

    @property
    def is_running(self) -> bool:
        """Whether calls are taken. Needs no lock."""
        return self._loop.halted is None

    @property
    def is_inherited(self) -> bool:
        """Whether it belongs to the process that forked this one. Needs no lock."""
        return self._loop.forked

    def is_in_group_of(self, other: "Member") -> bool:
        """Needs no lock."""
        return (self.server_address, self.settings.group) == (other.server_address, other.settings.group)

    def step(self, action: Callable[[Core, *A], R], *arguments: *A) -> R:
        """Run a method of the `Core`, and carry out its effects."""
        if self._loop.is_locked_out():
            return self._loop.call(self.step, action, *arguments)
        try:
            try:
                return self._core.step(monotonic(), action, arguments)
            finally:
                if self._effects and not self._is_carrying_out:  # else they take their place in the queue
                    self._carry_out()
        except (KeyConflict, ProtocolError):
            raise
        except BaseException as error:
            self._loop.crash(error)
            raise

    def step_if_running(self, action: Callable[[Core, *A], object], *arguments: *A) -> None:
        if self._loop.halted is None:
            self.step(action, *arguments)

    def read(self, question: Callable[[Core, *A], R], *arguments: *A) -> R:
        """Ask the `Core` something that changes nothing."""
        return question(self._core, *arguments)

    def finish_sending(self, link: Link) -> None:
        """Return only when the link no longer reads the memory that a payload has borrowed."""
        is_patient = True  # until the receiver has once been slow, since a send does not wait for that
        while link.send_more():
            self._loop.give_way()
            deadline = monotonic() + _ROOM_SECONDS * is_patient
            while link.is_ahead and not self._loop.stopped:
                self._loop.catch_up(deadline)
                if monotonic() >= deadline:
                    is_patient = not link.is_ahead and is_patient
                    break

    def finalizer(self, action: Callable[[Core, *A], object], *arguments: *A) -> Task:
        """A built-in that has this step taken soon, and before any later call. Needs no lock."""
        return self.soon(partial(self.step_if_running, action, *arguments))

    def soon(self, task: Task) -> Task:
        """The same for any work under the lock."""
        return together(partial(self.before_next_call, task), self._nudge)

    def join(self) -> None:
        server, timeout = self._server, self.settings.timeout
        patience = monotonic() + timeout + _HANDSHAKE_SECONDS
        server.connect()
        self.wait(
            [self._core.joined],
            timeout,
            grace=lambda: timeout < _HANDSHAKE_SECONDS and server.is_promising and monotonic() < patience,
        )
        if server.refusal is not None:
            raise server.refusal
        self._tick()

    def status_command(self) -> str:
        return status_relay.command(self, self.server_address, self._secret)

    def refuse_calls(self) -> None:
        self._loop.halt(lambda: TensorlinkError(f"the client {self.settings.name!r} is closed"))
        self._connector.accepting = False
        self._server.stop_rejoining()

    def shut_down(self) -> None:
        self.refuse_calls()
        status_relay.withdraw(self)
        self._loop.stop()
        for link in self._links():
            link.close()
        self._server.close()
        self._connector.close()
        self._loop.close()
        self._core.step(monotonic(), Core.release)

    def close_in_child(self) -> None:
        """After a fork. Needs no lock."""
        self._loop.close_in_child()
        self.default_pool.close_in_child()
        for link in self._links():
            link.close_in_child()

    # News from the server and the connector.

    def on_server_found(self, interface: str) -> None:
        self.step(Core.on_server_found, self._connector.listen(interface))

    def on_join_answered(self) -> None:
        self.step(Core.on_join_answered)

    def on_notice(self, notice: ControlMessage) -> None:
        self.step(Core.on_notice, notice)

    def on_server_lost(self) -> None:
        self.step(Core.on_server_lost)

    def is_linked(self, member: bytes) -> bool:
        return self._core.is_linked(member)

    def is_online(self) -> bool:
        return self._core.is_online()

    def on_link(self, other: MemberInfo, link: Link) -> None:
        log.debug("%r reaches %r by %s", self.settings.name, other.name, link.route.transport)
        link = self._devices.wrap(self._loop, link, self._connector.info, other)
        peer = self._core.new_peer(other, link)
        step: Any = self.step
        link.start(partial(step, Core.on_frame, peer), partial(step, Core.on_link_broken, peer))
        self.step(Core.on_link, peer)

    def on_unreachable(self, other: MemberInfo, cause: str) -> None:
        self.step(Core.on_unreachable, other, cause)

    def _on_crash(self, error: BaseException) -> None:
        """Nothing can be said on the strength of a half-changed state. So the peers learn of it as of a death."""
        text = f"the client {self.settings.name!r} has ended, because its own bookkeeping {describe_failure(error)}"
        log.error("%s", text, exc_info=error)
        self.failure = TensorlinkError(text)
        self._loop.halt(lambda: TensorlinkError(text))
        self._effects.clear()
        self._server.hang_up()
        for link in self._links():
            link.close()
        self._connector.stop_listening()

    def _send_acks(self) -> None:
        """Most acks leave with another frame before this. The rest go at once after a pause, and else in batches."""
        if (wait := self._acks_due_at - monotonic()) > 0:
            self._loop.call_later(wait, self._send_acks)
            return
        self._acks_due_at = monotonic() + max(_ACK_INTERVAL, _ACK_INTERVAL_FOR_EACH_PEER * len(self._core.peers))
        self.step(Core.send_acks)

    def _links(self) -> list[Any]:
        return [peer.link for peer in self._core.peers]

    def _tick(self) -> None:
        for link in self._links():
            link.tidy()
        self._server.tidy()
        self._connector.tidy()
        self.step(Core.on_tick)
        self._waits.report()
        self._loop.call_later(TICK, self._tick)

    def _carry_out(self) -> None:
        queue = self._effects
        self._is_carrying_out = True
        while queue:
            effect = queue.popleft()
            if type(effect) is effects.Tell:
                self._server.send(effect.message)
            elif type(effect) is effects.Notify:
                for callback in tuple(effect.callbacks):
                    callback(effect.operation)
            elif type(effect) is effects.Later:
                task = partial(self.step, Core.on_timer, effect.action)
                if effect.delay:
                    self._loop.call_later(effect.delay, task)
                else:
                    self._loop.defer(task)
            else:
                self._carry_out_rare(effect)
        self._is_carrying_out = False

    def _carry_out_rare(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Connect():
                self._connector.connect(effect.other, effect.as_sender)
            case effects.StopConnecting():
                self._connector.cancel(effect.member)
            case effects.CloseLink():
                effect.link.close()
            case effects.ReportDeath():
                effect.link.on_reported_dead()
            case effects.Abort(text, loss):
                self.loss = None if loss is None else Aborted(loss)
                self._server.stop_rejoining()
                self._loop.halt(lambda: Aborted(text))
            case effects.Log():
                log.warning("%s", effect.text)
