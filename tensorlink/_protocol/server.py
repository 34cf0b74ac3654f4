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


class Request(Operation):
    """A question. A patient one waits for the server's return, and any other then ends without an answer."""

    answer: Any = None
    parked = False  # the server has it, and will answer later

    def __init__(self, number: int, question: Message, blocked: Blocked, patient: bool) -> None:
        super().__init__()
        self.number = number
        self.message = (question[0], number, *question[1:])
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
        self._requests: dict[int, Request] = {}

    def tell(self, *message: object) -> None:
        """Dropped while the server is away, so whatever matters must be told again in `Core.on_server_found`."""
        if self.online:
            self._step.emit(Tell(message))

    def ask(self, question: Message, patient: bool, blocked: Blocked | None = None) -> Request:
        request = Request(self._step.next_number(), question, blocked or Blocked("server", self.address), patient)
        if patient or self.online:
            self._step.put(self._requests, request.number, request)
            self.tell(*request.message)
        else:
            request.complete(self._step)
        return request

    def withdraw(self, request: Request) -> None:
        """Leave a barrier. It may have opened meanwhile, and then the others have counted us, so an answer is due."""
        if request.number in self._requests:
            request.reopen(self._step)
            request.patient = False
            self.tell("withdraw", request.number, request.blocked.key)
            if not self.online:
                self.on_reply(request.number, None)

    def forget(self, request: Request) -> None:
        self._step.pop(self._requests, request.number)

    def report(self, waits: list[tuple[Wait, float]], backlogs: Iterable[tuple[str, int, int]]) -> None:
        state = shown, unread = tuple(waits[:ENTRIES_REPORTED]), tuple(islice(backlogs, ENTRIES_REPORTED))
        if state != self._reported:
            self._step.save(self)
            self._reported = state
            self.tell("report", tuple((tuple(wait), self._step.now - began) for wait, began in shown), unread)

    def judge(self, request: Request, waiting_since: int) -> None:
        is_stuck = request.blocked.kind == "barrier" and request.patient and (request.parked or not self.online)
        if is_stuck and (death := self._departures.unreported_death(waiting_since)):
            request.blame(self._step, death, f"barrier {request.blocked.key!r} may never fill")

    def on_found(self, own_id: bytes) -> None:
        self._step.save(self)
        self.own_id, self.online, self._reported = own_id, True, _NOTHING_REPORTED

    def ask_again(self) -> None:
        for number in sorted(self._requests):
            self.tell(*self._requests[number].message)

    def on_lost(self) -> None:
        self._step.save(self)
        self.online = False
        for request in [each for each in self._requests.values() if not each.patient]:
            self.on_reply(request.number, None)

    def on_parked(self, number: int) -> None:
        if request := self._requests.get(number):
            self._step.save(request)
            request.parked = True

    def on_reply(self, number: int, answer: object) -> None:
        if request := self._step.pop(self._requests, number):
            request.complete(self._step)
            request.answer = answer
