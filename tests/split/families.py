"""Small random models of transformers, and padded batches for them."""

import pytest
import torch

VOCABULARY = 50
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
_DECODER = _COMMON | _SIZES | {"num_key_value_heads": 1, "initializer_range": 0.3}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2, "decoder_start_token_id": 0}
_BART = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 3, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
_FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", _COMMON | {"n_embd": 16, "n_layer": 4, "n_head": 2, "initializer_range": 0.3}),
    "bert": ("BertForMaskedLM", _COMMON | _SIZES),
    "t5": ("T5ForConditionalGeneration", _COMMON | _T5 | {"initializer_factor": 2.0}),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 4, "output_router_logits": True}),
    "vit": ("ViTForImageClassification", _SIZES | {"image_size": 8, "patch_size": 4}),
    "mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": 3}),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | {"sliding_window": 3, "head_dim": 8}),
    "opt": ("OPTForCausalLM", _COMMON | _SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 8, "init_std": 0.3}),
    "bart": ("BartForConditionalGeneration", _COMMON | _BART | {"init_std": 0.3}),
}


def make(family, **settings):
    name, defaults = _FAMILIES[family]
    kind = getattr(pytest.importorskip("transformers"), name)
    config = kind.config_class(**defaults | settings)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    return kind(config)


def prompt(length=5, seed=0):
    ids = torch.randint(3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[0, : seed % 3 + 1] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def batches(family):
    if family == "vit":
        return [{"pixel_values": torch.randn(n, 3, 8, 8), "labels": torch.arange(n) % 2} for n in (2, 3, 1)]
    prompts = [{key: each.flip(1) for key, each in prompt(5 + i, i).items()} for i in range(3)]
    return [each | {"labels": each["input_ids"].masked_fill(each["attention_mask"] == 0, -100)} for each in prompts]
