"""The tutorial's commands, run on its programs, print what it says."""

import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..cluster.processes import LIMIT, run
from .pages import blocks, numbered

PAGE = "docs/tutorial.md"


def file_name(program):
    return program.splitlines()[0].removeprefix("# ")


def test_every_program_is_run_by_a_command():
    commands = [session.splitlines()[0] for session in blocks(PAGE, "console")]
    scripts = {word for command in commands for word in command.split() if word.endswith(".py")}
    assert scripts == set(map(file_name, blocks(PAGE, "python")))


@numbered(blocks(PAGE, "console"))
@pytest.mark.slow
@pytest.mark.timeout(2 * LIMIT)
def test_a_command_prints_what_the_tutorial_shows(code, server, tmp_path):
    for program in blocks(PAGE, "python"):
        (tmp_path / file_name(program)).write_text(program)
    line, shown = code.removeprefix("$ ").split("\n", 1)
    environment = os.environ | {"TENSORLINK_ADDRESS": server.address}

    def run_command(command):
        words = [sys.executable if word == "python" else word for word in shlex.split(command)]
        return run("env", *words, cwd=tmp_path, env=environment)

    commands = line.split(" & ")
    with ThreadPoolExecutor(len(commands)) as pool:
        printed = "".join(pool.map(run_command, commands))
    assert printed.split() == shown.split()  # the page wraps long lines
