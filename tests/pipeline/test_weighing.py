"""Without weights, a step gives the loss and the gradient of one pass over the whole batch."""

import copy
import datetime
import functools
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint

import tensorlink as tl
from tensorlink._torch.parallel import store_of, takes_cpu_tensors
from tensorlink.pipeline import Stage
from tensorlink.pipeline._hooks.process_groups import sum_in_store

from ..support.helpers import in_processes
from .support import SCHEDULES, WIDTH, Then, chained, gradients, layers, on_stages, on_the_same_clients

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(2, 10, 5, WIDTH, generator=GENERATOR)
CLASSES = torch.randint(1, WIDTH, (10, 5), generator=GENERATOR)
IS_PADDING = torch.arange(5) >= torch.tensor([5, 5, 4, 1, 2, 1, 0, 0, 0, 3])[:, None]
LABELS = CLASSES.masked_fill(IS_PADDING, -100)
LATE_LABELS = LABELS.roll(4, 0)  # the first micro-batch has none
PROMPTED = torch.cat([LABELS[:3].index_fill(1, torch.tensor(0), -100), LABELS[3:]])


def entropy(output, labels, **options):
    return cross_entropy(output.flatten(0, 1), labels.flatten(), **options)


def by_hand(output, labels):
    return entropy(output, labels, reduction="none").sum() / (labels != -100).sum()


def from_zero(output, target):
    loss = torch.zeros(())
    loss += (output - target).square().sum()
    return loss


MEANS = {
    "squares": (mse_loss, Y),
    "a sum over the rows": (lambda o, t: (o - t).square().sum() / len(o), Y),
    "a sum times one over the rows": (lambda o, t: 1 / (2 * len(o)) * (o - t).square().sum(), Y),
    "a sum of one mean": (lambda o, t: mse_loss(o, t).sum(), Y),
    "a mean and a penalty": (lambda o, t: mse_loss(o, t) + torch.ones(3, requires_grad=True).sum(), Y),
    "no target": (lambda o, _: o.square().mean(), None),
    "padded labels": (entropy, LABELS),
    "padded labels by hand": (by_hand, LABELS),
    "labels that begin late": (entropy, LATE_LABELS),
    "labels in two dimensions": (lambda o, t: cross_entropy(o.transpose(1, 2), t), LABELS),
    "smoothed labels": (functools.partial(entropy, label_smoothing=0.1), LABELS),
    "another ignore_index": (functools.partial(entropy, ignore_index=0), LABELS.clamp(min=0)),
    "bytes": (lambda o, t: entropy(o, t.long(), ignore_index=255), CLASSES.masked_fill(IS_PADDING, 255).byte()),
    "class weights": (functools.partial(entropy, weight=torch.arange(1.0, WIDTH + 1)), LABELS),
    "shifted labels": (lambda o, t: entropy(o[:, :-1], t[:, 1:]), LABELS),
    "shifted labels after a prompt": (lambda o, t: entropy(o[:, :-1], t[:, 1:]), PROMPTED),
    "unshifted labels after a prompt": (entropy, PROMPTED),
    "a mean over rows of padded labels": (
        lambda o, t: entropy(o, t, reduction="none").view_as(t).sum(1).mean(),
        LABELS,
    ),
    "a checkpointed loss": (lambda o, t: checkpoint(entropy, o, t, use_reentrant=False), LABELS),
}
SUMS = {
    "sum": (lambda o, t: (o - t).square().sum(), Y),
    "reduction": (functools.partial(mse_loss, reduction="sum"), Y),
    "negated and cast": (lambda o, t: -(o * t).double().sum().float(), Y),
    "halved": (lambda o, t: 0.5 * (o - t).square().sum(), Y),
    "two": (lambda o, t: functional.l1_loss(o, t, reduction="sum") - 0.5 * o.sum(), Y),
    "added to zero": (from_zero, Y),
    "labels": (functools.partial(entropy, reduction="sum", label_smoothing=0.1), LATE_LABELS),
}


def check(inputs, targets, whole_loss, modules=None, targets_on=0, **options):
    """A validation step, and then a real one."""
    modules = modules or layers(4 if options.get("schedule") == "interleaved" else 2)
    whole = copy.deepcopy(modules)
    expected = whole_loss(functools.partial(chained, whole))
    expected.backward()

    def work(stage):
        data = None if stage.index else inputs, targets if stage.index == targets_on else None
        with torch.inference_mode():
            validated = stage.step(*data)
        return [validated, stage.step(*data)]

    torch.testing.assert_close(on_stages(modules, work, **options)[-1], [expected.detach()] * 2)
    torch.testing.assert_close(list(map(gradients, modules)), list(map(gradients, whole)))


def chunks(target):
    return [None] * 4 if target is None else target.split(3)


@pytest.mark.parametrize(("targets_on", "recompute"), [(0, False), (1, True)])
@on_the_same_clients(schedule=SCHEDULES, case=["squares", "labels that begin late"])
def test_under_every_schedule(run, schedule, targets_on, recompute, case):
    loss_fn, target = MEANS[case]
    options = {"loss_fn": loss_fn, "schedule": schedule, "recompute": recompute, "targets_on": targets_on}
    check(X.split(3), chunks(target), lambda model: loss_fn(model(X), target), run=run, **options)


