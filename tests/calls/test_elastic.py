"""What a program needs when its peers come and go: `discard`, `elastic` and `max_total_pending_bytes`."""

import pytest
import torch

import tensorlink as tl
from tensorlink._base import machine

from ..support.helpers import eventually, in_background
from ..support.insides import core


def test_discard_drops_what_has_not_left(join):
    sender = join(max_pending_bytes=1000)
    x = torch.ones(1000, requires_grad=True)
    token, blocked = sender.send("k", x), sender.isend("k", 2)
    assert [sender.discard("k"), sender.discard("k"), sender.discard("never used")] == [2, 0, 0]
    assert sender.stats()["k"].messages == sender.stats()["k"].wire_bytes == 0
    with pytest.raises(tl.TensorlinkError, match="the send on 'k' was discarded"):
        blocked.wait()
    token.backward()
    assert x.grad is None
    sender.send("k", 3)
    receiver = join()
    assert receiver.recv("k") == 3
    sender.send("k", 4)
    assert sender.discard("k") == 0
    assert receiver.recv("k") == 4


def test_discard_drops_the_jobs_that_no_worker_has_asked_for(join):
    sender, worker = join(), join()
    for number in range(5):
        sender.send("jobs", number)
    assert worker.recv("jobs", shared=True) == 0
    assert sender.discard("jobs") == 4
    sender.close(timeout=5)


@pytest.mark.parametrize("shared", [False, True])
def test_close_says_at_once_that_it_waits_for_a_receiver_that_has_left(join, caplog, shared):
    sender = join("sender")
    with join("receiver") as receiver:
        sender.send("k", 1)
        receiver.recv("k", shared=shared)
    eventually(lambda: not core(sender).peers)
    sender.send("k", 2)
    closing = in_background(sender.close, timeout=9)  # too short for the usual warning
    eventually(lambda: "(1 on 'k'), because 'receiver' closed its client. To drop them" in caplog.text, limit=8)
    assert join().recv("k", shared=shared) == 2
    closing.result()
    assert caplog.text.count("is closing") == 1


def test_close_also_mentions_a_key_whose_receiver_it_never_met_and_nothing_else(join, caplog, monkeypatch):
    monkeypatch.setattr("tensorlink._core.closing._MENTION_AFTER", 0.1)
    sender = join(max_total_pending_bytes=0)
    handles = [sender.isend("k", number) for number in range(3)]
    closing = in_background(sender.close, timeout=9)
    eventually(lambda: "(3 on 'k'), because there is none" in caplog.text, limit=8)
    receiver = join()
    assert [receiver.recv("k") for _ in handles] == [0, 1, 2]
    closing.result()
    assert len(caplog.records) == 1


def test_an_elastic_client_hears_of_a_death_only_on_the_keys_of_the_dead(join, spawn):
    elastic, rigid, doomed = join(elastic=True), join(), spawn("doomed")
    doomed.call("send", "used", 1)
    assert elastic.recv("used") == 1
    token = elastic.send("to nobody", torch.ones(1, requires_grad=True), timeout=0.6)
    doomed.kill()
    with pytest.raises(tl.PeerLost):
        rigid.recv("unused")
    calls = [lambda: elastic.recv("other", timeout=0.1), lambda: elastic.latest("w", timeout=0.1), token.backward]
    for call in [*calls, lambda: elastic.barrier("all", 3, timeout=0.1)]:
        with pytest.raises(tl.LinkTimeout):
            call()
    with pytest.raises(tl.PeerLost, match="'doomed' died"):
        elastic.recv("used")


def test_the_total_limit_blocks_every_key_and_they_take_turns(join, transport):
    sender, receiver = join(transport=transport, max_total_pending_bytes=10_000), join(transport=transport)
    value = torch.ones(3000)
    for _ in range(3):  # so that the key is in steady use
        sender.send("a", value)
        receiver.recv("a")
    sender.send("a", value)
    for key in "ab":
        with pytest.raises(tl.LinkTimeout, match="on all keys together, above max_total_pending_bytes"):
            sender.send(key, value, timeout=0.06)
    handles = [sender.isend(key, value) for key in "aaab"]
    for key in "aab":  # the busy key must not get all the credit
        assert torch.equal(receiver.recv(key), value)
    assert handles[3].done() and not handles[2].done()
    for key in "aa":
        receiver.recv(key)
    eventually(lambda: sender._member.ledger.total == 0)


@pytest.mark.parametrize("limit", ["many", -1, float("nan")])
def test_a_total_limit_that_is_no_amount_is_refused(join, limit):
    with pytest.raises((TypeError, ValueError), match="max_total_pending_bytes"):
        join(max_total_pending_bytes=limit)


def test_without_a_limit_a_quarter_of_the_memory_brings_one_warning(join, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("os.sysconf", {"SC_PHYS_PAGES": 100, "SC_PAGE_SIZE": 4000}.get)
        sender, limited = join("sender"), join(max_total_pending_bytes=1e9)
    receiver = join()
    sender.send("large", 0)
    receiver.recv("large")
    sender.send("small", torch.ones(10))
    for client in (sender, limited):
        for _ in range(50):
            client.send("large", torch.ones(1000))
    (warning,) = [record.message for record in caplog.records]
    assert "'sender' has sent 10" in warning
    assert warning.index("'large'") < warning.index("'small'") < warning.index("max_total_pending_bytes")


@pytest.mark.parametrize(
    ("memberships", "limits", "expected"),
    [
        ("0::/\n", {"memory.max": 5000}, 5000),
        ("0::/job/step\n", {"job/memory.max": 5000, "job/step/memory.max": "max", "other/memory.max": 1}, 5000),
        ("5:cpu:/\n4:memory:/docker/a:b\n0::/\n", {"memory/memory.limit_in_bytes": 5000}, 5000),
        ("4:memory:/job\n", {"memory/job/memory.limit_in_bytes": 1 << 63}, 400_000),
        (None, {}, 400_000),
    ],
    ids=["a container", "a limit further up", "version 1", "no limit", "no cgroups"],
)
def test_that_memory_is_at_most_the_cgroups_limit(monkeypatch, tmp_path, memberships, limits, expected):
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    if memberships:
        (tmp_path / "cgroup").write_text(memberships)
    with monkeypatch.context() as patch:
        patch.setattr("os.sysconf", {"SC_PHYS_PAGES": 100, "SC_PAGE_SIZE": 4000}.get)
        patch.setattr(machine, "MEMBERSHIPS", tmp_path / "cgroup")
        patch.setattr(machine, "CGROUPS", tmp_path)
        assert machine.usable_memory() == expected
