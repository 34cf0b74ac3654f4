"""A stage loads and saves only its share of a Hugging Face checkpoint."""

import copy
import functools

import pytest
import torch

from tensorlink.pipeline import SplitError, split
from tensorlink.testing import run_peers

from .families import VOCABULARY, batches, make, prompt
from .support import Net, in_turn, on_stages, rows, size_of

pytestmark = pytest.mark.slow


def empty_like(model):
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def tensors_of(model):
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def assert_loads_as(expected, empty, folder, work=lambda stage: None, count=3, **options):
    """Every stage has exactly its share of `expected`. Returns the results of `work`."""

    def check(stage):
        found = tensors_of(stage.module)
        facts = [{name: (each.dtype, each.requires_grad) for name, each in of.items()} for of in (found, wanted)]
        assert facts[0] == facts[1]
        held = {name: each for name, each in found.items() if not each.is_meta}
        torch.testing.assert_close(held, {name: wanted[name] for name in held}, rtol=0, atol=0)
        assert {each for each in stage.module.parameters() if not each.is_meta} == set(stage.parameters())
        assert not any(each.training for each in stage.module.modules())
        return work(stage)

    wanted = tensors_of(expected)
    return on_stages(empty, count, check, checkpoint=folder, **options)


@pytest.mark.parametrize(
    ("family", "shard_size"), [("llama", "1GB"), ("gpt2", "8KB"), ("t5", "8KB"), ("bert", "1GB"), ("mixtral", "8KB")]
)
def test_load_train_and_save(family, shard_size, tmp_path):
    def work(model, index, client):
        stage = split(model, client, index, 3, checkpoint=tmp_path)
        assert {each for each in model.parameters() if not each.is_meta} == set(stage.parameters())
        stage.step(batches(family))
        torch.optim.SGD(stage.parameters(), lr=0.1).step()
        stage.save_pretrained(tmp_path)

    whole = make(family).eval()
    whole.save_pretrained(tmp_path, max_shard_size=shard_size)
    run_peers(*(functools.partial(work, empty_like(whole), index) for index in range(3)))
    sizes = [size_of(whole, each) for each in batches(family)]
    sum(whole(**each).loss * size / sum(sizes) for each, size in zip(batches(family), sizes, strict=True)).backward()
    torch.optim.SGD(whole.parameters(), lr=0.1).step()
    loaded, report = type(whole).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), whole.state_dict(), rtol=1e-4, atol=1e-4)
    assert len(list(loaded.parameters())) == len(list(whole.parameters()))


def test_a_borrowed_weight_is_read_when_it_is_needed(tmp_path):
    def work(model, index, client):
        return split(model, client, index, 2, checkpoint=tmp_path).forward(rows())

    from safetensors.torch import save_file

    whole = Net(lambda net, x: in_turn(net, x) @ net.blocks[0].linear.weight)
    save_file(whole.state_dict(), tmp_path / "model.safetensors")
    _, outputs = run_peers(*(functools.partial(work, Net(whole.function).to("meta"), index) for index in range(2)))
    torch.testing.assert_close(outputs, [whole(x) for x in rows()])


def test_a_weight_that_was_loaded_after_the_split_is_the_one_that_is_borrowed(tmp_path):
    def work(stage):
        stage.module.load_state_dict(whole.state_dict())
        return stage.forward(rows())

    from safetensors.torch import save_file

    whole = Net(lambda net, x: in_turn(net, x) @ net.blocks[0].linear.weight)
    save_file({name: each + 1 for name, each in whole.state_dict().items()}, tmp_path / "model.safetensors")
    _, outputs = on_stages(Net(whole.function), 2, work, checkpoint=tmp_path)
    torch.testing.assert_close(outputs, [whole(x) for x in rows()])


def test_a_head_that_the_file_keeps_apart_and_modules_that_stay_in_float32(tmp_path):
    def work(model, client):
        optimizer = torch.optim.SGD(model.parameters())
        split(model, client, checkpoint=tmp_path)
        optimizer.step()

    source = make("t5", dropout_rate=0.5)
    empty = empty_like(source).half()
    source.lm_head.weight = torch.nn.Parameter(torch.randn_like(source.lm_head.weight))
    source.generation_config.max_new_tokens = 3
    source.save_pretrained(tmp_path)
    whole = type(source).from_pretrained(tmp_path, dtype=torch.float16)
    assert whole.lm_head.weight is not whole.shared.weight and empty.lm_head.weight is empty.shared.weight
    assert {each.dtype for each in whole.parameters()} == {torch.float16, torch.float32}
    for tokens in assert_loads_as(whole, empty, tmp_path, lambda stage: stage.generate(**prompt())):
        assert torch.equal(tokens, whole.generate(**prompt()))
    with pytest.raises(SplitError, match=r"made before split.* has untied"):
        run_peers(functools.partial(work, empty))


def test_an_optimizer_that_was_made_before_the_split_trains_or_is_refused(tmp_path):
    def work(kind, model, index, client):
        optimizer = kind(model.parameters(), lr=0.1)
        stage = split(model, client, index, 2, checkpoint=tmp_path)
        stage.step(batches("llama")[:1])
        optimizer.step()
        return stage.full_state_dict()

    whole = make("llama")
    whole.save_pretrained(tmp_path)
    whole(**batches("llama")[0]).loss.backward()
    torch.optim.SGD(whole.parameters(), lr=0.1).step()
    state, _ = run_peers(*(functools.partial(work, torch.optim.SGD, empty_like(whole), index) for index in range(2)))
    torch.testing.assert_close(state, whole.state_dict())
    with pytest.raises(SplitError, match="its state is on the meta device"):
        run_peers(*(functools.partial(work, torch.optim.Adagrad, empty_like(whole), index) for index in range(2)))


