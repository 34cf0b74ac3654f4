"""What a client must let go of, for the soak to find its pools empty at rest."""

import pytest
import torch

from tensorlink._core.many import relay

from ..support.helpers import eventually
from ..support.insides import core


@pytest.mark.parametrize("count", [4, 50_000], ids=["inline", "whole"])
def test_a_reader_lets_go_of_a_chunked_version_when_a_small_one_follows(join, count, monkeypatch):
    monkeypatch.setattr(relay, "_LINGER_SECONDS", 0)
    trainer, reader, idle = join(transport="zmq"), join(), join()
    trainer.publish("w", None)
    idle.latest("w")
    trainer.publish("w", torch.ones(700_001))
    assert reader.latest("w").all()
    kept = core(reader)._many.subscriptions.by_key["w"].relay
    assert kept.kept
    waiting = reader.ilatest("w")
    trainer.publish("w", torch.ones(count))
    assert len(waiting.wait()) == count
    eventually(lambda: not kept.kept)
