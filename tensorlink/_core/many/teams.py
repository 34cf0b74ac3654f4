"""The ranks of one mesh, which publish or read a key together.

They meet in rounds. Each rank gives the leader, which is the first of them, its vote. A round ends for all once the
leader has every vote, so either all the ranks have met or none has.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tensorlink_server.wire.protocol import MemberInfo, ProtocolError

from ..._base.errors import listed
from ..departures import Departure
from ..frames import ARRIVE, VERDICT, WITHDRAW
from ..operation import Blocked, Operation
from ..peer import Peer
from ..recent import RecentKeys
from ..server import Server
from ..step import Step

LEADER = 0

_Gone = tuple[int, tuple[bytes, str, str | None]]  # a place, and its member's departure


def named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(map(str, ranks))}"


@dataclass(eq=False)
class Team:
    key: str  # its label, which is the same on all its ranks
    subject: str  # the published key
    ranks: tuple[int, ...]  # in torch's process group, by place
    place: int
    used: int = 0
    calls: int = 0  # of `publish`, which the core ignores
    mates: dict[int, MemberInfo] = field(default_factory=dict)  # by place; only the leader knows them all
    gone: dict[int, Departure] = field(default_factory=dict)
    rounds: dict[int, "Round"] = field(default_factory=dict)  # our own, by ticket
    votes: dict[int, tuple[int, bytes]] = field(default_factory=dict)  # at the leader, each with its ticket
    answered: dict[int, int] = field(default_factory=dict)  # likewise, each place's last ticket

    def absentees(self) -> list[int]:
        """The places that the leader is waiting for."""
        return [place for place in range(len(self.ranks)) if place not in self.votes]

    def places_of(self, member: bytes) -> list[int]:
        return [place for place, info in self.mates.items() if info.id == member]


class Round(Operation):
    """One rank's part in a round. It fails if a rank has gone."""

    votes: tuple[bytes | None, ...] = ()  # by place, with None for the absent if it was withdrawn
    tickets: tuple[int, ...] = ()  # likewise, at the leader
    on_end: Callable[["Round"], None] | None = None  # within the step, and at the leader before any other rank hears

    def __init__(self, team: Team, ticket: int, vote: bytes) -> None:
        super().__init__()
        self.team = team
        self.ticket = ticket
        self.vote = vote

    @property
    def is_unanimous(self) -> bool:
        return bool(self.votes) and all(vote == self.vote for vote in self.votes)

    def describe(self) -> Blocked:
        team = self.team
        places = team.absentees() if team.place == LEADER else [LEADER]
        note = f"It has yet to hear from {named([team.ranks[place] for place in places])}."
        return Blocked("mesh", team.subject, [team.mates[place] for place in places if place in team.mates], [note])


