import threading
import weakref

import torch
from torch import nn

import tensorlink as tl


def mlp(width=4):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def sgd(module, lr=0.1):
    return torch.optim.SGD(module.parameters(), lr=lr)


def another(remote, **options):
    """A second caller of the same service."""
    return tl.RemoteModule(remote.key, remote.client, **options)


def gradients(*things):
    """Of modules' own parameters, and of tensors."""
    tensors = (each for thing in things for each in (thing.parameters() if isinstance(thing, nn.Module) else [thing]))
    return [tensor.grad for tensor in tensors if tensor.numel()]


def assert_same_gradients(got, expected):
    torch.testing.assert_close(gradients(*got), gradients(*expected))


def assert_same_weights(got, expected):
    torch.testing.assert_close(got.state_dict(), expected.state_dict())


class OnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.action()
        return gradient, None


class Counting(nn.Linear):
    """Knows how many of its calls' graphs are alive."""

    def __init__(self):
        super().__init__(4, 4)
        self.graphs = weakref.WeakSet()

    def forward(self, x):
        def marker():
            pass

        self.graphs.add(marker)
        return OnBackward.apply(super().forward(x), marker)


class Gate:
    """A target that holds a call until the test opens it."""

    def __init__(self):
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, value=None, hold=True):
        if hold:
            self.reached.set()
            assert self.opened.wait(20)
        return value
