"""Turns a request into a job."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from . import messages, steps
from .accounts import Session
from .graphs import Graph
from .jobs import Backward, Forward, Job, reply_with_error
from .target import Target

if TYPE_CHECKING:
    from .._calls.requests import Request

_JOBS: dict[str, Callable[..., Job]] = {
    messages.STEP: steps.Step,
    messages.PREPARE: steps.Prepare,
    messages.COMMIT: steps.Commit,
    messages.ZERO_GRAD: steps.ZeroGrad,
    messages.CLEAR: steps.Clear,
    messages.MEASURE: steps.Measure,
    messages.CHANGE: steps.Change,
    messages.PIN: steps.Pin,
}


def read_job(request: "Request", session: Session, target: Target) -> Job | None:
    """None if the request needs no turn, and has been answered."""
    try:
        graph = Graph()
        head, number, args, kwargs, released = messages.read_request(request.open(graph.begin_at))
        for each in released:
            session.release(each)
        if head.action == messages.CALL:
            return Forward(request, head, session, target, number, graph, args, kwargs)
        if head.action == messages.BACKWARD:
            return Backward(request, head, session, target, number, args)
        if head.action != messages.RELEASE:
            return _JOBS[head.action](request, head, session, target, args)
        request.reply(messages.returned(None))
    except Exception as error:
        reply_with_error(request, error)
    return None
