"""The collectives in which all ranks play the same part.

They go in rounds, and in each a rank sends at most one message and then receives at most one. So a send that waits for
earlier messages to be received waits only for earlier rounds, which cannot be waiting for it.
"""

from collections.abc import Sequence
from itertools import zip_longest

import torch

from .peers import SMALL_BYTES, Combine, Peers, flat, pieces, write_back

_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


def all_reduce(peers: Peers, tensor: torch.Tensor, combine: Combine = torch.add) -> None:
    """Replace `tensor` by the combination of all ranks' tensors."""
    size, elements = peers.size, flat(tensor)
    if reduces_by_doubling(size, elements.nbytes):
        for piece in pieces(elements):
            _all_reduce_by_doubling(peers, piece, combine)
    elif size > 1:
        # Each piece goes all the way round before the next begins, while it is in the cache.
        for chunks in zip_longest(*map(pieces, elements.tensor_split(size)), fillvalue=elements[:0]):
            _reduce_around(peers, chunks, chunks[peers.rank], combine)
            _pass_around(peers, chunks)
    write_back(tensor, elements)


def reduces_by_doubling(size: int, nbytes: int) -> bool:
    """Whether `all_reduce` takes the way of fewest rounds, in which a rank's partners depend on `size` alone."""
    return size == 2 or nbytes <= SMALL_BYTES


def reduce_scatter(
    peers: Peers, output: torch.Tensor, inputs: Sequence[torch.Tensor], combine: Combine = torch.add
) -> None:
    """Fill `output` on rank `r` with the combination of all ranks' `inputs[r]`. The inputs may differ in size."""
    elements = flat(output)
    results = iter(pieces(elements))
    for chunks in zip_longest(*(pieces(flat(each)) for each in inputs), fillvalue=elements[:0]):
        _reduce_around(peers, chunks, next(results, chunks[peers.rank]), combine)
    write_back(output, elements)


def all_gather(peers: Peers, outputs: Sequence[torch.Tensor], tensor: torch.Tensor) -> None:
    """Fill `outputs[r]` with the `tensor` of rank `r`. Those may differ in size."""
    blocks = [flat(each) for each in outputs]
    blocks[peers.rank].copy_(flat(tensor))
    for chunks in zip_longest(*map(pieces, blocks), fillvalue=blocks[0][:0]):
        _pass_around(peers, chunks)
    for output, block in zip(outputs, blocks, strict=True):
        write_back(output, block)


def all_to_all(peers: Peers, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
    """Fill `outputs[r]` with what rank `r` has in its `inputs` for this rank. The two must not overlap."""
    rank, size = peers.rank, peers.size
    for distance in range(size):
        target, source = (rank + distance) % size, (rank - distance) % size
        outgoing, incoming = flat(inputs[target]), flat(outputs[source])
        if distance == 0:
            incoming.copy_(outgoing)
        else:
            for piece, place in zip_longest(pieces(outgoing), pieces(incoming)):
                if piece is not None:
                    peers.send(target, piece)
                if place is not None:
                    place.copy_(peers.recv(source))
        write_back(outputs[source], incoming)


def barrier(peers: Peers) -> None:
    """Return once all ranks have called it. Each round doubles how many a rank has heard from."""
    rank, size, distance = peers.rank, peers.size, 1
    while distance < size:
        peers.send((rank + distance) % size, _NOTHING)
        peers.recv((rank - distance) % size)
        distance *= 2


def _all_reduce_by_doubling(peers: Peers, mine: torch.Tensor, combine: Combine) -> None:
    """Pairs swap all that they have, and then pairs of pairs. A rank beyond the last power of two has a proxy."""
    rank, size = peers.rank, peers.size
    paired = 1 << size.bit_length() - 1
    if rank >= paired:
        peers.send(rank - paired, mine)
        mine.copy_(peers.recv(rank - paired))
        return
    is_proxy = rank + paired < size
    if is_proxy:
        combine(mine, peers.recv(rank + paired), out=mine)
    distance = 1
    while distance < paired:
        partner = rank ^ distance
        peers.send(partner, mine)
        # The same order on both: the maximum of 0.0 and -0.0 depends on it, and so does the sum of two NaNs.
        if rank < partner:
            combine(mine, peers.recv(partner), out=mine)
        else:
            combine(peers.recv(partner), mine, out=mine)
        distance *= 2
    if is_proxy:
        peers.send(rank + paired, mine)


def _reduce_around(peers: Peers, chunks: Sequence[torch.Tensor], result: torch.Tensor, combine: Combine) -> None:
    """Chunk `r` starts at the rank after `r`, takes up each rank's share on its way round, and ends in `result`."""
    rank, size = peers.rank, peers.size
    partial = chunks[rank - 1]
    if size == 1:
        result.copy_(partial)
    for passed in range(2, size + 1):
        peers.send((rank + 1) % size, partial)
        partial = peers.recv((rank - 1) % size)
        combine(partial, chunks[rank - passed], out=result if passed == size else partial)


def _pass_around(peers: Peers, chunks: Sequence[torch.Tensor]) -> None:
    """Chunk `r` starts at rank `r`, and leaves a copy with each rank on its way round."""
    rank, size = peers.rank, peers.size
    for passed in range(size - 1):
        peers.send((rank + 1) % size, chunks[rank - passed])
        chunks[rank - passed - 1].copy_(peers.recv((rank - 1) % size))
