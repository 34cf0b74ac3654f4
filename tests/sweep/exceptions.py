"""The settings that the rules in `configs.py` get wrong, by the type of model."""

SETTINGS = {
    "whisper": {"max_source_positions": 32},
}
