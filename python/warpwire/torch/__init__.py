"""Importing this registers the `torch.distributed` backend "warpwire", for CPU and CUDA tensors."""

from typing import Any

import torch
import torch.distributed as dist

from ._group import NAME, ProcessGroup
from ._other_backends import assign_devices

__all__: list[str] = []

# Earlier ones drop the Python side of a call's handle while C++ waits for it, and so DDP hangs.
if torch.__version__ < "2.7":
    raise ImportError(f"warpwire.torch needs PyTorch 2.7 or later, and this is {torch.__version__}")


def _create(given: Any, options: Any) -> ProcessGroup:
    place = given.store, given.group_rank, given.group_size
    members = given.global_ranks_in_group
    return ProcessGroup(*place, given.timeout, options, members, assign_devices(NAME))


def _register() -> None:
    """The wheel's entry point in `torch.distributed.backends`."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


_register()
