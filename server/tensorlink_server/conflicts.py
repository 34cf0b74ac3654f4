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
        return _refusal(name, key, "a key has one receiver" + _cure(next(iter(key.receivers)), member))
    return None


def against_sending(name: str, key: Key) -> str | None:
    return _refusal(name, key, _ONE_KIND) if key.kind == PUBLISHED else None


def against_publishing(name: str, key: Key, member: MemberRecord) -> str | None:
    if key.kind != PUBLISHED:
        return _refusal(name, key, _ONE_KIND)
    if key.senders and member not in key.senders:
        return _refusal(name, key, "a key has one publisher" + _cure(next(iter(key.senders)), member))
    return None


def _cure(holder: MemberRecord, member: MemberRecord) -> str:
    """For a holder that may be the member's predecessor, which a notebook's output or traceback keeps alive."""
    is_same_process = (holder.origin.host, holder.origin.pid) == (member.origin.host, member.origin.pid)
    if not is_same_process and holder.info.name != member.info.name:
        return ""
    return f". If that client is left from an earlier run, GroupClient(name={holder.info.name!r}, replace=True) ends it"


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
