"""`replicas=`."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import tensorlink as tl
from tensorlink.pipeline import Stage, split
from tensorlink.testing import run_peers

from .runs import assert_same, model
from .support import SCHEDULES, WIDTH, Then, batches, dealt, gradients, layers, step, unsplit_step


def on_replicas(modules, work, replicas=2, client={}, **options):  # noqa: B006
    """The results of `work(stage)`, in a list for each replica. Each has copies of the modules."""
    modules = dealt(modules, options.get("schedule"))

    def peer(replica, index, module, client):
        own = {name: each(module) if name in ("tied", "scaler") else each for name, each in options.items()}
        place = {"replicas": replicas, "replica": replica}
        return work(Stage(module, client, index, len(modules), **{"loss_fn": mse_loss, **place, **own}))

    places = [(replica, *each) for replica in range(replicas) for each in enumerate(copy.deepcopy(modules))]
    results = run_peers(*(functools.partial(peer, *each) for each in places), **client)
    return [results[start : start + len(modules)] for start in range(0, len(results), len(modules))]


def own(stage, data):
    """The first replica takes one micro-batch, and the others share the rest."""
    part = slice(1) if stage.replica == 0 else slice(stage.replica, None, stage.replicas - 1)
    return [each[part] for each in data]


@pytest.mark.parametrize(("schedule", "replicas"), [*zip(SCHEDULES, [2, 3, 2, 3], strict=True)])
def test_steps_leave_the_gradient_of_all_replicas_in_each(schedule, replicas):
    def work(stage):
        losses = [step(stage, *own(stage, batches(5, seed))) for seed in range(2)]
        with torch.inference_mode():
            losses.append(step(stage, *own(stage, batches(5, 0))))
        return losses, gradients(stage.module)

    modules = layers(4 if schedule == "interleaved" else 2)
    first, *others = on_replicas(modules, work, replicas, schedule=schedule, client={"max_pending_bytes": 1})
    losses = [unsplit_step(modules, *batches(5, seed)) for seed in range(2)]
    torch.testing.assert_close(first[-1][0], [*losses, losses[0]])
    torch.testing.assert_close([each for _, each in first], list(map(gradients, dealt(modules, schedule))))
    assert_same(others, [first] * (replicas - 1))


def test_a_replica_without_a_label_that_counts_adds_nothing():
    inputs, _ = batches(2)
    targets = [torch.full([2], -100), torch.tensor([1, -100, 4])]
    results = on_replicas(
        modules := layers(2),
        lambda stage: (step(stage, *own(stage, [inputs, targets])), gradients(stage.module)),
        loss_fn=cross_entropy,
    )
    loss = unsplit_step(modules, inputs[1:], targets[1:], cross_entropy)
    torch.testing.assert_close(results, [[(None, gradients(modules[0])), (loss, gradients(modules[1]))]] * 2)


class Branches(nn.Module):
    """Large, sparse, frozen and unused weights, and one that only a micro-batch of two rows reaches."""

    def __init__(self):
        super().__init__()
        self.large, self.table = nn.Parameter(torch.randn(100_000, WIDTH)), nn.Embedding(9, WIDTH, sparse=True)
        self.frozen, self.unused, self.rare = (
            nn.Parameter(torch.randn(WIDTH), trains) for trains in (False, True, True)
        )

    def forward(self, x):
        x = x * self.large[: len(x)] + self.table(torch.arange(len(x))) + self.frozen
        return x * self.rare if len(x) == 2 else x


def test_every_kind_of_gradient_is_summed():
    def dense(module):
        return {name: each.to_dense() if each is not None else None for name, each in gradients(module).items()}

    def work(stage):
        step(stage, *own(stage, batches(3)))
        return dense(stage.module), stage.module.table.weight.grad.is_sparse

    results = on_replicas([module := Branches()], work, 3)
    unsplit_step([module], *batches(3))
    torch.testing.assert_close(results, [[(dense(module), True)]] * 3)
    assert_same(results[1:], results[:2])


def test_replicas_start_equal_stay_equal_and_draw_other_masks():
    def work(stage):
        for parameter in stage.parameters():
            parameter.data.add_(stage.replica)
        outputs = stage.forward(None if stage.index else batches(1)[0])
        optimizer, masks = torch.optim.Adam(stage.parameters()), []
        stage.module[1].register_forward_hook(lambda _, __, output: masks.append(output != 0))
        for number in range(2):
            optimizer.zero_grad()
            step(stage, *batches(1, 3 * number + stage.replica))
            optimizer.step()
        return outputs, stage.module.state_dict(), masks

    modules = [nn.Sequential(layers(1)[0], nn.Dropout(), nn.BatchNorm1d(WIDTH)) for _ in range(2)]
    tied = lambda module: {"weight": module[0][0].weight}  # noqa: E731
    first, *others = on_replicas(modules, work, 3, seed=0, tied=tied)
    assert all(each[1][0][0].abs().max() < 4 for each in others)
    assert_same([[each[1] for each in replica] for replica in others], [[each[1] for each in first]] * 2)
    assert_same(first[0][1]["0.0.weight"], first[1][1]["0.0.weight"])
    assert (first[0][1]["0.0.weight"] - modules[0][0][0].weight).abs().max() < 0.01
    assert not any(torch.equal(torch.cat(first[0][2]), torch.cat(each[0][2])) for each in others)


def test_an_overflow_in_one_replica_makes_all_skip():
    def work(stage):
        inputs, targets = own(stage, batches(2))
        step(stage, inputs, [each * (torch.inf if stage.replica else 1) for each in targets])
        return all(each.grad.isinf().all() for each in stage.parameters())

    assert on_replicas(layers(2), work, scaler=lambda _: torch.amp.GradScaler("cpu")) == [[True, True]] * 2


def _outside(stage):
    return step(stage, [nn.Linear(WIDTH, WIDTH)(each) for each in batches(1)[0]], batches(1)[1])


def _stepped_apart(stage):
    stage.load_state_dict(stage.state_dict() | {"steps": stage.replica})
    step(stage, *batches(1))


def _changed(change):
    def work(stage):
        stage.replica and change(stage.module)
        step(stage, *batches(1))

    return work


@pytest.mark.parametrize(
    ("work", "kind", "text"),
    [
        (_outside, tl.GradientError, "outside this stage"),
        (_stepped_apart, tl.MismatchError, r"earlier step\(\) calls is 1 in replica 1 but 0"),
        (lambda stage: stage.step(*batches(1), [1] if stage.replica else None), tl.MismatchError, "use of weights"),
        (_changed(lambda module: module.double()), tl.MismatchError, "All replicas need the same model"),
        (_changed(lambda module: module[0].bias.requires_grad_(False)), tl.MismatchError, "frozen in only some"),
        (lambda stage: stage.save("-") if stage.replica else step(stage, *batches(1)), tl.MismatchError, "same calls"),
    ],
)
def test_replicas_that_would_drift_apart_are_refused(work, kind, text):
    with pytest.raises(kind, match=text):
        on_replicas(layers(1), work)


def test_replicas_on_threads_need_modules_of_their_own():
    def peer(replica, client):
        Stage(module, client, 0, 1, replicas=2, replica=replica).forward(batches(1)[0])

    module = Then(torch.tanh)
    with pytest.raises(ValueError, match="holds the same parameter objects"):
        run_peers(*(functools.partial(peer, replica) for replica in range(2)))


def test_a_rank_finds_its_place(join, monkeypatch):
    with pytest.raises(ValueError, match="pass replica= beside replicas="):
        Stage(nn.Identity(), join(), 0, 2, replicas=2)
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "6")
    stage = split(whole := model(), join(), replicas=2)
    assert (stage.index, stage.num_stages, stage.replica, stage.replicas, stage.device.type) == (2, 3, 1, 2, "cpu")
    assert all(whole.get_parameter(name) is each for name, each in stage.named_parameters())
    assert Stage(nn.Identity(), join(), 1, 2, replicas=3).replica == 2
    for options, text in [
        ({"replicas": 4}, "shared equally"),
        ({"num_stages": 2}, "has no place"),
        ({"replica": 1}, "less than"),
    ]:
        with pytest.raises(ValueError, match=text):
            split(model(), join(), **options)


@pytest.mark.parametrize("loads_first", [False, True])
def test_the_first_call_starts_them_equal_also_beside_a_load(tmp_path, loads_first):
    """A load finds nothing before it, or the first replica makes it alone while the other is in `load`."""

    def work(stage):
        stage.module[0].bias.data.add_(stage.replica)
        if loads_first:
            with pytest.raises(FileNotFoundError):
                stage.load(tmp_path)
        else:
            stage.replica or stage.forward(None if stage.index else inputs)
            assert stage.load(tmp_path, missing_ok=True) == 0
        return stage.forward(None if stage.index else inputs)

    inputs, _ = batches(1)
    assert_same(*on_replicas(layers(2), work))
