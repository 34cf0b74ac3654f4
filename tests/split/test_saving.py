"""`save_pretrained` writes what the unsplit model's would, whole or not at all."""

import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from .families import batches, make
from .support import Net, on_stages

pytestmark = pytest.mark.slow


def save(model, count, folder, **options):
    on_stages(model, count, lambda stage: stage.save_pretrained(folder), **options)


def assert_holds(folder, model):
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    if model.can_generate():
        assert loaded.generation_config.max_new_tokens == model.generation_config.max_new_tokens


def test_a_folder_of_the_first_release_loads_and_can_be_saved_over(tmp_path):
    from transformers import AutoConfig, GPT2LMHeadModel

    stored = Path(__file__).with_name("pretrained_v1")  # never written again: later versions must go on reading it
    folder, ids = shutil.copytree(stored, tmp_path / "run"), torch.arange(8)[None]
    with torch.device("meta"):
        model = GPT2LMHeadModel(AutoConfig.from_pretrained(folder))

    def work(stage):
        loss = stage.step([{"input_ids": ids, "labels": ids}])
        stage.save_pretrained(folder)
        return loss

    assert on_stages(model, 2, work, checkpoint=folder)[-1].item() == pytest.approx(2.7929759)
    assert_holds(folder, GPT2LMHeadModel.from_pretrained(stored))


def crashes_of(model, folder):
    """Saves it, and returns copies of the folder as it was before each change."""

    def watched(change):
        def copy_and_change(path, *args, **kwargs):
            with lock:
                if not kwargs.get("dir_fd") and str(folder) in str(path):
                    copies.append(folder.with_name(str(len(copies))))
                    shutil.copytree(folder, copies[-1], symlinks=True, ignore=shutil.ignore_patterns(".draft*"))
                return change(path, *args, **kwargs)

        return copy_and_change

    copies, lock = [], threading.Lock()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", watched(os.replace))
        patch.setattr(os, "unlink", watched(os.unlink))
        save(model, 2, folder)
    return copies


@pytest.mark.parametrize("earlier_stages", [0, 2])
def test_a_crash_at_any_moment_leaves_one_whole_checkpoint(earlier_stages, tmp_path):
    """The two models differ in their weights, and in both their configs."""
    folder = tmp_path / "run"
    old, new = make("llama"), make("llama", intermediate_size=20, initializer_range=0.1)
    new.generation_config.max_new_tokens = 7
    save(old, earlier_stages, folder) if earlier_stages else old.save_pretrained(folder)
    (folder / "tokenizer.json").write_text("{}")
    copies = crashes_of(new, folder)
    are_new = [json.loads((each / "config.json").read_text())["intermediate_size"] == 20 for each in copies]
    assert are_new == sorted(are_new) and len(set(are_new)) == 2
    for each, is_new in zip(copies, are_new, strict=True):
        assert_holds(each, new if is_new else old)
    for each in (folder, copies[are_new.index(True)], copies[are_new.index(True) - 1]):
        save(old, 1, each)  # it clears away what a crash, or a save with more stages, has left
        assert_holds(each, old)
        assert len(list(each.glob("*safetensors*"))) == 2 and not list(each.glob(".*"))
        assert (each / "tokenizer.json").exists() and not any(path.is_symlink() for path in each.iterdir())


@pytest.mark.parametrize("has_links", [True, False])
def test_a_crash_at_any_moment_leaves_the_adapters_with_their_own_configs(has_links, monkeypatch, tmp_path):
    def adapted(rank):
        model = peft.get_peft_model(make("llama"), peft.LoraConfig(r=rank))
        model.add_adapter("other", peft.LoraConfig(r=rank))
        return model

    def ranks_in(folder):
        found = set()
        for each in (folder, folder / "other"):
            if not (each / "adapter_config.json").exists():
                return None
            found |= {peft.PeftConfig.from_pretrained(each).r}
            found |= {min(weight.shape) for weight in peft.load_peft_weights(each).values()}
        return found

    def refuse(*_):
        raise PermissionError

    peft, folder = pytest.importorskip("peft"), tmp_path / "run"
    adapted(2).save_pretrained(folder)
    if not has_links:
        monkeypatch.setattr(os, "symlink", refuse)
    found = [ranks_in(each) for each in [*crashes_of(adapted(3), folder), folder]]
    assert [ranks for ranks, _ in itertools.groupby(found)] == ([{2}, {3}] if has_links else [{2}, None, {3}])
    assert not any(path.is_symlink() or path.name.startswith(".") for path in folder.rglob("*"))


@pytest.mark.parametrize("in_call", [0, 1])
def test_the_model_is_saved_after_a_ctrl_c_that_found_one_stage_in_a_call(in_call, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    def work(stage):
        for call in (lambda: stage.save_pretrained(tmp_path), stage.full_state_dict):
            stage.step(batches("llama")[:1])
            stage.module.zero_grad()
            if stage.index == in_call:
                with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
                    patch.setattr(stage._chain.before or stage._chain.after, "recv", interrupt)
                    stage.step(batches("llama")[:1])
            state = call()
        return state

    model = make("llama")
    torch.testing.assert_close(on_stages(model, 2, work)[0], model.state_dict(), rtol=0, atol=0)
    assert_holds(tmp_path, model)


def test_a_stage_that_cannot_write_leaves_the_earlier_checkpoint(monkeypatch, tmp_path):
    def full_on_the_last(tensors, *args, **kwargs):
        if "model.norm.weight" in tensors:
            raise OSError("No space left on device")
        write(tensors, *args, **kwargs)

    from safetensors.torch import save_file as write

    old = make("llama")
    save(old, 2, tmp_path)
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", full_on_the_last)
    with pytest.raises(OSError, match="No space"):
        save(make("llama", initializer_range=0.1), 2, tmp_path)
    assert_holds(tmp_path, old)


def test_stages_without_a_shared_folder_on_any_rank_of_a_process_group(monkeypatch, tmp_path):
    model = make("mixtral")
    with monkeypatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: True)
        patch.setattr(dist, "get_rank", lambda: 1)
        on_stages(model, 2, lambda stage: stage.save_pretrained(tmp_path / str(stage.index)))
    shutil.copytree(tmp_path / "1", tmp_path / "0", dirs_exist_ok=True)
    assert_holds(tmp_path / "0", model)


def test_fused_experts_are_taken_apart_a_piece_at_a_time(monkeypatch, tmp_path):
    monkeypatch.setattr("tensorlink.split._transformers.saving._SMALLEST_PIECE", 0)
    make("mixtral", tie_word_embeddings=True).save_pretrained(tmp_path)
    model = type(make("mixtral")).from_pretrained(tmp_path)
    save(model, 1, tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) >= 4
    assert_holds(tmp_path, model)


def test_a_cut_between_weights_that_the_original_format_fuses(tmp_path):
    from transformers import NomicBertConfig, NomicBertModel

    model = NomicBertModel(NomicBertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=2, num_attention_heads=2))
    save(model, 2, tmp_path, at=["layers.1.self_attn.k_proj"])
    assert_holds(tmp_path, model)


def test_only_a_model_of_transformers_is_saved(tmp_path):
    with pytest.raises(TypeError, match="full_state_dict"):
        save(Net(), 2, tmp_path)
