"""Waits explain themselves, and `tensorlink status` shows them."""

import json
import signal

import pytest
import torch

import tensorlink as tl
from tensorlink._cli import main

from ..support.helpers import eventually, in_background
from ..support.insides import peers
from ..support.proxy import Proxy, free_port


@pytest.fixture(autouse=True)
def patient_explanations(monkeypatch):
    monkeypatch.setattr("tensorlink._runtime.waits._EXPLANATION_TIMEOUT", 10)  # these tests are about the text


def reported_waits(server):
    return sum(len(member.waits) for member in list(server._matcher.groups["default"].members.values()))


def unread(client):
    return sum(key["unread_messages"] for key in client.status()["groups"][0]["keys"])


def test_a_timeout_lists_similar_unmatched_keys(join):
    a, b = join("a"), join("b")
    a.send("activations/0", 1)
    a.send("unrelated", 1)
    a.members()
    with pytest.raises(tl.LinkTimeout, match=r"'b' timed out.*'activation/0'.*Similar.*: 'activations/0'\."):
        b.recv("activation/0", timeout=0.1)
    with pytest.raises(tl.LinkTimeout, match=r"Nobody receives.*Similar.*'activation/0'"):
        a.send("activations/0", torch.ones(1, requires_grad=True), timeout=0.1).backward()


def test_a_timeout_points_out_the_wrong_group(join):
    stray = join(group="Train")
    stray.send("h", 1)
    stray.members()
    with pytest.raises(tl.LinkTimeout, match=r"group 'Train'.*Nobody else is in group 'train'"):
        join(group="train").recv("h", timeout=0.1)


def test_a_timeout_says_what_the_peer_is_waiting_for(server, pair, join):
    (a, b), _ = pair, join("idle")
    a.send("k", 1)
    b.recv("k")
    with pytest.raises(tl.LinkTimeout, match=r"from 'a'.*'a' is not waiting"):
        b.recv("k", timeout=0.1)
    in_background(a.recv, "data")
    eventually(lambda: reported_waits(server))
    with pytest.raises(tl.LinkTimeout, match="'a' is waiting for a message on 'data'") as timeout:
        b.recv("k", timeout=0.1)
    assert "deadlock" not in str(timeout.value)


def test_an_unanswered_gradient_is_a_probable_deadlock_with_a_cure(server, pair):
    a, b = pair
    in_background(a.send("h", torch.ones(1, requires_grad=True)).backward)
    unused = b.recv("h")
    eventually(lambda: reported_waits(server))
    cycle = "Probable deadlock: 'b' is waiting for a message on 'h'; 'a' is waiting for the gradient of 'h'"
    with pytest.raises(tl.LinkTimeout, match=cycle + r".*client\.backward"):
        b.recv("h", timeout=0.1)
    unused.sum().backward()


def test_a_ring_of_receives_is_a_probable_deadlock(server, join):
    clients = [join(name) for name in "abc"]
    for sender, receiver in zip(clients, clients[-1:] + clients[:-1], strict=True):
        sender.send(f"to-{receiver.name}", 0)
        receiver.recv(f"to-{receiver.name}")
    for client in clients[1:]:
        in_background(client.recv, f"to-{client.name}")
    eventually(lambda: reported_waits(server) == 2 and not unread(clients[0]))
    with pytest.raises(tl.LinkTimeout, match=r"Probable deadlock: 'a'.*'to-a'.*'b'.*'to-b'.*'c'.*'to-c'"):
        clients[0].recv("to-a", timeout=0.1)


@pytest.mark.parametrize(
    "wait",
    [lambda c: c.latest("weights"), lambda c: c.recv("jobs", shared=True), lambda c: c.barrier("start", 3)],
    ids=["latest", "shared", "barrier"],
)
def test_workers_that_wait_for_a_trainer_to_start_are_no_deadlock(server, join, wait):
    in_background(wait, one := join("one"))
    eventually(lambda: reported_waits(server))
    with pytest.raises(tl.LinkTimeout, match=r"'one' is waiting for|2 of 3 have arrived") as timeout:
        wait(two := join("two", timeout=0.2))
    assert "deadlock" not in str(timeout.value)
    in_background(two.recv, "other", timeout=20)
    eventually(lambda: reported_waits(server) == 2)
    assert not any(wait["deadlocked"] for each in one.status()["groups"][0]["members"] for wait in each["waits"])


def test_members_that_wait_for_each_others_unsent_keys_are_told_that_one_must_go_first(server, join):
    a, b = join("a"), join("b")
    in_background(b.recv, "ping")
    eventually(lambda: reported_waits(server))
    with pytest.raises(tl.LinkTimeout, match=r"Everybody is waiting: 'a'.*'pong'; 'b'.*'ping'.*must go first"):
        a.recv("pong", timeout=0.1)


