"""Finding out what the peers are doing, where a collective could only wait for them.

That serves a collective which this rank has refused, and `monitored_barrier`.
"""

from collections.abc import Callable
from datetime import timedelta

from .._collectives import Collectives
from .._communicator import Communicator
from .._errors import DeadlineError, PeerFailedError
from ._board import ON_CPU, ON_GPU, REFUSED, Board, looks


def all_refuse(coll: Collectives, board: Board, timeout: float, stop: Callable[[], bool]) -> bool:
    """Returns whether every rank has refused the same collective. It runs in that one's place.

    No rank makes a later collective until this is over. So a peer that has made more than this
    rank has accepted the call, and is waiting for it. After `timeout`, or once `stop` says so, the
    answer is no.
    """
    comm, words = coll._comm, board.words
    words[REFUSED] += 1
    undecided = [rank for rank in range(comm.size) if rank != comm.rank]
    for _ in looks(timeout):
        for peer in list(undecided):
            # A fetch reads in no particular order, so only a second one has the final counts.
            refused = board.fetch(peer)[REFUSED] >= words[REFUSED]
            theirs = board.fetch(peer)
            if theirs[ON_CPU] > words[ON_CPU] or theirs[ON_GPU] > words[ON_GPU]:
                return False
            if refused:
                undecided.remove(peer)
        if not undecided:
            coll.barrier()
            return True
        comm.check()
        comm._raw.check_present(undecided)
        if stop():
            break
    return False


def await_arrivals(
    comm: Communicator, board: Board, count: int, timeout: timedelta, name_all: bool
) -> None:
    """On rank 0, waits until all others have reached monitored barrier number `count`.

    The errors have the words of gloo's that programs look for.
    """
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


def is_present(comm: Communicator, rank: int) -> bool:
    try:
        comm._raw.check_present([rank])
    except PeerFailedError:
        return False
    return True
