"""Work that has been enqueued, which must be over before another library uses its memory."""

import threading
import weakref

from . import _native


class Pending:
    """Holds an event for the end of the last such work on each stream."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ends: dict[weakref.ref[_native.Stream], _native.Point] = {}

    def add(self, stream: _native.Stream, end: _native.Point) -> None:
        with self._lock:
            gone = [ref for ref, last in self._ends.items() if not ref() and last.is_reached()]
            for ref in gone:
                del self._ends[ref]
            self._ends[weakref.ref(stream)] = end

    def wait(self, consumer: int | None) -> bool:
        """Blocks the CUDA stream `consumer`, or else this thread, and returns whether it had to.

        It raises a fault that the streams have not raised yet.
        """
        with self._lock:
            ends = list(self._ends.items())
        ahead = [end for _, end in ends if not end.is_reached()]
        for end in ahead:
            end.wait(consumer)
        for ref, _ in ends:
            if stream := ref():
                stream.check()
        return bool(ahead)
