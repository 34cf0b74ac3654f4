"""The collectives in which all ranks play the same part.

They go in rounds, and in each a rank sends at most one message and then receives at most one. So a send that waits for
earlier messages to be received waits only for earlier rounds, which cannot be waiting for it.

With a `window` above 1, that many pieces are under way at once, which keeps a network busy while a rank copies and
combines. The caller must then be sure that so many pieces can be sent to a rank before it receives any.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

import torch

from .peers import PIECE_BYTES, SMALL_BYTES, Combine, Peers, flat, pieces, write_back

Rounds = Iterator[int]  # the course of one piece, which pauses before each receive and says whom that is from


def all_reduce(peers: Peers, tensor: torch.Tensor, combine: Combine = torch.add, window: int = 1) -> None:
    """Replace `tensor` by the combination of all ranks' tensors."""
    if is_one_message(peers.size, tensor.nbytes):
        deque(all_reduce_by_doubling(peers, tensor, combine), maxlen=0)
        return
    size, elements = peers.size, flat(tensor)
    if size == 2:
        _overlap((all_reduce_by_doubling(peers, piece, combine) for piece in pieces(elements)), window)
    elif size > 1:
        # Each piece goes all the way round before the next begins, while it is in the cache.
        _overlap((_twice_around(peers, each, combine) for each in _side_by_side(elements.tensor_split(size))), window)
    write_back(tensor, elements)


def is_one_message(size: int, nbytes: int) -> bool:
    """Whether so many ranks had best reduce a tensor whole, by doubling. Up to four then send it at most twice."""
    return nbytes <= (PIECE_BYTES if size <= 4 else SMALL_BYTES)


def all_reduce_by_doubling(peers: Peers, tensor: torch.Tensor, combine: Combine) -> Rounds:
    """The way of fewest rounds, for a caller that drives them. Whom a rank meets does not depend on the tensor.

    Pairs swap all that they have, and then pairs of pairs. A rank beyond the last power of two has a proxy.
    """
    rank, size, mine = peers.rank, peers.size, flat(tensor)
    paired = 1 << size.bit_length() - 1
    is_proxy, distance = rank + paired < size, 1
    if rank >= paired:
        yield from _swap(peers, rank - paired, mine, rank - paired, mine)
    elif is_proxy:
        yield rank + paired
        combine(mine, peers.recv(rank + paired), out=mine)
    while rank < paired and distance < paired:
        partner = rank ^ distance
        peers.send(partner, mine)
        yield partner
        # The same order on both: the maximum of 0.0 and -0.0 depends on it, and so does the sum of two NaNs.
        if rank < partner:
            combine(mine, peers.recv(partner), out=mine)
        else:
            combine(peers.recv(partner), mine, out=mine)
        distance *= 2
    if is_proxy:
        peers.send(rank + paired, mine)
    write_back(tensor, mine)


def reduce_scatter(
    peers: Peers, output: torch.Tensor, inputs: Sequence[torch.Tensor], combine: Combine = torch.add, window: int = 1
) -> None:
    """Fill `output` on rank `r` with the combination of all ranks' `inputs[r]`. The inputs may differ in size."""
    elements = flat(output)
    laps = _side_by_side([*map(flat, inputs), elements])
    _overlap((_reduce_around(peers, each[:-1], each[-1], combine) for each in laps), window)
    write_back(output, elements)


def all_gather(peers: Peers, outputs: Sequence[torch.Tensor], tensor: torch.Tensor, window: int = 1) -> None:
    """Fill `outputs[r]` with the `tensor` of rank `r`. Those may differ in size."""
    blocks = [flat(each) for each in outputs]
    blocks[peers.rank].copy_(flat(tensor))
    _overlap((_pass_around(peers, each) for each in _side_by_side(blocks)), window)
    for output, block in zip(outputs, blocks, strict=True):
        write_back(output, block)


def all_to_all(peers: Peers, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], window: int = 1) -> None:
    """Fill `outputs[r]` with what rank `r` has in its `inputs` for this rank. The two must not overlap."""
    rank, size = peers.rank, peers.size
    for distance in range(size):
        target, source = (rank + distance) % size, (rank - distance) % size
        outgoing, incoming = flat(inputs[target]), flat(outputs[source])
        if distance == 0:
            incoming.copy_(outgoing)
        else:
            pairs = zip_longest(pieces(outgoing), pieces(incoming))
            _overlap((_swap(peers, target, piece, source, place) for piece, place in pairs), window)
        write_back(outputs[source], incoming)


def _side_by_side(blocks: Sequence[torch.Tensor]) -> Iterable[Sequence[torch.Tensor]]:
    """The first piece of each block, then the second of each, and so on."""
    cut = list(map(pieces, blocks))
    return (blocks,) if max(map(len, cut)) == 1 else zip_longest(*cut, fillvalue=blocks[0][:0])


def _overlap(courses: Iterable[Rounds], window: int) -> None:
    """The courses take turns in the same order on every rank, so their messages cannot be confused."""
    running: deque[Rounds] = deque()

    def advance(course: Rounds) -> None:
        for _ in course:
            running.append(course)
            break

    for course in courses:
        advance(course)
        while len(running) >= window:
            advance(running.popleft())
    while running:
        advance(running.popleft())


def _twice_around(peers: Peers, chunks: Sequence[torch.Tensor], combine: Combine) -> Rounds:
    yield from _reduce_around(peers, chunks, chunks[peers.rank], combine)
    yield from _pass_around(peers, chunks)


def _reduce_around(peers: Peers, chunks: Sequence[torch.Tensor], result: torch.Tensor, combine: Combine) -> Rounds:
    """Chunk `r` starts at the rank after `r`, takes up each rank's share on its way round, and ends in `result`."""
    rank, size = peers.rank, peers.size
    partial = chunks[rank - 1]
    if size == 1:
        result.copy_(partial)
    for passed in range(2, size + 1):
        peers.send((rank + 1) % size, partial)
        yield (rank - 1) % size
        partial = peers.recv((rank - 1) % size)
        combine(partial, chunks[rank - passed], out=result if passed == size else partial)


def _pass_around(peers: Peers, chunks: Sequence[torch.Tensor]) -> Rounds:
    """Chunk `r` starts at rank `r`, and leaves a copy with each rank on its way round."""
    rank, size = peers.rank, peers.size
    for passed in range(size - 1):
        yield from _swap(peers, (rank + 1) % size, chunks[rank - passed], (rank - 1) % size, chunks[rank - passed - 1])


def _swap(peers: Peers, target: int, piece: torch.Tensor | None, source: int, place: torch.Tensor | None) -> Rounds:
    if piece is not None:
        peers.send(target, piece)
    yield source
    if place is not None:
        place.copy_(peers.recv(source))
