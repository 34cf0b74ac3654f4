import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tensorlink import PeerLost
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


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append(None)


@slow
def test_the_first_stages_objects_count_and_a_later_stages_streamer_is_fed():
    def stop(tokens, scores):
        return torch.tensor(tokens.shape[1] >= 9).expand(len(tokens))

    def only_odd(tokens, scores):
        return scores.index_fill(1, torch.arange(0, scores.shape[1], 2), -torch.inf)

    def work(stage):
        streamer = Streamer()
        tokens = stage.generate(**options if stage.index == 0 else {}, streamer=streamer if stage.index != 1 else None)
        late = stage.generate(**prompt(), max_new_tokens=30, max_time=0.0 if stage.index == 0 else None)
        return tokens, streamer, late.shape[1]

    model, expected = make("llama").eval(), Streamer()
    options = prompt() | {"max_new_tokens": 20, "stopping_criteria": [stop], "logits_processor": [only_odd]}
    tokens = model.generate(**options, streamer=expected)
    for index, found in enumerate(on_stages(model, 3, work)):
        assert torch.equal(found[0], tokens) and found[1:] == (expected if index != 1 else [], 6)


@slow
@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("chunks", [1, 2])
def test_assisted_decoding(family, chunks):
    model, ids = make(family).eval(), torch.tensor([[5, 6, 7, 5, 6, 7, 5, 6]])
    calls = [{"assistant_model": make("llama", num_hidden_layers=1).eval()}, {"prompt_lookup_num_tokens": 3}]
    expected = [model.generate(ids, max_new_tokens=9, **each) for each in calls]
    found = on_stages(model, 2, lambda s: [s.generate(ids, max_new_tokens=9, **each) for each in calls], chunks=chunks)
    torch.testing.assert_close(found, [expected] * 2)


@slow
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("is_prefilled", [False, True])
def test_a_cache_is_kept_copied_and_cropped_between_calls(is_prefilled):
    def converse(target):
        cache = copy.deepcopy(start)
        first = target.generate(ids, max_new_tokens=4, past_key_values=cache)
        other = copy.deepcopy(cache)
        other.crop(-2)
        turns = [(torch.cat([first, ids], 1), cache), (torch.cat([first[:, :-2], ids], 1), other)]
        replies = [target.generate(each, max_new_tokens=4, past_key_values=its) for each, its in turns]
        return first, replies, cache.get_seq_length(), other.get_seq_length()

    model, ids = make("llama").eval(), prompt()["input_ids"][1:]
    start = pytest.importorskip("transformers").DynamicCache()
    if is_prefilled:
        with torch.no_grad():
            model(ids[:, :3], past_key_values=start)
    torch.testing.assert_close(on_stages(model, 3, converse), [converse(model)] * 3)


@slow
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cache_that_forward_has_filled_is_refused_until_it_is_cropped_back():
    def work(stage):
        cache = pytest.importorskip("transformers").DynamicCache()
        stage.forward([{"input_ids": ids[:, :-1], "past_key_values": cache}])
        with pytest.raises((SplitError, PeerLost), match=r"forward\(\) has filled"):
            stage.generate(ids, max_new_tokens=4, past_key_values=copy.deepcopy(cache))
        cache.crop(1 - ids.shape[1])
        return stage.generate(ids, max_new_tokens=4, past_key_values=cache)

    model, ids = make("llama").eval(), prompt()["input_ids"][1:]
    torch.testing.assert_close(on_stages(model, 2, work), [model.generate(ids, max_new_tokens=4)] * 2)


@slow
def test_no_stage_keeps_a_cache_that_the_program_has_dropped():
    def work(stage):
        stage.generate(**prompt(), max_new_tokens=4, num_beams=2)
        return stage._generation._passes.entries._kept

    assert on_stages(make("t5").eval(), 3, work) == [{}] * 3


@slow
@pytest.mark.parametrize(("family", "at"), [("t5", "decoder"), ("llama", "lm_head"), ("llama", "model.layers.2")])
def test_hidden_states_in_call_after_call(family, at):
    def states(target):
        options = {"max_new_tokens": 2, "return_dict_in_generate": True}
        results = [target.generate(**prompt(), **options, output_hidden_states=each) for each in (True, False, True)]
        return [{key: value for key, value in each.items() if "hidden" in key} for each in results]

    model = make(family).eval()
    torch.testing.assert_close(on_stages(model, 2, states, at=[at]), [states(model)] * 2)


