"""A service's threads meet at the worst moment, which each test brings about."""

import copy
import sys
import threading
import types
import weakref

import torch
from torch import nn

from tensorlink.remote import proxies
from tensorlink.remote.swapping import GradSwap
from tensorlink.remote.target import Target

from ..support.helpers import in_background
from .support import assert_same_weights, mlp, sgd


def test_a_call_without_gradients_never_sees_those_that_another_is_swapping_in():
    class LettingIn(threading.Condition):
        def __exit__(self, *exception):
            super().__exit__(*exception)
            if threading.current_thread() is threading.main_thread() and not others:
                others.append(in_background(look))
                has_entered.wait(0.05)

    def look():
        with swap.of(None):
            has_entered.set()
            assert is_swapped.wait(20)
            return weight.grad

    weight, others = nn.Parameter(torch.ones(1)), []
    has_entered, is_swapped = threading.Event(), threading.Event()
    swap = GradSwap(lambda: [weight])
    swap._changed = LettingIn()
    with swap.of({weight: torch.ones(1)}):
        is_swapped.set()
    assert others[0].result() is None


def test_a_callers_first_two_passes_both_reach_the_inner_step(serve, monkeypatch):
    class Meeting(proxies.Proxy):
        def __init__(self, requester):
            super().__init__(requester)
            meeting.wait(20)

    whole, meeting, x = nn.Sequential(mlp(), mlp()), threading.Barrier(2), torch.randn(3, 4)
    expected, outer = copy.deepcopy(whole), nn.Sequential(whole[0], serve(whole[1], "inner", optimizer=sgd(whole[1])))
    remote = serve(outer, optimizer=sgd(outer), threads=2)
    losses = [remote(x).sum() for _ in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr(proxies, "Proxy", Meeting)
        for each in [in_background(loss.backward) for loss in losses]:
            each.result()
    remote.step()
    (2 * expected(x).sum()).backward()
    sgd(expected).step()
    assert_same_weights(whole, expected)


def test_a_pass_may_find_a_functions_parameters_while_another_lists_them():
    def find():
        leaves.append(torch.ones(1))
        target.find_parameters(types.SimpleNamespace(leaves=leaves.copy))

    def overtake(frame, event, _):
        if frame.f_code.co_filename == weakref.__file__ and len(leaves) < 20:
            find()

    target, leaves = Target(abs, (), None, threads=2), []
    find()
    sys.settrace(overtake)
    try:
        listed = target.parameters()
    finally:
        sys.settrace(None)
    assert listed[0] is leaves[0]
