"""`recv(shared=True)`."""

import asyncio
import contextlib
import gc
import itertools
import time

import numpy as np
import pytest
import torch

import tensorlink as tl
from tensorlink._cli.status import render_status

from ..support.helpers import eventually, fail, in_background
from ..support.insides import core, locked


def job(number):
    return torch.full((20_000,), float(number))


def take(client):
    value = client.recv("jobs", shared=True)
    assert value.min() == value.max()
    return int(value[0])


def drain(client):
    """Until the senders have closed."""
    taken = []
    with pytest.raises(tl.PeerLost) as lost:
        while True:
            taken.append(take(client))
    assert lost.value.clean
    return taken


def test_each_message_goes_to_exactly_one_worker(join, transport):
    senders, workers = ([join(transport=transport) for _ in range(count)] for count in (2, 3))
    for worker, sender in itertools.product(workers, senders):  # so that they all know each other
        sender.send("jobs", job(-1))
        assert take(worker) == -1
    shares = [in_background(drain, worker) for worker in workers]
    for number in range(200):
        senders[number % 2].send("jobs", job(number))
    for sender in senders:
        sender.close()
    assert sorted(itertools.chain(*(share.result() for share in shares))) == list(range(200))


def test_a_worker_that_is_busy_or_stuck_is_given_nothing(join, transport):
    sender, busy, stuck, quick = (join(transport=transport) for _ in range(4))
    for worker in (busy, stuck):
        sender.send("jobs", job(0))
        assert take(worker) == 0
    waiting = stuck.irecv("jobs", shared=True)
    eventually(lambda: len(core(sender)._outboxes.boxes["jobs"].idle_workers) == 1)
    with locked(stuck):
        for number in range(1, 10):
            sender.send("jobs", job(number))
        assert [take(quick) for _ in range(9)] == list(range(1, 10))
    assert waiting.cancel()


def test_a_stuck_sender_does_not_keep_a_worker_from_the_others(join):
    stuck, sender, worker = join(), join(), join()
    stuck.send("jobs", job(0))
    assert take(worker) == 0
    with locked(stuck):
        sender.send("jobs", job(1))
        assert take(worker) == 1


def test_a_poll_finds_a_message(pair, monkeypatch):
    monkeypatch.setattr("tensorlink._core.many.workers.POLL_SECONDS", 20)  # for a busy machine
    sender, worker = pair
    sender.send("jobs", 1)
    sender.send("jobs", 2)
    sender.members()
    assert [worker.recv("jobs", shared=True, timeout=0) for _ in range(2)] == [1, 2]
    with pytest.raises(tl.LinkTimeout):
        worker.recv("jobs", shared=True, timeout=0)


def test_gradients_return_to_the_right_sends(join, transport):
    sender, *workers = (join(transport=transport) for _ in range(3))
    inputs = [torch.full((3,), float(number), requires_grad=True) for number in range(4)]
    tokens = [sender.send("jobs", x) for x in inputs]
    values = [worker.recv("jobs", shared=True) for worker in workers * 2]
    for value in reversed(values):
        value.square().sum().backward()
    sender.backward(*tokens)
    assert all(torch.equal(x.grad, 2 * x.detach()) for x in inputs)


@pytest.mark.parametrize("ending", ["cancel", "close", "failure", "mismatch"])
def test_a_message_that_a_worker_did_not_read_goes_to_another(join, transport, ending):
    sender, first, second = (join(transport=transport) for _ in range(3))
    x = job(7).requires_grad_()
    token = sender.send("jobs", x)
    handle = tl.wait_any([first.irecv("jobs", shared=True, shape=(1,))])
    if ending == "cancel":
        assert handle.cancel()
    elif ending == "mismatch":
        with pytest.raises(tl.MismatchError):
            handle.wait()
    else:
        with contextlib.suppress(ZeroDivisionError), first:
            assert ending == "close" or 1 / 0
    del handle
    gc.collect()  # whatever the first worker gives back to the system must not be this message's memory
    value = second.recv("jobs", shared=True)
    assert torch.equal(value, job(7))
    value.sum().backward()
    token.backward()
    assert torch.equal(x.grad, job(1))
    sender.close()


