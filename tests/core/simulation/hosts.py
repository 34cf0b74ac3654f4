"""The server and the members: real cores, driven as the runtime drives them."""

import itertools
from functools import partial
from typing import NamedTuple

from tensorlink._base.settings import Settings
from tensorlink._channel import MESSAGE, Ledger
from tensorlink._core import effects
from tensorlink._core.core import Core
from tensorlink_server.matching import Matcher
from tensorlink_server.wire.protocol import MemberInfo, pack, unpack

from .network import PEER_TIMEOUT, Host, connect

TICK = 0.25
RETRY = 0.1
ACK_DELAY = 0.004


class Payload(NamedTuple):
    """Carries any object."""

    content: object
    size: int = 100
    inline: bytes | None = b""
    device: None = None

    def keep(self):
        pass


class Layout(NamedTuple):
    size: int = 100
    nbytes: int = 100
    has_cuda: bool = False


def new_ledger(on_owing):
    ledger = Ledger()
    ledger.parse_layout, ledger.check_payload, ledger.on_owing = lambda _: Layout(), lambda *_: None, on_owing
    return ledger


class Server(Host):
    def __init__(self, world):
        super().__init__(world)
        self.matcher = Matcher(lambda: world.now)
        self._connections = {}
        self._numbers = itertools.count()

    def accept(self, end):
        name = str(next(self._numbers)).encode()
        self._connections[name] = end
        end.on_data = lambda data: self._send(self.matcher.handle(name, unpack(data)))
        end.on_end = lambda: self._send(self.matcher.disconnect(name, "died, or lost its connection"))

    def _send(self, outgoing):
        for name, message in outgoing:
            self._connections[name].send(pack(message))


class Member(Host):
    def __init__(self, cluster, name, number, max_pending_bytes, **options):
        super().__init__(cluster.world)
        self.label = f"{name}#{number}"
        self.info = MemberInfo(self.label.encode(), name, "address", ("simulated",), False, b"ticket")
        settings = Settings("group", name, 1e9, (), None, False, PEER_TIMEOUT, max_pending_bytes, None, None, **options)
        self.ledger = new_ledger(partial(self.after, ACK_DELAY, self.step, Core.send_acks))
        self.core = Core(settings, "server", self.ledger)
        self.server_end = None
        self._cluster = cluster
        self._dialling = {}  # for each member that it is dialling, the time at which it began
        self._find_server()
        self._tick()

    def step(self, action, *arguments):
        result = self._cluster.run_step(self, action, arguments)
        while self.core.effects:
            self._carry_out(self.core.effects.popleft())
        return result

    def _on_frame(self, peer, frame, payload):
        if frame[0] == MESSAGE and peer.is_open:
            payload.content.arrived, payload.content.link = True, peer.link.other
        self.step(Core.on_frame, peer, frame, payload)

    def _carry_out(self, effect):
        match effect:
            case effects.Tell():
                self.server_end.send(pack(effect.message))
            case effects.Notify():
                for callback in list(effect.callbacks):
                    callback(effect.operation)
            case effects.Later():
                self.after(effect.delay, self.step, Core.on_timer, effect.action)
            case effects.Connect(other, as_sender=True) if other.id not in self._dialling:
                self._dialling[other.id] = began = self.world.now
                self.after(self.world.latency(), self._dial, other, began)
            case effects.StopConnecting():
                self._dialling.pop(effect.member, None)
            case effects.CloseLink():
                effect.link.close()
            case effects.ReportDeath():
                effect.link.on_reported_dead()

    def _tick(self):
        self.step(Core.on_tick)
        self.after(TICK, self._tick)

    def _find_server(self):
        server = self._cluster.server
        if not server.alive:
            self.after(RETRY, self._find_server)
        elif not self.core._links.leaving:
            self.server_end, theirs = connect(self, server)
            server.accept(theirs)
            self.server_end.on_data = self._on_notice
            self.server_end.on_end = self._on_server_lost
            self.step(Core.on_server_found, self.info)

    def _on_notice(self, data):
        notice = unpack(data)
        if notice != ("welcome",):
            self.step(Core.on_notice, notice)

    def _on_server_lost(self):
        self.step(Core.on_server_lost)
        self.after(RETRY, self._find_server)

    def _dial(self, info, began):
        if self._dialling.get(info.id) != began:
            return
        ours, theirs = connect(self, other := self._cluster.members[info.id])
        ours.on_data = partial(self._on_welcome, info, ours)
        ours.on_end = partial(self._retry, info, began)
        theirs.on_data = partial(other._on_hello, self.info, theirs)
        theirs.on_end = lambda: None
        ours.send()
        if not other.alive:
            theirs.close()

    def _retry(self, info, began):
        if self._dialling.get(info.id) != began:
            return
        # A harmless run has cuts that are longer than this timeout.
        if self.world.now - max(began, self.cut_until, self._cluster.members[info.id].cut_until) < PEER_TIMEOUT:
            self.after(RETRY, self._dial, info, began)
        else:
            del self._dialling[info.id]
            self.step(Core.on_unreachable, info, "cannot be reached")

    def _on_hello(self, info, end):
        """A pair has one link. If both dial at once, the lower id's call goes through."""
        loses_race = info.id in self._dialling and info.id > self.info.id
        if self.core._links.leaving or self.core.is_linked(info.id) or loses_race:
            end.close()
        else:
            end.send()
            self._on_link(info, end)

    def _on_welcome(self, info, end):
        if info.id in self._dialling:
            self._on_link(info, end)
        else:
            end.close()

    def _on_link(self, info, end):
        self._dialling.pop(info.id, None)
        peer = self.core.new_peer(info, end)
        end.on_data, end.awaits_obituary = partial(self._on_frame, peer), True
        end.on_end = partial(self.step, Core.on_link_broken, peer, "died, or the connection to it broke")
        self.step(Core.on_link, peer)
