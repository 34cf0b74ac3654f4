"""`publish` and `latest`."""

import asyncio
import gc
import logging
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import tensorlink as tl
from tensorlink._base.limits import CHUNK_BYTES
from tensorlink._cli.status import render_status
from tensorlink._core.many import relay

from ..support.helpers import SLOW_ON_BOTH_PATHS, eventually, in_background
from ..support.insides import core, locked
from ..support.proxy import free_port

MIB = 1 << 20
SIZES = pytest.mark.parametrize("count", [4, 50_000, 700_001], ids=["inline", "whole", "chunked"])


def version(number, count=700_001):
    return torch.arange(count, dtype=torch.float32) + number


def is_version(client, number, key="w"):
    return torch.equal(client.latest(key), version(number))


@SIZES
def test_a_reader_gets_the_newest_value_once_and_then_waits(pair, count):
    trainer, reader = pair
    for number in range(3):
        trainer.publish("w", version(number, count))
    assert torch.equal(reader.latest("w"), version(2, count))
    with pytest.raises(tl.LinkTimeout, match="a new version of 'w' from 'a'"):
        reader.latest("w", timeout=0.06)
    waiting = in_background(reader.latest, "w")
    trainer.publish("w", version(3, count))
    assert torch.equal(waiting.result(), version(3, count))
    for number in (4, 5):
        trainer.publish("w", version(number, count))
    assert torch.equal(reader.latest("w"), version(5, count))


def test_a_reader_may_come_first_and_a_poll_sees_what_was_just_published(pair, monkeypatch):
    monkeypatch.setattr("tensorlink._core.many.subscriptions.POLL_SECONDS", 20)  # for a busy machine
    trainer, reader = pair
    with pytest.raises(tl.LinkTimeout, match="Nobody publishes that key"):
        reader.latest("w", timeout=0)
    handle = reader.ilatest("w")
    trainer.publish("w", 0)
    assert (handle.wait(), handle.sender) == (0, "a")
    for number in range(1, 20):
        trainer.publish("w", number)
        assert reader.latest("w", timeout=0) == number


@SIZES
def test_each_reader_has_a_copy_of_its_own_without_gradients(join, transport, count):
    trainer, *readers = (join(transport=transport) for _ in range(4))
    weights = version(1, count).requires_grad_()
    trainer.publish("w", {"weights": weights})
    weights.data.zero_()
    for reader in [*readers, trainer]:
        got = reader.latest("w")["weights"]
        assert torch.equal(got, version(1, count))
        assert not got.requires_grad
        got.zero_()


def test_out_is_filled_and_a_mismatch_consumes_nothing(pair):
    @dataclass
    class Policy:
        step: int
        weights: dict

    trainer, reader = pair
    source, replica = nn.Linear(500, 500), nn.Linear(500, 500)
    trainer.publish("w", Policy(7, source.state_dict()))
    with pytest.raises(tl.MismatchError, match="'w' from 'a'"):
        reader.latest("w", out=Policy(0, nn.Linear(2, 2).state_dict()))
    assert reader.latest("w", out=Policy(0, replica.state_dict())).step == 7
    assert torch.equal(replica.weight, source.weight)


def test_a_handle_that_is_left_alone_keeps_up_and_one_that_is_cancelled_consumes_nothing(pair):
    trainer, reader = pair
    trainer.publish("w", 1)
    handle = reader.ilatest("w")
    assert tl.wait_any([handle, reader.irecv("other")]) is handle
    trainer.publish("w", 2)
    subscription = core(reader)._many.subscriptions.by_key["w"]
    eventually(lambda: subscription.has == core(trainer)._many.publications.by_key["w"].newest.name)
    assert handle.wait() == 2
    trainer.publish("w", 3)
    assert tl.wait_any([reader.ilatest("w")]).cancel()

    async def read():
        return await reader.ilatest("w")

    assert asyncio.run(read()) == 3


def test_a_version_that_has_come_is_better_than_a_timeout(pair):
    trainer, reader = pair
    trainer.publish("w", 1)
    tl.wait_any([reader.ilatest("w")]).cancel()
    with locked(trainer):
        assert reader.latest("w", timeout=0) == 1


