"""Calls on CUDA tensors: their handles, and the call queue that keeps them in order."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from .._collectives import Collectives
from .._deadlines import running_time
from .._native import Request
from .._stream import TorchStream
from ._operations import Plan
from ._work import NO_TIMEOUT, Work, still_in_flight


class CudaWork(Work):
    """A call on CUDA tensors. As with NCCL, a wait blocks the current stream and not the host.

    A call on another stream than the caller's keeps its tensors from the allocator until the caller
    has waited for it. If the handle is dropped before that, the allocator is told to wait itself.
    """

    _held: Sequence[torch.Tensor] = ()
    _event: torch.cuda.Event | None = None

    def __init__(
        self, plan: Plan, queue: CudaCallQueue, caller: torch.cuda.Stream, stream: torch.cuda.Stream
    ) -> None:
        super().__init__(plan.results)
        self._queue, self._caller, self._stream = queue, caller, stream
        if stream is not caller:
            self._held, self._event = [*plan.results, *plan.inputs], stream.record_event()

    def __del__(self) -> None:
        for tensor in self._held:
            tensor.record_stream(self._stream)

    def _end(self) -> torch.cuda.Event:
        self._event = self._event or self._stream.record_event()
        return self._event

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        """Makes the current stream wait for the call, and returns true.

        With a `timeout`, the host waits too.

        Raises any fault of the group's kernels so far, and `DeadlineError` if `timeout` passes.
        """
        if timeout:
            deadline = running_time() + timeout.total_seconds()
            while not self.is_completed():
                self._queue.check()
                if running_time() > deadline:
                    raise still_in_flight(timeout)
                time.sleep(0.0005)
        current = self._queue.current_stream()
        if current is not self._stream:
            self._end().wait(current)
            if current.cuda_stream == self._caller.cuda_stream:
                self._held = ()
        self._queue.check()
        return True

    def is_completed(self) -> bool:
        """Returns whether the call's kernels have ended."""
        return bool(self._end().query())

    def exception(self) -> Exception | None:
        """Returns the fault of the group's kernels, if there is one so far."""
        try:
            self._queue.check()
        except Exception as error:
            return error
        return None

    def get_future(self) -> torch.futures.Future[Any]:
        """Returns a completed future of the output tensors, whose users' streams wait for the call.

        Raises any fault of the group's kernels so far.
        """
        self._queue.check()
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._results)
        return future


class CudaCallQueue:
    """Runs calls in order, each after the work so far on the current stream."""

    def __init__(self, collectives: Collectives, check: Callable[[], None]) -> None:
        comm = collectives._comm
        self._collectives, self._owner = collectives, TorchStream(comm)
        self.stream: torch.cuda.Stream = self._owner.stream
        self.check = check
        self._handle, self._gpu = self.stream.cuda_stream, self.stream.device.index
        self._start = torch.cuda.Event()
        self._last = torch.cuda.current_stream(self._gpu)
        #: Whether calls have run on their callers' streams, for which `stream` has yet to wait.
        self._behind = False

    def current_stream(self) -> torch.cuda.Stream:
        """Returns `torch.cuda.current_stream()`, which is slow to make and seldom changes."""
        stream = self._last
        if stream.cuda_stream != torch._C._cuda_getCurrentRawStream(self._gpu):
            stream = self._last = torch.cuda.current_stream(self._gpu)
        return stream

    def submit(self, plan: Plan, overlaps: bool) -> Work:
        """Enqueues a call, on `stream` if it `overlaps` the caller's work. One thread at a time."""
        caller, collectives, task = self.current_stream(), self._collectives, plan.task
        if isinstance(task, Request) and not overlaps:
            self._behind = True
            collectives._raw.run_on(caller.cuda_stream, task)
            return CudaWork(plan, self, caller, caller)
        self._start.record(caller)
        self._start.wait(self.stream)
        if isinstance(task, Request):
            collectives._raw.run(collectives._comm._streams.wrap(self._handle), task)
        else:
            # In this mode, tensors of every kind can be written in place.
            with torch.cuda.stream(self.stream), torch.inference_mode():
                task(collectives)
        return CudaWork(plan, self, caller, self.stream)

    def catch_up(self) -> torch.cuda.Stream:
        """Returns `stream`, after making it wait for all calls so far."""
        if self._behind:
            self._behind = False
            self._collectives._raw.follow(self._collectives._comm._streams.wrap(self._handle))
        return self.stream

    def busy(self) -> bool:
        return not self.stream.query()
