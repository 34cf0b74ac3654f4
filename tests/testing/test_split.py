"""The checker passes right splits and fails wrong ones. tests/calls/test_compile.py runs it with inductor."""

import copy
import functools

import pytest
import torch
from torch import nn

from tensorlink.testing import assert_split_matches

from ..values.kinds import Batch, Point

check = functools.partial(assert_split_matches, backend=None)
IDS = torch.tensor([[0, 3, 3, 1], [2, 4, 0, 0]])


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.head = nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5)
        self.head.weight, self.spare = self.embed.weight, nn.Linear(1, 1)

    def forward(self, ids, shift):
        return {"logits": self.head(self.norm(self.embed(ids) + shift)), "ids": ids, "label": "text"}


def parts_of(model, middle=lambda norm, x: norm(x)):
    return [
        Apply(lambda embed, ids, shift: (embed(ids) + shift, ids), model.embed),
        Apply(lambda norm, x, ids: (middle(norm, x), ids), model.norm),
        Apply(lambda head, x, ids: {"logits": head(x), "ids": ids, "label": "text"}, model.head),
    ]


def shift():
    return torch.linspace(-1, 1, 4).requires_grad_()


def test_a_right_split_passes_and_is_left_untouched(transport):
    model, extra = Model(), shift()
    before = copy.deepcopy(model.state_dict())
    check(parts_of(model), IDS, extra, whole=model, transport=transport)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(tensor.grad is None for tensor in [extra, *model.parameters()])


def test_in_processes_with_in_place_and_frozen_parts():
    parts = [nn.ReLU(inplace=True), nn.Linear(3, 3).requires_grad_(False), nn.ReLU(inplace=True), nn.Linear(3, 2)]
    check(parts, torch.randn(4, 3), processes=True, start_method="forkserver")


def in_bfloat16_only(norm, x):
    return norm(x) * (2 if x.dtype == torch.bfloat16 else 1)


@pytest.mark.parametrize(
    ("middle", "text"),
    [
        (lambda norm, x: x, r"in torch.float64, eager, the split model differs .*: output\['logits'\] is off"),
        (lambda norm, x: norm(x) * 1.00001, r"output\['logits'\] is off by more than"),
        (lambda norm, x: norm(x)[:1], r"of shape \(1, 4, 5\), not torch.float64 of shape \(2, 4, 5\)"),
        (lambda norm, x: norm(x).detach(), "the gradient of embed.weight is off"),
        (lambda norm, x: norm(x) + norm.bias[:, None] - norm.bias[:, None].detach(), "gradient of norm.bias is off"),
        (lambda norm, x: nn.functional.dropout(norm(x)), "run 2 differs from run 1"),
        (lambda norm, x: norm(x) * torch.nan, "it is nan"),
        (in_bfloat16_only, "in torch.bfloat16, eager"),
    ],
)
def test_a_wrong_split_fails(middle, text):
    model = Model()
    with pytest.raises(AssertionError, match=text):
        check(parts_of(model, middle), IDS, shift(), whole=model, repeats=2)


def test_a_missing_input_gradient_fails():
    whole = Apply(lambda x: x.sin().cos())
    with pytest.raises(AssertionError, match=r"the gradient of inputs\[0\] is None, not torch.float64"):
        check([Apply(lambda x: x.sin().detach()), Apply(torch.cos)], shift(), whole=whole)


def test_an_unused_output_passes_when_compiled():
    fork = Apply(lambda used, unused, x: (used(x), unused(x)), nn.Linear(4, 4), nn.Linear(4, 4))
    check([fork, Apply(lambda x, _: x.sin())], shift(), backend="aot_eager", dtypes=[torch.float32], repeats=1)


def test_an_output_without_a_finite_value_is_refused():
    with pytest.raises(ValueError, match=r"in torch\.float16, .* no finite value"):
        check([nn.Identity(), nn.Identity()], torch.full((2,), 1e6))


def test_the_tolerance_can_be_set():
    model = Model()
    check(parts_of(model, lambda norm, x: norm(x) * 1.00001), IDS, shift(), whole=model, tolerance=0.05, repeats=1)


def test_the_given_output_gradient_is_used():
    seen = []
    watcher = Apply(lambda x: (x.register_hook(lambda gradient: seen.append(gradient.tolist())), x)[1])
    check([nn.Tanh(), watcher], shift(), output_grad=torch.arange(4.0), dtypes=[torch.float16], repeats=3)
    assert seen == [[0, 1, 2, 3]] * (1 + 3)


@pytest.mark.slow
def test_every_part_is_compiled_in_every_dtype_and_compared():
    compiled = []

    def backend(graph, inputs):
        compiled.append(inputs[0].dtype)
        return graph

    parts = [nn.Sequential(nn.Linear(2 + i, 3 + i)) for i in range(3)]
    assert_split_matches(parts, torch.randn(4, 2), backend=backend, repeats=2)
    assert compiled == [dtype for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16) for _ in parts]

    def wrong_backend(graph, inputs):
        return lambda *args: [2 * each for each in graph(*args)]

    with pytest.raises(AssertionError, match=r"in torch\.float32, compiled, the split model differs"):
        assert_split_matches(parts, torch.randn(4, 2), backend=wrong_backend, dtypes=[torch.float32], repeats=1)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"parts": [nn.Tanh()]}, "two or more modules"),
        ({"dtypes": [torch.int8]}, "dtypes must be some of"),
        ({"repeats": 0}, "at least 1"),
        ({"whole": nn.Linear(4, 4)}, "'weight' of part 0 is not a parameter of whole"),
        ({"output_grad": torch.ones(5)}, "shaped like the output"),
    ],
)
def test_bad_arguments(change, text):
    options = dict(change)
    with pytest.raises((TypeError, ValueError), match=text):
        check(options.pop("parts", [nn.Linear(4, 4), nn.Tanh()]), shift(), **options)


def test_tensors_inside_objects_are_compared():
    def part(scale, linear):
        return Apply(lambda layer, batch: Batch(layer(batch.x) * scale, batch.n), linear)

    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    whole, batch = nn.Sequential(part(1, first), part(1, second)), Batch(torch.ones(2, requires_grad=True), 1)
    check(list(whole), batch, whole=whole)
    with pytest.raises(AssertionError, match=r"output\['x'\]"):
        check([whole[0], part(2, second)], batch, whole=whole)


def test_a_part_may_take_a_namedtuple_whole_as_in_a_pipeline():
    class Whole(nn.Linear):
        def forward(self, point):
            return super().forward(point.x) * point.n

    check([Apply(lambda layer, x: Point(layer(x), 2), nn.Linear(2, 2)), Whole(2, 2)], torch.ones(2))


@pytest.mark.parametrize(
    "convert", [lambda x: torch.complex(x, x), lambda x: x.detach().numpy()], ids=["complex", "array"]
)
def test_the_tolerance_holds_for_other_numbers_too(convert):
    def parts(scale):
        return [nn.Tanh(), Apply(lambda x: convert(x * scale))]

    options = {"whole": nn.Sequential(*parts(1)), "dtypes": [torch.float32], "repeats": 2}
    check(parts(1.000001), shift(), **options)
    with pytest.raises(AssertionError, match="output is off by more than"):
        check(parts(1.001), shift(), **options)
