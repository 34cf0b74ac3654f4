"""How much each micro-batch counts in a step's loss, so that the step gives the whole batch's gradient.

The first backward pass may begin before the last loss exists, and needs the total of the weights. So the plan brings
the sizes of all micro-batches, and the first loss shows which of those it has averaged over.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from ... import GradientError
from .._exchange.plan import Plan
from .._tensors.loss_terms import MEAN, SUM, CrossEntropy, LossRecorder, Term, terms_in_graph
from .._tensors.sizes import Column, counts, elements, kept, masks_among

_CURE = "Pass weights= to step(), with the number of things that each micro-batch's loss has averaged"


class Weighing:
    """On the stage that computes the losses.

    Attributes:
        total: of the weights. It is None for as long as every micro-batch has had no label that counts.
        recorder: if there is one, the next loss must be computed inside it.
        wants_losses: whether `note` has any use for them.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._weights: list[Any] = [0] * plan.count
        self._divisors: dict[int, torch.Tensor] | None = None  # those of the losses, where they are to be checked
        self.total: float | None = None
        self.recorder = None if torch.is_grad_enabled() else LossRecorder()
        self.wants_losses = True
        if plan.weights is not None:
            self._settle(plan.weights)
        elif not plan.is_replicated and (plan.count == 1 or self._are_alike()):
            self._settle([1] * plan.count)

    def note(self, number: int, loss: torch.Tensor) -> None:
        """Called for each loss in turn, before its backward pass."""
        terms = self.recorder.terms(loss) if self.recorder else terms_in_graph(loss)
        if self.total is None:
            self._choose(number, terms)
        if self._divisors is not None:
            if len(terms) == 1 and terms[0].cross_entropy:
                self._divisors[number] = terms[0].divisor
            if number == self._plan.count - 1:  # not sooner, since on a GPU it waits for them
                self._check(self._divisors)

    def share(self, number: int) -> float | None:
        """None for a micro-batch that gets no backward pass, since 0 times NaN is NaN."""
        if self.total == 0 and number == self._plan.count - 1:
            return 0.0  # FSDP reduces only the gradients that exist, and the other replicas have theirs
        return self._weights[number] / self.total if self._weights[number] else None

    def mean(self, losses: list[torch.Tensor]) -> torch.Tensor:
        if len(set(self._weights)) == 1:
            return torch.stack(losses).mean()
        shares = map(self.share, range(len(losses)))
        return torch.stack([loss * share for loss, share in zip(losses, shares, strict=True) if share]).sum()

    def _are_alike(self) -> bool:
        """Whether they count the same, whatever the loss does."""
        plan = self._plan
        columns = [*plan.targets, *filter(None, [plan.rows, plan.labels])]
        is_even = all(set(map(type, column)) == {int} and len(set(column)) == 1 for column in columns)
        return is_even and not plan.classes and (bool(columns) or plan.has_equal_shapes)

    def _settle(self, weights: list[Any]) -> None:
        self._weights, self.total = weights, float(sum(weights))
        self.recorder, self.wants_losses = None, self._divisors is not None

    def _choose(self, number: int, terms: list[Term]) -> None:
        plan = self._plan
        entropy = next((each.cross_entropy for each in terms if each.cross_entropy), None)
        if entropy and not (entropy.labels.long() != entropy.ignored).any():
            if number == plan.count - 1:
                self._settle(self._weights)
            return  # it counts for nothing, and shows nothing
        if entropy and plan.labels and torch.is_grad_enabled():
            self._divisors = {}
        if _is_sum(terms, (each[number] for each in self._sizes())):
            self._settle([1] * plan.count)
        elif entropy and (counted := self._counted_by(entropy, number)):
            self._settle(counted)
        elif masked := self._masked_by(terms, number):
            self._settle(masked)
        elif first := next(self._sizes(), None):
            divisor = _number(terms[0].divisor) if len(terms) == 1 and terms[0].kind == MEAN else None
            is_shown = divisor not in (None, first[number])
            self._settle(
                next((each for each in self._sizes() if each[number] == divisor), first) if is_shown else first
            )
        elif plan.has_equal_shapes:
            self._settle([1] * plan.count)
        else:
            raise GradientError(
                "the micro-batches differ in shape, and step() cannot tell their sizes from the labels, the targets "
                f"or the rows of the inputs. {_CURE}"
            )

    def _sizes(self) -> Iterator[list[int]]:
        """All that a mean may be over. The first counts, unless the loss shows that it has divided by another."""
        plan = self._plan
        of_targets = list(map(counts, plan.targets))
        if of_targets:
            yield list(map(sum, zip(*of_targets, strict=True)))
        if plan.labels:
            yield counts(plan.labels, plan.labels_are_shifted)
        if plan.rows:
            yield plan.rows
        yield from of_targets
        for column in (*plan.targets, *filter(None, [plan.labels])):
            yield elements(column)
            yield counts(column, is_shifted=True)

    def _counted_by(self, entropy: CrossEntropy, number: int) -> list[Any] | None:
        """What it counts in each micro-batch, if its labels are integers of the data, as they are or moved by one."""
        plan, given = self._plan, entropy.labels.cpu().flatten()
        columns: list[Column] = [*plan.targets, *filter(None, [plan.labels]), *plan.classes]
        columns = [column for column in columns if all(isinstance(each, torch.Tensor) for each in column)]
        counted = kept(given, False, entropy.ignored)
        for column in columns:
            # If the rows begin with ignored labels, either way counts the same here, and only their places differ.
            is_whole = torch.equal(column[number].flatten().long(), given.long())
            for is_shifted in (False,) if is_whole else (True, False):
                if torch.equal(kept(column[number], is_shifted, entropy.ignored), counted):
                    if entropy.class_weights is None:
                        return counts(column, is_shifted, entropy.ignored)
                    weights = entropy.class_weights.detach().cpu().double()
                    return [float(weights[kept(each, is_shifted, entropy.ignored)].sum()) for each in column]
        return None

    def _masked_by(self, terms: list[Term], number: int) -> list[int] | None:
        """What a mask among the targets keeps of each micro-batch, if the loss has divided by a count of that."""
        targets = self._plan.targets
        count: Any = next((each.divisor for each in terms if each.kind == MEAN and torch.is_tensor(each.divisor)), None)
        if (divisor := _number(count)) is None:
            return None
        if any(counts(each)[number] == divisor and counts(each) != elements(each) for each in targets):
            return None  # it has counted the labels that are not ignored
        for mask, is_shifted in itertools.product(masks_among(targets), (False, True)):
            sums = counts(mask, is_shifted, ignored=0)
            # The mask may be spread over a larger target, and the count kept from zero by a clamp or a small addend.
            spreads = {1, *(elements(each)[number] / (mask[number].numel() or 1) for each in targets)}
            fitting = {max(sums[number] * each, least) for each in spreads if each >= 1 for least in (0, 1)}
            if any(math.isclose(divisor, each, rel_tol=_tolerance(count), abs_tol=1e-3) for each in fitting):
                return sums
        return None

    def _check(self, divisors: dict[int, torch.Tensor]) -> None:
        found = {number: float(each) for number, each in divisors.items()}
        ratio = sum(found.values()) / (sum(self._weights[number] for number in found) or 1)
        for number, divisor in found.items():
            tolerance = _tolerance(divisors[number])
            if math.isfinite(ratio) and not math.isclose(divisor, ratio * self._weights[number], rel_tol=tolerance):
                raise GradientError(
                    f"the model has averaged its losses over {list(found.values())!r:.200} labels, which step() "
                    f"could not tell from the micro-batches' `labels`. {_CURE}"
                )


def _is_sum(terms: list[Term], sizes: Iterator[int]) -> bool:
    """A sum times `1 / n` is a mean, and one times a half is not."""
    if not terms or any(each.kind != SUM for each in terms):
        return False
    divisor = _number(terms[0].divisor)
    return divisor is None or not any(
        size and math.isclose(divisor, size * round(divisor / size), rel_tol=1e-6) for size in sizes
    )


def _tolerance(count: torch.Tensor) -> float:
    """A loss may count in its own dtype, which rounds."""
    return max(4 * torch.finfo(count.dtype).eps, 1e-5) if count.is_floating_point() else 0


def _number(divisor: Any) -> float | None:
    if isinstance(divisor, torch.Tensor):
        divisor = divisor.item() if type(divisor) is torch.Tensor and divisor.numel() == 1 else None
    return divisor if isinstance(divisor, int | float) and math.isfinite(divisor) else None
