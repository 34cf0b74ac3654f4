"""Classes of transformers and tensordict, which are used only if the program has imported them."""

import copy
import operator
import sys
from typing import Any

import torch

from .._torch import tensorclass_from_parts, tensorclass_parts, unchecked_tensordict
from .base import Kind, Setter
from .names import Name, inherited, is_named

_BATCH_ENCODING = Name("transformers.tokenization_utils_base", "BatchEncoding", 0)


class BatchEncodings(Kind):
    """The tokenizer's own `encodings`, behind such methods as `word_ids()`, stay behind."""

    label = "BatchEncoding"

    def covers(self, cls: type) -> bool:
        return is_named(cls, _BATCH_ENCODING)

    def open(self, value: Any) -> tuple[Any, Any]:
        return dict(value.data), value.n_sequences

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        return cls(contents, n_sequences=context)

    def replace(self, value: Any, contents: Any, context: Any) -> Any:
        twin = copy.copy(value)
        twin.data = contents
        return twin

    def setter(self, cls: Any) -> Setter:
        return operator.setitem

    def refresh(self, value: Any, context: Any) -> None:
        vars(value).update(vars(self.build(type(value), {}, context)), data=value.data)


class TensorDicts(Kind):
    """They are pytree nodes, but their context names a function to call, which no message may do."""

    label = "TensorDict"

    def covers(self, cls: type) -> bool:
        return cls is _from_tensordict("TensorDict")

    def open(self, value: Any) -> tuple[Any, Any]:
        return dict(value.items()), _description(value)

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        return _tensordict(contents, *context)

    def setter(self, cls: Any) -> Setter:
        return operator.setitem


class TensorClasses(Kind):
    """A `TensorDict` with fields, and some data beside it. An entry that is no tensor is one of these too."""

    label = "tensorclass"
    has_attributes = True

    def covers(self, cls: type) -> bool:
        return inherited(cls, "_is_tensorclass") is True and "tensordict" in sys.modules

    def open(self, value: Any) -> tuple[Any, Any]:
        tensordict, others = tensorclass_parts(value)
        entries = dict(tensordict.items())
        return others | entries, (tuple(entries), _description(tensordict))

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        names, description = context
        entries = {name: contents[name] for name in names if contents[name] is not None}
        others = {name: item for name, item in contents.items() if name not in entries}
        return tensorclass_from_parts(cls, _tensordict(entries, *description), others)


class LazyStacks(Kind):
    label = "stack of TensorDicts"

    def covers(self, cls: type) -> bool:
        return cls is _from_tensordict("LazyStackedTensorDict") or cls is _from_tensordict("NonTensorStack")

    def open(self, value: Any) -> tuple[Any, Any]:
        return tuple(value.tensordicts), (value.stack_dim, value.names[value.stack_dim])

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        return cls(*contents, stack_dim=context[0], stack_dim_name=context[1])


def _from_tensordict(name: str) -> Any:
    return getattr(sys.modules.get("tensordict"), name, None)


def _description(tensordict: Any) -> tuple[Any, ...]:
    names = tuple(tensordict.names) if any(tensordict.names) else None
    return tuple(tensordict.batch_size), names, tensordict.device


def _tensordict(entries: dict[str, Any], batch_size: Any, names: Any, device: Any) -> Any:
    entries = {key: entry for key, entry in entries.items() if entry is not None}  # None stands for no gradient
    if device is not None and (devices := {entry.device for entry in entries.values()} - {None}):
        device = devices.pop() if len(devices) == 1 else None  # the receiver has chosen where tensors arrive
    # Unchecked, because a split model stands empty tensors in for those that a later stage does not need.
    description = {"batch_size": torch.Size(batch_size), "names": names and list(names), "device": device}
    return unchecked_tensordict(_from_tensordict("TensorDict"), entries, **description)
