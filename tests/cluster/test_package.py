"""The distribution, installed and run outside the checkout."""

import re
import shutil
import zipfile

import pytest

import tensorlink as tl

from .installing import Environment, declared, pip
from .processes import LIMIT, ROOT, run

pytestmark = [pytest.mark.timeout(3 * LIMIT), pytest.mark.slow]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (wheel,) = folder.iterdir()
    return wheel


@pytest.fixture
def environment(tmp_path):
    environment = Environment(tmp_path / "venv")
    shutil.copy(ROOT / "examples/cluster.py", environment.folder)
    return environment


def assert_works(environment, *launcher):
    for command in ("tensorlink", "tensorlink-server"):
        assert environment.run(command, "--version") == f"{command} {tl.__version__}\n"
        assert environment.run(command, "--help").startswith(f"usage: {command} ")
    environment.borrow(declared(ROOT, ["demo"]))  # only now, since the commands must work without it
    output = environment.run("python", *launcher, "cluster.py", "--epochs=3")
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) > 85
    return output


def test_the_wheel_holds_the_two_packages_and_nothing_else(wheel):
    assert wheel.name == f"tensorlink_runtime-{tl.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {
        str(file.relative_to(package.parent))
        for package in (ROOT / "tensorlink", ROOT / "server/tensorlink_server")
        for file in (*package.rglob("*.py"), package / "py.typed")
    }
    assert shipped == sources


def test_installed_from_the_wheel_it_trains_under_torchrun(wheel, environment):
    environment.borrow(declared(ROOT))
    environment.install("--no-index", wheel)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert "transport: shm\n" in assert_works(environment, *torchrun)


def test_installed_from_a_git_url_it_trains_on_threads(environment, tmp_path):
    repository = tmp_path / "repository"
    run("git", "init", "--quiet", repository)
    git = ["git", f"--git-dir={repository}/.git", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email="]
    run(*git, "add", "--all", cwd=ROOT)  # the working tree, so that uncommitted changes are tested too
    run(*git, "commit", "--quiet", "--no-verify", "--no-gpg-sign", "--message=Snapshot", cwd=ROOT)
    environment.borrow(declared(ROOT))
    environment.install(f"git+{repository.as_uri()}")
    assert "transport: local\n" in assert_works(environment)
