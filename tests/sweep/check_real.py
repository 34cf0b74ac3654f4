"""Real checkpoints go through `checkpoint=`, LoRA and `save_pretrained` on three processes, and load unsplit."""

import functools

import huggingface_hub
import peft
import pytest
import torch
import transformers

from tensorlink.pipeline import split
from tensorlink.testing import run_peers

MODELS = {
    "google/flan-t5-small": ("AutoModelForSeq2SeqLM", {"task_type": "SEQ_2_SEQ_LM"}),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", {"task_type": "CAUSAL_LM"}),
    "google-bert/bert-base-uncased": ("AutoModelForSequenceClassification", {"task_type": "SEQ_CLS"}),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", {"target_modules": ["q_proj", "v_proj"]}),
}


@pytest.fixture(autouse=True)
def no_connection_left_to_the_hub():
    yield
    huggingface_hub.close_session()


def load(name, folder=None):
    return getattr(transformers, MODELS[name][0]).from_pretrained(folder or name, dtype=torch.float32)


def adapted(name, model):
    return peft.get_peft_model(model, peft.LoraConfig(**MODELS[name][1]))


def tune(model, step, generate, inputs):
    step()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    return generate(**inputs, max_new_tokens=6).tolist() if model.can_generate() else None


def on_stage(name, has_lora, inputs, labels, folder, index, client):
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = getattr(transformers, MODELS[name][0]).from_config(config, dtype=torch.float32)
    model = adapted(name, model) if has_lora else model
    stage = split(model, client, index, 3, checkpoint=name, seed=0)
    tokens = tune(model, lambda: stage.step([inputs | labels]), stage.generate, inputs)
    stage.save_pretrained(folder)
    return tokens


@pytest.mark.timeout(600)
@pytest.mark.parametrize("has_lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("name", MODELS)
def test_it_is_tuned_and_saved_as_the_unsplit_model(name, has_lora, tmp_path):
    inputs = dict(
        transformers.AutoTokenizer.from_pretrained(name)(["Translate: How old are you?"], return_tensors="pt")
    )
    labels = {"labels": torch.tensor([1]) if "bert" in name else inputs["input_ids"]}
    inputs = {"input_features": torch.randn(1, 80, 3000)} if "whisper" in name else inputs
    torch.manual_seed(0)
    whole = adapted(name, load(name)).eval() if has_lora else load(name)
    tokens = tune(whole, lambda: whole(**inputs, **labels).loss.backward(), getattr(whole, "generate", None), inputs)
    peers = (functools.partial(on_stage, name, has_lora, inputs, labels, tmp_path, index) for index in range(3))
    assert run_peers(*peers, processes=True, time_limit=500) == [tokens] * 3
    saved = peft.PeftModel.from_pretrained(load(name), tmp_path) if has_lora else load(name, tmp_path)
    with torch.no_grad():
        found, expected = (each(**inputs, **labels).logits for each in (saved, whole))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
