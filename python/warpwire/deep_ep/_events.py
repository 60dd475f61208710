"""Events, by which a caller overlaps its own kernels with a call."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .._errors import InvalidError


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

    Its `event` is `None` unless the call was asynchronous. As a context manager, it makes the
    current stream wait at the end of the block.
    """

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: tuple[object, ...] | None = None
    ) -> None:
        self.event, self.extra_tensors = event, extra_tensors
        self.hook_after_wait: Callable[[], object] | None = None
        self._releases = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        """Makes the current stream wait for the call. `release_handle` then drops the event."""
        if self.event:
            self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if hook:
            hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        """Has the next wait call `hook_after_wait`.

        Raises `InvalidError` if there is a hook already.
        """
        if self.hook_after_wait:
            raise InvalidError("the EventOverlap has a hook already")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        """Sets whether the next `with` block drops the event at its end."""
        self._releases = release_handle
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *_: object) -> None:
        releases, self._releases = self._releases, False
        self.current_stream_wait(releases)