class Teams:
    def __init__(self, step: Step, server: Server, peer_of: dict[bytes, Peer]) -> None:
        self.by_label: RecentKeys[Team] = RecentKeys(lambda team: not (team.rounds or team.votes), self._on_forgotten)
        self._step = step
        self._server = server
        self._peer_of = peer_of

    def join(self, label: str, subject: str, ranks: tuple[int, ...], place: int) -> Team:
        team = self.by_label.get(label)
        if team is None or not all(info.id in self._peer_of for info in team.mates.values()):
            self._server.tell("team", label, place)  # the answer makes the links, or makes them again
        team = team or self.by_label.add(Team(label, subject, ranks, place))
        team.used = self._step.next_number()
        return team

    def arrive(self, round: Round) -> None:
        team = round.team
        team.rounds[round.ticket] = round
        if team.place == LEADER:
            self._count(team, LEADER, round.ticket, round.vote)
        elif LEADER in team.gone:
            self._end(round, (), (LEADER, team.gone[LEADER]))
        else:
            self._vote(team)

    def withdraw(self, round: Round) -> None:
        """The round may have ended meanwhile, so its verdict is still to come."""
        team = round.team
        if round.done:
            return
        if team.place == LEADER:
            self._answer(team, [LEADER])
        elif leader := self._leader_of(team):
            leader.say(WITHDRAW, team.key, round.ticket)
        else:
            self._end(round, (None,), None)

    def join_again(self) -> None:
        for team in self.by_label.values():
            self._server.tell("team", team.key, team.place)

    def on_mate(self, label: str, place: int, info: MemberInfo) -> bool:
        """Whether a link to that member is wanted."""
        team = self.by_label.get(label)
        if team is None or team.mates.setdefault(place, info).id != info.id:
            return False
        self._vote(team)
        return True

    def on_link(self, peer: Peer) -> None:
        for team in self.by_label.values():
            for place in team.places_of(peer.info.id):
                team.gone.pop(place, None)
                self._vote(team)

    def on_absent(self, departure: Departure) -> None:
        for team in self.by_label.values():
            for place in team.places_of(departure.member):
                team.gone[place] = departure
                team.votes.pop(place, None)
                self._answer(team, list(team.votes))
                for round in list(team.rounds.values()):
                    self._end(round, (), (place, departure))

    def on_arrive(self, peer: Peer, label: str, place: int, ticket: int, vote: bytes) -> None:
        team = self.by_label.get(label)
        if team is None or team.place != LEADER or not LEADER < place < len(team.ranks):
            return  # we have forgotten it, and the vote comes again when we join
        is_new = ticket > max(team.answered.get(place, 0), team.votes.get(place, (0,))[0])
        if team.mates.setdefault(place, peer.info).id == peer.info.id and is_new:
            self._count(team, place, ticket, vote)

    def on_withdraw(self, peer: Peer, label: str, ticket: int) -> None:
        if (team := self.by_label.get(label)) is None:
            peer.say(VERDICT, label, ticket, (None,), None)
        else:
            places = team.places_of(peer.info.id)
            self._answer(team, [place for place in places if team.votes.get(place, (0,))[0] == ticket])

    def on_verdict(self, _: Peer, label: str, ticket: int, votes: tuple[bytes | None, ...], gone: _Gone | None) -> None:
        if (team := self.by_label.get(label)) and (round := team.rounds.get(ticket)):
            if gone is not None and gone[0] >= len(team.ranks):
                raise ProtocolError("a place outside its team")
            self._end(round, votes, None if gone is None else (gone[0], Departure(*gone[1], self._step.next_number())))

    def _leader_of(self, team: Team) -> Peer | None:
        return self._peer_of.get(team.mates[LEADER].id) if LEADER in team.mates else None

    def _vote(self, team: Team) -> None:
        if leader := self._leader_of(team):
            for round in team.rounds.values():
                leader.say(ARRIVE, team.key, team.place, round.ticket, round.vote)

    def _count(self, team: Team, place: int, ticket: int, vote: bytes) -> None:
        if place in team.votes:
            self._answer(team, [place])
        team.votes[place] = ticket, vote
        if team.gone or len(team.votes) == len(team.ranks):
            self._answer(team, sorted(team.votes))

    def _answer(self, team: Team, places: list[int]) -> None:
        """End the round for those places."""
        if not places:
            return
        tickets, votes = zip(*(team.votes.get(place, (0, None)) for place in range(len(team.ranks))), strict=True)
        gone = min(team.gone.items(), key=lambda each: each[1].clean, default=None)
        for place in places:
            team.answered[place] = ticket = team.votes.pop(place)[0]
            if place == LEADER:
                team.rounds[ticket].tickets = tickets
                self._end(team.rounds[ticket], votes, gone)
            elif peer := self._peer_of.get(team.mates[place].id):
                peer.say(VERDICT, team.key, ticket, votes, gone and (gone[0], gone[1].fields))

    def _end(self, round: Round, votes: tuple[bytes | None, ...], gone: tuple[int, Departure] | None) -> None:
        team = round.team
        del team.rounds[round.ticket]
        if gone is None:
            round.votes = votes
            round.complete(self._step)
        else:
            round.blame(self._step, gone[1], f"rank {team.ranks[gone[0]]} is missing from {team.subject!r}")
        if round.on_end is not None:
            round.on_end(round)
            round.on_end = None

    def _on_forgotten(self, teams: list[Team]) -> None:
        self._server.tell("unteam", tuple(team.key for team in teams))
