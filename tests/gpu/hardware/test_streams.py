"""Nobody has to synchronize, and a graph can be captured while messages come."""

import time

import pytest
import torch

import tensorlink as tl

from ...support.gpus import ROUTES, on_gpus, simulator

SIZE, SLEEP_CYCLES, BURST = 1 << 20, 100_000_000, 100


def produce_on_a_side_stream(client):
    values = torch.arange(-1.0, 10.0, device="cuda")[:, None].repeat(1, SIZE)
    x, ran_ahead = torch.empty(SIZE, device="cuda"), 0
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for n in range(10):
            torch.cuda._sleep(SLEEP_CYCLES)
            x.copy_(values[n + 1])
            client.send("k", [x, x[::2], torch.tensor(n)] if n > 5 else [x])
            ran_ahead += not stream.query()
            x.copy_(values[0])
    stream.synchronize()
    return ran_ahead


def consume_on_another_stream(client):
    extremes, stream = [], torch.cuda.Stream()
    for _ in range(10):
        tensors = client.recv("k")
        with torch.cuda.stream(stream):
            extremes.append({int(end) for tensor in tensors for end in tensor.aminmax()})
    return extremes, client.stats()["k"].reason


@pytest.mark.parametrize("by", ROUTES)
def test_values_are_right_without_synchronize(by):
    ran_ahead, (extremes, reason) = on_gpus(produce_on_a_side_stream, consume_on_another_stream, by=by)
    assert extremes == [{n} for n in range(10)]
    assert ran_ahead
    assert "same GPU" in reason if by == "host" else reason is None


def send_a_burst(client):
    values = torch.arange(BURST, device="cuda")[:, None].repeat(1, BURST)
    client.send("k", values[0])
    client.recv("ready")
    torch.cuda._sleep(10 * SLEEP_CYCLES)
    for n in range(1, BURST):
        client.send("k", values[n, :n])
        client.send("k", n)


def take_a_burst(client):
    client.recv("k")
    client.send("ready", None)
    for n in range(1, BURST):
        assert client.recv("k").tolist() == [n] * n
        assert client.recv("k") == n
    return simulator and simulator.simulator_launches()


def test_a_burst_keeps_its_order_and_travels_in_batches():
    launches = on_gpus(send_a_burst, take_a_burst)[1]
    assert not simulator or launches < BURST / 2


def send_during_the_capture(client):
    for n, size in enumerate([1, SIZE, 8 * SIZE]):  # each needs an allocation
        client.send("k", torch.full((size,), n, device="cuda"))
        client.barrier("next", 2)


def capture_while_messages_come(client):
    client.recv("k")
    x, y = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda")
    first, second, graph = client.irecv("k"), client.irecv("k"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y.copy_(x)
        client.barrier("next", 2)
        time.sleep(0.5)  # this one comes on the background thread, and the next on this
        client.barrier("next", 2)
        while not second.done():
            pass
        client.barrier("next", 2)
        for call in (lambda: client.send("out", y)), (lambda: client.recv("k")), first.wait:
            with pytest.raises(tl.TensorlinkError, match="capture of a CUDA graph"):
                call()
    x.fill_(7)
    graph.replay()
    return [each.unique().item() for each in (y, first.wait(), second.wait())]


@pytest.mark.parametrize("by", ["nccl", "host"])
def test_a_capture_and_the_messages_during_it_both_go_on(by):
    assert on_gpus(send_during_the_capture, capture_while_messages_come, by=by)[1] == [7, 1, 2]


def connect_during_the_capture(client):
    one = torch.ones(1, device="cuda")
    client.barrier("capturing", 2)
    client.send("k", one)


def capture_while_a_peer_connects(client):
    x, y = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda")
    first, graph = client.irecv("k"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y.copy_(x)
        client.barrier("capturing", 2)
        while not first.done():
            time.sleep(0.01)
    x.fill_(7)
    graph.replay()
    return y.unique().item(), first.wait().item()


def test_a_capture_outlasts_a_first_connection():
    assert on_gpus(connect_during_the_capture, capture_while_a_peer_connects)[1] == (7, 1)
