"""Builds both images, and runs docker-compose.yml on a real engine. By its name, pytest runs it only when asked to."""

import json
import os
import re
import secrets
import signal

import pytest

from ..cluster.processes import LIMIT, run, starter
from ..support.helpers import eventually
from .base_image import NAME as BASE_IMAGE
from .compose import BUILD_LIMIT, STAGES, Project, find_compose, succeeds
from .engine import private_engine

pytestmark = pytest.mark.timeout(2 * BUILD_LIMIT)  # the first test also waits for the images

ALL_WELL = dict.fromkeys(["server", *STAGES], 0)


@pytest.fixture(scope="module")
def engine():
    """Describes the engine that `docker` reaches during the check."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the fixtures still clean up
    if os.environ.get("PRIVATE_ENGINE") or not succeeds("docker", "info"):
        with private_engine():
            yield f"a private engine, with a stand-in for {BASE_IMAGE}"
    else:
        yield "your engine"
    signal.signal(signal.SIGTERM, previous)


@pytest.fixture(scope="module")
def built(engine):
    compose = find_compose() or pytest.fail("Docker Compose is not installed", pytrace=False)
    versions = run("docker", "version", "--format={{.Server.Version}}"), run(*compose, "version", "--short")
    print("\nDocker {} and Compose {} on {}".format(*map(str.strip, versions), engine))
    project = Project(compose, f"tensorlink-check-{secrets.token_hex(4)}")
    try:
        project.run("build", timeout=BUILD_LIMIT)
        yield project
    finally:
        for image in project.images():
            run("docker", "rmi", image)  # `down --rmi` would leave the layers behind


@pytest.fixture
def project(built):
    yield built
    built.run("down", "--volumes", "--remove-orphans")


@pytest.fixture
def start(project):
    with starter() as start:
        yield start


@pytest.fixture
def with_services(project, tmp_path):
    def with_services(**services):
        (tmp_path / "override.yml").write_text(json.dumps({"services": services}))
        return project.overridden(tmp_path / "override.yml")

    return with_services


@pytest.fixture
def training(project, with_services, start):
    """`docker compose up`, in the middle of a training that would never end."""
    services = project.services()
    endless = with_services(**{name: {"command": [*services[name]["command"], "--epochs=1000000"]} for name in STAGES})
    up = start(*endless.command, "up")
    up.expect("epoch 1/")
    return up


def assert_trained(output):
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) > 90
    assert "transport: zmq" in output
    assert "Traceback" not in output
    assert "Warning" not in output


def test_there_are_two_images_and_only_the_stages_has_torch(project):
    assert sorted(project.images()) == [f"{project.name}-server", f"{project.name}-stage"]
    probe = "import os, importlib.util as u; print(os.getuid(), u.find_spec('torch'), u.find_spec('numpy'))"
    assert project.run("run", "server", "python", "-c", probe).split() == ["10001", "None", "None"]
    probe = "import os, torch; print(os.getuid(), torch.version.cuda)"
    assert project.run("run", "stage1", "python", "-c", probe).split() == ["10001", "None"]


def test_the_stages_have_the_accelerator_and_no_image_has_a_compiler(project):
    findings = project.run("run", "--env=TENSORLINK_ADDRESS=", "stage1", "tensorlink", "doctor")  # no server is up
    assert re.search(r"^accelerator +in use$", findings, re.MULTILINE)
    probe = "import shutil; print(shutil.which('gcc'), shutil.which('cc'))"
    for service in ("server", "stage1"):
        assert project.run("run", service, "python", "-c", probe).split() == ["None", "None"]


@pytest.mark.parametrize("option", ["--abort-on-container-failure", "--exit-code-from=stage2"])
def test_the_cluster_trains_and_ends(project, start, option):
    assert_trained(start(*project.command, "up", "--build", option).finish())
    assert project.exit_codes() == ALL_WELL
    assert len({project.containers()[name]["Image"] for name in STAGES}) == 1


def test_the_server_may_start_last(project, start):
    stages = start(*project.command, "up", *STAGES)
    eventually(lambda: stages.output.count("waiting for /run/tensorlink/secret") == len(STAGES), LIMIT)
    project.run("up", "server")
    assert_trained(stages.finish())
    assert project.exit_codes() == ALL_WELL


def test_compose_exits_with_the_code_of_a_failing_stage(project, with_services, start):
    failing = with_services(stage1={"command": ["python", "examples/cluster.py", "--stage=middle"]})
    assert "invalid int value" in start(*failing.command, "up", "--abort-on-container-failure").finish(2)
    assert project.exit_codes() == {"server": 0, "stage0": 143, "stage1": 2, "stage2": 143}, project.run("logs", "-t")


def test_sigterm_to_a_stage_fails_its_neighbours_and_ends_the_cluster(project, training):
    project.run("kill", "--signal=SIGTERM", "stage1")
    training.finish()
    assert project.exit_codes() == {"server": 0, "stage0": 1, "stage1": 143, "stage2": 1}
    assert "Traceback" not in project.run("logs", "stage1")
    for neighbour in ("stage0", "stage2"):
        assert re.search(r"PeerLost: .*'stage1' failed with SystemExit: 143", project.run("logs", neighbour))


def test_stopping_the_cluster_needs_no_sigkill(project, training):
    project.run("stop")
    training.finish()
    codes = project.exit_codes()
    assert codes.pop("server") == 0
    assert set(codes.values()) <= {143, 1}, codes  # a stage may lose its neighbour before its own signal comes


def test_the_server_becomes_healthy_and_exits_with_0_on_sigterm(project):
    project.run("up", "--wait", "server")
    assert project.containers()["server"]["State"]["Health"]["Status"] == "healthy"
    project.run("stop")
    assert project.exit_codes() == {"server": 0}


def test_the_servers_image_alone_wants_a_secret(project, with_services, start):
    image = {"image": f"{project.name}-server", "pull_policy": "never"}
    alone = with_services(without=image, given=image | {"environment": {"TENSORLINK_SECRET": "given"}})
    assert "without a secret" in start(*alone.command, "up", "--exit-code-from=without", "without").finish(1)
    start(*alone.command, "up", "given").expect("listening on 0.0.0.0:29600")
