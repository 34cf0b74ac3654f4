"""docker-compose.yml, run service by service in network namespaces."""

import functools
import json
import re
import shutil
import signal
import subprocess

import psutil
import pytest
import yaml

from ..support.helpers import eventually
from .images import Image
from .installing import declared
from .processes import LIMIT, ROOT, run, unavailable

pytestmark = [pytest.mark.timeout(3 * LIMIT), pytest.mark.slow]

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
STAGES = ["stage0", "stage1", "stage2"]


@pytest.fixture(scope="module")
def config():
    for compose in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(compose[0]) and subprocess.run([*compose, "version"], capture_output=True).returncode == 0:
            break
    else:
        unavailable("Docker Compose is not installed")

    def config(*files):
        options = [f"--file={file}" for file in files]
        return json.loads(run(*compose, *options, "config", "--format=json", cwd=ROOT))["services"]

    return config


@pytest.fixture(scope="module")
def image_of(namespaces_work, tmp_path_factory):
    @functools.cache
    def build(context, dockerfile="Dockerfile"):
        return Image(ROOT / context, dockerfile, tmp_path_factory.mktemp("image"))

    return lambda service: build(**SERVICES[service]["build"])


class Project:
    def __init__(self, network, image_of, folder):
        self._hosts = dict(zip(SERVICES, network.hosts(*SERVICES), strict=True))
        self._images = {name: image_of(name) for name in SERVICES}
        self.volumes = folder

    def start(self, name, command=None, environment=None):
        service = SERVICES[name]
        ((volume, target, *mode),) = (each.split(":") for each in service["volumes"])
        (self.volumes / volume).mkdir(exist_ok=True)
        return self._images[name].start(
            self._hosts[name],
            command or service["command"],
            service["environment"] if environment is None else environment,
            self.volumes / volume,
            target,
            read_only=mode == ["ro"],
        )

    def check_health(self):
        return self.start("server", self._images["server"].health_check)


@pytest.fixture
def project(network, image_of, tmp_path):
    return Project(network, image_of, tmp_path)


def test_compose_accepts_the_file(config):
    services = config("docker-compose.yml")
    assert sorted(services) == ["server", *STAGES]
    for name, service in services.items():
        # Nothing that would publish a port, widen /dev/shm, restore root or hold a secret.
        assert service.keys() <= {"build", "command", "entrypoint", "environment", "init", "networks", "volumes"}
        assert not service.get("entrypoint")
        assert service["environment"].keys() <= {"TENSORLINK_ADDRESS", "TENSORLINK_SECRET_FILE"}
        assert (service["command"], service["environment"]) == (
            SERVICES[name]["command"],
            SERVICES[name]["environment"],
        )


def test_the_override_gives_each_stage_a_gpu_of_its_own(config):
    services = config("docker-compose.yml", "docker-compose.gpu.yml")
    assert "deploy" not in services["server"]
    for number, stage in enumerate(STAGES):
        devices = services[stage]["deploy"]["resources"]["reservations"]["devices"]
        assert devices == [{"driver": "nvidia", "device_ids": [str(number)], "capabilities": ["gpu"]}]


def test_the_servers_image_has_no_torch(image_of):
    assert set(declared(ROOT / "server")) < set(declared(ROOT))
    probe = "from importlib.util import find_spec; print(find_spec('torch'), find_spec('numpy'))"
    assert image_of("server").environment.run("python", "-c", probe).split() == ["None", "None"]


def test_the_services_train_and_end_by_themselves_though_the_server_starts_last(project):
    stages = [project.start(name) for name in reversed(STAGES)]
    for stage in stages:
        stage.expect("waiting for /run/tensorlink/secret")
    server = project.start("server")
    server.expect("listening")
    assert all(psutil.Process(each.pid).uids().effective > 0 for each in (server, *stages))
    # What `up --exit-code-from` does when the first service exits. The server is left to end by itself.
    eventually(lambda: any(stage.poll() is not None for stage in stages), LIMIT)
    for stage in stages:
        stage.send_signal(signal.SIGTERM)
    outputs = [each.finish() for each in (*stages, server)]
    assert float(re.search(r"test accuracy: ([\d.]+)%", outputs[0])[1]) > 90
    assert "transport: zmq\n" in outputs[0]
    assert not any("Warning" in output or "Traceback" in output for output in outputs), outputs


def test_a_stopped_stage_ends_every_service_and_fails_the_others(project):
    server = project.start("server")
    server.expect("listening")
    first, middle, last = (project.start(name, [*SERVICES[name]["command"], "--epochs=100000"]) for name in STAGES)
    last.expect("epoch 1/")
    middle.send_signal(signal.SIGTERM)
    assert "Traceback" not in middle.finish(143)
    for neighbour in (first, last):
        assert re.search(r"PeerLost: .*'stage1' failed with SystemExit: 143", neighbour.finish(1))
    server.finish()


def test_the_servers_health_check_and_sigterm(project):
    project.check_health().finish(1)
    server = project.start("server")
    server.expect("listening")
    project.check_health().finish(0)
    server.send_signal(signal.SIGTERM)
    server.finish(0)
    project.check_health().finish(1)


def test_the_servers_image_alone_wants_a_secret(project, image_of):
    command = image_of("server").default_command
    assert "without a secret" in project.start("server", command, environment={}).finish(1)
    project.start("server", command, environment={"TENSORLINK_SECRET": "given"}).expect("listening on 0.0.0.0:29600")
