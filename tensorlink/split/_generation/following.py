"""A later stage, which runs its parts of whatever passes come."""

import math
from collections.abc import Callable
from typing import Any

from ...pipeline._exchange.chain import Chain
from .._values import unpack
from .messages import END, END_OF_STREAM, FAILURE, PASS, PUT, REPLY, SETTLE, describe_failure
from .passes import Load, Passes


def follow(passes: Passes, chain: Chain, call: str, settle: Callable[[], None], streamer: Any = None) -> Any:
    """Until the first stage has done. Returns what it sends at the end."""
    index, length, chunks = passes.position
    onward, is_serving = chain.downstream, call == "serving"
    while True:
        kind, serial, part, news, content = chain.upstream.recv(call, call, timeout=math.inf if is_serving else None)
        if news is not None:
            passes.entries.catch_up(*unpack(news[0]), news[1:])
        news = news if chain.after else None
        if kind == PASS:
            try:
                content = passes.go_on(serial, part, Load(*content))
                part += 1
                kind, content = (PASS if part < length * chunks else REPLY), tuple(content)
            except Exception as error:
                if not is_serving:
                    raise
                kind, content = FAILURE, describe_failure(error, index, passes.peer)
        if chain.after or kind in (PASS, REPLY, FAILURE):
            onward.send(
                call, (kind, serial, part, news, content), call, compress=passes.compress if kind == PASS else None
            )
        if kind == SETTLE:
            settle()
        elif kind == PUT and streamer is not None:
            streamer.put(content)
        elif kind == END_OF_STREAM and streamer is not None:
            streamer.end()
        elif kind == END:
            return content
        del content  # which would keep a pass's memory while the stage is idle
