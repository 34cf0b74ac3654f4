"""`compress=` acts on activations and their gradients, and on nothing else."""

import copy
import functools

import pytest
import torch
from torch import nn

from tensorlink.pipeline import Stage
from tensorlink.testing import run_peers

from ..split import support as splitting
from ..values.test_compression import noise, squeezed
from .support import SCHEDULES, WIDTH, Then, gradients, layers, on_stages, step, unsplit_step

ROWS = 512


class Squeeze(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, method):
        ctx.method = method
        return squeezed(x, method)

    @staticmethod
    def backward(ctx, gradient):
        return squeezed(gradient, ctx.method), None


def with_lossy_links(modules, method):
    return [part for module in modules for part in (lambda x: Squeeze.apply(x, method), module)][1:]


@pytest.mark.parametrize("method", ["bfloat16", "int8"])
@pytest.mark.parametrize("options", [*({"schedule": each} for each in SCHEDULES), {"recompute": True}], ids=str)
def test_a_step_is_that_of_a_model_with_lossy_links_and_exact_targets(method, options):
    modules, inputs, targets = layers(4), noise(2, ROWS, WIDTH).unbind(), noise(2 * ROWS, WIDTH).chunk(2)
    whole = copy.deepcopy(modules)
    loss = unsplit_step(with_lossy_links(whole, method), inputs, targets)
    *_, got = on_stages(modules, lambda stage: step(stage, inputs, targets), compress=method, **options)
    torch.testing.assert_close(got, loss, rtol=1e-6, atol=0)
    torch.testing.assert_close(list(map(gradients, modules)), list(map(gradients, whole)), rtol=1e-5, atol=1e-8)


def test_gradients_come_back_as_the_activations_went():
    modules, x = layers(2), noise(ROWS, WIDTH)
    whole = copy.deepcopy(modules)
    unsplit_step(with_lossy_links(whole, "int8"), [x], [x])
    run_peers(
        lambda client: Stage(modules[0], client, 0, 2, compress="int8").step([x], [x]),
        lambda client: Stage(modules[1], client, 1, 2, loss_fn=nn.functional.mse_loss).step(),
    )
    torch.testing.assert_close(gradients(modules[0]), gradients(whole[0]), rtol=1e-6, atol=0)


def test_one_link_alone_is_compressed_and_spares_what_is_passed_on():
    class Doubling(nn.Module):
        def forward(self, h, labels):
            return 2 * h, labels

    def work(index, client):
        stage = Stage(Doubling(), client, index, 3, compress="int8" if index == 1 else None)
        return stage.forward(None if index else [(x, labels)])

    x, labels = noise(2, ROWS, WIDTH)
    *_, [got] = run_peers(*(functools.partial(work, index) for index in range(3)))
    torch.testing.assert_close(got, (2 * squeezed(4 * x, "int8"), labels), rtol=0, atol=0)


def test_an_input_that_is_the_only_output_counts_as_an_activation():
    x = noise(ROWS, WIDTH)
    _, [got] = on_stages(
        [nn.Identity()] * 2, lambda stage: stage.forward(None if stage.index else [x]), compress="int8"
    )
    assert torch.equal(got, squeezed(x, "int8"))


def test_tied_weights_sums_and_broadcasts_are_exact():
    weight, x = nn.Parameter(noise(ROWS, WIDTH)), noise(ROWS, WIDTH)

    def work(index, client):
        module = Then(lambda h: h * module.weight)
        module.weight = copy.deepcopy(weight)
        own = []
        module.weight.register_hook(lambda gradient: own.append(gradient.clone()))
        stage = Stage(module, client, index, 2, loss_fn=torch.dist, tied={"w": module.weight}, compress="int8")
        step(stage, [x], [x])
        return own[0], module.weight.grad, stage.broadcast(x), stage.all_reduce(x)

    first, last = run_peers(lambda client: work(0, client), lambda client: work(1, client))
    for got in (first, last):
        torch.testing.assert_close(got[1:], (first[0] + last[0], x, 2 * x), rtol=0, atol=0)


def test_split_compresses_activations_but_not_labels_or_checkpoints():
    def regression(net, x, labels):
        return splitting.in_turn(net, x) - labels + net.bias

    model = splitting.Net(regression, bias=nn.Parameter(noise(ROWS, WIDTH)))
    x, labels = noise(2, ROWS, WIDTH)
    whole = copy.deepcopy(model)
    loss = (nn.Sequential.forward(with_lossy_links(whole.blocks, "int8"), x) - labels + whole.bias).square().mean()

    def work(stage):
        return stage.step([{"x": x, "labels": labels}]), stage.full_state_dict()

    (_, state), *_, (got, _) = splitting.on_stages(
        model, 4, work, at=["blocks.1", "blocks.2", "blocks.3"], compress="int8"
    )
    assert got == loss != whole(x, labels)
    torch.testing.assert_close(state, whole.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_compressed_model_generates_alike_on_all_stages():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=3, n_embd=48, vocab_size=64, bos_token_id=0, eos_token_id=0)).eval()
    options = {"inputs": torch.arange(1, 61)[None], "max_new_tokens": 3, "pad_token_id": 0}
    for tokens in splitting.on_stages(model, 3, lambda stage: stage.generate(**options), compress="int8"):
        assert torch.equal(tokens, model.generate(**options))


def test_a_bad_method_is_refused(join):
    with pytest.raises(ValueError, match="compress must be None, 'bfloat16' or 'int8'"):
        Stage(nn.Identity(), join(), 0, 1, compress="int4")