def test_many_other_keys_do_not_make_a_reader_forget_what_it_has_had(join):
    client = join()
    client.publish("w", 1)
    assert client.latest("w") == 1
    for step in range(1300):
        client.irecv(f"step/{step}").cancel()
    with pytest.raises(tl.LinkTimeout):
        client.latest("w", timeout=0)


def test_a_key_has_one_publisher_and_is_never_also_a_mailbox(join):
    trainer, other = join("trainer"), join("other")
    trainer.publish("w", 1)
    for call in (lambda: other.publish("w", 2), lambda: other.recv("w"), lambda: other.recv("w", shared=True)):
        with pytest.raises(tl.KeyConflict, match="'trainer' already publishes 'w'"):
            call()
    for client in (trainer, other, other, join()):
        with pytest.raises(tl.KeyConflict, match="cannot send on 'w'"):
            client.send("w", 3)
    assert other.latest("w") == 1
    with pytest.raises(tl.KeyConflict, match="latest"):
        other.recv("w")

    trainer.send("mail", 5)
    trainer.members()
    for call in (lambda: other.publish("mail", 6), lambda: other.latest("mail")):
        with pytest.raises(tl.KeyConflict, match="'trainer' already sends on 'mail'"):
            call()
    assert other.recv("mail") == 5


def test_a_send_that_races_with_the_first_publish_fails_later_and_the_key_is_free_afterwards(join):
    trainer, other = join("trainer"), join()
    trainer.publish("w", 1)
    other.members()
    core(other)._many._reserved.clear()  # as if the news were still on its way
    with pytest.raises(tl.KeyConflict, match="'trainer' already publishes 'w'"):
        other.send("w", torch.ones(1, requires_grad=True)).backward()
    late = join()
    trainer.close()
    late.members()
    late.send("w", 2)
    assert other.recv("w") == 2


def test_bad_arguments_are_refused_and_change_nothing(join):
    client = join()
    client.publish("w", 1)
    with pytest.raises(TypeError, match="cannot publish 'w'"):
        client.publish("w", object())
    for call in (client.latest, client.ilatest, lambda key: client.publish(key, 1)):
        with pytest.raises(ValueError, match="reserved"):
            call("w:grad")
    assert client.latest("w") == 1


def test_the_last_value_reaches_its_readers_though_the_publisher_closes_at_once(join, transport):
    trainer, *readers = (join(name, transport=transport) for name in "tabc")
    trainer.publish("w", version(1))
    assert all(is_version(reader, 1) for reader in readers)
    trainer.publish("w", version(2))
    trainer.close()
    for reader in readers:  # one at a time, since those on one host have the same pages
        assert is_version(reader, 2)
        with pytest.raises(tl.PeerLost, match="no publisher of 'w' is left") as lost:
            reader.latest("w")
        assert lost.value.clean
        reader.close()
        gc.collect()


def test_a_restarted_publishers_value_is_new(join, spawn, route):
    reader = join(transport=route)
    for _ in range(2):
        trainer = spawn("trainer", transport=route)
        trainer.call("publish", "w", "the same")
        assert reader.latest("w") == "the same"
        trainer.kill()
        with pytest.raises(tl.PeerLost, match="'trainer' died"):
            reader.latest("w")
        eventually(lambda: reader.members() == [reader.name])


def test_a_published_key_survives_a_restart_of_the_server(join):
    address = f"127.0.0.1:{free_port()}"
    with tl.GroupServer(address):
        trainer, early = join("trainer", address), join("early", address)
        trainer.publish("w", 1)
        assert early.latest("w") == 1
    trainer.publish("w", 2)
    assert early.latest("w") == 2
    with tl.GroupServer(address):
        late = join("late", address)
        assert late.latest("w") == 2
        eventually(lambda: len(late.members()) == 3)
        (key,) = late.status()["groups"][0]["keys"]
        assert (key["publisher"], sorted(key["readers"])) == ("trainer", ["early", "late"])
        assert "w (published)" in render_status(late.status())


