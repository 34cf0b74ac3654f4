"""What a member tells and asks the server. The server forgets everything when it restarts, and is told again."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from tensorlink_server.wire.protocol import Message, Wait

from .departures import Departures
from .effects import Tell
from .operation import ENTRIES_REPORTED, Blocked, Operation
from .step import Step

_NOTHING_REPORTED = ((), ())


class Question(Operation):
    """A message. A patient one waits for the server's return, and any other then ends without an answer."""

    answer: Any = None
    parked = False  # the server has it, and will answer later

    def __init__(self, number: int, message: Message, blocked: Blocked, patient: bool) -> None:
        super().__init__()
        self.number = number
        self.message = (message[0], number, *message[1:])
        self.blocked = blocked
        self.patient = patient


class Server:
    online = False  # what we tell the server now reaches it after our join
    own_id = b""
    _reported: object = _NOTHING_REPORTED

    def __init__(self, step: Step, address: str, departures: Departures) -> None:
        self.address = address
        self._step = step
        self._departures = departures
        self._questions: dict[int, Question] = {}

    def tell(self, *message: object) -> None:
        """Dropped while the server is away, so whatever matters must be told again in `Core.on_server_found`."""
        if self.online:
            self._step.emit(Tell(message))

    def ask(self, message: Message, patient: bool, blocked: Blocked | None = None) -> Question:
        question = Question(self._step.next_number(), message, blocked or Blocked("server", self.address), patient)
        if patient or self.online:
            self._questions[question.number] = question
            self.tell(*question.message)
        else:
            question.complete(self._step)
        return question

    def withdraw(self, question: Question) -> None:
        """Leave a barrier. It may have opened meanwhile, and then the others have counted us, so an answer is due."""
        if question.number in self._questions:
            question.reopen(self._step)
            question.patient = False
            self.tell("withdraw", question.number, question.blocked.key)
            if not self.online:
                self.on_reply(question.number, None)

    def forget(self, question: Question) -> None:
        self._questions.pop(question.number, None)

    def report(self, waits: list[tuple[Wait, float]], backlogs: Iterable[tuple[str, int, int]]) -> None:
        state = shown, unread = tuple(waits[:ENTRIES_REPORTED]), tuple(islice(backlogs, ENTRIES_REPORTED))
        if state != self._reported:
            self._reported = state
            self.tell("report", tuple((tuple(wait), self._step.now - began) for wait, began in shown), unread)

    def judge(self, question: Question, waiting_since: int) -> None:
        is_stuck = question.blocked.kind == "barrier" and question.patient and (question.parked or not self.online)
        if is_stuck and (death := self._departures.unreported_death(waiting_since)):
            question.blame(self._step, death, f"barrier {question.blocked.key!r} may never fill")

    def on_found(self, own_id: bytes) -> None:
        self.own_id, self.online, self._reported = own_id, True, _NOTHING_REPORTED

    def ask_again(self) -> None:
        for number in sorted(self._questions):
            self.tell(*self._questions[number].message)

    def on_lost(self) -> None:
        self.online = False
        for question in [each for each in self._questions.values() if not each.patient]:
            self.on_reply(question.number, None)

    def on_parked(self, number: int) -> None:
        if question := self._questions.get(number):
            question.parked = True

    def on_reply(self, number: int, answer: object) -> None:
        if question := self._questions.pop(number, None):
            question.complete(self._step)
            question.answer = answer
