"""A long transfer reports its progress, and stalls no other thread."""

import re
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import tensorlink as tl
from tensorlink._links.zmq import link as zmq
from tensorlink._links.zmq import progress
from tensorlink_server.wire.descriptors import Traffic

from ..support.helpers import eventually, in_background
from ..support.proxy import SlowProxy, free_port


def explanation_of(wait):
    with pytest.raises(tl.LinkTimeout) as timeout:
        wait()
    return str(timeout.value)


@pytest.mark.slow
def test_a_wait_behind_a_slow_link_is_still_transferring_and_no_deadlock(join, monkeypatch):
    monkeypatch.setattr("tensorlink._runtime.waits._EXPLANATION_TIMEOUT", 10)
    port, x = free_port(), torch.ones(1 << 19, requires_grad=True)
    with SlowProxy(port) as proxy:
        proxy.rate = 200 << 20
        a, b = join("a", transport="zmq"), join("b", bind=f"127.0.0.1:{port}", advertise=proxy.address)
        token = a.send("h", x, timeout=4)
        loss = b.recv("h").sum()
        proxy.rate = 125_000
        loss.backward()
        answering = in_background(explanation_of, lambda: b.recv("h", timeout=4))
        texts = {"from 'b'": explanation_of(token.backward), "to 'a'": answering.result()}
        proxy.rate = 200 << 20
        token.backward()
    assert x.grad.all()
    for direction, text in texts.items():
        rate = re.search(rf"still transferring {direction} at ([\d,]+) kB/s", text)
        assert rate and 0 < int(rate[1].replace(",", "")) < 500, text
        assert "deadlock" not in text


@pytest.mark.parametrize("unacknowledged", [0, 2000])
def test_a_stream_of_chunks_is_incoming_between_two_of_them_too(monkeypatch, unacknowledged):
    """The reader's own pulls and acks go the other way meanwhile."""
    stream, received = SimpleNamespace(received=0, sent=0, kept=[]), 0
    monkeypatch.setattr(progress, "monotonic", lambda: stream.sent)
    link = progress.Progress()
    for arrived in (1 << 20, 1 << 20, 0):
        stream.sent, stream.received, received = stream.sent + 1, stream.received + 2, received + arrived
        link.sample(Traffic(0, 2000 * stream.sent, received), stream)
        transfer = link.transfer(stream.received, 0, unacknowledged)
        if not arrived:
            assert not (transfer and transfer.incoming)
        elif stream.sent > 1:
            assert transfer.incoming and transfer.rate >= 1 << 19


@pytest.mark.parametrize("end", ["sender", "receiver"])
def test_another_thread_goes_on_during_a_large_zeromq_transfer(join, monkeypatch, end):
    """Each chunk dawdles until the other thread has had its round trip, which must be before the last one."""
    a, b, bystander = join("a", transport="zmq"), join("b"), join("bystander")
    busy = a if end == "sender" else b

    def round_trip():
        busy.send("ping", 1)
        bystander.send("pong", bystander.recv("ping"))
        return busy.recv("pong")

    round_trip()
    a.send("k", None)
    b.recv("k")
    chunks, has_gone_on = [], threading.Event()
    messages, read_chunk = zmq.ZmqLink._records, zmq.ZmqLink._on_chunk

    def dawdle():
        chunks.append(has_gone_on.is_set())
        time.sleep(0 if chunks[-1] else 0.01)

    def write_slowly(*arguments):
        for more in messages(*arguments):
            dawdle()
            yield more

    def read_slowly(*arguments):
        dawdle()
        read_chunk(*arguments)

    monkeypatch.setattr(zmq, "CHUNK_BYTES", 1 << 14)  # as many chunks as a gibibyte has
    monkeypatch.setattr(zmq, "_SLICE_BYTES", 1 << 14)
    slowed = ("_records", write_slowly) if end == "sender" else ("_on_chunk", read_slowly)
    monkeypatch.setattr(zmq.ZmqLink, *slowed)
    sending = in_background(a.send, "k", torch.ones(1 << 24, dtype=torch.uint8))
    receiving = in_background(b.recv, "k")
    eventually(lambda: chunks)
    assert round_trip() == 1
    has_gone_on.set()
    sending.result()
    assert receiving.result().all()
    assert not chunks[0]
    assert chunks[-1]
