"""The few ways in which tests look inside a client."""

import contextlib
import threading


def core(client):
    return client._member._core


def peers(client):
    return list(core(client).peers)


def connector(client):
    return client._member._connector


@contextlib.contextmanager
def locked(client):
    """Holds the client's lock as a call does, so that it reads nothing meanwhile."""
    loop = client._member._loop
    loop._enter(threading.get_ident())
    try:
        yield
    finally:
        loop._leave(threading.get_ident())


def raw_writer(link):
    if link.route.transport == "zmq":
        return link._connection.send
    return lambda data: link._pipes._write(len(data).to_bytes(4, "little") + data)