@slow
def test_the_adapters_that_peft_chooses_for_each_row():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=16, init_lora_weights=False)
    model = peft.get_peft_model(make("llama"), config).eval()
    options = prompt() | {"max_new_tokens": 4, "adapter_names": ["__base__", "default"]}
    found = on_stages(model, 2, lambda stage: stage.generate(**options))
    torch.testing.assert_close(found, [model.generate(**options)] * 2)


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


def test_what_a_pass_leaves_in_an_argument_reaches_generate():
    model, tokens, expected, found = Writer(), torch.tensor([[1, 2]]), [], []
    with torch.no_grad():
        model.generate(tokens, 1, expected)
    on_stages(model, 2, lambda stage: stage.generate(tokens, 1, found))
    torch.testing.assert_close(found, expected)


class Remembering(Block):
    past = None

    def forward(self, x):
        self.past = x if self.past is None else self.past + x
        return super().forward(self.past)


class Recurrent(nn.Module):
    """Its state is in attributes, which `generate` resets. That also calls a module inside a block."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Remembering() for _ in range(4)))

    def forward(self, x):
        x = self.blocks(x * self.scale)
        self.position += 1
        return x / self.position

    def generate(self, x, count, on_token=id):
        self.position, self.scale = 0, 1 / count
        for block in self.blocks:
            block.past = None
        for _ in range(count):
            on_token(x := self.blocks[3].linear(self(x)))
        return x, self.position


@pytest.mark.parametrize("count", [1, 3])
def test_state_in_attributes_is_reset_by_generate_and_flows_back(count):
    def twice(target):
        return [target.generate(torch.ones(6), length) for length in (3, 2)]

    torch.testing.assert_close(on_stages(Recurrent(), count, twice), [twice(Recurrent())] * count)


def test_two_threads_outside_serving_take_turns():
    def work(stage):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda _: stage.generate(torch.ones(6), 3), range(2)))

    torch.testing.assert_close(on_stages(Recurrent(), 2, work), [[Recurrent().generate(torch.ones(6), 3)] * 2] * 2)


def test_a_hook_that_generate_registers_is_refused():
    def work(stage):
        stage.generate(torch.ones(6), 2, lambda _: stage.module.blocks[3].register_forward_hook(lambda *_: None))

    with pytest.raises(SplitError, match=r"a hook was registered on 'blocks.3'"):
        on_stages(Recurrent(), 2, work)


def test_a_hook_that_generate_registers_on_the_model_itself_is_run():
    def doubled(target, model):
        return target.generate(torch.ones(6), 3, lambda _: model.register_forward_hook(lambda *each: 2 * each[2]))

    whole = Recurrent()
    found = on_stages(Recurrent(), 2, lambda stage: doubled(stage, stage.module))
    torch.testing.assert_close(found, [doubled(whole, whole)] * 2)


class Answer:
    def __init__(self, values):
        self.values, self.lock = values, threading.Lock()


class Evaluating(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Block(), Block(), nn.Dropout())
        self.answers = 0

    def generate(self, x, on_token=id):
        self.eval()
        try:
            on_token(x := self(x))
            self.answers += 1
            return Answer(self(x))
        finally:
            self.train()


def test_generate_switches_the_mode_on_all_stages_and_returns_an_object_of_its_own():
    def work(stage):
        with pytest.raises((TypeError, PeerLost), match="not callable"):
            stage.generate(torch.ones(6), None)
        assert all(each.training for each in stage.module.modules())
        answer = stage.generate(torch.ones(6))
        assert type(answer) is Answer and all(each.training for each in stage.module.modules())
        with pytest.raises(SplitError, match="stayed on an earlier") if stage.index else contextlib.nullcontext():
            answer.lock.locked()
        return answer.values, stage.module.answers

    torch.testing.assert_close(on_stages(Evaluating(), 2, work), [(Evaluating().generate(torch.ones(6)).values, 1)] * 2)
