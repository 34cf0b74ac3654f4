"""What a member tells and asks the server. The server forgets everything when it restarts, and is told again."""

from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

from tensorlink_server.wire.protocol import VERSION, ControlMessage, MemberInfo, Origin

from .departures import Departures
from .effects import Tell
from .operation import ENTRIES_REPORTED, Blocked, Operation
from .step import Step

if TYPE_CHECKING:
    from .._base.settings import Settings

_NOTHING_REPORTED = [(), (), ()]


class Question(Operation):
    """A message. A patient one waits for the server's return, and any other then ends without an answer."""

    answer: Any = None
    parked = False  # the server has it, and will answer later

    def __init__(self, number: int, message: ControlMessage, blocked: Blocked, patient: bool) -> None:
        super().__init__()
        self.number = number
        self.message = (message[0], number, *message[1:])
        self.blocked = blocked
        self.patient = patient


class Server:
    online = False  # what we tell the server now reaches it after our join
    own_id = b""
    stamp: int | None = None  # of our first admission, by which a server knows whether we have been replaced since
    _joins = 0
    _reported: object = _NOTHING_REPORTED

    def __init__(self, step: Step, address: str, departures: Departures) -> None:
        self.address = address
        self._step = step
        self._departures = departures
        self._questions: dict[int, Question] = {}

    def tell(self, *message: object) -> None:
        """Dropped while the server is away, so whatever matters must be told again in `News.on_server_found`."""
        if self.online:
            self._step.emit(Tell(message))

    def ask(self, message: ControlMessage, patient: bool, blocked: Blocked | None = None) -> Question:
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
            question.reopen()
            question.patient = False
            self.tell("withdraw", question.number, question.blocked.key)
            if not self.online:
                self.on_answer(question.number, None)

    def forget(self, question: Question) -> None:
        self._questions.pop(question.number, None)

    def report(self, *parts: Iterable[Any]) -> None:
        """The waits, each with the time at which it began; the backlogs; and the peers that are being dialled again."""
        state = waits, unread, redialling = [tuple(islice(part, ENTRIES_REPORTED)) for part in parts]
        if state != self._reported:
            self._reported = state
            ages = tuple((tuple(wait), self._step.now - began) for wait, began in waits)
            self.tell("report", ages, unread, redialling)

    def judge(self, question: Question, waiting_since: int) -> None:
        is_stuck = question.blocked.kind == "barrier" and question.patient and (question.parked or not self.online)
        if is_stuck and (death := self._departures.unreported_death(waiting_since)):
            question.blame(self._step, death, f"barrier {question.blocked.key!r} may never fill")

    def join(self, own: MemberInfo, settings: "Settings") -> None:
        self.own_id, self.online, self._reported = own.id, True, _NOTHING_REPORTED
        origin = Origin(settings.host, settings.pid, settings.replace, self.stamp, self._joins)
        self._joins += 1
        self.tell("join", VERSION, settings.group, tuple(own), settings.peer_timeout, tuple(origin))

    def ask_again(self) -> None:
        for number in sorted(self._questions):
            self.tell(*self._questions[number].message)

    def on_lost(self) -> None:
        self.online = False
        for question in [each for each in self._questions.values() if not each.patient]:
            self.on_answer(question.number, None)

    def on_parked(self, number: int) -> None:
        if question := self._questions.get(number):
            question.parked = True

    def on_answer(self, number: int, answer: object) -> None:
        if question := self._questions.pop(number, None):
            question.complete(self._step)
            question.answer = answer
