"""Ending a rank's wait for its last calls, when a peer needs one that it has never made."""

import contextlib
import threading
from collections.abc import Iterator

from . import _native
from ._errors import Error

#: A rank that leaves waits this long for its calls before it asks whether they can end at all.
LEDGER_SECONDS = 0.2
NAP_SECONDS = 0.05


@contextlib.contextmanager
def leaving(comm: _native.Comm, rank: int) -> Iterator[None]:
    """If the block lasts, the peers get this rank's count of calls, and fail it if they need more.

    That takes a thread, since only a wait on a GPU's stream releases it after a fault.
    """
    over = threading.Event()

    def ask(comm: _native.Comm) -> None:
        if over.wait(LEDGER_SECONDS):
            return
        try:
            comm.close_ledger()
            while not over.wait(NAP_SECONDS):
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
