"""Which uses of one key cannot go together. Each function returns the reason for a refusal, or None."""

from .state import Key, MemberRecord
from .wire.protocol import PUBLISHED, SHARED, SOLE

_ONE_KIND = "a key is either published or a mailbox"
_ALL_SHARE = "either all of a key's receivers pass shared=True, or it has only one"


def against_receiving(name: str, key: Key, member: MemberRecord, kind: str) -> str | None:
    if (key.kind == PUBLISHED) != (kind == PUBLISHED):
        return _refusal(name, key, _ONE_KIND)
    if key.receivers and key.kind != kind:
        return _refusal(name, key, _ALL_SHARE)
    if key.receivers and kind == SOLE and member not in key.receivers:
        return _refusal(name, key, "a key has one receiver")
    return None


def against_sending(name: str, key: Key) -> str | None:
    return _refusal(name, key, _ONE_KIND) if key.kind == PUBLISHED else None


def against_publishing(name: str, key: Key, member: MemberRecord) -> str | None:
    if key.kind != PUBLISHED:
        return _refusal(name, key, _ONE_KIND)
    return _refusal(name, key, "a key has one publisher") if key.senders and member not in key.senders else None


def _refusal(name: str, key: Key, rule: str) -> str | None:
    """None if nobody uses the key."""
    if key.senders and (key.kind == PUBLISHED or not key.receivers):
        user, use = next(iter(key.senders)), "publishes {}" if key.kind == PUBLISHED else "sends on {}"
    elif key.receivers:
        uses = {SOLE: "receives on {}", SHARED: "receives on {} with shared=True", PUBLISHED: "reads {} with latest()"}
        user, use = next(iter(key.receivers)), uses[key.kind]
    else:
        return None
    return f"{user.info.name!r} already {use.format(repr(name))}, and {rule}"
