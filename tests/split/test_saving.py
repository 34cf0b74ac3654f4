"""`save_pretrained` writes what the unsplit model's would, whole or not at all."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from .families import make
from .support import Net, on_stages

pytestmark = pytest.mark.slow


def save(model, count, folder, **options):
    on_stages(model, count, lambda stage: stage.save_pretrained(folder), **options)


def assert_holds(folder, model):
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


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


@pytest.mark.parametrize("earlier_stages", [0, 2])
def test_a_crash_at_any_moment_leaves_one_whole_checkpoint(earlier_stages, monkeypatch, tmp_path):
    """The folder is copied before each change to it. The two models differ in their weights, and in their configs."""

    def watched(change):
        def copy_and_change(path, *args, **kwargs):
            with lock:
                if not kwargs.get("dir_fd") and str(folder) in str(path):
                    copies.append(tmp_path / str(len(copies)))
                    shutil.copytree(folder, copies[-1], ignore=shutil.ignore_patterns(".draft*"))
                return change(path, *args, **kwargs)

        return copy_and_change

    folder, copies, lock = tmp_path / "run", [], threading.Lock()
    old, new = make("llama"), make("llama", intermediate_size=20, initializer_range=0.1)
    save(old, earlier_stages, folder) if earlier_stages else old.save_pretrained(folder)
    (folder / "tokenizer.json").write_text("{}")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched(os.replace))
        patch.setattr(os, "unlink", watched(os.unlink))
        save(new, 2, folder)
    are_new = [json.loads((each / "config.json").read_text())["intermediate_size"] == 20 for each in copies]
    assert are_new == sorted(are_new) and len(set(are_new)) == 2
    for each, is_new in zip(copies, are_new, strict=True):
        assert_holds(each, new if is_new else old)
    for each in (folder, copies[are_new.index(True)], copies[are_new.index(True) - 1]):
        save(old, 1, each)  # it clears away what a crash, or a save with more stages, has left
        assert_holds(each, old)
        assert len(list(each.glob("*safetensors*"))) == 2 and not list(each.glob(".*"))
        assert (each / "tokenizer.json").exists()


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
