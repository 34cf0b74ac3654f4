"""The two halves of a backward pass add up to the whole, whatever the graph."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tensorlink.pipeline._tensors.backward import SplitBackward

from .support import WIDTH, assert_trains_as_unsplit, batches, gradients, layers, on_stages, on_the_same_clients, step


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.kept = x, weight
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = vars(ctx).pop("kept")  # a second call would fail
        return gradient @ weight.T, x.T @ gradient if ctx.needs_input_grad[1] else None


def hooked(m, x):
    hidden = m.linear(x)
    hidden.register_hook(lambda gradient: 2 * gradient)
    return hidden.tanh()


def hooked_in_place(m, x):
    hidden = x.tanh()
    hidden.register_hook(lambda gradient: gradient.mul_(3))
    return (hidden + m.linear.bias).tanh()


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(3)


def with_a_hook_on_a_node(m, x):
    hidden = m.linear(x)
    hidden.grad_fn.register_hook(lambda results, _: tuple(each if each is None else 2 * each for each in results))
    return hidden


def in_place_on_a_view(m, x):
    hidden = m.linear(x)
    hidden[:, :3].mul_(m.linear.bias[:3])
    return hidden


def with_a_derived_weight(m, x):
    weight = m.linear.weight.exp() / m.linear.weight.norm()
    return (x @ weight).tanh() @ weight


def with_a_gradient_penalty(m, x):
    hidden = x + m.linear.bias
    return torch.autograd.grad(m.linear(hidden).tanh().sum(), hidden, create_graph=True)[0]


GRAPHS = {
    "one weight used thrice": lambda m, x: m.linear(m.linear(m.linear(x).tanh()) + x),
    "a broadcast weight of another dtype": lambda m, x: (x * m.scale + m.linear.bias).float(),
    "an input that is not used": lambda m, x: m.linear(torch.ones_like(x)),
    "no weight": lambda m, x: x,
    "a custom function": lambda m, x: Product.apply(Product.apply(x, m.linear.weight), m.linear.weight * 2),
    "a checkpoint": lambda m, x: checkpoint(lambda h: m.linear(m.linear(h).tanh()).tanh(), x, use_reentrant=False),
    "a reentrant checkpoint": lambda m, x: checkpoint(m.linear, x + m.linear.bias, use_reentrant=True),
    "attention": lambda m, x: m.encoder(x[None])[0],
    "recurrence": lambda m, x: m.lstm(x)[0],
    "convolution and batch norm": lambda m, x: m.convolution(x[..., None])[..., 0],
    "a sparse embedding": lambda m, x: x * m.table(torch.arange(len(x))),
    "a concatenation": lambda m, x: torch.cat([x[:, :2], m.linear.weight[:1, :4].expand(len(x), 4)], 1),
    "a function that changes its gradient": lambda m, x: (Tripled.apply(x) + m.linear.bias).tanh(),
    **{each.__name__: each for each in (hooked_in_place, with_a_hook_on_a_node)},
    **{each.__name__: each for each in (hooked, in_place_on_a_view, with_a_derived_weight, with_a_gradient_penalty)},
}


class Odd(nn.Module):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.scale = nn.Parameter(torch.tensor([0.5], dtype=torch.float64))
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True)
        self.lstm = nn.LSTM(WIDTH, WIDTH)
        self.convolution = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 1), nn.BatchNorm1d(WIDTH))
        self.table = nn.Embedding(9, WIDTH, sparse=True)

    def forward(self, x):
        return GRAPHS[self.graph](self, x)


@pytest.mark.parametrize("recompute", [False, True])
@on_the_same_clients(graph=GRAPHS)
def test_gradients_equal_the_unsplit_models(run, graph, recompute):
    modules = [*layers(1), Odd(graph), Odd(graph)]
    inputs, targets = batches(6)
    assert_trains_as_unsplit(modules, inputs[2:], targets[2:], schedule="zero-bubble", recompute=recompute, run=run)


def test_under_autocast():
    def run(schedule):
        modules = layers(3)
        on_stages(modules, torch.autocast("cpu")(lambda stage: step(stage, *batches(4))), schedule=schedule)
        return list(map(gradients, modules))

    torch.testing.assert_close(run("zero-bubble"), run("1f1b"))


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_a_compiled_module(recompute):
    modules = [torch.compile(each, backend="aot_eager", dynamic=True) for each in layers(2)]
    whole = copy.deepcopy(layers(2))
    for parts, schedule in [(modules, "zero-bubble"), (whole, "1f1b")]:
        on_stages(parts, lambda stage: step(stage, *batches(3)), schedule=schedule, recompute=recompute)
    torch.testing.assert_close(*([each.grad for each in nn.ModuleList(m).parameters()] for m in (modules, whole)))


def test_each_half_does_its_own_products_and_no_others():
    linear, x = nn.Linear(4, 4), torch.randn(2, 4, requires_grad=True)
    output = linear(linear(x))
    split, products = SplitBackward([output], [torch.ones(2, 4)], x), []
    for half in (split.input_gradient, split.weight_gradient):
        assert linear.weight.grad is None
        with FlopCounterMode(display=False) as counter:
            half()
        products.append(counter.get_total_flops() / (2 * 2 * 4 * 4))
    assert products == [2, 2]
