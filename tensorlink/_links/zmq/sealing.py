"""The keys of a link, and of the greetings that make it. docs/protocol.md has the whole construction."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tensorlink_server.wire.protocol import ControlMessage, ProtocolError, pack, unpack

TAG_BYTES, NONCE_BYTES = 16, 12  # also in line.c


def derive(secret: bytes, salt: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), 32, salt, b"tensorlink " + purpose).derive(secret)


def cipher(secret: bytes, salt: bytes, purpose: bytes) -> AESGCM:
    return AESGCM(derive(secret, salt, purpose))


def seal_greeting(ticket: bytes, challenge: bytes, purpose: bytes, message: ControlMessage) -> bytes:
    """Its nonce is random, because a hello that somebody has recorded would bring the same key back."""
    nonce = os.urandom(NONCE_BYTES)
    return nonce + cipher(ticket, challenge, purpose).encrypt(nonce, pack(message), None)


def open_greeting(ticket: bytes, challenge: bytes, purpose: bytes, sealed: bytes) -> ControlMessage:
    """Empty unless it was sealed in the same way, and has not been altered."""
    try:
        message = unpack(cipher(ticket, challenge, purpose).decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], None))
    except (InvalidTag, ProtocolError, ValueError):
        return ()
    return message if type(message) is tuple else ()
