"""Weights that several stages hold: as copies that `tied=` declares, or on threads as one object.

Between steps every copy has the whole gradient. So during a step only the first copy keeps what was there before,
and the sum at the end counts that once. It stays in `.grad`, where DDP will find what it has not reduced yet.
"""

import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ... import GradientError, MismatchError
from .._checks import check_type
from .._exchange.chain import Chain
from .._exchange.plan import Plan
from .._tensors.fingerprints import are_alike, fingerprint
from .._tensors.sharded import spread_like, whole
from . import StepHook
from .optimizers import before_optimizers

_TOKEN = secrets.token_hex(6)
_TOLERANCE = 1e-3  # devices round differently


def identity_of(parameter: object) -> str:
    """The same on two stages only if they hold one object. A forked process has the token, but another id."""
    return f"{_TOKEN}.{os.getpid()}.{id(parameter)}"


def add(earlier: torch.Tensor | None, own: torch.Tensor | None) -> torch.Tensor | None:
    """`earlier` has been received, and may be overwritten."""
    if earlier is None or own is None:
        return own if earlier is None else earlier
    if (earlier.shape, earlier.dtype) != (own.shape, own.dtype):
        raise MismatchError(
            f"all_reduce() was given {own.dtype} of shape {tuple(own.shape)} here, "
            f"but {earlier.dtype} of shape {tuple(earlier.shape)} on an earlier stage"
        )
    earlier = earlier.to(own.device)
    return own + earlier if earlier.is_sparse else earlier.add_(own)


