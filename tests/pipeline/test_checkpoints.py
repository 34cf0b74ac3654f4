"""`Stage.save` and `Stage.load`."""

import collections
import copy
import errno
import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import tensorlink as tl
from tensorlink.pipeline import Stage
from tensorlink.pipeline._checkpoints import saving, tensors

from .runs import assert_same, go_on, micro_batches, on_split, stage_of, train_step, training, unsplit_weights
from .support import SCHEDULES, WIDTH, batches, layers, on_stages, step

STORED = Path(__file__).with_name("checkpoint_v1")  # never written again: later versions must go on reading it


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def until(folder, steps):
    return functools.partial(go_on, folder, steps)


def snapshot(stage, optimizer, scheduler):
    weights = {name: each.detach() for name, each in stage.named_parameters()}
    return copy.deepcopy([weights, optimizer.state_dict()["state"], scheduler.get_last_lr(), stage.state_dict()])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_resumed_run_is_the_run_that_never_stopped(tmp_path, schedule):
    options = {"dropout": 0.3, "schedule": schedule, "chunks": 1 + (schedule == "interleaved")}
    expected = on_split(until(tmp_path / "whole", 3), 2, **options)[0]
    stopped = on_split(until(tmp_path / "run", 1), 2, **options)[0]
    assert_same(on_split(until(tmp_path / "run", 3), 2, start=1, seed=None, **options)[0], expected)
    assert not any(map(torch.equal, stopped.values(), expected.values()))
    assert len(list((tmp_path / "run").iterdir())) == 2


@pytest.mark.slow
@pytest.mark.parametrize("borrows", [False, True])
def test_a_split_model_goes_on_in_any_shape(tmp_path, borrows):
    shapes = [(2, 1, {}), (3, 2, {}), (1, 3, {}), (2, 1, {"chunks": 2}), (2, 2, {"at": ["blocks.1"]})]
    for done, (stages, replicas, options) in enumerate(shapes):
        weights = on_split(until(tmp_path, done + 1), stages, replicas, start=done, borrows=borrows, **options)
        expected = unsplit_weights(done + 1, borrows=borrows)
        torch.testing.assert_close(weights[::stages], [expected] * replicas, rtol=1e-6, atol=1e-8)


