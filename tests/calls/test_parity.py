"""A split model gets the unsplit model's gradients."""

import functools

import pytest
import torch
from torch import nn

import tensorlink as tl

from ..support.helpers import assert_same_bits, in_background

pytestmark = pytest.mark.with_nccl


def layers(count):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(90, 90, generator=generator).div(9).requires_grad_() for _ in range(count)]


def batch(length):
    return torch.linspace(-1, 1, length * 90).view(length, 90)


LENGTHS = [128, 129, 7]


def hold_stages(mine, client):
    """Runs alternate stages of four on three micro-batches, and their backward passes in reverse."""
    weights, roots = layers(4), []
    for length in LENGTHS:
        for stage in mine:
            h = (client.recv(f"to{stage}") if stage else batch(length)).mm(weights[stage]).tanh()
            roots.append(client.send(f"to{stage + 1}", h) if stage < 3 else h.sum())
    for root in reversed(roots):
        root.backward()
    return {stage: weights[stage].grad for stage in mine}


def test_four_stages_on_two_peers_with_changing_lengths(run):
    weights = layers(4)
    for length in reversed(LENGTHS):
        functools.reduce(lambda h, weight: h.mm(weight).tanh(), weights, batch(length)).sum().backward()
    even, odd = run(functools.partial(hold_stages, [0, 2]), functools.partial(hold_stages, [1, 3]))
    for stage, gradient in (even | odd).items():
        torch.testing.assert_close(gradient, weights[stage].grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_gradients_are_bit_exact(pair, dtype):
    a, b = pair
    x = torch.randn(300, 70, dtype=dtype, requires_grad=True)
    token = a.send("h", (x * 3).T)
    b.recv("h").mul_(2).sin().abs().sum().backward()
    token.backward()
    assert_same_bits(x.grad, torch.autograd.grad((x * 3).T.contiguous().mul_(2).sin().abs().sum(), x)[0])


@pytest.mark.parametrize("frozen", [False, True])
def test_a_sequential_with_a_remote_middle_trains_with_plain_backward(pair, frozen):
    a, b = pair
    front, middle, head = nn.Linear(4, 5).requires_grad_(not frozen), nn.Linear(5, 6), nn.Linear(6, 1)
    trained = [p for p in nn.Sequential(front, middle, head).parameters() if p.requires_grad]
    x = torch.randn(3, 4)
    expected = torch.autograd.grad(head(middle(front(x))).sum() * 1024, trained)
    serving = in_background(
        lambda: nn.Sequential(tl.RemoteRecv("h", b), middle, tl.RemoteSend("y", b))(None).backward()
    )
    (nn.Sequential(front, tl.RemoteSend("h", a), tl.RemoteRecv("y", a), head)(x).sum() * 1024).backward()
    serving.result()
    assert all(torch.equal(p.grad, g) for p, g in zip(trained, expected, strict=True))


def test_each_gradient_reaches_its_own_send_among_many_senders(join, transport):
    receiver, senders = join(transport=transport), [join() for _ in range(3)]
    xs = [torch.full((2,), float(n), requires_grad=True) for n in range(9)]
    tokens = [senders[n % 3].send("h", x) for n, x in enumerate(xs)]
    for h in reversed([receiver.recv("h") for _ in xs]):
        h.square().sum().backward()
    for token in tokens:
        token.backward()
    assert [x.grad[0] for x in xs] == [2 * n for n in range(9)]


def test_only_what_requires_grad_expects_one_and_the_unused_get_none(pair):
    a, b = pair
    used, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    token = a.send("h", {"h": [used * 1, unused * 1, used], "mask": torch.ones(2), "positions": torch.arange(2)})
    got = b.recv("h")
    assert [t.requires_grad for t in (*got["h"], got["mask"], got["positions"])] == [True] * 3 + [False] * 2
    (got["h"][0].relu_().sum() + 2 * got["h"][2].sum()).backward()
    token.backward()
    assert used.grad.tolist() == [3, 3] and unused.grad is None
    assert a.stats()["h:grad"].bytes == 16


def test_a_sparse_gradient_stays_sparse(pair):
    a, b = pair
    table = torch.ones(50, 2, requires_grad=True)
    token = a.send("table", table)
    nn.functional.embedding(torch.tensor([4, 4]), b.recv("table"), sparse=True).sum().backward()
    token.backward()
    assert table.grad.is_sparse and table.grad.to_dense()[4].tolist() == [2, 2]


def test_a_local_loss_and_tokens_in_one_pass(pair):
    a, b = pair
    x = torch.ones(2, requires_grad=True)
    tokens = [a.send("p", x * 2), a.send("q", x * 3)]
    serving = in_background(lambda: b.send("y", b.recv("p") * b.recv("q")).backward())
    a.backward(a.recv("y", after=tokens).sum() + x.sum(), tokens[0], tokens[0])
    serving.result()
    assert x.grad.tolist() == [13, 13]


def test_handles_join_the_graph_at_isend_and_at_wait(pair):
    a, b = pair
    x = torch.ones(2, requires_grad=True)
    sending = a.isend("h", x)
    with torch.no_grad():
        receiving, token = b.irecv("h"), sending.wait()
    receiving.wait().sum().backward()
    token.backward()
    assert x.grad.tolist() == [1, 1]


def test_values_prefetched_on_another_thread_do_not_deadlock_the_step(pair):
    def step(client, mine, theirs):
        x = torch.ones(2, requires_grad=True)
        token = client.send(theirs, x * 2 * 1 * 1)
        client.backward(in_background(client.recv, mine).result().sum(), token)
        return x.grad.tolist()

    futures = [in_background(step, pair[0], "a", "b"), in_background(step, pair[1], "b", "a")]
    assert [future.result() for future in futures] == [[2, 2]] * 2
