"""A ctypes binding of the few NCCL calls that two ranks need.

`ProcessGroupNCCL` will not do: after a peer dies, its watchdog may end the user's process.
"""

import contextlib
import ctypes
import functools
import re
from typing import Any

SUCCESS, IN_PROGRESS = 0, 7
UINT8 = 1
UNIQUE_ID_BYTES = 128
CONFIG_MAGIC = 0xCAFEBEEF
CONFIG_UNDEFINED = -(1 << 31)

# Before 2.27, aborting or non-blocking mode could hang. `Config` has the fields of this version's start.
OLDEST_VERSION = 22700
_CONFIG_VERSION = 22600


class NcclError(RuntimeError):
    pass


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * UNIQUE_ID_BYTES),)


class Config(ctypes.Structure):
    """The start of ncclConfig_t. NCCL reads `size` bytes of it, and takes defaults for the rest."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
        ("cgaClusterSize", ctypes.c_int),
        ("minCTAs", ctypes.c_int),
        ("maxCTAs", ctypes.c_int),
        ("netName", ctypes.c_char_p),
        ("splitShare", ctypes.c_int),
        ("trafficClass", ctypes.c_int),
    )

    @classmethod
    def non_blocking(cls) -> "Config":
        """Only a non-blocking communicator can be aborted safely."""
        unset = CONFIG_UNDEFINED
        return cls(ctypes.sizeof(cls), CONFIG_MAGIC, _CONFIG_VERSION, 0, unset, unset, unset, None, unset, unset)


_pointer, _int = ctypes.c_void_p, ctypes.c_int
_TRANSFER = (_pointer, ctypes.c_size_t, _int, _int, _pointer, _pointer)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (ctypes.POINTER(_int),),
    "ncclGetUniqueId": (ctypes.POINTER(UniqueId),),
    "ncclCommInitRankConfig": (ctypes.POINTER(_pointer), _int, UniqueId, _int, ctypes.POINTER(Config)),
    "ncclCommGetAsyncError": (_pointer, ctypes.POINTER(_int)),
    "ncclCommAbort": (_pointer,),
    "ncclSend": _TRANSFER,
    "ncclRecv": _TRANSFER,
}


class Nccl:
    """Every call but `abort` returns at once. Ask `is_busy` until it says no before making the next."""

    def __init__(self, path: str) -> None:
        self._library = library = ctypes.CDLL(path)
        for name, arguments in SIGNATURES.items():
            getattr(library, name).argtypes = arguments
        for explain, argument in ((library.ncclGetErrorString, _int), (library.ncclGetLastError, _pointer)):
            explain.argtypes, explain.restype = (argument,), ctypes.c_char_p
        version = _int()
        self._check(library.ncclGetVersion(version))
        self.version = version.value

    def unique_id(self) -> bytes:
        unique_id = UniqueId()
        self._check(self._library.ncclGetUniqueId(unique_id))
        return bytes(unique_id)

    def connect(self, unique_id: bytes, rank: int) -> Any:
        """Begin a communicator of two ranks, on the current device."""
        comm, meeting_point = _pointer(), UniqueId.from_buffer_copy(unique_id)
        self._check(self._library.ncclCommInitRankConfig(comm, 2, meeting_point, rank, Config.non_blocking()))
        return comm

    def send(self, comm: Any, address: int, nbytes: int, peer: int, stream: int) -> None:
        self._check(self._library.ncclSend(address, nbytes, UINT8, peer, comm, stream))

    def recv(self, comm: Any, address: int, nbytes: int, peer: int, stream: int) -> None:
        self._check(self._library.ncclRecv(address, nbytes, UINT8, peer, comm, stream))

    def is_busy(self, comm: Any) -> bool:
        """Whether the last call is still being carried out. Raises if the communicator has failed."""
        state = _int()
        self._check(self._library.ncclCommGetAsyncError(comm, state))
        self._check(state.value)
        return state.value == IN_PROGRESS

    def abort(self, comm: Any) -> None:
        self._check(self._library.ncclCommAbort(comm))

    def _check(self, result: int) -> None:
        if result not in (SUCCESS, IN_PROGRESS):
            texts = (self._library.ncclGetErrorString(result), self._library.ncclGetLastError(None))
            raise NcclError(": ".join(text.decode(errors="replace") for text in texts if text))


def version_text(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


@functools.cache
def torchs_nccl() -> Nccl | str:
    """The library that torch has loaded, or why there is none to use."""
    path = None
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        path = next((found[0] for line in maps if (found := re.search(r"/.*/libnccl\.so[.\d]*$", line))), None)
    if path is None:
        return "this build of torch has loaded no NCCL library"
    try:
        nccl = Nccl(path)
    except (OSError, AttributeError, NcclError) as error:
        return f"the NCCL library cannot be used ({error})"
    if nccl.version < OLDEST_VERSION:
        return f"NCCL {version_text(nccl.version)} is older than {version_text(OLDEST_VERSION)}"
    return nccl
