"""The table of transports, and what a client's `transport=` amounts to."""

from collections.abc import Iterable

from tensorlink_server.wire.descriptors import require_spare

from .base import Transport
from .local import LocalTransport
from .shm.transport import ShmTransport
from .zmq.link import ZmqTransport

# Those that carry frames and CPU data, fastest first.
CARRIERS: tuple[type[Transport], ...] = (LocalTransport, ShmTransport, ZmqTransport)
DEVICE_TRANSPORT = "nccl"  # carries only CUDA tensors, beside one of the others

NAMES = (LocalTransport.name, DEVICE_TRANSPORT, ShmTransport.name, ZmqTransport.name)

_DESCRIPTORS_TO_JOIN = 24  # a client's own, a first client's ZeroMQ context, and a margin for other threads


def check_transports(transport: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(transport, Iterable):
        raise TypeError(f"transport must be a name or a list of names, not {type(transport).__name__}")
    names = [transport] if isinstance(transport, str) else list(transport)
    if names == ["auto"]:
        return NAMES
    if not names or any(name not in NAMES for name in names):
        raise ValueError(f"transport must be 'auto', or one or more of {NAMES}, not {transport!r}")
    return tuple(name for name in NAMES if name in names)


def usable(allowed: tuple[str, ...], device_obstacle: str | None) -> tuple[str, ...]:
    """Those of the allowed transports that can work in this process. Raises `OSError` if it is out of descriptors."""
    require_spare(_DESCRIPTORS_TO_JOIN)
    obstacles = {carrier.name: carrier.obstacle() for carrier in CARRIERS} | {DEVICE_TRANSPORT: device_obstacle}
    names = tuple(name for name in allowed if obstacles[name] is None)
    if not names:
        reasons = "; ".join(str(obstacles[name]) for name in allowed)
        raise ValueError(f"transport={allowed[0] if len(allowed) == 1 else list(allowed)!r} cannot work: {reasons}")
    return names


def carriers(names: tuple[str, ...]) -> list[type[Transport]]:
    """The carriers of a client that allows `names`. The device transport alone may use any between processes."""
    if names == (DEVICE_TRANSPORT,):
        return [carrier for carrier in CARRIERS if carrier.meets_over_tcp]
    return [carrier for carrier in CARRIERS if carrier.name in names]
