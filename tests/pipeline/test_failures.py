import os
import signal
import threading
import time

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import tensorlink as tl
from tensorlink.pipeline import Stage
from tensorlink.testing import run_peers

from ..support.helpers import in_background, in_processes
from .support import batches, dealt, layers, on_stages, step, unsplit_step


def outcome(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return error


def outcomes(clients, modules, work, options=lambda index: {}):
    """What each stage returned or raised. The clients stay open, so only the stages can spread the news."""
    stages = [
        Stage(module, clients[i], i, **{"num_stages": len(modules), "loss_fn": mse_loss, **options(i)})
        for i, module in enumerate(modules)
    ]
    return [future.result() for future in [in_background(outcome, work, stage) for stage in stages]]


class Failing(nn.Module):
    def __init__(self, direction, at):
        super().__init__()
        self.direction, self.remaining = direction, at

    def count_down(self, *_):
        self.remaining -= 1
        if self.remaining == 0:
            raise ZeroDivisionError("the real cause")

    def forward(self, x):
        self.count_down() if self.direction == "forward" else x.register_hook(self.count_down)
        return x


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize("culprit", [0, 1, 3])
def test_an_exception_reaches_every_stage_with_its_cause(join, schedule, culprit):
    clients = [join(f"c{i}", max_pending_bytes=1) for i in range(4)]
    cause = f"stage {culprit} of 'pipeline' on 'c{culprit}' failed with ZeroDivisionError: the real cause"
    for moment in [("forward", 1), ("forward", 4), ("backward", 2), ("backward", 5)]:
        modules = layers(4)
        modules[culprit].append(Failing(*moment))
        errors = outcomes(clients, modules, _step_of_five, lambda i: {"schedule": schedule})
        assert isinstance(errors.pop(culprit), ZeroDivisionError), moment
        for error in errors:
            assert isinstance(error, tl.PeerLost) and error.peer == f"c{culprit}" and cause in str(error), moment


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize(("direction", "at"), [("forward", 1), ("forward", 5), ("backward", 5)])
@pytest.mark.parametrize("part", [0, 1, 3])
def test_an_exception_reaches_every_stage_of_a_ring(join, count, direction, at, part):
    clients, modules = [join(max_pending_bytes=1) for _ in range(count)], layers(2 * count)
    modules[part].append(Failing(direction, at))
    errors = outcomes(clients, dealt(modules, "interleaved"), _step_of_five, lambda i: {"schedule": "interleaved"})
    assert isinstance(errors.pop(part % count), ZeroDivisionError)
    assert all(isinstance(error, tl.PeerLost) and "the real cause" in str(error) for error in errors)
    for client in clients:
        client.close(timeout=5)


def _step_of_five(stage):
    step(stage, *batches(5))


@pytest.mark.slow
def test_a_last_stage_with_fewer_chunks_fails_all(join):
    chunks = [layers(2), layers(2), layers(1)]
    errors = outcomes([join() for _ in chunks], chunks, _step, lambda i: {"schedule": "interleaved"})
    assert all("number of chunks is 1 here but 2" in str(error) for error in errors)


def test_stages_that_call_after_two_have_disagreed_hear_of_it_once(join):
    clients, modules = [join() for _ in range(4)], layers(4)
    stages = [Stage(modules[i], clients[i], i, 5 if i == 3 else 4, loss_fn=mse_loss) for i in range(4)]
    errors = [each.result() for each in [in_background(outcome, _step, stage) for stage in stages[2:]]]
    errors += [outcome(_step, stages[1]), outcome(_step, stages[0])]
    assert [type(error) for error in errors] == [tl.PeerLost, tl.MismatchError, tl.PeerLost, tl.PeerLost]
    assert all("num_stages is 5 here but 4" in str(error) for error in errors)
    assert not any(isinstance(each, Exception) for each in outcomes(clients, modules, _step))


def test_a_failure_in_a_weight_gradient_that_was_put_off_reaches_the_first_stage(join):
    modules = layers(3)
    modules[2][0].weight.register_hook(Failing("backward", 3).count_down)
    errors = outcomes([join() for _ in modules], modules, _step, lambda i: {"schedule": "zero-bubble"})
    assert [type(error) for error in errors] == [tl.PeerLost, tl.PeerLost, ZeroDivisionError]


def test_a_stage_that_calls_late_hears_of_the_failure_in_that_call(join):
    clients, modules, data = [join(), join()], layers(2), batches(2)
    modules[0].append(Failing("forward", 3))
    first, last = (Stage(modules[i], clients[i], i, 2, loss_fn=mse_loss) for i in range(2))
    stepping = in_background(last.step)
    first.step(*data)
    stepping.result()
    with pytest.raises(ZeroDivisionError):
        first.step(*data)
    again = in_background(first.step, *data)
    with pytest.raises(tl.PeerLost, match="the real cause"):
        last.step()
    torch.testing.assert_close([last.step(), again.result()], [unsplit_step(modules, *data), None])


def test_a_failure_in_the_last_micro_batch_of_an_evaluation_reaches_the_first_stage(join):
    modules, (inputs, _) = [*layers(2), Failing("forward", 3)], batches(3)
    errors = outcomes([join() for _ in modules], modules, lambda s: s.forward(None if s.index else inputs))
    assert [type(error) for error in errors] == [tl.PeerLost, tl.PeerLost, ZeroDivisionError]


def test_a_stage_that_has_left_is_reported_and_does_not_hold_up_close(join):
    first, last, (front, back) = join(), join(), layers(2)
    stage = Stage(front, first, 0, 2)
    stepping = in_background(stage.step, *batches(1))
    Stage(back, last, 1, 2, loss_fn=mse_loss).step()
    stepping.result()
    last.close()
    with pytest.raises(tl.PeerLost, match="closed its client"):
        stage.step(*batches(1))
    first.close(timeout=5)


class Dying(nn.Module):
    def forward(self, x):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_killed_stage_is_named_by_all_the_others(server, join):
    process = torch.multiprocessing.get_context("forkserver").Process(target=_die_as_last_stage, args=(server.address,))
    clients = [join(), join()]
    process.start()
    errors = outcomes(clients, layers(2), lambda stage: step(stage, *batches(3)), lambda i: {"num_stages": 3})
    process.join()
    process.close()
    assert [(type(error), error.peer) for error in errors] == [(tl.PeerLost, "victim")] * 2


def _die_as_last_stage(address):
    Stage(Dying(), tl.GroupClient(address, name="victim"), 2, 3, loss_fn=mse_loss).step()


def fail(client, *witnesses):
    with pytest.raises(KeyError), client:
        raise KeyError("a failure elsewhere")
    for witness in witnesses:
        while client.name in witness.members():
            time.sleep(0.01)


def late_step(stage, delay):
    time.sleep(delay)
    return step(stage, *batches(2))


@pytest.mark.slow
def test_deaths_before_the_stages_were_made_do_not_count(join):
    clients, modules = [join(), join()], layers(2)
    fail(join("old"), *clients)
    fail(join("older"), *clients)
    results = outcomes(clients, modules, lambda stage: late_step(stage, 1.3 * stage.index))
    torch.testing.assert_close(results, [None, unsplit_step(modules, *batches(2))])


def test_a_timeout_names_the_missing_stage_and_those_who_have_died(join):
    client = join(timeout=0.5)
    fail(join("old"), client)
    with pytest.raises(tl.LinkTimeout, match=r"no call has come from stage 0. These members have gone: \['old'\]"):
        Stage(nn.Identity(), client, 1, 2, loss_fn=mse_loss).step()


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before the first step", "during it"])
def test_the_death_of_a_bystander_does_not_count(join, when):
    clients, modules, bystander = [join(), join()], layers(2), join()
    stages = [Stage(modules[i], clients[i], i, 2, loss_fn=mse_loss) for i in range(2)]
    expected = unsplit_step(modules, *batches(1))
    if when == "during it":
        modules[1].register_forward_pre_hook(lambda *_: fail(bystander, *clients) or time.sleep(1.3))
    else:
        fail(bystander, *clients)
    steps = [in_background(step, stage, *batches(1)) for stage in stages]
    torch.testing.assert_close([each.result() for each in steps], [None, expected])


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_stage_that_dies_before_its_first_call_stops_the_others(join, victim):
    clients = [join(f"c{i}") for i in range(3)]
    stages = [Stage(module, clients[i], i, 3, loss_fn=mse_loss) for i, module in enumerate(layers(3))]
    del stages[victim]
    steps = [in_background(outcome, late_step, stage, 0) for stage in stages]
    time.sleep(0.2)
    fail(clients.pop(victim), *clients)
    assert [(type(each.result()), each.result().peer) for each in steps] == [(tl.PeerLost, f"c{victim}")] * 2


def test_the_death_of_a_namesake_does_not_count_against_a_stage_that_has_yet_to_be_made(join):
    modules, client = layers(2), join("rank0")
    stepping = in_background(late_step, Stage(modules[0], client, 0, 2), 0)
    fail(join("rank1"), client)
    time.sleep(0.2)
    loss = Stage(modules[1], join("rank1"), 1, 2, loss_fn=mse_loss).step()
    torch.testing.assert_close([stepping.result(), loss], [None, unsplit_step(modules, *batches(2))])


def _step(stage):
    step(stage, *batches(3))


@pytest.mark.parametrize("run", [run_peers, in_processes])
def test_run_peers_raises_the_stages_own_exception(run):
    with pytest.raises(ZeroDivisionError, match="the real cause"):
        on_stages([*layers(1), Failing("forward", 2), *layers(1)], _step, run=run)


X, Y = batches(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "last", "options", "kind", "text"),
    [
        (lambda s: s.step(X), Stage.step, {}, ValueError, "neither the first stage nor the last"),
        (lambda s: s.step(X, Y), lambda s: s.step(targets=Y), {}, ValueError, "only one may"),
        (lambda s: s.step(X), lambda s: s.step(targets=Y[:1]), {}, ValueError, "2 micro-batches of inputs but 1"),
        (lambda s: s.step(X, Y, [1, 2]), lambda s: s.step(weights=[1, 2]), {}, ValueError, "passed weights to"),
        (lambda s: s.step(X, Y), lambda s: s.step(weights=[1]), {}, ValueError, "but 1 of weights"),
        (lambda s: s.broadcast(source=0), Stage.broadcast, {}, tl.MismatchError, "broadcast() is 1 here but 0"),
        (lambda s: s.step(X, Y), Stage.forward, {}, tl.MismatchError, "in step() while this one is in forward()"),
        (lambda s: s.clip_grad_norm_(1), Stage.step, {}, tl.MismatchError, "in clip_grad_norm_() while"),
        (lambda s: s.all_reduce(X[0]), lambda s: s.all_reduce(X[1]), {}, tl.MismatchError, "(3, 6) here"),
        (lambda s: s.step(X, Y), Stage.step, {"schedule": "gpipe"}, tl.MismatchError, "schedule is 'gpipe' here"),
        (lambda s: s.step(X, Y), Stage.step, {"num_stages": 3}, tl.MismatchError, "num_stages is 3 here but 2"),
        (lambda s: s.step(X, Y), Stage.step, {"scaler": torch.amp.GradScaler("cpu")}, tl.MismatchError, "a scaler"),
        (lambda s: s.step(X, Y), Stage.step, {"loss_fn": torch.sub}, ValueError, "must return one number"),
        (lambda s: s.step(X, Y), Stage.step, {"loss_fn": lambda *_: 1.0}, TypeError, "must be a Tensor, not float"),
    ],
)
def test_stages_that_disagree_all_fail(join, first, last, options, kind, text):
    errors = outcomes([join(), join()], layers(2), lambda s: [first, last][s.index](s), lambda i: options if i else {})
    assert [type(error) for error in errors] == [tl.PeerLost, kind]
    assert all(text in str(error) for error in errors)


