"""A client in another process, which a test can command, freeze and kill."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import textwrap

import psutil

import tensorlink as tl

from .helpers import eventually


def _serve(pipe, address, options):
    client = tl.GroupClient(address, **options)
    client.kept = []  # results stay alive here, as they would in a program
    pipe.send_bytes(pickle.dumps((None, None)))
    while True:
        function, args, kwargs = pickle.loads(pipe.recv_bytes())
        try:
            method = getattr(tl.GroupClient, function) if isinstance(function, str) else function
            client.kept.append(method(client, *args, **kwargs))
            pipe.send_bytes(pickle.dumps((client.kept[-1], None)))
        except Exception as error:
            pipe.send_bytes(pickle.dumps((None, error)))


class Remote:
    def __init__(self, address, **options):
        context = multiprocessing.get_context("forkserver")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, address, options))
        with theirs:
            self._process.start()
        self.pid = self._process.pid
        self.result()

    def start(self, function, *args, **kwargs):
        """Begin a client method, given by name, or a function that takes the client."""
        self._pipe.send_bytes(pickle.dumps((function, args, kwargs)))

    def result(self):
        value, error = pickle.loads(self._pipe.recv_bytes())
        if error is not None:
            raise error
        return value

    def call(self, function, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self.result()

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        threads = [psutil.Process(thread.id) for thread in psutil.Process(self.pid).threads()]
        eventually(lambda: all(thread.status() == psutil.STATUS_STOPPED for thread in threads))  # it takes a moment

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        if not self._pipe.closed:
            self._process.kill()
            self._process.join()
            self._process.close()
            self._pipe.close()


class Script:
    """A whole Python program, for what only a real interpreter exit shows."""

    def __init__(self, source, *args):
        program = "import sys, torch, tensorlink as tl\n" + textwrap.dedent(source)
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-c", program, *args], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def line(self):
        return self.process.stdout.readline().strip()

    def finish(self):
        _, errors = self.process.communicate(timeout=40)
        return self.process.returncode, errors

    def kill(self):
        with self.process:
            self.process.kill()
