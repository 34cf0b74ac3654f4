"""The server says who comes and goes."""

import logging
import re
import subprocess

import pytest

import tensorlink as tl

from ..cluster.processes import SERVER
from ..support.helpers import eventually
from ..support.remote import Remote


@pytest.fixture
def command():
    with subprocess.Popen([*SERVER, "--bind=127.0.0.1:0"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        yield process, process.stdout.readline().split()[-1].decode()
        process.kill()


def test_the_command_logs_one_timestamped_line_for_each_event(command):
    process, address = command
    with tl.GroupClient(address, name="a\nforged", timeout=20) as first:
        first.publish("k\n%s", 1)
        with pytest.raises(RuntimeError), tl.GroupClient(address, name="b") as second:
            with pytest.raises(tl.KeyConflict):
                second.publish("k\n%s", 2)
            raise RuntimeError("oh\r\n\x1b[2J\u2028no")
        victim = Remote(address, name="c")
        victim.kill()
        eventually(lambda: len(first.members()) == 1)
    process.terminate()
    expected = [
        r"'a\\nforged' in group 'default' joined from \S+, process \d+, at 127\.0\.0\.1:\d+",
        r"'b' in group 'default' joined .*",
        r"'b' in group 'default' met a conflict: 'a\\nforged' already publishes 'k\\n%s', .*",
        r"'b' in group 'default' is lost: it failed with RuntimeError: oh\\r\\n\\x1b\[2J\\u2028no",
        rf"'c' in group 'default' joined from \S+, process {victim.pid}, .*",
        r"'c' in group 'default' is lost: it died.*",
        r"'a\\nforged' in group 'default' left",
    ]
    for line, pattern in zip(process.communicate(timeout=20)[1].decode().splitlines(), expected, strict=True):
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d{4} " + pattern, line)


def test_a_log_that_nobody_reads_stops_neither_the_matching_nor_the_exit(command):
    process, address = command
    with tl.GroupClient(address, name="a" * 1000) as first, tl.GroupClient(address, name="b" * 1000) as second:
        first.publish("k", 1)
        for _ in range(100):  # three times what a pipe holds
            with pytest.raises(tl.KeyConflict):
                second.recv("k", timeout=20)
    process.terminate()
    assert process.wait(20) == 0


def test_an_embedded_server_logs_only_when_asked_to(join, caplog):
    join("quiet").close()
    assert not caplog.records
    with caplog.at_level(logging.INFO, "tensorlink.server"):
        join("heard").close()
        eventually(lambda: "'heard' in group 'default' left" in caplog.messages)
