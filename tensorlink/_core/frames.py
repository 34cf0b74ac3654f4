"""What two cores say to each other, in the channel's control frames. Each is `[kind, ...]` in msgpack."""

from typing import Any

from tensorlink_server.wire.protocol import (
    ProtocolError,
    is_count,
    is_flag,
    is_key,
    is_text,
    is_token,
    many,
    optional,
    record,
    unpack,
)

SYNC, FAILED, DROPPED, ABORT, GOODBYE, CLAIM, PUT_OUT, REFUSED = range(1, 9)
NEWS, NOTHING, CLOSING = range(9, 12)  # on shared and on published keys
ASK, RETURN, HOLD, RELEASE, DONE, FINISHED = range(12, 18)  # from a worker
FETCH, GOT, UNABLE, UNREAD = range(18, 22)  # from a reader to the publisher
WHOLE, HEAD, STALLED, LAST, ENOUGH, RESIGN = range(22, 28)  # and back
WANT, BYPASS, FORGOT, PULL = range(28, 32)  # from a reader to a holder, or for a pull to any source
PART, OFFER, DROPPED_PART, SOURCE, CHUNK, MISSING, WAITING = range(32, 39)  # and back
ARRIVE, WITHDRAW = range(39, 41)  # from a rank to its leader
VERDICT, DROP, SERVED = range(41, 44)  # and back

POLL_SECONDS = 0.25  # how long a poll waits for the answer to an ask or a fetch

# Whether a message expects a gradient, and who will take it at the sender. A request's reply is any value.
NO_REPLY, FOR_AUTOGRAD, FOR_HAND, FOR_REQUEST = range(4)


def _is_bytes(value: object) -> bool:
    return type(value) is bytes


_is_departure = record(is_token, is_key, optional(lambda cause: type(cause) is str))  # id, name, cause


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
    # key, the version that the reader has, whether it is safe there, the one that it wants, whether it wants all
    FETCH: record(is_key, optional(is_token), is_flag, _is_bytes, is_flag),
    GOT: record(is_key, is_token),  # key, version
    UNABLE: record(is_key, is_token, _is_departure),  # key, version, the holder that it has lost
    UNREAD: record(is_key),
    WHOLE: record(is_key, is_token, _is_bytes),  # key, version, layout
    HEAD: record(is_key, is_token, _is_bytes, many(record(is_token, is_count, is_count))),  # and its parts' holders
    STALLED: record(is_key, is_text, optional(_is_departure)),
    LAST: record(is_key),
    ENOUGH: record(is_key),
    RESIGN: record(is_key),
    WANT: record(is_key, is_count, is_count, _is_bytes),  # key, ask, ticket, request
    BYPASS: record(is_key, is_token, is_token, is_flag),  # key, stream, the source that failed, only from you
    FORGOT: record(is_key, is_token),  # key, stream
    PULL: record(is_key, is_token, is_count),  # key, stream, index
    PART: record(is_key, is_count, is_flag),  # key, ask, whether it is the whole part
    OFFER: record(is_key, is_count, is_token, is_count, is_count, is_token),  # key, ask, stream, chunks, size, source
    DROPPED_PART: record(is_key, is_count),  # key, ask
    SOURCE: record(is_key, is_token, is_token),  # key, stream, source
    CHUNK: record(is_key, is_token, is_count),  # key, stream, index
    MISSING: record(is_key, is_token),  # key, stream
    WAITING: record(is_key),
    ARRIVE: record(is_key, is_count, is_count, _is_bytes),  # team, place, ticket, vote
    WITHDRAW: record(is_key, is_count),  # team, ticket
    VERDICT: record(is_key, is_count, many(optional(_is_bytes)), optional(record(is_count, _is_departure))),
    DROP: record(is_key, is_count),  # key, ticket
    SERVED: record(is_key, many(is_key)),  # key, the readers that could not be
}


def parse_control(body: bytes) -> tuple[int, tuple[Any, ...]]:
    """The kind and the fields. Raises `ProtocolError` for anything else."""
    frame = unpack(body)
    kind = frame[0] if type(frame) is tuple and frame else None
    if type(kind) is not int or kind not in _FIELDS or not _FIELDS[kind](frame[1:]):
        raise ProtocolError("an unknown frame")
    return kind, frame[1:]
