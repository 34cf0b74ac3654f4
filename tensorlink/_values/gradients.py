"""Manual gradients, which the program gives and gets in the shape of their message."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .._base.errors import MismatchError
from .expect import check_alike, is_instance, keyed_like, shared_keys
from .layout import Layout
from .refusals import subscript
from .skeleton import Record, TensorSpec, as_record, rebuild, specs_in

Received = Mapping[TensorSpec, torch.Tensor]  # what a manual receive has given for the trainable tensors


def gradients_in(reply: Any, layout: Layout, received: Received) -> list[torch.Tensor | None]:
    """Pick from a manual reply, shaped like the message, the gradient of each trainable tensor.

    A tensor that the message has in several places gets their sum. But if the receiver has made it require grad,
    autograd has summed them already and gives each place the whole, so equal ones count once.
    """
    terms = _terms(reply, layout, received)
    return [functools.reduce(torch.add, terms[spec]) if spec in terms else None for spec in layout.trainable]


def counts_twice(reply: Any, layout: Layout, received: Received) -> bool:
    """Whether the sum over a tensor's places in a manual reply would be too much."""
    try:
        places = list(_gradients(layout.skeleton, reply, ""))
    except MismatchError:
        return False
    return sum(map(len, _terms(reply, layout, received).values())) < len(places)


def mirror(gradients: Sequence[torch.Tensor | None], layout: Layout) -> Any:
    """The inverse: gradients in the shape of the message, with None for the other buffers.

    A repeated tensor has zeros in its later places, so that a backward pass from all of them is right.
    """
    remaining = dict(zip(layout.trainable, gradients, strict=True))

    def take(spec: Any) -> torch.Tensor | None:
        gradient = remaining.get(spec)
        if gradient is not None and layout.has_repeats:
            remaining[spec] = torch.zeros_like(gradient)
        return gradient

    return rebuild(layout.skeleton, take, as_record)


def _terms(reply: Any, layout: Layout, received: Received) -> dict[TensorSpec, list[torch.Tensor]]:
    terms: dict[TensorSpec, list[torch.Tensor]] = {}
    for spec, gradient in _gradients(layout.skeleton, reply, "the gradient"):
        earlier, is_whole = terms.setdefault(spec, []), spec in received and received[spec].requires_grad
        if not (is_whole and any(_is_equal(gradient, each) for each in earlier)):
            earlier.append(gradient)
    return terms


def _is_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one is other or torch.equal(one.to_dense(), other.to_dense().to(one.device))


def _gradients(skeleton: Any, reply: Any, place: str) -> Iterator[tuple[TensorSpec, torch.Tensor]]:
    if reply is None or not _has_trainable(skeleton):
        return
    if isinstance(skeleton, TensorSpec):
        check_alike(skeleton, reply, place)
        yield skeleton, reply
        return
    if isinstance(skeleton, Record):
        is_object = is_instance(reply, skeleton)
        skeleton, reply = skeleton.contents, skeleton.kind.open(reply)[0] if is_object else reply
        if is_object and isinstance(skeleton, dict):  # a ModelOutput has no entry for None
            reply = dict.fromkeys(skeleton) | reply
        yield from _gradients(skeleton, reply, place)
        return
    skeleton = keyed_like(skeleton, reply)
    if isinstance(skeleton, dict) and isinstance(reply, Mapping):
        # Entries that expect no gradient, such as a mask, may be left out.
        reply = {key: None for key, item in skeleton.items() if not _has_trainable(item)} | dict(reply.items())
    for key in shared_keys(skeleton, reply, place):
        yield from _gradients(skeleton[key], reply[key], place + subscript(key))


def _has_trainable(skeleton: Any) -> bool:
    return any(isinstance(spec, TensorSpec) and spec.requires_grad for spec in specs_in(skeleton))
