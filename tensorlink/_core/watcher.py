"""Ends the waits that a departure has made hopeless, and says what the others are waiting for.

A member that dies may or may not be the one that an unmatched key was waiting for. So its death ends only those
operations that somebody is waiting for, and only until the program has been told of it once.
"""

from .._base.errors import TensorlinkError
from .._base.keys import GRAD_SUFFIX
from .closing import Flush
from .frames import FOR_REQUEST
from .losses import Loss
from .mailboxes import Gap, Mailboxes, Receive
from .many.teams import Round
from .operation import Blocked, Operation
from .outboxes import Outboxes
from .replies import Replies
from .sends import Send, Slot
from .server import Question, Server
from .step import Step


class Watcher:
    def __init__(self, step: Step, server: Server, outboxes: Outboxes, mailboxes: Mailboxes, replies: Replies) -> None:
        self._step = step
        self._server = server
        self._outboxes = outboxes
        self._losses = outboxes.losses
        self._mailboxes = mailboxes
        self._replies = replies
        self._watched: dict[Operation, int] = {}  # each with the moment at which its wait began

    def watch(self, operation: Operation) -> None:
        if not operation.done:
            self._watched[operation] = self._step.next_number()
            self._judge(operation)
            if not operation.callbacks:  # it was only a poll
                self.unwatch(operation)

    def unwatch(self, operation: Operation) -> None:
        self._watched.pop(operation, None)

    def judge_all(self) -> None:
        for operation in list(self._watched):
            if operation.done or not operation.callbacks:
                self.unwatch(operation)
            else:
                self._judge(operation)

    def collect_error(self, operation: Operation) -> TensorlinkError:
        is_ahead_of_mail, position = False, 0
        if isinstance(operation, Receive) and isinstance(gap := operation.peek(), Gap):
            self._mailboxes.take_gap(operation, gap)
            is_ahead_of_mail = bool(operation.box.messages)  # so it does not tell of losses behind that mail
            position = gap.position
        error, cause, loss = operation.error, operation.cause, operation.loss
        assert error is not None
        if cause is None:
            return error
        cause.mark_reported(self._step)
        match operation:
            case Receive(box=mailbox) if mailbox.is_gradient and loss is None:
                if loss := self._losses.for_token(mailbox.key.removesuffix(GRAD_SUFFIX), position, cause):
                    error = operation.error = loss.error(f"{loss.summary()}, so {mailbox.key!r} lacks a gradient")
            case Receive() if not is_ahead_of_mail:
                self._mailboxes.on_reported(operation, cause)
            case Send(has_failed=False) | Slot(is_settled=False):  # the next wait may succeed
                operation.reopen()
            case Slot(box=box) if loss := self._losses.for_token(box.key, operation.position, cause):
                error = operation.error = loss.error(f"{loss.summary()}, and {operation.hopeless}")
        if loss is not None:
            self._losses.on_reported(loss)
        if operation.callbacks:  # another thread is waiting too
            self.watch(operation)
        return error

    def describe(self, operation: Operation) -> Blocked:
        match operation:
            case Receive(box=box) if box.is_gradient:
                if slot := self._replies.next_by_hand(box.key):
                    return slot.describe()
                note = f"No send on {box.key.removesuffix(GRAD_SUFFIX)!r} with grad='manual' awaits a gradient."
                return Blocked("recv", box.key, notes=[note])
            case Receive() | Flush() | Slot() | Round():
                return operation.describe()
            case Send():
                blocked = operation.describe("send")
                blocked.notes = [*blocked.notes, self._outboxes.credit.explain(operation.box)]
                return blocked
            case Question():
                return operation.blocked
        return Blocked("server", self._server.address, notes=["Is tensorlink-server running there?"])

    def _judge(self, operation: Operation) -> None:
        if loss := self._lost_jobs_for(operation):
            if isinstance(operation, Receive):
                self._mailboxes.fail(operation, loss.error(), loss.departure)
                operation.loss = loss
            else:
                operation.report(self._step, loss)
        elif isinstance(operation, Receive):
            self._judge_receive(operation)
        elif isinstance(operation, Slot):
            if departure := self._outboxes.orphaned_by(operation.send, self._watched[operation]):
                queued = "" if operation.wants == FOR_REQUEST else " (its message is still queued)"
                operation.blame(self._step, departure, operation.hopeless + queued)
        elif isinstance(operation, Send):
            self._outboxes.judge(operation, self._watched[operation])
        elif isinstance(operation, Question):
            self._server.judge(operation, self._watched[operation])

    def _lost_jobs_for(self, operation: Operation) -> Loss | None:
        """A request is left alone, since its reply does not depend on our workers."""
        if isinstance(operation, Receive | Send) or (isinstance(operation, Slot) and operation.wants != FOR_REQUEST):
            return self._losses.ending_waits_on(operation.box.key.removesuffix(GRAD_SUFFIX))
        return None

    def _judge_receive(self, receive: Receive) -> None:
        if not receive.box.is_gradient:
            self._mailboxes.judge(receive)
            return
        slot = self._replies.next_by_hand(receive.key)
        if slot is not None and (departure := self._outboxes.orphaned_by(slot.send, receive.number)):
            self._mailboxes.blame_unmatched(receive, departure)
