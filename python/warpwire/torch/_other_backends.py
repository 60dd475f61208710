"""Honouring a backend string that names another backend too, such as "cpu:gloo,cuda:warpwire".

When one backend of a group turns out to be a Python `ProcessGroup`, torch drops the others without
passing them on. So this looks up the stack for the group that torch had begun to make.
"""

import sys
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from .._errors import InvalidError


def other_backends(ours: str, rank: int, size: int, timeout: timedelta) -> dict[str, Any]:
    """Maps each type of device that has another backend to a group with that backend."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    if frame is None:
        return {}
    group, named = frame.f_locals["pg"], frame.f_locals["backend_config"].get_device_backend_map()
    others = {device: backend for device, backend in named.items() if backend != ours}
    for device, backend in others.items():
        if torch.device(device) in group._device_types:
            continue
        if backend != dist.Backend.GLOO:
            raise InvalidError(f"put {device}:{backend} before {ours} in the backend string")
        store = dist.PrefixStore(f"{device}/", frame.f_locals["prefix_store"])
        gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.GLOO, gloo)
    return dict.fromkeys(others, group)


def device_of(value: object) -> str | None:
    """Returns the type of device of the first tensor among a call's arguments."""
    if isinstance(value, list | tuple):
        return next(filter(None, map(device_of, value)), None)
    return value.device.type if isinstance(value, torch.Tensor) else None
