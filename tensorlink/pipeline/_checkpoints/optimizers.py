"""An optimizer's state under its parameters' names, so that any stage can find the state of those that it holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ... import MismatchError
from .tensors import TensorReader, describe
from .values import decode, references_in, without_places

Names = Mapping[torch.Tensor, str | None]  # None for a parameter that another stage holds
Encode = Callable[[Any, str], Any]

_OF_THIS_RUN = ("params", "param_names")  # in a parameter group
# What torch's schedulers keep for each parameter group.
_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def encode_optimizer(label: str, optimizer: Optimizer, names: Names, encode: Encode) -> dict[str, Any]:
    state = optimizer.state_dict()
    of_parameters, parameters = dict(state["state"]), {}
    for group, number, name, parameter in _entries(optimizer, state, names):
        own = of_parameters.pop(number, None)
        if name is not None:
            parameters[name] = {"group": group, **describe(parameter), "state": encode(own, f"{label}/{name}")}
            if parameter not in names:  # nothing else would save it
                parameters[name]["value"] = encode(parameter, f"{label}/{name}")
    options = [{key: each[key] for key in each if key not in _OF_THIS_RUN} for each in state["param_groups"]]
    rest = {key: each for key, each in state.items() if key != "param_groups"} | {"state": of_parameters}
    groups = [encode(each, f"{label}/groups") for each in options]
    return {"class": type(optimizer).__name__, "groups": groups, "parameters": parameters, "rest": encode(rest, label)}


class SavedOptimizer:
    """Making one checks that the saved state fits, and changes nothing.

    Args:
        stages: what the saved stages have under the optimizer's label, or None. The first is this stage's counterpart.

    Attributes:
        origins: for each parameter group, the saved stage and group that it goes on from, if it has any.
    """

    def __init__(
        self, label: str, optimizer: Optimizer, names: Names, stages: Sequence[Any], reader: TensorReader
    ) -> None:
        self.optimizer = optimizer
        self.origins: list[tuple[int, int] | None] = [None] * len(optimizer.param_groups)
        self._label = label
        self._stages = stages
        self._reader = reader
        self._state: dict[str, Any] = optimizer.state_dict() | {"state": {}}
        self._found: list[tuple[int, torch.Tensor, dict[str, Any]]] = []
        first = next(filter(None, stages))
        check_class(label, optimizer, stages)
        for group, number, name, parameter in _entries(optimizer, self._state, names):
            if name is not None:
                self._find(group, number, name, parameter, stages if parameter in names else stages[:1])
        for group in range(min(len(self.origins), len(first["groups"]))):  # one that is empty here goes by its place
            self.origins[group] = self.origins[group] or (stages.index(first), group)
        for origin, group in zip(self.origins, self._state["param_groups"], strict=True):
            group |= {} if origin is None else decode(self._options(origin), reader.read)
        self._state |= decode(first["rest"], reader.read)

    def apply(self) -> None:
        self.optimizer.state.clear()  # first, so that the old state and the new never take room together
        for number, parameter, saved in self._found:
            if saved["state"] is not None:
                self._state["state"][number] = decode(saved["state"], self._reader.read)
            if "value" in saved:
                self._reader.fill(parameter, saved["value"]["tensor"])
            parameter.grad = None
        self.optimizer.load_state_dict(self._state)
        # torch gives all state its parameter's dtype, although some optimizers keep theirs wider.
        for number, parameter, saved in self._found:
            loaded = self.optimizer.state.get(parameter, {}) if saved["dtype"] == describe(parameter)["dtype"] else {}
            for key, value in self._state["state"].get(number, {}).items() if loaded else ():
                if isinstance(value, torch.Tensor) and getattr(loaded.get(key), "dtype", value.dtype) != value.dtype:
                    loaded[key] = value.to(loaded[key].device)

    def _find(self, group: int, number: int, name: str, parameter: torch.Tensor, stages: Sequence[Any]) -> None:
        stage = next((index for index, each in enumerate(stages) if each and name in each["parameters"]), None)
        if stage is None:
            if parameter.requires_grad:
                raise MismatchError(f"{self._label!r} has the parameter {name!r} here, but not in the checkpoint")
            return
        saved, own = stages[stage]["parameters"][name], describe(parameter)
        if (saved["shape"], saved["shard"]) != (own["shape"], own["shard"]):
            raise MismatchError(f"the parameter {name!r} of {self._label!r} has another shape in the checkpoint")
        origin = self.origins[group] = self.origins[group] or (stage, saved["group"])
        if without_places(self._options(origin)) != without_places(self._options((stage, saved["group"]))):
            raise MismatchError(
                f"in the checkpoint, {name!r} has other settings than the rest of group {group} of {self._label!r}. "
                "Group the parameters as they were grouped then"
            )
        for reference in references_in([saved["state"], saved.get("value")]):
            self._reader.check(reference)
        self._found.append((number, parameter, saved))

    def _options(self, origin: tuple[int, int]) -> Any:
        return self._stages[origin[0]]["groups"][origin[1]]


def check_class(label: str, stateful: object, stages: Sequence[Any]) -> None:
    if (saved := next(filter(None, stages))["class"]) != type(stateful).__name__:
        raise MismatchError(f"{label!r} is of the class {type(stateful).__name__} here, but {saved} in the checkpoint")


def regrouped(states: Sequence[Any], origins: Sequence[tuple[int, int] | None]) -> Any:
    """A scheduler's state for the present parameter groups, from the saved stages' states. Some may be None."""
    known = [each for each in origins if each is not None and states[each[0]] is not None]
    base = states[known[0][0]] if known else next((each for each in states if each is not None), None)
    if not isinstance(base, dict) or not known:
        return base
    sources, state = [each if each in known else known[0] for each in origins], dict(base)
    for key, value in base.items():
        if key in _BY_GROUP and isinstance(value, list):
            state[key] = [states[stage][key][group] for stage, group in sources]
        elif key == "_schedulers":
            state[key] = [regrouped([each and each[key][i] for each in states], origins) for i in range(len(value))]
    return state


def _entries(
    optimizer: Optimizer, state: dict[str, Any], names: Names
) -> Iterator[tuple[int, int, str | None, torch.Tensor]]:
    """Each parameter's group, its number in the state, and its name. Those from outside the stage are counted."""
    outside = 0
    for group, (own, packed) in enumerate(zip(optimizer.param_groups, state["param_groups"], strict=True)):
        for parameter, number in zip(own["params"], packed["params"], strict=True):
            is_outside = parameter not in names and type(parameter.detach()) is torch.Tensor and not parameter.is_meta
            outside += is_outside
            yield group, number, f"#{outside}" if is_outside else names.get(parameter), parameter
