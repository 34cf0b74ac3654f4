"""Ends the waits that a departure has made hopeless, and says what the others are waiting for.

A member that dies may or may not be the one that an unmatched key was waiting for. So its death ends only those
operations that somebody is waiting for, and only until the program has been told of it once.
"""

from .._base.errors import TensorlinkError
from .._base.keys import GRAD_SUFFIX
from .closing import Flush
from .frames import FOR_REPLY
from .gradients import Gradient, Gradients
from .mailboxes import Gap, Mailboxes, Receive
from .operation import Blocked, Operation
from .outboxes import Outboxes
from .sends import Send
from .server import Request, Server
from .step import Step


class Watcher:
    def __init__(
        self, step: Step, server: Server, outboxes: Outboxes, mailboxes: Mailboxes, gradients: Gradients
    ) -> None:
        self._step = step
        self._server = server
        self._outboxes = outboxes
        self._mailboxes = mailboxes
        self._gradients = gradients
        self._watched: dict[Operation, int] = {}  # each with the moment at which its wait began

    def watch(self, operation: Operation) -> None:
        if not operation.done:
            self._step.put(self._watched, operation, self._step.next_number())
            self._judge(operation)

    def unwatch(self, operation: Operation) -> None:
        if operation in self._watched:
            self._step.pop(self._watched, operation)

    def judge_all(self) -> None:
        for operation in list(self._watched):
            if operation.done or not operation.callbacks:
                self.unwatch(operation)
            else:
                self._judge(operation)

    def collect_error(self, operation: Operation) -> TensorlinkError:
        is_ahead_of_mail = False
        if isinstance(operation, Receive) and isinstance(gap := operation.peek(), Gap):
            self._mailboxes.take_gap(operation, gap)
            is_ahead_of_mail = bool(operation.box.messages)  # so it does not tell of losses behind that mail
        error, cause = operation.error, operation.cause
        assert error is not None
        if cause is not None:
            cause.mark_reported(self._step)
            match operation:
                case Receive() if not is_ahead_of_mail:
                    self._mailboxes.on_reported(operation, cause)
                case Send(failure=None) | Gradient(settled=False):  # the key may yet find another receiver
                    operation.reopen(self._step)
                    if operation.callbacks:  # another thread is waiting too
                        self.watch(operation)
                case (Send() as send) | Gradient(send=send):
                    self._outboxes.on_reported(send, cause)
        return error

    def describe(self, operation: Operation) -> Blocked:
        match operation:
            case Receive(box=box) if box.is_gradient:
                if send := self._gradients.next_by_hand(box.key):
                    return send.describe("gradient")
                note = f"No send on {box.key.removesuffix(GRAD_SUFFIX)!r} with grad='manual' awaits an answer."
                return Blocked("recv", box.key, notes=[note])
            case Receive() | Flush():
                return operation.describe()
            case Send():
                blocked = operation.describe("send")
                blocked.notes = [*blocked.notes, self._outboxes.credit.explain(operation.box)]
                return blocked
            case Gradient():
                return operation.send.describe("call" if operation.send.wants == FOR_REPLY else "gradient")
            case Request():
                return operation.blocked
        return Blocked("server", self._server.address, notes=["Is tensorlink-server running there?"])

    def _judge(self, operation: Operation) -> None:
        if isinstance(operation, Receive):
            self._judge_receive(operation)
        elif isinstance(operation, Gradient):
            if departure := self._outboxes.orphaned_by(operation.send, self._watched[operation]):
                queued = "" if operation.send.wants == FOR_REPLY else " (its message is still queued)"
                operation.blame(self._step, departure, operation.hopeless + queued)
        elif isinstance(operation, Send):
            self._outboxes.judge(operation, self._watched[operation])
        elif isinstance(operation, Request):
            self._server.judge(operation, self._watched[operation])

    def _judge_receive(self, receive: Receive) -> None:
        if not receive.box.is_gradient:
            self._mailboxes.judge(receive)
            return
        send = self._gradients.next_by_hand(receive.key)
        if send is not None and (departure := self._outboxes.orphaned_by(send, receive.since)):
            self._mailboxes.blame_unmatched(receive, departure)
