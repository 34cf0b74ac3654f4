"""Resets, cuts, NAT and eavesdroppers between real network stacks."""

import contextlib
import os
import random
import re
import shutil
import signal
import tempfile
import time

import pytest

from . import roles
from .processes import LIMIT, SERVER, unavailable
from .wiring import Player, behind_nat, lose_strays, reset, tap

pytestmark = [pytest.mark.timeout(3 * LIMIT), pytest.mark.slow]

SECRET = "between test hosts"


@pytest.fixture
def head(network):
    """The server's host."""
    if not shutil.which("nft"):
        unavailable("these tests need nft (from nftables)")
    head = network.host("head")
    lose_strays(head)
    head.start(*SERVER, "--bind", head.ip, variables={"TENSORLINK_SECRET": SECRET}).expect("listening")
    return head


@pytest.fixture
def play(head):
    with contextlib.ExitStack() as stack:

        def play(host, role, name=None, **options):
            log = stack.enter_context(tempfile.NamedTemporaryFile("a"))
            options |= {"address": head.ip, "secret": SECRET, "timeout": 90, "transport": "zmq"}
            player = Player(host, log, role, name=name or role.__name__, **options)
            stack.callback(player.kill)
            return player

        yield play


def test_a_pipeline_that_is_reset_100_times_ends_as_an_undisturbed_one(network, play):
    hosts, rng, resets = network.hosts("first", "last"), random.Random(0), 0
    stages = [play(host, roles.stage, index) for index, host in zip("01", hosts, strict=True)]
    stages[1].expect("training")
    while resets < 100:
        assert stages[0].poll() is stages[1].poll() is None, stages[0].output + stages[1].output
        time.sleep(rng.uniform(0, 0.08))
        host, other = rng.sample(hosts, 2)
        resets += any(f"{other.ip}:" in end for end in reset(host))  # the server's connection goes too
    stages[0].proceed()
    for stage in stages:
        assert re.search(r"the same weights after [1-9]\d+ steps, by zmq\n", stage.finish())


def test_a_cut_loses_nothing_and_traffic_flows_soon_after_it(network, play):
    left, right = network.hosts("left", "right")
    source, sink = play(left, roles.source), play(right, roles.sink)
    sink.expect("came at")
    right.unplug()
    time.sleep(7)  # by when TCP itself would wait over 5 s more
    right.plug_in()
    mended_at = time.monotonic()
    source.proceed()
    count = re.search(r"sent (\d+) in all", source.finish())[1]
    assert f"received {count} in all, clean: True" in sink.finish()
    times = list(map(float, re.findall(r"came at (\S+)", sink.output)))
    assert min(each for each in times if each > mended_at - 3) < mended_at + 2


def test_a_reset_before_a_remote_step_is_not_noticed(network, head, play):
    other = network.host("other")
    owner, caller = play(head, roles.owner), play(other, roles.caller)
    caller.expect("about to step")
    assert len(reset(other)) >= 2
    caller.proceed()
    caller.finish()
    assert "weights: [[-1.0, -2.0]]" in owner.finish()


def test_a_worker_behind_nat_that_receives_first_receives_and_outlives_a_reset(network, start, head, play):
    gateway = network.host("gateway")
    boss, worker = play(head, roles.boss), play(behind_nat(start, gateway), roles.worker)
    worker.expect("working")
    assert len(reset(head, "dst", gateway.ip)) >= 2
    time.sleep(1.5)  # by when the server would have given it up
    worker.proceed()
    boss.finish()
    worker.finish()


def test_a_worker_behind_nat_that_sends_first_receives_and_its_death_is_noticed(network, start, head, play):
    hidden = behind_nat(start, network.host("gateway"))
    recruiter = play(head, roles.recruiter, peer_timeout=600)
    volunteer = play(hidden, roles.volunteer, peer_timeout=600)
    recruiter.expect("done")
    os.kill(volunteer.pid, signal.SIGKILL)
    assert "lost volunteer" in recruiter.finish()


def test_readers_that_cannot_connect_to_each_other_try_once_and_do_not_wait(network, start, head, play):
    gateways = network.hosts("one", "two")
    for gateway in gateways:
        lose_strays(gateway)
    readers = [play(behind_nat(start, each), roles.reader, each.ip, peer_timeout=600) for each in gateways]
    play(head, roles.publisher, peer_timeout=600).finish()
    meetings = [int(re.search(r"meetings: (\d+)", reader.finish())[1]) for reader in readers]
    assert max(meetings) == 1


@pytest.mark.parametrize("options", [{}, {"encrypt": False}], ids=["by default", "unencrypted"])
def test_a_tensor_can_be_read_on_the_wire_only_without_encryption(network, head, play, tmp_path, options):
    other = network.host("other")
    eavesdropper = tap(other, tmp_path / "packets")
    for peer in [play(head, roles.talker, **options), play(other, roles.listener, **options)]:
        peer.finish()
    eavesdropper.proceed()
    eavesdropper.finish()
    packets = (tmp_path / "packets").read_bytes()
    assert len(packets) > 60_000 * len(roles.MARK)
    assert (roles.MARK in packets) == bool(options)
