"""A split model still answers as a model."""

import contextlib
import warnings

import pytest
import torch
from torch import nn

from tensorlink import PeerLost
from tensorlink.pipeline import SplitError

from .cases import RIGHT
from .families import batches, make
from .support import Net, on_stages, rows


class Placed(Net):
    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.register_buffer("count", torch.zeros(()))

    @property
    def device(self):
        return next(each.device for each in self.parameters())


def test_it_is_converted_and_loaded_on_every_stage():
    def work(stage):
        model = stage.module
        stage.step(rows())
        with torch.device("cpu"):
            assert model.device == torch.device("cpu")
        assert model.to("cpu", torch.float16).cpu().double().to(model.device) is model
        assert {each.dtype for each in (*model.parameters(), *model.buffers())} == {torch.float64}
        assert {each for each in model.parameters() if each.device.type != "meta"} == set(stage.parameters())
        with warnings.catch_warnings(record=True) as caught:
            report = model.load_state_dict(state)
        assert not caught and not any(report)
        with pytest.raises(RuntimeError, match="Missing key"):
            model.load_state_dict({key: each for key, each in state.items() if key != "blocks.0.count"})
        return stage.forward([x.double() for x in rows()]), stage.full_state_dict()

    whole = Placed().double()
    whole.load_state_dict(state := {key: each + 1 for key, each in whole.state_dict().items()})
    (_, found), _, (outputs, _) = on_stages(Placed(), 3, work)
    torch.testing.assert_close(found, state)
    torch.testing.assert_close(outputs, [whole(x.double()) for x in rows()])


def test_what_would_cover_one_share_is_refused():
    def work(stage):
        model = stage.module
        torch.testing.assert_close(model.state_dict(), whole.state_dict())  # it is still whole
        stage.step(rows())
        with pytest.raises(SplitError, match="full_state_dict"):
            model.state_dict()
        block = model.blocks[2 * stage.index]
        assert not any(each.is_meta for each in block.state_dict().values())
        before = [each.grad.clone() for each in stage.parameters()]
        for parameters in (model.parameters(), list(stage.parameters())):
            with pytest.raises(SplitError, match=r"stage\.clip_grad_norm_"):
                nn.utils.clip_grad_norm_(parameters, 1e-3)
        torch.testing.assert_close([each.grad for each in stage.parameters()], before)
        nn.utils.clip_grad_norm_(block.parameters(), 1e-3)
        assert block.linear.weight.grad.norm() <= 1e-3

    whole = Net()  # here, since threads would share the generator that it seeds
    on_stages(whole, 2, work)


def test_one_stage_is_the_whole_model():
    def work(stage):
        stage.step(rows())
        return stage.module.state_dict(), nn.utils.clip_grad_norm_(stage.parameters(), 1e9), stage.clip_grad_norm_(1e9)

    ((state, norm, expected),) = on_stages(Net(), 1, work)
    torch.testing.assert_close((state, norm), (Net().state_dict(), expected))


@pytest.mark.slow
def test_a_loaded_model_changes_its_mode_between_steps(tmp_path):
    def work(stage):
        losses = []
        for is_training in (True, False, True):
            assert stage.module.train(is_training).device == torch.device("cpu")
            losses.append(stage.step(batches("llama")[:1]))
        assert stage.module.dtype == torch.float32
        with pytest.raises(SplitError, match=r"stage\.save_pretrained"):
            stage.module.save_pretrained(tmp_path / str(stage.index))
        return losses

    make("llama").save_pretrained(tmp_path)
    model = type(make("llama")).from_pretrained(tmp_path)
    *_, losses = on_stages(model, 3, work, at=["model.layers.2", "model.norm"])
    torch.testing.assert_close(losses, [model(**batches("llama")[0]).loss] * 3)


@pytest.mark.parametrize("call", ["full_state_dict", "save"])
def test_a_buffer_is_saved_after_a_ctrl_c_before_its_stage_learnt_that_it_has_the_true_one(call, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    def work(stage):
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt, PeerLost):
            if stage.index == 1:
                patch.setattr(stage._holdings, "_check_changes", interrupt)
            stage.forward(rows())
        if call == "save":
            stage.save(tmp_path)
            stage.load(tmp_path)
        return stage.full_state_dict()

    model = RIGHT["a_buffer_that_one_stage_changes"]()
    state, _ = on_stages(model, 2, work)
    for x in rows():
        model(x)
    torch.testing.assert_close(state, model.state_dict())
