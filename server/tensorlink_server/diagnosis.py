"""Reads the server's state for people: why a call is still waiting, and what everybody is doing."""

import difflib
import itertools
from collections.abc import Iterator
from typing import Any

from .state import Group, Key, MemberRecord
from .wire.protocol import PUBLISHED, SHARED, SOLE, Wait, describe_wait, printable

_MEMBERS_SHOWN = 8
_KEYS_COMPARED = 500
_CHARACTERS_COMPARED = 100
_RATES_LAST = 3.0  # a busy member reports every second, so older rates are those of a frozen one

_GRADIENT_CURE = (
    "A member has received a value that expects a gradient, and waits for more before it answers. If that value is "
    "part of a later loss, its sender must not wait yet: keep the tokens, and call client.backward(*tokens) after "
    "the last send. If it is part of no loss, end the receiver's step with client.backward(), or receive it with "
    "grad='off'."
)


def explain(groups: dict[str, Group], member: MemberRecord, waits: list[Wait]) -> Iterator[str]:
    """Sentences on why `member` may be stuck in a call that any one of `waits` would end."""
    group = member.group
    for wait in waits[:_MEMBERS_SHOWN]:
        if wait.kind == "barrier":
            if barrier := group.barriers.get(wait.key):
                names = ", ".join(repr(waiter.info.name) for waiter, _ in barrier.arrivals[:_MEMBERS_SHOWN])
                yield f"{len(barrier.arrivals)} of {barrier.size} have arrived: {names}."
        elif not wait.peers:
            yield from _near_misses(groups, group, wait)
    if not all(wait.peers for wait in waits):
        if len(group.members) == 1:
            yield f"Nobody else is in group {group.name!r}."
        for name, cause in itertools.islice(reversed(group.deaths.items()), _MEMBERS_SHOWN):
            yield f"{name!r} {printable(cause)}."
    stuck = _standstill(member, waits)
    if stuck:
        doings = "; ".join(_doing(*entry) for entry in stuck.items())
        if _is_circle(stuck):
            yield f"Probable deadlock: {doings}."
        else:
            yield f"Everybody is waiting: {doings}. Unless a member has yet to join, one of them must go first."
        if any(each.kind == "gradient" for its_waits in stuck.values() for each in its_waits):
            yield _GRADIENT_CURE
    else:
        awaited = dict.fromkeys(other for wait in waits for other in _awaited(member, wait) if other is not member)
        for other in itertools.islice(awaited, _MEMBERS_SHOWN):
            yield _doing(other, _waits(other)) + "."


def snapshot(groups: dict[str, Group], now: float) -> dict[str, Any]:
    """The state as plain data, with no tickets in it."""
    return {"groups": [_group_status(group, now) for group in groups.values()]}


def _waits(member: MemberRecord) -> list[Wait]:
    return [wait for wait, _ in member.waits]


def _doing(member: MemberRecord, waits: list[Wait]) -> str:
    if not waits:
        return f"{member.info.name!r} is not waiting in tensorlink"
    subjects = (
        describe_wait(wait) + ", but its peer is unreachable" * bool(wait.unreachable)
        for wait in waits[:_MEMBERS_SHOWN]
    )
    return f"{member.info.name!r} is waiting for " + " and ".join(subjects)


def _awaited(member: MemberRecord, wait: Wait) -> list[MemberRecord]:
    """The members that could end a wait."""
    members = member.group.members
    if wait.peers:
        return [members[peer] for peer in wait.peers if peer in members]
    barrier = member.group.barriers.get(wait.key) if wait.kind == "barrier" else None
    excluded = {member, *(waiter for waiter, _ in barrier.arrivals)} if barrier else {member}
    return [other for other in members.values() if other not in excluded]


def _standstill(member: MemberRecord, waits: list[Wait]) -> dict[MemberRecord, list[Wait]]:
    """Everybody that the waits depend on, if each of them is waiting for another of them."""
    stuck = {member: waits}
    unexplored = [member]
    while unexplored:
        current = unexplored.pop()
        for each in stuck[current]:
            awaited = _awaited(current, each)
            has_mail = each.kind == "recv" and any(each.key in other.backlogs for other in awaited)
            if not awaited or has_mail or each.unreachable or each.kind in ("transfer", "call"):
                return {}  # nobody is to blame, a message is on its way, or a service's own threads are at work
            for other in awaited:
                if other not in stuck:
                    if not other.waits:
                        return {}
                    stuck[other] = _waits(other)
                    unexplored.append(other)
    return stuck


