"""Ranks as threads of this process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, TypeVar

from ._communicator import Communicator
from ._errors import InvalidError, PeerFailedError
from ._settings import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")

#: More ranks' kernels could not be resident at once, on a GPU or on the emulator.
MAX_THREADS = 1024


def run_threads(
    ranks: int, function: Callable[[Communicator], T], **options: Unpack[Options]
) -> list[T]:
    """Runs `function` on `ranks` ranks that are threads, and returns their results in order.

    It is like `ncclCommInitAll`, with a thread for each rank. On a GPU, each rank needs a stream of
    its own.

    Raises the exception of the first rank to fail, which aborts the others; the errors of
    `Communicator.connect`; and `InvalidError` unless `ranks` is 1 to 1,024.
    """
    if not 1 <= ranks <= MAX_THREADS:
        raise InvalidError(f"ranks is {ranks}; it can be 1 to {MAX_THREADS}")
    table, barrier = [b""] * ranks, threading.Barrier(ranks)
    comms: list[Communicator] = []
    errors: list[BaseException] = []

    def run(rank: int) -> T:
        def gather(part: bytes, _: float) -> list[bytes]:
            # It needs no deadline: a thread that fails, or cannot start, breaks the barrier.
            table[rank] = part
            barrier.wait()
            parts = table.copy()
            barrier.wait()
            return parts

        try:
            with Communicator.connect(gather, rank, ranks, **options) as comm:
                comms.append(comm)
                return function(comm)
        except BaseException as error:
            errors.append(error)
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks, "rank") as pool:
        try:
            futures = [pool.submit(run, rank) for rank in range(ranks)]
        except BaseException:
            barrier.abort()
            raise
        try:
            wait(futures)
        except KeyboardInterrupt:
            for comm in comms:
                comm.abort("it was interrupted")
            raise
    if errors:
        secondary = PeerFailedError, threading.BrokenBarrierError
        raise min(errors, key=lambda error: isinstance(error, secondary))
    return [future.result() for future in futures]
