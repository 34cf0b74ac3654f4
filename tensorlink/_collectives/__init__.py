"""The algorithms of reductions and gathers, over any `Peers`. They know nothing of keys, clients or process groups.

Every rank makes the same calls in the same order, with tensors of the same dtypes and numbers of elements. Checking
that is the caller's job. The tensors may have any shape, strides and device, and autograd sees nothing of a call.

- A reduction combines in an order that depends only on sizes and ranks. So all ranks, and reruns, get the same bits.
- A rank sends at most twice a tensor, unless that is so small that the number of rounds matters more.
- No call deadlocks, even if each `send` waits until all of that rank's earlier messages have been received.
"""

from .peers import Combine, Peers, flat, write_back
from .rings import all_gather, all_reduce, all_reduce_by_doubling, all_to_all, is_one_message, reduce_scatter
from .trees import broadcast, gather, reduce, scatter

__all__ = [
    "Combine",
    "Peers",
    "all_gather",
    "all_reduce",
    "all_reduce_by_doubling",
    "all_to_all",
    "broadcast",
    "flat",
    "gather",
    "is_one_message",
    "reduce",
    "reduce_scatter",
    "scatter",
    "write_back",
]
