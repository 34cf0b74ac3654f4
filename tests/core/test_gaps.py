"""Rules that random runs seldom reach."""

from types import SimpleNamespace

import pytest

from tensorlink._base.settings import Settings
from tensorlink._base.stats import Route
from tensorlink._channel import MESSAGE, Message
from tensorlink._core.core import Core
from tensorlink._core.mailboxes import Receive
from tensorlink_server.wire.protocol import MemberInfo

from ..support.insides import frame
from .simulation.hosts import Payload, new_ledger

GHOST, SENDER = (MemberInfo(name.encode(), name, "address", (), False, b"t") for name in ("ghost", "sender"))


class Receiver:
    def __init__(self):
        settings = Settings("g", "r", 1, (), None, False, 1, 1e9, None, None)
        self._core = Core(settings, "server", new_ledger(lambda: None))

    def step(self, action, *arguments):
        return self._core.step(0.0, action, arguments)

    def hear_of_the_ghost_and_its_death(self):
        self.step(Core.on_notice, ("sender", "k", GHOST))
        self.step(Core.on_notice, ("left", GHOST.id, GHOST.name, "died"))

    def get(self, number):
        peer = self._core.new_peer(SENDER, SimpleNamespace(route=Route(None), device_route=None, wire=None))
        self.step(Core.on_link, peer)
        self.step(Core.on_frame, peer, frame(MESSAGE, 1, id=number, key=b"k", layout=b"layout"), Payload(number))
        return peer

    def lose(self, peer):
        self.step(Core.on_link_broken, peer, "broke")

    def receive(self):
        self.step(Core.receive, call := Receive("k"))
        if not isinstance(message := call.peek(), Message):
            return self.step(Core.collect_error, call).peer
        self.step(Core.take, call, message, None)
        return message.payload.content


def test_an_old_gap_does_not_count_as_the_report_of_a_later_loss():
    receiver = Receiver()
    receiver.step(Core.receive, first := Receive("k"))
    receiver.step(Core.abandon, first)
    for _ in range(2):  # stale news brings it back, which leaves a gap, and then it is lost again
        receiver.hear_of_the_ghost_and_its_death()
    receiver.lose(receiver.get(1))
    assert receiver.receive() == "ghost"
    receiver.lose(receiver.get(3))
    assert [receiver.receive() for _ in range(3)] == [1, "sender", 3]


@pytest.mark.parametrize("breaks_first", [False, True])
def test_an_error_that_is_collected_late_does_not_report_a_successors_loss(breaks_first):
    receiver = Receiver()
    receiver.step(Core.receive, failing := Receive("k"))
    failing.callbacks.append(lambda _: None)
    receiver.step(Core.watch, failing)
    receiver.hear_of_the_ghost_and_its_death()
    peer = receiver.get(1)
    if breaks_first:
        receiver.lose(peer)
    assert receiver.step(Core.collect_error, failing).peer == "ghost"
    if not breaks_first:
        receiver.lose(peer)
    receiver.get(3)
    assert [receiver.receive() for _ in range(3)] == [1, "sender", 3]
