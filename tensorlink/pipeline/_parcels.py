"""A micro-batch and its gradients as they cross a link, with notes on all that `send` alone would lose."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import GradientError
from ._sharded import is_sharded, put_together, spread_like, take_apart
from ._trees import Path, Tree
from ._views import View

Gradients = Sequence[torch.Tensor | None]


class Parcel(NamedTuple):
    """What a chunk starts from."""

    pair: tuple[Any, Any]  # the value, and the target that travels with it
    places: Sequence[Path] = ()  # where the chunk before expects gradients
    views: Mapping[Path, View] = {}


def pack(pair: Tree, views: Mapping[Path, View]) -> dict[str, Any]:
    parts = {path: take_apart(tensor) for path, tensor in pair.tensors.items()}
    shares = {path: share for path, (share, _) in parts.items() if share is not pair.tensors[path]}
    output, target = pair.replace(shares) if shares else pair.value
    notes: dict[str, list[Any]] = {
        "places": list(pair.trainable()),
        "repeats": list(pair.repeats.items()),
        "views": [(path, tuple(view)) for path, view in views.items()],
        "layouts": [(path, layout) for path, (_, layout) in parts.items() if layout],
    }
    return {"output": output, "target": target} | {name: note for name, note in notes.items() if note}


def unpack(message: dict[str, Any], parameters: Callable[[], Sequence[torch.Tensor]]) -> Parcel:
    """A DTensor is rebuilt on the mesh of the stage's `parameters`."""
    pair = message["output"], message["target"]
    if "repeats" in message or "layouts" in message:
        tree = Tree(pair)
        tree.repeats.update(message.get("repeats", ()))
        layouts = message.get("layouts", ())
        pair = tree.replace({path: put_together(at(tree, path), layout, parameters()) for path, layout in layouts})
    return Parcel(pair, message.get("places", ()), {path: View(*view) for path, view in message.get("views", ())})


def at(tree: Tree, path: Path) -> torch.Tensor:
    if path not in tree.tensors:
        raise GradientError(
            f"the stage before had a tensor at {path[1:]} in its output, and what arrived has none there. "
            "Pass tensors in anything but a set, and in classes that are rebuilt with the same structure"
        )
    return tree.tensors[path]


def pack_gradients(gradients: Gradients) -> list[Any]:
    parts = ((None, None) if gradient is None else take_apart(gradient) for gradient in gradients)
    return [(share, layout) if layout else share for share, layout in parts]


def seeds_for(roots: Iterable[torch.Tensor], packed: Iterable[Any]) -> list[torch.Tensor]:
    """Packed gradients, as a backward pass from `roots` takes them."""
    seeds = []
    for root, gradient in zip(roots, packed, strict=True):
        share, layout = gradient if isinstance(gradient, tuple) else (gradient, None)
        seed = put_together(share.to(root.device), layout, [root])
        seeds.append(seed if is_sharded(seed) else spread_like(seed, root))
    return seeds
