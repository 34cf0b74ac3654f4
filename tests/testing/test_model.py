import pytest
import torch
from torch import nn

from tensorlink.testing import assert_model_splits


def make(*middle):
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Linear(4, 4))


def test_a_faithful_split_passes_and_leaves_the_model_alone():
    model, x = make(), torch.randn(3, 4)
    assert_model_splits(model, [x], [x], loss_fn=nn.functional.mse_loss)
    assert model(x).shape == (3, 4)
    assert all(each.grad is None for each in model.parameters())


def test_a_difference_is_named():
    with pytest.raises(AssertionError, match=r"in step 1, .* the loss is off"):
        assert_model_splits(make(nn.Dropout()), [torch.randn(99, 4)], loss_fn=lambda output, _: output.sum())


def test_what_would_prove_nothing_is_an_error():
    with pytest.raises(ValueError, match="not finite"):
        assert_model_splits(make(), [torch.randn(3, 4)], loss_fn=lambda output, _: output.sum() * torch.nan)
    with pytest.raises(TypeError, match="list of one or more"):
        assert_model_splits(make(), torch.randn(3, 4))
