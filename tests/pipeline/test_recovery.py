"""Going on after a call has failed, and after a stage has died."""

import contextlib
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from torch.nn.functional import mse_loss

import tensorlink as tl
from tensorlink.pipeline import Stage

from ..support.helpers import eventually, fail, in_background
from .runs import WORDS, assert_same, go_on, micro_batches, on_split, stage_of, train_step, training
from .support import SCHEDULES, batches, gradients, layers, step, unsplit_step
from .test_failures import Failing, outcome, outcomes


@pytest.mark.parametrize(
    "schedule", [each if each == "1f1b" else pytest.param(each, marks=pytest.mark.slow) for each in SCHEDULES]
)
def test_bad_batches_cost_a_run_nothing(schedule):
    def run(is_disturbed):
        def work(stage):
            stateful = training(stage.named_parameters())
            for number in range(3):
                if is_disturbed:  # in the first stage, in the last, or both in one replica only
                    data = [list(each) for each in micro_batches(number, stage)]
                    data[number % 2][-1] = data[number % 2][-1] + WORDS * (number == 0 or stage.replica)
                    with pytest.raises((IndexError, tl.PeerLost), match="out of"):
                        stage.step(*data)
                    assert all(each.grad is None for each in stage.parameters())
                train_step(stage, number, **stateful)
            return stage.full_state_dict()

        chunks = 1 + (schedule == "interleaved")
        return on_split(work, 2, 2, dropout=0.2, borrows=True, schedule=schedule, chunks=chunks)

    assert_same(run(is_disturbed=True), run(is_disturbed=False))


def test_a_failure_in_one_replicas_own_call_is_nothing_to_the_other():
    def work(stage):
        words, targets = micro_batches(0, stage)
        for _ in range(2):
            if stage.replica == 0:
                with pytest.raises((IndexError, tl.PeerLost), match="out of range"):
                    stage.forward([words[0] + WORDS])
                stage.forward(words)
            loss = stage.step(words, targets)
        return loss

    _, one, _, other = on_split(work, 2, 2)
    assert one == other


@pytest.mark.parametrize("call", ["step", "clip_grad_norm_"])
@pytest.mark.parametrize("in_call", [{0}, {1}, {0, 3}])
def test_a_run_is_saved_after_a_ctrl_c_that_found_only_some_stages_in_a_call(tmp_path, call, in_call):
    def interrupt(*_):
        raise KeyboardInterrupt

    def work(stage):
        train_step(stage, 0, **training(stage.named_parameters()))
        if 2 * stage.replica + stage.index in in_call:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(stage._chain.before or stage._chain.after, "recv", interrupt)
                stage.step(*micro_batches(1, stage)) if call == "step" else stage.clip_grad_norm_(1)
        stage.save(tmp_path)
        return stage.load(tmp_path)

    assert on_split(work, 2, 2) == [1] * 4


def test_a_validation_that_fails_leaves_the_gradients(join):
    def work(stage):
        step(stage, *batches(2))
        with torch.no_grad(), pytest.raises((ZeroDivisionError, tl.PeerLost)):
            step(stage, *batches(2))
        return stage.module[0].bias.grad

    modules = layers(2)
    modules[1].append(Failing("forward", 3))
    tied = lambda index: {"tied": {"bias": modules[index][0].bias}}  # noqa: E731
    modules[1][0].bias.data.copy_(modules[0][0].bias)
    first, last = outcomes([join(), join()], modules, work, tied)
    assert first is not None and torch.equal(first, last)


@pytest.mark.parametrize("name", [None, "another"])
def test_new_stages_inherit_nothing_and_may_take_turns_with_the_old(join, name):
    clients, modules, data = [join(max_pending_bytes=1) for _ in range(3)], layers(3), batches(4)
    expected = unsplit_step(layers(3), *data)
    modules[2].append(Failing("forward", 1))

    def work(index):
        old = Stage(modules[index], clients[index], index, 3, loss_fn=mse_loss, schedule="gpipe")
        assert isinstance(outcome(step, old, *data), ZeroDivisionError | tl.PeerLost)
        new = Stage(modules[index], clients[index], index, 3, loss_fn=mse_loss, name=name)
        losses = [step(stage, *data) for stage in (new, old, new)]
        assert isinstance(outcome(new.all_reduce, torch.ones(index)), tl.MismatchError | tl.PeerLost)
        clients[index].close(timeout=5)  # which finds nothing unread or lost
        return losses

    torch.testing.assert_close(
        [each.result() for each in [in_background(work, i) for i in range(3)]][2], [expected] * 3
    )


