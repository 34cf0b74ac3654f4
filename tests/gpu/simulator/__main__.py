"""Builds the simulator if need be, and runs a command on it."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[2] / "build" / "simulator"


def build():
    library, sources = BUILD / "libcuda.so.1", sorted(HERE.glob("*.cc"))
    if not library.exists() or any(
        each.stat().st_mtime > library.stat().st_mtime for each in [*sources, *HERE.glob("*.h")]
    ):
        BUILD.mkdir(parents=True, exist_ok=True)
        options = ["-std=c++17", "-O2", "-Wall", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]
        subprocess.run([os.environ.get("CXX", "c++"), *options, *sources, "-o", library, "-ldl"], check=True)
        (BUILD / "libnvidia-ml.so.1").unlink(missing_ok=True)
        (BUILD / "libnvidia-ml.so.1").symlink_to(library.name)
    return library


def main(command):
    library = build()
    os.environ["SIMULATED_CUDA_LIBRARY"] = str(library)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for name, path in {"LD_PRELOAD": library, "LD_LIBRARY_PATH": BUILD, "PYTHONPATH": HERE / "site"}.items():
        os.environ[name] = os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))
    os.execvp(command[0], command)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m tests.gpu.simulator COMMAND...")
    main(sys.argv[1:])