def _is_circle(stuck: dict[MemberRecord, list[Wait]]) -> bool:
    """Whether a standstill is sure to be its members' own doing. Else a member that has yet to join may end it."""
    return bool(stuck) and all(_needs_those_present(each.group, wait) for each in stuck for wait in stuck[each])


def _needs_those_present(group: Group, wait: Wait) -> bool:
    if wait.kind == "barrier":
        return wait.key in group.barriers and group.barriers[wait.key].size <= len(group.members)
    return bool(wait.peers) and all(peer in group.members for peer in wait.peers)


def _near_misses(groups: dict[str, Group], group: Group, wait: Wait) -> Iterator[str]:
    receiving = wait.kind in ("recv", "latest")
    unmatched = (
        name
        for name, key in reversed(group.keys.items())
        if name != wait.key and not key.matched and bool(key.receivers) != receiving
    )
    candidates = {name[-_CHARACTERS_COMPARED:].lower(): name for name in itertools.islice(unmatched, _KEYS_COMPARED)}
    close = difflib.get_close_matches(wait.key[-_CHARACTERS_COMPARED:].lower(), candidates, n=3, cutoff=0.5)
    if names := [candidates[each] for each in close] or list(candidates.values())[:3]:
        state = "are sent but not received" if receiving else "have a receiver but no sender"
        yield f"{'Similar' if close else 'Other'} keys that {state}: {', '.join(map(repr, names))}."
    for other in groups.values():
        key = other.keys.get(wait.key)
        if other is not group and key is not None and not key.matched and bool(key.receivers) != receiving:
            yield f"The key is unmatched in group {other.name!r} too, but this is group {group.name!r}."


def _group_status(group: Group, now: float) -> dict[str, Any]:
    return {
        "name": group.name,
        "members": [_member_status(member, now) for member in group.members.values()],
        "keys": [_key_status(name, key, now) for name, key in group.keys.items()],
        "barriers": [
            {"name": name, "size": each.size, "arrived": [waiter.info.name for waiter, _ in each.arrivals]}
            for name, each in group.barriers.items()
        ],
        "lost": [{"name": name, "cause": cause} for name, cause in group.deaths.items()],
    }


def _key_status(name: str, key: Key, now: float) -> dict[str, Any]:
    senders, receivers = ([member.info.name for member in members] for members in (key.senders, key.receivers))
    backlogs = [sender.backlogs[name] for sender in key.senders if name in sender.backlogs]
    rates = [each.rates[name] for each in key.senders if name in each.rates and now - each.rated_at < _RATES_LAST]
    status = {
        "key": name,
        "receiver": receivers[0] if receivers and key.kind == SOLE else None,
        "senders": senders,
        "unread_messages": sum(messages for messages, _ in backlogs),
        "unread_bytes": sum(size for _, size in backlogs),
        "messages_per_second": round(sum((messages for messages, _ in rates), 0.0), 2),
        "bytes_per_second": round(sum(size for _, size in rates)),
    }
    if key.kind == SHARED:
        return status | {"workers": receivers}
    if key.kind == PUBLISHED:
        return status | {"senders": [], "publisher": senders[0] if senders else None, "readers": receivers}
    return status


def _member_status(member: MemberRecord, now: float) -> dict[str, Any]:
    members = member.group.members
    calls: dict[float, list[Wait]] = {}  # the waits of one `wait_any` began together
    for wait, since in member.waits:
        calls.setdefault(since, []).append(wait)
    deadlocked = {since: _is_circle(_standstill(member, waits)) for since, waits in calls.items()}
    return {
        "name": member.info.name,
        "address": member.info.address,
        "host": member.origin.host,
        "pid": member.origin.pid,
        "redialling": list(member.redialling),
        "waits": [
            {
                "kind": wait.kind,
                "key": wait.key,
                "peers": [members[peer].info.name for peer in wait.peers if peer in members],
                "unreachable": [members[peer].info.name for peer in wait.unreachable if peer in members],
                "seconds": round(now - since, 1),
                "deadlocked": deadlocked[since],
            }
            for wait, since in member.waits
        ],
    }
