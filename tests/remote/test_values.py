"""Arguments and results of every kind carry gradients, and one that cannot be rebuilt blocks nothing."""

import copy
import dataclasses
from typing import NamedTuple

import pytest
import torch
from torch import nn

import tensorlink as tl

from ..support.helpers import eventually
from .support import Counting, assert_same_gradients


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    note: str


class Result(NamedTuple):
    best: torch.return_types.max
    spread: "Gaussian"
    twice: list


class Gaussian(torch.distributions.Normal):
    """Both of its functions make new tensors, so only the client's own walk can tell which ones travel."""


tl.register_type(Gaussian, lambda each: (each.loc, each.scale.log()), lambda parts: Gaussian(parts[0], parts[1].exp()))


class Model(nn.Linear):
    def forward(self, batch, *, prior, same):
        assert (type(batch), batch.note) == (Batch, "note") and same is batch.x
        h = super().forward(batch.x + same) * prior.scale
        return Result(h.max(0), Gaussian(h, h.exp()), [h, h])


def test_objects_carry_gradients_both_ways(serve):
    model, x, scale = Model(4, 4), torch.randn(3, 4, requires_grad=True), torch.ones(4, requires_grad=True)
    expected = copy.deepcopy((model, x, scale))
    for module, inputs, its_scale in ((serve(model), x, scale), expected):
        result = module(Batch(inputs, "note"), prior=Gaussian(torch.zeros(4), 2 * its_scale), same=inputs)
        assert type(result) is Result and result.twice[0] is result.twice[1]
        (result.best.values.sum() + result.spread.entropy().sum() + result.twice[0].square().sum()).backward()
    assert_same_gradients((model, x, scale), expected)


def test_inputs_that_get_one_gradient_keep_their_own(serve):
    a, b, remote = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), serve(torch.add)
    for _ in range(2):
        remote(a, b).exp().log().sum().backward()
    torch.testing.assert_close([a.grad, b.grad], [torch.full((2,), 2.0)] * 2)


@pytest.mark.slow
def test_a_hugging_face_model_is_served_as_it_is(serve):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model, tokens = transformers.BertForMaskedLM(config).eval(), torch.randint(20, (2, 5))
    expected = copy.deepcopy(model)
    outputs = [each(input_ids=tokens, labels=tokens, output_hidden_states=True) for each in (serve(model), expected)]
    assert type(outputs[0]) is type(outputs[1])
    for output in outputs:
        (output.loss + output.hidden_states[0].square().sum()).backward()
    assert_same_gradients([model], [expected])


class Brittle:
    def __init__(self, tensor):
        self.tensor = tensor


tl.register_type(Brittle, lambda each: each.tensor, lambda tensor: 1 / 0)


def test_a_value_that_cannot_be_rebuilt_is_an_error_and_blocks_nothing(serve):
    model, x = Counting(), torch.ones(4, requires_grad=True)
    remote = serve(lambda x, wrap=False: Brittle(model(x)) if wrap else x)
    with pytest.raises(tl.RemoteError, match=r"MismatchError.*Brittle"):
        remote(Brittle(x))
    with pytest.raises(tl.MismatchError, match=r"service 'model'.*Brittle") as kept:
        remote(x, wrap=True)
    eventually(lambda: not model.graphs)
    assert kept.value and remote(3) == 3


def test_compress_applies_to_arguments_results_and_both_gradients(serve, caller):
    serve(lambda x: x * 2)
    x, direction = torch.randn(1 << 16, requires_grad=True), torch.randn(1 << 16)
    y = tl.RemoteModule("model", caller, compress="int8")(x)
    y.dot(direction).backward()
    torch.testing.assert_close([y, x.grad], [2 * x, 2 * direction], atol=0.1, rtol=0)
    assert [each.wire_bytes < 0.3 * each.bytes for each in caller.stats().values()] == [True, True]
    with pytest.raises(ValueError, match="compress must be"):
        tl.RemoteModule("model", caller, compress="zip")
