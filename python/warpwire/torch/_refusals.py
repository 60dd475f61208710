"""Finding out whether every rank has refused a collective that this one has.

If so, the group goes on. If a peer has made the call, it would take this rank's next one for it.
"""

from .._collectives import Collectives
from ._board import ON_CPU, ON_GPU, REFUSED, Board, looks
from ._work import Work


class Refusals:
    def __init__(self, board: Board) -> None:
        self._board = board
        #: The handle of the last `are_alike` that has been queued.
        self.last: Work | None = None
        #: Whether one is running.
        self.asking = False
        #: Once set, a peer that has yet to come to the call counts as having made it.
        self.out_of_time = False

    def are_alike(self, coll: Collectives, timeout: float) -> bool:
        """Returns whether all ranks have refused the call. It runs in that one's place on the CPU.

        No rank makes a later collective until this is over. So a peer that has made more than this
        rank has accepted the call, and is waiting for it.
        """
        comm, board, mine = coll._comm, self._board, self._board.words
        mine[REFUSED] += 1
        undecided = [rank for rank in range(comm.size) if rank != comm.rank]
        for _ in looks(timeout):
            for peer in list(undecided):
                # A fetch reads in no particular order, so only a second one has the final counts.
                refused = board.fetch(peer)[REFUSED] >= mine[REFUSED]
                theirs = board.fetch(peer)
                if theirs[ON_CPU] > mine[ON_CPU] or theirs[ON_GPU] > mine[ON_GPU]:
                    return False
                if refused:
                    undecided.remove(peer)
            if not undecided:
                coll.barrier()
                return True
            comm.check()
            comm._raw.check_present(undecided)
            if self.out_of_time:
                break
        return False
