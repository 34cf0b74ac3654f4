"""The collectives that have a root. Messages flow only away from it or only towards it, so no waits form a cycle."""

from collections.abc import Sequence

import torch

from .peers import SMALL_BYTES, Combine, Peers, flat, pieces, write_back


def broadcast(peers: Peers, tensor: torch.Tensor, root: int = 0) -> None:
    """Fill `tensor` with the root's."""
    elements = flat(tensor)
    parent, children = _place_in_tree(peers, root, elements.nbytes)
    for piece in pieces(elements):
        if parent is not None:
            piece.copy_(peers.recv(parent))
        for child in reversed(children):  # the largest subtree first
            peers.send(child, piece)
    if parent is not None:
        write_back(tensor, elements)


def reduce(peers: Peers, tensor: torch.Tensor, root: int = 0, combine: Combine = torch.add) -> None:
    """Replace the root's `tensor` by the combination of all ranks' tensors. The others stay as they are."""
    elements = flat(tensor)
    parent, children = _place_in_tree(peers, root, elements.nbytes)
    for partial in pieces(elements):
        for child in children:
            theirs = peers.recv(child)
            partial = combine(partial, theirs, out=partial if parent is None else theirs)
        if parent is not None:
            peers.send(parent, partial)
    if parent is None:
        write_back(tensor, elements)


def gather(peers: Peers, outputs: Sequence[torch.Tensor], tensor: torch.Tensor, root: int = 0) -> None:
    """Fill the root's `outputs[r]` with the `tensor` of rank `r`. The other ranks' `outputs` are not used."""
    if peers.rank != root:
        _send(peers, root, tensor)
        return
    _copy(outputs[root], tensor)
    for source, output in enumerate(outputs):
        if source != root:
            _receive(peers, source, output)


def scatter(peers: Peers, output: torch.Tensor, inputs: Sequence[torch.Tensor], root: int = 0) -> None:
    """Fill `output` on rank `r` with the root's `inputs[r]`. The other ranks' `inputs` are not used."""
    if peers.rank != root:
        _receive(peers, root, output)
        return
    for target, tensor in enumerate(inputs):
        if target != root:
            _send(peers, target, tensor)
    _copy(output, inputs[root])


def _place_in_tree(peers: Peers, root: int, nbytes: int) -> tuple[int | None, list[int]]:
    """A rank's parent and children: in a binomial tree for a small tensor, and in a chain for a large one.

    The tree has few levels. In the chain no rank sends more than the tensor, and the pieces keep all ranks busy.
    """
    size = peers.size
    place = (peers.rank - root) % size
    if nbytes > SMALL_BYTES:
        up, down = 1, [1]
    else:
        up = place & -place
        down = [1 << level for level in range((up or 2 * size).bit_length() - 1)]
    children = [(peers.rank + distance) % size for distance in down if place + distance < size]
    return (peers.rank - up) % size if place else None, children


def _send(peers: Peers, target: int, tensor: torch.Tensor) -> None:
    for piece in pieces(flat(tensor)):
        peers.send(target, piece)


def _receive(peers: Peers, source: int, tensor: torch.Tensor) -> None:
    elements = flat(tensor)
    for piece in pieces(elements):
        piece.copy_(peers.recv(source))
    write_back(tensor, elements)


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    target.detach().copy_(source.detach().reshape(target.shape))
