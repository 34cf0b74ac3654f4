"""The settings that the rules in `configs.py` get wrong, by the type of model."""

_SMALL_HEADS = {"global_head_dim": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GLM_ROPE = {"text_config": {"rope_parameters": {"mrope_section": [2, 3, 3]}}}
_ZAMBA = {"attention_head_dim": 32, "attention_hidden_size": 64, "layers_block_type": ["mamba", "hybrid"] * 2}

SETTINGS = {
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "audio-spectrogram-transformer": {"max_length": 32},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blenderbot": {"encoder_layers": 4},
    "cvt": {"depth": [3, 3, 3], "embed_dim": [8, 8, 8], "num_heads": [1, 1, 1]},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.5, "hidden_dim": 128, "image_size": 64},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4": {"text_config": _SMALL_HEADS},
    "gemma4_text": _SMALL_HEADS,
    "gemma4_unified": {"text_config": _SMALL_HEADS},
    "gemma4_unified_text": _SMALL_HEADS,
    "glm46v": _GLM_ROPE,
    "glm4v": _GLM_ROPE,
    "glm_ocr": _GLM_ROPE,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4": {"vision_config": {"intermediate_size": 128, "vision_output_dim": 32}},
    "mamba2": {"head_dim": 32},
    "rwkv": {"use_cache": False},
    "shieldgemma2": {"yes_token_index": 1, "no_token_index": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"mamba_headdim": 32, "hybrid_layer_ids": [1, 3]},
}
