"""The part of a program that publishes on its own key and as a rank, and reads the others' values."""

from dataclasses import dataclass

from tensorlink._base.limits import CHUNK_BYTES
from tensorlink._channel import Message
from tensorlink._core.core import Core
from tensorlink._core.mailboxes import Receive
from tensorlink._core.many.publications import Value
from tensorlink_server.wire.protocol import PUBLISHED

from .checker import require
from .hosts import Payload
from .parts import Part, Wish

SIZES = [100, 3 * CHUNK_BYTES, 5 * CHUNK_BYTES + 1]
SHARDED, RANKS = "sharded/weights", "ab"
WISHES = [Wish(b""), Wish(b""), Wish(b"left"), Wish(b"right", is_collective=True), Wish(b"delta")]


@dataclass(eq=False)
class Version:
    publisher: str
    number: int
    size: int


class Versions:
    def __init__(self, cluster, program):
        self.key = f"{program.name}/weights"
        self.newest = None
        self.calls = {}  # each with the newest version of any publisher when it began
        self.round = None
        self._program = program
        self._member = program.member
        self._cluster = cluster
        self._random = cluster.world.random
        self._last = {}  # the number of the last version that it has had, by key and publisher

    def publish(self):
        if not self._member.core._server.own_id:  # a real client is not made before it has joined
            return
        number = self.newest.number + 1 if self.newest else 1
        version = self.newest = Version(self._program.label, number, self._random.choice(SIZES))
        self._member.step(Core.publish, self.key, _value(version, 1))
        self._cluster.newest[self.key] = version

    def publish_shards(self, job, number, patience):
        """A restarted rank restarts the `job`, as under torchrun."""
        if not self._member.core._server.own_id:
            return
        if self.round is not None:
            self._member.step(Core.withdraw_vote, self.round)
        place, version = RANKS.index(self._program.name), Version(job, number, self._random.choice(SIZES))
        team = self._member.step(Core.join_team, job, SHARDED, (0, 1), place)
        if not place:
            self._member.step(Core.claim, SHARDED)
        self.round = round = self._member.step(Core.vote, team, b"%d" % number, _value(version, 2 - place))
        if not place:
            round.callbacks.append(lambda _: self._on_verdict(round, version))
            self._on_verdict(round, version)
        self._member.after(patience, self._member.step, Core.withdraw_vote, round)

    def read_somewhere(self):
        if self.calls and self._random.random() < 0.2:
            self._abandon(self._random.choice(list(self.calls)))
        elif len(self.calls) < 4:
            self.read(self._random.choice(self._cluster.published_keys(except_of=self._program.name)))

    def catch_up(self):
        if self.key not in self._member.core._many.publications.by_key:  # a dead predecessor may have held the key
            self.publish()
        for key in self._cluster.published_keys(except_of=self._program.name):
            if not any(call.key == key for call in self.calls):
                self.read(key)

    def missing(self):
        newest = {key: self._cluster.newest.get(key) for key in self._cluster.published_keys(self._program.name)}
        return [(key, each) for key, each in newest.items() if not each or self._had(key, each) != each.number]

    def pause(self):
        """Leave each key with a wish whose order would not outlive its publisher."""
        for call in list(self.calls):
            self._abandon(call)
        for key in self._cluster.published_keys(except_of=self._program.name):
            self._abandon(self.read(key, Wish(b"delta")))

    def end_blocking_calls(self):
        for call in [each for each in self.calls if each.is_taking]:
            self._abandon(call)

    def read(self, key, wish=None):
        call = Receive(key)
        call.kind, call.wish, call.is_taking = (
            PUBLISHED,
            wish or self._random.choice(WISHES),
            self._random.random() < 0.5,
        )
        self._member.step(Core.receive, call)
        self.calls[call] = self._cluster.newest.get(key)
        self._program.wait(call, self._on_ready)
        return call

    def _had(self, key, version):
        return self._last.get((key, version.publisher), 0)

    def _abandon(self, call):
        self._member.step(Core.abandon, call)
        self._program.waits.pop(call, None)
        del self.calls[call]

    def _on_verdict(self, round, version):
        if round.is_unanimous:
            self._cluster.newest[SHARDED] = version

    def _on_ready(self, call):
        message, reader = call.peek(), self._program.label
        if not isinstance(message, Message):
            self._program.collect_error(call)
            del self.calls[call]
            return
        order, is_there = message.payload, message.peer.departure is None
        require(order.serves(call.wish) or not is_there, "own slices", f"{reader} got {order.request} for {call.wish}")
        if is_there and call.wish.request and self._cluster.is_striking and self._random.random() < 0.2:
            self._refetch(call, message)
            return
        self._member.step(Core.take, call, message, None)
        if self._random.random() < 0.1:  # an interrupt, and another try
            self._member.step(Core.put_back, call)
            self._program.wait(call, self._on_ready)
            return
        version, then = order.contents[0], self.calls.pop(call)
        parts = [(each.publisher, each.number) for each in order.contents.values()]
        expected = [(version.publisher, version.number)] * (3 if call.key == SHARDED else 1)
        require(parts == expected, "whole versions", f"{reader} got {parts}")
        require(version.number > self._had(call.key, version), "newest version", f"{reader} got {version} late")
        self._last[call.key, version.publisher] = version.number
        if then and then.publisher == version.publisher and is_there:
            require(version.number >= then.number, "newest version", f"{reader} got {version} after {then} was out")
        self._cluster.count("sharded versions" if call.key == SHARDED else "versions")

    def _refetch(self, call, message):
        """Its `out` has changed, or another rank has that version, or one that is not to be had."""
        call.wanted = self._random.choice([b"", message.payload.name, b"gone"])
        self._member.step(Core.reconsider, call, message)
        self._program.wait(call, self._on_ready)
        self._cluster.count("fetched again")


def _value(version, parts):
    return Value(b"layout", [Part(Payload(version, version.size))] * parts, version.size)
