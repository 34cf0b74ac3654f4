"""Which transports a client can offer, and what a pair's lists of them amount to."""

from .._base.settings import Settings
from .._gpu.cuda import Cuda
from .._memory.pool import shared_memory_works

NCCL_ONLY = ("nccl",)


def obstacles(settings: Settings, cuda: Cuda | None) -> dict[str, str]:
    """Why each transport that this client cannot use is out."""
    found = {}
    if not shared_memory_works():
        found["shm"] = "this system has no memfd_create"
    if cuda is None:
        found["nccl"] = "this process sees no GPU"
    elif isinstance(cuda.nccl, str):
        found["nccl"] = cuda.nccl
    elif settings.encrypt:
        found["nccl"] = "NCCL cannot encrypt, and encrypt=True"
    elif settings.device is not None and settings.device.type != "cuda":
        found["nccl"] = f"this client takes CUDA tensors on {str(settings.device)!r}"
    elif "nccl" not in settings.transports:
        found["nccl"] = "this client's transport= leaves it out"
    return found


def usable(allowed: tuple[str, ...], ruled_out: dict[str, str]) -> tuple[str, ...]:
    names = tuple(name for name in allowed if name not in ruled_out)
    if not names:
        reasons = "; ".join(ruled_out[name] for name in allowed)
        raise ValueError(f"transport={allowed[0] if len(allowed) == 1 else list(allowed)!r} cannot work: {reasons}")
    return names


def carriers(transports: tuple[str, ...]) -> set[str]:
    """The transports that may carry headers and CPU data, which NCCL never does."""
    return {"shm", "zmq"} if transports == NCCL_ONLY else set(transports) - {"nccl"}