def test_a_peer_that_is_being_dialled_again_is_unreachable_and_no_deadlock(server, join, capsys, monkeypatch):
    a, b = join("a"), join("b")
    in_background(a.send("h", torch.ones(1, requires_grad=True)).backward)
    value = b.recv("h")
    resuming = [peer.link for peer in peers(b)]
    monkeypatch.setattr(type(resuming[0]), "is_resuming", property(lambda link: link in resuming))
    eventually(lambda: reported_waits(server))
    with pytest.raises(tl.LinkTimeout, match=r"'a' is unreachable: .* dialled again") as timeout:
        b.recv("h", timeout=0.1)
    assert "deadlock" not in str(timeout.value)

    def members():
        return a.status()["groups"][0]["members"]

    in_background(b.recv, "h")
    eventually(lambda: [wait["unreachable"] for wait in members()[1]["waits"]] == [["a"]])
    assert [each["redialling"] for each in members()] == [[], ["a"]]
    assert main(["status", server.address]) == 0
    text = capsys.readouterr().out
    assert "DIALLING AGAIN\n  b       a\n" in text and "(a is unreachable, " in text and "deadlock" not in text
    resuming.clear()
    eventually(lambda: not members()[1]["redialling"])
    value.sum().backward()


def test_a_peer_without_a_link_yet_is_unreachable(join):
    a, b = (join(name, transport="zmq", advertise=f"127.0.0.1:{free_port()}") for name in "ab")
    b.irecv("back")
    a.send("back", 1)
    a.members()
    with pytest.raises(tl.LinkTimeout, match=r"'a' is unreachable so far\. There is no link"):
        b.recv("back", timeout=0.1)


def test_a_message_on_its_way_is_no_deadlock(server, join):
    with Proxy(port := free_port()) as proxy:
        a, b = join("a", transport="zmq"), join("b", bind=f"127.0.0.1:{port}", advertise=proxy.address)
        a.send("k", 0)
        b.recv("k")
        proxy.swallowing = True
        a.send("k", 1)
        in_background(a.barrier, "next", 2)
        eventually(lambda: reported_waits(server))
        with pytest.raises(tl.LinkTimeout, match="'a' is waiting for barrier") as timeout:
            b.recv("k", timeout=0.1)
        assert "deadlock" not in str(timeout.value)


def test_a_long_wait_logs_one_warning_and_carries_on(join, monkeypatch, caplog):
    monkeypatch.setattr("tensorlink._runtime.waits.WARN_AFTER", 0.2)
    a, b = join("a"), join("b")
    a.send("lables", 1)
    a.members()
    waiting = in_background(b.recv, "labels")
    eventually(lambda: caplog.records)
    with pytest.raises(TimeoutError):
        waiting.result(0.7)
    a.send("labels", 2)
    assert waiting.result() == 2
    [record] = caplog.records
    assert record.levelname == "WARNING" and "'labels'" in record.message and "'lables'" in record.message


def test_short_waits_do_no_work_for_diagnosis(pair, monkeypatch):
    a, b = pair
    a.send("k", 0)
    b.recv("k")
    with monkeypatch.context() as patch:
        patch.setattr("tensorlink._runtime.waits._REPORT_AFTER", 20)
        patch.setattr("tensorlink._core.core.Core.describe", None)
        patch.setattr("tensorlink._runtime.waits.Waits._wait_longer", None)
        assert all(a.send("k", n) is not None and b.recv("k") == n for n in range(50))


def test_status_shows_members_keys_backlogs_and_waits(server, join, capsys):
    a, b = join("a\x1b[2J"), join("b")
    a.send("h", 0)
    b.recv("h")
    a.send("back\nlog", torch.ones(1000))
    in_background(b.recv, "h")
    in_background(a.barrier, "epoch", 2)

    def status(*flags):
        assert main(["status", server.address, *flags]) == 0
        return capsys.readouterr().out

    eventually(lambda: reported_waits(server) == 2)
    [group] = json.loads(status("--json"))["groups"]
    [wait] = group["members"][1]["waits"]
    assert (wait["key"], wait["peers"], wait["deadlocked"]) == ("h", ["a\x1b[2J"], True)
    backlog = next(key for key in group["keys"] if key["key"] == "back\nlog")
    assert (backlog["receiver"], backlog["unread_messages"]) == (None, 1) and backlog["unread_bytes"] >= 4000
    text = status()
    assert all(part in text for part in ("group default", r"back\nlog", r"a\x1b[2J", "1 of 2", "probable deadlock"))
    assert "\x1b" not in text


def test_status_without_a_server(capsys):
    address = f"127.0.0.1:{free_port()}"
    assert main(["status", address]) == 1
    assert f"no tensorlink server answers at {address}" in capsys.readouterr().err


@pytest.mark.slow
def test_status_watches_until_ctrl_c(join, script):
    watcher = script("""
        import signal, tensorlink._cli
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
        sys.exit(tensorlink._cli.main(["status", sys.argv[1], "--watch", "--json"]))
    """)
    assert json.loads(watcher.line()) == {"groups": []}
    join("late")
    eventually(lambda: "late" in watcher.line())
    watcher.process.send_signal(signal.SIGINT)
    assert watcher.finish() == (130, "")
