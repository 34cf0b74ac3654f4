"""Seeded randomness: in a pipeline of dropout layers, on threads and in processes."""

import concurrent.futures
import contextlib
import copy
import functools
import threading

import pytest
import torch
from torch import nn
from torch._functorch import config as functorch_config
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tensorlink as tl
from tensorlink._torch import COMPILES_UNDER_MODES, active_dispatch_modes
from tensorlink.pipeline import Stage
from tensorlink.pipeline._hooks.private_draws import as_default, draw_seed
from tensorlink.testing import run_peers

from ..support.helpers import in_background, in_processes
from .support import SCHEDULES, WIDTH, Then, assert_trains_as_unsplit, batches, gradients, layers, on_stages, step

STAGES, STEPS, COUNT, CALLS = 3, 2, 3, 3
SETTINGS = {
    "1f1b": {"seed": 1},
    "gpipe": {"seed": 1, "schedule": "gpipe"},
    "recompute": {"seed": 1, "recompute": True},
    "other seed": {"seed": 2},
    "unseeded": {},
    "unseeded recompute": {"recompute": True},
}


class Masking(nn.Module):
    """Two dropout layers, one of them called twice. They keep enough for a gradient to survive all stages."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(100))
        self.first, self.second = nn.Dropout(0.25), nn.Dropout(0.25)
        self.masks = []

    def forward(self, x):
        for layer in (self.first, self.second, self.first):
            mask = layer(torch.ones(100))
            self.masks.append(tuple(mask.bool().tolist()))
            x = x * mask
        return x * self.weight


def total(output, target):
    return output.sum()


def run_settings(index, client):
    results = {}
    for name, options in SETTINGS.items():
        client.barrier("quiet", STAGES)
        torch.manual_seed(index)
        client.barrier("quiet", STAGES)
        before, module = torch.get_rng_state(), Masking()
        stage = Stage(module, client, index, STAGES, loss_fn=total, name=name, **options)
        for _ in range(STEPS):
            step(stage, [torch.ones(100)] * COUNT, [None] * COUNT)
        undisturbed = torch.equal(before, torch.get_rng_state())
        results[name] = {"masks": module.masks, "grad": module.weight.grad, "undisturbed": undisturbed}
        results[name]["state"] = torch.get_rng_state()
    return results


@pytest.fixture(scope="module")
def runs():
    peers = [functools.partial(run_settings, index) for index in range(STAGES)]
    return {"threads": run_peers(*peers), "processes": in_processes(*peers)}


@pytest.fixture(params=["threads", "processes"])
def stages(request, runs):
    return runs[request.param]


def masks_of(stages, name):
    return [stage[name]["masks"] for stage in stages]


def test_one_seed_gives_the_same_masks_under_either_schedule(stages):
    assert masks_of(stages, "1f1b") == masks_of(stages, "gpipe")


def test_threads_and_processes_draw_the_same_masks(runs):
    assert masks_of(runs["threads"], "1f1b") == masks_of(runs["processes"], "1f1b")


def test_no_two_masks_are_alike_across_seeds_steps_stages_micro_batches_and_calls(stages):
    masks = [mask for name in ("1f1b", "other seed") for stage in masks_of(stages, name) for mask in stage]
    assert len(masks) == len(set(masks)) == 2 * STAGES * STEPS * COUNT * CALLS


@pytest.mark.parametrize("name", SETTINGS)
def test_backward_and_recomputation_use_the_forward_masks(stages, name):
    first_draws = [list(dict.fromkeys(masks)) for masks in masks_of(stages, name)]
    for drawn, first in zip(masks_of(stages, name), first_draws, strict=True):
        assert sorted(drawn) == sorted(first * (2 if "recompute" in name else 1))
    masks = torch.tensor(first_draws).reshape(STAGES, STEPS * COUNT, CALLS, 100) / 0.75
    expected = masks.prod(2).prod(0).sum(0) / COUNT
    assert expected.any()
    torch.testing.assert_close([stage[name]["grad"] for stage in stages], [expected] * STAGES)


def test_recomputation_changes_no_mask(stages):
    assert [list(dict.fromkeys(masks)) for masks in masks_of(stages, "recompute")] == masks_of(stages, "1f1b")


def test_a_seed_leaves_the_callers_random_state_alone(stages):
    for name, options in SETTINGS.items():
        assert [stage[name]["undisturbed"] for stage in stages] == ["seed" in options] * STAGES


def test_unseeded_recomputation_draws_what_a_plain_step_draws(runs):
    for stage in runs["processes"]:
        assert torch.equal(stage["unseeded"]["grad"], stage["unseeded recompute"]["grad"])
        assert torch.equal(stage["unseeded"]["state"], stage["unseeded recompute"]["state"])


def run_seeded_alike(index, client):
    """For each setting, the masks of two steps, and whether a step without dropout has left the generator alone."""
    results, stop = {}, threading.Event()
    for name in ("plain", "again", "recompute", "beside a thread", "beside a thread, recompute"):
        if "thread" in name:
            threading.Thread(target=stop.wait, args=[60]).start()
        module = Masking()
        stage = Stage(module, client, index, STAGES, loss_fn=total, name=name, recompute="recompute" in name)
        torch.manual_seed(index << 32)  # of which the generator uses only the zeros
        for _ in range(STEPS):
            step(stage, [torch.ones(100)] * COUNT, [None] * COUNT)
        stage.forward(None if index else [torch.ones(100)])
        masks, before = list(dict.fromkeys(module.masks)), torch.get_rng_state()
        module.eval()
        step(stage, [torch.ones(100)], [None])
        results[name] = masks, torch.equal(before, torch.get_rng_state())
    stop.set()
    return results


def test_stages_whose_processes_are_seeded_alike_draw_different_masks():
    stages = in_processes(*(functools.partial(run_seeded_alike, index) for index in range(STAGES)))
    for name in stages[0]:
        masks = [mask for stage in stages for mask in stage[name][0]]
        assert len(masks) == len(set(masks)) == STAGES * (STEPS * COUNT + 1) * CALLS, name
        assert all(stage[name][1] for stage in stages), name
    assert all(stage["plain"] == stage["again"] == stage["recompute"] for stage in stages)


def test_evaluation_is_seeded_and_does_not_shift_the_training_masks(join):
    def masks(evaluate):
        stage = Stage(Masking(), join(), 0, 1, loss_fn=total, seed=1)
        if evaluate:
            stage.forward([torch.ones(100)])
        stage.step([torch.ones(100)], [None])
        return stage.module.masks

    assert masks(evaluate=True) == masks(evaluate=True)
    assert masks(evaluate=True)[CALLS:] == masks(evaluate=False) != masks(evaluate=True)[:CALLS]


class Sampler(nn.Module):
    """Draws in many ways, with a pause in the middle."""

    def __init__(self, pause=lambda: None):
        super().__init__()
        self.pause = pause

    def forward(self, x):
        early = [torch.rand(3), torch.randn_like(x), torch.randint(9, (3,)), torch.randperm(9), x.clone().normal_()]
        self.pause()
        q = x[None, None]
        attention = [scaled_dot_product_attention(q, q, q, dropout_p=p) for p in (0.0, 0.5)]
        own = torch.rand(3, generator=torch.Generator().manual_seed(5))
        fused = torch.native_dropout(x, 0.5, True)[0]  # takes no generator, like the kernels that GPUs use
        return [*early, *attention, own, fused, torch.multinomial(x, 2), torch.bernoulli(x / 2), dropout(x)]


def sample(client, module=None):
    return Stage(module or Sampler(), client, 0, 1, seed=3).forward([torch.ones(4, 4)])


def test_another_thread_may_draw_and_reseed_during_a_seeded_pass(join):
    meeting = threading.Barrier(2, timeout=30)
    drawn = in_background(sample, join(), Sampler(pause=lambda: (meeting.wait(), meeting.wait())))
    meeting.wait()
    torch.manual_seed(7)
    ours = [torch.rand(4)]
    meeting.wait()
    torch.testing.assert_close(drawn.result(), in_processes(sample)[0], rtol=0, atol=0)
    ours.append(torch.rand(4))
    torch.manual_seed(7)
    torch.testing.assert_close(ours, [torch.rand(4), torch.rand(4)], rtol=0, atol=0)


class Checkpointing(nn.Sequential):
    def __init__(self, **options):
        super().__init__(nn.Dropout(), *layers(1), nn.Dropout(0.25))
        self.options = options

    def forward(self, x):
        x = dropout(x, 0.1) + self[1][0].bias
        for _ in range(2):
            x = checkpoint(super().forward, x, **self.options) if self.options else super().forward(x)
        return dropout(x, 0.1)


def seeded_gradients(client, schedule="1f1b", recompute=False, **options):
    stage = Stage(Checkpointing(**options), client, 0, 1, loss_fn=total, seed=0, schedule=schedule, recompute=recompute)
    stage.step(*batches(3))
    return gradients(stage.module)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(("schedule", "recompute"), [("gpipe", False), ("1f1b", True), ("zero-bubble", False)])
def test_a_module_may_checkpoint_its_dropout_beside_other_threads(schedule, recompute, use_reentrant):
    work = functools.partial(seeded_gradients, schedule=schedule, recompute=recompute, use_reentrant=use_reentrant)
    calls = torch.get_rng_state, torch.set_rng_state
    (expected,) = run_peers(seeded_gradients)
    torch.testing.assert_close([*run_peers(work), *in_processes(work)], [expected] * 2)
    assert (torch.get_rng_state, torch.set_rng_state) == calls


def test_a_checkpoint_that_does_not_restore_the_random_state_is_refused_among_threads():
    with pytest.raises(RuntimeError, match=r"Use Stage\(recompute=True\)"):
        run_peers(functools.partial(seeded_gradients, use_reentrant=False, preserve_rng_state=False))


def test_restoring_the_state_for_one_checkpoint_does_not_excuse_the_next():
    def two(h):
        h = checkpoint(dropout, h, use_reentrant=False, preserve_rng_state=False)
        return checkpoint(dropout, h, use_reentrant=False)

    with pytest.raises(RuntimeError, match=r"Use Stage\(recompute=True\)"):
        on_stages([Then(two)], lambda stage: step(stage, *batches(1)), seed=0)


class Interrupted(nn.Module):
    """Checkpoints two dropout layers, between which another thread draws. Its output is its weight's gradient."""

    def __init__(self, use_reentrant):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(100))
        self.use_reentrant = use_reentrant
        self.outputs = []

    def region(self, weight):
        masked = dropout(weight)
        in_background(torch.rand, len(self.outputs) + 1).result()
        self.outputs.append(dropout(masked))
        return self.outputs[-1] * torch.ones(())

    def forward(self, x):
        with FlopCounterMode(display=False) if not self.use_reentrant else contextlib.nullcontext():
            return x * checkpoint(self.region, self.weight, use_reentrant=self.use_reentrant)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("schedule", ["gpipe", "zero-bubble"])
