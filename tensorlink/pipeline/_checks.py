"""Checks of the arguments. They come before any traffic, so a refused call can be made again."""

import math
import operator
import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from .. import GradientError, GroupClient, _is_launched
from ._schedules import SCHEDULES
from ._tensors.trees import Tree

MicroBatches = Sequence[Any] | None


def check_type(what: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, not {type(value).__name__}")


def check_int(what: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an int, not {type(value).__name__}") from None


def find_place(
    client: GroupClient, index: Any, num_stages: Any, replica: Any, replicas: Any
) -> tuple[int, int, int, int]:
    """Those four, each as it is given, or else from the process's rank."""
    if (replicas := check_int("replicas", replicas)) < 1:
        raise ValueError(f"replicas must be at least 1, not {replicas}")
    if _is_launched(client):
        rank, size = client.rank, client.world_size
    elif "RANK" in os.environ:  # that makes no job, but a process that has it must not take itself for the only stage
        rank, size = int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))
    elif (index is None) != (num_stages is None):
        raise ValueError("without a launcher such as torchrun, pass both index and num_stages")
    elif replica is None and replicas > 1:
        raise ValueError("without a launcher such as torchrun, pass replica= beside replicas=")
    else:
        rank, size = 0, int(os.environ.get("WORLD_SIZE", replicas))
    if num_stages is None and size % replicas:
        raise ValueError(f"the job's {size} ranks cannot be shared equally among {replicas} replicas")
    num_stages = size // replicas if num_stages is None else check_int("num_stages", num_stages)
    if index is None and replica is None and rank >= num_stages * replicas > 0:
        raise ValueError(f"rank {rank} has no place in {replicas} replica(s) of {num_stages} stage(s)")
    index = rank % max(num_stages, 1) if index is None else check_int("index", index)
    if not 0 <= index < num_stages:
        raise ValueError(f"index must be at least 0 and less than num_stages, not {index} of {num_stages}")
    replica = (rank // num_stages if replicas > 1 else 0) if replica is None else check_int("replica", replica)
    if not 0 <= replica < replicas:
        raise ValueError(f"replica must be at least 0 and less than replicas, not {replica} of {replicas}")
    return index, num_stages, replica, replicas


def check_compress(compress: Any) -> str | None:
    if compress is not None and not (isinstance(compress, str) and compress in ("bfloat16", "int8")):
        raise ValueError(f"compress must be None, 'bfloat16' or 'int8', not {compress!r:.80}")
    return compress


def check_data(index: int, num_stages: int, inputs: MicroBatches, targets: MicroBatches) -> None:
    if index == 0 and inputs is None:
        raise ValueError("the first stage needs inputs: a list of micro-batches")
    if index > 0 and inputs is not None:
        raise ValueError(f"only the first stage passes inputs, and this is stage {index}; pass targets by keyword")
    if 0 < index < num_stages - 1 and targets is not None:
        raise ValueError(f"only the first or the last stage passes targets, and this is stage {index}")
    for what, value in [("inputs", inputs), ("targets", targets)]:
        if value is not None and not isinstance(value, list | tuple):
            raise TypeError(f"{what} must be a list of micro-batches, such as x.chunk(4), not {type(value).__name__}")
        if value is not None and not value:
            raise ValueError(f"{what} must hold at least one micro-batch")
    if inputs is not None and targets is not None:
        check_one_each(len(inputs), "targets", targets)
    if index < num_stages - 1 and Tree(targets).trainable():
        raise GradientError(
            "these targets require grad, but no gradient comes back for targets passed on the first stage. "
            "Detach them, pass them on the last stage, or make them part of the inputs and of each stage's output"
        )


def check_one_each(count: int, what: str, values: Sequence[Any]) -> None:
    if len(values) != count:
        raise ValueError(f"there are {count} micro-batches of inputs but {len(values)} of {what}")


def check_weights(index: int, num_stages: int, weights: Any, known: MicroBatches) -> list[float] | None:
    """`known` is this stage's inputs or targets, if it has any."""
    if weights is None:
        return None
    if 0 < index < num_stages - 1:
        raise ValueError(f"only the first or the last stage passes weights, and this is stage {index}")
    try:
        numbers = [float(weight) for weight in weights if not isinstance(weight, str)]
        if len(numbers) != len(weights):
            raise TypeError
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"weights must be a list with a number for each micro-batch, not {weights!r:.80}") from None
    if known is not None:
        check_one_each(len(known), "weights", numbers)
    if not (all(weight >= 0 for weight in numbers) and 0 < sum(numbers) < math.inf):
        raise ValueError(f"weights must be finite and at least 0, and not all 0, but they are {numbers!r:.200}")
    return numbers


def check_chunks(module: Any, schedule: str) -> list[nn.Module]:
    if not isinstance(schedule, str) or schedule not in SCHEDULES:
        raise ValueError(f"schedule must be '1f1b' or 'gpipe', or 'interleaved' or 'zero-bubble', not {schedule!r}")
    if schedule != "interleaved":
        if isinstance(module, list | tuple):
            raise TypeError(f"module must be a Module under {schedule!r}; only schedule='interleaved' takes chunks")
        check_type("module", module, nn.Module)
        return [module]
    if not isinstance(module, list | tuple | nn.ModuleList):
        raise TypeError(f"schedule='interleaved' takes a list of this stage's chunks, not a {type(module).__name__}")
    if not module:
        raise ValueError("the list of chunks must hold at least one module")
    for chunk in module:
        check_type("each chunk", chunk, nn.Module)
    return list(module)
