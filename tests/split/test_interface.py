import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from tensorlink import MismatchError
from tensorlink.pipeline import SplitError, Stage, split
from tensorlink.testing import run_peers

from .support import WIDTH, Block, Net, on_stages, rows


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, 40, bias=False)
        self.embed = nn.Embedding(40, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(8))
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return {"loss": nn.functional.cross_entropy(self.head(x), ids)}


def test_the_plan_follows_the_order_of_running_and_balances_bytes():
    plan = on_stages(Tied(), 3, lambda stage: stage.plan)[0]
    assert str(plan).splitlines() == [
        "stage 0:    1.1 KiB  embed, blocks.0",
        "stage 1:    1.0 KiB  blocks.1 to blocks.6",
        "stage 2:    1.1 KiB  blocks.7, head",
    ]
    assert plan.at == ["blocks.1", "blocks.7"]
    assert plan.sizes == [4 * (240 + 42), 4 * 6 * 42, 4 * (240 + 42)]


def test_the_model_keeps_only_its_share_and_cannot_be_called():
    def work(stage):
        model, share = stage.module, list(stage.parameters())
        others = [weakref.ref(each) for each in set(model.parameters()) - set(share)]
        stage.step([torch.arange(3)])
        gc.collect()
        assert isinstance(stage, Stage)
        assert others and not any(each() is not None for each in others)
        assert list(map(id, stage.parameters())) == list(map(id, share))
        assert all(each.is_meta for each in set(model.parameters()) - set(share))
        with pytest.raises(SplitError, match=r"stage\.step"):
            model(torch.arange(3))
        return stage.full_state_dict()

    model = Tied()
    state, *rest = on_stages(model, 3, work)
    assert rest == [None, None]
    assert list(state) == list(model.state_dict())
    torch.testing.assert_close(state, model.state_dict())


def test_the_first_stages_data_counts_and_else_the_last_stages():
    def work(stage):
        own = [x + stage.index for x in rows()]
        is_last = stage.index == 2
        return [
            stage.step(own, own, weights=[1, 2, 3 + stage.index]),
            stage.step(own, rows() if is_last else None, weights=[1, 2, 3] if is_last else None),
        ]

    model = nn.Sequential(Block(), Block(), Block())
    expected = sum(weight * mse_loss(model(x), x) for weight, x in enumerate(rows(), 1)) / 6
    torch.testing.assert_close(on_stages(model, 3, work, loss_fn=mse_loss)[-1], [expected.detach()] * 2)


def test_only_what_is_still_in_use_crosses_a_cut():
    def work(index, client):
        stage = split(models[index], client, index, 4)
        stage.step([torch.ones(1 << 14, WIDTH)])
        stats = client.stats().get(f"pipeline/{index}->{index + 1}")
        return stats and round(stats.bytes / (4 * WIDTH << 14))

    models = [Net() for _ in range(4)]
    assert run_peers(*(lambda client, i=i: work(i, client) for i in range(4)))[:3] == [2, 2, 2]  # the input, and x


def test_the_place_comes_from_torchrun(monkeypatch):
    def work(client):
        alone = split(Net(), client, name="alone")
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "3")
        return [(each.index, each.num_stages) for each in (alone, split(Net(), client))]

    assert run_peers(work) == [[(0, 1), (1, 3)]]


