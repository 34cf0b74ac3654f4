"""One tensor that is in a value twice, and two tensors over the same elements."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tensorlink as tl
from tensorlink._values.encode import flatten

from ..support.helpers import assert_same_bits
from .kinds import Batch
from .test_codec import round_trip, tensors

each_size = pytest.mark.parametrize("length", [3, 20_000])


@each_size
@pytest.mark.with_nccl
def test_one_object_arrives_as_one_and_gets_its_whole_gradient(pair, length):
    a, b = pair
    x = torch.ones(length, requires_grad=True)
    token = a.send("k", {"first": x, "again": Batch(x, x.detach())})
    got = b.recv("k")
    assert got["first"] is got["again"].x
    assert not got["again"].n.requires_grad
    (got["first"] + 2 * got["again"].x).sum().backward()
    token.backward()
    assert torch.equal(x.grad, torch.full_like(x, 3))
    assert a.stats()["k"].bytes == b.stats()["k"].bytes == x.nbytes


def test_empty_and_sparse_tensors_are_one_object_too():
    for tensor in (torch.ones(0), torch.eye(2).to_sparse()):
        first, second = round_trip([tensor, tensor])
        assert first is second


@pytest.mark.parametrize("sender", ["auto", "manual"])
@pytest.mark.parametrize("receiver", ["auto", "its .grad", "each place", "one place"])
def test_a_repeated_tensor_is_counted_once_by_hand(join, sender, receiver):
    client, x = join(), torch.ones(1, requires_grad=True)
    token = client.send("k", [x, x], grad=sender)
    first, second = client.recv("k", grad="auto" if receiver == "auto" else "manual")
    (first.requires_grad_() + 2 * second.requires_grad_()).backward()
    if receiver == "its .grad":
        client.send("k:grad", [first.grad, second.grad])
    elif receiver != "auto":
        client.send(
            "k:grad", [torch.ones(1), torch.full((1,), 2.0)] if receiver == "each place" else [None, first.grad]
        )
    if sender == "manual":
        x.backward(sum(each for each in client.recv("k:grad") if each is not None))
    token.backward()
    assert x.grad.item() == 3


@pytest.mark.parametrize("sender", ["auto", "manual"])
@pytest.mark.parametrize("is_one_leaf", [False, True])
def test_equal_gradients_count_once_only_if_they_are_those_of_one_leaf(join, sender, is_one_leaf):
    client, x = join(), torch.ones(1, requires_grad=True)
    token = client.send("k", [x, x], grad=sender)
    leaves = [(each if is_one_leaf else each.detach()).requires_grad_() for each in client.recv("k", grad="manual")]
    gradients = torch.autograd.grad(leaves[0] + leaves[1], leaves)  # one object for both terms
    client.send("k:grad", [each.clone() for each in gradients] if is_one_leaf else list(gradients))
    if sender == "manual":
        x.backward(sum(client.recv("k:grad")))
    token.backward()
    assert x.grad.item() == 2


@each_size
def test_the_two_terms_of_a_sum_get_gradients_of_their_own(join, length):
    client, x, y = join(), torch.ones(length, requires_grad=True), torch.ones(length, requires_grad=True)
    for _ in range(2):
        token = client.send("k", [x, y])
        torch.add(*client.recv("k")).backward(torch.ones(length))
        token.backward()
    assert x.grad.unique().tolist() == y.grad.unique().tolist() == [2]


@each_size
def test_the_same_elements_travel_once_and_arrive_apart(length):
    weight = torch.randn(2, length)
    sent = [weight, weight.detach(), weight.T, weight.view(-1)]
    assert flatten(sent).host_size == flatten(sent[2::-1]).host_size == weight.nbytes
    got = round_trip(sent)
    for number, tensor in enumerate(got):
        assert tensor.is_contiguous() and tensor.data_ptr() % 64 == 0
        assert torch.equal(tensor, sent[number])
        tensor.zero_()


@settings(max_examples=60)
@given(tensors(), st.data())
def test_any_views_of_one_tensor_keep_their_own_values(tensor, data):
    permuted = tensor.permute(data.draw(st.permutations(range(tensor.ndim))))
    sent = data.draw(st.permutations([tensor, tensor.detach(), permuted, tensor.conj(), tensor.reshape(-1)]))
    for got, expected in zip(round_trip(sent), sent, strict=True):
        assert_same_bits(got, expected)


def test_views_that_only_look_alike():
    square, images = torch.randn(4, 4), torch.randn(2, 3, 4, 5)
    windows, last = square.view(-1).unfold(0, 3, 1)[:3], images.contiguous(memory_format=torch.channels_last)
    sent = [square[:2], square[:, :2], square[:2].view(torch.int32), windows, windows.T, last, last.permute(0, 2, 3, 1)]
    for got, expected in zip(round_trip(sent), sent, strict=True):
        assert_same_bits(got, expected)


def test_copies_count_toward_the_limit():
    huge = torch.zeros(1).expand(1 << 32)
    with pytest.raises(ValueError, match="limits of one message"):
        flatten([huge.detach() for _ in range(5)])


def model(is_tied):
    pair = nn.Sequential(nn.Embedding(200, 64), nn.Linear(64, 200, bias=False))
    if is_tied:
        pair[1].weight = pair[0].weight
    return pair


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("keep_vars", [False, True])
def test_tied_weights_fill_a_tied_or_an_untied_model(join, is_tied, keep_vars):
    client, source, replica = join(), model(True), model(is_tied)
    client.send("k", source.state_dict(keep_vars=keep_vars), grad="off")
    client.recv("k", out=replica.state_dict())
    torch.testing.assert_close(replica.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert client.stats()["k"].bytes == source[0].weight.nbytes


def test_a_transpose_does_not_fit_a_tied_entry(join):
    client, square, target = join(), torch.randn(2, 2), torch.zeros(2, 2)
    client.send("k", [square, square.T])
    with pytest.raises(tl.MismatchError, match="tied"):
        client.recv("k", out=[target, target])
    assert torch.equal(client.recv("k", out=[target, torch.zeros(2, 2)])[1], square.T)
