"""What a service offers, the modes in which it runs, and the handles of `icall`."""

import asyncio
import copy
import threading
import time

import pytest
import torch
from torch import nn

import tensorlink as tl

from ..support.helpers import in_background
from .support import Gate, assert_same_gradients, mlp


class Store:
    def __init__(self):
        self.items = {}

    def put(self, **items):
        self.items |= items

    def get(self, name):
        return self.items[name]

    def clear(self):
        self.items.clear()


def test_only_the_named_methods_are_offered(serve):
    remote = serve(Store(), methods=("put", "get"))
    assert remote.call("put", method=1) is None
    for name in ("clear", "forward", "items", "__init__", "get.__self__"):
        with pytest.raises(tl.RemoteError, match=r"is not offered; the methods are 'put', 'get'") as caught:
            remote.call(name)
        assert caught.value.type_name == "AttributeError"
    assert remote.call("get", "method") == 1


def test_forward_is_the_target_itself_with_its_hooks(serve):
    model = nn.Identity()
    model.register_forward_hook(lambda module, args, result: result + 1)
    remote = serve(model)
    assert (remote(1), remote.call("forward", 1), remote.icall("forward", input=1).wait()) == (2, 2, 2)


def test_the_module_holds_no_state_and_its_copy_shares_the_client(serve):
    model = nn.Sequential(serve(mlp()), nn.ReLU()).eval()
    twin = copy.deepcopy(model)
    assert not model.state_dict() and not sum(each.numel() for each in model.parameters())
    assert twin[0].client is model[0].client and not twin[0].training
    assert torch.equal(twin(torch.ones(4)), model(torch.ones(4)))
    assert repr(model[0]) == "RemoteModule('model')"


BAD_ARGUMENTS = [
    (TypeError, "GroupClient", lambda client: tl.serve(client, "k", abs)),
    (TypeError, "cannot be called", lambda client: tl.serve("k", client, Store())),
    (TypeError, "list of names", lambda client: tl.serve("k", client, Store(), methods="get")),
    (TypeError, "takes names", lambda client: tl.serve("k", client, Store(), methods=[Store.get])),
    (ValueError, "no such method", lambda client: tl.serve("k", client, Store(), methods=["items"])),
    (TypeError, "Optimizer", lambda client: tl.serve("k", client, abs, optimizer=torch.optim.SGD)),
    (ValueError, "threads", lambda client: tl.serve("k", client, abs, threads=0)),
    (ValueError, "reserved", lambda client: tl.serve("k:grad", client, abs)),
    (TypeError, "GroupClient", lambda client: tl.RemoteModule(client, "k")),
    (ValueError, "reserved", lambda client: tl.RemoteModule("k:grad", client)),
    (ValueError, "timeout", lambda client: tl.RemoteModule("k", client, timeout=-1)),
    (TypeError, "method's name", lambda client: tl.RemoteModule("k", client).icall(torch.ones(1))),
    (TypeError, r"value\[1\] is a builtin", lambda client: tl.RemoteModule("k", client)(1, abs)),
]


def test_bad_arguments_are_refused_and_claim_nothing(owner, caller):
    for kind, text, call in BAD_ARGUMENTS:
        with pytest.raises(kind, match=text):
            call(owner)
    tl.serve("k", caller, abs).close()


def test_a_key_has_one_service(serve, owner, caller):
    remote = serve(abs)
    for client in (owner, caller):
        with pytest.raises(tl.KeyConflict, match=r"'owner' already .* 'model'"):
            tl.serve("model", client, round)
    assert remote(-0.5) == 0.5


def test_the_call_runs_under_the_callers_grad_mode_and_autocast(serve):
    def modes():
        autocast = torch.is_autocast_enabled("cpu") and str(torch.get_autocast_dtype("cpu"))
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast

    remote = serve(modes)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu", torch.float16), torch.enable_grad()):
        with mode:
            assert remote() == modes()


def test_gradients_under_autocast_are_the_unsplit_ones(serve):
    model, x = mlp(), torch.randn(3, 4, requires_grad=True)
    expected = copy.deepcopy((model, x))
    for module, inputs in ((serve(model), x), expected):
        with torch.autocast("cpu"):
            y = module(inputs)
        assert y.dtype == torch.bfloat16
        y.square().sum().backward()
    assert_same_gradients((model, x), expected)


