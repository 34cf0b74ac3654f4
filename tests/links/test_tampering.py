"""Between two clients sits a proxy of the test's own, which alters or records their sealed link."""

import contextlib
import io
import random
import socket
import threading

import pytest
import torch
import zmq

import tensorlink as tl
from tensorlink._links.zmq import tether
from tensorlink_server.wire.auth import OneTimePassword

from ..support.helpers import eventually, in_background
from ..support.insides import connector, peers
from ..support.proxy import Proxy, behind_proxies

NEVER = float("inf")
_GREETING_BYTES, _LONG, _COMMAND = 64, 2, 4  # of ZeroMQ's own protocol


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


# Each takes some bytes and a place in them, or whole messages.
IN_BYTES = {
    "flip": flipped,
    "drop": lambda data, at: data[:at] + data[at + 7 :],
    "repeat": lambda data, at: data[: at + 7] + data[at:],
    "reorder": lambda data, at: data[at + 1 :] + data[: at + 1],
}
IN_MESSAGES = {
    "drop": lambda earlier, message: [],
    "repeat": lambda earlier, message: [message, message],
    "bring back": lambda earlier, message: [earlier[len(earlier) // 2], message],
    "flag a further part": lambda earlier, message: [bytes([message[0] | 1]) + message[1:]],
}


def frames(read):
    """ZeroMQ's, after its greeting, each as its head and its body."""
    while flags := read(1):
        size = read(8 if flags[0] & _LONG else 1)
        yield flags + size, read(int.from_bytes(size))


class ByteProxy(Proxy):
    """A connection's budget is a function that is given the next bytes and their offset, and returns what passes."""

    def _pump(self, source, target, alter):
        offset = 0
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(alter(offset, data))
                offset += len(data)
        self.cut([source, target])


class MessageProxy(Proxy):
    """Here the function is given the earlier messages of that direction and the next one, and returns what passes."""

    def _pump(self, source, target, alter):
        earlier, left = [], _GREETING_BYTES
        with contextlib.suppress(OSError), source.makefile("rb") as incoming:
            while left and (data := incoming.read1(left)):
                target.sendall(data)
                left -= len(data)
            for head, body in frames(incoming.read):
                is_message = not head[0] & _COMMAND
                target.sendall(b"".join(alter(earlier, head + body)) if is_message else head + body)
                earlier += [head + body] * is_message
        self.cut([source, target])


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(tether, "_STUCK_SECONDS", 0.5)


def exchange(sender, receiver, rng):
    """Values and their gradients, of which one takes several records."""

    def receive():
        for value in values:
            got = receiver.recv("k")
            assert torch.equal(got, value)
            got.backward(value.detach() + 1)

    generator = torch.Generator().manual_seed(rng.randrange(1 << 32))
    sizes = rng.sample([1, 1, 1, 50, 50, 3000, 30_000, 300_000], 8)
    values = [torch.rand(size, generator=generator, requires_grad=True) for size in sizes]
    receiving = in_background(receive)
    for token, value in [(sender.send("k", value), value) for value in values]:
        token.backward()
        assert torch.equal(value.grad, value.detach() + 1)
    receiving.result()
    sender.send("k", "nothing came twice")
    assert receiver.recv("k") == "nothing came twice"


@pytest.mark.parametrize("way", IN_BYTES)
def test_altered_bytes_are_never_delivered_and_the_link_goes_on(join, way):
    rng, lock = random.Random(way), threading.Lock()
    places = [rng.randrange(*bounds) for bounds in [(700, 3000), (3000, 1_000_000), (700, 100_000), (300, 450)]]

    def alter(offset, data):
        """The first place is in a greeting."""
        with lock:
            is_due = places and offset <= places[-1] < offset + len(data)
            return IN_BYTES[way](data, places.pop() - offset) if is_due else data

    with behind_proxies(join, lambda: alter, kind=ByteProxy, encrypt=True) as (sender, receiver, network):
        while places:
            exchange(sender, receiver, rng)
            network.cut()  # since the next place may lie behind


@pytest.mark.parametrize("way", [*IN_MESSAGES, "swap"])
def test_nor_are_whole_records_that_are_out_of_place(join, way):
    rng, held = random.Random(way), {}
    places = [rng.randrange(2, 9) for _ in range(4)]

    def alter(earlier, message):
        if id(earlier) in held:
            return [message, held.pop(id(earlier))[1]]
        if len(earlier) < min(places[-1:], default=NEVER):
            return [message]
        del places[-1:]
        if way == "swap":
            held[id(earlier)] = earlier, message
        return IN_MESSAGES.get(way, IN_MESSAGES["drop"])(earlier, message)

    with behind_proxies(join, lambda: alter, kind=MessageProxy, encrypt=True) as (sender, receiver, _):
        while places:
            exchange(sender, receiver, rng)


@pytest.mark.slow
def test_a_link_on_which_no_connection_gets_a_record_through_ends(join):
    def spoil_the_large(_, message):
        return [flipped(message, 5000) if len(message) > 5000 else message]

    options = {"kind": MessageProxy, "encrypt": True, "peer_timeout": 2}
    with behind_proxies(join, lambda: spoil_the_large, **options) as (sender, receiver, _):
        sender.send("k", 1)
        assert receiver.recv("k") == 1
        sender.send("k", torch.ones(5000))
        with pytest.raises(tl.PeerLost, match="connection to it broke"):
            receiver.recv("k")


class Recorder(Proxy):
    """A connection's budget is a list, which gets what the dialler says and where it says it."""

    def _pump(self, source, target, calls):
        said = bytearray()
        if source.getsockname() == self._listener.getsockname():
            calls.append((self._target, said))
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                said += data
                target.sendall(data)
        self.cut([source, target])


def replay_bytes(address, said):
    """Returns when the listener has hung up."""
    with socket.create_connection(address, timeout=20) as sock, contextlib.suppress(ConnectionError):
        sock.sendall(said)
        while sock.recv(1 << 16):
            pass


def replay_messages(address, said, ticket):
    """On a connection that has passed ZeroMQ's handshake, as if it had been taken over. True if it is answered."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        for option, value in {zmq.LINGER: 0, zmq.RECONNECT_IVL: 60_000, **OneTimePassword(ticket).dialling()}.items():
            dealer.set(option, value)
        with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as ended:
            dealer.connect("tcp://{}:{}".format(*address))
            for head, body in frames(io.BytesIO(said[_GREETING_BYTES:]).read):
                if not head[0] & _COMMAND:
                    dealer.send(body)
            readable, _, _ = zmq.select([dealer, ended], [], [], 20)
            dealer.disable_monitor()
            assert readable
            return dealer in readable


@pytest.mark.parametrize("has_left", [False, True], ids=["the link stands", "the sender has left"])
def test_a_recorded_connection_cannot_be_replayed(join, has_left):
    calls = []
    with behind_proxies(join, lambda: calls, kind=Recorder, encrypt=True) as (sender, receiver, network):
        for number in range(3):  # the connection that made the link, and two that resumed it
            network.cut()
            sender.send("k", bytes([number]) * 2000)
            assert receiver.recv("k") == bytes([number]) * 2000
        listeners = {connector(client).info.bound: connector(client).info.ticket for client in (sender, receiver)}
        if has_left:
            del listeners[connector(sender).info.bound]
            sender.close()
            eventually(lambda: not peers(receiver))
            with pytest.raises(tl.PeerLost):
                receiver.recv("k")
        recorded = [(address, bytes(said), listeners.get("{}:{}".format(*address))) for address, said in calls]
        recorded = [each for each in recorded if each[2] and len(each[1]) > 2000]
        assert recorded
        for address, said, ticket in recorded:
            replay_bytes(address, said)
            assert not replay_messages(address, said, ticket)
        assert len(peers(receiver)) == (not has_left)
        (join("successor", transport="zmq") if has_left else sender).send("k", "new")
        eventually(lambda: peers(receiver))
        assert receiver.recv("k") == "new"
