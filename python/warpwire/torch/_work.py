"""The handles of calls in flight, and the call queues that keep them in order."""

from __future__ import annotations

import functools
import os
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from .. import _fork
from .._communicator import Communicator
from .._deadlines import running_time, within
from .._errors import DeadlineError
from .._stream import TorchStream
from ._callbacks import Sequencer, original_then
from ._workers import workers

Task: TypeAlias = Callable[[], None]

NO_TIMEOUT = timedelta(0)


def still_in_flight(timeout: timedelta) -> DeadlineError:
    return DeadlineError(
        f"the call is still in flight after {timeout}; to wait longer, raise the `timeout` of "
        "`wait`. Without one, it ends at the group's deadline and names the ranks that are missing"
    )


class Work(dist.Work):
    """The handle of a call in flight, as `torch.distributed` returns it with `async_op=True`."""

    def __init__(self, results: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._results = list(results)
        self.before_raising: Callable[[], None] = lambda: None

    def result(self) -> list[torch.Tensor]:
        """Returns the call's output tensors."""
        return self._results

    def synchronize(self) -> None:
        """Waits for the call, and raises, as `wait` does."""
        self.wait()

    def is_success(self) -> bool:
        """Returns whether no error is known so far."""
        return self.exception() is None


class CpuWork(Work):
    """A call on CPU tensors. As with gloo, a wait blocks the calling thread."""

    def __init__(self, results: Sequence[torch.Tensor], queue: CpuCallQueue) -> None:
        super().__init__(results)
        self._queue = queue
        self._done = threading.Event()
        self._error: Exception | None = None
        self._futures: list[torch.futures.Future[Any]] = []
        self._lock = threading.Lock()

    def run(self, task: Task) -> None:
        """Runs the call on a worker thread, and completes this handle and its futures."""
        try:
            task()
        except Exception as error:
            # The group keeps its error, which must not keep the call's stream and memory.
            traceback.clear_frames(error.__traceback__)
            self._error = error
        with self._lock:
            self._done.set()
        # Callbacks that have no slot, such as those from C++, may make calls and wait for them too.
        if self._futures:
            workers.run(functools.partial(self._settle, *self._futures))

    def _settle(self, *futures: torch.futures.Future[Any]) -> None:
        for future in futures:
            if error := self.exception():
                future.set_exception(error)
            else:
                future.set_result(self._results)

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        """Blocks until the call is over, and returns true.

        Raises the call's error, `DeadlineError` if `timeout` passes first, and `InvalidError` in a
        forked child.
        """
        if not self._done.is_set() and self._queue.process != os.getpid():
            raise _fork.refusal()
        if not (within(timeout.total_seconds(), self._done.wait) if timeout else self._done.wait()):
            raise still_in_flight(timeout)
        if error := self.exception():
            self.before_raising()
            raise error
        return True

    def is_completed(self) -> bool:
        """Returns whether the call is over, even if it failed."""
        done = self._done.is_set()
        if done and self._error:
            self._queue.unnoticed()
        return done

    def result(self) -> list[torch.Tensor]:
        """Returns the call's output tensors. Raises the call's error, if it has failed."""
        if error := self.exception():
            raise error
        return self._results

    def exception(self) -> Exception | None:
        """Returns the call's error, if it has failed."""
        if self._error:
            self._queue.reported()
        return self._error

    def get_future(self) -> torch.futures.Future[Any]:
        """Returns a future of the output tensors, which fails if the call does."""
        future: torch.futures.Future[Any] = torch.futures.Future()
        with self._lock:
            if self._done.is_set():
                self._settle(future)
            else:
                self._futures.append(future)
        # C++ callers, such as DDP, take the exception of a Python future for its value. One that
        # is raised in a callback is an error for them too.
        checked: torch.futures.Future[Any] = original_then(future, lambda done: done.value())
        self._queue.sequencer.adopt(checked)
        return checked


class CpuCallQueue:
    """Runs calls on CPU tensors in order.

    It calls `reported` when the program is given a call's error, and `unnoticed` when the program
    only learns that a failed call is complete.
    """

    def __init__(
        self, of_collectives: bool, reported: Callable[[], None], unnoticed: Callable[[], None]
    ) -> None:
        self.sequencer, self.process = Sequencer(of_collectives), os.getpid()
        self.reported, self.unnoticed = reported, unnoticed

    def submit(self, task: Task, results: Sequence[torch.Tensor], _: object = ()) -> Work:
        work = CpuWork(results, self)
        self.sequencer.put(functools.partial(work.run, task))
        return work

    def busy(self) -> bool:
        return self.sequencer.calls.busy()


class CudaWork(Work):
    """A call on CUDA tensors. As with NCCL, a wait blocks the current stream and not the host."""

    def __init__(self, results: Sequence[torch.Tensor], queue: CudaCallQueue) -> None:
        super().__init__(results)
        self._queue = queue
        self._end = queue.stream.record_event()

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        """Makes the current stream wait for the call, and returns true.

        With a `timeout`, the host waits too.

        Raises any fault of the group's kernels so far, and `DeadlineError` if `timeout` passes.
        """
        deadline = running_time() + timeout.total_seconds()
        while timeout and not self.is_completed():
            self._queue.check()
            if running_time() > deadline:
                raise still_in_flight(timeout)
            time.sleep(0.0005)
        self._end.wait(torch.cuda.current_stream(self._queue.stream.device))
        self._queue.check()
        return True

    def is_completed(self) -> bool:
        """Returns whether the call's kernels have ended."""
        return bool(self._end.query())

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
        future: torch.futures.Future[Any] = torch.futures.Future(
            devices=[self._queue.stream.device]
        )
        with torch.cuda.stream(self._queue.stream):
            future.set_result(self._results)
        return future


class CudaCallQueue:
    """Runs calls on a stream of its own, each after the work so far on the current stream."""

    def __init__(self, comm: Communicator, check: Callable[[], None]) -> None:
        self._owner = TorchStream(comm)
        self.stream, self.check = self._owner.stream, check

    def submit(
        self, task: Task, results: Sequence[torch.Tensor], used: Sequence[torch.Tensor] = ()
    ) -> Work:
        self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
        with torch.cuda.stream(self.stream):
            task()
        for tensor in used:
            tensor.record_stream(self.stream)
        return CudaWork(results, self)

    def busy(self) -> bool:
        return not self.stream.query()