def test_readers_on_one_host_share_one_copy_and_stuck_ones_hold_nothing_up(join):
    trainer, stuck, *readers = (join(transport="shm") for _ in range(5))
    trainer.publish("w", version(0))
    assert is_version(stuck, 0)
    waiting = stuck.ilatest("w")
    with locked(stuck):
        for number in range(1, 12):
            trainer.publish("w", version(number))
            assert all(is_version(reader, number) for reader in readers)
        (segment,) = trainer._member.default_pool._segments
        assert segment.reach < 5 * version(0).nbytes  # this one, the last, and what is still to be handed back
    assert torch.equal(waiting.wait(), version(11))


@pytest.mark.parametrize("then", [pytest.param("thaws", marks=SLOW_ON_BOTH_PATHS), "dies", "stays frozen"])
def test_closing_gives_each_living_reader_the_last_value_or_raises(join, spawn, then):
    trainer, reader = join(peer_timeout=60), spawn("reader", peer_timeout=60)
    trainer.publish("w", 1)
    reader.call("latest", "w")
    reader.freeze()
    trainer.publish("w", 2)
    if then == "stays frozen":
        with pytest.raises(tl.LinkTimeout, match=r"'w'.*'reader'"):
            trainer.close(timeout=0.2)
        return
    closing = in_background(trainer.close)
    with pytest.raises(TimeoutError):
        closing.result(2.5 if then == "thaws" else 0.1)
    reader.thaw() if then == "thaws" else reader.kill()
    closing.result()
    assert then == "dies" or reader.call("latest", "w") == 2


@pytest.fixture
def patient_chains(monkeypatch):
    """On a busy machine a reader would otherwise go back to the publisher, whose bytes these tests count."""
    monkeypatch.setattr(relay, "_MEETING_SECONDS", 20)
    monkeypatch.setattr(relay, "_LINGER_SECONDS", 20)


def test_readers_across_a_network_pass_a_version_on(join, patient_chains):
    trainer, *readers = (join(transport="zmq") for _ in range(9))
    handles = [reader.ilatest("w") for reader in readers[:6]]
    trainer.publish("w", version(1))
    assert all(torch.equal(handle.wait(), version(1)) for handle in handles)
    assert all(is_version(reader, 1) for reader in readers[6:])
    stats = trainer.stats()["w"]
    assert stats.bytes == version(1).nbytes <= stats.wire_bytes <= 2 * stats.bytes


def test_a_reader_that_closes_serves_its_follower_first(join, patient_chains):
    trainer, first, second = (join(transport="zmq") for _ in range(3))
    value = version(1, 20 * CHUNK_BYTES // 4)  # more than one window
    trainer.publish("w", value)
    first.latest("w")
    handle = second.ilatest("w")
    eventually(lambda: handle.done() or core(first)._many.subscriptions.by_key["w"].relay._followers)
    first.close()
    assert torch.equal(handle.wait(), value)
    assert trainer.stats()["w"].wire_bytes == value.nbytes


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_reader_that_fails_in_the_chain_is_bypassed(join, spawn, fault, monkeypatch, caplog, patient_chains):
    caplog.set_level(logging.ERROR, "tensorlink")
    monkeypatch.setattr(relay, "_SILENCE_SECONDS", 0.6)
    options = {"transport": "zmq", "peer_timeout": 60}
    trainer, first, last = (join(**options) for _ in range(3))
    middle = spawn("middle", **options)
    for number in (1, 2):
        trainer.publish("w", version(number))
        assert is_version(first, number)
        assert middle.call(is_version, number)
        if number == 2:
            getattr(middle, fault)()
        assert is_version(last, number)
    assert trainer.stats()["w"].wire_bytes == trainer.stats()["w"].bytes  # the first reader stood in


@pytest.mark.slow
def test_a_huge_value_is_intact_for_every_reader(join):
    trainer, near, far = join(), join(transport="shm"), join(transport="zmq")
    weights, out = torch.ones(65 * MIB), torch.empty(65 * MIB)
    trainer.publish("w", weights)
    for reader in (far, near):
        assert torch.equal(reader.latest("w", out=out.zero_()), weights)
