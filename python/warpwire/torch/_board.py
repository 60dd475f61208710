"""A few counts in a window of host memory, through which ranks learn things without blocking.

A collective or a receive cannot be taken back once it waits. These counts can be polled instead.
"""

import ctypes
import time
from collections.abc import Iterator
from typing import Any

import torch

from .._communicator import Communicator
from .._deadlines import running_time
from .._errors import PeerFailedError

#: A rank's own counts, which its peers can fetch: the collectives that it has begun on the CPU, has
#: accepted for the GPU, and has refused.
ON_CPU, ON_GPU, REFUSED = OWN = range(3)
#: What each peer puts: how many monitored barriers it has reached, and how many messages it has
#: begun to send here. Puts can overtake each other, so the latter takes several words in turn. They
#: outnumber the messages that can be under way.
ARRIVALS, MESSAGES, MESSAGE_WORDS = 0, 1, 15
ROW = MESSAGES + MESSAGE_WORDS

MAX_POLL_SECONDS = 0.01


def naps(seconds: float) -> Iterator[float]:
    """Yields how long to sleep after each look at the board, until `seconds` have passed."""
    began = running_time()
    while (waited := running_time() - began) <= seconds:
        yield min(0.0001 + waited / 16, MAX_POLL_SECONDS)


def looks(seconds: float) -> Iterator[None]:
    """Yields now, and then after each nap."""
    yield
    for nap in naps(seconds):
        time.sleep(nap)
        yield


def is_present(comm: Communicator, rank: int) -> bool:
    try:
        comm._raw.check_present([rank])
    except PeerFailedError:
        return False
    return True


class Board:
    def __init__(self, comm: Communicator) -> None:
        """Collective: makes the window on `comm`, which is on the CPU."""
        length = len(OWN) + ROW * comm.size
        self._window, self._rma = comm.window("torch", length, "int64"), comm.rma(signals=1, sms=1)
        self._row = len(OWN) + ROW * comm.rank
        memory = self._window._local()
        words: Any = (ctypes.c_int64 * length).from_address(memory.address())
        words.owner = memory
        self.words: Any = words

    def close(self) -> None:
        """Lets go of the window's memory, and keeps the counts readable."""
        self.words = [0] * len(self.words)

    def fetch(self, peer: int) -> list[int]:
        """Returns `peer`'s own counts."""
        counts = torch.empty(len(OWN), dtype=torch.int64, device="cpu")
        self._rma.get(peer, counts, self._window[: len(OWN)])
        return counts.tolist()

    def announce_arrival(self, peer: int, count: int) -> None:
        self._put(peer, ARRIVALS, count)

    def arrivals(self, peer: int) -> int:
        return int(self.words[len(OWN) + ROW * peer + ARRIVALS])

    def announce_message(self, peer: int, count: int) -> None:
        self._put(peer, MESSAGES + count % MESSAGE_WORDS, count)

    def messages(self, peer: int) -> int:
        first = len(OWN) + ROW * peer + MESSAGES
        return int(max(self.words[first : first + MESSAGE_WORDS]))

    def _put(self, peer: int, column: int, count: int) -> None:
        self._rma.put(peer, self._window[self._row + column], torch.tensor([count], device="cpu"))