def test_an_output_that_cannot_be_sent(join):
    modules = layers(2)
    modules[0].register_forward_hook(lambda module, args, output: (output, threading.Lock()))
    errors = outcomes([join(), join()], modules, _step)
    assert [type(error) for error in errors] == [TypeError, tl.PeerLost]
    assert all('["output"][1] is a lock' in str(error) for error in errors)


@pytest.mark.parametrize(
    ("change", "kind", "text"),
    [
        ({"module": torch.relu}, TypeError, "module must be a Module"),
        ({"client": "127.0.0.1:1"}, TypeError, "client must be a GroupClient"),
        ({"index": 2}, ValueError, "not 2 of 2"),
        ({"index": -1}, ValueError, "not -1 of 2"),
        ({"num_stages": 2.0}, TypeError, "num_stages must be an int"),
        ({"schedule": "GPipe"}, ValueError, "'1f1b' or 'gpipe'"),
        ({"module": [nn.Identity()]}, TypeError, "only schedule='interleaved' takes chunks"),
        ({"schedule": "interleaved"}, TypeError, "takes a list of this stage's chunks"),
        ({"schedule": "interleaved", "module": []}, ValueError, "at least one module"),
        ({"schedule": "interleaved", "module": [torch.relu]}, TypeError, "each chunk must be a Module"),
        ({"tied": [1]}, TypeError, "tied must be a Mapping"),
        ({"tied": {"w": torch.ones(1)}}, ValueError, "not a parameter of this stage"),
        ({"seed": "7"}, TypeError, "seed must be an int"),
        ({"name": 7}, TypeError, "name must be a str"),
        ({"loss_fn": "mse"}, TypeError, "loss_fn must be a function"),
        ({"scaler": True}, TypeError, "scaler must be a GradScaler"),
    ],
)
def test_bad_settings(join, change, kind, text):
    with pytest.raises(kind, match=text):
        Stage(**{"module": nn.Identity(), "client": join(), "index": 0, "num_stages": 2, **change})


