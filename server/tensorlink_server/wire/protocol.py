"""The control protocol's vocabulary. A message is a msgpack array: an operation, then its arguments."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack

VERSION = 6

MAX_KEY_LENGTH = 1024
MAX_TEXT_LENGTH = 8192
MAX_CONTROL_BYTES = 8 << 20
_SHORT_ARRAY = 1024
_PACKER_BYTES_KEPT = 256 << 10

ControlMessage = tuple[Any, ...]

# The kinds of key. Each is also the operation by which a member asks to receive on such a key.
SOLE, SHARED, PUBLISHED = "claim", "share", "read"


class ProtocolError(ValueError):
    """The other end sent something that this protocol does not allow."""


class MemberInfo(NamedTuple):
    """How to reach a member. The server shows it only to the members that it is matched with."""

    id: bytes
    name: str
    address: str
    transports: tuple[str, ...]
    encrypt: bool | None  # None is for wherever a connection leaves the host
    ticket: bytes  # whoever knows it may connect to the member
    bound: str = ""  # its own numeric address for its port, whatever it advertises

    def __repr__(self) -> str:
        return f"MemberInfo({self.name!r} at {self.address})"


class Origin(NamedTuple):
    """What only the server is told of a member."""

    host: str
    pid: int
    replaces: bool = False  # it puts out the earlier members of its name
    stamp: int | None = None  # from its first admission, if it is joining again
    joins: int = 0  # how often it has asked to join before


class Wait(NamedTuple):
    """What a blocked call is waiting for. `peers` is empty while anybody could end the wait."""

    kind: str
    key: str
    peers: tuple[bytes, ...] = ()
    unreachable: tuple[bytes, ...] = ()  # those of them to which there is no working link


WAIT_PHRASES = {
    "recv": "a message on {}",
    "latest": "a new version of {}",
    "send": "its messages on {} to be read",
    "gradient": "the gradient of {}",
    "call": "a reply of the service {}",
    "barrier": "barrier {}",
    "ranks": "other ranks in {}",
    "mesh": "the rest of its mesh on {}",
    "close": "{} to be delivered before it closes",
    "transfer": "a transfer on {}",
    "server": "the server at {}",
}


def describe_wait(wait: Wait) -> str:
    return WAIT_PHRASES[wait.kind].format(repr(wait.key))


_idle_packers: list[Any] = []  # making one costs as much as packing a message


def pack(message: Any) -> bytes:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = msgpack.Packer(unicode_errors="surrogatepass")
    data: bytes = packer.pack(message)
    if len(data) <= _PACKER_BYTES_KEPT:
        _idle_packers.append(packer)
    return data


def unpack(data: bytes | bytearray | memoryview) -> Any:
    # msgpack allocates an array before it finds that the items are missing, so long ones are believed
    # only after a pass that allocates nothing.
    try:
        try:
            return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass", max_array_len=_SHORT_ARRAY)
        except ValueError:
            scout = msgpack.Unpacker(max_buffer_size=len(data))
            scout.feed(data)
            scout.skip()
            return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")
    except (ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"undecodable frame: {error!r}") from None


def printable(text: str) -> str:
    """Escape control characters, so that text from a peer cannot drive a terminal or forge a log line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def version_mismatch(ours: str, theirs: str, their_version: object) -> str:
    return (
        f"{theirs} speaks tensorlink protocol {their_version!r:.20} but {ours} speaks protocol {VERSION}; "
        "install the same release on both"
    )


Check = Callable[[Any], bool]


def is_key(value: Any) -> bool:
    return type(value) is str and 0 < len(value) <= MAX_KEY_LENGTH


def is_text(value: Any) -> bool:
    return type(value) is str and len(value) <= MAX_TEXT_LENGTH


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def is_seconds(value: Any) -> bool:
    return type(value) is float and value >= 0


def is_rate(value: Any) -> bool:
    return type(value) is float and 0 <= value < 1e18


def is_stamp(value: Any) -> bool:
    return is_count(value) and value < 1 << 63  # so that later ones can still be packed


def is_flag(value: Any) -> bool:
    return type(value) is bool


def is_token(value: Any) -> bool:
    return type(value) is bytes and 0 < len(value) <= 64


def optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def many(check: Check) -> Check:
    return lambda value: type(value) is tuple and all(map(check, value))


def record(*checks: Check) -> Check:
    return lambda value: type(value) is tuple and len(value) == len(checks) and all(map(operator.call, checks, value))


is_member_info = record(is_token, is_key, is_key, many(is_key), optional(is_flag), is_token, is_text)
is_origin = record(is_text, is_count, is_flag, optional(is_stamp), is_count)
is_wait = record(lambda kind: is_key(kind) and kind in WAIT_PHRASES, is_text, many(is_token), many(is_token))
