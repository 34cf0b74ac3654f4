"""The reference scenarios of RemoteSend and RemoteRecv, and many tensors at once."""

import pytest
import torch

import tensorlink as tl

from ..support.helpers import SLOW_IN_PROCESSES, TRANSPORTS, assert_same_bits, in_background

pytestmark = pytest.mark.with_nccl


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_identity(transport):
    with tl.GroupClient(transport=transport) as client:
        tl.RemoteSend("x", client)(seeded(28, 28))
        assert_same_bits(tl.RemoteRecv("x", client, shape=(28, 28), dtype=torch.float32)(), seeded(28, 28))
        assert (client.stats()["x"].transport, client.stats()["x"].messages) == (transport, 1)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_two_threads_share_one_client(transport):
    with tl.GroupClient(transport=transport) as client:
        received = in_background(tl.RemoteRecv("x", client, shape=(2, 3), dtype=torch.float32))
        in_background(tl.RemoteSend("x", client), seeded(2, 3))
        assert_same_bits(received.result(), seeded(2, 3))


def compiled_sender(client):
    send = tl.RemoteSend("x", client)

    @torch.compile(backend="aot_eager")
    def step(x):
        send(x * 2 + 1)

    for i in range(3):
        step(torch.arange(6.0) + i)


def compiled_receiver(client):
    recv = tl.RemoteRecv("x", client)
    step = torch.compile(lambda: (recv() - 1) / 2, backend="aot_eager")
    return torch.stack([step() for _ in range(3)])


@pytest.mark.parametrize("run", [*SLOW_IN_PROCESSES, "threads-nccl"], indirect=True)
def test_an_unused_send_survives_graph_optimisation(run):
    assert torch.equal(run(compiled_sender, compiled_receiver)[1], torch.arange(6.0) + torch.arange(3)[:, None])


def ask_for_sum(client):
    z = client.irecv("z", shape=(5, 7))
    client.send("x", seeded(5, 7))
    client.send("y", seeded(5, 1))
    return z.wait()


def add(client):
    client.send("z", client.recv("x") + client.recv("y"))


def test_a_plus_b(run):
    assert_same_bits(run(ask_for_sum, add)[0], seeded(5, 7) + seeded(5, 1))


def differentiate_token(client):
    x = seeded(2, 3).requires_grad_()
    token = tl.RemoteSend("loss", client)(x)
    return token.item(), torch.autograd.grad(token, x)[0]


def answer_by_hand(client):
    client.send("loss:grad", client.recv("loss", grad="manual") + 1)


def test_gradient_by_key(run):
    token, gradient = run(differentiate_token, answer_by_hand)[0]
    assert token == 0
    assert_same_bits(gradient, seeded(2, 3) + 1)


def tensor_list(count, value):
    shapes = [(555,), (33_333,), (65_536,), (65_537,), (598_829,), (4, 6, 5, 7)]
    tensors = [
        torch.full(shapes[i % 6], value, dtype=[torch.float16, torch.float32][i % 4 // 2 ^ i % 2]) for i in range(count)
    ]
    return [t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t for t in tensors]


def ask_axpby(client):
    for count in (2, 110):
        xs, ys, sums = (tensor_list(count, value) for value in (4.0, 16.0, 136.0))
        for out in (None, tensor_list(count, 0.0)):
            client.send("xy", (xs, ys))
            result = client.recv("result", out=out)
            assert out is None or result is out
            for got, expected in zip(result, sums, strict=True):
                assert torch.equal(got, expected) and (got.dtype, got.stride()) == (expected.dtype, expected.stride())
    return client.stats()["xy"].messages


def axpby(client):
    for _ in range(4):
        client.send("result", [x.mul_(2).add_(y, alpha=8) for x, y in zip(*client.recv("xy"), strict=True)])


@pytest.mark.slow
@pytest.mark.both_paths
@pytest.mark.with_nccl
def test_many_tensors_are_one_message(run):
    assert run(ask_axpby, axpby)[0] == 4


@pytest.mark.parametrize("length", [555, 65_537])
def test_infinities_and_nans_keep_their_bits(pair, length):
    a, b = pair
    every_half = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.float16)
    odd_floats = torch.tensor([0x7F800000, 0x7F800001, 0x7FC12345, -1], dtype=torch.int32).view(torch.float32)
    sent = [every_half[-length:], every_half[::3], odd_floats.repeat(length)]
    a.send("k", sent)
    for got, expected in zip(b.recv("k"), sent, strict=True):
        assert_same_bits(got, expected)
        assert not got.isfinite().all()