def test_unseeded_stages_on_threads_may_checkpoint_their_dropout(schedule, use_reentrant):
    modules = [Interrupted(use_reentrant) for _ in range(2)]
    on_stages(modules, lambda stage: step(stage, [torch.ones(100)], [None]), loss_fn=total, schedule=schedule)
    first, last = (module.outputs[0].detach() for module in modules)
    assert not torch.equal(first, last)
    torch.testing.assert_close([module.weight.grad for module in modules], [first * last] * 2)


@pytest.mark.slow
@pytest.mark.skipif(not COMPILES_UNDER_MODES, reason="this torch refuses a compiled checkpoint under a dispatch mode")
@pytest.mark.parametrize("seed", [None, 0])
def test_a_compiled_checkpoint_draws_privately_too(seed):
    masked = torch.compile(
        lambda h: checkpoint(lambda h: dropout(dropout(h)), h, use_reentrant=False), backend="aot_eager"
    )
    masked(nn.Parameter(torch.ones(100))).sum().backward()  # compiles it

    def run():
        weight, masks, states = nn.Parameter(torch.ones(100)), [], []

        def loss_fn(output, target):
            for _ in range(2):
                masks.append(masked(weight))
                states.append(torch.default_generator.get_state())
            return sum(masks).sum()

        on_stages([nn.Identity()], lambda stage: stage.step([None], [None]), loss_fn=loss_fn, seed=seed)
        assert torch.equal(*states)
        assert not torch.equal(*masks)
        torch.testing.assert_close(weight.grad, sum(masks))
        return weight.grad

    assert torch.equal(run(), run()) == (seed is not None)


