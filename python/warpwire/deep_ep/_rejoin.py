"""How masked ranks come back: through a store, since their communicator has lost them.

A rank that wants in takes a *ticket*. The serving ranks number their calls of `admit`, and the
first to reach a call decides it for all of them.
"""

from __future__ import annotations

import datetime
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._communicator import Communicator
from .._errors import DeadlineError, InvalidError
from .._settings import Options

TICKETS, DECISION = "warpwire/rejoin/tickets", "warpwire/rejoin/decision"


class Decision(NamedTuple):
    """The outcome of the latest call that any rank has reached."""

    call: int
    #: How many tickets have been dealt with.
    spent: int
    #: The tickets that it admits, and their ranks.
    tickets: list[int]
    ranks: list[int]

    def connect(self, store: Any, rank: int, size: int, options: Options) -> Communicator:
        for ticket in self.tickets:
            store.set(f"{TICKETS}/{ticket}/answer", str(self.call))
        return meet(store, self.call, rank, size, options)


def meet(store: Any, call: int, rank: int, size: int, options: Options) -> Communicator:
    place = dist.PrefixStore(f"{DECISION}/{call}", store)
    return Communicator.from_store(place, rank, size, **options)


class Rejoin:
    """Stands for the `group` in the `Buffer` of a restarted rank. DeepEP has no equivalent.

    That `Buffer` takes the same other arguments as the rest. It waits up to `timeout` seconds for
    them to call `admit` with the same `torch.distributed.Store`, which no other `Buffer` may use.

    Raises `InvalidError` unless `rank` is one of `size`. The `Buffer` raises `DeadlineError` if it
    is not admitted in time.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: float = 600) -> None:
        if not 0 <= rank < size:
            raise InvalidError(f"rank {rank} is out of range: the job has {size} ranks")
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        #: How often the others had called `admit` when this rank got in.
        self.calls = 0

    def _connect(self, options: Options) -> Communicator:
        store, device = self._store, str(options.get("device"))
        if device.startswith("cuda"):
            # The others stop serving once they answer, so the slow start of CUDA comes first.
            torch.zeros(1, device=device)
        ticket = f"{TICKETS}/{store.add(TICKETS, 1)}"
        store.set(ticket, str(self._rank))
        try:
            store.wait([f"{ticket}/answer"], datetime.timedelta(seconds=self._timeout))
        except RuntimeError as error:
            store.set(ticket, "-1")
            raise DeadlineError(
                f"rank {self._rank} was not admitted within {self._timeout} s; the others must "
                "call `admit`, and every rank that they have masked must be waiting"
            ) from error
        self.calls = int(store.get(f"{ticket}/answer"))
        return meet(store, self.calls, self._rank, self._size, options)


class Admission:
    """A serving rank's side."""

    def __init__(self, calls: int) -> None:
        self._calls = calls

    def decide(self, store: Any, absent: Callable[[], set[int]]) -> Decision:
        """Returns the same decision on all ranks. `absent` is called only if a rank is waiting."""
        self._calls += 1
        text = store.compare_set(DECISION, "", json.dumps(Decision(0, 0, [], []))).decode()
        while (last := Decision(*json.loads(text))).call < self._calls:
            proposal = json.dumps(self._propose(store, last.spent, absent))
            text = store.compare_set(DECISION, text, proposal).decode()
        # No rank gets past an admission without the others.
        return last if last.call == self._calls else last._replace(tickets=[], ranks=[])

    def _propose(self, store: Any, spent: int, absent: Callable[[], set[int]]) -> Decision:
        taken = store.add(TICKETS, 0)
        keys = {ticket: f"{TICKETS}/{ticket}" for ticket in range(spent + 1, taken + 1)}
        latest = {int(store.get(key)): ticket for ticket, key in keys.items() if store.check([key])}
        latest.pop(-1, None)
        ranks = sorted(absent()) if latest else []
        if not ranks or not set(ranks) <= set(latest):
            return Decision(self._calls, spent, [], [])
        return Decision(self._calls, taken, [latest[rank] for rank in ranks], ranks)
