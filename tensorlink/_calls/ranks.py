"""The ranks of a mesh meet in their calls of `publish` and `latest`. That takes no collective, and has a time limit."""

import copy
import hashlib
from time import monotonic
from typing import Any

from tensorlink_server.wire.protocol import pack, unpack

from .._base.errors import LinkTimeout
from .._core.core import Core
from .._core.many.publications import Value
from .._core.many.teams import Team, named
from .._runtime.member import Member
from .._torch.meshes import job_id
from .._values.parts.paths import Ranks

_VERDICT_SECONDS = 1.0  # for the leader's answer to a vote that is withdrawn


def team_label(call: str, key: str, ranks: Ranks) -> str:
    return hashlib.sha256(pack((job_id(), call, key, ranks.all))).hexdigest()


def meet(member: Member, team: Team, vote: object, timeout: float, value: Value | None = None) -> list[Any]:
    """The votes of all the ranks, in order. Raises if one of them is missing. Needs the lock."""
    round, began = member.step(Core.vote, team, pack(vote), value), monotonic()
    try:
        while not round.done:
            member.wait((round,), timeout, began)
    except LinkTimeout as error:
        member.step(Core.withdraw_vote, round)
        member.wait_briefly(round, _VERDICT_SECONDS)
        if not round.done:
            raise
        if absent := [rank for rank, each in zip(team.ranks, round.votes, strict=False) if each is None]:
            raise LinkTimeout(
                f"every rank of the mesh must make this call, but {named(absent)} did not: {error}"
            ) from None
    except BaseException:
        member.step_if_running(Core.withdraw_vote, round)
        raise
    if round.error is not None:
        raise copy.copy(member.step(Core.collect_error, round))
    return [unpack(each or pack(None)) for each in round.votes]
