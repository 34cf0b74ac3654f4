"""Many tensors in one direction. A step ends when the sender hears that the receiver has them all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import tensorlink as tl

from .models import distilgpt2
from .pair import KIB, Pair, Step, all_equal, payload
from .report import Report

Tensors = Sequence[torch.Tensor]


def many_tensors(pair: Pair, report: Report) -> None:
    """A value of 1,000 tensors of 4 KiB"""
    tensors = [payload(4 * KIB, seed) for seed in range(pair.sized(1000, 20))]
    buffers = [torch.zeros_like(tensor) for tensor in tensors]
    with pair.client() as client:
        ours = acknowledged(pair, client, lambda: client.send("value", tensors), lambda: client.recv("value"))
        times = pair.race({"tensorlink": ours, **_gloo(pair, tensors, buffers)}, _checker(pair, tensors))
    report.ratio(f"a value of {len(tensors):,} tensors of 4 KiB", times, "tensorlink", "gloo", 0.33)


def state_dict(pair: Pair, report: Report) -> None:
    """distilgpt2's state_dict() into out="""
    state = distilgpt2(pair.options.quick).state_dict()
    expected, buffers = [tensor.clone() for tensor in state.values()], list(state.values())
    check = _checker(pair, expected)
    if not pair.first:
        check(buffers)  # clears them
    with pair.client() as client:
        ours = acknowledged(
            pair, client, lambda: client.send("state", state), lambda: list(client.recv("state", out=state).values())
        )
        # A fresh buffer would need one more copy to reach the model, so it cannot be the better one.
        times = pair.race({"tensorlink": ours, **_gloo(pair, buffers, buffers, fresh=False)}, check)
    report.ratio("distilgpt2's state_dict() into out=", times, "tensorlink", "gloo", 0.6)


def stream(pair: Pair, report: Report) -> None:
    """A one-way stream of 1 KiB messages"""
    tensors = [payload(KIB, seed) for seed in range(pair.sized(2000, 20))]
    buffers = [torch.zeros_like(tensor) for tensor in tensors]
    with pair.client() as client:

        def send() -> None:
            for tensor in tensors:
                client.send("stream", tensor)

        ours = acknowledged(pair, client, send, lambda: [client.recv("stream") for _ in tensors])
        times = pair.race({"tensorlink": ours, **_gloo(pair, tensors, buffers)}, _checker(pair, tensors))
    each = {name: timing.per(len(tensors)) for name, timing in times.items()}
    report.ratio("a one-way stream, for each 1 KiB message", each, "tensorlink", "gloo", 0.2)


def acknowledged(pair: Pair, client: tl.GroupClient, send: Step, receive: Step) -> Step:
    return _then_reply(pair, send, receive, lambda: client.send("done", None), lambda: client.recv("done"))


def _then_reply(pair: Pair, send: Step, receive: Step, reply: Step, await_reply: Step) -> Step:
    def sending() -> None:
        send()
        await_reply()

    def receiving() -> Any:
        received = receive()
        reply()
        return received

    return sending if pair.first else receiving


def _checker(pair: Pair, expected: Tensors) -> Callable[[Tensors], bool]:
    def check(got: Tensors) -> bool:
        right = all_equal(got, expected)
        for tensor in got:
            tensor.zero_()  # else a reused buffer would pass on what it held before
        return right

    return (lambda _: True) if pair.first else check


def _gloo(pair: Pair, tensors: Tensors, buffers: Tensors, fresh: bool = True) -> dict[str, Step]:
    """Gloo sends each tensor: one after the other, or all posted before any is awaited."""
    flag = torch.zeros(1)

    def in_turn(call: Callable[[torch.Tensor, int], Any], each: Tensors) -> Tensors:
        for tensor in each:
            call(tensor, pair.other)
        return each

    def at_once(call: Callable[[torch.Tensor, int], Any], each: Tensors) -> Tensors:
        for work in [call(tensor, pair.other) for tensor in each]:
            work.wait()
        return each

    def variant(send: Step, receive: Step) -> Step:
        return _then_reply(pair, send, receive, lambda: dist.send(flag, 0), lambda: dist.recv(flag, 1))

    def variants(name: str, into: Callable[[], Tensors]) -> dict[str, Step]:
        return {
            f"gloo/{name}": variant(lambda: in_turn(dist.send, tensors), lambda: in_turn(dist.recv, into())),
            f"gloo/{name}, isend": variant(lambda: at_once(dist.isend, tensors), lambda: at_once(dist.irecv, into())),
        }

    steps = variants("reused", lambda: buffers)
    return steps | variants("fresh", lambda: [torch.empty_like(each) for each in buffers]) if fresh else steps
