"""What two members say to each other over a link.

Every frame is `[kind, receipts, ...]`. The receipts are the ids of the messages that the program has received since
the last frame, and they return the sender's credit.
"""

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
)

Frame = tuple[Any, ...]

MESSAGE, ANSWER, RECEIPTS, SYNC, ABORT, GOODBYE, CLAIM = range(7)
NEWS, NOTHING, CLOSING = range(7, 10)  # on shared and on published keys
ASK, RETURN, FINISHED = range(10, 13)  # from a worker
FETCH, GOT, BYPASS, PULL, WAITING = range(13, 18)  # from a reader
VERSION, OFFER, SOURCE, RESIGN, CHUNK, MISSING = range(18, 24)  # to a reader

ANSWER_SECONDS = 0.25  # how long a poll waits for the answer to an ask or a fetch

# Whether a message expects a gradient, and who will take it at the sender. A request expects a reply instead.
NO_ANSWER, FOR_AUTOGRAD, FOR_HAND, FOR_REPLY = _WANTS = (0, 1, 2, 3)


def _is_message(fields: Frame) -> bool:
    if len(fields) != 4:
        return False
    key, message_id, wants, layout = fields
    return is_key(key) and type(message_id) is int and type(wants) is int and wants in _WANTS and type(layout) is bytes


def _is_layout(layout: object) -> bool:
    return type(layout) is bytes


_FIELDS = {
    MESSAGE: _is_message,
    ANSWER: record(is_count, optional(_is_layout), optional(is_text)),  # id, layout, failure
    RECEIPTS: record(is_count),  # how many messages and answers have arrived
    SYNC: record(),
    ABORT: record(is_text, is_text),  # name, reason
    GOODBYE: record(is_count, optional(is_text)),  # as for RECEIPTS, and the cause
    CLAIM: record(is_key, is_flag),  # key, granted
    NEWS: record(is_key),
    NOTHING: record(is_key),
    CLOSING: record(),
    ASK: record(is_key),
    RETURN: record(is_count),  # a message's id
    FINISHED: record(is_count),  # likewise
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


def parse_frame(frame: Any) -> tuple[int, tuple[Any, ...], Frame]:
    """The kind, the receipts and the other fields. Raises `ProtocolError` for anything but a frame."""
    if type(frame) is not tuple or len(frame) < 2 or type(frame[0]) is not int or type(frame[1]) is not tuple:
        raise ProtocolError("not a frame")
    kind, fields = frame[0], frame[2:]
    if kind not in _FIELDS or not _FIELDS[kind](fields):
        raise ProtocolError("an unknown frame")
    return kind, frame[1], fields
