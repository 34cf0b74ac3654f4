"""A client with the accelerator, and one in a process without it."""

import subprocess
import sys

import pytest
import torch

from ..support.helpers import assert_same_bits
from .traffic import be_patient, takes, until

# The first to send on a link dials it.
WITHOUT = """
    from tensorlink._channel import OBSTACLE

    print(OBSTACLE)
    for group in ("it dials", "we dial"):
        with tl.GroupClient(sys.argv[1], group=group, timeout=30) as client:
            if group == "it dials":
                client.send("hello", None)
            while (value := client.recv("ping")) is not None:
                token = client.send("pong", value * 2)
                if value.requires_grad:
                    token.backward()
"""


@pytest.mark.slow
def test_they_talk_in_both_directions_whichever_dials(join, script, monkeypatch, route):
    monkeypatch.setenv("TENSORLINK_ACCELERATOR", "0")
    other = script(WITHOUT)
    assert other.line() == "TENSORLINK_ACCELERATOR=0 turns it off"
    for group in ("it dials", "we dial"):
        client = join(group=group, transport=route)
        if group == "it dials":
            client.recv("hello")
        for size in [1, 256, 20_000, 100_000, 500_000]:
            for sent in torch.randn(20, size):
                client.send("ping", sent)
                assert_same_bits(client.recv("pong"), sent * 2)
        be_patient(client)
        for _ in until(lambda client=client: route == "shm" or takes(client)):
            client.send("ping", sent := torch.randn(4))
            assert_same_bits(client.recv("pong"), sent * 2)
        x = torch.ones(4, requires_grad=True)
        token = client.send("ping", x)
        client.recv("pong", after=token).sum().backward()
        assert x.grad.tolist() == [2] * 4
        assert {stats.transport for stats in client.stats().values()} == {route}
        assert bool(takes(client)) == (route == "zmq")  # rings take two
        client.send("ping", None)
    assert other.finish() == (0, "")


@pytest.mark.slow
def test_the_doctor_says_that_it_is_turned_off(monkeypatch):
    monkeypatch.setenv("TENSORLINK_ACCELERATOR", "0")
    output = subprocess.run([sys.executable, "-m", "tensorlink", "doctor"], capture_output=True, text=True).stdout
    assert "\naccelerator  not in use, because TENSORLINK_ACCELERATOR=0 turns it off\n" in output
    assert "\nshm          works\n" in output
