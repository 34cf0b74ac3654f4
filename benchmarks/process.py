"""One of the two processes: `python -m benchmarks.process OPTIONS [RANK]`. Without a rank, MPI gives it."""

import importlib.util
import json
import os
import sys
import time
import traceback

import torch
import torch.distributed as dist

from .pair import Options, Pair
from .report import Report
from .rows import NEED_TRANSFORMERS, SECTIONS


def run(options: Options, rank: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{options.folder}/gloo", rank=rank, world_size=2)
    pair, report, began = Pair(rank, options), Report(printing=rank == 0), time.monotonic()
    for section, rows in SECTIONS.items():
        if names := [name for name in rows if name in options.rows]:
            report.heading(section)
        for name in names:
            if name in NEED_TRANSFORMERS and importlib.util.find_spec("transformers") is None:
                report.line(f"{name} is skipped: transformers is not installed (it is in the bench extra)")
            else:
                rows[name](pair, report)
    report.summary(time.monotonic() - began)
    pair.meet()
    dist.destroy_process_group()


def main() -> None:
    options = Options(**json.loads(sys.argv[1]))
    try:
        if options.mpi:
            from mpi4py import MPI

            run(options, MPI.COMM_WORLD.Get_rank())
        else:
            run(options, int(sys.argv[2]))
    except BaseException as error:
        if not isinstance(error, KeyboardInterrupt):
            traceback.print_exc()
        os._exit(1)  # the libraries' exit handlers would wait for the other process


if __name__ == "__main__":
    main()
