"""What is one object, or one piece of memory, before a link."""

import dataclasses

import pytest
import torch
from torch import nn

import tensorlink as tl
from tensorlink.pipeline._tensors.trees import Tree, copy_of

from .support import WIDTH, Then, assert_trains_as_unsplit, batches, chained, layers, on_stages


def change_the_first(a, b):
    a.relu_()
    return a + 2 * b


def change_the_list(a, b):
    a.append(a.pop().relu())
    return b[0]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    ("give", "take"), [(lambda h: (h, h), change_the_first), (lambda h: ([h],) * 2, change_the_list)]
)
def test_one_object_stays_one_across_links(give, take, is_frozen, recompute):
    modules = [Then(give).requires_grad_(not is_frozen), PassOn(), Then(take, first=True)]
    inputs, targets = batches(3)
    assert_trains_as_unsplit(modules, inputs, targets, recompute=recompute)
    *_, outputs = on_stages(modules, lambda stage: stage.forward(None if stage.index else inputs))
    torch.testing.assert_close(outputs, [chained(modules, x) for x in inputs])


@pytest.mark.parametrize("recompute", [False, True])
def test_one_object_stays_one_in_the_callers_inputs(recompute):
    inputs, targets = batches(3)
    modules = [Then(change_the_first, first=True), *layers(1)]
    assert_trains_as_unsplit(modules, [(x, x) for x in inputs], targets, recompute=recompute)


class PassOn(nn.Module):
    def forward(self, *values):
        return values


@pytest.mark.parametrize("between", [[], [PassOn()]])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("view", [lambda h: h[:, :1], lambda h: h.view_as(h), torch.detach])
def test_a_change_to_one_of_two_overlapping_tensors_is_refused(view, mode, between):
    modules, (inputs, targets) = (
        [Then(lambda h: (h, view(h))), *between, Then(change_the_first, first=True)],
        batches(2),
    )

    def work(stage):
        data = [] if stage.index else [inputs, targets]
        with mode():
            return stage.step(*data) if torch.is_grad_enabled() else stage.forward(*data[:1])

    with pytest.raises(tl.GradientError, match="shared memory with one of shape"):
        on_stages(modules, work)


@pytest.mark.parametrize(
    ("give", "take"),
    [
        (lambda h: (h, h[:, :1]), torch.mul),
        (lambda h: (h[:, : WIDTH // 2], h[:, WIDTH // 2 :]), lambda a, b: torch.cat([a.relu_(), b], 1)),
    ],
)
def test_views_that_are_left_alone_or_do_not_overlap_are_fine(give, take):
    assert_trains_as_unsplit([Then(give), Then(take, first=True)], *batches(3))


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    tensor: torch.Tensor
    rest: object


def test_tensors_are_found_and_replaced_inside_any_object():
    x, y = torch.zeros(1), torch.ones(1)
    value = [Frozen(x, {"again": x})]
    value.append(value)
    tree = Tree(value)
    replaced = tree.replace(dict.fromkeys(tree.tensors, y))[0]
    assert replaced.tensor is replaced.rest["again"] is y
    assert value[0].tensor is x
    assert copy_of(value)[0] is value[0]
