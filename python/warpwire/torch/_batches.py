"""Seeing the whole of a `batch_isend_irecv`, which torch passes on one transfer at a time.

torch coalesces only for the backends of its own C++ group. On a GPU, transfers that are launched
apart can queue behind one that waits for them, so the first looks up the stack for the others.
"""

import sys
from types import FrameType
from typing import Any

import torch.distributed as dist

#: How far above us the batch's own frame can be: past the group's method and torch's wrappers.
DEPTH = 8


def enclosing() -> list[Any] | None:
    """The `P2POp`s of the batch that the calling thread is in, if any."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(DEPTH):
        if frame is None:
            break
        if frame.f_code is dist.batch_isend_irecv.__code__:
            return list(frame.f_locals["p2p_op_list"])
        frame = frame.f_back
    return None
