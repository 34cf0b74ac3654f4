"""Ranks that disagree, come late, leave or die. Each case has a group of its own, which it breaks."""

import logging
import os
import signal
import threading
import time
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel

import tensorlink as tl
from tensorlink.distributed import _client
from tensorlink.distributed._errors import GroupFailure, RankLost, RankMismatch
from tensorlink.distributed._mail import Mail

from ..support.helpers import eventually, in_background
from .ranks import on_ranks

ones = torch.ones

# What the last rank calls, what the others call, and how the error names the two.
DISAGREEMENTS = [
    (
        lambda g: dist.broadcast(ones(4), 0, g),
        lambda g: dist.all_reduce(ones(4), group=g),
        "broadcast(4 float32, src=0)",
        "all_reduce(SUM, 4 float32)",
    ),
    (
        lambda g: dist.all_reduce(ones(1 << 19), group=g),
        lambda g: dist.all_reduce(ones(1), group=g),
        "SUM, 524288 float32",
        "SUM, 1 float32",
    ),
    (
        lambda g: dist.all_reduce(ones(4).int(), group=g),
        lambda g: dist.all_reduce(ones(4), group=g),
        "4 int32",
        "4 float32",
    ),
    (lambda g: dist.all_reduce(ones(4), ReduceOp.MAX, g), lambda g: dist.all_reduce(ones(4), group=g), "(MAX", "(SUM"),
    (lambda g: dist.broadcast(ones(4), 1, g), lambda g: dist.broadcast(ones(4), 0, g), "src=1", "src=0"),
    (
        lambda g: dist.barrier(g, async_op=True).wait(),
        lambda g: dist.all_gather_object([0] * g.size(), 0, g),
        "barrier()",
        "all_gather(1 int64)",
    ),
    (
        lambda g: dist.all_to_all_single(ones(2 * g.size()), ones(g.size()), group=g),
        lambda g: dist.all_to_all_single(ones(g.size()), ones(g.size()), group=g),
        "output sizes [2, 2",
        "input sizes [1, 1",
    ),
]


def disagreeing(rank):
    for size in (2, 3):
        for odd_call, usual_call, *names in DISAGREEMENTS:
            group = dist.new_group(range(size))
            if rank < size:
                for call in (odd_call if rank == size - 1 else usual_call), dist.barrier:  # and it stays broken
                    with pytest.raises(
                        tl.MismatchError, match=f"collective 1, rank . .* rank {size - 1} called"
                    ) as caught:
                        call(group)
                    assert isinstance(caught.value, RuntimeError) and all(each in str(caught.value) for each in names)
    if rank == 0:
        dist.send(ones(3), 1)
    if rank == 1:
        with pytest.raises(tl.MismatchError, match=r"recv\(2 float32, src=0.* rank 0 called send\(3 float32, dst=1"):
            dist.recv(torch.zeros(2), 0)
        dist.recv(tensor := torch.zeros(3), 0)
        assert tensor.all()
    dist.barrier()


def test_ranks_that_disagree_all_hear_of_both_calls():
    on_ranks(3, disagreeing)


def test_a_loss_that_quotes_a_farewell_stands_for_the_failure_in_it():
    failure = GroupFailure(RankMismatch, "rank1", "rank 0 called this, but rank 2 called that")
    loss = tl.PeerLost(f"no sender of 'k' is left: 'rank1' {failure.farewell}", "rank1")
    assert GroupFailure.behind(loss) == failure
    assert GroupFailure.behind(tl.PeerLost("'rank1' died", "rank1")) == (RankLost, "rank1", "'rank1' died")


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def late(rank):
    group, other = dist.new_group(), dist.new_group([1, 3])
    logging.getLogger("tensorlink").addHandler(log := Lines())
    _client.WARN_AFTER = 0.1
    work = dist.all_reduce(ones(1), group=group, async_op=True) if rank in (0, 2) else None
    if rank == 0:
        call = "all_reduce(SUM, 1 float32), collective 1 of group 1"
        eventually(lambda: any(f"waited 0.1 s in {call}: " in line and "not arrived" in line for line in log.lines))
        # That warning may have come before the others began to wait.
        text = "ranks 1, 3 have not arrived. Rank 1 is waiting in barrier(), collective 1 of group 2."
        eventually(lambda: text in group._client._explain(_client.LongWait(call, [1], 0, True), ""))
        dist.send(ones(1), 3)
    if rank == 3:
        dist.recv(ones(1), 0)
    if rank in (1, 3):
        dist.barrier(other)
        work = dist.all_reduce(ones(1), group=group, async_op=True)
    work.wait()

    if rank == 0:
        pending = dist.irecv(tensor := torch.zeros(1), 1, group)
        with pytest.raises(
            tl.LinkTimeout, match=r"recv\(1 float32, src=1, tag=0\) in group 1 .* rank 1 has not arrived"
        ):
            pending.wait(timedelta(seconds=0.1))
    dist.barrier()
    if rank == 1:
        dist.send(ones(1), 0, group)
    assert rank or (pending.wait() and tensor == 1)

    if rank == 3:
        dist.barrier()
    with pytest.raises(tl.LinkTimeout, match=r"rank 0 timed out after 0.5 s, and ranks? [\d, ]*3 ha\w+ not arrived"):
        dist.monitored_barrier(group, timedelta(seconds=30 if rank else 0.5))
    if rank != 3:
        dist.barrier()


@pytest.mark.slow
def test_a_wait_names_the_ranks_that_have_not_arrived():
    on_ranks(4, late)


