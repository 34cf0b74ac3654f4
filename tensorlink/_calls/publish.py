"""`publish`."""

import copy
from time import monotonic

from .._base.errors import KeyConflict, MismatchError
from .._base.keys import check_data_key
from .._core.core import Core
from .._core.many.publications import Value
from .._core.many.teams import LEADER, Team, named
from .._core.operation import Operation
from .._runtime.lifetime import await_handover, dropped
from .._runtime.member import Member
from .._torch.meshes import dtensor_class
from .._values.capture import Flattened
from .._values.compression import DELTA, check_compress
from .._values.encode import flatten
from .._values.parts.extracts import HeldPart
from .._values.parts.paths import ranks_of, tensors_by_path
from .._values.parts.spreading import Spread, spread
from .ranks import meet, team_label
from .send import refusal
from .snapshot import snapshot

_CLAIM_SECONDS = 5.0  # if the server is slower than this, a conflict is raised by a later call


def publish(member: Member, key: str, value: object, compress: str | None) -> None:
    key, team, number = check_data_key(key, "publish()"), None, 0
    if dropped:
        await_handover(member, key)
    if member.cuda is not None:
        member.cuda.refuse_capture(key)
    try:
        ranks = ranks_of(tensors_by_path(value)) if dtensor_class() else None
        if ranks is not None and len(ranks.all) > 1:  # first, so that a call that fails on one rank still counts
            team, number = member.call(_count_call, member, team_label("publish", key, ranks), key, *ranks)
        check_compress(compress, may_be_delta=True)
        is_spread = ranks is not None or compress == DELTA
        flat = (
            spread(value, ranks, member.cuda, compress) if is_spread else flatten(value, False, member.cuda, compress)
        )
    except (TypeError, ValueError) as error:
        raise refusal(key, error, "publish") from error.__cause__
    if isinstance(flat, Spread) and team is not None:
        member.call(_publish_together, member, team, number, flat, compress == DELTA)
    else:
        member.call(_publish, member, key, flat, compress == DELTA)


def _count_call(member: Member, label: str, key: str, ranks: tuple[int, ...], place: int) -> tuple[Team, int]:
    member.check()
    team = member.step(Core.join_team, label, key, ranks, place)
    team.calls += 1
    return team, team.calls


def _publish(member: Member, key: str, flat: Flattened | Spread, is_delta: bool) -> None:
    member.check()
    if isinstance(flat, Spread):
        value = _capture(member, key, flat, is_delta, LEADER)
    else:
        value = Value(flat.layout, [HeldPart(snapshot(member, flat, None, False))], flat.nbytes)
    if error := _refusal_of(member, member.step(Core.publish, key, value)):
        raise copy.copy(error)


def _publish_together(member: Member, team: Team, number: int, flat: Spread, is_delta: bool) -> None:
    """Only calls with the same number make a version. One that the others have given up on fails."""
    member.check()
    key, deadline = team.subject, monotonic() + member.settings.round_trip_timeout
    conflict = _refusal_of(member, member.step(Core.claim, key)) if team.place == LEADER else None
    value, vote = _capture(member, key, flat, is_delta, team.place), (number, flat.form, conflict and str(conflict))
    while True:
        votes = meet(member, team, vote, round(max(deadline - monotonic(), 0), 1), value)
        numbers, forms, conflicts = zip(*votes, strict=True)
        if conflicts[LEADER]:
            raise KeyConflict(conflicts[LEADER])
        if ahead := [rank for rank, each in zip(team.ranks, numbers, strict=True) if each > number]:
            raise MismatchError(
                f"this is call {number} of publish() on {key!r} here, but call {max(numbers)} on {named(ahead)}, so "
                "it makes no version. Every rank of the mesh must make every call"
            )
        if min(numbers) == number:
            break
    if others := [rank for rank, form in zip(team.ranks, forms, strict=True) if form != flat.form]:
        raise MismatchError(
            f"cannot publish {key!r}: the value here differs from that on {named(others)}, in the names, shapes, "
            "dtypes or placements of its DTensors, or in compress="
        )


def _capture(member: Member, key: str, flat: Spread, is_delta: bool, place: int) -> Value:
    shards = HeldPart(snapshot(member, flat.shards, None, False))
    if is_delta:
        member.unlocked(shards.note_changes, flat, member.read(Core.newest_part, key))
        member.check()
    if place != LEADER:
        return Value(b"", [shards], flat.shards.nbytes)
    rest = HeldPart(snapshot(member, flat.rest, None, False))
    return Value(flat.rest.layout, [rest, shards], flat.rest.nbytes + flat.shards.nbytes)


def _refusal_of(member: Member, claim: Operation | None) -> Exception | None:
    if claim is not None and member.read(Core.is_online):
        member.wait_briefly(claim, min(member.settings.round_trip_timeout, _CLAIM_SECONDS))
        return claim.error
    return None
