"""Keyed tensor send/recv for PyTorch, with autograd across processes."""

from tensorlink_server import GroupServer
from tensorlink_server.wire.version import __version__

from ._base import command as _command

if not _command.is_status():  # which needs nothing of this, and so starts without torch
    from ._base import supported as _supported

    _supported.check()  # before an import can fail for that reason

    from . import distributed as distributed  # registers the backend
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
    from ._base.stats import KeyStats
    from ._calls.handles import wait_any
    from ._calls.receive import RecvHandle
    from ._calls.send import SendHandle
    from ._client import GroupClient
    from ._for_pipelines import _is_launched as _is_launched
    from ._for_pipelines import _job_scope as _job_scope
    from ._for_pipelines import _make_expendable as _make_expendable
    from ._for_pipelines import _peer_timeout as _peer_timeout
    from ._kinds import register_type
    from ._modules import RemoteRecv, RemoteSend
    from .remote import RemoteError, RemoteModule, Service, serve

__all__ = [
    "Aborted",
    "AuthError",
    "GradientError",
    "GroupClient",
    "GroupServer",
    "KeyConflict",
    "KeyStats",
    "LinkTimeout",
    "MismatchError",
    "PeerLost",
    "RecvHandle",
    "RemoteError",
    "RemoteModule",
    "RemoteRecv",
    "RemoteSend",
    "SendHandle",
    "Service",
    "TensorlinkError",
    "TensorlinkWarning",
    "__version__",
    "register_type",
    "serve",
    "wait_any",
]
