"""Each collective of torch's: its checks, its signature, and the algorithm that carries it out."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _collectives as collectives
from .._collectives import flat, write_back
from .._torch import plainly, sparse_parts
from . import _arguments as arguments
from ._arguments import Reduction, amount, dtype_name, plain
from ._exchange import Collective, Exchange

TensorList = Sequence[torch.Tensor]

_WINDOW = 2  # pieces, which is well within a client's credit
_LONGEST_LIST = 200  # characters in a signature


class Calls:
    """Makes the collectives of one rank, without running them."""

    def __init__(self, ranks: Sequence[int], rank: int) -> None:
        self._ranks, self._rank, self._size = ranks, rank, len(ranks)

    def barrier(self) -> Collective:
        return Collective("barrier()", None, (), [])

    def all_reduce(self, given: torch.Tensor, op: Any) -> Collective:
        tensor = plain(given, may_be_sparse=True)
        how = arguments.reduction(op, tensor.dtype)
        if not tensor.is_sparse:
            signature = _reducing("all_reduce", how.name, tensor.numel(), tensor.dtype)
            if not collectives.is_one_message(self._size, tensor.nbytes):
                return Collective(signature, _all_reduce, (tensor, how), [given])
            return Collective(signature, _average if how.is_mean else None, (tensor,), [given], (tensor, how.combine))
        if how.name != "SUM":
            raise RuntimeError("unsupported reduction operation: all_reduce of sparse tensors takes only ReduceOp.SUM")
        form = f"sparse {tuple(tensor.shape)} {dtype_name(tensor.dtype)} with sparse_dim={tensor.sparse_dim()}"
        return Collective(f"all_reduce(SUM, {form})", _all_reduce_sparse, (tensor,), [given])

    def reduce(self, given: torch.Tensor, root: int, op: Any) -> Collective:
        tensor = plain(given)
        how = arguments.reduction(op, tensor.dtype)
        signature = f"reduce({how.name}, {amount(tensor)}, dst={self._root('reduce', root)})"
        return Collective(signature, _reduce, (tensor, root, how), [given])

    def broadcast(self, given: torch.Tensor, root: int) -> Collective:
        tensor = plain(given)
        signature = f"broadcast({amount(tensor)}, src={self._root('broadcast', root)})"
        return Collective(signature, collectives.broadcast, (tensor, root), [given])

    def all_gather(self, given: TensorList, tensor: torch.Tensor) -> Collective:
        tensor, outputs = plain(tensor), arguments.for_each_rank("all_gather", given, self._size, tensor)
        arguments.check_size("all_gather", outputs[self._rank], tensor, self._rank)
        signature = f"all_gather({_amounts(outputs)})"
        return Collective(signature, collectives.all_gather, (outputs, tensor, _WINDOW), list(given))

    def all_gather_single(self, given: torch.Tensor, tensor: torch.Tensor) -> Collective:
        output, tensor = plain(given), plain(tensor)
        arguments.check_whole("all_gather_into_tensor", output, tensor, self._size)
        signature = f"all_gather({amount(tensor)})"
        return Collective(signature, _into_parts, (collectives.all_gather, output, tensor, _WINDOW), [given])

    def reduce_scatter(self, given: torch.Tensor, inputs: TensorList, op: Any) -> Collective:
        output, inputs = plain(given), arguments.for_each_rank("reduce_scatter", inputs, self._size, given)
        arguments.check_size("reduce_scatter", inputs[self._rank], output, self._rank)
        how = arguments.reduction(op, output.dtype)
        signature = f"reduce_scatter({how.name}, {_amounts(inputs)})"
        return Collective(signature, _reduce_scatter, (output, inputs, how), [given])

    def reduce_scatter_single(self, given: torch.Tensor, tensor: torch.Tensor, op: Any) -> Collective:
        output, tensor = plain(given), plain(tensor)
        arguments.check_whole("reduce_scatter_tensor", tensor, output, self._size)
        how = arguments.reduction(op, output.dtype)
        signature = _reducing("reduce_scatter", how.name, output.numel(), output.dtype)
        return Collective(signature, _reduce_scatter_single, (output, tensor, how), [given])

    def gather(self, given: TensorList, tensor: torch.Tensor, root: int) -> Collective:
        tensor = plain(tensor)
        signature = f"gather({amount(tensor)}, dst={self._root('gather', root)})"
        outputs = self._at_root("gather", given, tensor, root)
        return Collective(signature, collectives.gather, (outputs, tensor, root), list(given))

    def gather_single(self, given: torch.Tensor, tensor: torch.Tensor, root: int) -> Collective:
        if root != self._rank:
            return self.gather([], tensor, root)
        output, tensor = plain(given), plain(tensor)
        arguments.check_whole("gather_single", output, tensor, self._size)
        signature = f"gather({amount(tensor)}, dst={self._ranks[root]})"
        return Collective(signature, _into_parts, (collectives.gather, output, tensor, root), [given])

    def scatter(self, given: torch.Tensor, inputs: TensorList, root: int) -> Collective:
        output = plain(given)
        signature = f"scatter({amount(output)}, src={self._root('scatter', root)})"
        inputs = self._at_root("scatter", inputs, output, root)
        return Collective(signature, collectives.scatter, (output, inputs, root), [given])

    def all_to_all(self, given: TensorList, inputs: TensorList) -> Collective:
        like = inputs[0] if inputs else torch.empty(0)
        inputs, outputs = (arguments.for_each_rank("all_to_all", each, self._size, like) for each in (inputs, given))
        expected, sent = ([tensor.numel() for tensor in each] for each in (outputs, inputs))
        return self._swapping(like.dtype, expected, sent, list(given), _all_to_all, outputs, inputs)

    def all_to_all_single(
        self, given: torch.Tensor, tensor: torch.Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
    ) -> Collective:
        output, tensor = plain(given), plain(tensor)
        arguments.check_dtype("all_to_all_single", output, tensor)
        expected = arguments.split_sizes(output, output_rows, self._size)
        sent = arguments.split_sizes(tensor, input_rows, self._size)
        return self._swapping(tensor.dtype, expected, sent, [given], _all_to_all_single, output, tensor, expected, sent)

    def coalesced(self, parts: Sequence[Collective]) -> Collective:
        if not parts:
            raise RuntimeError("a coalesced collective requires a non-empty tensor list")
        if len(parts) == 1:
            return parts[0]
        signature = f"coalesced({_shortened(', '.join(part.signature for part in parts))})"
        return Collective(signature, _in_turn, (parts,), [output for part in parts for output in part.outputs])

    def _swapping(
        self, dtype: torch.dtype, expected: list[int], sent: list[int], outputs: list[torch.Tensor], *rest: Any
    ) -> Collective:
        """Each pair has its own size, so no signature covers them. But all that is sent and expected must cancel."""
        rank, peers = self._rank, range(self._size)
        if self._size == 1 and sent != expected:
            raise RuntimeError(f"all_to_all: invalid output size (expected {sent[0]} elements, got {expected[0]})")
        own = sum(_digest(f"{rank}>{to}:{sent[to]}") - _digest(f"{to}>{rank}:{expected[to]}") for to in peers)
        balance = plainly(lambda: torch.tensor([(own + 2**63) % 2**64 - 2**63], device="cpu"))
        signature = f"all_to_all({dtype_name(dtype)})"
        return Collective(signature, _if_balanced, (balance, expected, sent, *rest), outputs, (balance, torch.add))

    def _root(self, call: str, root: int) -> int:
        arguments.check_rank(call, "root", root, self._size)
        return self._ranks[root]

    def _at_root(self, call: str, tensors: TensorList, like: torch.Tensor, root: int) -> TensorList:
        if root != self._rank:
            if tensors:
                raise RuntimeError(f"{call}: requires an empty tensor list on a rank that is not the root")
            return ()
        tensors = arguments.for_each_rank(call, tensors, self._size, like)
        for index, tensor in enumerate(tensors):
            arguments.check_size(call, tensor, like, index)
        return tensors


# Signatures


def _amounts(tensors: TensorList) -> str:
    sizes = [each.numel() for each in tensors]
    return amount(tensors[0]) if len(set(sizes)) == 1 else f"{_shortened(str(sizes))} {dtype_name(tensors[0].dtype)}"


@functools.lru_cache(maxsize=1024)
def _reducing(kind: str, op: str, size: int, dtype: torch.dtype) -> str:
    return f"{kind}({op}, {size} {dtype_name(dtype)})"


def _shortened(text: str) -> str:
    """Texts that differ stay different."""
    return text if len(text) <= _LONGEST_LIST else f"{text[:_LONGEST_LIST]}... #{_digest(text):x}"


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


# Bodies


def _average(exchange: Exchange, total: torch.Tensor) -> None:
    total.div_(exchange.size)


def _all_reduce(exchange: Exchange, tensor: torch.Tensor, how: Reduction) -> None:
    collectives.all_reduce(exchange, tensor, how.combine, _WINDOW)
    if how.is_mean:
        _average(exchange, tensor)


def _all_reduce_sparse(exchange: Exchange, tensor: torch.Tensor) -> None:
    indices, values = sparse_parts(tensor.detach().coalesce())
    counts = values.new_zeros(exchange.size, dtype=torch.int64)
    counts[exchange.rank] = len(values)
    collectives.all_reduce(exchange, counts)
    sizes = counts.tolist()
    all_indices = indices.new_empty(sum(sizes), len(indices))
    all_values = values.new_empty(sum(sizes), *values.shape[1:])
    collectives.all_gather(exchange, all_indices.split(sizes), indices.t())
    collectives.all_gather(exchange, all_values.split(sizes), values)
    tensor.copy_(torch.sparse_coo_tensor(all_indices.t(), all_values, tensor.shape, check_invariants=True).coalesce())


def _reduce(exchange: Exchange, tensor: torch.Tensor, root: int, how: Reduction) -> None:
    collectives.reduce(exchange, tensor, root, how.combine)
    if how.is_mean and exchange.rank == root:
        _average(exchange, tensor)


def _into_parts(exchange: Exchange, body: Callable[..., None], output: torch.Tensor, *rest: Any) -> None:
    elements = flat(output)
    body(exchange, elements.tensor_split(exchange.size), *rest)
    write_back(output, elements)


def _reduce_scatter(exchange: Exchange, output: torch.Tensor, inputs: TensorList, how: Reduction) -> None:
    collectives.reduce_scatter(exchange, output, inputs, how.combine, _WINDOW)
    if how.is_mean:
        _average(exchange, output)


def _reduce_scatter_single(exchange: Exchange, output: torch.Tensor, tensor: torch.Tensor, how: Reduction) -> None:
    _reduce_scatter(exchange, output, flat(tensor).tensor_split(exchange.size), how)


def _all_to_all(exchange: Exchange, outputs: TensorList, inputs: TensorList) -> None:
    written = {each.untyped_storage().data_ptr() for each in outputs}
    inputs = [each.clone() if each.untyped_storage().data_ptr() in written else each for each in inputs]
    collectives.all_to_all(exchange, outputs, inputs, _WINDOW)


def _all_to_all_single(
    exchange: Exchange, output: torch.Tensor, tensor: torch.Tensor, output_sizes: list[int], input_sizes: list[int]
) -> None:
    elements = flat(output)
    _all_to_all(exchange, elements.split(output_sizes), flat(tensor).split(input_sizes))
    write_back(output, elements)


def _if_balanced(
    exchange: Exchange,
    balance: torch.Tensor,
    expected: list[int],
    sent: list[int],
    body: Callable[..., None],
    *rest: Any,
) -> None:
    if not balance.item():
        return body(exchange, *rest)
    table = balance.new_empty(exchange.size, 2, exchange.size)
    collectives.all_gather(exchange, table.unbind(), balance.new_tensor([sent, expected]))
    source, target = (table[:, 0] != table[:, 1].t()).nonzero()[0].tolist()
    raise exchange.disagree(
        (source, f"all_to_all(input sizes {_shortened(str(table[source, 0].tolist()))})"),
        (target, f"all_to_all(output sizes {_shortened(str(table[target, 1].tolist()))})"),
    )


def _in_turn(exchange: Exchange, parts: Sequence[Collective]) -> None:
    for part in parts:
        if part.opening is not None:
            collectives.all_reduce(exchange, *part.opening)
        if part.body is not None:
            part.body(exchange, *part.arguments)
