"""The classes of transformers and tensordict."""

import pytest
import torch

from tensorlink._values.encode import flatten

from .test_codec import round_trip

pytestmark = pytest.mark.slow


def assert_fills_and_trains(client, make, pick):
    x, out = torch.ones(2, 3, requires_grad=True), make(torch.zeros(2, 3))
    client.send("k", make(x), grad="off")
    assert client.recv("k", out=out) is out
    assert torch.equal(pick(out), x)

    token = client.send("k", make(x))
    got = client.recv("k")
    assert type(got) is type(out)
    pick(got).sum().backward()
    token.backward()

    client.send("k", make(x), grad="manual")
    pick(client.recv("k")).sum().backward()
    x.backward(pick(client.recv("k:grad")))

    token = client.send("k", make(x))
    client.recv("k", grad="manual")
    client.send("k:grad", make(torch.ones(2, 3)))
    token.backward()
    assert torch.equal(x.grad, torch.full((2, 3), 3.0))


def test_model_outputs(join):
    from transformers import DynamicCache
    from transformers.modeling_outputs import BaseModelOutput

    def make(x):
        return BaseModelOutput(last_hidden_state=x, attentions=(torch.zeros(1),))

    assert_fills_and_trains(join(), make, lambda output: output.last_hidden_state)
    sent = make(torch.ones(1))
    sent["extra"] = 1
    got = round_trip(sent)
    assert list(got) == ["last_hidden_state", "attentions", "extra"]
    assert got[0] is got.last_hidden_state is got["last_hidden_state"]
    assert (got.hidden_states, got.extra) == (None, 1)
    with pytest.raises(TypeError, match="use_cache=False"):
        flatten(BaseModelOutput(torch.ones(1), DynamicCache()))


def test_batch_encodings(join):
    from transformers import BatchEncoding

    assert_fills_and_trains(join(), lambda x: BatchEncoding({"x": x, "ids": [[1, 2]]}), lambda batch: batch.x)
    got = round_trip(BatchEncoding({"ids": [[1, 2]]}, n_sequences=2))
    assert (dict(got), got.n_sequences) == ({"ids": [[1, 2]]}, 2)


def test_a_batch_encoding_in_out_forgets_the_text_that_it_held(join):
    from tokenizers import Encoding
    from transformers import BatchEncoding

    client, out = join(), BatchEncoding({"ids": torch.zeros(2)}, encoding=Encoding(), n_sequences=1)
    client.send("k", BatchEncoding({"ids": torch.ones(2)}, n_sequences=2))
    assert client.recv("k", out=out) is out
    assert (out.ids.tolist(), out.encodings, out.n_sequences) == ([1, 1], None, 2)


def test_tensordicts(join):
    tensordict = pytest.importorskip("tensordict")

    @tensordict.tensorclass
    class Step:
        x: torch.Tensor
        note: str
        absent: torch.Tensor = None

    def make(x):
        entries = {"next": {"x": x}, "done": torch.zeros(2, dtype=torch.bool), "note": "text"}
        return tensordict.TensorDict(entries, batch_size=[2], names=["time"], device="cpu")

    client = join()
    assert_fills_and_trains(client, make, lambda each: each["next", "x"])
    assert_fills_and_trains(client, lambda x: Step(x, "text", batch_size=[2]), lambda step: step.x)
    got = round_trip(make(torch.ones(2, 3)))
    assert (got.batch_size, got.names, got.device.type, got["note"]) == ((2,), ["time"], "cpu", "text")
    got = round_trip(Step(torch.ones(2), "text", batch_size=[2]))
    assert (got.note, got.absent, got.batch_size) == ("text", None, (2,))

    rows = [tensordict.TensorDict(x=torch.ones(n), note=str(n)) for n in (1, 2)]
    got = round_trip(tensordict.lazy_stack(rows))
    assert (type(got), got[1]["x"].shape) == (tensordict.LazyStackedTensorDict, (2,))
    assert round_trip(torch.stack([row.exclude("x") for row in rows]))["note"] == ["1", "2"]
