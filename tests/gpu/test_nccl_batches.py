"""What keeps a message cheap, counted on the stand-in. `tests.gpu.cost` has the times."""

import itertools
import math

import pytest
import torch

from tensorlink._values.decode import Decoder
from tensorlink._values.encode import flatten
from tensorlink._values.layout import parse_layout

from ..support.helpers import eventually
from ..support.insides import locked, peers
from .test_nccl_transport import X, exchange


def test_a_written_message_is_offered_inside_send(gpus, member):
    a, b = member(), member()
    exchange(a, b)
    gpus.gpus[0].lags = itertools.repeat(False)
    with locked(b):
        a.send("k", X)
        assert gpus.gpus[0].launcher.sequencer._offers
    assert torch.equal(b.recv("k"), X)


def test_messages_that_wait_together_share_a_kernel_and_keep_their_order(gpus, member):
    a, b = member(), member()
    exchange(a, b)
    gpus.gpus[0].lags = itertools.repeat(False)
    with locked(b):
        for n in range(1, 41):
            a.send("k", X[:n])
            a.send("k", n)
    for n in range(1, 41):
        assert torch.equal(b.recv("k"), X[:n])
        assert b.recv("k") == n
    assert gpus.transfers[1:] == [4 * n for n in range(1, 41)]
    assert gpus.kernels == 1 + 2 + math.ceil(38 / gpus.gpus[0].nccl.batch_limit)


def test_a_large_message_waits_for_no_batch(gpus, member):
    a, b = member(), member()
    exchange(a, b)
    gpus.paused = True
    for _ in range(4):
        a.send("k", torch.ones(1 << 20))
    eventually(lambda: len(gpus.gpus[1].queue) == 4)
    gpus.paused = False
    assert [b.recv("k").sum() for _ in range(4)] == [1 << 20] * 4


@pytest.mark.parametrize("last", ["nccl", "shm"])
def test_one_payload_can_be_sent_on_several_links_and_again(gpus, member, join, last):
    a, b, c = member(), member(), join(transport=[last, "shm"])
    exchange(a, b, "b")
    exchange(a, c, "c")
    flat = flatten([X, torch.arange(3)], cuda=gpus.gpus[0])
    payload, arrived = flat.capture(a._member.default_pool), []
    for receiver in b, c:
        link = peers(receiver)[0].link
        link._on_frame = intercept(link._on_frame, arrived)
    for count in 2, 4:
        with locked(a):
            for peer in peers(a):
                peer.link.send(b"kept", payload)
        eventually(lambda: len(arrived) == count)  # noqa: B023
    for each in arrived:
        x, ids = Decoder(each, gpus.gpus[1]).value(parse_layout(flat.layout))
        assert torch.equal(x, X)
        assert ids.tolist() == [0, 1, 2]
        x.zero_()


def intercept(on_frame, arrived):
    return lambda frame, payload: arrived.append(payload) if frame == b"kept" else on_frame(frame, payload)
