"""Events, by which a caller overlaps its own kernels with a call."""

from __future__ import annotations

import torch


class EventHandle:
    """An event that is recorded in the current CUDA stream, like DeepEP's `EventHandle`.

    On the emulator it is empty, since calls there are over when they return.
    """

    def __init__(self) -> None:
        self._event = torch.cuda.Event() if torch.cuda.is_initialized() else None
        if self._event:
            self._event.record()

    def current_stream_wait(self) -> None:
        """Makes the current stream wait for the event, like `cudaStreamWaitEvent`."""
        if self._event:
            self._event.wait()


class EventOverlap:
    """The end of a call, like DeepEP's `EventOverlap`.

    Its `event` is `None` unless the call had `async_finish`. As a context manager, it makes the
    current stream wait at the end of the block.
    """

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: tuple[object, ...] | None = None
    ) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> None:
        """Makes the current stream wait for the call. `release_handle` then drops the event."""
        if self.event:
            self.event.current_stream_wait()
        if release_handle:
            self.event = None

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *_: object) -> None:
        self.current_stream_wait()
