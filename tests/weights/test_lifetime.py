"""What publishers and readers let go of, and what `close` has to say about a published key."""

import gc
import logging
import weakref

import pytest
import torch

import tensorlink as tl
from tensorlink._core import recent
from tensorlink._core.many import relay
from tensorlink._values.parts import orders

from ..support.helpers import eventually
from ..support.insides import core, locked, peers
from ..support.proxy import free_port


@pytest.fixture
def stagings(monkeypatch):
    """The mappings in which readers gather chunks. The collector is off, so a cycle would keep one."""
    live = weakref.WeakSet()

    def staging(order, size, make=orders.Order.staging):
        live.add((made := make(order, size))._mapping)
        return made

    monkeypatch.setattr(orders.Order, "staging", staging)
    monkeypatch.setattr(relay, "_LINGER_SECONDS", 0)
    gc.disable()
    yield live
    gc.enable()


@pytest.mark.parametrize("compress", [None, "delta"])
def test_a_reader_keeps_a_version_only_while_another_lacks_it(join, stagings, compress):
    trainer, first, second = (join(transport="zmq") for _ in range(3))
    value, out = torch.ones(700_001), torch.zeros(700_001)
    trainer.publish("w", None)
    second.latest("w")
    for _ in range(2):
        trainer.publish("w", value.add_(1), compress=compress)
        first.latest("w", out=out)
        assert [each.size // value.nbytes for each in stagings] == [1]
    second.latest("w", out=out)
    eventually(lambda: not stagings)
    assert len(core(trainer)._many.holdings.by_key["w"].parts) == 1 + bool(compress)


def test_old_keys_that_nobody_uses_are_forgotten_but_not_an_unread_value(join, monkeypatch):
    monkeypatch.setattr(recent, "RECENT_KEYS", 4)
    trainer, reader = join(), join()
    trainer.publish("unread", "still here")
    trainer.publish("busy", 0)
    assert reader.latest("busy") == 0
    waiting = reader.ilatest("busy")
    for step in range(30):
        trainer.publish(f"w/{step}", step)
        assert reader.latest(f"w/{step}") == step
    eventually(lambda: len(reader.status()["groups"][0]["keys"]) == 6)
    eventually(lambda: len(core(trainer)._many.holdings.by_key) == 6)
    assert len(core(reader).mailboxes) == len(core(reader)._many.subscriptions.by_key) == 5
    trainer.publish("busy", 1)
    trainer.publish("w/0", "again")
    assert (reader.latest("unread"), waiting.wait(), reader.latest("w/0")) == ("still here", 1, "again")


def test_closing_raises_for_a_value_that_was_withdrawn_after_a_restart(join, caplog):
    address = f"127.0.0.1:{free_port()}"
    with tl.GroupServer(address):
        slow = join("slow", address)
        slow.publish("w", 1)
        hold = locked(slow)
        hold.__enter__()
    with tl.GroupServer(address), caplog.at_level(logging.WARNING, "tensorlink"):
        try:
            join("quick", address).publish("w", 2)
        finally:
            hold.__exit__(None, None, None)
        eventually(lambda: "is withdrawn" in caplog.text)
        with pytest.raises(tl.KeyConflict, match="the value published on 'w' is withdrawn: 'quick' already publishes"):
            slow.close()


@pytest.mark.parametrize("lives", [True, False])
def test_closing_raises_for_a_living_reader_that_cannot_be_reached(join, lives):
    trainer, reader = join("trainer", transport="zmq"), join("reader", transport="local")
    trainer.publish("w", 1)
    with pytest.raises(tl.PeerLost):
        reader.latest("w")
    if lives:
        with pytest.raises(tl.PeerLost, match="the last value published on 'w' could not be given to 'reader'"):
            trainer.close()
    else:
        reader.close()
        trainer.members()
        trainer.close()


def test_closing_makes_a_new_link_to_a_reader_that_was_cut_off(join, route):
    trainer, reader = join(transport=route), join(transport=route)
    trainer.publish("w", 1)
    assert reader.latest("w") == 1
    with locked(trainer):
        peers(trainer)[0].link.break_off()
    eventually(lambda: not peers(reader))
    trainer.publish("w", 2)
    trainer.close()
    assert reader.latest("w") == 2
