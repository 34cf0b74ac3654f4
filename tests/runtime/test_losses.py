"""Every loss is reported, and counted in full."""

import contextlib
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorlink as tl
from tensorlink._base.ranges import Ranges
from tensorlink._core import recent

from ..support.helpers import eventually, fail, in_background
from ..support.insides import core, locked


def test_close_raises_while_an_exception_is_being_handled(join):
    client = join()
    client.send("orphan", 1)
    with pytest.raises(tl.LinkTimeout, match="'orphan'") as caught, contextlib.closing(client):
        raise KeyError
    assert isinstance(caught.value.__context__, KeyError)


@pytest.mark.parametrize(("error", "in_with"), [(KeyError, True), (KeyboardInterrupt, False), (SystemExit, False)])
def test_or_the_loss_becomes_a_note(join, error, in_with):
    client = join(timeout=0.1)
    client.send("orphan", 1)
    with pytest.raises(error) as caught, client if in_with else contextlib.closing(client):
        raise error
    assert "'orphan'" in caught.value.__notes__[0] and getattr(caught.value, "code", 1) == 1


def test_the_error_of_a_close_has_more_keys_than_its_text_lists(join):
    client, keys = join(), [f"orphan {number}" for number in range(12)]
    for key in keys:
        client.send(key, 1)
    with pytest.raises(tl.LinkTimeout, match="and 2 more") as caught:
        client.close(timeout=0)
    assert set(caught.value.undelivered) == set(keys)


def test_a_generator_that_is_closed_raises_the_loss_of_its_block(join):
    def stream():
        with join(timeout=0.1) as client:
            yield client.send("orphan", 1)

    next(running := stream())
    with pytest.raises(tl.LinkTimeout, match="'orphan'"):
        running.close()


def test_after_an_abort_no_loss_is_reported(join):
    client = join()
    client.send("orphan", 1)
    with pytest.raises(tl.Aborted) as caught, client:
        client.abort("enough")
        client.recv("k")
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize("call", ["blocked send", "send", "token", "close"])
def test_a_report_counts_and_numbers_every_message(join, spawn, route, call):
    sender, doomed = join(transport=route, max_pending_bytes=1 << 20), spawn("doomed", transport=route)
    sender.send("k", 0), doomed.call("recv", "k")
    eventually(lambda: not core(sender).outboxes["k"].unread)
    token = sender.send("k", torch.ones(1, requires_grad=True))
    for number in range(323):
        sender.send("k", number)
    sender.send("k", torch.ones(1 << 20))
    blocked = sender.isend("k", 0) if call == "blocked send" else None
    doomed.kill()
    eventually(lambda: not core(sender).peers)
    calls = {"send": lambda: sender.send("k", 0), "token": token.backward, "close": sender.close}
    with pytest.raises(tl.PeerLost, match=r"325 message\(s\) sent on 'k'") as lost:
        blocked.wait() if blocked else calls[call]()
    assert pickle.loads(pickle.dumps(lost.value)).messages == range(2, 327)
    sender.close()


def test_losses_and_numbers_outlast_a_forgotten_key(join, monkeypatch):
    monkeypatch.setattr(recent, "RECENT_KEYS", 2)
    sender, receiver = join(), join()
    for key in range(40):
        sender.send(str(key), 0), receiver.recv(str(key))
    eventually(lambda: "0" not in core(sender).outboxes)
    handles = [receiver.irecv(str(key)) for key in range(40)]
    for key in range(40):
        sender.send(str(key), 1)
    eventually(lambda: all(handle.done() for handle in handles))
    fail(receiver)
    eventually(lambda: not core(sender).peers and len(core(sender).outboxes) == 2)
    with pytest.raises(tl.PeerLost) as lost:
        sender.send("0", 2)
    assert lost.value.messages == [2]
    with pytest.raises(tl.PeerLost, match=r"39 message\(s\)"):
        sender.close()


def end_of(receiver):
    with pytest.raises(tl.PeerLost) as lost:
        while True:
            receiver.recv("k", timeout=1)
    return lost.value.peer, lost.value.clean


@pytest.mark.parametrize("dies_first", [False, True])
def test_an_end_is_not_clean_if_a_sender_has_died(join, dies_first):
    receiver, dead, fine = join(), join("dead"), join("fine")
    for sender in (dead, fine):
        sender.send("k", 1), receiver.recv("k")
    for end in [lambda: fail(dead), fine.close][:: 1 if dies_first else -1]:
        end()
    assert end_of(receiver) == ("dead", False)
    with pytest.raises(tl.LinkTimeout):
        receiver.recv("k", timeout=0.1)


def test_the_clean_end_of_a_replacement_follows_the_death(join):
    receiver, dead = join(), join("dead")
    dead.send("k", 1), receiver.recv("k")
    fail(dead)
    eventually(lambda: not core(receiver).peers)
    with join("successor") as successor:
        successor.send("k", 2)
    assert [end_of(receiver), end_of(receiver)] == [("dead", False), ("successor", True)]


def test_a_sender_that_died_before_the_key_had_a_receiver_counts_too(join):
    fine, dead = join("fine", elastic=True), join("dead")
    dead.send("k", 1)
    fail(dead)
    receiver = join()
    waiting = in_background(end_of, receiver)
    fine.send("k", 2)
    fine.close()
    assert waiting.result() == ("dead", False)


