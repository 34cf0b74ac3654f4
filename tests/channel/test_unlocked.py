"""On either wire, every form of call goes without the lock once its key and its layout are in use."""

import pytest
import torch

import tensorlink as tl
from tensorlink._calls import replies, send

from .traffic import assert_settled, be_patient, number_of, numbered, until

IN_A_ROW = 10


def count_calls(monkeypatch, *places):
    def counting(function):
        def counted(*arguments):
            calls.append(function)
            return function(*arguments)

        return counted

    calls = []
    for owner, name in places:
        monkeypatch.setattr(owner, name, counting(getattr(owner, name)))
    return calls


def until_steady(is_unlocked, in_a_row=IN_A_ROW):
    """Not always, since a background thread has its turn now and then."""
    rounds = [False]
    for number in until(lambda: all(rounds[-in_a_row:])):
        rounds.append(is_unlocked(number))


def lone(a, b, number):
    a.send("k", numbered(number))
    assert number_of(b.recv("k")) == number


def checked(a, b, number):
    a.send("k", numbered(number))
    assert number_of(b.recv("k", shape=(16,), dtype=torch.int64)) == number


def into_out(a, b, number):
    a.send("k", numbered(number))
    assert b.recv("k", out=(out := numbered(-1))) is out
    assert number_of(out) == number


def by_handles(a, b, number):
    receive = b.irecv("k")
    a.isend("k", numbered(number)).wait()
    assert number_of(receive.wait()) == number


def nested(a, b, number):
    a.send("k", {"x": numbered(number, 3), "more": [numbered(number + 1), (number, 0.5)]})
    value = b.recv("k")
    assert (number_of(value["x"]), number_of(value["more"][0]), value["more"][1]) == (number, number + 1, (number, 0.5))


def a_number(a, b, number):
    a.send("k", number)
    assert b.recv("k") == number


def gradient(a, b, number):
    x = torch.ones(4, requires_grad=True)
    token = a.send("k", x)
    (b.recv("k") * number).sum().backward()
    token.backward()
    assert x.grad.tolist() == [number] * 4


def declined_gradient(a, b, _):
    x = torch.ones(4, requires_grad=True)
    token = a.send("k", x)
    assert not b.recv("k", grad="off").requires_grad
    token.backward()
    assert x.grad is None


def nested_gradients(a, b, number):
    x, y = torch.ones(4, requires_grad=True), torch.ones(2, requires_grad=True)
    token = a.send("k", {"x": x, "y": y, "step": number})
    value = b.recv("k")
    b.backward((value["x"] * value["step"]).sum() + (value["y"] * 2).sum())
    a.backward(token)
    assert (x.grad.tolist(), y.grad.tolist()) == ([number] * 4, [2, 2])


def request(a, b, number):
    handle = a.request("requests", numbered(number))
    asked = b.listener.next(20)
    asked.reply(asked.open() + 1)
    assert number_of(handle.wait().open()) == number + 1


# Each with the number of its frames.
EXCHANGES = {
    **dict.fromkeys([lone, checked, into_out, by_handles, nested, a_number], 1),
    **dict.fromkeys([gradient, declined_gradient, nested_gradients, request], 2),
}


@pytest.mark.parametrize("exchange", EXCHANGES, ids=lambda exchange: exchange.__name__)
def test_neither_end_takes_the_lock(a, b, monkeypatch, exchange):
    def tally():
        return len(locks), a._member.ledger.reads + b._member.ledger.reads

    def is_unlocked(number):
        locked, read = tally()
        exchange(a, b, number)
        return tally() == (locked, read + EXCHANGES[exchange])

    b.listener = b.listen("requests")
    be_patient(a)
    be_patient(b)
    locks = count_calls(monkeypatch, (a._member, "call"), (b._member, "call"))
    until_steady(is_unlocked)
    assert_settled(a, b)


def test_a_remote_call_and_its_backward_pass_send_without_the_lock(a, b, monkeypatch):
    def is_unlocked(_):
        before, x = len(locks), torch.ones(4, requires_grad=True)
        (remote(x) * 2).sum().backward()
        assert torch.equal(x.grad, 2 * layer.weight[0])
        return len(locks) == before

    layer = torch.nn.Linear(4, 1)
    locks = count_calls(monkeypatch, (send, "submit"), (replies, "_submit_reply"))
    with tl.serve("layer", b, layer):
        remote = tl.RemoteModule("layer", a)
        until_steady(is_unlocked)
