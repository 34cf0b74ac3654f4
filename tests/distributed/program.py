"""A program for gloo with one word changed: `python program.py [INIT_METHOD RANK SIZE]`."""

import sys

import torch
import torch.distributed as dist

import tensorlink as tl

if len(sys.argv) > 1:
    dist.init_process_group("tensorlink", sys.argv[1], rank=int(sys.argv[2]), world_size=int(sys.argv[3]))
else:
    dist.init_process_group("tensorlink")
rank, size = dist.get_rank(), dist.get_world_size()
for group in (None, dist.new_group()):
    dist.all_reduce(total := torch.ones(1 << 18), group=group)
    assert total.eq(size).all()
if len(sys.argv) > 1:
    input("linked\n")
    dist.all_reduce(total)
    assert total.eq(size * size).all()
else:
    with tl.GroupClient() as client:
        client.send(f"to {(rank + 1) % size}", rank)
        assert client.recv(f"to {rank}") == (rank - 1) % size
routes = {each.transport for each in dist.group.WORLD._client.stats().values()}
print(f"[rank {rank} of {size} by {'+'.join(sorted(filter(None, routes)))}]")
dist.all_reduce(total, async_op=True).get_future()  # which is still running when the program ends