def test_a_pass_over_some_inputs_fails_the_token_that_it_leaves_out(pair):
    a, b = pair
    first, second = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    token = a.send("h", first * 2)
    (b.recv("h") * second).sum().backward(inputs=[second])
    with pytest.raises(tl.GradientError, match="inputs="):
        token.backward(inputs=[first])


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 20))), st.sets(st.integers(0, 20)))
def test_ranges_behave_as_a_sorted_set(changes, others):
    ranges, plain = Ranges(), set()
    for is_added, number in changes:
        for each in (ranges, plain):
            each.add(number) if is_added else each.discard(number)
    assert ranges == sorted(plain) == [ranges[place - len(plain)] for place in range(len(plain))] == ranges[:]
    assert list(reversed(ranges)) == sorted(plain, reverse=True) and bool(ranges) == bool(plain)
    assert (ranges | Ranges(others), ranges - Ranges(others)) == (sorted(plain | others), sorted(plain - others))
    assert all((number in ranges) == (number in plain) for number in range(-1, 22))
    assert len(ranges._bounds) == 2 * sum(number + 1 not in plain for number in plain)


def test_a_close_right_after_a_backward_pass_hears_of_the_gradient(join, route):
    receiver = join(transport=route)
    for key in map(str, range(10)):
        sender = join(transport=route)
        sender.send(key, torch.ones(1 << 18, requires_grad=True))
        loss = receiver.recv(key).sum()
        eventually(lambda: not core(sender).outboxes[key].unread)  # noqa: B023
        loss.backward()
        with pytest.raises(tl.GradientError, match="is lost"):
            sender.close()


@pytest.mark.parametrize("shared", [False, True])
def test_a_close_right_after_a_death_hears_of_it(join, spawn, route, shared):
    sender, doomed = join(transport=route), spawn("doomed", transport=route)
    for number in range(4):
        sender.send("k", number)
    for _ in range(4 if shared else 1):
        doomed.call("recv", "k", shared=shared)
    eventually(lambda: core(sender).outboxes["k"].unread == (0 if shared else 3))
    doomed.call("send", "all are held", None), sender.recv("all are held")
    with locked(sender):  # so that its own thread does not notice first
        doomed.kill()
    with pytest.raises(tl.PeerLost) as lost:
        sender.close()
    assert lost.value.messages == range(1 if shared else 2, 5)


def test_a_close_goes_on_without_a_word_from_a_frozen_peer_that_holds_everything(join, spawn, monkeypatch):
    monkeypatch.setattr("tensorlink._runtime.leaving._FAREWELL", 0.1)
    sender, worker = join(peer_timeout=60), spawn("worker", peer_timeout=60)
    sender.send("k", 1), worker.call("recv", "k", shared=True)
    eventually(lambda: not core(sender).outboxes["k"].unread)
    worker.freeze()
    sender.close()


def test_blocked_sends_count_if_their_handles_were_dropped(join):
    sender, receiver = join(max_pending_bytes=0), join()
    sender.send("k", 0), receiver.recv("k")
    sender.send("k", 1)
    for number in range(5):
        sender.isend("k", number)
    kept = sender.isend("k", "raises by itself")
    fail(receiver)
    with pytest.raises(tl.PeerLost, match=r"6 message\(s\)") as lost:
        kept.wait()
    assert lost.value.messages == range(2, 8)
    sender.close()


@pytest.mark.parametrize("shared", [False, True])
def test_a_receive_of_a_manual_gradient_reports_the_loss_as_a_token_does(join, shared):
    sender, receiver = join(), join()
    sender.send("k", 0, grad="off"), receiver.recv("k", shared=shared)
    sender.send("k", torch.ones(1, requires_grad=True), grad="manual")
    if shared:
        receiver.recv("k", shared=True, grad="manual")
    fail(receiver)
    with pytest.raises(tl.PeerLost, match=r"1 message\(s\) sent on 'k'") as lost:
        sender.recv("k:grad")
    assert lost.value.messages == [2]
    if shared:
        with pytest.raises(tl.PeerLost) as lost:
            sender.close()
        assert lost.value.messages == [1]
    sender.close()


def test_the_report_of_a_lost_job_does_not_hide_the_death_of_another_sender(join):
    trainer, dead, worker, fine = join(), join("dead"), join("worker"), join("fine")
    trainer.send("jobs", 1), worker.recv("jobs", shared=True)
    for sender in (dead, worker, fine):
        sender.send("k", 1), trainer.recv("k")
    fail(dead), fail(worker)
    assert end_of(trainer) == ("worker", False)
    fine.close()
    assert not end_of(trainer)[1]


def test_a_close_hears_that_a_message_has_come_to_a_served_key(pair):
    sender, owner = pair
    sender.send("k", 0), owner.recv("k")
    sender.send("k", 1)
    listener = owner.listen("k")
    with pytest.raises(tl.KeyConflict, match=r"1 message\(s\) sent on 'k'.*'b' serves 'k'"):
        sender.close()
    assert listener.next(0) is None
