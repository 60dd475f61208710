"""Honouring a backend string that names another backend too, such as "cpu:gloo,cuda:warpwire".

When one backend of a group turns out to be a Python `ProcessGroup`, torch drops those that it has
made and skips the rest. So this looks up the stack for the group that torch had begun to make.
"""

import sys
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

c10d: Any = dist.distributed_c10d


class Devices(NamedTuple):
    """The types of device that a group's backend string names."""

    ours: frozenset[str]
    #: A C++ group for each of the others.
    others: dict[str, Any]


def assign_devices(name: str) -> Devices:
    """Returns who serves each device of the group that torch is making with the backend `name`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    if frame is None:
        return Devices(frozenset(["cpu", "cuda"]), {})
    given = frame.f_locals
    named = given["backend_config"].get_device_backend_map()
    ours = frozenset(device for device in named if named[device] == name)
    others = {device.type: given["pg"] for device in given["pg"]._device_types}
    if rest := {device: named[device] for device in named if device not in {*ours, *others}}:
        others |= dict.fromkeys(rest, unlisted_group(rest, given))
    return Devices(ours, others)


def unlisted_group(backends: dict[str, str], given: Any) -> Any:
    """Has torch make the same group with only `backends`, and takes that off torch's lists."""
    text = ",".join(f"{device}:{backend}" for device, backend in backends.items())
    bound: torch.device | None = given["device_id"]
    group, _ = c10d._new_process_group_helper(
        given["group_size"],
        given["group_rank"],
        given["global_ranks_in_group"],
        dist.Backend(text),
        given["store"],
        given["group_name"],
        timeout=given["timeout"],
        device_id=bound if bound and bound.type in backends else None,
        group_desc=given["group_desc"],
    )
    world = c10d._world
    for tag in "", world.pg_to_tag.pop(group):
        world.tags_to_pg[tag].remove(group)
    del world.pg_map[group], world.pg_names[group], world.pg_backend_config[group]
    c10d._unregister_process_group(given["group_name"])
    return group
