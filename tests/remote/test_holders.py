"""What is done to a model that holds a `RemoteModule` is right or refused for the remote part too."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm

import tensorlink as tl
from tensorlink.pipeline import Stage

from .support import another, assert_same_gradients, assert_same_weights, gradients, mlp, sgd

X = torch.linspace(-2, 2, 12).view(3, 4)


def holder(middle):
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(middle), nn.Linear(4, 2))


@pytest.fixture(params=["optimizer", "none", "function", "nested", "router"])
def split(request, serve):
    """A model with a remote middle, its unsplit copy, and a function that steps the middle and then compares them."""
    middle, kind = mlp(), request.param
    whole = holder(middle)
    model, unsplit = copy.deepcopy(whole), copy.deepcopy(whole)
    if kind in ("none", "function"):
        remote = serve(middle if kind == "none" else lambda x: middle(x))
    elif kind == "optimizer":
        remote = serve(middle, optimizer=sgd(middle))
    elif kind == "nested":
        outer = nn.Sequential(middle[:2], serve(middle[2], "inner", optimizer=sgd(middle[2])))
        remote = serve(outer, optimizer=sgd(outer))
    else:
        inner = serve(middle, "inner", optimizer=sgd(middle))
        remote = serve(lambda x: inner(x))
    model[1][0] = remote

    def step_and_compare():
        (sgd(middle) if kind in ("none", "function") else remote).step()
        sgd(model).step()
        sgd(unsplit).step()
        assert_same_weights(nn.Sequential(model[0], nn.Sequential(middle), model[2]), unsplit)

    return model, unsplit, step_and_compare


def backward(model, factor=1):
    model(X * factor).square().mean().backward()


def by_hand(action):
    return lambda model: [action(each) for each in model.parameters()] and None


def divide(parameter):
    parameter.grad = parameter.grad / 3


def divide_data(parameter):
    parameter.grad.data /= torch.tensor(3.0)


def clip_by_hand(model):
    norm = sum(each.grad.detach().pow(2).sum().item() for each in model.parameters()) ** 0.5
    torch._foreach_div_([each.grad for each in model.parameters()], norm)
    return norm


CLEARINGS = [
    lambda model: model.zero_grad(),
    lambda model: model.zero_grad(set_to_none=False),
    lambda model: sgd(model).zero_grad(),
    lambda model: torch.optim.Adam(model.parameters(), foreach=True).zero_grad(set_to_none=False),
    by_hand(lambda each: each.grad.data.zero_()),
    by_hand(lambda each: delattr(each, "grad")),
]
CHANGES = [
    lambda model: clip_grad_norm_(model.parameters(), 0.05),
    lambda model: clip_grad_norm_(model.parameters(), 0.05, norm_type=1, foreach=False),
    lambda model: clip_grad_norm_(model.parameters(), 0.01, norm_type="inf", foreach=True),
    lambda model: clip_grad_value_(model.parameters(), 0.01),
    lambda model: clip_grad_value_(model.parameters(), 0.01, foreach=False),
    lambda model: get_total_norm([each.grad for each in model.parameters()]),
    lambda model: max(each.grad.abs().max() for each in model.parameters()),
    lambda model: all(torch.isfinite(each.grad).all() for each in model.parameters()),
    clip_by_hand,
    by_hand(divide),
    by_hand(divide_data),
    by_hand(lambda each: each.grad.fill_(0.01)),
]


def test_clearing_and_changing_reach_the_owner(split):
    model, unsplit, step_and_compare = split
    for action in CLEARINGS + CHANGES:
        results = []
        for each in (model, unsplit):
            each.zero_grad()
            backward(each, 2)
            results.append(action(each))
            if action in CLEARINGS:
                backward(each)
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
        step_and_compare()


def test_freezing_reaches_the_owner(split):
    model, unsplit, step_and_compare = split
    for each in (model, unsplit):
        loss = each(X).sum()
        each.requires_grad_(False)
        each[0].requires_grad_(True)
        loss.backward()  # frozen after the forward pass
        backward(each)
        for parameter in each.parameters():
            parameter.requires_grad = True
        each(X).sum().backward(inputs=list(each.parameters()))
    step_and_compare()


REFUSED = [
    lambda model: torch.cat([each.grad.flatten() for each in model.parameters()]).norm(),
    lambda model: [each.grad.mean() for each in model.parameters()],
    lambda model: [each.grad.exp().sum() for each in model.parameters()],
    by_hand(lambda each: each.grad.add_(torch.randn_like(each))),
    by_hand(lambda each: each.grad.numpy()),
    by_hand(lambda each: setattr(each, "grad", torch.ones_like(each))),
    by_hand(lambda each: torch.add(each.grad, 1, out=each.grad)),
    lambda model: [each.norm() for each in torch.autograd.grad(model(X).sum(), list(model.parameters()))],
]


def test_what_the_owner_cannot_follow_is_refused(serve):
    middle = mlp()
    model = holder(serve(middle, optimizer=sgd(middle)))
    backward(model)
    for action in REFUSED:
        with pytest.raises(tl.GradientError, match=r"'model' is at their owner.*method that the service offers"):
            action(model)
    (stand_in,) = model[1].parameters()
    earlier = stand_in.grad.clone()
    backward(model)
    with pytest.raises(tl.GradientError, match="cannot be replaced"):
        stand_in.grad = earlier


def update_by_hand(parameters):
    with torch.no_grad():
        for each in parameters:
            each -= 0.1 * each.grad
            each.grad.zero_()


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9, weight_decay=0.1),
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
        lambda parameters: torch.optim.Adafactor(parameters),
    ],
)
def test_a_local_optimizer_leaves_the_gradients_for_the_remote_step(serve, make):
    middle = mlp()
    unsplit = copy.deepcopy(whole := holder(middle))
    model = nn.Sequential(whole[0], serve(middle, optimizer=make(middle.parameters())), whole[2])
    optimizers = [make(each.parameters()) for each in (model, unsplit)]
    for _ in range(2):
        for each, optimizer in zip((model, unsplit), optimizers, strict=True):
            backward(each)
            optimizer.step()
            optimizer.zero_grad()
        model[1].step()
        assert_same_weights(whole, unsplit)
    assert len(optimizers[0].state) == 4


def test_gradients_that_were_cleared_and_never_stepped_do_not_count_later(split):
    model, unsplit, step_and_compare = split
    for each in (model, unsplit):
        backward(each, 2)
        sgd(each, lr=0).step()
        each.zero_grad()
        assert all(parameter.grad is None for parameter in each.parameters())
        backward(each)
    step_and_compare()


def test_an_update_by_hand_leaves_them_too(serve):
    middle = mlp()
    unsplit = copy.deepcopy(whole := holder(middle))
    model = nn.Sequential(whole[0], serve(middle, optimizer=sgd(middle)), whole[2])
    for each in (model, unsplit):
        backward(each)
        update_by_hand(each.parameters())
    model[1].step()
    assert_same_weights(whole, unsplit)


def test_a_caller_clears_and_clips_only_its_own_gradients(serve):
    middle = mlp()
    expected, first = copy.deepcopy(middle), serve(middle, optimizer=sgd(middle))
    second = another(first)
    for each in (first, second, expected):
        backward(each)
    clip_grad_norm_(first.parameters(), 1e-3)
    nn.Sequential(first).zero_grad()
    first.step()
    second.step()
    sgd(expected).step()
    assert_same_weights(middle, expected)


def test_without_an_optimizer_the_gradients_of_others_are_never_touched(serve):
    middle = mlp()
    expected, first = copy.deepcopy(middle), nn.Sequential(serve(middle))
    second = another(first[0])
    backward(first)
    backward(second)
    for action in (first.zero_grad, lambda: clip_grad_norm_(first.parameters(), 1)):
        with pytest.raises(tl.GradientError, match="added to those of others"):
            action()
    middle.zero_grad(set_to_none=False)
    backward(second)
    first.zero_grad()
    backward(expected)
    assert_same_gradients([middle], [expected])


def test_a_service_without_weights_gives_the_stand_in_no_gradient(serve):
    model = holder(serve(torch.tanh))
    backward(model)
    assert [each.grad is None for each in model.parameters()] == [False, False, True, False, False]


def test_clearing_needs_no_service_that_has_gone(owner, caller):
    middle, model = mlp(), holder(tl.RemoteModule("model", caller))
    for close in (int, owner.close):
        with tl.serve("model", owner, middle, optimizer=sgd(middle)):
            backward(model)
        close()
        model.zero_grad()
        assert all(each.grad is None for each in model.parameters())


def test_a_sparse_gradient_is_clipped_too(serve):
    table = nn.Embedding(5, 4, sparse=True)
    dense, rows = nn.Embedding.from_pretrained(table.weight.detach().clone(), freeze=False), torch.tensor([1, 3, 3])
    remote = serve(table, optimizer=sgd(table))
    for each in (remote, dense):
        each(rows).square().sum().backward()
        clip_grad_value_(each.parameters(), 1)
        clip_grad_norm_(each.parameters(), 1)
    remote.step()
    sgd(dense).step()
    assert_same_weights(table, dense)


def test_the_stand_in_is_not_saved_or_loaded_and_follows_conversions(serve, caller):
    middle = mlp().double()
    model = holder(serve(middle, optimizer=sgd(middle))).double()
    assert list(model.state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    model.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*1\.0\.0\.weight"):
        model.load_state_dict(holder(mlp()).state_dict())
    model(X.double()).sum().backward()
    (stand_in,) = model.float()[1].parameters()
    assert (stand_in.dtype, stand_in.grad.dtype) == (torch.float32, torch.float32)
    before = copy.deepcopy(middle)
    copy.copy(model[1][0]).step()
    assert not torch.equal(middle[0].weight, before[0].weight)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)
    assert type(pickle.loads(pickle.dumps(stand_in))) is nn.Parameter
    caller.send("weights", dict(model.named_parameters()), grad="off")
    assert len(caller.recv("weights")) == 5


def test_a_subclass_saves_and_converts_weights_of_its_own(caller):
    class WithHead(tl.RemoteModule):
        def __init__(self):
            super().__init__("model", caller)
            self.scale, self.head = nn.Parameter(torch.randn(1)), nn.Linear(4, 1, bias=False)

    first, second = WithHead().double(), WithHead().double()
    second.load_state_dict(first.state_dict())
    assert list(first.state_dict()) == ["scale", "head.weight"]
    assert {each.dtype for each in second.parameters()} == {torch.float64}
    assert_same_weights(second, first)


def test_a_compiled_holder_is_clipped_too(serve):
    middle = mlp()
    unsplit = copy.deepcopy(whole := holder(middle))
    remote = serve(middle, optimizer=sgd(middle))
    for each in (torch.compile(nn.Sequential(whole[0], remote, whole[2]), backend="eager"), unsplit):
        backward(each)
        clip_grad_norm_(each.parameters(), 1)
        sgd(each).step()
    remote.step()
    assert_same_weights(whole, unsplit)


def test_a_stage_that_holds_one_weighs_and_clips_it_too(serve, caller):
    middle, target = mlp(), torch.ones(3, 2)
    unsplit = copy.deepcopy(whole := holder(middle))
    model = nn.Sequential(whole[0], serve(middle, optimizer=sgd(middle)), whole[2])
    stage = Stage(model, caller, 0, 1, loss_fn=nn.functional.mse_loss)
    stage.step(list(X.split(2)), list(target.split(2)))
    nn.functional.mse_loss(unsplit(X), target).backward()
    torch.testing.assert_close(stage.clip_grad_norm_(0.1), clip_grad_norm_(unsplit.parameters(), 0.1))
    for each in (sgd(model), model[1], sgd(unsplit)):
        each.step()
    assert_same_weights(whole, unsplit)


@pytest.mark.parametrize("stepper", ["original", "copy", "another caller", "owner"])
def test_a_deep_copy_is_refused_once_the_weights_have_moved(serve, stepper):
    middle = mlp()
    model = nn.Sequential(serve(middle, optimizer=sgd(middle)))
    twin = copy.deepcopy(model)
    assert torch.equal(twin(X), model(X))
    if stepper == "owner":
        backward(middle)
        sgd(middle).step()
    else:
        remote = {"original": model[0], "copy": twin[0], "another caller": another(model[0])}[stepper]
        for _ in range(2):
            backward(remote, 0.1)
            remote.step()
    stale, live = (model, twin) if stepper == "copy" else (twin, model)
    with pytest.raises(tl.GradientError, match="serve a copy of the module on another key"):
        stale(X)
    assert torch.equal(live(X), middle(X))


def test_a_copy_that_is_made_before_the_service_is_pinned_by_the_first_call(owner, caller, monkeypatch):
    monkeypatch.setattr("tensorlink.remote.copies._PATIENCE", 0.01)
    middle, remote = mlp(), tl.RemoteModule("model", caller)
    twin = copy.deepcopy(remote)
    with tl.serve("model", owner, middle):
        backward(remote)
        with pytest.raises(tl.GradientError, match="added to the original's"):
            backward(twin)
        sgd(middle).step()
        with pytest.raises(tl.GradientError, match="when this module was copied"):
            twin(X)
    assert None not in gradients(middle)
