"""Gradients across a link: one exchange, and whole pipeline steps."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import autograd, rpc

import tensorlink as tl
from tensorlink.pipeline import Stage

from .models import Gpt2Half, Scale, distilgpt2
from .pair import KIB, MIB, Pair, Setup, Step, Timing, payload
from .report import Report, amount

Call = Callable[[torch.Tensor, int], object]  # with the other rank

# The most for shared memory over mpi4py, and for ZeroMQ over gloo.
_LIMITS = {KIB: (1.1, 0.9), 64 * KIB: (1.1, 1.0), MIB: (1.0, 1.25), 16 * MIB: (1.0, 1.0)}
_DIRECTIONS = {len(each): each for each in (payload(size, seed=1) for size in _LIMITS)}
_RPC_WARM_UP_STEPS = 40


def backward(pair: Pair, report: Report) -> None:
    """Forward and backward across a link, from 1 KiB to 16 MiB"""
    for size in [size for size in pair.options.sizes or pair.sized([*_LIMITS], [KIB, MIB]) if size in _LIMITS]:
        times, label = _exchange(pair, size, with_rpc=size == MIB), f"forward and backward, {amount(size)}"
        report.ratio(label, times, "shm", "mpi4py", _LIMITS[size][0])
        report.ratio(label, times, "zmq", "gloo", _LIMITS[size][1])
        if "rpc" in times:
            report.ratio(label, times, "shm", "rpc", 0.5)


def pipeline_gpt2(pair: Pair, report: Report) -> None:
    """A two-stage 1F1B step of distilgpt2: 4 micro-batches of 32 tokens"""
    model = distilgpt2(pair.options.quick)
    tokens = torch.randint(model.config.vocab_size, (4, pair.sized(32, 2) + 1))

    def loss_fn(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    times = _race_pipelines(pair, Gpt2Half(model, pair.first), tokens[:, :-1], tokens[:, 1:], loss_fn)
    report.ratio("1F1B step, distilgpt2", times, "tensorlink", "pipelining", 1.0)


def pipeline_activations(pair: Pair, report: Report) -> None:
    """A two-stage 1F1B step with little compute: 8 micro-batches of 4 MiB"""
    inputs = payload(8 * pair.sized(4 * MIB, MIB // 16)).view(8, -1, 1024)
    times = _race_pipelines(pair, Scale(1024), inputs, torch.ones(8), lambda out, target: out.mean() * target.sum())
    report.ratio("1F1B step, large activations", times, "tensorlink", "pipelining", 0.75)


def pipeline_tiny(pair: Pair, report: Report) -> None:
    """A two-stage 1F1B step that is nearly all overhead: 8 micro-batches of 16 numbers"""
    inputs, targets = payload(8 * 64).view(8, 16), payload(8 * 64, seed=1).view(8, 16)
    times = _race_pipelines(pair, nn.Linear(16, 16), inputs, targets, nn.functional.mse_loss)
    report.ratio("1F1B step, tiny micro-batches", times, "tensorlink", "pipelining", 0.5)


def _exchange(pair: Pair, size: int, with_rpc: bool) -> dict[str, Timing]:
    x = payload(size).requires_grad_()
    buffer, by_rpc = torch.zeros_like(x), _by_rpc(pair, x)

    def check(gradient: torch.Tensor) -> bool:
        return not pair.first or torch.equal(gradient, 2 * _DIRECTIONS[len(x)])

    def by_key(client: tl.GroupClient) -> Step:
        def front() -> Any:
            x.grad = None
            client.send("h", x * 2).backward()
            return x.grad

        return front if pair.first else lambda: _loss(client.recv("h")).backward()

    with pair.client("shm") as shm, pair.client("zmq") as zmq:
        steps = {
            "shm": by_key(shm),
            "zmq": by_key(zmq),
            "gloo/reused": _wired_by_hand(pair, x, lambda: buffer, dist.send, dist.recv),
            "gloo/fresh": _wired_by_hand(pair, x, lambda: torch.empty_like(buffer), dist.send, dist.recv),
        }
        if pair.options.mpi:
            steps["mpi4py"] = _wired_by_hand(pair, x, lambda: buffer, *_mpi_calls())
        agents = rpc_agents(pair, by_rpc) if with_rpc else {}
        return pair.race(steps | dict.fromkeys(agents, by_rpc), check, agents)


def _loss(h: torch.Tensor) -> torch.Tensor:
    return torch.dot(h, _DIRECTIONS[h.numel()])


def _mpi_calls() -> tuple[Call, Call]:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    return lambda tensor, to: world.Send(tensor.numpy(), to), lambda tensor, source: world.Recv(tensor.numpy(), source)


def _wired_by_hand(pair: Pair, x: torch.Tensor, buffer: Callable[[], torch.Tensor], send: Call, recv: Call) -> Step:
    def front() -> Any:
        x.grad = None
        h = x * 2
        send(h.detach(), 1)
        recv(gradient := buffer(), 1)
        h.backward(gradient)
        return x.grad

    def back() -> None:
        recv(h := buffer().detach(), 0)
        _loss(h.requires_grad_()).backward()
        assert h.grad is not None
        send(h.grad, 0)

    return front if pair.first else back


def rpc_agents(pair: Pair, step: Step) -> dict[str, Setup]:
    """torch RPC's variants, each with what runs its agent."""
    return {"rpc/default": lambda: _rpc_agent(pair, step, None), "rpc/tcp": lambda: _rpc_agent(pair, step, ["uv"])}


