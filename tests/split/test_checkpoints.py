"""A stage loads and saves only its share of a Hugging Face checkpoint."""

import functools

import pytest
import torch

from tensorlink.pipeline import SplitError, split
from tensorlink.testing import run_peers

from .families import batches, make
from .support import Net, in_turn, on_stages, rows, size_of

pytestmark = pytest.mark.slow


def empty_like(model):
    with torch.device("meta"):
        return type(model)(model.config).eval()


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bert", "gemma2"])
@pytest.mark.parametrize("shard_size", ["1GB", "8KB"])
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


def test_experts_are_saved_so_that_they_load(tmp_path):
    whole = make("mixtral")
    on_stages(whole, 2, lambda stage: stage.save_pretrained(tmp_path))
    torch.testing.assert_close(type(whole).from_pretrained(tmp_path).state_dict(), whole.state_dict())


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
    with pytest.raises(SplitError, match="is on the meta device"):
        on_stages(empty_like(make("gpt2")), 2, lambda stage: stage.step(batches("gpt2")))
