"""Commands that run beside a test, and end with it."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
LIMIT = 100  # for any one step: importing torch is slow on a busy machine
SERVER = [sys.executable, "-m", "tensorlink_server"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def unavailable(reason):
    """CI sets the variable, so that it cannot pass by skipping."""
    (pytest.fail if os.environ.get("REQUIRE_CLUSTER_TESTS") else pytest.skip)(reason)


def run(*command, timeout=LIMIT, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def listening(process):
    """The addresses on which a process takes TCP connections."""
    return [each.laddr for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]


def servers(folder):
    """The servers that the job in `folder` has started, which inherit its directory."""
    found = (p for p in psutil.process_iter(["cwd", "cmdline"]) if p.info["cwd"] == str(folder))
    return [p for p in found if "tensorlink_server.sidecar" in (p.info["cmdline"] or ())]


class Process:
    def __init__(self, command, log, **options):
        self._log = log
        self._popen = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, **options)
        self.pid = self._popen.pid
        self.poll = self._popen.poll
        self.send_signal = self._popen.send_signal

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def expect(self, text):
        deadline = time.monotonic() + LIMIT
        while True:
            ended = self.poll() is not None or time.monotonic() > deadline
            if text in self.output:
                return self.output
            assert not ended, f"{text!r} never appeared in:\n{self.output}"
            time.sleep(0.02)

    def proceed(self):
        """Answer the `input()` at which the process waits."""
        os.write(self._popen.stdin.fileno(), b"\n")

    def finish(self, code=0):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(LIMIT)
        assert self.poll() == code, self.output
        return self.output

    def kill(self):
        if self.poll() is None:
            parent = psutil.Process(self.pid)
            for process in [*parent.children(recursive=True), parent]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._popen.stdin.close()
        self._popen.wait()


@contextlib.contextmanager
def starter():
    """Gives `start(*command)`. `variables` adds to the environment, and `env` replaces it."""
    with contextlib.ExitStack() as stack:

        def start(*command, variables=(), **options):
            log = stack.enter_context(tempfile.NamedTemporaryFile("a"))
            options.setdefault("env", os.environ | {"PYTHONUNBUFFERED": "1"} | dict(variables))
            process = Process(list(map(str, command)), log, **options)
            stack.callback(process.kill)
            return process

        yield start
