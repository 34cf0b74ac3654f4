"""A census of this process's threads, descriptors and children."""

import contextlib
import gc
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import threading

import psutil

_HAS_PROC = os.path.exists("/proc/thread-self/children")


def census():
    return {*_threads(), *_descriptors(), *_processes()}


def _threads():
    for thread in threading.enumerate():
        if not type(thread).__module__.startswith("tqdm"):  # its monitor starts once, and stays
            yield f"thread {thread.name} {thread.ident}"
    if os.path.isdir("/proc/self/task"):
        for task in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as name:
                if name.read().startswith("ZMQbg"):
                    yield f"ZeroMQ thread {task}"


def _descriptors():
    for fd in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            os.fstat(int(fd))
            yield f"descriptor {fd} {os.readlink(f'/dev/fd/{fd}') if _HAS_PROC else ''}"


def _processes():
    return (f"process {pid}" for pid in _descendants(os.getpid()))


def _descendants(pid):
    """psutil would look at every process of the machine, twice for each test."""
    if not _HAS_PROC:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    children = []
    with contextlib.suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{task}/children", "rb") as listed:
                children += map(int, listed.read().split())
    return [each for child in children for each in (child, *_descendants(child))]


def start_long_lived_helpers():
    """Start multiprocessing's own processes now, so that no test is blamed for them."""
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "tensorlink", "pytest"])
    multiprocessing.resource_tracker.ensure_running()
    multiprocessing.forkserver.ensure_running()


def live_objects():
    """The least of a few counts, since a client's thread may make objects between a collection and its count."""

    def count():
        gc.collect()
        return len(gc.get_objects())

    return min(count() for _ in range(4))
