"""What a network can do to its hosts: reset their connections, hide them behind NAT, and read their packets."""

import sys

from .network import Namespaces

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
