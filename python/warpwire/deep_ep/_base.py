"""What `Buffer` and `ElasticBuffer` share: their communicator, its failures, and their streams."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from .._communicator import Communicator
from .._errors import InvalidError, describe
from .._exit import leave_at_exit
from .._stream import TorchStream
from ._events import EventHandle, EventOverlap

P = ParamSpec("P")
T = TypeVar("T")
B = TypeVar("B", bound="Base")


def collective(method: Callable[Concatenate[B, P], T]) -> Callable[Concatenate[B, P], T]:
    """Wraps a method so that an exception ends the buffer on all ranks, lest they wait."""

    @functools.wraps(method)
    def guarded(self: B, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            # A forked child is refused first, since it may have inherited the lock held.
            if self._comm._inherited:
                raise self._comm._closed_error(self)
            with self._lock:
                return method(self, *args, **kwargs)
        except BaseException as error:
            self._comm.abort(describe(error))
            raise

    return guarded


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"warpwire.deep_ep does not have {what}")


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)
    elif routing := getattr(value, "_routing", None):
        yield from routing.tensors


class Base:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._comm_stream: TorchStream | None = None
        #: A call can have several steps, between which no other thread's may come.
        self._lock = threading.RLock()
        leave_at_exit(self)

    def destroy(self) -> None:
        """Waits for this rank's calls, and frees what no handle holds. It waits for no peer.

        Raises a fault of those calls that has not been raised yet.
        """
        self._leave(None)

    def get_comm_stream(self) -> Any:
        """Returns the stream of the calls that are asynchronous or have a previous event.

        Raises `InvalidError` on the emulator.
        """
        if self._comm._gpu is None:
            raise InvalidError("the emulator has no CUDA stream")
        if self._comm_stream is None:
            self._comm_stream = TorchStream(self._comm)
        return self._comm_stream.stream

    def _leave(self, failure: str | None) -> None:
        try:
            self._comm._leave(failure)
        finally:
            self._release()

    def _release(self) -> None:
        raise NotImplementedError

    def _overlap(
        self,
        work: Callable[[], T],
        inputs: object,
        after: Sequence[EventHandle | EventOverlap | None],
        asynchronous: bool,
    ) -> tuple[T, EventOverlap]:
        """Runs `work` on the current stream, or else beside it. Results belong to both streams.

        It follows the events of `after`; and the current stream, unless the first is an event.
        """
        events = [one.event if isinstance(one, EventOverlap) else one for one in after]
        if self._comm._gpu is None or not (any(events) or asynchronous):
            return work(), EventOverlap(EventHandle() if asynchronous else None)
        current, comm_stream = torch.cuda.current_stream(self._comm.device), self.get_comm_stream()
        events[0] = events[0] or EventHandle()
        with torch.cuda.stream(comm_stream):
            for event in filter(None, events):
                event.current_stream_wait()
            results, end = work(), EventHandle()
        for tensor in tensors_in(inputs):
            if tensor.is_cuda:
                tensor.record_stream(comm_stream)
        for tensor in tensors_in(results):
            tensor.record_stream(current)
        if not asynchronous:
            end.current_stream_wait()
        return results, EventOverlap(end if asynchronous else None)
