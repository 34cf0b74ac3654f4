"""Every kind of object crosses from one stage to the next, with its gradients."""

import pytest
import torch
from torch import nn

import tensorlink as tl
from tensorlink.testing import assert_model_splits

from ..split.support import Block, Net, rows
from ..values.kinds import ATOMS, HOLDERS, Batch, Point, tensor_in
from .support import Then, assert_trains_as_unsplit, batches, on_stages, step
from .test_identity import PassOn


def wrap_each(h):
    return [*(make(h * number, 4) for number, make in enumerate(HOLDERS.values())), Batch(h, h), ATOMS]


def unwrap_each(values):
    *holders, twice, atoms = values
    assert [type(each) for each in holders] == [type(make(torch.ones(1), 4)) for make in HOLDERS.values()]
    assert twice.x is twice.n
    assert list(map(type, atoms)) == list(map(type, ATOMS))
    return sum(tensor_in(each).sin() for each in holders) + twice.x


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"schedule": "interleaved"}], ids=str)
def test_between_stages(options):
    modules = [Then(wrap_each), PassOn(), PassOn(), Then(unwrap_each, first=True)]
    assert_trains_as_unsplit(modules, *batches(2), **options)


def test_a_namedtuple_is_spread_unless_the_module_takes_it_whole():
    class Whole(Then):
        def forward(self, point):
            return self.linear(point.x * point.n)

    first, (inputs, _) = Then(lambda h: Point(h, 2)), batches(1)
    for last in (Whole(None), Then(torch.mul, first=True)):
        _, [output] = on_stages([first, last], lambda stage: stage.forward(None if stage.index else inputs))
        assert torch.equal(output, last.linear(2 * first(*inputs).x))


@pytest.mark.slow
def test_a_wrapped_module_takes_a_namedtuple_as_it_would_itself():
    class Whole(nn.Module):
        def forward(self, point):
            return point.x * point.n

    class Spread(nn.Module):
        def forward(self, x, n):
            return x * n

    point = Point(torch.ones(1), 2)
    for module in (Whole(), Spread()):
        wrapped = torch.compile(nn.DataParallel(module), backend="eager")
        assert on_stages([wrapped], lambda stage: stage.forward([point])) == [[2]]


@pytest.mark.slow
def test_a_replay_sees_the_tokenizers_encodings():
    from tokenizers import Encoding
    from transformers import BatchEncoding

    inputs, targets = batches(1)
    encoded = [BatchEncoding({"x": x}, encoding=Encoding()) for x in inputs]
    first = Then(lambda batch: batch.x * len(batch.encodings), first=True)
    assert_trains_as_unsplit([first, Then(torch.tanh)], encoded, targets, recompute=True)


def test_a_gradient_is_not_lost_in_a_set():
    with pytest.raises(tl.GradientError, match="anything but a set"):
        on_stages([Then(lambda h: {h}), Then(set.pop, first=True)], lambda stage: step(stage, *batches(1)))


def assert_splits_with(wrap, unwrap):
    class Wrapping(Block):
        def forward(self, x):
            return wrap(super().forward(x))

    def through_blocks(net, x):
        values = wrap(x)
        for block in net.blocks:
            values = block(unwrap(values))
        return unwrap(values)

    assert_model_splits(Net(through_blocks, Wrapping), rows(2))
    assert_model_splits(
        Net(lambda net, given: through_blocks(net, unwrap(given)), Wrapping), [{"given": wrap(rows()[0])}]
    )


def test_across_a_cut():
    assert_splits_with(wrap_each, unwrap_each)


@pytest.mark.slow
def test_a_tensordict_between_stages_and_across_a_cut():
    tensordict = pytest.importorskip("tensordict")

    def wrap(h):
        return tensordict.TensorDict({"next": {"h": h}, "note": "text"}, batch_size=h.shape[:1])

    def unwrap(value):
        return value["next", "h"]

    assert_trains_as_unsplit([Then(wrap), Then(unwrap, first=True)], *batches(2))
    assert_splits_with(wrap, unwrap)
