"""Unmodified models train as they do unsplit."""

import functools

import pytest
import torch
from torch import nn

from tensorlink.testing import assert_model_splits

from ..pipeline.support import SCHEDULES
from .families import batches, make
from .support import Net, assert_trains_as_unsplit, on_stages, rows

slow = pytest.mark.slow


class UNet(nn.Module):
    """Defined in another order than it runs in."""

    def __init__(self):
        super().__init__()
        self.out = nn.Conv2d(4, 1, 1)
        self.ups = nn.ModuleList(nn.ConvTranspose2d(4, 4, 2, 2) for _ in range(2))
        self.merges = nn.ModuleList(nn.Conv2d(8, 4, 3, padding=1) for _ in range(2))
        self.downs = nn.ModuleList(nn.Sequential(nn.Conv2d(n, 4, 3, padding=1), nn.BatchNorm2d(4)) for n in (1, 4))
        self.middle = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(down(x).relu_())
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.out(x).square().mean()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_u_net(schedule):
    torch.manual_seed(0)
    images = [torch.randn(2, 1, size, size) for size in (8, 4, 12)]
    chunks = 2 if schedule == "interleaved" else 1
    assert_trains_as_unsplit(UNet(), images, 4 // chunks, schedule=schedule, chunks=chunks)


@pytest.mark.parametrize("at", [None, ["encoder.layers.1", "decoder"], ["decoder.layers.0.linear1", "decoder.norm"]])
def test_torchs_transformer(at):
    torch.manual_seed(0)
    model = nn.Transformer(8, 2, 2, 2, 16, dropout=0.0)
    inputs = [
        {
            "src": torch.randn(n, 2, 8),
            "tgt": torch.randn(n + 1, 2, 8),
            "tgt_mask": model.generate_square_subsequent_mask(n + 1),
            "src_key_padding_mask": torch.arange(n) >= torch.tensor([[n], [2]]),
        }
        for n in (3, 5)
    ]
    targets = [torch.randn_like(each["tgt"]) for each in inputs]
    assert_model_splits(model, inputs, targets, num_stages=3, at=at, loss_fn=nn.functional.mse_loss)


@pytest.mark.parametrize("options", [{"num_stages": 1}, {"num_stages": 3}, {"at": ["1"]}, {"recompute": True}])
def test_a_sequential(options):
    model = nn.Sequential(nn.Linear(6, 9), nn.ReLU(inplace=True), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 6))
    assert_model_splits(model, rows(), rows(), loss_fn=nn.functional.mse_loss, **options)


@slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5", "mixtral", "vit", "opt", "bart"])
@pytest.mark.parametrize(("count", "schedule"), list(zip([2, 3, 2, 4], SCHEDULES, strict=True)))
def test_families(family, count, schedule):
    chunks = 2 if schedule == "interleaved" else 1
    assert_trains_as_unsplit(make(family), batches(family), count, schedule=schedule, chunks=chunks, tolerance=1e-4)


@slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5", "bart"])
@pytest.mark.parametrize("count", [1, 2])
def test_padded_labels_give_the_whole_batchs_loss_and_gradient(family, count):
    model, ids = make(family), torch.randint(3, 50, (6, 12), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(torch.arange(12) >= torch.tensor([0, 0, 12, 12, 2, 1])[:, None], -100)
    inputs = [{"input_ids": x, "labels": y} for x, y in zip(ids.chunk(3), labels.chunk(3), strict=True)]

    def work(stage):
        with torch.no_grad():
            validated = stage.step(inputs)
        losses = stage.broadcast([validated, stage.step(inputs)])
        return losses, {name: each.grad for name, each in stage.module.named_parameters() if not each.is_meta}

    results = on_stages(model, count, work)
    loss = model(input_ids=ids, labels=labels).loss
    loss.backward()
    for losses, found in results:
        torch.testing.assert_close(losses, [loss.detach()] * 2)
        torch.testing.assert_close(
            found, {name: model.get_parameter(name).grad for name in found}, rtol=1e-3, atol=1e-4
        )


@slow
@pytest.mark.parametrize(
    ("family", "at"),
    [
        ("t5", ["encoder.block.1", "decoder", "decoder.block.2"]),
        ("llama", ["model.layers", "model.layers.1.mlp", "lm_head"]),
        ("mixtral", ["model.layers.1", "model.layers.2", "model.norm"]),
    ],
)
def test_given_cuts_with_hidden_states_and_attentions(family, at):
    model = make(family, attn_implementation="eager")
    inputs = [each | {"output_hidden_states": True, "output_attentions": True} for each in batches(family)]
    assert_model_splits(model, inputs, num_stages=4, at=at)


@slow
@pytest.mark.parametrize("family", ["llama", "t5", "mixtral"])
@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "recompute"])
def test_gradient_checkpointing(family, how):
    model = make(family)
    if how != "recompute":
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    assert_model_splits(model, batches(family), num_stages=3, recompute=how == "recompute")


@slow
def test_autocast_and_frozen_layers():
    model = make("llama")
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[:3].requires_grad_(False)
    autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)
    assert_trains_as_unsplit(model, batches("llama"), 2, context=autocast, tolerance=2e-3)


@slow
def test_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model = peft.get_peft_model(make("llama"), config)
    assert_trains_as_unsplit(model, batches("llama"), 3)
    ids = batches("llama")[0]["input_ids"][1:]
    for tokens in on_stages(model.eval(), 2, lambda stage: stage.generate(input_ids=ids, max_new_tokens=4)):
        assert torch.equal(tokens, model.generate(input_ids=ids, max_new_tokens=4))


@slow
@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_blocks(in_place):
    from tensorlink.pipeline import split
    from tensorlink.testing import run_peers

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def work(model, index, client):
        for number, block in enumerate(model.blocks):
            if in_place:
                block.compile(backend=backend, fullgraph=True)
            else:
                model.blocks[number] = torch.compile(block, backend=backend, fullgraph=True)
        stage = split(model, client, index, 2)
        stage.step(rows()[:1])
        return [each.grad for each in stage.parameters()]

    torch.compiler.reset()
    graphs, whole = [], Net()
    first, last = run_peers(*(functools.partial(work, Net(), index) for index in range(2)))
    whole(rows()[0]).backward()
    torch.testing.assert_close(first + last, [each.grad for each in whole.parameters()])
    assert graphs
