"""Introduces the ranks of a mesh to their leader, which has place 0.

A place is filled only once. So if the ranks make new clients, each in its own time, those form a new team.
"""

from .notices import Notices
from .state import MemberRecord


def join(notices: Notices, member: MemberRecord, label: str, place: int) -> None:
    members, own = member.group.members, member.info.id
    teams = member.group.teams.setdefault(label, [])
    fitting = [each for each in teams if each.get(place) == own] or [each for each in teams if place not in each]
    if not fitting:
        teams.append({})
    team = fitting[0] if fitting else teams[-1]
    team[place], member.teams[label] = own, None
    for its_place, id in team.items():
        if (its_place == 0) != (place == 0) and id in members:
            notices.tell(members[id], "mate", label, place, member.info)
            notices.tell(member, "mate", label, its_place, members[id].info)


def leave(member: MemberRecord, labels: tuple[str, ...]) -> None:
    group = member.group
    for label in filter(member.teams.__contains__, labels):
        del member.teams[label]
        present = {id for team in group.teams[label] for id in team.values() if id in group.members}
        active = {id for id in present if label in group.members[id].teams}
        group.teams[label] = [team for team in group.teams[label] if active.intersection(team.values())]
        if not group.teams[label]:
            del group.teams[label]
