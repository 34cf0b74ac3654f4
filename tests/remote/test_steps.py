"""A step applies all of its caller's gradients exactly once, unscaled and at one set of weights, or raises."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.utils import clip_grad_norm_

import tensorlink as tl

from ..support.helpers import eventually, in_background
from .support import Gate, OnBackward, another, assert_same_weights, gradients, mlp, sgd

X = torch.linspace(-1, 1, 12).view(3, 4)


def backward(model, factor=1):
    model(X * factor).square().mean().backward()


def scaled_backward(model, scaler, dtype=torch.float16):
    with torch.autocast("cpu", dtype):
        loss = model(X).float().square().mean()
    scaler.scale(loss).backward()


@pytest.mark.parametrize("kind", ["holds the stand-in", "clips", "fused", "local only", "remote first", "nested"])
def test_the_usual_scaler_loop_gives_the_unsplit_weights(serve, kind):
    def optimizer_for(module):
        return torch.optim.SGD(module.parameters(), lr=0.1, fused=kind == "fused")

    whole = nn.Sequential(nn.Linear(4, 4), mlp())
    unsplit, served = copy.deepcopy(whole), whole[1]
    if kind == "nested":
        served = nn.Sequential(served[:2], serve(served[2], "inner", optimizer=sgd(served[2])))
    remote = serve(served, optimizer=sgd(served))
    model = nn.Sequential(whole[0], remote)
    is_held = kind in ("holds the stand-in", "clips", "fused")
    scales = []
    for each, optimizer in ((model, optimizer_for(model if is_held else whole[0])), (unsplit, optimizer_for(unsplit))):
        scaler = GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-20, growth_interval=2)
        for _ in range(5):
            optimizer.zero_grad()
            scaled_backward(each, scaler)
            if kind == "clips":
                scaler.unscale_(optimizer)
                clip_grad_norm_(each.parameters(), 0.01)
            if each is model and kind == "remote first":
                remote.step(scaler)
            scaler.step(optimizer)
            if each is model and kind != "remote first":
                remote.step(scaler)
            scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2.0**12] * 2
    assert_same_weights(whole, unsplit)


def test_after_float16_a_step_needs_the_scaler_and_keeps_the_gradients_for_it(serve):
    model, scaler = mlp(), GradScaler("cpu", init_scale=128)
    expected, remote = copy.deepcopy(model), serve(model, optimizer=sgd(model))
    for each in (remote, expected):
        scaled_backward(each, scaler)
    with pytest.raises(tl.GradientError, match=r"step\(scaler\)"):
        remote.step()
    with pytest.raises(TypeError, match="GradScaler"):
        remote.step(128)
    remote.step(scaler)
    scaler.step(sgd(expected))
    off = GradScaler("cpu", enabled=False)
    for dtype, arguments in ((torch.bfloat16, ()), (torch.float16, (off,))):
        expected.zero_grad()
        for each in (remote, expected):
            scaled_backward(each, off, dtype)
        remote.step(*arguments)
        sgd(expected).step()
    assert_same_weights(model, expected)


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_step_after_the_scalers_update_is_refused(serve, earlier_steps):
    model, front, scaler = mlp(), nn.Linear(4, 4), GradScaler("cpu", init_scale=128, growth_interval=1)
    remote = serve(model, optimizer=sgd(model))
    for _ in range(earlier_steps):
        scaled_backward(remote, scaler)
        remote.step(scaler)
        scaler.update()
    scaled_backward(nn.Sequential(front, remote), scaler)
    scaler.step(sgd(front))
    scaler.update()
    with pytest.raises(tl.GradientError, match=r"before scaler\.update"):
        remote.step(scaler)


def test_an_overflow_beside_the_stand_in_skips_the_remote_step_too(serve):
    whole, scaler = nn.Sequential(nn.Linear(4, 4), mlp()), GradScaler("cpu", init_scale=128)
    before, model = copy.deepcopy(whole), nn.Sequential(whole[0], serve(whole[1], optimizer=sgd(whole[1])))
    scaled_backward(model, scaler)
    whole[0].bias.grad[0] = torch.inf
    scaler.step(sgd(model))
    model[1].step(scaler)
    assert_same_weights(whole, before)


@pytest.fixture
def chain(serve):
    """A service that calls another, all their weights in one model, and a copy of that."""
    whole = nn.Sequential(mlp(), mlp())
    outer = nn.Sequential(whole[0], serve(whole[1], "inner", optimizer=sgd(whole[1])))
    return serve(outer, optimizer=sgd(outer), threads=2), whole, copy.deepcopy(whole)


@pytest.mark.parametrize("where", [0, 1])
def test_a_gradient_that_is_not_finite_is_applied_nowhere(chain, where):
    remote, whole, expected = chain
    hook = whole[where][0].bias.register_hook(lambda gradient: gradient / 0)
    backward(remote)
    with pytest.raises(tl.GradientError, match="not finite"):
        remote.step()
    hook.remove()
    backward(remote)
    remote.step()
    backward(expected)
    sgd(expected).step()
    assert_same_weights(whole, expected)


def test_a_step_reaches_the_inner_service_with_that_callers_gradients_alone(chain):
    first, whole, expected = chain
    second, third = another(first), another(first)
    for factor, each in enumerate((first, second, third), start=1):
        backward(each, factor)
    third.zero_grad()
    third.step()
    later = copy.deepcopy(expected)
    backward(later, 2)
    backward(expected)
    first.step()
    sgd(expected).step()
    assert_same_weights(whole, expected)
    second.step()
    for parameter, gradient in zip(expected.parameters(), gradients(later), strict=True):
        parameter.grad = gradient
    sgd(expected).step()
    assert_same_weights(whole, expected)


def test_a_service_that_is_reached_in_two_ways_steps_once(serve):
    model = mlp()
    expected, inner = copy.deepcopy(model), serve(model, "inner", optimizer=torch.optim.Adam(model.parameters()))
    remote = serve(nn.Sequential(inner, another(inner)))
    backward(remote)
    remote.step()
    backward(nn.Sequential(expected, expected))
    torch.optim.Adam(expected.parameters()).step()
    assert_same_weights(model, expected)


def test_an_owner_without_an_optimizer_steps_the_inner_service_for_all_its_callers(owner, serve, monkeypatch):
    monkeypatch.setattr("tensorlink.remote.releases._PATIENCE", 0.01)
    model = mlp()
    expected, inner = copy.deepcopy(model), serve(model, "inner", optimizer=sgd(model))
    with tl.serve("outer", owner, nn.Sequential(inner)) as service:
        for factor in range(4):
            backward(tl.RemoteModule("outer", owner), factor)
            backward(expected, factor)
            eventually(lambda: not any(tenant.accumulators for tenant in service._tenants.values()))
        assert len(inner._caller.proxies._shared) == 1
        inner.step()
    sgd(expected).step()
    assert_same_weights(model, expected)


class Clipping(nn.Sequential):
    def clip(self, limit):
        return clip_grad_norm_(self.parameters(), limit)

    def meet(self, meeting):
        self.meetings[meeting].wait(10)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_method_sees_its_callers_gradients(serve, threads, is_nested):
    whole = nn.Sequential(mlp(), mlp())
    expected = copy.deepcopy(whole)
    model = Clipping(whole[0], serve(whole[1], "inner", optimizer=sgd(whole[1])) if is_nested else whole[1])
    remote = serve(model, optimizer=sgd(model), methods=["clip"], threads=threads)
    other, idle = another(remote), another(remote)
    for each in (remote, expected):
        backward(each)
        backward(each, 2)
    backward(other, 3)
    other.call("clip", 1e-6)
    assert idle.call("clip", 1e-6) == 0
    torch.testing.assert_close(remote.call("clip", 0.01), clip_grad_norm_(expected.parameters(), 0.01))
    assert gradients(whole) == [None] * 8
    remote.step()
    sgd(expected).step()
    assert_same_weights(whole, expected)


def test_a_method_that_converts_the_target_converts_every_callers_gradients(serve):
    model = mlp()
    expected, model.convert = copy.deepcopy(model), lambda: model.double() and None
    remote = serve(model, optimizer=sgd(model), methods=["convert"])
    backward(remote)
    another(remote).call("convert")
    remote.step()
    backward(expected)
    sgd(expected.double()).step()
    assert_same_weights(model, expected)


def test_methods_that_use_no_gradient_still_run_side_by_side(serve):
    model = Clipping(mlp())
    model.meetings = [threading.Barrier(2)]
    callers = [serve(model, optimizer=sgd(model), methods=["meet"], threads=2)]
    callers.append(another(callers[0]))
    for each in callers:
        backward(each)
    assert [handle.wait() for handle in [each.icall("meet", 0) for each in callers]] == [None, None]


def test_a_compiled_target_accumulates_on_several_threads(serve):
    model = mlp()
    expected = copy.deepcopy(model)
    remote = serve(torch.compile(model, backend="eager", fullgraph=True), optimizer=sgd(model), threads=2)
    for each in (remote, expected, remote, expected):
        backward(each)
    remote.step()
    sgd(expected).step()
    assert_same_weights(model, expected)


class Slow(nn.Sequential):
    """Its next backward pass waits at the gate, if there is one."""

    gate = None

    def forward(self, x):
        gate, self.gate = self.gate, None
        return OnBackward.apply(super().forward(x), gate or int)


def time_out(model, remote, factor=1):
    gate = model.gate = Gate()
    loss = remote(X * factor).square().mean()
    remote._caller.requester._timeout = 0.05
    with pytest.raises(tl.LinkTimeout):
        loss.backward()
    remote._caller.requester._timeout = None
    gate.opened.set()


def test_a_backward_pass_that_timed_out_never_counts_twice(serve):
    model = Slow(mlp())
    expected, remote = copy.deepcopy(model), serve(model, optimizer=sgd(model))
    backward(remote)
    time_out(model, remote, 2)
    backward(remote, 2)
    with pytest.raises(tl.GradientError, match="run all passes again"):
        remote.step()
    time_out(model, remote)
    remote.step()
    assert_same_weights(model, expected)
    time_out(model, remote)
    backward(remote)
    remote.step()
    backward(expected)
    sgd(expected).step()
    assert_same_weights(model, expected)


def test_nor_does_it_without_an_optimizer(serve):
    model = Slow(mlp())
    expected, remote = copy.deepcopy(model), serve(model)
    time_out(model, remote)
    with pytest.raises(tl.GradientError, match=r"Call zero_grad\(\)"):
        backward(remote)
    nn.Sequential(remote).zero_grad()
    backward(remote)
    backward(expected)
    torch.testing.assert_close(gradients(model), gradients(expected))


def test_a_step_that_timed_out_may_be_made_again(serve):
    model, gate = mlp(), Gate()
    expected, optimizer = copy.deepcopy(model), sgd(model)
    optimizer.register_step_post_hook(lambda *_: gate())
    remote = serve(model, optimizer=optimizer)
    backward(remote)
    remote._caller.requester._timeout = 0.05
    with pytest.raises(tl.LinkTimeout):
        remote.step()
    remote._caller.requester._timeout = None
    gate.opened.set()
    remote.step()
    backward(expected)
    sgd(expected).step()
    assert_same_weights(model, expected)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("ending", ["service", "client"])
def test_a_step_never_applies_only_what_came_after_a_replacement(join, caller, serve, ending, is_nested):
    whole, owner = nn.Sequential(mlp(), mlp()), join("first")
    expected, remote, served = copy.deepcopy(whole), tl.RemoteModule("replaced", caller), whole
    if is_nested:
        remote, served = serve(nn.Sequential(whole[0], remote), optimizer=sgd(whole[0])), whole[1]
    with tl.serve("replaced", owner, served, optimizer=sgd(served)):
        backward(remote)
    if ending == "client":
        owner.close()
        owner = join("second")
        eventually(lambda: "first" not in caller.members())
    with tl.serve("replaced", owner, served, optimizer=sgd(served)):
        backward(remote, 2)
        with pytest.raises(tl.RemoteError if is_nested else tl.PeerLost, match=r"restarted.*Run all of them again"):
            remote.step()
        for each in (remote, expected):
            backward(each)
            backward(each, 2)
        remote.step()
    sgd(expected).step()
    assert_same_weights(whole, expected)


class Pausing(nn.Sequential):
    def forward(self, x, pauses=False, changes=False):
        h = self[0](x)
        if pauses:
            self.pause()
        if changes:
            nn.init.zeros_(self[1].bias)
        return self[1](h)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_nested_step_during_a_pause_leaves_the_call_at_its_weights(serve, mode):
    model = Pausing(mlp(), nn.Linear(4, 4))
    remote = serve(model, optimizer=sgd(model))
    trainer = another(remote)
    model.pause = serve(torch.enable_grad()(lambda: backward(trainer) or trainer.step()), "stepper").forward
    before = copy.deepcopy(nn.Sequential(*model))
    after = copy.deepcopy(before)
    backward(after)
    sgd(after).step()
    x, expected = X.clone().requires_grad_(), X.clone().requires_grad_()
    with mode():
        y = remote(x, True)
    if y.requires_grad:
        y.sum().backward()
        before(expected).sum().backward()
        torch.testing.assert_close(x.grad, expected.grad)
    torch.testing.assert_close(y, before(X))
    assert_same_weights(model, after)
    with pytest.raises(tl.RemoteError, match="weights cannot be changed now"):
        remote(X, True, True)


def test_the_owners_own_step_never_applies_a_callers_gradients(serve):
    model = Slow(mlp())
    optimizer, gate = sgd(model), Gate()
    model.gate = gate
    passing = in_background(backward, serve(model, optimizer=optimizer))
    assert gate.reached.wait(20)
    with pytest.raises(tl.GradientError, match="Step in a method"):
        optimizer.step()
    gate.opened.set()
    passing.result()
