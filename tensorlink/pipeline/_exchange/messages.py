"""A micro-batch and its gradients as they cross a link, with notes on all that `send` alone would lose."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import torch

from ... import GradientError
from ..._kinds import Exact
from ..._torch.meshes import is_dtensor
from .._tensors.sharded import put_together, spread_like, take_apart
from .._tensors.trees import Path, Tree, is_dense
from .views import View

_USUAL_PLACES = [(0,)]  # the output is one tensor, which requires grad
_USUAL_NOTES = b""


class ChunkInput(NamedTuple):
    """What a chunk starts from."""

    pair: tuple[Any, Any]  # the value, and the target that travels with it
    places: Sequence[Path] = ()  # where the chunk before expects gradients
    views: Mapping[Path, View] = {}
    compress: str | None = None  # how it came, and how its gradients go back
    data: Sequence[torch.Tensor] | None = None  # its tensors that are no activations; without word, any may be


def pack(
    pair: Tree, places: Sequence[Path], views: Mapping[Path, View], source: ChunkInput, compress: str | None
) -> dict[str, Any]:
    """`source` is what the chunk started from."""
    shares, shardings = {}, {}
    for path, tensor in pair.tensors.items():
        if type(tensor) is not torch.Tensor:
            shares[path], shardings[path] = take_apart(tensor)
    output, target = pair.replace(shares) if shares else pair.value
    # As bytes the notes cross at once, where each of their many small containers would be walked at both ends.
    is_usual = places == _USUAL_PLACES and not (pair.repeats or views or shardings or compress)
    notes = _USUAL_NOTES if is_usual else msgpack.packb((places, pair.repeats, views, shardings, compress))
    message = {"output": output, "target": target, "notes": notes}
    if compress:  # the data comes first, since a tensor is compressed or not where it first appears
        return {"data": Exact([shares.get(path, pair.tensors[path]) for path in _data_in(pair, source)])} | message
    return message


def _data_in(pair: Tree, source: ChunkInput) -> list[Path]:
    """What is no activation: the target, and such inputs as labels and masks, which are only passed on beside one."""
    targets = set(map(_identity, Tree(pair.value[1]).tensors.values()))
    inputs = set(map(_identity, Tree(source.pair).tensors.values() if source.data is None else source.data))
    data = targets | inputs
    if data.issuperset(map(_identity, pair.tensors.values())):  # so it is the inputs that are the activations
        data = targets
    return [path for path, tensor in pair.tensors.items() if _identity(tensor) in data]


def _identity(tensor: torch.Tensor) -> object:
    """The same for another object on the very same elements, such as `split` gives its model."""
    if not is_dense(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def unpack(message: dict[str, Any], parameters: Callable[[], Sequence[torch.Tensor]]) -> ChunkInput:
    """A DTensor is rebuilt on the mesh of the stage's `parameters`."""
    pair = message["output"], message["target"]
    if message["notes"] == _USUAL_NOTES:
        return ChunkInput(pair, _USUAL_PLACES, {}, None, None)
    notes = msgpack.unpackb(message["notes"], use_list=False, strict_map_key=False)
    places, repeats, views, shardings, compress = notes
    if repeats or shardings:
        tree = Tree(pair)
        tree.repeats.update(repeats)
        pair = tree.replace(
            {path: put_together(at(tree, path), each, parameters()) for path, each in shardings.items() if each}
        )
    for path in views:
        views[path] = View(*views[path])
    return ChunkInput(pair, places, views, compress, message["data"].value if compress else None)


def at(tree: Tree, path: Path) -> torch.Tensor:
    if path not in tree.tensors:
        raise GradientError(
            f"the stage before had a tensor at {path[1:]} in its output, and what arrived has none there. "
            "Pass tensors in anything but a set, and in classes that are rebuilt with the same structure"
        )
    return tree.tensors[path]


def pack_gradient(gradient: torch.Tensor | None) -> Any:
    if gradient is None or type(gradient) is torch.Tensor:
        return gradient
    share, sharding = take_apart(gradient)
    return (share, sharding) if sharding else share


def unpack_gradient(packed: Any, root: torch.Tensor) -> torch.Tensor:
    """As a backward pass from `root` takes it."""
    share, sharding = packed if isinstance(packed, tuple) else (packed, None)
    seed: torch.Tensor = share.to(root.device)
    if sharding is None and type(root) is torch.Tensor:
        return seed
    seed = put_together(seed, sharding, [root])
    return seed if is_dtensor(seed) else spread_like(seed, root)