@contextlib.contextmanager
def _rpc_agent(pair: Pair, step: Step, transports: list[str] | None) -> Iterator[None]:
    """Its default transport spins even when idle, which would take a core from the other contenders."""
    store = f"file://{pair.options.folder}/{pair.fresh_name()}"
    options = rpc.TensorPipeRpcBackendOptions(init_method=store, _transports=transports)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about torch's own use of itself
        rpc.init_rpc(f"rank{pair.rank}", rank=pair.rank, world_size=2, rpc_backend_options=options)
        for _ in range(pair.sized(_RPC_WARM_UP_STEPS, 0)):
            step()
        yield
        rpc.shutdown()


def _by_rpc(pair: Pair, x: torch.Tensor) -> Step:
    dist_autograd: Any = autograd  # its functions have no types

    def front() -> Any:
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [rpc.rpc_sync("rank1", _loss, (x * 2,))])
            return dist_autograd.get_gradients(context)[x]

    return front if pair.first else lambda: None  # the agent's threads do the far side's work


def _race_pipelines(
    pair: Pair, module: nn.Module, inputs: torch.Tensor, targets: torch.Tensor, loss_fn: Callable[..., torch.Tensor]
) -> dict[str, Timing]:
    """Each row of `inputs` is a micro-batch."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B  # slow to import

    reference: list[torch.Tensor] = []

    def check(gradients: list[torch.Tensor]) -> bool:
        """Every step of either contender must give the gradients of the first."""
        reference[:] = reference or [gradient.clone() for gradient in gradients]
        return all(torch.allclose(a, b, rtol=1e-3, atol=1e-6) for a, b in zip(gradients, reference, strict=True))

    def training(run: Step) -> Step:
        def step() -> Any:
            module.zero_grad()
            run()
            return [parameter.grad for parameter in module.parameters()]

        return step

    schedule = Schedule1F1B(PipelineStage(module, pair.rank, 2, torch.device("cpu")), len(inputs), loss_fn)
    lean = {"return_outputs": False} if "return_outputs" in inspect.signature(schedule.step).parameters else {}
    with pair.client() as client:
        stage = Stage(module, client, pair.rank, 2, loss_fn=None if pair.first else loss_fn, schedule="1f1b")
        steps: dict[str, Step]
        if pair.first:
            steps = {
                "tensorlink": lambda: stage.step(inputs=list(inputs.split(1))),
                "pipelining": lambda: schedule.step(inputs, **lean),
            }
        else:
            steps = {
                "tensorlink": lambda: stage.step(targets=list(targets.split(1))),
                "pipelining": lambda: schedule.step(target=targets, **lean),
            }
        return pair.race({name: training(step) for name, step in steps.items()}, check)
