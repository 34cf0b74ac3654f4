"""Simulated GPUs for torch's real CUDA build, on Linux: `python -m tests.gpu.simulator COMMAND...`.

Device memory is host memory. Streams, events, copies, graph capture, contexts and NCCL are simulated in C++, and
every other CUDA kernel is torch's CPU kernel. It shows nothing of real NCCL, real kernels or real speed.

    SIMULATED_GPUS          how many there are (2)
    SIMULATED_OLD_DRIVER    1 makes the driver too old for torch
    SIMULATED_BROKEN_NCCL   1 makes every NCCL connection fail
"""

import os

LIBRARY = os.environ.get("SIMULATED_CUDA_LIBRARY")  # its path, in a process that runs on the simulator
