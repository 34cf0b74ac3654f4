"""One plain backward pass gives the unsplit model's gradients, on both sides."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorlink as tl

from ..support.helpers import in_background
from .support import OnBackward, assert_same_gradients, gradients, mlp


def compare(serve, middle, step, **options):
    """Runs `step(front, middle, x)` on a local middle, and on a remote one."""
    front, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    expected = copy.deepcopy((front, middle, x))
    wanted = step(*expected)
    torch.testing.assert_close(step(front, serve(middle, **options), x), wanted)
    assert_same_gradients((front, middle, x), expected)
    assert any(each is not None for each in gradients(front, middle, x)) or wanted is not None


def siamese(front, middle, x):
    (middle(front(x)) - middle(front(2 * x))).square().sum().backward()


def recurrent(front, middle, x):
    state = front(x)
    for _ in range(20):
        state = middle(state + x)
    state.sum().backward()


def gan(front, middle, x):
    fake = front(x)
    unused = middle(fake)
    (middle(x.detach()) - middle(fake.detach())).mean().backward()
    middle(fake).mean().backward()
    return unused.detach()


def frozen_for_a_while(front, middle, x):
    middle.requires_grad_(False)
    (middle(front(x)).sum() + copy.deepcopy(middle)(x).sum()).backward()
    constant = middle(x.detach())
    middle.requires_grad_(True)
    middle(x).square().sum().backward()
    return constant.requires_grad


def no_argument_requires_grad(front, middle, x):
    front(middle(x.detach())).sum().backward()


def in_any_order(front, middle, x):
    losses = [middle(front(x * number)).square().sum() for number in range(5)]
    for number in (3, 0, 4):
        losses[number].backward()


def only_for_the_input(front, middle, x):
    return torch.autograd.grad(middle(front(x)).square().sum(), x)


def only_for_local_weights(front, middle, x):
    middle(front(x)).square().sum().backward(inputs=list(front.parameters()))


def retained(front, middle, x):
    y = middle(front(x))
    saliency = torch.autograd.grad(y.sum(), x, retain_graph=True)
    y.square().sum().backward(retain_graph=True)
    y.sum().backward()
    return saliency


def changed_in_place(front, middle, x):
    middle(front(x)).relu_().sum().backward()


def jacobian(front, middle, x):
    return torch.autograd.functional.jacobian(middle, x[0])


STEPS = [siamese, recurrent, gan, no_argument_requires_grad, in_any_order, only_for_the_input, only_for_local_weights]
STEPS += [retained, changed_in_place, jacobian, frozen_for_a_while]


@pytest.mark.parametrize("step", STEPS)
def test_a_step_gives_the_unsplit_gradients(serve, step):
    compare(serve, mlp(), step)


@pytest.mark.with_nccl
def test_on_every_transport(pair):
    def serve(target):
        services.append(tl.serve("model", pair[0], target))
        return tl.RemoteModule("model", pair[1])

    services = []
    compare(serve, mlp(), siamese)
    services[0].close()


def test_the_caller_may_use_the_owners_own_client(owner):
    middle = mlp()
    with tl.serve("model", owner, middle):
        compare(lambda _: tl.RemoteModule("model", owner), middle, recurrent)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.idle = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, a, b, *, ignored, nested):
        a.relu_()
        h = self.first(a * b) + nested["terms"][0]
        others = {"index": h.argmax(1), "detached": h.detach(), "none": None, "weight": self.second.weight}
        return h, h, b, self.idle(a), others


def test_repeated_unused_and_plain_values(serve):
    def step(front, middle, x):
        ignored = torch.ones(1, requires_grad=True)
        h, again, same, _, others = middle(front(x), x, ignored=ignored, nested={"terms": [x, 3, "text"]})
        (h.square().sum() + again.sum() + same.exp().sum() + others["weight"].sum()).backward()
        return ignored.grad, others["index"], others["detached"].requires_grad, others["none"]

    compare(serve, Odd(), step)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = mlp(), mlp()

    def forward(self, x):
        return self.left(x), self.right(x)


def test_outputs_that_share_no_graph_take_a_pass_each(serve):
    def step(front, middle, x):
        for output in middle(x):
            output.sum().backward()

    compare(serve, Heads(), step)


def test_a_second_pass_without_retain_graph_is_refused(serve):
    y = serve(mlp())(torch.ones(4))
    y.sum().backward()
    with pytest.raises(tl.GradientError, match=r"second backward pass.*'model'.*retain_graph"):
        y.sum().backward()
    left, _ = serve(Heads(), "heads")(torch.ones(4))
    left.sum().backward()
    with pytest.raises(tl.RemoteError, match="second backward pass"):
        left.sum().backward()


def test_a_pass_that_fails_has_used_up_its_graph_unless_it_retains_it(serve):
    y = serve(lambda x: OnBackward.apply(x, lambda: 1 / 0))(torch.ones(1, requires_grad=True))
    for retain_graph in (True, False):
        with pytest.raises(tl.RemoteError, match="ZeroDivisionError"):
            y.backward(retain_graph=retain_graph)
    with pytest.raises(tl.GradientError, match="second backward pass"):
        y.backward()


def test_create_graph_is_refused_and_a_method_takes_the_derivative_instead(serve):
    class Critic(nn.Sequential):
        def slope(self, x):
            return torch.autograd.grad(self(x).sum(), x, create_graph=True)[0]

    def step(front, middle, x):
        slope = middle.slope(front(x)) if isinstance(middle, Critic) else middle.call("slope", front(x))
        slope.square().sum().backward()

    compare(serve, Critic(*mlp()), step, methods=["slope"])
    x = torch.ones(4, requires_grad=True)
    with pytest.raises(tl.GradientError, match=r"create_graph=True.*'other'"):
        torch.autograd.grad(serve(mlp(), "other")(x).sum(), x, create_graph=True)


def test_a_frozen_target_and_plain_arguments_give_a_plain_result(serve):
    remote = serve(mlp().requires_grad_(False))
    assert not remote(torch.ones(4)).requires_grad
    assert remote(torch.ones(4, requires_grad=True)).requires_grad


def test_a_gradient_for_an_earlier_calls_argument_is_never_lost_in_silence(serve):
    kept = []

    def remembering(x):
        kept.append(x)
        return sum(kept)

    remote = serve(remembering)
    remote(torch.ones(1, requires_grad=True))
    with pytest.raises(tl.RemoteError, match="Detach what the target keeps"):
        remote(torch.ones(1, requires_grad=True)).backward()


def test_an_argument_that_a_reentrant_checkpoint_closes_over_gets_all_its_gradients(serve):
    class Gated(nn.Sequential):
        def forward(self, h, gate):
            for layer in self:
                h = checkpoint(lambda h, layer=layer: layer(h) * gate, h, use_reentrant=True)
            return h

    compare(serve, Gated(*mlp()), lambda front, middle, x: middle(front(x), x).sum().backward())


def test_a_checkpoint_around_a_call_is_refused(serve):
    remote = serve(mlp())
    y = checkpoint(lambda x: remote(x).tanh(), torch.ones(4, requires_grad=True), use_reentrant=False)
    with pytest.raises(tl.GradientError, match="activation checkpointing"):
        y.sum().backward()


def test_sparse_gradients_cross_the_link_and_stay_sparse(serve):
    table = nn.Embedding(10, 4, sparse=True)
    expected, rows = copy.deepcopy(table), torch.tensor([1, 3, 3])
    expected(rows).square().sum().backward()
    serve(lambda weight: nn.functional.embedding(rows, weight, sparse=True))(table.weight).square().sum().backward()
    assert table.weight.grad.is_sparse
    assert_same_gradients([table], [expected])


def test_threads_share_one_module(serve):
    middle, inputs = mlp(), [torch.randn(2, 4, requires_grad=True) for _ in range(6)]
    expected = copy.deepcopy((middle, *inputs))
    remote = serve(middle, threads=3)

    def train(module, x):
        for _ in range(10):
            module(module(x)).square().mean().backward()

    for thread in [in_background(train, remote, x) for x in inputs]:
        thread.result()
    for x in expected[1:]:
        train(expected[0], x)
    assert_same_gradients((middle, *inputs), expected)


def test_compiled_code_calls_once(serve):
    def step(front, middle, x):
        torch.compile(lambda x: middle(front(x).sin()).cos().sum(), backend="eager")(x).backward()

    compare(serve, mlp(), step)