@pytest.mark.parametrize("options", [{"seed": 0}, {"recompute": True}], ids=["seed", "recompute"])
def test_a_pass_compiles_no_checkpoint_with_generators_of_its_own(options):
    seen = []
    module = Then(lambda h: seen.append(functorch_config.graphsafe_rng_functionalization) or h)
    on_stages([module], lambda stage: stage.step(*batches(1)), **options)
    assert set(seen) == {False} and functorch_config.graphsafe_rng_functionalization


def test_a_seed_is_not_drawn_from_a_generator_that_another_thread_has_borrowed():
    borrowed = torch.Generator().manual_seed(0)
    before = borrowed.get_state()
    with as_default(borrowed):
        seed = in_background(draw_seed)
        concurrent.futures.wait([seed], timeout=0.05)
    seed.result()
    assert torch.equal(borrowed.get_state(), before)


def test_a_stage_on_the_main_thread_may_checkpoint_beside_one_on_another(join):
    modules = [nn.Dropout(0.0), Interrupted(use_reentrant=True)]
    first, last = (Stage(module, join(), index, 2, loss_fn=total) for index, module in enumerate(modules))
    stepped = in_background(first.step, [torch.ones(100)], [None])
    last.step()
    stepped.result()
    torch.testing.assert_close(modules[1].weight.grad, modules[1].outputs[0])


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_unseeded_stage_that_saves_no_state_draws_from_the_default_generator(is_compiled):
    module = torch.compile(nn.Dropout(), backend="aot_eager") if is_compiled else nn.Dropout()
    torch.manual_seed(0)
    expected = dropout(torch.arange(100.0)).sum()
    torch.manual_seed(0)
    assert on_stages([module], lambda stage: stage.step([torch.arange(100.0)], [None]), loss_fn=total) == [expected]


