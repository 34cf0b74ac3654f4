"""What a caller and a service say to each other.

A request is a tuple of the arguments, the number of a graph and a head, or a dict if there is more to say. A reply is a
lone tensor, or a pair of an outcome and its details. Both are as flat as can be, since each part costs time at both
ends, and a repeated call has the same layout, which the client then need not parse again.
"""

import functools
import json
import traceback
from typing import Any, NamedTuple

import torch

from .._base.errors import GradientError, MismatchError, PeerLost, TensorlinkError
from .graphs import Gradients

CALL, BACKWARD, PIN, RELEASE = "call", "backward", "pin", "release"
STEP, PREPARE, COMMIT = "step", "prepare", "commit"  # the last two are the halves of a step that a service passes on
ZERO_GRAD, CLEAR, MEASURE, CHANGE = "zero_grad", "clear", "measure", "change"
GRAD, NO_GRAD, INFERENCE = "grad", "no_grad", "inference"

_RETURNED, _RAISED, _FORGOTTEN, _REFUSED = range(4)
_AUTOCAST_DEVICES = ("cpu", "cuda")


class RemoteError(TensorlinkError, RuntimeError):
    """A call raised at the owner, whose name is `peer`. `type_name`, `text` and `traceback` describe what it raised."""

    __module__ = "tensorlink"

    def __init__(self, message: str = "", peer: str = "", type_name: str = "", text: str = "", traceback: str = ""):
        super().__init__(message)
        self.peer = peer
        self.type_name = type_name
        self.text = text
        self.traceback = traceback


class Forgotten(Exception):
    """The service lacks something that the caller had left with an earlier one."""


class Refused(Exception):
    """The service would give a wrong result. The caller gets `GradientError`."""


class ProxyState(NamedTuple):
    """What a caller believes of one accumulator of gradients."""

    number: int
    has_gradients: bool = False
    has_failed: bool = False  # a backward pass has raised, which may have left all of its gradients, or some, or none
    was_cleared: bool = False  # what the accumulator holds is to be dropped first


class Head(NamedTuple):
    """What stays the same from one request to the next."""

    action: str
    proxies: tuple[ProxyState, ...] = ()
    compress: str | None = None
    is_nested: bool = False  # a service makes it, in the middle of a call
    pin: int = 0  # that of a deep copy, for which the weights must not have changed
    new_pins: tuple[int, ...] = ()
    method: str = ""
    training: bool | None = None  # None leaves the target as its owner has it
    grad_mode: str = NO_GRAD
    autocast: tuple[tuple[str, str], ...] = ()  # device types, each with its dtype's name
    accumulates: bool = False  # a backward pass gives the owner's parameters their gradients
    retains: bool = False  # its `retain_graph`
    fills: bool = False  # the last such pass left gradients, as is expected of this one


def current_grad_mode() -> str:
    return INFERENCE if torch.is_inference_mode_enabled() else GRAD if torch.is_grad_enabled() else NO_GRAD


def current_autocast() -> tuple[tuple[str, str], ...]:
    enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return tuple([(device, str(torch.get_autocast_dtype(device))) for device in enabled])


def write_request(head: Head, graph: int, args: tuple[Any, ...], kwargs: dict[str, Any], released: list[int]) -> Any:
    """`released` holds the numbers of the graphs, accumulators and pins that the service may forget."""
    if kwargs or released:
        return {"head": _pack(head), "graph": graph, "args": args, "kwargs": kwargs, "released": released}
    return *args, graph, _pack(head)


def read_request(request: Any) -> tuple[Head, int, tuple[Any, ...], dict[str, Any], list[int]]:
    if type(request) is tuple:
        return _unpack(request[-1]), request[-2], request[:-2], {}, []
    return _unpack(request["head"]), request["graph"], request["args"], request["kwargs"], request["released"]


def write_gradients(head: Head, gradients: Gradients, is_freed: bool, fills: bool) -> Any:
    """The gradients of a call's inputs, whether its graph is used up, and whether the accumulator holds any."""
    is_usual = is_freed and fills == head.fills and len(gradients) == 1
    return gradients[0] if is_usual else (*gradients, is_freed, fills)


def read_gradients(head: Head, result: Any) -> tuple[Gradients, bool, bool]:
    return (result[:-2], result[-2], result[-1]) if type(result) is tuple else ((result,), True, head.fills)


def returned(result: Any) -> Any:
    return result if type(result) is torch.Tensor else (_RETURNED, result)


def raised(error: BaseException) -> Any:
    if isinstance(error, Forgotten | Refused):
        return _FORGOTTEN if isinstance(error, Forgotten) else _REFUSED, str(error)
    try:
        text = str(error)
    except Exception:
        text = "(its text cannot be printed)"
    details = type(error).__name__, text, "".join(traceback.format_exception(error))
    return _RAISED, [each.encode(errors="backslashreplace").decode() for each in details]


def read_reply(reply: Any, key: str, owner: str, what: str) -> Any:
    """The result. `what` names the request, for an error."""
    if type(reply) is torch.Tensor:
        return reply
    if type(reply) is not tuple or len(reply) != 2:
        raise MismatchError(f"{owner!r} answers on {key!r}, but not as tl.serve does")
    outcome, details = reply
    if outcome == _RETURNED:
        return details
    if outcome == _FORGOTTEN:
        raise PeerLost(f"the service {key!r} has been restarted, by {owner!r}, so {details}", owner)
    if outcome == _REFUSED:
        raise GradientError(f"the service {key!r} refuses {what}: {details}")
    name, text, trace = details
    summary = f"{what} of the service {key!r} failed at {owner!r} with {name}{': ' if text else ''}{text}"
    raise RemoteError(f"{summary}\n\nAt {owner!r}:\n{trace.rstrip()}", owner, name, text, trace)


_pack = functools.lru_cache(maxsize=256)(json.dumps)


@functools.lru_cache(maxsize=256)
def _unpack(head: str) -> Head:
    action, proxies, *rest = json.loads(head)
    return Head(action, tuple(ProxyState(*each) for each in proxies), *rest)
