"""Streams: our own, other libraries', and the current one."""

from __future__ import annotations

import sys
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from . import _native
from ._errors import InvalidError
from ._pending import Pending
from ._resource import Resource

if TYPE_CHECKING:
    from ._communicator import Communicator

#: CUDA's handle for the default stream of each thread.
PER_THREAD = 2
#: How many streams a communicator keeps wrapped.
MAX_WRAPPED = 64


class Stream(Resource[_native.Stream]):
    """A queue of calls that run in order, on a GPU or on the emulator.

    It is like a `cudaStream_t` with `cudaStreamNonBlocking`: it waits for no other stream.
    """

    @property
    def handle(self) -> int | None:
        """Returns its `CUstream`, or `None` on the emulator."""
        return self._raw.handle()

    def synchronize(self) -> None:
        """Waits for all that has been enqueued, like `cudaStreamSynchronize`.

        Raises the first fault among those calls: `KernelError`, `MismatchError`, `DeadlineError`,
        `PeerFailedError` or `AbortedError`. It raises `SystemCallError` if the driver fails, and
        `InvalidError` if the stream is closed.
        """
        self._raw.synchronize()


class TorchStream:
    """A stream of ours, wrapped for torch. torch's own are shared, from a pool of 32."""

    def __init__(self, comm: Communicator) -> None:
        self._owner = comm.stream()
        # Ours are never destroyed, so the allocator may record events in them at any time.
        self.stream = sys.modules["torch"].cuda.ExternalStream(self._owner.handle, comm.device)


class Streams:
    """The streams that a communicator's calls have been given, or have taken by default."""

    def __init__(self, comm: _native.Comm, gpu: int | None) -> None:
        self._comm: _native.Comm | None = comm
        self._gpu = gpu
        self._lock = threading.Lock()
        #: The waits after which any window may hold what peers have put.
        self.arrivals = Pending()
        #: By handle, or on the emulator by thread. Each keeps its owner, which could destroy it.
        self._wrapped: dict[int, tuple[_native.Stream, object]] = {}

    def given(self, comm: Communicator, stream: Any) -> _native.Stream:
        if isinstance(stream, Stream):
            if stream._comm.device != comm.device:
                raise InvalidError(f"stream is on {stream._comm.device}, and not on {comm.device}")
            return stream._raw
        if self._gpu is not None and hasattr(stream, "cuda_stream"):
            return self._wrap_on(stream.device.index, stream.cuda_stream, stream)
        if self._gpu is not None and hasattr(stream, "ptr"):
            gpu = self._gpu if stream.device_id < 0 else stream.device_id
            return self._wrap_on(gpu, stream.ptr, stream)
        raise InvalidError(f"stream is {stream!r}, which is no stream on {comm.device}")

    def currents(self) -> dict[str, _native.Stream]:
        """Returns the current stream of each library that is in use, or else the default stream."""
        if self._gpu is None:
            return {"": self.wrap(threading.get_ident())}
        torch, cupy, found = sys.modules.get("torch"), sys.modules.get("cupy"), {}
        if torch and torch.cuda.is_initialized():
            found["torch"] = self.wrap(torch._C._cuda_getCurrentRawStream(self._gpu))
        if cupy:
            stream = cupy.cuda.get_current_stream(self._gpu)
            found["cupy"] = self.wrap(stream.ptr, stream)
        return found or {"": self.wrap(0)}

    def current(self, libraries: Collection[str] = ()) -> _native.Stream:
        """Returns the current stream of the operands' `libraries`.

        Without any, it prefers a current stream that is not the default stream.
        """
        found = self.currents()
        streams = {stream for library, stream in found.items() if library in libraries}
        if not streams:
            streams = set(found.values())
            if len(streams) > 1:
                streams.discard(self.wrap(0))
        if len(streams) > 1:
            raise InvalidError("PyTorch and CuPy have different current streams; pass stream=")
        return streams.pop()

    def _wrap_on(self, gpu: int, handle: int, owner: object) -> _native.Stream:
        if gpu != self._gpu:
            raise InvalidError(f"stream is on cuda:{gpu}, and not on cuda:{self._gpu}")
        return self.wrap(handle, owner)

    def wrap(self, key: int, owner: object = None) -> _native.Stream:
        if known := self._wrapped.get(key):
            return known[0]
        if key == PER_THREAD:
            raise InvalidError("CUDA's per-thread default stream cannot be used; pass a stream")
        if (comm := self._comm) is None:
            raise InvalidError("the Communicator is closed")
        stream = _native.Stream(comm, None if self._gpu is None else key)
        with self._lock:
            if len(self._wrapped) >= MAX_WRAPPED:
                self._forget(next(iter(self._wrapped)))
            return self._wrapped.setdefault(key, (stream, owner))[0]

    def _forget(self, key: int) -> None:
        # Dropping the wrapper records an event in the stream, so that goes before its owner.
        stream, owner = self._wrapped.pop(key)
        del stream, owner

    def forget_own(self) -> None:
        """On the emulator, ends the calling thread's stream, which is a thread too."""
        with self._lock:
            if self._gpu is None and threading.get_ident() in self._wrapped:
                self._forget(threading.get_ident())

    def all(self) -> list[_native.Stream]:
        with self._lock:
            return [stream for stream, _ in self._wrapped.values()]

    def clear(self) -> None:
        """Drops the streams, and the communicator too, since a traceback may keep this object."""
        with self._lock:
            for key in list(self._wrapped):
                self._forget(key)
        self._comm = None

    def __del__(self) -> None:
        self.clear()
