"""Each message that expects a gradient gets exactly one answer."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tensorlink as tl
from tensorlink._calls.autograd import _spare_tokens

from ..support.helpers import eventually, in_background

pytestmark = pytest.mark.with_nccl


@pytest.fixture
def x():
    return torch.ones(2, requires_grad=True)


def test_the_token(pair, x):
    a, _ = pair
    for value, grad in [(x, "auto"), (x, "off"), (x, "manual"), (x.detach(), "auto"), ("text", "auto")]:
        token = a.send("h", value, grad=grad)
        assert (token.shape, token.device.type, token.item(), token.requires_grad) == ((), "cpu", 0, True)
        if not (value is x and grad == "auto"):
            token.add_(0).backward()
    with torch.no_grad():
        assert not a.send("h", x).requires_grad
    assert x.grad is None


def in_inference_mode(call):
    with torch.inference_mode(), torch.enable_grad():
        call()


def in_a_transform(call):
    torch.func.grad(lambda x: (call(), x.sum())[1])(torch.ones(1))


@pytest.mark.parametrize("elsewhere", [in_inference_mode, in_a_transform])
def test_tokens_that_are_owed_nothing_share_nothing(join, elsewhere):
    client, hooked = join(), []
    _spare_tokens.clear()
    elsewhere(lambda: client.send("k", None))
    for _ in range(100):
        token = client.send("k", None)
        assert token == 0 and token.requires_grad and not token.is_inference()
        token.register_hook(hooked.append)
        token.add_(1).backward()
    assert hooked == [1] * 100


@pytest.mark.parametrize(
    ("mode", "grad"), [(torch.no_grad, "auto"), (torch.inference_mode, "auto"), (torch.enable_grad, "off")]
)
def test_declining_answers_none_at_once(pair, x, mode, grad):
    a, b = pair
    token = a.send("h", x * 2)
    with mode():
        h = b.recv("h", grad=grad)
    token.backward()
    assert x.grad is None and not h.requires_grad


def test_grad_off_detaches_the_value(pair, x):
    a, b = pair
    a.send("h", x, grad="off")
    assert not b.recv("h").requires_grad


def test_frozen_or_trainable_evaluating_or_training_leaves_no_stray_gradient(pair):
    a, b = pair
    for trainable, sender_trains, receiver_trains in list(itertools.product([False, True], repeat=3)) * 2:
        x, weight = torch.ones(2, requires_grad=trainable), torch.full((2,), 5.0, requires_grad=True)
        with torch.set_grad_enabled(sender_trains):
            token = a.send("h", x * 1)
        with torch.set_grad_enabled(receiver_trains):
            loss = (b.recv("h") * weight).sum()
        b.backward(loss)
        a.backward(token)
        assert (x.grad is not None) == (trainable and sender_trains and receiver_trains)


def send_every_step(client):
    x, gradients = torch.ones(1, requires_grad=True), []
    for _ in range(6):
        x.grad = None
        client.send("h", x * 2).backward()
        gradients.append(x.grad and x.grad.item())
    return gradients


def use_on_odd_steps(client):
    weight = torch.ones(1, requires_grad=True)
    for step in range(6):
        h = client.recv("h")
        client.backward(weight * h if step % 2 else weight * 1)


def test_a_value_used_on_odd_steps_only(run):
    assert run(send_every_step, use_on_odd_steps)[0] == [None, 2] * 3


def test_client_backward_declines_before_it_waits(pair, x):
    a, b = pair

    def answer_only_after_being_answered():
        a.send("unused", x * 1).backward()
        a.recv("back").sum().backward()

    serving = in_background(answer_only_after_being_answered)
    y, unused = torch.ones(1, requires_grad=True), b.recv("unused")
    b.backward(b.send("back", y))
    serving.result()
    assert x.grad is None and y.grad == 1 and unused.requires_grad


def test_client_backward_ends_only_its_own_threads_step(pair, x):
    a, b = pair
    mine, theirs = a.send("mine", x), a.send("theirs", x)
    kept, elsewhere = b.recv("mine"), in_background(b.recv, "theirs").result()
    b.backward()
    mine.backward()
    assert x.grad is None
    elsewhere.sum().backward()
    theirs.backward()
    assert x.grad.tolist() == [1, 1]
    with pytest.raises(tl.GradientError, match="answered already"):
        kept.sum().backward()


def test_a_failed_client_backward_answers_with_the_error(pair, x):
    a, b = pair
    token = a.send("h", x)
    h = b.recv("h") * 2
    h.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        b.backward(h.sum())
    with pytest.raises(tl.PeerLost, match="'b' failed with ZeroDivisionError"):
        token.backward()


def test_the_token_of_a_dropped_value_raises(pair, x):
    a, b = pair
    token = a.send("h", x)
    b.recv("h").sum()
    with pytest.raises(tl.GradientError, match="no gradient will come for 'h': 'b' dropped the value"):
        token.backward()
    token = a.send("h", x)
    b.recv("h").sum().backward()
    token.backward()
    assert x.grad.unique().tolist() == [1]


def test_nothing_is_raised_where_both_ends_drop_theirs(pair, x):
    a, b = pair
    for _ in range(3):
        a.send("h", x)
        b.recv("h")
        eventually(lambda: not b._member.ledger.owed)
    a.close()


@pytest.mark.parametrize("dropped_first", [False, True])
@pytest.mark.parametrize("next_call", ["send", "close"])
def test_a_gradient_for_a_dropped_token_is_raised_once(pair, x, dropped_first, next_call):
    a, b = pair
    tokens = [a.send("h", x)]
    if dropped_first:
        tokens.clear()
    b.recv("h").sum().backward()
    b.send("later", None)
    a.recv("later")
    tokens.clear()
    with pytest.raises(tl.GradientError, match="a gradient for 'h' is lost: it came from 'b'"):
        a.send("h", "refused") if next_call == "send" else a.close()
    if next_call == "send":
        a.send("h", "sent")
        assert b.recv("h") == "sent"
    a.close()


def test_a_gradient_for_a_sender_that_left_warns(pair, x):
    a, b = pair
    a.send("h", x)
    h = b.recv("h")
    a.close()
    with pytest.warns(tl.TensorlinkWarning, match="'h' has nowhere to go"):
        h.sum().backward()


def test_a_receiver_that_closes_first(pair, x):
    a, b = pair
    token = a.send("h", x)
    h = b.recv("h")
    b.close()
    with pytest.raises(tl.PeerLost, match=r"'h'.*'b' closed") as lost:
        token.backward()
    assert (lost.value.peer, lost.value.clean, h.requires_grad) == ("b", True, True)


def test_a_manual_receiver_answers_the_oldest_first(pair):
    a, b = pair
    xs = [torch.ones(2, requires_grad=True) for _ in range(3)]
    tokens = [a.send("h", {"x": x, "mask": torch.ones(1)}) for x in xs]
    with torch.no_grad():
        assert not any(b.recv("h", grad="manual")["x"].requires_grad for _ in xs)
    b.backward()  # leaves manual messages alone
    for wrong in ({"x": torch.ones(3)}, {"x": torch.ones(2).double()}, {"y": torch.ones(2)}, torch.ones(2)):
        with pytest.raises(tl.MismatchError, match="'h:grad'"):
            b.send("h:grad", wrong)
    b.send("h:grad", {"x": torch.full((2,), 7.0)})
    b.send("h:grad", None)
    b.isend("h:grad", {"x": torch.full((2,), 9.0), "mask": None}).wait()
    a.backward(*tokens)
    assert [None if x.grad is None else x.grad[0] for x in xs] == [7, None, 9]


def test_a_manual_sender_gets_answers_in_send_order(pair, x):
    a, b = pair
    first = a.irecv("h:grad")
    for _ in range(3):
        a.send("h", (x, torch.arange(2), "tag"), grad="manual")
    received = [b.recv("h")[0] for _ in range(3)]
    (received[2] * 3).sum().backward()
    b.backward(received[0].sum())
    gradient, positions, tag = first.wait()
    assert (gradient.tolist(), positions, tag) == ([1, 1], None, "tag")
    assert a.recv("h:grad") is None and a.recv("h:grad")[0].tolist() == [3, 3] and x.grad is None


def test_both_sides_manual(pair, x):
    a, b = pair
    a.send("h", x, grad="manual")
    a.send("h", x, grad="manual")
    b.send("h:grad", b.recv("h", grad="manual") + 1)
    b.recv("h", grad="manual")
    b.close()
    assert a.recv("h:grad", shape=(2,)).tolist() == [2, 2]
    with pytest.raises(tl.PeerLost, match="'h:grad'"):
        a.recv("h:grad")


def test_a_gradient_with_nothing_to_answer(pair):
    a, b = pair
    a.send("h", torch.ones(2))
    b.recv("h", grad="manual")
    with pytest.raises(tl.GradientError, match="nothing to answer on 'h:grad'"):
        b.send("h:grad", torch.ones(2))


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: {"x": tensor}], ids=["lone", "nested"])
def test_the_gradient_of_a_message_that_expects_none_does_not_go_to_the_next(pair, x, wrap):
    a, b = pair
    for _ in range(3):  # the later rounds take the path of a key in steady use
        a.send("h", wrap(torch.ones(2)))
        token, x.grad = a.send("h", wrap(x)), None
        values = [b.recv("h", grad="manual") for _ in range(2)]
        frozen, trained = (each["x"] if isinstance(each, dict) else each for each in values)
        (5 * frozen.requires_grad_() + 7 * trained.requires_grad_()).sum().backward()
        with pytest.raises(tl.GradientError, match=r"'h' that expects none.*a later one from 'a'"):
            b.send("h:grad", wrap(frozen.grad))
        b.send("h:grad", wrap(trained.grad))
        token.backward()
        assert x.grad.tolist() == [7, 7]
        a.send("h", wrap(torch.ones(2)))
        b.recv("h", grad="manual")


def test_one_buffer_takes_messages_that_expect_a_gradient_and_others(pair, x):
    a, b = pair
    a.send("h", torch.ones(2))
    token, out = a.send("h", x), torch.zeros(2)
    for _ in range(2):
        b.recv("h", grad="manual", out=out)
    out.requires_grad_().sum().backward()
    b.send("h:grad", out.grad)
    token.backward()
    assert x.grad.tolist() == [1, 1]


def test_a_second_backward_on_either_side(pair, x):
    a, b = pair
    token = a.send("h", x)
    for root in (b.recv("h").sum(), token):
        root.backward(retain_graph=True)
        with pytest.raises(tl.GradientError, match=r"'h'.*one (backward )?pass"):
            root.backward()
    assert x.grad.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_create_graph_and_a_scaled_token_are_refused_and_lose_nothing(pair, x):
    a, b = pair
    token = a.send("h", x)
    loss = b.recv("h").sum()
    for root in (loss, token):
        with pytest.raises(tl.GradientError, match="create_graph"):
            torch.autograd.backward(root, create_graph=True)
    with pytest.raises(tl.GradientError, match=r"0\.5.*Scale the loss"):
        (token / 2).backward()
    loss.backward()
    token.backward()
    assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("call", ["send", "recv"])
def test_a_checkpoint_replay_is_refused(join, x, reentrant, call):
    client = join()
    client.send("h", torch.ones(2))

    def block(x):
        return (x + (client.send("h", x.detach()).detach() if call == "send" else client.recv("h"))).sin()

    with pytest.raises(tl.GradientError, match=r"'h'.*checkpointing"):
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    assert client.stats()["h"].messages == 1 + (call == "send")


def test_out_cannot_take_a_message_that_expects_a_gradient(pair, x):
    a, b = pair
    token, out = a.send("h", x), torch.zeros(2)
    with pytest.raises(tl.GradientError, match="out="):
        b.recv("h", out=out)
    assert not out.any() and b.recv("h", out=out, grad="off").all()
    token.backward()


def test_after_with_an_owed_token_needs_something_to_hang_it_on(pair, x):
    a, b = pair
    owed, plain = a.send("h", x), a.send("frozen", torch.ones(1))
    b.send("y", torch.ones(1))
    with pytest.raises(tl.GradientError, match=r"after=.*client\.backward"):
        a.recv("y", after=[plain, owed])
    assert a.recv("y", after=plain) == 1


def test_a_backward_that_timed_out_can_be_repeated(pair, x):
    a, b = pair
    token = a.send("h", x, timeout=0.05)
    h = b.recv("h")
    with pytest.raises(tl.LinkTimeout, match="gradient of 'h' from 'b'"):
        token.backward()
    h.sum().backward()
    b.send("later", None)
    a.recv("later")
    token.backward()
    assert x.grad.tolist() == [1, 1]
