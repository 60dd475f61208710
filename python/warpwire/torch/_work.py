"""The handles of calls in flight, and the call queue that keeps those on the CPU in order."""

from __future__ import annotations

import functools
import os
import threading
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from .. import _fork
from .._deadlines import within
from .._errors import DeadlineError, InvalidError
from ._callbacks import Sequencer, original_then
from ._workers import workers

#: A receive returns its source.
Task: TypeAlias = Callable[[], int | None]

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
        self._source: int | None = None
        self._at_end: list[Callable[[], None]] = []
        self.before_raising: Callable[[], None] = lambda: None

    def run(self, task: Task) -> None:
        """Runs the call on a worker thread, and completes this handle and its futures."""
        try:
            self._source = task()
        except Exception as error:
            # The group keeps its error, which must not keep the call's stream and memory.
            traceback.clear_frames(error.__traceback__)
            self._error = error
        with self._lock:
            while self._at_end:
                self._at_end.pop()()
            self._done.set()
        # Callbacks that have no slot, such as those from C++, may make calls and wait for them too.
        if self._futures:
            workers.run(functools.partial(self._settle, *self._futures))

    def at_end(self, action: Callable[[], None]) -> None:
        """Runs `action` when the call is over, before any wait returns."""
        with self._lock:
            if self._done.is_set():
                action()
            else:
                self._at_end.append(action)

    def source_rank(self) -> int:
        """Returns the rank in the group that a finished receive has its message from."""
        if self._source is None:
            raise InvalidError("only a receive that is over has a source")
        return self._source

    _source_rank = source_rank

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
        self._queue.adopt(checked)
        return checked


class CpuCallQueue(Sequencer):
    """Runs calls on CPU tensors in order.

    It calls `reported` when the program is given a call's error, and `unnoticed` when the program
    only learns that a failed call is complete.
    """

    def __init__(
        self, of_collectives: bool, reported: Callable[[], None], unnoticed: Callable[[], None]
    ) -> None:
        super().__init__(of_collectives)
        self.process = os.getpid()
        self.reported, self.unnoticed = reported, unnoticed

    def submit(self, task: Task, results: Sequence[torch.Tensor]) -> CpuWork:
        work = CpuWork(results, self)
        self.put(functools.partial(work.run, task))
        return work

    def busy(self) -> bool:
        return self.calls.busy()


class JoinedWork(Work):
    """The calls of a `_coalescing_manager`."""

    def __init__(self) -> None:
        super().__init__(())
        self._works: list[Work] | None = None

    def join(self, works: list[Work]) -> None:
        """Gives it the calls, once all have been made."""
        self._works = works
        self._results = [tensor for work in works for tensor in work._results]

    def _parts(self) -> list[Work]:
        if self._works is None:
            raise InvalidError("a coalesced transfer starts only at the end of its `with` block")
        return self._works

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        """Waits for each of the calls, and raises, as its own handle would."""
        return all(work.wait(timeout) for work in self._parts())

    def is_completed(self) -> bool:
        """Returns whether all of the calls are over."""
        return self._works is not None and all(work.is_completed() for work in self._works)

    def exception(self) -> Any:
        """Returns the first error among the calls, if there is one so far."""
        return next(filter(None, (work.exception() for work in self._works or ())), None)

    def get_future(self) -> torch.futures.Future[Any]:
        """Returns a future of the output tensors of all the calls."""
        futures = [work.get_future() for work in self._parts()]
        devices: list[Any] = list({one.device for one in self._results if one.is_cuda})
        if not devices:
            return torch.futures.collect_all(futures).then(self._collected)
        for one in futures:
            one.wait()
        future: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
        future.set_result(self._results)
        return future

    def _collected(self, futures: torch.futures.Future[Any]) -> list[torch.Tensor]:
        futures.value()
        return self._results
