"""The `ProcessGroup`: torch's methods under all their names, and a group's beginning and end."""

import atexit
import collections
import contextlib
import hashlib
import os
import resource
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._runtime.exit import failure_cause
from .._runtime.leaving import HASTY_FLUSH
from .._torch import span
from .._torch.process_groups import (
    PythonGroup,
    has_dispatch_modes,
    is_being_traced,
    let_graphs_wait,
    reach_python_groups,
    requested_backends,
)
from ._arguments import NCCL_ADVICE, WithoutData, check_rank, one, one_list, plain, seconds
from ._calls import Calls, TensorList
from ._client import RankClient
from ._errors import GroupFailure, RankFailed
from ._exchange import Collective, Exchange
from ._mail import Mail
from ._rendezvous import StoreRendezvous
from ._work import CollectiveQueue, Work

_NAME = "tensorlink"


class ProcessGroupTensorlink(PythonGroup):
    """Each group has a client of its own, so that a failure in one leaves the others as they are."""

    _rendezvous: StoreRendezvous | None = None
    _client: RankClient | None = None
    _mail: Mail | None = None
    _is_shut_down = False

    def __init__(self, store: Any, name: str, ranks: list[int], rank: int, timeout: timedelta) -> None:
        if (requested := requested_backends()) and requested != {"cpu": _NAME}:
            others = ",".join(map(":".join, requested.items()))
            raise ValueError(f"cannot make a group for {others!r}: it can have no other backend, and {NCCL_ADVICE}")
        super().__init__(rank, len(ranks))
        reach_python_groups()
        self._store, self._timeout = store, seconds(timeout, float("inf"))
        self._label = f"group {name}" if dist.is_initialized() else "the default group"
        self._times_made: collections.Counter[str] = collections.Counter()
        self._calls, self._pid = Calls(ranks, rank), os.getpid()
        if len(ranks) > 1:
            self._join(name, ranks, rank)
        is_on_one_host = self._client is None or self._client.is_on_one_host
        self._collectives = CollectiveQueue(Exchange(self._client, self._label), is_on_one_host)

    def getBackendName(self) -> str:
        return _NAME

    def get_group_store(self) -> Any:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = seconds(timeout, float("inf"))
        if self._client is not None:
            self._client.timeout = self._timeout

    def shutdown(self) -> None:
        """A correct program may be handling an exception, so that counts as a failure only if it has left work."""
        if not self._is_open():
            return
        has_work = self._collectives.unfinished or (self._mail is not None and self._mail.is_sending())
        cause = failure_cause(sys.exc_info()[1]) if has_work else None
        self._close(self._timeout if cause is None else HASTY_FLUSH, cause)

    def abort(self) -> None:
        if (client := self._client) is not None and self._is_open():
            client.give_up(GroupFailure(RankFailed, client.name, f"{client.name!r} aborted the group"))
        self._close(0, None)

    # In place of its options, a method may be given what they hold, as torch's overloads are.

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:
        if isinstance(opts, timedelta):
            opts, timeout = None, opts
        return self._start(opts, timeout, self._calls.barrier)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that have not arrived."""
        limit = None if timeout is None else max(timeout, timedelta.resolution)  # only here does 0 mean no time
        self.barrier(timeout=limit).wait()

    def allreduce(self, tensors: Any, opts: Any = None, timeout: timedelta | None = None, *, op: Any = None) -> Work:
        return self._start(opts, timeout, self._calls.all_reduce, one(tensors), _op(opts, op))

    def allreduce_coalesced(self, tensors: TensorList, opts: Any = None) -> Work:
        return self._start_each(opts, partial(self._calls.all_reduce, op=_op(opts)), tensors)

    def broadcast(self, tensors: Any, opts: Any = None, timeout: timedelta | None = None, *, root: int = 0) -> Work:
        return self._start(opts, timeout, self._calls.broadcast, one(tensors), _root(opts, root))

    def reduce(
        self, tensors: Any, opts: Any = None, op: Any = None, timeout: timedelta | None = None, *, root: int = 0
    ) -> Work:
        op = _op(None if isinstance(opts, int) else opts, op)
        return self._start(opts, timeout, self._calls.reduce, one(tensors), _root(opts, root), op)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: timedelta | None = None) -> Work:
        return self._start(opts, timeout, self._calls.all_gather, one_list(outputs), one(inputs))

    def allgather_coalesced(self, output_lists: Sequence[TensorList], inputs: TensorList, opts: Any = None) -> Work:
        if any(len(each) != len(inputs) for each in output_lists):
            raise RuntimeError(f"all_gather_coalesced: invalid output size: each list needs {len(inputs)} tensors")
        return self._start_each(opts, self._calls.all_gather, list(zip(*output_lists, strict=True)), inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._start(opts, None, self._calls.all_gather_single, output, input)

    def all_gather_single_coalesced(self, outputs: TensorList, inputs: TensorList, opts: Any = None) -> Work:
        return self._start_each(opts, self._calls.all_gather_single, outputs, inputs)

    def gather(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: timedelta | None = None, *, root: int = 0
    ) -> Work:
        return self._start(opts, timeout, self._calls.gather, one_list(outputs), one(inputs), _root(opts, root))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._start(opts, None, self._calls.gather_single, output, input, _root(opts, 0))

    def scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: timedelta | None = None, *, root: int = 0
    ) -> Work:
        return self._start(opts, timeout, self._calls.scatter, one(outputs), one_list(inputs), _root(opts, root))

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: timedelta | None = None, *, op: Any = None
    ) -> Work:
        return self._start(opts, timeout, self._calls.reduce_scatter, one(outputs), one_list(inputs), _op(opts, op))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._start(opts, None, self._calls.reduce_scatter_single, output, input, _op(opts))

    def reduce_scatter_single_coalesced(self, outputs: TensorList, inputs: TensorList, opts: Any = None) -> Work:
        return self._start_each(opts, partial(self._calls.reduce_scatter_single, op=_op(opts)), outputs, inputs)

    def alltoall(self, outputs: TensorList, inputs: TensorList, opts: Any = None) -> Work:
        return self._start(opts, None, self._calls.all_to_all, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        timeout: timedelta | None = None,
    ) -> Work:
        rows = output_split_sizes, input_split_sizes
        return self._start(opts, timeout, self._calls.all_to_all_single, output, input, *rows)

    # Their names before torch 2.13.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: TensorList, dstRank: int, tag: int) -> Work:
        return self._send_or_receive(Mail.send, one(tensors), dstRank, tag)

    def recv(self, tensors: TensorList, srcRank: int, tag: int) -> Work:
        return self._send_or_receive(Mail.receive, one(tensors), srcRank, tag)

    def recv_anysource(self, tensors: TensorList, tag: int) -> Work:
        return self._send_or_receive(Mail.receive, one(tensors), None, tag)

    def _start(self, opts: Any, timeout: timedelta | None, make: Callable[..., Collective], *arguments: Any) -> Work:
        if self._is_shut_down or has_dispatch_modes():
            self._check_usable()
        try:
            collective = make(*arguments)
        except WithoutData:
            return Work([])
        is_async = getattr(opts, "asyncOp", True)
        limit = seconds(getattr(opts, "timeout", timeout), self._timeout)
        with span("collective", collective.signature):
            work = self._collectives.start(collective, limit, is_async)
        if is_async:
            let_graphs_wait(work, collective.outputs)
        return work

    def _start_each(self, opts: Any, make: Callable[..., Collective], *lists: Sequence[Any]) -> Work:
        if len(set(map(len, lists))) > 1:
            raise RuntimeError(f"a coalesced collective needs as many outputs as inputs, not {[*map(len, lists)]}")
        return self._start(opts, None, lambda: self._calls.coalesced(list(map(make, *lists))))

    def _send_or_receive(self, start: Callable[..., Work], tensor: Tensor, peer: int | None, tag: int) -> Work:
        self._check_usable()
        if peer is not None:
            check_rank("send or recv", "peer", peer, self.size())
        if tag < 0:
            raise RuntimeError("Tag must be nonnegative")
        if self._mail is None:
            raise RuntimeError(f"{self._label} has only one rank, so there is no peer for a send or a recv")
        try:
            tensor = plain(tensor)
        except WithoutData:
            return Work([])
        work = start(self._mail, tensor, peer, int(tag))
        let_graphs_wait(work, [tensor])
        return work

    def _check_usable(self) -> None:
        if self._is_shut_down:
            raise RuntimeError(f"{self._label} has been destroyed")
        if is_being_traced():
            raise RuntimeError("make_fx cannot record this call: use torch.distributed's functional collectives")

    def _join(self, name: str, ranks: list[int], rank: int) -> None:
        _allow_more_descriptors()
        world = dist.group.WORLD
        try:
            if isinstance(world, ProcessGroupTensorlink) and world._rendezvous is not None:
                # torch may give a group the name of one that has gone, or of one among other ranks.
                name = f"{name}-{hashlib.sha256(str(ranks).encode()).hexdigest()[:8]}"
                world._times_made[name] += 1
                name = f"{name}-{world._times_made[name]}"
                self._client = client = RankClient(world._rendezvous, name, ranks, rank, self._timeout)
            else:
                self._rendezvous = rendezvous = StoreRendezvous(self._store, ranks, rank, self._timeout)
                with rendezvous.joining():
                    self._client = client = RankClient(rendezvous, name, ranks, rank, self._timeout)
            self._mail = Mail(client, self._label)
            client.wait_for_all(world._client if isinstance(world, ProcessGroupTensorlink) else None)
        except BaseException as error:
            blamed = error if self._client is None else self._client.blame(error, f"making {self._label}")
            if self._rendezvous is not None:
                self._rendezvous.release()
            raise blamed from None
        client.close_at_exit_by(self._close)
        client.on_failure = partial(atexit.register, self._stop_threads)

    def _is_open(self) -> bool:
        """A forked child must leave its parent's group alone, and its locks, which may have been copied while held."""
        return not self._is_shut_down and self._pid == os.getpid()

    def _close(self, timeout: float, cause: str | None) -> None:
        """Without a cause, the collectives that have been called finish first."""
        if not self._is_open():
            return
        self._is_shut_down = True
        client, mail = self._client, self._mail
        with contextlib.ExitStack() as at_the_end:
            if self._rendezvous is not None:
                at_the_end.callback(self._rendezvous.release)
            at_the_end.callback(atexit.unregister, self._stop_threads)
            at_the_end.callback(self._stop_threads)
            if client is not None and mail is not None:
                at_the_end.callback(client.leave, 0, "was interrupted in leaving the group")  # else it has left
                if cause is None:
                    self._collectives.stop()
                if client.failure is None:
                    mail.close(timeout, cause)

    def _stop_threads(self) -> None:
        self._collectives.stop()
        if self._mail is not None:
            self._mail.stop()


def _allow_more_descriptors() -> None:
    """Each group takes some for each peer, so the usual soft limit of 1024 lasts for few. NCCL lifts it too."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # the system may have a limit below the hard one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _op(opts: Any, op: Any = None) -> Any:
    if opts is not None:
        return getattr(opts, "reduceOp", opts)
    return dist.ReduceOp.SUM if op is None else op


def _root(opts: Any, root: int) -> int:
    return root if opts is None else getattr(opts, "rootRank", opts)