@on_the_same_clients(case=MEANS)
def test_a_mean_counts_by_what_it_has_averaged(run, case):
    loss_fn, target = MEANS[case]
    check(X.split(3), chunks(target), lambda model: loss_fn(model(X), target), loss_fn=loss_fn, run=run)


@on_the_same_clients(case=SUMS)
def test_sums_count_alike(run, case):
    loss_fn, target = SUMS[case]
    check(X.split(3), chunks(target), lambda model: loss_fn(model(X), target) / 4, loss_fn=loss_fn, run=run)


@pytest.mark.slow
def test_the_loss_after_a_compiled_module():
    modules = [*layers(1), Then(torch.compile(lambda h: h.tanh(), backend="aot_eager", dynamic=True))]
    loss_fn, target = MEANS["shifted labels"]
    check(X.split(3), chunks(target), lambda model: loss_fn(model(X), target), modules, loss_fn=loss_fn)


def test_labels_beside_other_targets():
    targets = [{"labels": each, "ids": each.abs(), "temperature": torch.tensor(2.0)} for each in LABELS.split(3)]
    for loss in (entropy, by_hand):
        check(X.split(3), targets, lambda m, f=loss: f(m(X), LABELS), loss_fn=lambda o, t, f=loss: f(o, t["labels"]))


def masked_squares(output, target, mask):
    return ((output - target).square().mean(-1) * mask).sum() / mask.sum().clamp(min=1)


MASKED = {
    "squares": masked_squares,
    "spread": lambda o, t, mask: ((o - t) * mask[..., None]).square().sum() / (WIDTH * mask.sum() + 1e-8),
    "shifted": lambda o, t, mask: masked_squares(o[:, :-1], t[:, 1:], mask[:, 1:]),
    "no use of the mask": lambda o, t, _: (o - t).square().sum() / (5 * len(o)),
}


@pytest.mark.parametrize(
    ("case", "mask"),
    [
        ("squares", ~IS_PADDING),
        ("squares", (LATE_LABELS > 0).long()),
        ("squares", (~IS_PADDING).index_fill(0, torch.tensor(2), True).float()),  # it keeps all of the first
        ("spread", ~IS_PADDING),
        ("shifted", ~IS_PADDING),
        ("no use of the mask", (~IS_PADDING).index_fill(0, torch.tensor(2), True)),
    ],
)
def test_a_masked_mean_counts_by_its_mask(case, mask):
    loss, targets = MASKED[case], list(zip(Y.split(3), mask.split(3), strict=True))
    check(X.split(3), targets, lambda model: loss(model(X), Y, mask), loss_fn=lambda o, t: loss(o, *t))


class Labelled(nn.Linear):
    """Takes a batch with its labels, as a model of transformers that is cut by hand."""

    def __init__(self, loss_fn=None):
        super().__init__(WIDTH, WIDTH)
        self.loss_fn = loss_fn

    def forward(self, batch):
        hidden = super().forward(batch["x"])
        return self.loss_fn(hidden, batch["labels"]) if self.loss_fn else batch | {"x": hidden}


def labelled(loss_fn):
    inputs = [{"x": x, "labels": labels} for x, labels in zip(X.split(3), LABELS.split(3), strict=True)]
    modules, whole = [Labelled(), Labelled(loss_fn)], {"x": X, "labels": LABELS}
    check(inputs, [None] * 4, lambda model: model(whole), modules, loss_fn=lambda output, _: output)


def test_labels_among_the_inputs():
    labelled(MEANS["shifted labels"][0])


def test_labels_that_are_counted_in_an_unknown_way_are_refused():
    with pytest.raises(tl.GradientError, match="Pass weights="):
        labelled(lambda output, labels: entropy(output[:, 2:], labels[:, 2:]))


def mean_square(output, _):
    return output.square().mean()


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: (torch.eye(WIDTH), x, torch.tensor(1)), lambda table, x, _: x @ table),
        (torch.Tensor.numpy, torch.tensor),
    ],
)
def test_the_rows_of_inputs_that_are_more_than_a_tensor(wrap, unwrap):
    modules = [Then(unwrap, first=True), *layers(1)]
    inputs = list(map(wrap, X.split(3)))
    check(inputs, [None] * 4, lambda model: mean_square(model(wrap(X)), None), modules, loss_fn=mean_square)


