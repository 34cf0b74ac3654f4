"""When a pair uses NCCL, on which GPU, and which calls are refused. On the stand-in."""

import contextlib
import time
from unittest.mock import Mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import tensorlink as tl
from tensorlink._gpu.cuda import Cuda
from tensorlink._gpu.guards import confine_captures
from tensorlink._gpu.nccl import UNIQUE_ID_BYTES, Nccl, NcclError, blocking_setting

from ..support.helpers import eventually
from ..support.nccl_stand_in import Library
from .test_nccl_transport import X, exchange


@pytest.fixture
def started_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)


@pytest.mark.parametrize("asking", [{"device": "cpu"}, {"out": {"step": 0, "weights": [X.clone()]}}])
def test_a_receiver_that_asks_for_the_cpu_opens_no_gpu_until_it_wants_one(gpus, member, asking):
    a, b = member(), member()
    a.send("settings", "plain")
    b.recv("settings")
    a.send("k", {"step": 1, "weights": [X + 1]})
    assert torch.equal(b.recv("k", **asking)["weights"][0], X + 1)
    assert not gpus.gpus[1].is_open
    assert [(c.stats()["k"].transport, "on the CPU" in c.stats()["k"].reason) for c in (a, b)] == [("shm", True)] * 2
    exchange(a, b)
    eventually(lambda: a.stats()["k"].transport == "nccl")
    exchange(a, b)
    assert gpus.transfers == [X.nbytes]
    assert a.stats()["k"].reason is None


def test_a_client_that_demands_nccl_gets_it_whatever_the_receiver_asks_for(gpus, join, member):
    a, b = join(transport="nccl"), member()
    a.send("k", X)
    assert torch.equal(b.recv("k", device="cpu"), X)
    assert gpus.transfers == [X.nbytes]


def test_the_gpu_is_the_one_that_a_receive_names_or_has_selected(started_cuda, monkeypatch):
    named, selected = Cuda(None), Cuda(None)
    named.note_receive(None, None)
    named.note_receive(torch.device("cuda:2"), None)
    for current in 0, 3, 0:
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current)  # noqa: B023
        selected.note_receive(torch.device("cpu"), None)
    assert (named.device.index, selected.device.index) == (2, 3)


def test_calls_inside_a_capture_are_refused_and_lose_nothing(gpus, member, started_cuda, monkeypatch):
    a, b = member(), member()
    handle = b.irecv("k")
    a.send("k", X)
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        eventually(handle.done)
        calls = [
            (a.send, "k", X),
            (a.isend, "k", X),
            (a.publish, "k", X),
            (b.recv, "k"),
            (b.latest, "k"),
            (handle.wait,),
        ]
        for call, *arguments in calls:
            with pytest.raises(tl.TensorlinkError, match="'k' is inside the capture of a CUDA graph"):
                call(*arguments)
    assert torch.equal(handle.wait(), X)
    assert a.stats()["k"].messages == 1


def test_with_a_driver_that_is_too_old_tensors_arrive_on_the_cpu(gpus, member, monkeypatch, caplog):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "init", refuse)
    a, b = member(), member()
    del gpus.gpus[1].problem
    exchange(a, b)
    assert Cuda.default_target(gpus.gpus[1]) == torch.device("cpu")
    assert "too old" in a.stats()["k"].reason
    assert caplog.text.count("will arrive on the CPU") == 1


@pytest.mark.slow
def test_no_peer_of_a_hub_falls_back_while_it_waits_for_its_turn(gpus, member, monkeypatch):
    monkeypatch.setattr("tensorlink._gpu.communicator.CONNECT_SECONDS", 1)
    hub, *spokes = [member() for _ in range(9)]
    library = gpus.gpus[0].nccl
    library.connect = lambda *arguments: time.sleep(0.2) or Library.connect(library, *arguments)
    for spoke in spokes:
        spoke.send("k", X)
    assert all(torch.equal(hub.recv("k"), X) for _ in spokes)
    assert [spoke.stats()["k"].transport for spoke in spokes] == ["nccl"] * 8


def test_blocking_communicators_rule_nccl_out_even_if_they_are_asked_for_late(gpus, join, member, monkeypatch):
    a, b = member(), member()
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
    exchange(a, b)
    assert "NCCL_COMM_BLOCKING=1 is set in the environment" in a.stats()["k"].reason
    assert not gpus.comms
    with pytest.raises(ValueError, match="NCCL_COMM_BLOCKING=1"):
        join(transport="nccl")


def test_that_setting_is_found_in_nccls_own_file_unless_the_environment_overrides_it(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_CONF_FILE", str(path := tmp_path / "nccl.conf"))
    path.write_text("#NCCL_COMM_BLOCKING=1\n")
    assert blocking_setting() is None
    path.write_text("NCCL_DEBUG=WARN\nNCCL_COMM_BLOCKING=1\n")
    assert str(path) in blocking_setting()
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "0")
    assert blocking_setting() is None


def test_a_client_that_may_use_nccl_confines_captures_to_their_threads(gpus, member, monkeypatch):
    begun = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *given, **named: begun.append((given, named)))
    monkeypatch.setattr("tensorlink._gpu.transport.confine_captures", confine_captures.__wrapped__)
    member()
    torch.cuda.CUDAGraph.capture_begin("graph")
    torch.cuda.CUDAGraph.capture_begin("graph", "pool", capture_error_mode="relaxed", other=1)
    assert begun == [(("graph", None, "thread_local"), {}), (("graph", "pool", "relaxed"), {"other": 1})]


@pytest.mark.parametrize("handle", [None, 64])
def test_a_communicator_that_fails_at_once_is_kept_for_its_abort(handle):
    def fail(comm, *_):
        comm.value = handle
        return 2

    library = Nccl.__new__(Nccl)
    library._library = Mock(ncclCommInitRankConfig=fail)
    library._library.ncclGetErrorString.return_value = library._library.ncclGetLastError.return_value = b"no network"
    with contextlib.nullcontext() if handle else pytest.raises(NcclError, match="no network"):
        assert library.connect(bytes(UNIQUE_ID_BYTES), 0).value == handle


def inside_grad(call):
    torch.func.grad(lambda x: (call(), x)[1])(torch.ones(()))


def inside_a_fake_mode(call):
    with FakeTensorMode(allow_non_fake_inputs=True):
        call()


@pytest.mark.parametrize("inside", [inside_grad, inside_a_fake_mode])
def test_real_tensors_travel_whatever_transform_or_mode_the_caller_is_in(gpus, member, inside):
    a, b, sent, got = member(), member(), [X, X[:3] + 1], []
    inside(lambda: a.send("k", sent))
    inside(lambda: got.extend(b.recv("k")))
    assert [type(each) for each in got] == [torch.Tensor] * 2 and all(map(torch.equal, got, sent))
    assert len(gpus.transfers) == 1
