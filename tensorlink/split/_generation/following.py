"""A later stage, which runs its parts of whatever passes come."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...pipeline._exchange.chain import Chain
from .._values import unpack
from .messages import END, END_OF_STREAM, FAILURE, PASS, PUT, REPLY, SETTLE, describe_failure, is_ring
from .passes import Cargo, Passes


def follow(passes: Passes, chain: Chain, call: str, settle: Callable[[], None], streamer: Any = None) -> Any:
    """Until the first stage has done. Returns what it sends at the end."""
    timeout = math.inf if call == "serving" else None
    with torch.no_grad(), passes.share.running():
        while True:
            kind, content = _pass_on(passes, chain, call, chain.upstream.recv(call, call, timeout))
            if kind == SETTLE:
                settle()
            elif kind == PUT and streamer is not None:
                streamer.put(content)
            elif kind == END_OF_STREAM and streamer is not None:
                streamer.end()
            elif kind == END:
                passes.take_last_news(content[0])
                return content[1]


def _pass_on(passes: Passes, chain: Chain, call: str, message: Any) -> tuple[str, Any]:
    kind, serial, part, news, content = message
    index, length, chunks = passes.position
    if news is not None:
        leased, orders = unpack(news[0])
        passes.entries.catch_up(leased, orders, news[1:])
    if kind == PASS:
        try:
            content = tuple(passes.go_on(serial, part, Cargo(*content)))
            part += 1
            kind = PASS if part < length * chunks else REPLY
        except Exception as error:
            if call != "serving":
                raise
            kind, content = FAILURE, describe_failure(error, index, passes.peer)
    try:
        _send(passes, chain, call, (kind, serial, part, news if chain.after else None, content))
    except (TypeError, ValueError) as error:  # it holds something that cannot be sent
        if call != "serving":
            raise
        failure = describe_failure(error, index, passes.peer)
        _send(passes, chain, call, (FAILURE, serial, part, news if chain.after else None, failure))
    return kind, None if kind in (PASS, REPLY) else content


def _send(passes: Passes, chain: Chain, call: str, message: Any) -> None:
    kind, _, _, news, _ = message
    if chain.after or kind == PASS:
        chain.downstream.send(call, message, call, compress=passes.compression(kind, news))
        if kind == PASS and chain.before and chain.after and not is_ring(chain, call):
            chain.before.send(call, chain.after.recv(call, call), call)
    elif kind in (REPLY, FAILURE):
        (chain.downstream if is_ring(chain, call) else chain.upstream).send(call, message, call)
