"""The part of a program that publishes on its own key, and reads the others'."""

from dataclasses import dataclass

from tensorlink._channel import Message
from tensorlink._core.core import Core
from tensorlink._core.mailboxes import Receive
from tensorlink._core.many.relay import CHUNK_BYTES
from tensorlink_server.wire.protocol import PUBLISHED

from .checker import require
from .hosts import Payload

SIZES = [100, 3 * CHUNK_BYTES, 5 * CHUNK_BYTES + 1]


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
        self._program = program
        self._member = program.member
        self._cluster = cluster
        self._random = cluster.world.random
        self._last = {}  # the number of the last version that it has had, by publisher

    def publish(self):
        number = self.newest.number + 1 if self.newest else 1
        version = self.newest = Version(self._program.label, number, self._random.choice(SIZES))
        self._member.step(Core.publish, self.key, b"layout", Payload(version, version.size), version.size)
        self._cluster.newest[self.key] = version

    def read_somewhere(self):
        if self.calls and self._random.random() < 0.2:
            call = self._random.choice(list(self.calls))
            self._member.step(Core.abandon, call)
            self._program.waits.pop(call, None)
            del self.calls[call]
        elif len(self.calls) < 4:
            self._read(self._random.choice(self._cluster.published_keys(except_of=self._program.name)))

    def catch_up(self):
        if self.key not in self._member.core._many.publications.by_key:  # a dead predecessor may have held the key
            self.publish()
        for key in self._cluster.published_keys(except_of=self._program.name):
            if not any(call.key == key for call in self.calls):
                self._read(key)

    def missing(self):
        newest = map(self._cluster.newest.get, self._cluster.published_keys(except_of=self._program.name))
        return [each for each in newest if each is None or self._last.get(each.publisher) != each.number]

    def _read(self, key):
        call = Receive(key)
        call.kind = PUBLISHED
        self._member.step(Core.receive, call)
        self.calls[call] = self._cluster.newest.get(key)
        self._program.wait(call, self._on_ready)

    def _on_ready(self, call):
        message = call.peek()
        if not isinstance(message, Message):
            self._program.collect_error(call)
            del self.calls[call]
            return
        self._member.step(Core.take, call, message, None)
        if self._random.random() < 0.1:  # an interrupt, and another try
            self._member.step(Core.put_back, call)
            self._program.wait(call, self._on_ready)
            return
        version, then = message.payload.content, self.calls.pop(call)
        reader = self._program.label
        require(message.payload.size == version.size, "whole versions", f"{reader} got part of {version}")
        require(version.number > self._last.get(version.publisher, 0), "newest version", f"{reader} got {version} late")
        self._last[version.publisher] = version.number
        if then and then.publisher == version.publisher and message.peer.departure is None:
            require(version.number >= then.number, "newest version", f"{reader} got {version} after {then} was out")
        self._cluster.count("versions")
