"""A backend for torch.distributed. After `import tensorlink`, call `init_process_group("tensorlink")`."""

from typing import Any

import torch.distributed as dist


def _register() -> None:
    if dist.is_available():
        dist.Backend.register_backend("tensorlink", _new_group, extended_api=True, devices=["cpu"])


def _new_group(options: Any, _: object) -> Any:
    from ._group import ProcessGroupTensorlink  # a program that makes no group does not pay for it

    ranks = options.global_ranks_in_group or range(options.group_size)  # torch lists none for the default group
    return ProcessGroupTensorlink(options.store, options.group_id, list(ranks), options.group_rank, options.timeout)


_register()
