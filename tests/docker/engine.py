"""A private Docker engine, for root on Debian. It installs nothing, and nothing inside it can reach the network."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from ..cluster.network import obstacle
from ..cluster.processes import run, starter
from .base_image import import_base_image, private_apt
from .compose import BUILD_LIMIT, find_compose

_PACKAGES = ["containerd", "debootstrap", "docker.io", "libdevmapper1.02.1", "runc", "tini"]
# Containers find each other by name through a rule that the engine adds inside each, even with --iptables=false.
_PACKAGES += ["iptables", "libmnl0", "libnftnl11", "libxtables12"]

# The engine writes to /run and /opt whatever its options say. It stops when its input closes, so that it cannot
# outlive the check, and the end of the first process in a PID namespace ends all the others.
_SUPERVISE = """
ip link set lo up
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /opt
exec 3<&0
(read _ <&3 || true; kill 1) &
exec tini-static -- dockerd "$@"
"""


@contextlib.contextmanager
def private_engine():
    """Points `docker` and Compose at a new engine, which has a stand-in for the base image."""
    if reason := obstacle() or (not shutil.which("apt-get") and "it is made from Debian's packages"):
        pytest.fail(f"cannot start a private Docker engine: {reason}", pytrace=False)
    with tempfile.TemporaryDirectory(prefix="tensorlink-docker-") as name, pytest.MonkeyPatch.context() as patch:
        folder = Path(name)
        tools = folder / "tools"
        for variable in [each for each in os.environ if each.startswith("DOCKER_")]:
            patch.delenv(variable)
        patch.setenv("DOCKER_HOST", f"unix://{folder}/docker.sock")
        patch.setenv("DOCKER_CONFIG", str(folder / "config"))
        patch.setenv("DOCKER_BUILDKIT", "0")  # Debian 12 has no Buildx
        for programs in ("bin", "usr/bin", "usr/sbin"):
            patch.setenv("PATH", str(tools / programs), prepend=os.pathsep)
        _fetch_compose(tools)
        apt = private_apt(folder / "apt")
        _unpack_packages(apt, tools, folder / "apt")
        with _running(folder):
            import_base_image(apt, tools, folder / "base")
            yield


def _fetch_compose(tools):
    """Debian 12's own is too old for the Compose files."""
    if find_compose():
        return
    if not shutil.which("micromamba"):
        pytest.fail("install Docker Compose, or micromamba to fetch it", pytrace=False)
    run("micromamba", "create", "--yes", "--prefix", tools, "-c", "conda-forge", "docker-compose", timeout=BUILD_LIMIT)


def _unpack_packages(apt, tools, folder):
    run(*apt, "download", *_PACKAGES, cwd=folder, timeout=BUILD_LIMIT)
    for package in folder.glob("*.deb"):
        run("dpkg", "--extract", package, tools)
    (tools / "usr/sbin/iptables").symlink_to("iptables-nft")


@contextlib.contextmanager
def _running(folder):
    (folder / "daemon.json").write_text(f'{{"deprecated-key-path": "{folder}/key.json"}}')
    options = [
        f"--config-file={folder}/daemon.json",
        f"--data-root={folder}/data",
        f"--host={os.environ['DOCKER_HOST']}",
        f"--cgroup-parent={folder.name}",  # relative, so that the containers stay under this process's limits
        "--iptables=false",
    ]
    namespaces = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    (extensions,) = folder.glob("tools/usr/lib/*/xtables")
    libraries = os.pathsep.join(map(str, folder.glob("tools/**/lib/*-linux-gnu")))
    variables = {"XTABLES_LIBDIR": str(extensions), "LD_LIBRARY_PATH": libraries}
    with starter() as start:
        # In a session of its own, so that after Ctrl-C it is still there for the cleaning up.
        engine = start(
            *namespaces, "sh", "-ec", _SUPERVISE, "sh", *options, variables=variables, start_new_session=True
        )
        engine.expect("API listen on")
        try:
            yield
        finally:
            engine.proceed()
            engine.finish()
            _remove_cgroups(folder.name)


def _remove_cgroups(name):
    for path, _, _ in os.walk("/sys/fs/cgroup", topdown=False):
        if name in Path(path).parts:
            os.rmdir(path)
