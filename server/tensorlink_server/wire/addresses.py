"""Addresses as people type them."""

import ipaddress
import re
import socket
from typing import NamedTuple

DEFAULT_PORT = 29600
ADDRESS_VARIABLE = "TENSORLINK_ADDRESS"

_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[\w.-]+|\*))(?::(?P<port>\d+))?", re.ASCII)
_ONLY_NUMBERS = re.compile(r"[\d.]+")  # a lone port or a mistyped IPv4 address, which a resolver would accept
_OWN_NAME_PLACEHOLDER = "127.0.1.1"  # what Debian and Ubuntu put in /etc/hosts for the machine's own name


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_name(self) -> bool:
        return _ip(self.host) is None

    @property
    def is_loopback(self) -> bool:
        ip = _ip(self.host)
        return self.host == "localhost" if ip is None else ip.is_loopback

    @property
    def is_wildcard(self) -> bool:
        ip = _ip(self.host)
        return ip is not None and ip.is_unspecified

    def resolved(self) -> "Address":
        """Where to listen for this address: a numeric host, IPv4 where the name has both kinds.

        The machine's own name means the machine, even where it resolves to an address that only we can reach.
        """
        if not self.is_name:
            return self
        try:
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            raise OSError(f"cannot resolve {self.host!r}: {error.strerror}") from None
        host = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
        return Address("0.0.0.0" if host == _OWN_NAME_PLACEHOLDER and not self.is_loopback else host, self.port)


def parse_address(text: str, default_port: int = DEFAULT_PORT) -> Address:
    if not isinstance(text, str):
        raise TypeError(f"an address is a string such as 'host:{DEFAULT_PORT}', not {type(text).__name__}")
    bare = text.strip().lower().removeprefix("tcp://").rstrip("/")
    if _ip(bare) is not None:
        return Address(bare, default_port)
    match = _HOST_AND_PORT.fullmatch(bare)
    host = "" if match is None else match["ipv6"] or match["name"]
    if match is None or (_ip(host) is None and (match["ipv6"] or _ONLY_NUMBERS.fullmatch(host))):
        raise ValueError(f"{text!r} is not an address; write host:port, tcp://host:port or [ipv6]:port")
    port = int(match["port"] or default_port)
    if port > 65535:
        raise ValueError(f"the port in {text!r} is above 65535")
    return Address("0.0.0.0" if host == "*" else host, port)


def from_sockaddr(sockaddr: tuple[str, int]) -> Address:
    """An address from `getsockname`, which shows IPv4 as `::ffff:a.b.c.d` on a dual-stack socket."""
    host = sockaddr[0]
    return Address(host.removeprefix("::ffff:") if "." in host else host, sockaddr[1])


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
