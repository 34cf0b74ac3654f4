"""A ctypes binding of the few NCCL calls that two ranks need.

`ProcessGroupNCCL` will not do: after a peer dies, its watchdog may end the user's process.
"""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

SUCCESS, IN_PROGRESS = 0, 7
UINT8 = 1
UNIQUE_ID_BYTES = 128
CONFIG_MAGIC = 0xCAFEBEEF
CONFIG_UNDEFINED = -(1 << 31)

# Before 2.27, aborting or non-blocking mode could hang. `Config` has the fields of this version's start.
OLDEST_VERSION = 22700
_CONFIG_VERSION = 22600
# Each channel takes 12 MiB of GPU memory for each peer, and NCCL would open 32 between two GPUs on NVLink.
MOST_CHANNELS = 8
_BATCH_LIMIT = 32
_BLOCKING = "NCCL_COMM_BLOCKING"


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
        unset = dict.fromkeys(("cgaClusterSize", "minCTAs", "splitShare", "trafficClass"), CONFIG_UNDEFINED)
        return cls(ctypes.sizeof(cls), CONFIG_MAGIC, _CONFIG_VERSION, blocking=0, maxCTAs=MOST_CHANNELS, **unset)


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
        self.batch_limit = _BATCH_LIMIT if hasattr(library, "ncclGroupStart") else 1  # a substitute may have no groups

    def unique_id(self) -> bytes:
        unique_id = UniqueId()
        self._check(self._library.ncclGetUniqueId(unique_id))
        return bytes(unique_id)

    def connect(self, unique_id: bytes, rank: int) -> Any:
        """Begin a communicator of two ranks, on the current device."""
        comm, meeting_point = _pointer(), UniqueId.from_buffer_copy(unique_id)
        result = self._library.ncclCommInitRankConfig(comm, 2, meeting_point, rank, Config.non_blocking())
        if not comm:  # else it has to be aborted even if it has failed already, which `is_busy` will tell
            self._check(result)
        return comm

    def post(self, comm: Any, sending: bool, spans: Sequence[tuple[int, int]], peer: int, stream: int) -> None:
        """Send or receive some buffers, each given by its address and size, in one kernel."""
        call = self._library.ncclSend if sending else self._library.ncclRecv
        if len(spans) == 1:
            self._check(call(*spans[0], UINT8, peer, comm, stream))
            return
        self._check(self._library.ncclGroupStart())
        try:
            for span in spans:
                self._check(call(*span, UINT8, peer, comm, stream))
        finally:
            self._check(self._library.ncclGroupEnd())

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


def blocking_setting() -> str | None:
    """Names the setting, if there is one, that overrides `Config`. Nothing could then time out or be aborted."""
    settings = [("the environment", os.environ[_BLOCKING])] if _BLOCKING in os.environ else []
    for path in os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf":
        with contextlib.suppress(OSError):
            text = Path(path).read_text(errors="replace")
            settings += [(path, value) for value in re.findall(rf"^{_BLOCKING}=(.*)", text, re.MULTILINE)]
    if settings and re.match(r"\s*\+?0*1(?!\d)", settings[0][1]):  # NCCL takes the first, and reads it as C does
        return f"{_BLOCKING}=1 is set in {settings[0][0]}, so a transfer to a dead peer could not be aborted"
    return None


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
