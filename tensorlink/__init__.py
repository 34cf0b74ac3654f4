"""Keyed tensor send/recv for PyTorch, with autograd across processes."""

from tensorlink_server import GroupServer
from tensorlink_server.wire.version import __version__

from ._base.errors import (
    Aborted,
    AuthError,
    GradientError,
    KeyConflict,
    LinkTimeout,
    MismatchError,
    PeerLost,
    TensorlinkError,
    TensorlinkWarning,
)
from ._client import GroupClient
from ._modules import RemoteRecv, RemoteSend

__all__ = [
    "Aborted",
    "AuthError",
    "GradientError",
    "GroupClient",
    "GroupServer",
    "KeyConflict",
    "LinkTimeout",
    "MismatchError",
    "PeerLost",
    "RemoteRecv",
    "RemoteSend",
    "TensorlinkError",
    "TensorlinkWarning",
    "__version__",
]
