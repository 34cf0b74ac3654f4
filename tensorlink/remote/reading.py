"""Turns a request into a handler."""

from typing import TYPE_CHECKING

from . import messages, steps
from .accumulators import Tenant
from .graphs import Graph
from .handlers import Backward, Forward, Handler, Incoming, reply_with_error
from .target import Target

if TYPE_CHECKING:
    from .._calls.requests import Request

_HANDLERS: dict[str, type[Handler]] = {
    messages.CALL: Forward,
    messages.BACKWARD: Backward,
    messages.STEP: steps.OptimizerStep,
    messages.PREPARE: steps.Prepare,
    messages.COMMIT: steps.Commit,
    messages.ZERO_GRAD: steps.ZeroGrad,
    messages.CLEAR: steps.Clear,
    messages.MEASURE: steps.Measure,
    messages.CHANGE: steps.Modify,
    messages.PIN: steps.SetPins,
}


def read_handler(request: "Request", tenant: Tenant, target: Target) -> Handler | None:
    """None if the request needs no turn, and has been answered."""
    try:
        graph = Graph()
        head, number, args, kwargs, released = messages.read_request(request.open(graph.begin_at))
        for each in released:
            tenant.release(each)
        if head.action != messages.RELEASE:
            return _HANDLERS[head.action](Incoming(request, tenant, target, graph, head, number, args, kwargs))
        request.reply(messages.returned(None))
    except Exception as error:
        reply_with_error(request, error)
    return None
