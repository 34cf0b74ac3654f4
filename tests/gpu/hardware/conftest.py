"""This folder also runs without the conftest above it, which needs packages that a bare machine may lack.

Only the peers' processes use CUDA, and `on_gpus` ends them at its time limit.
"""

import multiprocessing
from pathlib import Path

import pytest
import torch

from ...support.gpus import TIME_LIMIT


def pytest_configure(config):
    for marker in "timeout", "slow", "both_paths", "with_nccl":  # the shared cases' modules use them
        config.addinivalue_line("markers", marker)


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU"))
            item.add_marker(pytest.mark.timeout(2 * TIME_LIMIT))
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _quick_processes():
    multiprocessing.set_forkserver_preload(["torch", "tensorlink", "pytest"])
