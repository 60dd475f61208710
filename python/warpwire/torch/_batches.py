"""Calls that are made together: in a `batch_isend_irecv`, or in a `_coalescing_manager`.

On a GPU, transfers that are launched apart can queue behind one that waits for them. torch
coalesces a batch only for the backends of its own C++ group, and otherwise passes it on one
transfer at a time. So the first looks up the stack for the others.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from .._errors import InvalidError
from .._operands import with_memory
from ._work import JoinedWork, Work

#: Whether it sends, its tensor, its peer and its tag.
Transfer: TypeAlias = tuple[bool, torch.Tensor, int, int]
Submit: TypeAlias = Callable[[list[Transfer]], Work]

#: How far above us the batch's own frame can be: past the group's methods, torch's wrappers and
#: dispatch modes.
DEPTH = 24


class Batches(threading.local):
    #: The work of the batch that this thread is in, and how many of its transfers are yet to come.
    _rest: tuple[Work, int] | None = None
    #: While this thread coalesces: the handle of it all, its calls so far, and its transfers.
    _block: tuple[JoinedWork, list[Work], list[Transfer]] | None = None

    def post(self, transfer: Transfer, submit: Submit) -> Work:
        if self._block:
            self._block[2].append(transfer)
            return self._block[0]
        if self._rest is None:
            transfers = (transfer[1].is_cuda and enclosing()) or [transfer]
            self._rest = submit(transfers), len(transfers)
        work, coming = self._rest
        self._rest = (work, coming - 1) if coming > 1 else None
        return work

    def note(self, work: Work) -> Work:
        """Makes a call that has been submitted a part of what this thread coalesces, if it does."""
        if self._block:
            self._block[1].append(work)
        return work

    def start(self) -> None:
        if self._block:
            raise InvalidError("the group is coalescing already")
        self._block = JoinedWork(), [], []

    def end(self, submit: Submit) -> Work:
        """Submits the transfers since `start`, and returns one handle for them and the calls."""
        if not self._block:
            raise InvalidError("the group is not coalescing")
        (whole, works, transfers), self._block = self._block, None
        works += [submit([one]) for one in transfers if not one[1].is_cuda]
        if on_gpu := [one for one in transfers if one[1].is_cuda]:
            works.append(submit(on_gpu))
        whole.join(works)
        return whole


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
