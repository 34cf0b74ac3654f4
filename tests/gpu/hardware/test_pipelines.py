"""Pipelines on GPUs get the unsplit model's gradients."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import dropout, mse_loss
from torch.utils.checkpoint import checkpoint

from tensorlink.pipeline import Stage, split

from ...support.gpus import contexts, needs_three_gpus, on_gpus, simulator

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]
WIDTH = 32
PLACES = [(index, replica) for replica in range(2) for index in range(2)]


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        nn.init.zeros_(self.bias)  # so that the layers' biases can be tied
        self.register_buffer("gain", torch.tensor(0.9))  # for DDP to broadcast

    def forward(self, x):
        return super().forward(x).tanh() * self.gain


def layers(count):
    torch.manual_seed(0)
    return [Layer() for _ in range(count)]


def data(seed=1, device="cpu"):
    """Inputs and targets."""
    generator = torch.Generator().manual_seed(seed)
    return [list(torch.randn(5, 3, WIDTH, dtype=torch.float64, generator=generator).to(device)) for _ in range(2)]


def unsplit_gradients(parts, seeds=(1,)):
    model = nn.Sequential(*parts)
    pairs = [pair for seed in seeds for pair in zip(*data(seed), strict=True)]
    torch.stack([mse_loss(model(x), y) for x, y in pairs]).mean().backward()
    return [part.weight.grad for part in parts]


def step(stage, seed=1, device="cuda"):
    return stage.step(*data(seed, device)) if stage.index == 0 else stage.step()


def run_each_schedule(index, client):
    gradients = {}
    for schedule in SCHEDULES:
        for recompute in False, True:
            mine = [each.cuda() for each in layers(6 if schedule == "interleaved" else 3)[index::3]]
            module, name = mine if schedule == "interleaved" else mine[0], f"{schedule} {recompute}"
            stage = Stage(module, client, index, 3, loss_fn=mse_loss, schedule=schedule, name=name, recompute=recompute)
            step(stage)
            gradients[name] = [each.weight.grad.cpu() for each in mine]
    return gradients


@pytest.mark.parametrize("by", ["nccl", "host"])
def test_each_schedule(by):
    for index, results in enumerate(on_gpus(*(functools.partial(run_each_schedule, n) for n in range(3)), by=by)):
        assert len(results) == 2 * len(SCHEDULES)
        for gradients in results.values():
            torch.testing.assert_close(gradients, unsplit_gradients(layers(3 * len(gradients)))[index::3])


def run_without_set_device(index, client):
    device = f"cuda:{index + 1}"
    layer = layers(2)[index].to(device)
    stage = Stage(layer, client, index, 2, loss_fn=mse_loss)
    assert stage.broadcast(layer.gain, source=0).device == layer.gain.device
    step(stage, device=device)
    used = contexts()
    chunks = [each.to(f"cuda:{1 + (index + n) % 2}") for n, each in enumerate(layers(4)[index::2])]
    step(Stage(chunks, client, index, 2, loss_fn=mse_loss, schedule="interleaved", name="chunks"), device=device)
    return used, [each.weight.grad.cpu() for each in (layer, *chunks)]


@needs_three_gpus
def test_inputs_arrive_on_the_modules_gpu_without_set_device():
    results = on_gpus(*(functools.partial(run_without_set_device, index) for index in range(2)), place=False)
    for index, (used, gradients) in enumerate(results):
        assert used == [index + 1]
        expected = [unsplit_gradients(layers(2))[index], *unsplit_gradients(layers(4))[index::2]]
        torch.testing.assert_close(gradients, expected)


def run_replicated(kind, folder, index, replica, client):
    dist.init_process_group("nccl", f"file://{folder}/{index}", rank=replica, world_size=2)
    layer = layers(2)[index].cuda()
    if kind == "ddp":
        module = nn.parallel.DistributedDataParallel(layer)
    else:
        from torch.distributed.fsdp import fully_shard  # importing it takes seconds

        mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, "cuda")
        module = fully_shard(layer, mesh=mesh)
    torch.cuda.synchronize()
    stage = Stage(module, client, index, 2, loss_fn=mse_loss, name=f"replica {replica}", tied={"bias": layer.bias})
    for _ in range(3):  # DDP's second step differs from the others
        module.zero_grad()
        step(stage, seed=replica)
        stage.all_reduce(layer.weight.grad)
        stage.clip_grad_norm_(1e6)
        stage.forward(None if index else data(device="cuda")[0])
    gradient = layer.weight.grad
    gradient = (gradient if kind == "ddp" else gradient.full_tensor()).cpu()
    dist.destroy_process_group()
    return gradient, simulator and simulator.simulator_overlaps()


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_collectives_and_transfers_take_turns(kind, tmp_path):
    results = on_gpus(*(functools.partial(run_replicated, kind, tmp_path, *place) for place in PLACES))
    expected = unsplit_gradients(layers(2), seeds=(0, 1))
    for (index, _), (gradient, overlaps) in zip(PLACES, results, strict=True):
        torch.testing.assert_close(gradient, expected[index])
        assert not overlaps


def run_as_a_replica(index, replica, client):
    layer = layers(2)[index].cuda()
    with torch.no_grad():
        layer.weight += replica  # the first replica's weights count
    step(Stage(layer, client, index, 2, replicas=2, replica=replica, loss_fn=mse_loss), seed=replica)
    return layer.weight.grad.cpu()


@pytest.mark.parametrize("by", ["nccl", "host"])
def test_replicas_get_the_same_bits_of_the_whole_batchs_gradient(by):
    gradients = on_gpus(*(functools.partial(run_as_a_replica, *place) for place in PLACES), by=by)
    torch.testing.assert_close(gradients[:2], unsplit_gradients(layers(2), seeds=(0, 1)))
    torch.testing.assert_close(gradients[2:], gradients[:2], rtol=0, atol=0)


def train_twice_from_a_checkpoint(folder, index, replica, client):
    """The first run saves it after a step. Returns the weights at the end of each run."""
    ends = []
    for name in "first", "resumed":
        module = nn.Sequential(layers(2)[index], nn.Dropout()).cuda()
        stage = Stage(module, client, index, 2, replicas=2, replica=replica, loss_fn=mse_loss, name=name, seed=0)
        optimizer = torch.optim.AdamW(module.parameters())
        done = stage.load(folder, missing_ok=True, optimizer=optimizer)
        assert done == (name == "resumed")
        for number in range(done, 3):
            optimizer.zero_grad()
            step(stage, seed=2 * number + replica)
            optimizer.step()
            if number == 0:
                stage.save(folder, optimizer=optimizer)
        assert optimizer.state[module[0].weight]["exp_avg"].device == module[0].weight.device
        ends.append(module[0].weight.detach().cpu())
    return ends, contexts()


def test_a_resumed_run_ends_as_the_one_that_saved(tmp_path):
    results = on_gpus(*(functools.partial(train_twice_from_a_checkpoint, tmp_path / "run", *place) for place in PLACES))
    for (index, _), ((first, resumed), used) in zip(PLACES, results, strict=True):
        assert torch.equal(first, resumed) and not torch.equal(first, layers(2)[index].weight)
        assert len(used) == 1


def draw_in_a_compiled_checkpoint(client):
    masked = torch.compile(lambda h: checkpoint(dropout, h, use_reentrant=False), backend="aot_eager")
    weight, gradients = nn.Parameter(torch.ones(100, device="cuda")), []
    for number, options in enumerate([{"seed": 0}, {"seed": 0}, {"seed": 0, "recompute": True}, {"recompute": True}]):
        stage = Stage(nn.Identity(), client, 0, 1, loss_fn=lambda *_: masked(weight).sum(), name=f"{number}", **options)
        assert stage.step([None], [None]) == weight.grad.sum()
        gradients.append(weight.grad.tolist())
        weight.grad = None
    client.send("k", weight.detach())
    return gradients


def take_one(client):
    client.recv("k")


def test_dropout_in_a_compiled_checkpoint_follows_the_seed_and_is_replayed():
    first, second, replayed, _ = on_gpus(draw_in_a_compiled_checkpoint, take_one)[0]
    assert first == second == replayed and set(first) == {0, 2}


def run_split(index, client):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=50, n_positions=32, n_embd=16, n_layer=4, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config).eval().cuda()
    whole, ids = copy.deepcopy(model), torch.randint(1, 50, (3, 2, 8)).cuda()
    batches = [{"input_ids": each, "labels": each} for each in ids]
    torch.stack([whole(**batch).loss for batch in batches]).mean().backward()
    stage = split(model, client, index, 2)
    stage.step(batches)
    own = {name: each for name, each in model.named_parameters() if not each.is_meta}
    for name, parameter in own.items():
        torch.testing.assert_close(parameter.grad, whole.get_parameter(name).grad, rtol=1e-3, atol=1e-5)
    prompt = {"input_ids": ids[0], "attention_mask": torch.ones_like(ids[0]), "max_new_tokens": 4, "pad_token_id": 0}
    torch.testing.assert_close(stage.generate(**prompt), whole.generate(**prompt))
    state = stage.full_state_dict()
    if index == 0:
        whole.load_state_dict(state, strict=True)
    return len(own)


def test_split_trains_and_generates():
    pytest.importorskip("transformers")
    assert min(on_gpus(*(functools.partial(run_split, index) for index in range(2)))) > 20
