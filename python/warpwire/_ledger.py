"""Breaking the deadlock between a rank that is closing and a peer that waits for it.

Each rank counts the collectives and transfers that it has enqueued, in its *ledger*. A rank whose
`close` is slow sends these final counts to its peers. A peer that needs a call beyond them fails
the rank, which ends both waits.
"""

import contextlib
import threading
from collections.abc import Iterator

from . import _native
from ._errors import Error

#: A rank that leaves waits this long for its calls before it sends its ledger to the peers.
LEDGER_SECONDS = 0.2
POLL_SECONDS = 0.05


@contextlib.contextmanager
def leaving(comm: _native.Comm, rank: int) -> Iterator[None]:
    """Sends this rank's ledger to the peers if the block is slow, and aborts if they fail it.

    That takes a second thread: the caller's must wait on the GPU's stream, since only such a wait
    releases the stream after a fault.
    """
    over = threading.Event()

    def ask(comm: _native.Comm) -> None:
        if over.wait(LEDGER_SECONDS):
            return
        try:
            comm.close_ledger()
            while not over.wait(POLL_SECONDS):
                if rank in comm.failed_ranks():
                    comm.check()
        except Error as error:
            if rank in comm.failed_ranks():
                comm.abort(str(error))

    thread = threading.Thread(target=ask, args=[comm], name="warpwire-leaving", daemon=True)
    del comm
    # Some releases of Python start none while they exit.
    with contextlib.suppress(RuntimeError):
        thread.start()
    try:
        yield
    finally:
        over.set()
        if thread.ident:
            thread.join()
