"""What is not supported is refused by name."""

import importlib
import sys

import pytest
import torch

import tensorlink
import tensorlink_server
from tensorlink._base.supported import OLDEST_TORCH

from .cluster.installing import declared
from .cluster.processes import ROOT


def test_a_torch_that_the_metadata_rules_out_is_refused(monkeypatch):
    assert "torch>={}.{}".format(*OLDEST_TORCH) in declared(ROOT)
    for version in "2.8.0a0+5228986c39.nv25.06", "2.10.0+cpu", "3.0.0":
        monkeypatch.setattr(torch, "__version__", version)
        importlib.reload(tensorlink)
    monkeypatch.setattr(torch, "__version__", "2.7.1+cu126")
    with pytest.raises(ImportError, match=r"needs torch 2\.8 or later, and this is torch 2\.7\.1\+cu126"):
        importlib.reload(tensorlink)


def test_python_without_the_gil_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    with pytest.raises(ImportError, match=r"free-threaded Python 3\.\d+.*PYTHON_GIL=1"):
        importlib.reload(tensorlink)


def test_windows_is_refused(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match="Windows"):
        patch.setattr(sys, "platform", "win32")
        importlib.reload(tensorlink_server)
