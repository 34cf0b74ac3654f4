"""`python -m benchmarks`: reads the options, runs the server, and starts the two processes."""

import argparse
import dataclasses
import importlib.util
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import tensorlink as tl

from . import __doc__ as description
from .pair import GIB, KIB, MIB, Options
from .pingpong import CONTENDERS
from .rows import NEED_MPI, SECTIONS

_ROWS = [name for rows in SECTIONS.values() for name in rows]
_CONTENDERS = [*CONTENDERS, "tensorlink", "rpc", "pipelining"]

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # as under torchrun
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "TP_SOCKET_IFNAME": _LOOPBACK,
    "FI_TCP_IFACE": _LOOPBACK,
    "FI_SOCKETS_IFACE": _LOOPBACK,
    "UCX_NET_DEVICES": _LOOPBACK,
    "MPIR_CVAR_CH3_INTERFACE_HOSTNAME": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTHONIOENCODING": "ascii:backslashreplace",  # at any other byte, mpiexec.gforker closes the process's output
}


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+)([KMG]?)(?:I?B)?", text.upper())
    count = int(match[1]) * {"": 1, "K": KIB, "M": MIB, "G": GIB}[match[2]] if match else 0
    if not count or count % 4:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 64K or 16M, in whole float32s")
    return count


def contender(text: str) -> str:
    if text not in _CONTENDERS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_CONTENDERS)}")
    return text


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(
        f"{section}\n" + "\n".join(f"  {name:<22}{row.__doc__}" for name, row in rows.items())
        for section, rows in SECTIONS.items()
    )
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=description,
        epilog=f"sections and their rows:\n\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", default=["pingpong"], metavar="NAME", help="sections, rows, or all (default: pingpong)")
    add(
        "--sizes",
        type=lambda text: [*map(size, text.split(","))],
        help="for pingpong, backward, one-core, all-reduce and four-ranks, such as 1K,16M",
    )
    add("--only", type=lambda text: [*map(contender, text.split(","))], help=f"some of {','.join(_CONTENDERS)}")
    add("--seconds", type=float, default=6.0, help="roughly how long to time each row or size (default: 6)")
    add("--plot", metavar="PATH", help="draw the ping-pong table, as .png or .svg")
    add("--quick", action="store_true", help="tiny work, to see that the rows run; the figures mean nothing")
    arguments = parser.parse_args()

    groups = {name: [name] for name in _ROWS} | {name: [*rows] for name, rows in SECTIONS.items()} | {"all": _ROWS}
    if unknown := [name for name in arguments.names if name not in groups]:
        parser.error(f"no section or row is called {unknown[0]!r}; choose from {', '.join(groups)}")
    arguments.rows = [row for name in vars(arguments).pop("names") for row in groups[name]]
    only = vars(arguments).pop("only") or _CONTENDERS
    arguments.skipped = [name for name in _CONTENDERS if name not in only]
    if arguments.plot:
        plot = Path(arguments.plot).resolve()
        if "pingpong" not in arguments.rows or importlib.util.find_spec("matplotlib") is None:
            parser.error("--plot needs the pingpong section, and matplotlib")
        if plot.suffix not in (".png", ".svg") or not plot.parent.is_dir():
            parser.error("--plot takes a .png or .svg file in a folder that exists")
        arguments.plot = str(plot)
    return arguments


def find_mpiexec() -> str | None:
    """MPICH's launcher for one host. Its default launcher would listen on every interface."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return shutil.which("mpiexec.gforker", path=path) if importlib.util.find_spec("mpi4py") else None


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} CPUs, load {os.getloadavg()[0]:.1f}; "
        f"Python {platform.python_version()}, torch {torch.__version__}, tensorlink {tl.__version__}"
    )


def run_together(commands: list[list[str]]) -> int:
    """Ends at the first failure."""
    root = Path(__file__).parents[1]
    processes = [subprocess.Popen(command, cwd=root, env=os.environ | _ENVIRONMENT) for command in commands]
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.2)
        return int(any(codes))
    except KeyboardInterrupt:
        return 130
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    needs_mpi = not NEED_MPI.isdisjoint(arguments.rows) and "mpi4py" not in arguments.skipped
    mpiexec = find_mpiexec() if needs_mpi else None
    print(describe_machine(), flush=True)
    with tl.GroupServer() as server, tempfile.TemporaryDirectory() as folder:
        options = Options(**vars(arguments), mpi=mpiexec is not None, address=server.address, folder=folder)
        command = [sys.executable, "-m", "benchmarks.process", json.dumps(dataclasses.asdict(options))]
        return run_together([[mpiexec, "-n", "2", *command]] if mpiexec else [[*command, "0"], [*command, "1"]])


if __name__ == "__main__":
    sys.exit(main())
