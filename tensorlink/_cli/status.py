"""Lays a server's state out as text."""

from collections.abc import Iterator
from typing import Any

from tensorlink_server.wire.protocol import Wait, describe_wait, printable

from .._base.errors import listed

_KEYS_SHOWN = 40
_UNITS = (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1.0, "B")


def render_status(status: dict[str, Any]) -> str:
    lines = [line for group in status["groups"] for line in _group_lines(group)]
    return "\n".join(map(printable, lines)) or "no members"


def _group_lines(group: dict[str, Any]) -> Iterator[str]:
    yield f"group {group['name']}"
    yield from _table(("member", "host", "pid", "address", "waiting for"), list(map(_member_row, group["members"])))
    links = [(each["name"], listed(each["redialling"])) for each in group["members"] if each["redialling"]]
    yield from _table(("member", "dialling again"), links)
    keys = sorted(group["keys"], key=_needs_attention, reverse=True)
    yield from _table(("key", "receiver", "senders", "rate", "unread"), [_key_row(key) for key in keys[:_KEYS_SHOWN]])
    if len(keys) > _KEYS_SHOWN:
        yield f"  ... and {len(keys) - _KEYS_SHOWN} more keys (--json lists them all)"
    barriers = [
        (each["name"], f"{len(each['arrived'])} of {each['size']}: {', '.join(each['arrived'])}")
        for each in group["barriers"]
    ]
    yield from _table(("barrier", "arrived"), barriers)
    yield from _table(("lost", "cause"), [(each["name"], each["cause"]) for each in group["lost"]])
    yield ""


def _member_row(member: dict[str, Any]) -> tuple[str, ...]:
    return member["name"], member["host"], str(member["pid"]), member["address"], _doing(member["waits"])


def _needs_attention(key: dict[str, Any]) -> tuple[int, bool, float]:
    return key["unread_messages"], not (_receivers(key) and _senders(key)), key["messages_per_second"]


def _rate(key: dict[str, Any]) -> str:
    messages, size = key["messages_per_second"], key["bytes_per_second"]
    scale, unit = next((each for each in _UNITS if size >= each[0]), _UNITS[-1])
    return f"{messages:,.1f}/s ({size / scale:,.1f} {unit}/s)" if messages else "-"


def _key_row(key: dict[str, Any]) -> tuple[str, ...]:
    unread = f"{key['unread_messages']} ({key['unread_bytes']:,} bytes)" if key["unread_messages"] else "-"
    kind = " (published)" if "readers" in key else " (shared)" if "workers" in key else ""
    return key["key"] + kind, _receivers(key) or "-", _senders(key) or "-", _rate(key), unread


def _receivers(key: dict[str, Any]) -> str:
    return key["receiver"] or listed(key.get("workers") or key.get("readers") or ())


def _senders(key: dict[str, Any]) -> str:
    return key.get("publisher") or ", ".join(key["senders"])


def _doing(waits: list[dict[str, Any]]) -> str:
    return "; ".join(map(_wait_text, waits)) or "-"


def _wait_text(wait: dict[str, Any]) -> str:
    peers = (name + " is unreachable" * (name in wait["unreachable"]) for name in wait["peers"])
    details = [", ".join(peers), f"{wait['seconds']:.0f} s", "probable deadlock" * wait["deadlocked"]]
    return f"{describe_wait(Wait(wait['kind'], wait['key']))} ({', '.join(filter(None, details))})"


def _table(heading: tuple[str, ...], rows: list[Any]) -> Iterator[str]:
    if not rows:
        return
    cells = [[printable(cell) for cell in row] for row in (tuple(map(str.upper, heading)), *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield ""
    for row in cells:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
