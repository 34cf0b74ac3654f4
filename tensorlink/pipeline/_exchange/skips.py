"""Keeps the first stage and the last on one batch, when one of them has refused its arguments to `step`.

The others hear nothing of a refusal, so that the call can be mended and made again. But a loop may as well go on to its
next batch, and if the last stage has the targets, they are then those of the batch before. So there the last stage
looks at what each end has skipped. The step fails for the stages that are behind, with the error of the refusal, and an
end that is ahead waits for their next:

    first stage   step(x0) raises ValueError   step(x1) ───────────────────────────────> returns
    last stage    step(targets=y0) ──────────> raises PeerLost      step(targets=y1) ──> returns
"""

from typing import Any

import torch

from ..._torch import version_of
from .._tensors.trees import Tree, is_dense
from .chain import Chain
from .neighbour import CallFailed, Failure
from .plan import Plan
from .views import View


class Skips:
    """The batches that this stage has refused, and that the other end may still be waiting with."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._failures: list[Failure] = []  # one for each batch
        self._refused: list[tuple[torch.Tensor, int]] = []  # the tensors of the last call, and their versions

    def on_call(self, data: Any) -> None:
        """A call with the data that has just been refused is that call again, and has skipped nothing."""
        if self._refused:
            refused, self._refused = self._refused, []
            views = [View.of(each) for each, version in refused if version_of(each) == version]
            tensors = Tree(data, into_objects=False).tensors.values()
            if tensors and all(is_dense(each) and any(map(View.of(each).is_within, views)) for each in tensors):
                self._failures.pop()

    def on_refusal(self, data: Any, error: Exception) -> None:
        if not (self._chain.before and self._chain.after):
            self._failures.append(self._chain.failure_for(error)._replace(is_skip=True))
            tensors = Tree(data, into_objects=False).tensors.values()
            self._refused = [(each, version_of(each)) for each in tensors if is_dense(each) and not each.is_inference()]

    def compare(self, plan: Plan, has_data: bool) -> None:
        """The first stage puts its own in the plan. `has_data` says whether this one has targets or weights."""
        if not self._chain.before:
            plan.skips = list(self._failures)
        elif has_data and (skips := plan.skips or self._failures):
            are_there_others = self._chain.index > 1 or self._chain.replicas.others
            if are_there_others or len(plan.skips) != len(self._failures):
                raise CallFailed(Failure(*skips[0]))

    def have_others_followed(self) -> bool:
        """After a step has failed: whether that only made the others drop a batch that this stage had skipped."""
        if not (self._failures and self._chain.failure and self._chain.failure.is_skip):
            return False
        del self._failures[0]
        return True

    def forget(self) -> None:
        self._failures, self._refused = [], []