class Flags(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.frozen = nn.Dropout(), nn.Dropout().eval()

    def forward(self):
        before = self.inner.training
        time.sleep(0.0005)
        return before, self.inner.training, self.frozen.training


def test_calls_that_overlap_keep_their_own_autocast(serve):
    layer, gate = nn.Linear(4, 4), Gate()
    remote = serve(lambda hold: gate(layer(torch.ones(4, 4)), hold), threads=2)
    with torch.autocast("cpu", torch.bfloat16):
        held = remote.icall("forward", True)
    assert gate.reached.wait(10)
    with torch.autocast("cpu", torch.float16):
        assert remote(False).dtype == torch.float16
    gate.opened.set()
    assert held.wait().dtype == torch.bfloat16


def test_train_and_eval_apply_to_that_callers_calls_alone(serve):
    model = Flags()
    untouched = serve(model, threads=4)
    callers = {
        (True, True, False): untouched,
        (True, True, True): copy.deepcopy(untouched).train(),
        (False, False, False): nn.Sequential(copy.deepcopy(untouched)).eval()[0],
    }
    runs = [(flags, in_background(lambda each=each: {each() for _ in range(20)})) for flags, each in callers.items()]
    for flags, run in runs:
        assert run.result() == {flags}
    assert model() == (True, True, False)


def test_the_mode_reaches_the_modules_of_a_method_or_an_object(serve):
    class Holder:
        def __init__(self):
            self.module = Flags()

        def __call__(self):
            return self.module()

    assert serve(Holder()).eval()() == serve(Flags().forward, "method").eval()() == (False, False, False)


def test_as_many_calls_run_at_once_as_there_are_threads(serve):
    meeting, running, most = threading.Barrier(3), [], []

    class Meet(nn.Module):
        def forward(self):
            running.append(None)
            meeting.wait(10)
            most.append(len(running))
            time.sleep(0.01)
            running.pop()

    remote = serve(Meet(), threads=3)
    callers = [remote, copy.deepcopy(remote).train()]  # which is the mode that the target is in
    for handle in [each.icall("forward") for each in callers * 3]:
        handle.wait()
    assert max(most) == 3


def test_handles_complete_in_any_order_and_with_other_handles(serve, caller):
    gate = Gate()
    remote = serve(gate, threads=2)
    held, free = remote.icall("forward", "held"), remote.icall("forward", "free", hold=False)
    receiving = caller.irecv("other")
    assert tl.wait_any([held, receiving, free]) is free
    assert (free.done(), free.wait(), free.wait(), held.done()) == (True, "free", "free", False)
    with pytest.raises(tl.LinkTimeout, match="still pending"):
        held.wait(0)
    assert not held.cancel()
    gate.opened.set()
    assert held.wait() == "held"


def test_a_failed_handle_is_done_and_raises_each_time(serve):
    handle = serve(int).icall("forward", "x")
    assert tl.wait_any([handle]) is handle
    for _ in range(2):
        with pytest.raises(tl.RemoteError, match="ValueError"):
            handle.wait()


def test_a_call_may_come_before_its_service_and_be_cancelled(owner, caller):
    remote, calls = tl.RemoteModule("model", caller), []
    cancelled, kept = remote.icall("forward", 1), remote.icall("forward", 2)
    assert cancelled.cancel() and cancelled.done()
    with pytest.raises(tl.TensorlinkError, match="cancelled"):
        cancelled.wait()
    with tl.serve("model", owner, calls.append):
        kept.wait()
    assert calls == [2]


def test_discard_cancels_the_calls_that_have_not_left(caller):
    handle = tl.RemoteModule("model", caller).icall("forward")
    assert caller.discard("model") == 1
    with pytest.raises(tl.TensorlinkError, match="'model' was"):
        handle.wait()


def test_a_handle_joins_the_graph_as_it_was_at_the_call(serve):
    model, x = mlp(), torch.randn(4, requires_grad=True)
    expected = copy.deepcopy((model, x))
    h = x * 2
    handle = serve(model).icall("forward", h)
    h.mul_(0)
    with torch.inference_mode():
        y = handle.wait()
    y.square().sum().backward()
    expected[0](expected[1] * 2).square().sum().backward()
    assert_same_gradients((model, x), expected)


def test_handles_can_be_awaited(serve, caller):
    x, remote = torch.ones(2, requires_grad=True), serve(torch.mul)

    async def main():
        unserved = tl.RemoteModule("nobody", caller).icall("forward")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(unserved, 0.01)
        assert unserved.done()
        return await asyncio.gather(*(remote.icall("forward", x, factor) for factor in (2, 3)))

    sum(asyncio.run(main())).sum().backward()
    assert x.grad.tolist() == [5, 5]


def test_a_call_is_one_message_each_way(serve, caller):
    remote = serve(mlp())
    for _ in range(5):
        remote(torch.ones(4)).sum().backward()
    assert {key: each.messages for key, each in caller.stats().items()} == {"model": 10, "model:reply": 10}