def test_the_head_of_another_class_is_drawn_as_from_pretrained_draws_it(tmp_path):
    from transformers import BertForSequenceClassification

    make("bert").save_pretrained(tmp_path)
    torch.manual_seed(7)
    whole = BertForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    empty = empty_like(whole)
    assert_loads_as(whole, empty, tmp_path, seed=7)
    torch.manual_seed(7)
    assert_loads_as(whole, empty, tmp_path)


@pytest.mark.parametrize("family", ["llama", "mistral", "bert", "bart"])
def test_new_tokens(family, tmp_path):
    make(family).save_pretrained(tmp_path)
    whole = type(make(family)).from_pretrained(tmp_path)
    empty = empty_like(whole)
    for model in (empty, whole):
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
        model.config.pad_token_id = VOCABULARY
    torch.manual_seed(1)
    assert_loads_as(whole, empty, tmp_path, lambda stage: stage.step(batches(family)))


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens", "o_proj"]}],
    ids=["lora", "dora", "embedding"],
)
def test_adapters_are_made_trained_saved_and_loaded(options, tmp_path):
    def work(stage):
        stage.step(batches("mistral")[:1])
        torch.optim.SGD(stage.parameters(), lr=0.1).step()
        stage.save_pretrained(tmp_path / "split")

    def adapted(model):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options))

    peft = pytest.importorskip("peft")
    base = make("mistral")
    base.save_pretrained(tmp_path / "base")
    whole = type(base).from_pretrained(tmp_path / "base")
    torch.manual_seed(3)
    whole = adapted(whole).eval()
    assert_loads_as(whole, adapted(empty_like(base)), tmp_path / "base", work, seed=3)
    whole(**batches("mistral")[0]).loss.backward()
    torch.optim.SGD(whole.parameters(), lr=0.1).step()
    whole.save_pretrained(tmp_path / "whole")
    found, expected = (peft.load_peft_weights(tmp_path / each) for each in ("split", "whole"))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert {each.name for each in (tmp_path / "split").iterdir()} == {
        each.name for each in (tmp_path / "whole").iterdir()
    }
    assert peft.PeftConfig.from_pretrained(tmp_path / "split") == peft.PeftConfig.from_pretrained(tmp_path / "whole")
    for empty in (adapted(empty_like(base)), empty_like(base)):
        _, (output,) = on_stages(empty, 2, lambda stage: stage.forward([prompt()]), checkpoint=tmp_path / "split")
        torch.testing.assert_close(output.logits, whole(**prompt()).logits, rtol=1e-3, atol=1e-4)


def test_a_trained_adapter_is_not_drawn_anew(tmp_path):
    peft = pytest.importorskip("peft")
    make("llama").save_pretrained(tmp_path)
    empty = peft.get_peft_model(empty_like(make("llama")), peft.LoraConfig(inference_mode=True))
    with pytest.raises(SplitError, match="the adapter's own folder"):
        on_stages(empty, 2, list, checkpoint=tmp_path)


def test_a_pickled_checkpoint_and_compiled_blocks(tmp_path):
    def work(index, client):
        split(models[index], client, index, 2, checkpoint=tmp_path).save_pretrained(tmp_path / "saved")

    whole = make("llama")
    whole.config.save_pretrained(tmp_path)
    torch.save(whole.state_dict(), tmp_path / "pytorch_model.bin")
    models = [empty_like(whole) for _ in range(2)]
    for layers in (each.model.layers for each in models):
        for number in range(len(layers)):
            layers[number] = torch.compile(layers[number], backend="eager")
    run_peers(*(functools.partial(work, index) for index in range(2)))
    torch.testing.assert_close(type(whole).from_pretrained(tmp_path / "saved").state_dict(), whole.state_dict())


@pytest.mark.parametrize("version", ["4.57.1", "6.0.0.dev0"])
def test_another_version_is_refused(version, monkeypatch, tmp_path):
    empty = empty_like(make("gpt2"))
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(SplitError, match=rf"needs transformers 5\.\d+ or a later 5\.x, and this is {version}"):
        on_stages(empty, 1, list, checkpoint=tmp_path)


def test_a_quantized_checkpoint_is_refused(tmp_path):
    from safetensors.torch import save_file

    state = {name: each.to(torch.float8_e4m3fn) for name, each in Net().state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    with pytest.raises(SplitError, match="is quantized"):
        on_stages(Net().to("meta"), 2, list, checkpoint=tmp_path)


def test_what_is_missing_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        on_stages(empty_like(make("gpt2")), 2, list, checkpoint=tmp_path)
    make("gpt2", n_layer=2).save_pretrained(tmp_path)
    with pytest.raises(SplitError, match=r"has no 'transformer\.h\.2\.ln_1"):
        on_stages(empty_like(make("gpt2")), 2, list, checkpoint=tmp_path)
    with pytest.raises(SplitError, match=r"'transformer.wpe.weight' has shape \(9, 16\), but \(1024, 16\)"):
        on_stages(empty_like(make("gpt2", n_layer=2, n_positions=9)), 2, list, checkpoint=tmp_path)
    with pytest.raises(SplitError, match=r"has no 'lm_head\.weight'"):
        on_stages(empty_like(make("gpt2", n_layer=2, tie_word_embeddings=False)), 2, list, checkpoint=tmp_path)
    with pytest.raises(SplitError, match="has no"):
        on_stages(empty_like(make("llama")), 2, list, checkpoint=tmp_path)
    with pytest.raises(SplitError, match="is on the meta device"):
        on_stages(empty_like(make("gpt2")), 2, lambda stage: stage.step(batches("gpt2")))
