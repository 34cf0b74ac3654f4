"""Turns a shared secret into ZeroMQ security settings, for the listening and for the dialling end."""

import argparse
import hashlib
import hmac
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import zmq
from zmq.utils import z85

from .addresses import Address
from .home import user_secret

SECRET_VARIABLE = "TENSORLINK_SECRET"
SECRET_FILE_VARIABLE = "TENSORLINK_SECRET_FILE"

Options = dict[int, int | bytes]


class Security(Protocol):
    def listening(self) -> Options: ...

    def dialling(self) -> Options: ...

    def admits(self, credentials: Sequence[bytes]) -> bool:
        """The ZAP check, without which ZeroMQ lets in any client."""


class Curve:
    """Encrypts the connection. Both key pairs come from one key, so each end proves that it knows it."""

    def __init__(self, key: bytes) -> None:
        self._server_secret = z85.encode(sign(key, b"curve server"))
        self._client_secret = z85.encode(sign(key, b"curve client"))
        self._client_public = zmq.curve_public(self._client_secret)

    def listening(self) -> Options:
        return {zmq.CURVE_SERVER: 1, zmq.CURVE_SECRETKEY: self._server_secret}

    def dialling(self) -> Options:
        return {
            zmq.CURVE_SERVERKEY: zmq.curve_public(self._server_secret),
            zmq.CURVE_PUBLICKEY: self._client_public,
            zmq.CURVE_SECRETKEY: self._client_secret,
        }

    def admits(self, credentials: Sequence[bytes]) -> bool:
        return hmac.compare_digest(credentials[0], z85.decode(self._client_public))


class OneTimePassword:
    """Authenticates the dialling end and leaves the traffic in the clear. The key is never sent."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._used: set[bytes] = set()

    def listening(self) -> Options:
        return {zmq.PLAIN_SERVER: 1}

    def dialling(self) -> Options:
        nonce = os.urandom(16).hex().encode()
        return {zmq.PLAIN_USERNAME: nonce, zmq.PLAIN_PASSWORD: self._password(nonce)}

    def admits(self, credentials: Sequence[bytes]) -> bool:
        nonce, password = credentials
        if nonce in self._used or not hmac.compare_digest(password, self._password(nonce)):
            return False
        self._used.add(nonce)
        return True

    def _password(self, nonce: bytes) -> bytes:
        return sign(self._key, b"password" + nonce).hex().encode()


class Secret(Curve):
    """What a server and its clients prove to each other: the secret that was given, or else this user's own."""

    def __init__(self, given: bytes | None, job: str | None = None, *, must_encrypt: bool = False) -> None:
        """`job` describes the launched job that has started the server, if one has."""
        self.value, self._file = user_secret() if given is None else (given, None)
        self._is_given, self._job, self._must_encrypt = given is not None, job, must_encrypt
        # Who has asked for no secret may join an insecure server. But a job never starts one, so that is an impostor.
        self.is_optional = given is None and job is None
        # A recorded handshake lets an eavesdropper test guesses offline. 256 random bits are beyond guessing.
        rounds = 1 if re.fullmatch(rb"[0-9a-f]{64}", self.value) else 100_000
        super().__init__(hashlib.pbkdf2_hmac("sha256", self.value, b"tensorlink", rounds))

    def against_insecure(self, server: Address) -> str | None:
        """Why this client must not join a server that has no secret, if it must not."""
        if not self.is_optional:
            return f"a secret is set here, but the server at {server} runs without one"
        if self._must_encrypt and not server.is_loopback:
            return (
                f"encrypt=True, but the insecure server at {server} would send the links' keys in the clear: "
                f"set {SECRET_VARIABLE} to the same value for the server and its clients"
            )
        return None

    def explain_mismatch(self, server: str) -> str:
        if self._job is not None:
            cause = "" if self._is_given else ", as happens when the nodes share no home folder"
            return (
                f"{self._job} has found the job's server at {server}, but that has a different secret{cause}: "
                f"set {SECRET_VARIABLE} to the same random value on every node"
            )
        if self._is_given:
            return f"the server at {server} has a different secret"
        return (
            f"the server at {server} needs a secret other than this user's own, from {self._file or 'this process'}. "
            "It was given one, belongs to another user or has another home folder: "
            f"set {SECRET_VARIABLE} or pass secret=, with the same value for the server and its clients"
        )


def sign(key: bytes, text: bytes) -> bytes:
    return hmac.digest(key, text, "sha256")


def find_secret(given: str | bytes | None) -> bytes | None:
    """The given secret, else the one in the environment, else the one in the file that it names."""
    if given is None:
        if value := os.environ.get(SECRET_VARIABLE):
            return os.fsencode(value)
        path = os.environ.get(SECRET_FILE_VARIABLE)
        return read_secret(path) if path else None
    if not isinstance(given, str | bytes):
        raise TypeError(f"secret must be a str or bytes, not {type(given).__name__}")
    if not given:
        raise ValueError(
            f"secret is empty; to use this user's own, pass None and unset {SECRET_VARIABLE} and {SECRET_FILE_VARIABLE}"
        )
    return given.encode() if isinstance(given, str) else given


def read_secret(path: str) -> bytes:
    try:
        secret = Path(path).read_bytes().strip()
    except OSError as error:
        raise OSError(error.errno, f"cannot read the secret file: {error.strerror}", path) from None
    if not secret:
        raise ValueError(f"the secret file {path!r} is empty")
    return secret


def server_security(secret: str | bytes | None) -> Secret:
    return Secret(find_secret(secret))


def add_secret_option(parser: argparse.ArgumentParser) -> None:
    """There is no option for the secret itself, because every user of a machine can read command lines."""
    parser.add_argument(
        "--secret-file", metavar="PATH", help=f"read the secret from a file (default: ${SECRET_VARIABLE}, or your own)"
    )


def secret_from(arguments: argparse.Namespace) -> bytes | None:
    return read_secret(arguments.secret_file) if arguments.secret_file else None
