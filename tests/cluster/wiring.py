"""Clients on hosts, and what a network can do to them: reset connections, hide a host behind NAT, and read packets."""

import ctypes
import multiprocessing
import os
import sys

import torch

import tensorlink as tl

from .network import Namespaces
from .processes import LIMIT, Process

_TAP = """
import select, socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))  # every protocol
tap.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE, so that it misses nothing
tap.bind(("eth0", 3))
print("tapping")
with open(sys.argv[1], "wb") as packets:
    while tap in select.select([tap, sys.stdin], [], [])[0]:
        packets.write(tap.recv(1 << 17))
"""


class Player(Process):
    """Runs `role(client)` on a host's network. It is forked, which saves importing torch each time."""

    def __init__(self, host, log, role, **options):
        context = multiprocessing.get_context("forkserver")
        theirs, self._input = context.Pipe(duplex=False)
        self._log, self._process = log, context.Process(target=_play, args=(host.pid, theirs, log.name, role, options))
        with theirs:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def proceed(self):
        os.write(self._input.fileno(), b"\n")

    def finish(self):
        self._process.join(LIMIT)
        assert self.poll() == 0, self.output
        return self.output

    def kill(self):
        self._process.kill()
        self._process.join()
        self._process.close()
        self._input.close()


def _play(host, input, log, role, options):
    with open(f"/proc/{host}/ns/net") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    torch.set_num_threads(1)
    sys.stdin = os.fdopen(input.fileno(), closefd=False)
    sys.stdout = sys.stderr = os.fdopen(os.open(log, os.O_WRONLY | os.O_APPEND), "w", buffering=1)
    with tl.GroupClient(**options) as client:
        role(client)


def reset(host, *conditions):
    """Returns the other ends of the connections that it has reset. Both ends are told."""
    listing = host.shell('ss --kill --no-header --tcp --numeric state established "$@"', *conditions)
    return [line.split()[-1] for line in listing.splitlines()]


def tap(host, path):
    """A process that writes the host's packets to a file, until it is told to proceed."""
    process = host.start(sys.executable, "-c", _TAP, path)
    process.expect("tapping")
    return process


def behind_nat(start, gateway):
    """A host that can dial out through the gateway, and that nobody can dial."""
    host, subnet = Namespaces(start), f"192.168.{gateway.ip.rpartition('.')[2]}"
    gateway.shell(
        """
        ip link add inner type veth peer name eth0 netns $1; ip address add $2.1/24 dev inner; ip link set inner up
        echo 1 > /proc/sys/net/ipv4/ip_forward
        nft 'add table nat; add chain nat out { type nat hook postrouting priority 100; }'
        nft add rule nat out oifname eth0 masquerade
        """,
        host.pid,
        subnet,
    )
    host.shell(
        "ip link set lo up; ip address add $1.2/24 dev eth0; ip link set eth0 up; ip route add default via $1.1", subnet
    )
    return host


def lose_strays(host):
    """Packets for hidden addresses vanish, as they do on most networks, so a dial fails only by running out of time."""
    host.shell("ip neighbour add 10.77.0.254 lladdr 02:00:00:00:00:01 dev eth0; ip route add default via 10.77.0.254")
