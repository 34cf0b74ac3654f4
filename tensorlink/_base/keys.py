"""The rules for keys, and for how many of them a client remembers."""

import functools

from tensorlink_server.wire.protocol import MAX_KEY_LENGTH

GRAD_SUFFIX = ":grad"
RESERVED_PREFIX = "tensorlink/"

RECENT_KEYS = 1024


def check_label(what: str, label: object) -> str:
    if not isinstance(label, str):
        raise TypeError(f"{what} must be a str, not {type(label).__name__}")
    if not 0 < len(label) <= MAX_KEY_LENGTH:
        raise ValueError(f"{what} must have 1 to {MAX_KEY_LENGTH:,} characters, not {len(label):,}")
    return str.__str__(label)


def parse_key(key: str) -> tuple[str, bool]:
    """The key without any `:grad`, and whether it had one."""
    return _parse_plain_key(key) if type(key) is str else _parse_key(key)


def _parse_key(key: str) -> tuple[str, bool]:
    is_gradient = isinstance(key, str) and key.endswith(GRAD_SUFFIX)
    base = check_label("a key", key.removesuffix(GRAD_SUFFIX) if is_gradient else key)
    if base.startswith(RESERVED_PREFIX):
        raise ValueError(f"key {key!r}: the prefix {RESERVED_PREFIX!r} is reserved")
    if is_gradient and base.endswith(GRAD_SUFFIX):
        raise ValueError(f"key {key!r}: a gradient has no gradient of its own")
    return base, is_gradient


def check_data_key(key: str, call: str) -> str:
    """For a call that has nothing to do with gradients."""
    base, is_gradient = parse_key(key)
    if is_gradient:
        raise ValueError(f"key {key!r}: the suffix {GRAD_SUFFIX!r} is reserved, and {call} does not take it")
    return base


_parse_plain_key = functools.lru_cache(maxsize=RECENT_KEYS)(_parse_key)
