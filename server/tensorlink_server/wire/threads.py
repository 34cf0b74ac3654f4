"""Marks the threads that clients and servers depend on."""

import threading


class ServiceThread(threading.Thread):
    """The garbage collector may run any finalizer on it, but it must never wait for a client or a server."""


def on_service_thread() -> bool:
    return isinstance(threading.current_thread(), ServiceThread)
