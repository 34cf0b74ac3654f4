"""A key whose messages go without the lock behaves as any other, whatever comes next on it."""

import random

import pytest
import torch

import tensorlink as tl

from ..support.helpers import assert_same_bits
from .traffic import assert_settled, number_of, numbered, takes, until, warm_up

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
SHAPES = [(), (0,), (1,), (6,), (2, 3), (3, 2), (2, 0, 3), (1000,), (2, 3, 4, 5)]
VIEWS = {
    "transposed": lambda: torch.randn(3, 4).t(),
    "strided": lambda: torch.randn(12)[::2],
    "offset": lambda: torch.randn(12)[5:],
    "expanded": lambda: torch.randn(1).expand(6),
    "conjugate": lambda: torch.randn(6, dtype=torch.complex64).conj(),
    "negative": lambda: torch.randn(1, dtype=torch.complex64).conj().imag,
    "channels last": lambda: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
}


def test_shapes_and_dtypes_may_change_with_every_message(a, b, sends):
    rng = random.Random(0)
    for number in until(lambda: takes(b) > 500 and sends.count > 500):
        sent = [(torch.rand(rng.choice(SHAPES)) * 2).floor().to(rng.choice(DTYPES)) for _ in range(1 + number % 5)]
        for tensor in sent:
            a.send("k", tensor)
        for tensor in sent:
            assert_same_bits(b.recv("k"), tensor)


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_arrives_with_its_values(a, b, view):
    for _ in range(5):
        warm_up(a, b)
        for sent in (VIEWS[view]() for _ in range(3)):
            a.send("k", sent)
            received = b.recv("k")
            assert_same_bits(received, sent)
            assert view != "channels last" or received.stride() == sent.stride()


def test_sizes_around_the_limits_keep_their_order(a, b):
    rng = random.Random(0)
    sizes = [1, 100, 50_000] + [(kib << 10) + offset for kib in (128, 256, 1024) for offset in (-1, 0, 1)]
    for _ in range(25):
        warm_up(a, b)
        sent = [torch.randint(256, (rng.choice(sizes),), dtype=torch.uint8) for _ in range(rng.randint(1, 4))]
        for tensor in sent:
            a.send("k", tensor)
        assert all(torch.equal(b.recv("k"), tensor) for tensor in sent)


def test_each_value_is_a_snapshot_with_memory_of_its_own(a, b):
    source, kept = numbered(0), []
    for number in until(lambda: takes(b) > 100):
        a.send("k", source.fill_(number))
        source.fill_(-1)
        kept.append(b.recv("k"))
    assert [number_of(tensor) for tensor in kept] == list(range(len(kept)))


def test_every_form_of_call_keeps_its_place_among_the_others(a, b, sends):
    rng = random.Random(0)
    senders = [a.send] * 5 + [a.isend, lambda key, value: a.send(key, [value])]
    receivers = [b.recv] * 5 + [lambda key: b.recv(key, plain=True), lambda key: b.irecv(key).wait()]
    for _ in until(lambda: takes(b) > 300 and sends.count > 300):
        for number in range(4):
            rng.choice(senders)("k", numbered(number))
        first = b.irecv("k") if rng.random() < 0.1 else None
        values = [rng.choice(receivers)("k") for _ in range(3 if first else 4)]
        values = [first.wait(), *values] if first else values
        assert [number_of(value[0] if type(value) is list else value) for value in values] == [0, 1, 2, 3]
    assert_settled(a, b)


def test_a_tensor_that_requires_grad_gets_its_gradient(a, b):
    for number in range(10):
        warm_up(a, b)
        x = torch.ones(4, requires_grad=True)
        a.send("k", x, grad="off")
        token = a.send("k", x)
        with torch.no_grad():
            a.send("k", x)
        values = [b.recv("k") for _ in range(3)]
        assert [value.requires_grad for value in values] == [False, True, False]
        (values[1] * number).sum().backward()
        token.backward()
        assert x.grad.tolist() == [number] * 4


def test_a_receive_that_fails_consumes_nothing(a, b):
    warm_up(a, b)
    with pytest.raises(tl.LinkTimeout):
        b.recv("k", timeout=0)
    warm_up(a, b)
    a.send("k", numbered(7))
    with pytest.raises(tl.TensorlinkError, match="shape"):
        b.recv("k", shape=(3,))
    assert number_of(b.recv("k")) == 7


REFUSED = {
    "dtype": lambda: torch.empty(4, dtype=torch.qint8),
    "dimensions": lambda: torch.ones([1] * 300),
    "meta": lambda: torch.ones(4, device="meta"),
}


@pytest.mark.parametrize("case", REFUSED)
@pytest.mark.filterwarnings("ignore:.*quantized.*")
def test_a_refusal_reads_as_it_does_on_a_new_key(a, b, sends, case):
    def refusal():
        with pytest.raises((TypeError, ValueError)) as caught:
            a.send("k", REFUSED[case]())
        return repr(caught.value)

    expected = refusal()
    for _ in until(lambda: sends.count > 20):
        warm_up(a, b)
        assert refusal() == expected


def test_peers_that_have_begun_by_lending_blocks_come_to_use_the_ring(a, b, sends):
    ball = numbered(7, 8192)
    for _ in range(3):
        a.isend("there", ball)
        b.isend("back", b.recv("there"))
        ball = a.recv("back")
    for _ in range(20):
        a.send("there", ball)
        del ball
        b.send("back", b.recv("there"))
        ball = a.recv("back")
    assert number_of(ball) == 7
    assert sends.count > 10