def test_the_jobs_that_a_dead_worker_took_are_reported_and_the_others_go_on(join, spawn, route, caplog):
    sender, survivor, doomed = join(transport=route), join(transport=route), spawn("doomed", transport=route)
    for number in range(1, 6):
        sender.send("jobs", job(number))
    assert [doomed.call(take), take(survivor), doomed.call(take)] == [1, 2, 3]
    doomed.kill()
    assert [take(survivor), take(survivor)] == [4, 5]
    eventually(lambda: "may have died with a worker" in caplog.text)
    report = r"2 message\(s\) sent on 'jobs' .* \(no. 1, 3, counting from 1\): 'doomed' died"
    with pytest.raises(tl.PeerLost, match=report) as lost:
        sender.send("jobs", job(6))
    assert lost.value.messages == [1, 3]
    assert [number in lost.value.messages for number in np.arange(1, 4)] == [True, False, True]
    sender.send("jobs", job(7))
    assert take(survivor) == 7
    sender.close()


def test_every_job_of_many_tasks_is_reported(join):
    sender, worker = join(), join()
    for number in range(400):
        sender.send("jobs", number)

    async def take_one():
        await worker.irecv("jobs", shared=True)

    async def take_all():
        await asyncio.gather(*(take_one() for _ in range(400)))

    fail(worker, lambda: asyncio.run(take_all()))
    eventually(lambda: not core(sender).peers)
    with pytest.raises(tl.PeerLost, match=r"400 message\(s\) sent on 'jobs' .*no. 1 to 400") as lost:
        sender.close()
    assert lost.value.messages == range(1, 401) and not lost.value.clean


def test_a_gradient_answers_a_job_and_each_other_token_reports_its_own(join):
    sender, worker = join(), join()
    tokens = [sender.send("jobs", job(number).requires_grad_()) for number in range(3)]
    sender.send("jobs", job(3))
    values = [worker.recv("jobs", shared=True) for _ in range(4)]
    fail(worker, values[1].sum().backward)
    tokens[1].backward()
    for place in (2, 0):
        with pytest.raises(tl.PeerLost, match="no gradient will come") as lost:
            tokens[place].backward()
        assert lost.value.messages == [place + 1]
    with pytest.raises(tl.PeerLost) as lost:
        sender.send("jobs", 0)
    assert lost.value.messages == [4]
    sender.close()


@pytest.mark.parametrize("wait", ["recv", "await", "latest", "token", "send"])
@pytest.mark.parametrize("elastic", [False, True])
def test_a_lost_job_ends_the_waits_on_other_keys_once(join, wait, elastic):
    sender, worker, other = join(elastic=elastic, max_pending_bytes=0), join(), join()
    other.send("results", 0), other.publish("weights", 0), sender.recv("results"), sender.latest("weights")
    token, value = sender.send("h", torch.ones(1, requires_grad=True), timeout=0.05), other.recv("h")
    sender.send("h", "unread"), sender.send("jobs", job(1))
    fail(worker, lambda: take(worker))
    eventually(lambda: len(core(sender).peers) == 1)

    async def awaited():
        await sender.irecv("results", timeout=0.05)

    call = {
        "recv": lambda: sender.recv("results", timeout=0.05),
        "await": lambda: asyncio.run(awaited()),
        "latest": lambda: sender.latest("weights", timeout=0.05),
        "token": token.backward,
        "send": lambda: sender.send("h", "blocked", timeout=0.05),
    }[wait]
    if not elastic:
        with pytest.raises(tl.PeerLost, match="'jobs' may have died") as lost:
            call()
        assert lost.value.messages == [1] and not lost.value.clean
    with pytest.raises(tl.LinkTimeout):
        call()
    value.backward(), other.send("results", 1), sender.recv("results")  # so the gradient has come
    token.backward()
    with pytest.raises(tl.PeerLost) if elastic else contextlib.nullcontext():
        sender.close()