def dying(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=dist.new_group())
    survivors = dist.new_group([0, 1, 2])
    receive = in_background(dist.recv, ones(1), 1, dist.new_group())
    dist.barrier()
    if rank == 3:
        dist.recv(ones(1), 0)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 0:
        work = dist.all_reduce(ones(1), async_op=True)  # which waits for rank 1, and that is alive
        future = work.get_future()
        dist.send(ones(1), 3)
        with pytest.raises(RuntimeError, match="'rank3'"):
            future.wait()
        assert work.is_completed() and not work.is_success()
    dist.barrier(survivors)
    for call in (dist.barrier, receive.result, lambda: dist.send(ones(1), 3)):
        with pytest.raises(tl.PeerLost, match="'rank3'") as caught:
            call()
        assert caught.value.peer == "rank3" and not caught.value.clean
    with pytest.raises(RuntimeError, match="'rank3'"):
        model(ones(2)).sum().backward()
    with pytest.raises(tl.PeerLost, match="'rank3'"):
        dist.new_group()
    dist.barrier(survivors)
    dist.barrier(aborted := dist.new_group([0, 1, 2]))
    dist.barrier(survivors)
    if rank == 0:
        aborted.abort()
    else:
        with pytest.raises(tl.PeerLost, match="'rank0' aborted the group"):
            dist.barrier(aborted)
    dist.barrier(survivors)
    dist.destroy_process_group()


def test_a_death_raises_on_the_others_and_spares_their_other_groups():
    on_ranks(4, dying, codes=[0, 0, 0, -signal.SIGKILL])


def leaving(rank):
    linked, unlinked = dist.new_group(), dist.new_group()
    dist.barrier(linked)
    if rank == 2:
        dist.send(ones(1), 0, linked)
        return
    for group in (linked, unlinked):
        if rank == 0 and group is linked:
            assert dist.recv(ones(1), 2, group) == 2
        for call in (lambda g: dist.recv(ones(1), 2, g)), (lambda g: dist.send(ones(1), 2, g)):
            with pytest.raises(tl.PeerLost, match="rank 2 has left the group") as caught:
                call(group)
            assert caught.value.clean
        dist.send(ones(1), 1 - rank, group)
        dist.recv(ones(1), 1 - rank, group)
        dist.send(ones(1), 1 - rank)
        dist.recv(ones(1), 1 - rank)
        with pytest.raises(tl.PeerLost, match="rank 2 has left the group"):
            dist.all_reduce(ones(1), group=group)


def test_a_rank_that_has_ended_fails_only_the_calls_that_need_it():
    on_ranks(3, leaving)


def destroying_in_a_handler(rank):
    idle, busy = dist.new_group(), dist.new_group()
    try:
        raise EOFError("no more batches")
    except EOFError:
        if rank == 0:
            dist.broadcast(ones(1 << 20), 0, idle)
            dist.destroy_process_group(idle)
            dist.barrier(busy, async_op=True)  # which the others never call
            dist.destroy_process_group(busy)
    if rank:
        dist.broadcast(tensor := torch.zeros(1 << 20), 0, idle)
        assert tensor.all()
        with pytest.raises(tl.PeerLost, match="'rank0' failed with EOFError: no more batches"):
            dist.recv(ones(1), 0, busy)
        dist.send(ones(1), 3 - rank, idle)
        dist.recv(ones(1), 3 - rank, idle)


def test_destroying_a_group_in_an_except_block_breaks_it_only_if_calls_are_unfinished():
    on_ranks(3, destroying_in_a_handler)


def dropping(rank):
    groups = dist.new_group(), dist.new_group()
    for group in groups:
        dist.barrier(group)
        if rank == 0:
            dist.irecv(ones(1), 1, group)
            for _ in range(4):  # the last has no credit
                dist.isend(ones(9 << 20), 1, group)
    dist.all_gather_object(pids := [0, 0], os.getpid())
    if rank == 1:
        dist.destroy_process_group(groups[0])
        signal.pause()
    for group in groups:
        if group is groups[1]:
            os.kill(pids[1], signal.SIGKILL)
        eventually(group._client.has_news)
        time.sleep(0.2)  # in which the group's thread must not swallow the loss
        with pytest.raises(tl.PeerLost, match=r"rank ?1"):
            group.shutdown()


@pytest.mark.slow
def test_the_loss_of_a_send_whose_handle_was_dropped_is_raised_at_the_end():
    on_ranks(2, dropping, codes=[0, -signal.SIGKILL])


def raising(rank):
    if rank:
        dist.all_reduce(ones(1), group=dist.new_group(), async_op=True)  # which must not hold up its exit
        raise ZeroDivisionError("a bug")
    dist.new_group()
    with pytest.raises(tl.PeerLost, match="'rank1' failed with ZeroDivisionError: a bug"):
        dist.new_group()


def test_a_rank_that_raises_tells_the_others_why():
    on_ranks(2, raising, codes=[0, 1])


def test_a_group_that_ends_just_as_its_thread_goes_idle_does_not_hang():
    class StoppedAtClear(threading.Event):
        def clear(self):
            stopping.append(in_background(mail.stop))
            mail._is_stopped.wait()
            time.sleep(0.05)  # in which `stop` sets this event too
            super().clear()

    mail, stopping = Mail(Mock(ranks=[0], place=0, has_news=bool), "a group"), []
    mail._is_needed = StoppedAtClear()
    work = mail.receive(ones(1), 0, 0)
    mail.send(ones(1), 0, 0)
    assert work.wait()
    try:
        eventually(lambda: stopping)[0].result(5)
    finally:
        mail._is_needed.set()