def test_a_refused_call_can_be_made_again(join):
    refused = [
        [
            (lambda s: s.step(), "needs inputs"),
            (lambda s: s.step(X[0], Y), "a list of micro-batches"),
            (lambda s: s.step(X, Y, [1]), "but 1 of weights"),
            (lambda s: s.step(X, Y, 2), "a number for each"),
            (lambda s: s.step(X, Y, ["1", "2"]), "a number for each"),
            (lambda s: s.step(X, Y, [2, -1]), "at least 0"),
            (lambda s: s.step(X, Y, [0, 0]), "not all 0"),
            (lambda s: s.step(X, Y, [1, torch.nan]), "finite"),
            (lambda s: s.broadcast(source=3), "one of the 3 stages"),
            (lambda s: s.forward([]), "at least one"),
            (lambda s: s.step(X, Y[:1]), "but 1 of targets"),
            (lambda s: s.step(X, [y.clone().requires_grad_() for y in Y]), "Detach them, pass them on the last"),
        ],
        [
            (lambda s: s.step(targets=Y), "only the first or the last"),
            (lambda s: s.step(weights=[1, 1]), "the last stage passes weights"),
            (lambda s: s.all_reduce(1.0), "must be a Tensor"),
            (lambda s: s.clip_grad_norm_(-1), "at least 0"),
        ],
        [(lambda s: s.step(Y), "pass targets by keyword")],
    ]

    def work(stage):
        for call, text in refused[stage.index]:
            with pytest.raises((TypeError, ValueError, tl.GradientError), match=text):
                call(stage)
        return step(stage, X, Y)

    modules = layers(3)
    torch.testing.assert_close(on_stages(modules, work)[-1], unsplit_step(modules, X, Y))


