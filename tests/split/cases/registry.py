"""How a case is declared: a function that is the `forward` of a `Net`, and that net's members."""

import types

from ..support import Block, Net

RIGHT, REFUSED = {}, {}


def make(function, members):
    """`prepare` among the members is a function that finishes the model."""
    net = Net(function, **{name: each for name, each in members.items() if name != "prepare"})
    members.get("prepare", id)(net)
    return net


def right(**members):
    return lambda function: RIGHT.setdefault(function.__name__, lambda: make(function, members))


def refused(text, **members):
    return lambda function: REFUSED.setdefault(function.__name__, (lambda: make(function, members), text))


def after(function):
    """A kind of block that goes on with `function(self, its result, its other arguments)`."""

    class Then(Block):
        def __init__(self):
            super().__init__()
            self.count, self.log, self.notes = 0, [], types.SimpleNamespace()

        def forward(self, x, *others):
            return function(self, super().forward(x), *others)

    return Then
