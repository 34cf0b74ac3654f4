"""The cures that errors and warnings about gradients and handles name are carried out."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tensorlink as tl

from ..support.helpers import in_background


@pytest.fixture
def ends(join):
    return join("a"), join("b")


@pytest.fixture
def x():
    return torch.tensor([1.0, 2.0], requires_grad=True)


def test_two_losses_are_added_up_for_one_pass(ends, x):
    a, b = ends
    token = a.send("h", torch.ones(2, requires_grad=True))
    h = b.recv("h")
    h.sum().backward()
    token.backward()
    with pytest.raises(tl.GradientError, match="Add the losses up and run one backward pass"):
        (2 * h).sum().backward()
    token = a.send("h", x)
    h = b.recv("h")
    (h.sum() + (2 * h).sum()).backward()
    token.backward()
    assert x.grad.tolist() == [3, 3]


def test_a_second_pass_through_a_token_becomes_one_pass_or_a_second_send(ends, x):
    a, b = ends

    def answered():
        token = a.send("h", x)
        b.recv("h").sum().backward()
        return token

    token = answered()
    token.backward(retain_graph=True)
    with pytest.raises(tl.GradientError, match="one pass over all the losses and tokens, or send the value again"):
        (token + x.sum()).backward()
    x.grad = None
    a.backward(answered(), x.sum())
    assert x.grad.tolist() == [2, 2]
    answered().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_gradient_is_sent_by_hand_after_a_manual_receive(ends, x):
    a, b = ends
    token = a.send("h", x)
    with pytest.raises(tl.GradientError, match=r"recv\('h', grad='manual'\)"):
        b.send("h:grad", torch.ones(2))
    b.send("h:grad", b.recv("h", grad="manual"))
    token.backward()
    assert x.grad.tolist() == [1, 2]


def test_a_gradient_is_received_by_hand_after_a_manual_send(ends, x):
    a, b = ends
    with pytest.raises(tl.LinkTimeout, match="No send on 'h' with grad='manual'"):
        a.recv("h:grad", timeout=0)
    a.send("h", x, grad="manual")
    b.recv("h").sum().backward()
    assert a.recv("h:grad").tolist() == [1, 1]


@pytest.mark.slow  # checkpointing imports the compiler
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_modules_on_either_side_of_a_link_are_checkpointed(ends, x, reentrant):
    a, b = ends

    def with_a_send(x):
        a.send("log", x, grad="off")
        return x.sin()

    with pytest.raises(tl.GradientError, match="Checkpoint the modules on either side"):
        checkpoint(with_a_send, x, use_reentrant=reentrant).sum().backward()
    token = a.send("h", checkpoint(torch.sin, x, use_reentrant=reentrant))
    checkpoint(torch.exp, b.recv("h"), use_reentrant=reentrant).sum().backward()
    token.backward()
    assert torch.equal(x.grad, *torch.autograd.grad(x.sin().exp().sum(), x))


@pytest.mark.filterwarnings("ignore:Using backward")
def test_higher_derivatives_are_taken_on_one_side(ends, x):
    def penalized(h):
        (slope,) = torch.autograd.grad((h**3).sum(), inputs=h, create_graph=True)
        return slope.square().sum()

    a, b = ends
    token = a.send("h", 2 * x)
    h = b.recv("h")
    with pytest.raises(tl.GradientError, match=r"torch\.autograd\.grad\(\.\.\., inputs=<local tensors>\)"):
        (h**3).sum().backward(create_graph=True)
    penalized(h).backward()
    token.backward()
    assert torch.equal(x.grad, *torch.autograd.grad(penalized(2 * x), x))


def test_the_loss_is_scaled_and_a_token_is_used_once(ends, x):
    a, b = ends
    token = a.send("h", x)
    for root in (token / 2, token + token):
        with pytest.raises(tl.GradientError, match="Scale the loss where it is computed, and use each token once"):
            root.backward()
    (b.recv("h").sum() / 2).backward()
    token.backward()
    assert x.grad.tolist() == [0.5, 0.5]


def test_the_ways_not_to_waste_a_gradient(ends, x):
    a, b = ends
    token = a.send("h", x)
    b.recv("h").sum().backward()
    b.send("later", None)
    a.recv("later")
    del token
    with pytest.raises(tl.GradientError, match=r"token\.backward\(\), pass it as recv\(after=token\), .*grad='off'"):
        a.send("h", x)
    token = a.send("h", x)
    b.recv("h").sum().backward()
    token.backward()
    assert x.grad.tolist() == [1, 1]
    token = a.send("h", x)
    reply = b.send("y", 2 * b.recv("h"))
    passing = in_background(reply.backward)
    a.recv("y", after=token).sum().backward()
    passing.result()
    assert x.grad.tolist() == [3, 3]
    a.send("h", x, grad="off")
    assert not b.recv("h").requires_grad


def test_the_ways_to_leave_a_received_value_unused(ends, x):
    a, b = ends
    tokens = [a.send("h", x) for _ in range(4)]
    b.recv("h")
    with pytest.raises(tl.GradientError, match=r"no_grad\(\) or with grad='off', or keep the value until client\.back"):
        tokens.pop(0).backward()
    with torch.no_grad():
        b.recv("h")
    b.recv("h", grad="off")
    unused = b.recv("h")
    b.backward(torch.ones((), requires_grad=True))
    del unused
    a.backward(*tokens)
    assert x.grad is None


@pytest.mark.parametrize("cure", ["no out", "no_grad", "off", "manual"])
def test_the_ways_round_out_for_a_message_that_expects_a_gradient(ends, x, cure):
    a, b = ends
    token, out = a.send("h", x), torch.zeros(2)
    with pytest.raises(tl.GradientError, match=r"without out=, or under torch\.no_grad\(\), .*'off' or grad='manual'"):
        b.recv("h", out=out)
    if cure == "no out":
        out = b.recv("h")
        out.sum().backward()
    elif cure == "no_grad":
        with torch.no_grad():
            b.recv("h", out=out)
    else:
        b.recv("h", out=out, grad=cure)
    if cure == "manual":
        b.send("h:grad", torch.ones(2))
    token.backward()
    assert torch.equal(out, x)
    assert x.grad is None if cure in ("no_grad", "off") else x.grad.tolist() == [1, 1]


def test_a_token_with_nothing_to_hang_on_goes_to_client_backward(ends, x):
    a, b = ends
    token = a.send("h", x)
    b.recv("h").sum().backward()
    b.send("y", torch.ones(2))
    with pytest.raises(tl.GradientError, match=r"without after=, and call client\.backward\(loss, token\)"):
        a.recv("y", after=token)
    a.backward((a.recv("y") * x).sum(), token)
    assert x.grad.tolist() == [2, 2]


def test_the_forms_that_errors_about_arguments_suggest(ends, x):
    a, b = ends
    handle = a.isend("h", x)
    b.recv("h").sum().backward()
    token = b.send("y", torch.ones(2, 3, requires_grad=True))
    with pytest.raises(TypeError, match=r"use handle\.wait\(\)"):
        a.recv("y", after=handle)
    with pytest.raises(TypeError, match=r"such as \(2, 3\)"):
        a.recv("y", shape=6)
    with pytest.raises(TypeError, match=r"such as torch\.float32"):
        a.recv("y", dtype="float32")
    reply = a.irecv("y", after=[handle.wait()], shape=(2, 3), dtype=torch.float32)
    with pytest.raises(TypeError, match="takes a list of handles"):
        tl.wait_any(reply)
    losses = [tl.wait_any([reply]).wait().sum()]
    with pytest.raises(TypeError, match=r"unpack a list with \*"):
        a.backward(losses)
    a.backward(*losses)
    token.backward()
    assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize("cure", ["wait", "cancel"])
def test_a_handle_that_holds_its_place_is_waited_for_or_cancelled(ends, cure):
    a, b = ends
    handle = b.irecv("k")
    with pytest.raises(tl.LinkTimeout, match=r"keeps its place: wait\(\) again, or cancel\(\)"):
        handle.wait(0)
    a.send("k", 1)
    with pytest.raises(tl.LinkTimeout, match=r"ahead in line; wait\(\) for their handles, or cancel\(\) them"):
        b.recv("k", timeout=0)
    if cure == "wait":
        assert handle.wait() == 1
        a.send("k", 2)
        assert b.recv("k") == 2
    else:
        assert handle.cancel()
        assert b.recv("k") == 1
