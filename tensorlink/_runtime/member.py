"""One running member of a group. It feeds the protocol with calls and news, and carries out the effects."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakSet

from tensorlink_server.wire.addresses import Address
from tensorlink_server.wire.auth import Curve
from tensorlink_server.wire.protocol import MemberInfo
from tensorlink_server.wire.protocol import Message as Notice

from .._base.errors import Aborted, TensorlinkError, describe_failure, log
from .._base.settings import Settings
from .._gpu.transport import DeviceTransport
from .._loop.loop import TICK, Loop
from .._loop.shield import shielded
from .._memory.payload import EMPTY, Payload
from .._protocol import effects
from .._protocol.core import Core
from .._protocol.gradients import OwedGradient
from .._protocol.mailboxes import Mailbox, Message, Receive
from .._protocol.peer import Peer
from .._transports.base import Frame, Link
from .._transports.connector import Connector
from .._transports.table import usable
from .._values.capture import INLINE_BYTES
from .._values.layout import layout_of
from .permits import PermitIssuer
from .server_link import ServerLink
from .status_relay import status_relay
from .waits import Waits

A = TypeVarTuple("A")
R = TypeVar("R")

_HANDSHAKE_SECONDS = 2.0
# An exception drops values as it unwinds. This pause lets its text reach the sender first, not "no gradient".
_DROP_DELAY = 0.02


class Member:
    """Unless it says otherwise, a method here must be run through `call`, which takes the lock."""

    def __init__(self, settings: Settings, server: Address, security: Curve | None) -> None:
        self._devices = DeviceTransport(settings)
        self.cuda = self._devices.cuda
        self.settings = settings = replace(settings, transports=usable(settings.transports, self._devices.obstacle))
        self.server_address, self._security = server, security
        self._core = Core(settings, str(server), layout_of)
        self._effects, self._shortcuts = self._core.effects, self._core.shortcuts
        self._is_carrying_out = False
        self._adopted: WeakSet[Link] = WeakSet()
        self._dropped: deque[OwedGradient] = deque()
        self._loop = loop = Loop(settings.name, self._book)
        self._journal, self.permits = loop.journal, PermitIssuer(loop, self._core)
        try:
            self._connector = Connector(loop, settings, self)
            self._server = ServerLink(loop, settings, server, security, self)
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
        self.next_number = self._core.next_number
        self.steady_peer, self.steady_mailbox = self._shortcuts.steady_peer, self._shortcuts.steady_mailbox
        self.wait, self.wait_briefly, self.wait_async = self._waits.wait, self._waits.briefly, self._waits.wait_async

    @property
    def is_running(self) -> bool:
        """Whether calls are taken. Needs no lock."""
        return self._loop.halted is None

    @property
    def is_inherited(self) -> bool:
        """Whether it belongs to the process that forked this one. Needs no lock."""
        return self._loop.forked

    def step(self, action: Callable[[Core, *A], R], *arguments: *A) -> R:
        """Run a method of the protocol's `Core`, and carry out its effects."""
        if self._loop.is_locked_out():
            return self._loop.call(self.step, action, *arguments)
        if self._journal:  # an exception has kept the loop from seeing to it
            self._book()
        return self._step(action, arguments)

    def _step(self, action: Callable[..., R], arguments: tuple[Any, ...]) -> R:
        if self._is_carrying_out:  # an effect has led here, and the new ones take their place in the queue
            return self._core.step(monotonic(), action, arguments)
        try:
            result = self._core.step(monotonic(), action, arguments)
            if self._effects:
                self._carry_out()
            return result
        except BaseException as error:
            self._recover(error)
            raise

    def read(self, question: Callable[[Core, *A], R], *arguments: *A) -> R:
        """Ask the protocol's `Core` something that changes nothing."""
        return question(self._core, *arguments)

    def send_at_once(self, peer: Peer, key: str, layout: bytes, payload: Payload, nbytes: int) -> bool:
        """The fast path of a send, to a peer that `steady_peer` has just named. False if it does not apply."""
        if self._effects or self._loop.halted is not None:
            return False
        link: Any = peer.link
        try:
            frame = self._shortcuts.frame_for(peer, key, layout)
            link.send(frame, payload)
            self._shortcuts.sent(peer, frame, payload.size, nbytes, payload.device)
        except BaseException as error:
            link.break_off(_cut_off_by(error))
            raise
        return True

    def take_at_once(self, receive: Receive, box: Mailbox, deadline: float) -> Message | None:
        """The fast path of a receive, which waits until `deadline` at most. None if it does not apply."""
        loop = self._loop
        if loop.halted is not None:
            return None
        while not box.messages:
            loop.sleep(deadline)
            if not box.messages and (not box.senders or monotonic() >= deadline):
                return None
        message = self._shortcuts.take(receive)
        if message is None:
            return None
        link: Any = message.peer.link
        if message.payload.inline is None or message.layout.nbytes > INLINE_BYTES:
            loop.defer(partial(self._hurry, message.peer))
        elif box.messages and (channel := link.channel_to_read()):
            channel.taken += 1  # else the background thread would keep the mailbox full, and the accelerator idle
        return message

    def finish_sending(self, link: Link) -> None:
        """Return only when the link no longer reads the memory that a payload has borrowed."""
        while link.send_more():
            self._loop.give_way()

    def step_soon(self, action: Callable[[Core, *A], object], *arguments: *A) -> None:
        """For finalizers. It needs no lock, and comes before any later call."""
        self._loop.post_urgently(partial(self.step, action, *arguments))

    def decline_soon(self, owed: OwedGradient) -> None:
        """For the finalizer of a received value. Needs no lock."""
        self._dropped.append(owed)
        self._loop.post(lambda: self._loop.call_later(_DROP_DELAY, self.decline_dropped))

    def decline_dropped(self) -> None:
        while self._dropped:
            self.step(Core.decline, self._dropped[0])
            self._dropped.popleft()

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
        return status_relay.command(self, self.server_address, self._security)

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
        self.permits.forget()
        self._core.step(monotonic(), Core.release)

    def close_in_child(self) -> None:
        """After a fork. Needs no lock."""
        self._loop.close_in_child()
        self.default_pool.close_in_child()
        for link in self._links():
            link.close_in_child()

    # News from the server's link and the connector.

    def on_server_found(self, interface: str) -> None:
        self.step(Core.on_server_found, self._connector.listen(interface))

    def on_join_answered(self) -> None:
        self.step(Core.on_join_answered)

    def on_notice(self, notice: Notice) -> None:
        self.step(Core.on_notice, notice)

    def on_server_lost(self) -> None:
        self.step(Core.on_server_lost)

    def is_linked(self, member: bytes) -> bool:
        return self._core.is_linked(member)

    @shielded
    def on_link(self, other: MemberInfo, link: Link) -> None:
        if link not in self._adopted:  # a task that is interrupted as it ends is run again
            self._adopted.add(link)
            log.debug("%r reaches %r by %s", self.settings.name, other.name, link.route.transport)
            link = self._devices.wrap(self._loop, link, self._connector.info, other)
            peer = self._core.new_peer(other, link)
            link.start(partial(self._on_frame, peer), lambda cause: self.step(Core.on_link_broken, peer, cause))
            self.step(Core.on_link, peer)

    def on_unreachable(self, other: MemberInfo, cause: str) -> None:
        self.step(Core.on_unreachable, other, cause)

    def _on_frame(self, peer: Peer, frame: Frame, payload: Payload) -> None:
        if not self._shortcuts.deliver(peer, frame, payload):
            self.step(Core.on_frame, peer, frame, payload)

    def _book(self) -> None:
        self._step(Core.book, (self._journal,))

    def _hurry(self, peer: Peer) -> None:
        if peer.receipts:  # else they have gone with a reply
            self.step(Core.hurry, peer)

    def _links(self) -> list[Any]:
        return [peer.link for peer in self._core.peers]

    @shielded
    def _tick(self) -> None:
        for link in self._links():
            link.tidy()
        self.permits.forget()
        self._server.tidy()
        self._connector.trim()
        self.step(Core.on_tick)
        self._waits.report()
        self._loop.call_later(TICK, self._tick)

    def _carry_out(self) -> None:
        """An effect leaves the queue only after it is done. All but `Transmit` can be done twice."""
        queue = self._effects
        self._is_carrying_out = True
        while queue:
            effect = queue[0]
            if type(effect) is effects.Transmit:
                effect.link.send(effect.frame, effect.payload or EMPTY)
            elif type(effect) is effects.Tell:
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
            queue.popleft()
        self._is_carrying_out = False

    def _carry_out_rare(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Connect():
                self._connector.connect(effect.other, effect.as_sender)
            case effects.StopConnecting():
                self._connector.cancel(effect.member)
            case effects.CloseLink():
                effect.link.close()
            case effects.Abort(text):
                self._server.stop_rejoining()
                self._loop.halt(lambda: Aborted(text))
            case effects.Log():
                log.warning("%s", effect.text)

    def _recover(self, error: BaseException) -> None:
        """After an exception among the effects. A frame may be half sent, so its link cannot go on."""
        was_carrying_out, self._is_carrying_out = self._is_carrying_out, False
        if self._effects:
            self._loop.post(lambda: self.step(Core.on_tick))  # any step carries out what is left
            if isinstance(effect := self._effects[0], effects.Transmit):
                if was_carrying_out:
                    effect.link.break_off(_cut_off_by(error))
                else:
                    self._carry_out()  # now, while the memory that a payload has borrowed is still as it was


def _cut_off_by(error: BaseException) -> str:
    return f"was cut off, because writing to it {describe_failure(error)}"
