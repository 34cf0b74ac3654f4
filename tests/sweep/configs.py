"""Shrinks a family's default config. transformers has no tiny ones, so this goes by the names of the settings."""

import re

VOCABULARY = 128
WORDS = (40, 100)  # the range of the ordinary tokens; the special ones come after it
LAYERS = 4

_DEPTHS = re.compile(
    r"(?!max_|num_kv|num_nextn|num_mtp|mtp|num_dense|num_hash|num_feat|num_adapter|num_conv|first_)"
    r"((\w+_)?(n|num|encoder|decoder|hidden|postnet)_(\w+_)?layers?|layers|(resampler_)?depth|num_blocks"
    r"|num_self_attends_per_block|num_layers_per_stack)"
)
_WIDTHS = (
    r"(\w+_)?hidden_size(_global)?|d_model|n_embd|emb(ed|edding)?_(dim|size)|(hidden_|output_|projection_)?dim"
    r"|word_embed_proj_dim|pooler_output_size|lru_width|\w+put_embedding_size|d_latents|projector_\w+put_dim"
    r"|d_embed|projection_size|adapter_(in|out)_dim|ple_embed_dim|image_token_embed_dim|dim_model_base"
)
_HEADS = r"(\w+_)?(n|num|attention)_(\w+_)?heads?|attention_heads|num_query_groups"
_HEAD_WIDTHS = r"(\w+_)?head_(dim|size)|d_kv|d_head|dim_head|kv_channels|query_pre_attn_scalar"
# The first pattern that matches a setting's name gives its largest value.
_LIMITS = {
    r"qk_(rope|nope)_head_dim|rotary_dim|mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size": 8,
    r"(\w+_)?(intermediate|ffn|ff|mlp|feed_forward|inner)(_\w+)?(_size|_dim)(_mlp)?|d_ff|dff|dim_ff|d_inner": 32,
    r"\w+_rank|hc_lowrank|hidden_size_per_layer_input|num_conv_pos_embeddings|share_expert_dim": 16,
    r"(\w+_)?vocab(_size)?(_per_layer_input|_base)?|num_embeddings|codebook_size|make_ngram\w+": VOCABULARY,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts|num_conv_pos_embedding_groups|o_groups": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"(\w+_)?(n|num)_(\w+_)?experts|zero_expert_num|num_query_tokens|resampler_n_latents|split_ngram_parts": 4,
    r"max_source_positions": 32,
    r"mm_tokens_per_image|index_kpool|attn_layer_period|num_image_tokens": 4,
    r"attn_layer_offset|word_timestamp_layer|word_boundary_layer": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"sliding_window(_size)?|attention_window(_size)?|local_attention|attention_chunk_size|index(er)?_topk": 8,
    r"max_(\w+_)?(position_embeddings|seq_len)|n_positions|model_max_length": 512,
    r"base_channels|latent_channels|num_filters|subsampling_conv_channels|output_channels|conv_channels": 32,
    r"upsample_initial_channel|\w+_embed_dim|codebook_dim|num_latents|classifier_proj_size": 32,
}
_DERIVED = ("per_layer_config", "out_features", "out_indices", "stage_names")
_UNSET = {"vocab_size": VOCABULARY, "num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}


def shrunk(settings, *, width=32, heads=2, sees_small=True):
    """`settings` is a config's `to_dict()`. Without `sees_small`, images keep their size."""
    result = {key: each for key, each in settings.items() if key not in _DERIVED}
    limits = _LIMITS | {_HEAD_WIDTHS: width // heads, _HEADS: heads, _WIDTHS: width}
    depths = {each for key, each in settings.items() if type(each) is int and _DEPTHS.fullmatch(key) and each > LAYERS}
    for key, value in result.items():
        if isinstance(value, dict) and all(isinstance(each, str) for each in value) and "rope" not in key:
            result[key] = shrunk(value, width=width, heads=heads, sees_small=sees_small)
        elif not isinstance(key, str) or isinstance(value, bool):
            continue
        elif re.search(r"drop|jitter|mask_\w+_prob", key) and isinstance(value, float):
            result[key] = 0.0
        elif value is None and re.fullmatch(r"(image|audio)_token_(id|index)", key):
            result[key] = VOCABULARY - 1
        elif re.search(r"(token|image|video|audio)\w*_(id|index)$|^(mask|pad)_index", key):
            result[key] = _token(value)
        elif value is None and key in (unset := _UNSET | {"head_dim": width // heads, "num_key_value_heads": heads}):
            result[key] = unset[key]
        elif "suppress_tokens" in key:
            result[key] = None
        elif key == "vocab_size":
            result[key] = VOCABULARY
        elif type(value) is int and _DEPTHS.fullmatch(key):
            result[key] = min(value, LAYERS)
        elif type(value) is int:
            result[key] = min(value, next((most for name, most in limits.items() if re.fullmatch(name, key)), value))
        elif isinstance(value, list | tuple) and value:
            result[key] = _shrunk_list(key, list(value), depths, limits)
    if settings.get("qk_rope_head_dim") and "head_dim" in settings:
        result |= (
            {"head_dim": result["qk_rope_head_dim"]} if settings["head_dim"] == settings["qk_rope_head_dim"] else {}
        )
    if "image_grid_pinpoints" in settings:
        result["image_grid_pinpoints"] = [[result["vision_config"]["image_size"]] * 2]
    if "mamba_d_head" in settings:
        result |= {"mamba_d_head": settings.get("mamba_expand", 2) * width // heads}
    if "embed_dim" in settings and isinstance(settings.get("num_heads"), list | tuple):
        result["num_heads"] = [heads] * len(settings["num_heads"])
    if (
        sees_small
        and "depths" not in settings
        and all(type(settings.get(key)) is int for key in ("image_size", "patch_size"))
    ):
        result["image_size"] = min(settings["image_size"], 4 * settings["patch_size"])
    return result


def _token(value):
    if isinstance(value, list | tuple):
        return [_token(each) for each in value]
    return WORDS[1] + value % (VOCABULARY - WORDS[1] - 1) if type(value) is int and value >= WORDS[0] else value


def _shrunk_list(key, values, depths, limits):
    if key == "depths" or (key == "depth" and len(values) > 1):
        return [min(each, 2) for each in values]
    if key == "conv_dim":
        return [8] * len(values)
    is_numbers = all(type(each) is int for each in values)
    if is_numbers and re.search(r"(?<!no_rope)(?<!_per)_(layers?|indexes|idxs|ids|indices)$", key):
        return sorted({each % LAYERS for each in values}) if depths or max(values) > LAYERS else values
    if len(values) in depths:  # one for each layer: keep the first of every kind
        firsts = sorted({values.index(each) for each in values})[:LAYERS]
        others = [number for number in range(len(values)) if number not in firsts]
        values = [values[number] for number in sorted([*firsts, *others[: LAYERS - len(firsts)]])]
        if is_numbers:
            most = next((most for name, most in limits.items() if re.match(name, key)), max(values))
            values = [min(each, most) for each in values]
    return values
