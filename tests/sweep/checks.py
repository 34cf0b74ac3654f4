"""What the sweep compares with the unsplit model. A check raises `AssertionError` for a wrong result."""

import copy
import functools
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from tensorlink.pipeline import split
from tensorlink.split._cuts.order import members_in_order
from tensorlink.testing import run_peers

from .families import loss_of

_GREEDY = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
_GENERATIONS = [_GREEDY | {"output_logits": True}, _GREEDY | {"num_beams": 2}]


class NotApplicable(Exception):
    """The unsplit model cannot do it either."""


def training(family):
    """Two steps with an update between them, so that the second is made with only each stage's share."""

    def train(model, step):
        history = []
        for batches in (family.batches, family.batches[::-1]):
            model.zero_grad()
            loss = step(batches)
            gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
            history.append({name: each.clone() for name, each in gradients.items() if each.any()} | loss)
            with torch.no_grad():
                for name, gradient in gradients.items():
                    model.get_parameter(name).sub_(gradient.clamp(-1, 1), alpha=1e-3)
        return history

    def unsplit_step(batches):
        losses = [loss_of(whole(**batch)) / len(batches) for batch in batches]
        for each in losses:
            each.backward()
        return {"loss": sum(losses).detach()}

    def work(stage):
        def step(batches):
            loss = stage.step(batches, weights=[1] * len(batches))
            return {} if loss is None else {"loss": loss}

        return train(stage.module.train(is_trained), step)

    # A model that draws numbers which no setting turns off can be compared only in evaluation mode.
    whole, state = copy.deepcopy(family.model).train(), torch.get_rng_state()
    expected = _unsplit(train, whole, unsplit_step)
    if not (is_trained := torch.equal(state, torch.get_rng_state()) or _is_repeatable(family)):
        whole = copy.deepcopy(family.model)
        expected = _unsplit(train, whole, unsplit_step)
    for cuts in _cuts(family.model):
        for wanted, *found in zip(expected, *_on_stages(family.model, work, loss_fn=loss_of, **cuts), strict=True):
            scale = max(each.abs().max().item() for name, each in wanted.items() if name != "loss")
            assert {name for name, each in wanted.items() if each.abs().max() > 1e-4 * scale} <= set().union(*found)
            for own in found:
                alike = {name: wanted.get(name, torch.zeros_like(each)) for name, each in own.items()}
                torch.testing.assert_close(own, alike, rtol=1e-3, atol=1e-4 * scale)


def generation(family):
    def generate(model, calls):
        outputs = [model.generate(**copy.deepcopy(each)) for each in calls]
        return [(getattr(each, "sequences", each), getattr(each, "logits", None) or ()) for each in outputs]

    if not family.prompts:
        raise NotApplicable("it has no generate()")
    calls = [prompt | options for prompt, options in zip(family.prompts, _GENERATIONS, strict=True)]
    try:
        expected = _unsplit(generate, copy.deepcopy(family.model), calls)
    except NotApplicable:  # not every model has beams
        calls = [prompt | _GENERATIONS[0] for prompt in family.prompts]
        expected = _unsplit(generate, copy.deepcopy(family.model), calls)
    for cuts in _cuts(family.model):
        for found in _on_stages(family.model, lambda stage: generate(stage, calls), **cuts):
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)


def loading(family):
    def work(stage):
        model = stage.module
        held = {name: each for name, each in _tensors(model).items() if not each.is_meta}
        assert {each for each in held.values() if isinstance(each, nn.Parameter)} == set(stage.parameters())
        torch.testing.assert_close(held, {name: expected[name] for name in held}, rtol=0, atol=0, equal_nan=True)
        assert _facts(model) == _facts(family.model)
        with torch.no_grad():
            return [stage.step([batch]) for batch in family.batches]

    expected = _tensors(family.model)
    with torch.device("meta"):
        model = type(family.model)(type(family.model.config).from_pretrained(family.folder))
    with torch.no_grad():
        whole = copy.deepcopy(family.model)
        losses = [loss_of(whole(**batch)) for batch in family.batches]
    for cuts in _cuts(family.model):
        found = _on_stages(model, work, checkpoint=family.folder, loss_fn=loss_of, **cuts)[-1]
        torch.testing.assert_close(found, losses, rtol=1e-3, atol=1e-4)


def saving(family):
    """The second save replaces the first, which had another number of stages."""

    def contents(folder):
        tensors = [each for path in Path(folder).glob("*.safetensors") for each in load_file(path).items()]
        assert len(tensors) == len(dict(tensors))
        return dict(tensors), {path.name: json.loads(path.read_text()) for path in Path(folder).glob("*config.json")}

    with tempfile.TemporaryDirectory() as unsplit, tempfile.TemporaryDirectory() as folder:
        copy.deepcopy(family.model).save_pretrained(unsplit)
        expected, configs = contents(unsplit)
        for cuts in _cuts(family.model):
            _on_stages(family.model, lambda stage: stage.save_pretrained(folder), **cuts)
            found, found_configs = contents(folder)
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
            assert found_configs == configs
        loaded = type(family.model).from_pretrained(folder)
        torch.testing.assert_close(loaded.state_dict(), family.model.state_dict(), rtol=0, atol=0, equal_nan=True)


CHECKS = {"training": training, "generate": generation, "checkpoint=": loading, "save_pretrained": saving}


def _unsplit(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        raise NotApplicable(f"{type(error).__name__}: {error}") from error


def _is_repeatable(family):
    with torch.no_grad():
        losses = [loss_of(copy.deepcopy(family.model).train()(**family.batches[0])) for _ in range(3)]
    return bool(losses[0] == losses[1] == losses[2])


def _tensors(model):
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def _facts(model):
    return (
        {name: (each.shape, each.dtype, each.requires_grad) for name, each in _tensors(model).items()},
        {name for name, _ in model.named_parameters()},  # without the tied ones
        {name: each.training for name, each in model.named_modules()},
        (model.device, model.dtype, model.name_or_path, getattr(model, "generation_config", None)),
    )


def _cuts(model):
    """By default, and in the middle of each stack of blocks. A full-size model's weight lies there, and so its cuts."""
    stacks = {}
    for name in _blocks("", model):
        stacks.setdefault(name.rpartition(".")[0], []).append(name)
    middles = [blocks[len(blocks) // 2] for blocks in stacks.values() if len(blocks) > 1][-3:]
    return [{"count": 3}, *([{"count": len(middles) + 1, "at": middles}] if middles else [])]


def _blocks(prefix, module):
    for key, member in members_in_order(module):
        if isinstance(member, nn.Module) and key.rpartition(".")[2].isdecimal() and "." in key:
            is_block = type(member).forward is not nn.Module.forward and any(True for _ in member.children())
            yield from [prefix + key] if is_block and any(True for _ in member.parameters()) else []
        elif isinstance(member, nn.Module):
            yield from _blocks(f"{prefix}{key}.", member)


def _on_stages(model, work, count, **options):
    def peer(own, index, client):
        return work(split(own, client, index, count, **options))

    return run_peers(*(functools.partial(peer, copy.deepcopy(model), index) for index in range(count)), time_limit=240)
