"""A few families of the sweep, with one or two of each kind."""

import pytest

pytestmark = pytest.mark.slow

SAMPLE = [
    "Qwen3MoeForCausalLM",
    "GPTNeoXForCausalLM",
    "MarianMTModel",
    "BigBirdForMaskedLM",  # builds modules in its forward pass
    "IBertForMaskedLM",  # replaces buffers in it
    "ResNetForImageClassification",
    "LlavaForConditionalGeneration",
    "WhisperForConditionalGeneration",
]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_family_is_right_in_every_check(name, tmp_path):
    pytest.importorskip("transformers")
    from .checks import CHECKS, generation
    from .families import build

    family = build(name, str(tmp_path))
    for check in CHECKS.values():
        if family.prompts or check is not generation:
            check(family)
