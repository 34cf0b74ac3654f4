import collections
import json

import pytest
import torch
from torch.nn.functional import mse_loss
from torch.profiler import ProfilerActivity, profile

import tensorlink as tl
from tensorlink.pipeline import Stage

from ..pipeline.support import batches, layers
from ..support.helpers import in_background


def spans(trace):
    return collections.Counter(event.name for event in trace.events() if event.name.startswith("tensorlink."))


def exchange(sender, receiver):
    token = sender.send("h", torch.ones(3, requires_grad=True))
    receiver.recv("h").sum().backward()
    token.backward()
    sender.isend("later", 1).wait()
    receiver.irecv("later").wait()
    with pytest.raises(tl.LinkTimeout):
        receiver.recv("nothing", timeout=0.02)


def test_sends_receives_and_waits_appear_by_key(pair, tmp_path):
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        exchange(*pair)
    found = spans(trace)
    for key in ["h", "h:grad", "later"]:
        assert found[f"tensorlink.send {key}"] == found[f"tensorlink.recv {key}"] == 1
    (wait,) = (event for event in trace.events() if event.name == "tensorlink.wait nothing")
    assert wait.cpu_parent.name == "tensorlink.recv nothing"
    trace.export_chrome_trace(str(tmp_path / "trace.json"))
    assert set(found) <= {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}


def test_a_stages_traffic_appears_under_its_keys(join):
    first, last = (Stage(module, join(), i, 2, loss_fn=mse_loss) for i, module in enumerate(layers(2)))
    meeting = in_background(last.broadcast)  # a first call begins with a roll call
    first.broadcast()
    meeting.result()
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        loss = in_background(last.step)
        first.step(*batches(3))
        loss.result()
    found = spans(trace)
    assert found["tensorlink.send pipeline/0->1"] == 3 + 2  # the micro-batches, and the step's start and end
    assert found["tensorlink.recv pipeline/1->0"] == 3


def test_nothing_is_recorded_while_the_profiler_is_off(pair, monkeypatch):
    made = []
    initialise = torch.autograd.profiler.record_function.__init__
    monkeypatch.setattr(
        torch.autograd.profiler.record_function,
        "__init__",
        lambda self, name: (made.append(name), initialise(self, name))[1],
    )
    exchange(*pair)
    assert made == []
    with profile(activities=[ProfilerActivity.CPU]):
        exchange(*pair)
    assert "tensorlink.send h" in made
