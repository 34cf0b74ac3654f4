"""What a step does apart from its passes. Each concern is one hook, and a step calls them in this order:

1. `begin`, between the plan's arrival and its passing on;
2. for each backward pass, `scale` if it starts from a loss, and then `before_backward`;
3. `after_passes`, and when all hooks have had that, `end`;
4. `on_failure`, if the step has failed at any point.
"""

import torch

from .._exchange.chain import Chain
from .._exchange.plan import Plan


class StepHook:
    """`begin` and `end` are called on every stage, since another stage may need the hook where this one does not."""

    watches_passes = False  # whether `scale` and `before_backward` are called

    def begin(self, plan: Plan) -> None:
        """The plan has the word of the earlier stages. What the hook adds to it goes on to the later ones."""

    def scale(self, gradient: torch.Tensor) -> torch.Tensor:
        """The gradient from which a loss's backward pass starts."""
        return gradient

    def before_backward(self, roots: list[torch.Tensor], is_final: bool) -> list[torch.Tensor]:
        """Returns more roots for the pass. A final pass completes all gradients, and collectives may run during it."""
        return []

    def after_passes(self, plan: Plan) -> None:
        """This stage has run its last pass."""

    def on_failure(self) -> None:
        """The stage clears its parameters' gradients after this, if it is in grad mode."""

    def end(self, plan: Plan, chain: Chain) -> None:
        """Its messages are part of the step, so all stages must have their hooks in one order."""
