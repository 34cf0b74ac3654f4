"""What two cores say to each other, in the channel's control frames. Each is `[kind, ...]` in msgpack."""

from typing import Any

from tensorlink_server.wire.protocol import (
    ProtocolError,
    is_count,
    is_flag,
    is_key,
    is_text,
    is_token,
    optional,
    record,
    unpack,
)

SYNC, FAILED, DROPPED, ABORT, GOODBYE, CLAIM, PUT_OUT, REFUSED = range(1, 9)
NEWS, NOTHING, CLOSING = range(9, 12)  # on shared and on published keys
ASK, RETURN, HOLD, RELEASE, DONE, FINISHED = range(12, 18)  # from a worker
FETCH, GOT, BYPASS, PULL, WAITING = range(18, 23)  # from a reader
VERSION, OFFER, SOURCE, RESIGN, CHUNK, MISSING = range(23, 29)  # to a reader

POLL_SECONDS = 0.25  # how long a poll waits for the answer to an ask or a fetch

# Whether a message expects a gradient, and who will take it at the sender. A request's reply is any value.
NO_REPLY, FOR_AUTOGRAD, FOR_HAND, FOR_REQUEST = range(4)


def _is_layout(layout: object) -> bool:
    return type(layout) is bytes


_FIELDS = {
    SYNC: record(),
    FAILED: record(is_count, is_text),  # in place of a reply: a message's id, and the cause
    DROPPED: record(is_count),  # likewise, for a value that was dropped without a backward pass
    ABORT: record(is_text, is_text),  # name, reason
    GOODBYE: record(optional(is_text)),  # the cause
    PUT_OUT: record(),  # the member that reads this has been replaced
    REFUSED: record(is_count),  # the id of a message that came to a served key, and is no request
    CLAIM: record(is_key, is_flag),  # key, granted
    NEWS: record(is_key),
    NOTHING: record(is_key),
    CLOSING: record(),
    ASK: record(is_key, is_flag),  # key, whether the program will acknowledge the job
    RETURN: record(is_count),  # a job's id, as in the next four
    HOLD: record(is_count),  # it will be acknowledged, whatever the ask said
    RELEASE: record(is_count),  # it will not
    DONE: record(is_count),  # it is acknowledged
    FINISHED: record(is_count),  # and its results are delivered
    FETCH: record(is_key, optional(is_token)),  # key, the version that the reader has
    GOT: record(is_key, is_token),  # key, version
    BYPASS: record(is_key, is_token, is_token, is_flag),  # key, version, the source that failed, only from you
    PULL: record(is_key, is_token, is_count),  # key, version, index
    WAITING: record(is_key),
    VERSION: record(is_key, is_token, _is_layout),
    OFFER: record(is_key, is_token, _is_layout, is_count, is_token),  # key, version, layout, size, source
    SOURCE: record(is_key, is_token, is_token),  # key, version, source
    RESIGN: record(is_key),
    CHUNK: record(is_key, is_token, is_count),  # key, version, index
    MISSING: record(is_key, is_token),  # key, version
}


def parse_control(body: bytes) -> tuple[int, tuple[Any, ...]]:
    """The kind and the fields. Raises `ProtocolError` for anything else."""
    frame = unpack(body)
    kind = frame[0] if type(frame) is tuple and frame else None
    if type(kind) is not int or kind not in _FIELDS or not _FIELDS[kind](frame[1:]):
        raise ProtocolError("an unknown frame")
    return kind, frame[1:]
