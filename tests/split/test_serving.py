import copy
import functools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tensorlink import PeerLost, RemoteError, TensorlinkError
from tensorlink.pipeline import SplitError, split
from tensorlink.testing import run_peers

from .families import make, prompt
from .support import Block, on_stages
from .test_generate import Recurrent, Writer

ONES = torch.ones(6)


class Fussy(Block):
    def forward(self, x):
        if x.abs().max() > 1000:
            raise ValueError("too large")
        return super().forward(x)


class Iterated(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(Block(), Block(), Fussy(), Block())

    def forward(self, x):
        return self.blocks(x) / 2

    def generate(self, x, count, on_token=id):
        for _ in range(count):
            on_token(x := self(x))
        return x


def serve(model, count, work, **options):
    """What `work(stage)` gives on the first stage."""

    def on_stage(stage):
        with stage.serving():
            return work(stage) if stage.index == 0 else None

    return on_stages(model, count, on_stage, **options)[0]


def at_once(*requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return [pool.submit(each) for each in requests]


@pytest.mark.parametrize(("count", "chunks"), [(1, 1), (1, 2), (3, 1), (2, 2)])
def test_requests_are_under_way_together(count, chunks):
    def work(stage):
        together = threading.Barrier(4, timeout=20)
        requests = (functools.partial(stage.generate, ONES * n, 3, lambda _: together.wait()) for n in range(4))
        return [each.result() for each in at_once(*requests)]

    expected = [Iterated().generate(ONES * n, 3) for n in range(4)]
    torch.testing.assert_close(serve(Iterated(), count, work, chunks=chunks), expected)


def test_the_stages_work_at_the_same_time():
    """The first stage's second pass and the second stage's first wait for each other."""

    def work(stage):
        passes = iter([None, barrier] if stage.index == 0 else [barrier, None])
        stage.module.blocks[2 * stage.index].register_forward_pre_hook(functools.partial(meet, passes))
        with stage.serving():
            requests = at_once(*[lambda: stage.generate(ONES, 1)] * 2) if stage.index == 0 else []
        return [each.result() for each in requests]

    def meet(passes, *_):
        if place := next(passes):
            place.wait()

    barrier = threading.Barrier(2, timeout=20)
    torch.testing.assert_close(on_stages(Iterated(), 2, work, at=["blocks.2"])[0], [Iterated().generate(ONES, 1)] * 2)


@pytest.mark.parametrize("count", [2, 4])
def test_a_request_that_fails_disturbs_no_other(count):
    def cancel(_):
        raise InterruptedError

    def work(stage):
        calls = [(ONES, 9), (ONES * 5000, 9), (ONES[:3], 9), (ONES, 9, cancel), (ONES,)]
        good, *bad = at_once(*(functools.partial(stage.generate, *each) for each in calls))
        return good.result(), stage.generate(ONES, 9), [each.exception() for each in bad]

    *results, errors = serve(Iterated(), count, work)
    torch.testing.assert_close(results, [Iterated().generate(ONES, 9)] * 2)
    assert list(map(type, errors)) == [RemoteError, RuntimeError, InterruptedError, TypeError]
    assert (errors[0].type_name, errors[0].text) == ("ValueError", "too large")


class Labelling(Iterated):
    def forward(self, x, device):
        return super().forward(x), torch.ones(1, device=device)

    def generate(self, x, device):
        return self(x, device)[0]


def test_a_result_that_cannot_be_sent_fails_only_its_request():
    def work(stage):
        with pytest.raises(RemoteError, match="cannot send"):
            stage.generate(ONES, "meta")
        return stage.generate(ONES, "cpu")

    torch.testing.assert_close(serve(Labelling(), 2, work), Labelling().generate(ONES, "cpu"))


class Streaming(nn.Module):
    """Its `forward` resets its state."""

    def __init__(self):
        super().__init__()
        self.blocks = Recurrent().blocks

    def forward(self, x, is_first):
        for block in self.blocks if is_first else ():
            block.past = None
        return self.blocks(x) / 4

    def generate(self, x, count, on_token=id):
        for number in range(count):
            on_token(x := self(x, number == 0))
        return x


@pytest.mark.parametrize(("kind", "chunks"), [(Recurrent, 1), (Streaming, 2)])
def test_requests_to_a_model_that_keeps_state(kind, chunks):
    def work(stage):
        calls = (functools.partial(stage.generate, ONES * n, n, lambda _: time.sleep(0.002)) for n in range(3, 7))
        return [each.result() for each in at_once(*calls)]

    expected = [kind().generate(ONES * n, n) for n in range(3, 7)]
    torch.testing.assert_close(serve(kind(), 2, work, chunks=chunks), expected)


def test_each_request_has_the_models_state_to_itself():
    def work(stage):
        started, has_ended = threading.Event(), threading.Event()

        def second():
            assert started.wait(20)
            result = stage.generate(-ONES, 3)
            has_ended.set()
            return result

        first = functools.partial(stage.generate, ONES, 3, lambda _: started.set() or has_ended.wait(20))
        return [each.result() for each in at_once(first, second)]

    torch.testing.assert_close(serve(Streaming(), 3, work), [Streaming().generate(x, 3) for x in (ONES, -ONES)])


class Summing(Block):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(6))

    def forward(self, x):
        return super().forward(self.total.add_(x))


def test_a_request_whose_buffer_another_has_changed_is_refused():
    def work(stage):
        stage.generate(ONES, 2)
        with pytest.raises(SplitError, match="its buffer 'total'"):
            stage.generate(ONES, 2, lambda _: at_once(lambda: stage.generate(ONES, 1))[0].result())

    model = Iterated()
    model.blocks[0] = Summing()
    serve(model, 2, work)


def test_a_block_without_a_request_does_not_count_as_the_first_call():
    def work(stage):
        with stage.serving():
            pass
        return stage.generate(torch.tensor([[1, 2]]), 2).shape  # for which the last stage borrows the embedding

    assert on_stages(Writer(), 2, work) == [(1, 4)] * 2


def test_the_first_request_frees_the_copies_by_which_a_change_is_noticed():
    def work(stage):
        stage.generate(ONES, 1)
        return stage._holdings._watched

    assert serve(Iterated(), 2, work) == {}


def serve_until_a_death(index, client):
    stage, errors = split(Iterated(), client, index, 3), []
    if index == 1:
        passes = iter(range(20))
        stage.module.blocks[0].register_forward_hook(
            lambda *_: None if next(passes, None) is not None else client.abort("x")
        )
    with pytest.raises(TensorlinkError), stage.serving():
        if index == 0:
            errors = [type(each.exception()) for each in at_once(*[lambda: stage.generate(ONES, 10**9)] * 3)]
    return errors


def test_the_loss_of_a_stage_ends_every_request_and_the_block():
    peers = (functools.partial(serve_until_a_death, index) for index in range(3))
    assert run_peers(*peers)[0] == [PeerLost] * 3


@pytest.mark.slow
def test_the_later_stages_wait_without_limit_and_go_on_afterwards():
    def work(model, index, client):
        stage = split(model, client, index, 2)
        with stage.serving():
            if index == 0:
                stage.generate(ONES, 1)
                assert stage.module.blocks[3].linear.weight.is_meta
                time.sleep(3.5)
            with pytest.raises(RuntimeError, match="serving"):
                stage.generate(ONES, 1) if index else stage.broadcast()
        return stage.generate(ONES, 2)

    found = run_peers(*(functools.partial(work, Iterated(), index) for index in range(2)), timeout=3)
    torch.testing.assert_close(found, [Iterated().generate(ONES, 2)] * 2)


def test_leaving_lets_the_requests_finish_unless_by_an_exception():
    def work(stage):
        results = []
        with ThreadPoolExecutor(1) as pool:
            for count, error in [(30, None), (10**9, KeyError)]:
                started = threading.Event()
                try:
                    with stage.serving():
                        if stage.index == 0:
                            results.append(pool.submit(stage.generate, ONES, count, lambda _, e=started: e.set()))
                            assert started.wait(20)
                            if error:
                                raise error
                except (KeyError, PeerLost) as failure:
                    results.append(type(failure))
        return results, stage.generate(ONES, 1)

    ((finished, stopped, raised), tokens), (later, _) = on_stages(Iterated(), 2, work)
    torch.testing.assert_close([finished.result(), tokens], [Iterated().generate(ONES, count) for count in (30, 1)])
    assert isinstance(stopped.exception(), PeerLost) and (raised, later) == (KeyError, [PeerLost])


def test_a_request_that_comes_as_the_block_ends_is_refused_and_disturbs_nothing():
    def until_refused(stage, _):
        started.set()
        while not (error := at_once(lambda: stage.generate(ONES, 1))[0].exception()):
            pass
        errors.append(error)

    def stall(frame, event, _):
        """Once the thread has seen that the stages are serving."""
        if event == "call" and frame.f_back.f_code.co_qualname == "Generation.generate":
            sys.setprofile(None)
            has_stalled.set()
            has_ended.wait(20)

    def late(stage):
        sys.setprofile(stall)
        return stage.generate(ONES, 1)

    def work(stage):
        with ThreadPoolExecutor(2) as pool:
            with stage.serving():
                if stage.index == 0:
                    under_way = pool.submit(stage.generate, ONES, 1, functools.partial(until_refused, stage))
                    stalled = pool.submit(late, stage)
                    assert started.wait(20) and has_stalled.wait(20)
            if stage.index == 0:
                has_ended.set()
                errors.append(stalled.exception())
                return under_way.result(), stage.generate(ONES, 1)
            return stage.generate()

    errors, (started, has_stalled, has_ended) = [], (threading.Event() for _ in range(3))
    first, later = on_stages(Iterated(), 2, work)
    torch.testing.assert_close([*first, later], [Iterated().generate(ONES, 1)] * 3)
    assert [type(each) is RuntimeError and "no more requests" in str(each) for each in errors] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_each_request_gets_the_tokens_that_it_would_alone(family):
    model = make(family).eval()
    extras = [{}, {"num_beams": 2}, {"output_hidden_states": True}, {"use_cache": False}, {}]
    calls = [prompt(4 + n, n) | {"max_new_tokens": 9 - n} | extra for n, extra in enumerate(extras)]

    def work(stage):
        return [each.result() for each in at_once(*(functools.partial(stage.generate, **each) for each in calls))]

    torch.testing.assert_close(serve(model, 3, work), [model.generate(**each) for each in calls])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", ["prompt", "prefix", "lora"])
def test_requests_for_which_peft_changes_the_model(kind):
    peft = pytest.importorskip("peft")
    config = {
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=16, init_lora_weights=False),
    }[kind]
    model = peft.get_peft_model(make("llama"), config).eval()
    calls = [prompt(5, n) | {"max_new_tokens": 2 + 3 * n} for n in range(3)]
    calls[1] |= {"adapter_names": ["__base__", "default"]} if kind == "lora" else {}

    def work(stage):
        found = [each.result() for each in at_once(*(functools.partial(stage.generate, **each) for each in calls))]
        with stage.module.disable_adapter():
            return found, stage.generate(**calls[2])

    whole = copy.deepcopy(model)
    expected = [whole.generate(**each) for each in calls]
    with whole.disable_adapter():
        torch.testing.assert_close(serve(model, 2, work), (expected, whole.generate(**calls[2])))
