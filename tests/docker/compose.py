"""Runs Docker Compose on this checkout."""

import json
import shutil
import subprocess

from ..cluster.processes import ROOT, run

BUILD_LIMIT = 1200  # for a step that downloads or builds
STAGES = ["stage0", "stage1", "stage2"]


def succeeds(*command):
    if not shutil.which(command[0]):
        return False
    return subprocess.run(command, capture_output=True, timeout=BUILD_LIMIT).returncode == 0


def find_compose():
    """The command for Compose 2 or later, or None."""
    for command in (["docker-compose"], ["docker", "compose"]):
        if succeeds(*command, "version") and not run(*command, "version", "--short").startswith("1."):
            return command
    return None


class Project:
    """docker-compose.yml under another name, which keeps its images, containers and volumes apart."""

    def __init__(self, compose, name, *overrides):
        self.name = name
        self._compose = compose
        files = [f"--file={file}" for file in (ROOT / "docker-compose.yml", *overrides)]
        self.command = [*compose, f"--project-name={name}", *files]

    def overridden(self, file):
        return Project(self._compose, self.name, file)

    def run(self, *arguments, **options):
        return run(*self.command, *arguments, stdin=subprocess.DEVNULL, **options)

    def services(self):
        return json.loads(self.run("config", "--format=json"))["services"]

    def images(self):
        return run("docker", "images", "--format={{.Repository}}", f"--filter=reference={self.name}-*").split()

    def containers(self):
        """What `docker inspect` says of each service's container."""
        containers = json.loads(run("docker", "inspect", *self.run("ps", "--all", "--quiet").split()))
        return {each["Config"]["Labels"]["com.docker.compose.service"]: each for each in containers}

    def exit_codes(self):
        """None for a service that has not exited."""
        states = {name: each["State"] for name, each in self.containers().items()}
        return {name: state["ExitCode"] if state["Status"] == "exited" else None for name, state in states.items()}
