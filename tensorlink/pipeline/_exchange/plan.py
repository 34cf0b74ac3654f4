"""What a call will do. The first stage begins the plan, and each stage checks it, adds to it and passes it on."""

from dataclasses import dataclass, field
from typing import Any

from ... import MismatchError
from .._checks import MicroBatches, check_one_each


@dataclass
class Plan:
    settings: dict[str, Any]  # what all stages must agree on; None agrees with anything
    count: int  # of micro-batches
    has_targets: bool = False
    weights: list[float] | None = None
    scale: float | None = None
    tied: dict[str, list[str]] = field(default_factory=dict)  # for each name, the identities of its copies
    has_epilogue: bool = False  # whether a stage so far has work after its last gradient has left
    agrees_on_gpus: bool = False  # whether a stage so far is on a GPU for the first time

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

    def shares(self) -> list[float]:
        """How much each micro-batch counts in the loss."""
        weights = self.weights or [1.0] * self.count
        total = sum(weights)
        return [weight / total for weight in weights]