def test_a_second_pipeline_of_one_name_is_refused_and_disturbs_nothing(join):
    modules, data = layers(2), batches(2)
    stages = [Stage(modules[i], join(), i, 2, loss_fn=mse_loss) for i in range(2)]
    for _ in range(2):
        assert [each.result() for each in [in_background(step, stage, *data) for stage in stages]][1] is not None
        with pytest.raises(tl.KeyConflict):
            Stage(layers(1)[0], join(), 0, 2).step(*data)
    assert all(each is not None for each in gradients(modules[1]).values())


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_replacement_is_refused_until_it_has_loaded(join, tmp_path, victim):
    """Its weights are others, and it knows nothing of the weight that the last stage has borrowed."""
    options = {"dropout": 0.2, "borrows": True}
    expected = on_split(lambda stage: go_on(tmp_path / "whole", 3, stage), 3, **options)

    def work(rank):
        stage = stage_of(client := join(f"c{rank}"), rank, 3, **options)
        go_on(tmp_path / "run", 2, stage)
        if rank == victim:
            fail(client)
            eventually(lambda: len(heard) == 2)
            stage = stage_of(join("new"), rank, 3, start=1, **options)
        else:
            with pytest.raises(tl.PeerLost, match="ZeroDivisionError") as lost:
                stage.step(*micro_batches(2, stage))
            heard.append(lost.value.peer)
        for call in (lambda: stage.step(*micro_batches(2, stage)), stage.full_state_dict):
            with pytest.raises(tl.MismatchError, match="different numbers of steps"):
                call()
        return go_on(tmp_path / "run", 3, stage)

    heard = []
    assert_same([each.result() for each in [in_background(work, rank) for rank in range(3)]], expected)
    assert heard == [f"c{victim}"] * 2


def test_load_waits_for_a_stage_whose_death_nobody_has_heard_of(join, tmp_path):
    def work(rank):
        stage = stage_of(client := join(f"c{rank}"), rank, 2, 2)
        go_on(tmp_path, 1, stage)
        if rank == 3:
            stage = stage_of(join(client.name, replace=True), rank, 2, 2, start=1)
        return go_on(tmp_path, 2, stage)

    first, _, other, _ = (each.result() for each in [in_background(work, rank) for rank in range(4)])
    assert_same(first, other)


STAGES, REPLICAS, KILLS, STEPS_FOR_EACH = 2, 2, 20, 3
STEPS = (KILLS + 1) * STEPS_FOR_EACH
SAVING, LOADING = 1, 2


class Trap:
    """Kills its process in the middle of a save or a load, if it has been set."""

    def __init__(self, traps, rank):
        self.traps, self.rank = traps, rank

    def state_dict(self):
        self._spring(SAVING)

    def load_state_dict(self, _):
        self._spring(LOADING)

    def _spring(self, moment):
        if self.traps[self.rank] == moment:
            self.traps[self.rank] = 0
            os.kill(os.getpid(), signal.SIGKILL)


def shared_numbers(home, mode):
    """How many steps may be made, how many each rank has made, and its trap."""
    return np.split(np.memmap(home / "numbers", np.int32, mode, shape=9), [1, 5])


def survive(address, home, rank):
    folder, (allowed, reached, traps) = home / "run", shared_numbers(home, "r+")
    with tl.GroupClient(address, transport="zmq" if rank == 1 else "auto", timeout=60) as client:
        stage = stage_of(client, rank, STAGES, REPLICAS, dropout=0.2)
        stateful = training(stage.named_parameters()) | {"trap": Trap(traps, rank)}
        while True:
            with contextlib.suppress(tl.PeerLost):
                for number in range(stage.load(folder, missing_ok=True, **stateful), STEPS):
                    if number % 2 == 0:
                        stage.save(folder, **stateful)
                    while stage.broadcast(number >= int(allowed[0])):
                        time.sleep(0.01)
                    train_step(stage, number, **stateful)
                    reached[rank] = number + 1
                break
        stage.save(folder)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_run_whose_stages_are_killed_at_random_ends_as_one_that_never_failed(server, tmp_path):
    context, ranks, chance = multiprocessing.get_context("forkserver"), range(STAGES * REPLICAS), random.Random(0)
    allowed, reached, traps = shared_numbers(tmp_path, "w+")
    processes = {}

    def start(rank):
        arguments = server.address, tmp_path, rank
        processes[rank] = context.Process(target=survive, args=arguments)
        processes[rank].start()

    def replace(rank):
        processes[rank].join(60)
        assert processes[rank].exitcode == -signal.SIGKILL
        processes.pop(rank).close()
        start(rank)

    try:
        list(map(start, ranks))
        for kill in range(KILLS):
            victim, other = chance.sample(ranks, 2)
            traps[other] = {1: SAVING, 3: LOADING}.get(kill % 5, 0)
            allowed[0] += STEPS_FOR_EACH
            time.sleep(chance.uniform(0, 0.05))
            processes[victim].kill()
            replace(victim)
            if kill % 5 in (1, 3):
                replace(other)
            if kill % 5 != 4:  # else the next kill comes while they look for each other
                eventually(lambda: min(reached) == allowed[0], 60)
        allowed[0] = STEPS
        for process in processes.values():
            process.join(60)
        assert [each.exitcode for each in processes.values()] == [0] * 4
    finally:
        for process in processes.values():
            process.kill()
            process.join()
            process.close()

    def weights(stage):
        assert stage.load(tmp_path / "run") == STEPS
        return dict(stage.full_state_dict())

    expected = on_split(lambda stage: go_on(tmp_path / "whole", STEPS, stage), STAGES, REPLICAS, dropout=0.2)[0]
    assert_same(on_split(weights, 1)[0], expected)
