"""What `tensorlink doctor` finds out about this installation."""

import os
import platform
from collections.abc import Iterator

import msgpack
import numpy as np
import torch
import zmq

from tensorlink_server import GroupServer
from tensorlink_server.wire.protocol import VERSION
from tensorlink_server.wire.version import __version__

from .._base.errors import TensorlinkError
from .._channel import OBSTACLE, REACHES_ZMQ
from .._client import GroupClient
from .._gpu.cuda import why_cuda_cannot_start
from .._gpu.nccl import blocking_setting, torchs_nccl, version_text
from .._links.table import CARRIERS, DEVICE_TRANSPORT

_PROBE_TIMEOUT = 10.0


def examine() -> Iterator[tuple[str, str]]:
    """Pairs of a subject and a finding."""
    yield "tensorlink", f"{__version__} (protocol {VERSION})"
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    yield "torch", f"{torch.__version__} ({f'CUDA {torch.version.cuda}' if torch.version.cuda else 'no CUDA'})"
    yield "pyzmq", f"{zmq.__version__} (libzmq {zmq.zmq_version()}, {'with' if zmq.has('curve') else 'without'} CURVE)"
    yield "msgpack", msgpack.__version__
    yield "numpy", np.__version__
    count = torch.cuda.device_count()
    problem = why_cuda_cannot_start() if count else "this process sees no GPU"
    if problem is not None:
        yield "gpu", f"{count} found, but CUDA tensors will arrive on the CPU: {problem}" if count else "none"
    for index in range(0 if problem else count):
        gpu = torch.cuda.get_device_properties(index)
        yield f"gpu {index}", f"{gpu.name}, {gpu.total_memory >> 20:,} MiB, {gpu.uuid}"
    yield "accelerator", _accelerator_finding()
    for transport in CARRIERS:
        yield transport.name, _try(transport.name)
    yield DEVICE_TRANSPORT, _nccl_finding(problem)


def _accelerator_finding() -> str:
    if OBSTACLE is not None:
        return f"not in use, because {OBSTACLE}"
    return "in use" if REACHES_ZMQ else "in use for shared memory only, because this build of pyzmq hides libzmq"


def _try(transport: str) -> str:
    secret, sent = os.urandom(16), torch.arange(100_000, device="cpu")
    try:
        with (
            GroupServer(secret=secret) as server,
            GroupClient(server.address, secret=secret, transport=transport, timeout=_PROBE_TIMEOUT) as client,
        ):
            client.send("probe", sent)
            return "works" if torch.equal(client.recv("probe"), sent) else "does not work: the data came back changed"
    except (TensorlinkError, OSError, ValueError) as error:
        return f"does not work: {error}"


def _nccl_finding(problem: str | None) -> str:
    nccl = problem or blocking_setting() or torchs_nccl()
    if isinstance(nccl, str):
        return f"does not work: {nccl}"
    return f"{version_text(nccl.version)} is loaded; it is tried when processes on two different GPUs meet"