def add_by_name(earlier: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    return {name: add(earlier.get(name), own.get(name)) for name in earlier | own}


class Ties(StepHook):
    def __init__(self, parameters: Callable[[], Sequence[torch.Tensor]]) -> None:
        self._parameters = parameters
        self._declared: dict[str, torch.Tensor] = {}
        self._names: dict[torch.Tensor, str] = {}
        self._compared: set[str] = set()  # the names whose copies have been found equal
        self._tended: dict[str, torch.Tensor] = {}  # in this step: the copies that no earlier stage holds
        self._set_aside: dict[str, torch.Tensor | None] = {}
        self._reports: dict[str, Any] = {}
        self._of_earlier: set[torch.Tensor] = set()  # the parameters that an earlier stage's thread holds too
        self._thread: threading.Thread | None = None  # this stage's, if there are any

    def declare(self, tied: Mapping[str, torch.Tensor]) -> None:
        """Between steps, more may be declared."""
        check_type("tied", tied, Mapping)
        held = set(self._parameters())
        for name, parameter in tied.items():
            check_type("each name in tied", name, str)
            check_type(f"tied[{name!r}]", parameter, torch.Tensor)
            _check_held(name, parameter, held)
            if self._names.setdefault(parameter, name) != name:
                raise ValueError(f"tied has one parameter under two names, {self._names[parameter]!r} and {name!r}")
            self._declared[name] = parameter

    def name_of(self, parameter: torch.Tensor) -> str | None:
        return self._names.get(parameter)

    def is_of_earlier_stage(self, parameter: torch.Tensor) -> bool:
        return parameter in self._of_earlier

    def on_failure(self) -> None:
        self._put_back()

    def begin(self, plan: Plan) -> None:
        """The plan has the copies of the earlier stages, and gets this one's."""
        if plan.is_first_of_round:
            self._compared = set()
            self._find_shared(plan)
        self._tended, self._set_aside, self._reports = {}, {}, dict.fromkeys(self._declared)
        held = set(self._parameters() if self._declared else ())
        for name, parameter in self._declared.items():
            _check_held(name, parameter, held)
            plan.has_epilogue = True
            earlier = plan.tied.setdefault(name, [])
            if identity_of(parameter) in earlier:
                continue
            self._tended[name] = parameter
            frozen = "" if parameter.requires_grad else " and frozen"
            self._reports[name] = {
                "kind": f"{parameter.dtype} of shape {tuple(parameter.shape)}{frozen}",
                "weight": None if name in self._compared else _summary(parameter),
                "gradient": _summary(parameter.grad),
            }
            if earlier:
                self._set_aside[name], parameter.grad = parameter.grad, None
            earlier.append(identity_of(parameter))

    def end(self, plan: Plan, chain: Chain) -> None:
        """With an epilogue of any kind, no stage returns from here before all have finished their passes."""
        if not plan.has_epilogue:
            return
        stages = chain.gather("step", self._reports)
        names = dict.fromkeys(name for stage in stages for name in stage)
        for name in names:
            _check_copies(
                name, {index: stage[name] for index, stage in enumerate(stages) if name in stage}, len(stages)
            )
        self._compared.update(names)
        if not plan.is_training:
            self._put_back()
        elif names:
            self._set_aside = {}
            self._sum(chain)
            if any(report is None for stage in stages for report in stage.values()):
                chain.gather("step", None)  # another thread writes that stage's gradient

    def _put_back(self) -> None:
        while self._set_aside:
            name, gradient = self._set_aside.popitem()
            self._tended[name].grad = gradient

    def _find_shared(self, plan: Plan) -> None:
        own = {identity_of(each): each for each in self._parameters()}
        self._of_earlier = {own[each] for each in own.keys() & plan.parameters}
        plan.parameters += own
        if self._of_earlier:
            self._thread = threading.current_thread()
            before_optimizers(self._check_update)

    def _check_update(self, updated: Iterator[torch.Tensor]) -> None:
        """The first holder's update comes before its next plan, and so before any stage uses the parameter again."""
        if self._thread is threading.current_thread() and self._of_earlier.intersection(updated):
            raise GradientError(
                "this optimizer has a parameter that an earlier stage holds as the same object, and would update it "
                "beside that stage. Give it only to the first holder's optimizer, or give each stage a copy in tied="
            )

    def _sum(self, chain: Chain) -> None:
        with chain.gpus.collectives("step"):
            own = {name: whole(each.grad.detach()) for name, each in self._tended.items() if each.grad is not None}
        totals = chain.fold("step", own, add_by_name)
        for name, parameter in self._tended.items():
            if name in totals and parameter.requires_grad:
                parameter.grad = spread_like(totals[name], parameter)


def _check_held(name: str, parameter: torch.Tensor, held: set[torch.Tensor]) -> None:
    if parameter not in held:
        raise ValueError(
            f"tied[{name!r}] is not a parameter of this stage's module or loss_fn. Sharding a module, or loading it "
            "with assign=True, replaces its parameters: do that before making the stage"
        )


def _summary(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """None for zeros too, so that either way of clearing a gradient will do."""
    summary = None if tensor is None else fingerprint(whole(tensor.detach())).cpu()
    return summary if summary is not None and summary.any() else None


def _agree(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return one is other if one is None or other is None else are_alike(one, other, _TOLERANCE)


def _check_copies(name: str, reports: dict[int, Any], num_stages: int) -> None:
    (first, expected), *others = reports.items()
    if not others and num_stages > 1:
        raise MismatchError(f"only stage {first} has {name!r} in tied=. Each stage with a copy must use the same name")
    for index, report in others:
        if report is None:
            continue
        copies = f"the copies of the tied weight {name!r} on stages {first} and {index}"
        if report["kind"] != expected["kind"]:
            raise MismatchError(f"{copies} differ: one is {expected['kind']}, and the other {report['kind']}")
        if not _agree(report["weight"], expected["weight"]):
            raise MismatchError(f"{copies} hold different values. Start them equal, for example with broadcast()")
        if not _agree(report["gradient"], expected["gradient"]):
            raise GradientError(
                f"{copies} had different gradients before this step. Whatever clears or changes the gradient of "
                "one copy between steps must do the same to the others"
            )
