"""Every call gives what it gives under gloo."""

import itertools
import math
import os
import resource
import threading
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import tensorlink as tl

from ..support.helpers import eventually
from .ranks import on_ranks

FLOATING = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGRAL = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]
REDUCTIONS = [
    *itertools.product([ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX], FLOATING + INTEGRAL),
    *itertools.product([ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR], INTEGRAL),
    (ReduceOp.SUM, torch.complex64),
]


def values(shape, *seed, dtype=torch.float32):
    """So small that no order of sums or products rounds."""
    count, generator = math.prod(shape), torch.Generator().manual_seed(hash(seed) % 2**31)
    period = torch.randint(0, 3, (min(count, 1009),), generator=generator).to(dtype)  # which is quick to draw
    return period.repeat(count // 1009 + 1)[:count].view(shape)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def reductions(group, make, op, **options):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    everywhere, at_root, listed, single = make(0), make(1), make(2), make(3)
    root = dist.get_global_rank(group, size - 1)
    works = [
        dist.all_reduce(everywhere, op, group, **options),
        dist.reduce(at_root, root, op, group, **options),
    ]
    parts, whole = [make(4, each) for each in range(size)], make(5, times=size)
    if dist.get_backend(group) == "gloo" and op != ReduceOp.SUM:  # in torch 2.8 its reduce_scatter always adds
        for each in (*parts, whole):
            dist.all_reduce(each, op, group)
        listed, single = parts[rank], whole.chunk(size)[rank]
    else:
        works.append(dist.reduce_scatter(listed, parts, op, group, **options))
        works.append(dist.reduce_scatter_tensor(single, whole, op, group, **options))
    assert all(work.wait() for work in works if options)
    return [everywhere, listed, single] + [at_root] * (rank == size - 1)


def movements(group, make, **options):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    root, is_root = dist.get_global_rank(group, size // 2), rank == size // 2
    sent, scattered, whole, swapped = make(0), make(1), make(2, times=size), make(3, times=size)
    everywhere, at_root, parts = ([make(number, each) for each in range(size)] for number in (4, 5, 6))
    works = [
        dist.broadcast(sent, root, group, **options),
        dist.scatter(scattered, parts if is_root else None, root, group, **options),
        dist.gather(make(7), at_root if is_root else None, root, group, **options),
        dist.all_gather(everywhere, make(8), group, **options),
        dist.all_gather_into_tensor(whole, make(9), group, **options),
        dist.all_to_all_single(swapped, make(10, times=size), group=group, **options),
        dist.barrier(group, **options),
    ]
    assert all(work.wait() for work in reversed(works) if options)
    return [sent, scattered, whole, swapped, *everywhere, *at_root, *parts]


def compare(calls, ours, gloo, shape, dtype, *arguments, form=torch.clone, **options):
    def make(*seed, times=1):
        return values((times * shape[0], *shape[1:]), dist.get_rank(), *seed, dtype=dtype)

    expected = calls(gloo, make, *arguments)
    got = calls(ours, lambda *seed, **more: form(make(*seed, **more)), *arguments, **options)
    for mine, theirs in zip(got, expected, strict=True):
        theirs = theirs.view(torch.uint8) != 0 if dtype == torch.bool else theirs  # gloo's sum of two is 2
        assert torch.equal(mine, theirs), (calls.__name__, shape, dtype, arguments)


def uneven(group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    sent, expected = [(rank + 2 * each) % 3 for each in range(size)], [(each + 2 * rank) % 3 for each in range(size)]
    output = torch.empty(sum(expected), 2)
    dist.all_to_all_single(output, values((sum(sent), 2), rank), expected, sent, group)
    sparse = values((4, 3), rank).mul(rank % 2).to_sparse(1)
    dist.all_reduce(sparse, group=group)
    several = [values((each,), rank) for each in (1, 5)]
    dist.all_reduce_coalesced(several, ReduceOp.MAX, group)
    lists = [[torch.empty(1), torch.empty(5)] for _ in range(size)]
    dist.all_gather_coalesced(lists, [values((each,), rank) for each in (1, 5)], group)
    return [output, sparse.to_dense(), *several, *itertools.chain(*lists)]


def against_gloo(rank, sizes, every_dtype):
    warnings.simplefilter("ignore", FutureWarning)
    for size in sizes:
        members = list(range(dist.get_world_size()))[-size:]
        ours, gloo = (dist.new_group(members, backend=each) for each in ("tensorlink", "gloo"))
        if rank not in members:
            continue
        for op, dtype in REDUCTIONS if every_dtype else REDUCTIONS[::9]:
            if not dtype.is_complex:  # which gloo takes only in all_reduce
                compare(reductions, ours, gloo, (7,), dtype, op)
        for dtype in FLOATING + INTEGRAL if every_dtype else [torch.bfloat16]:
            compare(movements, ours, gloo, (7,), dtype)
        for shape, options in [
            ((0,), {}),
            ((3, 2), {"form": strided}),
            ((9001,), {"async_op": True}),
            ((300_001,), {}),
        ]:
            compare(reductions, ours, gloo, shape, torch.float32, ReduceOp.SUM, **options)
            compare(movements, ours, gloo, shape, torch.float32, **options)
        assert all(map(torch.equal, uneven(ours), uneven(gloo)))

        # Not every gloo has these.
        place, total = members.index(rank), sum(values((4,), each, 0) for each in members)
        dist.all_reduce(mean := values((4,), rank, 0), ReduceOp.AVG, ours)
        dist.all_reduce(turned := values((4,), rank, 0) * 1j, group=ours)
        assert torch.equal(mean, total / size) and torch.equal(turned, total * 1j)
        dist.all_gather(parts := [torch.empty(each) for each in range(size)], torch.full((place,), 1.0 * place), ours)
        assert [part.tolist() for part in parts] == [[each] * each for each in range(size)]
        dist.all_to_all(parts, [torch.full((place,), 1.0 * each) for each in range(size)], ours)
        assert [part.tolist() for part in parts] == [[place] * each for each in range(size)]


def test_collectives_on_one_two_and_three_ranks():
    on_ranks(3, against_gloo, [1, 2, 3], False)


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_every_reduction_and_dtype_on_up_to_five_ranks():
    on_ranks(5, against_gloo, [1, 2, 3, 5], True, limit=110)


def objects(rank):
    dist.all_gather_object(everywhere := [None] * 3, {"rank": rank})
    dist.gather_object("x" * rank, at_root := [None] * 3 if rank == 1 else None, dst=1)
    dist.broadcast_object_list(sent := [rank, {rank}], src=2)
    dist.scatter_object_list(part := [None], ["a", "bb", None], src=0)
    assert everywhere == [{"rank": each} for each in range(3)] and sent == [2, {2}]
    assert at_root in (None, ["", "x", "xx"]) and part == [["a", "bb", None][rank]]
    dist.send_object_list([rank], (rank + 1) % 3)
    assert dist.recv_object_list(got := [None], (rank - 1) % 3) == got[0]


def point_to_point(rank):
    after, before = (rank + 1) % 3, (rank - 1) % 3
    for tag in (1, 2, 2):
        dist.send(torch.full((2, 3), 10.0 * tag + rank), after, tag=tag)
    for tag, tensor in [(2, torch.empty(6)), (1, strided(torch.empty(3, 2))), (2, torch.empty(2, 3))]:
        assert dist.recv(tensor, before, tag=tag) == before and tensor.eq(10 * tag + before).all()

    operations = [dist.P2POp(dist.irecv, got := torch.ones(0), before), dist.P2POp(dist.isend, torch.ones(0), after)]
    assert all(work.wait() for work in dist.batch_isend_irecv(operations))
    dist.isend(torch.ones(1), rank).wait()
    assert dist.irecv(got := torch.zeros(1), rank).wait() and got == 1

    if rank == 0:
        first = dist.irecv(one := torch.empty(1))
        dist.barrier()
        source = dist.recv(other := torch.empty(1))
        assert first.is_completed() and other == source and one == first.source_rank() == 3 - source
    else:
        dist.barrier()
        dist.send(torch.tensor([1.0 * rank]), 0)
    dist.barrier()

    # Nobody waits for these, and they are more than a sender has credit for.
    places = [torch.zeros(9 << 20) for _ in range(3 * (rank == 1))]
    works = [dist.irecv(place, 0) for place in places]
    for _ in range(3 * (rank == 0)):
        dist.send(torch.ones(9 << 20), 1)
    dist.barrier()
    eventually(lambda: all(work.is_completed() for work in works))
    assert all(place.all() for place in places)


def far_ahead(rank):
    """Rank 1 reads past every block, since it is looking for another tag."""
    block, word, sent = torch.zeros(2 << 20), torch.zeros(1), 0
    stop = dist.irecv(word, 0, tag=1) if rank == 1 else None
    if rank == 0:
        with pytest.raises(tl.LinkTimeout):
            for sent in range(1, 40):
                (last := dist.isend(block.fill_(sent), 1)).wait(timedelta(seconds=0.5))
        dist.send(word.fill_(sent), 1, tag=1)  # which still gets through
    dist.barrier()
    if rank == 1:
        assert stop.wait()
        for number in range(1, int(word) + 1):
            assert dist.recv(block, 0) == 0 and block[-1] == number
    assert rank or last.wait()
    dist.barrier()
    if rank < 2:  # and sends no longer wait
        dist.send(block, 1 - rank)
        dist.recv(block, 1 - rank)


def in_a_forked_child(rank):
    if not (child := os.fork()):
        code = 1
        try:
            dist.destroy_process_group()
            code = 0
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()


def with_few_descriptors(rank):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 5, most))
    dist.barrier(dist.new_group())


def handles(rank):
    """Rank 0 goes on while its collectives wait for the others."""
    tensor = torch.ones(2)
    if rank:
        dist.recv(torch.empty(1), 0)
    first, second = (dist.all_reduce(tensor, async_op=True) for _ in range(2))
    if rank == 0:
        with pytest.raises(tl.LinkTimeout, match="goes on"):
            second.wait(timedelta(seconds=0.01))
        assert not first.is_completed()
        for peer in (1, 2):
            dist.send(torch.ones(1), peer)
    assert second.get_future().wait()[0] is tensor and first.is_completed() and tensor.tolist() == [9, 9]

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    assert dist.all_reduce(tensor, async_op=True).get_future().then(again).wait()[0].tolist() == [81, 81]
    group = dist.group.WORLD  # and torch's overloads
    tensor = torch.tensor(rank)
    assert group.broadcast(tensor, 2).wait() and group.allreduce(tensor, ReduceOp.MAX).wait()
    assert group.reduce(tensor, 0, ReduceOp.SUM).wait() and tensor == (2 if rank else 6)
    dist.monitored_barrier(timeout=timedelta(seconds=30), wait_all_ranks=True)


def unseen_by_autograd(rank):
    weight = torch.nn.Parameter(torch.zeros(2))
    dist.all_reduce(weight)
    dist.broadcast((saved := weight.exp()), 0)
    saved.sum().backward()
    with torch.inference_mode():
        frozen = torch.ones(2)
    dist.all_reduce(frozen, async_op=True).wait()
    with torch.device("meta"):
        dist.all_reduce(torch.ones(2))
        dist.all_reduce(frozen)
        dist.all_to_all_single(frozen[:0], frozen[:0])
    assert frozen.tolist() == [9, 9] and weight.grad.tolist() == [1, 1]


def bad_arguments(rank):
    one, two = torch.ones(1), torch.ones(2)
    for call, text in [
        (lambda: dist.all_reduce(one, ReduceOp.BAND), "Cannot use ReduceOp.BAND with non-integral dtype"),
        (lambda: dist.all_reduce(one.int(), ReduceOp.AVG), "Cannot use ReduceOp.AVG with dtype torch.int32"),
        (lambda: dist.all_reduce(one.to_sparse(), ReduceOp.MAX), "unsupported reduction operation"),
        (lambda: dist.broadcast(one.to_sparse(), 0), "only all_reduce takes sparse"),
        (lambda: dist.broadcast(one, 3), "invalid root rank: 3"),
        (lambda: dist.all_gather([one], one), "expected length 3"),
        (lambda: dist.all_gather([two] * 3, one), "invalid tensor size"),
        (lambda: dist.all_gather_into_tensor(two, one), "world_size times"),
        (lambda: dist.all_gather_into_tensor(torch.ones(3).double(), one), "invalid tensor type"),
        (lambda: dist.reduce_scatter_tensor(one, two), "world_size times"),
        (lambda: dist.gather(one, [one, one, two], rank), "invalid tensor size at index 2"),
        (lambda: dist.scatter(one, [one], rank), "expected length 3"),
        (lambda: dist.all_to_all_single(two, two), "does not divide equally"),
        (lambda: dist.all_to_all_single(two, two, [1, 1], [1, 1]), "Number of tensor splits"),
        (lambda: dist.all_to_all_single(two, two, [1, 1, 1], [1, 1, 0]), "Split sizes doesn't match"),
        (lambda: dist.group.WORLD.send([one], 3, 0), "invalid peer rank"),
        (lambda: dist.isend(one, 0, tag=-1), "Tag must be nonnegative"),
        (lambda: dist.all_reduce(one.as_subclass(OnGpu)), "use torch's NCCL backend"),
        (lambda: torch.fx.experimental.proxy_tensor.make_fx(lambda x: dist.all_reduce(x))(one), "functional collect"),
    ]:
        with pytest.raises(RuntimeError, match=text):
            call()
    with pytest.raises(RuntimeError, match="expected 1 elements, got 2"):
        dist.all_to_all_single(two, one, group=dist.new_subgroups(1)[0])
    with pytest.raises(ValueError, match="no other backend"):
        dist.new_group(backend="cpu:tensorlink,cuda:nccl")
    dist.all_reduce(one)
    assert one == 3


class OnGpu(torch.Tensor):
    is_cpu = False


def same_bits(rank):
    tensors = [torch.randn(size, generator=torch.Generator().manual_seed(rank)) for size in (100, 100_000) * 2]
    for index, tensor in enumerate(tensors):
        dist.all_reduce(tensor, group=dist.new_group() if index == 2 else None)
    assert torch.equal(tensors[0], tensors[2]) and torch.equal(tensors[1], tensors[3])
    dist.all_gather_object(everywhere := [None] * 3, [each.numpy().tobytes() for each in tensors])
    assert everywhere[0] == everywhere[1] == everywhere[2]


def leaving(rank):
    last = dist.all_reduce(tensor := torch.ones(1), async_op=True)
    group = dist.group.WORLD
    dist.destroy_process_group()
    assert last.is_completed() and tensor == 3
    assert not [each for each in threading.enumerate() if each.name.startswith("tensorlink-")]
    with pytest.raises(RuntimeError, match="the default group has been destroyed"):
        group.barrier()


def everything_else(rank):
    for part in (objects, point_to_point, far_ahead, in_a_forked_child, with_few_descriptors, handles):
        part(rank)
    for part in (unseen_by_autograd, bad_arguments, same_bits, leaving):
        part(rank)


def test_objects_sends_handles_and_bad_arguments():
    on_ranks(3, everything_else)
