"""The records of a link and its greetings, without sockets, and what a link keeps for a replay."""

import contextlib
import random
import struct
import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

import tensorlink as tl
from tensorlink._links import greetings
from tensorlink._links.zmq.link import ZmqLink
from tensorlink._links.zmq.stream import ACK, CHUNK, CHUNK_BYTES, END, HEAD, PACKET, RECORDS_FOR_A_KEY, Garbled, Stream
from tensorlink._links.zmq.tether import NO_ROOM
from tensorlink._memory.pool import Pool
from tensorlink_server.wire.protocol import VERSION, MemberInfo, ProtocolError, pack

from ..support.helpers import eventually
from ..support.insides import locked, peers
from ..support.proxy import behind_proxies

SECRET = b"a link's secret"
SIZES = struct.Struct("<IQ")
secrets = pytest.mark.parametrize("secret", [None, SECRET], ids=["plain", "sealed"])


def ends(secret=SECRET):
    return Stream(secret, True), Stream(secret, False)


def written(stream, body=b"body", kind=PACKET):
    return bytes(stream.write(kind, [body]))


def mutated(data, rng):
    """Never the same."""
    at, way = rng.randrange(len(data)), rng.randrange(5)
    if way < 2:
        at = at % 24 if way else at  # where the kinds and the lengths are
        return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    return [data[:at], data[:at] + data[at + 1 :], data[:at] + rng.randbytes(rng.randint(1, 20)) + data[at:]][way - 2]


@pytest.mark.parametrize("number", [0, RECORDS_FOR_A_KEY])
def test_a_record_is_sealed_as_the_protocol_says(number):
    for stream, purpose in zip(ends(), [b"tensorlink first", b"tensorlink second"], strict=True):
        written(stream)
        stream.sent, stream.received = number, 5
        cipher = AESGCM(HKDF(SHA256(), 32, number.to_bytes(8, "big"), purpose).derive(SECRET))
        head = b"\0" + (5).to_bytes(8, "little")
        for nonce in (number, number + 1):
            assert written(stream) == head + cipher.encrypt(nonce.to_bytes(12, "little"), b"body", head)


def test_a_record_opens_only_at_the_other_end_of_its_link_and_in_its_place():
    (first, second), (_, stranger) = ends(), ends(b"another link's secret")
    records = [written(first, b"%d" % number) for number in range(3)]
    for number, record in enumerate(records):
        for stream, wrong in [(first, record), (stranger, record), *((second, each) for each in {*records} - {record})]:
            with pytest.raises(Garbled):
                stream.read(wrong, NO_ROOM)
        assert second.read(record, NO_ROOM) == (PACKET, b"%d" % number)


@pytest.mark.parametrize("kind", [PACKET, CHUNK, ACK, END])
def test_an_altered_record_never_opens_and_changes_nothing(kind):
    (first, second), rng, room = ends(), random.Random(kind), memoryview(bytearray(100))
    first.read(written(second), NO_ROOM)
    record = written(first, body := rng.randbytes(50) if kind <= CHUNK else b"", kind)
    for _ in range(1000):
        with pytest.raises(Garbled):
            second.read(mutated(record, rng), room)
    assert (second.received, len(second.kept)) == (0, 1)
    assert second.read(record, room) == (kind, body)
    assert (second.received, len(second.kept)) == (1, 0)


@secrets
@pytest.mark.parametrize(("kind", "size", "count"), [(END + 1, 4, 0), (CHUNK, 0, 0), (CHUNK, 5, 0), (PACKET, 4, 1)])
def test_a_record_that_was_written_against_the_rules_is_not_asked_for_again(secret, kind, size, count):
    first, second = ends(secret)
    first.received = count
    with pytest.raises(ProtocolError):
        second.read(written(first, bytes(size), kind), memoryview(bytearray(4)))


@secrets
def test_only_what_the_other_end_lacks_is_kept_and_sent_again(secret):
    first, second = ends(secret)
    records = [written(first, b"%d" % number) for number in range(5)]
    for record in records[:2]:
        second.read(record, NO_ROOM)
    first.read(written(second, b"", ACK), NO_ROOM)
    assert [*map(bytes, first.kept)] == records[2:]
    assert [*map(bytes, first.missed(3))] == records[3:]
    for count in (2, 6):
        with pytest.raises(ProtocolError):
            first.missed(count)


def test_only_the_records_of_chunks_are_kept_to_be_filled_again():
    """Those are the ones that a link gives back when it is idle."""
    first, second = ends(None)
    for kind in (PACKET, CHUNK):
        second.read(written(first, bytes(CHUNK_BYTES), kind), memoryview(bytearray(CHUNK_BYTES)))
        first.read(written(second, b"", ACK), NO_ROOM)
        assert len(first.spare) == (kind == CHUNK)


