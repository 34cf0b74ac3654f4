"""The packets that C reads and writes, with msgpack as the judge. The random choices are seeded."""

import random

import msgpack
import pytest

from tensorlink_server.wire.protocol import unpack

from .parts import KEY, LAYOUT, End, framed, message, packet, read_all

NUMBERS = [0, 1, 127, 128, 255, 256, 65535, 65536, (1 << 32) - 1, 1 << 32, (1 << 63) - 1, 1 << 63, (1 << 64) - 1]
TAGS = [0x00, 0x7F, 0x80, 0x90, 0x93, 0x96, 0x9F, 0xA0, *range(0xC0, 0xE0), 0xFF]


def random_fields(rng):
    """Each is often at an edge between two of msgpack's widths."""
    return {
        "payload": rng.randbytes(rng.choice([1, 2, 255, 256, 1000, 65535, 65536])),
        "id": rng.choice(NUMBERS),
        "receipts": rng.choices(NUMBERS, k=rng.choice([0, 1, 15, 16, 255])),
        "layout": rng.randbytes(rng.choice([1, 10, 255, 256, 1024])),
    }


@pytest.mark.parametrize("key", ["k", "ключ", "k" * 32, "k" * 256])
def test_python_reads_what_c_writes(rings, key):
    rng, sender = random.Random(0), End(rings.first, key)
    for _ in range(300):
        fields = random_fields(rng)
        sender.receipts += fields["receipts"]
        assert sender.send(fields["payload"], fields["id"], layout=fields["layout"])
        data = read_all(rings.second)
        assert data == framed(data[4:])
        assert unpack(data[4:]) == message(key=key, **fields)
        assert not sender.receipts


@pytest.mark.parametrize("key", ["k", "ключ", "k" * 32, "k" * 256])
def test_c_reads_what_python_writes(rings, key):
    rng, receiver = random.Random(0), End(rings.second, key)
    for _ in range(300):
        fields = random_fields(rng)
        rings.first.write(packet(key=key, **fields))
        assert read_in_c(receiver, len(fields["payload"]), key) == message(key=key, **fields)
        assert not rings.second.has_data()


def read_in_c(receiver, size, key=KEY):
    """The next message, whatever its layout, or None if C leaves it to Python."""
    receiver.forget()
    layout = LAYOUT
    outcome, payload = receiver.take(size, layout)
    if isinstance(outcome, bytes):
        layout = outcome
        outcome, payload = receiver.take(size, layout)
    if outcome is False:
        assert not (any(payload) or receiver.journal or receiver.receipts or receiver.taken)
        return None
    [(_, _, receipts)], [id] = receiver.journal, receiver.receipts
    return message(bytes(payload), id, receipts, key, layout)


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        replacement = rng.choice([b"", bytes([rng.choice(TAGS)]), rng.randbytes(1), rng.randbytes(rng.randint(2, 9))])
        data[at : at + rng.choice([0, 1, 1, 1, 4, 1000])] = replacement
    return bytes(data)


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_packet_is_left_alone_or_read_as_python_reads_it(rings, seed):
    rng, receiver = random.Random(seed), End(rings.second)
    sender, buffer = End(rings.first), memoryview(bytearray(1000))
    accepted, rounds = 0, 10_000
    for _ in range(rounds):
        payload, receipts = rng.randbytes(rng.randint(1, 8)), rng.choices(NUMBERS, k=rng.choice([0, 1, 2, 16]))
        if rng.random() < 0.5:
            data = packet(payload, rng.choice(NUMBERS), receipts)
        else:
            sender.forget()
            sender.receipts += receipts
            sender.send(payload, rng.choice(NUMBERS))
            data = bytes(buffer[: rings.second.readinto(buffer)])
        data = framed(damaged(rng, data[4:])) if rng.random() < 0.8 else damaged(rng, data)
        rings.first.write(data)
        read = read_in_c(receiver, len(payload))
        end = 4 + int.from_bytes(data[:4], "little") if read else 0
        assert buffer[: rings.second.readinto(buffer) or 0] == data[end:], data
        if read:
            assert repr(unpack(data[4:end])) == repr(read), data  # repr, since False == 0
            accepted += 1
    assert rounds // 50 < accepted < rounds // 2


def test_a_packet_is_left_alone_until_all_of_it_has_come(rings):
    receiver = End(rings.second)
    for byte in packet(b"data", receipts=[5, 500]):
        assert read_in_c(receiver, 4) is None
        rings.first.write(bytes([byte]))
    assert read_in_c(receiver, 4) == message(b"data", receipts=[5, 500])


def with_field(index, value):
    frame, *rest = message(b"data")
    return (*frame[:index], value, *frame[index + 1 :]), *rest


FOR_PYTHON = {
    "another kind of frame": with_field(0, 1),
    "too many receipts": with_field(1, [1] * 257),
    "a negative receipt": with_field(1, [-1]),
    "another key": with_field(2, KEY[:-1] + "?"),
    "a longer key": with_field(2, KEY + "s"),
    "a negative id": with_field(3, -1),
    "a gradient expected": with_field(4, 1),
    "a long layout": with_field(5, bytes(1025)),
    "a shorter payload": message(b"dat"),
    "a longer payload": message(b"datas"),
    "a lent block": message((1, 0, 4, False)),
    "returned loans": (*message(b"data"), 7),
    "no frame": (None, None),
}


@pytest.mark.parametrize("case", FOR_PYTHON)
def test_any_other_packet_is_left_to_python(rings, case):
    data = framed(msgpack.packb(FOR_PYTHON[case]))
    rings.first.write(data)
    assert read_in_c(End(rings.second), 4) is None
    assert read_all(rings.second) == data
