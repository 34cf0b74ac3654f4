"""The receiving end of the requests on one key."""

from weakref import WeakValueDictionary

from .._base.errors import KeyConflict, PeerLost, log
from .._base.finalizers import NOTHING, Finalizer, Task, together
from .._base.keys import check_data_key
from .._channel import Message
from .._core.core import Core
from .._core.frames import FOR_REQUEST
from .._core.mailboxes import Receive
from .._core.replies import Owed
from .._runtime.lifetime import await_handover
from .._runtime.member import Member
from . import group
from .requests import Request

_listeners: "WeakValueDictionary[tuple[int, str], Listener]" = WeakValueDictionary()  # by member and key


class Listener(Finalizer):
    """`GroupClient.listen` makes it. One thread at a time may call `next`."""

    _receive: Receive | None = None  # while it is in line
    _stop_serving: Task = NOTHING  # for its finalizer

    def __init__(self, member: Member, key: str) -> None:
        self._member = member
        self._key = check_data_key(key, "a service")
        self._is_closed = False
        self._hold = member.hold()
        if member.cuda is not None:
            member.cuda.note_receive()
        await_handover(member, self._key)
        member.call(self._claim)

    def next(self, timeout: float) -> Request | None:
        """None if nothing came in time, or after `close`. Being idle is normal, so this wait is never reported."""
        member, box = self._member, self._member.mailboxes.get(self._key)
        if box is not None and not self._is_closed:
            receive = self._receive or Receive(self._key)
            if (message := box.peek(receive, timeout)) is not None and message.wants == FOR_REQUEST:
                request = Request(member, message, owed := Owed(box, message, None))
                if box.try_take(receive, message, owed):
                    self._receive, self.__del__ = None, self._stop_serving
                    return request
        return member.call(self._next, timeout)

    def close(self) -> None:
        """Refuse all requests, until the client listens on the key again."""
        if self._member.is_running:
            self._member.call(self._close)

    def _claim(self) -> None:
        member, place = self._member, (id(self._member), self._key)
        member.check()
        if earlier := _listeners.get(place):
            if not earlier._is_closed:
                raise KeyConflict(f"{member.settings.name!r} already serves {self._key!r}")
            earlier._step_out()
        _listeners[place] = self
        try:
            member.step(Core.serve, self._key, True)
            receive = self._line_up()
            group.ask(member, "members", member.settings.round_trip_timeout)  # the server answers in order
            if receive.error is not None:
                raise receive.error
        except BaseException:
            self._step_out()
            member.step_if_running(Core.serve, self._key, False)
            del _listeners[place]
            raise
        self._stop_serving = member.finalizer(Core.serve, self._key, False)
        self.__del__ = together(self.__del__, self._stop_serving)

    def _next(self, timeout: float) -> Request | None:
        member = self._member
        member.check()
        if self._is_closed:
            return None
        if self._receive is not None and self._receive.taken is not None:  # a signal came as it was taken
            self._receive = None
        receive = self._receive or self._line_up()
        if not receive.done:
            member.wait_briefly(receive, timeout)
            member.check()
        if self._is_closed or not receive.done:
            return None
        self._receive, self.__del__, message = None, self._stop_serving, receive.peek()
        if not isinstance(message, Message):
            if isinstance(error := member.step(Core.collect_error, receive), PeerLost):
                return None  # a link has broken, which its requests' sender has heard of too
            raise error
        if message.wants != FOR_REQUEST:
            member.step(Core.refuse, receive, message)
            log.warning("refused a message from %r on %r, which takes only calls", message.peer.info.name, self._key)
            return None
        member.step(Core.take, receive, message, owed := Owed(receive.box, message, None))
        return Request(member, message, owed)

    def _close(self) -> None:
        if not self._is_closed and self._member.is_running:
            self._is_closed, self._hold = True, None  # from now on, the member itself refers to this listener
            self.__del__ = self._stop_serving = NOTHING
            self._step_out()
            self._refuse()
            self._member.step(Core.serve, self._key, False)
            group.catch_up(self._member)  # so that a send which follows is not refused

    def _refuse(self, _: object = None) -> None:
        """A callback, so that it needs no thread. It ends when an ordinary message shows that the key has a new use."""
        member = self._member
        while (receive := self._receive or self._line_up()).done:
            message = receive.peek()
            if isinstance(message, Message) and message.wants == FOR_REQUEST:
                member.step(Core.take, receive, message, owed := Owed(receive.box, message, None))
                member.step(Core.decline, owed)
            elif isinstance(message, Message) or not isinstance(member.step(Core.collect_error, receive), PeerLost):
                self._step_out()
                return
            self._receive = None
        receive.callbacks[:] = [self._refuse]

    def _line_up(self) -> Receive:
        receive = Receive(self._key)
        self._member.step(Core.receive, receive)
        self.__del__ = together(self._member.finalizer(_leave_line, receive), self._stop_serving)
        self._receive = receive
        return receive

    def _step_out(self) -> None:
        receive, self._receive = self._receive, None
        if receive is not None and self._member.is_running:
            if self._refuse in receive.callbacks:
                receive.callbacks.remove(self._refuse)
            self._member.step(_leave_line, receive)


def _leave_line(core: Core, receive: Receive) -> None:
    if receive.in_line:
        core.abandon(receive)
