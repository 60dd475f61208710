"""Finding out that a rank has left without making a call that this one waits for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta

import torch

from .. import _native
from .._communicator import Communicator
from .._errors import Error, PeerFailedError
from .._rma import Rma

POLL_SECONDS = 0.1
#: How long a rank that leaves tries to say so.
PATIENCE = timedelta(seconds=2)


class Ledger:
    """Counts this rank's calls. A rank that leaves puts its counts in every peer's window.

    Leaving ends no wait by itself, since the others may have business without that rank. A group's
    deadline is half an hour, though, so a thread here compares the counts.
    """

    def __init__(self, comm: Communicator, fail: Callable[[Error], None]) -> None:
        self.collectives = 0
        self.sends, self.receives = [0] * comm.size, [0] * comm.size
        self._comm, self._fail = comm, fail
        # For each rank: one more than its collectives, its sends to this one, and its receives.
        self._window = comm.window("ledger", (comm.size, 3), "int64")
        self._rma = Rma(comm, _native.Rma(comm._raw, 0, 1, PATIENCE))
        self._theirs = torch.from_dlpack(self._window)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="warpwire-ledger", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while not self._stop.wait(POLL_SECONDS):
            for rank, theirs in enumerate(self._theirs.tolist() if self._theirs.any() else []):
                kinds = "collectives", "sends to this rank", "receives from this rank"
                mine = self.collectives, self.receives[rank], self.sends[rank]
                for what, made, needed in zip(kinds, theirs, mine, strict=True):
                    if 0 < made <= needed:
                        message = f"rank {rank} left the group after {made - 1} {what}"
                        self._fail(PeerFailedError(f"{message}, and this rank needs {needed}"))
                        return

    def publish(self) -> None:
        """Says that this rank will make no more calls."""
        me, left = self._comm.rank, self._theirs[:, 0].tolist()
        # A peer that cannot be told has failed, or is leaving too.
        with contextlib.suppress(Error):
            for peer in range(self._comm.size):
                if peer != me and not left[peer]:
                    counts = [self.collectives, self.sends[peer], self.receives[peer]]
                    self._rma.put(peer, self._window[me], torch.tensor(counts, device="cpu") + 1)

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()
        del self._theirs