def test_bad_arguments_leave_the_model_as_it_was():
    def work(client):
        model = Net()
        for error, text, options in [
            (ValueError, r"no submodule 'block.2'. The nearest are 'blocks.2'", {"at": ["block.2"]}),
            (ValueError, "must name 1 submodules", {"at": ["blocks.1", "blocks.2"]}),
            (ValueError, "twice", {"at": ["blocks.1", "blocks.1"], "num_stages": 3}),
            (TypeError, "list of the names", {"at": [2]}),
            (ValueError, "too few modules", {"num_stages": 5}),
            (ValueError, "both index and num_stages", {"num_stages": None}),
            (ValueError, "needs schedule='interleaved'", {"chunks": 2, "schedule": "gpipe"}),
            (ValueError, "schedule must be", {"schedule": "fast"}),
            (TypeError, "colour", {"colour": "red"}),
        ]:
            with pytest.raises(error, match=text):
                split(model, client, **{"index": 0, "num_stages": 2} | options)
        with pytest.raises(ValueError, match="'1' runs before '2'"):
            split(nn.Sequential(Block(), Block(), Block()), client, 0, 3, at=["2", "1"])
        with pytest.raises(SplitError, match=r"'0\.weight' is a UninitializedParameter"):
            split(nn.Sequential(nn.LazyLinear(2)), client)
        assert model(rows()[0]) == Net()(rows()[0])
        split(model, client)
        with pytest.raises(ValueError, match="split already"):
            split(model, client, name="again")

    run_peers(work)


@pytest.mark.parametrize(
    ("error", "text", "model", "options", "work"),
    [
        (SplitError, "'blocks.3' runs after a later cut", Net(), {"at": ["blocks.3", "blocks.1"]}, None),
        (ValueError, "is not a loss", nn.Sequential(Block(), Block(), Block()), {}, None),
        (ValueError, "no loss_fn", Net(), {}, lambda stage: stage.step(rows(), rows())),
        (TypeError, "no generate", Net(), {}, lambda stage: stage.generate()),
        (SplitError, "is passed a object", Net(), {}, lambda stage: stage.step([object()])),
    ],
)
def test_bad_calls(error, text, model, options, work):
    with pytest.raises(error, match=text):
        on_stages(model, 3, work or (lambda stage: stage.step(rows())), **options)


def test_a_parameter_replaced_after_the_split_is_refused():
    def work(stage):
        stage.module.load_state_dict(copy.deepcopy(stage.module.state_dict()), assign=True)
        stage.step(rows())

    with pytest.raises(SplitError, match="replaced after split"):
        on_stages(Net(), 2, work)


def test_stages_with_other_cuts():
    def peer(index, at):
        model = Net()
        return lambda client: split(model, client, index, 2, at=at).step(rows())

    with pytest.raises(MismatchError, match="the cuts are at"):
        run_peers(peer(0, ["blocks.1"]), peer(1, ["blocks.2"]))


@pytest.mark.slow
def test_the_package_can_be_imported_before_the_pipeline_that_shows_its_names():
    source = "import tensorlink.split as own; from tensorlink.pipeline import *; assert split is own.split"
    subprocess.run([sys.executable, "-c", source], check=True)


def test_a_refusal_can_be_pickled():
    assert type(pickle.loads(pickle.dumps(SplitError("why")))) is SplitError


def cuts_of(model, count, **options):
    return on_stages(model, count, lambda stage: stage.plan.at, **options)[0]


def test_shares_size_the_stages_in_proportion():
    def model():
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)))

    assert cuts_of(model(), 2, shares=[1, 2]) == ["4"]
    assert cuts_of(model(), 3, shares=(0.5, 0.25, 0.25), balance="compute") == ["6", "9"]
    assert cuts_of(model(), 2, shares=[1, 2], chunks=2) == ["2", "6", "8"]
    assert cuts_of(model(), 2, shares=[1, 1000]) == ["1"]


def test_balancing_compute_counts_a_head_and_not_an_embedding():
    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(30, 4)
            self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
            self.head = nn.Linear(4, 30, bias=False)

    assert cuts_of(Language(), 2) == ["blocks.3"]
    assert cuts_of(Language(), 2, balance="compute") == ["head"]


@pytest.mark.parametrize(
    "options",
    [{"shares": each} for each in ([1], [1, 0], [1, float("nan")], "12", 2)]
    + [{"balance": "time"}, {"shares": [1, 2], "at": ["blocks.1"]}],
)
def test_bad_shares(options):
    with pytest.raises((TypeError, ValueError), match=r"shares|balance"):
        cuts_of(Net(), 2, **options)