def test_only_step_needs_a_loss_fn(join):
    stage = Stage(nn.Identity(), join(), 0, 1)
    with pytest.raises(ValueError, match="needs a loss_fn"):
        stage.step(X, Y)
    torch.testing.assert_close(stage.forward(X), X)


@pytest.mark.slow
def test_a_bystanders_death_does_not_count_against_a_neighbour_that_is_slow_to_call(join):
    clients, modules = [join(), join()], layers(2)
    stages = [Stage(modules[i], clients[i], i, 2, loss_fn=mse_loss) for i in range(2)]
    fail(join(), *clients)
    steps = [in_background(late_step, stage, 0 if stage.index else 1.3) for stage in stages]
    torch.testing.assert_close([each.result() for each in steps], [None, unsplit_step(modules, *batches(2))])


@pytest.mark.slow
def test_steps_ask_the_server_nothing_and_go_on_without_it(server, join, monkeypatch):
    clients, modules = [join(), join()], layers(2)
    stages = [Stage(modules[i], clients[i], i, 2, loss_fn=mse_loss) for i in range(2)]
    expected = [None, unsplit_step(modules, *batches(2))]

    def losses():
        return [each.result() for each in [in_background(late_step, stage, 0) for stage in stages]]

    with monkeypatch.context() as patch:
        patch.delattr(tl.GroupClient, "status")
        torch.testing.assert_close(losses(), expected)
        server.close()
        torch.testing.assert_close(losses(), expected)
    stages[:] = [Stage(modules[i], clients[i], i, 2, loss_fn=mse_loss) for i in range(2)]
    torch.testing.assert_close(losses(), expected)
