"""What can be checked without an engine."""

import shlex

import pytest

from ..cluster.installing import declared
from ..cluster.processes import ROOT, unavailable
from .base_image import TORCH
from .compose import STAGES, Project, find_compose

GPU_OVERRIDE = ROOT / "docker-compose.gpu.yml"
NCCL_SHM_FOR_A_PEER = 34_200_000


@pytest.fixture(scope="module")
def project():
    return Project(find_compose() or unavailable("Docker Compose is not installed"), "tensorlink")


@pytest.mark.parametrize("dockerfile", ["Dockerfile", "server/Dockerfile"])
def test_what_a_dockerfile_copies_exists_and_is_not_ignored(dockerfile):
    lines = (ROOT / dockerfile).read_text().splitlines()
    copies = [shlex.split(line) for line in lines if line.startswith("COPY ") and "--from=" not in line]
    assert copies
    for _, *sources, _ in copies:
        for source in sources:
            assert (ROOT / source).exists()
            assert f"!{source}" in (ROOT / ".dockerignore").read_text().splitlines()


def test_the_images_take_the_dependencies_that_are_tested():
    assert set(declared(ROOT / "server")) < set(declared(ROOT))
    assert f"TORCH ?= {TORCH}\n" in (ROOT / "Makefile").read_text()


@pytest.mark.slow
def test_no_service_publishes_a_port_restores_root_or_holds_a_secret(project):
    services = project.services()
    assert sorted(services) == ["server", *STAGES]
    harmless = {"build", "command", "entrypoint", "environment", "image", "init", "networks", "pull_policy", "volumes"}
    for service in services.values():
        assert service.keys() <= harmless
        assert not service.get("entrypoint")
        assert service["environment"].keys() <= {"TENSORLINK_ADDRESS", "TENSORLINK_SECRET_FILE"}


@pytest.mark.slow
def test_one_stage_builds_the_image_for_all_with_torch_for_the_cpu_or_for_cuda(project):
    assert "ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu\n" in (ROOT / "Dockerfile").read_text()
    for variant, image, arguments in [
        (project, "tensorlink-stage", None),
        (project.overridden(GPU_OVERRIDE), "tensorlink-stage-cuda", {"TORCH_INDEX": ""}),
    ]:
        stages = [service for name, service in variant.services().items() if name in STAGES]
        assert {(stage["image"], stage["pull_policy"]) for stage in stages} == {(image, "never")}
        assert [stage["build"].get("args") for stage in stages if "build" in stage] == [arguments]


@pytest.mark.slow
def test_the_override_gives_each_stage_a_gpu_of_its_own_and_room_for_nccl(project):
    services = project.overridden(GPU_OVERRIDE).services()
    assert "deploy" not in services["server"]
    for number, stage in enumerate(STAGES):
        devices = services[stage]["deploy"]["resources"]["reservations"]["devices"]
        assert devices == [{"driver": "nvidia", "device_ids": [str(number)], "capabilities": ["gpu"]}]
        assert int(services[stage]["shm_size"]) > len(STAGES) * NCCL_SHM_FOR_A_PEER
