"""A rule that random runs seldom reach."""

from types import SimpleNamespace

from tensorlink._base.settings import Settings
from tensorlink._base.stats import Route
from tensorlink._protocol.core import Core
from tensorlink._protocol.frames import MESSAGE, NO_ANSWER
from tensorlink._protocol.mailboxes import Message, Receive
from tensorlink_server.wire.protocol import MemberInfo

from .simulation.hosts import Payload


def test_an_old_gap_does_not_count_as_the_report_of_a_later_loss():
    core = Core(Settings("g", "r", 1, (), None, False, 1, 1e9, None, None), "server", lambda _, payload: payload)
    ghost, sender = (MemberInfo(name.encode(), name, "address", (), False, b"t") for name in ("ghost", "sender"))

    def step(action, *arguments):
        return core.step(0.0, action, arguments)

    def send_and_break(number):
        peer = core.new_peer(sender, SimpleNamespace(route=Route(None)))
        step(Core.on_link, peer)
        step(Core.on_frame, peer, (MESSAGE, (), "k", number, NO_ANSWER, b""), Payload(number))
        step(Core.on_link_broken, peer, "broke")

    def receive():
        step(Core.receive, call := Receive("k"))
        if not isinstance(message := call.peek(), Message):
            return step(Core.collect_error, call).peer
        step(Core.take, call, None)
        return message.payload.content

    step(Core.receive, first := Receive("k"))
    step(Core.abandon, first)
    for _ in range(2):  # stale news brings it back, which leaves a gap, and then it is lost again
        step(Core.on_notice, ("sender", "k", ghost))
        step(Core.on_notice, ("left", ghost.id, ghost.name, "died"))
    send_and_break(1)
    assert receive() == "ghost"
    send_and_break(3)
    assert [receive(), receive(), receive()] == [1, "sender", 3]
