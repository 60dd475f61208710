"""Memory for dispatches' results that peers can write to, managed by PyTorch's own allocator.

The window is the one segment of a `MemPool`. So its tensors have ordinary lifetimes: their memory
is reused in stream order, and `record_stream` and `resize_` work.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._communicator import Communicator

#: The allocator's segments are multiples of this. It serves small tensors from other segments.
GRAIN = 2 << 20
#: It splits no smaller segment off a request.
LEAST_BYTES = 20 << 20


def pool_bytes(tokens: int, rows_per_token: int, row_bytes: int) -> int:
    """Returns the room for the rows of a batch on a rank that gets half again its share."""
    return max(1, -(-3 * tokens * rows_per_token * row_bytes // (2 * GRAIN))) * GRAIN


@functools.cache
def allocator() -> Any:
    """Returns the one allocator, which must outlive every tensor of every pool."""
    return torch._C._cuda_customAllocator(*_native.segment_functions())


class ResultPool:
    """Each rank decides alone where a result goes. One that lies elsewhere takes a second copy."""

    def __init__(self, comm: Communicator, size: int) -> None:
        self.window = _native.Window(comm._raw, "MoE results", size, False)
        self._size, self._device = size, torch.device(comm.device)
        self._pool: Any = None
        #: The stream of the first result. The allocator gives a segment to only one.
        self._stream: int | None = None

    def empty(self, rows: int, like: Tensor) -> Tensor:
        """Returns a tensor for `rows` rows of `like`, in the window if there is room now."""
        size = rows * like.shape[1] * like.element_size()
        # A graph's memory must come from the graph's own pool.
        if GRAIN <= size <= self._size and not torch.cuda.is_current_stream_capturing():
            stream = torch.cuda.current_stream(self._device).cuda_stream
            if self._stream is None:
                self._stream, self._pool = stream, self._open()
            if self._pool is not None and stream == self._stream and self._has_room(size):
                try:
                    with torch.cuda.use_mem_pool(self._pool, self._device):
                        return like.new_empty(rows, like.shape[1])
                except torch.OutOfMemoryError:
                    # Settings such as max_split_size_mb keep the allocator from using the segment.
                    self._pool = None
        return like.new_empty(rows, like.shape[1])

    def _open(self) -> Any:
        """Returns the pool, or `None` if the allocator's backend or settings allow none."""
        _native.offer_segment(self.window)
        try:
            pool = torch.cuda.MemPool(allocator())
            with torch.cuda.use_mem_pool(pool, self._device):
                torch.empty(self._size, dtype=torch.uint8, device=self._device)
        except RuntimeError:
            return None
        finally:
            _native.offer_segment(None)
        return pool

    def _has_room(self, size: int) -> bool:
        """Asks first, because an allocation that fails empties the allocator's caches."""
        return any(
            block["state"] == "inactive" and block["size"] >= size
            for segment in self._pool.snapshot()
            for block in segment["blocks"]
        )
