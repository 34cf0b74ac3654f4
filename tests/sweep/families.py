"""Every family in transformers' auto classes, at a tiny size, with inputs that the unsplit model takes."""

import contextlib
import inspect
import re
from dataclasses import dataclass

import torch
import transformers
from transformers.models.auto import modeling_auto

from .configs import WORDS, shrunk
from .exceptions import SETTINGS

_KINDS = {
    "vision-language": ["IMAGE_TEXT_TO_TEXT"],
    "speech": ["SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION"],
    "vision": ["IMAGE_CLASSIFICATION"],
    "encoder-decoder": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "masked": ["MASKED_LM"],
    "language": ["CAUSAL_LM"],
}
_SIZES = [{}, {"sees_small": False}, {"width": 128, "heads": 1}, {"width": 64, "heads": 4}]
_MOST_PARAMETERS = 32_000_000


@dataclass
class Family:
    model: torch.nn.Module  # from `from_pretrained`
    folder: str
    batches: list[dict]
    prompts: list[dict]  # for `generate`, if the unsplit model can


def all_families():
    """The kind of each, by the name of its class."""
    found = {}
    for kind, mappings in _KINDS.items():
        for mapping in mappings:
            for names in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").values():
                found.setdefault(names if isinstance(names, str) else names[0], kind)
    return found


def build(name, folder):
    """Raises what the first size raised, if the unsplit model trains at none."""
    kind, errors = getattr(transformers, name), []
    for size in _SIZES:
        try:
            return _build(kind, size, folder)
        except ImportError:
            raise
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _build(kind, size, folder):
    settings = _merged(shrunk(kind.config_class().to_dict(), **size), SETTINGS.get(kind.config_class.model_type, {}))
    for key in ("pad_token_id", "decoder_start_token_id") if settings.get("is_encoder_decoder") else ():
        settings[key] = settings.get(key) or 0
    if kind.__name__.endswith(("ForCausalLM", "LMHeadModel", "LMHead", "Decoder")) and "is_decoder" in settings:
        settings["is_decoder"] = True
    config = kind.config_class.from_dict(settings)
    with torch.device("meta"):
        if (count := kind(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = kind(config).float().eval()
    with torch.no_grad():  # or a norm that was not loaded would go unnoticed, and a zero gate would hide its branch
        for each in model.parameters():
            each.add_(torch.randn_like(each), alpha=0.02)
    batches = _batches(model)
    model.save_pretrained(folder)
    loss_of(model(**batches[0])).backward()
    model = kind.from_pretrained(folder)
    skipped = ("labels", "decoder_input_ids")
    prompts = [{key: each for key, each in batch.items() if key not in skipped} for batch in batches]
    return Family(model, folder, batches, prompts if model.can_generate() else [])


def loss_of(output, target=None):
    loss = output.get("loss")
    return output[0].float().square().mean() if loss is None else loss.mean()


def _merged(settings, changes):
    return settings | {
        key: _merged(settings[key], each) if isinstance(each, dict) and isinstance(settings.get(key), dict) else each
        for key, each in changes.items()
    }


def _batches(model):
    """Two of different lengths, of the first form that the model takes. One with pictures or sound goes first."""
    errors = []
    for form in (_with_media, _plain):
        for number in range(len(form(model, 0))):
            with contextlib.suppress(_Unfit):
                return [_fitted(model, form(model, extra)[number], errors) for extra in (0, 2)]
    raise errors[0]


class _Unfit(Exception):
    pass


def _fitted(model, make, errors):
    """A model that gets the wrong number of tokens for its media says how many it wants."""
    counts = [4]
    for count in counts:
        try:
            with torch.no_grad():
                if loss_of(model(**(batch := make(count)))).isfinite():
                    return batch
            raise ValueError("the loss is not finite")
        except Exception as error:
            errors.append(error)
            if len(counts) == 1 and (wanted := re.search(r"features:? (\d+)", str(error))):
                guesses = (int(wanted[1]) // 2, int(wanted[1]) // 64, int(wanted[1]), 16)
                counts += [each for each in dict.fromkeys(guesses) if 0 < each < 300]
    raise _Unfit


def _setting(model, *names, default=None):
    configs = [getattr(model.config, key, None) for key in ("vision_config", "audio_config", "encoder_config")]
    values = (getattr(config, name, None) for name in names for config in (*configs, model.config))
    value = next((each for each in values if each is not None), default)
    return value[0] if isinstance(value, list | tuple) else value


def _text(length, prefix=()):
    ids = torch.cat([torch.tensor([prefix] * 2, dtype=torch.long), torch.randint(*WORDS, (2, length))], 1)
    mask = torch.ones_like(ids)
    mask[0, 0] = bool(prefix)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def _pictures(model):
    size, patch = _setting(model, "image_size", default=64), _setting(model, "patch_size", default=16)
    images = torch.randn(2, _setting(model, "num_channels", default=3), size, size)
    takes = inspect.signature(model.forward).parameters
    if "image_grid_thw" in takes:
        grid = {"image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
        width = 3 * _setting(model, "temporal_patch_size", default=1) * patch * patch
        return [grid | {"pixel_values": torch.randn(32, *shape)} for shape in [(width,), (3, patch, patch)]]
    sizes = [{}, {"image_sizes": torch.tensor([[size, size]] * 2)}] if "image_sizes" in takes else [{}]
    shapes = (images, images[:, None], images[:, None].repeat(1, 2, 1, 1, 1))
    return [given | {"pixel_values": each} for given in sizes for each in shapes]


def _sounds(model):
    takes = inspect.signature(model.forward).parameters
    bins = _setting(model, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    if "input_features" not in takes:
        return [{"input_values": torch.randn(2, *shape)} for shape in [(4000,), (1, 4000), (32, bins)]]
    masks = [{}] if "input_ids" in takes else [{}, {"attention_mask": torch.ones(2, 64, dtype=torch.long)}]
    return [mask | {"input_features": torch.randn(2, *shape)} for mask in masks for shape in [(bins, 64), (64, bins)]]


def _with_media(model, extra):
    """Text with a picture or a sound in it, as functions of how many tokens stand for that."""
    takes = inspect.signature(model.forward).parameters
    if "input_ids" not in takes or not {"pixel_values", "input_features", "input_values"} & set(takes):
        return []
    medium, media = ("image", _pictures(model)) if "pixel_values" in takes else ("audio", _sounds(model))
    token = _setting(model, f"{medium}_token_id", f"{medium}_token_index")

    def make(each, count):
        batch = _text(6 + extra, () if token is None else [WORDS[0], *[token] * count]) | each
        types = {"mm_token_type_ids", "token_type_ids"} & set(takes) if token is not None else ()
        batch |= {"qformer_input_ids": batch["input_ids"][:, -3:]} if "qformer_input_ids" in takes else {}
        return batch | {key: (batch["input_ids"] == token).long() for key in types}

    return [lambda count, each=each: make(each, count) for each in media]


def _plain(model, extra):
    takes, text = inspect.signature(model.forward).parameters, _text(6 + extra)
    labels = torch.arange(2) if "Classification" in type(model).__name__ else text["labels"][:, :4].clone()
    if "input_ids" in takes:
        given = {"decoder_input_ids": text["input_ids"]} if "decoder_input_ids" in takes else {}
        forms = [text, text | given, {"input_ids": text["input_ids"]} | given]
    else:
        forms = [each | {"labels": labels} for each in (_pictures if "pixel_values" in takes else _sounds)(model)]
    return [lambda count, each=each: each for each in forms]
