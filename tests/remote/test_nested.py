"""Targets that call other services, or their own."""

import copy

import pytest
import torch
from torch import nn

import tensorlink as tl

from ..support.helpers import in_background
from .support import Gate, assert_same_gradients, assert_same_weights


class Relay(nn.Module):
    """Passes its work on to `other`, so many times."""

    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(4, 4), nn.Linear(4, 4)
        self.other = None

    def forward(self, x, hops):
        h = self.before(x).tanh()
        return self.after(self.other(h, hops - 1) if hops else h)


@pytest.fixture
def relays(join):
    """Two relays that call each other directly, and copies of them that are served and call through the link."""
    local = Relay(), Relay()
    served, clients = copy.deepcopy(local), (join("a"), join("b"))
    local[0].other, local[1].other = local[1].__call__, local[0].__call__
    served[0].other, served[1].other = tl.RemoteModule("b", clients[0]), tl.RemoteModule("a", clients[1])
    return local, served, clients


def test_services_that_call_each_other_give_the_unsplit_gradients(relays, caller):
    local, served, clients = relays
    x = torch.randn(2, 4, requires_grad=True)
    expected = copy.deepcopy(x)

    def train(module, x):
        for hops in range(5):
            module(x, hops).square().sum().backward()

    with tl.serve("a", clients[0], served[0]), tl.serve("b", clients[1], served[1]):
        (slope,) = torch.autograd.grad(tl.RemoteModule("a", caller)(x, 3).sum(), x)
        torch.testing.assert_close(slope, torch.autograd.grad(local[0](expected, 3).sum(), expected)[0])
        for thread in [in_background(train, tl.RemoteModule(key, caller), x) for key in "abab"]:
            thread.result()
    for module in local * 2:
        train(module, expected)
    assert_same_gradients((*served, x), (*local, expected))


def test_a_call_back_into_a_stale_backward_pass_sees_its_own_weights_and_gradients(relays, caller):
    local, served, clients = relays
    x = torch.randn(2, 4)
    optimizer = torch.optim.SGD(served[0].parameters(), lr=0.5)
    with tl.serve("a", clients[0], served[0], optimizer=optimizer), tl.serve("b", clients[1], served[1]):
        slow, quick = tl.RemoteModule("a", caller), tl.RemoteModule("a", caller)
        loss = slow(x, 2).square().sum()
        quick(x, 0).sum().backward()
        quick.step()
        stepped = copy.deepcopy(served[0].state_dict())
        loss.backward()
        slow.step()
        served[1].other.step()  # the inner call's caller
    local[0](x, 2).square().sum().backward()
    assert_same_gradients([served[1]], [local[1]])
    local[0].load_state_dict(stepped)
    torch.optim.SGD(local[0].parameters(), lr=0.5).step()
    assert_same_weights(served[0], local[0])


def test_a_target_may_call_itself_through_a_handle(owner, serve):
    inner = tl.RemoteModule("model", owner)
    remote = serve(lambda n: n * inner.icall("forward", n - 1).wait() if n else 1)
    assert remote(5) == 120


def test_a_paused_call_keeps_its_place_from_calls_that_are_not_nested(serve, join):
    gate, entered = Gate(), []
    inner = serve(gate, "inner")

    def outer(name):
        entered.append(name)
        return inner(name)

    remote = serve(outer)
    handles = [remote.icall("forward", name) for name in ("first", "second")]
    assert gate.reached.wait(10)
    with pytest.raises(tl.LinkTimeout):
        handles[1].wait(0.1)
    assert entered == ["first"]
    gate.opened.set()
    assert [handle.wait() for handle in handles] == ["first", "second"]


def test_the_callers_mode_and_errors_pass_through_both_services(serve):
    class Inner(nn.Module):
        def forward(self, divisor):
            return self.training, torch.is_grad_enabled(), 1 / divisor

    outer = nn.Sequential(serve(Inner(), "inner"))
    remote = serve(outer)
    with torch.no_grad():
        assert copy.deepcopy(remote).eval()(1) == (False, False, 1)
    assert remote(1) == (True, True, 1)
    assert outer[0].chosen_mode is None
    with pytest.raises(tl.RemoteError, match=r"(?s)'model'.*RemoteError.*'inner'.*ZeroDivisionError"):
        remote(0)
