"""A micro-batch and its gradients as they cross a link, with notes on all that `send` alone would lose."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ... import GradientError
from ..._kinds import Exact
from .._tensors.sharded import is_sharded, put_together, spread_like, take_apart
from .._tensors.trees import Path, Tree
from .views import View

Gradients = Sequence[torch.Tensor | None]


class ChunkInput(NamedTuple):
    """What a chunk starts from."""

    pair: tuple[Any, Any]  # the value, and the target that travels with it
    places: Sequence[Path] = ()  # where the chunk before expects gradients
    views: Mapping[Path, View] = {}
    compress: str | None = None  # how it came, and how its gradients go back
    data: Sequence[torch.Tensor] | None = None  # its tensors that are no activations; without word, any may be


def pack(pair: Tree, views: Mapping[Path, View], source: ChunkInput, compress: str | None) -> dict[str, Any]:
    """`source` is what the chunk started from."""
    parts = {path: take_apart(tensor) for path, tensor in pair.tensors.items()}
    shares = {path: share for path, (share, _) in parts.items() if share is not pair.tensors[path]}
    output, target = pair.replace(shares) if shares else pair.value
    notes: dict[str, list[Any]] = {
        "places": list(pair.trainable()),
        "repeats": list(pair.repeats.items()),
        "views": [(path, tuple(view)) for path, view in views.items()],
        "shardings": [(path, sharding) for path, (_, sharding) in parts.items() if sharding],
    }
    message = {"output": output, "target": target} | {name: note for name, note in notes.items() if note}
    if compress:
        return {"data": Exact([parts[path][0] for path in _data_in(pair, source)]), "compress": compress} | message
    return message


def _data_in(pair: Tree, source: ChunkInput) -> list[Path]:
    """What is no activation: the target, and such inputs as labels and masks, which are only passed on beside one."""
    targets = set(map(id, Tree(pair.value[1]).tensors.values()))
    inputs = set(map(id, Tree(source.pair).tensors.values() if source.data is None else source.data))
    data = targets | inputs
    if data.issuperset(map(id, pair.tensors.values())):  # so it is the inputs that are the activations
        data = targets
    return [path for path, tensor in pair.tensors.items() if id(tensor) in data]


def unpack(message: dict[str, Any], parameters: Callable[[], Sequence[torch.Tensor]]) -> ChunkInput:
    """A DTensor is rebuilt on the mesh of the stage's `parameters`."""
    pair = message["output"], message["target"]
    if "repeats" in message or "shardings" in message:
        tree = Tree(pair)
        tree.repeats.update(message.get("repeats", ()))
        shardings = message.get("shardings", ())
        pair = tree.replace(
            {path: put_together(at(tree, path), sharding, parameters()) for path, sharding in shardings}
        )
    views = {path: View(*view) for path, view in message.get("views", ())}
    data = message["data"].value if "data" in message else None
    return ChunkInput(pair, message.get("places", ()), views, message.get("compress"), data)


def at(tree: Tree, path: Path) -> torch.Tensor:
    if path not in tree.tensors:
        raise GradientError(
            f"the stage before had a tensor at {path[1:]} in its output, and what arrived has none there. "
            "Pass tensors in anything but a set, and in classes that are rebuilt with the same structure"
        )
    return tree.tensors[path]


def pack_gradients(gradients: Gradients) -> list[Any]:
    parts = ((None, None) if gradient is None else take_apart(gradient) for gradient in gradients)
    return [(share, sharding) if sharding else share for share, sharding in parts]


def seeds_for(roots: Iterable[torch.Tensor], packed: Iterable[Any]) -> list[torch.Tensor]:
    """Packed gradients, as a backward pass from `roots` takes them."""
    seeds = []
    for root, gradient in zip(roots, packed, strict=True):
        share, sharding = gradient if isinstance(gradient, tuple) else (gradient, None)
        seed = put_together(share.to(root.device), sharding, [root])
        seeds.append(seed if is_sharded(seed) else spread_like(seed, root))
    return seeds
