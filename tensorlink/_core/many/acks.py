"""The jobs that this worker has taken with `ack=True`. The channel does not ack them, so they stay with their senders.

A job is only as done as its results are delivered. So a sender may forget it only when the receivers hold what we sent
between taking it and the program's `ack`.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from ..._channel import Message
from ..frames import DONE, FINISHED
from ..mailboxes import Receive
from ..outboxes import Outboxes
from ..peer import Peer
from ..replies import Owed, Replies
from ..step import Step

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25  # between two looks at results that are in transit


@dataclass(eq=False)
class _TakenJob:
    sender: Peer
    id: int
    owed: Owed | None
    could_go_back: bool
    taken_at: int
    acked_at: int = 0

    @property
    def sent(self) -> range:
        """The ids of the messages that may be its results."""
        return range(self.taken_at, self.acked_at)

    def say(self, kind: int) -> None:
        if self.sender.is_open:
            self.sender.say(kind, self.id)


class Acks:
    def __init__(self, step: Step, outboxes: Outboxes, replies: Replies, peer_of: dict[bytes, Peer]) -> None:
        self._step = step
        self._outboxes = outboxes
        self._replies = replies
        self._peer_of = peer_of
        self._held: dict[tuple[Hashable, str], dict[int, _TakenJob]] = {}  # by thread or task and key, and by arrival
        self._finishing: list[_TakenJob] = []  # those whose results are in transit
        self._done: deque[_TakenJob] = deque()  # those whose results have yet to leave, which may take any time
        self._has_timer = False

    def hold(self, receive: Receive, message: Message, owed: Owed | None) -> None:
        """Before the message is taken."""
        job = _TakenJob(message.peer, message.id, owed, message.is_ack_due, self._step.next_number())
        self._held.setdefault((receive.owner, receive.key), {})[message.number] = job
        message.is_ack_due = False
        if owed is not None:
            owed.awaits_ack = True

    def put_back(self, receive: Receive, message: Message) -> None:
        jobs = self._held.get((receive.owner, receive.key), {})
        if job := jobs.pop(message.number, None):
            message.is_ack_due = job.could_go_back
        if not jobs:
            self._held.pop((receive.owner, receive.key), None)

    def ack(self, owner: Hashable, key: str) -> int:
        jobs = self._held.pop((owner, key), {})
        for job in jobs.values():
            job.acked_at = self._step.next_number()
            if job.owed is not None:
                self._replies.on_acknowledged(job.owed)
            self._advance(job)
        self._look_again_after(_SHORTEST_PAUSE)
        return len(jobs)

    def on_tick(self) -> None:
        while self._done and self._is_delivered(self._done[0]):
            self._done.popleft().say(FINISHED)
        if self._done:
            self._sync()

    def leave(self) -> None:
        for job in filter(self._is_delivered, [*self._finishing, *self._done]):
            job.say(FINISHED)
        self._finishing.clear()
        self._done.clear()

    def _advance(self, job: _TakenJob) -> None:
        if self._is_delivered(job):
            job.say(FINISHED)
        elif self._outboxes.has_waiting(job.sent):
            job.say(DONE)
            self._done.append(job)
        else:
            self._finishing.append(job)

    def _look_again_after(self, pause: float) -> None:
        """The channel learns what a receiver holds without a word to us."""
        if self._finishing and not self._has_timer:
            self._has_timer = True
            self._step.later(pause, partial(self._look_again, pause))

    def _look_again(self, pause: float) -> None:
        jobs, self._finishing, self._has_timer = self._finishing, [], False
        for job in jobs:
            self._advance(job)
        if self._finishing:
            self._sync()
        is_stuck = len(self._finishing) == len(jobs)
        self._look_again_after(min(2 * pause, _LONGEST_PAUSE) if is_stuck else _SHORTEST_PAUSE)

    def _sync(self) -> None:
        for peer in self._peer_of.values():
            peer.sync()

    def _is_delivered(self, job: _TakenJob) -> bool:
        """What has left for the job's own sender needs no wait, since our word cannot overtake it."""
        if not job.sender.is_open:
            return True
        sent = job.sent
        others = (peer for peer in self._peer_of.values() if peer is not job.sender)
        is_in_transit = any(number in sent for peer in others for number in peer.in_transit())
        return not is_in_transit and not self._outboxes.has_waiting(sent)
