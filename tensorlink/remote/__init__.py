"""Modules that run in another process, built on the client's `request` and `listen`."""

from .messages import RemoteError
from .module import RemoteModule
from .service import Service, serve

__all__ = ["RemoteError", "RemoteModule", "Service", "serve"]
