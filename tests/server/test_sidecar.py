import socket

from tensorlink_server.sidecar import hold_sidecar, start_sidecar

from ..support.helpers import eventually


def test_it_starts_and_ends_though_the_program_has_set_a_default_timeout_for_sockets():
    def has_ended():
        if hold := hold_sidecar(first.whereabouts, 20):
            hold.release()
        return hold is None

    socket.setdefaulttimeout(30)
    try:
        first = start_sidecar("127.0.0.1", b"0" * 64)
    finally:
        socket.setdefaulttimeout(None)
    assert not has_ended()
    first.release()
    eventually(has_ended)
