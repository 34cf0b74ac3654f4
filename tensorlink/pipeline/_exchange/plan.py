"""What a call will do. The first stage begins the plan, and each stage checks it, adds to it and passes it on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack
import torch

from ... import MismatchError
from .._checks import MicroBatches, check_one_each
from .._tensors.sizes import Column, classes_in, columns_of, have_equal_shapes, labels_in, rows_of
from .neighbour import CallFailed, Failure


@dataclass
class Plan:
    settings: dict[str, Any]  # what all stages must agree on; None agrees with anything
    count: int  # of micro-batches
    steps: list[int] = field(default_factory=list)  # that each stage so far has made
    skips: list[Any] = field(default_factory=list)  # for each batch that the first stage has skipped, its failure
    is_first_of_round: bool = False  # so a stage may be new, and know nothing of the others
    is_training: bool = False  # whether a stage so far is in grad mode
    has_targets: bool = False
    weights: list[float] | None = None
    scale: float | None = None
    tied: dict[str, list[str]] = field(default_factory=dict)  # for each name, the identities of its copies
    parameters: list[str] = field(default_factory=list)  # in a round's first step, the identities of all so far
    seeds: list[Any] = field(default_factory=list)  # of the stages so far that draw from their process's generators
    has_epilogue: bool = False  # whether a stage so far has work after its last gradient has left
    is_replicated: bool = False  # whether a stage so far has replicas, or is under DDP or FSDP
    agrees_on_gpus: bool = False  # whether a stage so far is on a GPU for the first time

    # The sizes of the micro-batches, for a step without weights.
    targets: list[Column] = field(default_factory=list)
    labels: Column | None = None  # among the inputs
    labels_are_shifted: bool = False
    classes: list[Column] = field(default_factory=list)  # other integers among the inputs
    rows: list[int] | None = None
    has_equal_shapes: bool = False  # known only where the rows are not

    def pack(self) -> tuple[Any, ...]:
        """As bytes it crosses at once, where each of its many small containers would be walked at both ends."""
        tensors: list[torch.Tensor] = []

        def set_aside(tensor: torch.Tensor) -> msgpack.ExtType:
            tensors.append(tensor)
            return msgpack.ExtType(0, b"")

        return msgpack.packb(vars(self), default=set_aside, unicode_errors="surrogatepass"), *tensors

    @classmethod
    def unpack(cls, packed: tuple[Any, ...]) -> "Plan":
        tensors = iter(packed[1:])
        return cls(**msgpack.unpackb(packed[0], ext_hook=lambda *_: next(tensors), unicode_errors="surrogatepass"))

    def check(self, settings: dict[str, Any]) -> None:
        for setting, own in settings.items():
            first = self.settings[setting]
            if own != first and None not in (own, first):
                raise MismatchError(f"the {setting} is {own!r} here but {first!r} on the first stage")

    def add_data(self, targets: MicroBatches, weights: list[float] | None) -> None:
        for what, own, is_given in [("targets", targets, self.has_targets), ("weights", weights, self.weights)]:
            if own is not None:
                if is_given:
                    raise ValueError(f"both the first stage and the last passed {what} to step(); only one may")
                check_one_each(self.count, what, own)
        self.has_targets |= targets is not None
        self.weights = self.weights or weights
        if targets is not None and self.weights is None:
            self.targets = columns_of(targets)

    def add_inputs(self, inputs: Any, shifts_labels: bool, are_public: bool) -> None:
        """Of the inputs' values it takes only the labels, unless the later stages get them anyway."""
        if self.weights is None:
            self.labels, self.labels_are_shifted = labels_in(inputs, shifts_labels)
            has_labels = self.labels is not None and isinstance(self.labels[0], torch.Tensor)
            self.classes = classes_in(inputs) if are_public and not has_labels else []
            self.rows = rows_of(inputs)
            self.has_equal_shapes = self.rows is None and have_equal_shapes(inputs)


def check_steps(steps: Sequence[int]) -> None:
    """Of the stages, in order. A stage that is behind has missed a step, or is new and has loaded nothing."""
    if len(set(steps)) > 1:
        text = f"the stages have made different numbers of steps, {list(steps)}. Have them all load() one checkpoint"
        raise CallFailed(Failure(text, is_mismatch=True))
