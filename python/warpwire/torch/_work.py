"""The handles of calls in flight, and the lanes in which calls keep their order."""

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
from ._callbacks import Order, plain_then
from ._workers import workers

Task: TypeAlias = Callable[[], None]

NO_TIMEOUT = timedelta(0)


def still_in_flight(timeout: timedelta) -> DeadlineError:
    return DeadlineError(
        f"the call is still in flight after {timeout}; to wait longer, raise the `timeout` of "
        "`wait`. Without one, it ends at the group's deadline and names the ranks that are missing"
    )


class Work(dist.Work):
    def __init__(self, results: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._results = list(results)
        self.before_raising: Callable[[], None] = lambda: None

    def result(self) -> list[torch.Tensor]:
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def is_success(self) -> bool:
        return self.exception() is None


class CpuWork(Work):
    def __init__(self, results: Sequence[torch.Tensor], lane: CpuLane) -> None:
        super().__init__(results)
        self._lane = lane
        self._done = threading.Event()
        self._error: Exception | None = None
        self._futures: list[torch.futures.Future[Any]] = []
        self._lock = threading.Lock()

    def run(self, task: Task) -> None:
        try:
            task()
        except Exception as error:
            # The group keeps its error, which must not keep the call's stream and memory.
            traceback.clear_frames(error.__traceback__)
            self._error = error
        with self._lock:
            self._done.set()
        # Callbacks that have no turn, as of C++, may make calls and wait for them too.
        if self._futures:
            workers.run(functools.partial(self._settle, *self._futures))

    def _settle(self, *futures: torch.futures.Future[Any]) -> None:
        for future in futures:
            if error := self.exception():
                future.set_exception(error)
            else:
                future.set_result(self._results)

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        if not self._done.is_set() and self._lane.process != os.getpid():
            raise _fork.refusal()
        if not (within(timeout.total_seconds(), self._done.wait) if timeout else self._done.wait()):
            raise still_in_flight(timeout)
        if error := self.exception():
            self.before_raising()
            raise error
        return True

    def is_completed(self) -> bool:
        done = self._done.is_set()
        if done and self._error:
            self._lane.mistaken()
        return done

    def result(self) -> list[torch.Tensor]:
        if error := self.exception():
            raise error
        return self._results

    def exception(self) -> Exception | None:
        if self._error:
            self._lane.reported()
        return self._error

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        with self._lock:
            if self._done.is_set():
                self._settle(future)
            else:
                self._futures.append(future)
        # C++ callers, such as DDP, take the exception of a Python future for its value. One that
        # is raised in a callback is an error for them too.
        checked: torch.futures.Future[Any] = plain_then(future, lambda done: done.value())
        self._lane.order.adopt(checked)
        return checked


class CpuLane:
    """Runs tasks in order.

    It calls `reported` when the program is given the error of one, and `mistaken` when that is only
    told that a failed one is complete.
    """

    def __init__(
        self, of_collectives: bool, reported: Callable[[], None], mistaken: Callable[[], None]
    ) -> None:
        self.order, self.process = Order(of_collectives), os.getpid()
        self.reported, self.mistaken = reported, mistaken

    def submit(self, task: Task, results: Sequence[torch.Tensor], _: object = ()) -> Work:
        work = CpuWork(results, self)
        self.order.put(functools.partial(work.run, task))
        return work

    def busy(self) -> bool:
        return self.order.calls.busy()


class CudaWork(Work):
    """As with NCCL, a wait holds up the current stream and not the host."""

    def __init__(self, results: Sequence[torch.Tensor], lane: CudaLane) -> None:
        super().__init__(results)
        self._lane = lane
        self._end = lane.stream.record_event()

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        deadline = running_time() + timeout.total_seconds()
        while timeout and not self.is_completed():
            self._lane.check()
            if running_time() > deadline:
                raise still_in_flight(timeout)
            time.sleep(0.0005)
        self._end.wait(torch.cuda.current_stream(self._lane.stream.device))
        self._lane.check()
        return True

    def is_completed(self) -> bool:
        return bool(self._end.query())

    def exception(self) -> Exception | None:
        try:
            self._lane.check()
        except Exception as error:
            return error
        return None

    def get_future(self) -> torch.futures.Future[Any]:
        self._lane.check()
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[self._lane.stream.device])
        with torch.cuda.stream(self._lane.stream):
            future.set_result(self._results)
        return future


class CudaLane:
    """A stream, on which each task follows what the current stream holds."""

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
