"""Runs a function as the ranks of a job, in processes that start quickly."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import tensorlink  # noqa: F401

PATIENCE = timedelta(seconds=40)


def on_ranks(size, program, *arguments, backend="tensorlink", codes=None, limit=55):
    """Each rank's result of `program(rank, *arguments)`. `codes` are the exit codes, if they are not all 0."""
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as folder:
        job = size, backend, Path(folder), dict(os.environ), program, arguments
        processes = [context.Process(target=_main, args=(rank, *job)) for rank in range(size)]
        deadline = time.monotonic() + limit
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(deadline - time.monotonic())
            ended = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
                process.close()
        errors = "".join(path.read_text() for path in sorted(Path(folder).glob("error*"), key=os.path.getmtime))
        assert ended == (codes or [0] * size), errors
        results = [Path(folder, f"result{rank}") for rank in range(size)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in results]


def _main(rank, size, backend, folder, environment, program, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        if backend:
            dist.init_process_group(backend, f"file://{folder}/store", PATIENCE, size, rank)
        (folder / f"result{rank}").write_bytes(pickle.dumps(program(rank, *arguments)))
    except BaseException:
        (folder / f"error{rank}").write_text(f"\nOn rank {rank}: {traceback.format_exc()}")
        raise
