"""A deferred tensor reads nothing until it is asked to."""

import torch
from torch import nn

from tensorlink._torch.weights import Deferred


def test_operators_are_noted_and_run_on_reading():
    def read():
        reads.append(None)
        return stored.clone()

    def convert(tensor):
        return torch.stack([tensor[...].to("cpu", torch.float16)] * 2).transpose(1, 2).contiguous().chunk(2, 1)[1]

    stored, reads = torch.randn(3, 4), []
    weight = nn.Parameter(convert(Deferred.of(stored, read)))
    assert (weight.shape, weight.dtype, weight.device.type, reads) == ((2, 2, 3), torch.float16, "cpu", [])
    assert torch.equal(weight.read(), convert(stored))
    assert torch.equal(weight, convert(stored)) and not torch.equal(weight, weight + 1)


def test_a_change_reaches_the_tensor_but_not_what_was_made_of_it():
    tensor = Deferred.of(torch.empty(2), lambda: torch.ones(2))
    earlier = tensor * 2
    tensor.add_(2)
    tensor.data = tensor.data + 1
    assert [tensor.read().tolist(), earlier.read().tolist()] == [[4, 4], [2, 2]]
