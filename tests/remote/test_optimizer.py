"""With an optimizer, each caller has its own gradients, taken at the weights that its forward pass used."""

import copy
import functools
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorlink as tl
from tensorlink.remote import history

from ..support.helpers import eventually, in_background, in_processes
from .support import another, assert_same_gradients, assert_same_weights, gradients, mlp, sgd


def test_each_module_steps_and_clears_its_own_gradients(serve):
    model, x = mlp(), torch.randn(3, 4)
    expected = copy.deepcopy(model)
    optimizer = torch.optim.Adam(expected.parameters())
    first = serve(model, optimizer=torch.optim.Adam(model.parameters()))
    second, third = tl.RemoteModule("model", first.client), copy.deepcopy(nn.Sequential(first))[0]
    for module in (first, expected):
        module(x).sum().backward()
        module(2 * x).square().sum().backward()
    second(x).exp().sum().backward()
    third(x).sin().sum().backward()
    second.zero_grad()
    second.step()
    assert_same_weights(model, expected)
    first.step()
    first.step()
    optimizer.step()
    assert_same_weights(model, expected)
    assert gradients(model) == [None] * 4


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Reentrant(Checkpointed):
    reentrant = True


@pytest.mark.parametrize("kind", [nn.Sequential, Checkpointed, Reentrant])
def test_steps_between_forward_and_backward_harm_nothing(serve, kind):
    model = kind(nn.LayerNorm(4), *mlp())
    optimizer, x = sgd(model), torch.randn(3, 4, requires_grad=True)
    quick = serve(model, optimizer=optimizer)
    calls = []
    for _ in range(2):
        slow = another(quick)
        calls.append((slow, slow(x).square().sum(), copy.deepcopy(model)))
        quick(x).sum().backward()
        quick.step()
    model(x).sum().backward()
    optimizer.step()  # the owner's own
    optimizer.zero_grad()
    for slow, loss, then in calls:
        now, x.grad = copy.deepcopy(model), None
        expected = copy.deepcopy(x)
        then(expected).square().sum().backward()
        loss.backward()
        assert_same_gradients([x], [expected])
        assert_same_weights(model, now)
        slow.step()
        for parameter, gradient in zip(now.parameters(), gradients(then), strict=True):
            parameter.grad = gradient
        sgd(now).step()
        assert_same_weights(model, now)


def test_weights_are_copied_once_for_a_step_and_only_while_a_graph_is_open(serve, monkeypatch):
    def copies():
        return sum(each() is not None for each in made)

    def recording(tensor, of=history._Copy.of):
        made.append(weakref.ref((result := of(tensor)).data))
        return result

    class WithLoss(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return logits.square().sum(), logits

    model, x, made = WithLoss(4, 4), torch.ones(4), []
    monkeypatch.setattr(history._Copy, "of", recording)
    remote = serve(model, optimizer=sgd(model))
    used = remote(x)
    used[0].backward()
    remote.step()
    assert copies() == 0
    still_open = [remote(x) for _ in range(10)]
    for _ in range(3):
        remote(x)[0].backward()
        remote.step()
    assert copies() == 2
    del still_open
    eventually(lambda: copies() == 0)


def test_another_callers_training_does_not_change_the_statistics_of_an_evaluation(serve):
    model, x = nn.BatchNorm1d(4), torch.randn(3, 4, requires_grad=True)
    expected = copy.deepcopy((model, x))
    trainer = serve(model)
    loss = another(trainer).eval()(x).square().sum()
    trainer(100 * torch.randn(8, 4))
    trained = copy.deepcopy(model)
    loss.backward()
    expected[0].eval()(expected[1]).square().sum().backward()
    assert_same_gradients((model, x), expected)
    assert_same_weights(model, trained)


@pytest.mark.parametrize("threads", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_eight_callers_step_at_their_own_pace(serve, join, threads):
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(8))

        def forward(self, x):
            return x * self.weight

    def train(number):
        remote = tl.RemoteModule("model", join(f"trainer{number}"))
        for step in range(1, 25):
            x = torch.ones(8, requires_grad=True)
            y = remote(x)
            y[number].backward()
            assert x.grad[number] == y[number]  # the weight that the forward pass used
            if step % (number + 1) == 0:
                remote.step()

    model = Scale()
    serve(model, optimizer=sgd(model, lr=1), threads=threads)
    for trainer in [in_background(train, number) for number in range(8)]:
        trainer.result()
    assert model.weight.tolist() == [-(24 - 24 % pace) for pace in range(1, 9)]


def test_a_dropped_modules_gradients_are_freed(owner, caller):
    model = mlp()
    with tl.serve("model", owner, model, optimizer=sgd(model)) as service:
        remote = tl.RemoteModule("model", caller)
        remote(torch.ones(4)).sum().backward()
        (tenant,) = service._tenants.values()
        assert tenant.accumulators
        del remote
        eventually(lambda: not tenant.accumulators)


def test_without_an_optimizer_step_says_so_and_zero_grad_clears_the_target(serve):
    model = mlp()
    remote = serve(model)
    remote(torch.ones(4)).sum().backward()
    with pytest.raises(tl.RemoteError, match="no optimizer"):
        remote.step()
    assert None not in gradients(model)
    remote.zero_grad()
    assert gradients(model) == [None] * 4


def table_and_head():
    torch.manual_seed(0)
    return nn.EmbeddingBag(10, 4, sparse=True), nn.Linear(4, 1)


def batch(rank):
    return torch.randint(10, (3, 2), generator=torch.Generator().manual_seed(rank))


def table_owner(client):
    table, _ = table_and_head()
    with tl.serve("table", client, table):
        client.barrier("trained", 3)
    return table.weight.grad.is_sparse, table.weight.grad.to_dense()


def ddp_trainer(rank, store, client):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(tl.RemoteModule("table", client), table_and_head()[1]))
    for _ in range(2):
        model(batch(rank)).square().sum().backward()
    with pytest.raises(tl.GradientError, match="replicas drift apart"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    client.barrier("trained", 3)
    dist.destroy_process_group()
    return gradients(model)


@pytest.mark.slow
def test_two_ddp_trainers_share_a_sparse_table(tmp_path):
    trainers = [functools.partial(ddp_trainer, rank, tmp_path / "store") for rank in range(2)]
    (is_sparse, table_gradient), *head_gradients = in_processes(table_owner, *trainers)
    table, head = table_and_head()
    for rank in (0, 1, 0, 1):
        head(table(batch(rank))).square().sum().backward()
    assert is_sparse
    torch.testing.assert_close(table_gradient, table.weight.grad.to_dense())
    torch.testing.assert_close(head_gradients, [[each / 2 for each in gradients(head)]] * 2)