@pytest.mark.parametrize(
    ("equal", "unequal", "embed"),
    [
        ([["a", "b"], ["c", "d"]], [["a", "b"], ["c"]], lambda words: X[[ord(each) % 10 for each in words]]),
        ([(X[:2], X[:5]), (X[2:4], X[5:])], [(X[:2], X[:5]), (X[2:5], X[6:])], lambda nodes, edges: nodes),
    ],
)
def test_without_a_size_only_equal_shapes_sums_or_weights_will_do(equal, unequal, embed):
    def run(inputs, loss_fn, weights=None):
        work = lambda s: (s.step() if s.index else s.step(inputs, [None] * 2, weights), s.losses)  # noqa: E731
        loss, losses = on_stages([Then(embed, first=True), *layers(1)], work, loss_fn=loss_fn)[-1]
        torch.testing.assert_close(loss, sum(losses) / 2)

    run(equal, mean_square)
    run(unequal, mean_square, [1, 1])
    run(unequal, lambda output, _: output.sum())
    with pytest.raises(tl.GradientError, match="Pass weights="):
        run(unequal, mean_square)


def test_a_batch_without_any_label_is_as_in_the_unsplit_model():
    modules, labels = layers(2), torch.full_like(LABELS, -100)
    work = lambda stage: stage.step() if stage.index else stage.step(X.split(3), labels.split(3))  # noqa: E731
    assert on_stages(modules, work, loss_fn=entropy)[-1].isnan()
    assert not any(each.grad.any() for each in nn.ModuleList(modules).parameters())


# The rows of each replica's micro-batches, the loss, and whether weights are passed.
REPLICATED = {
    "weights": ([[0, 1, 2], [3, 4, 5]], [[6, 7]], "squares", True),
    "rows": ([[0, 1, 2], [3, 4, 5]], [[6, 7]], "squares", False),
    "one micro-batch each": ([[0, 1, 2]], [[3]], "squares", False),
    "labels": ([[6, 7], [0, 1]], [[3, 4], [5, 9]], "shifted labels", False),
    "a replica without labels": ([[0, 1], [2]], [[6], [7, 8]], "padded labels", False),
}
LAYOUTS = [("ddp", "ddp"), ("ddp", "frozen"), ("fsdp", "fsdp")]


def replica_of_a_stage(folder, index, replica, client):
    from torch.distributed.fsdp import fully_shard  # slow to import

    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    store = dist.FileStore(str(folder / f"stage{index}"), 2)
    dist.init_process_group("gloo", store=store, rank=replica, world_size=2, timeout=datetime.timedelta(seconds=60))
    mesh, results = dist.init_device_mesh("cpu", (2,)), {}
    wrap = {
        "ddp": nn.parallel.DistributedDataParallel,
        "fsdp": functools.partial(fully_shard, mesh=mesh),
        "frozen": lambda part: part.requires_grad_(False),
    }
    for case, layout in itertools.product(REPLICATED, LAYOUTS):
        rows, (loss_fn, target) = REPLICATED[case][replica], MEANS[REPLICATED[case][2]]
        part, name = layers(2)[index], f"{case} {layout} {replica}"
        stage = Stage(wrap[layout[index]](part), client, index, 2, loss_fn=loss_fn, name=name)
        weights = list(map(len, rows)) if REPLICATED[case][3] else None
        stage.step(None, [target[each] for each in rows], weights) if index else stage.step([X[each] for each in rows])
        gradient = part[0].weight.grad
        results[case, layout] = gradient.full_tensor() if layout[index] == "fsdp" else gradient
    for seed in (None, 0):
        part, masks = Then(lambda h: h), results.setdefault("masks", [])
        part.register_forward_hook(lambda *_, masks=masks: masks.append(tuple(torch.rand(4).tolist())))
        stage = Stage(wrap["ddp"](part), client, index, 2, loss_fn=mse_loss, name=f"{seed} {replica}", seed=seed)
        torch.manual_seed(0)
        stage.step() if index else stage.step([X], [Y])
    late = Stage(layers(1)[0], client, 0, 1, loss_fn=mse_loss, name=f"late {index} {replica}")
    wrap["fsdp"](late.module)
    with pytest.raises(ValueError, match="sharded after"):
        late.step([X], [Y])
    assert takes_cpu_tensors(dist.group.WORLD)
    assert [sum_in_store(store_of(dist.group.WORLD), replica, 2, n + replica / 2) for n in range(3)] == [0.5, 2.5, 4.5]
    dist.barrier()
    dist.destroy_process_group()
    return results


@pytest.fixture(scope="module")
def replicated(tmp_path_factory):
    folder, places = tmp_path_factory.mktemp("stores"), list(itertools.product(range(2), range(2)))
    results = in_processes(*(functools.partial(replica_of_a_stage, folder, *each) for each in places), time_limit=170)
    return dict(zip(places, results, strict=True))


@pytest.mark.slow
@pytest.mark.timeout(180)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", REPLICATED)
def test_weights_count_across_replicas(replicated, case, layout):
    *by_replica, loss, _ = REPLICATED[case]
    rows, whole = [row for replica in by_replica for each in replica for row in each], layers(2)
    whole[1].requires_grad_(layout[1] != "frozen")
    MEANS[loss][0](chained(whole, X[rows]), MEANS[loss][1][rows]).backward()
    for (index, _), results in replicated.items():
        torch.testing.assert_close(results[case, layout], whole[index][0].weight.grad)


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_replicas_that_are_seeded_alike_draw_different_numbers(replicated):
    assert len({mask for results in replicated.values() for mask in results["masks"]}) == 8
