"""The distribution, installed and run outside the checkout."""

import re
import shutil
import zipfile

import pytest

import tensorlink as tl

from ..docs.pages import blocks
from .installing import Environment, declared, needed_to_build, pip
from .processes import LIMIT, ROOT, run

pytestmark = [pytest.mark.timeout(3 * LIMIT), pytest.mark.slow]

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that uncommitted changes are tested too, and ignored files are not."""
    repository = tmp_path_factory.mktemp("repository")
    run("git", "init", "--quiet", repository)
    git = ["git", f"--git-dir={repository}/.git", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email="]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--quiet", "--no-verify", "--no-gpg-sign", "--message=Snapshot", cwd=ROOT)
    return repository


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the sdist, which must therefore be complete."""
    folder = tmp_path_factory.mktemp("wheel")
    script = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    builder = Environment(folder / "venv")
    builder.install(*needed_to_build(ROOT))
    run(builder.bin / "python", "-c", script, folder, cwd=clone(repository, folder / "clone"))
    pip("wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", folder, *folder.glob("*.tar.gz"))
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture
def environment(tmp_path):
    environment = Environment(tmp_path / "venv")
    shutil.copy(ROOT / "examples/cluster.py", environment.folder)
    return environment


def clone(repository, folder):
    run("git", "clone", "--quiet", repository, folder)
    return folder


def accelerator(environment):
    """What the doctor says of it."""
    return re.search(r"^accelerator +(.*)", environment.run("tensorlink", "doctor"), re.MULTILINE)[1]


def assert_works(environment, *launcher):
    for command in ("tensorlink", "tensorlink-server"):
        assert environment.run(command, "--version") == f"{command} {tl.__version__}\n"
        assert environment.run(command, "--help").startswith(f"usage: {command} ")
    environment.borrow(declared(ROOT, ["demo"]))  # only now, since the commands must work without it
    output = environment.run("python", *launcher, "cluster.py", "--epochs=3")
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) > 85
    return output


def assert_runs_the_readme(environment):
    """Each Python block is a whole script. One downloads distilgpt2 (350 MB) from Hugging Face, once."""
    scripts = blocks("README.md", "python")
    assert scripts
    for script in scripts:
        if "transformers" in script:
            environment.borrow(["transformers"])
        (environment.folder / "script.py").write_text(script)
        assert "tensor([[" in environment.run("python", *(TORCHRUN if "split(" in script else ()), "script.py")


def test_the_wheel_holds_the_two_packages_and_nothing_else(wheel):
    assert wheel.name.startswith(f"tensorlink_runtime-{tl.__version__}-cp311-abi3-")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {
        str(file.relative_to(package.parent))
        for package in (ROOT / "tensorlink", ROOT / "server/tensorlink_server")
        for file in (*package.rglob("*.py"), *package.rglob("*.pyi"), package / "py.typed")
    }
    assert shipped == sources | {"tensorlink/_channel/native.abi3.so"}


def test_installed_from_the_wheel_it_trains_under_torchrun_and_runs_the_readme(wheel, environment):
    environment.borrow(declared(ROOT))
    environment.install("--no-index", wheel)
    assert accelerator(environment) == "in use"
    assert "transport: shm\n" in assert_works(environment, *TORCHRUN)
    assert_runs_the_readme(environment)


def test_installed_from_a_git_url_it_trains_on_threads_and_runs_the_readme(repository, environment):
    environment.borrow(declared(ROOT))
    environment.install(f"git+{repository.as_uri()}")
    assert accelerator(environment) == "in use"
    assert "transport: local\n" in assert_works(environment)
    assert_runs_the_readme(environment)


def test_installed_without_a_compiler_it_trains_and_says_what_it_lacks(repository, environment, tmp_path):
    source = clone(repository, tmp_path / "clone")
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, source)  # nothing of an earlier build may be used
    environment.borrow(declared(ROOT))
    environment.install(source, variables={"CC": str(tmp_path / "missing")})
    assert re.fullmatch(r"not in use, because .*C compiler.*", accelerator(environment))
    assert "transport: shm\n" in assert_works(environment, *TORCHRUN)


def test_an_editable_install_has_the_accelerator_and_is_not_hidden_by_its_clone(repository, environment):
    source = clone(repository, environment.folder / "tensorlink")
    environment.borrow(declared(ROOT))
    environment.install("--editable", source)
    assert accelerator(environment) == "in use"
    found = environment.run("python", "-c", "import tensorlink; print(tensorlink.__file__)")
    assert found == f"{source}/tensorlink/__init__.py\n"
