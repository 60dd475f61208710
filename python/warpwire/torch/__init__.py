"""Importing this registers the `torch.distributed` backend "warpwire", for CPU and CUDA tensors."""

from typing import Any

import torch.distributed as dist

from ._group import NAME, ProcessGroup

__all__: list[str] = []


def _create(given: Any, options: Any) -> ProcessGroup:
    return ProcessGroup(given.store, given.group_rank, given.group_size, given.timeout, options)


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
