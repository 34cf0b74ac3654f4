import pytest
import torch
from torch import nn

from tensorlink.pipeline import SplitError

from .families import batches, make, prompt
from .support import Block, on_stages

slow = pytest.mark.slow


def assert_generates_as_unsplit(model, count, calls, **options):
    """Only the first stage draws, so that with one seed the samples are the unsplit model's too."""

    def generate(target, call, is_first=True):
        if is_first:
            torch.manual_seed(3)
        return target.generate(**prompt(), max_new_tokens=7, **call) if is_first else target.generate()

    expected = [generate(model.eval(), call) for call in calls]
    by_stage = on_stages(
        model, count, lambda stage: [generate(stage, each, stage.index == 0) for each in calls], **options
    )
    torch.testing.assert_close(by_stage, [expected] * count)


@slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "mixtral", "mistral", "gemma2", "opt", "bart"])
@pytest.mark.parametrize(("count", "chunks"), [(3, 1), (2, 2)])
def test_greedy_sampled_and_with_beams(family, count, chunks):
    calls = [{}, {"do_sample": True}, {"num_beams": 3}, {"num_beams": 2, "do_sample": True}, {"use_cache": False}]
    model = make(family, output_router_logits=False) if family == "mixtral" else make(family)
    assert_generates_as_unsplit(model, count, calls, chunks=chunks)


@slow
@pytest.mark.parametrize("at", [["encoder.block.1"], ["decoder"], ["decoder.block.1"]])
def test_any_cut_of_an_encoder_and_a_decoder(at):
    assert_generates_as_unsplit(make("t5"), 2, [{}, {"num_beams": 2}], at=at)


@slow
def test_a_static_cache():
    assert_generates_as_unsplit(make("gemma2"), 3, [{"cache_implementation": "static"}])


@slow
def test_each_stage_caches_its_own_layers_also_after_training_has_left_hooks():
    model = make("mixtral")

    def work(stage):
        stage.step(batches("mixtral"))
        stage.module.eval().config.output_router_logits = False
        result = stage.generate(**prompt(), max_new_tokens=5, return_dict_in_generate=True, output_hidden_states=True)
        cache = next(each for each in result.values() if hasattr(each, "layers"))
        return result.sequences, result.hidden_states, [layer.keys.is_meta for layer in cache.layers]

    by_stage = on_stages(model, 2, work)
    model.eval().config.output_router_logits = False
    expected = model.generate(**prompt(), max_new_tokens=5, return_dict_in_generate=True, output_hidden_states=True)
    for index, (tokens, states, is_elsewhere) in enumerate(by_stage):
        torch.testing.assert_close((tokens, states), (expected.sequences, expected.hidden_states))
        assert is_elsewhere == [layer // 2 != index for layer in range(4)]


@slow
def test_a_time_limit_is_refused():
    with pytest.raises(SplitError, match="max_time"):
        on_stages(make("gpt2"), 2, lambda stage: stage.generate(**prompt(), max_time=1.0))


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 6)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens, memory=None):
        x = self.blocks(self.embed(tokens))
        if memory is not None:
            memory.append(x)
        return x.sum(1) @ self.embed.weight.T

    def generate(self, tokens, count, memory=None):
        for _ in range(count):
            tokens = torch.cat([tokens, torch.multinomial((self(tokens, memory) / 20).softmax(-1), 1)], 1)
        return tokens


def test_a_models_own_generate():
    model, tokens = Writer(), torch.tensor([[1, 2], [3, 4]])
    torch.manual_seed(0)
    expected = model.generate(tokens, 6)
    torch.manual_seed(0)
    torch.testing.assert_close(on_stages(model, 2, lambda stage: stage.generate(tokens, 6)), [expected] * 2)
    with pytest.raises(SplitError, match="the model changes one of its arguments"):
        on_stages(model, 2, lambda stage: stage.generate(tokens, 6, memory=[]))
