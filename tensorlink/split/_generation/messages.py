"""What the stages tell each other while they generate. Each message starts with its kind."""

import traceback
from typing import Any

from ... import RemoteError
from ...pipeline._exchange.chain import Chain
from .._errors import SplitError

# These go round, from the first stage back to it: (kind, serial number, next part, news of entries or None, content).
PASS, REPLY, FAILURE = "pass", "reply", "failure"
# These go from the first stage to the last, with a serial number and a part of 0.
NEWS, SETTLE, PUT, END_OF_STREAM, END = "news", "settle", "put", "end of stream", "end"


def is_ring(chain: Chain, call: str) -> bool:
    """Whether the last stage replies straight to the first. Otherwise the others, which are idle, hand it back."""
    return chain.is_ring or call == "serving"


def describe_failure(error: Exception, stage: int, peer: str) -> tuple[Any, ...]:
    text = "".join(traceback.format_exception(error))
    return isinstance(error, SplitError), stage, peer, type(error).__name__, str(error), text


def failure_from(description: Any) -> Exception:
    is_mismatch, stage, peer, type_name, text, lines = description
    if is_mismatch:
        return SplitError(text)
    error = RemoteError(f"the request failed on stage {stage} with {type_name}: {text}", peer, type_name, text, lines)
    error.add_note(lines.rstrip())
    return error