class Reader:
    """A link without a connection."""

    def __init__(self, pool):
        self.frames = []
        self.tether = SimpleNamespace(line=None, unfilled=NO_ROOM, stream=Stream(None, False))
        loop = SimpleNamespace(links=set(), leave_the_cores=int)
        ZmqLink(loop, pool, self.tether, None).start(lambda *both: self.frames.append(both), print)

    def read(self, record):
        kind, body = self.tether.stream.read(record, self.tether.unfilled)
        if kind <= CHUNK:
            self.tether.on_record(kind, body)


@pytest.mark.parametrize("seed", range(3))
def test_plain_nonsense_is_refused_or_read_as_what_it_says(seed, monkeypatch):
    monkeypatch.setattr("tensorlink._links.zmq.link.MAX_PAYLOAD_BYTES", 1 << 20)
    rng, refused = random.Random(seed), 0
    with contextlib.closing(Pool(shared=False)) as pool:
        for _ in range(1000):
            frame, payload = rng.randbytes(rng.choice([0, 40])), rng.randbytes(rng.choice([2, 64, 40_000]))
            packet, head = SIZES.pack(len(frame), len(payload)) + frame, HEAD.pack(PACKET, 0)
            chunks = [HEAD.pack(CHUNK, 0) + half for half in (payload[:1], payload[1:])]
            records = rng.choice([[head + packet + payload], [head + packet, *chunks]])
            records[at] = mutated(records[at := rng.randrange(len(records))], rng)
            reader = Reader(pool)
            try:
                for record in records:
                    reader.read(record)
            except ProtocolError:
                refused += 1
                continue
            for got, arrived in reader.frames:
                said = SIZES.pack(len(got), arrived.size) + got + b"".join(arrived.pieces())
                assert b"".join(record[HEAD.size :] for record in records).startswith(said)
    assert 300 < refused < 1000


class Wire(list):
    """A connection that reads what was last sent on it."""

    send, read = list.append, list.pop


TICKET = b"the listener's ticket"
HELLO = greetings.Hello(MemberInfo(b"id", "name", "127.0.0.1:1", ("zmq",), True, b"its own"), 1, b"link", True, None)
WELCOME = greetings.Welcome(greetings.Terms("zmq", None, b"salt"), 2, 0)


def test_a_greeting_that_is_altered_reflected_or_meant_for_another_is_ignored():
    wire, rng = Wire(), random.Random(0)
    challenge, later = (greetings.say_hello(wire, TICKET, HELLO) for _ in range(2))
    greetings.answer(wire, TICKET, challenge, WELCOME)
    hello, _, answer = wire
    assert greetings.read_hello(Wire([hello]), TICKET) == (HELLO, challenge)
    assert greetings.read_answer(Wire([answer]), TICKET, challenge) == WELCOME
    assert greetings.read_hello(Wire([hello]), HELLO.info.ticket) is None
    assert greetings.read_hello(Wire([pack(("hello", VERSION, challenge, answer))]), TICKET) is None
    assert greetings.read_answer(Wire([answer]), TICKET, later) is None
    assert greetings.read_answer(Wire([hello[hello.index(challenge) + 18 :]]), TICKET, challenge) is None
    for _ in range(1000):
        assert greetings.read_hello(Wire([mutated(hello, rng)]), TICKET) is None
        assert greetings.read_answer(Wire([mutated(answer, rng)]), TICKET, challenge) is None


def test_a_long_hello_is_not_unpacked():
    wire = Wire([pack([{}] * 1_000_000)])  # of which each byte would become a dict
    tracemalloc.start()
    try:
        assert greetings.read_hello(wire, TICKET) is None
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_the_longest_hello_is_read():
    longest = "\U0001f600" * 1024
    hello = HELLO._replace(info=HELLO.info._replace(name=longest, address=longest, bound=8 * longest))
    challenge = greetings.say_hello(wire := Wire(), TICKET, hello)
    assert greetings.read_hello(wire, TICKET) == (hello, challenge)


def kept_bytes(client):
    with locked(client):
        [peer] = peers(client)
        return sum(map(len, peer.link._tether.stream.kept))


@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.parametrize(("size", "allowed"), [(1, 50_000), (100_000, 1 << 20), (3 << 19, 4 << 20)])
def test_what_is_kept_stays_within_the_credit_and_goes_before_it_is_read(join, encrypt, size, allowed):
    with behind_proxies(join, encrypt=encrypt, max_pending_bytes=allowed) as (sender, receiver, network):
        sender.send("k", 0)
        receiver.recv("k")
        network.swallow(True)
        count = 0
        with pytest.raises(tl.LinkTimeout):
            while True:
                sender.send("k", torch.full((size,), count % 256, dtype=torch.uint8), timeout=0)
                count += 1
        assert count * size < kept_bytes(sender) <= allowed + size + 1000  # the last message may cross the limit
        network.swallow(False)
        network.cut()
        eventually(lambda: kept_bytes(sender) < 100)  # its own last ack gets none
        assert [int(receiver.recv("k")[-1]) for _ in range(count)] == [number % 256 for number in range(count)]
