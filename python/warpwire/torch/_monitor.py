"""`monitored_barrier`: rank 0 watches the others arrive, and then all pass a plain barrier.

The errors have the words of gloo's that programs look for.
"""

from collections.abc import Callable
from datetime import timedelta

from .._communicator import Communicator
from .._errors import DeadlineError, PeerFailedError
from ._board import Board, is_present, looks


def follow(comm: Communicator, board: Board, count: int, barrier: Callable[[], object]) -> None:
    """On any other rank than 0, passes monitored barrier number `count`."""
    try:
        board.announce_arrival(0, count)
        barrier()
    except (DeadlineError, PeerFailedError) as error:
        raise type(error)(
            f"Rank {comm.rank} successfully reached monitoredBarrier, but received errors "
            f"while waiting for send/recv from rank 0: {error}"
        ) from None
    finally:
        if held := comm._held:
            held[1].forget_own()


def await_arrivals(
    comm: Communicator, board: Board, count: int, timeout: timedelta, name_all: bool
) -> None:
    """On rank 0, waits until all others have reached monitored barrier number `count`."""
    missing = list(range(1, comm.size))
    if missing and timeout <= timedelta(0):
        raise DeadlineError(f"Rank 0 timed out in monitoredBarrier: its timeout is {timeout}")
    cause: PeerFailedError | None = None
    for _ in looks(timeout.total_seconds()):
        missing = [rank for rank in missing if board.arrivals(rank) < count]
        if not missing:
            return
        try:
            comm.check()
            # With `name_all`, the ranks that are merely late still have their time.
            comm._raw.check_present([] if name_all else missing)
        except PeerFailedError as error:
            cause = error
            break
    if cause and not name_all:
        missing.sort(key=lambda rank: is_present(comm, rank))
    who = f"Ranks {', '.join(map(str, missing))}" if name_all else f"Rank {missing[0]}"
    if cause:
        raise PeerFailedError(f"{who} failed to pass monitoredBarrier: {cause}")
    raise DeadlineError(f"{who} failed to pass monitoredBarrier in {timeout.total_seconds():g} s")
