"""A client's options, checked."""

import math
import numbers
import os
import socket
from dataclasses import dataclass, field

import torch

from tensorlink_server.wire.addresses import Address, parse_address

from .machine import usable_memory


@dataclass(frozen=True)
class Settings:
    group: str
    name: str
    timeout: float
    transports: tuple[str, ...]
    device: torch.device | None
    encrypt: bool | None
    peer_timeout: float
    max_pending_bytes: float
    bind: Address | None
    advertise: Address | None
    elastic: bool = False
    max_total_pending_bytes: float = math.inf
    advice_when_alone: str | None = None  # for a wait that runs out before any peer is linked
    replace: bool = False
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    usable_memory: int = field(default_factory=usable_memory)

    @property
    def round_trip_timeout(self) -> float:
        """The default for waits that no program can poll, such as the flush at close."""
        return max(self.timeout, 1.0)

    def limit(self, timeout: float | None, default: float | None = None) -> float:
        if timeout is not None:
            return check_amount("timeout", timeout)
        return self.timeout if default is None else default


def check_amount(what: str, amount: object, *, positive: bool = False) -> float:
    if not isinstance(amount, numbers.Real) or isinstance(amount, bool):
        raise TypeError(f"{what} must be a number (math.inf for no limit), not {type(amount).__name__}")
    value = float(amount)
    if not (value > 0 if positive else value >= 0):
        raise ValueError(f"{what} must be {'above 0' if positive else '0 or more'}, not {amount}")
    return value


def check_grad_mode(grad: str) -> None:
    if grad not in ("auto", "off", "manual"):
        raise ValueError(f"grad must be 'auto', 'off' or 'manual', not {grad!r}")


def check_encrypt(encrypt: object) -> bool | None:
    if encrypt not in (None, True, False):  # an empty string must not turn it off
        raise TypeError(f"encrypt must be None, True or False, not {encrypt!r}")
    return None if encrypt is None else bool(encrypt)


def check_device(device: torch.device | str | int | None) -> torch.device | None:
    if device is None:
        return None
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r}: {error}") from None
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={device!r}, but this process sees {torch.cuda.device_count()} CUDA devices")
    return parsed


def check_own_address(text: str | None) -> Address | None:
    """For `bind` and `advertise`, where no port means whichever the client gets."""
    return None if text is None else parse_address(text, default_port=0)
