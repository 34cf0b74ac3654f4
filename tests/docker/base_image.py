"""A stand-in for the Dockerfiles' base image, for an engine that can reach no registry and no package index.

It is Debian 12 with Debian's Python 3.11, whose pip installs only from a folder of wheels.
"""

import os
import re
import sys
import tomllib

from ..cluster.installing import declared
from ..cluster.processes import ROOT, run
from .compose import BUILD_LIMIT, succeeds

_DOCKERFILE = (ROOT / "Dockerfile").read_text()
NAME = re.search(r"^FROM (\S+)", _DOCKERFILE, re.MULTILINE)[1]
TORCH = re.search(r"torch==\S+", _DOCKERFILE)[0]
_TORCH_INDEX = re.search(r"TORCH_INDEX=(\S+)", _DOCKERFILE)[1]

_PIP_CONF = """\
[global]
no-index = true
find-links = /wheels
break-system-packages = true
"""


def import_base_image(tools, folder):
    """`tools` holds the unpacked debootstrap, and `folder` takes the image's files."""
    _install_debian(tools, folder)
    _download_wheels(folder / "wheels")
    (folder / "etc/pip.conf").write_text(_PIP_CONF)
    script = 'tar --create --exclude="*.deb" . | docker import - "$0"'
    run("bash", "-o", "pipefail", "-c", script, NAME, cwd=folder, timeout=BUILD_LIMIT)


def _install_debian(tools, folder):
    # However debootstrap ends, its mounts and its processes end with these namespaces.
    contained = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc"]
    command = ["debootstrap", "--variant=minbase", "--include=python3-pip,python-is-python3", "bookworm", folder]
    variables = os.environ | {"DEBOOTSTRAP_DIR": str(tools / "usr/share/debootstrap")}
    run(*contained, *command, env=variables, timeout=BUILD_LIMIT)


def _download_wheels(folder):
    download = [sys.executable, "-m", "pip", "download", "--python-version=3.11", "--only-binary=:all:", "-d", folder]
    torch = f"{TORCH}+cpu"
    if not succeeds(*download, "--no-deps", torch):  # pip may be set up with a source that has it
        run(*download, "--no-deps", "--index-url", _TORCH_INDEX, torch, timeout=BUILD_LIMIT)
    for_building = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    run(*download, "--find-links", folder, torch, *declared(ROOT, ["demo"]), *for_building, timeout=BUILD_LIMIT)
