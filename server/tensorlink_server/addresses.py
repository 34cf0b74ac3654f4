"""Addresses as people type them."""

import ipaddress
import re
import socket
from typing import NamedTuple

DEFAULT_PORT = 29600

_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[\w.-]+|\*))(?::(?P<port>\d+))?", re.ASCII)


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
        """The same address with a numeric host, IPv4 where the name has both kinds."""
        if not self.is_name:
            return self
        try:
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            raise OSError(f"cannot resolve {self.host!r}: {error.strerror}") from None
        preferred = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return Address(str(preferred[4][0]), self.port)


def parse_address(text: str, default_port: int = DEFAULT_PORT) -> Address:
    if not isinstance(text, str):
        raise TypeError(f"an address is a string such as 'host:{DEFAULT_PORT}', not {type(text).__name__}")
    bare = text.strip().lower().removeprefix("tcp://").rstrip("/")
    if _ip(bare) is not None:
        return Address(bare, default_port)
    match = _HOST_AND_PORT.fullmatch(bare)
    if match is None or (match["ipv6"] and _ip(match["ipv6"]) is None):
        raise ValueError(f"{text!r} is not an address; write host:port, tcp://host:port or [ipv6]:port")
    port = int(match["port"] or default_port)
    if port > 65535:
        raise ValueError(f"the port in {text!r} is above 65535")
    host = match["ipv6"] or match["name"]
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
