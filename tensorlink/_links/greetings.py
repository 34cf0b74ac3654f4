"""What two members say as a connection begins. Both greetings are sealed with the listener's ticket."""

import os
from typing import NamedTuple

from tensorlink_server.wire.protocol import (
    VERSION,
    MemberInfo,
    ProtocolError,
    is_count,
    is_flag,
    is_key,
    is_member_info,
    is_text,
    is_token,
    optional,
    pack,
    record,
    unpack,
)

from .zmq.connections import Connection
from .zmq.sealing import open_greeting, seal_greeting

_LONGEST_HELLO = 64 << 10  # it is unpacked before it is known to be a member's, which can take 70 times its size


class Hello(NamedTuple):
    info: MemberInfo
    turn: int  # grows with each greeting of that member, so that a late or a recorded one is known as such
    link_id: bytes  # random, and chosen by the member that wanted the link
    is_first: bool  # this is that member
    received: int | None  # of the link's records; None unless the dialler has the link already


class Terms(NamedTuple):
    """Those of a link, which the member that accepted it has chosen."""

    transport: str
    reason: str | None  # why no faster transport
    salt: bytes | None  # for its keys; None if it is plain


class Welcome(NamedTuple):
    terms: Terms
    turn: int
    received: int


_is_envelope = record(
    lambda word: word == "hello", lambda version: version == VERSION, is_token, bytes.__instancecheck__
)
_is_hello = record(is_member_info, is_count, is_token, is_flag, optional(is_count))
_is_welcome = record(record(is_key, optional(is_text), optional(is_token)), is_count, is_count)


def say_hello(connection: Connection, ticket: bytes, hello: Hello) -> bytes:
    """Returns the challenge, without which nobody can answer this very hello."""
    challenge = os.urandom(16)
    connection.send(pack(("hello", VERSION, challenge, seal_greeting(ticket, challenge, b"hello", hello))))
    return challenge


def read_hello(connection: Connection, ticket: bytes) -> tuple[Hello, bytes] | None:
    """With its challenge. The server has seen to it that the versions are the same."""
    if len(data := connection.read()) > _LONGEST_HELLO:
        return None
    try:
        envelope = unpack(data)
    except ProtocolError:
        return None
    hello = open_greeting(ticket, envelope[2], b"hello", envelope[3]) if _is_envelope(envelope) else ()
    return (Hello(MemberInfo(*hello[0]), *hello[1:]), envelope[2]) if _is_hello(hello) else None


def answer(connection: Connection, ticket: bytes, challenge: bytes, reply: Welcome | str) -> None:
    """A text is a refusal, and completes a sentence that starts with this member's name."""
    connection.send(seal_greeting(ticket, challenge, b"answer", (reply,) if isinstance(reply, str) else reply))


def read_answer(connection: Connection, ticket: bytes, challenge: bytes) -> Welcome | str | None:
    reply = open_greeting(ticket, challenge, b"answer", connection.read())
    if record(is_text)(reply):
        return str(reply[0])
    return Welcome(Terms(*reply[0]), *reply[1:]) if _is_welcome(reply) else None