def test_a_shared_key_for_each_step_leaves_no_more_and_more_behind(join, monkeypatch):
    monkeypatch.setattr("tensorlink._core.many.dispatch.RECENT_KEYS", 4)
    sender, worker = join(), join()
    for step in range(30):
        sender.send(f"jobs/{step}", step)
        assert worker.recv(f"jobs/{step}", shared=True) == step
    (hands,) = core(sender)._many.dispatch._hands.values()
    eventually(lambda: not hands.offered and all(box.is_idle() for box in list(core(sender).outboxes.values())))
    assert len(hands.taken) == 4
    fail(worker)
    eventually(lambda: not core(sender).peers)
    with pytest.raises(tl.PeerLost, match=r"30 message\(s\)"):
        sender.close()


def test_a_worker_that_dies_before_it_has_had_a_job_costs_nothing(join, spawn):
    sender, survivor, doomed = join(), join(), spawn("doomed")
    sender.send("jobs", job(1))
    assert take(survivor) == 1
    doomed.start(take)
    eventually(lambda: core(sender)._outboxes.boxes["jobs"].idle_workers)
    doomed.freeze()
    sender.send("jobs", job(2))
    doomed.kill()
    assert take(survivor) == 2
    sender.close()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_job_that_fails_its_worker_is_raised_once_by_its_token_or_by_close(join, needs_gradient):
    sender = join(elastic=True)
    token = sender.send("jobs", torch.ones(1, requires_grad=needs_gradient))
    with pytest.raises(ZeroDivisionError), join("worker") as worker:
        value = worker.recv("jobs", shared=True)
        raise ZeroDivisionError(value)
    eventually(lambda: not core(sender).peers)
    with pytest.raises(tl.PeerLost, match="'worker' failed with ZeroDivisionError"):
        token.backward() if needs_gradient else sender.close()
    sender.close()


def test_a_death_does_not_fail_the_sends_that_wait_for_credit(join, spawn):
    sender, doomed = join(max_pending_bytes=0, elastic=True), spawn("doomed")
    handles = [sender.isend("jobs", job(number)) for number in range(4)]
    survivor = join()
    assert [take(survivor), doomed.call(take)] == [0, 1]
    doomed.kill()
    assert [take(survivor), take(survivor)] == [2, 3]
    for handle in handles:
        handle.wait()


def test_close_waits_until_every_message_has_a_worker(pair):
    sender, worker = pair
    sender.send("jobs", 1)
    sender.send("jobs", 2)
    first = worker.irecv("jobs", shared=True)
    closing = in_background(sender.close)
    tl.wait_any([first])
    time.sleep(0.1)
    assert not closing.done()
    second = worker.irecv("jobs", shared=True)
    closing.result()
    assert [first.wait(), second.wait()] == [1, 2]


def test_shared_and_sole_receivers_do_not_mix(join):
    worker, sole = join("worker"), join("sole")
    handles = worker.irecv("jobs", shared=True), sole.irecv("mail")
    worker.members()
    sole.members()
    with pytest.raises(tl.KeyConflict, match="'worker' already receives on 'jobs' with shared=True"):
        sole.recv("jobs")
    with pytest.raises(tl.KeyConflict, match="'sole' already receives on 'mail'"):
        worker.recv("mail", shared=True)
    with pytest.raises(tl.KeyConflict, match=r"already uses recv\(shared=True\) on 'jobs'"):
        worker.recv("jobs")
    with pytest.raises(ValueError, match="reserved"):
        worker.recv("jobs:grad", shared=True)
    handles[0].cancel()
    worker.send("jobs", 1)
    assert tl.RemoteRecv("jobs", sole, shared=True)() == 1


def test_status_shows_the_workers_and_the_backlog(join):
    sender, workers = join("sender"), [join("one"), join("two")]
    for number in range(5):
        sender.send("jobs", job(number))
    assert list(map(take, workers)) == [0, 1]
    eventually(lambda: sender.status()["groups"][0]["keys"][0]["unread_messages"] == 3)
    (key,) = sender.status()["groups"][0]["keys"]
    assert (key["receiver"], key["workers"], key["senders"]) == (None, ["one", "two"], ["sender"])
    assert "jobs (shared)  one, two  sender" in render_status(sender.status())


@pytest.mark.slow
def test_a_huge_message_is_intact_when_it_is_sent_again(join):
    sender, first, second = (join(transport="zmq") for _ in range(3))
    sender.send("jobs", torch.ones(65 << 20))
    tl.wait_any([first.irecv("jobs", shared=True)]).cancel()
    assert take(second) == 1
