"""`recv(shared=True, ack=True)` and `ack`."""

import asyncio
import contextlib
import random
import time

import pytest
import torch

import tensorlink as tl

from ..support.helpers import eventually, fail, in_background
from ..support.insides import core


def take(client, **options):
    return client.recv("jobs", shared=True, ack=True, **options)


def assert_no_job_for(client):
    with pytest.raises(tl.LinkTimeout):
        take(client, timeout=0.2)


@pytest.mark.parametrize("end", [tl.GroupClient.close, fail])
def test_a_job_goes_to_another_worker_unless_it_was_acknowledged(join, transport, end):
    sender, first, second = (join(transport=transport) for _ in range(3))
    for number in range(3):
        sender.send("jobs", torch.full((20_000,), number))
    assert take(first)[0] == 0 and first.ack("jobs") == 1
    take(first).zero_()
    end(first)
    assert sorted(int(take(second).min()) for _ in range(2)) == [1, 2]
    assert (second.ack("jobs"), second.ack("jobs")) == (2, 0)
    sender.close()


def test_close_waits_for_the_acknowledgements_and_for_a_replacement(join):
    sender, first = join(), join("first")
    sender.send("jobs", 1)
    take(first)
    closing = in_background(sender.close)
    time.sleep(0.1)
    fail(first)
    with pytest.raises(TimeoutError):
        closing.result(0.8)
    second = join()
    assert take(second) == 1 and not closing.done()
    second.ack("jobs")
    closing.result()


def test_a_close_that_runs_out_says_who_has_not_acknowledged(join):
    sender, worker = join(), join("worker")
    sender.send("jobs", 1)
    take(worker)
    with pytest.raises(tl.LinkTimeout, match=r"'jobs', 1 in all.*'worker'.*has not called ack\(\)"):
        sender.close(timeout=0.2)


def test_a_job_that_has_outlived_three_workers_is_reported(join):
    sender = join(elastic=True)
    sender.send("jobs", "fine"), sender.send("jobs", "poison")
    survivor = join(elastic=True)
    assert take(survivor) == "fine" and survivor.ack("jobs")
    for end in (fail, fail, tl.GroupClient.close):
        worker = join(elastic=True)
        assert take(worker) == "poison"
        end(worker)
    assert_no_job_for(survivor)
    with pytest.raises(tl.PeerLost, match=r"no\. 2,") as lost:
        sender.send("jobs", "next")
    assert lost.value.messages == [2] and not lost.value.clean
    sender.close()


def test_workers_that_close_before_they_take_a_job_do_not_count(join):
    sender = join()
    sender.send("jobs", 1)
    for _ in range(4):
        with join() as worker:
            handle = tl.wait_any([worker.irecv("jobs", shared=True, ack=True)])
    assert handle.done() and take(last := join()) == 1 and last.ack("jobs")
    sender.close()


def test_each_thread_and_task_acknowledges_its_own(join):
    sender, worker, other = join(), join(), join()
    for number in range(4):
        sender.send("jobs", number)

    async def work(acknowledges):
        await asyncio.wait_for(worker.irecv("jobs", shared=True, ack=True), 10)
        return worker.ack("jobs") if acknowledges else 0

    assert in_background(take, worker).result() == 0
    assert (asyncio.run(work(False)), asyncio.run(work(True))) == (0, 1)
    assert tl.RemoteRecv("jobs", worker, shared=True, ack=True)() == 3 and worker.ack("jobs") == 1
    worker.close()
    assert [take(other), take(other)] == [0, 1]


@pytest.mark.parametrize("grad", ["auto", "manual"])
@pytest.mark.parametrize("first_does", ["nothing", "drop", "backward"])
def test_a_job_that_is_done_again_gives_one_gradient(join, grad, first_does):
    sender, first, second = join(), join(), join()
    x = torch.ones(2, requires_grad=True)
    token, value = sender.send("jobs", x, grad=grad), take(first)
    if first_does == "backward":
        value.sum().backward()
    elif first_does == "drop":
        del value
        time.sleep(0.1)
    first.close()
    take(second).sum().backward()
    second.ack("jobs")
    x.backward(sender.recv("jobs:grad")) if grad == "manual" else token.backward()
    assert x.grad.tolist() == [1, 1]
    sender.close()


def test_a_value_that_was_dropped_fails_its_token_once_the_job_is_acknowledged(pair):
    sender, worker = pair
    token = sender.send("jobs", torch.ones(1, requires_grad=True))
    take(worker)
    worker.ack("jobs")
    with pytest.raises(tl.GradientError, match="dropped the value"):
        token.backward()