@pytest.mark.parametrize("seed", [None, 0])
def test_a_module_on_a_thread_may_seed_its_own_draws(seed):
    def noisy(h):
        with torch.random.fork_rng():
            torch.manual_seed(5)
            return h * torch.rand(WIDTH)

    assert_trains_as_unsplit([Then(noisy), Then(noisy)], *batches(2), seed=seed)


def is_intercepted(client):
    seen = []
    module = nn.Identity()
    module.register_forward_hook(lambda *_: seen.append(bool(active_dispatch_modes())))
    stage, stop = Stage(module, client, 0, 1, seed=0), threading.Event()
    with tl.GroupServer():
        stage.forward([None])
    threading.Thread(target=stop.wait, name="tensorlink-of-the-users").start()
    stage.forward([None])
    stop.set()
    return seen


def test_operators_are_intercepted_only_beside_a_thread_of_the_programs_whatever_its_name():
    assert in_processes(is_intercepted) == [[False, True]]


@pytest.mark.parametrize("recompute", [False, True])
def test_one_seed_gives_the_same_gradients_under_every_schedule(recompute):
    def run(schedule, recompute):
        modules = [nn.Sequential(nn.Dropout(0.2), layer) for layer in layers(4)]
        on_stages(modules, lambda stage: step(stage, *batches(5)), seed=0, schedule=schedule, recompute=recompute)
        return list(map(gradients, modules))

    torch.testing.assert_close([run(each, recompute) for each in SCHEDULES], [run("1f1b", False)] * len(SCHEDULES))


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero-bubble"])
def test_recomputation_sees_and_leaves_the_buffers_as_one_pass_would(schedule):
    modules, data = layers(2), batches(4)
    for module in modules:
        module.extend([nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)), nn.BatchNorm1d(WIDTH)])
        module[2].parametrizations.weight[0]._v.normal_()  # far from converged, so that each pass moves it
    once = copy.deepcopy(modules)
    on_stages(once, lambda stage: step(stage, *data), schedule=schedule)
    assert_trains_as_unsplit(modules, *data, schedule=schedule, recompute=True)
    for got, expected in zip(modules, once, strict=True):
        torch.testing.assert_close((got.state_dict(), gradients(got)), (expected.state_dict(), gradients(expected)))
