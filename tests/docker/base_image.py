"""A stand-in for the Dockerfiles' base image, for an engine that can reach no registry and no package index.

It is Debian 12 with Debian's Python 3.11, whose pip and apt install only from folders. Like the real one, it has
Python's headers but no compiler.
"""

import hashlib
import os
import re
import sys

from ..cluster.installing import declared, needed_to_build
from ..cluster.processes import ROOT, run
from .compose import BUILD_LIMIT, succeeds

_DOCKERFILE = (ROOT / "Dockerfile").read_text()
NAME = re.search(r"^FROM (\S+)", _DOCKERFILE, re.MULTILINE)[1]
TORCH = re.search(r"torch==\S+", _DOCKERFILE)[0]
_TORCH_INDEX = re.search(r"TORCH_INDEX=(\S+)", _DOCKERFILE)[1]
_APT_INSTALL = re.search(r"apt-get (install .*)", _DOCKERFILE)[1].split()

_PIP_CONF = """\
[global]
no-index = true
find-links = /wheels
break-system-packages = true
"""


def private_apt(folder):
    """The command for an apt-get that has fresh lists of its own in `folder`."""
    (folder / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", "-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
    run(*apt, "update", timeout=BUILD_LIMIT)
    return apt


def import_base_image(apt, tools, folder):
    """`tools` holds the unpacked debootstrap, and `folder` takes the image's files."""
    _install_debian(tools, folder)
    _add_python_headers(apt, folder)
    _download_packages(apt, folder)
    _download_wheels(folder / "wheels")
    (folder / "etc/pip.conf").write_text(_PIP_CONF)
    script = 'tar --create --exclude="./var/cache/apt/archives/*.deb" . | docker import - "$0"'
    run("bash", "-o", "pipefail", "-c", script, NAME, cwd=folder, timeout=BUILD_LIMIT)


def _install_debian(tools, folder):
    # However debootstrap ends, its mounts and its processes end with these namespaces.
    contained = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc"]
    command = ["debootstrap", "--variant=minbase", "--include=python3-pip,python-is-python3", "bookworm", folder]
    variables = os.environ | {"DEBOOTSTRAP_DIR": str(tools / "usr/share/debootstrap")}
    run(*contained, *command, env=variables, timeout=BUILD_LIMIT)


def _add_python_headers(apt, folder):
    """Only unpacked, since installing them would bring the C library's too, which the real image lacks."""
    archives = folder / "var/cache/apt/archives"
    run(*apt, "download", "libpython3.11-dev", cwd=archives, timeout=BUILD_LIMIT)
    run("dpkg", "--extract", *archives.glob("libpython3.11-dev_*.deb"), folder)


def _download_packages(apt, folder):
    """Make what the Dockerfile installs the image's only repository."""
    repository = folder / "debs"
    (repository / "partial").mkdir(parents=True)
    places = ["-o", f"Dir::State::Status={folder}/var/lib/dpkg/status", "-o", f"Dir::Cache::Archives={repository}"]
    run(*apt, *places, *_APT_INSTALL, "--download-only", timeout=BUILD_LIMIT)
    (repository / "Packages").write_text("\n".join(map(_index_entry, repository.glob("*.deb"))))
    (folder / "etc/apt/sources.list").write_text("deb [trusted=yes] file:/debs ./\n")


def _index_entry(package):
    content = package.read_bytes()
    fields = {"Filename": package.name, "Size": len(content), "SHA256": hashlib.sha256(content).hexdigest()}
    return run("dpkg-deb", "--field", package) + "".join(f"{name}: {value}\n" for name, value in fields.items())


def _download_wheels(folder):
    download = [sys.executable, "-m", "pip", "download", "--python-version=3.11", "--only-binary=:all:", "-d", folder]
    torch = f"{TORCH}+cpu"
    if not succeeds(*download, "--no-deps", torch):  # pip may be set up with a source that has it
        run(*download, "--no-deps", "--index-url", _TORCH_INDEX, torch, timeout=BUILD_LIMIT)
    requirements = [torch, *declared(ROOT, ["demo"]), *needed_to_build(ROOT), *needed_to_build(ROOT / "server")]
    run(*download, "--find-links", folder, *requirements, timeout=BUILD_LIMIT)