@pytest.mark.slow
def test_a_job_whose_result_died_with_its_worker_is_done_again(join, spawn):
    sender, doomed, survivor = join(elastic=True), spawn("doomed"), join(elastic=True)
    sender.send("jobs", 1)
    doomed.call(take), doomed.call("send", "results", 1), doomed.call("ack", "jobs")
    eventually(lambda: not core(sender).outboxes["jobs"].unread)
    doomed.kill()
    assert take(survivor) == 1


def test_a_job_whose_result_has_reached_a_third_party_is_forgotten(join):
    sender, worker, collector = join(), join(), join()
    sender.send("jobs", 1)
    take(worker), worker.send("results", 1), worker.ack("jobs")
    assert collector.recv("results") == 1
    eventually(core(sender).outboxes["jobs"].is_idle)


@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_a_job_whose_result_was_in_transit_is_done_again_whatever_the_limit(join, spawn, limit, monkeypatch):
    monkeypatch.setattr("tensorlink._client.HASTY_FLUSH", 0.2)  # which the worker waits out
    sender, worker, collector = join(max_pending_bytes=limit), join(), spawn("collector")
    worker.send("results", 0), collector.call("recv", "results")
    collector.freeze()
    sender.send("jobs", 1)
    take(worker), worker.send("results", 1), worker.ack("jobs")
    fail(worker)
    assert take(last := join(elastic=True), timeout=5) == 1 and last.ack("jobs")
    sender.close()


def test_results_that_nobody_takes_yet_hold_up_neither_send_nor_close(join):
    sender, worker = join(max_pending_bytes=0), join()

    def work():
        for _ in range(5):
            worker.send("results", take(worker))
            worker.ack("jobs")

    working = in_background(work)
    for number in range(5):
        sender.send("jobs", number)
    sender.close()
    working.result()
    assert [worker.recv("results") for _ in range(5)] == list(range(5))


@pytest.mark.parametrize("ack", [False, True])
def test_the_receive_that_takes_a_job_decides_and_not_the_one_that_asked(join, ack):
    sender, worker, other = join(elastic=True), join(), join(elastic=True)
    sender.send("jobs", 1)
    asking = tl.wait_any([worker.irecv("jobs", shared=True, ack=not ack)])
    taking = worker.irecv("jobs", shared=True, ack=ack)
    assert asking.cancel() and taking.wait() == 1
    fail(worker)
    if ack:
        assert take(other) == 1
    else:
        assert_no_job_for(other)
        with pytest.raises(tl.PeerLost, match="may have died"):
            sender.close()


def test_a_job_that_fails_a_check_is_not_taken(join):
    sender, worker, other = join(), join(), join()
    sender.send("jobs", torch.ones(2))
    with pytest.raises(tl.MismatchError):
        take(worker, shape=(3,))
    assert worker.ack("jobs") == 0 and take(other).shape == (2,)


def test_ack_needs_a_shared_key(join):
    with pytest.raises(ValueError, match="shared=True"):
        join().recv("jobs", ack=True)


def work_for_ever(client):
    while True:
        job = take(client)
        time.sleep(0.002)
        client.send("results", job)
        client.ack("jobs")


@pytest.mark.slow
@pytest.mark.both_paths
def test_with_workers_killed_at_random_every_job_is_done(join, spawn, route):
    sender, pick = join(elastic=True, transport=route), random.Random(0)
    workers, done = [], set()
    for number in range(300):
        sender.send("jobs", number)
    for life in range(8):
        workers.append(spawn(f"worker{life}", elastic=True, transport=route))
        workers[-1].start(work_for_ever)
        if len(workers) == 3:
            workers.pop(pick.randrange(3)).kill()
        goal = 300 if life == 7 else len(done) + 20
        while len(done) < goal:
            with contextlib.suppress(tl.PeerLost):  # for a moment, no sender of results may be left
                done.add(sender.recv("results"))
    with contextlib.suppress(tl.TensorlinkWarning):  # a result may have come twice
        sender.close()
    assert done == set(range(300))


@pytest.mark.parametrize("acknowledges", [False, True])
def test_a_failed_backward_pass_fails_the_token_only_if_the_job_is_acknowledged(join, acknowledges):
    sender, first, second = join(), join(), join()
    x = torch.ones(2, requires_grad=True)
    token, value = sender.send("jobs", x), take(first)
    value.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        first.backward(value.sum())
    first.backward()  # the next step's
    if acknowledges:
        first.ack("jobs")
        with pytest.raises(tl.PeerLost, match="ZeroDivisionError"):
            token.backward()
    else:
        fail(first)
        take(second).sum().backward()
        token.backward()
        assert x.grad.tolist() == [1, 1]
