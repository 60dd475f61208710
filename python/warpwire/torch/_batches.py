"""Seeing the whole of a `batch_isend_irecv`, which torch passes on one transfer at a time.

torch coalesces only for the backends of its own C++ group. On a GPU, transfers that are launched
apart can queue behind one that waits for them, so the first looks up the stack for the others.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from .._operands import with_memory
from ._work import Work

#: Whether it sends, its tensor, its peer and its tag.
Transfer: TypeAlias = tuple[bool, torch.Tensor, int, int]

#: How far above us the batch's own frame can be: past the group's methods and torch's wrappers.
DEPTH = 10


class Batches(threading.local):
    #: The work of the batch that this thread is in, and how many of its transfers are yet to come.
    _rest: tuple[Work, int] | None = None

    def post(self, transfer: Transfer, submit: Callable[[list[Transfer]], Work]) -> Work:
        if self._rest is None:
            transfers = (transfer[1].is_cuda and enclosing()) or [transfer]
            self._rest = submit(transfers), len(transfers)
        work, coming = self._rest
        self._rest = (work, coming - 1) if coming > 1 else None
        return work


def enclosing() -> list[Transfer]:
    """Returns the transfers of the `batch_isend_irecv` that this thread is in, if any."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(DEPTH):
        if frame is None:
            break
        if frame.f_code is dist.batch_isend_irecv.__code__:
            return [transfer_of(one) for one in frame.f_locals["p2p_op_list"]]
        frame = frame.f_back
    return []


def transfer_of(operation: Any) -> Transfer:
    """Returns a `P2POp` as `isend` or `irecv` would pass it on."""
    tensor = with_memory("the tensor", operation.tensor)
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return operation.op is dist.isend, real, operation.group_peer, operation.tag
