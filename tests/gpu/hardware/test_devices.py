"""Which GPU a client opens, and what it does when it cannot use one."""

import contextlib
import functools
import io
import os
import time

import pytest
import torch

from tensorlink._cli import main

from ...support.gpus import carried, contexts, needs_the_simulator, needs_three_gpus, on_gpus, take_a_gpu


def send_ones(count, client):
    take_a_gpu(1, 2)
    client.send("settings", {"size": 4})
    for _ in range(count):
        client.send("k", torch.ones(4, device="cuda"))
    client.barrier("end", 2)
    return client.stats()["k"].reason


def take_on_the_cpu(client):
    size = client.recv("settings")["size"]
    arrived = [client.recv("k", device="cpu"), client.recv("k", out=torch.zeros(size))]
    client.barrier("end", 2)
    return [each.tolist() for each in arrived], contexts()


def test_a_receiver_that_asks_for_the_cpu_opens_no_gpu():
    reason, result = on_gpus(functools.partial(send_ones, 2), take_on_the_cpu, by="host", place=False)
    assert result == ([[1] * 4] * 2, [])
    assert "on the CPU" in reason


def send_until_told(client):
    take_a_gpu(1, 2)
    while client.recv("more"):
        client.send("k", torch.ones(4, device="cuda"))


def take_up_a_gpu_later(client):
    client.send("more", True)
    client.recv("k", device="cpu")
    take_a_gpu(0, 2)
    while not carried["nccl"]:
        client.send("more", True)
        assert client.recv("k").is_cuda
        time.sleep(0.05)
    client.send("more", False)


def test_nccl_takes_over_when_that_receiver_turns_to_its_gpu():
    on_gpus(send_until_told, take_up_a_gpu_later, by="host and nccl", place=False)


def take_on_gpu_2(how, client):
    client.recv("settings")
    options = {"device": "cuda:2"} if how == "device" else {"out": torch.zeros(4, device="cuda:2")}
    arrived = client.recv("k", **options)
    client.barrier("end", 2)
    return arrived.device.index, contexts()


@needs_three_gpus
@pytest.mark.parametrize("how", ["device", "out"])
def test_a_receive_that_names_a_gpu_opens_no_other(how):
    peers = functools.partial(send_ones, 1), functools.partial(take_on_gpu_2, how)
    assert on_gpus(*peers, place=False)[1] == (2, [2])


def take_with(settings, client):
    os.environ.update(settings)
    client.recv("settings")
    arrived = client.recv("k")
    with contextlib.redirect_stdout(io.StringIO()) as findings:
        assert main(["doctor"]) == 0
    client.barrier("end", 2)
    return arrived.device.type, arrived.tolist(), findings.getvalue()


@pytest.mark.parametrize(
    ("setting", "device", "words"),
    [
        pytest.param("SIMULATED_OLD_DRIVER", "cpu", "driver on your system is too old", marks=needs_the_simulator),
        ("NCCL_COMM_BLOCKING", "cuda", "NCCL_COMM_BLOCKING=1 is set"),
    ],
    ids=["old driver", "blocking"],
)
def test_what_rules_nccl_out_is_named_and_the_message_arrives(setting, device, words):
    peers = functools.partial(send_ones, 1), functools.partial(take_with, {setting: "1"})
    reason, (arrived_on, values, findings) = on_gpus(*peers, by="host", place=False)
    assert (arrived_on, values) == (device, [1] * 4)
    assert words in reason
    assert words in findings