def test_a_checkpoint_of_the_first_version_loads(tmp_path):
    shutil.copytree(STORED, tmp_path / "run")
    weights = on_split(until(tmp_path / "run", 5), 3, start=1)[0]
    torch.testing.assert_close(weights, unsplit_weights(5), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_stages_that_were_cut_by_hand_go_back_to_their_checkpoint(tmp_path, schedule):
    def work(stage):
        optimizer = torch.optim.NAdam(stage.parameters()) if stage.index else None

        def train():
            stage.module.zero_grad()
            step(stage, *batches(2))
            optimizer and optimizer.step()
            return copy.deepcopy(stage.module.state_dict())

        def validate():
            with torch.no_grad():
                step(stage, *batches(1))

        train()
        validate()
        stage.save(tmp_path, optimizer=optimizer)
        expected = train()
        train()
        assert stage.load(tmp_path, optimizer=optimizer) == 1
        assert all(each.grad is None for each in stage.parameters())
        validate()
        validate()
        stage.load(tmp_path, optimizer=optimizer)
        validate()
        assert_same(train(), expected)

    modules = [nn.Sequential(each, nn.BatchNorm1d(WIDTH), nn.Dropout()) for each in layers(4)]
    for module in modules:
        module.register_forward_pre_hook(lambda module, _: module.train(torch.is_grad_enabled()) and None)
    on_stages(modules, work, schedule=schedule, seed=0)
    with pytest.raises(tl.MismatchError, match="Only a model that split"):
        on_stages(layers(3), lambda stage: stage.load(tmp_path))


def test_each_replica_and_each_end_keeps_the_state_of_its_own_objects(tmp_path):
    def save(stage):
        stage.save(tmp_path, everywhere=Holder([stage.index, stage.replica]), data=None if stage.index else Holder(7))

    def load(stage):
        everywhere, data = Holder(), Holder()
        stage.load(tmp_path, everywhere=everywhere, data=data)
        return *everywhere.state, data.state

    on_split(save, 2, 2)
    assert on_split(load, 3, 3) == [(stage, replica, 7) for replica in (0, 1, 0) for stage in (0, 0, 1)]
    on_split(lambda stage: stage.save(tmp_path, average=Holder(torch.full([2], stage.index / 2))), 2)
    with pytest.raises(tl.MismatchError, match="tensors of its own for 'average'"):
        on_split(lambda stage: stage.load(tmp_path, average=Holder()), 3)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        self.waves = nn.Parameter(torch.randn(3, dtype=torch.complex128))
        self.narrow = nn.Parameter(torch.randn(3, dtype=torch.bfloat16))
        self.long = nn.Parameter(torch.randn(2_500_000))
        self.register_buffer("part", self.long.detach()[:5])
        self.register_buffer("empty", torch.zeros(0, 2))
        self.lazy = nn.LazyLinear(2)
        self.note = torch.rand(()).item()

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_odd_weights_and_states_come_back_as_they_were(join, tmp_path):
    plain = [None, (1, 2**70, -0.0), {3: {"é\ud800"}, (1, 2): b"\0"}, collections.Counter("aab"), float("-inf"), 1j]
    plain += [torch.Size([2]), torch.int8, collections.deque([1], 4), np.float32(0.1), {"tensor": 1}]
    arrays = [np.arange(6).reshape(2, 3).T, torch.eye(2).to_sparse(), torch.tensor(True), torch.arange(4)[::2]]
    outside = nn.Parameter(torch.ones(2))

    def parts(module, outside):
        optimizer = torch.optim.NAdam([module.narrow, outside])
        scaler, generator = torch.amp.GradScaler("cpu"), torch.Generator()
        stage = Stage(module, join(), 0, 1, scaler=scaler, name=str(id(module)))
        return stage, scaler, {"optimizer": optimizer, "held": Holder(), "generator": generator}

    stage, scaler, stateful = parts(module := Odd(), outside)
    module.lazy(torch.ones(5))
    scaler.scale(module.narrow.sum() + outside.sum()).backward()
    scaler.step(stateful["optimizer"])
    scaler.update(8.0)
    stateful["held"].state = plain, arrays
    stateful["generator"].manual_seed(3)
    stage.save(tmp_path, **stateful)

    stage, scaler, loaded = parts(other := Odd(), new := nn.Parameter(torch.zeros(2)))
    stage.load(tmp_path, **loaded)
    assert_same([other.state_dict(), new], [module.state_dict(), outside])
    assert_same(loaded["optimizer"].state_dict()["state"], stateful["optimizer"].state_dict()["state"])
    assert repr(loaded["held"].state[0]) == repr(plain)
    assert_same(loaded["held"].state[1], arrays)
    assert (scaler.get_scale(), loaded["generator"].initial_seed()) == (8, 3)


def flip(path, place):
    contents = bytearray(path.read_bytes())
    contents[place] ^= 1
    path.write_bytes(contents)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def find(folder, pattern):
    return next(folder.rglob(pattern))


DAMAGES = [
    (lambda run: flip(find(run, "stage1-1.safetensors"), -3), "fails the checksum of"),
    (lambda run: flip(find(run, "stage1-1.safetensors"), 8), "cannot be read"),
    (lambda run: find(run, "stage0-1.safetensors").write_bytes(b""), "cannot be read"),
    (lambda run: find(run, "stage1-1.safetensors").unlink(), "is missing"),
    (lambda run: find(run, "stage1.json").unlink(), "has no .*stage1.json"),
    (lambda run: shutil.copy(find(run, "stage0.json"), find(run, "stage1.json")), "belongs to another stage"),
    (lambda run: edit(find(run, "stage1.json"), "0.1", "0.2"), "fails its checksum"),
    (lambda run: edit(run / "tensorlink.json", '"steps": 3', '"steps": 4'), "fails its checksum"),
    (lambda run: edit(run / "tensorlink.json", '"version": 1', '"version": 2'), "has format version 2"),
    (lambda run: (run / "tensorlink.json").write_bytes(b"\xff{"), "is not JSON"),
    (lambda run: (run / "tensorlink.json").write_text("[]"), "not a file of a tensorlink checkpoint"),
]


def test_a_damaged_or_foreign_checkpoint_is_refused_everywhere_and_changes_nothing(tmp_path):
    for number, (damage, _) in enumerate(DAMAGES):
        damage(Path(shutil.copytree(STORED, tmp_path / str(number))))
    on_split(lambda stage: stage.save(tmp_path / "wide"), 1, width=9)
    on_stages(layers(2), lambda stage: stage.save(tmp_path / "by hand"))

    def work(stage):
        stateful = training(stage.named_parameters())
        train_step(stage, 9, **stateful)
        before = snapshot(stage, **stateful)
        stage.save(tmp_path / "held", held=Holder({"weight": 1}), **stateful)
        others = {"held": nn.Linear(1, 1) if stage.index else (held := Holder("mine"))}
        cases = [(tmp_path / str(number), {}, text) for number, (_, text) in enumerate(DAMAGES)]
        cases += [
            (tmp_path / "wide", {}, r"shape of 'embedding.weight' is \[11, 8\] here, but \[11, 9\]"),
            (tmp_path / "by hand", {}, r"that Stage\(\) made"),
            (STORED, {"data": Holder()}, "no object named 'data'"),
            (STORED, {"optimizer": torch.optim.SGD(stage.parameters())}, "class SGD here, but AdamW"),
            (STORED, {"optimizer": torch.optim.AdamW(stage.parameters())}, "Group the parameters as they were"),
            (tmp_path / "held", others, "'held' does not take the state"),
            (STORED if stage.index else tmp_path, {}, "do not all see the same files"),
        ]
        for folder, changes, text in cases:
            with pytest.raises(tl.MismatchError, match=text):
                stage.load(folder, missing_ok=True, **stateful | changes)
            assert_same(snapshot(stage, **stateful), before)
        assert stage.index or held.state == "mine"
        assert stage.load(STORED, **stateful) == 3

    on_split(work, 2)


def test_its_json_may_be_formatted_anew(tmp_path):
    for path in Path(shutil.copytree(STORED, tmp_path / "run")).rglob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert on_split(lambda stage: stage.load(tmp_path / "run"), 1) == [3]


def test_a_folder_without_a_checkpoint(tmp_path):
    def work(stage):
        with pytest.raises(FileNotFoundError, match="there is no checkpoint"):
            stage.load(tmp_path)
        with torch.no_grad():
            stage.step(*micro_batches(0, stage))
        assert stage.load(tmp_path / "none", missing_ok=True) == 0
        stage.step(*micro_batches(0, stage))
        with pytest.raises(FileNotFoundError, match="cannot start anew after 1 steps"):
            stage.load(tmp_path, missing_ok=True)

    on_split(work, 2)


def test_a_checkpoint_that_has_lost_its_manifest_is_not_taken_for_none(tmp_path):
    on_split(until(tmp_path, 1), 1)
    (tmp_path / "tensorlink.json").unlink()
    with pytest.raises(tl.MismatchError, match=r"tensorlink\.json' is missing"):
        on_split(until(tmp_path, 1), 1)


def test_a_save_after_a_ctrl_c_in_load_does_not_replace_the_checkpoint(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def work(stage):
        with pytest.raises((KeyboardInterrupt, tl.PeerLost)):
            stage.load(tmp_path / "run")
        with pytest.raises(tl.MismatchError, match="was cut short"):
            stage.save(tmp_path / "run")
        stage.save(tmp_path / "other")

    shutil.copytree(STORED, tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(tensors.TensorReader, "fill", interrupt)
        on_split(work, 2)
    assert on_split(lambda stage: stage.load(tmp_path / "run"), 1) == [3]


def test_a_save_that_fails_leaves_the_earlier_checkpoint_and_nothing_else(tmp_path, monkeypatch):
    def failing(values, path):
        save_file(values, STORED / "tensorlink.json" / "x" if "stage1" in path.name else path)

    def work(stage):
        stateful = training(stage.named_parameters())
        train_step(stage, stage.load(tmp_path / "run", **stateful), **stateful)
        with pytest.raises(OSError, match="stage1-1") as caught:
            stage.save(tmp_path / "run", **stateful)
        assert caught.value.errno == errno.ENOTDIR
        with pytest.raises((TypeError, tl.PeerLost), match="cannot save 'held/0', which is a function"):
            stage.save(tmp_path / "run", held=Holder([work] if stage.index == 0 else 1))
        with pytest.raises(tl.MismatchError, match="one folder, which their hosts share"):
            stage.save(tmp_path / ("other" if stage.index else "run"))
        stage.load_state_dict(stage.state_dict() | {"steps": stage.index})
        with pytest.raises(tl.MismatchError, match="different numbers of steps"):
            stage.save(tmp_path / "run")
        return stage.load(tmp_path / "run", **stateful)

    save_file = tensors.save_file
    shutil.copytree(STORED, tmp_path / "run")
    monkeypatch.setattr(tensors, "save_file", failing)
    assert on_split(work, 2) == [3, 3]
    assert {each.name for each in (tmp_path / "run").rglob("*")} == {each.name for each in STORED.rglob("*")}


def test_what_a_crash_has_left_is_no_checkpoint_and_is_cleared_away(join, tmp_path, monkeypatch):
    stage = stage_of(join(), 0, 1)
    (tmp_path / "notes.txt").touch()
    with monkeypatch.context() as patch:
        patch.setattr(saving, "commit", lambda *_: None)
        patch.setattr(saving, "tidy", lambda _: None)
        stage.save(tmp_path)
    assert stage.load(tmp_path, missing_ok=True) == 0
    stage.save(tmp_path)
    assert [each.name[:5] for each in sorted(tmp_path.iterdir())] == ["notes", "step0", "tenso"]
    assert find(tmp_path, "*.safetensors").stat().st_mode == (tmp_path / "notes.txt").stat().st_mode


def test_a_scaler_that_had_unscaled_can_do_so_again_after_a_load(join, tmp_path):
    scaler = torch.amp.GradScaler("cpu")
    stage = Stage(layers(1)[0], join(), loss_fn=mse_loss, scaler=scaler)
    optimizer = torch.optim.SGD(stage.parameters())
    stage.save(tmp_path)
    gradients = []
    for _ in range(2):
        stage.load(tmp_path)
        stage.step(*batches(1))
        scaler.unscale_(optimizer)
        gradients.append([each.grad for each in stage.parameters()])
    assert_same(*gradients)


def test_bad_arguments(join, tmp_path):
    stage = Stage(nn.Identity(), join())
    with pytest.raises(TypeError, match="folder must be a path"):
        stage.save("")
    with pytest.raises(TypeError, match=r"step= must be .* have state_dict"):
        stage.save(tmp_path, step=3)
    (tmp_path / "file").touch()
    for call in (stage.save, stage.load):
        with pytest.raises(NotADirectoryError):
            call(tmp_path / "file")
